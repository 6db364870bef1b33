"""Spares the SDK merging a client's headers into each request, only to take them out again before it is sent.

It does that for middleware to read, and it adds a tenth to the CPU of a call. This replaces a private method, whose job
another release may change. So it is done only in releases that it was tested with. Others are a little slower.
"""

from typing import Any

import anthropic
from anthropic import APIRequest, _base_client

TESTED_RELEASES = ("2.25.0",)


def skip_merging_headers(client: Any) -> None:
    """Changes the client, which must be a copy of our own whose middleware reads no headers."""
    if anthropic.__version__ in TESTED_RELEASES:
        client._add_client_headers = _as_with_no_middleware


def _as_with_no_middleware(request: APIRequest) -> None:
    request.options = _base_client._keep_client_header_params(request.options)
