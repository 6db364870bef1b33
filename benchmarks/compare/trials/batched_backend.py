"""One trial's calls when they go through message batches: from the recording if it has them, and else into a wave."""

from dataclasses import dataclass, replace
from typing import Any

from tierroute.benchmarks.compare.results.trial import CAP_IS_REACHED
from tierroute.benchmarks.compare.trials.backend import TrialBackend, salted
from tierroute.benchmarks.compare.trials.recording import Tape
from tierroute.benchmarks.compare.trials.spend_cap import Account
from tierroute.benchmarks.compare.trials.waves import BatchedCall, DesignBatches, Waves
from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.message_batches import Outcome
from tierroute.router.backend.protocol import Body, RouterBackend
from tierroute.router.lifecycle.driver import LocalDriver, RunInputs
from tierroute.router.run.journal import Journal, record
from tierroute.router.waves.books import close_calls
from tierroute.schemas.journal import CallReserved, RunResumed
from tierroute.schemas.results import Result, waits_for_batch
from tierroute.steps.outcomes import Halt, StepFailed


class BatchedTrialBackend(TrialBackend):
    """It is also the `Wave` of the trial's run, whose calls it takes on once that has paused."""

    nonce = "trial"

    def __init__(
        self, live: RouterBackend, tape: Tape, account: Account, *, salt: str, waves: Waves, batches: DesignBatches
    ) -> None:
        super().__init__(live, tape, account, salt=salt)
        self._waves, self._batches = waves, batches
        self._due: list[tuple[BatchedCall, Body]] = []
        self._sent_keys: set[str] = set()
        self._stop: Halt | None = None

    def require_open(self) -> None:
        if self._stop:
            raise self._stop

    def add(self, run_id: str, reserved: CallReserved, request: Body, region: str | None) -> bool:
        # Replies at the batch price have keys of their own, so that no comparison mixes the two prices.
        self._tape.take(key := self._tape.key_for("batch", request | {"max_tokens": None}))
        self._due.append((BatchedCall(reserved, region, key, self._account.key), request))
        return True

    async def outcomes(self, *, sends: bool) -> dict[int, Outcome]:
        """Of the calls that have been added, by position."""
        due, self._due = self._due, []
        if sends:
            await self._answer(due)
        for call, _ in due:
            self._take_note(call)
        return {call.reserved.position: call.outcome for call, _ in due}

    async def _answer(self, due: list[tuple[BatchedCall, Body]]) -> None:
        left = [(call, request) for call, request in due if not self._is_recorded(call, request)]
        self._sent_keys.update(call.key for call, _ in left)
        while left and not self._stop:
            sent = [await self._batches.add(call, salted(request, self._salt)) for call, request in left]
            left = [each for each, is_sent in zip(left, sent, strict=True) if not is_sent]
            if any(call.reserved.usd > self._waves.spending.left_at_best for call, _ in left):
                self._stop = Halt(StepFailed("error_quota", CAP_IS_REACHED, cause="batch_cap"))
            if any(sent) or not self._stop:
                await self._waves.wait_for_next(lacks_room=bool(left))

    def _is_recorded(self, call: BatchedCall, request: Body) -> bool:
        try:
            call.outcome = self._replayed(call.key, request, call.region)
        except ApiFailure as failure:
            call.outcome = failure
        except Halt as stale:
            self._stop = stale
        if call.outcome is None and call.key not in self._sent_keys:
            call.outcome = self._batches.earlier_failure(call)
        if call.outcome:
            self._account.saw(call.reserved)
            self._account.saw(self._batches.priced(call.reserved, call.outcome))
        return call.outcome is not None

    def _take_note(self, call: BatchedCall) -> None:
        """As `send` does: a request that got no reply leaves its key to its next try."""
        if call.outcome is None:
            self._tape.give_back(call.key)
        elif isinstance(call.outcome, ApiFailure) and not call.outcome.window_is_full:
            self._tape.give_back(call.key)
            self._failures[call.key] = call.outcome
        else:
            self._failures.pop(call.key, None)


@dataclass(frozen=True)
class BatchedDriver:
    """Drives a trial's run through as many waves as it takes, so that whoever started it sees no pause for one."""

    local: LocalDriver
    backend: BatchedTrialBackend

    async def prepare(self, deps: Any) -> Any:
        return await self.local.prepare(deps)

    async def drive(self, journal: Journal, inputs: RunInputs) -> Result[Any]:
        """The waves keep the cap, and so the run has no quota for it, and no listener to follow its calls."""
        setup, state, driver = self.local.setup, journal.state, replace(self.local, wave=self.backend)
        while True:
            result = await driver.drive(journal, RunInputs(inputs.deps))
            is_waiting = result.subtype == "paused" and waits_for_batch(result.pending)
            # What a run that has ended left open is never sent.
            if outcomes := await self.backend.outcomes(sends=is_waiting):
                close_calls(setup, state, None, outcomes)
                await journal.commit()
            if not is_waiting:
                return result
            record(RunResumed(), state)
