"""What stored runs have spent. A journal is read only for a run that is listed without that."""

import logging
from collections.abc import Iterable, Iterator

from tierroute.router.lifecycle.archive import Archive
from tierroute.router.run.journal import is_as_listed
from tierroute.router.run.spend import spend_of
from tierroute.router.store import Store
from tierroute.router.store.postgres.store import PostgresStore
from tierroute.router.store.sql_rows import Relisting
from tierroute.router.store.sqlite.store import SqliteStore
from tierroute.schemas.errors import StoreError, UnknownRunError
from tierroute.schemas.runs import RunInfo, SpendLine

logger = logging.getLogger("tierroute")

_RUNS_PER_WRITE = 200


def with_spend(store: Store, infos: Iterable[RunInfo]) -> Iterator[tuple[RunInfo, list[SpendLine]]]:
    """The runs of an older release get theirs listed here, a few at a time, so each journal is read only once.

    A migration could not: it would hold the store's lock for minutes, while the leases of live runs ran out.
    """
    archive, backfill = Archive(store), _Backfill(store)
    for info in infos:
        if (spend := info.spend) is None:
            try:
                state = archive.state(info.run_id)
            except UnknownRunError:  # It was deleted since it was listed.
                continue
            spend = spend_of(state)
            if info.subtype not in ("running", "interrupted") and is_as_listed(state, info):
                backfill.add(Relisting(info.model_copy(update={"spend": spend}), len(state.entries)))
        yield info, spend
    backfill.write()


class _Backfill:
    """Spend that has been read from journals, on its way into the list of runs."""

    def __init__(self, store: Store) -> None:
        self._store = store if isinstance(store, SqliteStore | PostgresStore) else None
        self._due: list[Relisting] = []

    def add(self, run: Relisting) -> None:
        self._due.append(run)
        if len(self._due) >= _RUNS_PER_WRITE:
            self.write()

    def write(self) -> None:
        due, self._due = self._due, []
        try:
            if self._store and due:
                self._store.relist(due)
        except StoreError as error:  # Whoever may only read still gets the right sums.
            logger.warning("the journals of older runs will have to be read again, as %s", error)
            self._store = None
