"""One call of a subagent: a run within a run, on its caller's journal, budgets and rules."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tierroute.router.execution.items import item_of
from tierroute.router.execution.side_by_side import Seat, gravest
from tierroute.router.readers.messages import blocks_of
from tierroute.router.run.budgets import budget_given_after
from tierroute.router.run.hook_calls import HookCalls
from tierroute.router.run.scope import AgentScope
from tierroute.router.runtimes.managed.open_sessions import interrupt_open_sessions
from tierroute.router.runtimes.managed.session import SESSION_NOTE
from tierroute.router.threads import call_user_code
from tierroute.router.workflow.graph import Branch
from tierroute.router.workflow.subagent import Subagent
from tierroute.schemas.errors import InputError, ToolError, describe
from tierroute.schemas.journal import CallAnswered, RunResumed, RunStopped, SubagentStarted
from tierroute.schemas.results import StepError, ToolCall
from tierroute.steps.outcomes import StepFailed, can_go_on
from tierroute.steps.state.records import ModelRequest
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.conversion import to_data_with_gaps

Walk = Callable[[AgentScope], Awaitable[RunStopped]]


async def delegate(walk: Walk, caller: AgentScope, tool: Subagent, turn: int, call: ToolCall, seat: Seat | None) -> Any:
    """Its output as JSON data. Raises `ToolError` if it fails, and lets its `Pause` through to the caller."""
    scope = await scope_within(caller, tool, await _state(caller, tool, turn, call, seat), seat)
    if scope.state.stopped and can_go_on(scope.state.stopped.error):
        scope.record(RunResumed())
    elif scope.state.stopped and _has_overshot(scope.state):
        _pass_on_new_budget(scope, tool.name)
    if scope.state.stopped is None:
        scope.record(await walk(scope))
        await _tell_of_stop(caller, scope, call)
    if fatal_failure(scope.state, tool.name) is None:
        await interrupt_open_sessions(scope)
    _pass_on_failure(scope.state, tool.name)
    return to_data_with_gaps(scope.view.final_output())


async def scope_within(
    caller: AgentScope, tool: Subagent | Branch, state: RunState, seat: Seat | None = None
) -> AgentScope:
    return replace(
        caller,
        workflow=tool.workflow,
        deps=await _deps(caller, tool, state),
        state=state,
        backend=tool.backend or caller.backend,
        retries=caller.retries if tool.retries is None else tool.retries,
        caller=caller,
        stop_signal=seat.signal if seat else caller.stop_signal,
        item=item_of(state, caller),
    )


async def _deps(caller: AgentScope, tool: Subagent | Branch, state: RunState) -> Any:
    if caller.deps is not None or tool.make_deps is None:
        return caller.deps
    try:
        return await call_user_code(tool.make_deps)
    except Exception as error:
        name = state.branch.label if state.branch else state.name
        raise ToolError(f"{name} could not make its deps: {describe(error)}") from error


async def _state(caller: AgentScope, tool: Subagent, turn: int, call: ToolCall, seat: Seat | None) -> RunState:
    if started := caller.state.visit.subagents.get((turn, call.id)):
        return caller.state.agent(started.position)
    try:
        header = tool.workflow.header(caller.state.header.run_id, blocks_of(call.arguments["task"], "task"))
    except InputError as error:
        raise ToolError(str(error)) from None
    caller.record(started := SubagentStarted(turn=turn, call=call, place=seat.place if seat else None))
    caller.journal.begin_agent(header, started)
    await HookCalls(caller, "SubagentStart", tool.name).run(call.id, tool_input=call.arguments)
    return caller.state.agent(started.position)


async def tell_own_stop(scope: AgentScope) -> None:
    if own := HookCalls(scope, "Stop", callers=False):
        await own.run(result=scope.view.result())


async def _tell_of_stop(caller: AgentScope, scope: AgentScope, call: ToolCall) -> None:
    await tell_own_stop(scope)
    if callers := HookCalls(caller, "SubagentStop", call.name):
        await callers.run(call.id, tool_input=call.arguments, result=scope.view.result())


def fatal_failure(state: RunState, name: str) -> StepFailed | None:
    """What stops any run, or is worth a retry, stops the caller's step."""
    assert state.stopped is not None
    if bar := _bar_on_models(state, name):
        return bar
    if (error := state.stopped.error) and can_go_on(error):
        return StepFailed(error.subtype, f"in {name}: {error.reason}", cause=error.cause, retryable=error.retryable)
    return None


def ending_of_group(caller: RunState, raised: Sequence[Exception]) -> Exception:
    """An agent that was refused may be stopped, or wait for a person, before it ends and says so. It still counts."""
    ending = gravest(raised)
    if isinstance(ending, StepFailed) and not ending.bars_models:
        return next(_bars_within(caller, caller.prefix), ending)
    return ending


def _bars_within(caller: RunState, prefix: str) -> Iterator[StepFailed]:
    for agent in (caller.agent(started.position) for started in caller.visit.subagents.values()):
        if agent.stopped and not can_go_on(agent.stopped.error):
            continue
        if bar := _bar_on_models(agent, agent.prefix.removeprefix(prefix).rstrip("/")):
            yield bar
        yield from _bars_within(agent, prefix)


def _bar_on_models(state: RunState, name: str) -> StepFailed | None:
    if (cause := _cause_of_stop(state)) and (cause.subtype == "error_refusal" or _has_overshot(state)):
        return StepFailed(cause.subtype, f"in {name}: {cause.reason}", bars_models=True)
    return None


def _cause_of_stop(state: RunState) -> StepError | None:
    return state.barred_by or (state.stopped.error if state.stopped else None)


def _pass_on_failure(state: RunState, name: str) -> None:
    """The caller's model is told of an ordinary failure."""
    if fatal := fatal_failure(state, name):
        raise fatal
    if error := state.stopped and state.stopped.error:
        dropped = "; the calls that it had held were dropped" if state.proposals else ""
        raise ToolError(f"{name} ended with {error.subtype}: {error.reason}{dropped}")


def _has_overshot(state: RunState) -> bool:
    """Whether it stopped as one of the calls that were open last passed its reservation."""
    if not ((cause := _cause_of_stop(state)) and state.attempts):
        return False
    since = state.attempts[-1].reserved.position
    last = (each for each in state.attempts if each.outcome and each.outcome.position > since)
    return any(_has_passed(state, each, cause.subtype) for each in last)


def _has_passed(state: RunState, request: ModelRequest, subtype: str) -> bool:
    reserved, reply = request.reserved, request.outcome
    conversation = state.agent(reserved.agent).conversations.get(reserved.step)
    # What server tools add is never reserved.
    if not isinstance(reply, CallAnswered) or (conversation and conversation.has_server_tools):
        return False
    if subtype == "error_max_budget_tokens":
        return reply.usage.total_tokens > request.reserved_tokens
    # A hosted request often passes its reservation, which stops nothing while its budgets hold.
    is_hosted = SESSION_NOTE in state.agent(reserved.agent).visit.runtime_notes
    return subtype == "error_max_budget_usd" and (reply.overshoot_usd > 0 if is_hosted else reply.usd > reserved.usd)


def _pass_on_new_budget(scope: AgentScope, name: str) -> None:
    """An overshoot stopped the whole run within this subagent, so a budget given since is meant for it too."""
    stopped = scope.state.stopped
    if not (stopped and (budget := budget_given_after(scope.state, stopped))):
        return
    if stopped.error and scope.state.proposals:  # Its model would go on as if they were still held.
        dropped = "the calls that it had held were dropped"
        raise ToolError(f"{name} ended with {stopped.error.subtype}: {stopped.error.reason}; {dropped}")
    scope.record(RunResumed(budget=budget))
