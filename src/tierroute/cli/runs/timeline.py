"""A run's journal, told as what happened and why."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import singledispatch

from tierroute.cli.shared.report import call_text, verdict_text
from tierroute.cli.shared.terminal import moment, one_line, say
from tierroute.schemas import journal
from tierroute.schemas.messages import Block
from tierroute.steps.conversation.tags import is_note
from tierroute.steps.conversation.tool_content import result_data
from tierroute.steps.state.run_state import RunState
from tierroute.steps.stop_table import calls_in
from tierroute.steps.values.json_data import as_text, byte_size, texts_of, to_json

LARGE_RESULT_BYTES = 8_000
_CONTENT_WIDTH = 160


@dataclass(frozen=True)
class Line:
    """One line of a timeline.

    `text` is always shown whole. `content` can be of any length, and is cut short unless all is asked for.
    """

    kind: str
    text: str
    content: str = ""


@dataclass(frozen=True, kw_only=True)
class TimelineEvent(Line):
    """A line, with when and where in the run it happened.

    `position` is that of its journal entry. A fork has `copied` the entries before its start.
    """

    position: int
    at: datetime
    step: str
    copied: bool


def timeline(run: RunState) -> Iterator[TimelineEvent]:
    """The journal is folded again, so that each entry is told with the state that it met."""
    replay = RunState(run.header)
    for entry in run.entries:
        owner = run.agent(entry.agent)
        at, step = datetime.fromtimestamp(entry.at, UTC), (owner.prefix + entry.step).rstrip("/")
        copied = run.fork is not None and entry.position < run.fork.position
        for line in _tell(entry, owner if isinstance(entry, journal.RunStarted) else replay.agent(entry.agent)):
            yield TimelineEvent(**vars(line), position=entry.position, at=at, step=step, copied=copied)
        if entry is not run.header:
            replay.apply(entry)


def show_timeline(events: list[TimelineEvent], *, full: bool) -> None:
    day, width = "", max(len(one_line(event.step)) for event in events)
    for event in events:
        date, time = moment(event.at).split()
        if date != day:
            say(f"  {(day := date)} UTC", dim=True)
        is_cut = not full and len(event.content) > _CONTENT_WIDTH
        content = event.content[:_CONTENT_WIDTH] + "..." if is_cut else event.content
        text = one_line(": ".join(filter(None, [event.text, content])))
        say(f"  {time}  {one_line(event.step):<{width}}  {event.kind:<9} {text}", dim=event.copied)


@singledispatch
def _tell(entry: object, state: RunState) -> Iterator[Line]:
    """Bookkeeping has no line."""
    yield from ()


@_tell.register
def _started(entry: journal.RunStarted, state: RunState) -> Iterator[Line]:
    if state.branch:
        yield Line("branch", "started", _words(entry.message))
        return
    yield Line("message", f"after {len(entry.history)} earlier turns" if entry.history else "", _words(entry.message))
    if entry.facts:
        yield Line("facts", "given by the caller", to_json(entry.facts))


@_tell.register
def _resumed(entry: journal.RunResumed, state: RunState) -> Iterator[Line]:
    limits = {name: value for name, value in asdict(entry.budget).items() if value is not None} if entry.budget else {}
    yield Line("resumed", ", ".join(f"{name} up to {value}" for name, value in limits.items()))


@_tell.register
def _switched(entry: journal.ModelSwitched, state: RunState) -> Iterator[Line]:
    yield Line("switched", f"to {entry.model}, on request")


@_tell.register
def _lost(entry: journal.WorkerLost, state: RunState) -> Iterator[Line]:
    yield Line("lost", "its worker went away")


@_tell.register
def _collected(entry: journal.BatchCollected, state: RunState) -> Iterator[Line]:
    yield Line("batch", f"the message batch {entry.batch_id} has ended" if entry.batch_id else "its batch was not sent")


@_tell.register
def _forked(entry: journal.Forked, state: RunState) -> Iterator[Line]:
    yield Line("forked", f"from {entry.parent}, which paid for all of the above")


@_tell.register
def _stopped(entry: journal.RunStopped, state: RunState) -> Iterator[Line]:
    for item in entry.pending:
        because = f" ({item.reason})" if item.reason else ""
        yield Line(
            "paused", f"{item.kind} {item.id}{because}", call_text(item.call) if item.call else item.question or ""
        )
    if error := entry.error:
        yield Line("failed", error.subtype + (f" ({entry.why})" if entry.why else ""), error.reason)
    elif not entry.pending:
        yield Line("ended", "success")


@_tell.register
def _answered(entry: journal.AnswerGiven, state: RunState) -> Iterator[Line]:
    item, who = state.asked[entry.pending_id], entry.by or "someone unnamed"
    about = f"{item.call.name} ({item.id})" if item.call else item.id
    if entry.expired:
        yield Line("answer", f"nobody approved {about} in time")
    elif item in state.root.withdrawn:
        yield Line("answer", f"{about} was {entry.detail}")
    elif item.kind == "question":
        yield Line("answer", f"{who} replied to {about}", _words(entry.reply))
    elif item.kind == "in_doubt":
        yield Line("answer", f"{who} said that {about} {'happened' if entry.yes else 'did not happen'}")
    elif entry.arguments is not None:
        yield Line("answer", f"{who} approved {about}, edited to", to_json(entry.arguments))
    else:
        yield Line("answer", f"{who} {'approved' if entry.yes else 'denied'} {about}", as_text(entry.detail or ""))


@_tell.register
def _step_finished(entry: journal.StepFinished, state: RunState) -> Iterator[Line]:
    if tally := entry.tally:
        invalid = f"; {tally.asked - tally.valid} gave no valid answer" * (tally.valid < tally.asked)
        yield Line("votes", f"agreement {tally.agreement:.3g}: {tally.agreed} of {tally.asked}{invalid}")
    if judgement := entry.judgement:
        yield Line("review", verdict_text(judgement), judgement.feedback)
        if judgement.verdict != "upheld" and (draft := state.latest_draft):
            yield Line("draft", f"from {draft.step}, now {judgement.verdict.replace('_', ' ')}", as_text(draft.output))
    if entry.error:
        yield Line("error", entry.error.subtype, entry.error.reason)
    elif entry.has_output and not entry.passed_on:
        yield Line("output", "", as_text(entry.output))
    if entry.claims:
        yield Line("facts", "claimed, not confirmed", to_json(entry.claims))
    yield Line("edge", f"-> {entry.to or 'end'}" + (f" ({entry.why})" if entry.why else ""))


@_tell.register
def _message_added(entry: journal.MessageAdded, state: RunState) -> Iterator[Line]:
    for index, part in enumerate(entry.parts, 1):
        if isinstance(part, dict) and is_note(part, "facts"):
            yield Line(
                "facts", f"shown to the model as part {index} of {len(entry.parts)} of its message", part["text"]
            )


@_tell.register
def _turn_discarded(entry: journal.TurnDiscarded, state: RunState) -> Iterator[Line]:
    reply = state.visit.attempts[entry.turn].outcome
    assert isinstance(reply, journal.CallAnswered)
    said = " ".join([*texts_of(reply.content), *map(call_text, calls_in(reply))])
    takes = "the rest of the loop" if entry.stay else "the turn"
    yield Line("upgrade", f"on {entry.why}, {entry.to_model} takes {takes}; discarded", said)


@_tell.register
def _compacted(entry: journal.Compacted, state: RunState) -> Iterator[Line]:
    if entry.failure:
        yield Line("compacted", f"failed, at {entry.tokens_before:,} tokens", entry.failure)
        return
    sizes = f"{entry.tokens_before:,} tokens to {entry.tokens_after:,}, for the {entry.trigger}"
    yield Line("compacted", sizes, entry.summary or "")
    if entry.facts:
        yield Line("facts", "shown to the model again after the summary", _words(entry.facts))


@_tell.register
def _call_answered(entry: journal.CallAnswered, state: RunState) -> Iterator[Line]:
    reserved, usage = state.request_of(entry).reserved, entry.usage
    meant = reserved.in_place_of or (entry.model and reserved.model)
    model = f"{entry.model or reserved.model}, in place of {meant}," if meant else reserved.model
    model += " (for a summary)" * reserved.for_summary
    cost = f"{usage.prompt_tokens:,} tokens in, {usage.output_tokens:,} out, ${entry.usd:.6f}"
    details = to_json(entry.stop_details) if entry.stop_details else ""
    yield Line("model", f"{model} stopped with {entry.stop_reason}; {cost}", details)


@_tell.register
def _call_failed(entry: journal.CallFailed, state: RunState) -> Iterator[Line]:
    reserved = state.request_of(entry).reserved
    cost = f"${reserved.usd:.6f} unconfirmed" if entry.unconfirmed else "not billed"
    model = f"{reserved.model}, in place of {reserved.in_place_of}," if reserved.in_place_of else reserved.model
    yield Line("model", f"{model} gave no reply; {cost}", entry.reason)


@_tell.register
def _runtime_noted(entry: journal.RuntimeNoted, state: RunState) -> Iterator[Line]:
    if entry.name == "working directory" and entry.data.get("is_made"):
        yield Line("runtime", f"the working directory is {entry.data['path']}")
    elif entry.name.startswith("subagent "):
        yield Line("runtime", "a subagent started", _words(entry.data["message"]))
    elif entry.name == "session" and "id" in entry.data:
        yield Line("runtime", f"the hosted session is {entry.data['id']}")


@_tell.register
def _hook_ran(entry: journal.HookRan, state: RunState) -> Iterator[Line]:
    if verdict := "failed" if entry.failed else entry.decision or (entry.context and "added context"):
        yield Line("hook", f"{entry.hook} at {entry.event}, {verdict}", entry.reason or entry.context or "")


@_tell.register
def _tool_checked(entry: journal.ToolChecked, state: RunState) -> Iterator[Line]:
    for hook, names in entry.rewritten.items():
        yield Line("hook", f"{hook} changed {', '.join(names)}", call_text(entry.call))
    if entry.approved:
        yield Line("answer", f"can_use_tool approved {entry.call.name}")


@_tell.register
def _write_started(entry: journal.WriteStarted, state: RunState) -> Iterator[Line]:
    yield Line("write", "started", call_text(entry.call))


@_tell.register
def _release_started(entry: journal.ReleaseStarted, state: RunState) -> Iterator[Line]:
    held = state.entries[entry.proposal]
    assert isinstance(held, journal.ToolFinished)
    yield Line("release", "the decision stands", call_text(held.call))


@_tell.register
def _tool_finished(entry: journal.ToolFinished, state: RunState) -> Iterator[Line]:
    name = entry.call.name
    if entry.held:
        yield Line("held", "until the decision stands", call_text(entry.call))
    elif entry.denied_by:
        yield Line(
            "denied", f"{name}, by {entry.denied_by}", f"{result_data(entry)['message']} {call_text(entry.call)}"
        )
    else:
        yield Line("tool", "", call_text(entry.call))
        outcome = "was withheld" if entry.withheld else f"failed ({entry.error})" if entry.error else _size(entry)
        yield Line("result", f"{name} {outcome}", entry.content)
    if entry.facts:
        yield Line("facts", f"confirmed by {name}", to_json(entry.facts))


def _size(entry: journal.ToolFinished) -> str:
    size = len(entry.content.encode())
    trimmed = "" if entry.whole is None else f", trimmed from {byte_size(entry.whole):,}"
    return f"returned {size:,} bytes{trimmed}" + " (large)" * (size >= LARGE_RESULT_BYTES)


def _words(blocks: list[Block]) -> str:
    return " ".join(block["text"] if block["type"] == "text" else f"[{block['type']}]" for block in blocks)
