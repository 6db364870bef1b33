"""`tierroute compare`"""

import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import platformdirs

from tierroute.benchmarks.calibrate.outcomes.lines import require_table_name
from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare import api
from tierroute.benchmarks.compare.ci_gate import MIN_SCORED, Gate, gate
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.inputs import Competitor, cases_of, designs_of
from tierroute.benchmarks.compare.judge.judging import Judging
from tierroute.benchmarks.compare.judge.options import Judge
from tierroute.benchmarks.compare.results.trial import CAPPED
from tierroute.benchmarks.compare.saved import json_chunks
from tierroute.benchmarks.compare.trials.designs import CallableDesign
from tierroute.cli.compare.designs import designs_named, file_of, prompt_files
from tierroute.cli.compare.files import write_reports
from tierroute.cli.compare.report import show_comparison, show_gate
from tierroute.cli.shared.backend import BackendFlags, base_url_option, simulate_option
from tierroute.cli.shared.batch_api import (
    WAITING,
    BatchFlags,
    LeftWaiting,
    batch_api_options,
    report_cancelled,
    report_waiting,
)
from tierroute.cli.shared.case_flags import case_options, cases_from
from tierroute.cli.shared.flag_values import settings
from tierroute.cli.shared.output_files import require_writable
from tierroute.cli.shared.report import INTERRUPTED
from tierroute.cli.shared.scorers import scorer_named, scorer_options
from tierroute.cli.shared.terminal import json_option, prints_aside, say_aside, say_chunks
from tierroute.schemas.errors import InputError, TierrouteError
from tierroute.schemas.money import MONEY
from tierroute.steps.costs.ceiling import dollars
from tierroute.steps.values.json_data import digest

_FILE = click.Path(path_type=Path)
_REPORTS = ("save", "csv", "outcomes", "junit", "html")
_BROKEN = 2


@click.command()
@click.argument("designs", nargs=-1, required=True, metavar="DESIGN...")
@click.option("--cases", type=_FILE, required=True, help="A CSV, TSV, xlsx or JSON Lines file, or a folder of emails.")
@click.option(
    "--variant", "variants", multiple=True, metavar="STEP.OPTION=VALUE,...", help="Add the last workflow, so changed."
)
@click.option("--baselines", is_flag=True, help="Add the last workflow on Haiku, on Sonnet and on Opus alone.")
@scorer_options
@click.option("--repeats", type=click.IntRange(1), default=1, help="How often each case is run.")
@click.option("--concurrency", type=click.IntRange(1), default=8, show_default=True, help="Trials at once.")
@click.option("--max-usd", type=click.FloatRange(0), help="The cap on the whole comparison.")
@click.option(
    "--margin",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.02,
    show_default=True,
    help="Accuracy that may be lost.",
)
@click.option("--record", type=_FILE, help="Keep every reply in this file. What it has is not paid for again.")
@click.option("--replay", type=_FILE, help="Answer from such a file, with no key and no request.")
@click.option("--html", type=_FILE, help="Write the report as one page.")
@click.option("--csv", type=_FILE, help="Write a row for each trial.")
@click.option("--save", type=_FILE, help="Write the JSON document, whose designs can compete again.")
@click.option("--outcomes", type=_FILE, help="Write each case's outcomes by design, as JSON Lines.")
@click.option("--junit", type=_FILE, help="Write the gate's checks as JUnit XML.")
@click.option(
    "--gate", "is_gate", is_flag=True, help="Exit 0 to pass, 1 for a regression, 2 if broken, 3 if inconclusive."
)
@click.option(
    "--min-scored",
    type=click.FloatRange(0, 1, min_open=True),
    default=MIN_SCORED,
    show_default=True,
    help="The share of cases that a gate needs scored.",
)
@click.option("--yes", "-y", is_flag=True, help="Start without asking.")
@batch_api_options("Send the workflows' calls as Message Batches, at half the price. There are no latencies then.")
@case_options
@simulate_option
@base_url_option
@json_option
def compare(**flags: Any) -> None:
    """Run each DESIGN on the same cases, and say which is better. The first is the baseline.

    A DESIGN is a workflow file, a function or router as FILE.py:NAME, or an earlier result as FILE.json[:NAME].
    A workflow's tools write only in its sandbox. The same command resumes a comparison that was interrupted.
    """
    try:
        exit_code = _compare(flags)
    except LeftWaiting as left:
        report_waiting(left.progress, flags["as_json"], simulated=flags["simulate"])
        exit_code = WAITING
    except KeyboardInterrupt:
        say_aside("Interrupted." + ("" if flags["simulate"] else " The same command goes on from here."))
        sys.exit(INTERRUPTED)
    except (TierrouteError, click.Abort):
        raise
    except (Exception, SystemExit):  # Python's own exit code would say that there is a regression.
        traceback.print_exc()
        exit_code = _BROKEN
    sys.exit(exit_code)


def _compare(flags: dict[str, Any]) -> int:
    outputs = {kind: flags[kind] for kind in _REPORTS if flags[kind]}
    inputs = [("the cases", flags["cases"]), *(("a design", file_of(spec)) for spec in flags["designs"])]
    inputs += [("the rubric", Path(flags["judge"][1:]))] if (flags["judge"] or "").startswith("@") else []
    inputs += [("a prompt", path) for path in prompt_files(flags["variants"])]
    require_writable(outputs, inputs + [("the recording", flags[key]) for key in ("record", "replay") if flags[key]])
    if flags["outcomes"]:
        require_table_name(flags["outcomes"])
    progress, batch = _progress_file(flags), BatchFlags.taken_from(flags)
    if batch and batch.cancel:
        return _cancel(flags, flags["record"] or progress, batch)
    with prints_aside():
        comparison = _run(flags, flags["record"] or progress, batch)
    checked = gate(comparison, min_scored=flags["min_scored"])
    if flags["as_json"]:
        more = {"gate": _gate_as_json(checked)} if flags["is_gate"] else {}
        say_chunks(json_chunks(comparison, **more))
    else:
        show_comparison(comparison)
        if flags["is_gate"]:
            show_gate(checked)
    write_reports(comparison, checked, outputs)
    if progress and any({CAPPED, "error_api"} & design.dropped.keys() for design in comparison.designs):
        say_aside(f"The same command runs only what is missing. To start afresh, delete {progress}")
    elif progress:
        progress.unlink(missing_ok=True)
    return checked.exit_code if flags["is_gate"] else 0 if all(each.cases for each in comparison.designs) else _BROKEN


def _cancel(flags: dict[str, Any], record: Path | None, batch: BatchFlags) -> int:
    if not (record and record.exists()):
        raise InputError("--cancel: this comparison has no recording, and so has left nothing with the API")
    backend = BackendFlags(flags["simulate"], flags["base_url"])
    with prints_aside():
        designs = designs_named(flags["designs"], flags["variants"], backend, baselines=flags["baselines"])
        scorer = scorer_named(flags, backend)
    judge = scorer if isinstance(scorer, Judge) else None
    report_cancelled(api.cancel_batches(designs, record, batch.cancel_poll_seconds, judge), flags["as_json"])
    return 0


def _gate_as_json(checked: Gate) -> dict[str, Any]:
    return {"status": checked.status, "checks": [vars(check) for check in checked.checks]}


def _run(flags: dict[str, Any], record: Path | None, batch: BatchFlags | None) -> Comparison:
    backend = BackendFlags(flags["simulate"], flags["base_url"])
    if flags["replay"] and (backend.simulate or backend.base_url):
        raise InputError("--replay calls no server; give it without --simulate and --base-url")
    designs = designs_named(flags["designs"], flags["variants"], backend, baselines=flags["baselines"])
    scorer = scorer_named(flags, backend)
    cases = cases_of(cases_from(flags["cases"], flags), has_scorer=scorer is not None)
    if flags["outcomes"] and (chat := next((case for case in cases if case.earlier), None)):
        problem = f"case {chat.id} is sent message by message, and `calibrate` routes single messages"
        raise InputError(f"--outcomes: {problem}; give the case the assistant's recorded turns too, or leave it out")
    escalation = settings(flags["escalation"], "--escalation") if flags["escalation"] else None
    _announce(designs, cases, scorer, flags, record)
    options = {name: flags[name] for name in ("repeats", "concurrency", "max_usd", "margin", "replay")}
    options |= batch.options("trials") if batch else {}
    return with_progress(designs, cases, scorer=scorer, escalation=escalation, record=record, **options)


def with_progress(designs: Mapping[str, Competitor], cases: Sequence[Case], **options: Any) -> Comparison:
    trials = len(designs) * len(cases) * options.get("repeats", 1)
    is_hidden = "batch_api" in options or not sys.stderr.isatty()
    bar: Any = click.progressbar(length=trials, file=sys.stderr, hidden=is_hidden, show_pos=True)
    with bar:
        return api.compare(designs, cases, on_trial=lambda: bar.update(1), **options)


def _announce(
    designs: Mapping[str, Competitor], cases: Sequence[Case], scorer: Any, flags: dict[str, Any], record: Path | None
) -> None:
    entrants, cap = designs_of(designs), flags["max_usd"]
    worst = api.worst_case_usd(entrants, cases, flags["repeats"])
    is_free = flags["simulate"] or flags["replay"]
    who = "workflows"
    if isinstance(scorer, Judge):
        who = "workflows and the judge"
        worst = MONEY.add(worst, Judging(scorer, entrants, cases).worst_case_usd(flags["repeats"]))
    cost = f"By their budgets, the {who} cost at most {dollars(worst)}" + (", not billed" if is_free else "")
    if flags["baselines"]:
        cost += ". A baseline's budgets rise with its model's price"
    if any(isinstance(design, CallableDesign) for design in entrants):
        cost += ". Functions run for real, at a cost that is not known yet"
    say_aside(
        f"Designs: {len(designs)}. Cases: {len(cases):,}. {cost}" + ("." if cap is None else f"; the cap is ${cap:g}.")
    )
    if flags["simulate"] and isinstance(scorer, Judge):
        say_aside("A simulated judge passes every answer.")
    if flags["outcomes"] and len(designs) == 1:
        say_aside("`calibrate` will need the outcomes of two models or more, which --baselines adds.")
    if record and record.exists():
        say_aside(f"What {record} has is not paid for again.")
    if not (is_free or flags["yes"] or cap is not None) and sys.stdin.isatty() and sys.stderr.isatty():
        click.confirm("There is no --max-usd. Start?", abort=True, err=True)


def _progress_file(flags: dict[str, Any]) -> Path | None:
    """Where a comparison that costs money is recorded until it is whole, if the user has named no file."""
    if flags["simulate"] or flags["record"] or flags["replay"]:
        return None
    files = [str(path.resolve()) for path in (flags["cases"], *map(file_of, flags["designs"]))]
    name = digest(files, flags["variants"], flags["baselines"], flags["base_url"]) + "-batched" * flags["batch_api"]
    return platformdirs.user_data_path("tierroute", appauthor=False) / "comparisons" / f"{name}.jsonl"
