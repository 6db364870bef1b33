"""Spares the SDK merging a client's headers into each request, only to take them out again before it is sent.

It does that for middleware to read, and it adds a tenth to the CPU of a call. Without this, as in a copy of the
client or with an SDK that has other internals, all works the same and is a little slower.
"""

from typing import Any

from anthropic import APIRequest, _base_client


def skip_merging_headers(client: Any) -> None:
    """Changes the client, which must be a copy of our own whose middleware reads no headers."""
    # What the SDK does to a request's options when there is no middleware.
    if as_if_bare := getattr(_base_client, "_keep_client_header_params", None):

        def add_client_headers(request: APIRequest) -> None:
            request.options = as_if_bare(request.options)

        client._add_client_headers = add_client_headers
