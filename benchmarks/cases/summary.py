"""What to know about cases before paying to run them: the balance of their labels, and their duplicates."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tierroute.benchmarks.cases.case import Case, said_before
from tierroute.benchmarks.cases.matching import label
from tierroute.router.readers.tables.header import column_key


class Duplicates(NamedTuple):
    """Cases with the same messages and replies, and the fields of which they expect different values."""

    ids: list[str]
    conflicts: list[str]


def label_counts(cases: Iterable[Case]) -> dict[str, dict[str, int]]:
    """For each field, the cases by value as it is scored, the commonest first."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in cases:
        for field, value in case.expected.items():
            counts[field][label(value)] += 1
    return {field: dict(counts[field].most_common()) for field in sorted(counts)}


def duplicates(cases: Sequence[Case]) -> list[Duplicates]:
    """Letter case and spacing make no difference."""
    alike: defaultdict[object, list[Case]] = defaultdict(list)
    for case in cases:
        before = tuple((role, column_key(text)) for role, text in said_before(case))
        alike[before, tuple(map(column_key, (case.text, *case.replies)))].append(case)
    return [
        Duplicates([case.id for case in same], [field for field, seen in label_counts(same).items() if len(seen) > 1])
        for same in alike.values()
        if len(same) > 1
    ]
