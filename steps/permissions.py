"""Whether a tool may run. Only the rules and the tool's own declaration decide; no text does."""

from typing import Any, Literal

from tierroute.schemas.limits import Permissions
from tierroute.steps.tools import Tool


def permission_for(tool: Tool[..., Any], rules: Permissions) -> Literal["allow", "ask", "deny"]:
    if tool.name in rules.deny:
        return "deny"
    if tool.name in rules.ask:
        return "ask"
    return "allow" if tool.name in rules.allow or not tool.writes else "ask"
