"""Cross-validates the whole search, the choice of policy included, and then runs it once on all the cases."""

import math
from dataclasses import replace
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from tierroute.benchmarks.calibrate.calibration import Calibration
from tierroute.benchmarks.calibrate.evaluation.folds import Folds
from tierroute.benchmarks.calibrate.evaluation.gap import GapMeasurer
from tierroute.benchmarks.calibrate.evaluation.metrics import Findings, report
from tierroute.benchmarks.calibrate.evaluation.selection import PolicySelector, beats_mix
from tierroute.benchmarks.calibrate.outcomes.table import OutcomeTable, Tier
from tierroute.benchmarks.calibrate.policies.answer_learner import AnswerLearner
from tierroute.benchmarks.calibrate.policies.policy import PolicyOutcomes, Single
from tierroute.benchmarks.calibrate.policies.search import Learners
from tierroute.benchmarks.calibrate.policies.text_model import TextLearner
from tierroute.benchmarks.calibrate.report import Point, Target
from tierroute.schemas.errors import InputError

_LEAST_UNITS = 30
_FRONTIER_POINTS = 24


class _HeldOut(NamedTuple):
    """The held-out outcomes of the search, and of the same search held to single models."""

    routed: PolicyOutcomes
    single: PolicyOutcomes
    frontier: list[Point]


def evaluate(table: OutcomeTable, target: Target) -> Calibration:
    shortfall = _shortfall(table, target)
    table, text_learner = _with_learner(_without_signals(table) if shortfall else table)
    folds, learners = Folds.of(table), Learners(AnswerLearner(table), text_learner)
    held_out, selector = _cross_validate(folds, learners, target), PolicySelector.among(folds, learners)
    policy, outcomes = selector.for_target(target), held_out.routed
    if isinstance(policy, Single) or not beats_mix(table, outcomes, errors=1):
        policy, outcomes = selector.for_target(target, may_route=False), held_out.single
    gap, by_signal = GapMeasurer(folds, learners).measure()
    assurance = selector.assurance(policy, target, outcomes)
    found = Findings(policy, outcomes, assurance, held_out.frontier, gap, by_signal, len(folds), shortfall)
    return report(table, target, found)


def _shortfall(table: OutcomeTable, target: Target) -> str | None:
    """All that is lacking at once, so that nobody labels cases twice."""
    least = math.ceil(round(1 / target.max_loss, 6)) if target.max_loss else 0
    loss_takes_more = least > max(len(table), _LEAST_UNITS)
    unit = "groups" if table.units < len(table) else "cases"
    lacks = []
    if table.units < _LEAST_UNITS and (unit == "groups" or not loss_takes_more):
        lacks.append(f"it takes at least {_LEAST_UNITS} {unit}, and there are {table.units}")
    if loss_takes_more:
        lacks.append(f"one case in {len(table):,} is more than the loss allowed, so it takes at least {least:,} cases")
    return "; ".join(lacks) or None


def _without_signals(table: OutcomeTable) -> OutcomeTable:
    tiers = {model: Tier(tier.correct, tier.cost) for model, tier in table.tiers.items()}
    return replace(table, tiers=tiers, category=None, text=None)


def _with_learner(table: OutcomeTable) -> tuple[OutcomeTable, TextLearner | None]:
    if table.text is None:
        return table, None
    problem = "it needs scikit-learn: pip install 'tierroute[learn]'"
    if find_spec("sklearn"):
        try:
            return table, TextLearner(table)
        except InputError as error:
            problem = str(error)
    return replace(table, text=None, warnings=(*table.warnings, f"The text router was skipped, as {problem}")), None


def _cross_validate(folds: Folds, learners: Learners, target: Target) -> _HeldOut:
    table = folds.table
    costs = [tier.cost.mean() for tier in table.tiers.values()]
    limits = np.linspace(min(costs), 1.02 * max(costs), _FRONTIER_POINTS)
    correct, cost = np.zeros((2 + len(limits), len(table)), dtype=bool), np.zeros((2 + len(limits), len(table)))
    for rest, test, held in folds:
        selector = PolicySelector.among(rest, learners)
        policies = [selector.for_target(target), selector.for_target(target, may_route=False), *selector.within(limits)]
        correct[:, held], cost[:, held] = zip(*(policy.apply(test) for policy in policies), strict=True)
    points = sorted(set(zip(cost[2:].mean(axis=1), correct[2:].mean(axis=1), strict=True)))
    frontier = [Point(cost=spent, accuracy=accuracy) for spent, accuracy in points]
    return _HeldOut(PolicyOutcomes(correct[0], cost[0]), PolicyOutcomes(correct[1], cost[1]), frontier)
