"""The commands that take a calibration's policy into production."""

import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from tierroute.benchmarks.calibrate.report import CalibrationReport

OUTCOMES, WORKFLOW, CASES = "outcomes.jsonl", "flow.yaml", "cases.csv"
"""These stand for files whose names are not known."""


def calibrated(workflow: Path) -> Path:
    """Where the policy is written by default."""
    return workflow.with_name(f"{workflow.stem}.calibrated.yaml")


def deploying(result: CalibrationReport, flags: Mapping[str, str | Path]) -> tuple[str, str]:
    """One that repeats the search and writes its policy, and one that checks what was written.

    `flags` are those for writing a workflow that the user has given, by name.
    """
    workflow = Path(flags.get("workflow", WORKFLOW))
    out = Path(flags.get("out", calibrated(workflow)))
    given = {"workflow": workflow, **flags, "out": out}
    options = [part for name, value in given.items() for part in (f"--{name.replace('_', '-')}", os.fspath(value))]
    write = ["tierroute", "calibrate", result.source or OUTCOMES, *result.search_flags, *options]
    return shlex.join(write), shlex.join(["tierroute", "compare", str(workflow), str(out), "--cases", CASES])
