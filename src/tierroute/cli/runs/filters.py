"""The flags that choose among stored runs, and those that group them."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from operator import attrgetter
from typing import Any

import click

from tierroute.cli.shared.stored import F, tag_option
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.store import Store
from tierroute.schemas.errors import InputError
from tierroute.schemas.runs import RunInfo, RunKind, RunQuery

PERIODS = {"hour": "%Y-%m-%dT%H:00Z", "day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
OF_A_RUN = ("name", "version", "tenant", "thread", "kind")
_TAG = "tag:"
_AGE_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}

Key = tuple[str | None, ...]


def age_of(text: str) -> timedelta | None:
    match = re.fullmatch(r"([0-9]{1,8})([smhdw])", text)
    return timedelta(**{_AGE_UNITS[match[2]]: int(match[1])}) if match else None


def _moment(_: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text) if (age := age_of(text)) is None else datetime.now(UTC) - age
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise InputError(f"--{option.name} needs a time such as 2026-12-01 or 2026-12-01T09:00, or an age such as 7d")


name_option = click.option("--name", metavar="NAME", help="Only the runs of the router or client with this name.")
_FILTERS = (
    name_option,
    click.option("--version", metavar="TEXT", help="Only those that this version of it started."),
    tag_option("Only those with this tag."),
    click.option("--thread", metavar="ID", help="Only the turns of this chat."),
    click.option("--kind", type=click.Choice(["run", "call"]), help="Only routers' runs, or wrapped clients' calls."),
    click.option("--since", metavar="TIME", callback=_moment, help="Started at this UTC time or later. 7d is an age."),
    click.option("--until", metavar="TIME", callback=_moment, help="Started before this UTC time, or age."),
)


def filter_options(command: F) -> F:
    for option in reversed(_FILTERS):
        command = option(command)
    return command


def chosen_runs(
    store: Store, *, tenant: str | None, name: str | None, kind: RunKind | None, **filters: Any
) -> Iterator[RunInfo]:
    return Archive(store, tenant, name).runs(kinds=(kind,) if kind else RunQuery.kinds, **filters)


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
