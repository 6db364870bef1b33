"""What the user's own code is shown of a run."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from tierroute.schemas.journal import StepFinished
from tierroute.schemas.results import Fact, Judgement, StepError
from tierroute.steps.conversation.earlier_turns import as_plain_text, messages_for
from tierroute.steps.conversation.facts import Facts
from tierroute.steps.outcomes import Output
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import joined_text


@dataclass(frozen=True, kw_only=True)
class Context:
    """What a `Function` sees, as copies. `previous` is the output before it; after an error edge, `error` is set.

    `facts` holds what tools confirmed and the caller gave. `facts_block` has the claims too, and every source.
    `agreement` has that of each output that was voted on, by its step.
    `history` has the `role` and text `content` of a chat's earlier messages, as far as they have not been compacted.
    `item` is the one that this branch of an `Each` works on.
    """

    run_id: str
    tenant: str | None
    message: str
    replies: list[str]
    outputs: dict[str, Any]
    previous: Any
    error: StepError | None
    facts: dict[str, Any]
    facts_block: list[Fact]
    reviews: list[Judgement]
    deps: Any
    history: list[dict[str, str]] = field(default_factory=list)
    item: Any = None
    agreement: dict[str, float] = field(default_factory=dict)


def context_of(
    state: RunState, output_of: Callable[[StepFinished], Output], deps: Any, facts: Facts, item: Any
) -> Context:
    """Its `outputs` and `previous` are the run's own values, which must be copied before user code has them."""
    last_outcome = state.last_outcome
    return Context(
        run_id=state.header.run_id,
        tenant=state.root.header.tenant,
        message=state.message_text,
        replies=[joined_text(answer.reply) for answer in state.replies.values()],
        outputs={name: output_of(done).value for name, done in state.outputs.items()},
        previous=output_of(last_outcome).value if last_outcome and last_outcome.has_output else None,
        error=state.last_error,
        facts=deepcopy(facts.values),
        facts_block=facts.block,
        reviews=state.reviews,
        deps=deps,
        item=deepcopy(item),
        agreement=agreement_by_step(state),
        history=as_plain_text(messages_for(state.history) if state.history else state.header.history),
    )


def with_copies(context: Context) -> Context:
    outputs = {name: deepcopy(value) for name, value in context.outputs.items()}
    return replace(context, outputs=outputs, previous=deepcopy(context.previous))


def agreement_by_step(state: RunState) -> dict[str, float]:
    return {name: done.tally.agreement for name, done in state.outputs.items() if done.tally}


def continuing(callers: Context, own: Context, *, has_outcome: bool) -> Context:
    """That of a branch of a `Parallel`, which goes on from where its caller stands."""
    latest = own if has_outcome else callers
    return replace(
        own,
        replies=[*callers.replies, *own.replies],
        outputs=callers.outputs | own.outputs,
        previous=latest.previous,
        error=latest.error,
        reviews=[*callers.reviews, *own.reviews],
        history=callers.history,
        agreement=callers.agreement | own.agreement,
    )
