"""What must stay out of a chat's history: text that got past no guard, and whatever would fail every later turn too."""

from collections.abc import Iterator
from dataclasses import replace

from tierroute.schemas.chats import PastTurn
from tierroute.schemas.journal import CallAnswered, RunStopped
from tierroute.schemas.messages import Block
from tierroute.schemas.results import StepError
from tierroute.steps.conversation.tags import note
from tierroute.steps.outcomes import can_go_on
from tierroute.steps.state.records import ModelRequest
from tierroute.steps.state.run_state import RunState

_REMOVED = note("outcome", {"message": "An attachment was removed here, after the API had turned down a request."})


def errors_of(state: RunState) -> list[StepError]:
    """Those that an edge caught too."""
    return [error for _, error in _errors_by_position(state)]


def was_refused(state: RunState) -> bool:
    return any(error.subtype == "error_refusal" for error in errors_of(state))


def keeps_last_message(state: RunState) -> bool:
    """A guard judges only the newest message, so one that it stopped must not reach a model by way of the history."""
    if was_refused(state) or _was_rejected(state) or not state.is_under_way:
        return False
    if any(isinstance(request.outcome, CallAnswered) for request in _requests(state)):
        return True
    # With no reply to go by, any failure but an outage may be a guard's that broke, or the fault of the message.
    reached_a_model_step = bool(state.conversations or _requests(state))
    return all(reached_a_model_step and _is_outage(error) for error in errors_of(state))


def without_causes_of_failure(turns: list[PastTurn], state: RunState) -> list[PastTurn]:
    """`turns` ends with the turn of this run. Nothing says which part of a request was at fault, so this infers it."""
    if any(error.subtype == "error_api" and not can_go_on(error) for error in errors_of(state)):
        # An earlier attachment can go bad too, as when its URL expires. But a new one is the likelier cause.
        replies = (each.reply for each in state.replies_with_branches.values())
        is_new_one = _has_attachments([state.header.message, *replies])
        sound = len(state.history.turns) if is_new_one and state.history else 0
        return [*turns[:sound], *map(_as_text_only, turns[sound:])]
    return turns


def without_unanswered_end(turns: list[PastTurn]) -> list[PastTurn]:
    """After a refusal, which may be for a message that an outage had kept from the model until then."""
    return turns[: max((count for count, turn in enumerate(turns, 1) if not turn.came_to_nothing), default=0)]


def _was_rejected(state: RunState) -> bool:
    """Not if the workflow went on to another model, as a cascade does. A rejected reply never joins the history."""
    asking = {item.step for item in state.asked.values() if item.question}
    last_request = max((request.reserved.position for request in _requests(state)), default=0)
    return any(
        error.subtype == "error_rejected" and error.step not in asking and position > last_request
        for position, error in _errors_by_position(state)
    )


def _errors_by_position(state: RunState) -> Iterator[tuple[int, StepError]]:
    """As the turn itself ended: when the chat moved on, its error was stored again as one that will not pass."""
    until = state.superseded.position if state.superseded else None
    stops = (entry for entry in reversed(state.entries[:until]) if isinstance(entry, RunStopped) and not entry.agent)
    for ending in (*state.finished, next(stops, None)):
        if ending and ending.error:
            yield ending.position, ending.error


def _requests(state: RunState) -> list[ModelRequest]:
    return [request for request in state.attempts if not request.reserved.for_summary]


def _is_outage(error: StepError) -> bool:
    return can_go_on(error) or error.subtype == "error_timeout"


def _has_attachments(contents: list[list[Block]]) -> bool:
    return any(block["type"] != "text" for content in contents for block in content)


def _as_text_only(turn: PastTurn) -> PastTurn:
    messages = [
        message | {"content": [block if block["type"] == "text" else _REMOVED for block in message["content"]]}
        for message in turn.messages
    ]
    return replace(turn, messages=messages, own={})
