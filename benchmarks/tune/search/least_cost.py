"""The search for the cheapest design within the margin.

It lowers one step at a time, the dearest first. That can end at a design which no single change improves, since steps
interact. So it then tries changes of several steps.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import combinations, product

from tierroute.benchmarks.tune.search.evidence import Evidence
from tierroute.benchmarks.tune.search.races import LEAST_SAVING, MarginRace
from tierroute.benchmarks.tune.search.space import Design, Setting, changed

_WORTH_A_DETOUR = 0.04
"""The share of the cost that a change of several steps must promise to save."""
_MOST_TRADES = 40


class LeastCost:
    """Leaves what it has found in `evidence.best`, at every moment, since the cap can end it at any."""

    def __init__(self, evidence: Evidence, race: MarginRace) -> None:
        self._evidence, self._space, self._race = evidence, evidence.space, race
        self._steps = range(len(self._space.steps))
        self._traded: set[Design] = set()

    @property
    def _best(self) -> Design:
        return self._evidence.best

    async def run(self) -> None:
        await self._take_first(on_one_model(self._evidence))
        while True:
            while await self._lower_each_step():
                pass
            if not (await self._trade() or await self._try_the_unlikely()):
                return

    async def _take(self, design: Design, *, is_doubted: bool = False) -> bool:
        if design == self._best or not await self._race.passes(design, cheaper_than=self._best, is_doubted=is_doubted):
            return False
        self._evidence.best = design
        return True

    async def _take_first(self, designs: Iterable[Design]) -> bool:
        hopeful = [each for each in designs if self._hoped_saving(each) > LEAST_SAVING]
        await self._evidence.look_ahead(hopeful)
        for design in hopeful:
            if await self._take(design):
                return True
        return False

    async def _lower_each_step(self) -> bool:
        before = self._best
        for step in self._evidence.dearest_first(before):
            designs = [changed(self._best, step, setting) for setting in self._in_order_of_trial(step)]
            await self._evidence.look_ahead([each for each in designs if self._may_be_lower(each, step)])
            for design in designs:
                if self._may_be_lower(design, step):
                    await self._take(design)
        return self._best != before

    def _may_be_lower(self, design: Design, step: int) -> bool:
        is_stronger = self._space.is_no_stronger(self._best[step], design[step])
        return not is_stronger and self._hoped_saving(design) > LEAST_SAVING and not self._race.is_ruled_out(design)

    def _in_order_of_trial(self, step: int) -> Iterator[Setting]:
        """The cheapest first, but with the highest effort second: if that fails, so would those between."""
        families: dict[Setting, list[Setting]] = {}
        for setting in sorted(self._space.options[step], key=lambda each: (self._space.price(each), each.effort_rank)):
            families.setdefault(setting.family, []).append(setting)
        for lowest, *higher in families.values():
            yield from (lowest, *higher[-1:], *higher[:-1])

    async def _trade(self) -> bool:
        """A step that could not go lower may do so if another goes higher."""
        lower = [await self._unlocked(step) for step in self._steps]
        trades = sorted(self._trades(lower), key=self._order_of_trades)
        for design in trades:
            if len(self._traded) < _MOST_TRADES and not self._race.is_ruled_out(design) and self._promises(design):
                self._traded.add(design)
                if await self._take(design):
                    return True
        return False

    async def _unlocked(self, step: int) -> list[Setting]:
        """Its cheaper settings that pass when the other steps are as strong as they could be in a cheaper design."""
        evidence, best = self._evidence, self._best
        strongest = tuple(max([best[other], *self._higher(other)], key=self._strength) for other in self._steps)
        ceiling = evidence.step_usd(best, step) - _WORTH_A_DETOUR * evidence.usd(best)
        cheaper = [each for each in self._space.options[step] if evidence.likely_usd(step, each) < ceiling]
        unlocked = []
        for setting in sorted(cheaper, key=self._strength, reverse=True) if len(best) > 1 else ():
            design = changed(strongest, step, setting)
            if setting != best[step] and not self._race.is_ruled_out(design) and await self._race.passes(design):
                unlocked.append(setting)
        return unlocked

    def _higher(self, step: int) -> list[Setting]:
        """The stronger settings that would not, alone, cost as much as the best design does."""
        evidence, now = self._evidence, self._best[step]
        stronger = (each for each in self._space.plain(step) if self._strength(each) > self._strength(now))
        return [each for each in stronger if evidence.likely_usd(step, each) < evidence.usd(self._best)]

    def _trades(self, lower: Sequence[Sequence[Setting]]) -> Iterator[Design]:
        """Of two steps or three, with at least one that goes lower and one that goes higher."""
        best, higher = self._best, [self._higher(step) for step in self._steps]
        usd = [
            {each: self._evidence.likely_usd(step, each) for each in (best[step], *lower[step], *higher[step])}
            for step in self._steps
        ]
        needed = _WORTH_A_DETOUR * self._evidence.usd(best)
        for steps in (*combinations(self._steps, 2), *combinations(self._steps, 3)):
            ways = product(*([*lower[step], *higher[step]] for step in steps)) if any(lower[s] for s in steps) else ()
            for settings in ways:
                moves = list(zip(steps, settings, strict=True))
                saving = sum(usd[step][best[step]] - usd[step][setting] for step, setting in moves)
                if saving > needed and any(setting in higher[step] for step, setting in moves):
                    yield reduce(lambda design, move: changed(design, *move), moves, best)

    def _order_of_trades(self, design: Design) -> tuple[int, float]:
        """The simplest first, and of those the strongest, whose failure rules out the most."""
        steps = [step for step in self._steps if design[step] != self._best[step]]
        ranks = (sorted(self._space.options[step], key=self._strength).index(design[step]) for step in self._steps)
        return len(steps), -sum(ranks)

    def _strength(self, setting: Setting) -> tuple[float, int]:
        return self._space.price(setting), setting.effort_rank

    async def _try_the_unlikely(self) -> bool:
        """What the assumptions would never try, for a round or two each."""
        designs = list(dict.fromkeys([*self._pairs_lowered(), *self._steps_raised()]))
        await self._evidence.look_ahead(designs)
        for design in designs:
            if await self._take(design, is_doubted=True):
                return True
        return False

    def _pairs_lowered(self) -> Iterator[Design]:
        """Two steps may work on one model, and not on two."""
        for model, steps in product(self._space.models, combinations(self._steps, 2)):
            design = self._best
            for step in steps:
                setting = self._space.on_model(step, model, self._space.original[step])
                if setting is None or self._space.prices[model] >= self._space.prices[design[step].model]:
                    break
                design = changed(design, step, setting)
            else:
                if self._promises(design):
                    yield design

    def _steps_raised(self) -> Iterator[Design]:
        """A better answer can pay for itself, by sending fewer cases on or by shortening a loop."""
        best = self._best
        for step in self._steps if len(best) > 1 else ():
            higher = self._higher(step)
            own = [each for each in higher if each.model == best[step].model]
            next_model = [each for each in higher if each.model != best[step].model]
            yield from (changed(best, step, setting) for setting in (*own[-1:], *next_model[:1]))

    def _promises(self, design: Design) -> bool:
        evidence, best = self._evidence, self._best
        saving = sum(evidence.likely_usd(s, best[s]) - evidence.likely_usd(s, design[s]) for s in self._steps)
        return saving > _WORTH_A_DETOUR * evidence.usd(best)

    def _hoped_saving(self, design: Design) -> float:
        """The share of the cost that it saves if all goes well."""
        evidence, best = self._evidence, self._best
        steps = [step for step in self._steps if design[step] != best[step]]
        saving = sum(evidence.step_usd(best, step) - evidence.least_usd(best, step, design[step]) for step in steps)
        return saving / usd if (usd := evidence.usd(best)) else 0


def on_one_model(evidence: Evidence) -> Iterator[Design]:
    """The cheapest design of all, and then each model for every step, at the original's efforts."""
    space = evidence.space
    yield tuple(space.plain(step)[0] if space.plain(step) else own for step, own in enumerate(space.original))
    for model in space.models:
        yield tuple(space.on_model(step, model, own) or own for step, own in enumerate(space.original))
