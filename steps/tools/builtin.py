"""An outside runtime's own tool, described so that hooks, rules and approvals treat it as any other."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel

from tierroute.schemas.errors import TierrouteError, ToolError
from tierroute.steps.tools.tool import Tool


class BuiltinFailed(TierrouteError):
    """The runtime ran the call and reports an error, which does not say whether it had an effect first."""


def _outside_its_runtime(**arguments: Any) -> Any:
    raise ToolError("not run, as a built-in tool runs only while its step's runtime does")


@dataclass(frozen=True, kw_only=True)
class Builtin(Tool[..., Any]):
    """Stands in for a tool that the runtime runs.

    Attributes:
        arguments: What rules can test. A field's alias is its name in a call, and one that is `None` is left out.
    """

    fn: Callable[..., Any] = _outside_its_runtime
    arguments: type[BaseModel]

    @cached_property
    def _arguments(self) -> type[BaseModel]:
        return self.arguments

    def run_by(self, fn: Callable[..., Any]) -> Self:
        """For one call. It is a plain copy, since building a tool anew is slow."""
        bound = copy(self)
        object.__setattr__(bound, "fn", fn)
        return bound
