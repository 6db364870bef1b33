"""What becomes of one message of a chat: a new turn, the reply to a question, or the result that it already has."""

from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

from tierroute.router.chats.deliveries import Delivery
from tierroute.router.chats.queue import ChatQueue
from tierroute.router.lifecycle.driver import RunInputs
from tierroute.router.lifecycle.engine import Engine
from tierroute.router.lifecycle.resume_checks import require_same
from tierroute.router.lifecycle.superseding import supersede
from tierroute.router.run.journal import Journal, fold
from tierroute.router.run.requests import ResumeRequest
from tierroute.schemas.chats import ChatHistory
from tierroute.schemas.errors import InputError, WorkflowError
from tierroute.schemas.journal import PastWrite, RunStarted
from tierroute.schemas.messages import Answer, Block
from tierroute.schemas.results import Pending, Result
from tierroute.steps.chats.carry_over import history_after, with_checked_writes
from tierroute.steps.state.run_state import RunState


class Turn:
    """One message on its way. `header` is that of the run that it begins, if it begins one."""

    def __init__(self, engine: Engine, queue: ChatQueue, header: RunStarted, inputs: RunInputs) -> None:
        self._engine, self._queue, self._header, self._inputs = engine, queue, header, inputs
        self._run_id = header.run_id

    async def take(self, delivery: Delivery) -> Result[Any]:
        async with AsyncExitStack() as stack:
            if not (held_lease := await self._queue.try_lease(stack, self._run_id)):
                delivery.let_next_message_in()  # It is being answered already, and so has its place.
                held_lease = await stack.enter_async_context(self._queue.lease(self._run_id))
            if earlier := await self._earlier_result(await self._queue.journal(held_lease), delivery):
                return earlier
            await self._queue.join(self._run_id)
            delivery.let_next_message_in()
            async with self._queue.latest_turn(before=self._run_id) as last:
                if last and (question := self._open_question(last.state)):
                    answer = Answer(question.id, reply=self._header.message)
                    reply = ResumeRequest(None, answers=[answer], by=self._run_id)
                    return await self._engine.resume_if_needed(last.held_lease, last.state, self._inputs, reply)
                unknown_writes = await self._follow(last) if last else []
            return await self._engine.begin(held_lease, self._header, self._inputs, unknown_writes)

    async def _earlier_result(self, own: Journal | None, delivery: Delivery) -> Result[Any] | None:
        """If the message has come before. A turn that was cut short goes on, unless the chat has moved on."""
        if own:
            delivery.let_next_message_in()
            self._require_same_message(own.state.header.message)
            return await self._engine.resume_if_needed(own.held_lease, own.state, self._inputs)
        if self._run_id not in (await self._queue.log()).run_ids:
            return None
        async with self._queue.latest_turn(before=self._run_id) as last:
            if last and (
                reply := next((each for each in last.state.answers.values() if each.by == self._run_id), None)
            ):
                delivery.let_next_message_in()
                self._require_same_message(reply.reply)
                return await self._engine.resume_if_needed(last.held_lease, last.state, self._inputs)
        return None

    def _require_same_message(self, stored: list[Block]) -> None:
        if stored != self._header.message:
            raise InputError(f"the chat {self._header.thread!r} has another message with this message_id")

    def _open_question(self, last: RunState) -> Pending | None:
        """The first, if branches ask several. One that a deploy has made unanswerable must not block the chat."""
        if last.stopped and {item.kind for item in last.stopped.pending} == {"question"}:
            with suppress(WorkflowError):
                require_same(self._engine.workflow, last)
                return last.stopped.pending[0]
        return None

    async def _follow(self, last: Journal) -> list[PastWrite]:
        """Ends the last turn, and takes its history. Gives the writes of the chat whose outcome nobody knows."""
        supersede(last.state, "the user sent another message")
        await last.commit()
        assert self._header.earlier is not None
        history = replace(history_after(last.state), max_tokens=self._header.earlier.max_tokens)
        self._header.earlier, unknown_writes = await self._with_unknown_writes(history, last.state)
        return unknown_writes

    async def _with_unknown_writes(self, history: ChatHistory, last: RunState) -> tuple[ChatHistory, list[PastWrite]]:
        """A later turn may repeat a write, but not one that may or may not have happened."""
        # An idempotent write is tried again under its old key, and then belongs to the turn that did so.
        run_ids = history.unknown_writes | {write.started.key: last.header.run_id for write in last.writes}
        unknown, checked = {}, []
        for run_id in dict.fromkeys(run_ids.values()):
            is_last = run_id == last.header.run_id
            state = last if is_last else fold(await self._engine.ask(self._engine.store.read, run_id))
            for write in (write for write in state.writes if run_ids.get(write.started.key) == run_id):
                if write.finished is None:
                    unknown[write.started.key] = PastWrite(write.started, None)
                elif not is_last:
                    checked.append((write.started.call, not write.finished.no_effect))
        history = replace(with_checked_writes(history, checked), unknown_writes={key: run_ids[key] for key in unknown})
        return history, list(unknown.values())
