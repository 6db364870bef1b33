"""The flags that choose among stored runs."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from tierroute.cli.shared.option_groups import add_options
from tierroute.cli.shared.stored import F, tag_option
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.store import Store
from tierroute.schemas.errors import InputError
from tierroute.schemas.runs import RunInfo, RunKind, RunQuery

_AGE_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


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
_kind_option = click.option(
    "--kind", type=click.Choice(["run", "call"]), help="Only routers' runs, or wrapped clients' calls."
)
_FILTERS = (
    name_option,
    click.option("--version", metavar="TEXT", help="Only those that this version of it started."),
    tag_option("Only those with this tag."),
    click.option("--thread", metavar="ID", help="Only the turns of this chat."),
    click.option("--since", metavar="TIME", callback=_moment, help="Started at this UTC time or later. 7d is an age."),
    click.option("--until", metavar="TIME", callback=_moment, help="Started before this UTC time, or age."),
)


def filter_options(command: F) -> F:
    return router_filter_options(_kind_option(command))


def router_filter_options(command: F) -> F:
    """For a command that has no use for wrapped clients' calls."""
    return add_options(command, _FILTERS)


def chosen_runs(
    store: Store, *, tenant: str | None, name: str | None, kind: RunKind | None, **filters: Any
) -> Iterator[RunInfo]:
    return Archive(store, tenant, name).runs(kinds=(kind,) if kind else RunQuery.kinds, **filters)
