"""OpenTelemetry spans for a run, its steps and its tools, by the GenAI conventions.

The anthropic SDK makes the span of each model call, which nests in these. Its `open_telemetry` option therefore
governs both: which tracer provider is used, and whether spans hold content.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any

from tierroute.router.backend.telemetry import tracer_for
from tierroute.schemas.journal import CallAnswered, StepFinished, ToolFinished
from tierroute.schemas.labels import without_items
from tierroute.schemas.money import MONEY
from tierroute.schemas.results import ToolCall
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.state.records import ModelRequest
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import to_json

if TYPE_CHECKING:
    from opentelemetry.trace import Span


class Tracing:
    """Makes the spans of one run."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._tracer = tracer_for(options)
        self._holds_content = options.get("traces", {}).get("content_mode") == "content"

    @contextmanager
    def run(self, state: RunState) -> Iterator[None]:
        """One stretch of a run, until it ends or pauses. Its cost is that of this stretch."""
        spent = state.run_spend.usd
        with self._span("invoke_workflow", "", {"gen_ai.conversation.id": state.header.run_id}) as span:
            try:
                yield
            finally:
                error, pending = (state.stopped.error, state.stopped.pending) if state.stopped else (None, [])
                span.set_attribute("tierroute.subtype", error.subtype if error else "paused" if pending else "success")
                span.set_attribute("tierroute.cost_usd", float(MONEY.subtract(state.run_spend.usd, spent)))
                _mark_failed(span, error and error.subtype)

    @contextmanager
    def step(self, step: BaseStep, state: RunState, provider: str) -> Iterator[Callable[[StepFinished], None]]:
        attributes = {"gen_ai.conversation.id": state.header.run_id, "tierroute.step.kind": step.kind}
        name = without_items(state.step_label)  # Tools group spans by name, so the item is an attribute.
        if branch := next((each for each in reversed(state.lineage) if each.branch), None):
            attributes["tierroute.branch"] = branch.prefix[:-1]
        if step.model_uses:
            agent = {"gen_ai.agent.name": name, "gen_ai.request.model": step.model_uses[0].model}
            attributes |= agent | {"gen_ai.provider.name": provider}
        operation, spent = "invoke_agent" if step.model_uses else "step", state.run_spend.usd
        earlier = len(state.attempts)
        with self._span(operation, name, attributes) as span:
            try:
                yield lambda finished: _mark_failed(span, finished.error and finished.error.subtype)
            finally:
                if self._tracer:
                    own = [each for each in state.attempts[earlier:] if each.step == state.step_label]
                    _mark_fallbacks(span, own)
                    _mark_upgrades(span, own)
                span.set_attribute("tierroute.cost_usd", float(MONEY.subtract(state.run_spend.usd, spent)))

    def tool(self, call: ToolCall, outcome: Callable[[], ToolFinished | None]) -> AbstractContextManager[None]:
        return self._tool(call, outcome) if self._tracer else nullcontext()

    @contextmanager
    def _tool(self, call: ToolCall, outcome: Callable[[], ToolFinished | None]) -> Iterator[None]:
        attributes = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        with self._span("execute_tool", call.name, attributes) as span:
            try:
                yield
            except StepFailed as failure:  # A subagent's, which stops its caller.
                _mark_failed(span, failure.subtype)
                raise
            if (finished := outcome()) is None:
                span.set_attribute("tierroute.paused", True)
                return
            _mark_failed(span, finished.error)
            if finished.denied_by:
                span.set_attribute("tierroute.denied_by", finished.denied_by)
            if self._holds_content:
                span.set_attribute("gen_ai.tool.call.arguments", to_json(finished.call.arguments))
                span.set_attribute("gen_ai.tool.call.result", finished.content)

    def _span(self, operation: str, subject: str, attributes: dict[str, str]) -> AbstractContextManager["Span"]:
        if self._tracer is None:
            return _no_span()
        named = {} if operation == "step" else {"gen_ai.operation.name": operation}  # The conventions have no steps.
        # An exception's message can hold a customer's text, and a pause is no error.
        return self._tracer.start_as_current_span(
            f"{operation} {subject}".strip(),
            attributes=named | attributes,
            record_exception=False,
            set_status_on_exception=False,
        )


@cache
def _no_span() -> AbstractContextManager["Span"]:
    from opentelemetry.trace import INVALID_SPAN

    return nullcontext(INVALID_SPAN)


def _mark_fallbacks(span: "Span", attempts: list[ModelRequest]) -> None:
    """Two lists of one length: each fallback that answered, and the model in whose place it did."""
    answered = (each.reserved for each in attempts if isinstance(each.outcome, CallAnswered))
    if pairs := dict.fromkeys((each.model, each.in_place_of) for each in answered if each.in_place_of):
        span.set_attribute("tierroute.fallback_models", [model for model, _ in pairs])
        span.set_attribute("tierroute.in_place_of", [meant for _, meant in pairs])


def _mark_upgrades(span: "Span", attempts: list[ModelRequest]) -> None:
    if discards := [each.discard for each in attempts if each.discard]:
        span.set_attribute("tierroute.upgrade_model", discards[-1].to_model)
        span.set_attribute("tierroute.upgrades", [each.why for each in discards])


def _mark_failed(span: "Span", kind: object) -> None:
    if kind:
        from opentelemetry.trace import StatusCode

        span.set_attribute("error.type", str(kind))
        span.set_status(StatusCode.ERROR)
