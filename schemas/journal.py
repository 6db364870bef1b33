"""The entries of a run's journal, which is the only owner of its state.

An effect is written twice: its intent before it starts, and its outcome after. Content is stored once; an entry that
needs it again holds the position of the entry that has it.
"""

import uuid
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, PlainSerializer, TypeAdapter

from tierroute.schemas.chats import ChatHistory
from tierroute.schemas.errors import ToolErrorKind
from tierroute.schemas.limits import Budget
from tierroute.schemas.messages import Block
from tierroute.schemas.models import Effort, Model
from tierroute.schemas.results import Denier, ErrorCause, Judgement, Pending, StepError, ToolCall, Usage
from tierroute.schemas.upgrade import UpgradeTrigger

Decision = Literal["allow", "ask", "defer", "deny"]
Trigger = Literal["budget", "window"]
_Usd = Annotated[Decimal, PlainSerializer(Decimal.__str__, return_type=str, when_used="json")]
"""Left to itself, pydantic writes "<unprintable Decimal object>" if a signal handler raises just then."""


def _new_seed() -> str:
    return uuid.uuid4().hex


@dataclass(kw_only=True)
class _Stamped:
    """What every entry has.

    Filled in when the entry is recorded: its position, the time, and the visit that was open.

    A subagent writes to its caller's journal. Its entries have the position of its `SubagentStarted` as their `agent`.
    """

    position: int = 0
    at: float = 0
    agent: int = 0
    step: str = ""
    visit: int = 0


@dataclass(kw_only=True)
class RunStarted(_Stamped):
    """The header of a run or a subagent: what it was given, and the prices that it keeps."""

    kind: Literal["run_started"] = "run_started"
    format: Literal[1] = 1
    run_id: str
    workflow_digest: str
    models: dict[str, Model]
    first_step: str
    message: list[Block]
    history: list[Block] = field(default_factory=list)
    instructions: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    had_deps: bool = False
    tenant: str | None = None
    seed: str = field(default_factory=_new_seed)
    """Makes the run's pending ids and idempotency keys unlike any other's."""
    origin: str | None = None
    """For a fork, the run that its line of forks began with."""
    launch: dict[str, Any] = field(default_factory=dict)
    """How the command line started it."""
    earlier: ChatHistory | None = None
    """For a turn of a chat, the turns before it."""
    name: str | None = None
    """That of the router or wrapped client that started it, as is `version`."""
    version: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    thread: str | None = None
    """The id of the chat that it is a turn of."""
    source: Literal["run", "call"] = "run"
    """A `call` is one call of a wrapped client, which has no workflow."""
    sample_key: str | None = None
    """What sampled edges draw by, in place of its name and id."""


@dataclass(kw_only=True)
class RunResumed(_Stamped):
    """A run that had stopped goes on, with any new budget."""

    kind: Literal["run_resumed"] = "run_resumed"
    budget: Budget | None = None


@dataclass(kw_only=True)
class ModelSwitched(_Stamped):
    """On request, a step that the run is in goes on with the model that the workflow has for it now."""

    kind: Literal["model_switched"] = "model_switched"
    model: str
    effort: Effort | None
    row: Model
    """The prices and limits that the run keeps for it."""
    pin: str


@dataclass(kw_only=True)
class WorkerLost(_Stamped):
    """The worker that wrote the entries before this one went away without stopping the run."""

    kind: Literal["worker_lost"] = "worker_lost"


@dataclass(kw_only=True)
class Superseded(_Stamped):
    """The run is a turn of a chat that has moved on, so it never goes on. What it waited for is withdrawn."""

    kind: Literal["superseded"] = "superseded"
    why: str


@dataclass(kw_only=True)
class Forked(_Stamped):
    """The entries before this one are copies of `parent`'s, which paid for them."""

    kind: Literal["forked"] = "forked"
    parent: str
    seed: str = field(default_factory=_new_seed)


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
    """An answer to a pending item.

    `yes` approves a call, or says that a write in doubt happened. `detail` is the reason or the write's result.
    """

    kind: Literal["answer_given"] = "answer_given"
    pending_id: str
    by: str | None
    yes: bool = True
    detail: Any = None
    reply: list[Block] = field(default_factory=list)
    arguments: dict[str, Any] | None = None
    """All the call's arguments, if the person changed any."""
    expired: bool = False


@dataclass(kw_only=True)
class StepStarted(_Stamped):
    """A visit begins.

    `pins` stand for those parts of the step that the run depends on from now on.
    """

    kind: Literal["step_started"] = "step_started"
    pins: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Tally:
    """Of the votes that a step `asked` for, how many gave a `valid` answer, and how many `agreed` with its output."""

    asked: int
    valid: int
    agreed: int

    @property
    def agreement(self) -> float:
        return self.agreed / self.asked


@dataclass(frozen=True, kw_only=True)
class Draw:
    """A run matched the sampled edge with this index and condition, and was `taken` or not.

    If it was, `otherwise` is where it would have gone.
    """

    edge: int
    to: str
    when: str
    to_review: bool
    rate: float
    taken: bool
    otherwise: str | None = None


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
    shown: str | None = None
    """What models see in place of `output`, where that is a tool's result that was trimmed or annotated."""
    claims: dict[str, Any] = field(default_factory=dict)
    passed_on: bool = False
    judgement: Judgement | None = None
    tally: Tally | None = None
    error: StepError | None = None
    bars_models: bool = False
    """After a refusal, or once the run's own budget is spent, no model is called again."""
    edge: int | None = None
    to: str | None = None
    why: str = ""
    draws: tuple[Draw, ...] = ()


@dataclass(kw_only=True)
class ConversationOpened(_Stamped):
    """The part of a request that stays as it is for a whole conversation."""

    kind: Literal["conversation_opened"] = "conversation_opened"
    settings: dict[str, Any]
    caches_history: bool = False
    repeats_facts: bool = False
    """Whether facts that have drifted far back are sent again. A conversation that 0.1.0 began goes on without that."""


@dataclass(kw_only=True)
class MessageAdded(_Stamped):
    """A message joins the open step's conversation.

    Each part is a block, or the position of the entry whose content goes there.
    """

    kind: Literal["message_added"] = "message_added"
    turn: int
    role: Literal["user", "assistant"]
    parts: list[Block | int]
    uses_tools: bool = False


@dataclass(kw_only=True)
class TurnDiscarded(_Stamped):
    """The reply of this turn is never acted on, and a stronger model takes the next.

    That model goes on until its tools are to run or the visit ends, or with `stay` for the rest of the run.
    """

    kind: Literal["turn_discarded"] = "turn_discarded"
    turn: int
    why: UpgradeTrigger
    to_model: str
    stay: bool = False


@dataclass(kw_only=True)
class Compacted(_Stamped):
    """A compaction.

    Before this turn, the conversation began anew: with its opening, `summary`, and then `kept`.

    With a `failure`, it stayed as it was.
    """

    kind: Literal["compacted"] = "compacted"
    turn: int
    trigger: Trigger
    tokens_before: int
    tokens_after: int
    summary: str | None = None
    kept: list[Block] = field(default_factory=list)
    facts: list[Block] = field(default_factory=list)
    failure: str | None = None


@dataclass(kw_only=True)
class HistoryCompacted(_Stamped):
    """`summary` stands in for a chat's oldest turns. With a `failure`, they were kept, or dropped without a summary."""

    kind: Literal["history_compacted"] = "history_compacted"
    turns_dropped: int
    tokens_before: int
    tokens_after: int
    summary: str | None = None
    failure: str | None = None


@dataclass
class BatchTicket:
    """Where a call waits: in the message batch with this `nonce`, and under `call_id` in the quotas."""

    nonce: str
    call_id: str | None
    tries: int
    regional: bool


@dataclass
class BatchFault:
    """What decides whether a request that failed in a message batch goes into the next."""

    retryable: bool
    status: int | None
    cause: ErrorCause | None


@dataclass(kw_only=True)
class CallReserved(_Stamped):
    """A model call is about to be sent, and its worst case counts until it has an outcome."""

    kind: Literal["call_reserved"] = "call_reserved"
    turn: int
    model: str
    input_tokens: int
    max_tokens: int
    usd: _Usd
    for_summary: bool = False
    key: str | None = None
    """Names a call that is no turn of its step's conversation, within the visit."""
    in_place_of: str | None = None
    """If `model` is a fallback, the model that the call was meant for."""
    batch: BatchTicket | None = None
    """With this, the call stays open when its worker has gone."""


@dataclass(kw_only=True)
class _CallOutcome(_Stamped):
    """How a model call ended. `reservation` is the position of its `CallReserved`; with none, it is the latest."""

    reservation: int | None = None


@dataclass(kw_only=True)
class CallAnswered(_CallOutcome):
    """A model's reply, and what it cost."""

    kind: Literal["call_answered"] = "call_answered"
    turn: int
    content: list[Block]
    stop_reason: str | None
    stop_details: dict[str, Any] | None
    container: str | None
    usage: Usage
    usd: _Usd
    simulated: bool
    model: str | None = None
    """The model that answered, if it was not the one asked for."""
    fallback_model: str | None = None
    """The id that the request was sent with, if it went to a fallback."""
    runtime_usd: _Usd = Decimal(0)
    """The part of `usd` that is for a hosted session's time. `overshoot_usd` is the part that it took past a limit."""
    overshoot_usd: _Usd = Decimal(0)


@dataclass(kw_only=True)
class CallFailed(_CallOutcome):
    """An attempt gave no reply. If it may have been billed, it is `unconfirmed` and costs its whole reservation."""

    kind: Literal["call_failed"] = "call_failed"
    reason: str
    unconfirmed: bool
    simulated: bool = False
    window_is_full: bool = False
    fault: BatchFault | None = None
    """Only in a message batch, where a request that has none was withdrawn."""


@dataclass(kw_only=True)
class BatchCollected(_Stamped):
    """The outcomes that follow are from a message batch. One with no id was never sent."""

    kind: Literal["batch_collected"] = "batch_collected"
    batch_id: str | None


@dataclass(kw_only=True)
class BatchNoted(_Stamped):
    """How far one message batch has come. It is no entry of a run, and the latest for a `nonce` stands.

    `sending` is the intent to create it. `after` is the workspace's newest batch just before, and `since` is when that
    was created. `missed_at` is when a search first found no batch that could be this one.
    """

    kind: Literal["batch_noted"] = "batch_noted"
    nonce: str
    state: Literal["filling", "sending", "created", "closed"] = "filling"
    size: int = 0
    after: str | None = None
    since: float = 0
    missed_at: float | None = None
    batch_id: str | None = None
    simulated: bool = False


@dataclass(kw_only=True)
class HookRan(_Stamped):
    """What one hook said. One that raised, hung or returned nonsense has `failed`, and its decision is to deny."""

    kind: Literal["hook_ran"] = "hook_ran"
    event: str
    hook: str
    call_id: str | None = None
    decision: Decision | None = None
    reason: str | None = None
    context: str | None = None
    failed: bool = False


@dataclass(kw_only=True)
class ToolChecked(_Stamped):
    """A call was not denied, though a hook or an approval had a say. `call` has its arguments as they now stand."""

    kind: Literal["tool_checked"] = "tool_checked"
    turn: int
    call: ToolCall
    rewritten: dict[str, list[str]] = field(default_factory=dict)
    """For each hook that changed arguments, their names."""
    notes: list[str] = field(default_factory=list)
    approved: bool = False
    """Whether `can_use_tool` approved it."""
    asks_person: str | None = None
    """Why it waits for a person, if it does."""
    edit: str | None = None
    """The pending id of the approval in which a person last changed its arguments."""


@dataclass(frozen=True, kw_only=True)
class BranchOf:
    """How a branch belongs to the step that runs it."""

    label: str
    """What starts the names of its steps, such as `checks/guard` or `extract[3]`."""
    is_step: bool
    """Whether it is a single step, whose references reach into the workflow around it."""
    over: str | None = None
    """The path of the list that its item is from. With none, it works on its caller's message."""


@dataclass(kw_only=True)
class SubagentStarted(_Stamped):
    """A call to a subagent begins, or a branch, whose item is then the call's arguments. Its header follows."""

    kind: Literal["subagent_started"] = "subagent_started"
    turn: int
    call: ToolCall
    place: tuple[int, int] | None = None
    """If it works beside others: the position at which their group began, and its index in the group."""
    branch: BranchOf | None = None


@dataclass(kw_only=True)
class WriteStarted(_Stamped):
    """The intent to make a write.

    `fingerprints` stand for the tool and its arguments: as sent, as validated, and as hooks left them.
    """

    kind: Literal["write_started"] = "write_started"
    turn: int
    call: ToolCall
    fingerprints: list[str]
    key: str
    """The idempotency key."""
    idempotent: bool = False


@dataclass(kw_only=True)
class ToolFinished(_Stamped):
    """The result of a tool call.

    `content` is the text that a model is sent. `no_effect` is true when the tool said that it changed nothing.
    """

    kind: Literal["tool_finished"] = "tool_finished"
    turn: int
    call: ToolCall
    content: str
    is_json: bool = False
    whole: Any = None
    """The result before it was trimmed. It is kept only where more than a model reads it."""
    notes: list[str] = field(default_factory=list)
    error: ToolErrorKind | None = None
    no_effect: bool = False
    denied_by: Denier | None = None
    broke: bool = False
    """The tool crashed, timed out or could not be reached, which unlike a refusal nobody meant."""
    withheld: bool = False
    """The tool succeeded, and `error` is there because a hook kept its result back."""
    facts: dict[str, Any] = field(default_factory=dict)
    blocked_by_doubt: bool = False
    """It did not run, because an earlier call with the same arguments may have taken effect."""
    repeats: str | None = None
    """The key of the earlier write whose result this is, if the call did not run."""
    is_notice: bool = False
    """`content` says that the call was not made again, and `whole` is the earlier result, even if that is null."""
    fingerprints: list[str] = field(default_factory=list)
    """Of a lookup that gave facts, or of a held write."""
    held: ToolCall | None = None
    """The call as it was sent, if it has only been proposed. `content` then says so."""


@dataclass(kw_only=True)
class ReleaseStarted(_Stamped):
    """The visit that held the call at the position `proposal` is taken up again, to make that call."""

    kind: Literal["release_started"] = "release_started"
    proposal: int


@dataclass
class PastWrite:
    """A write, and its outcome if that is known."""

    started: WriteStarted
    finished: ToolFinished | None


@dataclass(kw_only=True)
class WritesInherited(_Stamped):
    """What other runs of the same line of forks have written, which this one must not repeat."""

    kind: Literal["writes_inherited"] = "writes_inherited"
    writes: list[PastWrite]


@dataclass(kw_only=True)
class RuntimeNoted(_Stamped):
    """What an outside runtime needs to take its visit up again, such as a session's id. The latest by `name` stands."""

    kind: Literal["runtime_noted"] = "runtime_noted"
    name: str
    data: Any = None
    uses_tools: bool = False
    """Whether it stands for a turn that counts against the budgets."""


@dataclass(kw_only=True)
class MessageQueued(_Stamped):
    """In a chat's own record, a message takes its place. If it begins a run, that has this id."""

    kind: Literal["message_queued"] = "message_queued"
    run_id: str


@dataclass(kw_only=True)
class ChatClosed(_Stamped):
    """In a chat's own record: it takes no more messages."""

    kind: Literal["chat_closed"] = "chat_closed"


Entry: TypeAlias = (
    RunStarted
    | RunResumed
    | ModelSwitched
    | RunStopped
    | AnswerGiven
    | StepStarted
    | StepFinished
    | ConversationOpened
    | MessageAdded
    | TurnDiscarded
    | Compacted
    | CallReserved
    | CallAnswered
    | CallFailed
    | BatchCollected
    | BatchNoted
    | HookRan
    | ToolChecked
    | SubagentStarted
    | WriteStarted
    | ToolFinished
    | ReleaseStarted
    | RuntimeNoted
    | WorkerLost
    | Forked
    | WritesInherited
    | Superseded
    | HistoryCompacted
    | MessageQueued
    | ChatClosed
)


@cache
def entry_codec() -> TypeAdapter[Entry]:
    """Turns entries into JSON and back, for stores that keep them outside the process."""
    return TypeAdapter(Annotated[Entry, Field(discriminator="kind")])
