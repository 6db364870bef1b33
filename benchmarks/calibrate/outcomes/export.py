"""A comparison as the lines of an outcome table, with the signals that its trials show."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from tierroute.benchmarks.calibrate.outcomes.lines import SCORE_FIELDS
from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.matching import MISSING, value_at
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.contrasts import is_single
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.schemas.models import TIERS
from tierroute.steps.values.json_data import as_text

_FAILED_CHECKS = ("error_rejected", "error_max_structured_output_retries")
_MOST_ANSWERS = 200


def outcome_lines(comparison: Comparison) -> Iterator[dict[str, Any]]:
    """A line for each case and repeat that every design scored. It has no `category`: a label is known too late."""
    names, cases = _names(comparison), {case.id: case for case in comparison.labelled}
    trials = [trial for each in comparison.trials.values() for trial in each]
    has_check = any(trial.subtype == "error_rejected" for trial in trials)
    answer_field = _answer_field(list(cases.values()))
    marks = [{"is_design": True} if name in comparison.trials else {} for name in names]
    for row in zip(*comparison.trials.values(), strict=True):
        if all(trial.outcome != "dropped" for trial in row):
            case = cases[row[0].case]
            tiers = (_outcome(trial, has_check, answer_field) | mark for trial, mark in zip(row, marks, strict=True))
            yield {
                "id": f"{case.id}#{row[0].repeat + 1}" if comparison.repeats > 1 else case.id,
                "text": case.text,
                "group": case.group or case.id,
                "tiers": dict(zip(names, tiers, strict=True)),
                "simulated": comparison.simulated,
            }


def _names(comparison: Comparison) -> list[str]:
    """A single-model design goes by its model. Of several with one model, only the baseline does."""
    models = {design.name: next(iter(design.reached)) for design in comparison.designs if is_single(design)}
    baselines = {name: model for name, model in models.items() if name.endswith(tuple(f"@{tier}" for tier in TIERS))}
    renamed: dict[str, str] = {}
    for among in (models, baselines):
        uses = Counter(among.values())
        renamed |= {name: model for name, model in among.items() if uses[model] == 1 and model not in comparison.trials}
    return [renamed.get(name, name) for name in comparison.trials]


def _answer_field(cases: list[Case]) -> str | None:
    """The one field that is scored, if it is a choice among a few values."""
    fields = {field for case in cases for field in case.expected}
    values = {repr(value) for case in cases for value in case.expected.values()}
    return fields.pop() if len(fields) == 1 and len(values) <= min(_MOST_ANSWERS, len(cases) / 2) else None


def _outcome(trial: Trial, has_check: bool, answer_field: str | None) -> dict[str, Any]:
    cost = None if trial.cost_usd is None else float(trial.cost_usd)
    outcome: dict[str, Any] = {"correct": trial.outcome == "correct", "cost_usd": cost}
    if has_check:
        outcome["check_passed"] = trial.subtype not in _FAILED_CHECKS
    fields = trial.output if isinstance(trial.output, dict) else {}
    if scores := [fields[name] for name in SCORE_FIELDS if type(fields.get(name)) in (int, float)]:
        outcome["score"] = scores[0]
    if trial.agreement is not None:
        outcome["agreement"] = trial.agreement
    answer = value_at(trial.output, answer_field) if answer_field else None
    if isinstance(answer, str | int) and answer is not MISSING:
        outcome["answer"] = answer
    if trial.output is not None:
        outcome["output"] = as_text(trial.output)
    return outcome
