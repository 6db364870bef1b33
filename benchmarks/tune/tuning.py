"""What `tune` returns: a report that has the router to run, and can write it and its page."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field, PrivateAttr, SkipValidation

from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.report import Recommendation
from tierroute.benchmarks.compare.results.wording import listed
from tierroute.benchmarks.pages.formatting import usd
from tierroute.benchmarks.tune.designs.files import raised_budgets, write_tuned, write_variant
from tierroute.benchmarks.tune.designs.options import audit_reviews, untuned
from tierroute.benchmarks.tune.designs.replacing import Heading
from tierroute.benchmarks.tune.designs.routers import Built, build
from tierroute.benchmarks.tune.report import StepChoice, TuningReport, UpgradeChoice
from tierroute.benchmarks.tune.search.evaluator import ORIGINAL, TUNED
from tierroute.benchmarks.tune.search.space import Design, Space
from tierroute.benchmarks.tune.trials.evaluator import TrialEvaluator
from tierroute.benchmarks.tune.words import Words
from tierroute.router.router import Router
from tierroute.schemas.errors import InputError


class Tuning(TuningReport):
    """The result of a search. `saved`, `difference`, `interval` and `verdict` are the finalist's, on held-out cases.

    Attributes:
        answer: `tuned`, or else why the original stays: `keep`, `too_few_cases`, `cap_reached` or `not_scored`.
        reason: For people, with one point to a line. The first is the advice.
        choice: What to run, by step. Unless the answer is `tuned`, it is the `original`.
        finalist: The design that was set against the original, confirmed or not. `None` if the search found none.
        saved: The share of the original's cost that the finalist saves. It is below zero for a dearer one.
        difference: The finalist's accuracy less the original's, with its 95% `interval`.
        cost_usd: All that was paid, by this pass and earlier ones, for the search, the confirmation and any judge.
            A call that got no reply counts at its worst case.
        complete: Whether the cap let the search and the confirmation run to their ends.
        cases_needed: If there were too few, about how many it would take in all.
        comparison: That of the held-out cases, if any were run. It is left out of the JSON.
    """

    comparison: SkipValidation[Comparison | None] = Field(exclude=True, repr=False)
    _original: Router[Any] = PrivateAttr()
    _chosen: Built = PrivateAttr()

    @property
    def router(self) -> Router[Any]:
        """The router that runs `choice`, with the client and the store of the one that was tuned."""
        return self._chosen.router

    def html(self) -> str:
        """The held-out comparison, as one page that needs no other file."""
        if self.comparison is None:
            raise InputError(f"there is no page, as no held-out case was run. {self.reason.splitlines()[0]}")
        return self.comparison.html()

    def write_workflow(self, source: str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
        """Write the tuned workflow as `out`. `source` is the file of the workflow that was tuned."""
        write_tuned(Path(source), Path(out), self._original, self._chosen, self._heading())

    def write_variant(self, out: str | os.PathLike[str]) -> None:
        """Write the Python file `out`, whose function `tuned(router)` makes the tuned router of the original."""
        write_variant(Path(out), self._original, self._chosen, self._heading())

    def _heading(self) -> Heading:
        if self.answer != "tuned":
            raise InputError(f"there is no tuned workflow to write. {self.reason.splitlines()[0]}")
        return Heading([*self.reason.splitlines(), *self.warnings], self.simulated)


def tuning_of(words: Words, evaluator: TrialEvaluator) -> Tuning:
    finding, space, reason = words.finding, words.space, words.reason()
    is_tuned, comparison = finding.answer == "tuned", finding.comparison
    found = comparison.comparisons[0] if comparison and comparison.comparisons else None
    chosen = build(evaluator.router, space, finding.finalist if is_tuned else space.original)
    warnings = [
        *evaluator.warnings(),
        *_notes(evaluator.router, space, chosen),
        *(comparison.warnings if comparison else ()),
    ]
    original = _choices(space.original, comparison, evaluator)
    finalist = _choices(finding.finalist, comparison, evaluator) if found else None
    if comparison:
        recommendation = Recommendation(design={"tuned": TUNED, "keep": ORIGINAL}.get(finding.answer), reason=reason)
        said = {"recommendation": recommendation, "headline": reason.replace("\n", " "), "warnings": warnings}
        comparison = comparison.model_copy(update=said)
    tuning = Tuning(
        answer=finding.answer,
        reason=reason,
        choice=finalist if finalist and is_tuned else original,
        original=original,
        finalist=finalist,
        saved=0 if not found else None if found.cost_ratio is None else 1 - found.cost_ratio,
        difference=found.difference if found else 0,
        interval=found.interval if found else None,
        verdict=found.verdict if found else None if finding.answer == "keep" else "inconclusive",
        cost_usd=words.cost_usd,
        goal=words.goal,
        margin=words.margin,
        simulated=words.is_simulated,
        complete=not finding.is_cut_short and finding.answer != "cap_reached",
        designs_tried=len(finding.tried),
        search_cases=finding.searched,
        held_out_cases=found.cases if found else comparison.designs[0].cases if comparison else 0,
        cases_needed=words.cases_needed,
        warnings=warnings,
        comparison=comparison,
    )
    tuning._original, tuning._chosen = evaluator.router, chosen
    return tuning


def _choices(design: Design, comparison: Comparison | None, evaluator: TrialEvaluator) -> dict[str, StepChoice]:
    costs = evaluator.usd_by_step(design, comparison) if comparison else {}
    return {
        step: StepChoice(
            model=each.model,
            effort=each.effort,
            votes=each.votes,
            cascade=list(each.cascade),
            upgrade=UpgradeChoice(model=each.upgrade, on=list(each.upgrade_on)) if each.upgrade else None,
            cost_per_case_usd=costs.get(step),
        )
        for step, each in zip(evaluator.space.steps, design, strict=True)
    }


def _notes(original: Router[Any], space: Space, chosen: Built) -> Iterator[str]:
    if names := untuned(original):
        yield f"These are workflows of their own, and keep their models: {listed(names)}. Tune each by itself."
    if names := [name for name in audit_reviews(original) if name not in space.steps]:
        yield f"An audit is only as good as its reviewer, so these keep their models unless named: {listed(names)}."
    if raised := [f"{step} has {usd(budget)}" for step, budget in raised_budgets(original, chosen)]:
        yield f"A step's budget has gone up with its model's price: {listed(raised)}. The run's is unchanged."
    if chosen.origins:
        renamed, copies = listed([*dict.fromkeys(chosen.origins.values())]), listed([*chosen.origins])
        yield f"A cascade has replaced {renamed} with {copies}. Change any code of yours that goes by the old names."
