"""The page's routes, confusion matrices and counts of must-pass cases."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.results.trial import Trial

_GRID_ROWS, _GRID_COLUMNS = 8, 9


@dataclass(frozen=True)
class RouteCount:
    """One way through the steps or the models, with the trials that took it."""

    stops: tuple[str, ...]
    trials: int
    correct: int


def must_pass_missed(trials: Sequence[Trial], cases: Sequence[Case]) -> int:
    required = {case.id for case in cases if case.must_pass}
    return len(required.intersection(trial.case for trial in trials if trial.outcome != "correct"))


def step_routes(trials: Sequence[Trial]) -> list[RouteCount]:
    return _routes(trials, lambda trial: trial.path)


def model_routes(trials: Sequence[Trial]) -> list[RouteCount]:
    return _routes(trials, lambda trial: trial.cost_by_model)


def _routes(trials: Sequence[Trial], stops_of: Callable[[Trial], Iterable[str]]) -> list[RouteCount]:
    """The busiest first. There are none if no trial says where it went."""
    taken = Counter(tuple(stops_of(trial)) for trial in trials if trial.outcome != "dropped")
    right = Counter(tuple(stops_of(trial)) for trial in trials if trial.outcome == "correct")
    return [RouteCount(stops, count, right[stops]) for stops, count in taken.most_common()] if any(taken) else []


@dataclass(frozen=True)
class ConfusionRow:
    """The trials that expected one value. `mistakes` are the other values given, the commonest first."""

    expected: str
    total: int
    right: int
    mistakes: list[tuple[str, int]]


@dataclass(frozen=True)
class Confusion:
    """The confusion matrix of one field.

    `rows` have the most mistakes first. `columns` is empty if there are too many values to read as a grid.
    """

    rows: list[ConfusionRow]
    columns: list[str]


def confusion_of(table: Mapping[str, Mapping[str, int]]) -> Confusion:
    rows = [_row(expected, given) for expected, given in table.items()]
    columns = [*table, *sorted({value for given in table.values() for value in given} - table.keys())]
    fits = len(rows) <= _GRID_ROWS and len(columns) <= _GRID_COLUMNS
    return Confusion(sorted(rows, key=lambda row: row.right - row.total), columns if fits else [])


def _row(expected: str, given: Mapping[str, int]) -> ConfusionRow:
    mistakes = [(value, count) for value, count in Counter(given).most_common() if value != expected]
    return ConfusionRow(expected, sum(given.values()), given.get(expected, 0), mistakes)
