"""How a call waits for open calls that are in its way: by polling, as they may be on any thread, for a time."""

import random
import threading
import time
from collections.abc import Sequence
from typing import Any

from tierroute.router.threads import is_on_this_thread
from tierroute.router.wrap.event_loops import caller, is_in_asyncio, sleep
from tierroute.router.wrap.spending import Tally
from tierroute.schemas.results import ErrorSubtype
from tierroute.steps.outcomes import StepFailed

SECONDS_BEHIND_ITSELF = 2.0
_LONGEST_POLL_SECONDS = 0.05

open_streams: dict[object, int] = {}
"""The thread or task that opened each stream that holds a reservation."""


class Patience:
    """The time that one call may spend waiting."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: float | None = None

    async def pause(self, seconds: float, subtype: ErrorSubtype = "error_quota") -> None:
        self._since = self._since or time.monotonic()
        is_own = _may_wait_for_itself()
        if (waited := time.monotonic() - self._since) >= min(self._seconds, SECONDS_BEHIND_ITSELF if is_own else 1e9):
            whose = ", which may be this caller's own: read or close its streams first" if is_own else ""
            reason = f"what is left has been held for {waited:.1f} seconds by calls that are still open{whose}"
            raise StepFailed(subtype, reason)
        await sleep(seconds)


def _may_wait_for_itself() -> bool:
    """A caller that waits reads none of its streams, and a sync one holds up all calls of its thread's event loop."""
    return caller() in list(open_streams.values()) or (is_on_this_thread() and is_in_asyncio())


class SharedQueue:
    """Where the calls of any threads and event loops take turns to reserve in these budgets."""

    def __init__(self, tallies: Sequence[Tally], patience: Patience) -> None:
        self._tallies, self._patience = tallies, patience
        self._held: list[threading.Lock] = []
        self._delay = 0.001

    @property
    def turn(self) -> "SharedQueue":
        return self

    async def __aenter__(self) -> None:
        while not self._take_all():
            await self.wait_for_a_call_to_close()

    async def __aexit__(self, *_: Any) -> None:
        self._release()

    def call_closed(self) -> None:
        """Those who wait find out by themselves."""

    async def wait_for_a_call_to_close(self) -> None:
        await self._patience.pause(random.uniform(self._delay / 2, self._delay), "error_max_budget_usd")
        self._delay = min(self._delay * 1.5, _LONGEST_POLL_SECONDS)

    def _take_all(self) -> bool:
        for tally in self._tallies:
            if not tally.turn.acquire(blocking=False):
                self._release()
                return False
            self._held.append(tally.turn)
        return True

    def _release(self) -> None:
        while self._held:
            self._held.pop().release()
