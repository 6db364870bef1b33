"""Routes many items as one batch: a few at a time, under one cap, with their results in order."""

import asyncio
import hashlib
import json
import sys
import time
import uuid
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, asdict, dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, TypedDict

from tierroute.router.lifecycle.archive import Archive
from tierroute.router.lifecycle.driver import RunInputs
from tierroute.router.lifecycle.engine import Engine
from tierroute.router.lifecycle.ownership import require_own
from tierroute.router.meter.quotas import BATCH_CAP
from tierroute.router.run.requests import (
    RunRequest,
    require_budget,
    require_same_message,
    valid_name,
    valid_tags,
    valid_tenant,
)
from tierroute.router.run.results import RunView
from tierroute.router.threads import uninterrupted, wait_for
from tierroute.schemas.errors import InputError, MissingKeyError, RunBusyError, UnknownRunError, WorkflowError
from tierroute.schemas.limits import Budget, Quota
from tierroute.schemas.messages import Message
from tierroute.schemas.results import ErrorCause, ErrorSubtype, Failure, Result, RunSummary, Usage
from tierroute.schemas.runs import BatchProgress
from tierroute.steps.outcomes import can_go_on
from tierroute.steps.outputs.output_type import InvalidOutput


class RunIds:
    """The ids of a batch's runs. Stored batches are resumed by them, so how they are made must never change."""

    def __init__(self, batch_id: str, tenant: str | None) -> None:
        self.prefix = f"run_{batch_digest(batch_id, tenant)[:16]}_"

    def of(self, key: int | str) -> str:
        """`key` is an item's position, or its id."""
        return self.prefix + batch_digest(key)[:24]


def batch_digest(*parts: object) -> str:
    """Not `plain.digest`, which is shorter."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


# Results wait for those before them, so with no items to spare one slow run would leave the other slots idle.
_ITEMS_PER_SLOT = 4
_BUSY_POLL_SECONDS = 0.25
_NO_CAP_USD = 1_000_000_000


@dataclass(frozen=True)
class Item:
    """A message with an id of its own, by which `Router.map` finds its run wherever it stands in the batch.

    Its `tags` are added to those of the batch, and outrank them.
    """

    message: Message
    _: KW_ONLY
    id: str
    tags: Mapping[str, str] | None = field(default=None, hash=False)


class MapOptions(TypedDict, total=False):
    """The options of a batch."""

    concurrency: int
    budget: Budget | None
    batch_id: str | None
    deps: Any
    tenant: str | None
    tags: Mapping[str, str] | None
    batch_api: bool
    poll_seconds: float
    on_progress: Callable[[BatchProgress], object] | None


class _Open(NamedTuple):
    """An item whose result has not been handed out yet."""

    run_id: str
    task: "asyncio.Task[Result[Any]]"


class Routed(NamedTuple):
    """An item's result, and whether the store has it."""

    result: Result[Any]
    is_stored: bool


class _Stop(NamedTuple):
    """A failure that each later item would meet too."""

    subtype: ErrorSubtype
    cause: ErrorCause
    reason: str


class ItemRuns:
    """Takes each item of a batch to its result, under the batch's cap. An item that cannot be run gets a failure."""

    def __init__(
        self,
        engine: Engine,
        *,
        budget: Budget | None = None,
        batch_id: str | None = None,
        deps: Any = None,
        tenant: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._engine, self._deps, self._tags, self.tenant = engine, deps, valid_tags(tags), valid_tenant(tenant)
        self.batch_id = uuid.uuid4().hex if batch_id is None else valid_name(batch_id, "batch_id")
        self.ids = RunIds(self.batch_id, tenant)
        # A batch that can be resumed is counted even with no cap, since one may be given next time.
        is_counted = budget is not None or batch_id is not None
        self.cap = Quota(f"{self.ids.prefix}cap", usd=_cap_usd(budget), per="total") if is_counted else None
        self.stopped_by: _Stop | None = None

    def run_id_of(self, item: Message | Item, position: int) -> str:
        return self.ids.of(str(item.id) if isinstance(item, Item) else position)

    def stop(self, subtype: ErrorSubtype, cause: ErrorCause, reason: str) -> None:
        """From now on no item is begun."""
        self.stopped_by = _Stop(subtype, cause, reason)

    async def result_of(self, item: Message | Item, run_id: str) -> Routed:
        return await self._routed(run_id, partial(self._start, item, run_id))

    async def go_on(self, run_id: str) -> Routed:
        """For a run that this pass has left waiting. A stop does not hold it back, as its reply is paid for."""

        async def attempt() -> Routed:
            inputs = RunInputs(self._deps, cap=self.cap)
            return self._heeded(await self._engine.go_on(run_id, lambda _: None, inputs))

        return await self._routed(run_id, attempt)

    async def as_stored(self, run_id: str, item: Message | Item | None = None) -> Routed:
        """The run is not driven. An `item` must be the one that it began with."""

        async def attempt() -> Routed:
            if item is not None:
                await self._engine.known(await self._request(item, run_id).read(self._engine.workflow))
            return Routed(await self._engine.get(run_id, self.tenant), is_stored=True)

        return await self._routed(run_id, attempt)

    def not_run(self, run_id: str, so_far: Result[Any] | None) -> Routed:
        """For an item that the batch's stop holds back."""
        assert self.stopped_by is not None
        subtype, cause, reason = self.stopped_by
        failure = self._failure(run_id, subtype, reason, retryable=True, so_far=so_far)
        return Routed(failure.model_copy(update={"cause": cause}), is_stored=False)

    async def _routed(self, run_id: str, attempt: Callable[[], Awaitable[Routed]]) -> Routed:
        try:
            return await self._once_free(attempt)
        except (InputError, WorkflowError, InvalidOutput, UnknownRunError) as error:
            so_far = await self._so_far(run_id) if isinstance(error, WorkflowError) else None
            failure = self._failure(run_id, "error_rejected", str(error), retryable=False, so_far=so_far)
            return Routed(failure, is_stored=False)
        except RunBusyError as error:
            return Routed(self._failure(run_id, "error_during_execution", str(error), retryable=True), is_stored=False)

    async def _so_far(self, run_id: str) -> Result[Any] | None:
        """A run that a changed workflow refuses has still been paid for, and may have written."""
        with suppress(WorkflowError, InvalidOutput, UnknownRunError, RunBusyError):
            return await self._engine.get(run_id, self.tenant)
        return None

    async def _once_free(self, attempt: Callable[[], Awaitable[Routed]]) -> Routed:
        """A worker that was killed keeps its runs until its leases end. One that keeps a run longer is alive."""
        with suppress(RunBusyError):
            return await attempt()
        deadline = time.monotonic() + self._engine.lease_seconds
        while time.monotonic() < deadline:
            await asyncio.sleep(_BUSY_POLL_SECONDS)
            with suppress(RunBusyError):
                return await attempt()
        return await attempt()

    def _request(self, item: Message | Item, run_id: str) -> RunRequest:
        tags = self._tags | valid_tags(item.tags if isinstance(item, Item) else None)
        return RunRequest(_message_of(item), run_id, deps=self._deps, tenant=self.tenant, tags=tags)

    async def _start(self, item: Message | Item, run_id: str) -> Routed:
        request = self._request(item, run_id)
        if self.stopped_by:
            return await self._without_running(request)
        return self._heeded(await self._engine.start(request, cap=self.cap))

    def _heeded(self, result: Result[Any]) -> Routed:
        match result:
            case Failure(cause="batch_cap"):
                self.stop(result.subtype, "batch_cap", f"{BATCH_CAP} is reached; run the batch again with a higher one")
            case Failure(cause="model_not_found"):
                reason = f"the batch is stopped, as {result.reason}; correct the model and run it again"
                self.stop(result.subtype, "model_not_found", reason)
            case Failure(cause="key_refused"):
                raise MissingKeyError(f"the batch is stopped, as {result.reason}; set a valid key and run it again")
        return Routed(result, is_stored=True)

    async def _without_running(self, request: RunRequest) -> Routed:
        """A run that was only begun would still ask the API to count its tokens, and call its first tools."""
        header, so_far = await request.read(self._engine.workflow), None
        with suppress(UnknownRunError):
            state = await self._engine.ask(Archive(self._engine.store, self.tenant).stopped_state, header.run_id)
            require_own(state.header, self._engine.setup.name, InputError)
            require_same_message(state.header, header)
            stored = RunView(self._engine.workflow, state).result()
            if not (isinstance(stored, Failure) and can_go_on(stored)):
                return Routed(stored, is_stored=True)
            so_far = stored
        return self.not_run(header.run_id, so_far)

    def _failure(
        self, run_id: str, subtype: ErrorSubtype, reason: str, *, retryable: bool, so_far: Result[Any] | None = None
    ) -> Failure:
        """The result of an item that was not run. It is not stored."""
        setup = self._engine.setup
        summary: dict[str, Any] = _nothing_done() | {"name": setup.name, "version": setup.version, "tags": self._tags}
        if so_far:
            summary = {name: getattr(so_far, name) for name in RunSummary.model_fields}
        summary |= {"run_id": run_id, "tenant": self.tenant}
        step = so_far.step if isinstance(so_far, Failure) else (summary["path"] or [setup.workflow.first])[-1]
        return Failure(**summary, subtype=subtype, reason=reason, step=step, retryable=retryable)


class Batch:
    """One pass over the items. `Router.map` says what the options mean."""

    def __init__(self, runs: ItemRuns, concurrency: int) -> None:
        self._runs = runs
        self._slots = asyncio.Semaphore(concurrency)
        self._most_open = concurrency * _ITEMS_PER_SLOT
        self._open: deque[_Open] = deque()
        self._position = 0
        self._fault: Exception | None = None

    def results(self, items: Iterable[Message | Item]) -> Generator[Result[Any], None, None]:
        """Items are read on the caller's thread, which a database cursor may insist on."""
        source = iter(items)
        try:
            while True:
                try:
                    item = next(source)
                except StopIteration:
                    break
                except Exception:  # What was read before the fault still gets its results.
                    yield from self._rest()
                    raise
                wait_for(self._add(item))
                while self._has_result_due():
                    yield wait_for(self._take())
            yield from self._rest()
        finally:
            if not sys.is_finalizing():  # By then the background loop has stopped, and would never answer.
                wait_for(self._cancel())

    async def aresults(
        self, items: Iterable[Message | Item] | AsyncIterable[Message | Item]
    ) -> AsyncGenerator[Result[Any], None]:
        source = aiter(items) if isinstance(items, AsyncIterable) else in_async(items)
        try:
            while True:
                try:
                    item = await anext(source)
                except StopAsyncIteration:
                    break
                except Exception:
                    while self._open:
                        yield await self._take()
                    raise
                await self._add(item)
                while self._has_result_due():
                    yield await self._take()
            while self._open:
                yield await self._take()
        finally:
            await self._cancel()

    def _rest(self) -> Generator[Result[Any], None, None]:
        while self._open:
            yield wait_for(self._take())

    def _has_result_due(self) -> bool:
        return bool(self._open) and (len(self._open) >= self._most_open or self._open[0].task.done())

    async def _add(self, item: Message | Item) -> None:
        run_id = self._runs.run_id_of(item, self._position)
        self._position += 1
        twins = [other.task for other in self._open if other.run_id == run_id]
        self._open.append(_Open(run_id, asyncio.create_task(self._in_turn(item, run_id, twins))))

    async def _take(self) -> Result[Any]:
        result = await self._open[0].task
        self._open.popleft()
        return result

    async def _cancel(self) -> None:
        tasks = [each.task for each in self._open]
        self._open.clear()
        for task in tasks:
            task.cancel()
        await uninterrupted(asyncio.gather(*tasks, return_exceptions=True))

    async def _in_turn(self, item: Message | Item, run_id: str, twins: list["asyncio.Task[Any]"]) -> Result[Any]:
        if twins:  # Of two items with one id, the first has the run.
            await asyncio.wait(twins)
        async with self._slots:
            if self._fault:
                raise self._fault
            try:
                return (await self._runs.result_of(item, run_id)).result
            except Exception as fault:  # It ends the batch, so nothing more may begin.
                self._fault = fault
                raise


def require_items(items: object, *kinds: type) -> None:
    """Text and dicts can be iterated too, and each letter or key would be paid for. So would a table's column names."""
    if hasattr(items, "columns"):
        raise InputError(f"items must be messages, and a {type(items).__name__} is a table; give one of its columns")
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, kinds):
        raise InputError(f"items must be a list or other iterable of messages, not {type(items).__name__}")


def _message_of(item: Message | Item) -> Message:
    if not isinstance(item, Item):
        return item
    if not (isinstance(item.id, str) and item.id):
        raise InputError(f"an item's id must be text that is not empty, not {item.id!r:.60}")
    return item.message


def _cap_usd(budget: Budget | None) -> Any:
    if budget is None:
        return _NO_CAP_USD
    require_budget(budget)
    if others := [name for name, value in asdict(budget).items() if name != "usd" and value is not None]:
        raise InputError(f"a batch's budget takes only usd; set {' and '.join(others)} on the router, for each run")
    if budget.usd is None:
        raise InputError("a batch's budget needs usd, as in Budget(usd=1)")
    return budget.usd


def _nothing_done() -> dict[str, Any]:
    lists = (
        "path",
        "edges",
        "facts_block",
        "reviews",
        "writes",
        "inherited_writes",
        "skipped_writes",
        "proposals",
        "permission_denials",
        "recovered",
    )
    spend = {"cost_usd": Decimal(0), "usage": Usage(), "cache_hit_rate": 0, "turns": 0, "receipt": []}
    return {name: [] for name in lists} | spend | {"outputs": {}, "facts": {}, "forked_from": None, "simulated": False}


async def in_async(items: Iterable[Message | Item]) -> AsyncGenerator[Message | Item, None]:
    for item in items:
        yield item
