"""A model call that goes into a message batch. Its run pauses, as for a person, and a replay finds the reply."""

from typing import NoReturn

from tierroute.router.meter.batching import BatchingMeter, Deferred
from tierroute.router.meter.calls import ModelCall
from tierroute.router.meter.ledger import Ledger
from tierroute.router.run.scope import AgentScope
from tierroute.schemas.journal import CallFailed, CallReserved, RunStopped
from tierroute.schemas.results import Pending
from tierroute.steps.outcomes import Pause
from tierroute.steps.state.records import ModelRequest
from tierroute.steps.state.run_state import RunState

_REASON = "its model call goes through a message batch, which `map` or `run --each` collects under the same batch id"


async def defer(scope: AgentScope, call: ModelCall, ledger: Ledger, earlier: ModelRequest | None) -> NoReturn:
    """Raises `Pause`, unless the call has failed for good. A plain resume has no wave, and so only pauses again."""
    state, run_id = scope.state, scope.state.root.header.run_id
    waiting = Pause([Pending(id=state.pending_id("batch"), kind="batch", step=state.step_label, reason=_REASON)])
    if scope.wave is None or (earlier and earlier.outcome is None):
        raise waiting
    meter = BatchingMeter(
        **vars(scope.meter), wave=scope.wave, run_id=run_id, next_call_id=lambda: f"{run_id}/{len(state.root.attempts)}"
    )
    try:
        await meter.defer(call, ledger, _last_try(state, earlier))
    except Deferred:
        raise waiting from None


def _last_try(state: RunState, earlier: ModelRequest | None) -> tuple[CallReserved, CallFailed] | None:
    """A run that has failed since, and goes on, is being tried afresh."""
    if not (earlier and earlier.reserved.batch and isinstance(failed := earlier.outcome, CallFailed)):
        return None
    stops = (each for each in state.entries[failed.position :] if isinstance(each, RunStopped) and not each.agent)
    return None if any(stop.error for stop in stops) else (earlier.reserved, failed)
