"""What a run returns: a success, a pause or a failure, told apart by `subtype`."""

from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, NoReturn

from pydantic import BaseModel, ConfigDict, PlainSerializer
from typing_extensions import TypeAliasType, TypeVar

from tierroute.schemas.errors import RunFailedError

OutputT = TypeVar("OutputT", default=Any)
Cost = Annotated[Decimal, PlainSerializer(float, when_used="json")]
Verdict = Literal["upheld", "replaced", "sent_back"]
Denier = Literal["hook", "rule", "mode", "can_use_tool", "person", "expiry"]
AnswerOutcome = Literal["approved", "denied", "expired", "withdrawn", "replied", "happened", "not_happened"]
ProposalStatus = Literal["held", "released", "voided", "denied", "failed"]
ErrorSubtype = Literal[
    "error_max_turns",
    "error_max_budget_usd",
    "error_max_budget_tokens",
    "error_quota",
    "error_timeout",
    "error_refusal",
    "error_truncated",
    "error_max_structured_output_retries",
    "error_rejected",
    "error_tool",
    "error_api",
    "error_during_execution",
]
ErrorCause = Literal["key_refused", "unreachable", "batch_cap", "model_not_found", "cancelled", "withdrawn"]
LIMIT_SUBTYPES = ("error_max_turns", "error_max_budget_usd", "error_max_budget_tokens", "error_timeout")


class Value(BaseModel):
    """The base of all results: a frozen pydantic model, whose validator is built when it is first used."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class Usage(Value):
    """What the API reported, under its own names. `input_tokens` leaves out cached tokens."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    web_search_requests: int = 0

    @property
    def prompt_tokens(self) -> int:
        return self.input_tokens + self.cache_read_input_tokens + self.cache_creation_input_tokens

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def cache_hit_rate(self) -> float:
        """The share of the prompt tokens that were read from the cache."""
        return self.cache_read_input_tokens / self.prompt_tokens if self.prompt_tokens else 0.0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(**{name: count + getattr(other, name) for name, count in vars(self).items()})


class ReceiptLine(Value):
    """What one step spent on one model. A subagent's steps are named after its tool, as in `researcher/search`.

    `cost_usd` includes `unconfirmed_usd`: the full reservations of attempts whose bill is unknown. For a
    `ManagedAgent`, it includes `runtime_usd`, the fee for its time, and `overshoot_usd`, which was past a limit.
    `in_place_of` is set if `model` stood in for another.
    `calls` and `cost_usd` also include `discarded_calls` and `discarded_usd`: the turns that an `Upgrade` discarded.
    """

    step: str
    model: str
    calls: int
    usage: Usage
    cost_usd: Cost
    unconfirmed_calls: int
    unconfirmed_usd: Cost
    cache_hit_rate: float
    in_place_of: str | None = None
    discarded_calls: int = 0
    discarded_usd: Cost = Decimal(0)
    runtime_usd: Cost = Decimal(0)
    overshoot_usd: Cost = Decimal(0)


class EdgeTaken(Value):
    """Where a run went after one visit to a step, and why. `to` is `None` where it ended."""

    step: str
    to: str | None
    why: str


class Judgement(Value):
    """What one visit to a `Review` made of its draft. `by_fallback` says that another model stood in."""

    step: str
    verdict: Verdict
    feedback: str
    by_fallback: bool = False


class ToolCall(Value):
    """A request to run a tool with these arguments."""

    id: str
    name: str
    arguments: Any


class Write(Value):
    """A tool that writes was started."""

    step: str
    call: ToolCall
    status: Literal["done", "failed", "in_doubt"]
    result: Any = None


class SkippedWrite(Value):
    """A write that was not made, because the run or one of its forks had already made the same one."""

    step: str
    call: ToolCall
    earlier_result: Any = None


class Proposal(Value):
    """A write under `hold`. Once it has been started, it is among the writes too.

    `edited` says that its arguments were changed at its release, after the answer was written.
    `skipped` says that it was released, but not made again, because the same write had been made before.
    """

    step: str
    call: ToolCall
    status: ProposalStatus
    edited: bool = False
    skipped: bool = False


class Denial(Value):
    """A call that was not allowed to run. The model was given `reason` as its result."""

    step: str
    call: ToolCall
    by: Denier
    reason: str


class Fact(Value):
    """One line of the facts block: values, and who vouches for them.

    They are `confirmed` by the tool named in `source`, `given` by the caller of the run, or `claimed` in the output of
    the step named in `source`. `arguments` are the call's short ones, which say what the values are about.
    """

    status: Literal["confirmed", "given", "claimed"]
    source: str
    arguments: dict[str, Any] = {}
    values: dict[str, Any]


class Pending(Value):
    """Something that a paused run waits for. A question has `question`; an approval or a doubt has `call`.

    One of the kind `batch` is a model call in a message batch, and takes no answer.
    `reason` says why a call needs approval, and `expires_at` when that becomes a denial.
    """

    id: str
    kind: Literal["approval", "question", "in_doubt", "batch"]
    step: str
    call: ToolCall | None = None
    question: str | None = None
    reason: str | None = None
    expires_at: datetime | None = None


class Answered(Value):
    """How the pending item with this `id` was settled. An approval is not yet a write: `writes` says what was made.

    `call` is as it was asked for, and `reason` is what the person gave with an approval or a denial.
    """

    id: str
    outcome: AnswerOutcome
    by: str | None
    at: datetime
    call: ToolCall | None = None
    reason: str | None = None


def waits_for_batch(pending: Iterable[Pending]) -> bool:
    return any(item.kind == "batch" for item in pending)


class StepError(Value):
    """Why a step failed. `stop_details` holds what the API said about a refusal.

    `reason` is for people, and its wording may change. `cause` is set where the next run would fail in the same way,
    and is `withdrawn` for a chat's turn that a later message has ended.
    """

    subtype: ErrorSubtype
    reason: str
    step: str
    cause: ErrorCause | None = None
    stop_reason: str | None = None
    stop_details: dict[str, Any] | None = None
    retryable: bool = False


class RunSummary(Value):
    """What every result carries. `simulated` is true when a simulator answered in place of Claude."""

    type: Literal["result"] = "result"
    run_id: str
    tenant: str | None
    forked_from: str | None
    path: list[str]
    edges: list[EdgeTaken]
    outputs: dict[str, Any]
    facts: dict[str, Any]
    facts_block: list[Fact]
    reviews: list[Judgement]
    writes: list[Write]
    inherited_writes: list[Write]
    skipped_writes: list[SkippedWrite] = []
    proposals: list[Proposal]
    permission_denials: list[Denial]
    answers: list[Answered] = []
    recovered: list[StepError]
    cost_usd: Cost
    usage: Usage
    cache_hit_rate: float
    turns: int
    receipt: list[ReceiptLine]
    simulated: bool
    agreement: dict[str, float] = {}
    name: str | None = None
    version: str | None = None
    tags: dict[str, str] = {}
    thread: str | None = None


class Success(RunSummary, Generic[OutputT]):
    """The run ended with a finished, valid answer."""

    subtype: Literal["success"] = "success"
    output: OutputT

    def unwrap(self) -> OutputT:
        return self.output


class Paused(RunSummary):
    """The run waits for people, whose answers `Router.resume` takes, or for a message batch."""

    subtype: Literal["paused"] = "paused"
    pending: list[Pending]

    def unwrap(self) -> NoReturn:
        waits = ", ".join(f"{item.kind} {item.id}" for item in self.pending)
        raise RunFailedError(f"run {self.run_id} is paused: {waits}", result=self)


class Failure(StepError, RunSummary):
    """The run ended without an answer. If `retryable`, resuming it tries the failed step again."""

    def unwrap(self) -> NoReturn:
        message = f"run {self.run_id} ended with {self.subtype} in step {self.step!r}: {self.reason}"
        raise RunFailedError(message, result=self)


# A plain alias could not be subscripted, because pydantic makes `Success[OutputT]` just `Success`.
Result = TypeAliasType("Result", "Success[OutputT] | Paused | Failure", type_params=(OutputT,))
