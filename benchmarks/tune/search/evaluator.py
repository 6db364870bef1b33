"""All that a search asks of the outside world."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.tune.search.space import Design

ORIGINAL, TUNED = "original", "tuned"


class Outcome(NamedTuple):
    """What one design made of one case.

    Attributes:
        is_right: `None` if the trial was dropped.
        usd: What the design would pay alone once its prompts are cached, whoever did pay.
        usd_by_step: The part of that for each step of the space.
    """

    is_right: bool | None
    usd: float
    usd_by_step: Sequence[float]
    missed_escalation: bool = False


class CapReached(Exception):
    """What is left of the cap, less what is kept back, does not pay for a run."""


class Evaluator(Protocol):
    """Runs designs under one cap, and pays for each request once."""

    @property
    def scoring_usd(self) -> float:
        """What scoring one answer has cost, on average."""

    async def run(self, designs: Sequence[Design], cases: Sequence[Case], *, keep_usd: float) -> list[list[Outcome]]:
        """By design and then by case. Raises `CapReached`, and leaves `keep_usd` of the cap unspent."""

    async def compare(self, design: Design, cases: Sequence[Case]) -> Comparison:
        """`ORIGINAL` and this design, as `TUNED`, on as many of the first cases as the cap pays for.

        Given the original itself, it has no second design.
        """
