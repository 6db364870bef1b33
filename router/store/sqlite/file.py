"""A store's SQLite file: opening and upgrading it, and transactions on it whose faults come out as `StoreError`."""

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from decimal import InvalidOperation
from enum import Enum
from itertools import chain
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

import tenacity

from tierroute.router.store.sql_rows import damaged
from tierroute.router.store.sqlite.schema import MIGRATIONS, DecimalTotal
from tierroute.schemas.errors import StoreError

T = TypeVar("T")
APPLICATION_ID = int.from_bytes(b"tier")
LOCK_WAIT_SECONDS = 30
_LOG_WAIT_MILLISECONDS = 100
_LOG_BYTES_KEPT = 8_000_000
_MAX_NONBLOCKING_COMMITS = 100
"""In a row. Only a commit that may wait can move the log into the file."""

_FAULTS = (sqlite3.Error, OSError, InvalidOperation)
_LOCKED = f"has been locked by another process or thread for {LOCK_WAIT_SECONDS} seconds"
_UNUSABLE = "cannot be used"
_CAUSES = {
    sqlite3.SQLITE_FULL: "cannot grow, as its disk is full",
    sqlite3.SQLITE_IOERR: "cannot be read or written; its disk may be full",
    sqlite3.SQLITE_CORRUPT: "is damaged",
    sqlite3.SQLITE_NOTADB: "is damaged, or is not a store",
    sqlite3.SQLITE_BUSY: _LOCKED,
    sqlite3.SQLITE_READONLY: "is read-only",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; it must be a file, in a directory that this user can write to",
}


class CommitMode(Enum):
    """What a transaction waits for, as the values of `_MODE_PRAGMAS`."""

    SYNCED = ("FULL", LOCK_WAIT_SECONDS * 1000, 1000)
    """The disk. The commit, and every one before it, outlasts a power cut."""
    UNSYNCED = ("NORMAL", LOCK_WAIT_SECONDS * 1000, 1000)
    """Other writers. The commit outlasts the process."""
    NONBLOCKING = ("NORMAL", 0, 0)
    """Neither, but that the first commit of a new log syncs its header. Raises `WouldBlock` if there is a writer."""


_MODE_PRAGMAS = ("synchronous", "busy_timeout", "wal_autocheckpoint")


class WouldBlock(Exception):
    """The signal that a nonblocking transaction would have had to wait, and so did nothing."""


_shared: ContextVar["tuple[SqliteFile, sqlite3.Connection] | None"] = ContextVar("tierroute_transaction", default=None)


class SqliteFile:
    """A store's file, open on one connection for each process, which its threads take turns at."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open: sqlite3.Connection | None = None
        self._mode: CommitMode | None = None
        self._nonblocking_commits = 0
        self._lock = threading.RLock()
        _FORKS.watch(self)
        try:
            with self._faults():
                self._create_privately()
                self._upgrade()
        except StoreError:
            self.close()
            raise

    def transaction(
        self, *, writes: bool, mode: CommitMode = CommitMode.SYNCED
    ) -> AbstractContextManager[sqlite3.Connection]:
        if (shared := _shared.get()) and shared[0] is self:
            return nullcontext(shared[1])
        return self._transaction(writes=writes, mode=mode)

    def in_one_transaction(self, work: Callable[[], T], mode: CommitMode) -> T:
        """All the transactions of `work` are committed together or not at all, in this mode and not their own."""
        with self._transaction(writes=True, mode=mode) as connection:
            token = _shared.set((self, connection))
            try:
                return work()
            finally:
                _shared.reset(token)

    @contextmanager
    def _transaction(self, *, writes: bool, mode: CommitMode) -> Iterator[sqlite3.Connection]:
        if not self._lock.acquire(timeout=0 if mode is CommitMode.NONBLOCKING else LOCK_WAIT_SECONDS):
            raise WouldBlock if mode is CommitMode.NONBLOCKING else StoreError(f"the store {self.path} {_LOCKED}")
        try:
            if writes:
                self._count_commit(mode)
            with self._connection(mode) as connection:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                if self._format(connection) > len(MIGRATIONS):  # A newer release can upgrade it at any time.
                    raise self._too_new(connection)
                yield connection
        except _FAULTS as error:
            if mode is CommitMode.NONBLOCKING and _code(error) == sqlite3.SQLITE_BUSY:
                raise WouldBlock from None
            raise self._error(error) from error
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            if self._open:
                self._open.close()
                self._open = self._mode = None

    @contextmanager
    def kept_closed(self) -> Iterator[None]:
        with self._lock:
            self.close()
            yield

    def truncate_log(self) -> None:
        """The log has old copies of pages. Waiting for a reader keeps all writers out, so this soon gives up."""
        with self._faults(), self._lock:
            connection = self._connection()
            self._mode = None
            connection.execute(f"PRAGMA busy_timeout = {_LOG_WAIT_MILLISECONDS}")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _count_commit(self, mode: CommitMode) -> None:
        self._nonblocking_commits = self._nonblocking_commits + 1 if mode is CommitMode.NONBLOCKING else 0
        if self._nonblocking_commits > _MAX_NONBLOCKING_COMMITS:
            raise WouldBlock

    def _connection(self, mode: CommitMode = CommitMode.SYNCED) -> sqlite3.Connection:
        """Only for whoever holds the lock."""
        if self._open is None and mode is CommitMode.NONBLOCKING:
            raise WouldBlock
        self._open = self._open or self._connect()
        if mode is not self._mode:
            self._mode = None  # Should one of these fail.
            for pragma, value in zip(_MODE_PRAGMAS, mode.value, strict=True):
                self._open.execute(f"PRAGMA {pragma} = {value}")
            self._mode = mode
        return self._open

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{self.path.as_uri()}?mode=rw", LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False, uri=True
        )
        connection.execute("PRAGMA fullfsync = ON")  # On macOS, a plain sync stops at the drive's cache.
        connection.execute("PRAGMA secure_delete = ON")
        connection.execute(f"PRAGMA journal_size_limit = {_LOG_BYTES_KEPT}")
        return connection

    def _create_privately(self) -> None:
        """SQLite gives the files that it keeps beside this one the same mode."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        if self.path.stat().st_size == 1:  # SQLite would take it for an empty one, and overwrite it.
            raise StoreError(f"the store {self.path} {_CAUSES[sqlite3.SQLITE_NOTADB]}")

    def _upgrade(self) -> None:
        with self.transaction(writes=False) as connection:
            found = self._own_format(connection)
        if found == 0:  # An empty file may have been put there for it. Later, the mode is its owner's choice.
            self.path.chmod(0o600)
        self._use_write_ahead_log()  # A restored backup may be without it.
        if found == len(MIGRATIONS):
            return
        with self.transaction(writes=True) as connection:
            found = self._own_format(connection)  # Another process may have been quicker.
            connection.create_aggregate("decimal_total", 1, DecimalTotal)  # type: ignore[arg-type]  # Stubs allow only int.
            with self._faults(f"could not be upgraded from format {found}, and is unchanged" if found else _UNUSABLE):
                for statement in chain.from_iterable(MIGRATIONS[found:]):
                    connection.execute(statement)
            connection.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    # SQLite does not wait for the lock that this takes, and several processes may be creating the store at once.
    @tenacity.retry(
        retry=tenacity.retry_if_exception(lambda error: _code(error) == sqlite3.SQLITE_BUSY),
        wait=tenacity.wait_random(0.005, 0.05),
        stop=tenacity.stop_after_delay(LOCK_WAIT_SECONDS),
        reraise=True,
    )
    def _use_write_ahead_log(self) -> None:
        with self._lock:
            self._connection().execute("PRAGMA journal_mode = WAL")

    def _own_format(self, connection: sqlite3.Connection) -> int:
        marks = ("SELECT count(*) FROM sqlite_master", "PRAGMA application_id", "PRAGMA user_version")
        if any(connection.execute(mark).fetchone()[0] for mark in marks) and not self._is_ours(connection):
            raise self._not_ours()
        return self._format(connection)

    def _too_new(self, connection: sqlite3.Connection) -> StoreError:
        if not self._is_ours(connection):
            return self._not_ours()
        versions = f"has format {self._format(connection)}, and this tierroute reads up to {len(MIGRATIONS)}"
        return StoreError(f"the store {self.path} {versions}; upgrade tierroute")

    def _not_ours(self) -> StoreError:
        return StoreError(f"{self.path} is another program's database; give the store a file of its own")

    @staticmethod
    def _is_ours(connection: sqlite3.Connection) -> bool:
        return bool(connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID)

    @staticmethod
    def _format(connection: sqlite3.Connection) -> int:
        return int(connection.execute("PRAGMA user_version").fetchone()[0])

    @contextmanager
    def _faults(self, otherwise: str = _UNUSABLE) -> Iterator[None]:
        try:
            yield
        except _FAULTS as error:
            raise self._error(error, otherwise) from error

    def _error(self, fault: Exception, otherwise: str = _UNUSABLE) -> StoreError:
        if isinstance(fault, InvalidOperation):
            return damaged(self.path, "a quota's total is not a number")
        return StoreError(f"the store {self.path} {_CAUSES.get(_code(fault), otherwise)} ({fault})")


def _code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


class _ForkGuard:
    """A hook that closes every connection before a fork, such as that of a web server which loads the app first.

    A child inherits SQLite's record of its locks, but not the locks, and that misleads even its new connections. The
    parent, on closing, would think itself the last user, and remove the log that the child is still committing to.
    """

    def __init__(self) -> None:
        self._files: WeakSet[SqliteFile] = WeakSet()
        self._lock = threading.Lock()
        self._closed = ExitStack()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before, after_in_parent=self._after, after_in_child=self._after)

    def watch(self, file: SqliteFile) -> None:
        with self._lock:
            self._files.add(file)

    def _before(self) -> None:
        self._lock.acquire()
        for file in self._files:
            self._closed.enter_context(file.kept_closed())

    def _after(self) -> None:
        self._closed.close()
        self._lock.release()


_FORKS = _ForkGuard()
