"""Trains a local classifier, and finds on messages that it has not seen from which score it may be sure."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tierroute.benchmarks.cases.provenance import label_caveats
from tierroute.benchmarks.cases.warnings import GroupedWarnings, some_of
from tierroute.benchmarks.learn.examples import Example, ExampleReader, Examples
from tierroute.benchmarks.learn.fit import fit_classifier, require_scikit_learn
from tierroute.benchmarks.threshold.api import Threshold, cases_needed, checked_limit, find_threshold
from tierroute.router.workflow.learned_file import LearnedModel
from tierroute.schemas.errors import InputError
from tierroute.steps.values.json_data import digest


@dataclass(frozen=True, kw_only=True)
class Learning:
    """A classifier, and how it did. If `guarantee` has no threshold, the model is never sure.

    Attributes:
        coverage: The share of `cases` that it answered.
        error: The share of its answers that were wrong.
        measured_on: With no test, the figures are from the cases that chose the threshold, which flatters them.
        fitted_on: The number of messages that the weights come from.
    """

    model: LearnedModel
    guarantee: Threshold
    coverage: float
    error: float | None
    cases: int
    answered: int
    wrong: int
    measured_on: Literal["test", "calibration"]
    fitted_on: int
    warnings: list[str]


def learn(
    train: Examples, *, max_error: float, test: Examples | None = None, columns: Mapping[str, str] | None = None
) -> Learning:
    """Train a classifier that, with 95% confidence, is wrong in at most `max_error` of the answers it is sure of.

    That holds only for traffic like the training messages. Needs the extra `learn`.

    Args:
        train: A table's path, or mappings, with a `text`, a `label`, and optionally a `group` and a `split`.
        test: The same, only to measure on. Without it, the rows of `train` whose `split` is `test` serve.
        columns: Your names for the columns, as in `{"label": "intent"}`.
    """
    max_error = checked_limit("max_error", max_error)
    require_scikit_learn()
    warnings = GroupedWarnings()
    reader = ExampleReader(columns or {}, warnings)
    examples, tests = reader.training(train)
    tests = tests if test is None else reader.test(test)
    fitting, calibration = _divided(examples, max_error, train)
    model = fit_classifier(fitting)
    guarantee = _calibrated(model, calibration, max_error)
    # The model is not fitted again on everything: the guarantee is about these very weights.
    model = replace(model, threshold=guarantee.threshold)
    measured = tests or calibration
    answers = [label == each.label for each in measured if (label := model.answer(each.text)) is not None]
    return Learning(
        model=model,
        guarantee=guarantee,
        coverage=len(answers) / len(measured),
        error=answers.count(False) / len(answers) if answers else None,
        cases=len(measured),
        answered=len(answers),
        wrong=answers.count(False),
        measured_on="test" if tests else "calibration",
        fitted_on=len(fitting),
        warnings=[*_caveats(examples, tests), *warnings.sentences(), *_warnings(model, examples, tests)],
    )


def _unit(example: Example) -> str:
    """Copies of one message are no more independent than the messages of one group."""
    return f"text {example.wording}" if example.group is None else f"group {example.group}"


def _divided(examples: Sequence[Example], max_error: float, source: Examples) -> tuple[list[Example], list[Example]]:
    """A quarter of the groups calibrates, or up to half where that is too few for the limit.

    A hash decides, so that neither the labels nor the order of the rows can.
    """
    members = defaultdict(list)
    for example in sorted(examples, key=lambda each: digest(each.text, each.label)):
        members[_unit(example)].append(example)
    groups = [members[unit] for unit in sorted(members, key=digest)]
    if len(groups) < 2:
        name = source if isinstance(source, str | os.PathLike) else "train"
        raise InputError(
            f"{name} has {'only one message or group' if groups else 'only test rows'}, and a limit of "
            f"{max_error * 100:g}% takes at least {2 * cases_needed(max_error):,} to train on"
        )
    held = min(len(groups) // 2, max(len(groups) // 4, 4 * cases_needed(max_error)))
    return [each for group in groups[held:] for each in group], [each for group in groups[:held] for each in group]


def _calibrated(model: LearnedModel, examples: Sequence[Example], max_error: float) -> Threshold:
    guesses = [model.guess(each.text) for each in examples]
    found = find_threshold(
        [score or None for _, score in guesses],  # At a score of 0 a model is never sure.
        [label == each.label for (label, _), each in zip(guesses, examples, strict=True)],
        groups=map(_unit, examples),
        max_error=max_error,
    )
    if found.evidence >= found.needed:
        return found
    remedy = f"Half of the messages or groups calibrate, so give at least {2 * found.needed:,}."
    return found.model_copy(update={"reason": f"{found.reason} {remedy}"})


def _caveats(examples: Sequence[Example], tests: Sequence[Example]) -> Iterator[str]:
    """The guarantee comes from the training messages, so a test that people labelled does not lift their caveat."""
    for caveat in label_caveats((each.labelled_by for each in examples), "training messages"):
        yield f"{caveat} That goes for the limit on the error too."
    yield from label_caveats((each.labelled_by for each in tests), "test messages")


def _warnings(model: LearnedModel, examples: Sequence[Example], tests: Sequence[Example]) -> Iterator[str]:
    if unknown := sorted({each.label for each in [*examples, *tests]} - {*model.labels}):
        yield f"Labels that the model was not fitted on, and never gives: {some_of(unknown)}."
    if rare := sorted(label for label, count in Counter(each.label for each in examples).items() if count < 3):
        yield f"Labels on only one or two messages, which may be typos: {some_of(rare)}."
    wordings, groups = {each.wording for each in examples}, {each.group for each in examples} - {None}
    if seen := sum(each.wording in wordings or each.group in groups for each in tests):
        yield (
            "Test messages whose text or group is also in the training data, which flatters the test: "
            f"{seen:,} of {len(tests):,}."
        )
