"""Turns a run that has ended into history for the next turn of its chat."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tierroute.schemas.chats import ChatHistory, PastTurn
from tierroute.schemas.journal import AnswerGiven, Compacted, StepFinished, ToolFinished
from tierroute.schemas.messages import Block
from tierroute.schemas.results import ToolCall
from tierroute.steps.chats.kept_out import (
    errors_of,
    keeps_last_message,
    was_refused,
    without_causes_of_failure,
    without_unanswered_end,
)
from tierroute.steps.conversation.earlier_turns import settings_key
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.conversation.tags import disarm, note
from tierroute.steps.conversation.tool_content import shown_data
from tierroute.steps.loop.briefing import calls_note, shown_output
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import as_text, text_block

_EVIDENCE_BYTES = 50_000
_OUT_OF_ROOM = ("error_max_budget_usd", "error_max_budget_tokens", "error_truncated")
_NOT_MADE = "These calls were not made and changed nothing. Each runs only if it is made again."
_IN_DOUBT = "Nobody knows yet whether these calls took effect. A person will check, so do not make them again."
_OTHER_ANSWER = "The turn went on after your last reply. What follows is the answer that the user was given."


def history_after(state: RunState) -> ChatHistory:
    history = state.history
    assert history is not None
    is_refused, is_kept = was_refused(state), keeps_last_message(state)
    earlier = without_unanswered_end(history.turns) if is_refused else history.turns
    turn = _whole_turn(state) if is_kept else _without_last_message(state)
    has_claims = any(isinstance(entry, StepFinished) and entry.claims for entry in state.entries)
    return replace(
        history,
        turns=without_causes_of_failure([*earlier, turn] if turn.messages else earlier, state),
        facts=state.facts.carried_over(with_claims=is_kept or not (is_refused or has_claims)),
        is_too_long=history.is_too_long or _ran_out_of_room(state),
    )


def with_checked_writes(history: ChatHistory, checked: Sequence[tuple[ToolCall, bool]]) -> ChatHistory:
    """Adds what a person has since found out about writes that were in doubt."""
    if not checked:
        return history
    found = [_described(call) | {"took_effect": happened} for call, happened in checked]
    news = note("outcome", {"message": "A person has checked these calls.", "calls": found})
    return replace(history, turns=[*history.turns, PastTurn(messages=[_user([news])])])


def answer_of(state: RunState) -> StepFinished | None:
    """What the user was given. A draft that waited for an approval never reached them."""
    stopped = state.stopped
    return state.last_outcome if stopped and not (stopped.error or stopped.pending) else None


def _whole_turn(state: RunState) -> PastTurn:
    *before, last = _exchange(state, state.replies_with_branches.values())
    notes = [*_evidence(_calls(state)), *_unfinished(state)]
    messages = [*before, _user([*last["content"], *notes]), *_answer(state)]
    own = {
        settings_key(conversation.settings): _own_turn(state, step, conversation)
        for step, conversation in state.conversations.items()
        if _can_go_on(state, step, conversation)
    }
    came_to_nothing = not (answer_of(state) or state.writes or state.withdrawn)
    return PastTurn(messages=messages, own=own, came_to_nothing=came_to_nothing)


def _without_last_message(state: RunState) -> PastTurn:
    """A model goes on refusing for as long as it is shown what it refused. It must still know what was written."""
    writes = [write.finished for write in state.writes if write.finished]
    notes = [*_without_results(writes), *_listed(_IN_DOUBT, _in_doubt(state))]
    # A reply to one branch does not show that another took the message.
    said = _exchange(state, state.replies.values())
    return PastTurn(messages=[*said[:-1], *([_user(notes)] if notes else [])])


def _exchange(state: RunState, replies: Iterable[AnswerGiven]) -> list[Block]:
    """The message, and each question with its reply."""
    messages = [_user(disarm(state.header.message))]
    for reply in replies:
        messages += [*_assistant(state.asked[reply.pending_id].question), _user(disarm(reply.reply))]
    return messages


def _calls(state: RunState) -> list[ToolFinished]:
    """Those that ran or were turned down. What a subagent has read stays with it, but not what it wrote."""
    written = {write.finished.position for write in state.writes if write.finished}
    return [done for done in state.evidence if not done.held and (not done.agent or done.position in written)]


def _evidence(calls: Sequence[ToolFinished]) -> list[Block]:
    """A subagent's results were not for its caller, whose hooks may have redacted what it said of them."""
    own, delegated = [done for done in calls if not done.agent], [done for done in calls if done.agent]
    return [*calls_note(own, _EVIDENCE_BYTES), *_without_results(delegated)]


def _without_results(writes: Sequence[ToolFinished]) -> list[Block]:
    calls = [_described(done.call) | _fate(done) for done in writes]
    return [note("evidence", calls)] if calls else []


def _fate(write: ToolFinished) -> dict[str, bool]:
    return {"failed": bool(write.error)} | ({"may_have_taken_effect": not write.no_effect} if write.error else {})


def _unfinished(state: RunState) -> Iterator[Block]:
    """Without this, a model would take a call that it asked for as made, and a message as answered."""
    in_doubt = _in_doubt(state)
    asked = [item.call for item in state.withdrawn if item.call]
    held = [each.notice.call for each in state.proposals if each.outcome is None]
    yield from _listed(_NOT_MADE, [call for call in [*asked, *held] if call not in in_doubt])
    yield from _listed(_IN_DOUBT, in_doubt)
    if answer_of(state) is None:
        yield note("outcome", {"message": "The user got no answer to this message."})


def _in_doubt(state: RunState) -> list[ToolCall]:
    return [write.started.call for write in state.writes if write.finished is None]


def _listed(message: str, calls: Iterable[ToolCall]) -> list[Block]:
    described = list({call.id: _described(call) for call in calls}.values())
    return [note("outcome", {"message": message, "calls": described})] if described else []


def _described(call: ToolCall) -> dict[str, Any]:
    return {"tool": call.name, "arguments": call.arguments}


def _answer(state: RunState) -> list[Block]:
    if (answer := answer_of(state)) is None or not answer.has_output:
        return []
    # The output of a held `Call` is only a notice. Its result is among the calls.
    is_notice = any(shown_data(held.notice) == answer.output for held in state.proposals)
    return [] if is_notice else _assistant(shown_output(answer))


def _can_go_on(state: RunState, step: str, conversation: Conversation) -> bool:
    """Whether it is a finished conversation that begins with the chat's history and has all that the user said."""
    if not (answer_of(state) and conversation.settings.get("tools") and step in state.outputs):
        return False
    last_visit = next(done for done in reversed(state.finished) if done.step == step)
    has_heard_all = all(at < last_visit.position and at in state.replies for at in state.replies_with_branches)
    is_finished = last_visit.has_output and conversation.messages[-1]["role"] == "assistant"
    return has_heard_all and is_finished and conversation.earlier_messages is not None


def _own_turn(state: RunState, step: str, conversation: Conversation) -> list[Block]:
    """Its messages, and then whatever happened that it did not see."""
    messages = conversation.messages[conversation.earlier_messages :]
    seen = {block.get("id") for message in messages for block in message["content"]}
    released = {held.outcome.position for held in state.proposals if held.outcome}
    unseen = [done for done in _calls(state) if done.call.id not in seen or done.position in released]
    notes, answer = [*_evidence(unseen), *_unfinished(state)], answer_of(state)
    if answer and answer.output != state.outputs[step].output:
        return [*messages, _user([*notes, note("outcome", {"message": _OTHER_ANSWER})]), *_answer(state)]
    return [*messages, _user(notes)] if notes else messages


def _ran_out_of_room(state: RunState) -> bool:
    was_compacted = any(isinstance(entry, Compacted) and not entry.agent for entry in state.entries)
    return was_compacted or any(error.subtype in _OUT_OF_ROOM for error in errors_of(state))


def _user(content: list[Block]) -> Block:
    return {"role": "user", "content": content}


def _assistant(said: Any) -> list[Block]:
    text = "" if said is None else as_text(said)
    return [{"role": "assistant", "content": [text_block(disarm(text))]}] if text.strip() else []
