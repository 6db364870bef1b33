"""The messages that this process is working on. Each goes on to its end, whoever stops or starts listening."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Hashable
from concurrent.futures import Future
from functools import cache
from typing import Any, NamedTuple

from tierroute.router.threads import detached
from tierroute.schemas.errors import TierrouteError
from tierroute.schemas.events import Event
from tierroute.schemas.results import Result, RunSummary

logger = logging.getLogger("tierroute")


class _Link(NamedTuple):
    """One item of a delivery, and the way to the next."""

    item: Event | Result[Any]
    rest: "Future[_Link]"


class Delivery:
    """One message's events and then its result, which any thread or event loop can follow from the start."""

    def __init__(self, run_id: str, before: "Delivery | None") -> None:
        self.run_id = run_id
        self._first = self._last = _uncancellable()
        self._has_place = _uncancellable()
        self._one_before_has_place = before._has_place if before else None
        self._followers: set[object] = set()

    async def wait_for_earlier_messages(self) -> None:
        """Until they have their places in the chat, so that the order is that of the calls."""
        if self._one_before_has_place:
            await asyncio.wrap_future(self._one_before_has_place)

    def let_next_message_in(self) -> None:
        if not self._has_place.done():
            self._has_place.set_result(None)

    def publish(self, item: Event | Result[Any]) -> None:
        link, self._last = self._last, _uncancellable()
        link.set_result(_Link(item, self._last))

    def fail(self, error: BaseException) -> None:
        if not self._followers:
            logger.warning("nobody waited for run %s, which raised", self.run_id, exc_info=error)
        self._last.set_exception(error)

    async def follow(self) -> AsyncGenerator[Event | Result[Any], None]:
        self._followers.add(me := object())
        item, rest = None, self._first
        try:
            while not isinstance(item, RunSummary):
                item, rest = rest.result() if rest.done() else await asyncio.wrap_future(rest)
                yield item
        finally:
            self._followers.discard(me)


class Deliveries:
    """Those that are under way, by chat, in the order in which they were sent."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_chat: dict[Hashable, list[Delivery]] = {}
        self._tasks: set[asyncio.Future[Result[Any]]] = set()

    def start(
        self, chat: Hashable, run_id: str, work: Callable[[Delivery], Coroutine[Any, Any, Result[Any]]]
    ) -> Delivery:
        with self._lock:
            under_way = self._by_chat.setdefault(chat, [])
            under_way.append(delivery := Delivery(run_id, under_way[-1] if under_way else None))
            self._tasks.add(task := detached(work(delivery)))
        task.add_done_callback(lambda task: self._end(chat, delivery, task))
        return delivery

    def find(self, chat: Hashable, run_id: str) -> Delivery | None:
        """The first with this id is the one that does the work."""
        with self._lock:
            return next((each for each in self._by_chat.get(chat, ()) if each.run_id == run_id), None)

    async def cancel(self) -> None:
        """For a process that is about to exit. This event loop's turns store where they stand, and free their chats."""
        with self._lock:
            tasks = [task for task in self._tasks if task.get_loop() is asyncio.get_running_loop()]
        if cancelled := [task for task in tasks if task.cancel()]:
            await asyncio.wait(cancelled, timeout=5)

    def _end(self, chat: Hashable, delivery: Delivery, task: "asyncio.Future[Result[Any]]") -> None:
        with self._lock:
            self._tasks.remove(task)
            self._by_chat[chat].remove(delivery)
            if not self._by_chat[chat]:
                del self._by_chat[chat]
        delivery.let_next_message_in()
        if task.cancelled():
            delivery.fail(TierrouteError(f"run {delivery.run_id!r} was cancelled; send its message again to go on"))
        elif error := task.exception():
            delivery.fail(error)
        else:
            delivery.publish(task.result())


def deliveries() -> Deliveries:
    return _of_process(os.getpid())


@cache
def _of_process(pid: int) -> Deliveries:
    """A forked child has none of its parent's tasks."""
    return Deliveries()


def _uncancellable() -> "Future[Any]":
    """One follower that leaves must not cancel it for the others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
