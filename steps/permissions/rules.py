"""One permission rule, such as `send_mail` or `issue_refund(amount>400, currency=USD)`, and the calls it matches.

A rule that restricts and a rule that allows err in opposite directions. The first matches if any reading of a value
does, and the second only if the value does as it stands.
"""

import operator
import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import cache
from itertools import chain
from typing import Any

from tierroute.steps.permissions.formats import Format, formats_of
from tierroute.steps.tools.arguments import (
    number_text,
    revealed,
)
from tierroute.steps.tools.tool import Tool
from tierroute.steps.values.conversion import to_data
from tierroute.steps.values.json_data import as_number, as_text
from tierroute.steps.values.shapes import Shape

ORDERINGS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

_PATH, _COMPARISON = r"[\w-]+(?:\.[\w-]+)*", r"<=|>=|!=|==|[<>=:]"
_RULE = re.compile(r"\s*(?P<tool>[\w*-]+)\s*(?:\((?P<conditions>.*)\))?\s*", re.DOTALL)
_CONDITION = re.compile(rf"""\s*({_PATH})\s*({_COMPARISON})\s*(?:"([^"]*)"|'([^']*)'|([^,"'=<>]+?))\s*(?:,|\Z)""")
_OTHER_SYNTAX = re.compile(r"[|;]|&&|\s(?:or|and)\s|^~(?!/)", re.IGNORECASE)
"""Taken as text, these would make a deny rule that never matches."""
_WORD = re.compile(r"""[^\s,;|&<>()"']+""")
_CLAUSE = re.compile(r"[^,;|&\r\n]+")
_SEPARATORS = (",", ";", "|", "&", "<", ">", "@", "\n", "\r", "`", "$(", "..")
"""With one of these, a value can go on to mean a second address, command or folder."""
_MOST_PLAIN_DIGITS = 100


class BadRule(ValueError):
    """A rule is malformed, or could never match."""


@dataclass(frozen=True)
class Condition:
    """A test of one argument, such as `amount>400`."""

    path: Sequence[str]
    comparison: str
    operand: str

    @property
    def means_null(self) -> bool:
        return self.operand == "None" or self.operand.casefold() == "null"

    @property
    def fits_a_number(self) -> bool:
        return self.operand == "*" or self.means_null or as_number(self.operand) is not None

    def holds(self, arguments: Any, shape: Shape, *, restricts: bool) -> bool | None:
        """`None` where it cannot be evaluated. Of a list, one item restricts, and it takes all to allow."""
        formats = () if self.comparison in ORDERINGS else formats_of(shape.along(self.path))
        verdicts = [self.holds_for(value, formats, restricts=restricts) for value in _values_at(arguments, self.path)]
        return _any(verdicts) if restricts else all(verdicts)

    def holds_for(self, value: Any, formats: Sequence[Format] = (), *, restricts: bool) -> bool | None:
        if isinstance(value, dict):
            return None
        if order := ORDERINGS.get(self.comparison):
            number = as_number(value)
            return None if number is None else order(number, as_number(self.operand))
        if self.comparison == "!=":
            return not self._equals(value, formats, loosely=not restricts)
        return self._equals(value, formats, loosely=restricts)

    def _equals(self, value: Any, formats: Sequence[Format], *, loosely: bool) -> bool:
        # As an id, 0100 is not 100. Text is surely a number only in the form that a `Decimal` is given in.
        is_number = (number := as_number(value)) is not None and (
            loosely or not isinstance(value, str) or value == number_text(number)
        )
        if is_number and number == as_number(self.operand):
            return True
        if value is None:
            return self.means_null
        text = as_text(value)
        if any(each.means(self.operand, text, loosely=loosely) for each in formats):
            return True
        if loosely:
            others = (other for each in formats for other in each.other_patterns(self.operand, text))
            patterns = {_folded(self.operand), *map(_folded, others)}
            readings = chain(
                _readings(text), (_folded(other) for each in formats for other in each.other_spellings(text))
            )
            return any(_fits(reading, pattern) for reading in readings for pattern in patterns)
        return _fits(text, self.operand) and all(text.count(mark) == self.operand.count(mark) for mark in _SEPARATORS)


@dataclass(frozen=True)
class Rule:
    """A tool's name or pattern, with any conditions on its arguments."""

    text: str
    tool: str
    conditions: Sequence[Condition]

    def names(self, tool: str) -> bool:
        return _fits(tool, self.tool) if "*" in self.tool else tool == self.tool

    def matches(self, tool: Tool[..., Any], arguments: dict[str, Any], *, restricts: bool) -> bool | None:
        """Whether all its conditions hold for validated arguments, or `None` if that cannot be evaluated."""
        if not self.names(tool.name):
            return False
        try:
            tested = {name: arguments[name] for each in self.conditions if (name := each.path[0]) in arguments}
            data = {name: revealed(value, _as_compared) for name, value in tested.items()}
            verdicts = [condition.holds(data, tool.takes, restricts=restricts) for condition in self.conditions]
        except (ArithmeticError, ValueError, RecursionError):
            return None
        return False if False in verdicts else None if None in verdicts else True


@cache
def parse_rule(text: str) -> Rule:
    if not (rule := _RULE.fullmatch(text)):
        if text.count("(") != text.count(")"):
            raise BadRule("its brackets do not close; in YAML, put a rule that has a comma in quotes")
        raise BadRule("a rule is a tool's name, with any conditions in brackets, as in issue_refund(amount>400)")
    return Rule(text, rule["tool"], () if rule["conditions"] is None else tuple(_conditions(rule["conditions"])))


def _conditions(text: str) -> Iterator[Condition]:
    while True:
        if not (found := _CONDITION.match(text)):
            problem = "a condition is an argument, one of = != : < <= > >=, and a value; commas go between conditions"
            raise BadRule(f"{problem}, and quotes around a value that has one of , = < >")
        path, comparison, *spellings = found.groups()
        operand = next(spelling for spelling in spellings if spelling is not None)
        if spellings[-1] and (slip := _OTHER_SYNTAX.search(operand)):
            problem = f"{slip[0].strip()!r} has no meaning in a rule, where only * is special"
            raise BadRule(f"{problem}; write one rule for each alternative, or put the value in quotes")
        if comparison in ORDERINGS and as_number(operand) is None:
            raise BadRule(f"{comparison} needs a plain number, not {operand!r}")
        yield Condition(tuple(path.split(".")), comparison, operand)
        if not (text := text[found.end() :]):
            return


def _as_compared(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    is_short = isinstance(value, Decimal) and value.is_finite() and abs(value.adjusted()) < _MOST_PLAIN_DIGITS
    return f"{value:f}" if is_short else to_data(value)


def _values_at(data: Any, path: Sequence[str]) -> Iterator[Any]:
    """Where the path leads nowhere, the value is an empty object, which no condition can be evaluated on."""
    if isinstance(data, list):
        for item in data:
            yield from _values_at(item, path)
    elif not path or data is None:
        yield data
    else:
        yield from _values_at(data.get(path[0], {}) if isinstance(data, dict) else {}, path[1:])


def _any(verdicts: list[bool | None]) -> bool | None:
    return True if True in verdicts else None if None in verdicts else False


def _fits(text: str, pattern: str) -> bool:
    """Only `*` is special."""
    return fnmatchcase(text, re.sub(r"[\[?]", r"[\g<0>]", pattern))


def _folded(text: str) -> str:
    visible = (char for char in unicodedata.normalize("NFKC", text) if unicodedata.category(char) != "Cf")
    return "".join(visible).casefold().strip()


def _readings(text: str) -> Iterator[str]:
    """The text in any letter case, and each clause and word of it, as it stands and as a path or a host is read."""
    folded = _folded(text)
    phrases = (" ".join(phrase.split()) for phrase in (folded, *_CLAUSE.findall(folded)))
    for part in (folded, *phrases, *_WORD.findall(folded)):
        yield from (part, part.rstrip("."), posixpath.normpath(re.sub("/+", "/", part)))
