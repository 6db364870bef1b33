"""Paired statistics. A unit is one independent piece of evidence: a case with its repeats, or a group of cases."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from tierroute.benchmarks.statistics.score_interval import Interval, Sample, critical_value

Verdict = Literal["better", "non_inferior", "worse", "inconclusive"]


class Unit(NamedTuple):
    """One independent piece of evidence: a case with its repeats, or a group of cases.

    Of its paired `trials`, how many the baseline and the design each got right.
    """

    trials: int
    baseline: int
    design: int


class Paired(NamedTuple):
    """A difference in accuracy between two designs, with its interval and its p-value."""

    difference: float
    interval: Interval
    p_value: float


def paired(units: Sequence[Unit], *, confidence: float = 0.95) -> Paired:
    """The design's accuracy less the baseline's, over all trials. There is at least one unit."""
    gains, losses = _both_ways(units)
    low, high = gains.lower_bound(confidence), -losses.lower_bound(confidence)
    p_value = sign_flip_test([unit.design - unit.baseline for unit in units])
    if p_value > 1 - confidence:
        # The score interval is approximate. It may not rule out a tie that the exact test allows.
        low, high = min(low, 0.0), max(high, 0.0)
    return Paired(gains.mean, (low, high), p_value)


def _both_ways(units: Sequence[Unit]) -> tuple[Sample, Sample]:
    """The design's leads, and the baseline's."""
    return (
        Sample.of([(trials, design - baseline) for trials, baseline, design in units], floor=-1),
        Sample.of([(trials, baseline - design) for trials, baseline, design in units], floor=-1),
    )


def sign_flip_test(leads: Sequence[int]) -> float:
    """Two-sided and exact, were each lead as likely to go the other way. On single cases it is McNemar's test."""
    import numpy as np
    from scipy.stats import binom

    behind = min(sum(lead for lead in leads if lead > 0), -sum(lead for lead in leads if lead < 0))
    # The chance of each total up to `behind`. An FFT would bury a small p-value in its rounding errors.
    chances = np.zeros(behind + 1)
    chances[0] = 1
    for size, count in Counter(abs(lead) for lead in leads if lead).items():
        before, chances = np.trim_zeros(chances, "b"), np.zeros(behind + 1)
        weights = binom.pmf(np.arange(min(count, behind // size) + 1), count, 0.5)
        for flipped in np.flatnonzero(weights):
            reached = chances[flipped * size :][: len(before)]
            reached += weights[flipped] * before[: len(reached)]
    return min(1.0, 2 * float(chances.sum()))


def accuracy_interval(units: Sequence[tuple[int, int]]) -> Interval:
    """95%. Each unit is its trials, and how many of them were right."""
    right = Sample.of(units, floor=0)
    wrong = Sample.of([(trials, trials - correct) for trials, correct in units], floor=0)
    return right.lower_bound(0.95), 1 - wrong.lower_bound(0.95)


def corrected(p_values: Sequence[float]) -> list[float]:
    """By Holm's method. The list may be empty."""
    adjusted, highest = list(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[index])
        adjusted[index] = min(1.0, highest)
    return adjusted


def verdict_of(interval: Interval, margin: float) -> Verdict:
    low, high = interval
    return "better" if low > 0 else "non_inferior" if low > -margin else "worse" if high < 0 else "inconclusive"


def units_needed(units: Sequence[Unit], margin: float, *, confidence: float = 0.95) -> int | None:
    """About how many units like these, in all, would give a verdict. `None` for a tie with no margin."""
    gains, losses = _both_ways(units)
    critical = critical_value(confidence)
    growths = []
    if margin and (evidence := gains.evidence_above(-margin)):
        growths.append(critical / evidence)
    # Near the margin, non-inferiority would take without end, but the difference from zero does not.
    if evidence := max(gains.evidence_above(0), losses.evidence_above(0)):
        growths.append(max(critical / evidence, _growth_for_exact_test(units, critical)))
    return max(len(units) + 1, math.ceil(min(growths) * len(units))) if growths else None


def _growth_for_exact_test(units: Sequence[Unit], critical: float) -> float:
    """Solves (growth * lead - step)² = critical * growth * variance, the test's corrected normal approximation."""
    leads = [unit.design - unit.baseline for unit in units]
    lead, step, spread = abs(sum(leads)), math.gcd(*leads), critical * sum(each**2 for each in leads)
    return ((math.sqrt(spread) + math.sqrt(spread + 4 * lead * step)) / (2 * lead)) ** 2
