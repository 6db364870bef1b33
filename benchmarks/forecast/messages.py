"""Measures the messages of a forecast. Only their sizes are kept, so a file of any length fits in memory."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from pathlib import Path

from tierroute.benchmarks.forecast.tokens import TokenCounter
from tierroute.router.readers.messages import blocks_of
from tierroute.router.readers.tables.rows import is_table, read_rows
from tierroute.schemas.errors import InputError
from tierroute.schemas.messages import Message
from tierroute.steps.values.json_data import texts_of

Messages = str | os.PathLike[str] | Iterable[Message]

_MESSAGE_FILES = (".eml", ".txt")
_EXAMPLES_SHOWN = 3

_EMPTY = "Left out, as they have no text"
_OTHER_FILES = "Left out, as only the .eml and .txt files of the folder itself are read"
_ATTACHMENTS = "Counted without their images and documents, which cost more"


class MessageSizes:
    """How many messages have each size, in tiktoken's tokens."""

    def __init__(self, messages: Messages, column: str | None, counter: TokenCounter) -> None:
        self.counts: Counter[int] = Counter()
        self._remarks: Counter[str] = Counter()
        self._examples: dict[str, list[str]] = {}
        is_path = isinstance(messages, str | os.PathLike)
        for place, message in self._places(messages, column):
            self._add(place, message, counter)
        if not self.counts:
            source = f" in {messages}" if is_path else ""
            raise InputError(" ".join([f"there are no messages{source}.", *self.warnings()]))

    def percentile(self, percent: int) -> int:
        """By nearest rank, so it is the size of a real message."""
        sizes, total = iter(sorted(self.counts)), self.counts.total()
        size = seen = 0
        while seen * 100 < total * percent:
            size = next(sizes)
            seen += self.counts[size]
        return size

    def changed(self, size_of: Callable[[int], int]) -> "MessageSizes":
        """As many messages, of other sizes."""
        other = copy(self)
        other.counts = Counter()
        for size, count in self.counts.items():
            other.counts[size_of(size)] += count
        return other

    def warnings(self) -> Iterator[str]:
        for remark, count in self._remarks.items():
            more = f" and {count - _EXAMPLES_SHOWN:,} more" if count > _EXAMPLES_SHOWN else ""
            yield f"{remark}: {', '.join(self._examples[remark])}{more}."

    def _places(self, messages: Messages, column: str | None) -> Iterable[tuple[str, Message]]:
        if not isinstance(messages, str | os.PathLike):
            return ((f"message {number}", message) for number, message in enumerate(messages, 1))
        path = Path(messages)
        if os.path.isdir(path):  # noqa: PTH112 (Path raises on a long text)
            return self._files_in(path)
        if column is not None or is_table(path):
            name = "text" if column is None else column
            return ((f"line {row.line}", row.text(name)) for row in read_rows(path, required=[name]))
        return [(path.name, path)]

    def _files_in(self, folder: Path) -> Iterator[tuple[str, Path]]:
        try:
            paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except OSError as error:
            raise InputError(f"cannot read {folder}: {error.strerror}") from None
        for path in paths:
            if path.suffix.lower() in _MESSAGE_FILES and not path.is_dir():
                yield path.name, path
            else:
                self._remark(_OTHER_FILES, path.name)

    def _add(self, place: str, message: Message, counter: TokenCounter) -> None:
        if _is_blank(message):
            self._remark(_EMPTY, place)
            return
        blocks = blocks_of(message, f"input at {place}")
        texts = texts_of(blocks)
        if len(texts) < len(blocks):
            self._remark(_ATTACHMENTS, place)
        self.counts[sum(map(counter.text, texts))] += 1

    def _remark(self, remark: str, place: str) -> None:
        self._remarks[remark] += 1
        if self._remarks[remark] <= _EXAMPLES_SHOWN:
            self._examples.setdefault(remark, []).append(place)


def _is_blank(message: Message) -> bool:
    if isinstance(message, Path):
        return os.path.isfile(message) and message.stat().st_size == 0  # noqa: PTH113 (Path raises on a long text)
    return isinstance(message, str) and not message.strip()
