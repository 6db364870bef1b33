"""Reads along as the app reads a stream, and has the call settled when the stream ends, however it does."""

import json
import re
import sys
from collections.abc import AsyncIterator, Iterator
from datetime import timedelta
from typing import Any

import httpx2

from tierroute.router.backend.errors import ApiFailure, failure_in
from tierroute.router.backend.stream import StreamedMessage
from tierroute.router.wrap.driver import Driver

_UNBILLED = (b"event: content_block_delta", b"event: content_block_stop", b"event: ping")
_DATA = re.compile(rb"^data:(.*)", re.MULTILINE)


class Events:
    """The message in the bytes of a stream. Unless it `keeps_content`, it skips the deltas, which are most of them."""

    def __init__(self, *, keeps_content: bool) -> None:
        self.is_over = False
        self.has_begun = False
        self._keeps_content = keeps_content
        self._streamed = StreamedMessage(None)
        self._unread = b""
        self._error: str | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def feed(self, chunk: bytes) -> None:
        if self.is_over:
            return
        *events, self._unread = (self._unread + chunk).replace(b"\r\n", b"\n").split(b"\n\n")
        try:
            for event in events:
                if self._keeps_content or not event.startswith(_UNBILLED) or b'"signature_delta"' in event:
                    self._read(event)
        except (AttributeError, LookupError, TypeError, ValueError):  # The app's own reader may make more of it.
            self.is_over = True

    def message(self) -> dict[str, Any] | None:
        """`None` if it has not come as far as its last count of tokens."""
        self.feed(b"\n\n")
        message = self._streamed.message
        return message if "output_tokens" in message.get("usage", ()) and message.get("stop_reason") else None

    def failure(self, response: httpx2.Response) -> ApiFailure | None:
        return None if self._error is None else failure_in(response, self._error)

    def _read(self, event: bytes) -> None:
        if not (data := b"\n".join(_DATA.findall(event)).decode().strip()):
            return
        parsed = json.loads(data)
        if parsed.get("type") == "error":
            self._error = data
        self._streamed.feed(parsed)
        self.has_begun |= parsed.get("type") == "content_block_start"
        self.is_over |= parsed.get("type") in ("message_stop", "error")


class _Tee:
    """Stands in for the body of a response. It must not refer to that response, so that dropping one drops both."""

    def __init__(self, response: httpx2.Response, events: Events, driver: Driver) -> None:
        self._events, self._driver = events, driver
        self._body: Any = response.stream
        self._read_ahead: list[bytes] = []
        self._decoding: httpx2.Response | None = None
        if "content-encoding" in response.headers:  # It has to be decoded here, and then must not be again.
            self._decoding = httpx2.Response(200, headers=response.headers, stream=self._body, request=response.request)
            del response.headers["content-encoding"]
            response.headers.pop("content-length", None)

    @property
    def elapsed(self) -> timedelta | None:
        """A response asks its body."""
        return getattr(self._body, "elapsed", None)

    def __del__(self) -> None:
        self._driver.finish_later()


class SyncTee(_Tee, httpx2.SyncByteStream):
    """The body of a sync client's stream."""

    def __init__(self, response: httpx2.Response, events: Events, driver: Driver) -> None:
        super().__init__(response, events, driver)
        self._chunks = self._decoding.iter_bytes() if self._decoding else iter(self._body)

    def read_ahead(self) -> None:
        """Up to the first block, before which another model can still take over."""
        for chunk in self._chunks:
            self._events.feed(chunk)
            self._read_ahead.append(chunk)
            if self._events.has_begun or self._events.is_over:
                return

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._read_ahead
            for chunk in self._chunks:
                self._events.feed(chunk)
                if self._events.is_over:  # At once, since the app may stop reading at the last event.
                    self._finish()
                yield chunk
        finally:
            self._finish()

    def close(self) -> None:
        try:
            (self._decoding or self._body).close()
        finally:
            self._finish()

    def _finish(self) -> None:
        if sys.exc_info()[0] is GeneratorExit:  # The garbage collector may be what is closing it.
            self._driver.finish_later()
        else:
            self._driver.finish()


class AsyncTee(_Tee, httpx2.AsyncByteStream):
    """The body of an async client's stream."""

    def __init__(self, response: httpx2.Response, events: Events, driver: Driver) -> None:
        super().__init__(response, events, driver)
        self._chunks = self._decoding.aiter_bytes() if self._decoding else aiter(self._body)

    async def read_ahead(self) -> None:
        async for chunk in self._chunks:
            self._events.feed(chunk)
            self._read_ahead.append(chunk)
            if self._events.has_begun or self._events.is_over:
                return

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            for chunk in self._read_ahead:
                yield chunk
            async for chunk in self._chunks:
                self._events.feed(chunk)
                if self._events.is_over:
                    await self._finish()
                yield chunk
        finally:
            await self._finish()

    async def aclose(self) -> None:
        try:
            await (self._decoding or self._body).aclose()
        finally:
            await self._finish()

    async def _finish(self) -> None:
        if sys.exc_info()[0] is GeneratorExit:  # Its event loop may be gone.
            self._driver.finish_later()
        else:
            await self._driver.afinish()
