"""The flags that group stored runs."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from operator import attrgetter
from typing import Any

import click

from tierroute.schemas.runs import RunInfo

PERIODS = {"hour": "%Y-%m-%dT%H:00Z", "day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
OF_A_RUN = ("name", "version", "tenant", "thread", "kind")
_TAG = "tag:"

Key = tuple[str | None, ...]


class Grouping(click.Choice[str]):
    """One of the choices, or `tag:KEY`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value) if value.startswith(_TAG) and value != _TAG else super().convert(value, param, ctx)

    def get_invalid_choice_message(self, value: Any, ctx: click.Context | None) -> str:
        return f"{value!r} is not one of {', '.join(self.choices)} or tag:KEY."


def value_reader(by: str) -> Callable[[RunInfo], str | None]:
    """What puts a run in its group."""
    if by.startswith(_TAG):
        return lambda info: info.tags.get(by.removeprefix(_TAG))
    if by in PERIODS:
        return lambda info: period_of(int(info.started_at.timestamp() // 3600) * 3600, by)
    return attrgetter(by)


@lru_cache(maxsize=1024)
def period_of(hour: int, period: str) -> str:
    return datetime.fromtimestamp(hour, UTC).strftime(PERIODS[period])


def in_order(keys: Sequence[Key]) -> list[Key]:
    return sorted(keys, key=lambda key: [value or "" for value in key])
