"""Runs a workflow over labelled cases and adds up how it did."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from tierroute.router.router import Router
from tierroute.schemas.results import Result
from tierroute.steps.plain import to_data
from tierroute.steps.references import descend


@dataclass(frozen=True)
class Case:
    id: str
    text: str
    expected: dict[str, Any]

    def is_met_by(self, result: Result[Any]) -> bool:
        """A run that failed or paused is wrong."""
        if result.subtype != "success":
            return False
        output = to_data(result.output)
        return all(descend(output, name.split(".")) == value for name, value in self.expected.items())


@dataclass
class Tally:
    name: str
    cases: int = 0
    correct: int = 0
    unfinished: int = 0
    cost_usd: Decimal = Decimal(0)
    model_calls: int = 0
    cases_by_model: Counter[str] = field(default_factory=Counter)
    simulated: bool = False

    def add(self, case: Case, result: Result[Any]) -> None:
        self.cases += 1
        self.correct += case.is_met_by(result)
        self.unfinished += result.subtype != "success"
        self.cost_usd += result.cost_usd
        self.model_calls += sum(line.calls for line in result.receipt)
        self.cases_by_model.update({line.model for line in result.receipt})
        self.simulated |= result.simulated


def read_cases(path: Path) -> list[Case]:
    """JSON Lines with `id`, `text` and one `expected.FIELD` for each field to score."""
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    return [
        Case(
            row["id"],
            row["text"],
            {key.removeprefix("expected."): row[key] for key in row if key.startswith("expected.")},
        )
        for row in rows
    ]


async def tally(name: str, router: Router[Any], cases: Sequence[Case], *, on_case: Callable[[], None]) -> Tally:
    total, todo = Tally(name), iter(cases)

    async def work() -> None:
        for case in todo:
            total.add(case, await router.arun(case.text))
            on_case()

    await asyncio.gather(*(work() for _ in range(4)))
    return total
