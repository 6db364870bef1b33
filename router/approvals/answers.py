"""Turns what a caller passes to `resume` into journal entries, or refuses all of it."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from tierroute.router.readers.messages import blocks_of, data_of
from tierroute.router.run.requests import ResumeRequest
from tierroute.router.workflow.subagent import AgentNode
from tierroute.schemas.errors import InputError, ToolError
from tierroute.schemas.journal import AnswerGiven
from tierroute.schemas.labels import without_items
from tierroute.schemas.messages import Answer
from tierroute.schemas.results import Pending
from tierroute.steps.state.run_state import RunState
from tierroute.steps.tools.arguments import spelled

_ANSWERED_WITH = {"approval": "approve", "question": "reply", "in_doubt": "happened"}


def expiries(state: RunState) -> list[AnswerGiven]:
    """A denial for each approval that has waited too long."""
    now = datetime.now(UTC)
    overdue = (item for item in state.asked.values() if item.expires_at and item.expires_at <= now)
    unanswered = (item for item in overdue if item.id not in state.answers)
    return [AnswerGiven(pending_id=item.id, by=None, yes=False, expired=True) for item in unanswered]


def new_answers(state: RunState, request: ResumeRequest, agents: Sequence[AgentNode]) -> list[AnswerGiven]:
    """The answers that the journal does not have yet. The first answer to an item stands; a repeat changes nothing."""
    given = [
        *(Answer(pending_id, approve=True) for pending_id in _ids(request.approve)),
        *(Answer(pending_id, approve=False) for pending_id in _ids(request.deny)),
        *([] if request.reply is None else [Answer(_open_question(state).id, reply=request.reply)]),
        *(request.answers if isinstance(request.answers, Iterable) else [request.answers]),
    ]
    entries: dict[str, AnswerGiven] = {}
    for answer in given:
        entry = _entry(answer, item := _asked(state, answer), request.by)
        entry.arguments = _edited(answer, item, agents)
        if (first := entries.setdefault(answer.id, entry)).yes != entry.yes:
            raise InputError(f"{answer.id} is answered with both yes and no")
        if first.arguments != entry.arguments:
            raise InputError(f"{answer.id} is approved twice, with different arguments")
    return [entry for pending_id, entry in entries.items() if pending_id not in state.answers]


def _edited(answer: Answer, item: Pending, agents: Sequence[AgentNode]) -> dict[str, Any] | None:
    """Bad arguments are refused here, where the person can still mend them."""
    if answer.arguments is None:
        return None
    if not (item.call and answer.approve and isinstance(answer.arguments, Mapping)):
        raise InputError(f"{item.id}: arguments is a dict, and goes only with approve=True")
    asked: dict[str, Any] = item.call.arguments
    arguments: dict[str, Any] = asked | data_of(answer.arguments, f"{item.id}: arguments")
    steps = {agent.prefix + name: step for agent in agents for name, step in agent.workflow.steps.items()}
    try:
        if (step := steps.get(without_items(item.step))) and (tool := step.toolbox.get(item.call.name)):
            arguments = asked | spelled(dict(answer.arguments), lambda tried: tool.parse(asked | tried))
            tool.parse(arguments)
    except ToolError as error:
        raise InputError(f"{item.id}: {item.call.name} cannot take these: {error}") from None
    return None if arguments == asked else arguments


def _ids(ids: Iterable[str]) -> Iterable[str]:
    if not isinstance(ids, Iterable):
        raise InputError(f"approve and deny take the ids of pending items, not {ids!r}")
    return [ids] if isinstance(ids, str) else ids


def _open_question(state: RunState) -> Pending:
    questions = [item for item in (state.stopped.pending if state.stopped else ()) if item.kind == "question"]
    if not questions:
        raise InputError(f"run {state.header.run_id!r} is not waiting for a reply")
    if questions[1:]:
        raise InputError(f"run {state.header.run_id!r} waits for {len(questions)} replies; use Answer(id, reply=...)")
    return questions[0]


def _asked(state: RunState, answer: Answer) -> Pending:
    if not isinstance(answer, Answer):
        raise InputError(f"answers: expected Answer(...), not {type(answer).__name__}")
    if isinstance(answer.id, str) and answer.id in state.asked:
        return state.asked[answer.id]
    raise InputError(f"run {state.header.run_id!r} has no pending item with the id {answer.id!r}")


def _entry(answer: Answer, item: Pending, by: str | None) -> AnswerGiven:
    if item.kind == "batch":
        raise InputError(f"{item.id} takes no answer: {item.reason}")
    field = _ANSWERED_WITH[item.kind]
    if [name for name in _ANSWERED_WITH.values() if getattr(answer, name) is not None] != [field]:
        raise InputError(f"{item.id} is of the kind {item.kind}, and takes only Answer(id, {field}=...)")
    if answer.reply is not None:
        return AnswerGiven(pending_id=item.id, by=by, reply=blocks_of(answer.reply, "reply"))
    yes = getattr(answer, field)
    if not isinstance(yes, bool):  # The text "false" from a form must not approve a refund.
        raise InputError(f"{field} must be True or False, not {yes!r}")
    detail = answer.reason if item.kind == "approval" else "done" if answer.result is None else answer.result
    return AnswerGiven(pending_id=item.id, by=by, yes=yes, detail=data_of(detail, "result"))
