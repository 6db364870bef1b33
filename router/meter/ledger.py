"""What the meter needs from whoever pays for a call."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Any, Protocol

from tierroute.router.meter.quotas import Quotas
from tierroute.schemas.journal import CallAnswered, CallFailed, CallReserved
from tierroute.steps.costs.ceiling import Account, WorstCase


class Turns(Protocol):
    """Where the calls that share any budget take turns to reserve."""

    @property
    def turn(self) -> AbstractAsyncContextManager[Any]: ...

    def call_closed(self) -> None: ...

    async def wait_for_a_call_to_close(self) -> None: ...


class Queue:
    """Turns for the calls of one event loop, in the order in which they came."""

    def __init__(self) -> None:
        self.turn = asyncio.Lock()
        self._has_closed = asyncio.Event()

    def call_closed(self) -> None:
        self._has_closed.set()

    async def wait_for_a_call_to_close(self) -> None:
        self._has_closed.clear()
        await self._has_closed.wait()


class Ledger(Protocol):
    """The budgets and quotas that a call spends from, and the record of it. A run's journal is one."""

    @property
    def quotas(self) -> Quotas: ...

    @property
    def queue(self) -> Turns: ...

    @property
    def seconds_left(self) -> float: ...

    def first_to_expire(self) -> Account: ...

    def accounts(self, worst: WorstCase | None = None) -> Sequence[Account]:
        """Each budget, with what is spent and reserved of it. Given a call, less what is kept back after it."""

    def open(self, reserved: CallReserved) -> None:
        """From now on the reservation counts against every account."""

    def close(self, reserved: CallReserved, outcome: CallAnswered | CallFailed) -> None:
        """What the call cost counts in place of its reservation."""

    async def commit(self) -> None:
        """Returns once all that was opened and closed would outlast a crash."""


PAYING: ContextVar[Sequence[Ledger]] = ContextVar("tierroute_paying", default=())
"""Holds the ledger of the request that is being sent. It is emptied afterwards, for any task that was started then."""


def payer() -> Ledger | None:
    """For a meter within another's backend: who pays for this request already."""
    return next(iter(PAYING.get()), None)
