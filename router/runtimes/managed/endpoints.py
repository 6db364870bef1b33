"""The endpoints of Managed Agents, through a client of the SDK. Each method tries once, or raises `ApiFailure`."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from tierroute.router.backend.errors import SIMULATED_HEADER, ApiFailure
from tierroute.router.backend.hosted import innermost, why_no_sessions
from tierroute.router.backend.protocol import Body, RouterBackend
from tierroute.router.backend.sdk import SdkBackend

_SECONDS = 60
"""For an answer, and between two events of a stream. No model works within any of these requests."""


class Endpoints:
    """The agents, environments and sessions of one client's workspace, as JSON data."""

    def __init__(self, backend: RouterBackend) -> None:
        if not isinstance(sdk := innermost(backend), SdkBackend) or why_no_sessions(sdk):
            raise ApiFailure(str(why_no_sessions(sdk)), retryable=False, maybe_billed=False)
        self.backend = sdk
        self.simulated = False
        """Whether a simulator has answered."""

    async def call(self, resource: str, method: str, *ids: str, **params: Any) -> Body:
        """A method of a resource under `client.beta`, as in `call("sessions.events", "send", id, events=...)`."""

        def ask(client: Any) -> Any:
            api = client.beta
            for name in resource.split("."):
                api = getattr(api, name)
            return getattr(api.with_raw_response, method)(*ids, timeout=_SECONDS, **params)

        try:
            raw = await self.backend.with_client(ask)
        except ApiFailure as failure:
            self.simulated |= failure.simulated
            raise
        self.simulated |= SIMULATED_HEADER in raw.headers
        with suppress(ValueError):
            body = json.loads(raw.http_response.content)
            if isinstance(body, dict) and ("id" in body or "data" in body or method == "send"):
                return body
        reason = f"the answer to {resource}.{method} is not one of Managed Agents"
        raise ApiFailure(reason, retryable=True, maybe_billed=True, simulated=self.simulated)

    async def interrupt(self, session_id: str) -> None:
        await self.call("sessions.events", "send", session_id, events=[{"type": "user.interrupt"}])

    async def find(self, resource: str, fits: Callable[[Body], bool], **params: Any) -> Body | None:
        async with aclosing(self.each(resource, **params)) as items:
            async for item in items:
                if fits(item):
                    return item
        return None

    async def each(self, resource: str, *ids: str, **params: Any) -> AsyncGenerator[Body, None]:
        while True:
            page = await self.call(resource, "list", *ids, **params)
            for item in page["data"]:
                yield item
            if not page.get("next_page"):
                return
            params["page"] = page["next_page"]

    @asynccontextmanager
    async def stream(self, session_id: str) -> AsyncIterator[AsyncGenerator[Body, None]]:
        """The session's events from now on. It is connected when the block begins."""
        stream = await self.backend.with_client(lambda c: c.beta.sessions.events.stream(session_id, timeout=_SECONDS))
        following: Any = anext if hasattr(stream, "__anext__") else next

        async def events() -> AsyncGenerator[Body, None]:
            while (event := await self.backend.with_client(lambda _: following(stream, None))) is not None:
                yield event if isinstance(event, dict) else event.to_dict(mode="json", warnings=False)

        try:
            async with aclosing(events()) as opened:
                yield opened
        finally:
            with suppress(ApiFailure):
                await self.backend.with_client(lambda _: stream.close())
