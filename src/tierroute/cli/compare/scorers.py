"""Turns the flags of `tierroute compare` into its scorer: a function, a judge, or none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tierroute.benchmarks.compare.judge.options import Judge
from tierroute.cli.compare.designs import text_or_file
from tierroute.cli.shared.backend import BackendFlags
from tierroute.cli.shared.loading import client_for
from tierroute.cli.shared.python_names import from_python
from tierroute.schemas.errors import InputError


def scorer_named(flags: Mapping[str, Any], backend: BackendFlags) -> Any:
    """A judge from a Python file gets the flags' client too, since under --simulate nothing may reach the API."""
    if flags["judge"] is not None and flags["scorer"]:
        raise InputError("give --judge or --scorer, not both")
    scorer = from_python(flags["scorer"]) if flags["scorer"] else None
    if flags["judge"] is not None:
        scorer = Judge(text_or_file(flags["judge"]))
    options = {name: given for name in ("model", "reference") if (given := flags[f"judge_{name}"]) is not None}
    if isinstance(scorer, Judge):
        return replace(scorer, client=client_for(backend, None, [*scorer.model_table]) or scorer.client, **options)
    if options:
        raise InputError(f"--judge-{min(options)} needs a judge; give --judge RUBRIC too")
    return scorer
