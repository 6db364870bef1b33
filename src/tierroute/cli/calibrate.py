"""`tierroute calibrate`"""

from pathlib import Path
from typing import Any

import click

from tierroute.benchmarks.calibrate import api, commands, words
from tierroute.benchmarks.calibrate.api import SIGNALS
from tierroute.benchmarks.calibrate.calibration import Calibration
from tierroute.benchmarks.calibrate.writing.workflow import require_routable
from tierroute.benchmarks.pages.formatting import percent
from tierroute.cli.shared.output_files import require_writable
from tierroute.cli.shared.terminal import (
    json_option,
    one_line,
    prints_aside,
    say,
    say_aside,
    say_field,
    say_json,
    say_table,
)
from tierroute.router.atomic_write import replacing
from tierroute.schemas.errors import InputError

_FILE = click.Path(path_type=Path)
_SIGNAL = click.Choice(SIGNALS)


@click.command()
@click.argument("outcomes", type=_FILE)
@click.option("--max-loss", type=float, help="The most accuracy to lose against the best model.  [default: 0.01]")
@click.option("--max-cost", type=float, help="Or the most to spend on a case: dollars, or the share of strong calls.")
@click.option("--model", "models", multiple=True, metavar="NAME", help="Use only these models. Repeatable.")
@click.option("--only", multiple=True, type=_SIGNAL, help="Use only this signal. Repeatable.")
@click.option("--without", multiple=True, type=_SIGNAL, help="Leave out this signal. Repeatable.")
@click.option("--html", type=_FILE, help="Write the report, with its plot, as one page.")
@click.option("--workflow", type=_FILE, help="The workflow whose prompts and checks the policy is to use.")
@click.option("--out", type=_FILE, help="The new workflow.  [default: NAME.calibrated.yaml, beside --workflow]")
@click.option("--step", metavar="NAME", help="The step of the workflow whose model is routed.")
@click.option("--category-field", metavar="FIELD", help="Where an edge into that step finds the category.")
@click.option("--score-field", metavar="FIELD", help="The field of its output that is the score.")
@click.option("--answer-field", metavar="FIELD", help="The field of its output that is the answer.")
@json_option
def calibrate(
    outcomes: Path,
    max_loss: float | None,
    max_cost: float | None,
    models: tuple[str, ...],
    only: tuple[str, ...],
    without: tuple[str, ...],
    html: Path | None,
    workflow: Path | None,
    out: Path | None,
    as_json: bool,
    **wiring: Any,
) -> None:
    """Find the cheapest routing that keeps the quality. No model is called.

    OUTCOMES is JSON Lines that says, for each case and model, whether it was right and what it cost.
    `compare --baselines --outcomes FILE` writes it.
    """
    wiring = {name: value for name, value in wiring.items() if value is not None}
    if not workflow and (out or wiring):
        raise InputError(f"--{next(iter(wiring), 'out').replace('_', '-')} needs --workflow")
    out = out or (workflow and commands.calibrated(workflow))
    _require_places(outcomes, html, workflow, out)
    if workflow:
        with prints_aside():
            require_routable(workflow, wiring.get("step"))
    signals = [signal for signal in only or SIGNALS if signal not in without]
    result = api.calibrate(outcomes, max_loss=max_loss, max_cost=max_cost, models=models, signals=signals)
    # The findings come first, so that a file that cannot be written does not lose them.
    if as_json:
        say_json(result.model_dump(mode="json"))
    else:
        _show(result)
    if html:
        from tierroute.benchmarks.calibrate.page import render_page  # It loads jinja2, which is slow.

        with replacing(html) as file:
            file.write(render_page(result, {"workflow": workflow, "out": out, **wiring} if workflow and out else None))
        say_aside(f"Wrote {html}")
    if workflow and out:
        with prints_aside():
            notes = result.write_workflow(workflow, out, **wiring)
        for line in (f"Wrote {out}. Review it before use.", *notes):
            say_aside(line)


def _require_places(outcomes: Path, html: Path | None, workflow: Path | None, out: Path | None) -> None:
    if workflow and not workflow.is_file():
        raise InputError(f"--workflow: there is no file {workflow}")
    if out and out.exists():
        raise InputError(f"{out} exists, and is never overwritten; give --out another name")
    inputs = [("the outcome table", outcomes), *([("the workflow", workflow)] if workflow else [])]
    require_writable({kind: path for kind, path in (("out", out), ("html", html)) if path}, inputs)


def _show(result: Calibration) -> None:
    if result.simulated:
        say(words.SIMULATED)
    say(one_line(result.headline) + "\n", bold=True)
    for label, text in words.facts(result).items():
        say_field(label, one_line(text))
    say("\nEach model alone", bold=True)
    rows = [[each.model, percent(each.accuracy), " to ".join(map(percent, each.interval))] for each in result.models]
    costs = [words.cost(result, each.cost) for each in result.models]
    table = [[*row, cost] for row, cost in zip(rows, costs, strict=True)]
    say_table(["model", "accuracy", "95% interval", "cost per case"], table, align="<>>>")
    if gap := result.gap:
        say("\n" + one_line(f"Recovering the gap from {gap.weak} to {gap.strong}"), bold=True)
        header = ["signal", "APGR", "95% interval", "CPT(50%)", "CPT(80%)"]
        say_table(header, words.gap_rows(result), align="<>>>>")
    if result.warnings:
        say()
    for warning in result.warnings:
        say_field("Note", one_line(warning))
