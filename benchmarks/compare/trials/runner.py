"""Gives every design every case, interleaved, so that a slow hour or an early stop falls on all alike."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.results.trial import (
    CAP_IS_REACHED,
    CAPPED,
    DROPPED_SUBTYPES,
    Judged,
    Trial,
    trial_codec,
)
from tierroute.benchmarks.compare.trials.designs import CallableDesign, Design, SavedDesign, WorkflowDesign
from tierroute.benchmarks.compare.trials.scoring import Scorer, score, score_by_judge
from tierroute.benchmarks.compare.trials.spend_cap import Account, Spending
from tierroute.benchmarks.compare.trials.waves import Waves
from tierroute.schemas.errors import StoreError
from tierroute.steps.costs.ceiling import dollars
from tierroute.steps.values.json_data import digest

_SAME_AS = "same as/"


class _Slot(NamedTuple):
    """One trial that is to be run: a design, a case and a repeat."""

    design: Design
    case: Case
    case_digest: str
    repeat: int
    place: int

    def key(self, version: str | None) -> str:
        return digest("trial", self.design.name, version, self.case.id, self.case_digest, self.repeat)

    @property
    def account(self) -> str:
        """What its spend goes under. The first release kept the trial itself under this key, and no other spend."""
        return self.key(self.design.outline)


class PaidScorer(Protocol):
    """A scorer that spends from the comparison's cap."""

    def account_of(self, case: Case) -> str: ...

    async def judged(self, case: Case, answer: Any, spending: Spending, waves: Waves | None) -> Judged: ...


class Runner:
    """What runs the trials of one comparison."""

    def __init__(
        self,
        designs: Sequence[Design],
        cases: Sequence[Case],
        repeats: int,
        spending: Spending,
        scorer: Scorer | None,
        judge: PaidScorer | None = None,
    ) -> None:
        self._judge = judge
        self._designs, self._cases, self._repeats, self._scorer = designs, cases, repeats, scorer
        self._spending, self._recording = spending, spending.recording
        self._digests = [case.digest for case in cases]  # Once, since it reads an email's file.
        self._fingerprints: dict[str, str | None] = {}
        self._reused: Counter[str] = Counter()
        self._unproven: set[str] = set()
        self._trials: dict[str, dict[int, Trial]] = {design.name: {} for design in designs}

    async def run(
        self, concurrency: int, on_trial: Callable[[], object], waves: Waves | None = None
    ) -> dict[str, list[Trial]]:
        if waves:
            await waves.collect_earlier()
        if self._recording.is_kept:
            self._fingerprints = {design.name: self._fingerprint(design) for design in self._designs}
            of_judge = map(self._judge.account_of, self._cases) if self._judge else ()
            accounts = chain((slot.account for slot in self._slots()), of_judge)
            self._spending.count_earlier_passes(accounts, self._unlisted_usd)
        slots = self._slots()

        async def fill(slot: _Slot) -> None:
            self._trials[slot.design.name][slot.place] = await self._scored(slot, waves)
            on_trial()
            await asyncio.sleep(0)  # A trial that needed no request must not keep out a cancellation.

        async def work() -> None:
            for slot in slots:
                await fill(slot)

        try:
            async with asyncio.TaskGroup() as workers:
                if waves:
                    await waves.run((partial(fill, slot) for slot in slots), concurrency, workers)
                else:
                    for _ in range(concurrency):
                        workers.create_task(work())
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from None
        finally:
            self._record_changes_of_state()
        return {name: [trials[place] for place in sorted(trials)] for name, trials in self._trials.items()}

    def warnings(self) -> Iterator[str]:
        for name, count in self._reused.items():
            yield f"{name}: {count:,} trials came from the recording, and its code did not run for them."
        for name in sorted(self._unproven):
            yield f"{name}: the recording is too old to show that what it captures is unchanged. Record it again."
        if (usd := self._spending.unanswered_usd) and self._is_stopped_by_cap():
            yield f"Earlier calls that got no reply count against the cap at their worst case, {dollars(usd)}."

    def _is_stopped_by_cap(self) -> bool:
        return any(trial.drop_cause == CAPPED for trials in self._trials.values() for trial in trials.values())

    def _slots(self) -> Iterator[_Slot]:
        """Each design takes its turn at going first."""
        for repeat in range(self._repeats):
            for index, case in enumerate(self._cases):
                first = (index + repeat) % len(self._designs)
                for design in (*self._designs[first:], *self._designs[:first]):
                    yield _Slot(design, case, self._digests[index], repeat, index * self._repeats + repeat)

    def _fingerprint(self, design: Design) -> str | None:
        found = design.fingerprint()
        return self._recording.get(f"{_SAME_AS}{found}") or found

    def _record_changes_of_state(self) -> None:
        """A design that has filled a cache or counted its calls is still the design that it was."""
        for design in self._designs if self._fingerprints else ():
            if (after := design.fingerprint()) != (before := self._fingerprints[design.name]):
                with suppress(StoreError):  # Without this line, the trials are only run again.
                    self._recording.put(f"{_SAME_AS}{after}", before)

    def _unlisted_usd(self, account: str) -> Decimal:
        """What a trial that failed in the API cost is in the recording's total of calls with no reply."""
        trial = self._recorded(account)
        return trial.cost_usd if trial and trial.cost_usd and trial.subtype != "error_api" else Decimal(0)

    def _recorded(self, key: str) -> Trial | None:
        return trial_codec().validate_python(kept) if (kept := self._recording.get(key)) else None

    def _finished(self, slot: _Slot) -> Trial | None:
        """A replay runs workflows again, so that it tests their code as it is now."""
        recording, design = self._recording, slot.design
        if not recording.is_kept or (recording.replays and design.runs_again_in_replay):
            return None
        trial = self._recorded(slot.key(self._fingerprints[design.name])) or self._filed_by_outline(slot)
        return trial if trial and (recording.replays or trial.subtype not in DROPPED_SUBTYPES) else None

    def _filed_by_outline(self, slot: _Slot) -> Trial | None:
        """Such a trial may be another design's. A workflow can run again on its replies, and a function cannot."""
        design = slot.design
        if not isinstance(design, CallableDesign) or not (design.is_told_by_outline or self._recording.replays):
            return None
        if (trial := self._recorded(slot.account)) and not design.is_told_by_outline:
            self._unproven.add(design.name)
        return trial

    async def _scored(self, slot: _Slot, waves: Waves | None) -> Trial:
        if trial := self._finished(slot):
            self._reused[slot.design.name] += 1
        elif waves:
            trial = await self._attempted(slot, self._spending.account_at_once(slot.account))
        else:
            worst = slot.design.most_usd([slot.case]) if isinstance(slot.design, WorkflowDesign) else None
            async with self._spending.account(slot.account, worst or Decimal(0)) as account:
                trial = await self._attempted(slot, account)
        if self._judge:
            await score_by_judge(trial, partial(self._judge.judged, slot.case, spending=self._spending, waves=waves))
        else:
            await score(trial, slot.case, self._scorer)
        return trial

    async def _attempted(self, slot: _Slot, account: Account) -> Trial:
        design, case, case_digest, repeat, _ = slot
        is_free = isinstance(design, SavedDesign)
        may_be_free = is_free or (isinstance(design, WorkflowDesign) and not account.is_new)
        if self._spending.is_capped and not may_be_free:
            return Trial(case=case.id, repeat=repeat, subtype=CAPPED, reason=CAP_IS_REACHED)
        trial = await design.attempt(case, repeat, self._recording, account)
        trial.repeat, trial.digest = repeat, case_digest
        # A trial that is not new had no quota to fit `max_tokens` to, so another may still find room.
        self._spending.is_capped |= trial.subtype == CAPPED and account.is_new and not is_free
        if self._recording.is_kept and not is_free:
            key = slot.key(self._fingerprints[design.name])
            self._recording.put(key, trial_codec().dump_python(trial, mode="json"))
        return trial
