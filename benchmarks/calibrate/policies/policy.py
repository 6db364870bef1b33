"""The ways to route, and what each would have done with the cases of a table."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tierroute.benchmarks.calibrate.outcomes.table import Array, OutcomeTable
from tierroute.benchmarks.calibrate.policies.answer_learner import AnswerGain
from tierroute.benchmarks.calibrate.policies.text_model import GainModel
from tierroute.benchmarks.calibrate.report import PolicyKind

_READS = {"output": "its answer's text", "score": "its score", "agreement": "its agreement", "text": "the message"}


class PolicyOutcomes(NamedTuple):
    """Whether a policy was right on each case, and what each cost."""

    correct: Array
    cost: Array


@dataclass(frozen=True)
class Single:
    """The policy that sends every case to one model."""

    kind: ClassVar[PolicyKind] = "single"

    model: str

    @property
    def models(self) -> tuple[str, ...]:
        return (self.model,)

    @property
    def family(self) -> Hashable:
        """The same for policies that differ only in where they draw the line."""
        return self.model

    def apply(self, table: OutcomeTable) -> PolicyOutcomes:
        return PolicyOutcomes(table.tiers[self.model].correct, table.tiers[self.model].cost)

    def __str__(self) -> str:
        return f"{self.model} alone"


class LearnedCheck(NamedTuple):
    """It rejects an answer from which a gain of `threshold` or more is predicted."""

    gain: AnswerGain
    threshold: float

    def __str__(self) -> str:
        *others, last = (_READS[signal] for signal in self.gain.signals)
        subject = f"{', '.join(others)} and {last} predict" if others else f"{last} predicts"
        return f"{subject} a gain of {self.threshold:g} or more"


@dataclass(frozen=True)
class Rung:
    """A model of a cascade, and what sends a case up from it. As on an edge, a missing value matches nothing."""

    model: str
    on_failed_check: bool = False
    below_score: float | None = None
    on_answers: tuple[str, ...] = ()
    below_agreement: float | None = None
    learned: LearnedCheck | None = None

    def moves_up(self, table: OutcomeTable) -> Array:
        tier, up = table.tiers[self.model], np.zeros(len(table), dtype=bool)
        if self.on_failed_check and tier.failed is not None:
            up |= tier.failed
        if self.below_score is not None and tier.score is not None:
            up |= tier.score < self.below_score
        if self.below_agreement is not None and tier.agreement is not None:
            up |= tier.agreement < self.below_agreement
        if self.on_answers and tier.answer is not None:
            up |= among(tier.answer, self.on_answers)
        if self.learned:
            up |= self.learned.gain.scores[table.rows] >= self.learned.threshold
        return up

    @property
    def family(self) -> Hashable:
        tests = (self.on_failed_check, bool(self.on_answers), self.below_score is None, self.below_agreement is None)
        return self.model, tests, self.learned and self.learned.gain.signals

    @property
    def condition(self) -> str:
        parts = ["its check fails"] if self.on_failed_check else []
        parts += [] if self.below_score is None else [f"its score is under {self.below_score:g}"]
        parts += [] if self.below_agreement is None else [f"its agreement is under {self.below_agreement:.3g}"]
        parts += [f"it answers {_listed(self.on_answers)}"] if self.on_answers else []
        parts += [str(self.learned)] if self.learned else []
        return " or ".join(parts) or "never"


@dataclass(frozen=True)
class Cascade:
    """The policy that tries each rung's model in turn, and `top` if every rung sends the case up."""

    kind: ClassVar[PolicyKind] = "cascade"

    rungs: tuple[Rung, ...]
    top: str

    @property
    def models(self) -> tuple[str, ...]:
        return (*(rung.model for rung in self.rungs), self.top)

    @property
    def family(self) -> Hashable:
        return (*(rung.family for rung in self.rungs), self.top)

    def apply(self, table: OutcomeTable) -> PolicyOutcomes:
        correct, cost = Single(self.top).apply(table)
        for rung in reversed(self.rungs):
            tier = table.tiers[rung.model]
            up = rung.moves_up(table)
            correct, cost = np.where(up, correct, tier.correct), tier.cost + up * cost
        return PolicyOutcomes(correct, cost)

    def __str__(self) -> str:
        moves = (f"{above} if {rung.condition}" for rung, above in zip(self.rungs, self.models[1:], strict=True))
        return ", then ".join([self.models[0], *moves])


@dataclass(frozen=True)
class ByCategory:
    """The policy that picks a model by the case's category.

    `routes` has the categories of each model but the `default`, which also gets those never seen.
    """

    kind: ClassVar[PolicyKind] = "category"

    routes: Mapping[str, tuple[str, ...]]
    default: str

    @property
    def models(self) -> tuple[str, ...]:
        return (*self.routes, self.default)

    @property
    def family(self) -> Hashable:
        return (self.kind,)

    def apply(self, table: OutcomeTable) -> PolicyOutcomes:
        assert table.category is not None
        outcomes = Single(self.default).apply(table)
        for model, categories in self.routes.items():
            outcomes = _either(among(table.category, categories), Single(model).apply(table), outcomes)
        return outcomes

    def __str__(self) -> str:
        routes = (f"{model} for {_listed(categories)}" for model, categories in self.routes.items())
        return "; ".join([*routes, f"{self.default} for any other category"])


@dataclass(frozen=True)
class ByText:
    """The policy that picks `high` where the text predicts a gain of `threshold` or more, and else `low`."""

    kind: ClassVar[PolicyKind] = "text"

    low: str
    high: str
    gain: GainModel
    threshold: float

    @property
    def models(self) -> tuple[str, ...]:
        return (self.low, self.high)

    @property
    def family(self) -> Hashable:
        return (self.kind, *self.models)

    def apply(self, table: OutcomeTable) -> PolicyOutcomes:
        up = self.gain.scores[table.rows] >= self.threshold
        return _either(up, Single(self.high).apply(table), Single(self.low).apply(table))

    def __str__(self) -> str:
        return f"{self.high} if the text predicts a gain of {self.threshold:g} or more from it, else {self.low}"


Policy = Single | Cascade | ByCategory | ByText


def among(values: Array, wanted: tuple[str, ...]) -> Array:
    """`np.isin` compares text pair by pair."""
    return np.fromiter(map(frozenset(wanted).__contains__, values), dtype=bool, count=len(values))


def _either(where: Array, then: PolicyOutcomes, otherwise: PolicyOutcomes) -> PolicyOutcomes:
    return PolicyOutcomes(np.where(where, then.correct, otherwise.correct), np.where(where, then.cost, otherwise.cost))


def _listed(names: tuple[str, ...]) -> str:
    return ", ".join(map(repr, names))
