"""Finds rules and matchers that could never apply. A typo in one would otherwise leave a tool unguarded."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tierroute.router.workflow.graph import Workflow, within_reach
from tierroute.router.workflow.subagent import Subagent, subagents_of
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.limits import Permissions
from tierroute.schemas.spec import suggest
from tierroute.steps.hooks import Hook
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.permissions.formats import formats_of
from tierroute.steps.permissions.rules import ORDERINGS, BadRule, Condition, parse_rule
from tierroute.steps.tools.builtin import Builtin
from tierroute.steps.tools.tool import Tool
from tierroute.steps.values.json_data import as_text
from tierroute.steps.values.shapes import Shape

Tools = Sequence[Tool[..., Any]]


def rule_faults(workflow: Workflow) -> Iterator[WorkflowError]:
    steps = list(workflow.steps.values())
    yield from _faults(workflow.permissions, workflow.hooks, steps, None)
    for step in steps:
        yield from _faults(step.rules or Permissions(), step.hooks, [step], step.name)


def _faults(
    rules: Permissions, hooks: Sequence[Hook], steps: list[BaseStep], owner: str | None
) -> Iterator[WorkflowError]:
    tools = [tool for step in steps for tool in within_reach(step)]
    served = [name for step in steps for name in _server_tools(step)]
    nobody = "this step has no" if owner else "no step has a"
    for kind in ("allow", "deny", "ask", "hold"):
        for index, text in enumerate(getattr(rules, kind)):
            try:
                _check_rule(text, kind, tools, served, nobody)
            except BadRule as error:
                yield WorkflowError(f"permissions: {kind}: {error}", step=owner, option=("permissions", kind, index))
    for index, hook in enumerate(hooks):
        noun = "subagent" if hook.event.startswith("Subagent") else "tool"
        names = dict.fromkeys(tool.name for tool in tools if noun == "tool" or isinstance(tool, Subagent))
        if hook.matcher not in (None, "*") and (unmatched := _unmatched(hook, names)):
            problem = f"hooks: matcher: {nobody} {noun} that matches {unmatched!r}; {suggest(unmatched, names)}"
            yield WorkflowError(problem, step=owner, option=("hooks", index, "matcher"))


def _server_tools(step: BaseStep) -> Iterator[str]:
    yield from step.server_tools
    for subagent in subagents_of(step).values():
        for inner in subagent.workflow.steps.values():
            yield from _server_tools(inner)


def _unmatched(hook: Hook, names: Collection[str]) -> str | None:
    """The matcher if it matches no tool, or else a plain name among its alternatives that no tool has."""
    if not any(map(hook.matches, names)):
        return hook.matcher
    alternatives = (hook.matcher or "").split("|") if {"(", "["}.isdisjoint(hook.matcher or "") else []
    return next((name for name in alternatives if re.fullmatch(r"[\w-]+", name) and name not in names), None)


def _check_rule(text: str, kind: str, tools: Tools, served: Sequence[str], nobody: str) -> None:
    try:
        rule = parse_rule(text)
    except BadRule as error:
        raise BadRule(f"{text}: {error}") from None
    named = [tool for tool in tools if rule.names(tool.name)]
    if (on_server := next(filter(rule.names, served), None)) and (rule.conditions or kind in ("ask", "hold")):
        raise BadRule(f"{text}: {on_server} runs on the API's servers, so it can only be allowed or denied outright")
    if not (named or on_server):
        known = dict.fromkeys([*(tool.name for tool in tools), *served])
        raise BadRule(f"{nobody} tool {rule.tool!r}; {suggest(rule.tool, known)}")
    if kind == "hold" and not any(tool.writes for tool in named):
        raise BadRule(f"{text}: only a write can be held, and {rule.tool} does not write")
    if kind == "hold" and (builtin := next((t for t in named if isinstance(t, Builtin) and t.writes), None)):
        raise BadRule(f"{text}: {builtin.name} is a built-in tool, which cannot run after its step; use `ask`")
    arguments = Shape.union(tool.takes for tool in named)
    for condition in rule.conditions:
        if problem := _condition_problem(condition, arguments, restricts=kind != "allow"):
            raise BadRule(f"{text}: {problem}")


def _condition_problem(condition: Condition, arguments: Shape, *, restricts: bool) -> str | None:
    for depth, name in enumerate(condition.path):
        if not arguments.along(condition.path[: depth + 1]):
            return f"there is no argument {name!r}; {suggest(name, arguments.along(condition.path[:depth]).fields)}"
    name, shape = ".".join(condition.path), arguments.along(condition.path)
    types = {form.get("type") for form in shape.forms} - {"null"}
    if types == {"object"}:
        return f"{name} is an object; test one of its fields"
    if shape.is_enumerable:
        verdicts = [condition.holds_for(value, restricts=restricts) for value in shape.listed]
        never = not any(verdicts) or (condition.comparison == "!=" and all(verdicts))
        return f"{name} is never that; {suggest(condition.operand, map(as_text, shape.listed))}" if never else None
    is_pattern = "*" in condition.operand and any(form.get("format") == "decimal" for form in shape.forms)
    if (
        types <= {"number", "integer"}
        and not is_pattern
        and condition.comparison not in ORDERINGS
        and not condition.fits_a_number
    ):
        return f"{name} is a number, and never {condition.operand!r}"
    return _value_problem(condition, name, shape)


def _value_problem(condition: Condition, name: str, shape: Shape) -> str | None:
    formats, operand = formats_of(shape), condition.operand
    if "*" in operand or condition.comparison in ORDERINGS:
        return None
    if condition.means_null and shape.admits(None):
        return None
    is_formatted = len(formats) == sum(form.get("type") != "null" for form in shape.forms)
    if formats and is_formatted and all(each.read(operand) is None for each in formats):
        return f"{name} is {formats[0].noun}, and never {operand!r}; write one such as {formats[0].example}"
    return None
