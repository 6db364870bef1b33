"""Stops the agents that work beside one that has failed, at a point where stopping loses nothing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tierroute.steps.outcomes import Halt, StepFailed


class Stopped(Halt):
    """Ends an agent's walk where it is. Its visit stays open, so a resume can go on from there."""

    def __init__(self) -> None:
        super().__init__(StepFailed("error_during_execution", "stopped, as a branch beside it failed", retryable=True))


class StopSignal:
    """One group's signal. Once it is set, the agents of the group and all within them begin nothing new.

    It is no cancellation: that would leave a write in doubt, and lose a reply that is paid for.
    """

    def __init__(self, outer: "StopSignal | None") -> None:
        self._outer: list[StopSignal] = [*outer._outer, outer] if outer else []
        self._is_set = False
        self._interruptible: set[asyncio.Timeout] = set()

    @property
    def is_set(self) -> bool:
        return self._is_set or any(outer._is_set for outer in self._outer)

    def set(self) -> None:
        self._is_set = True
        for timeout in self._interruptible:
            if timeout.when() is None:
                timeout.reschedule(0)

    def require_unset(self) -> None:
        if self.is_set:
            raise Stopped

    async def sleep(self, seconds: float) -> None:
        async with self.interrupting():
            await asyncio.sleep(seconds)
        self.require_unset()

    @asynccontextmanager
    async def interrupting(self) -> AsyncIterator[None]:
        """Around work that is free to do again, such as a read, which is cancelled when the signal is set."""
        self.require_unset()
        signals, timeout = [*self._outer, self], asyncio.timeout(None)
        try:
            async with timeout:
                for signal in signals:
                    signal._interruptible.add(timeout)
                yield
        except TimeoutError:
            if timeout.expired():
                raise Stopped from None
            raise
        finally:
            for signal in signals:
                signal._interruptible.discard(timeout)
