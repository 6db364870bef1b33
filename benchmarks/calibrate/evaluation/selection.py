"""Chooses a policy for a target, from how each recipe did on cases that it was not fitted to."""

from dataclasses import dataclass

import numpy as np

from tierroute.benchmarks.calibrate.evaluation.assurance import ROUNDING, Assurance, TargetTest
from tierroute.benchmarks.calibrate.evaluation.folds import Folds, standard_error
from tierroute.benchmarks.calibrate.outcomes.table import Array, OutcomeTable
from tierroute.benchmarks.calibrate.policies.policy import Policy, PolicyOutcomes
from tierroute.benchmarks.calibrate.policies.search import Learners, candidates
from tierroute.benchmarks.calibrate.report import Target
from tierroute.benchmarks.statistics.mixes import best_mix

_ERRORS_OVER_MIX = 2
"""Many recipes are tried, and some that are no better than chance would lead the mix by one standard error."""
_ERRORS_TO_SPARE = 0.5
"""A threshold that only just passes its own test would often fail on the held-out figures."""
_LEAST_KEPT = 0.5
"""How much of what a policy is worth must remain, if it is made stricter so that it is shown to meet its target."""


@dataclass(frozen=True)
class PolicySelector:
    """The candidate policies with their held-out outcomes, from which one is picked for a target.

    `policies` are fitted to the whole `table`. `correct` and `cost` have a row for the recipe of each.
    """

    table: OutcomeTable
    policies: list[Policy]
    correct: Array
    cost: Array

    @classmethod
    def among(cls, folds: Folds, learners: Learners) -> "PolicySelector":
        policies = candidates(folds.table, learners)
        shape = (len(policies), len(folds.table))
        correct, cost = np.zeros(shape, dtype=bool), np.zeros(shape)
        if len(policies) == len(folds.table.tiers):  # Nothing is fitted.
            correct[:], cost[:] = zip(*(policy.apply(folds.table) for policy in policies), strict=True)
            return cls(folds.table, policies, correct, cost)
        for rest, test, held in folds:
            outcomes = [policy.apply(test) for policy in candidates(rest.table, learners)]
            correct[:, held], cost[:, held] = zip(*outcomes, strict=True)
        return cls(folds.table, policies, correct, cost)

    def for_target(self, target: Target, *, may_route: bool = True) -> Policy:
        """If nothing meets a target for cost, the cheapest model."""
        accuracy, cost = self.correct.mean(axis=1), self.cost.mean(axis=1)
        singles = len(self.table.tiers)
        order = list(map(int, np.lexsort((-accuracy, cost) if target.max_cost is None else (cost, -accuracy))))
        for place, index in enumerate(order):
            if index < singles:
                if self._meets(index, target):
                    return self.policies[index]
            elif may_route and self._meets(index, target) and self._beats_mix(index):
                return self.policies[self._strict_enough(order[place:], target)]
        return self.policies[0]

    def assurance(self, policy: Policy, target: Target, held_out: PolicyOutcomes) -> Assurance:
        """For one of the `policies`, given the held-out outcomes of the search that picked it."""
        index = next(index for index, each in enumerate(self.policies) if each is policy)
        return TargetTest.of(self.table, target, self.policies).assurance(policy, self._outcomes(index), held_out)

    def within(self, limits: Array) -> list[Policy]:
        """The most accurate policy at each cost, with no margin."""
        accuracy, cost = self.correct.mean(axis=1), self.cost.mean(axis=1)
        order = np.lexsort((cost, -accuracy))
        return [self.policies[next(iter(order[cost[order] <= limit]), 0)] for limit in limits]

    def _strict_enough(self, ranked: list[int], target: Target) -> int:
        """The first of these, or the best of its family that can be shown to meet the target.

        Left at the limit, a threshold would move closer to it with every new case, and never be shown to hold.
        """
        first, test = self.policies[ranked[0]], TargetTest.of(self.table, target, self.policies)
        needed, least = test.errors_needed(first) + _ERRORS_TO_SPARE, _LEAST_KEPT * self._worth(ranked[0], target)
        for index in (index for index in ranked if self.policies[index].family == first.family):
            if self._worth(index, target) < least:
                break
            if test.errors_inside(self.policies[index], self._outcomes(index)) > needed and self._beats_mix(index):
                return index
        return ranked[0]

    def _worth(self, index: int, target: Target) -> float:
        """What it saves against the strongest model, or within a cost, its accuracy over the cheapest."""
        tiers = self.table.tiers
        if target.max_cost is None:
            return float(tiers[self.table.strongest].cost.mean() - self.cost[index].mean())
        return float(self.correct[index].mean() - tiers[self.table.cheapest].correct.mean())

    def _outcomes(self, index: int) -> PolicyOutcomes:
        return PolicyOutcomes(self.correct[index], self.cost[index])

    def _meets(self, index: int, target: Target) -> bool:
        """With a margin of one standard error: a policy picked right at the limit misses it on new cases."""
        table = self.table
        if target.max_cost is not None:
            cost = self.cost[index]
            return bool(cost.mean() + standard_error(cost, table.group) <= target.max_cost + ROUNDING)
        if index == list(table.tiers).index(table.strongest):
            return True
        loss = np.subtract(table.tiers[table.strongest].correct, self.correct[index], dtype=float)
        return bool(loss.mean() + standard_error(loss, table.group, unseen=1) <= (target.max_loss or 0) + ROUNDING)

    def _beats_mix(self, index: int) -> bool:
        outcomes = self._outcomes(index)
        return len(set(self.policies[index].models)) > 1 and beats_mix(self.table, outcomes, errors=_ERRORS_OVER_MIX)


def mix_at(table: OutcomeTable, cost: float) -> tuple[dict[str, float], PolicyOutcomes]:
    """The best random mix of single models within a cost, or else the cheapest model, and what it gives on average."""
    points = {model: (float(tier.cost.mean()), float(tier.correct.mean())) for model, tier in table.tiers.items()}
    shares = best_mix(points, cost) or {min(points, key=points.__getitem__): 1.0}
    correct = np.sum([share * table.tiers[model].correct for model, share in shares.items()], axis=0)
    spent = np.sum([share * table.tiers[model].cost for model, share in shares.items()], axis=0)
    return shares, PolicyOutcomes(correct, spent)


def beats_mix(table: OutcomeTable, outcomes: PolicyOutcomes, *, errors: float) -> bool:
    gain = outcomes.correct - mix_at(table, float(outcomes.cost.mean()))[1].correct
    return bool(gain.mean() > errors * standard_error(gain, table.group, unseen=1))
