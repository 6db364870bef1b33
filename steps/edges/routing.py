"""Chooses the edge that a run takes from a finished step, and says why."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

from tierroute.schemas.edges import Edge
from tierroute.schemas.journal import Draw, StepFinished
from tierroute.steps.edges.references import MISSING, descend, field_of
from tierroute.steps.edges.sampling import is_drawn
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.state.run_state import RunState
from tierroute.steps.tools.arguments import (
    parts_of,
)
from tierroute.steps.values.conversion import is_gap, to_data
from tierroute.steps.values.json_data import as_number, to_json

ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
SYMBOLS = {"is": "is", "in": "is one of", "ne": "is not", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@dataclass(frozen=True)
class Condition:
    """One comparison of a `when`. `source` is a step's name or `facts`; `None` is the step that has the edge."""

    key: str
    source: str | None
    fields: Sequence[str]
    comparison: str
    operand: Any
    """As JSON data."""
    numbers: Mapping[float, Decimal]
    """The exact value of each float in `operand` that was given as a `Decimal`."""

    def __str__(self) -> str:
        return f"{self.key} {SYMBOLS[self.comparison]} {to_json(self.operand)}"

    @property
    def values(self) -> list[Any]:
        return self.operand if isinstance(self.operand, list) else [self.operand]

    def holds_for(self, value: Any) -> bool:
        if value is MISSING:
            return False
        if order := ORDERINGS.get(self.comparison):
            pair = _comparable(value, self._exact(self.operand))
            return pair is not None and order(*pair)
        return any(_equal(value, self._exact(wanted)) for wanted in self.values) != (self.comparison == "ne")

    def _exact(self, operand: Any) -> Any:
        return self.numbers.get(operand, operand) if isinstance(operand, float) else operand


def tests_of(edge: Edge, step_names: Collection[str]) -> list[Condition]:
    tests = []
    for key, wanted in edge.tests.items():
        head, *rest = key.split(".")
        source, fields = (head, rest) if rest and (head == "facts" or head in step_names) else (None, [head, *rest])
        is_list = isinstance(wanted, list | tuple | set | frozenset)
        comparisons = wanted if isinstance(wanted, Mapping) else {"in" if is_list else "is": wanted}
        for name, operand in comparisons.items():
            numbers = {float(part): part for part in parts_of(operand) if isinstance(part, Decimal)}
            tests.append(Condition(key, source, fields, name, _operand(operand), numbers))
    return tests


@dataclass(frozen=True)
class Route:
    """An edge that is ready to be tried."""

    edge: Edge
    tests: Sequence[Condition]
    leads_to_model: bool
    leads_to_review: bool

    def __str__(self) -> str:
        conditions = [f"on {' or '.join(self.edge.errors)}"] if self.edge.errors else []
        return " and ".join([*conditions, *map(str, self.tests)])

    def pin(self) -> list[Any]:
        """What a run that has entered its step depends on, as JSON data. `sample` may change, as `max_visits` may."""
        return [
            self.edge.to,
            list(self.edge.errors),
            [[test.key, test.comparison, test.operand] for test in self.tests],
        ]


class Choice(NamedTuple):
    """The index of the edge to take, if any, the reason in words, and the draws on the way to it."""

    edge: int | None
    why: str
    draws: tuple[Draw, ...]


def choose(routes: Sequence[Route], done: StepFinished, state: RunState) -> Choice:
    """The first route that matches, and that has the run in its sample if it takes one."""
    misses = []
    draws: tuple[Draw, ...] = ()
    for index, route in enumerate(routes):
        if not _is_for(route.edge, done):
            continue
        values = [_value(test, done, state) for test in route.tests]
        if not done.error and (gap := next(filter(is_gap, values), None)):
            raise StepFailed("error_during_execution", f"the edge to {route.edge.to} cannot test {gap}")
        if obstacle := _obstacle(route, index, values, done, state):
            misses.append(f"not {route.edge.to}, as {obstacle}")
            continue
        found = [f"{done.step} ended with {done.error.subtype}"] if done.error else []
        found += [_observed(test, value) for test, value in zip(route.tests, values, strict=True)]
        if route.edge.sample is not None:
            draws += (draw := _draw(routes, index, route.edge.sample, done, state),)
            if not draw.taken:
                misses.append(f"not {route.edge.to}, as the run is not in its {percent(draw.rate)} sample")
                continue
            found.append(f"the run is in the {percent(draw.rate)} sample")
        return Choice(index, " and ".join(found) or (f"otherwise ({'; '.join(misses)})" if misses else "always"), draws)
    return Choice(None, "; ".join(misses) or "no edge leads on", draws)


def percent(rate: float) -> str:
    return f"{rate * 100:g}%"


def _draw(routes: Sequence[Route], index: int, rate: float, done: StepFinished, state: RunState) -> Draw:
    """A later visit keeps the rate of the first, which may have changed while the run was paused."""
    earlier = (draw for visit in state.finished if visit.step == done.step for draw in visit.draws)
    rate, route = next((draw.rate for draw in earlier if draw.edge == index), rate), routes[index]
    taken = is_drawn(state, done.step, index, rate)
    draw = Draw(edge=index, to=route.edge.to, when=str(route), to_review=route.leads_to_review, rate=rate, taken=taken)
    return replace(draw, otherwise=_unsampled_way(routes, done, state)) if taken else draw


def _unsampled_way(routes: Sequence[Route], done: StepFinished, state: RunState) -> str | None:
    for index, route in enumerate(routes):
        if route.edge.sample is None and _is_for(route.edge, done):
            values = [_value(test, done, state) for test in route.tests]
            if not _obstacle(route, index, values, done, state):
                return route.edge.to
    return None


def _is_for(edge: Edge, done: StepFinished) -> bool:
    if done.error is None:
        return not edge.errors
    return "error" in edge.errors or done.error.subtype in edge.errors


def _obstacle(route: Route, index: int, values: list[Any], done: StepFinished, state: RunState) -> str | None:
    for test, value in zip(route.tests, values, strict=True):
        if not test.holds_for(value):
            return f"{test.key} is {_shown(value)}"
    limit = route.edge.max_visits
    if limit is not None and state.edges_taken[done.step, index] >= limit:
        return f"its max_visits of {limit} is reached"
    if done.error and route.leads_to_model and (done.bars_models or state.barred_by):
        return "no model may be called any more"
    return None


def _value(test: Condition, done: StepFinished, state: RunState) -> Any:
    if test.source == "facts":
        return descend(state.facts.confirmed, test.fields)
    return field_of(done if test.source in (None, done.step) else state.outputs.get(test.source or ""), test.fields)


def _observed(test: Condition, value: Any) -> str:
    condition = "" if test.comparison in ("is", "in") else f" ({SYMBOLS[test.comparison]} {to_json(test.operand)})"
    return f"{test.key} is {_shown(value)}{condition}"


def _shown(value: Any) -> str:
    text = "missing" if value is MISSING else to_json(value)
    return text if len(text) <= 60 else text[:59] + "…"


def _operand(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(_operand, value), key=repr)
    if isinstance(value, list | tuple):
        return [_operand(item) for item in value]
    return float(value) if isinstance(value, Decimal) else to_data(value)


def _equal(value: Any, wanted: Any) -> bool:
    if not isinstance(wanted, str) and (number := as_number(wanted)) is not None:
        return as_number(value) == number
    return type(value) is type(wanted) and bool(value == wanted)


def _comparable(value: Any, operand: Any) -> tuple[Any, Any] | None:
    """Two numbers, or else two texts, such as dates."""
    if (limit := as_number(operand)) is not None:
        number = as_number(value)
        return None if number is None else (number, limit)
    return (value, operand) if isinstance(value, str) and isinstance(operand, str) else None
