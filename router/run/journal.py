"""Writes a run's journal, keeping its state and its store in step, and closes what a dead worker left open in it."""

import asyncio
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import cache

from tierroute.router.meter.ledger import Queue
from tierroute.router.run.routes import route_of
from tierroute.router.run.spend import spend_of
from tierroute.router.store.lease import HeldLease
from tierroute.schemas.journal import CallFailed, Entry, RunStarted, RunStopped, SubagentStarted, WorkerLost
from tierroute.schemas.results import StepError, waits_for_batch
from tierroute.schemas.runs import RunInfo, RunSubtype
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.branch_order import are_side_by_side


def fold(entries: Sequence[Entry]) -> RunState:
    header, *rest = entries
    assert isinstance(header, RunStarted)
    state = RunState(header)
    for entry in rest:
        state.apply(entry)
    return state


def as_it_was(agent: RunState, position: int) -> RunState:
    """An agent's state before this entry. Its siblings have no part in that, and may be a thousand."""
    is_sibling = cache(lambda other: are_side_by_side(agent.agent(other).place, agent.place))
    state = RunState(agent.root.header)
    for entry in agent.entries[1:position]:
        if is_sibling(entry.agent):
            state.entries.append(entry)
        else:
            state.apply(entry)
    return state.agent(agent.header.agent)


def record(entry: Entry, agent: RunState) -> None:
    if not entry.step:
        entry.step, entry.visit = agent.visit.step, agent.visit.number
    _apply(entry, agent, agent.header.agent)


def _apply(entry: Entry, state: RunState, agent: int) -> None:
    entry.position, entry.at, entry.agent = len(state.entries), time.time(), agent
    state.apply(entry)


class Journal:
    """A run's journal as one worker writes it.

    Entries count at once, and reach the store at the next `commit`, which comes before anything with a cost.
    """

    def __init__(self, held_lease: HeldLease, state: RunState, *, stored: int) -> None:
        self.held_lease = held_lease
        self.state = state
        self.queue = Queue()
        self.writing = asyncio.Lock()
        """Held for each call of a tool that writes, since those go one at a time across the whole run."""
        self._stored = stored
        self._appending = asyncio.Lock()

    def begin_agent(self, header: RunStarted, started: SubagentStarted) -> None:
        _apply(header, self.state, started.position)

    async def commit(self) -> None:
        """Returns only if the store has every entry, and the run is still this worker's."""
        try:
            async with self._appending:  # Another call's commit may still be storing this one's entries.
                if fresh := self.state.entries[self._stored :]:
                    self._stored += len(fresh)  # First, since the append goes through even if this task is cancelled.
                    await self.held_lease.append(fresh, info_of(self.state))
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # A signal handler can exit anywhere, and a later commit would leave a gap.
            self.held_lease.fail(error)
            raise
        self.held_lease.require()


def info_of(state: RunState) -> RunInfo:
    header, stopped = state.header, state.stopped
    error, pending = (stopped.error, stopped.pending) if stopped else (None, [])
    return RunInfo(
        run_id=header.run_id,
        tenant=header.tenant,
        subtype=subtype_of(state),
        step=state.visit.step if stopped else state.next_step or state.visit.step,
        pending=pending,
        retryable=bool(error and error.retryable),
        cost_usd=state.own_usd,
        simulated=state.simulated,
        origin=header.origin,
        started_at=datetime.fromtimestamp(header.at, UTC),
        updated_at=_updated_at(state),
        name=header.name,
        version=header.version,
        tags=header.tags,
        thread=header.thread,
        kind=header.source,
        spend=spend_of(state) if stopped else None,
        route=route_of(state) if stopped else None,
    )


def subtype_of(state: RunState) -> RunSubtype:
    if (stopped := state.stopped) is None:
        return "running"
    if state.calls_in_batches or (stopped.pending and waits_for_batch(stopped.pending)):
        return "waiting"
    return stopped.error.subtype if stopped.error else "paused" if stopped.pending else "success"


def is_as_listed(state: RunState, info: RunInfo) -> bool:
    """Whether no worker appended between the reading of the one and of the other."""
    return _updated_at(state) == info.updated_at


def _updated_at(state: RunState) -> datetime:
    return datetime.fromtimestamp(state.entries[-1].at, UTC)


def recover(state: RunState) -> None:
    """For a run that has not stopped, and that no worker has."""
    record(WorkerLost(), state)
    for reserved in [each.reserved for each in state.attempts if each.outcome is None and not each.reserved.batch]:
        reason = "the worker died before the reply was stored"
        record(CallFailed(reservation=reserved.position, reason=reason, unconfirmed=True), state.agent(reserved.agent))
    record(interruption(state, "its worker died, or lost its store"), state)


def interruption(state: RunState, reason: str) -> RunStopped:
    if doubts := state.open_doubts:
        return RunStopped(pending=doubts)
    step, reply = state.visit.step or state.header.first_step, state.visit.last_reply
    stop_reason = reply.stop_reason if reply else None
    return RunStopped(
        error=StepError(
            subtype="error_during_execution", reason=reason, step=step, stop_reason=stop_reason, retryable=True
        )
    )
