"""Works out a calibration's figures and their intervals, with the group as the unit."""

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import t as student

from tierroute.benchmarks.calibrate import words
from tierroute.benchmarks.calibrate.calibration import Calibration
from tierroute.benchmarks.calibrate.evaluation.assurance import Assurance
from tierroute.benchmarks.calibrate.evaluation.folds import standard_error
from tierroute.benchmarks.calibrate.evaluation.selection import mix_at
from tierroute.benchmarks.calibrate.outcomes.table import Array, OutcomeTable
from tierroute.benchmarks.calibrate.policies.policy import ByText, Cascade, Policy, PolicyOutcomes, Rung
from tierroute.benchmarks.calibrate.report import GapRecovery, ModelFigures, Point, RandomMix, Target, Traffic
from tierroute.benchmarks.statistics.paired import Unit, accuracy_interval, paired
from tierroute.benchmarks.statistics.score_interval import Interval


class Findings(NamedTuple):
    """What the search found, for its report. `shortfall` says how the data are too few, if they are."""

    policy: Policy
    held_out: PolicyOutcomes
    assurance: Assurance
    frontier: list[Point]
    gap: GapRecovery | None
    gap_by_signal: list[GapRecovery]
    folds: int
    shortfall: str | None


class ChosenPolicy(NamedTuple):
    """The policy to write as a workflow. `rejected` counts its right answers that failed their check."""

    policy: Policy
    rejected: int


def report(table: OutcomeTable, target: Target, found: Findings) -> Calibration:
    (correct, cost), policy, best = found.held_out, found.policy, table.tiers[table.strongest]
    lead = paired([Unit(*unit) for unit in _by_group(table, best.correct, correct)])
    saved, saved_interval = _saving(table, cost, best.cost)
    models = {model: _model_figures(table, model) for model in table.tiers}
    fitted = policy.apply(table)
    result = Calibration(
        headline="",
        simulated=table.simulated,
        policy=str(policy),
        kind=policy.kind,
        rule=_rule(policy),
        target=target,
        target_met=found.assurance.verdict == "met",
        target_verdict=found.assurance.verdict,
        enough_data=found.shortfall is None,
        accuracy=correct.mean(),
        interval=_accuracy_interval(table, correct),
        difference=lead.difference,
        difference_interval=lead.interval,
        cost=cost.mean(),
        cost_unit="usd" if table.has_costs else "strong_share",
        saved=saved,
        saved_interval=saved_interval,
        reference=models[table.strongest],
        models=list(models.values()),
        mix=_mix(table, found.held_out),
        apgr=found.gap.apgr if found.gap else None,
        gap=found.gap,
        gap_by_signal=found.gap_by_signal,
        frontier=found.frontier,
        fitted=Point(accuracy=fitted.correct.mean(), cost=fitted.cost.mean()),
        cases=len(table),
        units=table.units,
        folds=found.folds,
        signals=table.signals,
        warnings=[],
        traffic=_traffic(table, policy),
        chosen=ChosenPolicy(policy, _rejected(table, policy)),
    )
    headline, warnings = words.headline(result, found.shortfall), words.warnings(result, found.assurance.growth)
    return result.model_copy(update={"headline": headline, "warnings": [*table.warnings, *warnings]})


def _rule(policy: Policy) -> dict[str, Any]:
    if isinstance(policy, ByText):
        return {"low": policy.low, "high": policy.high, "threshold": policy.threshold}
    if isinstance(policy, Cascade):
        return {"rungs": tuple(map(_rung_rule, policy.rungs)), "top": policy.top}
    return asdict(policy)


def _rung_rule(rung: Rung) -> dict[str, Any]:
    learned = rung.learned and {"signals": rung.learned.gain.signals, "threshold": rung.learned.threshold}
    return vars(rung) | {"learned": learned}


def _traffic(table: OutcomeTable, policy: Policy) -> list[Traffic]:
    """Were one model alone right and alone paid for, the policy's accuracy and cost are that model's shares."""

    def shares(model: str) -> Traffic:
        is_it = {name: np.full(len(table), name == model) for name in table.tiers}
        tiers = {name: replace(tier, correct=is_it[name], cost=1.0 * is_it[name]) for name, tier in table.tiers.items()}
        answered, called = policy.apply(replace(table, tiers=tiers))
        return Traffic(model=model, called=called.mean(), answered=answered.mean())

    return [shares(model) for model in policy.models]


def _rejected(table: OutcomeTable, policy: Policy) -> int:
    checked = {
        model: tier if tier.failed is None else replace(tier, correct=tier.correct & ~tier.failed)
        for model, tier in table.tiers.items()
    }
    return int(policy.apply(table).correct.sum() - policy.apply(replace(table, tiers=checked)).correct.sum())


def _by_group(table: OutcomeTable, *columns: Array) -> list[list[int]]:
    """For each group: its size, and its count in each column."""
    counts = [np.bincount(table.group, weights=column) for column in (None, *columns)]
    return [list(map(int, unit)) for unit in zip(*counts, strict=True)]


def _accuracy_interval(table: OutcomeTable, correct: Array) -> Interval:
    return accuracy_interval([(size, right) for size, right in _by_group(table, correct)])


def _model_figures(table: OutcomeTable, model: str) -> ModelFigures:
    tier = table.tiers[model]
    interval = _accuracy_interval(table, tier.correct)
    return ModelFigures(model=model, accuracy=tier.correct.mean(), cost=tier.cost.mean(), interval=interval)


def _half_width(table: OutcomeTable, values: Array) -> float:
    return float(student.ppf(0.975, table.units - 1)) * standard_error(values, table.group)


def _saving(table: OutcomeTable, cost: Array, reference: Array) -> tuple[float, Interval]:
    """The interval of a ratio, by the delta method."""
    if not reference.any():
        return 0.0, (0.0, 0.0)
    ratio = float(cost.sum() / reference.sum())
    half = _half_width(table, (cost - ratio * reference) / reference.mean())
    return 1 - ratio, (1 - ratio - half, min(1.0, 1 - ratio + half))


def _mix(table: OutcomeTable, outcomes: PolicyOutcomes) -> RandomMix:
    shares, mixed = mix_at(table, float(outcomes.cost.mean()))
    gains = outcomes.correct - mixed.correct
    gain, half = float(gains.mean()), _half_width(table, gains)
    return RandomMix(
        shares=shares,
        accuracy=mixed.correct.mean(),
        cost=mixed.cost.mean(),
        gain=gain,
        gain_interval=(gain - half, gain + half),
    )
