"""Packs every case into the page: an index, and compressed blocks that the script opens only when it needs them."""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tierroute.benchmarks.compare.html.index import index_of
from tierroute.benchmarks.compare.html.kinds import kinds_of_case
from tierroute.benchmarks.compare.html.records import Entry, record_of
from tierroute.benchmarks.compare.results.report import ComparisonReport

_CASES_IN_BLOCK = 32
_SHOWN_WITHOUT_SCRIPT = 50


@dataclass(frozen=True)
class CaseListing:
    """The cases of a page.

    Attributes:
        mistakes: How many a design got wrong or left out. `first` has the records of the first few.
        kinds: How many are of each kind that the designs together make.
    """

    mistakes: int
    kinds: Counter[str]
    first: list[dict[str, Any]]
    index: str
    blocks: Iterator[str]


def listing(comparison: ComparisonReport) -> CaseListing:
    """Mistakes come first, so that they can be read while a browser is still loading the rest."""
    entries = sorted(_entries(comparison), key=lambda entry: not entry.has_mistake)
    mistakes = sum(entry.has_mistake for entry in entries)
    blocks = (entries[start : start + _CASES_IN_BLOCK] for start in range(0, len(entries), _CASES_IN_BLOCK))
    return CaseListing(
        mistakes=mistakes,
        kinds=Counter(kind for entry in entries for kind in kinds_of_case(entry.trials)),
        first=[record_of(entry) for entry in entries[: min(mistakes, _SHOWN_WITHOUT_SCRIPT)]],
        index=_packed(index_of(comparison, entries) | {"casesInBlock": _CASES_IN_BLOCK}),
        blocks=(_packed([record_of(entry) for entry in block]) for block in blocks),
    )


def _entries(comparison: ComparisonReport) -> Iterator[Entry]:
    repeats, references = comparison.repeats, comparison.judge.references if comparison.judge else {}
    for position, case in enumerate(comparison.labelled):
        own = slice(position * repeats, (position + 1) * repeats)
        yield Entry(case, [trials[own] for trials in comparison.trials.values()], references.get(case.id))


def _packed(data: Any) -> str:
    """In base64 nothing that a user wrote can end the element that holds it."""
    return base64.b64encode(zlib.compress(json.dumps(data, separators=(",", ":")).encode())).decode()
