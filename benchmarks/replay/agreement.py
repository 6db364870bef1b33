"""Whether a replayed reply does what the recorded one did."""

import json
from collections.abc import Collection
from typing import Any

from tierroute.benchmarks.cases.recorded_calls import FINISHED, structured_output, tool_calls_of, words_of
from tierroute.router.backend.protocol import Body


def is_free_text(reply: Body) -> bool:
    return not tool_calls_of(reply) and structured_output(reply) is None


def agrees(recorded: Body, replayed: Body, ignored: Collection[str]) -> bool | None:
    """`None` if both are free text and differ, so that only a judge can tell. Fields named in `ignored` may differ."""
    if replayed.get("stop_reason") not in FINISHED:
        return False
    if tool_calls_of(recorded) or tool_calls_of(replayed):
        return _calls(recorded, ignored) == _calls(replayed, ignored)
    if (output := structured_output(recorded)) is not None:
        return _spelling(output, ignored) == _spelling(structured_output(replayed), ignored)
    if words_of(recorded) == words_of(replayed):
        return True
    return None if words_of(replayed) else False


def _calls(reply: Body, ignored: Collection[str]) -> list[tuple[str, str]]:
    """The calls of one reply are made side by side, so their order says nothing."""
    return sorted((call["name"], _spelling(call.get("input"), ignored)) for call in tool_calls_of(reply))


def _spelling(value: Any, ignored: Collection[str]) -> str:
    """As JSON, since Python takes `True` for 1."""
    return json.dumps(_plain(value, ignored), sort_keys=True)


def _plain(value: Any, ignored: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {name: _plain(inner, ignored) for name, inner in value.items() if name not in ignored}
    if isinstance(value, list):
        return [_plain(inner, ignored) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
