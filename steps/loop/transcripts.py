"""Where the stop-reason loop keeps a conversation: in the run's journal, or beside it."""

from collections.abc import Sequence
from typing import Protocol

from tierroute.schemas.journal import CallAnswered, MessageAdded, ToolFinished
from tierroute.schemas.messages import Block
from tierroute.schemas.results import ToolCall
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.costs.ceiling import OutputTokenRange
from tierroute.steps.effects import Effects
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.state.records import ModelRequest


class Transcript(Protocol):
    """One conversation, turn by turn. In a replay, nothing is sent or added twice."""

    @property
    def conversation(self) -> Conversation: ...

    async def send(self, turn: int, output_range: OutputTokenRange) -> CallAnswered: ...

    def request(self, turn: int) -> ModelRequest | None:
        """The latest attempt at this turn."""

    def is_past(self, turn: int) -> bool:
        """In a replay, the conversation is ahead of such a turn, so nothing about it may be decided anew."""

    def is_kept(self, turn: int) -> bool: ...

    def is_discarded(self, turn: int) -> bool:
        """Whether an upgrade has discarded it. That stands, even if the step has lost its upgrade since."""

    def require_turn(self) -> None:
        """Raises `StepFailed` if the model may not have another turn for tools."""

    def keep(self, turn: int, reply: CallAnswered, *, uses_tools: bool) -> None: ...

    def say(self, turn: int, block: Block) -> None: ...

    async def answer_calls(self, turn: int, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        """Run the tools, and give the model their results."""


class StepTranscript:
    """The open step's own conversation, which is in the journal."""

    def __init__(self, effects: Effects) -> None:
        self._effects = effects
        self._state = effects.state

    @property
    def conversation(self) -> Conversation:
        return self._state.conversations[self._state.visit.step]

    async def send(self, turn: int, output_range: OutputTokenRange) -> CallAnswered:
        return await self._effects.call_model(turn, output_range)

    def request(self, turn: int) -> ModelRequest | None:
        return self._state.visit.attempts.get(turn)

    def is_past(self, turn: int) -> bool:
        return turn + 1 in self._state.visit.attempts or turn + 1 in self._state.visit.compactions

    def is_kept(self, turn: int) -> bool:
        return (turn, "assistant") in self._state.visit.messages

    def is_discarded(self, turn: int) -> bool:
        return turn in self._state.visit.discards

    def require_turn(self) -> None:
        for account in self._effects.accounts():
            account.require_turn()

    def keep(self, turn: int, reply: CallAnswered, *, uses_tools: bool) -> None:
        self._effects.record(MessageAdded(turn=turn, role="assistant", parts=[reply.position], uses_tools=uses_tools))

    def say(self, turn: int, *parts: Block | int) -> None:
        if (turn, "user") not in self._state.visit.messages and not self.is_past(turn):
            self._effects.record(MessageAdded(turn=turn, role="user", parts=list(parts)))

    async def answer_calls(self, turn: int, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        results, conversation = await self._effects.run_tools(turn, calls), self.conversation
        facts = self._state.facts.notes(since=conversation.facts_known(sum([len(each.content) for each in results])))
        self.say(turn, *(result.position for result in results), *(facts if facts and conversation.takes_text else ()))
        return results


class SideTranscript:
    """One of any number that a step holds at once. The journal has only its replies, and a replay rebuilds it."""

    def __init__(self, effects: Effects, key: str, conversation: Conversation) -> None:
        self.conversation = conversation
        self._effects = effects
        self._key = key

    async def send(self, turn: int, output_range: OutputTokenRange) -> CallAnswered:
        reply = await self._effects.call_aside(f"{self._key}.{turn}", self.conversation, output_range)
        self.conversation.measure(reply)
        return reply

    def request(self, turn: int) -> ModelRequest | None:
        return self._effects.state.visit.side_calls.get(f"{self._key}.{turn}")

    def is_past(self, turn: int) -> bool:
        return False

    def is_kept(self, turn: int) -> bool:
        return False

    def is_discarded(self, turn: int) -> bool:
        return False

    def require_turn(self) -> None:
        raise _no_tools()

    def keep(self, turn: int, reply: CallAnswered, *, uses_tools: bool) -> None:
        self.conversation.keep(reply)

    def say(self, turn: int, block: Block) -> None:
        self.conversation.add("user", [block])

    async def answer_calls(self, turn: int, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        raise _no_tools()


def _no_tools() -> StepFailed:
    return StepFailed("error_during_execution", "the model stopped to use tools, and was offered none")
