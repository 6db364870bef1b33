"""`tierroute audit`"""

import sys
import traceback
from pathlib import Path
from typing import Any

import click

from tierroute.benchmarks.audit import words
from tierroute.benchmarks.audit.api import MAX_SHIFT, audit_runs
from tierroute.benchmarks.audit.report import Audit, Estimate, SampledEdge
from tierroute.cli.shared.report import INTERRUPTED
from tierroute.cli.shared.run_filters import chosen_runs, router_filter_options
from tierroute.cli.shared.stored import existing_store, stored_options
from tierroute.cli.shared.terminal import one_line, say, say_json, say_simulated, say_table
from tierroute.schemas.errors import TierrouteError

_EXIT_CODES = {"ok": 0, "alarm": 1, "too_little_data": 3}
_FAULT = 2
_HEADLINES = {"ok": ("OK", "green"), "alarm": ("ALARM", "red"), "too_little_data": ("TOO LITTLE DATA", "yellow")}
_COLUMNS = ("", "runs", "reviews", "overturned", "rate", "95% interval", "failed", "open", "by fallback")


@click.command()
@click.option(
    "--max-overturned",
    type=float,
    metavar="SHARE",
    help="Raise an alarm if the reviewer would overturn more than this share of the answers, such as 0.05.",
)
@click.option(
    "--max-shift",
    type=float,
    metavar="SHARE",
    default=MAX_SHIFT,
    show_default=True,
    help="Raise an alarm if an edge's share of its step's runs moves by more than this.",
)
@router_filter_options
@stored_options
def audit(max_overturned: float | None, max_shift: float, store: Path, as_json: bool, **filters: Any) -> None:
    """Estimate from sampled reviews how often unreviewed answers would be overturned, and look for shifts in traffic.

    It exits with 0 if all is well, 1 for an alarm, 2 for a fault, and 3 with too little data.
    """
    try:
        opened = existing_store(store)
        runs = chosen_runs(opened, kind="run", **filters)
        found = audit_runs(opened, runs, max_overturned=max_overturned, max_shift=max_shift)
        if as_json:
            say_json(found.model_dump(mode="json"))
        else:
            _show(found)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except TierrouteError:
        raise
    except Exception:  # Python's own exit code would say that there is an alarm.
        say(traceback.format_exc(), err=True)
        sys.exit(_FAULT)
    sys.exit(_EXIT_CODES[found.status])


def _show(found: Audit) -> None:
    if found.simulated:
        say_simulated()
    headline, colour = _HEADLINES[found.status]
    say(f"{headline} (runs: {found.runs:,})", fg=colour, bold=True)
    for line in (*found.reasons, *words.left_out(found)):
        say(f"  {one_line(line)}")
    for edge in found.sampled_edges:
        _show_edge(edge)
    if found.sampled_edges:
        say("\nThe rate is of disagreement with the reviewer, which can be wrong too. It is not an error rate.")
        say("An interval allows for any verdict from the reviews that failed, are open or are a fallback's.")
    if found.traffic:
        say("\nTraffic, as it would be with no sample taken", bold=True)
        rows = (
            [words.traffic_label(edge), f"{edge.runs:,}", f"{edge.share:.1%}", "SHIFTED" if edge.shift else ""]
            for edge in found.traffic
        )
        say_table(["edge", "step's runs", "share", ""], rows, align="<>><")


def _show_edge(edge: SampledEdge) -> None:
    rates = ", then ".join(f"{rate * 100:g}%" for rate in edge.total.sample_rates)
    say(f"\n{one_line(words.edge_label(edge))}, sampled at {rates}", bold=True)
    versions = [_row(f"version {each.version}" if each.version else "no version", each) for each in edge.by_version]
    weeks = [_row(each.week, each) for each in edge.by_week]
    say_table(_COLUMNS, [_row("all", edge.total), *versions, *weeks], align="<>>>>>>>>")


def _row(label: str, each: Estimate) -> list[str]:
    counts = (f"{count:,}" for count in (each.runs, each.reviews, each.overturned))
    unknown = (f"{count:,}" for count in (each.failed, each.open, each.by_fallback))
    return [label, *counts, "-" if each.rate is None else f"{each.rate:.1%}", words.interval_text(each), *unknown]
