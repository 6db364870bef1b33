"""Earmarks in a SQLite store. Each function works within its caller's transaction."""

import time
from collections.abc import Iterable
from decimal import Decimal
from sqlite3 import Connection

from tierroute.router.store import BalanceKey, Lease
from tierroute.router.store.earmarks import Earmark, Rival, must_give_way

_OF_BALANCE = "FROM earmarks WHERE quota = ? AND period = ? AND tenant = ?"
_RIVALS = f"""SELECT usd, began_at, EXISTS (
        SELECT 1 FROM reservations WHERE expires_at IS NULL AND token = earmarks.token) AS has_open_call
    {_OF_BALANCE} AND token != ? AND (has_open_call OR active_at + idle_seconds > ?)"""


def gives_way(db: Connection, lease: Lease, earmark: Earmark, key: BalanceKey, free: Decimal) -> bool:
    [total] = db.execute(f"SELECT total(usd) {_OF_BALANCE}", key).fetchone()
    if total + float(earmark.usd) < float(free):  # As it is for most calls, and it is quicker to find.
        return False
    rows = db.execute(_RIVALS, (*key, lease.token, time.time()))
    return must_give_way(earmark, [Rival(Decimal(usd), *rest) for usd, *rest in rows], free)


def replace(db: Connection, lease: Lease, earmark: Earmark, keys: Iterable[BalanceKey]) -> None:
    for key in keys:
        if earmark.usd:
            row = (lease.token, *key, str(earmark.usd), earmark.began_at, time.time(), earmark.idle_seconds)
            db.execute("REPLACE INTO earmarks VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
        else:
            db.execute(f"DELETE {_OF_BALANCE} AND token = ?", (*key, lease.token))


def note_call_closing(db: Connection, call_id: str) -> None:
    sql = "UPDATE earmarks SET active_at = ? WHERE token IN (SELECT token FROM reservations WHERE call_id = ?)"
    db.execute(sql, (time.time(), call_id))


def end_lease(db: Connection, lease: Lease) -> None:
    db.execute("DELETE FROM earmarks WHERE token = ?", (lease.token,))


def drop_abandoned(db: Connection) -> None:
    db.execute(
        "DELETE FROM earmarks WHERE token NOT IN (SELECT token FROM leases WHERE expires_at > ?)", (time.time(),)
    )
