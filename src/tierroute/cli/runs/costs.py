"""`tierroute runs cost`"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from tierroute.cli.runs.csv_file import csv_option, require_usable, write_csv
from tierroute.cli.runs.filters import (
    OF_A_RUN,
    PERIODS,
    Grouping,
    Key,
    in_order,
    period_of,
    value_reader,
)
from tierroute.cli.shared.run_filters import chosen_runs, filter_options
from tierroute.cli.shared.stored import store_or_empty, stored_options
from tierroute.cli.shared.terminal import say, say_aside, say_json, say_table
from tierroute.router.lifecycle.listed_spend import with_spend
from tierroute.schemas.money import MONEY, exact_arithmetic
from tierroute.schemas.results import Usage
from tierroute.schemas.runs import RunInfo, SpendLine

_OF_A_CALL = ("step", "model")
_GROUPS = (*_OF_A_CALL, *OF_A_RUN, *PERIODS)
_CSV_COLUMNS = ("simulated", "calls", *Usage.model_fields, "cost_usd", "unconfirmed_calls", "unconfirmed_usd")
_JOURNALS_BEFORE_A_NOTICE = 1000


@dataclass
class _Sum:
    """The cost of some model calls. As on a receipt, `calls` and `usd` include what is unconfirmed."""

    calls: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    usd: Decimal = Decimal(0)
    unconfirmed_calls: int = 0
    unconfirmed_usd: Decimal = Decimal(0)

    @property
    def usage(self) -> Usage:
        return Usage(**self.counts)

    def add(self, line: SpendLine) -> None:
        self.calls += line.calls
        for name, count in line.usage.items():
            self.counts[name] += count
        self.usd = MONEY.add(self.usd, line.usd)
        if line.unconfirmed_calls:
            self.unconfirmed_calls += line.unconfirmed_calls
            self.unconfirmed_usd = MONEY.add(self.unconfirmed_usd, line.unconfirmed_usd)

    def data(self) -> dict[str, Any]:
        return {
            "calls": self.calls,
            "usage": self.usage.model_dump(),
            "cost_usd": float(self.usd),
            "unconfirmed_calls": self.unconfirmed_calls,
            "unconfirmed_usd": float(self.unconfirmed_usd),
        }

    def values(self) -> list[int | Decimal]:
        return [self.calls, *vars(self.usage).values(), self.usd, self.unconfirmed_calls, self.unconfirmed_usd]

    @exact_arithmetic
    def cells(self) -> list[str]:
        counts = (self.calls, self.usage.prompt_tokens, self.usage.output_tokens)
        return [*(f"{count:,}" for count in counts), f"${self.usd:,.6f}", f"${self.unconfirmed_usd:,.6f}"]


class _CostTable:
    """Model calls, summed in groups."""

    def __init__(self, by: Sequence[str]) -> None:
        self._by = by
        self._readers = [_value_reader(each) for each in by]
        self._groups: defaultdict[Key, _Sum] = defaultdict(_Sum)
        self.total = _Sum()

    def add(self, info: RunInfo, line: SpendLine) -> None:
        self._groups[tuple(read(info, line) for read in self._readers)].add(line)
        self.total.add(line)

    def data(self) -> dict[str, Any]:
        groups = [dict(zip(self._by, key, strict=True)) | each.data() for key, each in self.in_order()]
        return {"groups": groups, "total": self.total.data()}

    def show(self, title: str) -> None:
        rows = [[*(value or "-" for value in key), *each.cells()] for key, each in self.in_order()]
        total = ["total", *[""] * (len(self._by) - 1), *self.total.cells()]
        header = [*self._by, "calls", "tokens in", "out", "cost", "of it unconfirmed"]
        say(title, bold=True)
        say_table(header, [*rows, total], align="<" * len(self._by) + ">>>>>")

    def in_order(self) -> list[tuple[Key, _Sum]]:
        return [(key, self._groups[key]) for key in in_order(list(self._groups))]


def _value_reader(by: str) -> Callable[[RunInfo, SpendLine], str | None]:
    if by in PERIODS:
        return lambda _, line: period_of(line.hour, by)
    if by in _OF_A_CALL:
        return lambda _, line: getattr(line, by)
    read = value_reader(by)
    return lambda info, _: read(info)


@click.command()
@click.option(
    "--by",
    type=Grouping(_GROUPS),
    metavar="WHAT",
    multiple=True,
    default=["step"],
    help=f"Sum by {', '.join(_GROUPS)} or tag:KEY. It may be repeated. Time is the call's, in UTC.  [default: step]",
)
@filter_options
@csv_option
@stored_options
def cost(by: Sequence[str], csv: Path | None, store: Path, as_json: bool, **filters: Any) -> None:
    """Sum what the stored runs have cost. Simulated spend is summed apart."""
    require_usable(csv, store, as_json=as_json)
    by, opened = list(dict.fromkeys(by)), store_or_empty(store)
    live, simulated = _CostTable(by), _CostTable(by)
    for info, spend in with_spend(opened, _with_notice(chosen_runs(opened, **filters))):
        for line in spend:
            (simulated if line.simulated else live).add(info, line)
    if csv:
        tables = {False: live, True: simulated}
        rows = ([*key, mark, *each.values()] for mark, table in tables.items() for key, each in table.in_order())
        write_csv(csv, [*by, *_CSV_COLUMNS], rows)
    elif as_json:
        say_json({"by": by, "live": live.data(), "simulated": simulated.data()})
    else:
        _show(live, simulated)


def _with_notice(infos: Iterable[RunInfo]) -> Iterator[RunInfo]:
    older, info = 0, None
    for info in infos:
        if info.spend is None and (older := older + 1) == _JOURNALS_BEFORE_A_NOTICE:
            say_aside("Reading the journals of runs that an older release stored. The next sum will not need them.")
        yield info
    if info is None:  # A mistyped name must not pass for a service that cost nothing.
        say_aside("No runs were found, so there is nothing to sum.")


def _show(live: _CostTable, simulated: _CostTable) -> None:
    if live.total.calls:
        live.show("Live spend")
    else:
        say("No live spend.")
    if simulated.total.calls:
        simulated.show("\nSIMULATED spend, which nobody was billed for")
