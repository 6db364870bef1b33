"""The three goals: how each is searched for, and what the held-out cases must show."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.figures import unit_of
from tierroute.benchmarks.statistics.score_interval import critical_value
from tierroute.benchmarks.tune.search.climbing import Climb
from tierroute.benchmarks.tune.search.evaluator import ORIGINAL, TUNED, Outcome
from tierroute.benchmarks.tune.search.evidence import Evidence, Mean
from tierroute.benchmarks.tune.search.least_cost import LeastCost
from tierroute.benchmarks.tune.search.races import MarginRace, costs_less_per_correct, is_more_accurate

GoalName = Literal["cost", "accuracy", "cost-per-correct"]


class Goal(ABC):
    """What a search seeks."""

    def can_start(self, original: Sequence[Outcome]) -> bool:
        """From the original's first outcomes. If none is right, any design would match it."""
        return any(each.is_right for each in original)

    @abstractmethod
    async def search(self, evidence: Evidence) -> None:
        """Leaves the winner in `evidence.best`, even if the cap stops it."""

    async def search_again(self, evidence: Evidence) -> None:
        """For a safer design, if the winner was not confirmed. It is told nothing else of the held-out cases."""
        return

    @abstractmethod
    def is_met(self, comparison: Comparison) -> bool | None:
        """By a design that passes the gates. `None` if more cases could still show it."""


class Cheapest(Goal):
    """The least cost within the margin."""

    async def search(self, evidence: Evidence) -> None:
        await LeastCost(evidence, MarginRace(evidence)).run()

    async def search_again(self, evidence: Evidence) -> None:
        """For one that loses at most half as many of the original's right answers."""
        winner, original = evidence.best, evidence.space.original
        await evidence.extend([original, winner], len(evidence.cases))
        if lost := evidence.paired(winner, original).lost:
            evidence.best = original
            await LeastCost(evidence, MarginRace(evidence, most_lost=lost // 2)).run()

    def is_met(self, comparison: Comparison) -> bool | None:
        [found] = comparison.comparisons
        if found.verdict == "worse" or (found.difference or 0) < -comparison.margin or (found.cost_ratio or 0) >= 1:
            return False
        return comparison.recommendation.design == TUNED or None


@dataclass
class MostAccurate(Goal):
    """The most accuracy within a mean cost. With no `max_cost`, that is the original's."""

    max_cost: float | None

    def can_start(self, original: Sequence[Outcome]) -> bool:
        return any(each.is_right is not None for each in original)

    async def search(self, evidence: Evidence) -> None:
        def limit() -> float:
            return evidence.usd(evidence.space.original) if self.max_cost is None else self.max_cost

        await Climb(evidence, lambda design, rival: is_more_accurate(evidence, design, rival, limit()), limit).run()

    def is_met(self, comparison: Comparison) -> bool | None:
        [found] = comparison.comparisons
        before, after = (float(each.cost_per_case_usd or 0) for each in comparison.designs)
        limit = before if self.max_cost is None else self.max_cost
        if after > limit or before > limit:
            return after <= limit
        is_as_good_for_less = found.verdict == "non_inferior" and (found.difference or 0) >= 0 and after < before
        if found.verdict == "better" or is_as_good_for_less:
            return True
        return None if (found.difference or 0) >= 0 else False


class CheapestPerCorrect(Goal):
    """The least cost for each right answer, of the designs that get most cases right."""

    async def search(self, evidence: Evidence) -> None:
        def cost_per_correct() -> float:
            own = evidence.outcomes[evidence.best]
            right = sum(bool(each.is_right) for each in own)
            return sum(each.usd for each in own) / right if right else math.inf

        await Climb(evidence, partial(costs_less_per_correct, evidence), cost_per_correct).run()

    def is_met(self, comparison: Comparison) -> bool | None:
        """Were each right answer worth what the original pays for one, the design would have to make a profit."""
        worth, cases = comparison.designs[0].cost_per_correct_usd, {case.id: case for case in comparison.labelled}
        if worth is None:
            return comparison.designs[1].correct > 0
        leads: defaultdict[object, float] = defaultdict(float)
        for pair in zip(comparison.trials[ORIGINAL], comparison.trials[TUNED], strict=True):
            if all(trial.outcome != "dropped" for trial in pair):
                before, after = (float(worth) * (t.outcome == "correct") - float(t.cost_usd or 0) for t in pair)
                leads[unit_of(cases[pair[0].case])] += after - before
        lead = Mean.of([*leads.values()])
        error = math.hypot(lead.error, float(worth) / len(leads))
        return False if lead.value <= 0 else lead.value > math.sqrt(critical_value(0.95)) * error or None


def goal_named(name: GoalName, max_cost: float | None) -> Goal:
    return MostAccurate(max_cost) if name == "accuracy" else Cheapest() if name == "cost" else CheapestPerCorrect()
