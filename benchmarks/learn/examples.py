"""Reads the labelled messages that a classifier is trained and tested on."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tierroute.benchmarks.cases.cells import expected_fields, is_empty, text_of
from tierroute.benchmarks.cases.warnings import GroupedWarnings, some_of
from tierroute.router.readers.tables.header import column_key, missing_column
from tierroute.router.readers.tables.rows import is_json_lines, read_rows
from tierroute.schemas.errors import InputError
from tierroute.schemas.spec import suggest
from tierroute.steps.values.conversion import Unconvertible, to_data

Examples = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_ROLES = ("text", "label", "group", "split")
_FOR_TRAINING = ("train", "training", "dev", "val", "valid", "validation", "calibration")
_FOR_TESTING = ("test", "testing")
_WHOLE_AS_FLOAT = re.compile(r"(-?\d+)\.0")
"""pandas writes whole numbers as 3.0 once their column has a gap."""


class Example(NamedTuple):
    """One labelled message. `is_test` is `None` where no split is given."""

    text: str
    label: str
    group: str | None
    is_test: bool | None
    labelled_by: str | None = None

    @property
    def wording(self) -> str:
        """What copies of one message have in common."""
        return column_key(self.text)

    @property
    def unit(self) -> str:
        """Copies of one message are no more independent than the messages of one group."""
        return f"text {self.wording}" if self.group is None else f"group {self.group}"


class ExampleReader:
    """Reads the training examples and the test examples of one classifier.

    One reader spells each label in one way, which is the commonest among the training rows.
    """

    def __init__(self, columns: Mapping[str, str], warnings: GroupedWarnings) -> None:
        for role, name in columns.items():
            if role not in _ROLES:
                raise InputError(f"columns: an example has no {role!r}; {suggest(role, _ROLES)}")
            if not isinstance(name, str) or not name.strip():
                raise InputError(f"columns: {role!r} needs the name of a column, not {name!r}")
        self._columns = {role: column_key(columns.get(role, role)) for role in _ROLES}
        self._named = [*map(column_key, columns.values())]
        self._warnings = warnings
        self._spellings: dict[str, str] = {}

    def training(self, source: Examples) -> tuple[list[Example], list[Example]]:
        """Those to learn from, and those that its `split` column keeps for a test."""
        examples = self._read(source, "train", self._named)
        return [each for each in examples if not each.is_test], [each for each in examples if each.is_test]

    def test(self, source: Examples) -> list[Example]:
        """If some of its rows are marked as a test, the rows for training are passed over."""
        examples = self._read(source, "test", [])
        is_split = any(each.is_test for each in examples)
        return [each for each in examples if not (is_split and each.is_test is False)]

    def _read(self, source: Examples, what: str, named: list[str]) -> list[Example]:
        name = str(source) if isinstance(source, str | os.PathLike) else what
        found, seen, has_gap = [], dict[str, Any](), False
        for where, cells in self._rows(source, name):
            cells = self._with_label(cells, where)
            seen |= cells
            has_gap |= is_empty(_plain(cells.get(self._columns["label"]), where))
            if example := self._example(cells, where):
                found.append((example, where))
        wanted = [self._columns["text"], self._columns["label"], *named]
        if seen and not {*wanted} <= {*seen}:
            raise missing_column([*seen], wanted, name)
        if not found:
            raise InputError(f"there are no labelled messages in {name}")
        if has_gap and all(_WHOLE_AS_FLOAT.fullmatch(each.label) for each, _ in found):
            found = [(each._replace(label=_key(each.label)), where) for each, where in found]
        # Test rows come last, so that they do not even decide how a label is spelled.
        uses = Counter((bool(each.is_test), each.label) for each, _ in found)
        for _, label in sorted(uses, key=lambda use: (use[0], -uses[use], use[1])):
            self._spellings.setdefault(_key(label), label)
        return [self._respelled(*each) for each in found]

    def _rows(self, source: Examples, name: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
        if isinstance(source, str | os.PathLike):
            path, required = Path(source), [self._columns["text"], self._columns["label"]]
            for row in read_rows(path, required=required, or_else="expected" if is_json_lines(path) else None):
                yield f"{name}, line {row.line}", row.cells
            return
        if hasattr(source, "columns"):  # Looping over a data frame gives its columns.
            raise InputError(f"{name} is a data frame; give its rows, as with pandas' .to_dict('records')")
        for index, cells in enumerate(source):
            if not isinstance(cells, Mapping):
                raise InputError(f"{name}[{index}] is {cells!r:.40}; give a mapping with a text and a label")
            yield f"{name}[{index}]", {column_key(str(key)): value for key, value in cells.items()}

    def _with_label(self, cells: Mapping[str, Any], where: str) -> Mapping[str, Any]:
        """A case has no label column. Its `expected` serves: its only field, or one named as `expected.FIELD`."""
        if (column := self._columns["label"]) in cells or "expected" not in cells:
            return cells
        fields = expected_fields({"expected": cells["expected"]}, where)
        if column == "label" and "label" not in fields and len(fields) > 1:
            remedy = f"name the one to learn, as with --label-column expected.{next(iter(fields))}"
            raise InputError(f"{where} expects several fields, {some_of([*fields])}; {remedy}")
        label = fields.get("label", next(iter(fields.values()), None))
        named = {f"expected.{path}": value for path, value in fields.items()}
        return {"label": label, **named, **cells}

    def _example(self, cells: Mapping[str, Any], where: str) -> Example | None:
        text, label, group, split = (_plain(cells.get(self._columns[role]), where) for role in _ROLES)
        if is_empty(text) or is_empty(label):
            self._warnings.add(f"Left out, with no {'text' if is_empty(text) else 'label'}", where)
            return None
        labelled_by = text_of(cells.get("labelled_by")) or None
        if labelled_by and cells.get("replies"):
            self._warnings.add("Left out, as the label also rests on replies to questions", where)
            return None
        name = None if is_empty(group) else _key(text_of(group))
        return Example(text_of(text), _label(label, where), name, _is_test(split, where), labelled_by)

    def _respelled(self, example: Example, where: str) -> Example:
        spelling = self._spellings[_key(example.label)]
        if spelling != example.label:
            self._warnings.add("Labels that were merged with one spelled almost alike", f"{example.label!r} ({where})")
        return example._replace(label=spelling)


def _plain(cell: Any, where: str) -> Any:
    """Rows from Python can hold an enum, a UUID, a number of NumPy's or a gap of pandas'."""
    try:
        return cell if isinstance(cell, float) else to_data(cell, takes_repr=False)
    except Unconvertible as error:
        raise InputError(f"{where}: {error}") from None


def _key(name: str) -> str:
    """What the spellings of one label, or of one group, have in common."""
    whole = _WHOLE_AS_FLOAT.fullmatch(name)
    return whole[1] if whole else column_key(name)


def _label(value: Any, where: str) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{where}: the label is {value!r:.40}; a message has one label, such as refund")
    expected_fields({"label": value}, where)  # Refuses the error of a formula.
    return text_of(int(value) if isinstance(value, float) and value.is_integer() else value)


def _is_test(split: Any, where: str) -> bool | None:
    if is_empty(split):
        return None
    if (word := text_of(split).casefold()) not in (*_FOR_TRAINING, *_FOR_TESTING):
        raise InputError(f"{where}: the split is {split!r:.40}; write train or test, or rename that column")
    return word in _FOR_TESTING
