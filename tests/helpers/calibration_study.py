"""Calibrates on samples of traffic whose truth is known, and counts the times that it says the target is met.

Run it to print the table in docs/background/statistics.md. Give it the MBPP outcomes to add their rows.
"""

import argparse
import json
import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from outcome_tables import worked_answer

from tierroute import calibrate
from tierroute.benchmarks.calibrate.api import SIGNALS
from tierroute.benchmarks.calibrate.outcomes.columns import table_of
from tierroute.benchmarks.calibrate.outcomes.lines import read_outcomes
from tierroute.steps.kinds.answer_features import Answer

SIZES = (100, 400, 1600)
POPULATION = 10_000
LOSS = {"max_loss": 0.03}


def outcome(correct, cost, **signals):
    return {"correct": correct, "cost_usd": cost, **signals}


def four_models_just_outside(draw):
    """Each is 3.5 points worse than the dearest, and errs on cases of its own."""
    cheaper = {f"m{n}": outcome(draw.random() < 0.895, n) for n in range(1, 5)}
    return [{"tiers": cheaper | {"top": outcome(draw.random() < 0.93, 10)}}]


def three_checks_just_outside(draw):
    """Each cheap model has a check that lets 3.5 points' worth of wrong answers through."""
    lucks = {f"m{n}": draw.random() for n in range(3)}
    cheaper = {model: outcome(luck > 0.25, 1, check_passed=luck > 0.215) for model, luck in lucks.items()}
    return [{"tiers": cheaper | {"top": outcome(True, 10)}}]


def a_confidence(draw):
    score, luck = draw.random(), draw.random()
    cheap = outcome(luck > 0.04 + 0.8 * (1 - score) ** 4, 1, score=round(score, 3))
    return [{"tiers": {"cheap": cheap, "top": outcome(luck > 0.04, 10)}}]


def an_equal_model(draw):
    luck = draw.random()
    return [{"tiers": {"cheap": outcome(luck < 0.9, 1), "top": outcome(0.01 < luck < 0.91, 10)}}]


def groups_just_outside(draw):
    """The cheap model fails all five cases of one customer in 29."""
    is_hard = draw.random() < 0.035
    return [{"tiers": {"cheap": outcome(not is_hard, 1), "top": outcome(True, 10)}}] * 5


def long_tailed_costs(draw):
    size, [line] = math.exp(draw.gauss(0, 1.2) - 0.72), a_confidence(draw)
    return [{"tiers": {model: each | {"cost_usd": each["cost_usd"] * size} for model, each in line["tiers"].items()}}]


def an_answers_text(draw):
    """A fifth of the answers look shaky, and most of those are wrong. So are 4% of the others."""
    is_shaky = draw.random() < 0.2
    cheap = outcome(draw.random() > (0.7 if is_shaky else 0.04), 1, output=worked_answer(draw, is_shaky))
    return [{"tiers": {"cheap": cheap, "top": outcome(True, 10)}}]


@dataclass
class World:
    """`units` are all the traffic, as lists of the cases that belong together."""

    units: list
    options: dict

    @classmethod
    def made_up(cls, unit, options, size=POPULATION):
        draw = random.Random(0)
        return cls([unit(draw) for _ in range(size)], options)

    def sample(self, cases, seed):
        units = random.Random(seed).choices(self.units, k=cases // len(self.units[0]))
        return [line | {"id": None, "group": number} for number, unit in enumerate(units, 1) for line in unit]

    @cached_property
    def whole(self):
        return table_of(*read_outcomes([line for unit in self.units for line in unit], None), SIGNALS)


MADE_UP = {
    "Four models, each just outside": (four_models_just_outside, LOSS),
    "Three checks, each just outside": (three_checks_just_outside, LOSS),
    "A model just outside, in groups of 5": (groups_just_outside, LOSS),
    "An equal model": (an_equal_model, LOSS),
    "A confidence": (a_confidence, LOSS),
    "A confidence, with a limit on long-tailed costs": (long_tailed_costs, {"max_cost": 3}),
}


def scoring_all(rung, whole):
    model, blank = rung.learned.gain.refit(), [""] * len(whole)
    outputs, texts = (blank if each is None else each for each in (whole.tiers[rung.model].output, whole.text))
    scores = np.array([model.score(Answer(*case)) for case in zip(outputs, texts, strict=True)])
    return replace(rung, learned=rung.learned._replace(gain=replace(rung.learned.gain, scores=scores)))


def truly_meets(result, whole):
    policy = result.chosen.policy
    if result.kind == "text":
        gain = policy.gain
        scores = gain.features.transform(whole.text) @ gain.weights + gain.intercept
        policy = replace(policy, gain=replace(gain, scores=scores))
    if result.kind == "cascade":
        policy = replace(policy, rungs=[scoring_all(rung, whole) if rung.learned else rung for rung in policy.rungs])
    correct, cost = policy.apply(whole)
    if result.target.max_cost is not None:
        return cost.mean() <= result.target.max_cost
    return whole.tiers[whole.strongest].correct.mean() - correct.mean() <= result.target.max_loss


def estimate_is_within(result):
    most = result.target.max_cost
    return -result.difference <= result.target.max_loss + 1e-12 if most is None else result.cost <= most


def study(world, cases, draws):
    """Counts of (`shown` or `estimate`, whether the policy truly meets the target)."""
    counts = Counter()
    for seed in range(draws):
        result = calibrate(world.sample(cases, seed), **world.options)
        is_true = bool(truly_meets(result, world.whole))
        counts["shown", is_true] += result.target_met
        counts["estimate", is_true] += estimate_is_within(result)
    return counts


def cell(world, cases, draws):
    counts = study(world, cases, draws)
    return "{} / {} ({} / {})".format(*(counts[rule, is_true] for rule in ("shown", "estimate") for is_true in (0, 1)))


def print_table(mbpp, draws):
    losses = {"1 point": 0.01, "3 points": 0.03} if mbpp else {}
    real = {f"MBPP, at {name}": World(mbpp, {"max_loss": loss, "signals": ["check"]}) for name, loss in losses.items()}
    print(f"| Traffic | {' | '.join(f'{size:,} cases' for size in SIZES)} |\n|{'---|' * (len(SIZES) + 1)}")
    for name, world in (real | {name: World.made_up(*recipe) for name, recipe in MADE_UP.items()}).items():
        print(f"| {name} | {' | '.join(cell(world, size, draws) for size in SIZES)} |", flush=True)


def print_learned(mbpp, draws):
    """Policies that learn from text are slow to fit, so they get a fifth of the draws."""
    if mbpp:
        print(f"\nOf {draws}, MBPP with its text too, 100 cases: {cell(World(mbpp, {'max_loss': 0.01}), 100, draws)}")
    answers = World.made_up(an_answers_text, {"max_loss": 0.05}, size=2_000)
    print(f"Of {draws}, an answer's text, at 5 points, 300 cases: {cell(answers, 300, draws)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mbpp", nargs="?", type=Path)
    parser.add_argument("--draws", type=int, default=100)
    arguments = parser.parse_args()
    lines = arguments.mbpp.read_text(encoding="utf-8").split("\n") if arguments.mbpp else []
    units = [[json.loads(line)] for line in lines if line]
    print(f"Of {arguments.draws} draws: said to be met, falsely / rightly (and if the estimate alone decided)\n")
    print_table(units, arguments.draws)
    print_learned(units, math.ceil(arguments.draws / 5))
