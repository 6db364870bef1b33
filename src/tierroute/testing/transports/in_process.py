"""httpx2 transports that reach the simulator without a socket."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack

import httpx2

from tierroute.testing.api.service import Api
from tierroute.testing.wire.responses import POLL_SECONDS, WireResponse

# A thread cannot be cancelled, and Python waits for it at exit. So a blocked one is let go long before the SDK's
# ten-minute timeout.
_LONGEST_BLOCKING_HANG_SECONDS = 10.0


class _Call:
    """One request, from its arrival until its response is read or abandoned."""

    def __init__(self, api: Api, request: httpx2.Request) -> None:
        self.request = request
        self.is_over = False
        timeout = request.extensions.get("timeout", {}).get("read")
        self.patience: float = math.inf if timeout is None else timeout
        self.delay = min(api.latency, self.patience)
        self._is_late = api.latency > self.patience
        self._flight = ExitStack()
        exchange = api.exchange(
            request.method, request.url.raw_path.decode(), request.content, beta="anthropic-beta" in request.headers
        )
        self.response: WireResponse = self._flight.enter_context(exchange)

    @property
    def hangs_before_headers(self) -> bool:
        return self.response.status is None and self.response.ending == "hang"

    def deliver(self, stream: httpx2.SyncByteStream | httpx2.AsyncByteStream) -> httpx2.Response:
        if self._is_late or self.response.ending == "timeout" or self.hangs_before_headers:
            raise self.timed_out()
        if self.response.status is None:
            raise httpx2.RemoteProtocolError("Server disconnected without sending a response.", request=self.request)
        return httpx2.Response(self.response.status, headers=self.response.headers, stream=stream)

    def more(self) -> bytes | None:
        return self.response.more() if self.response.more and not self.is_over else None

    def timed_out(self) -> httpx2.ReadTimeout:
        return httpx2.ReadTimeout("The simulated read timed out.", request=self.request)

    def end(self) -> None:
        self.is_over = True
        self._flight.close()


class SyncTransport(httpx2.BaseTransport):
    """The transport of a sync client."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._is_closed = False
        self._changed = threading.Condition()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        call = _Call(self._api, request)
        try:
            self._wait(call, call.delay)
            if call.hangs_before_headers:
                self._hang(call)
            return call.deliver(_SyncBody(call, hang=self._hang, end=self._end))
        except BaseException:
            call.end()
            raise

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _end(self, call: _Call) -> None:
        with self._changed:
            call.end()
            self._changed.notify_all()

    def _hang(self, call: _Call) -> None:
        self._wait(call, min(call.patience, _LONGEST_BLOCKING_HANG_SECONDS))

    def _wait(self, call: _Call, seconds: float) -> None:
        """Sleep, unless another thread closes the client or the response."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or call.is_over, seconds)


class _SyncBody(httpx2.SyncByteStream):
    """A response's body for a sync client, which may hang or break off."""

    def __init__(self, call: _Call, *, hang: Callable[[_Call], None], end: Callable[[_Call], None]) -> None:
        self._call = call
        self._hang = hang
        self._end = end

    def __iter__(self) -> Iterator[bytes]:
        yield self._call.response.body
        while (chunk := self._call.more()) is not None:
            yield chunk
            time.sleep(0 if chunk else POLL_SECONDS)
        if self._call.response.ending == "hang":
            self._hang(self._call)
            raise self._call.timed_out()

    def close(self) -> None:
        self._end(self._call)


class AsyncTransport(httpx2.AsyncBaseTransport):
    """The transport of an async client.

    Holds nothing that belongs to an event loop, so one client works in any number of them.
    """

    def __init__(self, api: Api) -> None:
        self._api = api

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        call = _Call(self._api, request)
        try:
            await asyncio.sleep(call.patience if call.hangs_before_headers else call.delay)
            return call.deliver(_AsyncBody(call))
        except BaseException:
            call.end()
            raise


class _AsyncBody(httpx2.AsyncByteStream):
    """A response's body for an async client, which may hang or break off."""

    def __init__(self, call: _Call) -> None:
        self._call = call

    async def __aiter__(self) -> AsyncIterator[bytes]:
        yield self._call.response.body
        while (chunk := self._call.more()) is not None:
            yield chunk
            await asyncio.sleep(0 if chunk else POLL_SECONDS)
        if self._call.response.ending == "hang":
            try:
                await asyncio.sleep(self._call.patience)
            finally:
                self._call.end()
            raise self._call.timed_out()

    async def aclose(self) -> None:
        self._call.end()
