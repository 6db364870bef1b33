"""What a comparison's judge did, what that cost, and how far the cases' labels bear it out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import Field, SkipValidation

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.statistics.paired import accuracy_interval
from tierroute.benchmarks.statistics.score_interval import Interval
from tierroute.schemas.results import Cost, Value
from tierroute.steps.costs.ceiling import dollars


class LabelAgreement(Value):
    """Of the judged `answers` whose case has labels, the judge and the labels `agreed` on whether they are right.

    Attributes:
        interval: 95%, for `share`, with the case or its group as the unit.
        passed_wrong: Those that it passed and that are wrong by the labels. `failed_right` is the reverse.
    """

    answers: int
    agreed: int
    share: float
    interval: Interval
    passed_wrong: int
    failed_right: int


class JudgeReport(Value):
    """A judge's figures. An answer that several trials gave to one case counts once.

    Attributes:
        judgements: The answers that it passed or failed. The trials of the `unjudged` others are dropped.
        cost_usd: Of all its calls. None of it is in a design's cost.
        worst_case_usd: The most that its budget let the whole comparison's judging cost.
        references: The reference answers, by case. They are left out of the JSON.
    """

    rubric: str
    model: str
    simulated: bool
    judgements: int
    unjudged: int
    cost_usd: Cost
    worst_case_usd: Cost
    agreement: LabelAgreement | None
    references: SkipValidation[Mapping[str, Any]] = Field(default_factory=dict, exclude=True, repr=False)


def label_agreement(verdicts: Sequence[tuple[Case, bool, bool]]) -> LabelAgreement | None:
    """From each answer's case, whether the judge passed it, and whether it is right by the labels."""
    if not verdicts:
        return None
    units: defaultdict[object, list[bool]] = defaultdict(list)
    for case, passed, is_right in verdicts:
        units[case.group or (case.id,)].append(passed == is_right)
    agreed = sum(map(sum, units.values()))
    passed_wrong = sum(passed and not is_right for _, passed, is_right in verdicts)
    return LabelAgreement(
        answers=len(verdicts),
        agreed=agreed,
        share=agreed / len(verdicts),
        interval=accuracy_interval(sorted((len(unit), sum(unit)) for unit in units.values())),
        passed_wrong=passed_wrong,
        failed_right=len(verdicts) - agreed - passed_wrong,
    )


def judge_in_words(judge: JudgeReport) -> Iterator[str]:
    """For the terminal and the page."""
    who = judge.model + (" (simulated)" if judge.simulated else "")
    yield f"Answers judged by {who}: {judge.judgements:,}, for {dollars(judge.cost_usd)}. That is in no design's cost."
    if judge.unjudged:
        yield f"Answers that it could not judge: {judge.unjudged:,}."
    if not (found := judge.agreement):
        yield "No judged case has labels, so nothing checks the judge. Read some of its reasons."
        return
    low, high = found.interval
    share = f"{found.share:.1%}, 95% interval {low:.1%} to {high:.1%}"
    yield f"It agrees with the cases' labels on {found.agreed:,} of {found.answers:,} ({share})."
    if found.agreed < found.answers:
        passed, failed = found.passed_wrong, found.failed_right
        yield f"It passed {passed:,} that they call wrong, and failed {failed:,} that they call right."
