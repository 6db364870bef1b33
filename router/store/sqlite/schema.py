"""The tables of a SQLite store, as the migrations that make them."""

from collections.abc import Sequence
from decimal import Decimal

from tierroute.schemas.money import MONEY

# A file's format is the number of these that it has had. One that is released never changes: add the next.
MIGRATIONS: Sequence[Sequence[str]] = [
    [
        """CREATE TABLE runs (
            run_id TEXT PRIMARY KEY, tenant TEXT, origin TEXT, subtype TEXT NOT NULL, started_at REAL NOT NULL,
            entries INTEGER NOT NULL, info TEXT NOT NULL)""",
        "CREATE INDEX runs_by_start ON runs (started_at, run_id)",
        "CREATE INDEX runs_by_subtype ON runs (subtype, started_at, run_id)",
        "CREATE INDEX runs_by_tenant ON runs (tenant, started_at, run_id) WHERE tenant IS NOT NULL",
        "CREATE INDEX runs_by_origin ON runs (origin, started_at, run_id) WHERE origin IS NOT NULL",
        """CREATE TABLE entries (
            run_id TEXT NOT NULL, position INTEGER NOT NULL, crc32 INTEGER NOT NULL, entry TEXT NOT NULL,
            PRIMARY KEY (run_id, position))""",
        "CREATE TABLE leases (run_id TEXT PRIMARY KEY, token TEXT NOT NULL, expires_at REAL NOT NULL) WITHOUT ROWID",
        # Money is text, so that it stays exact.
        """CREATE TABLE spend (
            quota TEXT NOT NULL, period TEXT NOT NULL, tenant TEXT NOT NULL, usd TEXT NOT NULL,
            PRIMARY KEY (quota, period, tenant)) WITHOUT ROWID""",
        """CREATE TABLE reservations (
            token TEXT NOT NULL, quota TEXT NOT NULL, period TEXT NOT NULL, tenant TEXT NOT NULL, usd TEXT NOT NULL,
            PRIMARY KEY (token, quota, period, tenant)) WITHOUT ROWID""",
    ],
    [
        # A running total, so that reserving takes no longer with thousands of calls open.
        "ALTER TABLE spend ADD reserved TEXT NOT NULL DEFAULT '0'",
        """INSERT INTO spend SELECT quota, period, tenant, '0', decimal_total(usd) FROM reservations
            GROUP BY quota, period, tenant
            ON CONFLICT (quota, period, tenant) DO UPDATE SET reserved = excluded.reserved""",
        # Reservations are kept by call. One with no `expires_at` ends with the lease that has its `token`.
        "ALTER TABLE reservations RENAME TO reservations_by_lease",
        """CREATE TABLE reservations (
            call_id TEXT NOT NULL, quota TEXT NOT NULL, period TEXT NOT NULL, tenant TEXT NOT NULL, usd TEXT NOT NULL,
            token TEXT NOT NULL, expires_at REAL, PRIMARY KEY (call_id, quota, period, tenant)) WITHOUT ROWID""",
        "INSERT INTO reservations SELECT token, quota, period, tenant, usd, token, NULL FROM reservations_by_lease",
        "DROP TABLE reservations_by_lease",
        "CREATE INDEX reservations_by_end ON reservations (expires_at, token)",
    ],
    [
        "ALTER TABLE runs ADD name TEXT",
        "ALTER TABLE runs ADD version TEXT",
        "ALTER TABLE runs ADD tags TEXT",
        "ALTER TABLE runs ADD thread TEXT",
        "ALTER TABLE runs ADD kind TEXT NOT NULL DEFAULT 'run'",
        "CREATE INDEX runs_by_name ON runs (name, started_at, run_id) WHERE name IS NOT NULL",
        "CREATE INDEX runs_by_name_and_subtype ON runs (name, subtype, started_at, run_id) WHERE name IS NOT NULL",
        "CREATE INDEX runs_by_thread ON runs (thread, started_at, run_id) WHERE thread IS NOT NULL",
        """CREATE TABLE earmarks (
            token TEXT NOT NULL, quota TEXT NOT NULL, period TEXT NOT NULL, tenant TEXT NOT NULL, usd TEXT NOT NULL,
            began_at REAL NOT NULL, active_at REAL NOT NULL, idle_seconds REAL NOT NULL,
            PRIMARY KEY (token, quota, period, tenant)) WITHOUT ROWID""",
    ],
]


class DecimalTotal:
    """The aggregate `decimal_total`, for migrations. SQLite's own `sum` would round money to a float."""

    def __init__(self) -> None:
        self._total = Decimal(0)

    def step(self, usd: str) -> None:
        self._total = MONEY.add(self._total, Decimal(usd))

    def finalize(self) -> str:
        return str(self._total)
