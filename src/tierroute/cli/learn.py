"""`tierroute learn`"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from tierroute.benchmarks.learn import api
from tierroute.benchmarks.threshold.api import checked_limit
from tierroute.cli.shared.column_flags import column_options, named_columns
from tierroute.cli.shared.guarantee import guarantee_text
from tierroute.cli.shared.output_files import require_apart
from tierroute.cli.shared.terminal import json_option, one_line, say, say_aside, say_field, say_json
from tierroute.router.workflow.encoder import DEFAULT
from tierroute.router.workflow.learned_file import is_model_file
from tierroute.schemas.errors import InputError

_COLUMNS = {
    "text": "the message",
    "label": "its label",
    "group": "the group, such as a thread or a customer",
    "split": "train or test",
}


@click.command()
@click.argument("train", type=click.Path(path_type=Path), required=False, metavar="TRAIN")
@click.option("--test", type=click.Path(path_type=Path), metavar="FILE", help="Labelled messages only to measure on.")
@click.option(
    "--max-error",
    type=float,
    required=True,
    metavar="E",
    help="The limit on the share of its answers that are wrong, such as 0.02.",
)
@click.option("--out", type=click.Path(path_type=Path), required=True, metavar="MODEL", help="The file to write.")
@click.option(
    "--embeddings",
    is_flag=False,
    flag_value=DEFAULT,
    metavar="[NAME_OR_FOLDER]",
    help=f"Answer more, with an ONNX embedding model from the Hugging Face hub or a folder. Alone, it is {DEFAULT}.",
)
@column_options(_COLUMNS)
@json_option
def learn(
    train: Path | None,
    test: Path | None,
    max_error: float,
    out: Path,
    embeddings: str | None,
    as_json: bool,
    **columns: str | None,
) -> None:
    """Train a local classifier that answers where it is sure, for a `learned` step.

    TRAIN is a CSV, TSV, xlsx or JSON Lines file of labelled messages. Rows whose `split` is `test` are never trained
    on. If the limit cannot be guaranteed, or the test breaks it, no model is written and the exit code is 1.
    """
    if train is None:
        is_swallowed = embeddings not in (None, DEFAULT)
        hint = f" --embeddings took {embeddings!r} as its model, so put the file first." if is_swallowed else ""
        raise click.UsageError(f"Missing argument 'TRAIN'.{hint}")
    checked_limit("--max-error", max_error)
    require_apart("--out", out, [("the training data", train), *([("the test data", test)] if test else [])])
    if not out.parent.is_dir():
        raise InputError(f"cannot write {out}: there is no folder {out.parent}")
    _require_no_other_file(out)
    result = api.learn(
        train,
        test=test,
        max_error=max_error,
        columns=named_columns(_COLUMNS, columns),
        embeddings=False if embeddings is None else embeddings,
    )
    for warning in result.warnings:
        say_aside(warning)
    if is_usable := result.status == "ok":
        result.model.save(out)
    if as_json:
        say_json(_data(result, str(out) if is_usable else None))
    elif is_usable:
        _show(result, out)
    else:
        say(f"{result.reason}\nNo model was written.", fg="yellow")
    if not is_usable:
        raise SystemExit(1)


def _require_no_other_file(out: Path) -> None:
    """Training again replaces the model, but a slip must not replace a workflow."""
    if out.is_file() and out.stat().st_size and not is_model_file(out):
        raise InputError(f"{out} exists, and is no readable model; delete it, or give --out another name")


def _data(result: api.Learning, written: str | None) -> dict[str, Any]:
    figures = ("coverage", "error", "cases", "answered", "wrong", "measured_on", "fitted_on")
    verdict = ("status", "reason", "withheld_accuracy", "candidate_accuracy")
    return {name: getattr(result, name) for name in figures + verdict} | {
        "remedy": result.remedy and asdict(result.remedy),
        "guarantee": result.guarantee.model_dump(mode="json"),
        "labels": result.model.labels,
        "model": written,
        "digest": result.model.digest,
        "warnings": result.warnings,
    }


def _show(result: api.Learning, out: Path) -> None:
    guarantee = result.guarantee
    say(f"Answered locally: {result.coverage:.1%} of {result.cases:,} {result.measured_on} messages", bold=True)
    if result.error is not None:
        say_field("error", f"{result.error:.2%}: {result.wrong:,} of {result.answered:,} answers")
    if result.withheld_accuracy is not None:
        say_field(
            "passed on",
            f"{result.cases - result.answered:,} messages. Its own guess was right on {result.withheld_accuracy:.1%} "
            "of them, which the next step has to beat. The right label was among its candidates on "
            f"{result.candidate_accuracy:.1%}",
        )
    say_field("fitted", f"{len(result.model.labels):,} labels, on {result.fitted_on:,} messages")
    say_field("sure", f"from a score of {guarantee.threshold}, calibrated on {guarantee.cases:,} other messages")
    say(f"\n{guarantee_text(guarantee)}")
    if result.measured_on == "calibration":
        say("These figures are from the messages that chose the threshold. For fair ones, give --test.")
    elif result.error is not None and result.error > guarantee.limit:
        say("The test's error is over the limit, but by no more than chance could explain.", fg="yellow")
    say(f"\nWrote {one_line(str(out))}")
