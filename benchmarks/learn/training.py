"""Holds messages back, fits a classifier on the rest, and finds on the former from which score it may be sure."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tierroute.benchmarks.learn.examples import Example
from tierroute.benchmarks.learn.fit import Fit
from tierroute.benchmarks.threshold.api import Threshold, cases_needed, likeliest_start, threshold_from
from tierroute.router.workflow.learned_file import LearnedModel
from tierroute.steps.kinds.linear_model import Prediction
from tierroute.steps.values.json_data import digest


class Guessed(NamedTuple):
    """What a model makes of a labelled message, before any threshold. With no score it is never sure."""

    unit: str
    score: float | None
    is_right: bool
    is_candidate: bool


class Trained(NamedTuple):
    """`held_back` is what the model made of the messages that chose its threshold."""

    model: LearnedModel
    guarantee: Threshold
    held_back: list[Guessed]
    fitted_on: int


class Trainer:
    """Trains on one set of messages, for any limit. Limits that hold back the same messages share one fit.

    `reserve` is how many groups a small file holds back, as a multiple of the fewest that could show the limit.
    """

    def __init__(self, examples: Sequence[Example], fit: Callable[[Sequence[Example]], Fit], reserve: int) -> None:
        members = defaultdict(list)
        # A hash decides what is held back, so that neither the labels nor the order of the rows can.
        for example in sorted(examples, key=lambda each: digest(each.text, each.label)):
            members[example.unit].append(example)
        self._groups = [members[unit] for unit in sorted(members, key=digest)]
        self._fit, self._reserve = fit, reserve
        self._latest: tuple[int, Fit, list[Guessed]] | None = None

    @property
    def groups(self) -> int:
        return len(self._groups)

    def held_back(self, groups: int, limit: float) -> int:
        """A quarter of the groups, or up to half where that is too few for the limit."""
        return min(groups // 2, max(groups // 4, self._reserve * cases_needed(limit)))

    def train(self, limit: float) -> Trained:
        held = self.held_back(self.groups, limit)
        fitting = [each for group in self._groups[held:] for each in group]
        if self._latest is None or self._latest[0] != held:
            fit = self._fit(fitting)
            self._latest = held, fit, guesses(fit.model, [each for group in self._groups[:held] for each in group])
        _, fit, guessed = self._latest
        found = threshold_from(
            # The start comes from the fitted messages alone, so the held-back ones are still looked at only once.
            likeliest_start(fit.mistakes, held, limit) if fit.mistakes else None,
            [each.score for each in guessed],
            [each.is_right for each in guessed],
            [each.unit for each in guessed],
            limit,
        )
        # The model is not fitted again on everything: the guarantee is about these very weights.
        return Trained(replace(fit.model, threshold=found.threshold), found, guessed, len(fitting))


def guesses(model: LearnedModel, examples: Sequence[Example]) -> list[Guessed]:
    always_sure, found = replace(model, threshold=-math.inf), []
    for each in examples:
        said = always_sure.predict(each.text)
        assert isinstance(said, Prediction)
        is_right = said.candidates[:1] == [each.label]
        found.append(Guessed(each.unit, said.score if said.sure else None, is_right, each.label in said.candidates))
    return found


def one_of_each_group(guessed: Sequence[Guessed]) -> list[Guessed]:
    """These are independent, however alike the messages of a group are."""
    return [*{each.unit: each for each in guessed}.values()]
