"""Holding a lease on a run: claiming it, renewing it in the background, and storing under it."""

import logging
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from decimal import Decimal
from functools import cache, cached_property, partial
from typing import Any, TypeVar
from weakref import WeakSet

from tierroute.router.store import CallReservingStore, Exhausted, Lease, Store, lost
from tierroute.router.store.access import appended_at_once, in_store, is_in_memory, keeps_earmarks, reserves_by_call
from tierroute.router.store.earmarks import Earmark, EarmarkingStore
from tierroute.schemas.errors import LeaseLostError, StoreError
from tierroute.schemas.journal import Entry
from tierroute.schemas.limits import Quota
from tierroute.schemas.runs import RunInfo

logger = logging.getLogger("tierroute")

T = TypeVar("T")
_RENEWALS_PER_LEASE = 4


class HeldLease:
    """A lease that this worker holds, through which it appends to the run and reserves its calls.

    Once a call to the store has failed, the journal there is behind this worker, which must do nothing more.
    """

    def __init__(self, store: Store, lease: Lease) -> None:
        self.store = store
        self.lease = lease
        self.renew_at = math.inf
        self._expires_at: float | None = None
        self._failure: BaseException | None = None
        self._other_lease: HeldLease | None = None
        self._pid = os.getpid()
        self._open_call: str | None = None

    def require(self) -> None:
        """Raises unless this worker may still act on the run."""
        if self._pid != os.getpid():
            raise LeaseLostError(f"run {self.lease.run_id!r} belongs to the process that this one was forked from")
        if self._failure is None and time.time() >= (self._expires_at or 0):
            self._failure = lost(self.lease)
        if self._failure:
            raise self._failure
        if self._other_lease:
            self._other_lease.require()

    @asynccontextmanager
    async def along_with(self, run_id: str | None) -> AsyncIterator[None]:
        """Have another run too, if one is named. Losing either lease is then losing both."""
        if run_id is None:
            yield
            return
        async with holding(self.store, run_id, self.lease.seconds) as self._other_lease:
            yield

    async def append(self, entries: Sequence[Entry], info: RunInfo) -> None:
        self.require()
        if not appended_at_once(self.store, self.lease, entries, info):
            await self._call(self.store.append, self.lease, entries, info)

    async def reserve(
        self,
        call_id: str,
        quotas: Sequence[Quota],
        tenant: str | None,
        least: Decimal,
        most: Decimal,
        earmark: Earmark | None = None,
    ) -> Decimal | Exhausted | None:
        """`None` while other calls are in the way. A plain `Store` has one reservation a lease, so calls take turns."""
        if earmark and self._earmarking is not None:
            reserve = self._earmarking.reserve_in_order
            return await self._call(reserve, self.lease, call_id, quotas, tenant, least, most, earmark)
        if self._by_call is not None:
            return await self._call(self._by_call.reserve_call, self.lease, call_id, quotas, tenant, least, most)
        if self._open_call is not None:
            return None
        self._open_call = call_id
        answer = await self._call(self.store.reserve, self.lease, quotas, tenant, least, most)
        if not isinstance(answer, Decimal):
            self._open_call = None
        return answer

    async def reserve_for(
        self,
        seconds: float,
        call_id: str,
        quotas: Sequence[Quota],
        tenant: str | None,
        least: Decimal,
        most: Decimal,
        earmark: Earmark,
    ) -> Decimal | Exhausted | None:
        """A reservation that lasts this long, whatever becomes of the lease. The store must reserve by call."""
        if self._earmarking is not None:
            in_order = partial(self._earmarking.reserve_in_order, lifetime_seconds=seconds)
            return await self._call(in_order, self.lease, call_id, quotas, tenant, least, most, earmark)
        assert self._by_call is not None
        reserve = partial(self._by_call.reserve_call, lifetime_seconds=seconds)
        return await self._call(reserve, self.lease, call_id, quotas, tenant, least, most)

    async def settle(self, call_id: str, usd: Decimal) -> None:
        if self._by_call is not None:
            await self._call(self._by_call.settle_call, call_id, usd)
        elif call_id == self._open_call:
            try:
                await self._call(self.store.settle, self.lease, usd)
            finally:
                self._open_call = None

    def fail(self, error: BaseException) -> None:
        self._failure = error

    def claim(self) -> None:
        self._extend(self.store.claim)

    def renew(self) -> None:
        try:
            self._extend(self.store.renew)
        except LeaseLostError:
            self.renew_at, self._expires_at = math.inf, 0
        except Exception:  # It is tried again, for as long as the lease lasts.
            logger.warning("the lease on run %s was not renewed", self.lease.run_id, exc_info=True)

    def release(self) -> None:
        if self._expires_at is None or self._pid != os.getpid():
            return
        try:
            self.store.release(self.lease)
        except StoreError:  # The lease runs out by itself, and what the run came to matters more to the caller.
            logger.warning("the lease on run %s was not released", self.lease.run_id, exc_info=self._failure is None)

    @cached_property
    def _by_call(self) -> CallReservingStore | None:
        return self.store if reserves_by_call(self.store) else None

    @cached_property
    def _earmarking(self) -> EarmarkingStore | None:
        return self.store if keeps_earmarks(self.store) else None

    async def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        self.require()
        try:
            return await in_store(self.store, method, *arguments)
        except Exception as error:
            self._failure = error
            raise

    def _extend(self, method: Callable[[Lease], None]) -> None:
        now = time.time()  # From before the call, so that the lease ends here no later than in the store.
        self.renew_at = now + self.lease.seconds / _RENEWALS_PER_LEASE
        method(self.lease)
        self._expires_at = now + self.lease.seconds


@asynccontextmanager
async def holding(store: Store, run_id: str, seconds: float) -> AsyncIterator[HeldLease]:
    """Raises `RunBusyError` if another worker has the run."""
    held_lease = await hold(store, run_id, seconds)
    try:
        yield held_lease
    finally:
        await let_go(held_lease)


async def hold(store: Store, run_id: str, seconds: float) -> HeldLease:
    """`holding` for a lease that may outlive its event loop, which closes all its generators when it ends."""
    held_lease = HeldLease(store, Lease(run_id, math.inf if is_in_memory(store) else seconds))
    try:
        await in_store(store, held_lease.claim)
        keep_renewing(held_lease)
    except BaseException:  # A claim goes through even if its caller is cancelled.
        await let_go(held_lease)
        raise
    return held_lease


async def let_go(held_lease: HeldLease) -> None:
    stop_renewing(held_lease)
    await in_store(held_lease.store, held_lease.release)


def keep_renewing(held_lease: HeldLease) -> None:
    if not is_in_memory(held_lease.store):
        _heartbeat(os.getpid()).add(held_lease)


def stop_renewing(held_lease: HeldLease) -> None:
    _heartbeat(os.getpid()).discard(held_lease)


class _Heartbeat:
    """The thread that renews a process's leases, so that a tool that blocks the event loop does not cost one."""

    def __init__(self) -> None:
        self._leases: WeakSet[HeldLease] = WeakSet()
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._beat, name="tierroute-leases", daemon=True)
        self._wakes_at = math.inf

    def add(self, held_lease: HeldLease) -> None:
        with self._changed:
            self._leases.add(held_lease)
            if not self._thread.is_alive():
                self._thread.start()
            if held_lease.renew_at < self._wakes_at:
                self._changed.notify()

    def discard(self, held_lease: HeldLease) -> None:
        with self._changed:
            self._leases.discard(held_lease)

    def _beat(self) -> None:
        while True:
            self._next_due().renew()

    def _next_due(self) -> HeldLease:
        with self._changed:
            while True:
                self._wakes_at = min((held_lease.renew_at for held_lease in self._leases), default=math.inf)
                if due := [held_lease for held_lease in self._leases if held_lease.renew_at <= time.time()]:
                    return min(due, key=lambda held_lease: held_lease.renew_at)
                self._changed.wait(min(self._wakes_at - time.time(), threading.TIMEOUT_MAX))


@cache
def _heartbeat(pid: int) -> _Heartbeat:
    """A forked child has none of its parent's threads."""
    return _Heartbeat()
