"""`tierroute runs list`: the runs one by one, or counted in groups."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from tierroute.cli.runs.csv_file import csv_option, require_usable, write_csv
from tierroute.cli.runs.filters import (
    OF_A_RUN,
    PERIODS,
    Grouping,
    Key,
    in_order,
    value_reader,
)
from tierroute.cli.shared.run_filters import chosen_runs, filter_options
from tierroute.cli.shared.stored import store_or_empty, stored_options
from tierroute.cli.shared.terminal import moment, say, say_aside, say_json, say_table
from tierroute.schemas.money import MONEY
from tierroute.schemas.runs import OPEN_SUBTYPES, RunInfo, RunSubtype

_GROUPS = (*OF_A_RUN, "subtype", *PERIODS)
_LABELS = ("name", "version", "thread")
_CSV_COLUMNS = ("run_id", "started_at", "updated_at", *OF_A_RUN, "tags", "subtype", "step", "cost_usd", "simulated")
_TALLY_COLUMNS = ("runs", "succeeded", "failed", "open", "cost_usd", "simulated_usd")


@click.command("list")
@click.option("--subtype", type=click.Choice(get_args(RunSubtype)), metavar="NAME", help="Only these, such as paused.")
@filter_options
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    metavar="N",
    default=50,
    help="At most this many.  [default: 50, or with --by or --csv all]",
)
@click.option(
    "--by",
    type=Grouping(_GROUPS),
    metavar="WHAT",
    multiple=True,
    help=f"Count the runs by {', '.join(_GROUPS)} or tag:KEY. It may be repeated.",
)
@csv_option
@stored_options
def list_runs(limit: int, by: Sequence[str], csv: Path | None, store: Path, as_json: bool, **filters: Any) -> None:
    """List runs, the last one started first."""
    require_usable(csv, store, as_json=as_json)
    if not (by or csv):
        return _show(list(chosen_runs(store_or_empty(store), limit=limit + 1, **filters)), limit, as_json)
    is_limited = click.get_current_context().get_parameter_source("limit") is not ParameterSource.DEFAULT
    infos = chosen_runs(store_or_empty(store), limit=limit if is_limited else None, **filters)
    if csv and not by:
        return write_csv(csv, _CSV_COLUMNS, map(_csv_row, infos))
    return _show_groups(infos, list(dict.fromkeys(by)), csv, as_json)


def _show(found: list[RunInfo], limit: int, as_json: bool) -> None:
    shown = found[:limit]
    if as_json:
        say_json({"runs": [info.model_dump(mode="json") for info in shown], "has_more": len(found) > limit})
    elif shown:
        labels = [label for label in _LABELS if any(getattr(info, label) for info in shown)]
        header = ["run", "started (UTC)", *labels, "tenant", "subtype", "step", "cost", ""]
        say_table(header, (_row(info, labels) for info in shown), align="<" * (len(header) - 2) + "><")
    else:
        say("No runs.")
    if len(found) > limit:
        say_aside(f"These are the latest {limit:,}; --limit shows more.")


def _row(info: RunInfo, labels: list[str]) -> list[str]:
    waits = ", ".join(dict.fromkeys(item.kind for item in info.pending))
    subtype = f"{info.subtype}: {waits}" if waits else info.subtype
    whose = [getattr(info, label) or "-" for label in (*labels, "tenant")]
    cost = [f"${info.cost_usd:.6f}", "simulated" if info.simulated else ""]
    return [info.run_id, moment(info.started_at), *whose, subtype, info.step, *cost]


def _csv_row(info: RunInfo) -> list[Any]:
    times = {"started_at": info.started_at.isoformat(), "updated_at": info.updated_at.isoformat()}
    values = vars(info) | times | {"tags": info.tags or None}
    return [values[name] for name in _CSV_COLUMNS]


@dataclass
class _Tally:
    """How the runs of one group went. `usd` is by whether they were simulated."""

    outcomes: Counter[str] = field(default_factory=Counter)
    usd: dict[bool, Decimal] = field(default_factory=lambda: {False: Decimal(0), True: Decimal(0)})

    def add(self, info: RunInfo) -> None:
        self.outcomes["open" if info.subtype in OPEN_SUBTYPES else info.subtype] += 1
        self.usd[info.simulated] = MONEY.add(self.usd[info.simulated], info.cost_usd)

    def values(self) -> list[int | Decimal]:
        runs, succeeded, still_open = self.outcomes.total(), self.outcomes["success"], self.outcomes["open"]
        return [runs, succeeded, runs - succeeded - still_open, still_open, self.usd[False], self.usd[True]]


def _show_groups(infos: Iterable[RunInfo], by: list[str], csv: Path | None, as_json: bool) -> None:
    readers, groups = [value_reader(each) for each in by], defaultdict[Key, _Tally](_Tally)
    for info in infos:
        groups[tuple(read(info) for read in readers)].add(info)
    header, rows = [*by, *_TALLY_COLUMNS], [[*key, *groups[key].values()] for key in in_order(list(groups))]
    if csv:
        write_csv(csv, header, rows)
    elif as_json:
        plain = ([float(each) if isinstance(each, Decimal) else each for each in row] for row in rows)
        say_json({"by": by, "groups": [dict(zip(header, row, strict=True)) for row in plain]})
    elif rows:
        titles = [*header[:-2], "live cost", "simulated"]
        say_table(titles, ([_cell(each) for each in row] for row in rows), align="<" * len(by) + ">>>>>>")
    else:
        say("No runs.")


def _cell(value: str | int | Decimal | None) -> str:
    if isinstance(value, Decimal):
        return f"${value:,.6f}"
    return f"{value:,}" if isinstance(value, int) else value or "-"
