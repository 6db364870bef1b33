"""Remembers that a model is failing, so that later calls go straight to its fallback, and finds out when it is back."""

import logging
import os
import threading
from time import monotonic
from typing import Literal

logger = logging.getLogger("tierroute")

FAILURES_TO_OPEN = 3
FIRST_REST_SECONDS = 10.0
LONGEST_REST_SECONDS = 60.0

Admission = Literal["closed", "probe", "open"]


class Breaker:
    """One model's circuit breaker, for any number of threads and event loops.

    Failed requests in a row open it. After a rest it lets one call through as a probe, and any reply closes it.
    """

    def __init__(self, model_id: str) -> None:
        self._model_id = model_id
        self._failures = 0
        self._rest = FIRST_REST_SECONDS
        self._rests_until = 0.0
        self._is_probed = False
        self._lock = threading.Lock()

    def admit(self) -> Admission:
        """Whoever gets `probe` must call `end_probe`, however its call ends."""
        with self._lock:
            if self._failures < FAILURES_TO_OPEN:
                return "closed"
            if self._is_probed or monotonic() < self._rests_until:
                return "open"
            self._is_probed = True
            return "probe"

    def end_probe(self) -> None:
        with self._lock:
            self._is_probed = False

    def answered(self) -> None:
        with self._lock:
            was_open = self._failures >= FAILURES_TO_OPEN
            self._failures, self._rest = 0, FIRST_REST_SECONDS
        if was_open:
            logger.info("%s answers again", self._model_id)

    def failed(self, *, is_conclusive: bool = False) -> None:
        """Calls that were in flight when it opened bring old news, so only a failure after the rest prolongs it."""
        with self._lock:
            was_open, now = self._failures >= FAILURES_TO_OPEN, monotonic()
            self._failures += FAILURES_TO_OPEN if is_conclusive else 1
            if not was_open:
                self._rests_until = now + self._rest
            elif now >= self._rests_until:
                self._rest = min(2 * self._rest, LONGEST_REST_SECONDS)
                self._rests_until = now + self._rest
            has_opened = not was_open and self._failures >= FAILURES_TO_OPEN
        if has_opened:
            logger.warning("%s is failing, so calls that can fall back will ask it last", self._model_id)


class Breakers:
    """A router's breakers, by server and by the id that is sent, since a model can be down in one region only.

    A forked child has its own. The parent's may wait for a probe that would never end there.
    """

    def __init__(self) -> None:
        self._breakers: dict[tuple[int, str, str], Breaker] = {}

    def of(self, address: str, model_id: str) -> Breaker:
        if (key := (os.getpid(), address, model_id)) not in self._breakers:
            self._breakers.setdefault(key, Breaker(model_id))
        return self._breakers[key]
