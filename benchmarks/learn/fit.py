"""Fits the linear classifier, which reads only the terms of a text."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

from tierroute.benchmarks.learn.examples import Example
from tierroute.benchmarks.learn.features import MAX_TERMS, TextFeatures
from tierroute.router.workflow.learned_file import LearnedModel
from tierroute.schemas.errors import InputError, TierrouteError
from tierroute.steps.kinds.text_features import NEAR

MAX_LABELS = 1_000
CANDIDATES = 3
_MAX_WEIGHTS = 12_000_000
"""So that the file stays well within its limit, however many labels there are."""
_NEAR_SCALE = 0.7
"""Pairs of nearby stems are many and rare, so they are held back more than other terms."""


class Fit(NamedTuple):
    """A classifier with no threshold yet, which is never sure.

    `mistakes` says which of the fitted messages it gets wrong when each is left out, from the surest to the least sure.
    It is empty where that would be costly to know.
    """

    model: LearnedModel
    mistakes: Sequence[bool] = ()


def require_scikit_learn() -> None:
    if find_spec("sklearn") is None:
        raise TierrouteError("learning needs scikit-learn: pip install 'tierroute[learn]'")


def fit_classifier(examples: Sequence[Example]) -> Fit:
    import numpy as np
    from sklearn.svm import LinearSVC

    texts = [each.text for each in examples]
    numbers = {label: number for number, label in enumerate(labels_of(examples))}
    features = shared_features(texts, min(MAX_TERMS, _MAX_WEIGHTS // len(numbers)))
    scales = np.array([_NEAR_SCALE if term.startswith(NEAR) else 1 for term in features.vocabulary.terms])
    with warnings.catch_warnings():
        # A fit that has not quite converged is calibrated as it is, so the guarantee stands.
        warnings.filterwarnings("ignore", "Liblinear failed to converge|The number of unique classes")
        # This loss trains the lead of the best label over the next, which is the score that gets a threshold.
        fitted = LinearSVC(C=0.4, multi_class="crammer_singer", tol=0.1, dual=True, random_state=0).fit(
            features.transform(texts).multiply(scales).tocsr(), [numbers[each.label] for each in examples]
        )
    weights, intercepts = (fitted.coef_ * scales).T, fitted.intercept_
    if len(numbers) == 2:  # scikit-learn then gives only the second label's side.
        weights, intercepts = np.hstack([-weights, weights]), np.hstack([-intercepts, intercepts])
    model = LearnedModel(
        vocabulary=features.vocabulary,
        # Rounded now, so that what is calibrated is what is saved.
        weights=np.ascontiguousarray(weights.astype(np.float16), dtype=np.float32),
        intercepts=tuple(intercepts.tolist()),
        labels=tuple(numbers),
        candidates=CANDIDATES,
    )
    return Fit(model)


def shared_features(texts: Sequence[str], max_terms: int) -> TextFeatures:
    features = TextFeatures.fit(texts, pieces=True, max_terms=max_terms)
    if not features.vocabulary.terms:
        raise InputError("the messages have nothing in common to learn from; give more of them")
    return features


def labels_of(examples: Sequence[Example]) -> list[str]:
    labels = sorted({each.label for each in examples})
    if len(labels) < 2:
        raise InputError(
            f"a classifier needs two labels or more, and the {len(examples):,} messages that are left to fit it "
            f"all have the label {labels[0]!r:.40}"
        )
    if len(labels) > MAX_LABELS:
        raise InputError(f"there are {len(labels):,} labels, and the limit is {MAX_LABELS:,}; is the column right?")
    return labels
