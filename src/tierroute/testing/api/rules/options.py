"""Rules for everything beside the messages: output limit, effort, thinking, stop sequences and tools."""

import re

from tierroute.schemas.models import Model
from tierroute.testing.api.rules.shapes import is_custom
from tierroute.testing.api.traits import Traits
from tierroute.testing.wire.blocks import Json
from tierroute.testing.wire.errors import Rejected

_MIN_THINKING_BUDGET = 1024
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_PROPERTY_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")


def check_options(body: Json, model: Model, traits: Traits) -> None:
    _check_max_tokens(body.get("max_tokens", 0), model)
    _check_effort(effort_of(body), model)
    _check_thinking(body, model, traits)
    _check_stop_sequences(body.get("stop_sequences") or [])
    _check_tools(body.get("tools", []))
    _check_tool_choice(body, traits)


def effort_of(body: Json) -> str | None:
    effort: str | None = body.get("output_config", {}).get("effort")
    return effort


def forces_tool(body: Json) -> bool:
    return body.get("tool_choice", {}).get("type") in ("any", "tool")


def will_think(body: Json, traits: Traits) -> bool:
    mode = body.get("thinking", {}).get("type")
    switched_on = traits.thinks_by_default if mode is None else mode in ("adaptive", "enabled")
    return switched_on and not forces_tool(body)


def _check_max_tokens(max_tokens: int, model: Model) -> None:
    if max_tokens < 0:
        raise Rejected("max_tokens: Input should be greater than or equal to 0")
    if max_tokens > model.max_output_tokens:
        raise Rejected(
            f"max_tokens: {max_tokens} > {model.max_output_tokens}, "
            f"which is the maximum allowed number of output tokens for {model.id}"
        )


def _check_effort(effort: str | None, model: Model) -> None:
    if effort is not None and effort not in model.efforts:
        supported = ", ".join(model.efforts) or "none"
        raise Rejected(f"This model does not support effort level {effort!r}. Supported levels: {supported}.")


def _check_thinking(body: Json, model: Model, traits: Traits) -> None:
    if "thinking" not in body:
        return
    mode = body["thinking"]["type"]
    if mode not in traits.thinking_modes:
        raise Rejected(f"thinking.type: {mode!r} is not supported for {model.id}")
    if traits.thinks_by_default and mode != "adaptive" and effort_of(body) in ("xhigh", "max"):
        raise Rejected(f"thinking.type: {mode!r} is not supported at effort {effort_of(body)!r}")
    if mode == "enabled":
        budget = body["thinking"]["budget_tokens"]
        if budget < _MIN_THINKING_BUDGET:
            raise Rejected(f"thinking.budget_tokens: Input should be greater than or equal to {_MIN_THINKING_BUDGET}")
        if "max_tokens" in body and budget >= body["max_tokens"]:
            raise Rejected("`max_tokens` must be greater than `thinking.budget_tokens`")
        if forces_tool(body):
            raise Rejected("Thinking may not be enabled when tool_choice forces tool use.")


def _check_stop_sequences(sequences: list[object]) -> None:
    for index, sequence in enumerate(sequences):
        if not isinstance(sequence, str):
            raise Rejected(f"stop_sequences.{index}: Input should be a valid string")
        if not sequence.strip():
            raise Rejected("stop_sequences: each stop sequence must contain non-whitespace")


def _check_tools(tools: list[Json]) -> None:
    names = [str(tool["name"]) for tool in tools if "name" in tool]
    if len(set(names)) < len(names):
        raise Rejected("tools: Tool names must be unique.")
    for index, tool in enumerate(tools):
        if is_custom(tool):
            _check_custom_tool(tool, f"tools.{index}.custom")


def _check_custom_tool(tool: Json, path: str) -> None:
    schema = tool["input_schema"]
    if not _TOOL_NAME.fullmatch(tool["name"]):
        raise Rejected(f"{path}.name: String should match pattern '^{_TOOL_NAME.pattern}$'")
    if "type" not in schema:
        raise Rejected(f"{path}.input_schema.type: Field required")
    if schema["type"] != "object":
        raise Rejected(f"{path}.input_schema.type: Input should be 'object'")
    if schema.keys() & {"oneOf", "anyOf", "allOf"}:
        raise Rejected(f"{path}.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level")
    if not isinstance(properties := schema.get("properties") or {}, dict):
        raise Rejected(f"{path}.input_schema.properties: Input should be a valid dictionary")
    if not all(map(_PROPERTY_KEY.fullmatch, properties)):  # The API does not look at the keys of nested objects.
        raise Rejected(
            f"{path}.input_schema.properties: Property keys should match pattern '^{_PROPERTY_KEY.pattern}$'"
        )


def _check_tool_choice(body: Json, traits: Traits) -> None:
    if not forces_tool(body):
        return
    if not traits.forced_tool_choice:
        raise Rejected('tool_choice: type "tool" and "any" are not supported for this model')
    names = [tool.get("name") for tool in body.get("tools", ())]
    if not names:
        raise Rejected("tool_choice: a tool can be forced only when `tools` is given")
    if "name" in body["tool_choice"] and body["tool_choice"]["name"] not in names:
        raise Rejected(f"tool_choice: Tool {body['tool_choice']['name']!r} not found in provided tools")
