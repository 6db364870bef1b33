"""Follows every way through a workflow, to find how often each step is entered and with what behind it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tierroute.benchmarks.forecast.assumptions import Assumptions
from tierroute.benchmarks.forecast.edges import Branches, Way
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.errors import InputError

MAX_POSITIONS = 20_000


class Position(NamedTuple):
    """A run as it enters `step`. It stands for all runs whose earlier steps give the later ones as much to read."""

    step: str
    visits: frozenset[tuple[str, int]] = frozenset()
    taken: frozenset[tuple[tuple[str, int], int]] = frozenset()
    drawn: frozenset[tuple[tuple[str, int], bool]] = frozenset()


class PricedPath(NamedTuple):
    """One way through a workflow, with its typical cost."""

    usd: float
    steps: tuple[str, ...]


@dataclass
class Walk:
    """`moves` has each position before any that follows it. A move to `None` ends the run."""

    moves: dict[Position, list[Position | None]]
    reached: dict[Position, float]
    """The share of runs that come to each position."""

    def extreme_path(self, pick: Callable[..., Position | None], usd: dict[Position, float]) -> PricedPath:
        """The cheapest path with `min`, and the dearest with `max`."""
        best: dict[Position | None, tuple[float, Position | None]] = {None: (0, None)}
        for position, onward in reversed(self.moves.items()):
            after = pick(onward, key=lambda to: best[to][0])
            best[position] = (usd.get(position, 0) + best[after][0], after)
        first = next(iter(self.moves))
        steps, at = [first.step], best[first][1]
        while at:
            steps.append(at.step)
            at = best[at][1]
        return PricedPath(best[first][0], tuple(steps))


def walk(workflow: Workflow, branches: Branches, assumed: Assumptions) -> Walk:
    """Each move adds one visit, so a round's positions are complete before the next round starts."""
    found, merged = Walk({}, {}), _Merged(workflow, assumed)
    this_round: dict[Position, float] = {Position(workflow.first): 1}
    while this_round:
        found.reached |= this_round
        next_round: dict[Position, float] = defaultdict(float)
        for position, share in this_round.items():
            found.moves[position] = []
            for way, to in _moves(workflow, branches, position):
                to = to and merged.first_like(to)
                found.moves[position].append(to)
                if to:
                    next_round[to] += share * way.share
            _require_few(len(found.reached) + len(next_round))
        this_round = next_round
    return found


class _Merged:
    """Without this, each classifier in a row would multiply the positions by the number of its branches."""

    def __init__(self, workflow: Workflow, assumed: Assumptions) -> None:
        self._roles = {name: _role(workflow, assumed, name) for name in workflow.steps}
        self._first: dict[Hashable, Position] = {}

    def first_like(self, position: Position) -> Position:
        behind = Counter((self._roles[name], count) for name, count in position.visits)
        likeness = (position.step, position.taken, position.drawn, frozenset(behind.items()))
        return self._first.setdefault(likeness, position)


def _role(workflow: Workflow, assumed: Assumptions, name: str) -> Hashable:
    """All that `StepCalls.visit` takes from an earlier step. One that can run again is like no other."""
    if name in workflow.steps_before(name):
        return name
    step = workflow.steps[name]
    sizes = (by_step.get(name) for by_step in (assumed.output_tokens, assumed.tool_turns, assumed.tool_result_tokens))
    choosy = [other for other in workflow.steps.values() if other.steps_seen is not None]
    seen_by = tuple(other.name for other in choosy if name in (other.steps_seen or ()))
    reviews = (other.name for other in choosy if other.as_reviewer)
    drafts_for = tuple(to for to in reviews if any(step is each for each in workflow.producers_before(to, drafts=True)))
    return step.asks_person, step.output_size, step.makes_output, step.passes_output_on, *sizes, seen_by, drafts_for


def _moves(workflow: Workflow, branches: Branches, position: Position) -> Iterator[tuple[Way, Position | None]]:
    name, taken = position.step, dict(position.taken)
    visits = frozenset((Counter(dict(position.visits)) + Counter([name])).items())
    for way in branches.ways(name, taken, dict(position.drawn)):
        if not way.share:
            continue
        if way.to is None or way.edge is None:
            yield way, None
            continue
        key = (name, way.edge)
        used = {key: taken.get(key, 0) + 1} if workflow.steps[name].edges[way.edge].max_visits else {}
        can_return = way.draws and name in workflow.steps_before(name)
        drawn = {((name, edge), is_taken) for edge, is_taken in way.draws if can_return}
        yield way, Position(way.to, visits, frozenset((taken | used).items()), position.drawn | drawn)


def _require_few(positions: int) -> None:
    if positions > MAX_POSITIONS:
        raise InputError(
            f"this workflow has more than {MAX_POSITIONS:,} ways to enter its steps, which is the limit of a forecast; "
            "give rare edges a share of 0"
        )
