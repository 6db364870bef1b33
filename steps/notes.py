"""The workflow's own words in a conversation, and keeping anyone else's from passing for them."""

import re
from typing import Any

from tierroute.schemas.messages import Block
from tierroute.steps.plain import as_text, text_block

_NOTE_TAG = re.compile(r"<(?=[\s/]{0,8}workflow:)", re.IGNORECASE)


def note(kind: str, content: Any, *, step: str | None = None) -> Block:
    """A tagged text block, such as `<workflow:output step="triage">…</workflow:output>`."""
    body = _disarm_text(as_text(content))
    origin = f' step="{step}"' if step else ""
    return text_block(f"<workflow:{kind}{origin}>\n{body}\n</workflow:{kind}>")


def disarm(blocks: list[Block]) -> list[Block]:
    """Text from customers and tools, with anything that looks like a note's tag escaped."""
    return [
        block | {key: _disarm_text(block[key]) for key in ("text", "content") if isinstance(block.get(key), str)}
        for block in blocks
    ]


def _disarm_text(text: str) -> str:
    return _NOTE_TAG.sub("&lt;", text)
