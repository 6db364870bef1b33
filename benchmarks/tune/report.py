"""What a search found, as data."""

from tierroute.benchmarks.statistics.paired import Verdict
from tierroute.benchmarks.statistics.score_interval import Interval
from tierroute.benchmarks.tune.search.finding import Answer
from tierroute.benchmarks.tune.search.goals import GoalName
from tierroute.benchmarks.tune.search.space import Setting
from tierroute.schemas.models import Effort
from tierroute.schemas.results import Cost, Value


class UpgradeChoice(Value):
    """The model that takes some turns of a loop, and which."""

    model: str
    on: list[str]


class StepChoice(Value):
    """How one step runs.

    Attributes:
        cascade: The models that take the case in turn when the step's check rejects an answer.
        cost_per_case_usd: The step's part of what a held-out case cost, if any was run.
    """

    model: str
    effort: Effort | None
    votes: int
    cascade: list[str]
    upgrade: UpgradeChoice | None
    cost_per_case_usd: Cost | None

    def __str__(self) -> str:
        upgrade = (self.upgrade.model, tuple(self.upgrade.on)) if self.upgrade else (None, ())
        return str(Setting(self.model, self.effort, self.votes, tuple(self.cascade), *upgrade))


class TuningReport(Value):
    """The data of a `Tuning`, which describes these fields."""

    answer: Answer
    reason: str
    choice: dict[str, StepChoice]
    original: dict[str, StepChoice]
    finalist: dict[str, StepChoice] | None
    saved: float | None
    difference: float | None
    interval: Interval | None
    verdict: Verdict | None
    cost_usd: Cost
    goal: GoalName
    margin: float
    simulated: bool
    complete: bool
    designs_tried: int
    search_cases: int
    held_out_cases: int
    cases_needed: int | None
    warnings: list[str]
