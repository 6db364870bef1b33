"""Takes from the SDK's requests what it adds to a conversation: its prompts, its tools and its reminders.

Nothing else of them is sent. The model, its options, the message and the tools' results are the step's own.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from tierroute.router.backend.protocol import Body
from tierroute.router.runtimes.agent_sdk.gateway import blocks_of
from tierroute.router.runtimes.agent_sdk.session import OWN_PROMPT
from tierroute.router.runtimes.surroundings import surroundings
from tierroute.schemas.messages import Block
from tierroute.steps.conversation.encoding import CACHE_MARKER
from tierroute.steps.conversation.tags import note
from tierroute.steps.values.json_data import sendable, text_block


def with_sdk_opening(
    settings: dict[str, Any], first: Body, *, prompt: str, sdk_names: Mapping[str, str], cwd: str, cache: bool
) -> dict[str, Any]:
    """The settings of a conversation, given the step's own and the agent's first request, which was about `prompt`."""
    preamble = [text_block(sendable(block["text"])) for block in first["system"] if block["text"] != OWN_PROMPT]
    own = settings.get("system", [])
    if cache and not any("cache_control" in block for block in own):
        preamble[-1] |= CACHE_MARKER
    # It differs from run to run, so it comes after all that is cached for other runs.
    place = surroundings(cwd, "\n\n".join(text for text in _texts(first["messages"]) if text != prompt))
    offered = {tool["name"]: tool for tool in first.get("tools", ())}
    tools = [
        _unmarked(tool) if tool["name"] in sdk_names else _described(tool, offered[tool["name"]])
        for tool in settings.get("tools", ())
        if sdk_names.get(tool["name"], tool["name"]) in offered
    ]
    changed = settings | {"system": [*preamble, *own, place], "tools": tools}
    return {name: value for name, value in changed.items() if value}


def reminders_in(request: Body) -> list[Block]:
    """What the SDK says after a turn's results. It may quote a file, so it never gets a system message's authority."""
    messages = request["messages"]
    last_turn = max(index for index, message in enumerate(messages) if message["role"] == "assistant")
    return [note("reminder", text) for text in _texts(messages[last_turn + 1 :])]


def _texts(messages: Iterable[Block]) -> list[str]:
    blocks = (block for message in messages for block in blocks_of(message))
    return [sendable(block["text"]).strip() for block in blocks if block["type"] == "text" and block["text"].strip()]


def _unmarked(tool: Block) -> Block:
    return {name: value for name, value in tool.items() if name != "cache_control"}


def _described(stand_in: Block, real: Block) -> Block:
    """The SDK's definition of a built-in, with only the arguments that the gate takes."""
    schema, known = real["input_schema"], stand_in["input_schema"]["properties"]
    properties = {name: each for name, each in schema["properties"].items() if name in known}
    return {
        "name": real["name"],
        "description": real["description"],
        "input_schema": schema | {"properties": properties},
    }
