"""Divides the cases between the search and the confirmation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.results.figures import unit_of
from tierroute.benchmarks.statistics.score_interval import critical_value
from tierroute.steps.values.json_data import digest

FEWEST_CASES = 12
"""With fewer independent cases, nothing is run."""
_LEAST_HELD_OUT, _MOST_HELD_OUT = 1 / 2, 2 / 3


class Split(NamedTuple):
    """Each part is in a random order, so that any start of it is a fair sample. But must-pass cases come first."""

    search: list[Case]
    held_out: list[Case]

    @property
    def independent_cases(self) -> int:
        return evidence_in([*self.search, *self.held_out])

    @property
    def is_too_small(self) -> bool:
        """To run anything."""
        return self.independent_cases < FEWEST_CASES or not self.search


def split(cases: Sequence[Case], margin: float) -> Split:
    """A group stays whole, and so do cases with one text. The order of the file has no say."""
    units = sorted(_units(cases), key=lambda unit: (not any(case.must_pass for case in unit), digest(unit[0].id)))
    searched = len(units) - held_out_of(len(units), margin)
    search, held_out = ([case for unit in part for case in unit] for part in (units[:searched], units[searched:]))
    return Split(search, held_out)


def held_out_of(independent_cases: int, margin: float) -> int:
    share = min(max(2 * _held_out_for_a_tie(margin) / independent_cases, _LEAST_HELD_OUT), _MOST_HELD_OUT)
    return math.ceil(round(share * independent_cases, 6))


def evidence_in(cases: Sequence[Case]) -> int:
    return len({unit_of(case) for case in cases})


def cases_in_all(held_out: float, margin: float) -> int:
    """How many it takes for so many to be held out."""
    is_few = held_out <= 2 * _held_out_for_a_tie(margin)
    return math.ceil(round(held_out / (_MOST_HELD_OUT if is_few else _LEAST_HELD_OUT), 6))


def cases_for_a_tie(margin: float) -> int:
    """With fewer, not even a design that gives the original's very answers is shown to be within the margin."""
    return cases_in_all(math.ceil(_held_out_for_a_tie(margin)), margin)


def margin_for_a_tie(held_out: int) -> float:
    """The narrowest that so many can show, in whole points."""
    critical = critical_value(0.95)
    return (math.floor(100 * critical / (held_out + critical)) + 1) / 100


def _held_out_for_a_tie(margin: float) -> float:
    return critical_value(0.95) * (1 - margin) / margin if margin else 0


def _units(cases: Sequence[Case]) -> list[list[Case]]:
    import networkx as nx

    links: nx.Graph[object] = nx.Graph()
    for index, case in enumerate(cases):
        links.add_edges_from([(index, unit_of(case)), (index, case.digest)])
    parts = ([cases[node] for node in part if isinstance(node, int)] for part in nx.connected_components(links))
    return [sorted(part, key=lambda case: case.id) for part in parts]
