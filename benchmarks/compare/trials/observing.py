"""Reads the finished runs of one case as a trial."""

from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.results.transcript import Event, packed
from tierroute.benchmarks.compare.results.trial import Trial, gap_in
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas import journal
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.results import Result
from tierroute.steps.conversation.tool_content import result_data
from tierroute.steps.costs.ceiling import dollars
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import as_text, joined_text, to_json

_MAX_LINES, _MAX_QUOTED = 60, 200


@exact_arithmetic
def observed(case: Case, results: Sequence[Result[Any]], states: Sequence[RunState], workflow: Workflow) -> Trial:
    """All but its output, whose serializers are the user's code. Its ending, path and draft are the last turn's."""
    reviews = {name for name, step in workflow.steps.items() if step.as_reviewer}
    receipt = [line for result in results for line in result.receipt]
    cost_by_model: dict[str, Decimal] = {}
    for line in receipt:
        cost_by_model[line.model] = cost_by_model.get(line.model, Decimal(0)) + line.cost_usd
    replies = (entry for state in states for entry in state.entries if isinstance(entry, journal.CallAnswered))
    events = list(_events(states, shows_messages=bool(case.earlier)))
    return Trial(
        case=case.id,
        subtype=results[-1].subtype,
        reason=_reason(results[-1]),
        cost_usd=sum((result.cost_usd for result in results), Decimal(0)),
        path=results[-1].path,
        cost_by_model=cost_by_model,
        model_calls=sum(line.calls for line in receipt),
        stop_reasons=dict(Counter(str(reply.stop_reason) for reply in replies)),
        tools=[name for state in states for name in _tools(state)],
        prompt_tokens=sum(result.usage.prompt_tokens for result in results),
        cached_tokens=sum(result.usage.cache_read_input_tokens for result in results),
        questions=sum(item.kind == "question" for state in states for item in state.asked.values()),
        recovered=[error.subtype for result in results for error in result.recovered],
        fault=next((fault for state in states for fault in _faults(state)), None),
        reviews=sum(step in reviews for result in results for step in result.path),
        review_usd=sum((line.cost_usd for line in receipt if line.step in reviews), Decimal(0)),
        draft=_first_draft(states[-1], reviews) if _messages_sent(states) > len(case.earlier) else None,
        agreement=next((done.tally.agreement for done in reversed(states[-1].finished) if done.tally), None),
        simulated=any(result.simulated for result in results),
        timeline=_timeline(events),
        transcript=packed(events),
    )


def _messages_sent(states: Sequence[RunState]) -> int:
    """A message begins a run or answers a question. Unlike one of the case's `replies`, it then has a `by`."""
    return sum(1 + sum(bool(reply.by) for reply in state.replies.values()) for state in states)


def _tools(state: RunState) -> list[str]:
    return [done.call.name for done in state.evidence if not any(done is held.outcome for held in state.proposals)]


def _reason(result: Result[Any]) -> str | None:
    if result.subtype == "paused":
        return (
            "it asked a question to which the case has no reply"
            if result.pending[0].question
            else "a write is in doubt"
        )
    return None if result.subtype == "success" else result.reason


def _faults(state: RunState) -> Iterator[str]:
    for entry in state.entries:
        if isinstance(entry, journal.ToolFinished) and entry.broke:
            yield _short(f"{entry.call.name}: {result_data(entry)['message']}")
        elif isinstance(entry, journal.HookRan) and entry.failed:
            yield _short(entry.reason or entry.hook)


def _first_draft(state: RunState, reviews: set[str]) -> Any:
    visits = (entry for entry in state.entries if isinstance(entry, journal.StepStarted) and not entry.agent)
    review = next((visit.position for visit in visits if visit.step in reviews), 0)
    drafts = (
        done for done in reversed(state.finished) if done.position < review and done.position not in state.replies
    )
    draft = next((done.output for done in drafts if done.has_output), None)
    return None if gap_in(draft) else draft


def _events(states: Sequence[RunState], *, shows_messages: bool) -> Iterator[Event]:
    for state in states:
        if shows_messages:
            yield Event("user", "", "user", state.message_text)
        for entry in state.entries:
            yield from _told(entry, state)


def _told(entry: journal.Entry, state: RunState) -> Iterator[Event]:
    step = f"{state.agent(entry.agent).prefix}{entry.step}"
    match entry:
        case journal.CallAnswered():
            title = f"{state.request_of(entry).model} stopped with {entry.stop_reason}, {dollars(entry.usd)}"
            yield Event("model", step, title, joined_text(entry.content))
        case journal.TurnDiscarded():
            yield Event("note", step, f"that turn is discarded on {entry.why}, and {entry.to_model} takes it")
        case journal.ToolFinished():
            result = "held" if entry.held else entry.content
            yield Event("tool", step, entry.call.name, to_json(entry.call.arguments), result, bool(entry.error))
        case journal.AnswerGiven() if entry.reply:
            yield Event("user", step, "reply", joined_text(entry.reply))
        case journal.AnswerGiven():
            yield Event("note", step, "approved")
        case journal.StepFinished():
            yield from _ending(entry, step)
        case journal.RunStopped():
            if entry.error:
                yield Event("note", step, entry.error.subtype, entry.error.reason, failed=True)
            yield from (Event("note", step, "asks", item.question) for item in entry.pending if item.question)


def _ending(done: journal.StepFinished, step: str) -> Iterator[Event]:
    if done.tally:
        yield Event("note", step, f"{done.tally.agreed} of {done.tally.asked} votes agree")
    if done.judgement:
        yield Event("note", step, done.judgement.verdict, done.judgement.feedback)
    if done.error:
        yield Event("note", step, done.error.subtype, done.error.reason, failed=True)
    elif done.has_output and not done.passed_on:
        yield Event("output", step, "output", as_text(done.output))
    if done.to and done.why != "always":
        yield Event("note", step, f"on to {done.to}, as {done.why}")


def _timeline(events: Sequence[Event]) -> str:
    lines = [f"{event.step}: {_line(event)}" if event.step else _line(event) for event in events]
    if len(lines) > _MAX_LINES:
        half = _MAX_LINES // 2
        lines = [*lines[:half], f"… {len(lines) - _MAX_LINES} more …", *lines[-half:]]
    return "\n".join(lines)


def _line(event: Event) -> str:
    if event.kind == "tool":
        return f"{event.title} {_short(event.text)} → {_short(event.result)}"
    if event.kind == "output":
        return f"output {_short(event.text)}"
    return f"{event.title}: {_short(event.text)}" if event.text and event.kind != "model" else _short(event.title)


def _short(text: str) -> str:
    line = " ".join(text[: 2 * _MAX_QUOTED].split())
    return line if len(line) <= _MAX_QUOTED and len(text) <= 2 * _MAX_QUOTED else f"{line[:_MAX_QUOTED]}…"
