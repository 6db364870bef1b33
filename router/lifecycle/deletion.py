"""Deletes runs so that their forks and their original go on knowing what they wrote."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from tierroute.router.lifecycle.forks import inherit, relatives
from tierroute.router.lifecycle.hosted_sessions import HostedSessions
from tierroute.router.run.journal import fold, info_of, is_as_listed
from tierroute.router.runtimes.agent_sdk.workspace import remove_workspaces
from tierroute.router.store import Lease, Store, busy
from tierroute.schemas.errors import RunBusyError, StoreError
from tierroute.schemas.journal import PastWrite
from tierroute.steps.state.run_state import RunState
from tierroute.steps.tools.past_writes import known_writes

logger = logging.getLogger("tierroute")

_LEASE_SECONDS = 60


def delete_run(store: Store, run_id: str, sessions: HostedSessions) -> None:
    try:
        store.read(run_id)
    except StoreError:  # A damaged run must be removable too.
        with leased(store, run_id) as lease:
            store.delete(lease)
        logger.warning("Run %r was damaged, so any hosted session or working directory of it is left.", run_id)
    else:
        delete_due(store, run_id, lambda state: state.header.run_id == run_id, sessions)


def delete_due(
    store: Store, run_id: str, is_due: Callable[[RunState], bool], sessions: HostedSessions
) -> tuple[int, list[str]]:
    """Delete a run if it is due, and with it the relatives that are, if it knows of any write.

    Gives how many were deleted, and the ids of all that were judged.
    """
    with leased(store, run_id) as lease:
        if not (entries := store.read(run_id)):
            return 0, []
        if not any(known_writes(state := fold(entries))):
            if is_gone := is_due(state):
                _require_no_call_in_batch(state)
                sessions.delete(state)
                remove_workspaces(state)
                store.delete(lease)
            return int(is_gone), [run_id]
    # No run of a line can write without the lease on its first.
    with leased(store, state.header.origin or run_id) as first:
        line = relatives(store, state.header, itself=True)
        return _delete_from(store, line, is_due, first, sessions), [each.header.run_id for each in line]


def _require_no_call_in_batch(state: RunState) -> None:
    """Its paid result would be lost, its reservation never released, and its item sent again."""
    if state.calls_in_batches:
        run = f"run {state.header.run_id!r}"
        raise RunBusyError(f"{run} has a call in a message batch; collect or cancel its batch first")


def _delete_from(
    store: Store, line: list[RunState], is_due: Callable[[RunState], bool], first: Lease, sessions: HostedSessions
) -> int:
    due = sorted(filter(is_due, line), key=lambda each: each.header.run_id == first.run_id)
    for each in due:
        _require_no_call_in_batch(each)
    writes = [write for each in due for write in known_writes(each)]
    staying = list({*line} - {*due})
    # If none stays, the last to go is told, in case this is cut short.
    for heir in (staying or due[1:][-1:]) if writes else ():
        with _unchanged(store, heir, first) as lease:
            _hand_over(store, lease, heir, writes)
    for each in due:
        with _unchanged(store, each, first) as lease:
            sessions.delete(each)
            remove_workspaces(each)
            store.delete(lease)
    return len(due)


@contextmanager
def leased(store: Store, run_id: str) -> Iterator[Lease]:
    store.claim(lease := Lease(run_id, _LEASE_SECONDS))
    try:
        yield lease
    finally:
        store.release(lease)


@contextmanager
def _unchanged(store: Store, state: RunState, first: Lease) -> Iterator[Lease]:
    """The lease on a run that is still as it was read. A fork with no tool that writes needs only its own to go on."""
    store.renew(first)
    run_id = state.header.run_id
    with nullcontext(first) if run_id == first.run_id else leased(store, run_id) as lease:
        if (info := store.info(run_id)) is None or not is_as_listed(state, info):
            raise busy(run_id)
        yield lease


def _hand_over(store: Store, lease: Lease, heir: RunState, writes: list[PastWrite]) -> None:
    stored = len(heir.entries)
    inherit(heir, writes)
    if news := heir.entries[stored:]:
        for entry in news:
            entry.at = heir.entries[stored - 1].at  # The run is no younger for it.
        store.append(lease, news, store.info(lease.run_id) or info_of(heir))
