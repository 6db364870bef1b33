"""The `Thread`: one chat of a router, and its verbs. Each sync verb only waits for its async form."""

import uuid
from collections.abc import AsyncGenerator, Collection, Generator, Mapping
from contextlib import aclosing, suppress
from typing import Any, Generic, TypedDict, Unpack

from tierroute.router.chats.deliveries import Delivery, deliveries
from tierroute.router.chats.queue import ChatQueue
from tierroute.router.chats.transcript import messages_of
from tierroute.router.chats.turns import Turn
from tierroute.router.lifecycle.chat_deletion import delete_chat
from tierroute.router.lifecycle.driver import RunInputs
from tierroute.router.lifecycle.engine import Engine
from tierroute.router.lifecycle.superseding import supersede
from tierroute.router.run.chat_log import ChatId
from tierroute.router.run.events import in_sync
from tierroute.router.run.journal import recover
from tierroute.router.run.requests import RunRequest, valid_name, valid_tenant
from tierroute.router.run.results import RunView
from tierroute.router.threads import wait_for
from tierroute.schemas.chats import ChatHistory, ChatMessage
from tierroute.schemas.errors import InputError, RunBusyError, UnknownRunError
from tierroute.schemas.events import Event
from tierroute.schemas.messages import Message
from tierroute.schemas.results import OutputT, Result, RunSummary

HISTORY_TOKENS = 30_000
_FEWEST_HISTORY_TOKENS = 1000


class SendOptions(TypedDict, total=False):
    """The options of a chat's message. All but `message_id` are those of `Router.run`."""

    message_id: str | None
    instructions: str | None
    facts: Mapping[str, Any] | None
    deps: Any
    tags: Mapping[str, str] | None


class Thread(Generic[OutputT]):
    """A chat, from `Router.thread`. All of it is in the store, so any process can continue it."""

    def __init__(self, engine: Engine, id: str, tenant: str | None, history_tokens: int) -> None:
        if type(history_tokens) is not int or history_tokens < _FEWEST_HISTORY_TOKENS:
            least = f"{_FEWEST_HISTORY_TOKENS:,}"
            raise InputError(f"history_tokens must be a whole number, {least} or more, not {history_tokens!r}")
        self.id, self.tenant = valid_name(id, "a thread's id"), valid_tenant(tenant)
        self._engine, self._history_tokens = engine, history_tokens
        self._chat = ChatId(self.id, self.tenant, engine.setup.name)
        self._queue = ChatQueue(engine.store, self._chat, engine.lease_seconds)

    def send(self, message: Message, **options: Unpack[SendOptions]) -> Result[OutputT]:
        """Route the user's next message, once those before it are answered.

        If an `Ask` step waits, this is its reply. Otherwise it begins a new run, and withdraws any approval that waits.
        With a `message_id` that the chat knows, it gives that message's result.
        """
        return wait_for(self.asend(message, **options))

    async def asend(self, message: Message, **options: Unpack[SendOptions]) -> Result[OutputT]:
        """The async form of `send`. Cancelling it only stops the waiting: the turn goes on."""
        [result] = [each async for each in self._deliver(message, options, streams=False).follow()]
        assert isinstance(result, RunSummary)
        return result

    def stream(
        self, message: Message, *, text_from: Collection[str] | None = None, **options: Unpack[SendOptions]
    ) -> Generator[Event | Result[OutputT], None, None]:
        """Like `send`, but gives events as they happen, and the result last. If it is closed, the turn goes on."""
        return in_sync(self.astream(message, text_from=text_from, **options))

    async def astream(
        self, message: Message, *, text_from: Collection[str] | None = None, **options: Unpack[SendOptions]
    ) -> AsyncGenerator[Event | Result[OutputT], None]:
        """The async form of `stream`."""
        async with aclosing(self._deliver(message, options, streams=True, text_from=text_from).follow()) as items:
            async for item in items:
                yield item

    def attach(self) -> Generator[Event | Result[OutputT], None, None]:
        """Follow the latest message to its result. If this process is streaming it, its events come from the first."""
        return in_sync(self.aattach())

    async def aattach(self) -> AsyncGenerator[Event | Result[OutputT], None]:
        """The async form of `attach`."""
        run_ids = (await self._queue.log()).run_ids
        if run_ids and (delivery := deliveries().find(self._local_key, run_ids[-1])):
            async with aclosing(delivery.follow()) as items:
                async for item in items:
                    yield item
        else:
            yield await self._latest_result(run_ids)

    @property
    def messages(self) -> list[ChatMessage]:
        """All that was said, oldest first. Compaction takes nothing away from this."""
        return messages_of(self._engine.store, self._chat, self._engine.workflow)

    async def amessages(self) -> list[ChatMessage]:
        """The async form of `messages`."""
        return await self._engine.ask(lambda: self.messages)

    def close(self) -> None:
        """Take no more messages. Those that were sent are answered first, and then what waits is withdrawn."""
        wait_for(self.aclose())

    async def aclose(self) -> None:
        """The async form of `close`."""
        await self._queue.close()
        async with self._queue.latest_turn() as last:
            if last:
                supersede(last.state, "the chat was closed")
                await last.commit()

    def delete(self) -> None:
        """Forget the chat and all its turns, though not what quotas have counted. Its id then begins a new chat."""
        delete_chat(self._engine.store, self._chat, self._engine.hosted_sessions())

    async def adelete(self) -> None:
        """The async form of `delete`."""
        await self._engine.deleting(lambda sessions: delete_chat(self._engine.store, self._chat, sessions))

    @property
    def _local_key(self) -> tuple[int, ChatId]:
        return id(self._engine.store), self._chat

    def _deliver(
        self, message: Message, options: SendOptions, *, streams: bool, text_from: Collection[str] | None = None
    ) -> Delivery:
        given: dict[str, Any] = {**options}
        if unknown := given.keys() - SendOptions.__optional_keys__:
            raise TypeError(f"a chat's message has no option {min(unknown)!r}")
        message_id = given.pop("message_id", None)
        run_id = self._chat.run_id_for(uuid.uuid4().hex if message_id is None else valid_name(message_id, "message_id"))
        request = RunRequest(message, run_id, tenant=self.tenant, **given)

        async def work(delivery: Delivery) -> Result[Any]:
            await delivery.wait_for_earlier_messages()
            listener = self._engine.listener(delivery.publish, text_from) if streams else None
            header = await request.read(self._engine.workflow)
            header.thread, header.earlier = self.id, ChatHistory(max_tokens=self._history_tokens)
            return await Turn(self._engine, self._queue, header, RunInputs(request.deps, listener)).take(delivery)

        return deliveries().start(self._local_key, run_id, work)

    async def _latest_result(self, run_ids: list[str]) -> Result[Any]:
        if run_ids:  # Without its lease if it has stopped, so that it is not busy for someone who approves just then.
            with suppress(RunBusyError, UnknownRunError):
                return await self._engine.get(run_ids[-1], self.tenant)
        async with self._queue.latest_turn() as last:
            if last is None:
                raise UnknownRunError(f"the chat {self.id!r} has no message yet")
            if last.state.stopped is None:
                recover(last.state)
            return RunView(self._engine.workflow, last.state).result()
