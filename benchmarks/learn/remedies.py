"""What would give a model where a limit could not be guaranteed: a looser limit, or more labels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tierroute.benchmarks.learn.training import Trained, Trainer, one_of_each_group
from tierroute.benchmarks.threshold.api import cases_needed, chance_of_failing
from tierroute.schemas.errors import InputError

_LIMITS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
_FAILS_AT_MOST = 0.1
_MOST_GROWTH = 30
"""So many more labels make another model altogether, of which this one says nothing."""
_BY_CHANCE = 0.05


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """What would give a model. A field is `None` where nothing was found.

    Attributes:
        max_error: The strictest round limit at which these same messages give one.
        coverage: The share of its held-back messages that the model then answers.
        messages: An estimate of how many labelled messages in all the limit that was asked for takes.
    """

    max_error: float | None
    coverage: float | None
    messages: int | None

    def sentences(self, limit: float) -> Iterator[str]:
        if self.max_error is None:
            yield "No looser limit, up to 50%, gives a model either."
        else:
            yield (
                f"These messages do give a model at a limit of {self.max_error * 100:g}%, "
                f"which answers {self.coverage:.0%} of them."
            )
        if self.messages is None:
            yield f"They do not show how many labels a limit of {limit * 100:g}% would take."
        else:
            yield f"For {limit * 100:g}%, an estimated {self.messages:,} labelled messages in all should do."


def find_remedy(trainer: Trainer, failed: Trained) -> Remedy:
    looser = _strictest_that_works(trainer, failed.guarantee.limit)
    return Remedy(
        max_error=looser.guarantee.limit if looser else None,
        coverage=looser.guarantee.coverage if looser else None,
        messages=_messages_needed(trainer, failed),
    )


def _strictest_that_works(trainer: Trainer, limit: float) -> Trained | None:
    """Each is really trained, since another limit can hold back other messages."""
    for looser in _LIMITS:
        if looser > limit and trainer.held_back(trainer.groups, looser) >= cases_needed(looser):
            try:
                trained = trainer.train(looser)
            except InputError:  # With fewer held back, the rest can have too many labels.
                return None
            if trained.guarantee.threshold is not None:
                return trained
    return None


def _messages_needed(trainer: Trainer, failed: Trained) -> int | None:
    """Enough to show the limit, if four times the labels halve the mistakes among the surest answers."""
    limit = failed.guarantee.limit
    cuts = _promising_cuts(failed)
    groups = max(trainer.groups, 2 * cases_needed(limit))
    most = groups * _MOST_GROWTH
    while cuts and (groups := math.ceil(groups * 1.25)) <= most:
        held, shrink = trainer.held_back(groups, limit), math.sqrt(trainer.groups / groups)
        accepted, risks = [round(held * share) for share, _ in cuts], [risk * shrink for _, risk in cuts]
        if min(chance_of_failing(accepted, risks, limit)) <= _FAILS_AT_MOST:
            messages = groups * (failed.fitted_on + len(failed.held_back)) / trainer.groups
            return int(float(f"{messages:.2g}"))
    return None


def _promising_cuts(failed: Trained) -> list[tuple[float, float]]:
    """Shares of the surest answers, each with its error. The best of all would mostly be luck, so only a few are tried.

    One that is clearly over the limit is left out: wrong labels may be the cause, which more of them do not cure.
    """
    from scipy.stats import binom

    cases, cuts = one_of_each_group(failed.held_back), []
    ranked = sorted((each for each in cases if each.score), key=lambda each: -(each.score or 0))
    for count in {len(ranked) * fifths // 5 for fifths in range(1, 6)} - {0}:
        wrong = sum(not each.is_right for each in ranked[:count])
        if binom.sf(wrong - 1, count, failed.guarantee.limit) >= _BY_CHANCE:
            cuts.append((count / len(cases), (wrong + 0.5) / (count + 1)))
    return cuts
