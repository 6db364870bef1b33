"""The calls that one visit to a step makes to one model: how large their prompts are, and what they cost."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from tierroute.benchmarks.forecast.assumptions import Assumptions
from tierroute.benchmarks.forecast.tokens import TokenCounter, frame_tokens, in_claude_tokens, prefix_tokens
from tierroute.router.workflow.data_policy import summary_model
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.models import price_multiplier
from tierroute.steps.conversation.tags import note
from tierroute.steps.costs.pricing import MILLION
from tierroute.steps.kinds.base import BaseStep, ModelUse
from tierroute.steps.kinds.runtime import RuntimeStep
from tierroute.steps.loop.summaries import summary_tokens


class Visit(NamedTuple):
    """What one visit to a step is expected to take."""

    history: int
    """All of the first prompt but the prefix and the message."""
    unsent: int | None = None
    """Where a conversation goes on, what was added to it since its last call."""


class StepCalls:
    """One conversation of a step with a model, under the assumptions.

    Sizes are in Claude's tokens, but a `message` is in tiktoken's.
    """

    def __init__(
        self, workflow: Workflow, step: BaseStep, use: ModelUse, assumed: Assumptions, counter: TokenCounter
    ) -> None:
        self.step = step
        self.use = use
        self.model = workflow.models[use.model]
        self._workflow = workflow
        self._assumed = assumed
        tools = step.tool_definitions(workflow.layers(step))
        self.has_server_tools = any("type" in tool for tool in tools)
        self.prefix = prefix_tokens(counter, self.model, system=use.prompt or "", tools=tools, schema=use.schema)
        if isinstance(step, RuntimeStep):
            self.prefix += in_claude_tokens(step.added_prompt_tokens(workflow.layers(step)), self.model)
        self.marks_prefix = use.cache and bool(tools or (use.prompt or "").strip())
        self._marks_conversation = step.name in workflow.cached_steps
        self._note = in_claude_tokens(counter.text(note("output", "", step=step.name)["text"]), self.model)
        self._context = step.compacts_at or self.model.context_window
        self._output = assumed.output_tokens[step.name]
        self._turns = assumed.tool_turns.get(step.name, 0) if tools else 0
        result = assumed.tool_result_tokens.get(step.name, 0)
        self._turn = self._output + result + frame_tokens(messages=2, tool_calls=1)

    @property
    def caches_prefix(self) -> bool:
        return self.marks_prefix and self.prefix >= self.model.min_cached_tokens

    def visit(self, visits: Mapping[str, int]) -> Visit:
        """The visit that follows these earlier ones, which are counted by step."""
        own = visits.get(self.step.name, 0) if self.step.continues_conversation else 0
        if not own:
            return Visit(self._briefing(visits, rounds=1) + self._evidence(visits))
        briefings, answer = self._briefing(visits, rounds=own + 1), self._output + frame_tokens(messages=2)
        return Visit(briefings + own * (self._turns * self._turn + answer), unsent=answer + briefings // (own + 1))

    def first_prompt(self, visit: Visit, message: int) -> int:
        return self.prefix + in_claude_tokens(message, self.model) + frame_tokens(messages=1) + visit.history

    def last_prompt(self, visit: Visit, message: int) -> int:
        first = self.first_prompt(visit, message)
        return max(first, min(first + self._turns * self._turn, self._context))

    def usd(self, visit: Visit, message: int, hit_rate: float) -> float:
        """`hit_rate` is how often the prefix is in the cache already. A run's own turns follow too soon to miss."""
        prompt = opening = self.first_prompt(visit, message)
        own, prefix = self._own_calls(visit), self.prefix if self.caches_prefix else 0
        cached = 0 if visit.unsent is None or own.start else self._marked(prompt - visit.unsent)
        usd = 0.0
        for call in range(own.stop):
            if call and prompt + self._turn > self._context and prompt > opening:
                summary = summary_tokens(self._context)
                usd += self._summary_usd(read=prompt - self.prefix, written=summary) * self._pays_summary(call, visit)
                prompt, cached = opening + summary, prefix if call > own.start else 0
            prompt = max(prompt, min(prompt + self._turn, self._context)) if call else prompt
            if call in own:
                warm = self._call_usd(prompt, cached=max(cached, prefix))
                cold = self._call_usd(prompt, cached=cached) if call == own.start else warm
                usd, cached = usd + hit_rate * warm + (1 - hit_rate) * cold, self._marked(prompt)
        return usd * float(price_multiplier(self.use.model, self._workflow.policy.region))

    def _own_calls(self, visit: Visit) -> range:
        return self._calls_by_model(visit)[self.use.option == "upgrade"]

    def _calls_by_model(self, visit: Visit) -> tuple[range, range]:
        """Which of the visit's calls go to the step's own model, and which to its stronger one.

        The upgraded turns are taken to be the last, where the prompt is longest.
        """
        calls, upgrade = self._turns + 1, self.step.turn_upgrade
        if not (upgrade and (count := self._assumed.upgraded_turns[self.step.name])):
            return range(calls), range(0)
        first = max(calls - count - ("answer" not in upgrade.on), 0)
        if not upgrade.stay:
            return range(calls), range(first, first + count)
        return (range(first + 1), range(first, calls)) if visit.unsent is None else (range(0), range(calls))

    def _pays_summary(self, call: int, visit: Visit) -> bool:
        """A summary is counted once, for the model that is asked first after it."""
        return self.use.option != "upgrade" or call not in self._calls_by_model(visit)[0]

    def _summary_usd(self, *, read: int, written: int) -> float:
        prices = self._workflow.models[summary_model(self.step, [self._workflow])].prices_at(read)
        return (read * float(prices.input) + written * float(prices.output)) / MILLION

    def _marked(self, prompt: int) -> int:
        """How much of this prompt is in the cache after its call."""
        if self._marks_conversation and prompt >= self.model.min_cached_tokens:
            return prompt
        return self.prefix if self.caches_prefix else 0

    def _call_usd(self, prompt: int, *, cached: int) -> float:
        prices, marked = self.model.prices_at(prompt), self._marked(prompt)
        return (
            cached * float(prices.cache_read)
            + (marked - cached) * float(prices.cache_write_5m)
            + (prompt - marked) * float(prices.input)
            + self._output * float(prices.output)
        ) / MILLION

    def _briefing(self, visits: Mapping[str, int], *, rounds: int) -> int:
        """Every reply, and each step's latest output. A conversation that goes on holds one for each of its rounds."""
        tokens = 0
        for name, count in visits.items():
            if self._workflow.steps[name].asks_person:
                tokens += count * (self._note + self._assumed.output_tokens[name])
            elif self._is_shown(name):
                tokens += min(count, rounds) * (self._note + self._assumed.size_of_output(self._workflow.steps[name]))
        return tokens

    def _is_shown(self, name: str) -> bool:
        step, other, seen = self.step, self._workflow.steps[name], self.step.steps_seen
        if not other.makes_output or (name == step.name and step.continues_conversation):
            return False
        if other.passes_output_on:  # It may add nothing, as a check does.
            return seen is not None and name in seen
        return seen is None or name in seen or (step.as_reviewer is not None and name in self._drafters)

    @cached_property
    def _drafters(self) -> set[str]:
        return {maker.name for maker in self._workflow.producers_before(self.step.name, drafts=True)}

    def _evidence(self, visits: Mapping[str, int]) -> int:
        """A review also reads every tool call of the run, with the arguments that a model wrote for it."""
        if not self.step.as_reviewer:
            return 0
        turns, written = self._assumed.tool_turns, self._assumed.output_tokens
        return sum(
            visits.get(name, 0) * turns.get(name, 1) * (self._note + written.get(name, 0) + result)
            for name, result in self._assumed.tool_result_tokens.items()
        )
