"""A whole search: it finds a winner on some of the cases, and tests it against the original on the others."""

import math
from dataclasses import dataclass, field
from typing import Literal

from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.recommendation import MIN_SCORED
from tierroute.benchmarks.tune.search.evaluator import CapReached, Evaluator
from tierroute.benchmarks.tune.search.evidence import Evidence
from tierroute.benchmarks.tune.search.goals import Goal
from tierroute.benchmarks.tune.search.space import Design, Space
from tierroute.benchmarks.tune.search.split import Split

Answer = Literal["tuned", "keep", "too_few_cases", "cap_reached", "not_scored"]

_FOR_FIGURES = 64
_FOR_POWER = 16
"""(1.96 + 2)², so that a design which is as good as the search saw is confirmed 49 times in 50."""


@dataclass
class Finding:
    """What a search came to.

    Attributes:
        finalist: The design that `comparison` sets against the original on held-out cases.
        rejected: A winner that was tested before the finalist, and not confirmed.
        searched: The most cases that one design ran on in the search.
        is_cut_short: Whether the cap stopped the search before it had tried all that it wanted to.
        original_usd: What a case cost the original in the search, if any was run.
    """

    answer: Answer
    finalist: Design
    comparison: Comparison | None = None
    rejected: Design | None = None
    tried: list[Design] = field(default_factory=list)
    searched: int = 0
    is_cut_short: bool = False
    original_usd: float | None = None


async def find(
    space: Space,
    evaluator: Evaluator,
    cases: Split,
    goal: Goal,
    *,
    margin: float,
    max_usd: float,
    in_batches: bool = False,
) -> Finding:
    finding = Finding("too_few_cases", space.original)
    if cases.is_too_small:
        return finding
    evidence = Evidence(space, evaluator, cases, margin=margin, max_usd=max_usd, in_batches=in_batches)
    try:
        await evidence.begin()
        if not goal.can_start(first := evidence.outcomes[space.original]):
            return Finding("not_scored", space.original, tried=[space.original], searched=len(first))
        await goal.search(evidence)
    except CapReached:
        finding.is_cut_short = True
    await evidence.restore_unreached_steps()
    if evidence.best != space.original:
        await _test_winner(finding, evidence, evaluator, cases, goal)
    elif finding.is_cut_short:
        finding.answer = "cap_reached"
    else:  # For the original's figures, which so few cases give well enough.
        finding.answer, finding.comparison = (
            "keep",
            await evaluator.compare(space.original, cases.held_out[:_FOR_FIGURES]),
        )
    finding.tried, finding.searched = [*evidence.outcomes], max(map(len, evidence.outcomes.values()), default=0)
    finding.original_usd = evidence.usd(space.original) + evaluator.scoring_usd if evidence.outcomes else None
    return finding


async def _test_winner(finding: Finding, evidence: Evidence, evaluator: Evaluator, cases: Split, goal: Goal) -> None:
    """A test passes a design that is past the margin one time in 40 at most, so two stay within one in 20."""
    finding.finalist = evidence.best
    finding.comparison, finding.answer = await _confirmed(evidence.best, evidence, evaluator, cases, goal)
    if finding.answer not in ("keep", "too_few_cases") or finding.is_cut_short:
        return
    try:
        await goal.search_again(evidence)
    except CapReached:
        finding.is_cut_short = True
    await evidence.restore_unreached_steps()
    if evidence.best not in (finding.finalist, evidence.space.original):
        comparison, answer = await _confirmed(evidence.best, evidence, evaluator, cases, goal)
        if answer == "tuned" or (answer, finding.answer) == ("too_few_cases", "keep"):
            finding.rejected, finding.finalist = finding.finalist, evidence.best
            finding.comparison, finding.answer = comparison, answer


async def _confirmed(
    design: Design, evidence: Evidence, evaluator: Evaluator, cases: Split, goal: Goal
) -> tuple[Comparison, Answer]:
    wanted = cases.held_out[: max(_cases_wanted(design, evidence), sum(case.must_pass for case in cases.held_out))]
    comparison = await evaluator.compare(design, wanted)
    is_capped = comparison.cases < len(wanted) or not comparison.complete
    if not comparison.comparisons[0].cases or any(case.must_pass for case in wanted[comparison.cases :]):
        return comparison, "cap_reached" if is_capped else "not_scored"
    if any(each.cases < MIN_SCORED * each.attempted for each in comparison.designs):
        return comparison, "not_scored"
    tuned = comparison.designs[1]
    is_mostly_wrong = 2 * tuned.correct < tuned.cases and comparison.comparisons[0].verdict != "better"
    is_met = False if tuned.failed_gates or is_mostly_wrong else goal.is_met(comparison)
    if is_met is None and (is_capped or len(wanted) == len(cases.held_out)):
        return comparison, "cap_reached" if is_capped else "too_few_cases"
    return comparison, "tuned" if is_met else "keep"


def _cases_wanted(design: Design, evidence: Evidence) -> int:
    """It is fixed before any held-out case is seen."""
    paired = evidence.paired(design, evidence.space.original)
    slack = max(evidence.margin - max(paired.loss, 0), evidence.margin / 2, 0.005)
    differing = (paired.lost + paired.gained + 2) / paired.cases
    return math.ceil(_FOR_POWER * max(differing, slack) / slack**2)
