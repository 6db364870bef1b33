"""Lets all the designs of a search answer from one another's replies, so that each request is paid for once.

They have one tape for each case, and one salt. A salt of its own would keep a design from going on with a reply that
another has bought, since a thinking block is signed against the system prompt.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any
from weakref import WeakValueDictionary

from tierroute.benchmarks.compare.trials.backend import TrialBackend
from tierroute.benchmarks.compare.trials.batched_backend import BatchedTrialBackend
from tierroute.benchmarks.compare.trials.recording import Recording
from tierroute.benchmarks.compare.trials.spend_cap import Account, Spending
from tierroute.benchmarks.compare.trials.waves import BatchedCall
from tierroute.router.backend.protocol import Body, Response
from tierroute.schemas.money import MONEY
from tierroute.schemas.spec import Dollars, exact


@dataclass
class InFlight:
    """The requests that some trial has sent and that have no reply yet, by their keys in the recording."""

    locks: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)
    in_wave: set[str] = field(default_factory=set)


class SharingBackend(TrialBackend):
    """It waits for the reply to a request that another trial has sent."""

    in_flight: InFlight

    async def _sent(self, key: str, request: Body, region: str | None) -> Response:
        started = time.perf_counter()
        async with self.in_flight.locks.setdefault(key, asyncio.Lock()):
            self.replayed_seconds -= time.perf_counter() - started  # The reply brings its own time.
            return self._replayed(key, request, region) or await super()._sent(key, request, region)


class SharingBatchedBackend(BatchedTrialBackend):
    """It sits out a wave in which another trial has sent its request."""

    in_flight: InFlight

    async def _answer(self, due: list[tuple[BatchedCall, Body]]) -> None:
        keys = {call.key for call, _ in due}
        while keys & self.in_flight.in_wave:
            await self._waves.wait_for_next(lacks_room=False)
        self.in_flight.in_wave |= keys
        try:
            await super()._answer(due)
        finally:
            self.in_flight.in_wave -= keys


class SharedSpending(Spending):
    """One cap over many rounds of trials. They all spend under one `key`, and a recorded reply is free to all."""

    def __init__(self, max_usd: Dollars, recording: Recording, key: str) -> None:
        super().__init__(max_usd, recording)
        self._max_usd, self._key, self._is_counted = exact(max_usd), key, False
        self._kept_back = Decimal(0)

    @property
    def spent_usd(self) -> Decimal:
        """By all passes."""
        return MONEY.subtract(self._max_usd, MONEY.add(self.left, self._kept_back))

    def count_earlier_passes(self, *_: Any, **__: Any) -> None:
        """Once, though each round asks for it."""
        if not self._is_counted:
            super().count_earlier_passes([self._key], lambda _: Decimal(0))
            self._is_counted = True

    def account_at_once(self, key: str, worst_usd: Decimal = Decimal(0)) -> Account:
        return Account(self, self._key, worst_usd, earlier_usd=Decimal("Infinity"))

    @contextmanager
    def keeping_back(self, usd: Decimal) -> Iterator[None]:
        """Only what is sent is held to it, so a pass that resumes gets as far as the last one did."""
        self.left, self._kept_back = MONEY.subtract(self.left, usd), usd
        try:
            yield
        finally:
            self.left, self._kept_back = MONEY.add(self.left, usd), Decimal(0)
