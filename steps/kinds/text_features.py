"""Turns a text into TF-IDF features. Training and the running step share this code, so they cannot disagree.

How a text is split is part of the format of a model's file.
"""

import math
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise, repeat

PIECE, NEAR = "##", "~~"
"""Mark the terms that are no phrases. No phrase starts so, as each sign is a word of its own."""

_WORD = re.compile(r"\w+|[^\w\s]")
_PIECE_LENGTHS = (2, 3, 4, 5)
_STEM_CHARS, _REACH = 5, 5
_UNKNOWN = -1


def words_of(text: str, max_chars: int) -> list[str]:
    """Cut both before and after normalizing, which takes time and can lengthen a text."""
    normal = unicodedata.normalize("NFKC", ends_of(text, max_chars)).casefold()
    return _WORD.findall(ends_of(normal, max_chars).encode(errors="replace").decode())


def phrases_of(words: Sequence[str]) -> list[str]:
    return [*words, *map(" ".join, pairwise(words))]


def pieces_of(words: Sequence[str]) -> list[str]:
    """They see through typos and word endings, and serve scripts that have no spaces."""
    padded = [f" {word} " for word in words]
    return [PIECE + word[at : at + n] for word in padded for n in _PIECE_LENGTHS for at in range(len(word) - n + 1)]


def neighbours_of(words: Sequence[str]) -> list[str]:
    """The stems of two words that stand near each other, in either order. They see through rewording."""
    stems = [word[:_STEM_CHARS] for word in words]
    pairs = (pair for gap in range(1, _REACH + 1) for pair in zip(stems, stems[gap:], strict=False))
    return [f"{NEAR}{one} {other}" if one < other else f"{NEAR}{other} {one}" for one, other in pairs]


def ends_of(text: str, max_chars: int) -> str:
    """What a long message asks for is at its start or its end."""
    tail = max_chars // 4
    return text if len(text) <= max_chars else f"{text[: max_chars - tail - 1]} {text[len(text) - tail :]}"


class Vocabulary:
    """The terms that a model knows, each with its inverse document frequency."""

    def __init__(self, terms: Sequence[str], idf: Sequence[float], max_chars: int) -> None:
        self.terms, self.idf, self.max_chars = list(terms), list(idf), max_chars
        self._columns = {term: column for column, term in enumerate(terms)}
        self._idf = array("d", idf)  # In one block of memory, which is quicker to read at random.
        marks = {term[:2] for term in terms}
        self._splitters = [phrases_of, *[pieces_of] * (PIECE in marks), *[neighbours_of] * (NEAR in marks)]

    def features(self, text: str) -> tuple[list[int], list[float]]:
        """The columns of the known terms, and their values. Those of each kind of term have a length of 1."""
        words = words_of(text, self.max_chars)
        columns: list[int] = []
        values: list[float] = []
        for split in self._splitters:
            counts = Counter(map(self._columns.get, split(words), repeat(_UNKNOWN)))
            del counts[_UNKNOWN]
            weights = [self._idf[column] * (1 + math.log(n) if n > 1 else 1) for column, n in counts.items()]
            length = math.hypot(*weights)
            columns += counts
            values += [weight / length for weight in weights]
        return columns, values
