"""Estimates the typical cost of a workflow over many messages, without calling a model."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from tierroute.benchmarks.forecast.assumptions import (
    OUTPUT_TOKENS,
    TOOL_RESULT_TOKENS,
    TOOL_TURNS,
    Assumptions,
    ByStep,
    assume,
    checked_shares,
)
from tierroute.benchmarks.forecast.calls import StepCalls, Visit
from tierroute.benchmarks.forecast.edges import Branches
from tierroute.benchmarks.forecast.messages import Messages, MessageSizes
from tierroute.benchmarks.forecast.paths import Position, PricedPath, Walk, walk
from tierroute.benchmarks.forecast.tokens import DEFAULT_ENCODING, TokenCounter
from tierroute.router.router import Router
from tierroute.router.workflow.graph import Workflow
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
        shares: How many of a step's runs go to another, as in `{"triage": {"review": 0.05}}`. The rest split equally.
        cache_hit_rate: How often a step finds its prefix still in the cache, after its first call has written it.
        encoding: The tiktoken encoding that counts the text.

    Raises:
        InputError: The messages cannot be read, an assumption does not fit the workflow, or tiktoken has no table.
    """
    workflow = router.workflow
    branches = Branches(workflow, checked_shares(shares or {}))
    assumed = assume(
        workflow,
        branches,
        output_tokens=output_tokens,
        tool_turns=tool_turns,
        tool_result_tokens=tool_result_tokens,
        cache_hit_rate=cache_hit_rate,
    )
    ways, counter = walk(workflow, branches, assumed), TokenCounter(encoding)
    sizes = MessageSizes(messages, column, counter)

    def estimate(step: BaseStep, use: ModelUse) -> _StepEstimate:
        return _StepEstimate(StepCalls(workflow, step, use, assumed, counter), ways, sizes, assumed.cache_hit_rate)

    steps = []
    for step, use in workflow.model_uses:
        steps.append(own := estimate(step, use))
        own.stand_ins = [estimate(step, use._replace(model=each.id)) for each in workflow.stand_ins(step, use.model)]
    return _add_up(steps, ways, sizes, assumed, workflow)


class _StepEstimate:
    """What one step spends on one of its models."""

    def __init__(self, calls: StepCalls, ways: Walk, sizes: MessageSizes, hit_rate: float) -> None:
        self._calls, self._sizes, self._step = calls, sizes, calls.step
        self.stand_ins: list[_StepEstimate] = []
        self._conversations = 1 if calls.use.calls is None else calls.use.calls
        reached = {at: share for at, share in ways.reached.items() if at.step == self._step.name}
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

    def summary(self) -> StepForecast:
        return StepForecast(
            step=self._step.name,
            model=self._calls.use.model,
            visits_per_message=self._visits_per_message,
            prompt_tokens_median=self._calls.first_prompt(self._usual_visit, self._sizes.percentile(50)),
            prompt_tokens_p95=self._calls.first_prompt(self._usual_visit, self._sizes.percentile(95)),
            **_costs(self.usd, self._sizes),
        )

    def warnings(self) -> Iterator[str]:
        calls, name, model = self._calls, self._step.name, self._calls.model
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
        typical = self._conversations * calls.usd(self._usual_visit, self._sizes.percentile(50), self._hit_rate)
        yield from _over_budget(f"{name}: a typical visit", typical, self._step.limits)
        for dearer in (each for each in self.stand_ins if each.usd > self.usd):
            yield (
                f"{name}: while {dearer._calls.use.model} answers in place of {calls.use.model}, "
                f"it costs {dollars(exact(dearer.usd))} a message, not {dollars(exact(self.usd))}."
            )

    def _mean_usd(self, visit: Visit) -> float:
        counts = self._sizes.counts
        total = sum(n * self._calls.usd(visit, size, self._hit_rate) for size, n in counts.items())
        return self._conversations * total / counts.total()


def _add_up(
    steps: list[_StepEstimate], ways: Walk, sizes: MessageSizes, assumed: Assumptions, workflow: Workflow
) -> Forecast:
    usd_at: dict[Position, float] = defaultdict(float)
    for step in steps:
        for at, usd in step.usd_at.items():
            usd_at[at] += usd
    cheapest, dearest = ways.extreme_path(min, usd_at), ways.extreme_path(max, usd_at)
    of_steps = dict.fromkeys(warning for step in steps for warning in step.warnings())
    return Forecast(
        messages=sizes.counts.total(),
        steps=[step.summary() for step in steps],
        cheapest_path=_path(cheapest, sizes),
        dearest_path=_path(dearest, sizes),
        assumptions=assumed,
        warnings=[
            *sizes.warnings(),
            *of_steps,
            *_subagents(workflow),
            *_over_budget("The dearest path", dearest.usd, workflow.budget),
        ],
        **_costs(sum(step.usd for step in steps), sizes),
    )


def _path(path: PricedPath, sizes: MessageSizes) -> PathForecast:
    return PathForecast(steps=list(path.steps), **_costs(path.usd, sizes))


def _costs(usd_per_message: float, sizes: MessageSizes) -> dict[str, Decimal]:
    total = usd_per_message * sizes.counts.total()
    return {"cost_per_message_usd": exact(round(usd_per_message, 9)), "cost_usd": exact(round(total, 9))}


def _subagents(workflow: Workflow) -> Iterator[str]:
    for step in workflow.steps.values():
        for name in (name for name, tool in step.toolbox.items() if tool.calls_models):
            yield f"{step.name}: what its subagent {name} spends is not counted."


def _over_budget(what: str, usd: float, budget: Budget) -> Iterator[str]:
    if budget.usd is not None and exact(usd) > exact(budget.usd):
        yield f"{what} costs {dollars(exact(usd))}, so the budget of {dollars(exact(budget.usd))} would stop it."
