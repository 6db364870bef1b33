"""What one design made of one case, once."""

from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, TypeAdapter

from tierroute.benchmarks.compare.results.transcript import checked
from tierroute.steps.values.conversion import Unconvertible, is_gap, leaves_of, to_data

Outcome = Literal["correct", "wrong", "dropped"]
CAPPED, CAP_IS_REACHED = "capped", "the cap on the comparison was reached"
NOT_JSON = "not_json"
DROPPED_SUBTYPES = ("error_api", CAPPED, "not_saved", "bad_case", NOT_JSON)
"""Endings that do not say whether the design is right."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Judged:
    """What a `Judge` made of an output.

    Attributes:
        passed: `None` if it gave no verdict.
        reason: Its explanation, or else why it gave none.
        subtype: How its run ended.
    """

    passed: bool | None
    reason: str
    subtype: str
    simulated: bool


@dataclass(kw_only=True, slots=True)
class Trial:
    """One run of one design on one case.

    It is `dropped` if the API or the scorer failed, its output has no JSON form, or it was never run. Then it
    counts in no figure.

    Attributes:
        digest: Stands for what the design was sent, so that a saved trial is not taken for an edited case.
        subtype: How its run ended.
        reason: Why it failed or was dropped.
        output: JSON data.
        cost_usd: `None` for a callable that does not say.
        cost_by_model: In the order in which the models were first called.
        tools: The name of each tool call, in order.
        recovered: The subtypes of the errors that an edge led on from.
        fault: How a tool or hook first broke. The run may have gone on from that.
        draft: What the first review was given to judge, as JSON data.
        draft_is_correct: `None` if nothing was reviewed, or the draft could not be scored.
        agreement: That of the last step that took votes.
        timeline: What happened, as lines of plain text, which are cut short.
        transcript: The same uncut, as `transcript.packed` writes it. Trials that an earlier version saved have none.
        judge: The verdict on its output, if the scorer is a `Judge`.
        batched: Whether its calls went through message batches, at half the price and in no time that can be compared.
    """

    case: str
    repeat: int = 0
    digest: str = ""
    outcome: Outcome = "dropped"
    subtype: str
    reason: str | None = None
    output: Any = None
    cost_usd: Decimal | None = None
    seconds: float = 0
    path: list[str] = field(default_factory=list)
    cost_by_model: dict[str, Decimal] = field(default_factory=dict)
    model_calls: int = 0
    stop_reasons: dict[str, int] = field(default_factory=dict)
    tools: list[str] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    questions: int = 0
    recovered: list[str] = field(default_factory=list)
    fault: str | None = None
    reviews: int = 0
    review_usd: Decimal = Decimal(0)
    draft: Any = None
    draft_is_correct: bool | None = None
    agreement: float | None = None
    simulated: bool = False
    timeline: str = ""
    batched: bool = False
    judge: Judged | None = None
    transcript: Annotated[str, AfterValidator(checked)] = field(default="", repr=False)

    def take_output(self, output: Any) -> None:
        """One with no exact JSON form drops the trial, since any stand-in could match a wrong label."""
        try:
            self.output = to_data(output, takes_repr=False)
            if gap := gap_in(self.output):
                raise Unconvertible(gap)
        except Unconvertible as problem:
            self.subtype, self.output, self.reason = NOT_JSON, None, f"its output cannot be scored: {problem}"

    @property
    def drop_cause(self) -> str:
        """Why it was dropped, if it was."""
        if self.judge and self.judge.subtype in (CAPPED, "error_api"):  # Another pass may get past these.
            return self.judge.subtype
        return self.subtype if self.subtype in DROPPED_SUBTYPES else "scorer"


def gap_in(data: Any) -> str | None:
    """The note that a run has put in place of a value with no JSON form."""
    return next(filter(is_gap, leaves_of(data)), None)


@cache
def trial_codec() -> TypeAdapter[Trial]:
    return TypeAdapter(Trial)
