"""Forks: a new run with the start of another's journal. A run and all its forks make each write once between them."""

import time
from dataclasses import replace

from tierroute.router.run.journal import fold, record
from tierroute.router.store import Store
from tierroute.router.store.access import each_run
from tierroute.schemas.errors import InputError
from tierroute.schemas.journal import Entry, Forked, PastWrite, RunStarted, StepStarted, WritesInherited
from tierroute.schemas.runs import RunQuery
from tierroute.schemas.spec import suggest
from tierroute.steps.state.run_state import RunState
from tierroute.steps.tools.past_writes import known_writes


def forked(entries: list[Entry], run_id: str, at: str, visit: int) -> RunState:
    """The new run, about to enter the step `at`."""
    header = entries[0]
    assert isinstance(header, RunStarted)
    visits = [entry for entry in entries if isinstance(entry, StepStarted) and not entry.agent]
    wanted = [entry for entry in visits if entry.step == at]
    if not wanted:
        entered = dict.fromkeys(entry.step for entry in visits)
        raise InputError(f"run {header.run_id!r} has not entered a step {at!r}; {suggest(at, entered)}")
    if type(visit) is not int or not 1 <= visit <= len(wanted):
        raise InputError(f"visit: run {header.run_id!r} has visits 1 to {len(wanted)} of {at!r}, not {visit!r}")
    own_header = replace(header, run_id=run_id, thread=None, origin=header.origin or header.run_id, at=time.time())
    state = fold([own_header, *entries[1 : wanted[visit - 1].position]])
    record(Forked(step=at, visit=visit, parent=header.run_id), state)
    return state


def relatives(store: Store, header: RunStarted, *, itself: bool = False) -> list[RunState]:
    origin = header.origin or header.run_id
    ids = {origin, *(info.run_id for info in each_run(store, RunQuery(origin=origin)))}
    ids -= set() if itself else {header.run_id}
    states = (fold(entries) for entries in map(store.read, sorted(ids)) if entries)
    # The id of an original that was deleted may be a stranger's now.
    return [state for state in states if state.header.seed == header.seed]


def relatives_writes(store: Store, header: RunStarted) -> list[PastWrite]:
    return [write for state in relatives(store, header) for write in known_writes(state)]


def inherit(state: RunState, writes: list[PastWrite]) -> None:
    """They go into the run's own journal, which then knows of them even if its relatives are deleted."""
    own = {write.started.key for write in state.writes}
    # Relatives may know one write at different stages, and its outcome counts.
    stages = sorted([*state.relatives_writes.values(), *writes], key=lambda write: write.finished is not None)
    latest = {write.started.key: write for write in stages}
    if news := [write for key, write in latest.items() if key not in own and state.relatives_writes.get(key) != write]:
        record(WritesInherited(writes=news), state)
