"""Makes the writes that were held, in order, once a run's last decision stands."""

from tierroute.router.execution.subagent_calls import scope_within
from tierroute.router.execution.tool_calls import Delegate, ToolCalls
from tierroute.router.run.scope import AgentScope
from tierroute.router.workflow.subagent import subagents_of
from tierroute.schemas.errors import ToolError
from tierroute.schemas.journal import ReleaseStarted, StepFinished
from tierroute.schemas.results import StepError
from tierroute.steps.conversation.tool_content import result_data
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.state.proposals import HeldWrite
from tierroute.steps.state.run_state import RunState


async def release(root: AgentScope, delegate: Delegate) -> StepError | None:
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


async def _make(root: AgentScope, held: HeldWrite, delegate: Delegate) -> None:
    """The call goes through the gate of the step that made it, under the rules that are in force now."""
    if root.state.releasing is not held:
        root.record(ReleaseStarted(proposal=held.notice.position))
    scope = root
    for state in (root.state.agent(agent) for agent, _ in held.visits[1:]):
        scope = await scope_within(scope, subagents_of(scope.step)[state.name], state)
    assert held.notice.held is not None
    await ToolCalls(scope, held.notice.turn, delegate).run([held.notice.held])


def _error(held: HeldWrite, why: str, *, retryable: bool = False) -> StepError:
    reason = f"the held call to {held.notice.call.name} {why}"
    return StepError(subtype="error_tool", reason=reason, step=held.step, retryable=retryable)


def untrue_answer(state: RunState) -> StepError | None:
    """Each agent checks its own, since its caller takes that answer at its word."""
    if not (state.proposals and (dropped := _voided_under_answer(state))):
        return None
    reason = f"the answer was drafted while a call to {dropped.notice.call.name} was held, which an error voided"
    return StepError(subtype="error_tool", reason=reason, step=dropped.step.removeprefix(state.prefix))


def _voided_under_answer(state: RunState) -> HeldWrite | None:
    """A write that the agent's answer may announce, though an error has voided it and it was not proposed again."""
    answer = state.last_outcome
    alive = [(held.notice.call.name, held.notice.call.arguments) for held in state.proposals if not held.is_void]
    for held in state.proposals:
        void, call = held.voided_by, held.notice.call
        is_by_own_error = void and void.error and void.agent == state.header.agent
        if not (answer and void and is_by_own_error) or (call.name, call.arguments) in alive:
            continue
        same = [done for done in state.finished if done.has_output and done.output == answer.output]
        # A model that wrote the same again did so knowing of the void.
        is_redrafted = any(done.position > void.position and _is_a_models_own(done, state) for done in same)
        if not is_redrafted and any(held.notice.position < done.position < void.position for done in same):
            return held
    return None


def _is_a_models_own(done: StepFinished, state: RunState) -> bool:
    return done.step in state.conversations and not done.passed_on
