"""Seeded chains of steps whose best design is known, because their error rates and their tokens are planted.

Each step needs some model and effort, and below that it spoils a share of the cases. Any step can also slip by
chance, and some cases no design gets right. One such workflow can be run as arithmetic, which is quick, or through the
simulator. Nothing here says anything of Claude.
"""

import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from itertools import combinations

import numpy as np

from tierroute import Case, Prompt, Router
from tierroute.benchmarks.compare.conclusion import conclude
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.compare.trials.designs import SavedDesign
from tierroute.benchmarks.tune.search.evaluator import ORIGINAL, TUNED, CapReached, Outcome
from tierroute.benchmarks.tune.search.space import Setting, Space
from tierroute.testing import Reply, Simulator

MODELS, EFFORTS = ("haiku", "sonnet", "opus"), ("low", "medium", "high")
OPTIONS = [Setting(model, effort) for model in MODELS for effort in EFFORTS]
OUTPUT_PRICES = np.array([0.5, 10, 20]) / 1e6  # Input costs a fifth.
INPUT_TOKENS = 100


@dataclass(frozen=True)
class Shape:
    """What a kind of workflow has. The first four count pairs of an earlier step and a later one.

    Attributes:
        either: Unless the earlier step has a stronger model than it needs, the later one needs a stronger one.
        longer: Unless it has, the later one writes three times as much.
        matched: They fail unless they have the same model.
        both: As `either`, but the later step needs two earlier ones to be stronger.
        rare: How many steps only a quarter of the cases reach.
        free_text: Whether each setting words its answer in its own way, so that no later request is shared.
        harm: The range of the share of cases that a step spoils if it is too weak, in margins.
        slips: The range of the share of cases that any design gets wrong by chance, in margins.
    """

    steps: tuple[int, ...]
    either: int = 0
    longer: int = 0
    matched: int = 0
    both: int = 0
    rare: int = 0
    free_text: bool = False
    harm: tuple[float, float] = (2.5, 12)
    slips: tuple[float, float] = (0, 0.25)
    original: str = "opus"


@cache
def cases_of(count):
    return [Case(str(number), f"case {number}", {"output": "ok"}) for number in range(count)]


class Planted:
    def __init__(self, shape, seed, *, cases, margin):
        rng = np.random.default_rng(seed)
        self.seed, self.cases, self.margin, self._free_text = seed, cases_of(cases), margin, shape.free_text
        self.size = size = int(rng.choice(shape.steps))
        tops = MODELS.index(shape.original) + 1
        self._needs = rng.choice(tops, size, p=np.array([3, 2, 1][:tops]) / sum([3, 2, 1][:tops]))
        self._efforts = rng.choice(3, size, p=[0.5, 0.3, 0.2])
        self._harm = np.minimum(margin * np.exp(rng.uniform(*np.log(shape.harm), size)), 0.6)
        self._tokens = np.exp(rng.uniform(np.log(60), np.log(400), size))
        self._thinking = np.array([rng.uniform(0.4, 0.8), rng.uniform(0.8, 0.95), 1])
        self._slip, self._hopeless = margin * rng.uniform(*shape.slips) / size, rng.random(cases) < 0.08
        self._plant_interactions(shape, rng, tops)
        self._reach = np.ones(size)
        self._reach[rng.choice(range(1, size - 1), shape.rare, replace=False)] = 0.25
        self._harm = np.minimum(self._harm / self._reach, 0.9)
        self._reached = rng.random((size, cases)) < self._reach[:, None]
        self._difficulty, self._length = rng.random((size, cases)), rng.uniform(0.5, 1.5, (size, cases))
        original = (Setting(shape.original, "high"),) * size
        prices = {model: 1.2e6 * price for model, price in zip(MODELS, OUTPUT_PRICES, strict=True)}
        self.space = Space([f"step{n}" for n in range(size)], [OPTIONS] * size, original, prices)
        self._draws = cache(self._draws)

    def _plant_interactions(self, shape, rng, tops):
        pairs = [tuple(pair) for pair in rng.permutation([*combinations(range(self.size), 2)])]
        self._either, self._longer, self._matched = (
            [pairs.pop() for _ in range(count)] for count in (shape.either, shape.longer, shape.matched)
        )
        self._both = [tuple(sorted(rng.choice(self.size, 3, replace=False))) for _ in range(shape.both)]
        for steps in (*self._either, *self._longer, *self._both):  # So that there is a stronger model to be had.
            self._needs[[*steps]] = np.minimum(self._needs[[*steps]], tops - 2)
        pairs = (*self._either, *self._longer, *self._matched, *self._both)
        self._telling = {step for steps in pairs for step in steps[:-1]}

    def rates(self, step, options):
        """How often a step is too weak, and its mean output tokens. `options` are indices, or arrays of them."""
        model, effort = [each // 3 for each in options], options[step] % 3

        def is_rough(earlier):
            return model[earlier] <= self._needs[earlier]

        is_raised = (
            sum(sum(map(is_rough, steps[:-1])) for steps in (*self._either, *self._both) if steps[-1] == step) > 0
        )
        needs = self._needs[step] + is_raised
        is_weak = (model[step] < needs) | ((model[step] == needs) & (effort < self._efforts[step]))
        is_weak = is_weak | (sum(model[first] != model[step] for first, second in self._matched if second == step) > 0)
        is_longer = sum(is_rough(first) for first, second in self._longer if second == step) > 0
        return is_weak * self._harm[step], self._tokens[step] * self._thinking[effort] * (1 + 2 * is_longer)

    def expected(self, options):
        """The true accuracy and the true cost of a case."""
        accuracy, usd = 0.92, 0
        for step in range(self.size):
            harm, tokens = self.rates(step, options)
            accuracy = accuracy * (1 - self._reach[step] * (1 - (1 - harm) * (1 - self._slip)))
            usd = usd + self._reach[step] * (tokens + INPUT_TOKENS / 5) * OUTPUT_PRICES[options[step] // 3]
        return accuracy, usd

    def truth(self, design):
        return self.expected([OPTIONS.index(each) for each in design])

    def grid(self):
        """`expected` for every design, with an axis for each step."""
        return np.broadcast_arrays(*self.expected(np.ix_(*[range(len(OPTIONS))] * self.size)))

    def told(self, step, option):
        """What later steps can tell of the setting that a step had, from its answer."""
        return option if self._free_text else option // 3 * 3 if step in self._telling else 0

    def _draws(self, step, options):
        """By case: whether the step spoils it, its output tokens, and its cost. The last of `options` is its own."""
        harm, tokens = self.rates(step, options)
        slips = np.random.default_rng([self.seed, step, *options]).random(len(self.cases)) < self._slip
        spoils = (self._difficulty[step] < harm) | slips | (self._hopeless & (step == self.size - 1))
        tokens = np.round(tokens * self._length[step])
        usd = (tokens + INPUT_TOKENS / 5) * OUTPUT_PRICES[options[step] // 3]
        return spoils & self._reached[step], tokens, usd * self._reached[step]

    def requests(self, design):
        """For each step: what tells its requests from others', which cases are spoiled by then, and its draws."""
        options, spoiled_at = [OPTIONS.index(each) for each in design], np.full(len(self.cases), self.size)
        for step, option in enumerate(options):
            key = (*(self.told(*each) for each in enumerate(options[:step])), option)
            spoils, _, usd = self._draws(step, key)
            after = np.where(spoils, np.minimum(spoiled_at, step), spoiled_at)
            yield key, spoiled_at, after, usd
            spoiled_at = after

    def simulated(self):
        """A router and its simulator. Every case reaches every step there."""
        assert self._reach.min() == 1
        simulator, names = Simulator(respond=self._respond), self.space.steps
        steps = [
            Prompt(name, model=own.model, effort=own.effort, prompt=f"{name} {'word ' * 120}", cache=False, next=after)
            for name, own, after in zip(names, self.space.original, [*names[1:], None], strict=True)
        ]
        return Router(*steps, client=simulator.async_client()), simulator

    def _respond(self, request):
        step, case = int(request.system.split()[0].removeprefix("step")), int(request.text.split()[1])
        option = OPTIONS.index(Setting(request.model.split("-")[1], request.body["output_config"]["effort"]))
        spoils, tokens, _ = self._draws(step, (*map(int, re.findall(r"style (\d)", request.text)), option))
        word = "spoiled" if spoils[case] or "spoiled" in request.text else "ok"
        text = word if step == self.size - 1 else f"{word} style {self.told(step, option)}"
        return Reply(text, usage={"input_tokens": INPUT_TOKENS, "output_tokens": int(tokens[case])})


class PlantedEvaluator:
    """Runs a planted workflow as arithmetic, and pays for each distinct request once."""

    scoring_usd = 0.0

    def __init__(self, planted, max_usd):
        self._planted, self._max_usd, self._paid = planted, max_usd, {}
        self.spent_usd, self.rounds = 0.0, 0

    async def run(self, designs, cases, *, keep_usd):
        self.rounds += 1
        found = [self._outcomes(design, cases) for design in designs]
        if self.spent_usd > self._max_usd - keep_usd:
            raise CapReached
        return found

    async def compare(self, design, cases):
        designs = {ORIGINAL: self._planted.space.original} | (
            {TUNED: design} if design != self._planted.space.original else {}
        )
        trials = {name: [*map(_trial, cases, self._outcomes(each, cases))] for name, each in designs.items()}
        entrants = [SavedDesign(name, {}) for name in designs]
        return conclude(entrants, cases, trials, repeats=1, margin=self._planted.margin, escalation=None)

    def _outcomes(self, design, cases):
        planted, at, costs = self._planted, np.array([int(case.id) for case in cases]), []
        for key, before, after, usd in planted.requests(design):
            paid = self._paid.setdefault(key, np.zeros((planted.size + 1, len(planted.cases)), bool))
            self.spent_usd += usd[at][~paid[before[at], at]].sum()
            paid[before[at], at], is_right = True, after[at] == planted.size
            costs.append(usd[at])
        by_step = np.array(costs).T
        return [*map(Outcome, is_right.tolist(), by_step.sum(axis=1).tolist(), by_step.tolist())]


def _trial(case, outcome):
    verdict, usd = "correct" if outcome.is_right else "wrong", Decimal(f"{outcome.usd:.9f}")
    return Trial(
        case=case.id, subtype="success", outcome=verdict, cost_usd=usd, output="ok" if outcome.is_right else ""
    )
