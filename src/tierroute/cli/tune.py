"""`tierroute tune`"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import click

from tierroute.benchmarks.compare.api import cancel_batches
from tierroute.benchmarks.compare.judge.options import Judge
from tierroute.benchmarks.pages.formatting import usd
from tierroute.benchmarks.tune import api
from tierroute.benchmarks.tune.designs.replacing import require_replaceable
from tierroute.benchmarks.tune.report import StepChoice
from tierroute.benchmarks.tune.search.goals import GoalName
from tierroute.benchmarks.tune.trials.design import ALL_DESIGNS
from tierroute.benchmarks.tune.tuning import Tuning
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
from tierroute.cli.shared.loading import file_of_flow, flow_argument, load
from tierroute.cli.shared.output_files import require_writable
from tierroute.cli.shared.python_names import IN_PYTHON
from tierroute.cli.shared.report import INTERRUPTED
from tierroute.cli.shared.scorers import scorer_named, scorer_options
from tierroute.cli.shared.terminal import (
    json_option,
    prints_aside,
    say,
    say_aside,
    say_json,
    say_paragraph,
    say_simulated,
    say_table,
)
from tierroute.router.atomic_write import replacing
from tierroute.schemas.errors import InputError
from tierroute.schemas.models import ALL_EFFORTS

_FILE = click.Path(path_type=Path)
_BROKEN = 2


@click.command()
@flow_argument
@click.option("--cases", type=_FILE, required=True, help="A CSV, TSV, xlsx or JSON Lines file, or a folder of emails.")
@click.option("--max-usd", type=click.FloatRange(0), required=True, help="The cap on all that it spends.")
@click.option("--out", type=_FILE, help="The tuned workflow.  [default: NAME.tuned.yaml, or NAME_tuned.py]")
@click.option("--goal", type=click.Choice(get_args(GoalName)), help="What to seek.  [default: cost]")
@click.option(
    "--margin",
    type=click.FloatRange(0, 1, max_open=True),
    default=0.02,
    show_default=True,
    help="Accuracy that may be lost.",
)
@click.option("--max-cost", type=click.FloatRange(0), help="Seek accuracy, within this mean cost of a case.")
@click.option("--step", "steps", multiple=True, metavar="NAME", help="Tune only this step. Repeatable.")
@click.option("--model", "models", multiple=True, metavar="NAME", help="Try only this model. Repeatable.")
@click.option("--effort", "efforts", multiple=True, type=click.Choice(ALL_EFFORTS), help="Try only this. Repeatable.")
@scorer_options
@click.option("--concurrency", type=click.IntRange(1), default=8, show_default=True, help="Trials at once.")
@click.option("--record", type=_FILE, help="Keep every reply here.  [default: NAME.tune.jsonl, beside --out]")
@click.option("--html", type=_FILE, help="The held-out comparison's page.  [default: --out, as .html]")
@batch_api_options("Send the calls as Message Batches, at half the price. It takes many waves.")
@case_options
@simulate_option
@base_url_option
@json_option
def tune(flow: Path, **flags: Any) -> None:
    """Find the model and the effort for every step of FLOW, and test the result on held-out cases.

    FLOW is a workflow file, or a router as FILE.py:NAME. Its tools write only in its sandbox.
    The same command resumes a search that was interrupted, and pays for no request twice.
    """
    files, batch = _Files(flow, flags), BatchFlags.taken_from(flags)
    try:
        tuning = _tuned(flow, flags, files, batch)
    except LeftWaiting as left:
        report_waiting(left.progress, flags["as_json"], simulated=flags["simulate"])
        sys.exit(WAITING)
    except KeyboardInterrupt:
        say_aside("Interrupted." + (" The same command goes on from here." if files.record else ""))
        sys.exit(INTERRUPTED)
    if tuning:
        say_json(tuning.model_dump(mode="json")) if flags["as_json"] else _show(tuning)
        files.write(tuning)
        sys.exit(_BROKEN if tuning.answer == "not_scored" else 0)


class _Files:
    """Those that the command writes. They are checked before anything is spent."""

    def __init__(self, flow: Path, flags: dict[str, Any]) -> None:
        in_python = IN_PYTHON.fullmatch(str(flow))
        self._source = None if in_python else flow
        name = Path(in_python["name"]) if in_python else flow
        usual = f"{name}_tuned.py" if in_python else f"{name.stem}.tuned.yaml"
        self._out: Path = flags["out"] or name.parent / usual
        if in_python and self._out.suffix.lower() in (".yaml", ".yml"):
            raise InputError(f"--out: {flow} is tuned as a variant in Python; give a name such as {usual}")
        self._html: Path = flags["html"] or self._out.parent / f"{self._out.stem}.html"
        # A rehearsal costs nothing, and its stand-in may have changed since the last.
        default = None if flags["simulate"] else self._out.parent / f"{name.stem}.tune.jsonl"
        self.record: Path | None = flags["record"] or default
        rubric = Path(flags["judge"][1:]) if (flags["judge"] or "").startswith("@") else None
        inputs = {"the cases": flags["cases"], "the workflow": file_of_flow(flow), "the rubric": rubric}
        outputs = {"out": self._out, "html": self._html} | ({"record": self.record} if self.record else {})
        require_writable(outputs, [(what, path) for what, path in inputs.items() if path])
        require_replaceable(self._out, is_simulated=flags["simulate"])

    def write(self, tuning: Tuning) -> None:
        if tuning.comparison:
            with replacing(self._html) as file:
                file.write(tuning.html())
            say_aside(f"Wrote {self._html}")
        if self.record and tuning.cost_usd:
            say_aside(f"Every reply is in {self.record}. While you keep it, none is paid for again.")
        if tuning.answer == "tuned":
            tuning.write_workflow(self._source, self._out) if self._source else tuning.write_variant(self._out)
            say_aside(f"Wrote {self._out}")
        else:
            earlier = " The one that is there is from an earlier search." if self._out.exists() else ""
            say_aside(f"{self._out} was not written, as no change was confirmed.{earlier}")


def _tuned(flow: Path, flags: dict[str, Any], files: _Files, batch: BatchFlags | None) -> Tuning | None:
    backend = BackendFlags(flags["simulate"], flags["base_url"])
    with prints_aside():
        router, scorer = load(flow, backend), scorer_named(flags, backend)
    if batch and batch.cancel:
        if not (files.record and files.record.exists()):
            raise InputError("--cancel: this search has no recording, and so has left nothing with the API")
        judge = scorer if isinstance(scorer, Judge) else None
        left = cancel_batches({ALL_DESIGNS: router}, files.record, batch.cancel_poll_seconds, judge)
        report_cancelled(left, flags["as_json"])
        return None
    options = {name: flags[name] for name in ("max_usd", "goal", "margin", "max_cost", "concurrency")}
    options |= {name: flags[name] or None for name in ("steps", "models", "efforts")}
    options |= batch.options("trials") if batch else {}
    escalation = settings(flags["escalation"], "--escalation") if flags["escalation"] else None
    cases = cases_from(flags["cases"], flags)
    with prints_aside():
        return api.tune(
            router, cases, scorer=scorer, escalation=escalation, record=files.record, on_status=say_aside, **options
        )


def _show(tuning: Tuning) -> None:
    if tuning.simulated:
        say_simulated()
    advice, *points = tuning.reason.split("\n")
    say_paragraph(advice, bold=True)
    for point in points:
        say_paragraph(point)
    if tuning.finalist:
        say()
        header = [
            "step",
            "original",
            "per 1,000",
            "tuned" if tuning.answer == "tuned" else "not confirmed",
            "per 1,000",
        ]
        rows = ([step, *_cells(tuning.original[step]), *_cells(new)] for step, new in tuning.finalist.items())
        say_table(header, rows, align="<<><>")
    for warning in tuning.warnings:
        say()
        say_paragraph(warning, fg="yellow")


def _cells(choice: StepChoice) -> Iterator[str]:
    yield str(choice)
    yield "-" if choice.cost_per_case_usd is None else usd(1000 * float(choice.cost_per_case_usd))
