"""Predicts from a model's answer, and all else that is known by then, what a dearer model would gain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tierroute.benchmarks.calibrate.outcomes.table import Array, OutcomeTable
from tierroute.benchmarks.calibrate.policies.tf_idf import fitted_idf, scaled
from tierroute.router.workflow.learned_file import LearnedModel
from tierroute.steps.kinds.answer_features import BITS, NUMBERS, Answer, NumberKind, TermKind, terms_of
from tierroute.steps.kinds.answer_model import DIGITS, AnswerModel, NumberWeight, TermWeights
from tierroute.steps.kinds.text_features import Vocabulary

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

Signals = tuple[str, ...]

_PENALTY = 5
_TERMS: dict[str, dict[TermKind, float]] = {"output": {"output": 1, "shape": 1}, "text": {"text": 0.7}}
"""The terms of each signal, with their scales. A message says less than an answer, so it is held back more."""
_NUMBERS: dict[str, tuple[NumberKind, ...]] = {
    "output": ("output_length", "text_length"),
    "text": ("text_length",),
    "score": ("score",),
    "agreement": ("agreement",),
}
_LEAST_CHARS, _MOST_CHARS, _CHARS_IN_ALL = 250, 2_000, 5_000_000
"""A large table has less of each long answer read, which bounds the time and memory."""


@dataclass(frozen=True, eq=False)
class AnswerGain:
    """What a fitted model predicts for every case of the whole table, or NaN where one of its `signals` is missing.

    `mean` is the gain that it was trained on. Few of a search's models are ever needed, so `refit` makes it again.
    """

    signals: Signals
    mean: float
    scores: Array
    refit: Callable[[], AnswerModel]

    def learned_model(self, score_field: str | None) -> LearnedModel:
        answers = replace(self.refit(), score_field=score_field)
        no_terms = Vocabulary([], [], answers.max_chars)
        return LearnedModel(vocabulary=no_terms, weights=np.zeros((0, 1)), intercepts=(0.0,), answers=answers)


class _Counts(NamedTuple):
    """A row for each case, and a column for each of the `hashes`."""

    hashes: Array
    matrix: "csr_matrix"


class AnswerLearner:
    """Fits ridge regressions to the parts of one table. Each sees only its own part, for its features too."""

    def __init__(self, table: OutcomeTable) -> None:
        self._table = table
        self._answers = {model: _answers(table, model) for model in list(table.tiers)[:-1]}
        self._max_chars = {model: _max_chars(answers) for model, answers in self._answers.items()}
        self._counts: dict[tuple[str, TermKind], _Counts] = {}
        self._values: dict[tuple[str, NumberKind], Array] = {}
        self._gains: dict[tuple[bytes, str, str, Signals], AnswerGain] = {}

    def views(self, model: str) -> list[Signals]:
        """The sets of signals worth fitting: the answer's text alone, and all together. One number needs no fit."""
        tier = self._table.tiers[model]
        columns = {"output": tier.output, "score": tier.score, "agreement": tier.agreement, "text": self._table.text}
        known = tuple(signal for signal, column in columns.items() if column is not None)
        is_combined = len(known) > 1 or (known == ("text",) and tier.failed is not None)
        return [("output",)] * ("output" in known) + [known] * is_combined

    def gain(self, train: OutcomeTable, low: str, high: str, signals: Signals) -> AnswerGain:
        key = (train.rows.tobytes(), low, high, signals)
        if key not in self._gains:
            rows = self._training_rows(train, low, signals)
            mean = float(self._table.gain(low, high)[rows].mean()) if len(rows) else 0.0
            scores = np.where(self._has_all(low, signals), self._fit(rows, low, high, signals)[1], np.nan)
            self._gains[key] = AnswerGain(signals, mean, scores, partial(self._model, rows, low, high, signals))
        return self._gains[key]

    def _has_all(self, model: str, signals: Signals) -> Array:
        tier, has = self._table.tiers[model], np.ones(len(self._table), dtype=bool)
        for signal in {"score", "agreement"}.intersection(signals):
            has &= ~np.isnan(getattr(tier, signal))
        return has if tier.output is None else has & np.array([output is not None for output in tier.output])

    def _training_rows(self, train: OutcomeTable, model: str, signals: Signals) -> Array:
        """An answer that fails its check moves up whatever its score, so it has nothing to teach."""
        failed, usable = train.tiers[model].failed, self._has_all(model, signals)[train.rows]
        return np.asarray(train.rows[usable if failed is None else usable & ~failed])

    def _model(self, rows: Array, low: str, high: str, signals: Signals) -> AnswerModel:
        return self._fit(rows, low, high, signals)[0]

    def _fit(self, rows: Array, low: str, high: str, signals: Signals) -> tuple[AnswerModel, Array]:
        """The model, and its score for every case."""
        scales = {kind: scale for signal in signals for kind, scale in _TERMS.get(signal, {}).items()}
        if not len(rows):
            return AnswerModel(terms={}, numbers={}, intercept=0.0, max_chars=_MOST_CHARS), np.zeros(len(self._table))
        counts = {kind: self._counted(low, kind) for kind in scales}
        idf = {kind: _as_saved(fitted_idf(each.matrix, rows)) for kind, each in counts.items()}
        tf_idf = {kind: scaled(each.matrix, idf[kind]) for kind, each in counts.items()}
        numbers = self._numbers(low, signals, rows)
        values = np.column_stack([np.ones(len(self._table)), *numbers.values()])
        on_terms, on_values = _ridge(
            [tf_idf[kind][rows] * scale for kind, scale in scales.items()],
            values[rows],
            self._table.gain(low, high)[rows],
        )
        weights = {kind: _as_saved(each * scales[kind]) for kind, each in zip(scales, on_terms, strict=True)}
        model = AnswerModel(
            terms={
                kind: TermWeights(*(part[idf[kind] > 0] for part in (counts[kind].hashes, idf[kind], weights[kind])))
                for kind in scales
            },
            numbers={
                name: NumberWeight(float(column[rows].min()), float(column[rows].max()), float(weight))
                for (name, column), weight in zip(numbers.items(), on_values[1:], strict=True)
            },
            intercept=float(on_values[0]),
            max_chars=self._max_chars[low],
        )
        return model, np.round(values @ on_values + sum(tf_idf[kind] @ weights[kind] for kind in scales), DIGITS)

    def _numbers(self, model: str, signals: Signals, rows: Array) -> dict[NumberKind, Array]:
        """Each is held within what those rows have, less the hundredth at either end."""
        names = [name for signal in signals for name in _NUMBERS[signal]]
        found = {}
        for name in (name for name in names if name != "text_length" or self._table.text is not None):
            if (model, name) not in self._values:
                self._values[model, name] = np.array([NUMBERS[name](answer) for answer in self._answers[model]])
            column = self._values[model, name]
            found[name] = column.clip(*np.quantile(column[rows], [0.01, 0.99]))
        return found

    def _counted(self, model: str, kind: TermKind) -> _Counts:
        if (model, kind) not in self._counts:
            self._counts[model, kind] = _count(self._answers[model], kind, self._max_chars[model])
        return self._counts[model, kind]


def _answers(table: OutcomeTable, model: str) -> list[Answer]:
    tier = table.tiers[model]
    columns = {"output": tier.output, "text": table.text, "score": tier.score, "agreement": tier.agreement}
    known = {name: column.tolist() for name, column in columns.items() if column is not None}
    cases = ({name: column[row] for name, column in known.items()} for row in range(len(table)))
    return [Answer(**{name: value for name, value in case.items() if value is not None}) for case in cases]


def _max_chars(answers: Sequence[Answer]) -> int:
    if sum(min(len(answer.output), _MOST_CHARS) for answer in answers) <= _CHARS_IN_ALL:
        return _MOST_CHARS
    return max(_LEAST_CHARS, _CHARS_IN_ALL // len(answers))


def _count(answers: Sequence[Answer], kind: TermKind, max_chars: int) -> _Counts:
    """Without the terms of a single answer, which no fit would keep."""
    from scipy.sparse import csr_matrix

    hashes, counts = zip(*(terms_of(answer, kind, max_chars) for answer in answers), strict=True)
    starts = np.cumsum([0, *map(len, hashes)])
    matrix = csr_matrix((np.concatenate(counts), np.concatenate(hashes), starts), (len(answers), 2**BITS))
    shared = np.flatnonzero(np.bincount(matrix.indices) > 1)
    return _Counts(shared, matrix[:, shared])


def _ridge(terms: "list[csr_matrix]", values: Array, target: Array) -> tuple[list[Array], Array]:
    """The weights of each matrix of terms, and of the `values`, whose first column is the intercept's ones."""
    from scipy.sparse import csr_matrix, hstack
    from scipy.sparse.linalg import lsqr

    # With a spread of 1, a number is hardly held back at all, beside the thousands of small values of the terms.
    centre, spread = np.append(0, values.mean(axis=0)[1:]), np.where(np.ptp(values, axis=0), values.std(axis=0), 1)
    matrix = hstack([*terms, csr_matrix((values - centre) / spread)], format="csr")
    fitted = lsqr(matrix, target - target.mean(), damp=_PENALTY**0.5, atol=1e-4, btol=1e-4)[0]
    *on_terms, on_values = np.split(fitted, np.cumsum([each.shape[1] for each in terms], dtype=int))
    on_values = on_values / spread
    on_values[0] += target.mean() - on_values @ centre
    return on_terms, on_values


def _as_saved(values: Array) -> Array:
    """Rounded now, so that what is measured is what is saved."""
    return values.astype(np.float32).astype(float)
