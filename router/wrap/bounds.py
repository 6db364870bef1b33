"""The most that an app's own request can be billed for. It may hold much that a router's requests never do."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tierroute.router.backend.protocol import Body
from tierroute.router.wrap.recent import Recent
from tierroute.schemas.journal import CallAnswered
from tierroute.steps.conversation.media import Media, objects_in
from tierroute.steps.costs.ceiling import HIDDEN_TOKENS, OutputTokenRange

MAX_TOKENS_FLOOR = 1024
_TOKENIZER_RATIO = 1.5
"""What one model counted may be read by another, whose tokenizer gives more."""
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str)
_RUN_BY_THE_APP = re.compile(r"(bash|browser_toolset|computer|computer_toolset|memory|text_editor|wait)_\d+")
_SEEN_WHOLE = ("text", "tool_use", "tool_result", "image", "document")
_SEVERAL_PASSES = {"mcp_servers": "an MCP server", "fallbacks": "`fallbacks`", "compaction": "compaction"}


class Size(NamedTuple):
    """A bound on a prompt's tokens. It does not hold if the prompt has something `hidden`, which this names."""

    tokens: int
    caches_for_an_hour: bool
    hidden: str | None = None
    can_be_counted: bool = True


def size_of(body: Body, recent: Recent) -> Size:
    """A token for each byte, the most for each image, and what earlier replies left that no bytes show."""
    encoded = _ENCODER.encode(body).encode(errors="replace")
    media = Media().including(body["messages"]) if b'"source":' in encoded else Media()
    tokens = len(encoded) - media.image_bytes + media.extra_tokens + HIDDEN_TOKENS
    hidden = "a PDF or a file" if media.is_unbounded else None
    for what, known in _unseen_parts(body, recent):
        tokens += math.ceil((known or 0) * _TOKENIZER_RATIO)
        hidden = hidden or (what if known is None else None)
    is_continued = bool(_previous_message(body) or _resumption_token(body))
    return Size(tokens, is_continued or b'"ttl":"1h"' in encoded, hidden, can_be_counted=not is_continued)


def remember(message: Body, reply: CallAnswered, recent: Recent) -> None:
    """So that the next turn's bound needs no request to count."""
    recent.note(message.get("id"), reply.usage.total_tokens)
    for block in message.get("content") or ():
        if block["type"] in ("thinking", "redacted_thinking"):
            recent.note(block.get("signature") or block.get("data"), reply.usage.output_tokens)


def unbounded_part(body: Body) -> str | None:
    """What makes the server run a model several times, or bill on its own account, with no limit in the request."""
    for option, what in _SEVERAL_PASSES.items():
        if body.get(option):
            return what
    if any(str(edit.get("type")).startswith("compact") for edit in _edits(body)):
        return "compaction"
    if any(caller != "direct" for tool in _tools(body) for caller in tool.get("allowed_callers") or ()):
        return "a tool that the server's code may call"
    kinds = (str(tool.get("type") or "custom") for tool in _tools(body))
    return next((f"the server tool {kind}" for kind in kinds if not _is_run_by_the_app(kind)), None)


def other_models(body: Body) -> Iterator[str]:
    """Those that the server may show the prompt to. The defaults of `fallbacks` are not published."""
    fallbacks = body.get("fallbacks") or ()
    yield from ["the default `fallbacks`"] if isinstance(fallbacks, str) else (each["model"] for each in fallbacks)
    yield from (tool["model"] for tool in _tools(body) if "model" in tool)


def output_range(body: Body) -> OutputTokenRange:
    """A thinking budget is never lowered, and the floor is on top of it. A `max_tokens` of 0 still pays for input."""
    wanted, thinking = max(body["max_tokens"], 1), body.get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    return OutputTokenRange(wanted, min(wanted, MAX_TOKENS_FLOOR + (budget if type(budget) is int else 0)))


def blocks_of(message: Any) -> list[Body]:
    content = message.get("content")
    return content if isinstance(content, list) else []


def _unseen_parts(body: Body, recent: Recent) -> Iterator[tuple[str, int | None]]:
    """Each part that has more tokens than bytes, with how many if that is known."""
    if previous := _previous_message(body):
        yield "a thread that began elsewhere", recent.get(previous)
    if _resumption_token(body):
        yield "a resumed turn", None
    for tool in body.get("tools") or ():
        if tool.get("type") not in (None, "custom"):
            yield f"the tool {tool['type']}", None
    for message in body["messages"]:
        for block in blocks_of(message):
            kind = block.get("type")
            if kind in ("thinking", "redacted_thinking"):
                key = block.get("signature") or block.get("data")
                yield "thinking from another process", recent.get(key) if key else None
            elif kind == "tool_result":
                inner = (each.get("type") for each in blocks_of(block))
                yield from ((f"a {each} block", None) for each in inner if each not in _SEEN_WHOLE)
            elif kind not in _SEEN_WHOLE:
                yield f"a {kind} block", None


def _tools(body: Body) -> Iterator[Body]:
    """A system message can define more."""
    yield from body.get("tools") or ()
    for message in body["messages"]:
        if message.get("role") == "system":
            added = (block for block in blocks_of(message) if block.get("type") == "tool_addition")
            yield from (each["definition"] for each in objects_in(list(added)) if "definition" in each)


def _is_run_by_the_app(kind: str) -> bool:
    return kind == "custom" or bool(_RUN_BY_THE_APP.fullmatch(kind))


def _edits(body: Body) -> list[Body]:
    return (body.get("context_management") or {}).get("edits") or []


def _previous_message(body: Body) -> str | None:
    return (body.get("thread") or {}).get("previous_message_id")


def _resumption_token(body: Body) -> str | None:
    return (body.get("resumption") or {}).get("token")
