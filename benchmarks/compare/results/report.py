"""What a comparison found. Shares and differences are fractions, and each share comes with its counts."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from pydantic import Field, SkipValidation

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.results.judge_report import JudgeReport
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.statistics.paired import Verdict
from tierroute.benchmarks.statistics.score_interval import Interval
from tierroute.schemas.results import Cost, Value


class Escalations(Value):
    """How well a design escalates.

    Of the `due` trials that should have escalated, `missed` did not. Of the `not_due` others, `needless` did.
    """

    due: int
    missed: int
    not_due: int
    needless: int


class ReviewEffect(Value):
    """What a design's review changed, and what it cost.

    Of the `reviewed` trials, a wrong draft ended right in `fixed`, and a right one ended wrong in `broke`.
    """

    reviewed: int
    fixed: int
    broke: int
    cost_usd: Cost
    usd_per_fix: Cost | None


class Mix(Value):
    """The most accurate random mix of the single-model designs that costs no more than a routed one does.

    Attributes:
        shares: The share of cases that goes to each of those designs, by its name.
        gain: The routed design's accuracy less the mix's, on the `cases` that all of them scored. It has no interval.
    """

    shares: dict[str, float]
    cases: int
    accuracy: float
    cost_per_case_usd: Cost
    gain: float


class DesignReport(Value):
    """One design's figures. All but `spent_usd` are over its `cases` scored trials: with repeats, each counts.

    Attributes:
        attempted: The trials that were planned. Those that are not among `cases` are in `dropped`, by cause.
        interval: 95%, for `accuracy`, with the case or its group as the unit.
        cost_usd: `None`, like all its costs, for a callable that does not say.
        spent_usd: `cost_usd`, and what the dropped trials cost.
        worst_case_usd: The most that its budgets let one case cost.
        dearest_case_usd: The most that one did cost.
        failures: The trials that ended without an answer, by subtype. They count as wrong.
        recovered: The trials that went on through an error edge, of which `recovered_correct` ended right.
        reached: The trials that called each model.
        paths: The trials that took each way through the steps, which are joined by " > ".
        confusion: For each expected field, the trials by expected value and then by the value given.
        failed_gates: What bars it from being recommended, in words: must-pass cases, or missed escalations.
    """

    name: str
    simulated: bool
    attempted: int
    cases: int
    correct: int
    dropped: dict[str, int]
    accuracy: float | None
    interval: Interval | None
    cost_usd: Cost | None
    spent_usd: Cost | None
    cost_per_case_usd: Cost | None
    cost_per_correct_usd: Cost | None
    worst_case_usd: Cost | None
    dearest_case_usd: Cost | None
    latency_p50_seconds: float | None
    latency_p95_seconds: float | None
    model_calls: int
    tool_calls: int
    questions: int
    stop_reasons: dict[str, int]
    failures: dict[str, int]
    recovered: int
    recovered_correct: int
    reached: dict[str, int]
    cost_by_model: dict[str, Cost]
    paths: dict[str, int]
    cache_hit_rate: float | None
    escalations: Escalations | None
    review: ReviewEffect | None
    confusion: dict[str, dict[str, dict[str, int]]]
    mix: Mix | None = None
    failed_gates: list[str] = Field(default_factory=list)


class Contrast(Value):
    """A design against the baseline, on the `cases` that both scored, which make `units` independent groups.

    Attributes:
        difference: Its accuracy less the baseline's.
        confidence: That of `interval`: 0.95, or more when several designs share it.
        p_value: Corrected for the number of designs.
        better_on: The ids of the cases that it got right more often than the baseline did. `worse_on` is the reverse.
        cases_needed: If the verdict is inconclusive, about how many cases in all would settle it.
        cost_ratio: Its cost over the baseline's.
    """

    design: str
    baseline: str
    cases: int
    units: int
    difference: float | None
    interval: Interval
    confidence: float
    p_value: float
    verdict: Verdict
    cases_needed: int | None
    better_on: list[str]
    worse_on: list[str]
    cost_ratio: float | None


class Recommendation(Value):
    """What to ship: the cheapest design that passes the gates and is shown to be as good as the best.

    Attributes:
        design: Its name, or `None` if the cases show no such design.
        reason: For people, with one point to a line. The first is the advice, which may be to keep a design for now.
    """

    design: str | None
    reason: str


class ComparisonReport(Value):
    """The data of a `Comparison`, which describes these fields. Its page and its saved form are made from them."""

    recommendation: Recommendation = Recommendation.model_construct(design=None, reason="No design is recommended.")
    headline: str
    simulated: bool
    complete: bool
    cases: int
    repeats: int
    margin: float
    designs: list[DesignReport]
    comparisons: list[Contrast]
    warnings: list[str]
    judge: JudgeReport | None = None
    labelled: SkipValidation[Sequence[Case]] = Field(exclude=True, repr=False)
    trials: SkipValidation[Mapping[str, Sequence[Trial]]] = Field(exclude=True, repr=False)
    escalation: SkipValidation[Mapping[str, Any]] = Field(default_factory=dict, exclude=True, repr=False)
    finished_at: datetime = Field(default_factory=lambda: datetime.now(UTC), exclude=True, repr=False)
