"""Runs the meter's async code for a sync or an async caller, and holds it still while the caller reads a stream."""

import _thread
import atexit
import os
import threading
import types
from collections.abc import Coroutine, Generator
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from tierroute.router.threads import on_this_thread


class Handover:
    """Awaiting it gives the app its result early. The coroutine goes on at `Driver.run` or `arun`, when that is due."""

    def __init__(self, result: Any) -> None:
        self._result = [result]

    def __await__(self) -> Generator["Handover", None, None]:
        yield self

    def take(self) -> Any:
        """Nothing here may go on holding it, or nobody would learn that the app has dropped it."""
        return self._result.pop()


class Driver:
    """A coroutine that may stop at a `Handover`, and be finished later by another thread or task."""

    def __init__(self) -> None:
        self._work: Coroutine[Any, Any, Any]
        self._context = copy_context()
        """Its own, so that what it has set is not seen by the app while it is held."""
        self._pid = os.getpid()
        self._finishing = threading.RLock()
        self._is_taken_up = threading.Lock()

    def start(self, work: Coroutine[Any, Any, Any]) -> "Driver":
        self._work = work
        return self

    def run(self) -> Any:
        """Up to its end or its handover, on this thread."""
        return self._result_of(self._context.run(on_this_thread, self._work))

    @types.coroutine
    def arun(self) -> Generator[Any, Any, Any]:
        """As `await` would, but up to its handover."""
        step: Any = self._work.send
        value: Any = None
        while True:
            try:
                awaited = self._context.run(step, value)
            except StopIteration as end:
                return end.value
            if isinstance(awaited, Handover):
                return self._result_of(awaited)
            try:
                step, value = self._work.send, (yield awaited)
            except BaseException as error:
                step, value = self._work.throw, error

    def finish(self) -> None:
        """If another thread is at it, this waits, or the process could exit before the call is booked."""
        if self in _held and self._pid == os.getpid():  # A forked child leaves it to its parent.
            with self._finishing:
                if self._is_taken_up.acquire(blocking=False):
                    try:
                        self.run()
                    finally:
                        _held.remove(self)

    async def afinish(self) -> None:
        if self in _held and self._pid == os.getpid() and self._is_taken_up.acquire(blocking=False):
            _held.remove(self)
            await self.arun()

    def finish_later(self) -> None:
        """For the garbage collector, which may interrupt code that holds the very locks that finishing takes.

        Starting a `threading.Thread` takes such locks too.
        """
        if self in _held:
            with suppress(RuntimeError):  # There are no more threads, so it is finished at exit.
                _thread.start_new_thread(self.finish, ())

    def _result_of(self, outcome: Any) -> Any:
        if not isinstance(outcome, Handover):
            return outcome
        _held.add(self)
        return outcome.take()


_held: set[Driver] = set()


@atexit.register
def _finish_all() -> None:
    for driver in list(_held):
        driver.finish()
