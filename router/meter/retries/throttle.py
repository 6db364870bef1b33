"""Bounds the calls in flight to each model, and slows them all when the API says that they come too fast."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.meter.retries.breaker import Breakers
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.models import ModelTable
from tierroute.schemas.spec import suggest

MAX_IN_FLIGHT = 256
_LONGEST_PAUSE = 60
"""Rate limits go by the minute. One header must not shut a model for every run for longer."""
_LEAST_GROWTH = 0.1
_FORGOTTEN_AFTER = 300


class Throttle:
    """One model's window, for any number of threads and event loops.

    A 429 pauses it and halves it, and each reply widens it a little, as TCP does under congestion.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._window = float(most)
        self._in_flight = 0
        self._opens_at = 0.0
        self._cuts = 0
        self._waiting: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    async def enter(self, seconds_left: Callable[[], float]) -> int:
        """Waits for a place, which `leave` must give up. Returns a ticket for `slow_down`."""
        while True:
            await self._take_place()
            if (pause := self._opens_at - time.monotonic()) <= 0:
                return self._cuts
            self.leave(answered=False)
            if pause >= seconds_left():
                reason = "not sent, as the API has answered 429 for this model"
                raise ApiFailure(reason, retryable=True, maybe_billed=False, retry_after=pause)
            await asyncio.sleep(pause)

    def leave(self, *, answered: bool) -> None:
        with self._lock:
            self._in_flight -= 1
            if answered:
                self._window = min(self._most, self._window + max(1 / self._window, _LEAST_GROWTH))
            while self._waiting and self._in_flight < int(self._window):
                if (waiter := self._waiting.popleft()).set_running_or_notify_cancel():
                    self._in_flight += 1
                    waiter.set_result(None)

    def slow_down(self, ticket: int, seconds: float) -> None:
        with self._lock:
            self._opens_at = max(self._opens_at, time.monotonic() + min(seconds, _LONGEST_PAUSE))
            if ticket == self._cuts:  # The calls that were in flight beside it bring the same news.
                self._cuts += 1
                self._window = max(1, min(self._window, self._in_flight) / 2)

    async def _take_place(self) -> None:
        with self._lock:
            if not self._waiting and time.monotonic() > self._opens_at + _FORGOTTEN_AFTER:
                self._window = self._most
            if self._in_flight < int(self._window):
                self._in_flight += 1
                return
            self._waiting.append(waiter := Future[None]())
        try:
            await asyncio.wrap_future(waiter)
        except asyncio.CancelledError:
            if not waiter.cancel():  # It was given a place meanwhile.
                self.leave(answered=False)
            raise


class Throttles:
    """A router's throttles, by the id of a model's row, so that all names of one model share one.

    A forked child has its own. The parent's count calls that would never end there, and their locks may be held.
    """

    def __init__(self, max_in_flight: int | Mapping[str, int], table: ModelTable) -> None:
        by_name = max_in_flight if isinstance(max_in_flight, Mapping) else {"*": max_in_flight}
        self._default = by_name.get("*", MAX_IN_FLIGHT)
        self._limits: dict[str, int] = {}
        self._throttles: dict[tuple[int, str], Throttle] = {}
        self.breakers = Breakers()
        """Kept here, since whoever shares what is known of a model's rate limits shares what is known of its health."""
        for name, most in by_name.items():
            if type(most) is not int or most < 1:
                raise _fault("expected a whole number, 1 or more, or such numbers by model")
            if row := table.find(str(name)):
                self._limits[row.id] = most
            elif name != "*":
                raise _fault(f"there is no model {name!r}; {suggest(name, table.names)}")

    def of(self, model_id: str) -> Throttle:
        if (key := (os.getpid(), model_id)) not in self._throttles:
            self._throttles.setdefault(key, Throttle(self._limits.get(model_id, self._default)))
        return self._throttles[key]


def _fault(problem: str) -> WorkflowError:
    return WorkflowError(f"max_in_flight: {problem}", option=("max_in_flight",))
