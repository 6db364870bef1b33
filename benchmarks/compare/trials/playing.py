"""Plays the user of one case against a workflow: sends its messages, approves calls and answers questions."""

import uuid
from collections.abc import AsyncGenerator
from typing import Any

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.trials.spend_cap import Account
from tierroute.router.chats.deliveries import Delivery
from tierroute.router.chats.queue import ChatQueue
from tierroute.router.chats.thread import HISTORY_TOKENS
from tierroute.router.chats.turns import Turn
from tierroute.router.lifecycle.driver import RunInputs
from tierroute.router.lifecycle.engine import Engine
from tierroute.router.run.chat_log import ChatId
from tierroute.router.run.events import Listener
from tierroute.router.run.requests import ResumeRequest, RunRequest
from tierroute.schemas.chats import ChatHistory
from tierroute.schemas.journal import Entry
from tierroute.schemas.messages import Answer
from tierroute.schemas.results import Pending, Result
from tierroute.steps.state.run_state import RunState


class _Accountant(Listener):
    """Tells the account of each entry of the run at once. Nothing is streamed."""

    def __init__(self, account: Account) -> None:
        super().__init__(None, (), ())
        self._account = account

    def saw(self, entry: Entry, state: RunState) -> None:
        self._account.saw(entry)


class Player:
    """The user of one trial. All of its turns share the deps, the cap and the case's replies."""

    def __init__(self, engine: Engine, case: Case, repeat: int, deps: Any, account: Account) -> None:
        self._engine, self._case, self._replies = engine, case, iter(case.replies)
        self._deps, self._listener, self._cap = deps, _Accountant(account), account.quota()
        # Runs get random ids here. By this key, every design and every replay samples the same trials.
        self._sample_key = f"{case.id} {repeat}"

    async def results(self) -> AsyncGenerator[Result[Any], None]:
        """One for each message, up to the first that fails. A message that answers a question gives that run again."""
        if not self._case.earlier:
            message = self._case.message or self._case.text
            request = RunRequest(message, history=self._case.history, deps=self._deps, sample_key=self._sample_key)
            yield await self._seen_through(await self._engine.start(request, self._listener, cap=self._cap))
            return
        for turn, delivery in await self._turns():
            yield (result := await self._seen_through(await turn.take(delivery)))
            if result.subtype != "success" and not _waits_for_user(result):
                return

    async def _turns(self) -> list[tuple[Turn, Delivery]]:
        """All are read first, so that a message which cannot be sent costs nothing.

        They do not go through a `Thread`, whose turns would go on spending after the comparison was interrupted.
        """
        engine, inputs = self._engine, RunInputs(self._deps, self._listener, self._cap)
        chat = ChatId(uuid.uuid4().hex, None, engine.setup.name)
        queue, turns = ChatQueue(engine.store, chat, engine.lease_seconds), []
        for number, message in enumerate([*self._case.earlier, self._case.message or self._case.text]):
            header = await RunRequest(message, chat.run_id_for(str(number))).read(engine.workflow)
            header.thread, header.earlier = chat.thread, ChatHistory(max_tokens=HISTORY_TOKENS)
            header.sample_key = f"{self._sample_key} turn {number}"
            turns.append((Turn(engine, queue, header, inputs), Delivery(header.run_id, None)))
        return turns

    async def _seen_through(self, result: Result[Any]) -> Result[Any]:
        """Approve every call, as none is real, and answer questions for as long as the case has replies."""
        while result.subtype == "paused" and (answers := list(filter(None, map(self._answer_to, result.pending)))):
            request = ResumeRequest(result.run_id, answers=answers, deps=self._deps)
            result = await self._engine.resume(request, self._listener, cap=self._cap)
        return result

    def _answer_to(self, item: Pending) -> Answer | None:
        if item.kind == "approval":
            return Answer(item.id, approve=True)
        reply = next(self._replies, None) if item.kind == "question" else None
        return Answer(item.id, reply=reply) if reply else None


def _waits_for_user(result: Result[Any]) -> bool:
    return result.subtype == "paused" and [item.kind for item in result.pending] == ["question"]
