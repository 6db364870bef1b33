"""The few ways in which a call waits. As the SDK does, they work with no event loop, with asyncio and with trio."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import anyio.to_thread

from tierroute.router import threads
from tierroute.router.store import Store
from tierroute.router.store.access import in_store, is_in_memory

T = TypeVar("T")


def is_in_asyncio() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def caller() -> int:
    """The thread or task."""
    return threading.get_ident() if threads.is_on_this_thread() else anyio.get_current_task().id


async def sleep(seconds: float) -> None:
    await (threads.sleep(seconds) if threads.is_on_this_thread() else anyio.sleep(seconds))


async def use_store(store: Store, work: Callable[[], T]) -> T:
    """It is done even for a caller that has been cancelled."""
    if is_in_memory(store) or threads.is_on_this_thread() or is_in_asyncio():
        return await in_store(store, work)
    with anyio.CancelScope(shield=True):
        return await anyio.to_thread.run_sync(work)
    raise AssertionError("nothing cancels that scope")


async def run_check(check: Callable[[Any], Any], message: Any) -> Any:
    if threads.is_on_this_thread():
        return threads.blocking(check, message)
    if is_in_asyncio():
        return await threads.call_user_code(check, message)
    verdict = await anyio.to_thread.run_sync(check, message)
    return await verdict if inspect.isawaitable(verdict) else verdict
