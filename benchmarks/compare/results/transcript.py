"""All that happened in a trial, uncut. It is kept compressed, since a comparison holds every trial in memory."""

import base64
import json
import zlib
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

_MAX_BYTES = 1 << 28


class Event(NamedTuple):
    """One thing that happened.

    Attributes:
        step: Where it happened, or nothing for what the user sent.
        title: What happened, in a few words. For a tool call, the tool's name.
        text: What was said or given. For a tool call, its arguments.
        result: What a tool call gave.
    """

    kind: Literal["user", "model", "tool", "output", "note"]
    step: str
    title: str
    text: str = ""
    result: str = ""
    failed: bool = False


_EVENTS = TypeAdapter(list[Event])


def packed(events: Iterable[Event]) -> str:
    """A JSON list with a list for each event, compressed with zlib, in base64."""
    return base64.b64encode(zlib.compress(json.dumps(list(events), separators=(",", ":")).encode())).decode()


def unpacked(transcript: str) -> list[Event]:
    """Raises `ValueError` if it is damaged."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(transcript), _MAX_BYTES)
    except zlib.error as error:
        raise ValueError(f"the transcript is damaged: {error}") from None
    return _EVENTS.validate_python(json.loads(data))


def checked(transcript: str) -> str:
    """Finds damage when a trial is read, and not once a comparison has been paid for."""
    if transcript:
        unpacked(transcript)
    return transcript
