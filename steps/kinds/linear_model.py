"""A linear model of a text: a classifier, or a single score."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel, ConfigDict

from tierroute.schemas.errors import InputError
from tierroute.steps.kinds.answer_model import AnswerModel
from tierroute.steps.kinds.embeddings import Embeddings
from tierroute.steps.kinds.text_features import Vocabulary

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class Score(BaseModel):
    """What a scoring model makes of a message."""

    model_config = ConfigDict(frozen=True)

    score: float


class Prediction(Score):
    """What a classifier makes of a message. Unless it is `sure` there is no `label`, so none can be used by mistake.

    `candidates` are its likeliest labels, sure or not, with the best first.
    """

    label: str | None
    sure: bool
    candidates: list[str] = []


class _Guess(NamedTuple):
    """A classifier's best label, before any threshold."""

    label: str
    score: float
    candidates: list[str]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LinearModel:
    """`weights` has a row for each term, and a column for each label. A scoring model has one column and no labels.

    A classifier is sure from a score of `threshold` upwards, and never if there is none. It names up to `candidates`
    labels in a prediction. What `embeddings` makes of a text is added to what the terms give.

    One with `answers` scores another step's answer with that, and has no terms of its own.
    """

    vocabulary: Vocabulary
    weights: "NDArray[np.floating]"
    intercepts: tuple[float, ...]
    labels: tuple[str, ...] = ()
    threshold: float | None = None
    candidates: int = 0
    embeddings: Embeddings | None = None
    answers: AnswerModel | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.digest}: {len(self.labels)} labels, {len(self.weights):,} terms>"

    @cached_property
    def digest(self) -> str:
        """Changes with anything that can change a prediction."""
        known = self.vocabulary
        parts = [known.terms, known.idf, known.max_chars, self.intercepts, self.labels, self.threshold]
        if self.candidates or self.embeddings:  # A model with neither keeps the digest that its file has.
            parts += [self.candidates, self.embeddings and self.embeddings.digest]
        if self.answers:
            parts.append(self.answers.digest)
        return hashlib.sha256(json.dumps(parts).encode() + self.weights.astype("<f8").tobytes()).hexdigest()[:24]

    def score(self, text: str) -> float:
        """For a classifier, how sure it is of its best label. That is no probability."""
        if self.answers:
            raise InputError("this model scores answers, and not messages; use it in a `Learned` step with `reject_at`")
        if self.labels:
            return self.guess(text)[1]
        return float(self._outputs(*self.vocabulary.features(text))[0])

    def guess(self, text: str) -> tuple[str, float]:
        """A classifier's best label, sure or not, and its score, which is 0 for a text with no known term."""
        return self._guess(text)[:2]

    def predict(self, text: str) -> Score:
        """What a `Learned` step gives: a `Prediction` if this is a classifier."""
        if not self.labels:
            return Score(score=self.score(text))
        label, score, candidates = self._guess(text)
        sure = self._is_sure(score)
        return Prediction(label=label if sure else None, score=score, sure=sure, candidates=candidates)

    def answer(self, text: str) -> str | None:
        """A classifier's label, if it is sure."""
        label, score = self.guess(text)
        return label if self._is_sure(score) else None

    def _guess(self, text: str) -> _Guess:
        """What `guess` gives, and the candidates. A text with no known term has none."""
        if not self.labels:
            raise InputError("this model gives a score, and has no labels")
        columns, values = self.vocabulary.features(text)
        outputs, score = self._outputs(columns, values), None
        if self.embeddings:
            outputs, score = self.embeddings.rate(text, outputs)
        ranked = outputs.argsort(kind="stable")[::-1]
        if not columns:
            return _Guess(self.labels[ranked[0]], 0.0, [])
        if score is None:
            score = float(outputs[ranked[0]] - outputs[ranked[1]])
        # Rounded, so that the last bits of one machine's arithmetic do not decide a tie with the threshold.
        return _Guess(self.labels[ranked[0]], round(score, 6), [self.labels[at] for at in ranked[: self.candidates]])

    def _is_sure(self, score: float) -> bool:
        return self.threshold is not None and score > 0 and score >= self.threshold

    def _outputs(self, columns: list[int], values: list[float]) -> "NDArray[np.float64]":
        import numpy as np

        # Unlike `@`, einsum starts no threads, which would cost more than this small product.
        sums = np.einsum("i,ij->j", np.array(values, dtype=float), self.weights.take(columns, axis=0))
        return np.asarray(sums + self.intercepts)
