"""Earmarks in the memory store, whose lock guards them."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal

from tierroute.router.store import BalanceKey, Lease
from tierroute.router.store.earmarks import Earmark, Rival, must_give_way
from tierroute.schemas.money import MONEY


class MemoryEarmarks:
    """Each lease's earmarks, and their total in each balance."""

    def __init__(self) -> None:
        self._by_lease: dict[Lease, dict[BalanceKey, Earmark]] = {}
        self._active_at: dict[Lease, float] = {}
        self._totals: defaultdict[BalanceKey, Decimal] = defaultdict(Decimal)

    def gives_way(
        self, lease: Lease, earmark: Earmark, key: BalanceKey, free: Decimal, has_open_call: Callable[[Lease], bool]
    ) -> bool:
        if MONEY.add(self._totals[key], earmark.usd) <= free:  # As it is for most calls, and it is quicker to find.
            return False
        now = time.time()
        rivals = [
            Rival(theirs.usd, theirs.began_at, has_open_call(other))
            for other, by_key in self._by_lease.items()
            if other != lease and (theirs := by_key.get(key))
            if has_open_call(other) or self._active_at[other] + theirs.idle_seconds > now
        ]
        return must_give_way(earmark, rivals, free)

    def replace(self, lease: Lease, earmark: Earmark, keys: Iterable[BalanceKey]) -> None:
        by_key, self._active_at[lease] = self._by_lease.setdefault(lease, {}), time.time()
        for key in keys:
            rise = MONEY.subtract(earmark.usd, by_key[key].usd) if key in by_key else earmark.usd
            by_key[key], self._totals[key] = earmark, MONEY.add(self._totals[key], rise)

    def note_call_closing(self, lease: Lease) -> None:
        if lease in self._active_at:
            self._active_at[lease] = time.time()

    def end_lease(self, lease: Lease) -> None:
        self._active_at.pop(lease, None)
        for key, earmark in self._by_lease.pop(lease, {}).items():
            self._totals[key] = MONEY.subtract(self._totals[key], earmark.usd)
