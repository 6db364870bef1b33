"""Reserving and settling in a SQLite store. Each function works within its caller's transaction."""

import time
from collections.abc import Sequence
from decimal import Decimal
from sqlite3 import Connection

from tierroute.router.store import Balance, BalanceKey, Exhausted, Lease, grant
from tierroute.router.store.earmarks import Earmark, amount_to_earmark, free_after
from tierroute.router.store.sqlite import earmarks
from tierroute.schemas.limits import Quota
from tierroute.schemas.money import exact_arithmetic

_ABANDONED = """SELECT call_id FROM reservations WHERE expires_at <= :now
    UNION ALL SELECT call_id FROM reservations
    WHERE expires_at IS NULL AND token NOT IN (SELECT token FROM leases WHERE leases.expires_at > :now)"""


@exact_arithmetic
def reserve(
    db: Connection,
    lease: Lease,
    call_id: str,
    quotas: Sequence[Quota],
    tenant: str | None,
    least: Decimal,
    most: Decimal,
    lifetime_seconds: float | None = None,
    earmark: Earmark | None = None,
) -> Decimal | Exhausted | None:
    now = time.time()
    for (abandoned,) in db.execute(_ABANDONED, {"now": now}).fetchall():
        settle(db, abandoned)
    if already := db.execute("SELECT usd FROM reservations WHERE call_id = ?", (call_id,)).fetchall():
        return Decimal(already[0][0])
    keys = [BalanceKey.of(quota, tenant, now) for quota in quotas]
    balances = [_balance(db, key) for key in keys]
    usd = grant(quotas, balances, least, most)
    if earmark:
        earmarks.drop_abandoned(db)
        if isinstance(usd, Decimal) and any(
            earmarks.gives_way(db, lease, earmark, key, free_after(quota, balance, usd))
            for quota, key, balance in zip(quotas, keys, balances, strict=True)
        ):
            usd = None
        earmarks.replace(db, lease, earmark._replace(usd=amount_to_earmark(earmark, most, usd)), keys)
    if isinstance(usd, Decimal):
        expires_at = None if lifetime_seconds is None else now + lifetime_seconds
        for key, balance in zip(keys, balances, strict=True):
            row = (call_id, *key, str(usd), lease.token, expires_at)
            db.execute("INSERT INTO reservations VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            _set_balance(db, key, balance.spent, balance.reserved + usd)
    return usd


@exact_arithmetic
def settle(db: Connection, call_id: str, usd: Decimal | None = None) -> None:
    """With no `usd`, or past its lifetime, all that was reserved is spent."""
    sql = "SELECT quota, period, tenant, usd, expires_at <= ? FROM reservations WHERE call_id = ?"
    for quota, period, tenant, amount, has_expired in db.execute(sql, (time.time(), call_id)).fetchall():
        balance, reserved = _balance(db, key := BalanceKey(quota, period, tenant)), Decimal(amount)
        spent = reserved if usd is None or has_expired else usd
        _set_balance(db, key, balance.spent + spent, balance.reserved - reserved)
    earmarks.note_call_closing(db, call_id)
    db.execute("DELETE FROM reservations WHERE call_id = ?", (call_id,))


def end_lease(db: Connection, lease: Lease) -> None:
    sql = "SELECT call_id FROM reservations WHERE expires_at IS NULL AND token = ?"
    for (call_id,) in db.execute(sql, (lease.token,)).fetchall():
        settle(db, call_id)
    earmarks.end_lease(db, lease)


def _balance(db: Connection, key: BalanceKey) -> Balance:
    row = db.execute("SELECT usd, reserved FROM spend WHERE quota = ? AND period = ? AND tenant = ?", key).fetchone()
    return Balance(*map(Decimal, row or ()))


def _set_balance(db: Connection, key: BalanceKey, spent: Decimal, reserved: Decimal) -> None:
    db.execute("REPLACE INTO spend VALUES (?, ?, ?, ?, ?)", (*key, str(spent), str(reserved)))
