"""Scores a trial, by the fields that its case expects, by the user's scorer, or by a judge."""

import logging
from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Any

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.matching import matches, value_at
from tierroute.benchmarks.compare.results.trial import DROPPED_SUBTYPES, Judged, Trial
from tierroute.router.threads import call_user_code, within
from tierroute.schemas.errors import describe

logger = logging.getLogger("tierroute")

Scorer = Callable[[Case, Any], bool | Awaitable[bool]]

_SCORER_SECONDS = 600


async def score(trial: Trial, case: Case, scorer: Scorer | None) -> None:
    trial.outcome, trial.draft_is_correct, trial.judge = "dropped", None, None
    if trial.subtype in DROPPED_SUBTYPES:
        return
    try:
        is_correct = trial.subtype == "success" and await _is_correct(case, trial.output, scorer)
    except Exception as error:
        logger.info("the scorer failed on case %s", case.id, exc_info=True)
        trial.reason = f"the scorer failed: {describe(error)}"
        return
    trial.outcome = "correct" if is_correct else "wrong"
    trial.reason = None if trial.subtype == "success" else trial.reason
    if trial.reviews and trial.draft is not None:
        try:
            is_same = trial.subtype == "success" and trial.draft == trial.output
            trial.draft_is_correct = is_correct if is_same else await _is_correct(case, trial.draft, scorer)
        except Exception:  # A draft need not have the output's type, and the trial's own score stands.
            logger.info("the scorer failed on the draft of case %s", case.id, exc_info=True)


async def score_by_judge(trial: Trial, judged: Callable[[Any], Awaitable[Judged]]) -> None:
    """What a judge raises, such as for a stale recording, stops the comparison as a design's would."""
    trial.outcome, trial.draft_is_correct, trial.judge = "dropped", None, None
    if trial.subtype in DROPPED_SUBTYPES:
        return
    if trial.subtype == "success":
        trial.judge = found = await judged(trial.output)
        trial.simulated |= found.simulated
        trial.reason = None if found.passed is not None else f"the judge gave no verdict: {found.reason}"
        if found.passed is None:
            return
    trial.outcome = "correct" if trial.judge and trial.judge.passed else "wrong"
    if trial.reviews and trial.draft is not None:
        trial.draft_is_correct = (await judged(trial.draft)).passed


def matches_labels(case: Case, output: Any) -> bool:
    return all(matches(expected, value_at(output, path)) for path, expected in case.expected.items())


async def _is_correct(case: Case, output: Any, scorer: Scorer | None) -> bool:
    if scorer is None:
        return matches_labels(case, output)
    verdict = await within(_SCORER_SECONDS, call_user_code(scorer, case, deepcopy(output)))
    if verdict not in (True, False):
        raise TypeError(f"it must return True or False, not {verdict!r:.40}")
    return bool(verdict)
