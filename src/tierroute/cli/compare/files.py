"""The reports that a comparison is written to."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TextIO

from tierroute.benchmarks.calibrate.outcomes.export import outcome_lines
from tierroute.benchmarks.compare.ci_gate import Gate
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.compare.saved import json_chunks
from tierroute.cli.shared.output_files import FOR_EXCEL, row_writer
from tierroute.cli.shared.terminal import say_aside
from tierroute.router.atomic_write import replacing

_COLUMNS = ("outcome", "subtype", "reason", "output", "seconds", "model_calls", "tools", "path", "recovered")


def write_reports(comparison: Comparison, gate: Gate, outputs: Mapping[str, Path]) -> None:
    writers: dict[str, Callable[[TextIO], object]] = {
        "save": lambda file: file.writelines(json_chunks(comparison)),
        "html": lambda file: _write_page(comparison, file),
        "csv": lambda file: _write_trials(comparison, file),
        "outcomes": lambda file: file.writelines(json.dumps(line) + "\n" for line in outcome_lines(comparison)),
        "junit": lambda file: file.write(gate.junit()),
    }
    for kind, out in outputs.items():
        with replacing(out, FOR_EXCEL if kind == "csv" else "utf-8") as file:
            writers[kind](file)
        say_aside(f"Wrote {out}")


def _write_page(comparison: Comparison, file: TextIO) -> None:
    from tierroute.benchmarks.compare.html.page import page_chunks  # It loads jinja2, which is slow.

    file.writelines(page_chunks(comparison))


def _write_trials(comparison: Comparison, file: TextIO) -> None:
    cases, write = {case.id: case for case in comparison.labelled}, row_writer(file)
    of_judge = ["judge_reason"] if comparison.judge else []
    write(["id", "group", "text", "expected", "design", "repeat", *_COLUMNS, "cost_usd", "simulated", *of_judge])
    for side_by_side in zip(*comparison.trials.values(), strict=True):
        for design, trial in zip(comparison.trials, side_by_side, strict=True):
            case, figures = cases[trial.case], (getattr(trial, name) for name in _COLUMNS)
            about = [case.id, case.group, case.text, dict(case.expected), design, trial.repeat + 1]
            judged = [trial.judge and trial.judge.reason] if of_judge else []
            write([*about, *figures, _cost(trial), trial.simulated, *judged])


def _cost(trial: Trial) -> float | None:
    return None if trial.cost_usd is None else float(trial.cost_usd)
