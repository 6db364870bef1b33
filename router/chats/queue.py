"""Keeps a chat's messages in order, across processes, with nothing but leases.

A sender holds the lease on its message's run id from before it takes a place until the message is answered. So the next
sender knows that its time has come when it can get that lease, even if the first has died.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from tierroute.router.run.chat_log import ChatId, ChatLog
from tierroute.router.run.journal import Journal, fold
from tierroute.router.store import Store
from tierroute.router.store.access import in_store
from tierroute.router.store.lease import HeldLease, holding
from tierroute.schemas.errors import InputError, RunBusyError
from tierroute.schemas.journal import ChatClosed, MessageQueued

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.005, 0.1


class ChatQueue:
    """The messages of one chat on one store."""

    def __init__(self, store: Store, chat: ChatId, lease_seconds: float) -> None:
        self._store, self._chat, self._lease_seconds = store, chat, lease_seconds

    async def log(self) -> ChatLog:
        return await in_store(self._store, ChatLog.read, self._store, self._chat)

    async def join(self, run_id: str) -> None:
        async with self.lease(self._chat.log_id) as held_lease:
            if (log := await self.log()).is_closed:
                raise InputError(f"the chat {self._chat.thread!r} is closed, and takes no more messages")
            await held_lease.append(*log.add(MessageQueued(run_id=run_id)))

    async def close(self) -> None:
        async with self.lease(self._chat.log_id) as held_lease:
            if not (log := await self.log()).is_closed:
                await held_lease.append(*log.add(ChatClosed()))

    @asynccontextmanager
    async def lease(self, run_id: str) -> AsyncIterator[HeldLease]:
        """Waits for it."""
        async with AsyncExitStack() as stack:
            pauses = _Pauses()
            while not (held_lease := await self.try_lease(stack, run_id)):
                await pauses.wait()
            yield held_lease

    async def try_lease(self, stack: AsyncExitStack, run_id: str) -> HeldLease | None:
        with suppress(RunBusyError):
            return await stack.enter_async_context(holding(self._store, run_id, self._lease_seconds))
        return None

    @asynccontextmanager
    async def latest_turn(self, *, before: str | None = None) -> AsyncIterator[Journal | None]:
        """Waits until the earlier messages are answered, and gives the last run that they began, under its lease."""
        without_run, pauses = set[str](), _Pauses()
        # The log is read anew each time, since a message that never began may be sent again, and so move to the end.
        while run_id := _last_of((await self.log()).run_ids, before, without_run):
            async with AsyncExitStack() as stack:
                if not (held_lease := await self.try_lease(stack, run_id)):
                    await pauses.wait()
                elif journal := await self.journal(held_lease):
                    yield journal
                    return
                else:
                    without_run.add(run_id)
        yield None

    async def journal(self, held_lease: HeldLease) -> Journal | None:
        entries = await in_store(self._store, self._store.read, held_lease.lease.run_id)
        return Journal(held_lease, fold(entries), stored=len(entries)) if entries else None


def _last_of(run_ids: list[str], before: str | None, but: set[str]) -> str | None:
    earlier = run_ids[: run_ids.index(before)] if before in run_ids else run_ids
    return next((run_id for run_id in reversed(earlier) if run_id not in but), None)


class _Pauses:
    """The waits between tries for a lease, whose holder may be in another process."""

    def __init__(self) -> None:
        self._seconds = _FIRST_POLL_SECONDS

    async def wait(self) -> None:
        await asyncio.sleep(random.uniform(self._seconds / 2, self._seconds))
        self._seconds = min(self._seconds * 1.5, _LONGEST_POLL_SECONDS)
