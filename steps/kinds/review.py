"""The step in which a stronger model judges another step's draft."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, create_model, model_validator

from tierroute.schemas.edges import Edge
from tierroute.schemas.errors import OptionPath
from tierroute.schemas.journal import CallAnswered, StepFinished
from tierroute.schemas.messages import Block
from tierroute.schemas.models import Model
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.results import Judgement, Verdict
from tierroute.steps.conversation.history import BYTES_PER_TOKEN
from tierroute.steps.conversation.tags import note
from tierroute.steps.costs.ceiling import Account, Spend, WorstCase, with_margin
from tierroute.steps.effects import Effects
from tierroute.steps.kinds.model import DEFAULT_CONTEXT_TOKENS, ModelStep
from tierroute.steps.loop import briefing
from tierroute.steps.outcomes import Done, Output, StepFailed
from tierroute.steps.outputs.output_type import InvalidOutput, OutputType, Written
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import byte_size
from tierroute.steps.values.shapes import Schema

_MEANINGS: dict[Verdict, str] = {
    "upheld": "the draft is right as it is",
    "replaced": "your replacement stands in its place",
    "sent_back": "the work is done again with your feedback",
}


class _Ruling(BaseModel):
    verdict: Verdict
    # Asking for step-by-step reasoning here could draw a refusal.
    feedback: str = Field(description="A brief explanation of the verdict.")
    replacement: Any

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.verdict == "replaced" and (self.replacement is None or not str(self.replacement).strip()):
            raise ValueError("the verdict 'replaced' needs a replacement")
        if self.verdict == "sent_back" and not self.feedback.strip():
            raise ValueError("the verdict 'sent_back' needs feedback")
        return self


@dataclass(frozen=True, kw_only=True)
class Review(ModelStep):
    """Judges the previous step's draft from the message, the facts and the tool evidence, on Opus by default.

    Its output is the draft that stands, and its edges can test `verdict`. With `send_back`, it may return the work to
    that step with feedback, `max_send_backs` times in a run. Without `output`, it takes the type of its draft.
    Where the evidence would take more than about `evidence_tokens`, its longest results are cut.
    """

    kind = "review"

    model: str = "opus"
    send_back: str | None = None
    max_send_backs: PositiveInt = 1
    evidence_tokens: PositiveInt = DEFAULT_CONTEXT_TOKENS

    @property
    def schema_sent(self) -> Schema | None:
        return self.first_ruling.wire

    @property
    def as_reviewer(self) -> Self:
        return self

    def with_draft_type(self, draft_type: Callable[[], Any]) -> Self:
        return replace(self, output=draft_type()) if self.output is None else self

    @cached_property
    def edges(self) -> list[Edge]:
        own = super().edges
        if self.send_back is None:
            return own
        key = "judgement" if "verdict" in self.output_type.shape.fields else "verdict"
        return [Edge(self.send_back, when={key: "sent_back"}, max_visits=self.max_send_backs), *own]

    def option_of_edge(self, index: int) -> OptionPath:
        if self.send_back is None:
            return ("next", index)
        return ("next", index - 1) if index else ("send_back",)

    @cached_property
    def first_ruling(self) -> OutputType:
        """What the model is asked for while it may still send the work back."""
        return self._ruling("upheld", "replaced", "sent_back") if self.send_back else self._last_ruling

    @cached_property
    def _last_ruling(self) -> OutputType:
        return self._ruling("upheld", "replaced")

    @property
    def evidence_bytes(self) -> int:
        return round(self.evidence_tokens * BYTES_PER_TOKEN)

    @exact_arithmetic
    def need(self, model: Model, tokens_to_read: int, spent: Spend) -> Spend:
        """What one call at the floor can take for each vote, as far as this step's own budget would let it."""
        worst = WorstCase.of(model, with_margin(tokens_to_read) + byte_size([self.prompt, self.first_ruling.wire]))
        own = Account(self.limits, spent, whole_run=False)
        calls = self.votes or 1
        usd = min(calls * worst.usd(self.room.least), own.usd_left)
        tokens = min(calls * (worst.input_tokens + self.room.least), own.tokens_left)
        return Spend(usd=max(usd, Decimal(0)), tokens=max(int(tokens), 0))

    async def perform(self, effects: Effects) -> Done:
        draft = effects.output_of(self._draft(effects.state))
        may_send_back = effects.state.edges_taken[self.name, 0] < self.max_send_backs
        asked_for = self.first_ruling if may_send_back else self._last_ruling
        (ruling, source), tally = await self._ask_model(effects, asked_for)
        visit = effects.state.visit
        replies = [visit.last_reply, *(vote.outcome for vote in visit.side_calls.values())]
        by_fallback = any(isinstance(reply, CallAnswered) and reply.fallback_model for reply in replies)
        judgement = Judgement(step=self.name, verdict=ruling.verdict, feedback=ruling.feedback, by_fallback=by_fallback)
        if ruling.verdict == "sent_back":
            return Done(draft, passed_on=True, judgement=judgement, tally=tally)
        upheld = ruling.verdict == "upheld"
        stands = self._adopt(draft) if upheld else Written(ruling.replacement, source["replacement"])
        return Done(self.output_type.output(stands, self.name), passed_on=upheld, judgement=judgement, tally=tally)

    def _opening(self, state: RunState) -> list[Block | int]:
        draft = self._draft(state)
        seen = {*(state.outputs if self.sees is None else self.sees)} - {draft.step}
        return [
            *briefing.opening(state, seen),
            *briefing.evidence(state, self.evidence_bytes),
            note("draft", briefing.shown_output(draft), step=draft.step),
        ]

    def _draft(self, state: RunState) -> StepFinished:
        if draft := state.latest_draft:
            return draft
        raise StepFailed("error_during_execution", "there is no draft to review")

    def _adopt(self, draft: Output) -> Written:
        try:
            return self.output_type.adopt(draft)
        except InvalidOutput as problem:
            reason = f"the upheld draft is not {self.output_type.name}: {problem}"
            raise StepFailed("error_during_execution", reason) from None

    def _ruling(self, *verdicts: Verdict) -> OutputType:
        meanings = " ".join(f"{verdict}: {_MEANINGS[verdict]}." for verdict in verdicts)
        literal: Any = Literal
        fields: dict[str, Any] = {
            "verdict": (literal[verdicts], Field(description=f"Your judgement of the draft. {meanings}")),
            "replacement": (
                self.output_type.annotation | None,
                Field(description="Null unless you replace the draft."),
            ),
        }
        return OutputType(create_model("Ruling", __base__=_Ruling, **fields))
