"""A strict, scriptable simulator of the Anthropic Messages API. docs/testing.md is its reference."""

from tierroute.testing.placeholders import placeholder
from tierroute.testing.request import Request
from tierroute.testing.script import Fault, Reply, ToolUse
from tierroute.testing.simulator import Simulator

__all__ = ["Fault", "Reply", "Request", "Simulator", "ToolUse", "placeholder"]
