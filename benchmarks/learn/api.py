"""Trains a local classifier with a guaranteed limit on its errors, and reports how it did."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tierroute.benchmarks.cases.provenance import label_caveats
from tierroute.benchmarks.cases.warnings import GroupedWarnings, some_of
from tierroute.benchmarks.learn.examples import Example, ExampleReader, Examples
from tierroute.benchmarks.learn.fit import fit_classifier, labels_of, require_scikit_learn
from tierroute.benchmarks.learn.remedies import Remedy, find_remedy
from tierroute.benchmarks.learn.training import Guessed, Trained, Trainer, guesses, one_of_each_group
from tierroute.benchmarks.threshold.api import Threshold, cases_needed, checked_limit
from tierroute.router.workflow.encoder import DEFAULT, OnnxEncoder
from tierroute.router.workflow.learned_file import LearnedModel
from tierroute.schemas.errors import InputError

_BY_CHANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Learning:
    """A classifier, and how it did. If `guarantee` has no threshold, the model is never sure.

    Attributes:
        coverage: The share of `cases` that it answered.
        error: The share of its answers that were wrong.
        measured_on: With no test, the figures are from the cases that chose the threshold, which flatters them.
        fitted_on: The number of messages that the weights come from.
        status: `limit_broken` if the test's error is over the limit beyond chance. Use the model only if it is `ok`.
        reason: Why the status is not `ok`.
        withheld_accuracy: How often its best label was right where it was not sure. The next step has to beat that.
        candidate_accuracy: How often, on those same messages, the right label was among its candidates.
        remedy: With no threshold, what would give one.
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
    status: Literal["ok", "no_threshold", "limit_broken"] = "ok"
    reason: str | None = None
    withheld_accuracy: float | None = None
    candidate_accuracy: float | None = None
    remedy: Remedy | None = None


def learn(
    train: Examples,
    *,
    max_error: float,
    test: Examples | None = None,
    columns: Mapping[str, str] | None = None,
    embeddings: bool | str | os.PathLike[str] = False,
) -> Learning:
    """Train a classifier that, with 95% confidence, is wrong in at most `max_error` of the answers it is sure of.

    That holds only for traffic like the training messages. Needs the extra `learn`.

    Args:
        train: A table's path, or mappings, with a `text`, a `label`, and optionally a `group` and a `split`.
        test: The same, only to measure on. Without it, the rows of `train` whose `split` is `test` serve.
        columns: Your names for the columns, as in `{"label": "intent"}`.
        embeddings: Also read the messages' meaning, with an ONNX embedding model. `True` is all-MiniLM-L6-v2, from the
            Hugging Face hub. Or give another model's name there, or a folder. Needs the extra `embed`.
    """
    max_error = checked_limit("max_error", max_error)
    if not isinstance(embeddings, bool | str | os.PathLike):
        raise InputError(f"embeddings is True, a model's name on the hub, or a folder, not {embeddings!r:.40}")
    warnings = GroupedWarnings()
    reader = ExampleReader(columns or {}, warnings)
    examples, tests = reader.training(train)
    tests = tests if test is None else reader.test(test)
    _require_two_groups(examples, max_error, train)
    encoder = None if embeddings is False else OnnxEncoder.find(DEFAULT if embeddings is True else embeddings)
    trainer = _trainer(examples, tests, encoder)
    trained = trainer.train(max_error)
    measured = guesses(trained.model, tests) if tests else trained.held_back
    if encoder and trained.model.embeddings:  # Training's own encoder knows only these messages.
        trained = trained._replace(
            model=replace(trained.model, embeddings=replace(trained.model.embeddings, encoder=encoder))
        )
    notes = [*_caveats(examples, tests), *warnings.sentences(), *_warnings(trained.model, examples, tests)]
    result = _measured(trained, measured, "test" if tests else "calibration", notes)
    if trained.guarantee.threshold is None:
        return _without_threshold(result, find_remedy(trainer, trained))
    if tests and _breaks_limit(measured, trained.guarantee):
        return replace(result, status="limit_broken", reason=_why_broken(result, tests))
    return result


def _require_two_groups(examples: Sequence[Example], max_error: float, source: Examples) -> None:
    if len({each.unit for each in examples}) < 2:
        name = source if isinstance(source, str | os.PathLike) else "train"
        raise InputError(
            f"{name} has {'only one message or group' if examples else 'only test rows'}, and a limit of "
            f"{max_error * 100:g}% takes at least {2 * cases_needed(max_error):,} to train on"
        )


def _trainer(examples: Sequence[Example], tests: Sequence[Example], encoder: OnnxEncoder | None) -> Trainer:
    require_scikit_learn()
    if encoder is None:
        return Trainer(examples, fit_classifier, reserve=4)
    from tierroute.benchmarks.learn.kernel_fit import CachedEncoder, fit_with_embeddings

    labels_of(examples)  # A wrong column is refused before minutes are spent on embedding.
    cached = CachedEncoder(encoder, (each.text for each in [*examples, *tests]))
    # Embeddings need fewer messages for the fit, so more can go to the threshold.
    return Trainer(examples, partial(fit_with_embeddings, encoder=cached), reserve=9)


def _is_answered(guess: Guessed, guarantee: Threshold) -> bool:
    return guess.score is not None and guarantee.threshold is not None and guess.score >= guarantee.threshold


def _measured(
    trained: Trained, guessed: Sequence[Guessed], measured_on: Literal["test", "calibration"], warnings: list[str]
) -> Learning:
    answers = [each.is_right for each in guessed if _is_answered(each, trained.guarantee)]
    withheld = [each for each in guessed if not _is_answered(each, trained.guarantee)]
    return Learning(
        model=trained.model,
        guarantee=trained.guarantee,
        coverage=len(answers) / len(guessed),
        error=answers.count(False) / len(answers) if answers else None,
        cases=len(guessed),
        answered=len(answers),
        wrong=answers.count(False),
        measured_on=measured_on,
        fitted_on=trained.fitted_on,
        warnings=warnings,
        withheld_accuracy=sum(each.is_right for each in withheld) / len(withheld) if withheld else None,
        candidate_accuracy=sum(each.is_candidate for each in withheld) / len(withheld) if withheld else None,
    )


def _without_threshold(result: Learning, remedy: Remedy) -> Learning:
    found = result.guarantee
    if found.evidence < found.needed:
        least = f"Half of the messages or groups calibrate, so give at least {2 * found.needed:,}."
        found = found.model_copy(update={"reason": f"{found.reason} {least}"})
    reason = " ".join([str(found.reason), *remedy.sentences(found.limit)])
    return replace(result, guarantee=found, status="no_threshold", reason=reason, remedy=remedy)


def _breaks_limit(tested: Sequence[Guessed], guarantee: Threshold) -> bool:
    """An exact binomial test of whether a model that keeps the limit would be wrong so often."""
    from scipy.stats import binom

    answered = [each for each in tested if _is_answered(each, guarantee)]
    answers = [each.is_right for each in one_of_each_group(tested) if _is_answered(each, guarantee)]
    is_over = sum(not each.is_right for each in answered) > guarantee.limit * len(answered)
    return is_over and bool(binom.sf(answers.count(False) - 1, len(answers), guarantee.limit) < _BY_CHANCE)


def _why_broken(result: Learning, tests: Sequence[Example]) -> str:
    known = {*result.model.labels}
    cause = "Its messages may be of another kind than the training messages. Train on messages like them."
    if unknown := sum(each.label not in known for each in tests):
        cause = (
            f"Test messages with a label that the model was not fitted on: {unknown:,} of {len(tests):,}. "
            "Train on such messages too, under their own labels or one such as `other`."
        )
    return (
        f"The test breaks the limit of {result.guarantee.limit * 100:g}% by more than chance: {result.wrong:,} of "
        f"{result.answered:,} answers are wrong, which is {result.error:.1%}. {cause}"
    )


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
