"""Reserves calls in the quotas that runs share through a store."""

import asyncio
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from tierroute.router.store import Exhausted
from tierroute.router.store.earmarks import Earmark
from tierroute.router.store.lease import HeldLease
from tierroute.schemas.limits import Quota
from tierroute.schemas.spec import exact
from tierroute.steps.costs.ceiling import dollars
from tierroute.steps.outcomes import Halt, StepFailed

BATCH_CAP = "the cap on the batch"
IDLE_SECONDS = 5.0
"""How long a run keeps its place in a quota between two calls."""
_LONGEST_POLL_SECONDS = 0.25


class Grant(NamedTuple):
    """What the quotas hold for one call."""

    call_id: str
    usd: Decimal


def _lone_call(usd: Decimal) -> Earmark:
    """A wrapped client's call, or a batched one, gives way to the runs that have begun and has nothing kept for it."""
    return Earmark(Decimal(0), time.time(), is_new=True, idle_seconds=IDLE_SECONDS)


@dataclass(frozen=True)
class Quotas:
    """The quotas that bind a call. `cap` is the one among them whose end stops the run, whatever its edges say."""

    lease: HeldLease
    quotas: Sequence[Quota]
    tenant: str | None
    cap: Quota | None
    pause: Callable[[float], Awaitable[None]] | None = None
    """How to wait between tries, if not on the event loop. It may raise `StepFailed` to give up."""
    earmark_for: Callable[[Decimal], Earmark] = _lone_call
    """Given the worst case of a call, what to keep for the calls that may follow it."""

    def __bool__(self) -> bool:
        return bool(self.quotas)

    async def reserve(self, least: Decimal, most: Decimal) -> Grant:
        """Waits for open calls and earlier runs that are in the way. Raises `StepFailed` or `Halt` at too little."""
        call_id, delay = uuid.uuid4().hex, 0.005
        # Polling, because the other calls may be in other processes.
        while (granted := await self._try_to_reserve(call_id, least, most)) is None:
            await (self.pause or asyncio.sleep)(random.uniform(delay / 2, delay))
            delay = min(delay * 1.5, _LONGEST_POLL_SECONDS)
        if isinstance(granted, Exhausted):
            raise self._failure(granted, least)
        return Grant(call_id, granted)

    async def reserve_for(self, seconds: float, call_id: str, least: Decimal, most: Decimal) -> Grant | None:
        """As `reserve`, but it outlasts the lease, and gives `None` where that would wait."""
        ask = partial(self.lease.reserve_for, seconds, call_id, self.quotas, self.tenant, least, most, _lone_call(most))
        try:
            granted = await ask()
            if isinstance(granted, Decimal) and not least <= granted <= most:  # Left by a crash, for another request.
                await self.lease.settle(call_id, Decimal(0))
                granted = await ask()
        except asyncio.CancelledError:
            await self.lease.settle(call_id, Decimal(0))
            raise
        if isinstance(granted, Exhausted):
            raise self._failure(granted, least)
        return None if granted is None else Grant(call_id, granted)

    async def settle(self, grant: Grant, usd: Decimal) -> None:
        await self.lease.settle(grant.call_id, usd)

    async def usd_left(self) -> Decimal | None:
        """What settled spend leaves of the tightest quota. A plain `Store` cannot be asked while a call is open."""
        # A store has no other way to say it than in refusing a reservation.
        too_much = max(exact(quota.usd) for quota in self.quotas) * 2 + 1
        refusal = await self.lease.reserve(uuid.uuid4().hex, self.quotas, self.tenant, too_much, too_much)
        return refusal.left if isinstance(refusal, Exhausted) else None

    async def _try_to_reserve(self, call_id: str, least: Decimal, most: Decimal) -> Decimal | Exhausted | None:
        try:
            return await self.lease.reserve(call_id, self.quotas, self.tenant, least, most, self.earmark_for(most))
        except asyncio.CancelledError:  # It went through all the same, and nothing will be sent.
            await self.lease.settle(call_id, Decimal(0))
            raise

    def _failure(self, exhausted: Exhausted, needed: Decimal) -> StepFailed | Halt:
        quota, left = exhausted.quota, dollars(max(exhausted.left, Decimal(0)))
        is_cap = quota == self.cap
        owner = BATCH_CAP if is_cap else f"quota {quota.name!r}"
        period = "" if quota.per == "total" else f" this {quota.per}"
        reason = f"the next call could take {dollars(needed)}, and {owner} has {left} left{period}"
        failure = StepFailed("error_quota", reason, cause="batch_cap" if is_cap else None, retryable=True)
        return Halt(failure) if is_cap else failure
