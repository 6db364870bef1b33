"""The store of a wrapped client, and the small journal that each call is kept as."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tierroute.router.backend.protocol import Body
from tierroute.router.store import Lease, Store
from tierroute.router.store.access import StoreOption, keeps_earmarks, open_store, reserves_by_call
from tierroute.router.store.postgres.store import PostgresStore
from tierroute.router.store.sqlite.file import CommitMode, WouldBlock
from tierroute.router.store.sqlite.store import SqliteStore
from tierroute.router.threads import is_on_this_thread
from tierroute.router.wrap.event_loops import use_store
from tierroute.schemas.errors import StoreError, describe
from tierroute.schemas.journal import Entry
from tierroute.schemas.messages import Block
from tierroute.schemas.runs import RunInfo
from tierroute.steps.values.json_data import sendable, text_block

logger = logging.getLogger("tierroute")

T = TypeVar("T")
LEASE_SECONDS = 30
_SLOW_SECONDS, _REST_SECONDS = 1, 60


class Books:
    """A store, which is one in memory if it is only there to keep quotas."""

    def __init__(self, store: StoreOption, *, keeps_prompts: bool) -> None:
        self.store = open_store(store)
        self.is_given = store is not None
        self.by_call = self.store if reserves_by_call(self.store) else None
        self.earmarking = self.store if keeps_earmarks(self.store) else None
        self._keeps_prompts = keeps_prompts
        self._rests_until = 0.0

    async def write(self, work: Callable[[], T], *, has_quota: bool) -> T:
        """In SQLite it is one commit, which waits for the disk as a router's does: for a quota or a message."""
        store = self.store
        if type(store) is not SqliteStore:  # A subclass may do anything in its methods.
            return await use_store(store, work)
        mode = CommitMode.SYNCED if has_quota or self._keeps_prompts else CommitMode.UNSYNCED
        if mode is CommitMode.UNSYNCED and not is_on_this_thread():
            with suppress(WouldBlock):  # Going by way of a thread costs more than a commit that need not wait.
                return store.in_one_transaction(work, CommitMode.NONBLOCKING)
        return await use_store(store, partial(store.in_one_transaction, work, mode))

    async def add(self, entries: Sequence[Entry], info: RunInfo) -> None:
        """Store a whole journal at once. If that is slow to fail, the calls of the next minute do not wait for it."""
        if (began := time.monotonic()) < self._rests_until:
            raise StoreError("the store was out of reach a moment ago")
        try:
            await self.write(partial(self._add, entries, info), has_quota=False)
        except Exception:
            if time.monotonic() - began > _SLOW_SECONDS:
                self._rests_until = time.monotonic() + _REST_SECONDS
            raise

    def _add(self, entries: Sequence[Entry], info: RunInfo) -> None:
        self.store.claim(lease := Lease(info.run_id, LEASE_SECONDS))
        try:
            self.store.append(lease, entries, info)
        finally:
            self.store.release(lease)


def report_unbooked(info: RunInfo | None, error: Exception) -> None:
    if info is None:
        logger.error("a call could not be settled, so its quotas may count its worst case: %s", describe(error))
        return
    about = f"name {info.name!r}, tenant {info.tenant!r}, tags {info.tags!r}"
    logger.error("a call that cost $%s (%s) was not stored: %s", info.cost_usd, about, describe(error))


def is_same_store(one: Store, other: Store) -> bool:
    return one is other or _place(one) == _place(other)


def _place(store: Store) -> object:
    if isinstance(store, SqliteStore):
        return store.path.resolve()
    return store.name if isinstance(store, PostgresStore) else id(store)


def recorded_request(body: Body, headers: Any) -> Body:
    """The arguments of `messages.create` that would send it again, but for the tokens of MCP servers."""
    request: Body = sendable(body)
    for server in request.get("mcp_servers") or ():
        server.pop("authorization_token", None)
    betas = next((value for name, value in headers.items() if name.lower() == "anthropic-beta"), None)
    return request | {"betas": [beta.strip() for beta in betas.split(",")]} if isinstance(betas, str) else request


def last_words(request: Body) -> list[Block]:
    """The text of its last message, which is what `runs show` opens with."""
    content = request["messages"][-1]["content"] if request["messages"] else []
    return [text_block(content)] if isinstance(content, str) else [each for each in content if each["type"] == "text"]
