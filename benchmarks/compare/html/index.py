"""What the page's script filters by, for every case at once. It holds no messages, so it loads quickly."""

from collections.abc import Iterator, Sequence
from typing import Any

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.html import kinds, words
from tierroute.benchmarks.compare.html.links import cell, key, route
from tierroute.benchmarks.compare.html.records import Entry
from tierroute.benchmarks.compare.results.figures import confusion_cells
from tierroute.benchmarks.compare.results.report import ComparisonReport
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.pages.charts import colour

Tag = tuple[str, str]
"""A filter's name and a value of it, such as `("kind", "wrong")`."""


def index_of(comparison: ComparisonReport, entries: Sequence[Entry]) -> dict[str, Any]:
    """Most trials have the same tags as many others, so each has only the number of its set of tags."""
    tags: dict[Tag, int] = {}
    sets: dict[tuple[int, ...], int] = {}
    trials = []
    for found in _tags_by_trial(comparison, entries):
        numbers = tuple(tags.setdefault(tag, len(tags)) for tag in found)
        trials.append(sets.setdefault(numbers, len(sets)))
    used_kinds = sorted({"mistake", *(value for name, value in tags if name == "kind")})
    return {
        "ids": [key(entry.case.id) for entry in entries],
        "designs": [{"key": key(name), "name": name, "colour": colour(n)} for n, name in enumerate(comparison.trials)],
        "repeats": comparison.repeats,
        "tags": [(name, key(value)) for name, value in tags],
        "sets": list(sets),
        "trials": trials,
        "kinds": [(key(kind), kinds.title(kind)) for kind in sorted(used_kinds, key=kinds.rank)],
        "routes": [(key(value), words.route_title(value)) for name, value in tags if name == "route"],
    }


def _tags_by_trial(comparison: ComparisonReport, entries: Sequence[Entry]) -> Iterator[list[Tag]]:
    """By case, then by design, then by repeat."""
    leads = {(each.design, case): "better" for each in comparison.comparisons for case in each.better_on}
    leads |= {(each.design, case): "worse" for each in comparison.comparisons for case in each.worse_on}
    for case, by_design, _ in entries:
        of_case = list(kinds.kinds_of_case(by_design))
        for design, trials in zip(comparison.trials, by_design, strict=True):
            lead = [leads[design, case.id]] if (design, case.id) in leads else []
            for trial in trials:
                found = [*of_case, *lead, *kinds.kinds_of_trial(trial, case, comparison.escalation)]
                yield [*(("kind", kind) for kind in found), *_routes(trial), *_cells(trial, case)]


def _routes(trial: Trial) -> Iterator[Tag]:
    yield "route", route("models", trial.cost_by_model)
    yield "route", route("steps", trial.path)
    yield from (("route", route("reached", [model])) for model in trial.cost_by_model)


def _cells(trial: Trial, case: Case) -> Iterator[Tag]:
    for path, expected, given in confusion_cells(trial, case) if trial.outcome != "dropped" else ():
        yield from (("expected", cell(path, expected)), ("given", cell(path, given)))
