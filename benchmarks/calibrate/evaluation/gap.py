"""RouteLLM's measures of a router between the cheapest model and the strongest: APGR and CPT."""

from collections import Counter

import numpy as np

from tierroute.benchmarks.calibrate.evaluation.folds import Folds
from tierroute.benchmarks.calibrate.outcomes.table import Array, OutcomeTable
from tierroute.benchmarks.calibrate.policies.search import Learners, mean_by_name
from tierroute.benchmarks.calibrate.report import GapRecovery

_RESAMPLES = 400
_LEAD_TO_COMBINE = 0.01
"""In APGR. Where one signal says it all, the combination is that signal with noise, and leads it as often as not."""


class GapMeasurer:
    """Measures how much of the gap between the cheapest model and the strongest each signal recovers.

    A signal ranks the cases, and the strong model gets those at the top. Tied cases are taken at random.
    """

    def __init__(self, folds: Folds, learners: Learners) -> None:
        self._folds, self._learners, table = folds, learners, folds.table
        self._weak, self._strong = table.cheapest, table.strongest
        self._gain = table.gain(self._weak, self._strong)
        self._signals = list(self._priorities(table, table)) if self._gain.sum() > 0 else []

    def measure(self) -> tuple[GapRecovery | None, list[GapRecovery]]:
        """Held out: for the signal that each fold's training cases favour, and for each signal alone."""
        if not self._signals:
            return None, []
        alone = {signal: self._recovery(signal, each) for signal, each in self._held_out(self._folds).items()}
        ranks, picked = np.zeros(len(self._gain)), Counter[str]()
        for rest, test, held in self._folds:
            inner, gain = self._held_out(rest), self._gain[rest.table.rows]
            areas = {signal: _area(*_curve(each, gain)) for signal, each in inner.items()}
            best = max(
                areas, key=lambda signal: areas[signal] - (signal == "combined") * _LEAD_TO_COMBINE * gain.mean()
            )
            picked[best] += 1
            # Signals have scales of their own, so a case goes by where it would stand among the training cases.
            ranks[held] = _standing(self._priorities(rest.table, test)[best], inner[best])
        [(usual, _)] = picked.most_common(1)
        return alone[usual] if len(picked) == 1 else self._recovery(usual, ranks), list(alone.values())

    def _held_out(self, folds: Folds) -> dict[str, Array]:
        priorities = {signal: np.zeros(len(folds.table)) for signal in self._signals}
        for rest, test, held in folds:
            for signal, each in self._priorities(rest.table, test).items():
                priorities[signal][held] = each
        return priorities

    def _priorities(self, train: OutcomeTable, test: OutcomeTable) -> dict[str, Array]:
        """What is learned is centred, or a fold would rank low just because its own gains were not trained on."""
        gain, weak, found = self._gain[train.rows], test.tiers[self._weak], {}
        if weak.failed is not None:
            found["check"] = weak.failed.astype(float)
        if weak.score is not None:
            found["score"] = np.nan_to_num(-weak.score, nan=-np.inf)
        if weak.agreement is not None:
            found["agreement"] = np.nan_to_num(-weak.agreement, nan=-np.inf)
        named = {"answer": (train.tiers[self._weak].answer, weak.answer), "category": (train.category, test.category)}
        for signal, (seen, names) in named.items():
            if seen is not None and names is not None:
                means = mean_by_name(seen, gain - gain.mean())
                found[signal] = np.array([means.get(name, 0) for name in names])
        if self._learners.text:
            model = self._learners.text.gain(train, self._weak, self._strong)
            found["text"] = model.scores[test.rows] - model.mean
        return found | self._learned_from_answers(train, test)

    def _learned_from_answers(self, train: OutcomeTable, test: OutcomeTable) -> dict[str, Array]:
        """`combined` has all that is learned from, and puts the answers that failed their check first."""
        learner, failed, found = self._learners.answers, test.tiers[self._weak].failed, {}
        for signals in learner.views(self._weak):
            gain = learner.gain(train, self._weak, self._strong, signals)
            priority = np.nan_to_num(gain.scores[test.rows] - gain.mean, nan=-np.inf)
            if signals == ("output",):
                found["output"] = priority
            if failed is not None or len(signals) > 1:
                found["combined"] = priority if failed is None else np.where(failed, np.inf, priority)
        return found

    def _recovery(self, signal: str, priority: Array) -> GapRecovery:
        share, gained = _curve(priority, self._gain)
        return GapRecovery(
            signal=signal,
            weak=self._weak,
            strong=self._strong,
            apgr=_area(share, gained) / gained[-1],
            interval=self._interval(priority),
            cpt_50=_share_to_recover(share, gained, 0.5),
            cpt_80=_share_to_recover(share, gained, 0.8),
        )

    def _interval(self, priority: Array) -> tuple[float, float] | None:
        """A bootstrap over groups. `None` if the gap itself is in doubt, since APGR divides by it."""
        group, random = self._folds.table.group, np.random.default_rng(0)
        units, level, found = group.max() + 1, _levels(priority), []
        for _ in range(_RESAMPLES):
            weights = np.bincount(random.integers(units, size=units), minlength=units)[group]
            share, gained = _weighted_curve(level, self._gain, weights)
            if gained[-1] > 0:
                found.append(_area(share, gained) / gained[-1])
        if len(found) < 0.975 * _RESAMPLES:
            return None
        low, high = np.quantile(found, [0.025, 0.975])
        return float(low), float(high)


def _standing(values: Array, among: Array) -> Array:
    """From 0 to 1. A value that ties with many, as a check's does, stands in the middle of them."""
    ordered = np.sort(among)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / (2 * len(ordered))


def _levels(priority: Array) -> Array:
    return np.unique(-priority, return_inverse=True)[1]


def _curve(priority: Array, gain: Array) -> tuple[Array, Array]:
    """The share of strong calls, and the accuracy gained over the weak model, from none to all."""
    return _weighted_curve(_levels(priority), gain, np.ones(len(gain)))


def _weighted_curve(level: Array, gain: Array, weights: Array) -> tuple[Array, Array]:
    calls, gains = (np.append(0, np.bincount(level, weights=each).cumsum()) for each in (weights, weights * gain))
    return calls / calls[-1], gains / calls[-1]


def _area(share: Array, gained: Array) -> float:
    return float(np.diff(share) @ (gained[1:] + gained[:-1]) / 2)


def _share_to_recover(share: Array, gained: Array, part: float) -> float:
    wanted = part * gained[-1]
    first = int(np.argmax(gained >= wanted))
    return float(np.interp(wanted, gained[first - 1 : first + 1], share[first - 1 : first + 1]))
