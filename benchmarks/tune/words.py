"""Says what to do after a search, and why. The first line can stand alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from tierroute.benchmarks.cases.warnings import some_of
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.compare.results.wording import cost_change, listed
from tierroute.benchmarks.pages.formatting import clip, usd
from tierroute.benchmarks.tune.search.finding import Finding
from tierroute.benchmarks.tune.search.goals import GoalName
from tierroute.benchmarks.tune.search.space import Space
from tierroute.benchmarks.tune.search.split import (
    FEWEST_CASES,
    Split,
    cases_for_a_tie,
    cases_in_all,
    evidence_in,
    held_out_of,
    margin_for_a_tie,
)
from tierroute.steps.values.json_data import as_text

_MOST_IDS = 5
_ENOUGH_RUNS = 3
"""Of the original over all cases. Few searches cost more, with their confirmation."""
_SOUGHT = {
    "cost": "was cheaper and as accurate",
    "accuracy": "was more accurate within the cost",
    "cost-per-correct": "cost less for each right answer",
}


def too_few_for_a_tie(cases: Split, margin: float) -> str | None:
    """What can be said before anything is spent."""
    if cases.is_too_small or margin_for_a_tie(held_out := evidence_in(cases.held_out)) <= margin:
        return None
    more = f"That takes at least {cases_for_a_tie(margin):,} independent cases, or" if margin else "That takes"
    return (
        f"Even if a design gives the original's very answers, {held_out:,} held-out cases cannot show that it is "
        f"within {_points(margin)}. {more} a margin of {margin_for_a_tie(held_out):g}. "
        "The search goes on, but can confirm only a design that is more accurate."
    )


@dataclass(frozen=True, kw_only=True)
class Words:
    """The reason for one search's answer. `worst_case_usd` is the most that the original can spend on one case."""

    finding: Finding
    space: Space
    cases: Split
    goal: GoalName
    margin: float
    max_cost: float | None
    max_usd: float
    cost_usd: Decimal
    has_unanswered_calls: bool
    worst_case_usd: Decimal
    is_simulated: bool
    first_trial: Trial | None

    def reason(self) -> str:
        comparison = self.finding.comparison
        lines = [*(self._tested(comparison) if comparison and comparison.comparisons else self._untested(comparison))]
        if self.is_simulated:
            lines[0] = f"{lines[0].removesuffix('.')} (simulated)."
        return "\n".join(" ".join(line.splitlines()) for line in (*lines, *self._search(), *self._cap()))

    @property
    def cases_needed(self) -> int | None:
        """In all, with those that the search takes."""
        if self.finding.answer != "too_few_cases":
            return None
        if not (comparison := self.finding.comparison):
            return max(cases_for_a_tie(self.margin), FEWEST_CASES)
        needed = comparison.comparisons[0].cases_needed
        return cases_in_all(needed, self.margin) if needed else None

    def _untested(self, comparison: Comparison | None) -> Iterator[str]:
        match self.finding.answer:
            case "too_few_cases":
                count = self.cases.independent_cases
                yield f"Too few cases: there are {count:,} independent ones, so nothing was run. Keep what you have."
                yield f"With this margin, it takes at least {self.cases_needed:,} cases."
            case "cap_reached":
                yield "The cap was reached before any design had beaten the original. Keep what you have for now."
            case "not_scored":
                yield "The original got none of its first cases right, so no other design was tried."
                if trial := self.first_trial:
                    what = f"ended so: {trial.reason}" if trial.reason else f"gave {as_text(trial.output)}"
                    yield f"Case {trial.case} {clip(what, 300)}. Check the labels, the scorer and the connection."
            case _:
                own = comparison.designs[0] if comparison else None
                if own and self._is_over_the_limit(own.cost_per_case_usd):
                    yield "Keep what you have, or raise the limit: no design was found that costs so little."
                else:
                    yield f"Keep what you have: no other design that was tried {_SOUGHT[self.goal]}."
                if own and own.cases:
                    right = f"{own.correct:,} of {own.cases:,} held-out cases right"
                    yield f"The original got {right}, and costs {_price(own.cost_per_case_usd)} per 1,000 cases."
                    yield from self._over_the_limit(own.cost_per_case_usd)

    def _tested(self, comparison: Comparison) -> Iterator[str]:
        finding, [found], (before, after) = self.finding, comparison.comparisons, comparison.designs
        if found.difference is None:
            yield self._why_not(comparison)
            return
        change = f" ({cost_change(found.cost_ratio)})" if found.cost_ratio is not None else ""
        price = f"{_price(after.cost_per_case_usd)} per 1,000 cases, against {_price(before.cost_per_case_usd)}{change}"
        if finding.answer == "tuned":
            yield f"Ship the tuned workflow: it {self._accuracy_and(found.difference)}costs {price}."
        else:
            yield self._why_not(comparison)
            yield f"The best design of the search costs {price}."
        yield f"It changes {self.space.changes_in(finding.finalist)}."
        low, high = (100 * bound for bound in found.interval)
        pairs = zip(*([trial.outcome for trial in own] for own in comparison.trials.values()), strict=True)
        theirs, ours = (side.count("correct") for side in zip(*(p for p in pairs if "dropped" not in p), strict=True))
        yield (
            f"On {found.cases:,} cases that the search never saw, it got {ours:,} right and the original "
            f"{theirs:,}: {100 * found.difference:+z.1f} points, "
            f"with a 95% interval from {low:+z.1f} to {high:+z.1f}."
        )
        yield from self._consequences(comparison)

    def _accuracy_and(self, difference: float) -> str:
        """The other goals can gain or lose much, which the first line must not hide."""
        if self.goal == "cost" or not difference:
            return ""
        return f"is {100 * abs(difference):.1f} points {'more' if difference > 0 else 'less'} accurate, and "

    def _why_not(self, comparison: Comparison) -> str:
        [found], after = comparison.comparisons, comparison.designs[1]
        if self.finding.answer == "too_few_cases":
            return "Too few cases to confirm a change. Keep what you have for now."
        if self.finding.answer == "cap_reached":
            return "The cap was reached before a change was confirmed. Keep what you have for now."
        if self.finding.answer == "not_scored":
            return "Too many held-out trials were dropped to confirm a change. Keep what you have for now."
        if after.failed_gates:
            return f"Keep what you have: the best design of the search {listed(after.failed_gates)}."
        if 2 * after.correct < after.cases:
            return "Keep what you have: the best design of the search gets most cases wrong."
        how = "was less accurate" if found.verdict == "worse" else "was not confirmed"
        return f"Keep what you have: the best design of the search {how} on the held-out cases."

    def _consequences(self, comparison: Comparison) -> Iterator[str]:
        [found], (before, after) = comparison.comparisons, comparison.designs
        if self.goal == "cost-per-correct":
            yield f"A right answer costs {usd(after.cost_per_correct_usd)}, against {usd(before.cost_per_correct_usd)}."
        if self.finding.answer == "tuned" and found.verdict in ("worse", "inconclusive"):
            yield f"It is not shown to be within {_points(self.margin)} of the original. This goal does not ask that."
        yield from self._over_the_limit(after.cost_per_case_usd)
        if found.worse_on:
            yield f"Only the original got these right: {some_of(found.worse_on, _MOST_IDS)}."
        if (ours := after.escalations) and (theirs := before.escalations) and (ours.missed or theirs.missed):
            yield f"It missed {ours.missed:,} of {ours.due:,} escalations, and the original {theirs.missed:,}."
        if self.finding.answer == "too_few_cases":
            yield from self._what_would_settle(found.difference or 0, found.interval[0])
        if rejected := self.finding.rejected:
            yield f"A cheaper design was tested first, and not confirmed: {self.space.changes_in(rejected)}."

    def _what_would_settle(self, difference: float, low: float) -> Iterator[str]:
        if needed := self.cases_needed:
            yield f"At these rates, about {needed:,} cases in all would settle it."
        if self.goal == "cost" and low < -self.margin and (margin := self._margin_to_confirm(difference, low)):
            yield f"These cases would probably confirm it with a margin of {margin:g}."

    def _margin_to_confirm(self, difference: float, low: float) -> float | None:
        """A wider margin holds fewer cases out, which widens the interval in turn."""
        cases = self.cases.independent_cases
        for margin in (points / 100 for points in range(1, 100)):
            widening = math.sqrt(held_out_of(cases, self.margin) / held_out_of(cases, margin))
            if margin > (difference - low) * max(widening, 1) - difference:
                return margin
        return None

    def _is_over_the_limit(self, cost: Decimal | None) -> bool:
        return self.max_cost is not None and cost is not None and cost > self.max_cost

    def _over_the_limit(self, cost: Decimal | None) -> Iterator[str]:
        if self._is_over_the_limit(cost):
            yield f"It costs {usd(cost)} a case, which is over the limit of {usd(self.max_cost)}."

    def _search(self) -> Iterator[str]:
        finding, spent = self.finding, f"{'at most ' * self.has_unanswered_calls}{usd(self.cost_usd)}"
        if finding.tried:
            designs = f"{len(finding.tried):,} design{'s' * (len(finding.tried) > 1)}"
            cost = f"Tuning cost {spent} in all{self._payback()}"
            yield f"The search tried {designs}, on up to {finding.searched:,} cases each. {cost}."
        elif self.cost_usd:
            yield f"Tuning cost {spent} in all."

    def _cap(self) -> Iterator[str]:
        finding = self.finding
        if not finding.is_cut_short and finding.answer != "cap_reached":
            return
        if finding.answer != "cap_reached":
            yield "The cap stopped the search early, so a better design may exist."
        if finding.original_usd:
            whole = finding.original_usd * (len(self.cases.search) + len(self.cases.held_out))
            yield "Some of the cap is kept back for the held-out cases, and it must cover each call's worst case."
            higher = f"Running the original on all cases costs about {usd(whole)}, so try a cap of"
            yield f"{higher} {usd(math.ceil(max(_ENOUGH_RUNS * whole, 2 * self.max_usd)))}."
        else:
            yield f"The cap must cover each call's worst case. One case can reserve up to {usd(self.worst_case_usd)}."
        yield "With a higher cap it goes on, and what the recording has is not paid for again."

    def _payback(self) -> str:
        if self.finding.answer != "tuned" or not (comparison := self.finding.comparison):
            return ""
        before, after = (float(each.cost_per_case_usd or 0) for each in comparison.designs)
        cases = math.ceil(float(self.cost_usd) / (before - after)) if before > after else 0
        return f", which the saving repays in {cases:,} cases" if cases else ""


def _price(cost_per_case: Decimal | None) -> str:
    return usd(None if cost_per_case is None else 1000 * float(cost_per_case))


def _points(margin: float) -> str:
    return f"{100 * margin:g} point{'' if margin == 0.01 else 's'}"
