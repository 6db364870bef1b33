"""A run's state, which is nothing but its journal folded up. Applying the same entries always gives the same state."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from tierroute.schemas import journal
from tierroute.schemas.messages import Block
from tierroute.schemas.results import Pending, StepError
from tierroute.steps.conversation import Conversation
from tierroute.steps.metering import Spend
from tierroute.steps.notes import disarm
from tierroute.steps.plain import digest, joined_text

CallKey = tuple[int, str]
"""A tool call within a visit: its turn and its id."""


@dataclass
class Attempt:
    """One request to a model."""

    reserved: journal.CallReserved
    outcome: journal.CallAnswered | journal.CallFailed | None = None

    @property
    def is_unconfirmed(self) -> bool:
        return isinstance(self.outcome, journal.CallFailed) and self.outcome.unconfirmed


@dataclass
class WriteRecord:
    """One write. It has several `starts` only if a person said that the earlier ones did not happen."""

    started: journal.WriteStarted
    starts: int = 0
    finished: journal.ToolFinished | None = None


@dataclass
class Visit:
    """The step that is open, and the effects that a replay of it must not repeat."""

    step: str
    number: int
    attempts: dict[int, Attempt] = field(default_factory=dict)
    """The latest attempt of each turn."""
    messages: set[tuple[int, str]] = field(default_factory=set)
    tool_results: dict[CallKey, journal.ToolFinished] = field(default_factory=dict)
    writes: dict[CallKey, WriteRecord] = field(default_factory=dict)
    last_reply: journal.CallAnswered | None = None


@dataclass(frozen=True)
class Fact:
    value: Any
    confirmed_by: journal.ToolFinished | None
    """`None` for a fact that the caller gave."""


class RunState:
    def __init__(self, header: journal.RunStarted) -> None:
        self.header = header
        self.entries: list[journal.Entry] = [header]
        self.next_step: str | None = header.first_step
        self.visit = Visit("", 0)
        self.visit_is_open = False
        self.path: list[str] = []
        self.finished: list[journal.StepFinished] = []
        self.outputs: dict[str, journal.StepFinished] = {}
        self.standing: journal.StepFinished | None = None
        """The last visit that made an output or failed: what the run would end with now."""
        self.barred_by: StepError | None = None
        self.edges_taken: Counter[tuple[str, int | None]] = Counter()
        self.conversations: dict[str, Conversation] = {}
        self.attempts: list[Attempt] = []
        self.run_spend = Spend()
        self.step_spend: defaultdict[str, Spend] = defaultdict(Spend)
        self.evidence: list[journal.ToolFinished] = []
        self.writes: list[WriteRecord] = []
        self.facts = {name: Fact(value, None) for name, value in header.facts.items()}
        self.asked: dict[str, Pending] = {}
        self.answers: dict[str, journal.AnswerGiven] = {}
        self.stopped: journal.RunStopped | None = None
        self._working_since = header.at

    @property
    def message_text(self) -> str:
        return joined_text(self.header.message)

    @property
    def replies(self) -> list[journal.AnswerGiven]:
        return [answer for answer in self.answers.values() if answer.reply]

    @property
    def fact_values(self) -> dict[str, Any]:
        return {name: fact.value for name, fact in self.facts.items()}

    @property
    def latest_draft(self) -> journal.StepFinished | None:
        """The latest output that the workflow made. A person's reply is none, or a review could uphold it."""
        asking = {item.step for item in self.asked.values() if item.kind == "question"}
        return next((done for done in reversed(self.finished) if done.has_output and done.typed_by not in asking), None)

    @property
    def standing_error(self) -> StepError | None:
        return self.standing.error if self.standing else None

    def pending_id(self, *about: Any) -> str:
        """An id that a replay of the open visit arrives at again, and that nothing else in any run has."""
        return "pend_" + digest(self.header.run_id, self.header.at, self.visit.step, self.visit.number, *about)

    def unrecorded_seconds(self, now: float) -> float:
        return max(0.0, now - self._working_since)

    def apply(self, entry: journal.Entry) -> None:
        self.entries.append(entry)
        if not isinstance(entry, journal.RunResumed | journal.AnswerGiven):  # What these end is a pause.
            self._charge(seconds=self.unrecorded_seconds(entry.at))
        self._working_since = entry.at
        getattr(self, f"_on_{entry.kind}")(entry)

    def _on_run_resumed(self, _: journal.RunResumed) -> None:
        self.stopped = None

    def _on_run_stopped(self, entry: journal.RunStopped) -> None:
        self.stopped = entry
        self.asked |= {item.id: item for item in entry.pending}

    def _on_answer_given(self, entry: journal.AnswerGiven) -> None:
        self.answers[entry.pending_id] = entry

    def _on_step_started(self, entry: journal.StepStarted) -> None:
        self.path.append(entry.step)
        self.visit = Visit(entry.step, entry.visit)
        self.visit_is_open = True

    def _on_step_finished(self, entry: journal.StepFinished) -> None:
        self.visit_is_open = False
        self.next_step = entry.to
        self.finished.append(entry)
        self.edges_taken[entry.step, entry.edge] += 1
        if entry.has_output:
            self.outputs[entry.step] = entry
        if entry.has_output or entry.error:
            self.standing = entry
        if entry.bars_models:
            self.barred_by = entry.error

    def _on_conversation_opened(self, entry: journal.ConversationOpened) -> None:
        history = [{**turn, "content": disarm(turn["content"])} for turn in self.header.history]
        self.conversations[entry.step] = Conversation(entry.settings, history)

    def _on_message_added(self, entry: journal.MessageAdded) -> None:
        self.visit.messages.add((entry.turn, entry.role))
        self._charge(turns=entry.uses_tools)
        conversation = self.conversations[entry.step]
        if entry.role == "assistant":
            assert self.visit.last_reply is not None
            conversation.keep(self.visit.last_reply)
        else:
            conversation.add("user", [block for part in entry.parts for block in self._blocks(part)])

    def _on_call_reserved(self, entry: journal.CallReserved) -> None:
        self.attempts.append(Attempt(entry))
        self.visit.attempts[entry.turn] = self.attempts[-1]

    def _on_call_answered(self, entry: journal.CallAnswered) -> None:
        self.attempts[-1].outcome = self.visit.last_reply = entry
        self._charge(usd=entry.usd, tokens=entry.usage.total_tokens)
        self.conversations[entry.step].measure(entry)

    def _on_call_failed(self, entry: journal.CallFailed) -> None:
        attempt = self.attempts[-1]
        attempt.outcome = entry
        if entry.unconfirmed:
            self._charge(usd=attempt.reserved.usd, tokens=attempt.reserved.input_tokens + attempt.reserved.max_tokens)

    def _on_write_started(self, entry: journal.WriteStarted) -> None:
        key = (entry.turn, entry.call.id)
        if key not in self.visit.writes:
            self.visit.writes[key] = WriteRecord(entry)
            self.writes.append(self.visit.writes[key])
        self.visit.writes[key].starts += 1

    def _on_tool_finished(self, entry: journal.ToolFinished) -> None:
        key = (entry.turn, entry.call.id)
        self.visit.tool_results[key] = entry
        self.evidence.append(entry)
        self.facts |= {name: Fact(value, entry) for name, value in entry.facts.items()}
        if write := self.visit.writes.get(key):
            write.finished = entry

    def _charge(self, *, usd: Decimal = Decimal(0), tokens: int = 0, turns: int = 0, seconds: float = 0) -> None:
        for spend in (self.run_spend, self.step_spend[self.visit.step if self.visit_is_open else ""]):
            spend.usd += usd
            spend.tokens += tokens
            spend.turns += turns
            spend.seconds += seconds

    def _blocks(self, part: Block | int) -> list[Block]:
        if not isinstance(part, int):
            return [part]
        match self.entries[part]:
            case journal.RunStarted(message=blocks) | journal.AnswerGiven(reply=blocks):
                return disarm(blocks)
            case journal.ToolFinished(call=call, content=content, error=error):
                result = {"type": "tool_result", "tool_use_id": call.id, "content": content}
                return disarm([result | {"is_error": True} if error else result])
        raise AssertionError(f"entry {part} has no content")


def result_data(finished: journal.ToolFinished) -> Any:
    """What a tool returned, as JSON data."""
    return json.loads(finished.content) if finished.is_json else finished.content
