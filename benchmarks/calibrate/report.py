"""What a calibration found. Accuracies, differences and savings are fractions.

A `cost` is per case: in US dollars, or for a table without costs, the share of calls to the stronger model.
"""

from typing import Any, Literal

from pydantic import Field

from tierroute.benchmarks.statistics.score_interval import Interval
from tierroute.schemas.results import Value

PolicyKind = Literal["single", "cascade", "category", "text"]
TargetVerdict = Literal["met", "not_shown", "missed"]


class Target(Value):
    """What a policy is held to: the most accuracy to lose, or else the most to spend."""

    max_loss: float | None = None
    max_cost: float | None = None


class Point(Value):
    """An accuracy, and what it costs."""

    accuracy: float
    cost: float


class ModelFigures(Point):
    """One model's accuracy and cost, if it takes every case."""

    model: str
    interval: Interval


class RandomMix(Point):
    """The most accurate random mix of single models at the policy's cost. `gain` is the policy's lead over it."""

    shares: dict[str, float]
    gain: float
    gain_interval: Interval


class Traffic(Value):
    """The share of cases on which a policy has `called` a model, and the share that it `answered` in the end."""

    model: str
    called: float
    answered: float


class GapRecovery(Value):
    """How well a signal picks the cases for the `strong` model. At random, APGR is 0.5 and CPT(p) is p.

    Attributes:
        apgr: The area under accuracy against the share of strong calls, less the weak model's accuracy, over the gap.
        interval: `None` if the gap between the two models may be luck.
        cpt_50: The share of strong calls that recovers half of the gap. `cpt_80` is that for 80%.
    """

    signal: str
    weak: str
    strong: str
    apgr: float
    interval: Interval | None
    cpt_50: float
    cpt_80: float


class CalibrationReport(Value):
    """The data of a `Calibration`, which describes these fields. Its page and its workflow are made from them."""

    headline: str
    simulated: bool
    policy: str
    kind: PolicyKind
    rule: dict[str, Any]
    target: Target
    target_met: bool
    target_verdict: TargetVerdict = "not_shown"
    enough_data: bool
    accuracy: float
    interval: Interval
    difference: float
    difference_interval: Interval
    cost: float
    cost_unit: Literal["usd", "strong_share"]
    saved: float
    saved_interval: Interval
    reference: ModelFigures
    models: list[ModelFigures]
    mix: RandomMix
    apgr: float | None
    gap: GapRecovery | None
    gap_by_signal: list[GapRecovery]
    frontier: list[Point]
    fitted: Point
    cases: int
    units: int
    folds: int
    signals: list[str]
    warnings: list[str]
    traffic: list[Traffic] = Field(default_factory=list)
    chosen: Any = Field(exclude=True, repr=False)
    source: str | None = Field(default=None, exclude=True, repr=False)
    search_flags: tuple[str, ...] = Field(default=(), exclude=True, repr=False)
