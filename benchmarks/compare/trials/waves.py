"""Runs a comparison's trials in waves of message batches, which its recording keeps as a store does for `map`."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tierroute.benchmarks.compare.trials.recording import Recording
from tierroute.benchmarks.compare.trials.spend_cap import Spending
from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.message_batches import Outcome
from tierroute.router.backend.protocol import Body
from tierroute.router.lifecycle.setup import Setup
from tierroute.router.meter.batching import read_outcome
from tierroute.router.meter.reservations import cost_of
from tierroute.router.store.json_text import entry_from_json, entry_to_json
from tierroute.router.waves.books import model_named
from tierroute.router.waves.dispatch import Dispatcher, Draft
from tierroute.router.waves.job import progress_of
from tierroute.router.waves.refusals import endpoints_for
from tierroute.schemas.errors import TierrouteError
from tierroute.schemas.journal import BatchNoted, CallAnswered, CallFailed, CallReserved
from tierroute.schemas.runs import BatchProgress
from tierroute.steps.values.json_data import digest

RunTrial = Callable[[], Awaitable[None]]

MOST_OPEN_TRIALS = 10_000
"""A trial that waits keeps its run and its deps in memory."""
_FAULT_FIELDS = ("retryable", "maybe_billed", "status", "cause", "simulated")
_ROUND = "batch_round"
"""Counts the times that every trial has had a result, however many passes each took."""


@dataclass
class BatchedCall:
    """A request in a batch. Its reply goes under `key` in the recording, and its cost under `line` and `account`."""

    reserved: CallReserved
    region: str | None
    key: str
    account: str
    line: str = ""
    is_awaited: bool = True
    """Whether a trial of this pass waits for it."""
    outcome: Outcome = None


class DesignBatches:
    """The message batches of one design, which has its own client. It is their `Books`."""

    def __init__(self, name: str, setup: Setup, spending: Spending, poll_seconds: float) -> None:
        self._setup, self._spending, self._recording = setup, spending, spending.recording
        self._server = digest(setup.backend.address)
        self._prefix = f"batches/{digest(name, self._server)}/"
        self.dispatcher = Dispatcher(endpoints_for(setup), self, retries=setup.retries, poll_seconds=poll_seconds)
        self._calls: dict[str, dict[str, BatchedCall]] = {}
        self._draft: Draft | None = None
        self._filling = asyncio.Lock()
        if not self._recording.replays:
            self._load()

    async def add(self, call: BatchedCall, request: Body) -> bool:
        """Whether the cap and the batch have room for it now."""
        async with self._filling:
            draft = self._draft = self._draft or await self.dispatcher.new_draft()
            nonce, number = draft.note.nonce, str(len(draft.requests))
            if call.reserved.usd > self._spending.left or not draft.add(number, request, call.region):
                return False
            call.line = self._spending.hold(call.reserved.usd)
            self._calls.setdefault(nonce, {})[number] = call
            kept = {name: getattr(call, name) for name in ("region", "key", "account", "line")}
            # Before its line, so that a crash leaves no reservation which nothing would release.
            self._recording.put(f"batched/{nonce}/{number}", [number, entry_to_json(call.reserved), kept])
            self._recording.put(call.line, {"usd": str(call.reserved.usd)})
            if draft.is_full:
                await self.send()
        return True

    async def send(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            await self.dispatcher.send(draft)

    def priced(self, reserved: CallReserved, outcome: Outcome) -> CallAnswered | CallFailed:
        return read_outcome(reserved, outcome, model_named(self._setup, reserved.model), self._setup.workflow.table)

    def earlier_failure(self, call: BatchedCall) -> ApiFailure | None:
        """What this try met earlier in the round. With fresh retries for each pass, none might ever be the last."""
        kept = self._recording.get(call.key) or {}
        is_of_this_round = kept.get("round") == _round_of(self._recording) and kept["server"] == self._server
        if self._recording.replays or not is_of_this_round or _tries(call) > kept["tries"]:
            return None
        return ApiFailure(kept["failure"], window_is_full=kept["window_is_full"], **kept["fault"])

    async def note(self, batch: BatchNoted) -> None:
        await self._recording.sync()  # A batch is closed only once its replies are safe.
        self._recording.put(self._prefix + batch.nonce, json.loads(entry_to_json(batch)))
        await self._recording.sync()

    async def deliver(self, batch: BatchNoted, results: Sequence[tuple[str, Outcome]]) -> None:
        calls = self._calls.get(batch.nonce, {})
        for number, outcome in results:
            if call := calls.pop(number, None):
                self._close(call, outcome)

    async def close_rest(self, batch: BatchNoted, outcome: Outcome) -> None:
        for call in self._calls.pop(batch.nonce, {}).values():
            if call.is_awaited or not self._is_settled(call):
                self._close(call, outcome)

    def _close(self, call: BatchedCall, outcome: Outcome) -> None:
        call.outcome, usd = outcome, cost_of(call.reserved, self.priced(call.reserved, outcome))
        if isinstance(outcome, ApiFailure):
            fault = {name: getattr(outcome, name) for name in _FAULT_FIELDS}
            tried = {"fault": fault, "tries": _tries(call), "round": _round_of(self._recording)}
            self._keep(call, {"failure": str(outcome), "window_is_full": outcome.window_is_full} | tried)
        elif outcome:
            sent = {"seconds": 0, "max_tokens": call.reserved.max_tokens, "region": call.region}
            self._keep(call, vars(outcome) | {"regional_multiplier": str(outcome.regional_multiplier)} | sent)
        self._recording.put(call.line, {"account": call.account, "usd": str(usd)})
        if call.is_awaited:  # What an earlier pass left is counted from the recording, once it is all there.
            self._spending.release(call.reserved.usd, spent=usd)

    def _keep(self, call: BatchedCall, value: dict[str, Any]) -> None:
        self._recording.put(call.key, value | {"server": self._server})

    def _is_settled(self, call: BatchedCall) -> bool:
        return "account" in (self._recording.get(call.line) or {})

    def _load(self) -> None:
        notes = (entry_from_json(json.dumps(each)) for each in self._recording.values_under(self._prefix))
        self.dispatcher.load(note for note in notes if isinstance(note, BatchNoted))
        for note in self.dispatcher.open_batches:
            calls = self._calls[note.nonce] = {}
            for number, entry, kept in self._recording.values_under(f"batched/{note.nonce}/"):
                reserved = entry_from_json(entry)
                assert isinstance(reserved, CallReserved)
                calls[number] = BatchedCall(reserved, **kept, is_awaited=False)


def _round_of(recording: Recording) -> int:
    return int(recording.get(_ROUND) or 0)


def _tries(call: BatchedCall) -> int:
    assert call.reserved.batch is not None
    return call.reserved.batch.tries


class Waves:
    """Lets each trial go on until it ends or waits, and then sends what they all wait for."""

    def __init__(
        self,
        spending: Spending,
        poll_seconds: float,
        on_progress: Callable[[BatchProgress], object] | None,
    ) -> None:
        self.of: dict[str, DesignBatches] = {}
        self.spending = spending
        self._poll_seconds, self._on_progress = poll_seconds, on_progress
        self._slots = asyncio.Semaphore(0)
        self._waiting: list[asyncio.Event] = []
        self._lacks_room = False
        self._begun = self._finished = 0

    @property
    def progress(self) -> BatchProgress:
        notes = [note for batches in self.of.values() for note in batches.dispatcher.open_batches]
        return progress_of("", notes, self._begun, self._finished)

    def add_design(self, name: str, setup: Setup) -> None:
        self.of[name] = DesignBatches(name, setup, self.spending, self._poll_seconds)

    async def collect_earlier(self, *, cancels: bool = False) -> None:
        """What an earlier pass left with the API goes into the recording, where its trials will find it."""
        await self._collect(cancels=cancels)
        for batches in self.of.values():
            batches.dispatcher.found_cancelled.clear()

    async def run(self, trials: Iterable[RunTrial], concurrency: int, tasks: asyncio.TaskGroup) -> None:
        """Begun trials go first, and none begins while the cap is full, so that a tight one leaves whole cases."""
        source, self._slots = iter(trials), asyncio.Semaphore(concurrency)
        while True:
            waiting, self._waiting, self._lacks_room = self._waiting, [], False
            for turn in waiting:
                await self._slots.acquire()
                turn.set()
            has_more = await self._begin(source, tasks)
            for _ in range(concurrency):
                await self._slots.acquire()
            for batches in self.of.values():
                await batches.send()
            if not (has_more or self._waiting):
                self.spending.recording.put(_ROUND, _round_of(self.spending.recording) + 1)
                return
            await self._collect()
            if any(batches.dispatcher.found_cancelled for batches in self.of.values()):
                raise TierrouteError("a message batch of this comparison was cancelled; run it again to go on")
            self._slots = asyncio.Semaphore(concurrency)

    async def wait_for_next(self, *, lacks_room: bool) -> None:
        """For a trial, which gives up its slot meanwhile."""
        self._lacks_room |= lacks_room
        self._waiting.append(turn := asyncio.Event())
        self._slots.release()
        await turn.wait()

    async def _begin(self, source: Iterator[RunTrial], tasks: asyncio.TaskGroup) -> bool:
        """Whether any may be left to begin."""
        while not self._lacks_room and self._begun - self._finished < MOST_OPEN_TRIALS:
            if (trial := next(source, None)) is None:
                return False
            await self._slots.acquire()
            self._begun += 1
            tasks.create_task(self._in_slot(trial))
        return True

    async def _in_slot(self, trial: RunTrial) -> None:
        await trial()
        self._finished += 1
        self._slots.release()

    async def _collect(self, *, cancels: bool = False) -> None:
        dispatchers = [batches.dispatcher for batches in self.of.values()]
        while True:
            for dispatcher in dispatchers:
                if cancels:
                    await dispatcher.cancel()
                await dispatcher.collect(gives_up=cancels)
            progress = self.progress
            if not (progress.message_batches if cancels else progress.requests):
                return
            if self._on_progress:
                self._on_progress(progress)
            await asyncio.sleep(self._poll_seconds)
