"""The kinds of mistake, and of other outcome, by which the page's cases are filtered."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.matching import matches, value_at
from tierroute.benchmarks.compare.html.words import cause
from tierroute.benchmarks.compare.results.figures import escalation_of
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.compare.trials.scoring import matches_labels

# In the order of the menu. A kind that ends in a colon is followed by a field or a cause.
_TITLES = {
    "mistake": "Wrong or left out",
    "wrong": "Wrong",
    "all-wrong": "Wrong in every design",
    "disagree": "The designs disagree",
    "worse": "Worse than the baseline",
    "must-pass": "Must pass, and did not",
    "missed-escalation": "Missed escalation",
    "needless-escalation": "Needless escalation",
    "field:": "Wrong field: ",
    "failed:": "No answer: ",
    "broken": "Broken by the review",
    "judge-differs": "The judge and the labels differ",
    "fault": "A tool or hook broke",
    "dropped": "Left out",
    "dropped:": "Left out: ",
    "better": "Better than the baseline",
    "fixed": "Fixed by the review",
    "reviewed": "Reviewed",
    "recovered": "Recovered from an error",
    "right": "Right",
    "scored": "Right or wrong",
    "any": "Every case",
}
_REVIEW_EFFECTS: dict[tuple[bool | None, str], str] = {(False, "correct"): "fixed", (True, "wrong"): "broken"}


def title(kind: str) -> str:
    family, colon, detail = kind.partition(":")
    return _TITLES[family + colon] + (detail if family == "field" else cause(detail))


def rank(kind: str) -> int:
    family, colon, _ = kind.partition(":")
    return list(_TITLES).index(family + colon)


def wrong_fields(trial: Trial, case: Case) -> list[str]:
    """An answer that a scorer has accepted has none, however it differs from what is expected."""
    if trial.outcome != "wrong" or trial.subtype != "success":
        return []
    return [path for path, expected in case.expected.items() if not matches(expected, value_at(trial.output, path))]


def kinds_of_case(by_design: Sequence[Sequence[Trial]]) -> Iterator[str]:
    """Those that only the designs together can tell."""
    scored = [[trial.outcome == "correct" for trial in trials if trial.outcome != "dropped"] for trials in by_design]
    shares = [sum(rights) / len(rights) for rights in scored if rights]
    if len(shares) == len(by_design) > 1 and not any(shares):
        yield "all-wrong"
    if len(set(shares)) > 1:
        yield "disagree"


def kinds_of_trial(trial: Trial, case: Case, escalation: Mapping[str, Any]) -> Iterator[str]:
    yield "any"
    if trial.outcome != "correct":
        yield from ("mistake", "must-pass") if case.must_pass else ("mistake",)
    if trial.fault:
        yield "fault"
    if trial.outcome == "dropped":
        yield from ("dropped", f"dropped:{trial.drop_cause}")
    else:
        yield from _kinds_of_scored(trial, case, escalation)


def _kinds_of_scored(trial: Trial, case: Case, escalation: Mapping[str, Any]) -> Iterator[str]:
    yield from ("scored", "right" if trial.outcome == "correct" else "wrong")
    yield from (f"field:{path}" for path in wrong_fields(trial, case))
    if trial.subtype != "success":
        yield f"failed:{trial.subtype}"
    if trial.judge and case.expected and trial.judge.passed != matches_labels(case, trial.output):
        yield "judge-differs"
    if trial.recovered:
        yield "recovered"
    if trial.reviews:
        yield "reviewed"
        if effect := _REVIEW_EFFECTS.get((trial.draft_is_correct, trial.outcome)):
            yield effect
    match escalation_of(trial, case, escalation):
        case (True, False):
            yield "missed-escalation"
        case (False, True):
            yield "needless-escalation"
