"""What a model step is told when the run enters it. The facts are not here: they always come last."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tierroute.schemas.journal import StepFinished, ToolFinished
from tierroute.schemas.messages import Block
from tierroute.steps.conversation.tags import note
from tierroute.steps.conversation.tool_content import shown_data
from tierroute.steps.conversation.trimming import clipped, fair_share, size_of
from tierroute.steps.state.run_state import RunState


def opening(state: RunState, sees: Collection[str] | None) -> list[Block | int]:
    """The first message of a conversation: the run's message, then all that has happened since."""
    agents = state.sharing_message
    told = (part for each in agents for part in (*_hook_notes(each, None), *_news(each, sees, since=0)))
    return [agents[0].header.position, *told]


def update(state: RunState, sees: Collection[str] | None) -> list[Block | int]:
    """For a conversation that goes on: only what has happened since its step last ran."""
    last_visit = next(done for done in reversed(state.finished) if done.step == state.visit.step)
    return list(_news(state, sees, since=last_visit.position))


def evidence(state: RunState, max_bytes: int) -> list[Block]:
    """Every tool call of the run, for a reviewer. It is text, because the calls belong to another conversation."""
    return calls_note(state.evidence, max_bytes)


def calls_note(finished: Sequence[ToolFinished], max_bytes: int) -> list[Block]:
    share = fair_share([size_of(done.content) for done in finished], max_bytes)
    calls = [
        {"tool": done.call.name, "arguments": done.call.arguments, "result": clipped(shown_data(done), share)}
        for done in finished
    ]
    return [note("evidence", calls)] if calls else []


def shown_output(done: StepFinished) -> Any:
    return done.output if done.shown is None else done.shown


def _news(state: RunState, sees: Collection[str] | None, *, since: int) -> Iterator[Block | int]:
    """Replies, outputs and verdicts in the order in which they came, then the error that led here."""
    for done in state.finished:
        if done.position <= since:
            continue
        if reply := state.replies.get(done.position):
            question = state.asked[reply.pending_id].question
            if not _just_said(state, question, since):
                yield note("question", question, step=done.step)
            yield reply.position
            yield from _hook_notes(state, reply.pending_id)
        elif state.outputs.get(done.step) is done and (sees is None or done.step in sees):
            yield from _verdict(done)
            if sees is not None or not done.passed_on:  # What was only passed on is already there.
                yield note("output", shown_output(done), step=done.step)
        elif done.judgement and done.judgement.verdict == "sent_back" and done is state.last_outcome:
            yield from _verdict(done)  # Feedback is why the run is here, so `sees` does not hide it.
    yield from _voided(state, since)
    if error := state.last_error:
        yield note("error", {"subtype": error.subtype, "reason": error.reason}, step=error.step)


def _voided(state: RunState, since: int) -> Iterator[Block]:
    """Otherwise a model would go on to announce a write that is never made."""
    held = (each for each in state.proposals if each.voided_by and each.voided_by.position >= since)
    notices = [each.notice for each in held]
    if calls := [
        {"proposal": shown_data(notice)["proposal"], "tool": notice.call.name, "arguments": notice.call.arguments}
        for notice in notices
    ]:
        yield note(
            "voided", {"message": "These held calls were dropped. Each runs only if made again.", "calls": calls}
        )


def _just_said(state: RunState, question: str | None, since: int) -> bool:
    """Whether the question is this conversation's own last turn, so that the reply can follow it as in a chat."""
    last_visit = state.entries[since]
    return isinstance(last_visit, StepFinished) and last_visit.output == question


def _verdict(done: StepFinished) -> Iterator[Block]:
    if done.judgement:
        yield note("review", {"verdict": done.judgement.verdict, "feedback": done.judgement.feedback}, step=done.step)


def _hook_notes(state: RunState, pending_id: str | None) -> list[Block]:
    return [note("hook", ran.context) for ran in state.prompt_checks.get(pending_id, {}).values() if ran.context]
