"""The default store, with which nothing reaches the disk."""

import heapq
import math
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import NamedTuple

from tierroute.router.store import Balance, BalanceKey, Exhausted, Lease, busy, check_lifetime, grant, lost
from tierroute.router.store.earmarks import Earmark, amount_to_earmark, free_after
from tierroute.router.store.memory.earmarks import MemoryEarmarks
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.journal import Entry, RunStopped, WritesInherited, WriteStarted
from tierroute.schemas.limits import Quota
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.runs import OPEN_SUBTYPES, RunInfo, RunQuery
from tierroute.steps.outcomes import can_go_on


class MemoryStore:
    """A store in this process's memory, for any number of routers, threads and event loops.

    Of finished runs it keeps the latest `keep_finished`. It never forgets an open run, a chat or a quota's total.
    """

    def __init__(self, *, keep_finished: int = 1000) -> None:
        if type(keep_finished) is not int or keep_finished < 0:
            raise WorkflowError(f"keep_finished: expected a whole number, 0 or more, not {keep_finished!r}")
        self._keep_finished = keep_finished
        self._lock = threading.Lock()
        self._journals: dict[str, list[Entry]] = {}
        self._infos: dict[str, RunInfo] = {}
        self._leases: dict[str, tuple[Lease, float]] = {}
        self._origins: set[str] = set()
        self._finished: OrderedDict[str, None] = OrderedDict()
        self._quotas = _Quotas()

    def claim(self, lease: Lease) -> None:
        with self._lock:
            if self._lease_on(lease.run_id):
                raise busy(lease.run_id)
            self._leases[lease.run_id] = (lease, time.time() + lease.seconds)
            self._finished.pop(lease.run_id, None)

    def renew(self, lease: Lease) -> None:
        with self._lock:
            self._require(lease)
            self._leases[lease.run_id] = (lease, time.time() + lease.seconds)

    def release(self, lease: Lease) -> None:
        with self._lock:
            self._quotas.end_lease(lease)
            if self._lease_on(lease.run_id) not in (lease, None):
                return
            self._leases.pop(lease.run_id, None)
            if self._is_finished(lease.run_id):
                self._finished[lease.run_id] = None
            while len(self._finished) > self._keep_finished:
                self._forget(self._finished.popitem(last=False)[0])

    def append(self, lease: Lease, entries: Sequence[Entry], info: RunInfo) -> None:
        with self._lock:
            self._require(lease)
            self._journals.setdefault(lease.run_id, []).extend(entries)
            self._infos[lease.run_id] = info
            if info.origin:
                self._origins.add(info.origin)

    def read(self, run_id: str) -> list[Entry]:
        with self._lock:
            return list(self._journals.get(run_id, ()))

    def info(self, run_id: str) -> RunInfo | None:
        with self._lock:
            return self._current(self._infos[run_id]).model_copy(deep=True) if run_id in self._infos else None

    def runs(self, query: RunQuery) -> list[RunInfo]:
        with self._lock:
            fitting = (info for info in map(self._current, self._infos.values()) if query.fits(info))
            latest = heapq.nlargest(query.limit, fitting, key=lambda info: (info.started_at, info.run_id))
        return [info.model_copy(deep=True) for info in latest]

    def delete(self, lease: Lease) -> None:
        with self._lock:
            self._require(lease)
            self._forget(lease.run_id)

    def reserve(
        self, lease: Lease, quotas: Sequence[Quota], tenant: str | None, least: Decimal, most: Decimal
    ) -> Decimal | Exhausted | None:
        with self._lock:
            self._require(lease)
            self._quotas.settle(lease.token)
            return self._quotas.reserve(lease, lease.token, quotas, tenant, least, most, self._is_held)

    def settle(self, lease: Lease, usd: Decimal) -> None:
        self.settle_call(lease.token, usd)

    def reserve_call(
        self,
        lease: Lease,
        call_id: str,
        quotas: Sequence[Quota],
        tenant: str | None,
        least: Decimal,
        most: Decimal,
        *,
        lifetime_seconds: float | None = None,
    ) -> Decimal | Exhausted | None:
        check_lifetime(lifetime_seconds)
        with self._lock:
            self._require(lease)
            return self._quotas.reserve(lease, call_id, quotas, tenant, least, most, self._is_held, lifetime_seconds)

    def reserve_in_order(
        self,
        lease: Lease,
        call_id: str,
        quotas: Sequence[Quota],
        tenant: str | None,
        least: Decimal,
        most: Decimal,
        earmark: Earmark,
        *,
        lifetime_seconds: float | None = None,
    ) -> Decimal | Exhausted | None:
        check_lifetime(lifetime_seconds)
        with self._lock:
            self._require(lease)
            return self._quotas.reserve(
                lease, call_id, quotas, tenant, least, most, self._is_held, lifetime_seconds, earmark
            )

    def settle_call(self, call_id: str, usd: Decimal) -> None:
        with self._lock:
            self._quotas.settle(call_id, usd)

    def _lease_on(self, run_id: str) -> Lease | None:
        lease, expires_at = self._leases.get(run_id, (None, 0))
        return lease if time.time() < expires_at else None

    def _is_held(self, lease: Lease) -> bool:
        return self._lease_on(lease.run_id) == lease

    def _require(self, lease: Lease) -> None:
        if not self._is_held(lease):
            raise lost(lease)

    def _current(self, info: RunInfo) -> RunInfo:
        is_abandoned = info.subtype == "running" and not self._lease_on(info.run_id)
        return info.model_copy(update={"subtype": "interrupted"}) if is_abandoned else info

    def _is_finished(self, run_id: str) -> bool:
        if (info := self._infos.get(run_id)) is None or info.subtype in OPEN_SUBTYPES or info.thread is not None:
            return False
        # Were such a run forgotten, trying it again or resuming a relative would make its writes again.
        journal = self._journals[run_id]
        error = next((entry.error for entry in reversed(journal) if isinstance(entry, RunStopped)), None)
        may_go_on = can_go_on(error, by="new_budget") or (info.origin or run_id) in self._origins
        return not (may_go_on and any(isinstance(entry, WriteStarted | WritesInherited) for entry in journal))

    def _forget(self, run_id: str) -> None:
        self._journals.pop(run_id, None)
        self._infos.pop(run_id, None)


class _Reservation(NamedTuple):
    """What one call holds of each balance. `expires_at` is infinite unless it has a lifetime."""

    lease: Lease
    balances: list[Balance]
    usd: Decimal
    expires_at: float


class _Quotas:
    """The totals of quotas and their open reservations. The store's lock guards it."""

    def __init__(self) -> None:
        self._balances: defaultdict[BalanceKey, Balance] = defaultdict(Balance)
        self._open: dict[str, _Reservation] = {}
        # These find what is abandoned with no look at every open call, of which a batch has thousands.
        self._ending_with: dict[Lease, set[str]] = {}
        self._expiry_heap: list[tuple[float, str]] = []
        self._earmarks = MemoryEarmarks()

    @exact_arithmetic
    def reserve(
        self,
        lease: Lease,
        call_id: str,
        quotas: Sequence[Quota],
        tenant: str | None,
        least: Decimal,
        most: Decimal,
        is_held: Callable[[Lease], bool],
        lifetime_seconds: float | None = None,
        earmark: Earmark | None = None,
    ) -> Decimal | Exhausted | None:
        self._settle_abandoned(is_held, now := time.time())
        if call_id in self._open:
            return self._open[call_id].usd
        keys = [BalanceKey.of(quota, tenant, now) for quota in quotas]
        balances = [self._balances[key] for key in keys]
        usd = grant(quotas, balances, least, most)
        if earmark:
            if isinstance(usd, Decimal) and self._gives_way(lease, earmark, quotas, keys, usd):
                usd = None
            self._ending_with.setdefault(lease, set())
            self._earmarks.replace(lease, earmark._replace(usd=amount_to_earmark(earmark, most, usd)), keys)
        if isinstance(usd, Decimal):
            for balance in balances:
                balance.reserved += usd
            self._open[call_id] = _Reservation(lease, balances, usd, now + (lifetime_seconds or math.inf))
            if lifetime_seconds:
                heapq.heappush(self._expiry_heap, (now + lifetime_seconds, call_id))
            else:
                self._ending_with.setdefault(lease, set()).add(call_id)
        return usd

    @exact_arithmetic
    def settle(self, call_id: str, usd: Decimal | None = None) -> None:
        """With no `usd`, or past its lifetime, all that was reserved is spent."""
        if (reservation := self._open.pop(call_id, None)) is None:
            return
        self._ending_with.get(reservation.lease, set()).discard(call_id)
        self._earmarks.note_call_closing(reservation.lease)
        spent = reservation.usd if usd is None or reservation.expires_at <= time.time() else usd
        for balance in reservation.balances:
            balance.reserved -= reservation.usd
            balance.spent += spent

    def end_lease(self, lease: Lease) -> None:
        for call_id in self._ending_with.pop(lease, ()):
            self.settle(call_id)
        self._earmarks.end_lease(lease)

    def _gives_way(
        self, lease: Lease, earmark: Earmark, quotas: Sequence[Quota], keys: Sequence[BalanceKey], usd: Decimal
    ) -> bool:
        return any(
            self._earmarks.gives_way(lease, earmark, key, free_after(quota, self._balances[key], usd), self._is_calling)
            for quota, key in zip(quotas, keys, strict=True)
        )

    def _is_calling(self, lease: Lease) -> bool:
        return bool(self._ending_with.get(lease))

    def _settle_abandoned(self, is_held: Callable[[Lease], bool], now: float) -> None:
        for lease in [lease for lease in self._ending_with if not is_held(lease)]:
            self.end_lease(lease)
        while self._expiry_heap and self._expiry_heap[0][0] <= now:
            _, call_id = heapq.heappop(self._expiry_heap)
            if call_id in self._open and self._open[call_id].expires_at <= now:
                self.settle(call_id)
