"""Where a valid workflow's fallbacks would not help in an outage."""

from collections.abc import Iterator

from tierroute.router.workflow.subagent import AgentNode
from tierroute.schemas.fallback import FallbackModel
from tierroute.schemas.models import AS_OF, END_OF_LIFE, base_id
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.spec import exact
from tierroute.steps.costs.ceiling import WorstCase, dollars
from tierroute.steps.kinds.base import BaseStep, ModelUse


@exact_arithmetic
def fallback_notes(root: AgentNode) -> list[str]:
    return [
        f"{agent.prefix}{step.name} {note}."
        for agent in root.agents()
        for step, use in agent.workflow.model_uses
        for note in _notes(agent, step, use)
    ]


def _notes(agent: AgentNode, step: BaseStep, use: ModelUse) -> Iterator[str]:
    *callers, workflow = agent.lineage
    for fallback in workflow.fallbacks(step, use.model):
        for problem in _problems(agent, step, use, fallback):
            yield f"falls back on {fallback.id}, {problem}"
    has_no_say = step.own_fallbacks is None and workflow.spec.fallback is None
    if has_no_say and any(caller.fallback.of(use.model) for caller in callers):
        yield f"has no fallback for {use.model}, though its caller has. A subagent takes a `fallback` of its own"


def _problems(agent: AgentNode, step: BaseStep, use: ModelUse, fallback: FallbackModel) -> Iterator[str]:
    row, own = fallback.model, agent.workflow.models[use.model]
    if end := END_OF_LIFE.get(base_id(fallback.id)):
        yield f"which {'was retired' if end <= AS_OF else 'is deprecated, and ends'} on {end}"
    floor = WorstCase.of(row, 0).usd(use.room.least)
    if any(usd is not None and floor > exact(usd) for usd in (step.limits.usd, agent.workflow.budget.usd)):
        yield f"which is always passed over: a budget is under the {dollars(floor)} that a call to it reserves"
    if use.room.least > row.max_output_tokens:
        yield f"which is always passed over: it gives {row.max_output_tokens:,} tokens at most"
    if row.context_window < min(own.context_window, step.compacts_at or 0):
        yield f"which is passed over once the conversation outgrows its window of {row.context_window:,} tokens"
