"""Predicts from a case's text how much likelier one model is to be right than another."""

from dataclasses import dataclass

import numpy as np

from tierroute.benchmarks.calibrate.outcomes.table import Array, OutcomeTable
from tierroute.benchmarks.calibrate.policies.tf_idf import fitted_idf, scaled
from tierroute.benchmarks.learn.features import TextFeatures, scoring_model
from tierroute.router.workflow.learned_file import LearnedModel
from tierroute.schemas.errors import InputError

# Ridge's penalty is the noise over the signal, and a text explains perhaps a tenth of who gets it right.
_NOISE_TO_SIGNAL = 10


@dataclass(frozen=True, eq=False)
class GainModel:
    """A linear model of how much likelier one model is to be right than another.

    `scores` has its prediction for every case of the whole table. `mean` is the gain that it was trained on.
    """

    features: TextFeatures
    weights: Array
    intercept: float
    mean: float
    scores: Array

    def learned_model(self) -> LearnedModel:
        return scoring_model(self.features, self.weights, self.intercept)


class TextLearner:
    """Fits gain models to the parts of one table.

    The texts are split once. A model has only the terms, frequencies and outcomes of the cases that it is fitted on.
    """

    def __init__(self, table: OutcomeTable) -> None:
        assert table.text is not None
        texts = list(table.text)
        self._features = TextFeatures.fit(texts)
        if not self._features.vocabulary.terms:
            raise InputError("no two texts share a word")
        self._matrix = self._features.transform(texts)
        self._fits: dict[tuple[bytes, str], tuple[Array, float, Array]] = {}

    def gain(self, train: OutcomeTable, low: str, high: str) -> GainModel:
        # Ridge regression is linear in its target, so one fit for each model serves every pair.
        below, above = self._lead(train, low), self._lead(train, high)
        mean = float(train.gain(low, high).mean())
        return GainModel(self._features, above[0] - below[0], above[1] - below[1], mean, above[2] - below[2])

    def _lead(self, train: OutcomeTable, model: str) -> tuple[Array, float, Array]:
        """The weights, intercept and scores for a model's gain over the cheapest."""
        from sklearn.linear_model import Ridge

        if model == train.cheapest:
            return np.zeros(self._matrix.shape[1]), 0.0, np.zeros(self._matrix.shape[0])
        key = (train.rows.tobytes(), model)
        if key not in self._fits:
            whole = self._matrix
            if len(train) < whole.shape[0]:  # Or else the vocabulary is this very fit's.
                whole = scaled(whole, fitted_idf(whole, train.rows) / self._features.vocabulary.idf)
            matrix = whole[train.rows]
            scale = float(np.square(matrix.data).sum()) / len(train) or 1.0
            ridge = Ridge(alpha=_NOISE_TO_SIGNAL * scale, solver="lsqr", tol=1e-3)
            ridge.fit(matrix, train.gain(train.cheapest, model))
            weights, intercept = ridge.coef_.astype(float), float(ridge.intercept_)
            self._fits[key] = weights, intercept, whole @ weights + intercept
        return self._fits[key]
