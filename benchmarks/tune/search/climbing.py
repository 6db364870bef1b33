"""The search for the other goals: it takes any change that beats the best design so far, until none does."""

from collections.abc import Awaitable, Callable, Iterator
from itertools import permutations

from tierroute.benchmarks.tune.search.evidence import Evidence
from tierroute.benchmarks.tune.search.least_cost import on_one_model
from tierroute.benchmarks.tune.search.space import Design, Setting, changed

Beats = Callable[[Design, Design], Awaitable[bool]]


class Climb:
    """Leaves what it has found in `evidence.best`. `ceiling` is the most that a design which wins could cost."""

    def __init__(self, evidence: Evidence, beats: Beats, ceiling: Callable[[], float]) -> None:
        self._evidence, self._space, self._beats, self._ceiling = evidence, evidence.space, beats, ceiling
        self._former = {evidence.best}

    async def run(self) -> None:
        await self._take_each([*on_one_model(self._evidence)])
        while await self._change_each_step() or await self._take_each([*self._trades()]):
            pass

    async def _change_each_step(self) -> bool:
        before = self._evidence.best
        for step in self._evidence.dearest_first(before):
            options = sorted(self._space.options[step], key=self._space.weight)
            await self._take_each([changed(self._evidence.best, step, setting) for setting in options])
        return self._evidence.best != before

    async def _take_each(self, designs: list[Design]) -> bool:
        evidence, before = self._evidence, self._evidence.best
        await evidence.look_ahead([each for each in designs if self._may_win(each)])
        for design in designs:
            if self._may_win(design) and await self._beats(design, evidence.best):
                evidence.best = design
                self._former.add(design)  # Chance could otherwise lead round in a circle.
        return evidence.best != before

    def _may_win(self, design: Design) -> bool:
        return design not in self._former and self._least_usd(design) <= self._ceiling()

    def _trades(self) -> Iterator[Design]:
        """One step takes the next dearer model, and another the next cheaper."""
        best = self._evidence.best
        for up, down in permutations(range(len(best)), 2):
            if (dearer := self._next_model(up, +1)) and (cheaper := self._next_model(down, -1)):
                yield changed(changed(best, up, dearer), down, cheaper)

    def _next_model(self, step: int, way: int) -> Setting | None:
        now, prices = self._evidence.best[step], self._space.prices
        models = (model for model in self._space.models[::way] if way * prices[model] > way * prices[now.model])
        return next(filter(None, (self._space.on_model(step, model, now) for model in models)), None)

    def _least_usd(self, design: Design) -> float:
        evidence, best = self._evidence, self._evidence.best
        steps = [step for step, setting in enumerate(design) if setting != best[step]]
        return evidence.usd(best) + sum(
            evidence.least_usd(best, step, design[step]) - evidence.step_usd(best, step) for step in steps
        )
