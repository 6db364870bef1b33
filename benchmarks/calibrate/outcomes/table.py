"""What each model made of each case, as arrays."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Tier:
    """One model's outcomes. A signal that the table lacks is `None`.

    Attributes:
        failed: Whether its answer failed its check.
        score: NaN where it gave none.
        agreement: The share of its votes that agreed, or NaN where it has none.
        answer: The category that it answered with, which is empty where it gave none.
        output: The text of its answer, or `None` where it gave none.
    """

    correct: Array
    cost: Array
    failed: Array | None = None
    score: Array | None = None
    agreement: Array | None = None
    answer: Array | None = None
    output: Array | None = None

    def take(self, rows: Array) -> "Tier":
        return replace(self, **{name: column[rows] for name, column in vars(self).items() if column is not None})


@dataclass(frozen=True)
class OutcomeTable:
    """Every model's outcomes on the same cases, with the signals that a policy may go by.

    The `tiers` run from the cheapest model to the dearest.

    Attributes:
        rows: Where each case stands in the whole table, of which this may be a part.
        group: Cases that belong together have the same number.
        has_costs: If not, a call to the stronger model costs 1, and one to the weaker 0.
    """

    tiers: dict[str, Tier]
    rows: Array
    group: Array
    category: Array | None
    text: Array | None
    has_costs: bool
    simulated: bool
    warnings: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def units(self) -> int:
        return len(np.unique(self.group))

    @property
    def cheapest(self) -> str:
        return next(iter(self.tiers))

    @property
    def strongest(self) -> str:
        """Of equally accurate models, the cheaper."""
        return max(self.tiers, key=lambda model: self.tiers[model].correct.sum())

    @property
    def signals(self) -> list[str]:
        below_the_top = list(self.tiers.values())[:-1]
        present = {
            "check": any(tier.failed is not None for tier in below_the_top),
            "score": any(tier.score is not None for tier in below_the_top),
            "agreement": any(tier.agreement is not None for tier in below_the_top),
            "answer": any(tier.answer is not None for tier in below_the_top),
            "output": any(tier.output is not None for tier in below_the_top),
            "category": self.category is not None,
            "text": self.text is not None,
        }
        return [signal for signal, is_there in present.items() if is_there]

    def gain(self, low: str, high: str) -> Array:
        """1 where only `high` was right, and -1 where only `low` was."""
        return np.subtract(self.tiers[high].correct, self.tiers[low].correct, dtype=float)

    def take(self, rows: Array) -> "OutcomeTable":
        return replace(
            self,
            tiers={model: tier.take(rows) for model, tier in self.tiers.items()},
            rows=self.rows[rows],
            group=self.group[rows],
            category=None if self.category is None else self.category[rows],
            text=None if self.text is None else self.text[rows],
        )
