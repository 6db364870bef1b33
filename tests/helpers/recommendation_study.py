"""Draws comparisons of several designs whose truth is known. Run it to print the table in statistics.md."""

import argparse
from collections import Counter
from typing import NamedTuple

import numpy as np
from statistics_study import grouped, repeated, single

from tierroute.benchmarks.statistics.selection import Scores

SIZES = (30, 200, 1000, 4000)
MARGIN = 0.02
PAST = 0.0201
"""As close to the margin as a design can be and still be a wrong choice."""


class World(NamedTuple):
    """Designs by rising cost, each `behind` the best by that much.

    A unit is contested with the chance `contested`. On those, each design is right by its own luck, once for the whole
    unit or else in each trial. On the rest all are right. The best is right on the share `top` of the contested.
    """

    behind: tuple
    contested: float
    top: float = 0.6
    sizes: object = single
    whole: bool = False
    margin: float = MARGIN
    drops: float = 0

    def draw(self, rng, cases):
        sizes = self.sizes(rng, cases)
        unit = np.repeat(np.arange(len(sizes)), sizes)
        chances = self.top - np.array(self.behind)[:, None] / self.contested
        assert chances.min() >= 0
        luck = rng.random((len(chances), len(sizes)))[:, unit] if self.whole else rng.random((len(chances), len(unit)))
        right = (luck < chances) | (rng.random(len(sizes)) >= self.contested)[unit]
        # The worst kind of drop: a design that is behind loses only trials that it would have got wrong.
        dropped = ~right & (rng.random(right.shape) < self.drops) & (np.array(self.behind)[:, None] > 0)
        return Scores(right, ~dropped, unit, self.margin)


JUST_PAST = {
    "One design": World((PAST, 0), 0.2),
    "One, which never wins a case": World((PAST, 0), PAST, top=1),
    "Nine designs": World((*[PAST] * 9, 0), 0.2),
    "Nine, which never win a case": World((*[PAST] * 9, 0), 0.1, top=1),
    "Nine, rare disagreement": World((*[PAST] * 9, 0), 0.03, top=0.9),
    "A ladder of 1-point steps": World((0.0401, 0.0301, PAST, 0.01, 0), 0.2),
    "Four, with repeats": World((*[PAST] * 4, 0), 0.2, sizes=repeated),
    "Four, in groups": World((*[PAST] * 4, 0), 0.2, sizes=grouped),
    "One, in groups that fail whole": World((PAST, 0), PAST, top=1, sizes=grouped, whole=True),
    "Four, in groups that fail whole": World((*[PAST] * 4, 0), 0.1, top=0.9, sizes=grouped, whole=True),
    "Four, which drop half their mistakes": World((*[PAST] * 4, 0), 0.1, drops=0.5),
    "One, margin 0.1": World((0.1001, 0), 0.3, top=0.8, margin=0.1),
    "Four, margin 0.1": World((*[0.1001] * 4, 0), 0.3, top=1, margin=0.1),
    "One, margin 0.1, in groups that fail whole": World((0.1001, 0), 0.2, top=1, sizes=grouped, whole=True, margin=0.1),
}
WITH_AN_EQUAL = {
    "Two equal, 2% disagree": World((0, 0), 0.04, top=0.5),
    "Two equal, 10% disagree": World((0, 0), 0.2, top=0.5),
    "Two equal, 10% disagree, margin 0.05": World((0, 0), 0.2, top=0.5, margin=0.05),
    "Two equal, with repeats": World((0, 0), 0.2, top=0.5, sizes=repeated),
    "Two equal, in groups": World((0, 0), 0.2, top=0.5, sizes=grouped),
    "Two equal, and one 10 points behind": World((0.1, 0, 0), 0.2),
    "Two equal, and three just past the margin": World((*[PAST] * 3, 0, 0), 0.2),
}


def study(world, cases, draws):
    """The share of comparisons that recommend a design past the margin, an equal of the dearest, or none."""
    rng, counts, designs = np.random.default_rng(cases), Counter(), range(len(world.behind))
    for _ in range(draws):
        scores = world.draw(rng, cases)
        # The order of the rivals changes only how soon a design is turned down.
        chosen = scores.first_as_good(designs, np.argsort(-scores.right.sum(axis=1)).tolist())
        counts.update(
            none=int(chosen is None),
            wrong=int(chosen is not None and world.behind[chosen] > world.margin),
            found=int(chosen in designs[:-1] and world.behind[chosen] == 0),
        )
    return {outcome: count / draws for outcome, count in counts.items()}


def _print_table(worlds, outcomes, draws):
    for name, world in worlds.items():
        found = [study(world, cases, draws) for cases in SIZES]
        cells = (" / ".join(f"{100 * each[outcome]:.1f}" for each in found) for outcome in outcomes)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--draws", type=int, default=1000)
    draws = parser.parse_args().draws
    _print_table(JUST_PAST, ("wrong", "none"), draws)
    print()
    _print_table(WITH_AN_EQUAL, ("found", "wrong", "none"), draws)
