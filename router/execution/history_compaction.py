"""Keeps a chat's history within its size: a turn that finds it too long begins by summarizing the older turns."""

from collections.abc import Sequence

from tierroute.router.execution.effects import StepEffects
from tierroute.router.execution.model_calls import call_for_history
from tierroute.router.run.scope import AgentScope
from tierroute.router.workflow.data_policy import history_summary_model
from tierroute.schemas.chats import ChatHistory
from tierroute.schemas.journal import HistoryCompacted
from tierroute.schemas.messages import Block
from tierroute.steps.conversation.earlier_turns import compacted, messages_for
from tierroute.steps.conversation.history import BYTES_PER_TOKEN, Conversation
from tierroute.steps.loop.summaries import SUMMARY_ROOM, SummaryRequest, summary_settings, summary_tokens
from tierroute.steps.outcomes import StepFailed

_CUT_MARK = "[… earlier turns were cut, as they could not be summarized]"


async def compact_history(scope: AgentScope, effects: StepEffects) -> None:
    """It goes down to a quarter of the limit at once, since every compaction loses the cache."""
    history = scope.state.history
    if not (history and history.turns):
        return
    in_batch = scope.state.visit.batched_summary
    if scope.state.is_under_way and not (in_batch and in_batch.reserved.turn == 0):
        return
    limit = _limit(scope, history)
    if (tokens := _size(history)) > limit:
        tokens -= await _overestimate_of_pdfs(scope, effects, history)
    if tokens <= limit and not history.is_too_long:
        return
    entry = HistoryCompacted(
        turns_dropped=_turns_to_drop(history, min(limit, tokens) // 4), tokens_before=tokens, tokens_after=tokens
    )
    stop = None
    try:
        entry.summary = await _summary(scope, effects, history, entry.turns_dropped, limit)
    except StepFailed as failure:
        entry.failure, stop = failure.reason, failure
        # A summary that can never be had must not make every later turn too long as well.
        if _may_pass(failure) or not (history.is_too_long or tokens > 2 * limit):
            entry.turns_dropped = 0
        else:
            entry.summary = "\n".join(
                [*([history.summary.removesuffix(_CUT_MARK)] if history.summary else []), _CUT_MARK]
            )
    if entry.turns_dropped:
        entry.tokens_after = _size(compacted(history, entry))
    scope.record(entry)
    if stop and stop.bars_models:
        raise stop


async def _summary(scope: AgentScope, effects: StepEffects, history: ChatHistory, turns: int, limit: int) -> str:
    if (model_id := history_summary_model(scope.workflow)) is None:
        raise StepFailed("error_truncated", "the workflow has no model to write a summary")
    model = scope.model(model_id)
    request = SummaryRequest(
        summary_settings(model_id, model),
        earlier=history.summary,
        messages=[message for turn in history.turns[:turns] for message in turn.messages],
        tokens=summary_tokens(limit),
        hook_notes=await effects.notify("PreCompact", trigger="budget"),
    )
    # At a token for each byte, half the window leaves room for the summary.
    max_bytes = min(round(2 * limit * BYTES_PER_TOKEN), model.context_window // 2)
    return request.read(await call_for_history(scope, request.within(max_bytes), SUMMARY_ROOM))


def _limit(scope: AgentScope, history: ChatHistory) -> int:
    """The history leaves half of each loop's context, and of each model's window, for the turn itself."""
    branches = scope.workflow.sharing_message
    steps = (step for workflow in (scope.workflow, *branches) for step in workflow.steps.values())
    loops = [step.compacts_at for step in steps if step.compacts_at]
    windows = [scope.model(use.model).context_window for _, use in scope.workflow.model_uses]
    windows += [branch.models[use.model].context_window for branch in branches for _, use in branch.model_uses]
    return min([history.max_tokens, *(tokens // 2 for tokens in [*loops, *windows])])


def _size(history: ChatHistory) -> int:
    """An estimate of the largest form that any step is sent."""
    keys = {key for turn in history.turns for key in turn.own}
    return max(_tokens(messages_for(history, key)) for key in (None, *keys))


async def _overestimate_of_pdfs(scope: AgentScope, effects: StepEffects, history: ChatHistory) -> int:
    """Most of a PDF's bytes are fonts and pictures. Going by those, even one page would be gone by the next message."""
    blocks = [block for message in messages_for(history) for block in message["content"]]
    pdfs = [block for block in blocks if block["type"] == "document" and block["source"]["type"] == "base64"]
    if not pdfs or (model_id := history_summary_model(scope.workflow)) is None:
        return 0
    messages: list[Block] = [{"role": "user", "content": pdfs}]
    counted = await effects.count_tokens(Conversation({"model": model_id}, messages))
    return 0 if counted is None else _tokens(messages) - counted


def _tokens(messages: Sequence[Block]) -> int:
    conversation = Conversation({}, list(messages))
    return conversation.input_estimate + conversation.unmeasured_media.extra_tokens


def _turns_to_drop(history: ChatHistory, room: int) -> int:
    """All but the latest that fit in this room, and at least one."""
    count = len(history.turns)
    while count > 1 and (room := room - _tokens(history.turns[count - 1].messages)) >= 0:
        count -= 1
    return count


def _may_pass(failure: StepFailed) -> bool:
    return failure.retryable or failure.cause is not None or failure.subtype == "error_timeout"
