"""The calls that `wrap(record=True)` stored: what was asked, what was answered, and which belong together."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from tierroute.router.backend.protocol import Body
from tierroute.schemas import journal
from tierroute.schemas.limits import DataPolicy
from tierroute.schemas.messages import Block
from tierroute.steps.values.json_data import THINKING_TYPES, digest, joined_text, text_block

FINISHED = ("end_turn", "tool_use", "stop_sequence")


@dataclass(frozen=True)
class RecordedCall:
    """One request and its reply. `model` is the id of the model that answered, as it was sent.

    `policy` is the data policy of the client that made it, with models by their ids.
    """

    run_id: str
    tenant: str | None
    model: str
    request: Body
    reply: Body
    policy: DataPolicy | None = None

    @classmethod
    def of(cls, entries: Sequence[journal.Entry]) -> "RecordedCall | None":
        """`None` unless both the request and a reply were stored."""
        last: dict[str, Any] = {entry.kind: entry for entry in entries}
        if not {"conversation_opened", "call_reserved", "step_finished"} <= last.keys():
            return None
        header, request = last["run_started"], dict(last["conversation_opened"].settings)
        policy = DataPolicy(**given) if (given := request.pop("data_policy", None)) else None
        model, reply = last["call_reserved"].model, last["step_finished"].output
        return cls(header.run_id, header.tenant, model, request, reply, policy)

    @property
    def is_finished(self) -> bool:
        return self.reply.get("stop_reason") in FINISHED


def content_of(message: Body) -> list[Block]:
    content = message.get("content") or []
    return [text_block(content)] if isinstance(content, str) else content


def tool_calls_of(message: Body) -> list[Block]:
    return [block for block in content_of(message) if block["type"] == "tool_use"]


def words_of(message: Body) -> str:
    """Citations cut one sentence into several blocks."""
    return "".join(block["text"] for block in content_of(message) if block["type"] == "text").strip()


def structured_output(reply: Body) -> Any:
    """The object or list that the whole of its text spells, in a code fence or not, or else `None`."""
    text = words_of(reply).removeprefix("```json").removeprefix("```").removesuffix("```").strip()
    with suppress(ValueError, RecursionError):
        return json.loads(text) if text.startswith(("{", "[")) else None
    return None


class Conversations:
    """Tells which calls are turns of one conversation, though `wrap` is never told.

    A call continues another if its history holds that call's last message and reply. So a system prompt may change
    and old turns may be dropped, and examples that open every prompt join nothing. Equal requests count as one.
    """

    def __init__(self) -> None:
        self._links: dict[str, tuple[str | None, str]] = {}
        """For each exchange, the one before it and the digest of its request."""

    def add(self, call: RecordedCall) -> None:
        *before, own = [None, *_exchanges(call.tenant, [*call.request["messages"][-3:], _as_turn(call.reply)])]
        if own:
            self._links[own] = (before[-1], _identity(call))

    def of(self, call: RecordedCall) -> str:
        """Once all calls are added, what stands for its conversation: the digest of the first request."""
        known = (each for each in _exchanges(call.tenant, call.request["messages"]) if each in self._links)
        earlier, first, seen = next(known, None), _identity(call), set()
        while earlier in self._links and earlier not in seen:
            seen.add(earlier)
            earlier, first = self._links[earlier]
        return first


def _as_turn(reply: Body) -> Body:
    return reply | {"role": "assistant"}


def _exchanges(tenant: str | None, messages: Sequence[Body]) -> Iterator[str]:
    for asked, answered in pairwise(messages):
        if answered.get("role") == "assistant":
            yield digest(tenant, _essence(asked), _essence(answered))


def _essence(message: Body) -> list[Any]:
    """What stays the same when an app sends a turn back, with or without its thinking and cache markers."""
    blocks = [block for block in content_of(message) if block["type"] not in ("text", *THINKING_TYPES)]
    others = [block.get("id") or block.get("tool_use_id") or block.get("source") for block in blocks]
    return ["".join(joined_text(content_of(message)).split()), others]


def _identity(call: RecordedCall) -> str:
    return digest(call.request.get("system"), [_essence(message) for message in call.request["messages"]])
