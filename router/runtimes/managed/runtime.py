"""Drives a `ManagedAgent`'s visit: each time that its session stops, it does what the reason calls for."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from tierroute.router.backend.protocol import Body, RouterBackend
from tierroute.router.runtimes.host import Host
from tierroute.router.runtimes.managed import wording
from tierroute.router.runtimes.managed.history import BUILTIN_CALL
from tierroute.router.runtimes.managed.session import ANSWER_NOTE, Session
from tierroute.router.runtimes.managed.spending import Spending
from tierroute.router.runtimes.managed.tool_turns import ToolTurn
from tierroute.steps.conversation.tags import note
from tierroute.steps.kinds.managed_agent import ANSWER_TOOL, ManagedAgent
from tierroute.steps.loop.turns import refusal
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.outputs.output_type import InvalidOutput, Written
from tierroute.steps.values.json_data import byte_size, text_block, to_json

_SECONDS_TO_STOP = 10
"""How long an interrupted session is waited for, to learn what it has cost."""


async def prepare(step: ManagedAgent, backend: RouterBackend) -> None:
    """What could stand in its way has been refused when the router was built."""


async def perform(step: ManagedAgent, host: Host) -> Written:
    if (texts := host.noted(ANSWER_NOTE)) is not None:
        await Session(host).interrupt()  # A crash may have come before `_take_answer` did that.
        return step.output_type.read(texts)
    return await _Visit(step, host).perform()


class _Visit:
    """One go at a visit. All that it knows is in the journal or in the session's history, and is read again."""

    def __init__(self, step: ManagedAgent, host: Host) -> None:
        self._step, self._host = step, host
        self._session = Session(host)
        self._history = self._session.history
        self._spending = Spending(host, step.model, self._history)

    async def perform(self) -> Written:
        try:
            await self._begin()
            while True:
                async with self._in_time():
                    await self._session.follow(lambda: self._history.is_at_rest)
                await self._spending.settle(simulated=self._session.api.simulated)
                self._spending.require_within_budgets()
                if written := await self._act():
                    return written
        except StepFailed as failure:
            if failure.subtype == "error_timeout" and not self._history.is_at_rest:
                await self._stop_session()
            raise
        finally:
            await self._spending.give_up(simulated=self._session.api.simulated)

    async def reserve_for(self, events: list[Body]) -> None:
        async with self._in_time():
            await self._spending.reserve(self._spending.next_input + byte_size(events))

    async def wake(self, events: list[Body]) -> None:
        if not self._spending.is_reserved:
            await self.reserve_for(events)
        self._spending.is_running = self._history.stop_reason == "budget_reached"
        await self._session.cap_at(self._spending.cap_cents)
        self._spending.is_running = True
        await self._session.send(events)

    async def _begin(self) -> None:
        conversation = wording.opening(self._step, self._host)
        if self._session.id:
            async with self._in_time():
                await self._session.catch_up()
        if not self._history.messages:
            agent, first = wording.agent_for(self._step, self._host), wording.first_message(conversation)
            async with self._in_time():
                await self._spending.reserve(conversation.input_bound + byte_size(agent))
                if not self._session.id:
                    await self._session.create(agent, self._step.environment, self._spending.cap_cents)
            await self.wake([first])
        elif (noted := self._host.noted("turn")) and not set(noted["calls"]) & set(self._history.waiting):
            # The session has gone on, and the journal may lack the outcome of a built-in tool.
            await ToolTurn(self._host, self._session, self, noted["turn"], noted["calls"]).answer()

    async def _act(self) -> Written | None:
        history = self._history
        if any(each.get("evaluated_permission") == "allow" for each in history.calls.values() if _is_builtin(each)):
            raise StepFailed("error_during_execution", "the service ran a built-in tool without asking")
        match history.stop_reason:
            case None:
                raise StepFailed("error_api", f"the session {self._session.id} has ended: {self._why()}")
            case "refusal":
                assert self._host.scope.state.visit.last_reply is not None
                raise refusal(self._host.scope.state.visit.last_reply)
            case "budget_reached":
                await self.wake([])
            case "retries_exhausted":
                await self._fail_or_go_on(f"the service gave up on a model request: {self._why()}")
            case "end_turn" if history.in_reply("user.interrupt"):
                await self._fail_or_go_on("the session was interrupted")
            case "end_turn":
                self._require_whole_reply()
                return await self._take_answer(history.texts, None)
            case "requires_action":
                self._require_whole_reply()
                return await self._answer_calls()
            case reason:
                raise StepFailed("error_during_execution", f"the session stopped for the reason {reason!r}")
        return None

    def _require_whole_reply(self) -> None:
        """No event has a request's stop reason. These are the signs that there are of a reply that broke off."""
        ends, most = self._history.in_reply("span.model_request_end"), self._host.scope.model(self._step.model)
        if not ends or ends[-1].get("is_error"):
            raise StepFailed("error_api", f"the session stopped after a request that did not finish: {self._why()}")
        if self._history.is_redacted:
            raise StepFailed("error_during_execution", "the service has withheld part of the reply")
        if ends[-1]["model_usage"]["output_tokens"] >= most.max_output_tokens:
            raise StepFailed("error_truncated", f"the reply was cut off at {most.max_output_tokens:,} tokens")

    async def _answer_calls(self) -> Written | None:
        history, turn = self._history, len(self._history.requests)
        if unknown := [call_id for call_id in history.waiting if call_id not in history.calls]:
            raise StepFailed("error_during_execution", f"the session waits for {unknown[0]}, which is no tool call")
        if (noted := self._host.noted("turn") or {}).get("turn") != turn:
            first = history.call(history.waiting[0])
            if first.name == ANSWER_TOOL and not history.waiting[1:]:
                return await self._take_answer([to_json(first.arguments)], first.id)
            await self._host.note("turn", noted := {"turn": turn, "calls": history.waiting}, uses_tools=True)
        await ToolTurn(self._host, self._session, self, turn, noted["calls"]).answer()
        if history.is_at_rest and len(history.requests) == turn and history.waiting:
            raise StepFailed("error_during_execution", "the session waits for a call that its reply did not have")
        return None

    async def _take_answer(self, texts: list[str], call_id: str | None) -> Written | None:
        """`None` if it is not valid, and the model has been asked to mend it."""
        try:
            written = self._step.output_type.read(texts)
        except InvalidOutput as problem:
            await self._ask_for_repair(str(problem), call_id)
            return None
        await self._host.note(ANSWER_NOTE, texts)
        if call_id:  # A result would cost another request, and with none a self-hosted worker would stay.
            await self._session.interrupt()
        return written

    async def _ask_for_repair(self, problem: str, call_id: str | None) -> None:
        repaired, turn = self._host.noted("repairs") or [], len(self._history.requests)
        if turn not in repaired:
            if len(repaired) >= self._step.max_repairs:
                reason = f"no valid output after {len(repaired)} repairs: {problem}"
                raise StepFailed("error_max_structured_output_retries", reason)
            await self._host.note("repairs", [*repaired, turn])
        how = f"by calling {ANSWER_TOOL}" if self._step.output_type.wire else "in full"
        text = f"Your answer could not be used: {problem}. Answer again, {how}."
        if call_id:
            await self.wake([wording.custom_result(call_id, [text_block(text)], is_error=True)])
        else:
            await self.wake([wording.message(note("repair", text))])

    async def _fail_or_go_on(self, reason: str) -> None:
        """The step fails once for each such stop. A resume tells the session to go on."""
        if self._host.noted("stopped") != self._history.status["id"]:
            await self._host.note("stopped", self._history.status["id"])
            raise StepFailed("error_api", reason, retryable=True)
        await self.wake([wording.message()])

    async def _stop_session(self) -> None:
        if self._session.id is None:
            return
        with suppress(TimeoutError, StepFailed):
            async with asyncio.timeout(_SECONDS_TO_STOP):
                await self._session.interrupt()
                await self._session.follow(lambda: self._history.is_at_rest)
        if self._history.is_at_rest:
            await self._spending.settle(simulated=self._session.api.simulated)
            await self._host.note("stopped", self._history.status["id"])

    def _why(self) -> str:
        return str(self._history.last_error.get("message") or "it gave no reason")

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[None]:
        account = min(self._host.effects.accounts(), key=lambda each: each.seconds_left)
        account.require_time()
        try:
            async with asyncio.timeout(account.seconds_left):
                yield
        except TimeoutError:
            raise account.out_of_time() from None


def _is_builtin(call: Body) -> bool:
    return bool(call["type"] == BUILTIN_CALL)
