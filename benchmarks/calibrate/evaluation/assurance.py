"""Whether the cases show that a policy meets its target, given that the same cases had to pick it.

A policy has to be within the loss of every single model, so it is within that of the truly best, whichever that is.
The search gives luck many chances, so they share the risk: half is for the single models, and half for the families of
routing policies.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student

from tierroute.benchmarks.calibrate.evaluation.folds import standard_error
from tierroute.benchmarks.calibrate.outcomes.table import Array, OutcomeTable
from tierroute.benchmarks.calibrate.policies.policy import Policy, PolicyOutcomes, Single
from tierroute.benchmarks.calibrate.report import Target, TargetVerdict
from tierroute.benchmarks.statistics.score_interval import Sample

_RISK = 0.025
"""For each half. It is also one end of a 95% interval."""
ROUNDING = 1e-12


class Assurance(NamedTuple):
    """`growth` is about how many times the cases would show that the target is met, if any number would."""

    verdict: TargetVerdict
    growth: float | None = None


@dataclass(frozen=True)
class TargetTest:
    """Tests the policies of one search against its target. `families` counts those of its routing policies."""

    table: OutcomeTable
    target: Target
    families: int

    @classmethod
    def of(cls, table: OutcomeTable, target: Target, policies: Sequence[Policy]) -> "TargetTest":
        return cls(table, target, len({policy.family for policy in policies if not isinstance(policy, Single)}))

    def assurance(self, policy: Policy, own: PolicyOutcomes, held_out: PolicyOutcomes) -> Assurance:
        """`own` are the outcomes that the policy was picked on, and `held_out` those of the whole search."""
        if self._excess(held_out) > ROUNDING:
            # One model's own figures are exact, and the held-out ones may be of folds that chose another.
            is_other_models = isinstance(policy, Single) and self._excess(own) <= ROUNDING
            return Assurance("not_shown" if is_other_models else "missed")
        share = self.errors_inside(policy, own) / self.errors_needed(policy)
        if not isinstance(policy, Single):  # It was fitted too, and only the held-out figures allow for all of that.
            share = min(share, self.errors_inside(policy, held_out) / self._critical(_RISK))
        return Assurance("met") if share > 1 else Assurance("not_shown", share**-2 if share else None)

    def errors_needed(self, policy: Policy) -> float:
        # The truly best model cannot lose too much, but any can cost too much.
        singles = len(self.table.tiers) - (self.target.max_cost is None)
        return self._critical(_RISK / (singles if isinstance(policy, Single) else self.families))

    def errors_inside(self, policy: Policy, outcomes: PolicyOutcomes) -> float:
        """By how many standard errors the outcomes are inside the target, or 0 if they are not."""
        if self.target.max_cost is not None:
            return self._errors_under(self.target.max_cost, policy, outcomes.cost)
        rivals = (tier for model, tier in self.table.tiers.items() if policy != Single(model))
        return min(self._errors_within_loss(outcomes.correct, rival.correct) for rival in rivals)

    def _critical(self, risk: float) -> float:
        """The score test allows for few cases by itself."""
        return _quantile(risk, np.inf if self.target.max_cost is None else self.table.units - 1)

    def _excess(self, outcomes: PolicyOutcomes) -> float:
        if self.target.max_cost is not None:
            return float(outcomes.cost.mean()) - self.target.max_cost
        best = self.table.tiers[self.table.strongest]
        return float(best.correct.mean() - outcomes.correct.mean()) - (self.target.max_loss or 0)

    def _errors_within_loss(self, correct: Array, rival: Array) -> float:
        group = self.table.group
        sizes, leads = np.bincount(group), np.bincount(group, weights=correct.astype(int) - rival).astype(int)
        units = Counter(zip(sizes[sizes > 0].tolist(), leads[sizes > 0].tolist(), strict=True))
        return float(np.sqrt(Sample.of(units.elements(), floor=-1).evidence_above(-(self.target.max_loss or 0))))

    def _errors_under(self, limit: float, policy: Policy, cost: Array) -> float:
        """Few cases can miss the long tail of costs. So the variance is that of a mean which the tail has raised."""
        table, slack = self.table, limit - float(cost.mean())
        longest_way = np.sum([table.tiers[model].cost for model in policy.models], axis=0)
        # What a case costs on average where the money goes, were every model called.
        dear = longest_way @ longest_way / (longest_way.sum() or 1)
        if dear - cost.mean() <= ROUNDING and slack >= -ROUNDING:  # Every case costs the same.
            return np.inf
        if slack <= 0:
            return 0
        typical_share = np.square(np.bincount(table.group) / len(table)).sum()
        unseen = slack * (dear - cost.mean()) * typical_share
        return float(slack / np.sqrt(standard_error(cost, table.group) ** 2 + unseen))


@cache
def _quantile(risk: float, degrees_of_freedom: float) -> float:
    return float(student.isf(risk, degrees_of_freedom))
