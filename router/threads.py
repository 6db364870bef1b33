"""Crossing between sync and async code, in both directions."""

import asyncio
import contextvars
import inspect
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from tierroute.schemas.errors import TierrouteError

logger = logging.getLogger("tierroute")

T = TypeVar("T")
_SECONDS_TO_UNWIND = 0.25
_UNSET = object()
_detached: set["asyncio.Future[Any]"] = set()
"""An event loop holds its tasks only weakly."""


class _Background:
    """The event loop behind the sync API. It outlives each call, because an async client's connections belong to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=_run_for_ever, args=[self._loop], name="tierroute", daemon=True).start()
            return self._loop

    def is_current(self) -> bool:
        try:
            return asyncio.get_running_loop() is self._loop
        except RuntimeError:
            return False

    def forget(self) -> None:
        """A forked child has the parent's loop, but not the thread that runs it."""
        self._lock, self._loop = threading.Lock(), None


def _run_for_ever(loop: asyncio.AbstractEventLoop) -> None:
    """A task that exits takes its loop along. Here the task alone fails, with whatever awaits it."""
    while True:
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt):
            logger.warning("a task tried to exit the process", exc_info=True)


background = _Background()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=background.forget)


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine from sync code, whether or not this thread has an event loop of its own."""
    if background.is_current():
        work.close()
        raise TierrouteError("the sync API would block itself inside an async tool or function; await its async form")
    unwound = threading.Event()

    async def run() -> T:
        try:
            return await work
        finally:
            unwound.set()

    future = asyncio.run_coroutine_threadsafe(run(), background.loop)
    try:
        return future.result()
    except KeyboardInterrupt:
        future.cancel()
        unwound.wait(timeout=5)  # Let the run write its last journal entries.
        raise


_is_driving = contextvars.ContextVar("tierroute_is_driving", default=False)
"""Whether this coroutine has no event loop to wait on. Not by thread, which all greenlets of gevent may share."""


def on_this_thread(work: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine with no event loop, up to its end or to the first thing that it yields, and give that.

    It may wait only by `sleep`, `blocking` and `in_store`, which then block. That takes no other thread and next to no
    time, and Ctrl-C, context variables and traces work as in any sync code.
    """
    token = _is_driving.set(True)
    try:
        return work.send(None)
    except StopIteration as end:
        return end.value
    finally:
        _is_driving.reset(token)


def is_on_this_thread() -> bool:
    return _is_driving.get()


def blocking(fn: Callable[..., T], *arguments: Any) -> T:
    """From within `on_this_thread`, call code that is not ours, and may run an event loop of its own."""
    token = _is_driving.set(False)
    try:
        return fn(*arguments)
    finally:
        _is_driving.reset(token)


async def sleep(seconds: float) -> None:
    if _is_driving.get():
        blocking(time.sleep, seconds)
    else:
        await asyncio.sleep(seconds)


async def on_background_loop(work: Coroutine[Any, Any, T]) -> T:
    if background.is_current():
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, background.loop))


async def uninterrupted(work: Awaitable[T]) -> T:
    """Finish the work even if the caller is cancelled meanwhile, and pass the cancellation on afterwards."""
    task, cancellation = asyncio.ensure_future(work), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    result = task.result()
    if cancellation:
        raise cancellation
    return result


class Overdue(TimeoutError):
    """The time that `within` gave is up, as opposed to a timeout that the work raised itself."""


async def within(seconds: float, work: Coroutine[Any, Any, T]) -> T:
    """Raises `Overdue` on time, and lets a cancellation through, whatever the work makes of being cancelled.

    That takes a task of its own. The context variables that it sets carry over, as if it had been awaited.
    """
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    ended: asyncio.Future[None] = loop.create_future()

    def end() -> None:
        if not ended.done():
            ended.set_result(None)

    async def work_and_end() -> T:
        try:
            return await work
        finally:
            end()

    # Not `asyncio.wait`, which takes the loop one more round on every tool call.
    task, timer = loop.create_task(work_and_end(), context=context), loop.call_later(max(seconds, 0), end)
    try:
        await ended
    finally:
        timer.cancel()
        if is_cut_short := task.cancel():
            await asyncio.wait([detached(task)], timeout=_SECONDS_TO_UNWIND)
    if is_cut_short:
        raise Overdue
    for variable, value in context.items():
        if variable.get(_UNSET) is not value:
            variable.set(value)
    return task.result()


def detached(work: Awaitable[T]) -> "asyncio.Future[T]":
    """A task that runs to its end, even if nobody waits for it any more."""
    _detached.add(task := asyncio.ensure_future(work))
    task.add_done_callback(_forget)
    return task


def _forget(task: "asyncio.Future[Any]") -> None:
    _detached.discard(task)
    if not task.cancelled():
        task.exception()  # Or asyncio would log that nobody has read it.


async def in_thread(fn: Callable[[], T]) -> T:
    """Run blocking code on a thread of its own.

    Not in a pool: time in its queue would count against a tool's timeout, and a hung tool would block the exit.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(fn())
        except StopIteration as error:  # A future cannot carry this one.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
    return await asyncio.wrap_future(future)


async def call_user_code(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a sync or async function. Whatever goes wrong in it comes out as an ordinary exception."""
    try:
        is_async = inspect.iscoroutinefunction(fn)
        result = fn(*args, **kwargs) if is_async else await in_thread(lambda: fn(*args, **kwargs))
        return await result if inspect.isawaitable(result) else result
    except (SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling() and isinstance(error, asyncio.CancelledError):
            raise
        raise RuntimeError(repr(error)) from error
