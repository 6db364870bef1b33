"""Values that JSON holds as text and that have many spellings, such as dates and URLs, as a rule compares them."""

import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, IPvAnyAddress, IPvAnyInterface, IPvAnyNetwork, TypeAdapter

from tierroute.steps.values.conversion import to_data
from tierroute.steps.values.shapes import Shape


@dataclass(frozen=True)
class Format:
    """One `format` of a JSON schema. `noun` and `example` are for error messages."""

    python_type: Any
    noun: str
    example: str

    def read(self, text: str) -> Any:
        """`None` if the text is no such value."""
        try:
            return _adapter(self.python_type).validate_python(text)
        except ValueError:
            return None

    def respelled(self, pattern: str) -> str:
        """As validation would spell it, which gives a URL its slash and drops its default port."""
        return pattern if (value := self.read(pattern)) is None else str(to_data(value))

    def other_patterns(self, pattern: str, text: str) -> Iterator[str]:
        """What else a pattern may stand for, beside this value."""
        yield self.respelled(pattern)

    def other_spellings(self, text: str) -> Iterator[str]:
        """How else the author of a pattern may have written this value."""
        value = self.read(text)
        if isinstance(value, datetime):
            yield text.replace("T", " ")
        elif isinstance(value, AnyUrl) and value.host:
            for host in (value.host, value.unicode_host() or value.host):
                yield self.respelled(text).replace(value.host, host.rstrip("."), 1)

    def means(self, operand: str, text: str, *, loosely: bool) -> bool:
        """Whether a rule's operand stands for this value."""
        wanted, value = self.read(operand), self.read(text)
        if wanted is None or value is None:
            return False
        if isinstance(value, datetime):
            return _is_at(value, wanted, whole_day=":" not in operand, loosely=loosely)
        if isinstance(value, time) and loosely and None in (value.tzinfo, wanted.tzinfo):
            return bool(value.replace(tzinfo=None) == wanted.replace(tzinfo=None))
        return bool(value == wanted)


class _HostedPath(Format):
    """A path on a machine whose working directory is not known, so that any folder on the way may be it."""

    def other_patterns(self, pattern: str, text: str) -> Iterator[str]:
        if pattern.startswith("/") and not text.startswith("/"):
            yield from (ending for ending in _endings(pattern) if ending.strip("*"))

    def other_spellings(self, text: str) -> Iterator[str]:
        if posixpath.normpath(text).startswith(("/", "~", "../")):
            yield from _endings(text)


def _endings(path: str) -> Iterator[str]:
    parts = posixpath.normpath(path).split("/")[-_MAX_FOLDERS:]
    return ("/".join(parts[start:]) for start in range(len(parts)))


_MAX_FOLDERS = 256
_URL = Format(AnyUrl, "a URL", "https://example.com/*")
_ID = Format(UUID, "a UUID", "123e4567-e89b-42d3-a456-426614174000")
_PATH = Format(PurePosixPath, "a path", "/srv/*")
_FORMATS = {
    "decimal": Format(Decimal, "a number", "400"),
    "date-time": Format(datetime, "a date and time", "2026-12-25 or 2026-12-25T10:00Z"),
    "date": Format(date, "a date", "2026-12-25"),
    "time": Format(time, "a time", "10:00"),
    "duration": Format(timedelta, "a duration", "PT90M"),
    **dict.fromkeys(["uri", "url"], _URL),
    **dict.fromkeys(["uuid", *(f"uuid{version}" for version in range(1, 9))], _ID),
    **dict.fromkeys(["path", "file-path", "directory-path"], _PATH),
    "hosted-path": _HostedPath(PurePosixPath, "a path", "docs/*"),
    **{
        f"ipv{version}{suffix}": Format(kind, noun, example)
        for suffix, kind, noun, example in [
            ("", IPvAnyAddress, "an IP address", "192.0.2.1"),
            ("address", IPvAnyAddress, "an IP address", "192.0.2.1"),
            ("network", IPvAnyNetwork, "an IP network", "192.0.2.0/24"),
            ("interface", IPvAnyInterface, "an IP interface", "192.0.2.1/24"),
        ]
        for version in ("4", "6", "any")
    },
}


def formats_of(shape: Shape) -> list[Format]:
    """One for each of its forms that has a known format."""
    return [_FORMATS[name] for form in shape.forms if (name := str(form.get("format"))) in _FORMATS]


@cache
def _adapter(python_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(python_type)


def _is_at(value: datetime, wanted: datetime, *, whole_day: bool, loosely: bool) -> bool:
    """Where the rule or the value names no time zone, the clock counts as it is written, and loosely also in UTC."""
    if value.tzinfo and wanted.tzinfo:
        return value == wanted
    if (value.tzinfo or wanted.tzinfo) and not (loosely or whole_day):
        return False
    return bool(_clocks(value, whole_day, loosely) & _clocks(wanted, whole_day, loosely))


def _clocks(moment: datetime, whole_day: bool, in_utc_too: bool) -> set[date]:
    readings = [moment, moment.astimezone(UTC)] if moment.tzinfo and in_utc_too else [moment]
    return {each.date() if whole_day else each.replace(tzinfo=None) for each in readings}
