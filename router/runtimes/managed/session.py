"""One visit's session, made and spoken to so that a restart or a lost answer does nothing twice."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, TypeVar

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.protocol import Body
from tierroute.router.meter.retries import backoff
from tierroute.router.runtimes.host import Host
from tierroute.router.runtimes.managed import workspace
from tierroute.router.runtimes.managed.endpoints import Endpoints
from tierroute.router.runtimes.managed.history import History, call_answered_by
from tierroute.steps.outcomes import StepFailed

T = TypeVar("T")

SESSION_NOTE = "session"
"""The name under which the journal has the session: first the intent to make it, and then its `id` as well."""
ANSWER_NOTE = "answer"
_CLOCKS_DIFFER_SECONDS = 900


class Session:
    """The session of the open visit, whether or not it exists yet. Its methods raise `StepFailed`."""

    def __init__(self, host: Host) -> None:
        self.api, self.history = Endpoints(host.scope.backend), History()
        self._host = host
        self._cents: int | None = None

    @property
    def id(self) -> str | None:
        found: str | None = (self._host.noted(SESSION_NOTE) or {}).get("id")
        return found

    async def create(self, agent: Body, environment: str | None, cents: int) -> None:
        """With no first message, so that one whose answer is lost has no data and costs nothing."""

        async def attempt() -> Body:
            noted = self._host.noted(SESSION_NOTE)
            if noted and (found := await find_session(self.api, noted)):
                return found
            if not (noted and noted["is_sent"]):
                agent_id = await workspace.shared_agent(self.api, agent["model"]["id"])
                noted = {"key": self._host.scope.state.stable_id(SESSION_NOTE), "agent": agent_id, "since": time.time()}
            environment_id = environment or await workspace.default_environment(self.api)
            noted |= {"until": time.time(), "is_sent": True, "simulated": self.api.simulated}
            await self._host.note(SESSION_NOTE, noted)
            return await self._create(noted, agent, environment_id, cents)

        session = await self._with_retries(attempt)
        await self._host.note(
            SESSION_NOTE, self._host.noted(SESSION_NOTE) | {"id": session["id"], "simulated": self.api.simulated}
        )
        self._cents = int(session["budget"]["max_list_cost"]["amount"]) if session.get("budget") else None

    async def _create(self, noted: Body, agent: Body, environment_id: str, cents: int) -> Body:
        state = self._host.scope.state
        try:
            return await self.api.call(
                "sessions",
                "create",
                agent={"type": "agent_with_overrides", "id": noted["agent"], **agent},
                environment_id=environment_id,
                budget=_budget(cents),
                title=f"{workspace.NAME}: {state.step_label}"[:100],
                metadata={"tierroute_key": noted["key"], "tierroute_run": state.root.header.run_id[:512]},
            )
        except ApiFailure as failure:
            if not failure.retryable and not failure.maybe_billed:  # No session was made, now or before.
                workspace.forget(self.api)
                await self._host.note(SESSION_NOTE, noted | {"is_sent": False})
            raise

    async def cap_at(self, cents: int) -> None:
        if cents != self._cents or self.history.stop_reason == "budget_reached":
            await self._with_retries(lambda: self.api.call("sessions", "update", str(self.id), budget=_budget(cents)))
        self._cents = cents
        self.history.note_budget_raised()

    async def send(self, events: list[Body]) -> None:
        """After an attempt that may have got through, only what the session's history lacks is sent again."""
        history, messages, is_first = self.history, self.history.messages, True

        def is_missing(event: Body) -> bool:
            call_id = call_answered_by(event)
            return call_id not in history.answered if call_id else history.messages == messages

        async def attempt() -> None:
            nonlocal is_first
            if not is_first:
                await self._list(since=None)
            is_first = False
            if missing := [event for event in events if is_missing(event)]:
                await self.api.call("sessions.events", "send", str(self.id), events=missing)
                history.note_sent(missing)

        await self._with_retries(attempt)

    async def interrupt(self) -> None:
        """One try. A session that misses it stops all the same, at its next tool call or at its budget."""
        with suppress(ApiFailure):
            await self.api.interrupt(str(self.id))

    async def catch_up(self) -> None:
        await self._with_retries(lambda: self._list(since=None))

    async def follow(self, until: Callable[[], bool]) -> None:
        """Read events until that holds. A stream that ends or breaks is opened again, and nothing is missed."""
        quiet_drops = 0
        while not until():
            known = len(self.history)
            async with AsyncExitStack() as stack:
                events = await self._with_retries(lambda: self._connect(stack))
                with suppress(ApiFailure):
                    while not until() and (event := await anext(events, None)) is not None:
                        self.history.add(event)
            if not until() and (quiet_drops := quiet_drops + 1 if len(self.history) == known else 0):
                await self._require_alive()
                await asyncio.sleep(backoff.BACKOFF(quiet_drops))

    async def _connect(self, stack: AsyncExitStack) -> AsyncIterator[Body]:
        """The stream comes first, so that an event which is too new for the list is on the stream."""
        await stack.aclose()
        events = await stack.enter_async_context(self.api.stream(str(self.id)))
        await self._list(since=self.history.last_idle_at)
        return events

    async def _list(self, *, since: str | None) -> None:
        newer = {"created_at_gte": since} if since else {}
        async with aclosing(self.api.each("sessions.events", str(self.id), limit=1000, **newer)) as events:
            async for event in events:
                self.history.add(event)

    async def _require_alive(self) -> None:
        """Archiving a session adds no event to its history."""
        session = await self._with_retries(lambda: self.api.call("sessions", "retrieve", str(self.id)))
        if session.get("archived_at"):
            raise StepFailed("error_api", f"the session {self.id} has been archived")

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]]) -> T:
        scope, ledger = self._host.scope, self._host.ledger(SESSION_NOTE)
        throttle = scope.throttles.of("managed agents")
        try:
            return await backoff.with_retries(attempt, throttle, scope.retries, lambda: ledger.seconds_left)
        except ApiFailure as failure:
            if failure.status == HTTPStatus.NOT_FOUND and (noted := self._host.noted(SESSION_NOTE) or {}).get("id"):
                why = "a simulated one ends with its simulator" if noted["simulated"] else "is this the same workspace?"
                raise StepFailed("error_api", f"the session {self.id} was not found: {why}", retryable=True) from None
            raise backoff.given_up(failure, ledger.seconds_left) from None


async def find_session(api: Endpoints, noted: Body) -> Body | None:
    """The one that an intent in the journal has led to. Sessions can be listed by time, but not by metadata."""
    if not noted["is_sent"]:
        return None
    window: dict[str, Any] = {
        "created_at_gte": datetime.fromtimestamp(noted["since"] - _CLOCKS_DIFFER_SECONDS, UTC),
        "created_at_lte": datetime.fromtimestamp(noted["until"] + _CLOCKS_DIFFER_SECONDS, UTC),
    }

    def is_it(session: Body) -> bool:
        return bool(session["metadata"].get("tierroute_key") == noted["key"])

    return await api.find("sessions", is_it, agent_id=noted["agent"], limit=100, **window)


def _budget(cents: int) -> Body:
    return {"type": "limit", "max_list_cost": {"amount": str(cents), "currency": "USD"}}
