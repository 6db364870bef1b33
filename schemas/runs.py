"""What a store says of its runs without reading their journals."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Literal, NamedTuple

from pydantic import Field

from tierroute.schemas.results import Cost, ErrorSubtype, Pending, Value

RunSubtype = Literal["queued", "running", "interrupted", "waiting", "paused", "success", ErrorSubtype]
RunKind = Literal["run", "call", "thread", "batch"]
SampleOutcome = Literal["not_drawn", "upheld", "overturned", "failed", "open", "fallback_upheld", "fallback_overturned"]
OPEN_SUBTYPES = ("queued", "running", "interrupted", "waiting", "paused")


class SpendLine(NamedTuple):
    """What one step of a run spent on one model in one hour. It is stored as a list, so new fields go last.

    As on a receipt, `calls` and `usd` include what is unconfirmed.

    Attributes:
        hour: When that hour began, in seconds since 1970.
        usage: The fields of `Usage` that are not 0.
    """

    hour: int
    step: str
    model: str
    simulated: bool
    calls: int
    usage: dict[str, int]
    usd: Decimal
    unconfirmed_calls: int
    unconfirmed_usd: Decimal


class Hop(NamedTuple):
    """Where a run went from a step, which may have `failed`. `to` is `None` where it ended."""

    step: str
    to: str | None
    failed: bool


class SampleLine(NamedTuple):
    """A run matched a sampled edge that leads to a review, and what came of that."""

    step: str
    to: str
    when: str
    rate: float
    outcome: SampleOutcome


class RunRoute(NamedTuple):
    """What an audit needs of a run. It and its parts are stored as lists, so new fields go last."""

    hops: list[Hop]
    samples: list[SampleLine]


class RunInfo(Value):
    """One line of a list of runs. A run is `queued` while it waits for a worker, and `interrupted` if its worker died.

    It is `waiting` while a model call of it is in a message batch, or is to go into the next.

    Attributes:
        origin: For a fork, the run that its line of forks began with.
        name: That of the router or wrapped client that started it, as is `version`.
        thread: The id of the chat that it is a turn of.
        kind: A `call` is one call of a wrapped client. A `thread` is a chat's own record, and no run. Nor is a `batch`,
            which notes the message batches of one `batch_id`.
        spend: For sums of cost, once it has stopped. Without it, they read its journal. `model_dump` leaves it out.
        route: The same, for audits.
    """

    run_id: str
    tenant: str | None
    subtype: RunSubtype
    step: str
    pending: list[Pending]
    retryable: bool
    cost_usd: Cost
    simulated: bool
    origin: str | None
    started_at: datetime
    updated_at: datetime
    name: str | None = None
    version: str | None = None
    tags: dict[str, str] = Field(default_factory=dict)
    thread: str | None = None
    kind: RunKind = "run"
    spend: list[SpendLine] | None = Field(default=None, exclude=True, repr=False)
    route: RunRoute | None = Field(default=None, exclude=True, repr=False)


class BatchProgress(Value):
    """Where a batch that uses the Message Batches API stands. The API tells nothing of a message batch until it ends.

    Attributes:
        items: How many this pass has read. `finished` of them have their result.
        requests: The model calls that are with the API.
        message_batches: The API's ids of the message batches that hold them.
        in_doubt: The message batches that got no answer when they were sent, and are being looked for.
    """

    batch_id: str
    items: int
    finished: int
    requests: int
    message_batches: list[str]
    in_doubt: int


@dataclass(frozen=True, kw_only=True)
class RunQuery:
    """The runs that fit every field that is set, the last one started first.

    Attributes:
        after: The `started_at` and `run_id` of the last run of the page before.
        tags: A run must have each of these, and may have more.
        since: The earliest start. `until` is the first that is too late.
    """

    subtype: RunSubtype | None = None
    tenant: str | None = None
    origin: str | None = None
    after: tuple[datetime, str] | None = None
    limit: int = 500
    name: str | None = None
    version: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict, hash=False)
    thread: str | None = None
    kinds: tuple[RunKind, ...] = ("run", "call")
    since: datetime | None = None
    until: datetime | None = None

    def fits(self, info: RunInfo) -> bool:
        """Whether the run belongs in the answer, if `limit` leaves room for it."""
        return (
            info.kind in self.kinds
            and self.subtype in (None, info.subtype)
            and self.tenant in (None, info.tenant)
            and self.origin in (None, info.origin)
            and self.name in (None, info.name)
            and self.version in (None, info.version)
            and self.thread in (None, info.thread)
            and self.tags.items() <= info.tags.items()
            and (self.since is None or self.since <= info.started_at)
            and (self.until is None or info.started_at < self.until)
            and (self.after is None or (info.started_at, info.run_id) < self.after)
        )
