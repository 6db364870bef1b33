"""One pass of `Router.map` through the Message Batches API: collect a wave, drive the runs on, send the next."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from tierroute.router.backend.message_batches import BatchEndpoints
from tierroute.router.backend.protocol import Body
from tierroute.router.bulk import Item, ItemRuns, Routed, RunIds
from tierroute.router.lifecycle.driver import LocalDriver
from tierroute.router.lifecycle.engine import Engine
from tierroute.router.lifecycle.setup import Setup
from tierroute.router.run.requests import valid_name, valid_tenant
from tierroute.router.store.access import reserves_by_call
from tierroute.router.store.memory.store import MemoryStore
from tierroute.router.threads import uninterrupted
from tierroute.router.waves.books import StoredBooks
from tierroute.router.waves.dispatch import Dispatcher, Draft
from tierroute.router.waves.refusals import endpoints_for, require_poll_seconds
from tierroute.schemas.errors import InputError, RunBusyError, WorkflowError
from tierroute.schemas.journal import BatchNoted, CallReserved
from tierroute.schemas.messages import Message
from tierroute.schemas.results import Paused, Result, waits_for_batch
from tierroute.schemas.runs import BatchProgress
from tierroute.steps.outcomes import Halt, StepFailed

logger = logging.getLogger("tierroute")

POLL_SECONDS, CANCEL_POLL_SECONDS = 60, 5
MOST_OPEN_ROWS = 100_000
"""Each takes about 200 bytes here. It is also half of the smallest queue that the API gives an organisation."""
_ROWS_AT_ONCE_WHEN_STOPPED = 500
_MISSES_PER_SLOT = 4
_HEED_EVERY_SECONDS = 1.0
_CANCELLED = "the batch was cancelled; run it again to go on"


@dataclass
class Wanted:
    """Asks whoever drives the job for the next item. One that is left empty says that there are no more."""

    items: Sequence[Message | Item] = ()


@dataclass(slots=True)
class _Row:
    """An item whose result has not been handed out. `result` is kept only if the store cannot give it back."""

    run_id: str
    has_ended: bool = False
    """Its run has, but a call that it left open, such as that of a failed branch's sibling, has yet to be counted."""
    is_finished: bool = False
    result: Result[Any] | None = None


class Job:
    """`Router.map` says what the options mean. It is also the `Wave` that its runs' calls join."""

    def __init__(self, setup: Setup, *, concurrency: int, poll_seconds: float, **options: Any) -> None:
        endpoints = endpoints_for(setup)
        require_poll_seconds(poll_seconds)
        self._runs = runs = ItemRuns(Engine(setup, LocalDriver(setup, wave=self)), **options)
        if not reserves_by_call(setup.store):
            _require_no_quotas(setup, has_cap=options.get("budget") is not None)
            runs.cap = None
        self._books = StoredBooks(setup, runs.ids.prefix, runs.tenant)
        self._dispatcher = Dispatcher(endpoints, self._books, retries=setup.retries, poll_seconds=poll_seconds)
        self._concurrency, self._poll_seconds = concurrency, poll_seconds
        self._store_forgets = isinstance(setup.store, MemoryStore)
        if options.get("batch_id") is None and not self._store_forgets:
            logger.warning("if this process exits, collect its message batches with batch_id=%r", runs.batch_id)
        self._rows: deque[_Row] = deque()
        self._read = self._finished = 0
        self._has_read_all = self._is_cancelled = self._was_stalled = False
        self._cancellations_before = 0
        self._heed_at = self._round_began_at = 0.0
        self._can_write = any(tool.writes for agent in setup.agents for tool in agent.workflow.tools)
        # Of the wave that is being filled.
        self._draft: Draft | None = None
        self._joined: set[str] = set()
        self._driving: dict[str, asyncio.Task[None]] = {}
        self._calls = self._misses = 0
        self._is_refused = False

    async def steps(self) -> AsyncGenerator[Result[Any] | BatchProgress | Wanted, None]:
        """Results and progress are given while no lease is held and nothing is left unsent."""
        self._cancellations_before = len(await self._books.cancellations())
        while True:
            before = self._read, self._finished
            self._calls = 0
            async with self._books.turn() as notes:
                self._dispatcher.load(notes)
                self._round_began_at = self._round_began_at or self._books.round_began_at()
                await self._heed_cancellation()
                if await self._dispatcher.collect():
                    await self._heed_cancellation()
                    async with aclosing(self._fill_wave()) as wants:
                        async for wanted in wants:
                            yield wanted
                    if self._has_read_all and self._finished == self._read:
                        await self._books.note_end_of_round()
            while self._rows and self._rows[0].is_finished:
                yield await self._result_of(self._rows.popleft())
            is_over = self._has_read_all and not self._rows
            if is_over or not (self._calls or before != (self._read, self._finished)):
                yield progress_of(self._runs.batch_id, self._dispatcher.open_batches, self._read, self._finished)
                if is_over:
                    return
                await asyncio.sleep(self._poll_seconds)

    @property
    def nonce(self) -> str:
        assert self._draft is not None
        return self._draft.note.nonce

    def require_open(self) -> None:
        if self._is_cancelled:
            raise Halt(StepFailed("error_during_execution", _CANCELLED, cause="cancelled", retryable=True))

    def add(self, run_id: str, reserved: CallReserved, request: Body, region: str | None) -> bool:
        assert self._draft is not None
        if has_room := self._draft.add(self._books.key_of(run_id, reserved), request, region):
            self._joined.add(run_id)
            self._calls += 1
        return has_room

    async def _fill_wave(self) -> AsyncGenerator[Wanted, None]:
        """The runs that have begun come first, so that a tight cap finishes what it starts."""
        self._draft, self._misses, self._is_refused = await self._dispatcher.new_draft(), 0, False
        read_before = self._read
        for row in (row for row in self._rows if row.has_ended and not row.is_finished):
            self._finish(row, (await self._runs.as_stored(row.run_id)).result if self._store_forgets else None)
        try:
            for row in [row for row in self._rows if not row.is_finished]:
                if not await self._has_room():
                    break
                if self._is_cancelled and self._can_write:  # Its reply may ask for a write that nobody wants now.
                    self._finish(row, None)
                else:
                    await self._start(row)
            while self._may_read(self._read - read_before) and await self._has_room():
                yield (wanted := Wanted())
                self._has_read_all = not wanted.items
                for item in wanted.items:
                    self._rows.append(row := _Row(self._runs.run_id_of(item, self._read)))
                    self._read += 1
                    await self._start(row, [item])
            await self._send()
        finally:
            tasks, self._driving = list(self._driving.values()), {}
            for task in tasks:
                task.cancel()
            await uninterrupted(asyncio.gather(*tasks, return_exceptions=True))
        self._was_stalled = not self._calls and self._misses > 0

    def _may_read(self, read_in_wave: int) -> bool:
        """Once the batch is stopped, each new item's failure is in memory until its turn."""
        is_enough = self._runs.stopped_by is not None and read_in_wave >= _ROWS_AT_ONCE_WHEN_STOPPED
        return not (self._has_read_all or is_enough) and len(self._rows) < MOST_OPEN_ROWS

    async def _has_room(self) -> bool:
        """Waits for a slot. If the first runs find the quotas held by others, all are tried once before waiting."""
        await self._wait_until_driving(self._concurrency - 1)
        if time.monotonic() >= self._heed_at:  # The tools of one wave can take hours.
            await self._heed_cancellation()
        if self._draft and self._draft.is_full:
            await self._send()
            self._draft = await self._dispatcher.new_draft()
        is_short = self._misses >= self._concurrency * _MISSES_PER_SLOT and (self._calls > 0 or self._was_stalled)
        return not (is_short or self._is_refused)

    async def _start(self, row: _Row, items: Sequence[Message | Item] = ()) -> None:
        if row.run_id in self._driving:  # Of two items with one id, the first has the run.
            await self._wait_until_driving(0)
        self._driving[row.run_id] = asyncio.create_task(self._drive(row, items))

    async def _drive(self, row: _Row, items: Sequence[Message | Item]) -> None:
        result, is_stored = await self._routed(row.run_id, items)
        has_joined = row.run_id in self._joined
        if _waits(result):
            self._misses += not (has_joined or self._runs.stopped_by)
        elif is_stored and has_joined:
            row.has_ended = True
        else:
            self._finish(row, None if is_stored and not self._store_forgets else result)

    async def _routed(self, run_id: str, items: Sequence[Message | Item]) -> Routed:
        """`items` has the row's item when it is first read, and nothing later."""
        # If each pass gave a failed item fresh retries, passes that do not wait might never all end at once.
        if await self._books.has_failed_in_api(run_id, since=self._round_began_at):
            return await self._runs.as_stored(run_id, *items)
        return await (self._runs.result_of(items[0], run_id) if items else self._runs.go_on(run_id))

    async def _result_of(self, row: _Row) -> Result[Any]:
        result = row.result or (await self._runs.as_stored(row.run_id)).result
        return self._runs.not_run(row.run_id, result).result if self._is_cancelled and _waits(result) else result

    def _finish(self, row: _Row, result: Result[Any] | None) -> None:
        row.is_finished, row.result = True, result
        self._finished += 1

    async def _wait_until_driving(self, at_most: int) -> None:
        while True:
            for run_id in [run_id for run_id, task in self._driving.items() if task.done()]:
                self._driving.pop(run_id).result()
            if len(self._driving) <= at_most:
                return
            await asyncio.wait(self._driving.values(), return_when=asyncio.FIRST_COMPLETED)

    async def _send(self) -> None:
        """Only when no run is being driven, so that each call is stored, and all of one run's are in one batch."""
        await self._wait_until_driving(0)
        await self._heed_cancellation()
        draft, self._draft, self._joined = self._draft, None, set()
        assert draft is not None
        if self._is_cancelled:
            await self._dispatcher.withdraw(draft)
        elif not await self._dispatcher.send(draft):
            self._is_refused = True

    async def _heed_cancellation(self) -> None:
        """An earlier one is over: to run the batch again is to go on. A batch cancelled in the Console stops it too."""
        self._heed_at = time.monotonic() + _HEED_EVERY_SECONDS
        asked = await self._books.cancellations()
        last_asked = asked[-1].at if asked else 0
        by_others = any(note.at > last_asked for note in self._dispatcher.found_cancelled)
        if by_others or len(asked) > self._cancellations_before:
            self._is_cancelled = True
            self._runs.stop("error_during_execution", "cancelled", _CANCELLED)
            await self._dispatcher.cancel()


async def cancel(setup: Setup, batch_id: str, tenant: str | None, poll_seconds: float) -> BatchProgress:
    """`Router.cancel_batch` says what it does."""
    require_poll_seconds(poll_seconds)
    books = StoredBooks(setup, RunIds(valid_name(batch_id, "batch_id"), valid_tenant(tenant)).prefix, tenant)
    dispatcher = Dispatcher(BatchEndpoints(setup.backend), books, retries=setup.retries, poll_seconds=poll_seconds)
    if not await books.notes():
        raise InputError("this store has no batch with that id that has used the Message Batches API")
    await books.note_cancellation()
    dispatcher.load(await books.notes())
    await dispatcher.cancel()
    with suppress(RunBusyError):  # The process that has the turn collects.
        while True:
            async with books.turn(waits=False) as notes:
                dispatcher.load(notes)
                await dispatcher.collect(gives_up=True)
                await dispatcher.cancel()
            if not any(note.batch_id for note in dispatcher.open_batches):
                break
            await asyncio.sleep(poll_seconds)
    return progress_of(batch_id, dispatcher.open_batches, 0, 0)


def progress_of(batch_id: str, open_batches: Sequence[BatchNoted], read: int, finished: int) -> BatchProgress:
    return BatchProgress(
        batch_id=batch_id,
        items=read,
        finished=finished,
        requests=sum(note.size for note in open_batches),
        message_batches=[note.batch_id for note in open_batches if note.batch_id],
        in_doubt=sum(note.state == "sending" for note in open_batches),
    )


def _waits(result: Result[Any]) -> bool:
    return isinstance(result, Paused) and waits_for_batch(result.pending)


def _require_no_quotas(setup: Setup, *, has_cap: bool) -> None:
    if has_cap or any(agent.workflow.quotas for agent in setup.agents):
        store = type(setup.store).__name__
        problem = (
            f"a cap or quota must hold a call's worst case for hours, and {store} lacks reserve_call and settle_call"
        )
        raise WorkflowError(f"batch_api: {problem}", option=("store",))
