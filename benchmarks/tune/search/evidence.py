"""What the search has seen so far. Each design has run on a start of the same list of cases, so all can be paired."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from tierroute.benchmarks.tune.search.evaluator import CapReached, Evaluator, Outcome
from tierroute.benchmarks.tune.search.space import Design, Setting, Space
from tierroute.benchmarks.tune.search.split import Split

_FIRST_CASES = 16
_MOST_DROPPED = 0.25
_MOST_KEPT_BACK = 0.6
"""The share of the cap that the confirmation can have."""
_FULL_RUNS = 3
"""A search costs about so many runs of the original over its cases."""


class Mean(NamedTuple):
    """A mean over cases, with its standard error."""

    value: float
    error: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Mean":
        mean = fmean(values)
        return cls(mean, math.sqrt(sum((each - mean) ** 2 for each in values)) / max(len(values) - 1, 1))


class Paired:
    """A design beside a rival, on the `cases` that both have scored."""

    def __init__(self, own: Sequence[Outcome], rivals: Sequence[Outcome]) -> None:
        rows = zip(own, rivals, strict=False)
        self.rows = [(ours, theirs) for ours, theirs in rows if None not in (ours.is_right, theirs.is_right)]
        self.cases = len(self.rows)
        self.lost = sum(bool(theirs.is_right) and not ours.is_right for ours, theirs in self.rows)
        self.gained = sum(bool(ours.is_right) and not theirs.is_right for ours, theirs in self.rows)

    @property
    def loss(self) -> float:
        return (self.lost - self.gained) / self.cases

    @property
    def error(self) -> float:
        """Of `loss`. The case that it adds leaves some doubt where the two have never differed."""
        return math.sqrt(self.lost + self.gained + 1) / self.cases

    def lead(self, measure: Callable[[Outcome], float]) -> Mean:
        return Mean.of([measure(ours) - measure(theirs) for ours, theirs in self.rows])


class Evidence:
    """Runs designs on more and more of the search's cases, and keeps enough of the cap back for the confirmation."""

    def __init__(
        self, space: Space, evaluator: Evaluator, cases: Split, *, margin: float, max_usd: float, in_batches: bool
    ):
        self.space, self.margin = space, margin
        self.best = space.original
        self.outcomes: dict[Design, list[Outcome]] = {}
        self.cases, self.held_out = cases.search, len(cases.held_out)
        self._evaluator, self._max_usd, self._in_batches = evaluator, max_usd, in_batches
        self._must_pass = [index for index, case in enumerate(self.cases) if case.must_pass]
        self._by_setting: list[dict[Setting, Design]] = [{} for _ in space.steps]

    async def begin(self) -> None:
        """The original's first cases say how many the cap can pay for."""
        await self.extend([self.space.original], _FIRST_CASES)
        if usd := self.usd(self.space.original) + self._evaluator.scoring_usd:
            self.held_out = min(self.held_out, math.ceil(_MOST_KEPT_BACK * self._max_usd / usd))
            affordable = math.floor((self._max_usd - self._kept_back) / (_FULL_RUNS * usd))
            self.cases = self.cases[: max(affordable, 4 * _FIRST_CASES, len(self._must_pass))]
        # More would tell apart losses that are a small part of the margin.
        self.cases = self.cases[: max(round(20 / max(self.margin, 0.01)), 256, len(self._must_pass))]

    @property
    def sizes(self) -> list[int]:
        """On how many cases a design is judged, round by round. A round of batches is slow, so there are fewer."""
        sizes, growth = ([2 * _FIRST_CASES], 4) if self._in_batches else ([_FIRST_CASES], 2)
        while sizes[-1] * growth * 1.25 < len(self.cases):
            sizes.append(sizes[-1] * growth)
        return [*(size for size in sizes if size < len(self.cases)), len(self.cases)]

    async def extend(self, designs: Sequence[Design], size: int) -> None:
        size = min(size, len(self.cases))
        behind = [each for each in dict.fromkeys(designs) if len(self.outcomes.get(each, ())) < size]
        for start in sorted({len(self.outcomes.get(each, ())) for each in behind}):
            group = [each for each in behind if len(self.outcomes.get(each, ())) == start]
            found = await self._evaluator.run(group, self.cases[start:size], keep_usd=self._kept_back)
            for design, outcomes in zip(group, found, strict=True):
                self._add(design, outcomes)

    async def look_ahead(self, designs: Sequence[Design]) -> None:
        """In batches, the designs that may be tried next have their first round together."""
        if self._in_batches:
            await self.extend(designs, self.sizes[0])

    async def restore_unreached_steps(self) -> None:
        """A step that no case reaches saves nothing on another model, and nothing shows that it would still work."""
        if self.best != self.space.original and self._restored() != self.best:
            with suppress(CapReached):  # The cases so far must then do.
                await self.extend([self.space.original, self.best], len(self.cases))
            restored = self._restored()
            self.outcomes[restored] = max(self.outcomes.get(restored, []), [*self.outcomes[self.best]], key=len)
            self.best = restored

    def _restored(self) -> Design:
        def is_unreached(step: int) -> bool:
            return self.space.price(self.best[step]) > 0 and not self.step_usd(self.best, step)

        return tuple(old if is_unreached(step) else self.best[step] for step, old in enumerate(self.space.original))

    def paired(self, design: Design, rival: Design, size: int | None = None) -> Paired:
        return Paired(self.outcomes[design][:size], self.outcomes[rival])

    def is_barred(self, design: Design, size: int) -> bool:
        """By dropped trials, or by the gates of a comparison."""
        own, original = self.outcomes[design][:size], self.outcomes[self.space.original]
        paired = Paired(own, original)
        if paired.cases < (1 - _MOST_DROPPED) * len(own):
            return True
        if any(original[index].is_right and not own[index].is_right for index in self._must_pass if index < size):
            return True
        missed = [ours.missed_escalation - theirs.missed_escalation for ours, theirs in paired.rows]
        return sum(missed) > 1.5 * math.sqrt(sum(map(abs, missed)))

    def has_met_gates(self, size: int) -> bool:
        """Whether a design that has run on so many cases has met all that must pass."""
        return not self._must_pass or size > self._must_pass[-1]

    def usd(self, design: Design) -> float:
        return fmean(each.usd for each in self.outcomes[design])

    def step_usd(self, design: Design, step: int) -> float:
        return fmean(each.usd_by_step[step] for each in self.outcomes[design])

    def likely_usd(self, step: int, setting: Setting) -> float:
        """What the step cost with this setting, or else with the nearest that has been tried."""
        tried, weight = self._by_setting[step], self.space.weight

        def distance(other: Setting) -> tuple[bool, bool, bool, int]:
            efforts_apart = abs(other.effort_rank - setting.effort_rank)
            return other != setting, not other.is_plain, efforts_apart > 0, efforts_apart

        nearest = min(tried, key=distance)
        return self.step_usd(tried[nearest], step) * _ratio(weight(setting), weight(nearest))

    def least_usd(self, design: Design, step: int, setting: Setting) -> float:
        """A hopeful guess at that, in which more effort is free."""
        weight, price = self.space.weight, self.space.price
        return min(
            self.step_usd(base, step) * min(_ratio(each(setting), each(base[step])) for each in (weight, price))
            for base in (design, self.space.original)
        )

    def dearest_first(self, design: Design) -> list[int]:
        return sorted(range(len(design)), key=lambda step: -self.step_usd(design, step))

    @property
    def _kept_back(self) -> float:
        if self.best not in self.outcomes:
            return 0
        usd = self.usd(self.space.original) + self.usd(self.best) + 2 * self._evaluator.scoring_usd
        return min(1.2 * usd * self.held_out, _MOST_KEPT_BACK * self._max_usd)

    def _add(self, design: Design, outcomes: Sequence[Outcome]) -> None:
        known = self.outcomes.setdefault(design, [])
        known += outcomes
        for tried, setting in zip(self._by_setting, design, strict=True):
            if len(known) >= len(self.outcomes[tried.get(setting, design)]):
                tried[setting] = design


def _ratio(new: float, old: float) -> float:
    """The cost of a step on a free model says nothing of its cost on another."""
    return new / old if old else 1
