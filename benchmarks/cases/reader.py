"""Reads labelled cases from a table or a folder of emails."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.columns import CaseColumns, Source
from tierroute.benchmarks.cases.folder import folder_sources
from tierroute.benchmarks.cases.warnings import GroupedWarnings
from tierroute.router.readers.tables.rows import read_rows
from tierroute.schemas.errors import InputError

logger = logging.getLogger("tierroute")


@dataclass(frozen=True)
class CaseFile:
    """The cases, and what else the file held. `warnings` name all that was left out."""

    cases: list[Case]
    unused_columns: list[str]
    warnings: list[str]


def read_cases(path: str | os.PathLike[str], *, columns: Mapping[str, str] | None = None) -> list[Case]:
    """The cases in a CSV, TSV, xlsx or JSON Lines file, or a folder of `.eml` files. What is left out is logged.

    Args:
        columns: Your names for the columns, as in `{"text": "message", "expected.intent": "label"}`.

    Raises:
        InputError: If there are no cases, or a row cannot be read or could be read in two ways.
    """
    file = read_case_file(path, columns=columns)
    for warning in file.warnings:
        logger.warning("%s: %s", path, warning)
    return file.cases


def read_case_file(path: str | os.PathLike[str], *, columns: Mapping[str, str] | None = None) -> CaseFile:
    warnings = GroupedWarnings()
    layout = CaseColumns(columns or {}, warnings)
    cases: list[Case] = []
    places: dict[str, str] = {}
    file_name = Path(os.path.abspath(path)).name  # noqa: PTH100 (`resolve` would follow a link to another name)
    for source in _sources(Path(path), layout, warnings):
        if (case := layout.case(source, len(cases) + 1)) is None:
            continue
        if case.id in places:
            problem = f"{source.where} has the same id as {places[case.id]}, {case.id!r:.60}"
            raise InputError(f"{problem}; give each case an id of its own")
        places[case.id] = source.place
        cases.append(replace(case, file_name=file_name))
    if not cases:
        raise InputError(" ".join([f"there are no cases in {path}.", *warnings.sentences()]))
    layout.require_mapped(str(path))
    return CaseFile(cases, layout.unused(), warnings.sentences())


def _sources(path: Path, layout: CaseColumns, warnings: GroupedWarnings) -> Iterator[Source]:
    if os.path.isdir(path):  # noqa: PTH112 (Path raises on a long text)
        return folder_sources(path, layout, warnings)
    if path.suffix.lower() == ".eml":
        raise InputError(f"{path} is one email; give the folder that holds the emails")
    # A column that the user has named is the one that must not be missing.
    first, other = sorted(("text", "messages"), key=lambda role: not layout.is_named(role))
    may_stand_in = first == "messages" or layout.is_named(other) or not layout.is_named(first)
    rows = read_rows(path, required=[layout.column(first)], or_else=layout.column(other) if may_stand_in else None)
    return (Source(f"{path}, line {row.line}", f"line {row.line}", {**row.cells, **row.numbers}) for row in rows)
