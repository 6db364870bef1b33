"""What an audit finds. It is also the command's JSON."""

from datetime import datetime
from typing import Literal

from tierroute.schemas.results import Value

Status = Literal["ok", "alarm", "too_little_data"]


class Estimate(Value):
    """How often the reviewer would overturn the answers that it did not see.

    Attributes:
        runs: Those that matched the edge, drawn or not.
        reviews: Those that the step's own model finished. `overturned` of them replaced the answer or sent it back.
        failed: Reviews with no verdict, as are `open` ones. Nor do those `by_fallback` count as having one.
        rate: From `reviews` alone, or `None` if there are none.
        interval: It holds whatever the reviews with no verdict would have said.
    """

    runs: int
    reviews: int
    overturned: int
    failed: int
    open: int
    by_fallback: int
    overturned_by_fallback: int
    sample_rates: list[float]
    rate: float | None
    interval: tuple[float, float]


class VersionEstimate(Estimate):
    version: str | None


class WeekEstimate(Estimate):
    week: str


class Rise(Value):
    """The stretch, up to now, in which the rate is most clearly above the limit. It was picked for being the worst."""

    since: datetime
    reviews: int
    overturned: int


class Lapse(Value):
    """An edge has matched no run `since` then, though its router has answered so many `runs` that it should have."""

    since: datetime
    runs: int


class SampledEdge(Value):
    """One edge of the router `name` that sends a sample to a review. Only with a limit has it a `status`."""

    name: str | None
    step: str
    to: str
    when: str
    status: Status | None
    rise: Rise | None
    lapse: Lapse | None
    total: Estimate
    by_version: list[VersionEstimate]
    by_week: list[WeekEstimate]


class Shift(Value):
    """An edge's share `before` and `after` the point at which it most clearly changed."""

    since: datetime
    before: float
    after: float


class Traffic(Value):
    """Of the `runs` that left a step, the `share` that went `to` another or ended, after it `failed` or did not."""

    name: str | None
    step: str
    to: str | None
    failed: bool
    runs: int
    share: float
    shift: Shift | None


class Audit(Value):
    """`reasons` say why it has its status. `simulated` runs are audited only where there are no live ones."""

    status: Status
    reasons: list[str]
    simulated: bool
    runs: int
    forks_left_out: int
    simulated_left_out: int
    max_overturned: float | None
    max_shift: float
    sampled_edges: list[SampledEdge]
    traffic: list[Traffic]
