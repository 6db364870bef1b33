"""Fits the classifier that reads embeddings: kernel ridge regression on one-hot labels.

The kernel is a weighted sum of a Gaussian on the embeddings and the cosine of the TF-IDF features. The second is
linear, so its share of the fit becomes the weights of an ordinary `LearnedModel`.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from tierroute.benchmarks.learn.examples import Example
from tierroute.benchmarks.learn.features import MAX_TERMS
from tierroute.benchmarks.learn.fit import CANDIDATES, Fit, labels_of, shared_features
from tierroute.router.workflow.learned_file import LearnedModel
from tierroute.schemas.errors import InputError
from tierroute.steps.kinds.embeddings import SIGNALS, Embeddings, Encoder, centred, kernel, signals

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

Floats = NDArray[np.float32]

MAX_KEPT = 8_000
"""The messages that a model keeps. The exact fit takes their cube in time, and their square in memory."""
_MAX_NUMBERS = 20_000_000
"""So that the file stays within its limit, however many labels there are and however long the vectors."""
_PENALTY = 0.15
_EMBEDDING_SHARE = 0.75
_TERM_SHARE = 0.25 / 3
"""Each of the three kinds of term has a length of 1."""
_GAMMA = 1.4
_JITTER = 0.01
"""Keeps the weights of near copies small enough for half precision."""
_BLOCK = 1_000
_MIN_MISTAKES = 20
_LABEL_SCALE = 0.15
"""A label has few mistakes to learn from, so its offset is held back more than the other weights."""


class CachedEncoder:
    """Embeds each text once, on all cores, however many times it is fitted and measured."""

    def __init__(self, encoder: Encoder, texts: Iterable[str]) -> None:
        self.digest = encoder.digest
        distinct = [*dict.fromkeys(texts)]
        self._vectors: dict[str, Floats] = {}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for start in range(0, len(distinct), _BLOCK):  # In blocks, so that an interrupt is soon heeded.
                block = distinct[start : start + _BLOCK]
                self._vectors.update(zip(block, pool.map(encoder.embed, block), strict=True))
        if len({len(vector) for vector in self._vectors.values()}) > 1:
            raise InputError("the embedding model's first output changes its size with the text, so it is no embedding")

    def embed(self, text: str) -> Floats:
        return self._vectors[text]


class _Rows(NamedTuple):
    """Messages as numbers."""

    vectors: Floats
    terms: "csr_matrix"
    labels: NDArray[np.intp]


def fit_with_embeddings(examples: Sequence[Example], encoder: Encoder) -> Fit:
    labels = labels_of(examples)
    numbers = {label: number for number, label in enumerate(labels)}
    per_message = len(encoder.embed(examples[0].text)) + len(labels)
    kept, others = _kept_and_others(examples, min(MAX_KEPT, _MAX_NUMBERS * 3 // 5 // per_message))
    max_terms = min(MAX_TERMS, (_MAX_NUMBERS - len(kept) * per_message) // len(labels))
    features = shared_features([each.text for each in kept], max_terms)
    centre = _halved(np.mean([encoder.embed(each.text) for each in kept], axis=0, dtype=float))

    def rows_of(some: Sequence[Example]) -> _Rows:
        return _Rows(
            _halved(centred(np.array([encoder.embed(each.text) for each in some]), centre)),
            features.transform(each.text for each in some).astype(np.float32),
            np.array([numbers[each.label] for each in some]),
        )

    basis = _Basis(rows_of(kept), len(labels))
    weights, left_out = basis.exact_fit(groups := _positions_by_unit(kept))
    found = basis.signals_of(left_out, groups)
    signal_weights, label_offsets, log_odds = _fit_confidence(*found, basis.rows.labels, len(labels))
    if others:
        blocks = (others[start : start + _BLOCK] for start in range(0, len(others), _BLOCK))
        weights = basis.fit_with(map(rows_of, blocks))
    model = LearnedModel(
        vocabulary=features.vocabulary,
        weights=_halved(_TERM_SHARE * (basis.rows.terms.T @ weights)),
        intercepts=(0.0,) * len(labels),
        labels=tuple(labels),
        candidates=CANDIDATES,
        embeddings=Embeddings(
            encoder=encoder,
            centre=centre,
            vectors=basis.rows.vectors,
            vector_labels=basis.rows.labels,
            weights=_halved(_EMBEDDING_SHARE * weights),
            gamma=_GAMMA,
            signal_weights=signal_weights,
            label_offsets=label_offsets,
        ),
    )
    ranked = sorted((group[0] for group in groups), key=lambda at: -log_odds[at])
    return Fit(model, (found[0] != basis.rows.labels)[ranked].tolist())


class _Basis:
    """The kept messages, in whose span the fit lies."""

    def __init__(self, rows: _Rows, labels: int) -> None:
        self.rows, self._one_hot, self._by_term = rows, np.eye(labels, dtype=np.float32), rows.terms.T.tocsr()

    def exact_fit(self, groups: Sequence[list[int]]) -> tuple[Floats, Floats]:
        """The weights, and each message's outputs had its group been left out, which the inverse gives for free."""
        matrix = self._own_kernel()
        matrix[np.diag_indices_from(matrix)] += _PENALTY
        # It is symmetric, and LAPACK works in place only on the transpose's layout.
        inverse = linalg.inv(matrix.T, overwrite_a=True, check_finite=False)
        left_out = self._one_hot[self.rows.labels]
        weights = inverse @ left_out
        for group in groups:
            left_out[group] -= np.linalg.solve(inverse[np.ix_(group, group)], weights[group])
        return weights, left_out

    def fit_with(self, others: Iterable[_Rows]) -> Floats:
        """The weights that fit more messages too (the Nyström method). They cost linear time, and no more memory."""
        own = self._own_kernel()
        normal, right = np.multiply(own.T, _PENALTY, dtype=float), np.zeros((len(own), len(self._one_hot)))
        normal[np.diag_indices_from(normal)] += _JITTER
        starts = range(0, len(own), _BLOCK)
        first = ((own[at : at + _BLOCK], self.rows.labels[at : at + _BLOCK]) for at in starts)
        for blocks in (first, ((self._kernel(rows), rows.labels) for rows in others)):
            for block, labels in blocks:
                normal = linalg.blas.dsyrk(1.0, block.T.astype(float), 1.0, normal, overwrite_c=True)
                right += block.T.astype(float) @ self._one_hot[labels]
        factor = linalg.cho_factor(normal, overwrite_a=True, check_finite=False)
        return np.asarray(linalg.cho_solve(factor, right, check_finite=False), np.float32)

    def signals_of(self, left_out: Floats, groups: Sequence[list[int]]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The best label and the signals of each message, as they would be for a new one."""
        vectors, group_of = self.rows.vectors, {at: group for group in groups for at in group}
        best, found = np.empty(len(vectors), np.intp), np.empty((len(vectors), SIGNALS))
        for start in range(0, len(vectors), _BLOCK):
            for at, near in enumerate(kernel(vectors[start : start + _BLOCK] @ vectors.T, _GAMMA), start):
                near[group_of[at]] = 0
                best[at], found[at] = signals(left_out[at], near, self.rows.labels)
        return best, found

    def _own_kernel(self) -> Floats:
        matrix = np.empty((len(self.rows.labels),) * 2, np.float32)
        for start in range(0, len(matrix), _BLOCK):
            at = slice(start, start + _BLOCK)
            matrix[at] = self._kernel(_Rows(self.rows.vectors[at], self.rows.terms[at], self.rows.labels[at]))
        return matrix

    def _kernel(self, rows: _Rows) -> Floats:
        near = kernel(rows.vectors @ self.rows.vectors.T, _GAMMA)
        return np.asarray(_EMBEDDING_SHARE * near + _TERM_SHARE * (rows.terms @ self._by_term).toarray())


def _fit_confidence(
    best: NDArray[np.intp], found: NDArray[np.float64], true: NDArray[np.intp], labels: int
) -> tuple[tuple[float, ...], tuple[float, ...], NDArray[np.float64]]:
    """The weights and offsets of a logistic model of whether the best label is right, and each message's log-odds."""
    from sklearn.linear_model import LogisticRegression

    is_right = best == true
    if min(is_right.sum(), (~is_right).sum()) < _MIN_MISTAKES:
        weights, offsets = np.array([5.0, -5.0, 0, 0, 0]), np.zeros(labels)  # The best label's lead decides alone.
    else:
        inputs = np.hstack([found, _LABEL_SCALE * np.eye(labels)[best]])
        fitted = LogisticRegression(C=10, max_iter=1_000).fit(inputs, is_right)
        weights, offsets = fitted.coef_[0, :SIGNALS], _LABEL_SCALE * fitted.coef_[0, SIGNALS:] + fitted.intercept_
    return tuple(weights.round(4).tolist()), tuple(offsets.round(4).tolist()), found @ weights + offsets[best]


def _kept_and_others(examples: Sequence[Example], count: int) -> tuple[list[Example], list[Example]]:
    """One of each label comes first, and then one of each group in turn. The examples' own order is a hash's."""
    labels, units, places = set[str](), Counter[str](), []
    for each in examples:
        places.append((each.label in labels, units[each.unit]))
        labels.add(each.label)
        units[each.unit] += 1
    ordered = [examples[at] for at in sorted(range(len(examples)), key=places.__getitem__)]
    return ordered[:count], ordered[count:]


def _positions_by_unit(examples: Sequence[Example]) -> list[list[int]]:
    positions = defaultdict(list)
    for at, each in enumerate(examples):
        positions[each.unit].append(at)
    return [*positions.values()]


def _halved(array: NDArray[np.floating]) -> Floats:
    """Rounded as the file will hold it, so that what is calibrated is what is saved."""
    return np.ascontiguousarray(array.astype(np.float16), dtype=np.float32)
