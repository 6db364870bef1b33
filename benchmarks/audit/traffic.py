"""How each step's runs divide among its edges, and whether that has shifted."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tierroute.benchmarks.audit.report import Shift, Traffic
from tierroute.benchmarks.audit.runs import Run
from tierroute.benchmarks.statistics.sequential import Splits, share_of, splits
from tierroute.schemas.runs import Hop

FALSE_ALARMS = 0.01
"""For all edges and all looks together. It can be small, since every run is evidence here."""


def traffic_of(runs: Sequence[Run], tolerance: float) -> list[Traffic]:
    """Step by step, each in the order in which it first appears."""
    takers: defaultdict[tuple[str | None, Hop], list[int]] = defaultdict(list)
    leavers: defaultdict[tuple[str | None, str], set[int]] = defaultdict(set)
    for number, run in enumerate(runs):
        for hop in run.route.hops:
            takers[run.name, hop].append(number)
            leavers[run.name, hop.step].add(number)
    by_step: dict[tuple[str | None, str], list[Traffic]] = {step: [] for step in leavers}
    for rank, ((name, hop), numbers) in enumerate(takers.items()):
        left = sorted(leavers[name, hop.step])
        shift = _clearest(split_at_each_point(np.cumsum(np.isin(left, numbers)), tolerance, rank), runs, left)
        edge = Traffic(name=name, **hop._asdict(), runs=len(left), share=len(numbers) / len(left), shift=shift)
        by_step[name, hop.step].append(edge)
    return [edge for edges in by_step.values() for edge in edges]


def split_at_each_point(taken: NDArray[np.int64], tolerance: float, rank: int) -> Splits:
    """`taken` has the running totals of the edge with this rank."""
    return splits(taken, tolerance, FALSE_ALARMS * float(share_of(rank)))


def _clearest(found: Splits, runs: Sequence[Run], left: Sequence[int]) -> Shift | None:
    if not found.differ.any():
        return None
    clarity = abs(found.after - found.before) * np.sqrt(found.at * (len(left) - found.at))
    best = np.argmax(clarity * found.differ)
    return Shift(since=runs[left[found.at[best]]].started_at, before=found.before[best], after=found.after[best])
