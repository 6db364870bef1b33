"""The entries of a run's journal, which is the only owner of its state.

An effect is written twice: its intent before it starts, and its outcome after. Content is stored once; an entry that
needs it again holds the position of the entry that has it.
"""

from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, TypeAdapter

from tierroute.schemas.errors import ToolErrorKind
from tierroute.schemas.messages import Block
from tierroute.schemas.models import Model
from tierroute.schemas.results import Judgement, Pending, StepError, ToolCall, Usage


@dataclass(kw_only=True)
class _Stamped:
    """Filled in when the entry is recorded: its position, the time, and the visit that was open."""

    position: int = 0
    at: float = 0
    step: str = ""
    visit: int = 0


@dataclass(kw_only=True)
class RunStarted(_Stamped):
    kind: Literal["run_started"] = "run_started"
    format: Literal[1] = 1
    run_id: str
    workflow_digest: str
    models: dict[str, Model]
    first_step: str
    message: list[Block]
    history: list[Block]
    instructions: str | None
    facts: dict[str, Any]
    had_deps: bool = False


@dataclass(kw_only=True)
class RunResumed(_Stamped):
    kind: Literal["run_resumed"] = "run_resumed"


@dataclass(kw_only=True)
class RunStopped(_Stamped):
    """The run paused (`pending`), failed (`error`) or succeeded (neither)."""

    kind: Literal["run_stopped"] = "run_stopped"
    pending: list[Pending] = field(default_factory=list)
    error: StepError | None = None
    why: str | None = None
    """Why no edge led on from the error."""


@dataclass(kw_only=True)
class AnswerGiven(_Stamped):
    """`yes` approves a call, or says that a write in doubt happened. `detail` is the reason or the write's result."""

    kind: Literal["answer_given"] = "answer_given"
    pending_id: str
    by: str | None
    yes: bool = True
    detail: Any = None
    reply: list[Block] = field(default_factory=list)


@dataclass(kw_only=True)
class StepStarted(_Stamped):
    kind: Literal["step_started"] = "step_started"


@dataclass(kw_only=True)
class StepFinished(_Stamped):
    """A checkpoint: how a visit ended, and where the run goes next."""

    kind: Literal["step_finished"] = "step_finished"
    has_output: bool = False
    output: Any = None
    typed_by: str | None = None
    """The step whose output type turns `output` back into a Python value."""
    source: Any = None
    """What to validate in place of `output`, where that would give another value."""
    passed_on: bool = False
    judgement: Judgement | None = None
    error: StepError | None = None
    bars_models: bool = False
    """After a refusal, or once the run's own budget is spent, no model is called again."""
    edge: int | None = None
    to: str | None = None
    why: str = ""


@dataclass(kw_only=True)
class ConversationOpened(_Stamped):
    """The part of a request that stays as it is for a whole conversation."""

    kind: Literal["conversation_opened"] = "conversation_opened"
    settings: dict[str, Any]


@dataclass(kw_only=True)
class MessageAdded(_Stamped):
    """Each part is a block, or the position of the entry whose content goes there."""

    kind: Literal["message_added"] = "message_added"
    turn: int
    role: Literal["user", "assistant"]
    parts: list[Block | int]
    uses_tools: bool = False


@dataclass(kw_only=True)
class CallReserved(_Stamped):
    kind: Literal["call_reserved"] = "call_reserved"
    turn: int
    model: str
    input_tokens: int
    max_tokens: int
    usd: Decimal


@dataclass(kw_only=True)
class CallAnswered(_Stamped):
    kind: Literal["call_answered"] = "call_answered"
    turn: int
    content: list[Block]
    stop_reason: str | None
    stop_details: dict[str, Any] | None
    container: str | None
    usage: Usage
    usd: Decimal
    simulated: bool


@dataclass(kw_only=True)
class CallFailed(_Stamped):
    """An attempt gave no reply. If it may have been billed, it is `unconfirmed` and costs its whole reservation."""

    kind: Literal["call_failed"] = "call_failed"
    reason: str
    unconfirmed: bool
    simulated: bool = False


@dataclass(kw_only=True)
class WriteStarted(_Stamped):
    """`fingerprint` stands for the tool and its validated arguments."""

    kind: Literal["write_started"] = "write_started"
    turn: int
    call: ToolCall
    fingerprint: str


@dataclass(kw_only=True)
class ToolFinished(_Stamped):
    """`content` is the text that a model is sent. `no_effect` is true when the tool said that it changed nothing."""

    kind: Literal["tool_finished"] = "tool_finished"
    turn: int
    call: ToolCall
    content: str
    is_json: bool = False
    error: ToolErrorKind | None = None
    no_effect: bool = False
    facts: dict[str, Any] = field(default_factory=dict)


Entry: TypeAlias = (
    RunStarted
    | RunResumed
    | RunStopped
    | AnswerGiven
    | StepStarted
    | StepFinished
    | ConversationOpened
    | MessageAdded
    | CallReserved
    | CallAnswered
    | CallFailed
    | WriteStarted
    | ToolFinished
)


@cache
def entry_codec() -> TypeAdapter[Entry]:
    """Turns entries into JSON and back, for stores that keep them outside the process."""
    return TypeAdapter(Annotated[Entry, Field(discriminator="kind")])
