"""Reserves calls in the quotas that runs share through a store."""

import asyncio
import random
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from tierroute.router.store import Exhausted
from tierroute.router.store.lease import HeldLease
from tierroute.schemas.limits import Quota
from tierroute.steps.costs.ceiling import dollars
from tierroute.steps.outcomes import Halt, StepFailed

BATCH_CAP = "the cap on the batch"
_LONGEST_POLL_SECONDS = 0.25


class Grant(NamedTuple):
    """What the quotas hold for one call."""

    call_id: str
    usd: Decimal


@dataclass(frozen=True)
class Quotas:
    """The quotas that bind a call. `cap` is the one among them whose end stops the run, whatever its edges say."""

    lease: HeldLease
    quotas: Sequence[Quota]
    tenant: str | None
    cap: Quota | None
    pause: Callable[[float], Awaitable[None]] | None = None
    """How to wait between tries, if not on the event loop. It may raise `StepFailed` to give up."""

    def __bool__(self) -> bool:
        return bool(self.quotas)

    async def reserve(self, least: Decimal, most: Decimal) -> Grant:
        """Waits while only open calls are in the way. Raises `StepFailed` or `Halt` if too little is left."""
        call_id, delay = uuid.uuid4().hex, 0.005
        # Polling, because the other calls may be in other processes.
        while (granted := await self._try_to_reserve(call_id, least, most)) is None:
            await (self.pause or asyncio.sleep)(random.uniform(delay / 2, delay))
            delay = min(delay * 1.5, _LONGEST_POLL_SECONDS)
        if isinstance(granted, Exhausted):
            raise self._failure(granted, least)
        return Grant(call_id, granted)

    async def settle(self, grant: Grant, usd: Decimal) -> None:
        await self.lease.settle(grant.call_id, usd)

    async def _try_to_reserve(self, call_id: str, least: Decimal, most: Decimal) -> Decimal | Exhausted | None:
        try:
            return await self.lease.reserve(call_id, self.quotas, self.tenant, least, most)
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
