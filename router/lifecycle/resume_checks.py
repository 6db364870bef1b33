"""What has changed in a workflow, of all that a stored run depends on.

Prompts, descriptions, budgets, rules and the steps that the run has not entered may change freely.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tierroute.router.workflow.graph import Workflow
from tierroute.router.workflow.subagent import subagents_of
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.journal import CallAnswered, ModelSwitched
from tierroute.steps.state.run_state import RunState

_PINNED_ONCE_LEFT = ("kind", "output", "edges")


class Switch(NamedTuple):
    """An entry that gives a step another model, and the agent whose step it is."""

    agent: RunState
    entry: ModelSwitched


def require_same(workflow: Workflow, state: RunState, *, may_switch: bool = False) -> None:
    """With `may_switch`, whatever `model_switches` gives is about to be recorded."""
    agents = list(_open_agents(workflow, state))
    if changes := list(dict.fromkeys(change for agent in agents for change in _changes(*agent, may_switch))):
        remedy = "Resume it with the workflow as it was, or fork it at a step before the change"
        if not may_switch and model_switches(workflow, state):
            remedy += ". To go on with the new model, resume it with switch_model=True, or --switch-model"
        raise WorkflowError(
            f"run {state.header.run_id!r} cannot go on, as its workflow has changed: {'; '.join(changes)}. {remedy}"
        )


def model_switches(workflow: Workflow, state: RunState) -> list[Switch]:
    """One for each step that is still to be continued, and has another model now."""
    return [switch for agent in _open_agents(workflow, state) for switch in _switches(*agent)]


def _switches(workflow: Workflow, state: RunState) -> Iterator[Switch]:
    for name, pins in state.pins.items():
        step = workflow.model_steps.get(name)
        if step and pins.get("model") != (pin := workflow.pins[name]["model"]) and _goes_on(workflow, state, name):
            row, visit = state.models.get(step.model) or workflow.models[step.model], state.path.count(name)
            yield Switch(
                state, ModelSwitched(step=name, visit=visit, model=step.model, effort=step.effort, row=row, pin=pin)
            )


def _changes(workflow: Workflow, state: RunState, may_switch: bool) -> Iterator[str]:
    if state.header.first_step != workflow.first:
        yield f"it began at the step {state.prefix + state.header.first_step!r}, and {workflow.first!r} is first now"
    if state.next_step and state.next_step not in workflow.steps:
        yield f"the step {state.prefix + state.next_step!r} is gone"
    for name, pins in state.pins.items():
        label = f"the step {state.prefix + name!r}"
        if name not in workflow.steps:
            yield f"{label} is gone"
            continue
        now = workflow.pins[name]
        for aspect in pins if _goes_on(workflow, state, name) else _PINNED_ONCE_LEFT:
            if pins[aspect] != now.get(aspect) and not _may_differ(workflow, state, name, aspect, may_switch):
                yield f"{label} differs in its {aspect}" if aspect in now else f"{label} has lost its {aspect}"


def _may_differ(workflow: Workflow, state: RunState, name: str, aspect: str, may_switch: bool) -> bool:
    is_model_step = name in workflow.model_steps
    if aspect == "model":
        return _lacks_its_model(state, name) or (may_switch and is_model_step)
    return is_model_step and aspect.startswith("tool ") and not _knows_tool(state, name, aspect.removeprefix("tool "))


def _knows_tool(state: RunState, name: str, tool: str) -> bool:
    """Whether the step's model was sent the tool, or has called it all the same.

    A visit pins every tool that its step has, but a conversation keeps the tools that it began with.
    """
    conversation, place = state.conversations.get(name), (state.header.agent, name)
    sent = conversation.settings.get("tools", ()) if conversation else ()
    replies = (each for each in state.entries if isinstance(each, CallAnswered) and (each.agent, each.step) == place)
    return any(block.get("name") == tool for block in (*sent, *(block for reply in replies for block in reply.content)))


def _lacks_its_model(state: RunState, name: str) -> bool:
    """Whether the step stopped at a model that the API does not know, and so can begin again with another."""
    visit = state.visit
    return (visit.step, visit.number) == (name, 1) and visit.lacks_model and visit.last_reply is None


def _goes_on(workflow: Workflow, state: RunState, name: str) -> bool:
    """Whether what the step began is still to be continued: its visit, its conversation, or a write that it holds."""
    step = workflow.steps[name]
    holds = ((agent, visit.step) == (state.header.agent, name) for held in state.held for agent, visit in held.visits)
    is_open = state.visit_is_open and state.visit.step == name
    return is_open or any(holds) or step.continues_conversation


def _open_agents(workflow: Workflow, state: RunState) -> Iterator[tuple[Workflow, RunState]]:
    """The run, and its subagents at any depth that are still to be continued."""
    yield workflow, state
    calls = state.visit.subagents.items() if state.visit_is_open else ()
    unanswered = {started.position for key, started in calls if key not in state.visit.tool_results}
    for step_name, subagent in state.subagents:
        step = workflow.steps.get(step_name)
        tool = subagents_of(step).get(subagent.name) if step else None
        if tool and (subagent.header.agent in unanswered or subagent.held):
            yield from _open_agents(tool.workflow, subagent)
