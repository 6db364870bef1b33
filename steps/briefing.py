"""What a model step is told when the run enters it."""

from collections.abc import Collection, Iterator

from tierroute.schemas.journal import StepFinished
from tierroute.schemas.messages import Block
from tierroute.steps.notes import note
from tierroute.steps.state import RunState, result_data


def opening(state: RunState, sees: Collection[str] | None) -> list[Block | int]:
    """The first message of a conversation: the run's message, then all that has happened since."""
    return [state.header.position, *_news(state, sees, since=0), *_facts(state, since=-1)]


def update(state: RunState, sees: Collection[str] | None) -> list[Block | int]:
    """For a conversation that goes on: only what has happened since its step last ran."""
    last_visit = next(done for done in reversed(state.finished) if done.step == state.visit.step)
    news = [*_news(state, sees, since=last_visit.position), *_facts(state, since=last_visit.position)]
    return news or [note("continue", "The workflow has come back to this step. Go on.")]


def evidence(state: RunState, *, skip_step: str | None = None) -> list[Block]:
    """Every tool call of the run, for a reviewer. It is text, because the calls belong to another conversation."""
    calls = [
        {"tool": done.call.name, "arguments": done.call.arguments, "result": result_data(done)}
        for done in state.evidence
        if done.step != skip_step
    ]
    return [note("evidence", calls)] if calls else []


def _news(state: RunState, sees: Collection[str] | None, *, since: int) -> Iterator[Block | int]:
    """Replies, outputs and verdicts in the order in which they came, then the error that led here."""
    replies = {(reply.step, reply.visit): reply for reply in state.replies}
    for done in state.finished:
        if done.position <= since:
            continue
        if reply := replies.get((done.step, done.visit)):
            question = state.asked[reply.pending_id].question
            if not _just_said(state, question, since):
                yield note("question", question, step=done.step)
            yield reply.position
        elif state.outputs.get(done.step) is done and (sees is None or done.step in sees):
            yield from _verdict(done)
            if sees is not None or not done.passed_on:  # What was only passed on is already there.
                yield note("output", done.output, step=done.step)
        elif done.judgement and done.judgement.verdict == "sent_back" and done is state.standing:
            yield from _verdict(done)  # Feedback is why the run is here, so `sees` does not hide it.
    if error := state.standing_error:
        yield note("error", {"subtype": error.subtype, "reason": error.reason}, step=error.step)


def _just_said(state: RunState, question: str | None, since: int) -> bool:
    """Whether the question is this conversation's own last turn, so that the reply can follow it as in a chat."""
    last_visit = state.entries[since]
    return isinstance(last_visit, StepFinished) and last_visit.output == question


def _verdict(done: StepFinished) -> Iterator[Block]:
    if done.judgement:
        yield note("review", {"verdict": done.judgement.verdict, "feedback": done.judgement.feedback}, step=done.step)


def _facts(state: RunState, *, since: int) -> list[Block]:
    if all((fact.confirmed_by or state.header).position <= since for fact in state.facts.values()):
        return []
    facts = {
        name: {"value": fact.value, "source": fact.confirmed_by.call.name if fact.confirmed_by else "the caller"}
        for name, fact in state.facts.items()
    }
    return [note("facts", facts)]
