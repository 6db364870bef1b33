"""Runs a search's designs for real: each round is the trials of a small comparison."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from decimal import Decimal
from itertools import count, takewhile
from typing import Any

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.figures import escalation_of
from tierroute.benchmarks.compare.results.trial import CAPPED, Trial
from tierroute.benchmarks.compare.scored_cases import ScoredCases
from tierroute.benchmarks.compare.trials.runner import Runner
from tierroute.benchmarks.pages.formatting import usd
from tierroute.benchmarks.tune.designs.routers import build
from tierroute.benchmarks.tune.search.evaluator import ORIGINAL, TUNED, CapReached, Outcome
from tierroute.benchmarks.tune.search.space import Design, Space
from tierroute.benchmarks.tune.trials.charges import Charge, SharedPrompts, charge_for_cache
from tierroute.benchmarks.tune.trials.design import Shared, SharingDesign
from tierroute.benchmarks.tune.trials.sharing import SharedSpending
from tierroute.router.router import Router
from tierroute.schemas.errors import InputError, WorkflowError
from tierroute.schemas.money import exact_arithmetic

_TRIALS_PER_LINE = 100


@dataclass(kw_only=True)
class TrialEvaluator:
    """`on_status` is given a line for people whenever a design is first run, and within a long round."""

    router: Router[Any]
    space: Space
    scored: ScoredCases
    shared: Shared
    spending: SharedSpending
    margin: float
    concurrency: int
    on_status: Callable[[str], object]

    def __post_init__(self) -> None:
        self.is_simulated = False
        self.first_trial: Trial | None = None
        self._entrants: dict[Design, SharingDesign | None] = {}
        self._prompts = SharedPrompts()
        self._usd_by_step: dict[tuple[Design, int], dict[str, Decimal]] = {}
        self._troubles: dict[str, list[tuple[Design, Trial]]] = {}

    @property
    def scoring_usd(self) -> float:
        judge = self.scored.judging and self.scored.judging.report(1)
        return float(judge.cost_usd) / max(judge.judgements, 1) if judge else 0

    async def run(self, designs: Sequence[Design], cases: Sequence[Case], *, keep_usd: float) -> list[list[Outcome]]:
        for number, design in enumerate((each for each in designs if each not in self._entrants), len(self._entrants)):
            self._say(f"Design {number + 1}: {self.space.changes_in(design)}")
        entrants = {design: self._entrant(design) for design in designs}
        with self.spending.keeping_back(round(Decimal(keep_usd), 9)):
            trials = await self._trials([each for each in entrants.values() if each], cases)
        if any(_is_capped(trial) for own in trials.values() for trial in own):
            raise CapReached
        dropped = [Outcome(None, 0, [0] * len(self.space.steps))] * len(cases)
        return [
            self._outcomes(design, entrant, cases, trials[entrant.name]) if entrant else dropped
            for design, entrant in entrants.items()
        ]

    async def compare(self, design: Design, cases: Sequence[Case]) -> Comparison:
        designs = {ORIGINAL: self.space.original} | ({TUNED: design} if design != self.space.original else {})
        self._say(f"Testing on {len(cases):,} held-out cases: {self.space.changes_in(design)}")
        entrants = [self._held_out(each) for each in designs.values()]
        trials = await self._trials(entrants, cases)
        # The cases that the cap let through after its first refusal are the cheap ones, and no fair sample.
        rows = takewhile(lambda row: not any(map(_is_capped, row)), zip(*trials.values(), strict=True))
        paid = max(len([*rows]), 1)
        named, own = [copy(each) for each in entrants], dict[str, list[Trial]]()
        for entrant, (name, each) in zip(named, designs.items(), strict=True):
            own[name], entrant.name = trials[entrant.name][:paid], name
            self._settle_costs(each, entrant, cases[:paid], own[name])
        return self.scored.concluded(named, cases[:paid], own, repeats=1, margin=self.margin)

    def usd_by_step(self, design: Design, comparison: Comparison) -> dict[str, Decimal]:
        """For a held-out case of that comparison, on average."""
        return self._usd_by_step[design, comparison.cases]

    def warnings(self) -> Iterator[str]:
        for what, found in self._troubles.items():
            design, first = found[0]
            why = first.reason if first.outcome == "dropped" else first.fault
            yield (
                f"{what} {len(found):,} trials of the search, which may have cost a design its place. "
                f"The first is case {first.case}, with {self.space.changes_in(design)}: {why}"
            )
        if unanswered := self.spending.unanswered_usd:
            yield f"Earlier calls that got no reply count against the cap at their worst case, {usd(unanswered)}."

    async def _trials(self, entrants: Sequence[SharingDesign], cases: Sequence[Case]) -> Mapping[str, list[Trial]]:
        if not entrants:
            return {}
        finished, total = count(1), len(entrants) * len(cases)

        def on_trial() -> None:
            if (done := next(finished)) % _TRIALS_PER_LINE == 0 and done < total:
                self._say(f"{done:,} of this round's {total:,} trials are done")

        runner = Runner(entrants, cases, 1, self.spending, self.scored.scorer, self.scored.judging)
        trials = await runner.run(self.concurrency, on_trial, self.shared.waves)
        self.is_simulated |= any(trial.simulated for own in trials.values() for trial in own)
        return trials

    def _held_out(self, design: Design) -> SharingDesign:
        entrant = self._entrant(design)
        assert entrant is not None  # It has run in the search.
        return entrant

    def _entrant(self, design: Design) -> SharingDesign | None:
        """`None` if the workflow cannot take all of its settings at once."""
        if design not in self._entrants:
            name, settings = self.space.changes_in(design), [self.space.steps, design]
            try:
                built = build(self.router, self.space, design)
                self._entrants[design] = SharingDesign(name, built, self.shared, settings=settings)
            except (InputError, WorkflowError):
                self._entrants[design] = None
        return self._entrants[design]

    @exact_arithmetic
    def _settle_costs(self, design: Design, entrant: SharingDesign, cases: Sequence[Case], trials: list[Trial]) -> None:
        scored = [(case, trial) for case, trial in zip(cases, trials, strict=True) if trial.outcome != "dropped"]
        charges = [entrant.charges(case) for case, _ in scored]
        charge_for_cache([trial for _, trial in scored], charges)
        totals = dict.fromkeys(self.space.steps if scored else (), Decimal(0))
        for charge in (charge for own in charges for charge in own if charge.step in totals):
            totals[charge.step] += charge.usd
        self._usd_by_step[design, len(cases)] = {step: round(each / len(scored), 9) for step, each in totals.items()}

    def _outcomes(
        self, design: Design, entrant: SharingDesign, cases: Sequence[Case], trials: Sequence[Trial]
    ) -> list[Outcome]:
        for trial in (trial for trial in trials if trial.outcome == "dropped" or trial.fault):
            what = "No score was given to" if trial.outcome == "dropped" else "A tool or hook broke in"
            self._troubles.setdefault(what, []).append((design, trial))
        self.first_trial = self.first_trial or trials[0]
        charges = [entrant.charges(case) for case in cases]
        self._prompts.learn([charge for own in charges for charge in own])
        return [*map(self._outcome, cases, trials, charges)]

    def _outcome(self, case: Case, trial: Trial, charges: Sequence[Charge]) -> Outcome:
        by_step: defaultdict[str, float] = defaultdict(float)
        for charge in charges:
            by_step[charge.step] += float(charge.usd) - float(self._prompts.cold_start_usd(charge))
        return Outcome(
            None if trial.outcome == "dropped" else trial.outcome == "correct",
            sum(by_step.values()),
            [by_step[step] for step in self.space.steps],
            missed_escalation=escalation_of(trial, case, self.scored.escalation) == (True, False),
        )

    def _say(self, text: str) -> None:
        self.on_status(f"{usd(self.spending.spent_usd)} spent. {text}")


def _is_capped(trial: Trial) -> bool:
    return trial.outcome == "dropped" and trial.drop_cause == CAPPED
