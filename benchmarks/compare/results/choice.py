"""Chooses the design to ship: the cheapest that passes the gates and is shown to be as good as the best."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from tierroute.benchmarks.compare.results.contrasts import Trials
from tierroute.benchmarks.compare.results.figures import Cases, unit_of
from tierroute.benchmarks.compare.results.report import DesignReport


class PassedOver(NamedTuple):
    """A design that is not shown to be as good as the best, and why."""

    design: DesignReport
    worse_than: DesignReport | None
    cases_needed: int | None
    only_dropped: bool


@dataclass(frozen=True)
class Choice:
    """What the evidence says of the designs that pass the gates.

    Attributes:
        shown: The cheapest that is shown to be as good as the best.
        rivals: Those that it is held against, the most accurate first. The baseline is one even if it fails a gate.
        passed_over: Those that come before `shown` by cost, or else all, the cheapest first.
    """

    shown: DesignReport | None
    rivals: list[DesignReport]
    passed_over: list[PassedOver]


def choose(designs: Sequence[DesignReport], trials: Trials, cases: Cases, margin: float) -> Choice:
    # Here, so that importing `compare` does not wait for numpy.
    import numpy as np

    from tierroute.benchmarks.statistics.selection import Scores

    outcomes = np.array([[trial.outcome for trial in trials[design.name]] for design in designs])
    units: dict[object, int] = {}
    unit = np.array([units.setdefault(unit_of(cases[trial.case]), len(units)) for trial in trials[designs[0].name]])
    scores = Scores(outcomes == "correct", outcomes != "dropped", unit, margin)

    def by_accuracy(index: int) -> tuple[float, Decimal, bool, str]:
        """Ties go to the baseline and then by name, so the order of the others has no say."""
        return -(designs[index].accuracy or 0), _cost(designs[index]), index > 0, designs[index].name

    passing = [index for index, design in enumerate(designs) if not design.failed_gates]
    rivals = sorted({0, *passing}, key=by_accuracy)
    by_cost = sorted(passing, key=lambda index: (_cost(designs[index]), by_accuracy(index)))
    shown = scores.first_as_good(by_cost, rivals)

    def passed_over() -> Iterator[PassedOver]:
        for index in by_cost if shown is None else by_cost[: by_cost.index(shown)]:
            rival, growth, only_dropped = scores.doubt(index, rivals)
            scored = len({trial.case for trial in trials[designs[index].name] if trial.outcome != "dropped"})
            needed = math.ceil(round(growth * scored, 6)) if growth else None
            yield PassedOver(designs[index], None if rival is None else designs[rival], needed, only_dropped)

    return Choice(None if shown is None else designs[shown], [designs[index] for index in rivals], [*passed_over()])


def _cost(design: DesignReport) -> Decimal:
    """A design that does not say is never taken for the cheaper."""
    return Decimal("Infinity") if design.cost_per_case_usd is None else design.cost_per_case_usd
