"""What goes back over the wire, described so that any transport can play it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tierroute.testing.wire.blocks import Json, new_id
from tierroute.testing.wire.errors import error_body, error_type
from tierroute.testing.wire.events import encode

Ending = Literal["complete", "disconnect", "timeout", "hang"]
POLL_SECONDS = 0.005
"""How often a transport asks an open stream for more."""


@dataclass(frozen=True, kw_only=True)
class WireResponse:
    """An HTTP response, and how its connection ends."""

    status: int | None = None
    """None when the ending comes before any header."""
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""
    ending: Ending = "complete"
    more: Callable[[], bytes | None] | None = None
    """For a stream that stays open: what has come since it was last asked, or `None` at its end."""

    @property
    def is_stream(self) -> bool:
        return self.headers.get("content-type") == "text/event-stream"


def json_response(body: Json | None) -> WireResponse:
    return WireResponse(status=200, headers=_headers("application/json"), body=json.dumps(body).encode())


def stream_response(events: Sequence[Json], ending: Ending = "complete") -> WireResponse:
    body = b"".join(map(encode, events))
    return WireResponse(status=200, headers=_headers("text/event-stream"), body=body, ending=ending)


def error_response(status: int, body: Json, extra_headers: Mapping[str, str]) -> WireResponse:
    headers = _headers("application/json") | {name.lower(): value for name, value in extra_headers.items()}
    text = json.dumps({**body, "request_id": headers["request-id"]})
    return WireResponse(status=status, headers=headers, body=text.encode())


def final_error(message: str, status: int = 400, error_code: str | None = None) -> WireResponse:
    """An error that no client should retry."""
    return error_response(status, error_body(error_type(status), message, error_code), {"x-should-retry": "false"})


def script_failure(error: BaseException) -> WireResponse:
    return final_error(f"The simulator's script raised {type(error).__name__}: {error}")


def _headers(content_type: str) -> dict[str, str]:
    return {"content-type": content_type, "request-id": new_id("req"), "tierroute-simulated": "true"}
