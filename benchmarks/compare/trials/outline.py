"""A design in outline: its prompts, models, limits, rules and files. The cap takes designs with one outline for one.

It leaves out what a function has captured, so a timestamp or a random id there does not renew the cap. The first
release filed its trials under these digests, so what goes into them must stay as it is.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from tierroute.router.lifecycle.setup import Setup
from tierroute.steps.values.json_data import digest, sendable

# The functions that tierroute makes for subagents, `Router.tiers` and MCP tools, as the first release had them.
_OWN_FUNCTIONS = {
    "Router.as_tool.<locals>.run_alone": "5826194970741cc78438d3c3",
    "_cascade.<locals>.run_check": "691236f08dcf3a535b5033c1",
    "caller.<locals>.call": "c3b11f400994a899816a4d8b",
}


def workflow_outline(setup: Setup) -> str:
    parts: list[Any] = [setup.backend.address]
    for workflow in (member.workflow for member in setup.agents):
        steps = workflow.steps.values()
        limits = [
            {"usd": budget.usd, "tokens": budget.tokens, "turns": budget.turns, "seconds": budget.seconds}
            for budget in (workflow.budget, *(step.limits for step in steps))
        ]
        options = [
            [step.effort, step.room, step.max_repairs, step.sees, step.cache] for step in workflow.model_steps.values()
        ]
        # The release had none of these, so a step that sets one must match no trial of that time.
        newer = (
            step
            for step in workflow.model_steps.values()
            if step.turn_upgrade or step.stop_sequences or not step.thinking
        )
        options += [[step.name] for step in newer]
        rules = [
            [each.mode, each.allow, each.deny, each.ask, each.hold] for step in steps for each in workflow.layers(step)
        ]
        code = [tool.fn for tool in workflow.tools] + [getattr(step, "fn", None) for step in steps]
        code += [hook.fn for hooks in (workflow.hooks, *(step.hooks for step in steps)) for hook in hooks]
        definitions = [tool.definition for tool in workflow.tools]
        parts += [workflow.digest, limits, options, rules, definitions, [function_outline(fn) for fn in code if fn]]
    return digest(to_jsonable_python(sendable(parts)))


def function_outline(fn: Callable[..., Any]) -> str:
    """Its name, and the whole file that it is written in, where there is one."""
    fn = inspect.unwrap(getattr(fn, "func", fn))
    name = str(getattr(fn, "__qualname__", type(fn).__qualname__))
    if name in _OWN_FUNCTIONS and fn.__module__.startswith("tierroute."):
        return _OWN_FUNCTIONS[name]
    try:
        return digest(name, Path(inspect.getfile(fn if inspect.isroutine(fn) else type(fn))).read_text("latin-1"))
    except (OSError, TypeError):
        return name


def is_told_by_outline(fn: Callable[..., Any]) -> bool:
    """Whether no other function can have its outline: it is written under its name in a file, and captures nothing."""
    if not inspect.isfunction(fn) or fn.__closure__:
        return False
    return "<" not in fn.__qualname__ and Path(fn.__code__.co_filename).is_file()
