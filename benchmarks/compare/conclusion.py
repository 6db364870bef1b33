"""Puts a comparison together from its trials: the figures, the contrasts, the recommendation and the warnings."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.matching import MISSING, label
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.contrasts import Trials, contrasts, is_routed, is_single, mix_for
from tierroute.benchmarks.compare.results.figures import NO_ANSWER, report_on
from tierroute.benchmarks.compare.results.gates import failed_gates
from tierroute.benchmarks.compare.results.recommendation import all_are_bad, recommend
from tierroute.benchmarks.compare.results.report import DesignReport
from tierroute.benchmarks.compare.results.trial import CAPPED
from tierroute.benchmarks.compare.trials.designs import Design
from tierroute.schemas.money import exact_arithmetic

_ESCALATE = "escalate"
_ALL_BAD = "Every design gets most cases wrong, so a good verdict means little. Check the labels and the scorer."


@exact_arithmetic
def conclude(
    designs: Sequence[Design],
    labelled: Sequence[Case],
    trials: Trials,
    *,
    repeats: int,
    margin: float,
    escalation: Mapping[str, Any] | None,
) -> Comparison:
    cases = {case.id: case for case in labelled}
    escalation = escalation_in(labelled) if escalation is None else escalation
    reports = [report_on(each.name, trials[each.name], cases, each.most_usd(labelled), escalation) for each in designs]
    singles, routed = ([each.name for each in reports if test(each)] for test in (is_single, is_routed))
    reports = [
        each.model_copy(update={"mix": mix_for(each.name, singles, trials)}) if each.name in routed else each
        for each in reports
    ]
    baseline = trials[designs[0].name]
    gates = {each.name: [*failed_gates(each, trials[each.name], baseline, cases, escalation)] for each in reports}
    reports = [each.model_copy(update={"failed_gates": gates[each.name]}) for each in reports]
    found = contrasts([(designs[0].name, design.name) for design in designs[1:]], trials, cases, margin)
    recommendation = recommend(reports, trials, cases, margin)
    return Comparison(
        recommendation=recommendation,
        headline=recommendation.reason.replace("\n", " "),
        simulated=any(report.simulated for report in reports),
        complete=not any(CAPPED in report.dropped for report in reports),
        cases=len(labelled),
        repeats=repeats,
        margin=margin,
        designs=reports,
        comparisons=found,
        warnings=[
            *(text for each in reports for text in _warnings(each, trials)),
            *_said_once(designs),
            *_at_batch_prices(trials),
            *([_ALL_BAD] if found and all_are_bad(reports) else []),
        ],
        labelled=labelled,
        trials=trials,
        escalation=escalation,
    )


def _said_once(designs: Sequence[Design]) -> list[str]:
    """Variants of one workflow would each say the same."""
    names: dict[str, list[str]] = {}
    for design in designs:
        for text in design.warnings():
            names.setdefault(text, []).append(design.name)
    return [f"{', '.join(who)}: {text}" for text, who in names.items()]


def _at_batch_prices(trials: Trials) -> Iterator[str]:
    if batched := [name for name, own in trials.items() if any(trial.batched for trial in own)]:
        yield f"{', '.join(batched)}: costs are at batch prices, half the usual. Latencies would mean nothing."
        if others := [name for name, own in trials.items() if name not in batched and any(t.cost_usd for t in own)]:
            yield f"{', '.join(others)}: costs are not at batch prices, so they cannot be set beside the others'."


def escalation_in(cases: Sequence[Case]) -> dict[str, str]:
    paths = (path for case in cases for path, value in case.expected.items() if label(value) == _ESCALATE)
    return {path: _ESCALATE} if (path := next(paths, None)) else {}


def _warnings(report: DesignReport, trials: Trials) -> Iterator[str]:
    if dropped := next((trial for trial in trials[report.name] if trial.outcome == "dropped"), None):
        scored = f"{report.cases:,} of {report.attempted:,} scored"
        yield f"{report.name}: {scored}. The first that was not is case {dropped.case}: {dropped.reason}"
    if faulty := [trial for trial in trials[report.name] if trial.fault]:
        count = f"a tool or hook broke in {len(faulty):,} of {report.attempted:,} trials, which skews its figures"
        yield f"{report.name}: {count}. The first is case {faulty[0].case}: {faulty[0].fault}"
    for path, table in report.confusion.items():
        if {said for row in table.values() for said in row if said != NO_ANSWER} == {MISSING}:
            yield f"{report.name}: no output has the expected field {path!r}. --expected FIELD=COLUMN names another."
