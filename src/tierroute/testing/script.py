"""What a script is made of: replies and faults."""

import enum
import json
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Self, TypeAlias

from pydantic import BaseModel

from tierroute.testing.request import Request
from tierroute.testing.wire.blocks import Json, new_id, text_block
from tierroute.testing.wire.errors import error_body, error_type, status_of


class _Default(enum.Enum):
    """The marker for an argument that was left out, where `None` has a meaning."""

    AUTO = enum.auto()


@dataclass(frozen=True)
class ToolUse:
    """A call to a tool. Without an `id`, it gets a new one each time it is served."""

    name: str
    input: Mapping[str, Any] | None = None
    _: KW_ONLY
    id: str | None = None


Content: TypeAlias = str | ToolUse | BaseModel | Json


class Reply:
    """A message from the model.

    Text and pydantic models become text blocks, and a dict is a content block as it stands. `output_tokens` pads
    the reply with hidden thinking until it needs that many. `usage` replaces the computed usage, and is billed.
    """

    def __init__(
        self,
        *content: Content,
        stop_reason: str | _Default | None = _Default.AUTO,
        stop_details: Json | None = None,
        usage: Json | None = None,
        output_tokens: int | None = None,
        thinking: bool = True,
    ) -> None:
        self.content = content
        calls_tool = any(block.get("type") == "tool_use" for block in self.blocks())
        natural_reason = "tool_use" if calls_tool else "end_turn"
        self.stop_reason = natural_reason if stop_reason is _Default.AUTO else stop_reason
        self.stop_details = stop_details
        self.usage = usage
        self.output_tokens = output_tokens
        self.thinking = thinking

    @classmethod
    def json(cls, value: object, **options: Any) -> Self:
        """A reply whose text is `value` as JSON."""
        return cls(json.dumps(value), **options)

    def blocks(self) -> list[Json]:
        return [_block(item) for item in self.content]

    def __repr__(self) -> str:
        return f"Reply({', '.join([*map(repr, self.content), f'stop_reason={self.stop_reason!r}'])})"


def _block(item: Content) -> Json:
    match item:
        case str():
            return text_block(item)
        case BaseModel():
            return text_block(item.model_dump_json(by_alias=True))
        case ToolUse():
            call_id = new_id("toolu") if item.id is None else item.id
            return {"type": "tool_use", "id": call_id, "name": item.name, "input": dict(item.input or {})}
        case dict():
            return item
    raise TypeError(f"a Reply holds text, ToolUse, pydantic models and dicts, not {type(item).__name__}")


@dataclass(frozen=True)
class Fault:
    """A request that goes wrong. Build one with the class methods."""

    kind: Literal["status", "disconnect", "timeout", "hang", "mid_stream", "cut_stream", "expired"]
    _: KW_ONLY
    reply: "Answer | None" = None
    code: int = 500
    body: Json = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def status(
        cls,
        code: int,
        *,
        retry_after: float | str | None = None,
        error_code: str | None = None,
        message: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Self:
        """An HTTP error. Not billed."""
        body = error_body(error_type(code), message or f"Simulated {error_type(code)}", error_code)
        wait = {} if retry_after is None else {"retry-after": str(retry_after)}
        return cls("status", code=code, body=body, headers={**wait, **(headers or {})})

    @classmethod
    def disconnect(cls) -> Self:
        """The request is billed, and the connection drops with no response."""
        return cls("disconnect")

    @classmethod
    def timeout(cls) -> Self:
        """The request is billed and times out: at once in process, and by hanging on the server."""
        return cls("timeout")

    @classmethod
    def hang(cls, reply: "Answer | None" = None) -> Self:
        """The request is billed in full and never finishes. A stream sends part of `reply` first."""
        return cls("hang", reply=reply)

    @classmethod
    def mid_stream(cls, reply: "Answer | None" = None, *, error: str = "overloaded_error") -> Self:
        """Part of `reply`, which is billed, then an error event. Without streaming, an unbilled HTTP error."""
        return cls("mid_stream", reply=reply, code=status_of(error), body=error_body(error, f"Simulated {error}"))

    @classmethod
    def cut_stream(cls, reply: "Answer | None" = None) -> Self:
        """Part of `reply`, which is billed, then a clean end. Without streaming, a disconnect."""
        return cls("cut_stream", reply=reply)

    @classmethod
    def expired(cls) -> Self:
        """A request of a message batch that no model reached in time. Outside a batch, a 529. Not billed."""
        return cls("expired", code=529, body=error_body(error_type(529), "Simulated expiry"))


Answer: TypeAlias = Reply | Content | list[Any]
ScriptItem: TypeAlias = Answer | Fault | Callable[[Request], "ScriptItem"]


def resolve(item: ScriptItem, request: Request) -> Reply | Fault:
    while callable(item):
        item = item(request)
    return item if isinstance(item, Fault) else as_reply(item)


def as_reply(answer: Answer) -> Reply:
    if isinstance(answer, Reply):
        return answer
    return Reply.json(answer) if isinstance(answer, dict | list) else Reply(answer)
