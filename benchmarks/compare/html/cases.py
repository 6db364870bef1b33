"""Picks the cases that the page shows in full."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from tierroute.benchmarks.cases.case import Case, said_before
from tierroute.benchmarks.compare.html.words import fields
from tierroute.benchmarks.compare.results.report import ComparisonReport
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.pages.formatting import clip

_MOST_CASES = 100
_MOST_CHARACTERS = 400_000
_LONGEST_TEXT = 6_000


@dataclass(frozen=True)
class ShownTrial:
    """One trial of a design, which got `right` of its `scored` repeats of the case right."""

    design: str
    trial: Trial
    output: str
    timeline: str
    right: int
    scored: int


@dataclass(frozen=True)
class ShownCase:
    """A case as the page shows it, with the trials that differ on it."""

    case: Case
    before: str
    text: str
    expected: str
    sides: list[ShownTrial]

    @property
    def size(self) -> int:
        texts = len(self.before) + len(self.text) + len(self.expected)
        return texts + sum(len(side.output) + len(side.timeline) for side in self.sides)


@dataclass(frozen=True)
class CaseListing:
    """The cases that are `shown`, out of the `total` that qualify."""

    total: int
    shown: list[ShownCase]


def listing(comparison: ComparisonReport) -> CaseListing:
    """The cases on which a design and the baseline differ or, if there is one design, those that it got wrong."""
    ids = _ids(comparison)
    positions = {case.id: index for index, case in enumerate(comparison.labelled)}
    shown, characters_left = [], _MOST_CHARACTERS
    for position in (positions[case_id] for case_id in ids[:_MOST_CASES]):
        if characters_left <= 0:
            break
        shown.append(_shown(comparison, position))
        characters_left -= shown[-1].size
    return CaseListing(len(ids), sorted(shown, key=lambda each: positions[each.case.id]))


def _ids(comparison: ComparisonReport) -> list[str]:
    """Each design's losses and wins take turns, so that a list that is cut short still has some of each."""
    kinds = [ids for each in comparison.comparisons for ids in (each.worse_on, each.better_on)]
    kinds = kinds or [[each.case for each in comparison.trials[comparison.designs[0].name] if each.outcome == "wrong"]]
    return [case_id for case_id in dict.fromkeys(chain(*zip_longest(*kinds))) if case_id is not None]


def _shown(comparison: ComparisonReport, position: int) -> ShownCase:
    case, repeats = comparison.labelled[position], comparison.repeats
    trials = {name: each[position * repeats : (position + 1) * repeats] for name, each in comparison.trials.items()}
    lost = [each.design for each in comparison.comparisons if case.id in each.worse_on]
    won = [each.design for each in comparison.comparisons if case.id in each.better_on]
    wanted = {comparison.designs[0].name: "correct" if lost else "wrong"}
    wanted |= dict.fromkeys(lost, "wrong") | dict.fromkeys(won, "correct")
    sides = [_side(name, trials[name], outcome) for name, outcome in wanted.items()]
    expected = clip(fields(dict(case.expected)), _LONGEST_TEXT) if case.expected else ""
    before = "\n".join(f"{role}: {text}" for role, text in said_before(case))
    return ShownCase(case, clip(before, _LONGEST_TEXT), clip(case.text, _LONGEST_TEXT), expected, sides)


def _side(design: str, repeats: Sequence[Trial], outcome: str) -> ShownTrial:
    """Shows a repeat with the `outcome` that makes the difference."""
    trial = next(each for each in repeats if each.outcome == outcome)
    return ShownTrial(
        design=design,
        trial=trial,
        output=clip(fields(trial.output) if trial.subtype == "success" else trial.reason or "", _LONGEST_TEXT),
        timeline=clip(trial.timeline, _LONGEST_TEXT),
        right=sum(each.outcome == "correct" for each in repeats),
        scored=sum(each.outcome != "dropped" for each in repeats),
    )
