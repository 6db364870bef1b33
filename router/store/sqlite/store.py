"""The store for many processes on one machine."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from sqlite3 import Connection
from typing import Any, TypeVar

from tierroute.router.store import Exhausted, Lease, busy, check_lifetime, lost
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
from tierroute.router.store.sqlite import reservations
from tierroute.router.store.sqlite.file import CommitMode, SqliteFile, WouldBlock
from tierroute.schemas.journal import AnswerGiven, Entry, RunResumed, RunStarted, WriteStarted
from tierroute.schemas.limits import Quota
from tierroute.schemas.runs import RunInfo, RunQuery

T = TypeVar("T")
_RUNS = RunsTable(
    "runs",
    is_leased="EXISTS (SELECT 1 FROM leases WHERE leases.run_id = runs.run_id AND expires_at > :now)",
    placeholder=":{}",
    find="instr",
)
_HELD_LEASE = "SELECT 1 FROM leases WHERE run_id = ? AND token = ? AND expires_at > ?"
_UPDATE_RUN = f"""UPDATE runs SET entries = entries + ?, info = ?
    WHERE run_id = ? AND subtype = ? AND EXISTS ({_HELD_LEASE})"""
_LIST_RUN = """INSERT INTO runs
    (run_id, tenant, origin, subtype, started_at, entries, info, name, version, tags, thread, kind)
    VALUES (:run_id, :tenant, :origin, :subtype, :started_at, :added, :info, :name, :version, :tags, :thread, :kind)
    ON CONFLICT (run_id) DO UPDATE
    SET subtype = excluded.subtype, entries = entries + excluded.entries, info = excluded.info"""
_RELIST = "UPDATE runs SET info = ? WHERE run_id = ? AND started_at = ? AND subtype = ? AND entries = ?"
_MAX_NONBLOCKING_CHARACTERS = 256_000
_SYNCED_ENTRIES = (RunStarted, RunResumed, AnswerGiven, WriteStarted)
"""What a resumed run could not do again, or must not."""


class SqliteStore:
    """A store in one SQLite file, which it creates, private to its owner. It needs a local disk.

    Args:
        always_sync: Wait for the disk at every commit, so that not even a power cut loses the record of a model call.
            Without it, only messages, people's answers, writes, quotas and results wait.

    Raises:
        StoreError: The file is damaged, is another program's, or has the format of a newer release.
    """

    def __init__(self, path: str | os.PathLike[str], *, always_sync: bool = False) -> None:
        self._always_sync = always_sync
        self.path = Path(path).expanduser().absolute()
        self._file = SqliteFile(self.path)

    def close(self) -> None:
        """Let go of the file. The next use opens it again."""
        self._file.close()

    def claim(self, lease: Lease) -> None:
        with self._file.transaction(writes=True, mode=CommitMode.UNSYNCED) as db:  # No worker outlasts a power cut.
            now = time.time()
            if db.execute("SELECT 1 FROM leases WHERE run_id = ? AND expires_at > ?", (lease.run_id, now)).fetchone():
                raise busy(lease.run_id)
            db.execute("REPLACE INTO leases VALUES (?, ?, ?)", (lease.run_id, lease.token, now + lease.seconds))

    def renew(self, lease: Lease) -> None:
        with self._fenced(lease) as db:
            db.execute("UPDATE leases SET expires_at = ? WHERE run_id = ?", (time.time() + lease.seconds, lease.run_id))

    def release(self, lease: Lease) -> None:
        with self._file.transaction(writes=True) as db:
            reservations.end_lease(db, lease)
            db.execute("DELETE FROM leases WHERE run_id = ? AND token = ?", (lease.run_id, lease.token))

    def append(self, lease: Lease, entries: Sequence[Entry], info: RunInfo) -> None:
        self._append(lease, entries, info, CommitMode.SYNCED if self._must_sync(entries, info) else CommitMode.UNSYNCED)

    def append_at_once(self, lease: Lease, entries: Sequence[Entry], info: RunInfo) -> bool:
        """Append if that takes no waiting, and so can be done on an event loop. Otherwise change nothing."""
        if self._must_sync(entries, info):
            return False
        try:
            self._append(lease, entries, info, CommitMode.NONBLOCKING)
        except WouldBlock:
            return False
        return True

    def in_one_transaction(self, work: Callable[[], T], mode: CommitMode) -> T:
        """For tierroute's own use: commit all that `work` writes to this store at once. It may raise `WouldBlock`."""
        if self._always_sync and mode is CommitMode.NONBLOCKING:
            raise WouldBlock
        return self._file.in_one_transaction(work, CommitMode.SYNCED if self._always_sync else mode)

    def read(self, run_id: str) -> list[Entry]:
        with self._file.transaction(writes=False) as db:
            [count] = db.execute("SELECT entries FROM runs WHERE run_id = ?", (run_id,)).fetchone() or [0]
            sql = "SELECT crc32, CAST(entry AS BLOB) FROM entries WHERE run_id = ? ORDER BY position"
            rows = db.execute(sql, (run_id,)).fetchall()
        return checked_entries(rows, count, run_id, store=self.path)

    def info(self, run_id: str) -> RunInfo | None:
        return next(iter(self._listed(_RUNS.select_one(), run_id=run_id)), None)

    def runs(self, query: RunQuery) -> list[RunInfo]:
        return self._listed(_RUNS.select_page(query), **_with_timestamps(parameters(query)))

    def relist(self, runs: Sequence[Relisting]) -> None:
        """For tierroute's own use: add to what an older release listed of runs that have stopped."""
        rows = [(info_to_json(info), info.run_id, info.started_at.timestamp(), info.subtype, n) for info, n in runs]
        with self._file.transaction(writes=True, mode=CommitMode.UNSYNCED) as db:
            db.executemany(_RELIST, rows)

    def delete(self, lease: Lease) -> None:
        with self._fenced(lease) as db:
            db.execute("DELETE FROM entries WHERE run_id = ?", (lease.run_id,))
            db.execute("DELETE FROM runs WHERE run_id = ?", (lease.run_id,))
        self._file.truncate_log()

    def reserve(
        self, lease: Lease, quotas: Sequence[Quota], tenant: str | None, least: Decimal, most: Decimal
    ) -> Decimal | Exhausted | None:
        with self._fenced(lease) as db:
            reservations.settle(db, lease.token)
            return reservations.reserve(db, lease, lease.token, quotas, tenant, least, most)

    def settle(self, lease: Lease, usd: Decimal) -> None:
        self.settle_call(lease.token, usd)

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
        with self._fenced(lease) as db:
            return reservations.reserve(db, lease, call_id, quotas, tenant, least, most, lifetime_seconds)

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
        with self._fenced(lease) as db:
            return reservations.reserve(db, lease, call_id, quotas, tenant, least, most, lifetime_seconds, earmark)

    def settle_call(self, call_id: str, usd: Decimal) -> None:
        with self._file.transaction(writes=True) as db:
            reservations.settle(db, call_id, usd)

    def _must_sync(self, entries: Sequence[Entry], info: RunInfo) -> bool:
        has_stopped = info.subtype != "running"
        return self._always_sync or has_stopped or any(isinstance(entry, _SYNCED_ENTRIES) for entry in entries)

    def _append(self, lease: Lease, entries: Sequence[Entry], info: RunInfo, mode: CommitMode) -> None:
        rows = [(lease.run_id, *row) for row in entry_rows(entries)]
        if mode is CommitMode.NONBLOCKING and sum(len(text) for *_, text in rows) > _MAX_NONBLOCKING_CHARACTERS:
            raise WouldBlock
        with self._file.transaction(writes=True, mode=mode) as db:
            _update_run(db, lease, info, added=len(rows))
            db.executemany("INSERT INTO entries VALUES (?, ?, ?, ?)", rows)

    @contextmanager
    def _fenced(self, lease: Lease) -> Iterator[Connection]:
        with self._file.transaction(writes=True) as db:
            _require_held(db, lease)
            yield db

    def _listed(self, sql: str, **values: object) -> list[RunInfo]:
        with self._file.transaction(writes=False) as db:
            rows = db.execute(sql, values | {"now": time.time()}).fetchall()
        return listed_runs(rows, store=self.path)


def _require_held(db: Connection, lease: Lease) -> None:
    if not db.execute(_HELD_LEASE, (lease.run_id, lease.token, time.time())).fetchone():
        raise lost(lease)


def _update_run(db: Connection, lease: Lease, info: RunInfo, *, added: int) -> None:
    """Raises `LeaseLostError`. Most appends keep the subtype, and take one statement that rewrites no index."""
    text = info_to_json(info)
    values = (added, text, lease.run_id, info.subtype, lease.run_id, lease.token, time.time())
    if db.execute(_UPDATE_RUN, values).rowcount:
        return
    _require_held(db, lease)
    db.execute(_LIST_RUN, _with_timestamps(columns(info)) | {"run_id": lease.run_id, "added": added, "info": text})


def _with_timestamps(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value.timestamp() if isinstance(value, datetime) else value for name, value in values.items()}
