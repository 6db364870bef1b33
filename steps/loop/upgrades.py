"""Decides which of a loop's turns are discarded, for a stronger model to take."""

from collections.abc import Mapping, Sequence
from typing import Any

from tierroute.schemas.errors import ToolError
from tierroute.schemas.journal import CallAnswered, ToolFinished, TurnDiscarded
from tierroute.schemas.results import ToolCall
from tierroute.schemas.upgrade import Upgrade, UpgradeTrigger
from tierroute.steps.effects import Effects
from tierroute.steps.loop.transcripts import StepTranscript
from tierroute.steps.outputs.output_type import InvalidOutput, OutputType, Written
from tierroute.steps.stop_table import Verb, calls_in, verb_for
from tierroute.steps.tools.tool import Tool, can_write
from tierroute.steps.values.json_data import texts_of

FAILED_TURNS_UNTIL_STUCK = 2


class Upgrader:
    """Judges each turn of the loop's own model in one visit. A replay of the visit builds its counters up again."""

    def __init__(self, effects: Effects, upgrade: Upgrade, toolbox: Mapping[str, Tool[..., Any]]) -> None:
        self._effects, self._state, self._transcript = effects, effects.state, StepTranscript(effects)
        self._upgrade, self._toolbox = upgrade, toolbox
        self._calls_made: list[tuple[str, Any]] = []
        self._learned_nothing = False
        self._failed_turns = 0
        self.valid_answer: Written | None = None
        """That of the latest turn, if it had to be read here. The user's validators should run once."""

    def discards(self, turn: int, reply: CallAnswered, answer: OutputType) -> bool:
        """If so, it is recorded, and stored before the next call is sent. A replay decides nothing anew."""
        self.valid_answer = None
        if self._was_acted_on(turn) or self._is_of_stronger_model(reply):
            return False
        verb = verb_for(reply)
        if (why := self._trigger(verb, reply, answer)) is None:
            return False
        if verb is Verb.RUN_TOOLS:  # With no turn left, the stronger model could not run its tools either.
            self._transcript.require_turn()
        self._effects.record(TurnDiscarded(turn=turn, why=why, to_model=self._upgrade.model, stay=self._upgrade.stay))
        return True

    def note_results(self, results: Sequence[ToolFinished], calls: Sequence[ToolCall], *, are_new: bool) -> None:
        self._calls_made += [(call.name, call.arguments) for call in calls]
        self._learned_nothing = not are_new
        self._failed_turns = self._failed_turns + 1 if all(result.error for result in results) else 0

    def _was_acted_on(self, turn: int) -> bool:
        is_answered = (turn, "user") in self._state.visit.messages
        return is_answered or self._transcript.is_kept(turn) or self._transcript.is_past(turn)

    def _is_of_stronger_model(self, reply: CallAnswered) -> bool:
        """In an outage, it may have stood in for the loop's own, with the very request that an upgrade would send."""
        if self._state.visit.step in self._state.upgraded:
            return True
        if reply.fallback_model != self._upgrade.model:
            return False
        settings = self._transcript.conversation.settings
        return "thinking" not in settings and settings.get("output_config", {}).get("effort") == self._upgrade.effort

    def _trigger(self, verb: Verb, reply: CallAnswered, answer: OutputType) -> UpgradeTrigger | None:
        """A refusal is never put to another model, and a reply that was cut off only needs more room."""
        on = self._upgrade.on
        if verb is Verb.RUN_TOOLS:
            return self._trigger_in(calls_in(reply))
        if verb is Verb.FINISH and "answer" in on:
            return "answer"
        if "invalid" in on and (verb is Verb.REPAIR or (verb is Verb.FINISH and not self._reads(reply, answer))):
            return "invalid"
        return None

    def _trigger_in(self, calls: Sequence[ToolCall]) -> UpgradeTrigger | None:
        on = self._upgrade.on
        if "write" in on and any(can_write(self._toolbox[call.name]) for call in calls if call.name in self._toolbox):
            return "write"
        if "invalid" in on and not all(map(self._fits_a_tool, calls)):
            return "invalid"
        return "stuck" if "stuck" in on and self._is_stuck(calls) else None

    def _reads(self, reply: CallAnswered, answer: OutputType) -> bool:
        try:
            self.valid_answer = answer.read(texts_of(reply.content))
        except InvalidOutput:
            return False
        return True

    def _fits_a_tool(self, call: ToolCall) -> bool:
        if (tool := self._toolbox.get(call.name)) is None:
            return False
        try:
            tool.parse(call.arguments)
        except ToolError:
            return False
        return True

    def _is_stuck(self, calls: Sequence[ToolCall]) -> bool:
        """One repeat is no sign of it: the result may have changed, as after a write."""
        if self._failed_turns >= FAILED_TURNS_UNTIL_STUCK:
            return True
        return self._learned_nothing and all((call.name, call.arguments) in self._calls_made for call in calls)
