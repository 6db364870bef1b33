"""Reads a table (CSV, TSV, xlsx or JSON Lines) a row at a time, however it was saved."""

import io
import json
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tierroute.router.readers.files import read_lines
from tierroute.router.readers.tables.delimited import read_delimited
from tierroute.router.readers.tables.header import Record, column_key, distinct_keys, missing_column
from tierroute.router.readers.tables.workbook import StoredNumber, read_workbook
from tierroute.schemas.errors import InputError, MissingColumnError
from tierroute.steps.values.json_data import as_text

_WORKBOOKS = (".xlsx", ".xlsm")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".parquet")


@dataclass(frozen=True)
class Row:
    """One row of a table, and the line on which it starts.

    `cells` is keyed by the columns' names in lower case. Its values are text, or in JSON Lines any JSON data.
    """

    line: int
    cells: Mapping[str, Any]
    numbers: Mapping[str, StoredNumber] = field(default_factory=dict, compare=False)
    """Those cells again that a workbook holds as fractions, and not as typed text."""

    def text(self, column: str) -> str:
        """A cell as text, which is empty if there is no value."""
        value = self.cells.get(column_key(column))
        return "" if value is None else as_text(value)


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", *_WORKBOOKS, *_JSON_LINES, *_UNREADABLE)


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in _JSON_LINES


def read_rows(path: Path, *, required: Sequence[str], or_else: str | None = None) -> Iterator[Row]:
    """Every row that is not empty. The header is the first line that has the `required` columns, in any letter case.

    A table without them may have the column `or_else` in their place, and so may each line of JSON.

    Raises:
        InputError: When the row is reached that cannot be read, or that could be read in two ways.
    """
    if path.suffix.lower() in _UNREADABLE:
        raise InputError(f"{path}: {path.suffix} files cannot be read; save it as xlsx or CSV")
    try:
        yield from _read(path, required, or_else)
    except MissingColumnError as missing:
        if or_else is None or is_json_lines(path) or not path.is_file():  # A pipe cannot be read twice.
            raise
        try:
            yield from _read(path, [or_else], None)
        except MissingColumnError:
            raise missing from None


def _read(path: Path, required: Sequence[str], or_else: str | None) -> Iterator[Row]:
    try:
        with path.open("rb") as file:
            yield from _rows(file, path, required, or_else)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _rows(file: io.BufferedReader, path: Path, required: Sequence[str], or_else: str | None) -> Iterator[Row]:
    suffix, where = path.suffix.lower(), str(path)
    if is_json_lines(path):
        lines = ((number, line) for number, line in enumerate(read_lines(file, path), 1) if line.strip())
        return (_json_row(number, line, required, or_else, f"{path}, line {number}") for number, line in lines)
    if suffix in _WORKBOOKS:
        return _named(*read_workbook(file, required, where), required, where)
    return _named(*read_delimited(read_lines(file, path), required, where), required, where)


def _named(header: Record, records: Iterable[Record], required: Sequence[str], where: str) -> Iterator[Row]:
    """A value under no name is kept, as `column 3`."""
    keys = distinct_keys(header.keys, required, f"{where}, line {header.line}")
    for record in records:
        pairs = enumerate(zip_longest(keys, map(_tidy, record.cells), fillvalue=""), 1)
        cells = {key or f"column {place}": cell for place, (key, cell) in pairs if key or cell}
        numbers = {key: cell for key, cell in zip(keys, record.cells, strict=False) if isinstance(cell, StoredNumber)}
        yield Row(record.line, cells, {key: cell for key, cell in numbers.items() if key})


class _Pairs(dict[str, Any]):
    """A JSON object that remembers its keys as they were written, since a repeated one would hide a value."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _json_row(number: int, line: str, required: Sequence[str], or_else: str | None, where: str) -> Row:
    pairs = _json_pairs(line, where)
    keys = distinct_keys([column_key(key) for key, _ in pairs], required, where)
    if not {*map(column_key, required)} <= {*keys} and not (or_else and column_key(or_else) in keys):
        raise missing_column(keys, required, where)
    return Row(number, {key: _tidy(value) for key, (_, value) in zip(keys, pairs, strict=True)})


def _json_pairs(line: str, where: str) -> list[tuple[str, Any]]:
    rule = "JSON Lines has one whole object on each line, with no array around them"
    try:
        data = json.loads(line, object_pairs_hook=_Pairs)
    except (ValueError, RecursionError) as error:
        problem = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{where} is not JSON ({problem}); {rule}") from None
    if not isinstance(data, _Pairs):
        raise InputError(f"{where} is not an object; {rule}")
    return data.pairs


def _tidy(value: Any) -> Any:
    """Spaces around a value, and how its accents are stored, depend on the program that saved it."""
    return unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else value
