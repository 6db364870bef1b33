"""Makes the writes that were held, in order, once a run's last decision stands."""

from tierroute.router.delegation import scope_within
from tierroute.router.scope import Scope
from tierroute.router.subagent import Subagent
from tierroute.router.tool_calls import Delegate, ToolCalls
from tierroute.schemas.errors import ToolError
from tierroute.schemas.journal import ReleaseStarted
from tierroute.schemas.results import StepError
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.proposals import HeldWrite
from tierroute.steps.tool_content import result_data


async def release(root: Scope, delegate: Delegate) -> StepError | None:
    """The error that stopped the rest, if there is one. Raises `Pause` for an approval or a write in doubt."""
    for held in root.state.proposals:
        try:
            if held.status == "held":
                await _make(root, held, delegate)
        except StepFailed as failure:
            return _error(held, f"was not made: {failure.reason}").model_copy(update={"subtype": failure.subtype})
        except ToolError as error:
            return _error(held, f"was not made: {error}", retryable=True)
        if (outcome := held.outcome) and held.status != "released":
            message = result_data(outcome)["message"]
            is_known = outcome.no_effect and not outcome.blocked_by_doubt
            return _error(held, f"{'was not made' if is_known else 'failed, and may have taken effect'}: {message}")
    return None


async def _make(root: Scope, held: HeldWrite, delegate: Delegate) -> None:
    """The call goes through the gate of the step that made it, under the rules that are in force now."""
    if root.state.releasing is not held:
        root.record(ReleaseStarted(proposal=held.notice.position))
    scope = root
    for state, _ in held.visits[1:]:
        subagent = scope.step.toolbox[state.name]
        assert isinstance(subagent, Subagent)
        scope = await scope_within(scope, subagent, state)
    assert held.notice.held is not None
    await ToolCalls(scope, held.notice.turn, delegate).run([held.notice.held])


def _error(held: HeldWrite, why: str, *, retryable: bool = False) -> StepError:
    reason = f"the held call to {held.notice.call.name} {why}"
    return StepError(subtype="error_tool", reason=reason, step=held.step, retryable=retryable)
