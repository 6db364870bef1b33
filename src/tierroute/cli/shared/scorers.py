"""Turns the flags of a command into its scorer: a function, a judge, or none."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import click

from tierroute.benchmarks.compare.judge.options import Judge
from tierroute.cli.shared.backend import BackendFlags
from tierroute.cli.shared.flag_values import text_or_file
from tierroute.cli.shared.loading import client_for
from tierroute.cli.shared.option_groups import add_options
from tierroute.cli.shared.python_names import from_python
from tierroute.schemas.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = [
    click.option(
        "--scorer", metavar="FILE.py:NAME", help="A function that says if a case's output is right, or a Judge."
    ),
    click.option("--judge", metavar="RUBRIC|@FILE", help="Have a model pass or fail each output by this rubric."),
    click.option("--judge-model", metavar="MODEL", help="The judge's model. By default, opus."),
    click.option(
        "--judge-reference", metavar="FIELD", help="The expected field with a good answer, if not `reference`."
    ),
    click.option("--escalation", metavar="FIELD=VALUE", help="What makes an output an escalation."),
]


def scorer_options(command: F) -> F:
    return add_options(command, _OPTIONS)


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
