"""What a run's state keeps of each visit, request and write, paired with its outcome."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from tierroute.schemas import journal
from tierroute.schemas.limits import Budget
from tierroute.schemas.money import MONEY
from tierroute.schemas.results import Pending
from tierroute.steps.costs.ceiling import Spend

CallKey = tuple[int, str]
"""A tool call within a visit: its turn and its id."""


@dataclass
class ModelRequest:
    """One request to a model. It counts against `spends`: at its reservation while open, and then at its cost."""

    step: str
    reserved: journal.CallReserved
    spends: list[Spend]
    outcome: journal.CallAnswered | journal.CallFailed | None = None
    discard: journal.TurnDiscarded | None = None
    """Set if its reply was discarded, for a stronger model to take the turn."""

    def __post_init__(self) -> None:
        for spend in self.spends:
            spend.reserved_usd = MONEY.add(spend.reserved_usd, self.reserved.usd)
            spend.reserved_tokens += self.reserved_tokens

    def close(self, outcome: journal.CallAnswered | journal.CallFailed) -> None:
        self.outcome = outcome
        usd, tokens = (self.reserved.usd, self.reserved_tokens) if self.is_unconfirmed else (Decimal(0), 0)
        if isinstance(outcome, journal.CallAnswered):
            usd, tokens = outcome.usd, outcome.usage.total_tokens
        for spend in self.spends:
            spend.usd, spend.reserved_usd = (
                MONEY.add(spend.usd, usd),
                MONEY.subtract(spend.reserved_usd, self.reserved.usd),
            )
            spend.tokens, spend.reserved_tokens = spend.tokens + tokens, spend.reserved_tokens - self.reserved_tokens

    @property
    def reserved_tokens(self) -> int:
        return self.reserved.input_tokens + self.reserved.max_tokens

    @property
    def is_turn(self) -> bool:
        """Whether it is one of its step's own conversation."""
        return not self.reserved.for_summary and self.reserved.key is None

    @property
    def model(self) -> str:
        """The one that answered, or else the one asked for."""
        return (isinstance(self.outcome, journal.CallAnswered) and self.outcome.model) or self.reserved.model

    @property
    def is_unconfirmed(self) -> bool:
        return isinstance(self.outcome, journal.CallFailed) and self.outcome.unconfirmed


@dataclass
class WriteRecord:
    """One write. It is started again only if a person said that it did not happen."""

    started: journal.WriteStarted
    doubt: Pending
    """What a person is asked for as long as its latest start has no outcome."""
    starts: int = 1
    finished: journal.ToolFinished | None = None


@dataclass
class Visit:
    """The step that is open, and the effects that a replay of it must not repeat."""

    step: str
    number: int
    attempts: dict[int, ModelRequest] = field(default_factory=dict)
    """The latest attempt of each turn."""
    side_calls: dict[str, ModelRequest] = field(default_factory=dict)
    """The latest attempt of each call that has a key."""
    batched_summary: ModelRequest | None = None
    """The latest attempt at a summary in a message batch, until its compaction is recorded."""
    messages: set[tuple[int, str]] = field(default_factory=set)
    discards: dict[int, journal.TurnDiscarded] = field(default_factory=dict)
    compactions: dict[int, journal.Compacted] = field(default_factory=dict)
    checks: dict[CallKey, journal.ToolChecked] = field(default_factory=dict)
    subagents: dict[CallKey, journal.SubagentStarted] = field(default_factory=dict)
    tool_results: dict[CallKey, journal.ToolFinished] = field(default_factory=dict)
    writes: dict[CallKey, WriteRecord] = field(default_factory=dict)
    runtime_notes: dict[str, Any] = field(default_factory=dict)
    branch_bytes: int = 0
    """The size of its branches' outputs so far, which a review after it would read."""
    branch_budgets: dict[str, list[tuple[str, Budget]]] = field(default_factory=dict)
    """By branch, the `new_budgets` that all its items share."""
    last_reply: journal.CallAnswered | None = None
    lacks_model: bool = False
    """Whether it has stopped at a model that the API does not know."""
