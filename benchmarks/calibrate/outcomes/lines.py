"""Reads the lines of an outcome table, and refuses those that are not whole."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tierroute.router.readers.tables.rows import is_json_lines, read_rows
from tierroute.schemas.errors import InputError, summarize
from tierroute.schemas.models import ModelTable
from tierroute.schemas.spec import suggest
from tierroute.steps.kinds.answer_features import output_text
from tierroute.steps.values.conversion import to_data
from tierroute.steps.values.json_data import as_text

SCORE_FIELDS = ("score", "confidence")
"""The fields of an output that a table has as its `score`."""

Outcomes = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def _plain(value: Any) -> Any:
    """As JSON data, with `None` for a gap. A data frame has NaN or NA there, and numbers of numpy's own types."""
    if hasattr(value, "dtype") and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and math.isnan(value):
        return None
    return value if isinstance(value, float | str | int | None) else to_data(value)


def _name(value: Any) -> str:
    """pandas has whole numbers as 3.0 once their column has a gap."""
    if (value := _plain(value)) is None:
        return ""
    return as_text(int(value) if isinstance(value, float) and value.is_integer() else value)


def _output(value: Any) -> str | None:
    return None if (value := _plain(value)) is None else output_text(value)


Name = Annotated[str, BeforeValidator(_name)]
Flag = Annotated[bool | None, BeforeValidator(_plain)]


class ModelOutcome(BaseModel):
    """What one model made of one case."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    correct: Flag = None
    cost_usd: Annotated[Annotated[float, Field(ge=0)] | None, BeforeValidator(_plain)] = None
    check_passed: Flag = None
    score: Annotated[float | None, BeforeValidator(_plain)] = None
    agreement: Annotated[Annotated[float, Field(ge=0, le=1)] | None, BeforeValidator(_plain)] = None
    answer: Name = ""
    output: Annotated[str | None, BeforeValidator(_output)] = None
    is_design: Flag = None


class OutcomeLine(BaseModel):
    """One case of an outcome table. `where` is its place, for an error to name."""

    model_config = ConfigDict(defer_build=True)

    where: str
    id: Name = ""
    text: Name = ""
    group: Name = ""
    category: Name = ""
    simulated: Flag = None
    tiers: dict[str, ModelOutcome]


def read_outcomes(outcomes: Outcomes, models: Sequence[str] | None) -> tuple[list[OutcomeLine], list[str]]:
    """The lines, and the models asked for, each of which has an outcome on every line."""
    lines = [_line(where, cells) for where, cells in _records(outcomes)]
    if not lines:
        raise InputError(f"{outcomes if isinstance(outcomes, str | os.PathLike) else 'the table'} has no cases")
    _require_distinct_ids(lines)
    known = list(dict.fromkeys(model for line in lines for model in line.tiers))
    models = [name if name in known else ModelTable().wire_id(name) for name in models or ()]
    for model in models:
        if model not in known:
            raise InputError(f"the table has no model {model!r}; {suggest(model, known)}")
    wanted = list(dict.fromkeys(models or _without_designs(lines[0], known)))
    for line in lines:
        for model in wanted:
            if model not in line.tiers or line.tiers[model].correct is None:
                raise InputError(
                    f"{line.where}: there is no outcome for {model!r}. Give it `correct`, delete the line, "
                    "or name the models to use with --model"
                )
    if len(wanted) < 2:
        raise InputError("routing needs the outcomes of two models or more; `compare --baselines --outcomes` has them")
    return lines, wanted


def require_table_name(path: Path) -> None:
    if not is_json_lines(path) or path.suffix.lower() == ".json":
        raise InputError(f"{path}: an outcome table is JSON Lines, in a .jsonl file, as `compare --outcomes` writes")


def _without_designs(line: OutcomeLine, known: list[str]) -> list[str]:
    """Beside its baselines, the workflow that they were made from is no model to route to."""
    models = [name for name in known if name not in line.tiers or not line.tiers[name].is_design]
    return models if len(models) > 1 else known


def _records(outcomes: Outcomes) -> Iterator[tuple[str, Any]]:
    if hasattr(outcomes, "columns"):
        raise InputError('give the rows of a data frame, as from `frame.to_dict("records")`, and not the frame')
    if not isinstance(outcomes, str | os.PathLike):
        return ((f"case {number}", cells) for number, cells in enumerate(outcomes, 1))
    path = Path(outcomes)
    require_table_name(path)
    return ((f"{path}, line {row.line}", row.cells) for row in read_rows(path, required=["tiers"]))


def _line(where: str, cells: Any) -> OutcomeLine:
    if not isinstance(cells, Mapping):
        raise InputError(f"{where} is not a mapping with `tiers`")
    tiers = cells.get("tiers")
    if isinstance(tiers, Mapping):
        tiers = {model: {} if outcome is None else outcome for model, outcome in tiers.items()}
    try:
        return OutcomeLine.model_validate({**cells, "tiers": tiers, "where": where})
    except ValidationError as error:
        raise InputError(f"{where}: {summarize(error).replace(' or instance of ModelOutcome', '')}") from None


def _require_distinct_ids(lines: Sequence[OutcomeLine]) -> None:
    """A case that is there twice would be tested on what it was trained on."""
    first: dict[str, OutcomeLine] = {}
    for line in lines:
        if line.id and (earlier := first.setdefault(line.id, line)) is not line:
            raise InputError(
                f"{line.where}: the id {line.id!r} is also at {earlier.where}. "
                "Give the repeats of a case different ids and the same `group`"
            )
