"""Turns one stored run into a line of a case file, with its answer as the label."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tierroute.benchmarks.cases.cells import expected_fields, is_empty
from tierroute.benchmarks.cases.conversations import conversation_in
from tierroute.benchmarks.cases.matching import MISSING, matches, value_at
from tierroute.benchmarks.cases.provenance import MODEL, SIMULATOR, WORKFLOW
from tierroute.benchmarks.cases.recorded_calls import (
    RecordedCall,
    content_of,
    structured_output,
    tool_calls_of,
    words_of,
)
from tierroute.router.run.results import RunView
from tierroute.schemas.errors import InputError
from tierroute.schemas.journal import CallAnswered, StepFinished
from tierroute.schemas.messages import Block
from tierroute.steps.conversation.earlier_turns import messages_for
from tierroute.steps.outputs.output_type import WHOLE
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.conversion import to_data_with_gaps
from tierroute.steps.values.json_data import THINKING_TYPES, joined_text, text_block

NO_SUCH_OUTPUT = "no output of that step"
NO_SUCH_FIELD = "no value in the fields asked for"
_NOT_REVIEWED = "no review upheld or wrote the answer"
_NO_CONTEXT = "were given facts, instructions or deps, which a case does not carry"
_NO_EVIDENCE = "follow turns whose tool results a case does not carry"
_NO_PROMPT = "had a system prompt or tools, which a case does not carry"
_PREDICTION = {"label", "score", "sure"}
_MOST_WORDS_IN_A_LABEL = 12


class Unusable(Exception):
    """A run that makes no case. Its message is the reason, which runs are counted by."""


@dataclass(frozen=True, kw_only=True)
class Labels:
    """Which answer is the label: that of `step` or else of the run, and all of its fields or only these.

    `seen` gathers the paths in the answers that were read, so that a misspelt field can be told from a rare one.
    """

    step: str | None = None
    fields: Sequence[str] = ()
    reviewed: bool = False
    seen: set[str] = field(default_factory=set)

    def unknown_fields(self) -> list[str]:
        return [path for path in self.fields if self.seen and path not in self.seen]


class Line(NamedTuple):
    """The cells of a case, and what its run had that it lacks."""

    cells: dict[str, Any]
    caveats: list[str]


def line_of_run(state: RunState, labels: Labels, *, is_simulated: bool) -> Line:
    """Raises `Unusable`."""
    header, answer = state.header, _answer(state, labels)
    output = to_data_with_gaps(RunView(None, state).output_of(answer).value)
    calls = [entry for entry in state.entries[: answer.position] if isinstance(entry, CallAnswered)]
    if isinstance(output, dict) and output.keys() == _PREDICTION and all(call.step != answer.step for call in calls):
        raise Unusable("a learned step's own guess")
    earlier = messages_for(header.earlier) if header.earlier else header.history
    expected = _expected(output, labels)
    cells = {
        "id": header.run_id,
        **_said([*_as_heard(state, earlier), {"role": "user", "content": header.message}]),
        "replies": _replies(state, answer),
        "group": header.thread and "/".join(filter(None, (header.name, header.tenant, header.thread))),
        "expected": expected,
        "labelled_by": SIMULATOR if is_simulated else MODEL if calls else WORKFLOW,
    }
    caveats = {
        _NO_CONTEXT: header.facts or header.instructions or header.had_deps,
        _NO_EVIDENCE: any(_is_note(block, "evidence") for turn in earlier for block in turn["content"]),
    }
    said = [*(text for text, has in caveats.items() if has), *_caveats_on(expected)]
    return Line({name: cell for name, cell in cells.items() if cell}, said)


def line_of_call(call: RecordedCall, labels: Labels, *, group: str, is_simulated: bool) -> Line:
    """Raises `Unusable`."""
    if labels.step or labels.reviewed:
        raise Unusable(NO_SUCH_OUTPUT if labels.step else _NOT_REVIEWED)
    if not call.is_finished:
        raise Unusable("the reply was cut off or refused")
    turns = [_without_thinking(message) for message in call.request["messages"]]
    if not turns or turns[-1]["role"] != "user":
        raise Unusable("the request does not end with the user's message")
    said, expected = _said(turns), _expected(_output_of(call), labels)
    cells = {
        "id": call.run_id,
        **said,
        "group": group,
        "expected": expected,
        "labelled_by": SIMULATOR if is_simulated else MODEL,
    }
    had_prompt = call.request.get("system") or call.request.get("tools")
    return Line(cells, [*([_NO_PROMPT] if had_prompt else []), *_caveats_on(expected)])


def _answer(state: RunState, labels: Labels) -> StepFinished:
    if state.stopped is None or state.stopped.pending:
        raise Unusable("not finished")
    answer, is_reviewed = _of_step(state, labels.step) if labels.step else _of_run(state)
    if labels.reviewed and not is_reviewed:
        raise Unusable(_NOT_REVIEWED)
    if answer.position in state.replies:
        raise Unusable("the output is the user's own reply")
    given = (each for each in state.answers.values() if each.position < answer.position)
    if any(not each.yes or each.expired or each.arguments is not None for each in given):
        raise Unusable("a call was denied or changed by a person, or a wait expired")  # A trial approves every call.
    return answer


def _of_run(state: RunState) -> tuple[StepFinished, bool]:
    """Its answer, and whether a review had the last word among the models."""
    answer = state.last_outcome
    if (state.stopped and state.stopped.error) or answer is None or not answer.has_output:
        raise Unusable("ended with no answer")
    review = next((done for done in reversed(state.finished) if done.judgement), None)
    if review is None or review.judgement is None or review.judgement.verdict == "sent_back":
        return answer, False
    return answer, not any(isinstance(entry, CallAnswered) for entry in state.entries[review.position :])


def _of_step(state: RunState, step: str) -> tuple[StepFinished, bool]:
    """Its last output as any review of it left it, since an answer that was overturned is no label."""
    if (answer := state.outputs.get(step)) is None:
        raise Unusable(NO_SUCH_OUTPUT)
    ruling = answer.judgement
    for done in (each for each in state.finished if each.position > state.outputs[step].position):
        if done.judgement:
            answer, ruling = done, done.judgement
        elif done.has_output and done.position not in state.replies:
            break
    if ruling and ruling.verdict == "sent_back":
        raise Unusable("a review sent the answer back")
    return answer, ruling is not None


def _output_of(call: RecordedCall) -> Any:
    """A tool that the request forces is the older way to ask for structured output."""
    if not (used := tool_calls_of(call.reply)):
        return words_of(call.reply) if (data := structured_output(call.reply)) is None else data
    if len(used) > 1 or (call.request.get("tool_choice") or {}).get("type") != "tool":
        raise Unusable("the reply calls tools, which `tierroute replay` can compare")
    return used[0]["input"]


def _replies(state: RunState, answer: StepFinished) -> list[str]:
    replies = [each.reply for each in state.replies_with_branches.values() if each.position < answer.position]
    if any(block["type"] != "text" for reply in replies for block in reply):
        raise Unusable("a reply to a question has an attachment")
    return [joined_text(reply) for reply in replies]


def _as_heard(state: RunState, earlier: Sequence[Block]) -> Iterator[Block]:
    """A chat's earlier turns without the workflow's notes, which no caller may send."""
    if (history := state.header.earlier) and history.summary:
        yield {"role": "user", "content": [text_block(f"A summary of the conversation so far:\n{history.summary}")]}
    for turn in earlier:
        if said := [block for block in turn["content"] if not (history and _is_note(block))]:
            yield {"role": turn["role"], "content": said}


def _is_note(block: Block, kind: str = "") -> bool:
    return str(block.get("text", "")).startswith(f"<workflow:{kind}")


def _without_thinking(message: Block) -> Block:
    blocks = [block for block in content_of(message) if block["type"] not in THINKING_TYPES]
    return {"role": message["role"], "content": blocks}


def _said(turns: list[Block]) -> dict[str, Any]:
    """As `text` where that loses nothing. It is read back, so that one odd run cannot spoil the file."""
    for turn in turns:
        if all(block["type"] == "text" for block in turn["content"]):
            turn["content"] = joined_text(turn["content"])
    lost: list[str] = []
    try:
        conversation_in(turns, "", lost.append)
    except InputError:
        raise Unusable("a message holds what a case cannot") from None
    if lost:
        raise Unusable("the request holds tool calls or system messages, which `tierroute replay` can send")
    is_plain = len(turns) == 1 and isinstance(turns[0]["content"], str)
    return {"text": turns[0]["content"]} if is_plain else {"messages": turns}


def _expected(output: Any, labels: Labels) -> dict[str, Any]:
    """It is read back too, and the run's own answer must then be right."""
    expected = output if isinstance(output, dict) else {WHOLE: output}
    if fields := labels.fields:
        labels.seen.update(path for path, _ in _paths(expected))
        expected = {path: value for path in fields if (value := value_at(expected, path)) is not MISSING}
        labels.seen.update(expected)
    try:
        read = expected_fields({"expected": expected}, "")
    except InputError:
        read = {WHOLE: MISSING}
    if not read:
        raise Unusable(NO_SUCH_FIELD if fields else "the answer is empty")
    if not all(value is not MISSING and matches(value, value_at(output, path)) for path, value in read.items()):
        raise Unusable("the answer cannot be written as a label")
    return expected


def _caveats_on(expected: dict[str, Any]) -> Iterator[str]:
    for path, value in _paths(expected):
        if is_empty(value):
            yield f"have no value in {path}, so a design may give any"
        elif isinstance(value, str) and len(value.split()) > _MOST_WORDS_IN_A_LABEL:
            yield f"have free text in {path}, which no design will repeat. Leave it out with --field, or use a scorer"


def _paths(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each field by its dotted path, with those that hold others."""
    for name, value in fields.items():
        yield prefix + name, value
        if isinstance(value, dict):
            yield from _paths(value, f"{prefix}{name}.")
