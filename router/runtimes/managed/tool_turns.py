"""Answers the tool calls of one reply: ours by running them, and the service's own by allowing or denying them.

The service may run a built-in tool only once every call of its reply has an answer. So ours go first, and then one
group of built-ins, which are allowed in the same request that answers all the rest.
"""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

from tierroute.router.backend.protocol import Body
from tierroute.router.runtimes.host import Host
from tierroute.router.runtimes.managed import wording
from tierroute.router.runtimes.managed.history import CUSTOM_CALL
from tierroute.router.runtimes.managed.session import Session
from tierroute.schemas.errors import ToolError
from tierroute.schemas.results import ToolCall
from tierroute.steps.kinds.managed_agent import ANSWER_TOOL
from tierroute.steps.outcomes import Pause
from tierroute.steps.tools.builtin import BuiltinFailed
from tierroute.steps.values.json_data import text_block, texts_of


class Waker(Protocol):
    """Lets a session go on, within the budgets."""

    async def reserve_for(self, events: list[Body]) -> None: ...

    async def wake(self, events: list[Body]) -> None: ...


class ToolTurn:
    """The calls of one reply. After a restart it is made again, and sends only what the session still lacks."""

    def __init__(self, host: Host, session: Session, waker: Waker, turn: int, call_ids: Sequence[str]) -> None:
        self._host, self._session, self._waker, self._turn = host, session, waker, turn
        self._history, self._visit = session.history, host.scope.state.visit
        self._calls = [self._history.call(call_id) for call_id in call_ids]
        self._undecided: set[str] = set()
        self._allowed: set[str] = set()
        self._all_decided = asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        self._group: list[ToolCall] = []

    async def answer(self) -> None:
        """Raises `Pause` while a call waits for a person. The session then waits too, which costs nothing."""
        ours = [call for call in self._calls if self._is_ours(call) and call.name != ANSWER_TOOL]
        await self._host.call_tools(self._turn, self._still_open(ours), self)
        self._group = self._still_open(self._first_group())
        self._undecided = {call.id for call in self._group}
        if self._group and (events := self._events()):  # Now, as a write that then found no room would be in doubt.
            await self._waker.reserve_for(events)
        try:
            await self._host.call_tools(self._turn, self._group, self)
        finally:
            if self._running and self._running.cancel():
                await asyncio.wait([self._running])
        if events := self._events():
            await self._waker.wake(events)

    async def run(self, call: ToolCall) -> Any:
        asked = self._history.call(call.id).arguments
        if call.arguments != {name: value for name, value in asked.items() if value is not None}:
            raise ToolError("not run, as the arguments of a hosted tool cannot be changed", kind="not_allowed")
        self._allowed.add(call.id)
        self.passed(call)
        await self._all_decided.wait()
        if any(each.id not in self._allowed and not self._result_of(each) for each in self._group):
            raise Pause([])  # A neighbour waits for a person, and has said so.
        self._running = self._running or asyncio.create_task(self._let_run())
        await asyncio.shield(self._running)
        if (result := self._history.results.get(call.id)) is None:
            raise TimeoutError
        text = "\n".join(texts_of(result.get("content") or []))
        if result.get("is_error"):
            raise BuiltinFailed(text)
        return text

    def passed(self, call: ToolCall) -> None:
        if call.id in self._undecided:
            self._undecided.remove(call.id)
            if not self._undecided:
                self._all_decided.set()

    async def _let_run(self) -> None:
        history = self._history
        if events := self._events():
            await self._waker.wake(events)
        await self._session.follow(lambda: history.is_at_rest or self._allowed <= history.results.keys())

    def _is_ours(self, call: ToolCall) -> bool:
        return bool(self._history.calls[call.id]["type"] == CUSTOM_CALL)

    def _first_group(self) -> list[ToolCall]:
        """The reads up to the first write. Or that alone, as its outcome must be known before the next begins."""
        toolbox = self._host.scope.step.toolbox
        calls = [call for call in self._calls if not self._is_ours(call)]
        writes = (index for index, call in enumerate(calls) if call.name in toolbox and toolbox[call.name].writes)
        return calls[: max(next(writes, len(calls)), 1)]

    def _still_open(self, calls: list[ToolCall]) -> list[ToolCall]:
        """One that the service has closed itself must not start. One that has started needs its outcome."""
        history = self._history
        return [
            call
            for call in calls
            if call.id in history.waiting or call.id in history.allowed or (self._turn, call.id) in self._visit.writes
        ]

    def _result_of(self, call: ToolCall) -> Any:
        return self._visit.tool_results.get((self._turn, call.id))

    def _events(self) -> list[Body]:
        return [self._event_for(call) for call in self._calls if call.id in self._history.waiting]

    def _event_for(self, call: ToolCall) -> Body:
        finished = self._result_of(call)
        if not self._is_ours(call):
            if finished:
                return wording.confirmation(call.id, denied_with="\n".join(texts_of(wording.shown(finished))))
            return wording.confirmation(call.id) if call.id in self._allowed else wording.put_off(call.id)
        if finished:
            return wording.custom_result(call.id, wording.shown(finished), is_error=bool(finished.error))
        early = text_block("Not taken. Call this alone, once you have read the results of your other calls.")
        return wording.custom_result(call.id, [early], is_error=True)
