"""What all `tierroute runs` commands share: their flags, and opening a store without creating one."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import click

from tierroute.cli.shared.loading import Place, from_anywhere, shown, store_option
from tierroute.cli.shared.next_commands import NEEDED_FLAGS
from tierroute.cli.shared.terminal import json_option, say_aside
from tierroute.router.run.requests import valid_tags
from tierroute.router.store import Store
from tierroute.router.store.access import open_place
from tierroute.router.store.memory.store import MemoryStore
from tierroute.router.store.postgres.store import has_store
from tierroute.schemas.errors import InputError, StoreError
from tierroute.schemas.journal import RunStarted

F = TypeVar("F", bound=Callable[..., None])

_tenant_option = click.option("--tenant", metavar="NAME", help="Find only this tenant's runs.")


def stored_options(command: F) -> F:
    return store_option(_tenant_option(json_option(command)))


def tag_option(text: str) -> Callable[[F], F]:
    text += " It may be repeated."
    return click.option("--tag", "tags", metavar="KEY=VALUE", multiple=True, callback=_read_tags, help=text)


def _read_tags(_: click.Context, __: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for key, has_value, value in (each.partition("=") for each in given):
        if not has_value:
            raise InputError(f"--tag needs KEY=VALUE, as in channel=mail, not {key!r:.60}")
        if tags.setdefault(key, value) != value:
            raise InputError(f"--tag gives {key!r:.60} two values, and a run has one")
    return valid_tags(tags)


def existing_store(place: Place) -> Store:
    if not _exists(place):
        raise InputError(f"there is no store at {shown(place)}; name yours with --store")
    store = open_place(place)
    click.get_current_context().call_on_close(store.close)
    say_aside(f"Store: {shown(place)}")
    return store


def store_or_empty(place: Place) -> Store:
    """Before the first run there is no store, and that is no error for a list or a sum."""
    if _exists(place):
        return existing_store(place)
    say_aside(f"There is no store at {shown(place)} yet.")
    return MemoryStore()


def note_needed_flags(header: RunStarted, flow: Path | None = None, *, base_url: bool = False) -> None:
    """For the commands that are printed with the run."""
    flags = ["--flow", from_anywhere(flow)] if flow else [] if header.launch else ["--flow", "FLOW"]
    if base_url or header.launch.get("base_url"):
        flags += ["--base-url", "URL"]
    click.get_current_context().meta[NEEDED_FLAGS] = flags


def _exists(place: Place) -> bool:
    if isinstance(place, str):
        return has_store(place)
    try:
        return place.expanduser().exists()
    except OSError as error:
        raise StoreError(f"the store {place} cannot be used ({error.strerror})") from None
