"""Writes a run's journal, keeping its state and its store in step."""

import asyncio
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from tierroute.router.tenure import Tenure
from tierroute.schemas.journal import Entry, RunStarted, SubagentStarted
from tierroute.schemas.runs import RunInfo
from tierroute.steps.state import RunState


def fold(entries: Sequence[Entry]) -> RunState:
    header, *rest = entries
    assert isinstance(header, RunStarted)
    state = RunState(header)
    for entry in rest:
        state.apply(entry)
    return state


def record(entry: Entry, agent: RunState) -> None:
    if not entry.step:
        entry.step, entry.visit = agent.visit.step, agent.visit.number
    _apply(entry, agent, agent.header.agent)


def _apply(entry: Entry, state: RunState, agent: int) -> None:
    entry.position, entry.at, entry.agent = len(state.entries), time.time(), agent
    state.apply(entry)


class Journal:
    """Entries count at once, and reach the store at the next `commit`, which comes before anything with a cost."""

    def __init__(self, tenure: Tenure, state: RunState, *, stored: int) -> None:
        self.tenure = tenure
        self.state = state
        self._stored = stored

    def begin_agent(self, header: RunStarted, started: SubagentStarted) -> None:
        _apply(header, self.state, started.position)

    async def commit(self) -> None:
        """Returns only if the store has every entry, and the run is still this worker's."""
        try:
            if fresh := self.state.entries[self._stored :]:
                self._stored += len(fresh)  # First, since the append goes through even if this task is cancelled.
                await self.tenure.append(fresh, info_of(self.state))
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # A signal handler can exit anywhere, and a later commit would leave a gap.
            self.tenure.fail(error)
            raise
        self.tenure.require()


def info_of(state: RunState) -> RunInfo:
    header, stopped = state.header, state.stopped
    error, pending = (stopped.error, stopped.pending) if stopped else (None, [])
    return RunInfo(
        run_id=header.run_id,
        tenant=header.tenant,
        subtype=error.subtype if error else "paused" if pending else "success" if stopped else "running",
        step=state.visit.step,
        pending=pending,
        retryable=bool(error and error.retryable),
        cost_usd=state.own_usd,
        simulated=state.simulated,
        origin=header.origin,
        started_at=datetime.fromtimestamp(header.at, UTC),
        updated_at=_updated_at(state),
    )


def is_as_listed(state: RunState, info: RunInfo) -> bool:
    """Whether no worker appended between the reading of the one and of the other."""
    return _updated_at(state) == info.updated_at


def _updated_at(state: RunState) -> datetime:
    return datetime.fromtimestamp(state.entries[-1].at, UTC)
