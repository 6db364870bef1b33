"""`tierroute cases`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.provenance import label_caveats
from tierroute.benchmarks.cases.reader import CaseFile, read_case_file
from tierroute.benchmarks.cases.summary import Duplicates, duplicates, label_counts
from tierroute.benchmarks.cases.warnings import some_of
from tierroute.cli.shared.case_flags import case_columns, case_options
from tierroute.cli.shared.terminal import json_option, one_line, say, say_json, say_table
from tierroute.steps.values.json_data import as_text

_CASES_SHOWN, _ROWS_SHOWN = 5, 20


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@case_options
@json_option
def cases(file: Path, as_json: bool, **flags: Any) -> None:
    """Show the labelled cases in FILE: a CSV, TSV, xlsx or JSON Lines file, or a folder of .eml files."""
    read = read_case_file(file, columns=case_columns(flags))
    if as_json:
        say_json(_data(read))
        return
    _show_cases(read.cases)
    for field, counts in label_counts(read.cases).items():
        _show_labels(field, counts, len(read.cases))
    _show_duplicates(duplicates(read.cases))
    if read.unused_columns:
        say(f"\nColumns not used: {one_line(', '.join(read.unused_columns))}.")
    for warning in _warnings(read):
        say(f"\n{one_line(warning)}", fg="yellow")


def _data(read: CaseFile) -> dict[str, Any]:
    return {
        "cases": [_case_data(case) for case in read.cases],
        "labels": label_counts(read.cases),
        "duplicates": [same._asdict() for same in duplicates(read.cases)],
        "unused_columns": read.unused_columns,
        "warnings": _warnings(read),
    }


def _case_data(case: Case) -> dict[str, Any]:
    before = [name for name in ("earlier", "history") if getattr(case, name)]
    names = ["id", *before, "text", "expected", "replies", "group", "must_pass"]
    return {name: getattr(case, name) for name in names + ["labelled_by"] * bool(case.labelled_by)}


def _warnings(read: CaseFile) -> list[str]:
    warnings = [*label_caveats(case.labelled_by for case in read.cases), *read.warnings]
    if not (bare := [case.id for case in read.cases if not case.expected]):
        return warnings
    remedy = "Give them an expected.FIELD column, or --expected FIELD=COLUMN, or use a scorer."
    return [*warnings, f"No label on {len(bare):,} of {len(read.cases):,}: {some_of(bare)}. {remedy}"]


def _show_cases(labelled: Sequence[Case]) -> None:
    counts = {
        "groups": len({case.group for case in labelled if case.group}),
        "sent message by message": sum(bool(case.earlier) for case in labelled),
        "with a fixed history": sum(bool(case.history) for case in labelled),
        "with replies": sum(bool(case.replies) for case in labelled),
        "must pass": sum(case.must_pass for case in labelled),
    }
    details = "".join(f"; {name}: {count:,}" for name, count in counts.items() if count)
    say(f"{len(labelled):,} {'case' if len(labelled) == 1 else 'cases'}{details}", bold=True)
    rows = [
        [_cut(case.id, 20), _cut(_last_message(case), 42), _cut(", ".join(map(as_text, case.expected.values())), 32)]
        for case in labelled[:_CASES_SHOWN]
    ]
    say_table(["id", "text", "expected"], rows, align="<<<")
    _say_rest(len(labelled) - _CASES_SHOWN)


def _last_message(case: Case) -> str:
    before = len(case.earlier or case.history)
    return f"(after {before:,}) {case.text}" if before else case.text


def _show_labels(field: str, counts: dict[str, int], total: int) -> None:
    scored = sum(counts.values())
    say(f"\nexpected.{one_line(field)}, in {scored:,} of {total:,} cases", bold=True)
    rows = [[_cut(value, 60), f"{count:,}", f"{count / scored:.1%}"] for value, count in counts.items()]
    say_table(["label", "cases", "share"], rows[:_ROWS_SHOWN], align="<>>")
    _say_rest(len(rows) - _ROWS_SHOWN)


def _show_duplicates(found: list[Duplicates]) -> None:
    if not found:
        say("\nNo duplicates.")
        return
    conflicting = sum(bool(same.conflicts) for same in found)
    say(
        f"\nTexts that occur more than once: {len(found):,}, of which {conflicting:,} with conflicting labels",
        bold=True,
    )
    worst = sorted(found, key=lambda same: not same.conflicts)[:_ROWS_SHOWN]
    rows = [[_cut(some_of(same.ids), 64), _cut(", ".join(same.conflicts), 30)] for same in worst]
    say_table(["ids", "conflict in"], rows, align="<<")
    _say_rest(len(found) - _ROWS_SHOWN)


def _say_rest(count: int) -> None:
    if count > 0:
        say(f"  and {count:,} more, which --json lists", dim=True)


def _cut(text: str, width: int) -> str:
    line = one_line(" ".join(text.split()))
    return line if len(line) <= width else f"{line[: width - 1]}…"
