"""`ManagedAgent`: a step whose loop runs at Anthropic, as a session of Managed Agents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, NonNegativeInt

from tierroute.schemas.limits import Budget, Permissions
from tierroute.schemas.messages import Block
from tierroute.schemas.models import Effort
from tierroute.schemas.spec import repeats, suggest
from tierroute.steps.costs.ceiling import OutputTokenRange
from tierroute.steps.kinds.base import ModelUse, ToolChange
from tierroute.steps.kinds.linear_model import LinearModel
from tierroute.steps.kinds.model import DEFAULT_MAX_TOKENS
from tierroute.steps.kinds.runtime import RuntimeStep
from tierroute.steps.outputs.api_schema import UnusableSchema
from tierroute.steps.outputs.output_type import OutputType
from tierroute.steps.permissions.verdicts import Layers, is_hidden
from tierroute.steps.tools.builtin import Builtin
from tierroute.steps.tools.hosted_builtins import BUILTINS, hosted_builtin
from tierroute.steps.tools.tool import Tool

ANSWER_TOOL = "final_answer"
EXPECTED_OUTPUT = OutputTokenRange(DEFAULT_MAX_TOKENS, least=1024)
"""What is reserved for a reply. The service takes no `max_tokens`, so nothing holds a reply to it."""
_MAX_PROMPT_CHARACTERS, _MAX_TOOLS = 99_000, 254
"""The service's limits, less what the step adds."""
_TERMS = {
    "soft_cap": "one model request can pass its budget",
    "retention": "Anthropic keeps its transcript until it is deleted, outside zero data retention and HIPAA",
}


@dataclass(frozen=True, kw_only=True)
class ManagedAgent(RuntimeStep):
    """A hosted session of Anthropic's Managed Agents, on Sonnet by default. Each visit has a session of its own.

    Attributes:
        accepts: Must have `soft_cap`, as one request can pass a budget, and `retention`, as Anthropic keeps the data.
        model: An alias (`haiku`, `sonnet`, `opus`), or an id from the model table.
        prompt: The system prompt.
        tools: Those made with `@tool`, and subagents. They run in this process.
        builtins: The service's own tools that it may use, such as `bash`, `read` and `web_search`. By default none.
        environment: The id of the cloud or self-hosted environment that runs those. By default a cloud with no network.
        output: Any type that pydantic can validate. Without one, the output is text.
        budget: The soft cap on this step, over all its visits.
        permissions: They can only tighten the router's.
        max_repairs: How often the model may be asked to mend an invalid output.
        effort: How hard the model thinks, where it has that setting.
        sees: The steps whose outputs it is shown; by default, all.
    """

    kind = "managed_agent"
    runtime = "managed"
    is_hosted = True

    accepts: Sequence[Literal["soft_cap", "retention"]] = ()
    model: str = "sonnet"
    prompt: Annotated[str, Field(max_length=_MAX_PROMPT_CHARACTERS)] | None = None
    tools: Annotated[Sequence[InstanceOf[Tool[..., Any]]], Field(max_length=_MAX_TOOLS)] = ()
    builtins: Sequence[str] = ()
    environment: Annotated[str, Field(pattern=r"^env_\w+$")] | None = None
    output: Any = None
    budget: Budget | None = None
    permissions: Permissions | None = None
    max_repairs: NonNegativeInt = 2
    effort: Effort | None = None
    sees: Sequence[str] | None = None

    def __post_init__(self) -> None:
        for index, tool in enumerate(self.tools if isinstance(self.tools, list | tuple) else ()):
            if not isinstance(tool, Tool):
                how = "make one with @tool(writes=...), and name the service's own in `builtins`"
                raise self.fault(f"tools: {getattr(tool, '__name__', tool)!r} is not a tool; {how}", "tools", index)
        super().__post_init__()
        if missing := [term for name, term in _TERMS.items() if name not in self.accepts]:
            remedy = f"To go on all the same, give it accepts={list(_TERMS)}. A Loop has neither drawback"
            raise self.fault(f"accepts: with Managed Agents, {', and '.join(missing)}. {remedy}", "accepts")
        try:
            self.output_type.wire  # noqa: B018 (so that a bad schema fails where it is written)
        except UnusableSchema as error:
            raise self.fault(f"output: {error}", "output") from None
        self._check_names()

    def _check_names(self) -> None:
        for index, name in enumerate(self.builtins):
            if name not in BUILTINS:
                raise self.fault(f"builtins: there is no {name!r}; {suggest(name, BUILTINS)}", "builtins", index)
        for index, repeated in repeats([tool.name for tool in self.tools]):
            raise self.fault(f"tools: two tools are named {repeated!r}", "tools", index)
        for index, tool in enumerate(self.tools):
            if tool.name in (*BUILTINS, ANSWER_TOOL):
                raise self.fault(f"tools: the name {tool.name!r} is taken in a session; choose another", "tools", index)

    @cached_property
    def output_type(self) -> OutputType:
        return OutputType(str if self.output is None else self.output)

    @cached_property
    def limits(self) -> Budget:
        return (self.budget or Budget()).with_step_defaults()

    @property
    def steps_seen(self) -> Sequence[str] | None:
        return self.sees

    @cached_property
    def model_uses(self) -> Sequence[ModelUse]:
        return [ModelUse("model", self.model, self.prompt, None, self.effort, None, EXPECTED_OUTPUT, cache=True)]

    @property
    def own_fallbacks(self) -> Sequence[str] | None:
        """A session keeps its model."""
        return ()

    @property
    def caches_conversation(self) -> bool:
        return True

    @cached_property
    def toolbox(self) -> dict[str, Tool[..., Any]]:
        return {tool.name: tool for tool in (*self.tools, *map(hosted_builtin, self.builtins))}

    @property
    def rules(self) -> Permissions | None:
        return self.permissions

    def tool_definitions(self, layers: Layers) -> list[Block]:
        offered = [tool.definition for name, tool in self.toolbox.items() if not is_hidden(name, layers)]
        if (schema := self.output_type.wire) is None:
            return offered
        description = "Give your final answer. Call it alone, once all other work is done."
        return [*offered, {"name": ANSWER_TOOL, "description": description, "input_schema": schema}]

    def pins(self) -> dict[str, Any]:
        return super().pins() | {"session's model": self.model, "environment": self.environment}

    def with_models_found(self, wire_id: Callable[[str], str], load: Callable[[Path | str], LinearModel]) -> Self:
        return replace(self, model=wire_id(self.model))

    @property
    def varied_options(self) -> Sequence[str]:
        return ("model", "effort", "budget")

    def with_option(self, option: str, value: Any) -> Self:
        if option in ("max_tokens", "thinking"):  # A variant can ask these of every step at once.
            raise self.fault(f"a hosted session takes no {option}; name the steps that are to change")
        if option == "tools":  # It gives back the whole toolbox, of which the built-ins are in `builtins` already.
            value = [tool for tool in value if not isinstance(tool, Builtin)]
        return super().with_option(option, value)

    def with_only_model(self, model: str) -> Self:
        return replace(self, model=model)

    def with_tools(self, change: ToolChange) -> Self:
        return replace(self, tools=[change(tool) for tool in self.tools])
