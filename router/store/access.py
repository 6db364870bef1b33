"""Opening a store, and calling it from async code."""

import asyncio
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias, TypeGuard, TypeVar

from tierroute.router.store import CallReservingStore, Lease, Store
from tierroute.router.store.earmarks import EarmarkingStore
from tierroute.router.store.memory.store import MemoryStore
from tierroute.router.store.postgres.store import PostgresStore
from tierroute.router.store.postgres.url import is_postgres_url
from tierroute.router.store.sqlite.store import SqliteStore
from tierroute.router.threads import is_on_this_thread, uninterrupted
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.journal import Entry
from tierroute.schemas.runs import RunInfo, RunQuery

T = TypeVar("T")
StoreOption: TypeAlias = Store | str | os.PathLike[str] | None
_METHODS = [name for name in vars(Store) if not name.startswith("_")]
_BY_CALL = {"reserve": "reserve_call", "settle": "settle_call"}
_EXPECTED = "expected the path of a SQLite file, or a postgresql:// URL"
_ADDRESS = re.compile(r"://|^postgres(ql)?:|(^|\s)(password|dbname)=")


def open_store(store: StoreOption) -> Store:
    if store is None:
        return MemoryStore()
    if isinstance(store, type):
        raise _fault(f"expected a store, not its class; call {store.__name__}(...)")
    if isinstance(store, Store):
        return store
    if 0 < len(missing := [name for name in _METHODS if not hasattr(store, name)]) < len(_METHODS) / 2:
        raise _fault(f"{type(store).__name__} lacks these methods of a store: {', '.join(missing)}")
    if not isinstance(store, str | os.PathLike):
        raise _fault(f"{_EXPECTED}, or a store, not {type(store).__name__}")
    return open_place(store)


def open_place(place: str | os.PathLike[str]) -> SqliteStore | PostgresStore:
    if is_postgres_url(place):
        return PostgresStore(str(place))
    if is_address(place):
        raise _fault(f"{_EXPECTED} as text")
    if os.fspath(place) in ("", ":memory:"):
        raise _fault(f"{_EXPECTED}; for a store in memory, give none")
    return SqliteStore(place)


def is_address(place: str | os.PathLike[str]) -> bool:
    """Whether it looks like a database's address. That may hold a password, which must not become a file's name."""
    return bool(_ADDRESS.search(os.fspath(place)))


def is_in_memory(store: Store) -> bool:
    """Whether it is our own memory store, which never waits, and which no worker can die and leave behind."""
    return type(store) is MemoryStore


def reserves_by_call(store: Store) -> TypeGuard[CallReservingStore]:
    """Whether it has the extension, and using that would bypass no `reserve` or `settle` of a subclass or wrapper."""
    methods = [getattr(store, name, None) for pair in _BY_CALL.items() for name in pair]
    # A wrapper that forwards a method hands out one that is bound to the store within.
    owner, *others = (getattr(method, "__self__", store) for method in methods)
    if not all(map(callable, methods)) or any(other is not owner for other in others):
        return False
    return all(
        _lookup_depth(owner, by_call) <= _lookup_depth(owner, by_lease) < math.inf
        for by_lease, by_call in _BY_CALL.items()
    )


def keeps_earmarks(store: Store) -> TypeGuard[EarmarkingStore]:
    """Whether it is one of ours, and using that would bypass no `reserve_call` of a subclass or wrapper."""
    if not reserves_by_call(store):
        return False
    owner = getattr(store.reserve_call, "__self__", store)
    is_same_owner = getattr(getattr(store, "reserve_in_order", None), "__self__", None) is owner
    return is_same_owner and _lookup_depth(owner, "reserve_in_order") <= _lookup_depth(owner, "reserve_call")


def _lookup_depth(owner: object, name: str) -> float:
    """0 if the instance defines it, 1 if its class does, and so on. Infinite if only `__getattr__` gives it."""
    places = [owner, *type(owner).__mro__]
    return next((depth for depth, place in enumerate(places) if name in getattr(place, "__dict__", ())), math.inf)


async def in_store(store: Store, call: Callable[..., T], *arguments: Any) -> T:
    """Even a caller that is cancelled waits for the call to end, so that its next one cannot overtake it."""
    if is_in_memory(store) or is_on_this_thread():
        return call(*arguments)
    return await uninterrupted(asyncio.wrap_future(_threads(os.getpid()).submit(call, *arguments)))


def appended_at_once(store: Store, lease: Lease, entries: Sequence[Entry], info: RunInfo) -> bool:
    """Going by way of a thread costs more than a commit that need not wait. A subclass sees all in its `append`."""
    return type(store) is SqliteStore and store.append_at_once(lease, entries, info)


@cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """Not the event loop's own pool, which the user's code can fill. A forked child needs a new one."""
    return ThreadPoolExecutor(8, thread_name_prefix="tierroute-store")


def each_run(store: Store, query: RunQuery) -> Iterator[RunInfo]:
    """All that fit, read a page at a time. A store may ignore the fields of a query that are newer than it is."""
    if query.until and not query.after:
        query = replace(query, after=(query.until, ""))
    while True:
        yield from filter(query.fits, page := store.runs(query))
        if len(page) < query.limit or (query.since and page[-1].started_at < query.since):
            return
        query = replace(query, after=(page[-1].started_at, page[-1].run_id), limit=max(query.limit, RunQuery.limit))


def _fault(problem: str) -> WorkflowError:
    return WorkflowError(f"store: {problem}", option=("store",))
