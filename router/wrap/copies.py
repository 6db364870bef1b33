"""Keeps every copy of a wrapped client metered, and metered for the place that the copy sends to."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tierroute.router.wrap.header_shortcut import skip_merging_headers
from tierroute.router.wrap.middleware import Metering
from tierroute.router.wrap.options import WrapSetup


def setups_of(client: Any) -> list[WrapSetup]:
    """One for each time that it was wrapped, the latest first."""
    return [each.setup for each in getattr(client, "middleware", ()) if isinstance(each, Metering)]


def metered_copy(client: Any, setups: Sequence[WrapSetup], method: str = "with_options", /, **options: Any) -> Any:
    """The meters go inside all the app's middleware, which may change a request or make several of one."""
    meters = [Metering(setup) for setup in setups]
    given = options.pop("middleware", client.middleware)
    given = client.middleware if given is not None and not hasattr(given, "__iter__") else given  # `not_given`
    apps = [each for each in given or () if not any(_is_of(each, setup) for setup in setups)]
    copied = getattr(type(client), method)(client, middleware=[*apps, *meters], **options)
    for meter in meters:
        meter.setup = meter.setup.for_client(copied)
    # Middleware is not told which client runs it, so only here can a new region be seen.
    for name in ("copy", "with_options"):
        setattr(copied, name, partial(metered_copy, copied, setups, name))
    if not apps and not any(setup.options.record for setup in setups):
        skip_merging_headers(copied)
    return copied


def _is_of(middleware: object, setup: WrapSetup) -> bool:
    return isinstance(middleware, Metering) and middleware.setup.tally is setup.tally
