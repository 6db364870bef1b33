"""Runs a design on more and more cases, until it has won or lost.

These rules decide only what is tried next. No claim rests on them, since the winner is then tested on other cases.
"""

import math
from collections.abc import Sequence
from operator import attrgetter

from tierroute.benchmarks.tune.search.evidence import Evidence, Mean, Paired
from tierroute.benchmarks.tune.search.space import Design

LEAST_SAVING = 0.01
"""A change that saves a smaller share of the cost is not worth a review."""
_SURE, _LIKELY, _LEANING = 2.5, 1.7, 1.0
"""In standard errors."""
_FEWEST_VISITS = 6


class MarginRace:
    """Whether a design is within the margin of the original, and cheaper than a rival.

    With `most_lost`, it may also get only so many cases wrong that the original gets right.
    """

    def __init__(self, evidence: Evidence, *, most_lost: int | None = None) -> None:
        self._evidence, self._space, self._margin = evidence, evidence.space, evidence.margin
        self._most_lost = most_lost
        self._failed: list[Design] = []

    def is_ruled_out(self, design: Design) -> bool:
        """By one that failed, and is at least as strong in every step."""
        return any(all(map(self._space.is_no_stronger, design, other)) for other in self._failed)

    async def passes(self, design: Design, *, cheaper_than: Design | None = None, is_doubted: bool = False) -> bool:
        """One that `is_doubted` is dropped on weaker evidence."""
        evidence, original = self._evidence, self._space.original
        if design in self._failed:
            return False
        for size in evidence.sizes:
            is_last = size == len(evidence.cases)
            await evidence.extend([original, cheaper_than or original, design], size)
            if evidence.is_barred(design, size):
                return False
            paired = evidence.paired(design, original, size)
            if (is_within := self._is_within(paired, is_last, _LEANING if is_doubted else _SURE)) is False:
                self._failed.append(design)
                return False
            is_cheaper = saves(evidence, design, cheaper_than, size) if cheaper_than else True
            if is_cheaper is False:
                return False
            if is_within and is_cheaper and evidence.has_met_gates(size):
                return True
        return False

    def _is_within(self, paired: Paired, is_last: bool, certainty: float) -> bool | None:
        """It must leave room for the confirmation's interval, so a loss within the margin can be too large."""
        if self._most_lost is not None and (paired.lost > self._most_lost or not is_last):
            return False if paired.lost > self._most_lost else None
        differing = (paired.lost + paired.gained + 1) / paired.cases
        room = max(self._margin - _SURE * math.sqrt(differing / self._evidence.held_out), 0)
        is_tolerable = paired.loss <= max(room, min(_LIKELY * paired.error, 0.75 * self._margin))
        if is_last:
            return is_tolerable
        if paired.loss - certainty * paired.error > room:
            return False
        return True if is_tolerable and paired.loss + _SURE * paired.error < self._margin else None


def saves(evidence: Evidence, design: Design, rival: Design, size: int, usd_if_right: float = 0) -> bool | None:
    """Whether it costs less, with each right answer counted as worth so much. `None` if it is too early to say."""
    paired = evidence.paired(design, rival, size)
    if not paired.cases:
        return False
    saving = paired.lead(lambda each: usd_if_right * bool(each.is_right) - each.usd)
    # Where the two have not yet differed in what they get right, they still may.
    error, least = math.hypot(saving.error, usd_if_right / paired.cases), LEAST_SAVING * evidence.usd(rival)
    if size == len(evidence.cases):
        return saving.value > max(least, _LEANING * error)
    if saving.value > max(least, _SURE * error):
        return True
    steps = [step for step, (ours, theirs) in enumerate(zip(design, rival, strict=True)) if ours != theirs]
    return False if saving.value + _LIKELY * error <= least and _were_visited(paired, steps) else None


def _were_visited(paired: Paired, steps: Sequence[int]) -> bool:
    """A step that few cases reach can still be most of the bill."""
    visits = sum(any(each.usd_by_step[step] for each in row for step in steps) for row in paired.rows)
    return visits >= _FEWEST_VISITS


async def costs_less_per_correct(evidence: Evidence, design: Design, rival: Design) -> bool:
    for size in evidence.sizes:
        await evidence.extend([evidence.space.original, rival, design], size)
        if evidence.is_barred(design, size):
            return False
        own = evidence.outcomes[rival]
        per_correct = sum(each.usd for each in own) / max(sum(bool(each.is_right) for each in own), 0.5)
        is_cheaper, is_right = (
            saves(evidence, design, rival, size, per_correct),
            _is_mostly_right(evidence, design, size),
        )
        if False in (is_cheaper, is_right):
            return False
        if is_cheaper and is_right and evidence.has_met_gates(size):
            return True
    return False


def _is_mostly_right(evidence: Evidence, design: Design, size: int) -> bool | None:
    """No comparison recommends a design that is not."""
    right = Mean.of([bool(each.is_right) for each in evidence.outcomes[design][:size] if each.is_right is not None])
    if right.value - (_LIKELY if size == len(evidence.cases) else _SURE) * right.error > 0.5:
        return True
    return False if right.value + _LEANING * right.error < 0.5 else None


async def is_more_accurate(evidence: Evidence, design: Design, rival: Design, max_cost: float) -> bool:
    """Within the cost. Of two that are as accurate, the cheaper wins, which leaves more for other steps."""
    for size in evidence.sizes:
        is_last = size == len(evidence.cases)
        await evidence.extend([evidence.space.original, rival, design], size)
        paired, usd = evidence.paired(design, rival, size), _cost(evidence, design, size)
        if evidence.is_barred(design, size) or not paired.cases or usd.value - _LEANING * usd.error > max_cost:
            return False
        fits = usd.value + (_LEANING if is_last else _SURE) * usd.error <= max_cost and evidence.has_met_gates(size)
        is_cheaper = saves(evidence, design, rival, size)
        if evidence.usd(rival) > max_cost or paired.loss < -(_LIKELY if is_last else _SURE) * paired.error:
            if fits:
                return True
        elif is_last:
            return fits and bool(is_cheaper) and paired.loss <= _LEANING * paired.error / 2
        elif paired.loss - _LIKELY * paired.error > (0 if is_cheaper is not False else -evidence.margin):
            return False
    return False


def _cost(evidence: Evidence, design: Design, size: int) -> Mean:
    return Mean.of([*map(attrgetter("usd"), evidence.outcomes[design][:size])])
