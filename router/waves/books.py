"""Keeps a batch's message batches in its store: their notes as a small journal, and their results in its runs."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime
from decimal import Decimal
from itertools import takewhile
from typing import cast

from tierroute.router.backend.message_batches import Outcome
from tierroute.router.lifecycle.deletion import leased
from tierroute.router.lifecycle.setup import Setup
from tierroute.router.meter.batching import read_outcome
from tierroute.router.meter.reservations import cost_of
from tierroute.router.run.journal import fold, info_of, record, recover
from tierroute.router.store import CallReservingStore, Store
from tierroute.router.store.access import each_run, in_store
from tierroute.router.store.lease import HeldLease, holding
from tierroute.schemas.errors import RunBusyError
from tierroute.schemas.journal import BatchCollected, BatchNoted, CallReserved
from tierroute.schemas.models import Model
from tierroute.schemas.runs import RunInfo, RunQuery, RunSubtype
from tierroute.steps.state.run_state import RunState

_BUSY_POLL_SECONDS = 0.25
_MAY_HAVE_OPEN_CALLS: Sequence[RunSubtype] = ("running", "interrupted", "waiting")
"""In the order in which a run passes through them, so that none slips between two lists."""


def close_calls(setup: Setup, state: RunState, batch_id: str | None, outcomes: Mapping[int, Outcome]) -> None:
    """Record the outcomes of the open calls at these positions, and settle them. No code of the workflow runs."""
    record(BatchCollected(batch_id=batch_id), state)
    for position, outcome in outcomes.items():
        agent = state.agent((reserved := state.calls_in_batches[position]).agent)
        model = agent.header.models.get(reserved.model) or model_named(setup, reserved.model)
        record(ended := read_outcome(reserved, outcome, model, setup.workflow.table), agent)
        # Before the journal is stored: after a crash the result is read again, and settling twice changes nothing.
        if reserved.batch and reserved.batch.call_id:
            cast(CallReservingStore, setup.store).settle_call(reserved.batch.call_id, cost_of(reserved, ended))


class StoredBooks:
    """The books of one `batch_id`, whose runs' ids begin with `prefix`."""

    def __init__(self, setup: Setup, prefix: str, tenant: str | None) -> None:
        self._setup, self._store, self._prefix, self._tenant = setup, setup.store, prefix, tenant
        self._notes_id, self._cancellations_id = f"{prefix}waves", f"{prefix}cancellations"
        self._held: HeldLease | None = None
        self._stored: list[BatchNoted] = []

    def key_of(self, run_id: str, reserved: CallReserved) -> str:
        return f"{run_id.removeprefix(self._prefix)}-{reserved.position}"

    @asynccontextmanager
    async def turn(self, *, waits: bool = True) -> AsyncIterator[Sequence[BatchNoted]]:
        """One process at a time collects and sends. None has the lease while it only waits for a batch."""
        async with self._holding(self._notes_id, waits=waits) as self._held:
            self._stored = await self.notes()
            yield self._stored

    async def notes(self) -> list[BatchNoted]:
        return await self._read(self._notes_id)

    async def cancellations(self) -> list[BatchNoted]:
        return await self._read(self._cancellations_id)

    async def note_cancellation(self) -> None:
        """In a journal of its own, as the other's lease may be held for as long as a wave's tools take."""
        async with self._holding(self._cancellations_id, waits=True) as held:
            await self._append(held, await self.cancellations(), _mark())

    async def note_end_of_round(self) -> None:
        """A round lasts until every item has had a result, however many passes that takes."""
        await self.note(_mark())

    def round_began_at(self) -> float:
        """Now, unless an earlier pass has left one unfinished."""
        of_this_round = [*takewhile(lambda note: note.nonce, reversed(self._stored))]
        return of_this_round[-1].at if of_this_round else time.time()

    async def has_failed_in_api(self, run_id: str, *, since: float) -> bool:
        info = await in_store(self._store, self._store.info, run_id)
        return bool(info and info.subtype == "error_api" and info.retryable and info.updated_at.timestamp() > since)

    async def note(self, batch: BatchNoted) -> None:
        assert self._held is not None
        await self._append(self._held, self._stored, batch)

    async def deliver(self, batch: BatchNoted, results: Sequence[tuple[str, Outcome]]) -> None:
        by_run: defaultdict[str, dict[int, Outcome]] = defaultdict(dict)
        for key, outcome in results:
            run, _, position = key.rpartition("-")
            by_run[self._prefix + run][int(position)] = outcome
        for run_id, outcomes in by_run.items():
            await self._settle(run_id, batch, outcomes)

    async def close_rest(self, batch: BatchNoted, outcome: Outcome) -> None:
        """Only the runs know which calls joined a batch, so all that wait are read. That is rare."""
        for subtype in _MAY_HAVE_OPEN_CALLS:
            for run_id in await in_store(self._store, self._run_ids, subtype):
                if positions := await in_store(self._store, _open_positions, self._store, run_id, batch):
                    await self._settle(run_id, batch, dict.fromkeys(positions, outcome))

    def _run_ids(self, subtype: RunSubtype) -> list[str]:
        runs = each_run(self._store, RunQuery(subtype=subtype, tenant=self._tenant))
        return [info.run_id for info in runs if info.run_id.startswith(self._prefix)]

    async def _settle(self, run_id: str, batch: BatchNoted, outcomes: Mapping[int, Outcome]) -> None:
        """A run is busy while a resume looks at it, and after a kill until its lease ends."""
        assert self._held is not None
        while True:
            self._held.require()
            with suppress(RunBusyError):
                await in_store(self._store, _settle_in_run, self._setup, run_id, batch, outcomes)
                return
            await asyncio.sleep(_BUSY_POLL_SECONDS)

    @asynccontextmanager
    async def _holding(self, record_id: str, *, waits: bool) -> AsyncIterator[HeldLease]:
        async with AsyncExitStack() as stack:
            while True:
                try:
                    held = await stack.enter_async_context(holding(self._store, record_id, self._setup.lease_seconds))
                    break
                except RunBusyError:
                    if not waits:
                        raise
                await asyncio.sleep(_BUSY_POLL_SECONDS)
            yield held

    async def _read(self, record_id: str) -> list[BatchNoted]:
        entries = await in_store(self._store, self._store.read, record_id)
        return [entry for entry in entries if isinstance(entry, BatchNoted)]

    async def _append(self, held: HeldLease, stored: list[BatchNoted], note: BatchNoted) -> None:
        note.position = len(stored)
        info = RunInfo(
            run_id=held.lease.run_id,
            tenant=self._tenant,
            kind="batch",
            subtype="paused",  # Which a store neither forgets nor is slow to sync.
            step="",
            pending=[],
            retryable=False,
            cost_usd=Decimal(0),
            simulated=note.simulated,
            origin=None,
            started_at=datetime.fromtimestamp((stored[0] if stored else note).at, UTC),
            updated_at=datetime.fromtimestamp(note.at, UTC),
        )
        await held.append([note], info)
        stored.append(note)


def _mark() -> BatchNoted:
    """A note of no message batch, which only tells when something happened."""
    return BatchNoted(nonce="", state="closed", at=time.time())


def _settle_in_run(setup: Setup, run_id: str, batch: BatchNoted, outcomes: Mapping[int, Outcome]) -> None:
    with leased(store := setup.store, run_id) as lease:
        if not (entries := store.read(run_id)):
            return
        state = fold(entries)
        positions = [each.position for each in _open_in(state, batch)]
        if unsettled := {position: outcomes[position] for position in positions if position in outcomes}:
            if state.stopped is None:
                recover(state)
            close_calls(setup, state, batch.batch_id, unsettled)
            store.append(lease, state.entries[len(entries) :], info_of(state))


def _open_in(state: RunState, batch: BatchNoted) -> list[CallReserved]:
    return [each for each in state.calls_in_batches.values() if each.batch and each.batch.nonce == batch.nonce]


def _open_positions(store: Store, run_id: str, batch: BatchNoted) -> list[int]:
    entries = store.read(run_id)
    return [each.position for each in _open_in(fold(entries), batch)] if entries else []


def model_named(setup: Setup, model_id: str) -> Model:
    """For one that came into the workflow after its run began, and may have left it again."""
    rows = (agent.workflow.table.find(model_id) for agent in setup.agents)
    return next(filter(None, rows), setup.workflow.table.dearest)
