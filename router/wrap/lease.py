"""The lease on one call of a wrapped client, which goes to the store as seldom as a ceiling allows."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar

from tierroute.router.store import Lease
from tierroute.router.store.access import is_in_memory
from tierroute.router.store.lease import HeldLease, keep_renewing, stop_renewing
from tierroute.router.wrap.books import LEASE_SECONDS, Books
from tierroute.router.wrap.event_loops import use_store
from tierroute.schemas.journal import Entry
from tierroute.schemas.runs import RunInfo

T = TypeVar("T")


class CallLease(HeldLease):
    """It is claimed along with its first write, and released along with its last.

    Attributes:
        is_ending: Whether the call has its reply and will wait for nothing more. What it cost is then settled by `end`.
    """

    def __init__(self, books: Books, run_id: str) -> None:
        super().__init__(books.store, Lease(run_id, math.inf if is_in_memory(books.store) else LEASE_SECONDS))
        self.is_ending = False
        self._books = books
        self._by_call, self._earmarking = books.by_call, books.earmarking
        self._settlements: list[Callable[[], None]] = []

    async def append(self, entries: Sequence[Entry], info: RunInfo) -> None:
        await self._write(partial(self.store.append, self.lease, entries, info), has_quota=False)

    async def settle(self, call_id: str, usd: Decimal) -> None:
        if self.is_ending and self._by_call is not None:
            self._settlements.append(partial(self._by_call.settle_call, call_id, usd))
        else:
            await super().settle(call_id, usd)

    async def end(self, entries: Sequence[Entry], info: RunInfo | None) -> None:
        """Stores the rest of the journal, if the call has one, and lets go. It lets go even if it raises."""

        def finish() -> None:
            if info:
                self.store.append(self.lease, entries, info)
            for settle in self._settlements:
                settle()
            self.release()

        try:
            if self._expires_at is not None or info:
                await self._write(finish, has_quota=bool(self._settlements), is_last=True)
        except Exception:
            await use_store(self.store, self.release)
            raise
        finally:
            stop_renewing(self)

    async def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        return await self._write(partial(method, *arguments), has_quota=True)

    async def _write(self, write: Callable[[], T], *, has_quota: bool, is_last: bool = False) -> T:
        is_first = self._expires_at is None and self._failure is None

        def claim_and_write() -> T:
            self.claim()
            return write()

        if not is_first:
            self.require()
        if is_last:
            stop_renewing(self)
        try:
            return await self._books.write(claim_and_write if is_first else write, has_quota=has_quota)
        except Exception as error:
            self.fail(error)
            raise
        finally:
            if is_first and not is_last and self._expires_at is not None:
                keep_renewing(self)
