"""The store of a wrapped client, and the small journal that each call is kept as."""

import logging
import time
from collections.abc import Sequence
from typing import Any

from tierroute.router.backend.protocol import Body
from tierroute.router.run.journal import fold, info_of
from tierroute.router.store import Lease, Store
from tierroute.router.store.access import StoreOption, in_store, open_store
from tierroute.router.store.postgres.store import PostgresStore
from tierroute.router.store.sqlite.store import SqliteStore
from tierroute.schemas.errors import StoreError, describe
from tierroute.schemas.journal import Entry
from tierroute.schemas.messages import Block
from tierroute.schemas.runs import RunInfo
from tierroute.steps.values.json_data import sendable, text_block

logger = logging.getLogger("tierroute")

LEASE_SECONDS = 30
_SLOW_SECONDS, _REST_SECONDS = 1, 60


class Books:
    """A store, which is one in memory if it is only there to keep quotas."""

    def __init__(self, store: StoreOption) -> None:
        self.store = open_store(store)
        self.is_given = store is not None
        self._rests_until = 0.0

    async def add(self, entries: Sequence[Entry], info: RunInfo) -> None:
        """Store a whole journal at once. If that is slow to fail, the calls of the next minute do not wait for it."""
        if (began := time.monotonic()) < self._rests_until:
            raise StoreError("the store was out of reach a moment ago")
        try:
            await in_store(self.store, self._add, entries, info)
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


def listing_of(entries: Sequence[Entry]) -> RunInfo:
    return info_of(fold(entries))


def report_unbooked(info: RunInfo, error: Exception) -> None:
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
