"""Estimates the typical cost of a workflow over many messages, without calling a model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from tierroute.benchmarks.forecast.assumptions import (
    ITEMS,
    OUTPUT_TOKENS,
    TOOL_RESULT_TOKENS,
    TOOL_TURNS,
    Assumptions,
    ByStep,
    Guesses,
    by_step,
    checked_shares,
)
from tierroute.benchmarks.forecast.calls import StepCalls, Visit
from tierroute.benchmarks.forecast.messages import Messages, MessageSizes
from tierroute.benchmarks.forecast.paths import Position, PricedPath
from tierroute.benchmarks.forecast.plans import Plan
from tierroute.benchmarks.forecast.tokens import DEFAULT_ENCODING, TokenCounter
from tierroute.router.router import Router
from tierroute.schemas.limits import Budget
from tierroute.schemas.results import Cost, Value
from tierroute.schemas.spec import exact
from tierroute.steps.costs.ceiling import dollars
from tierroute.steps.kinds.base import BaseStep, ModelUse


class StepForecast(Value):
    """What one step would spend on one model, over all messages, entering it or not.

    The prompt sizes are those of its first call.
    """

    step: str
    model: str
    visits_per_message: float
    prompt_tokens_median: int
    prompt_tokens_p95: int
    cost_per_message_usd: Cost
    cost_usd: Cost


class PathForecast(Value):
    """`cost_usd` is the total if every message took this path."""

    steps: list[str]
    cost_per_message_usd: Cost
    cost_usd: Cost


class Forecast(Value):
    """An estimate that is only as good as its `assumptions`. It is no ceiling: budgets are."""

    messages: int
    cost_per_message_usd: Cost
    cost_usd: Cost
    steps: list[StepForecast]
    cheapest_path: PathForecast
    dearest_path: PathForecast
    assumptions: Assumptions
    warnings: list[str]


def forecast(
    router: Router[Any],
    messages: Messages,
    *,
    column: str | None = None,
    output_tokens: ByStep = OUTPUT_TOKENS,
    tool_turns: ByStep = TOOL_TURNS,
    tool_result_tokens: ByStep = TOOL_RESULT_TOKENS,
    items: ByStep = ITEMS,
    upgraded_turns: ByStep | None = None,
    shares: Mapping[str, Mapping[str, float]] | None = None,
    cache_hit_rate: float = 1,
    encoding: str = DEFAULT_ENCODING,
) -> Forecast:
    """Estimate what `router` would spend on `messages`. It calls no model and no tool, and needs no key.

    Args:
        messages: The path of a table, of a folder of .eml and .txt files or of one message; or the messages themselves.
        column: The table's column of messages, `text` by default.
        output_tokens: The length of each reply, thinking included. One number, or by step, with `*` for the rest.
        tool_turns: The tool calls in each visit to a `Loop`, one after another. One number, or by step.
        tool_result_tokens: The length of each tool result. One number, or by step.
        items: The length of the list that an `Each` works through. One number, or by step.
        upgraded_turns: The turns of a visit that an `Upgrade` discards. By default a write and the answer, if listed.
        shares: How many of a step's runs go to another, as in `{"triage": {"review": 0.05}}`. The rest split equally.
        cache_hit_rate: How often a step finds its prefix still in the cache, after its first call has written it.
        encoding: The tiktoken encoding that counts the text.

    Raises:
        InputError: The messages cannot be read, an assumption does not fit the workflow, or tiktoken has no table.
    """
    guesses = Guesses(
        output_tokens=by_step(output_tokens),
        tool_turns=by_step(tool_turns),
        tool_result_tokens=by_step(tool_result_tokens),
        items=by_step(items),
        upgraded_turns={} if upgraded_turns is None else by_step(upgraded_turns),
        shares=checked_shares(shares or {}),
        cache_hit_rate=cache_hit_rate,
    )
    plan, counter = Plan(router.workflow, guesses), TokenCounter(encoding)
    sizes = MessageSizes(messages, column, counter)
    estimate = _WorkflowEstimate(plan, sizes, counter, runs=1)
    cheapest, dearest = (plan.ways.extreme_path(pick, estimate.usd_at) for pick in (min, max))
    return Forecast(
        messages=sizes.counts.total(),
        steps=[step.summary() for step in estimate.steps],
        cheapest_path=_path(cheapest, sizes),
        dearest_path=_path(dearest, sizes),
        assumptions=plan.all_assumptions(),
        warnings=[
            *sizes.warnings(),
            *dict.fromkeys(warning for step in estimate.steps for warning in step.warnings()),
            *estimate.warnings,
            *_over_budget("The dearest path", dearest.usd, plan.workflow.budget),
        ],
        **_costs(sum(step.usd for step in estimate.steps), sizes),
    )


class _WorkflowEstimate:
    """What the router, or a branch that each message `runs` so many times, spends. `usd_at` is for one of its runs."""

    def __init__(self, plan: Plan, sizes: MessageSizes, counter: TokenCounter, runs: float) -> None:
        self._plan, self._sizes, self._counter, self._runs = plan, sizes, counter, runs
        self.steps: list[_StepEstimate] = []
        self.usd_at: dict[Position, float] = defaultdict(float)
        self.warnings: list[str] = []
        for step in plan.workflow.steps.values():
            for use in step.model_uses:
                self._add_calls(step, use)
            if step.name in plan.branches:
                self._add_branches(step)
            if step.turn_upgrade:  # Its two models share each visit, and its budget.
                typical = sum(each.typical_usd for each in self.steps[-2:])
                self.warnings += _over_budget(f"{plan.prefix}{step.name}: a typical visit", typical, step.limits)
            for name in (name for name, tool in step.toolbox.items() if tool.calls_models):
                self.warnings.append(f"{plan.prefix}{step.name}: what its subagent {name} spends is not counted.")
            if step.is_hosted:
                left_out = "its runtime fee, its searches and the service's own prompt are not counted"
                self.warnings.append(f"{plan.prefix}{step.name}: {left_out}, and its budget is a soft cap.")

    @property
    def usd_per_run(self) -> float:
        return sum(self._plan.ways.reached[at] * usd for at, usd in self.usd_at.items())

    def _add_calls(self, step: BaseStep, use: ModelUse) -> None:
        def estimate(use: ModelUse) -> _StepEstimate:
            calls = StepCalls(self._plan.workflow, step, use, self._plan.assumed, self._counter)
            return _StepEstimate(calls, self._plan, self._sizes, self._runs)

        self.steps.append(own := estimate(use))
        own.fallbacks = [
            estimate(use._replace(model=each.id)) for each in self._plan.workflow.fallbacks(step, use.model)
        ]
        for at, usd in own.usd_at.items():
            self.usd_at[at] += usd

    def _add_branches(self, step: BaseStep) -> None:
        """Items share the message's length. A branch with no item reads the message, and the outputs so far."""
        plan, items = self._plan, self._plan.assumed.items.get(step.name, 1)
        shown = 0 if step.items_from else plan.shown_tokens(step.name)
        sizes = self._sizes.changed(lambda size: size // items + shown)
        reached = {at: share for at, share in plan.ways.reached.items() if at.step == step.name}
        runs = self._runs * sum(reached.values()) * items
        branches = [_WorkflowEstimate(branch, sizes, self._counter, runs) for branch in plan.branches[step.name]]
        usd = items * sum(branch.usd_per_run for branch in branches)
        for at in reached:
            self.usd_at[at] += usd
        for branch in branches:
            self.steps += branch.steps
            self.warnings += branch.warnings
        self.warnings += _over_budget(f"{plan.prefix}{step.name}: a typical visit", usd, step.limits)


class _StepEstimate:
    """What one step spends on one of its models. `usd` is for each message, and `usd_at` for one visit."""

    def __init__(self, calls: StepCalls, plan: Plan, sizes: MessageSizes, runs: float) -> None:
        self._calls, self._sizes, self._step = calls, sizes, calls.step
        self._name, hit_rate = plan.prefix + calls.step.name, plan.assumed.cache_hit_rate
        self.fallbacks: list[_StepEstimate] = []
        self._conversations = 1 if calls.use.calls is None else calls.use.calls
        reached = {at: runs * share for at, share in plan.ways.reached.items() if at.step == self._step.name}
        visits = {at: calls.visit(dict(at.visits)) for at in reached}
        self._visits_per_message = sum(reached.values())
        # The first visit of all has to write the cache.
        self._hit_rate = hit_rate * (1 - 1 / max(1, self._visits_per_message * sizes.counts.total()))
        means = {visit: self._mean_usd(visit) for visit in set(visits.values())}
        self.usd_at = {at: means[visit] for at, visit in visits.items()}
        self.usd = sum(reached[at] * usd for at, usd in self.usd_at.items())
        first_visits: dict[Visit, float] = defaultdict(float)
        for at, visit in visits.items():
            if self._step.name not in dict(at.visits):
                first_visits[visit] += reached[at]
        self._usual_visit = max(first_visits, key=first_visits.__getitem__, default=Visit(0))

    @property
    def typical_usd(self) -> float:
        return self._conversations * self._calls.usd(self._usual_visit, self._sizes.percentile(50), self._hit_rate)

    def summary(self) -> StepForecast:
        return StepForecast(
            step=self._name,
            model=self._calls.use.model,
            visits_per_message=self._visits_per_message,
            prompt_tokens_median=self._calls.first_prompt(self._usual_visit, self._sizes.percentile(50)),
            prompt_tokens_p95=self._calls.first_prompt(self._usual_visit, self._sizes.percentile(95)),
            **_costs(self.usd, self._sizes),
        )

    def warnings(self) -> Iterator[str]:
        calls, name, model = self._calls, self._name, self._calls.model
        if calls.marks_prefix and not calls.caches_prefix:
            yield (
                f"{name}: its prompt is too short to cache. What all messages share is about {calls.prefix:,} tokens, "
                f"and {model.id} caches from {model.min_cached_tokens:,}."
            )
        if calls.use.calls is None:
            yield f"{name}: each visit is taken to ask each of its models once. Its `typical_calls` can say otherwise."
        if calls.has_server_tools:
            yield f"{name}: what its server tools add to a call, and their fees, are not counted."
        if (longest := calls.last_prompt(self._usual_visit, self._sizes.percentile(100))) > model.context_window:
            yield f"{name}: its longest prompt, of about {longest:,} tokens, does not fit the window of {model.id}."
        if not self._step.turn_upgrade:
            yield from _over_budget(f"{name}: a typical visit", self.typical_usd, self._step.limits)
        for dearer in (each for each in self.fallbacks if each.usd > self.usd):
            yield (
                f"{name}: while {dearer._calls.use.model} answers in place of {calls.use.model}, "
                f"it costs {dollars(exact(dearer.usd))} a message, not {dollars(exact(self.usd))}."
            )

    def _mean_usd(self, visit: Visit) -> float:
        counts = self._sizes.counts
        total = sum(n * self._calls.usd(visit, size, self._hit_rate) for size, n in counts.items())
        return self._conversations * total / counts.total()


def _path(path: PricedPath, sizes: MessageSizes) -> PathForecast:
    return PathForecast(steps=list(path.steps), **_costs(path.usd, sizes))


def _costs(usd_per_message: float, sizes: MessageSizes) -> dict[str, Decimal]:
    total = usd_per_message * sizes.counts.total()
    return {"cost_per_message_usd": exact(round(usd_per_message, 9)), "cost_usd": exact(round(total, 9))}


def _over_budget(what: str, usd: float, budget: Budget) -> Iterator[str]:
    if budget.usd is not None and exact(usd) > exact(budget.usd):
        yield f"{what} costs {dollars(exact(usd))}, so the budget of {dollars(exact(budget.usd))} would stop it."
