"""Which designs are shown to be as good as the best, when the same cases also have to say which the best is.

A design has to be non-inferior to every rival, so it is non-inferior to the truly best, whichever that is. A wrong
choice then takes one of at most k - 1 other designs passing its test against that one, and these share the 5%.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierroute.benchmarks.statistics.paired import Unit, paired, units_needed, verdict_of
from tierroute.benchmarks.statistics.score_interval import Sample, critical_value

_ALPHA = 0.05


class Doubt(NamedTuple):
    """Why a design is not shown to be as good as the best.

    Attributes:
        worse_than: A rival that it is shown to be less accurate than.
        growth: Otherwise, about how many times the evidence would settle it, if any amount would.
        only_dropped: Whether all that stands in its way is its dropped trials.
    """

    worse_than: int | None = None
    growth: float | None = None
    only_dropped: bool = False


@dataclass(frozen=True)
class Scores:
    """`right` and `scored` have a row for each design and a column for each trial. `unit` numbers each trial's unit."""

    right: NDArray[np.bool_]
    scored: NDArray[np.bool_]
    unit: NDArray[np.integer[Any]]
    margin: float

    @property
    def confidence(self) -> float:
        """That of each design's interval against the baseline, so the two never contradict each other."""
        return 1 - _ALPHA / max(len(self.right) - 1, 1)

    def first_as_good(self, designs: Sequence[int], rivals: Sequence[int]) -> int | None:
        """The first of `designs` that is shown to be within the margin of each rival."""
        return next((one for one in designs if all(self._clears(one, rival) for rival in rivals if rival != one)), None)

    def doubt(self, design: int, rivals: Sequence[int]) -> Doubt:
        growths = []
        for rival in (rival for rival in rivals if rival != design and not self._clears(design, rival)):
            if not (units := _as_units(self._leads(design, rival))):
                return Doubt()
            verdict = verdict_of(paired(units, confidence=self.confidence).interval, self.margin)
            if verdict == "worse":
                return Doubt(worse_than=rival)
            if verdict == "inconclusive":
                growths.append((units_needed(units, self.margin, confidence=self.confidence) or math.inf) / len(units))
        if not growths:
            return Doubt(only_dropped=True)
        return Doubt(growth=max(growths) if max(growths) < math.inf else None)

    def _clears(self, design: int, rival: int) -> bool:
        """A design may drop just the cases that it would get wrong, so those that the rival got right count as lost."""
        if not (leads := self._leads(design, rival, also=self.right[rival])):
            return False
        if not self.margin:  # At a tie, the exact test has a say too.
            return paired(_as_units(leads), confidence=self.confidence).interval[0] > 0
        return Sample.of(leads, floor=-1).evidence_above(-self.margin) > critical_value(self.confidence)

    def _leads(self, design: int, rival: int, also: NDArray[np.bool_] | bool = False) -> Counter[tuple[int, int]]:
        """How many units have each (trials, lead), on the trials that both scored and those in `also`."""
        counted = self.scored[design] & self.scored[rival] | also
        lead = self.right[design].astype(int) - self.right[rival]
        sizes, leads = (np.bincount(self.unit, weights=each).astype(int) for each in (counted, lead * counted))
        return Counter(zip(sizes[sizes > 0].tolist(), leads[sizes > 0].tolist(), strict=True))


def _as_units(leads: Counter[tuple[int, int]]) -> list[Unit]:
    return [Unit(trials, max(-lead, 0), max(lead, 0)) for trials, lead in leads.elements()]
