"""How near `tune` comes to a planted best design, what it spends, and how often it ships one past the margin.

It runs the real search and the real confirmation, with arithmetic in place of the simulator.
"""

import argparse
import asyncio
from functools import cache
from typing import NamedTuple

import numpy as np
from planted_workflows import Planted, PlantedEvaluator, Shape, cases_of

from tierroute.benchmarks.tune.search.finding import find
from tierroute.benchmarks.tune.search.goals import goal_named
from tierroute.benchmarks.tune.search.split import split

# The search's rules were chosen on these, with seeds from 1,000,000 up.
FOR_DEVELOPMENT = {
    "independent": Shape((4,)),
    "one either-or": Shape((3,), either=1),
    "one lengthening": Shape((4,), longer=1, free_text=True),
    "slight harm": Shape((4,), harm=(0.4, 2.5)),
}
REPORTED = {
    "Two pairs in which either step must be strong": Shape((3, 4, 5), either=2),
    "One such pair, a step that lengthens another, free text": Shape((3, 4, 5), either=1, longer=1, free_text=True),
    "Two steps that need the same model, and a rare step": Shape((3, 4, 5), matched=1, rare=1),
    "Three steps that interact": Shape((3, 4, 5), both=1),
    "Starting from Sonnet, with one pair and a rare step": Shape((3, 4, 5), either=1, rare=1, original="sonnet"),
}
NEAR_THE_MARGIN = {"Losses of 0.5 to 2 margins": Shape((3, 4, 5), either=1, harm=(0.5, 2))}
SIZES = [(600, 0.05), (1500, 0.02)]


class Draw(NamedTuple):
    is_near_best: bool
    is_past_margin: bool
    of_grid: float
    of_model_grid: float
    of_original: float
    rounds: int


@cache
def _split(cases, margin):
    return split(cases_of(cases), margin)


def searched(planted, *, goal="cost", max_cost=None, max_usd=1e6, in_batches=False):
    evaluator, cases = PlantedEvaluator(planted, max_usd), _split(len(planted.cases), planted.margin)
    options = {"margin": planted.margin, "max_usd": max_usd, "in_batches": in_batches}
    return asyncio.run(find(planted.space, evaluator, cases, goal_named(goal, max_cost), **options)), evaluator


def draw(planted, **options):
    finding, evaluator = searched(planted, **options)
    accuracies, costs = planted.grid()
    before, usd_before = planted.truth(planted.space.original)
    after, usd = planted.truth(finding.finalist if finding.answer == "tuned" else planted.space.original)
    is_past_margin, best = after < before - planted.margin, costs[accuracies >= before - planted.margin].min()
    at_high_effort, spent = costs[(slice(2, None, 3),) * planted.size], evaluator.spent_usd / len(planted.cases)
    shares = (spent / each for each in (costs.sum(), at_high_effort.sum(), usd_before))
    return Draw(usd <= 1.1 * best and not is_past_margin, is_past_margin, *shares, evaluator.rounds)


def draws(shape, seeds, cases, margin):
    return [draw(Planted(shape, seed, cases=cases, margin=margin)) for seed in seeds]


def row(name, found):
    near, past, of_grid, of_model_grid, of_original, _ = np.array(found, float).T
    spent = " | ".join(f"{np.median(shares):.1%}, {shares.max():.1%}" for shares in (of_grid, of_model_grid))
    spent += f" | {np.median(of_original):.1f}, {of_original.max():.1f}"
    return f"| {name} | {near.sum():.0f} of {len(found)} | {past.sum():.0f} | {spent} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=50, help="for each shape and size")
    parser.add_argument("--development", action="store_true", help="use the shapes that the rules were chosen on")
    given = parser.parse_args()
    shapes, first = (FOR_DEVELOPMENT, 1_000_000) if given.development else (REPORTED, 0)
    print("| Shape | Within 10% | Past the margin | Of the grid | Of the grid of models | Runs of the original |")
    for cases, margin in SIZES:
        print(f"{cases:,} cases, margin {margin}")
        together = []
        for name, shape in (shapes if given.development else shapes | NEAR_THE_MARGIN).items():
            found = draws(shape, range(first, first := first + given.draws), cases, margin)
            together += found if name in shapes else []
            print(row(name, found), flush=True)
        print(row("All with a planted best design", together))
