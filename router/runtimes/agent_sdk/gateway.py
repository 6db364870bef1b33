"""The only API that the SDK's process knows: a server on loopback, which holds each request until there is a reply.

It sends nothing on by itself. A request is its agent's signal that it is ready for the model's next turn, which the
step then gets through the meter. So no caller of this server, with its token or without, can spend anything.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiohttp import web

from tierroute.router.backend.protocol import Body
from tierroute.schemas.messages import Block
from tierroute.steps.values.json_data import text_block

_MAX_REQUEST_BYTES = 256 * 2**20
_PING_SECONDS = 10


class Channel:
    """The requests of one agent in the SDK's process, which was given `prompt` so that they can be told apart.

    Attributes:
        request: The one that waits for its reply, or else the next.
    """

    def __init__(self) -> None:
        self.prompt = f"agent-{secrets.token_hex(16)}"
        self._await_request(after=None)

    def _await_request(self, after: str | None) -> None:
        loop = asyncio.get_running_loop()
        self.request: asyncio.Future[Body] = loop.create_future()
        self._reply: asyncio.Future[list[Block]] = loop.create_future()
        self._after = after

    def reply(self, calls: list[Block]) -> None:
        self._reply.set_result(calls)
        self._await_request(after=calls[0]["id"])

    def finish(self, text: str) -> None:
        """Answer the request that waits, or the next, with a reply that ends the agent."""
        if not self._reply.done():
            self._reply.set_result([text_block(text)])

    def take(self, body: Body) -> "asyncio.Future[list[Block]] | None":
        """The reply to come, if this is the request that is due."""
        messages = body["messages"]
        if self.request.done() or not any(block.get("text") == self.prompt for block in blocks_of(messages[0])):
            return None
        said = [block.get("id") for each in messages if each["role"] == "assistant" for block in blocks_of(each)]
        if self._after not in (said or [None]):
            return None
        self.request.set_result(body)
        return self._reply


class Gateway:
    """The server of one visit. It takes only its own token, and only the requests that its channels wait for."""

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(32)
        self._channels: list[Channel] = []

    def open_channel(self) -> Channel:
        self._channels.append(channel := Channel())
        return channel

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        """Gives its URL."""
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_post("/v1/messages", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        given = request.headers.get("x-api-key", "").encode(errors="replace")
        if not secrets.compare_digest(given, self.token.encode()):
            return _refusal("this gateway takes only the token of its own step")
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            body = await request.json()
            if body["stream"] and (reply := next(filter(None, (each.take(body) for each in self._channels)), None)):
                return await _stream(request, body["model"], reply)
        return _refusal("no agent of this step is due to make this request")


def blocks_of(message: Block) -> list[Block]:
    content = message["content"]
    return [text_block(content)] if isinstance(content, str) else list(content)


def _refusal(reason: str) -> web.Response:
    """With this status, the SDK does not try again."""
    return web.json_response({"type": "error", "error": {"type": "permission_error", "message": reason}}, status=403)


async def _stream(request: web.Request, model: str, reply: "asyncio.Future[list[Block]]") -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})

    async def send(kind: str, **fields: Any) -> None:
        await response.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

    # The usage is nominal: the bill is the meter's, and the SDK's copy of the conversation must never seem full.
    start = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "model": model}
    with suppress(ConnectionError):  # The process has ended, which its session reports.
        await response.prepare(request)
        await send("message_start", message=start | {"content": [], "usage": {"input_tokens": 1, "output_tokens": 1}})
        while not (await asyncio.wait([reply], timeout=_PING_SECONDS))[0]:
            await send("ping")
        for kind, fields in _events(reply.result()):
            await send(kind, **fields)
    return response


def _events(content: list[Block]) -> Iterator[tuple[str, dict[str, Any]]]:
    for index, block in enumerate(content):
        if block["type"] == "text":
            empty, delta = block | {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty, delta = (
                block | {"input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
            )
        yield "content_block_start", {"index": index, "content_block": empty}
        yield "content_block_delta", {"index": index, "delta": delta}
        yield "content_block_stop", {"index": index}
    stop_reason = "end_turn" if content[-1]["type"] == "text" else "tool_use"
    yield "message_delta", {"delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": 1}}
    yield "message_stop", {}
