"""The flags that name the columns of a case file, and reading the file by them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.reader import read_case_file
from tierroute.benchmarks.cases.warnings import some_of
from tierroute.cli.shared.column_flags import column_options, named_columns
from tierroute.cli.shared.terminal import say_aside
from tierroute.schemas.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])

_COLUMNS = {
    "text": "the message",
    "messages": "a conversation, as a JSON list",
    "id": "each case's id",
    "group": "the group, such as a thread or a customer",
    "replies": "the replies to questions",
    "must_pass": "yes for a case that must pass",
}


def case_options(command: F) -> F:
    """The command hands these flags to `cases_from`."""
    command = click.option(
        "--expected",
        metavar="FIELD=COLUMN",
        multiple=True,
        help="Score this field of the output against this column. It may be repeated.",
    )(command)
    return column_options(_COLUMNS)(command)


def cases_from(path: str | Path, flags: dict[str, Any]) -> list[Case]:
    """Takes the flags of `case_options` out of `flags`. What was left out is said on stderr."""
    file = read_case_file(path, columns=case_columns(flags))
    for warning in file.warnings:
        say_aside(warning)
    if file.unused_columns:
        say_aside(f"Columns not used: {some_of(file.unused_columns)}.")
    return file.cases


def case_columns(flags: dict[str, Any]) -> dict[str, str]:
    """The `columns` of `read_cases`. Takes the flags of `case_options` out of `flags`."""
    columns = named_columns(_COLUMNS, flags)
    for pair in flags.pop("expected", ()):
        field, _, column = (part.strip() for part in pair.partition("="))
        if not (field and column):
            raise InputError(f"--expected takes FIELD=COLUMN, as in intent=label, not {pair!r}")
        if columns.setdefault(f"expected.{field.casefold()}", column) != column:
            raise InputError(f"--expected gives two columns for the field {field!r}")
    return columns
