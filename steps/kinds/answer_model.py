"""A linear model of an answer: how much likelier a dearer model is to be right than the one that gave it."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from tierroute.steps.kinds.answer_features import NUMBERS, Answer, NumberKind, TermKind, terms_of
from tierroute.steps.values.json_data import digest

if TYPE_CHECKING:
    from numpy.typing import NDArray

DIGITS = 6
"""A score is rounded, so that the last bits of one machine's arithmetic do not decide a tie with a threshold."""


class TermWeights(NamedTuple):
    """The known terms of one kind, in the order of their hashes."""

    hashes: "NDArray[Any]"
    idf: "NDArray[Any]"
    weights: "NDArray[Any]"

    def total(self, hashes: "NDArray[Any]", counts: "NDArray[Any]") -> float:
        """The weighted sum of an answer's TF-IDF, which has a length of 1."""
        places = self.hashes.searchsorted(hashes)
        is_known = self.hashes.searchsorted(hashes, side="right") > places
        known = places[is_known]
        values = counts[is_known] * self.idf[known]
        return float((values * self.weights[known]).sum() / (math.hypot(*values) or 1))


class NumberWeight(NamedTuple):
    """A value is held within the range that was seen, so that one far outside it cannot outweigh all else."""

    low: float
    high: float
    weight: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AnswerModel:
    """`score_field` is the field of the answer that holds its own score, if the model goes by that."""

    terms: Mapping[TermKind, TermWeights]
    numbers: Mapping[NumberKind, NumberWeight]
    intercept: float
    max_chars: int
    score_field: str | None = None

    @cached_property
    def digest(self) -> str:
        """Changes with anything that can change a score."""
        arrays = {
            kind: [hashlib.sha256(part.astype("<f8").tobytes()).hexdigest() for part in parts]
            for kind, parts in self.terms.items()
        }
        return digest(arrays, dict(self.numbers), self.intercept, self.max_chars, self.score_field)

    def score(self, answer: Answer) -> float | None:
        """`None` if the answer lacks a number that the model goes by."""
        total = self.intercept
        for name, (low, high, weight) in self.numbers.items():
            if math.isnan(value := NUMBERS[name](answer)):
                return None
            total += weight * min(max(value, low), high)
        total += sum(known.total(*terms_of(answer, kind, self.max_chars)) for kind, known in self.terms.items())
        return round(total, DIGITS)
