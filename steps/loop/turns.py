"""The stop-reason loop. Every model step is a use of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tierroute.schemas.journal import CallAnswered, ToolFinished
from tierroute.schemas.messages import Block
from tierroute.steps.conversation.tags import note
from tierroute.steps.costs.ceiling import OutputTokenRange
from tierroute.steps.loop.compaction import Compactor
from tierroute.steps.loop.transcripts import Transcript
from tierroute.steps.loop.upgrades import Upgrader
from tierroute.steps.outcomes import StepFailed, WindowFull
from tierroute.steps.outputs.output_type import InvalidOutput, NotJson, OutputType, Written
from tierroute.steps.stop_table import Verb, calls_in, verb_for
from tierroute.steps.values.json_data import THINKING_TYPES, byte_size, texts_of, to_json
from tierroute.steps.values.shapes import Schema

MAX_TURNS_WITHOUT_PROGRESS = 3


async def converse(
    transcript: Transcript,
    answer: OutputType,
    *,
    output_range: OutputTokenRange,
    max_repairs: int,
    compactor: Compactor | None = None,
    upgrader: Upgrader | None = None,
) -> Written:
    """Call the model until it gives a valid answer. A turn that is not kept here is discarded."""
    talk = _LoopState(transcript, output_range, max_repairs, compactor, upgrader)
    turn = 0
    while True:
        turn += 1
        reply = await talk.call_model(turn)
        if reply is None or transcript.is_discarded(turn) or (upgrader and upgrader.discards(turn, reply, answer)):
            continue
        if written := await talk.act_on(turn, reply, answer):
            return written


class _CutOff(NamedTuple):
    """A reply that ran out of tokens."""

    turn: int
    at: int
    least_for_retry: int


class _LoopState:
    """The counters of one conversation in one visit. A replay of the visit builds them up again."""

    def __init__(
        self,
        transcript: Transcript,
        output_range: OutputTokenRange,
        max_repairs: int,
        compactor: Compactor | None,
        upgrader: Upgrader | None,
    ) -> None:
        self._transcript = transcript
        self._output_range = output_range
        self._max_repairs = max_repairs
        self._compactor = compactor
        self._upgrader = upgrader
        self._window_is_full = False
        self._has_compacted_for_window = False
        self._repairs = 0
        self._cut_off: _CutOff | None = None
        self._seen: dict[tuple[str, str], list[Any]] = {}
        """By a tool's name and a result, the arguments that have led to it."""
        self._turns_without_progress = 0

    async def call_model(self, turn: int) -> CallAnswered | None:
        """`None` if the API turned the prompt away as too long, and the next turn is to compact it."""
        window_is_full, self._window_is_full = self._window_is_full, False
        if self._compactor:
            await self._compactor.make_room(turn, window_is_full=window_is_full)
        cut_off = self._cut_off_before(turn)
        output_range = (
            OutputTokenRange(self._output_range.wanted, cut_off.least_for_retry) if cut_off else self._output_range
        )
        try:
            return await self._transcript.send(turn, output_range)
        except WindowFull as failure:
            self.make_room_in_window(failure)
            return None
        except StepFailed as failure:
            never_sent = self._transcript.request(turn) is None
            if cut_off and never_sent and failure.subtype not in ("error_timeout", "error_api", "error_quota"):
                reason = f"the reply was cut off at {cut_off.at:,} tokens, and there is no more room: {failure.reason}"
                raise StepFailed(
                    "error_truncated", reason, bars_models=failure.bars_models, agent=failure.agent
                ) from None
            raise

    async def act_on(self, turn: int, reply: CallAnswered, answer: OutputType) -> Written | None:
        """Do what the stop reason calls for. `None` if that takes another turn."""
        match verb_for(reply):
            case Verb.RUN_TOOLS:
                self.keep(turn, reply, uses_tools=True)
                results = await self._transcript.answer_calls(turn, calls := calls_in(reply))
                self._require_progress(results)
                if self._upgrader:
                    self._upgrader.note_results(results, calls, are_new=not self._turns_without_progress)
                self._has_compacted_for_window = False
            case Verb.FINISH:
                return self.read_answer(turn, reply, answer)
            case Verb.RESUME:
                self.keep(turn, reply, uses_tools=True)
            case Verb.REPAIR:
                self.ask_for_repair(turn, f"the reply was malformed (stop reason {reply.stop_reason})")
            case Verb.RETRY_WITH_MORE_ROOM:
                self.make_more_room(turn, reply, answer)
            case Verb.COMPACT:
                self.make_room_in_window(WindowFull())
            case Verb.FAIL_REFUSED:
                raise refusal(reply)
            case _:
                raise StepFailed("error_during_execution", f"the model stopped for the reason {reply.stop_reason!r}")
        return None

    def make_room_in_window(self, failure: WindowFull) -> None:
        """Once, until the model has made progress again."""
        if self._compactor is None or self._has_compacted_for_window:
            raise failure
        self._window_is_full = self._has_compacted_for_window = True

    def make_more_room(self, turn: int, reply: CallAnswered, answer: OutputType) -> None:
        """A retry needs a quarter more room, unless chance may be to blame.

        Given a schema, a model sometimes thinks until it is cut off, whatever its room. That is worth one more try
        with the room that is left.
        """
        request = self._transcript.request(turn)
        assert request is not None
        at = request.reserved.max_tokens
        by_chance = not answer.is_text and _is_mostly_thinking(reply, at) and not self._cut_off_before(turn)
        self._cut_off = _CutOff(turn, at, least_for_retry=self._output_range.least if by_chance else at * 5 // 4 + 1)
        self._output_range = OutputTokenRange(max(2 * at, self._output_range.wanted, 1024), self._output_range.least)

    def _cut_off_before(self, turn: int) -> _CutOff | None:
        return self._cut_off if self._cut_off and self._cut_off.turn == turn - 1 else None

    def keep(self, turn: int, reply: CallAnswered, *, uses_tools: bool = False) -> None:
        if self._transcript.is_kept(turn):
            return
        if uses_tools and not self._transcript.is_past(turn):
            self._transcript.require_turn()
        if not all(map(_says_nothing, reply.content)):
            self._transcript.keep(turn, reply, uses_tools=uses_tools)
        elif uses_tools:
            self.ask_for_repair(turn, "the reply was empty")

    def _require_progress(self, results: Sequence[ToolFinished]) -> None:
        self._turns_without_progress += 1
        for result in results:
            if result.call.arguments not in (earlier := self._seen.setdefault((result.call.name, result.content), [])):
                earlier.append(result.call.arguments)
                self._turns_without_progress = 0
        if self._turns_without_progress >= MAX_TURNS_WITHOUT_PROGRESS:
            names = ", ".join(sorted({result.call.name for result in results}))
            reason = f"no progress: the model keeps calling {names} with the same arguments and the same result"
            raise StepFailed("error_during_execution", reason)

    def read_answer(self, turn: int, reply: CallAnswered, answer: OutputType) -> Written | None:
        """`None` if it is not valid, and the model has been asked to mend it."""
        self.keep(turn, reply)
        if self._transcript.is_past(turn):  # It was turned down then, and what came of that must not be dropped.
            self._repairs = min(self._repairs + 1, self._max_repairs)
            return None
        try:
            return (self._upgrader and self._upgrader.valid_answer) or answer.read(texts_of(reply.content))
        except InvalidOutput as problem:
            # A local server may have ignored the schema in the request, so prose is answered with it.
            self.ask_for_repair(turn, str(problem), answer.wire if isinstance(problem, NotJson) else None)
            return None

    def ask_for_repair(self, turn: int, problem: str, schema: Schema | None = None) -> None:
        if self._repairs == self._max_repairs:
            reason = f"no valid output after {self._repairs} repairs: {problem}"
            raise StepFailed("error_max_structured_output_retries", reason)
        self._repairs += 1
        # After a paused turn the API takes no text, so the same request simply goes again.
        if not self._transcript.conversation.has_open_turn:
            how = f"with only JSON that fits this schema: {to_json(schema)}" if schema else "in full."
            repair = note("repair", f"Your last reply could not be used: {problem}. Answer again, {how}")
            self._transcript.say(turn, repair)


def _says_nothing(block: Block) -> bool:
    return block["type"] in THINKING_TYPES or (block["type"] == "text" and not block["text"].strip())


def _is_mostly_thinking(reply: CallAnswered, tokens: int) -> bool:
    """Not every server reports thinking tokens, but what can be seen has at most a token for each byte."""
    return byte_size([block for block in reply.content if block["type"] not in THINKING_TYPES]) < tokens / 2


def refusal(reply: CallAnswered) -> StepFailed:
    details = reply.stop_details or {}
    parts = ("the model refused", details.get("category"), details.get("explanation"))
    return StepFailed("error_refusal", ": ".join(str(part) for part in parts if part), bars_models=True)
