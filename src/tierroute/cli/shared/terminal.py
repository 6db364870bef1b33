"""Output for people and for programs. Text from customers, tools and models never reaches a terminal as codes."""

import json
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import UTC, datetime
from typing import Any, TextIO, cast

import click

SIMULATED = "SIMULATED: a stand-in answered, not Claude. This shows the routing, and says nothing of Claude's quality."
WIDTH = 100

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")

# Control codes but newline and tab, the other line breaks, and the marks that reorder text.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    escaped = UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    encoding = sys.stdout.encoding or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def one_line(text: str) -> str:
    """For text within a line, which must not be able to start another."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def moment(at: datetime) -> str:
    return f"{at.astimezone(UTC):%Y-%m-%d %H:%M:%S}"


@contextmanager
def _while_read(stream: TextIO) -> Iterator[None]:
    """A reader that leaves, as `head` does, must not cost a command its files or its exit code."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Aside:
    """Stderr, for code that must not fail because nobody reads what it prints."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with _while_read(self._stream):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with _while_read(self._stream):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def prints_aside() -> Iterator[None]:
    """Around the user's code, whose prints must not spoil --json."""
    aside = cast(TextIO, _Aside(sys.stderr))
    with redirect_stdout(aside), redirect_stderr(aside):
        yield


def say(text: str = "", *, err: bool = False, **style: Any) -> None:
    with _while_read(sys.stderr if err else sys.stdout):
        click.secho(printable(text), err=err, **style)


def say_aside(text: str) -> None:
    """One line on stderr, where it cannot spoil --json."""
    say(one_line(text), err=True)


def say_paragraph(text: str, *, indent: str = "", fg: str | None = None, bold: bool = False) -> None:
    say(textwrap.fill(one_line(text), WIDTH, initial_indent=indent, subsequent_indent=indent * 2), fg=fg, bold=bold)


def say_simulated() -> None:
    say(SIMULATED + "\n", fg="yellow")


def say_json(data: Any) -> None:
    say_chunks([json.dumps(data, indent=2), "\n"])


def say_chunks(chunks: Iterable[str]) -> None:
    """For a program to read, so they go as they are."""
    with _while_read(sys.stdout):
        sys.stdout.writelines(chunks)
        sys.stdout.flush()


def say_field(label: str, text: str, *, wrap: bool = True) -> None:
    """An indented label, with its text beside it. What is to be copied must not `wrap`."""
    head = f"  {label:<9} "
    if not wrap:
        say(head + one_line(text))
        return
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 60), 120) - len(head)
    lines = [part for line in printable(text).splitlines() for part in textwrap.wrap(line, width) or [""]]
    say(head + f"\n{' ' * len(head)}".join(lines))


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, align: str) -> None:
    """`align` has a `<` or a `>` for each column."""
    table = [header, *([one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = (f"{cell:{side}{width}}" for cell, side, width in zip(row, align, widths, strict=True))
        say("  " + "  ".join(cells).rstrip(), dim=row is header)
