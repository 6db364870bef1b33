"""What each column of a case file means, and the case that a row makes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.cells import expected_fields, is_empty, list_of_replies, text_of, yes_or_no
from tierroute.benchmarks.cases.conversations import Conversation, conversation_in
from tierroute.benchmarks.cases.warnings import GroupedWarnings
from tierroute.router.readers.tables.header import column_key, missing_column
from tierroute.schemas.errors import InputError
from tierroute.schemas.spec import suggest

_ROLES = ("id", "text", "messages", "group", "replies", "must_pass", "expected", "labelled_by")
_REPLY = re.compile(r"reply(?:[. _]?(\d{1,6}))?")
_REPEATED = re.compile(r"(.*) \(\d+\)")
"""How `read_rows` names the second column of one name."""


class Source(NamedTuple):
    """The cells of one case. `where` is the `place` with its file. An email brings its own `text`."""

    where: str
    place: str
    cells: Mapping[str, Any]
    email: Path | None = None
    text: str = ""
    id: str = ""


class CaseColumns:
    """The columns of one case file, by role, which turn a row into a case.

    A role is what a column is for, such as `text` or `expected.action`. A column has the role that it is named.
    """

    def __init__(self, columns: Mapping[str, str], warnings: GroupedWarnings) -> None:
        self._mapped = {_mapped_role(role, column): column_key(column) for role, column in columns.items()}
        self._warnings = warnings
        self._roles: dict[str, list[str]] = {}
        self._groups: dict[str, str] = {}
        self._passed_over: set[str] = set()

    def column(self, role: str) -> str:
        return self._mapped.get(role, role)

    def is_named(self, role: str) -> bool:
        return role in self._mapped

    def is_label(self, column: str) -> bool:
        return any(role.startswith("expected") for role in self._roles_of(column))

    def unused(self) -> list[str]:
        return [column for column, roles in self._roles.items() if not roles or column in self._passed_over]

    def require_mapped(self, where: str) -> None:
        """Only at the end, since a line of JSON may leave out what it has no value for."""
        if not {*self._mapped.values()} <= {*self._roles}:
            raise missing_column([*self._roles], [*self._mapped.values()], where)

    def case(self, source: Source, number: int) -> Case | None:
        """`None` for a row with no text and no label, such as a note under the table."""
        values, where = self._values(source), source.where
        expected = expected_fields(
            {role: value for role, value in values.items() if role.startswith("expected")}, where
        )
        said, replies = self._said(source, values), _replies(values, where)
        must_pass = yes_or_no(values.get("must_pass"), where)
        if said is None and (expected or replies or must_pass):
            raise self._no_text(source, "replies" if replies and not expected else "labels")
        if said is None:
            self._warnings.add("Left out, with no text and no label", source.place)
            return None
        case_id = text_of(values.get("id")) or source.id or str(number)
        group = self._group(values.get("group"))
        text, message, earlier, history = said
        return Case(
            case_id,
            text,
            expected,
            replies,
            group,
            must_pass,
            message,
            earlier=earlier,
            history=history,
            labelled_by=text_of(values.get("labelled_by")) or None,
            source=where,
        )

    def _said(self, source: Source, values: Mapping[str, Any]) -> Conversation | None:
        text = source.text or text_of(values.get("text"))
        if "messages" not in values:
            return Conversation(text, source.email) if text else None
        if text:
            raise InputError(f"{source.where} has both a text and messages; keep one")
        warnings: dict[str, None] = {}
        conversation = conversation_in(values["messages"], source.where, warnings.setdefault)
        for warning in warnings:
            self._warnings.add(warning, source.place)
        return conversation

    def _no_text(self, source: Source, has: str) -> InputError:
        column = self.column("text" if self.column("text") in source.cells else "messages")
        remedy = "fill it in, or delete the row"
        if column != "messages" and not is_empty(source.cells.get("messages")):
            remedy = "to read `messages` beside it, name that column, as with --messages-column messages"
        return InputError(f"{source.where} has {has} and no text in the column {column!r}; {remedy}")

    def _group(self, value: Any) -> str | None:
        """In its first spelling, since a group that is split in two would overstate the evidence."""
        name = text_of(value)
        return self._groups.setdefault(column_key(name), name) or None

    def _values(self, source: Source) -> dict[str, Any]:
        """By role, without the empty ones."""
        values: dict[str, Any] = {}
        for column, value in source.cells.items():
            if column not in self._roles:
                self._roles[column] = self._roles_of(column)
            if self._roles[column] == ["messages"] and not self._takes_messages(source):
                self._passed_over.add(column)
                continue
            for role in () if is_empty(value) else self._roles[column]:
                if values.setdefault(role, value) != value:
                    raise InputError(f"{source.where}: two columns give {role!r}, and they differ; rename one")
        return values

    def _takes_messages(self, source: Source) -> bool:
        """Beside a text, a column of that name may be anything, such as a count."""
        return self.is_named("messages") or not (source.email or self.column("text") in source.cells)

    def _roles_of(self, column: str) -> list[str]:
        if mapped := [role for role, name in self._mapped.items() if name == column]:
            return mapped
        if repeated := _REPEATED.fullmatch(column):
            return self._roles_of(repeated[1])
        role = _role_named(column)
        if role is None or role in self._mapped or (role.startswith("reply") and "replies" in self._mapped):
            return []
        return [role]


def _role_named(name: str) -> str | None:
    if field := re.fullmatch(r"expected ?\. ?(.+)", name):
        return f"expected.{field[1]}"
    if reply := _REPLY.fullmatch(name):
        return f"reply.{int(reply[1] or 0)}"
    role = re.sub(r"^must[ -]?pass$", "must_pass", name)
    return role if role in _ROLES else None


def _mapped_role(name: str, column: str) -> str:
    if (role := _role_named(column_key(str(name)))) is None:
        raise InputError(f"columns: a case has no {name!r}; {suggest(name, [*_ROLES, 'expected.FIELD'])}")
    if not isinstance(column, str) or not column.strip():
        raise InputError(f"columns: {name!r} needs the name of a column, not {column!r}")
    return role


def _replies(values: Mapping[str, Any], where: str) -> tuple[str, ...]:
    numbered = {int(role.removeprefix("reply.")): value for role, value in values.items() if role.startswith("reply.")}
    if not numbered:
        return list_of_replies(values.get("replies", []), where)
    if "replies" in values:
        raise InputError(f"{where} has both `replies` and `reply`; keep one, so that their order is clear")
    numbers = sorted(numbered)
    # `reply` may stand for `reply.1`, or come before it.
    gaps = (number for number in numbers if number > 1 and number - 1 not in numbered)
    if late := next((number for number in gaps if not (number == 2 and 0 in numbered)), None):
        raise InputError(f"{where} has reply.{late} and no reply.{late - 1}; replies are given in order, with no gaps")
    return tuple(reply for number in numbers for reply in list_of_replies([numbered[number]], where))
