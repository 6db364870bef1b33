"""Adds up one design's trials."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.matching import label, matches, value_at
from tierroute.benchmarks.compare.results.report import DesignReport, Escalations, ReviewEffect
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.statistics.paired import accuracy_interval

NO_ANSWER = "(no answer)"
Cases = Mapping[str, Case]


def unit_of(case: Case) -> tuple[bool, str]:
    """What counts as one piece of evidence."""
    return (True, case.group) if case.group else (False, case.id)


def report_on(
    name: str, trials: Sequence[Trial], cases: Cases, worst_case_usd: Decimal | None, escalation: Mapping[str, Any]
) -> DesignReport:
    scored = [trial for trial in trials if trial.outcome != "dropped"]
    correct, cost = _correct(scored), total_cost(scored)
    recovered = [trial for trial in scored if trial.recovered]
    prompt_tokens = sum(trial.prompt_tokens for trial in scored)
    return DesignReport(
        name=name,
        simulated=any(trial.simulated for trial in trials),
        attempted=len(trials),
        cases=len(scored),
        correct=correct,
        dropped=_counted(trial.drop_cause for trial in trials if trial.outcome == "dropped"),
        accuracy=correct / len(scored) if scored else None,
        interval=accuracy_interval(_units(scored, cases)) if scored else None,
        cost_usd=cost,
        spent_usd=None if cost is None else sum((trial.cost_usd or Decimal(0) for trial in trials), Decimal(0)),
        cost_per_case_usd=each(cost, len(scored)),
        cost_per_correct_usd=each(cost, correct),
        worst_case_usd=worst_case_usd,
        dearest_case_usd=max((trial.cost_usd for trial in scored if trial.cost_usd is not None), default=None),
        latency_p50_seconds=_percentile([trial.seconds for trial in scored if not trial.batched], 50),
        latency_p95_seconds=_percentile([trial.seconds for trial in scored if not trial.batched], 95),
        model_calls=sum(trial.model_calls for trial in scored),
        tool_calls=sum(len(trial.tools) for trial in scored),
        questions=sum(trial.questions for trial in scored),
        stop_reasons=_summed(trial.stop_reasons for trial in scored),
        failures=_counted(trial.subtype for trial in scored if trial.subtype != "success"),
        recovered=len(recovered),
        recovered_correct=_correct(recovered),
        reached=_counted(model for trial in scored for model in trial.cost_by_model),
        cost_by_model=_summed(trial.cost_by_model for trial in scored),
        paths=_counted(" > ".join(trial.path) for trial in scored if trial.path),
        cache_hit_rate=sum(trial.cached_tokens for trial in scored) / prompt_tokens if prompt_tokens else None,
        escalations=_escalations(scored, cases, escalation),
        review=_review(scored),
        confusion=_confusion(scored, cases),
    )


def total_cost(trials: Sequence[Trial]) -> Decimal | None:
    """Unknown if any answer came without one. A callable that raised cannot say, and counts as free."""
    known = [trial.cost_usd for trial in trials if trial.cost_usd is not None]
    is_unknown = any(trial.cost_usd is None and trial.subtype == "success" for trial in trials)
    return None if is_unknown or (trials and not known) else sum(known, Decimal(0))


def each(usd: Decimal | None, count: int) -> Decimal | None:
    return None if usd is None or not count else round(usd / count, 9)


def _correct(trials: Iterable[Trial]) -> int:
    return sum(trial.outcome == "correct" for trial in trials)


def _counted(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


def _summed(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part)
    return dict(total.most_common())


def _units(trials: Sequence[Trial], cases: Cases) -> list[tuple[int, int]]:
    units: defaultdict[object, list[Trial]] = defaultdict(list)
    for trial in trials:
        units[unit_of(cases[trial.case])].append(trial)
    return [(len(unit), _correct(unit)) for unit in units.values()]


def _percentile(values: list[float], percent: int) -> float | None:
    if len(values) < 2:
        return next(iter(values), None)
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def escalation_of(trial: Trial, case: Case, escalation: Mapping[str, Any]) -> tuple[bool, bool] | None:
    """Whether it should have escalated and whether it did, if the case says. With no answer, it did not."""
    expected = {path.casefold(): value for path, value in case.expected.items()}
    if not (tests := [(path, value) for path, value in escalation.items() if path.casefold() in expected]):
        return None
    is_due = all(label(expected[path.casefold()]) == label(value) for path, value in tests)
    did = trial.subtype == "success" and all(matches(value, value_at(trial.output, path)) for path, value in tests)
    return is_due, did


def _escalations(trials: Sequence[Trial], cases: Cases, escalation: Mapping[str, Any]) -> Escalations | None:
    counts = Counter(filter(None, (escalation_of(trial, cases[trial.case], escalation) for trial in trials)))
    if not counts:
        return None
    missed, needless = counts[True, False], counts[False, True]
    return Escalations(
        due=missed + counts[True, True], missed=missed, not_due=needless + counts[False, False], needless=needless
    )


def _review(trials: Sequence[Trial]) -> ReviewEffect | None:
    if not (reviewed := [trial for trial in trials if trial.reviews]):
        return None
    changes = Counter((trial.draft_is_correct, trial.outcome) for trial in reviewed)
    fixed, cost = changes[False, "correct"], sum((trial.review_usd for trial in reviewed), Decimal(0))
    return ReviewEffect(
        reviewed=len(reviewed), fixed=fixed, broke=changes[True, "wrong"], cost_usd=cost, usd_per_fix=each(cost, fixed)
    )


def confusion_cells(trial: Trial, case: Case) -> Iterator[tuple[str, str, str]]:
    """Each expected field, with the labels of the value expected and of the value given."""
    for path, expected in case.expected.items():
        given = value_at(trial.output, path)
        said = NO_ANSWER if trial.subtype != "success" else label(expected if matches(expected, given) else given)
        yield path, label(expected), said


def _confusion(trials: Sequence[Trial], cases: Cases) -> dict[str, dict[str, dict[str, int]]]:
    tables: defaultdict[str, defaultdict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for trial in trials:
        for path, wanted, said in confusion_cells(trial, cases[trial.case]):
            tables[path][wanted][said] += 1
    return {path: {wanted: dict(row) for wanted, row in sorted(table.items())} for path, table in tables.items()}
