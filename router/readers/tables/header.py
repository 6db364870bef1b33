"""Finds the row of column names in a table, which may stand below a title, and names the cells under it."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from tierroute.schemas.errors import InputError, MissingColumnError
from tierroute.schemas.spec import suggest

HEADER_WITHIN_LINES = 50


class Record(NamedTuple):
    """The cells of one row, and the line on which it starts."""

    line: int
    cells: Sequence[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        """Up to the last cell that has a value."""
        return max((index for index, cell in enumerate(self.cells, 1) if cell.strip()), default=0)

    @property
    def keys(self) -> list[str]:
        return [column_key(cell) for cell in self.cells[: self.width]]

    def names(self, columns: Iterable[str]) -> bool:
        return self.filled > 0 and {*map(column_key, columns)} <= {*self.keys}


def column_key(name: str) -> str:
    """A column's name without what people vary: letter case, spaces and the form of accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_header(top: Sequence[Record], required: Sequence[str]) -> Record | None:
    return next((record for record in top if record.names(required)), None)


def require_plain_header(header: Record, top: Sequence[Record], required: Sequence[str], where: str) -> None:
    """Refuse a header that may be a row of data or a title, which happens to hold the name of a column."""
    above = takewhile(lambda record: record.filled, reversed([record for record in top if record.line < header.line]))
    rivals = [record for record in above if record.filled >= header.filled > 1][-1:]
    below = [record for record in top if record.line > header.line and record.filled][:1]
    rivals += [record for record in below if record.names(required) and record.filled > header.width]
    if rivals:
        raise InputError(
            f"{where}: the column names could be on line {header.line}, which has {_listed(required)}, or on line "
            f"{rivals[0].line}; name a column of the right line, or delete what stands above it"
        )


def no_header(top: Iterable[Record], required: Sequence[str], where: str) -> InputError:
    likeliest = max(top, key=lambda record: record.filled, default=None)
    if likeliest is None or not likeliest.filled:
        return InputError(f"{where} is empty")
    return missing_column(likeliest.keys, required, f"{where}, line {likeliest.line}")


def missing_column(keys: Sequence[str], required: Sequence[str], where: str) -> InputError:
    missing = next(name for name in required if column_key(name) not in keys)
    known = [key[:40] for key in keys[:20] if key]
    # A column is more often named otherwise than mistyped, and "ticket" is no guess at "text".
    guess = suggest(missing, known, likeness=0.75)
    if missing == "text" and "messages" in keys:
        guess = f"only `compare` and `cases` read conversations from 'messages'; {guess}"
    return MissingColumnError(f"{where}: there is no column {missing!r}; {guess}", column=missing)


def distinct_keys(keys: Sequence[str], required: Sequence[str], where: str) -> list[str]:
    """A repeated name is numbered, as in `label (2)`, unless it is one that the caller needs."""
    seen: Counter[str] = Counter()
    distinct = []
    for key in keys:
        seen[key] += 1
        if seen[key] > 1 and key in map(column_key, required):
            raise InputError(f"{where}: two columns are named {key!r}; rename one")
        distinct.append(f"{key} ({seen[key]})" if key and seen[key] > 1 else key)
    return distinct


def data_under(header: Record, records: Iterable[Record]) -> Iterator[Record]:
    """Leaves out empty rows, and the header where it comes again, as it does in files that were joined."""
    keys = header.keys
    for record in records:
        is_header = len(keys) > 1 and column_key("".join(record.cells[:1])) == keys[0] and record.keys == keys
        if record.line > header.line and record.filled and not is_header:
            yield record


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
