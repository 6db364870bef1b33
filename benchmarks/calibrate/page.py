"""A calibration as one HTML page, with its plot of cost against accuracy."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tierroute.benchmarks.calibrate import commands, words
from tierroute.benchmarks.calibrate.report import CalibrationReport, Point
from tierroute.benchmarks.pages.charts import Axis, accuracy_axis, axis_ticks, colour
from tierroute.benchmarks.pages.renderer import Renderer
from tierroute.benchmarks.statistics.mixes import best_mix
from tierroute.benchmarks.statistics.score_interval import Interval

_STYLE = """
.frontier { stroke: var(--own); stroke-width: 2; stroke-linecap: round; }
.facts th { width: 110px; }
.facts tr:first-child { border: 0; }
.scatter { min-height: 400px; }
.labels { align-self: start; }
.policy { margin-bottom: 16px; font-size: 16px; }
#policy .route { font-size: 14px; }
#deploy pre { margin: 6px 0 0; font-size: 13px; text-indent: 0; user-select: all; }
#deploy pre + p { margin-top: 16px; }
@media (max-width: 640px) {
  #policy .route { grid-template-columns: 1fr; }
  #gap tr > :first-child { flex-basis: 100%; padding-bottom: 0; font-weight: 600; }
  #gap tr > :nth-child(2) { flex: 0.7; }
  #gap tr > :nth-child(n + 4) { flex: none; width: 70px; padding-right: 0; white-space: nowrap; }
}
"""
_RENDERER = Renderer(Path(__file__).with_name("templates"), style=_STYLE)


class Mark(NamedTuple):
    """A model or the policy, as a point on the plot."""

    name: str
    colour: str
    accuracy: float
    cost: float
    interval: Interval


def render_page(result: CalibrationReport, flags: Mapping[str, str | Path] | None = None) -> str:
    """`flags` are those for writing a workflow that the command was given."""
    marks = _marks(result)
    points: list[Mark | Point] = [*marks, *result.frontier]
    shares = [*(point.accuracy for point in points), *(end for mark in marks for end in mark.interval)]
    return _RENDERER.render(
        result=result,
        words=words,
        commands=commands,
        flags=flags or {},
        colours={mark.name: mark.colour for mark in marks},
        cost=partial(words.cost, result),
        marks=marks,
        lines={"margin": pairwise(_best_mixes(result)), "frontier c0": pairwise(result.frontier)},
        x=Axis(axis_ticks(0, max(point.cost for point in points) or 0.01, 5), 0, 96),
        y=accuracy_axis(shares, 6),
    )


def _marks(result: CalibrationReport) -> list[Mark]:
    models = enumerate(result.models, 1)
    marks = [Mark(each.model, colour(index), each.accuracy, each.cost, each.interval) for index, each in models]
    marks.append(Mark("The policy", colour(0), result.accuracy, result.cost, result.interval))
    return sorted(marks, key=lambda mark: -mark.accuracy)


def _best_mixes(result: CalibrationReport) -> Sequence[Point]:
    """The corners of their line: the models that no mix of others beats."""
    points = {each.model: (each.cost, each.accuracy) for each in result.models}
    return [each for each in result.models if best_mix(points, each.cost) == {each.model: 1.0}]
