"""A `messages` cell as a conversation: the user's messages alone, or a log that has the assistant's too."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from tierroute.benchmarks.cases.cells import is_empty, text_of
from tierroute.schemas.errors import InputError
from tierroute.schemas.messages import Block, Message
from tierroute.steps.values.json_data import joined_text, text_block

_TEXT = ("text", "input_text", "output_text")
_ATTACHMENTS = ("image", "document")
_THINKING = ("thinking", "redacted_thinking")
_PROMPT_ROLES, _TOOL_ROLES = ("system", "developer"), ("tool", "function")

_NO_PROMPTS = "System messages are left out, as each design has its own prompt"
_NO_TOOLS = "Recorded tool calls and their results are left out, as each design has its own tools"
_NO_ANSWER = "The recorded answer to the last message is left out, and is not used as a label"

Warn = Callable[[str], object]


class Conversation(NamedTuple):
    """The fields of a `Case` that say what is sent."""

    text: str
    message: Message | None = None
    earlier: tuple[Message, ...] = ()
    history: tuple[Block, ...] = ()


def conversation_in(cell: Any, where: str, warn: Warn) -> Conversation:
    """With no assistant in it, each message is to be sent. Otherwise all before the user's last is fixed history."""
    items = _items(cell, where)
    if len({isinstance(item, dict) for item in items}) > 1:
        raise InputError(f"{where}: some of the messages have a role and some do not; write them all in one way")
    read = (_turn(item, f"{where}, message {number}", warn) for number, item in enumerate(items, 1))
    turns = [turn for turn in read if turn]
    is_log = any(turn["role"] == "assistant" for turn in turns)
    while turns and turns[-1]["role"] == "assistant":
        turns.pop()
        warn(_NO_ANSWER)
    if not turns:
        raise InputError(f"{where} has no message from the user; add one, or delete the row")
    *before, last = turns
    said = last["content"]
    text, message = (said, None) if isinstance(said, str) else (joined_text(said), said)
    if is_log:
        return Conversation(text, message, history=tuple(before))
    return Conversation(text, message, earlier=tuple(turn["content"] for turn in before))


def _items(cell: Any, where: str) -> list[Any]:
    items, fault = cell, ""
    try:
        items = json.loads(cell, strict=False) if isinstance(cell, str) else cell
    except (ValueError, RecursionError) as error:
        fault = f" ({error.msg} at character {error.pos + 1})" if isinstance(error, json.JSONDecodeError) else ""
    if not isinstance(items, list):
        problem = f'{where}: the messages must be a JSON list, as in ["Hi", "Cancel A-1"], not {cell!r:.60}{fault}'
        raise InputError(f"{problem}. A single message belongs in the column for the text")
    return items


def _turn(item: Any, where: str, warn: Warn) -> Block | None:
    """`None` if nothing of it is for a design to see."""
    turn = {name.casefold(): value for name, value in item.items()} if isinstance(item, dict) else _from_user(item)
    role, calls_tools = text_of(turn.get("role")).casefold(), turn.get("tool_calls") or turn.get("function_call")
    if role in (*_PROMPT_ROLES, *_TOOL_ROLES):
        warn(_NO_PROMPTS if role in _PROMPT_ROLES else _NO_TOOLS)
        return None
    if role not in ("user", "assistant"):
        raise InputError(f"{where} needs the `role` user or assistant" + (f", not {role!r:.40}" if role else ""))
    if calls_tools:
        warn(_NO_TOOLS)
    content = turn.get("content")
    parts = [part for part in (content if isinstance(content, list) else [content]) if not is_empty(part)]
    if not (parts or calls_tools):
        raise InputError(f"{where} has no content; fill it in, or take it out")
    blocks = [block for part in parts if (block := _block(part, where, warn))]
    if any(block["type"] != "text" for block in blocks):
        return {"role": role, "content": blocks}
    return {"role": role, "content": joined_text(blocks)} if blocks else None


def _from_user(item: Any) -> Block:
    """Within a list, so that a list of lists is refused, and not taken for the parts of one message."""
    return {"role": "user", "content": [item]}


def _block(part: Any, where: str, warn: Warn) -> Block | None:
    if not isinstance(part, dict | list):
        return text_block(text_of(part))
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    if isinstance(part, dict) and kind in _ATTACHMENTS:
        return dict(part)
    if isinstance(part, dict) and kind in _TEXT and isinstance(text := part.get("text"), str) and text.strip():
        return text_block(text_of(text))
    if kind.endswith(("tool_use", "tool_result")):
        warn(_NO_TOOLS)
    elif kind not in _THINKING:
        raise InputError(f"{where} has {part!r:.60}; give text, or an image or a document as the Messages API takes it")
    return None
