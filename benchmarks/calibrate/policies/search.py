"""The policies worth trying, fitted to some cases.

Whatever the cases, the list has the same length, and each place in it stands for the same recipe. So a recipe can be
tried on cases that it was not fitted to, and then fitted again.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from tierroute.benchmarks.calibrate.outcomes.table import Array, OutcomeTable
from tierroute.benchmarks.calibrate.policies.answer_learner import AnswerLearner
from tierroute.benchmarks.calibrate.policies.policy import (
    ByCategory,
    ByText,
    Cascade,
    LearnedCheck,
    Policy,
    Rung,
    Single,
)
from tierroute.benchmarks.calibrate.policies.text_model import TextLearner

_PRIOR_CASES = 10
"""A category counts as having this many more cases, all average. So luck in a small one moves it little."""
_AGREEMENTS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2)
"""They tell apart every count of up to ten votes, and read well on an edge."""
_GAINS = np.geomspace(0.002, 0.8, 40)
_OFFSETS = np.concatenate([-_GAINS[::-1], [0], _GAINS])
_FEW_OFFSETS = (-0.1, -0.05, -0.02, 0, 0.02, 0.05, 0.1, 0.2)


class Learners(NamedTuple):
    """What fits models to the parts of one table: of its answers, and of its messages if it can."""

    answers: AnswerLearner
    text: TextLearner | None


def candidates(train: OutcomeTable, learners: Learners) -> list[Policy]:
    """The single models come first, in the table's order."""
    cascades, by_text = _cascades(train, learners.answers), _by_text(train, learners.text)
    return [*map(Single, train.tiers), *cascades, *_by_category(train), *by_text]


def mean_by_name(names: Array, values: Array) -> dict[str, float]:
    """Each pulled towards the mean of all. The empty name stands for none."""
    totals: dict[str, list[float]] = {}
    for name, value in zip(names, values.tolist(), strict=True):
        totals.setdefault(name, []).append(value)
    prior = _PRIOR_CASES * float(values.mean())
    return {name: (sum(each) + prior) / (len(each) + _PRIOR_CASES) for name, each in sorted(totals.items()) if name}


def _cascades(train: OutcomeTable, learner: AnswerLearner) -> Iterator[Cascade]:
    # Two thresholds are searched together, so each has fewer levels.
    for length, levels in ((2, 40), (3, 8)):
        for *lower, top in combinations(train.tiers, length):
            plain = [_rungs(train, model, top, levels) for model in lower]
            yield from (Cascade(rungs, top) for rungs in product(*plain))
            learned = [_learned_rungs(train, model, top, learner, is_alone=length == 2) for model in lower]
            # A learned rung has all the signals, so it is paired only with its like, or with a check alone.
            checks = [[Rung(model, True)] * (train.tiers[model].failed is not None) for model in lower]
            ways = product(*([*check, *rungs] for check, rungs in zip(checks, learned, strict=True)))
            yield from (Cascade(rungs, top) for rungs in ways if any(rung.learned for rung in rungs))


def _learned_rungs(train: OutcomeTable, model: str, top: str, learner: AnswerLearner, *, is_alone: bool) -> list[Rung]:
    """If the model has a check, they go by that as well."""
    views, offsets = (learner.views(model), _OFFSETS) if is_alone else (learner.views(model)[-1:], _FEW_OFFSETS)
    gains = [learner.gain(train, model, top, signals) for signals in views]
    checks = (LearnedCheck(gain, round(gain.mean + float(offset), 4)) for gain in gains for offset in offsets)
    return [Rung(model, train.tiers[model].failed is not None, learned=check) for check in checks]


def _rungs(train: OutcomeTable, model: str, top: str, levels: int) -> list[Rung]:
    tier, rungs = train.tiers[model], []
    if tier.score is not None:
        rungs += [Rung(model, below_score=threshold) for threshold in _thresholds(tier.score, levels)]
    if tier.agreement is not None:
        rungs += [Rung(model, below_agreement=least) for least in _AGREEMENTS]
    if tier.answer is not None:
        gains = mean_by_name(tier.answer, train.gain(model, top))
        for least in np.geomspace(0.005, 0.6, levels // 2):
            rungs.append(Rung(model, on_answers=tuple(name for name, gain in gains.items() if gain >= least)))
    if tier.failed is not None:
        rungs = [*(replace(rung, on_failed_check=True) for rung in [Rung(model), *rungs]), *rungs]
    return rungs


def _thresholds(scores: Array, levels: int) -> list[float]:
    """Scores that occur, at even shares of the cases."""
    known = scores[~np.isnan(scores)]
    shares = np.arange(1, levels + 1) / (levels + 1)
    return [float(value) for value in np.quantile(known if len(known) else [0], shares, method="higher")]


def _by_category(train: OutcomeTable) -> Iterator[ByCategory]:
    """At each price for a right answer, each category goes to the model that is the best buy."""
    if train.category is None:
        return
    accuracy = [mean_by_name(train.category, tier.correct) for tier in train.tiers.values()]
    cost = [mean_by_name(train.category, tier.cost) for tier in train.tiers.values()]
    names, default = list(accuracy[0]), train.strongest
    right, spent = (np.array([list(means.values()) for means in each]) for each in (accuracy, cost))
    span = np.ptp([tier.cost.mean() for tier in train.tiers.values()]) or 1
    for gain in np.geomspace(0.002, 4, 60):
        best = np.argmax(right - gain * spent / span, axis=0)
        routes = {
            model: tuple(names[at] for at in np.flatnonzero(best == index)) for index, model in enumerate(train.tiers)
        }
        yield ByCategory({model: each for model, each in routes.items() if each and model != default}, default)


def _by_text(train: OutcomeTable, learner: TextLearner | None) -> Iterator[ByText]:
    if learner is None:
        return
    for low, high in combinations(train.tiers, 2):
        gain = learner.gain(train, low, high)
        yield from (ByText(low, high, gain, round(gain.mean + float(offset), 4)) for offset in _OFFSETS)
