"""What a variant can change in one step: what it offers, and any prompt, tools and permission mode that it has."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.limits import Permissions
from tierroute.schemas.spec import suggest
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.tools.tool import Tool

_FIELDS_NEEDED = {"prompt": {"prompt"}, "tools": {"tools", "permissions"}, "permissions.mode": {"permissions"}}


def options_of(step: BaseStep) -> list[str]:
    has = {field.name for field in fields(step)}
    more = [option for option, needed in _FIELDS_NEEDED.items() if step.varied_options and needed <= has]
    return [*dict.fromkeys([*step.varied_options, *more])]


def with_option(step: BaseStep, option: str, value: Any) -> BaseStep:
    if option == "permissions.mode":
        return step.with_option("permissions", replace(step.rules or Permissions(), mode=value))
    if option == "tools" and option not in step.varied_options:
        return _with_only_tools(step, value)
    return step.with_option(option, value)


def _with_only_tools(step: BaseStep, wanted: Any) -> BaseStep:
    """The others are hidden by a deny rule and not removed, so that rules and hooks which name them stay valid."""
    own, rules = {**step.toolbox, **step.server_tools}, step.rules or Permissions()
    kept = _selected(own, wanted if isinstance(wanted, list | tuple) else [wanted])
    denied = [*dict.fromkeys([*rules.deny, *(name for name in own if name not in kept)])]
    step = step.with_option("tools", [*(own | kept).values()])
    return step.with_option("permissions", replace(rules, deny=denied))


def _selected(own: Mapping[str, Any], wanted: Sequence[Any]) -> dict[str, Any]:
    """By name. Each of `wanted` is a tool or the name of one of `own`. Names that begin with `-` mean all but those."""
    names = [each for each in wanted if isinstance(each, str)]
    for name in (each.removeprefix("-") for each in names):
        if name not in own:
            raise WorkflowError(f"the step has no tool {name!r}; {suggest(name, own)}")
    if not (removed := [name[1:] for name in names if name.startswith("-")]):
        return {_name_of(each): own[each] if isinstance(each, str) else each for each in wanted}
    if len(removed) < len(wanted):
        raise WorkflowError("name the tools to keep, or with `-` those to take away, but not both")
    return {name: tool for name, tool in own.items() if name not in removed}


def _name_of(tool: Any) -> str:
    """A server tool is a mapping, and may have only a type."""
    if isinstance(tool, Mapping):
        return str(tool.get("name") or tool.get("type"))
    return tool.name if isinstance(tool, Tool) else str(tool)
