"""How the runs that finish a step are assumed to divide among its edges."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.edges import Edge
from tierroute.schemas.errors import InputError
from tierroute.schemas.spec import suggest

_ROUNDING = 1e-6


class Way(NamedTuple):
    """One of a step's edges, by its index, or with none the end of the run."""

    edge: int | None
    to: str | None
    share: float
    draws: tuple[tuple[int, bool], ...] = ()
    """The sampled edges that it meets, and whether each takes it."""


class Branches:
    """The shares that the caller gave. A step's other ordinary ways, ending included, split the rest equally.

    A sampled edge that was given no share then takes its rate of the ways behind it, as if all matched its `when`.
    """

    def __init__(self, workflow: Workflow, shares: Mapping[str, Mapping[str, float]]) -> None:
        self._workflow = workflow
        self._given = shares
        self._can_end = {name: workflow.can_end(name) for name in workflow.steps}
        for name in shares:
            self._check(name)

    def at_first_visit(self) -> dict[str, dict[str, float]]:
        """For each step that has a choice. What is missing from 1 ends there."""
        ways = {name: self.ways(name, {}) for name in self._workflow.steps}
        return {name: _by_target(ways[name]) for name in ways if len(ways[name]) > 1 or name in self._given}

    def ways(
        self, name: str, taken: Mapping[tuple[str, int], int], drawn: Mapping[tuple[str, int], bool] | None = None
    ) -> list[Way]:
        """`taken` counts the uses of edges with `max_visits`, and `drawn` has what earlier visits drew."""
        ways, edges = self._unsampled_ways(name, taken), self._workflow.steps[name].edges
        for index, edge in reversed([*enumerate(edges)]):
            if self._goes_by_rate(name, edge) and taken.get((name, index), 0) != edge.max_visits:
                rate = float((drawn or {}).get((name, index), edge.sample or 0))
                behind = [way for way in ways if way.edge is None or (way.edge > index and not edges[way.edge].errors)]
                ways = [
                    *(way for way in ways if way not in behind),
                    Way(index, edge.to, rate * sum(way.share for way in behind), ((index, True),)),
                    *(Way(way.edge, way.to, way.share * (1 - rate), (*way.draws, (index, False))) for way in behind),
                ]
        return ways

    def _goes_by_rate(self, name: str, edge: Edge) -> bool:
        return edge.sample is not None and not edge.errors and edge.to not in self._given.get(name, {})

    def _unsampled_ways(self, name: str, taken: Mapping[tuple[str, int], int]) -> list[Way]:
        """The share of a spent edge goes to the others."""
        edges, ordinary = self._open_edges(name, taken)
        shares: dict[str | None, float] = {to: n for to, n in self._given.get(name, {}).items() if to in edges}
        if rest := [to for to in ordinary if to not in shares]:
            left = 1 - sum(shares.values())
            shares |= dict.fromkeys(rest, left / len(rest) if left > _ROUNDING else 0)
        if not any(shares.values()):
            shares = dict.fromkeys(ordinary, 1)
        total = sum(shares.values())
        return [Way(edges.get(to), to, share / total) for to, share in shares.items()]

    def _open_edges(
        self, name: str, taken: Mapping[tuple[str, int], int]
    ) -> tuple[dict[str | None, int], list[str | None]]:
        """The first open edge to each step, and where a run goes on to when nothing fails."""
        step = self._workflow.steps[name]
        open_edges = [(i, edge) for i, edge in enumerate(step.edges) if taken.get((name, i), 0) != edge.max_visits]
        open_edges = [(i, edge) for i, edge in open_edges if not self._goes_by_rate(name, edge)]
        ordinary: dict[str | None, int] = {}
        is_caught = False
        for index, edge in open_edges:
            if _is_rejection(edge) and step.can_reject:
                ordinary.setdefault(edge.to, index)
            elif not edge.errors and not is_caught:
                ordinary.setdefault(edge.to, index)
                is_caught = not edge.tests and edge.sample is None
        ends = not ordinary or (self._can_end[name] and not is_caught)
        edges: dict[str | None, int] = {edge.to: index for index, edge in reversed(open_edges)}
        return edges | ordinary, [*ordinary, None] if ends else [*ordinary]

    def _check(self, name: str) -> None:
        if name not in self._workflow.steps:
            raise InputError(f"shares: there is no step {name!r}; {suggest(name, self._workflow.steps)}")
        given = self._given[name]
        edges, ordinary = self._open_edges(name, {})
        for to in given:
            if to not in edges:
                raise InputError(
                    f"shares: no edge leads from {name!r} to {to!r}; {suggest(to, sorted(map(str, edges)))}"
                )
        total = sum(given.values())
        if total > 1 + _ROUNDING:
            raise InputError(f"shares: those of {name!r} add up to {total:g}, which is more than 1")
        if total < 1 - _ROUNDING and all(to in given for to in ordinary):
            raise InputError(f"shares: those of {name!r} add up to {total:g}, and the rest has no other way to go")


def _by_target(ways: list[Way]) -> dict[str, float]:
    shares: dict[str, float] = defaultdict(float)
    for way in ways:
        if way.to:
            shares[way.to] += way.share
    return dict(shares)


def _is_rejection(edge: Edge) -> bool:
    """A check that turns an answer down is how a cascade works, and no failure."""
    return "error_rejected" in edge.errors
