"""The desk's records, in SQLite. Replace this file to reach your own systems."""

import json
import sqlite3
import threading
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

# The desk's calendar stands still, so that no order ages out of its warranty and the labels of the cases stay true.
TODAY = date(2026, 6, 15)
WARRANTY_DAYS = 365


@dataclass(frozen=True)
class Order:
    order_id: str
    product: str
    price_usd: float
    days_since_purchase: int
    under_warranty: bool
    earlier_claims: int
    """The customer's claims before today, on any of their orders."""


class Database:
    """A fresh copy of seed.sql in memory, or a file that begins as one and keeps what is added."""

    def __init__(self, file: Path | str = ":memory:") -> None:
        # Tools run on threads, and reads run side by side, so one lock guards the connection.
        self._lock = threading.Lock()
        self._connection = sqlite3.connect(file, check_same_thread=False)
        self._connection.executescript(Path(__file__).with_name("seed.sql").read_text(encoding="utf-8"))

    def query(self, sql: str, *parameters: object) -> list[Any]:
        with self._lock, self._connection:
            return self._connection.execute(sql, parameters).fetchall()

    def order(self, order_id: str) -> Order | None:
        rows = self.query("SELECT email, product, price_cents, purchased_on FROM orders WHERE order_id = ?", order_id)
        if not rows:
            return None
        [(email, product, price_cents, purchased_on)] = rows
        age = (TODAY - date.fromisoformat(purchased_on)).days
        return Order(order_id, product, price_cents / 100, age, age <= WARRANTY_DAYS, self.earlier_claims(email))

    def products_by_order(self, email: str) -> dict[str, str]:
        return dict(self.query("SELECT order_id, product FROM orders WHERE email = ? ORDER BY purchased_on", email))

    def earlier_claims(self, email: str) -> int:
        sql = "SELECT count(*) FROM claims JOIN orders USING (order_id) WHERE email = ? AND opened_on < ?"
        return self._number(sql, email, TODAY.isoformat())

    def add_claim(self, order_id: str, queue: str, defect: str) -> str:
        sql = "INSERT INTO claims (order_id, queue, defect, opened_on) VALUES (?, ?, ?, ?) RETURNING number"
        return f"CL-{self._number(sql, order_id, queue, defect, TODAY.isoformat())}"

    def add_refund(self, order_id: str, usd: float) -> str:
        sql = "INSERT INTO refunds (order_id, amount_cents) VALUES (?, ?) RETURNING number"
        return f"RF-{self._number(sql, order_id, round(usd * 100))}"

    def add_hand_off(self, reason: str, message: str, facts: list[dict[str, Any]]) -> str:
        sql = "INSERT INTO hand_offs (reason, message, facts) VALUES (?, ?, ?) RETURNING number"
        return f"HO-{self._number(sql, reason, message, json.dumps(facts))}"

    def _number(self, sql: str, *parameters: object) -> int:
        return int(self.query(sql, *parameters)[0][0])
