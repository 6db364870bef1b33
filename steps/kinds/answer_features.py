"""Turns a model's answer into features. Training and the running step share this code, so they cannot disagree.

How an answer is split and hashed is part of the format of a model's file.
"""

import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tierroute.steps.kinds.text_features import phrases_of, words_of
from tierroute.steps.values.json_data import as_text

if TYPE_CHECKING:
    from numpy.typing import NDArray

TermKind = Literal["output", "shape", "text"]
NumberKind = Literal["output_length", "text_length", "score", "agreement"]

BITS = 18
"""Terms are hashed to this many bits. An answer has thousands, and a vocabulary would take far longer."""
_LONGEST_GRAM = 5
_ROLL, _SPREAD = 0x100000001B3, 0x9E3779B97F4A7C15
_LETTERS, _DIGITS = re.compile(r"[^\W\d]+"), re.compile(r"\d+")


class Answer(NamedTuple):
    """What is known of an answer before anyone knows whether it is right. `text` is that of the message."""

    output: str = ""
    text: str = ""
    score: float = math.nan
    agreement: float = math.nan


def output_text(output: Any) -> str:
    """Text as it is. Of JSON, the values, so that spacing, escapes and the order of keys make no difference."""
    with suppress(ValueError, RecursionError):
        is_json = isinstance(output, str) and output.lstrip().startswith(("{", "["))
        return "\n".join(_values(json.loads(output) if is_json else output))
    return as_text(output)


def _values(data: Any) -> Iterator[str]:
    if isinstance(data, dict | list):
        for value in (data[key] for key in sorted(data)) if isinstance(data, dict) else data:
            yield from _values(value)
    else:  # A field of type float turns a model's 1 into 1.0.
        yield as_text(int(data) if isinstance(data, float) and data.is_integer() else data).replace("\r\n", "\n")


def terms_of(answer: Answer, kind: TermKind, max_chars: int) -> "tuple[NDArray[Any], NDArray[Any]]":
    """The hashes of the terms that occur, in order, and a weight for how often each does."""
    import numpy as np

    if kind == "text":
        phrases = phrases_of(words_of(answer.text, max_chars))
        hashes = np.array([zlib.crc32(phrase.encode()) >> (32 - BITS) for phrase in phrases], dtype=np.int32)
    else:
        ends = _ends(answer.output, max_chars)
        hashes = _grams(ends.casefold() if kind == "output" else _DIGITS.sub("0", _LETTERS.sub("a", ends)))
    found, counts = np.unique(hashes, return_counts=True)
    return found, 1 + np.log(counts)


def _ends(text: str, max_chars: int) -> str:
    """How an answer ends says as much as how it starts. The marks let a term tell either from the middle."""
    half = max_chars // 2
    return f"\x02{text}\x03" if len(text) <= max_chars else f"\x02{text[:half]} {text[-half:]}\x03"


def _grams(text: str) -> "NDArray[Any]":
    """The hash of each run of two to five characters."""
    import numpy as np

    codes = np.frombuffer(text.encode("utf-32-le", "replace"), "<u4").astype(np.uint64)
    rolling, found = codes, []
    for length in range(2, _LONGEST_GRAM + 1):
        rolling = rolling[:-1] * np.uint64(_ROLL) + codes[length - 1 :]
        found.append((rolling * np.uint64(_SPREAD)) >> np.uint64(64 - BITS))
    return np.concatenate(found).astype(np.int32)


NUMBERS: dict[NumberKind, Callable[[Answer], float]] = {
    "output_length": lambda answer: math.log1p(len(answer.output)),
    "text_length": lambda answer: math.log1p(len(answer.text)),
    "score": lambda answer: answer.score,
    "agreement": lambda answer: answer.agreement,
}
