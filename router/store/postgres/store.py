"""The store for many machines.

Each method is one statement, so a frozen worker holds no lock, or behind a pooler only for seconds. Each is harmless to
repeat, so one whose answer was lost is simply sent again.
Leases and quota periods follow the database's clock.
"""

import math
import uuid
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from tierroute.router.store import BalanceKey, Exhausted, Lease, busy, check_lifetime, lost
from tierroute.router.store.earmarks import Earmark
from tierroute.router.store.json_text import info_to_json
from tierroute.router.store.sql_rows import (
    Relisting,
    RunsTable,
    checked_entries,
    columns,
    entry_rows,
    listed_runs,
    parameters,
)
from tierroute.schemas.errors import StoreError, WorkflowError
from tierroute.schemas.journal import Entry
from tierroute.schemas.limits import Quota
from tierroute.schemas.runs import RunInfo, RunQuery
from tierroute.schemas.spec import exact

if TYPE_CHECKING:
    from tierroute.router.store.postgres.database import Database

_NEW_EXPIRY = "clock_timestamp() + make_interval(secs => %(seconds)s)"
_IS_HELD = "run_id = %(run_id)s AND token = %(token)s AND expires_at > clock_timestamp()"
# The lock makes the next worker's claim wait, so that it reads the journal only after this statement has committed.
_HELD = f"held AS (SELECT run_id FROM tierroute.leases WHERE {_IS_HELD} FOR SHARE)"
_RUNS = RunsTable(
    "tierroute.runs",
    is_leased="EXISTS (SELECT FROM tierroute.leases WHERE leases.run_id = runs.run_id AND expires_at > now())",
    placeholder="%({})s",
    find="strpos",
)

_CLAIM = f"""WITH claimed AS (
    INSERT INTO tierroute.leases VALUES (%(run_id)s, %(token)s, {_NEW_EXPIRY})
    ON CONFLICT (run_id) DO UPDATE SET token = excluded.token, expires_at = {_NEW_EXPIRY}
    WHERE leases.expires_at <= clock_timestamp() OR leases.token = excluded.token RETURNING 1)
SELECT version, EXISTS (SELECT FROM claimed) FROM tierroute.format"""
_RENEW = f"UPDATE tierroute.leases SET expires_at = {_NEW_EXPIRY} WHERE {_IS_HELD} RETURNING 1"
_RELEASE = """WITH ended AS (DELETE FROM tierroute.leases WHERE run_id = %(run_id)s AND token = %(token)s)
SELECT tierroute.settle_calls(ARRAY(
    SELECT call_id FROM tierroute.reservations WHERE expires_at IS NULL AND token = %(token)s), NULL)"""
# An entry that is already there is skipped. Another one in its position breaks the primary key.
_APPEND = f"""WITH {_HELD},
added AS (
    INSERT INTO tierroute.entries
    SELECT run_id, new.* FROM held,
        unnest(%(positions)b::integer[], %(sums)b::bigint[], %(lines)b::text[]) AS new (position, crc32, entry)
    WHERE new.crc32 IS DISTINCT FROM (
        SELECT crc32 FROM tierroute.entries old WHERE old.run_id = held.run_id AND old.position = new.position)
    RETURNING 1),
listed AS (
    INSERT INTO tierroute.runs
        (run_id, tenant, origin, subtype, started_at, entries, info, name, version, tags, thread, kind)
    SELECT run_id, %(tenant)s, %(origin)s, %(subtype)s, %(started_at)s, (SELECT count(*) FROM added), %(info)s,
        %(name)s, %(version)s, %(tags)s, %(thread)s, %(kind)s FROM held
    ON CONFLICT (run_id) DO UPDATE
    SET subtype = excluded.subtype, entries = runs.entries + excluded.entries, info = excluded.info)
SELECT 1 FROM held"""
_RELIST = """UPDATE tierroute.runs SET info = new.info
FROM unnest(%(ids)s::text[], %(starts)s::timestamptz[], %(subtypes)s::text[], %(counts)s::integer[], %(infos)s::text[])
    AS new (run_id, started_at, subtype, entries, info)
WHERE runs.run_id = new.run_id AND runs.started_at = new.started_at AND runs.subtype = new.subtype
    AND runs.entries = new.entries RETURNING 1"""
_READ = """SELECT crc32, entry, position FROM tierroute.entries WHERE run_id = %(run_id)s
UNION ALL SELECT entries, NULL, -1 FROM tierroute.runs WHERE run_id = %(run_id)s ORDER BY position"""
_DELETE = f"""WITH {_HELD},
journal AS (DELETE FROM tierroute.entries WHERE run_id = (SELECT run_id FROM held)),
listing AS (DELETE FROM tierroute.runs WHERE run_id = (SELECT run_id FROM held))
SELECT 1 FROM held"""
_AMOUNTS = "tierroute.balance_ids(%(names)s, %(pers)s, %(tenants)s), %(caps)s, %(least)s, %(most)s"
_RESERVE = f"SELECT * FROM tierroute.reserve(%(run_id)s, %(token)s, %(request)s, {_AMOUNTS})"
_RESERVE_CALL = f"SELECT * FROM tierroute.reserve_call(%(run_id)s, %(token)s, %(call_id)s, {_AMOUNTS}, %(lifetime)s)"
_RESERVE_IN_ORDER = f"""SELECT * FROM tierroute.reserve_in_order(%(run_id)s, %(token)s, %(call_id)s,
    {_AMOUNTS}, %(lifetime)s, %(usd)s, %(began_at)s, %(is_new)s, %(idle_seconds)s)"""


class PostgresStore:
    """A store in the schema `tierroute` of a PostgreSQL database. It creates that schema.

    Args:
        url: `postgresql://user:password@host:port/database`, with any of libpq's options.
        max_connections: The most that each process opens.
        reconnect_seconds: How long a call waits for a server that has gone away.

    Raises:
        StoreError: The database cannot be reached, or has the format of a newer release.
    """

    def __init__(self, url: str, *, max_connections: int = 10, reconnect_seconds: float = 30) -> None:
        if type(max_connections) is not int or max_connections < 1:
            raise WorkflowError(f"max_connections: expected a whole number, 1 or more, not {max_connections!r}")
        if not (isinstance(reconnect_seconds, int | float) and 0 < reconnect_seconds < math.inf):
            raise WorkflowError(f"reconnect_seconds: expected a number over 0, not {reconnect_seconds!r}")
        self._database = _database(url, max_connections=max_connections, reconnect_seconds=reconnect_seconds)
        self._database.upgrade()
        self.name = self._database.name
        """Its URL, without the password."""

    def close(self) -> None:
        """Close this process's connections. The next use opens them again."""
        self._database.close()

    def claim(self, lease: Lease) -> None:
        [(version, is_claimed)] = self._database.rows(_CLAIM, vars(lease))
        try:
            self._database.require_known(version)  # A newer release can upgrade it at any time.
        except StoreError:
            self.release(lease)
            raise
        if not is_claimed:
            raise busy(lease.run_id)

    def renew(self, lease: Lease) -> None:
        self._fenced(_RENEW, lease)

    def release(self, lease: Lease) -> None:
        self._database.rows(_RELEASE, vars(lease))

    def append(self, lease: Lease, entries: Sequence[Entry], info: RunInfo) -> None:
        rows = entry_rows(entries)
        arrays = {name: [row[place] for row in rows] for place, name in enumerate(("positions", "sums", "lines"))}
        self._fenced(_APPEND, lease, **arrays, **columns(info), info=info_to_json(info))

    def read(self, run_id: str) -> list[Entry]:
        rows = self._database.rows(_READ, {"run_id": run_id})
        count = rows.pop(0)[0] if rows and rows[0][1] is None else 0
        lines = [(crc32, line.encode()) for crc32, line, _ in rows]
        return checked_entries(lines, count, run_id, store=self._database.name)

    def info(self, run_id: str) -> RunInfo | None:
        return next(iter(self._listed(_RUNS.select_one(), run_id=run_id)), None)

    def runs(self, query: RunQuery) -> list[RunInfo]:
        return self._listed(_RUNS.select_page(query), **parameters(query))

    def relist(self, runs: Sequence[Relisting]) -> None:
        """For tierroute's own use: add to what an older release listed of runs that have stopped."""
        rows = [(info.run_id, info.started_at, info.subtype, entries, info_to_json(info)) for info, entries in runs]
        names = ("ids", "starts", "subtypes", "counts", "infos")
        self._database.rows(_RELIST, {name: [row[place] for row in rows] for place, name in enumerate(names)})

    def delete(self, lease: Lease) -> None:
        self._fenced(_DELETE, lease)

    def reserve(
        self, lease: Lease, quotas: Sequence[Quota], tenant: str | None, least: Decimal, most: Decimal
    ) -> Decimal | Exhausted | None:
        return self._reserve(_RESERVE, lease, quotas, tenant, least=least, most=most, request=uuid.uuid4())

    def settle(self, lease: Lease, usd: Decimal) -> None:
        self._database.rows("SELECT tierroute.settle(%(token)s, %(usd)s)", {"token": lease.token, "usd": usd})

    def reserve_call(
        self,
        lease: Lease,
        call_id: str,
        quotas: Sequence[Quota],
        tenant: str | None,
        least: Decimal,
        most: Decimal,
        *,
        lifetime_seconds: float | None = None,
    ) -> Decimal | Exhausted | None:
        check_lifetime(lifetime_seconds)
        call = {"call_id": call_id, "lifetime": lifetime_seconds}
        return self._reserve(_RESERVE_CALL, lease, quotas, tenant, least=least, most=most, **call)

    def reserve_in_order(
        self,
        lease: Lease,
        call_id: str,
        quotas: Sequence[Quota],
        tenant: str | None,
        least: Decimal,
        most: Decimal,
        earmark: Earmark,
        *,
        lifetime_seconds: float | None = None,
    ) -> Decimal | Exhausted | None:
        check_lifetime(lifetime_seconds)
        call = {"call_id": call_id, "lifetime": lifetime_seconds} | earmark._asdict()
        return self._reserve(_RESERVE_IN_ORDER, lease, quotas, tenant, least=least, most=most, **call)

    def settle_call(self, call_id: str, usd: Decimal) -> None:
        statement = "SELECT tierroute.settle_calls(ARRAY[%(call_id)s], %(usd)s)"
        self._database.rows(statement, {"call_id": call_id, "usd": usd})

    def _reserve(
        self, statement: str, lease: Lease, quotas: Sequence[Quota], tenant: str | None, **values: object
    ) -> Decimal | Exhausted | None:
        balances = {
            "names": [quota.name for quota in quotas],
            "pers": [quota.per for quota in quotas],
            "tenants": [BalanceKey.of(quota, tenant, 0).tenant for quota in quotas],
            "caps": [exact(quota.usd) for quota in quotas],
        }
        [(answer, usd, tightest)] = self._database.rows(statement, vars(lease) | balances | values)
        if answer == "lost":
            raise lost(lease)
        if answer == "exhausted":
            return Exhausted(quotas[tightest - 1], usd)
        return usd if answer == "granted" else None

    def _fenced(self, statement: str, lease: Lease, **values: object) -> None:
        if not self._database.rows(statement, vars(lease) | values):
            raise lost(lease)

    def _listed(self, statement: str, **values: object) -> list[RunInfo]:
        return listed_runs(self._database.rows(statement, values), store=self._database.name)


def has_store(url: str) -> bool:
    """Finds out without creating one."""
    return _database(url).has_store()


def _database(url: str, **options: Any) -> "Database":
    try:
        from tierroute.router.store.postgres.database import Database
    except ImportError as error:
        cause = str(error).partition("\n")[0]
        raise StoreError(f"PostgreSQL needs the postgres extra: pip install 'tierroute[postgres]' ({cause})") from None
    return Database(url, **options)
