"""Reads from a store the runs that are evidence."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from tierroute.router.lifecycle.archive import Archive
from tierroute.router.run.routes import route_of
from tierroute.router.store import Store
from tierroute.schemas.errors import UnknownRunError
from tierroute.schemas.runs import RunInfo, RunRoute


class Run(NamedTuple):
    """What an audit keeps of one. A run that has called no model is neither `live` nor `simulated`."""

    started_at: datetime
    name: str | None
    version: str | None
    live: bool
    simulated: bool
    succeeded: bool
    route: RunRoute


@dataclass
class Evidence:
    """`runs` are oldest first."""

    runs: list[Run] = field(default_factory=list)
    simulated: bool = False
    forks_left_out: int = 0
    simulated_left_out: int = 0


def read_runs(store: Store, newest_first: Iterable[RunInfo]) -> Evidence:
    """A journal is read only for a run that is under way, or that an older release listed."""
    found, archive = Evidence(), Archive(store)
    for info in newest_first:
        if info.origin:  # It repeats its original's message and draw.
            found.forks_left_out += 1
            continue
        try:
            route = info.route or route_of(archive.state(info.run_id))
        except UnknownRunError:  # It was deleted since it was listed, or is still queued.
            continue
        live = not info.simulated and bool(info.cost_usd or info.spend) and not _has_simulated_spend(info)
        succeeded = info.subtype == "success"
        found.runs.append(Run(info.started_at, info.name, info.version, live, info.simulated, succeeded, route))
    found.runs.reverse()
    if any(run.live for run in found.runs):
        found.simulated_left_out = sum(run.simulated for run in found.runs)
        found.runs = [run for run in found.runs if not run.simulated]
    found.simulated = any(run.simulated for run in found.runs)
    return found


def _has_simulated_spend(info: RunInfo) -> bool:
    """A simulated run whose only call was cut off has had no reply to mark it."""
    return any(line.simulated for line in info.spend or ())
