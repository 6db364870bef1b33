"""The cheapest threshold on a score that keeps a risk under a limit, with 95% confidence."""

import math
import random
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from numbers import Real
from typing import Any, Literal, NamedTuple

from tierroute.schemas.errors import InputError
from tierroute.schemas.results import Value

CAVEAT = "The guarantee holds only for traffic like the calibration cases."
_DOUBT = 0.05
_MAX_STARTS = 4
_LAST_START = 0.6
_NEVER = -math.inf


class Threshold(Value):
    """A threshold on a score, and the guarantee that comes with it.

    An answer is accepted if its score is `comparison` to `threshold`. With no threshold, `reason` says why.

    Attributes:
        risk: What is held under `limit`: the `error` among accepted cases, or the share of wrong answers `missed`.
        coverage: The share of the given cases that is accepted. `error` and `missed` are measured on them too.
        evidence: The independent cases that the guarantee rests on: one for each group, and for `missed` a wrong one.
        needed: The least `evidence` that could show this limit, which is with no miss.
    """

    threshold: float | None
    comparison: Literal["ge", "le"]
    risk: Literal["error", "missed"]
    limit: float
    confidence: float = 1 - _DOUBT
    coverage: float
    error: float | None
    missed: float | None
    cases: int
    evidence: int
    needed: int
    reason: str | None
    caveat: str = CAVEAT


class _Scored(NamedTuple):
    """One case, with its score turned so that a higher one is accepted sooner."""

    score: float
    wrong: bool
    group: Hashable


class _Cut(NamedTuple):
    """What a threshold at `score` accepts."""

    score: float
    accepted: int
    wrong: int


def find_threshold(
    scores: Iterable[float | None],
    correct: Iterable[bool],
    *,
    max_error: float | None = None,
    max_missed: float | None = None,
    groups: Iterable[Hashable] | None = None,
    accept: Literal["high", "low"] = "high",
) -> Threshold:
    """The threshold that accepts the most answers within one limit. It holds only for traffic like these cases.

    Args:
        scores: One for each case, from a model that was not fitted on it. `None` is never accepted, as on an edge.
        correct: Whether the answer that would be accepted was right.
        max_error: The limit on the share of accepted answers that are wrong.
        max_missed: The limit on the share of wrong answers that are accepted, and so miss their escalation.
        groups: Cases of one group count as one piece of evidence. `None` is no group.
        accept: Which end of the scores is accepted.
    """
    if (max_error is None) == (max_missed is None):
        raise InputError("give one limit: max_error or max_missed")
    if accept not in ("high", "low"):
        raise InputError(f"accept is 'high' or 'low', not {accept!r}")
    on_error, sign = max_missed is None, 1 if accept == "high" else -1
    limit = checked_limit("max_error", max_error) if on_error else checked_limit("max_missed", max_missed)
    cases = _cases([*scores], [*correct], None if groups is None else [*groups], sign)
    return _threshold(cases, limit, on_error=on_error, sign=sign)


def threshold_from(
    start: int | None, scores: list[float | None], correct: list[bool], groups: list[str], max_error: float
) -> Threshold:
    """As `find_threshold`, with a search that starts at that many accepted cases. These cases must not choose it."""
    return _threshold(_cases(scores, correct, groups, 1), max_error, on_error=True, sign=1, start=start)


def likeliest_start(mistakes: Sequence[bool], cases: int, limit: float) -> int:
    """Where a search on so many cases is likeliest to pass, going by the mistakes of others, from the surest down."""
    import numpy as np

    accepted = np.arange(1, cases + 1)
    alike = np.ceil(accepted * len(mistakes) / cases).astype(int)
    risks = (np.cumsum(mistakes)[alike - 1] + 1) / (alike + 1)
    return int(np.argmin(chance_of_failing(accepted.tolist(), risks.tolist(), limit))) + 1


def chance_of_failing(accepted: Sequence[int], risks: Sequence[float], limit: float) -> list[float]:
    """The chance that so many accepted cases do not show the limit, if each is wrong at that risk."""
    import numpy as np
    from scipy.stats import binom

    return list(np.ravel(binom.sf(binom.ppf(_DOUBT, accepted, limit) - 1, accepted, risks)).tolist())


def _threshold(cases: list[_Scored], limit: float, *, on_error: bool, sign: int, start: int | None = None) -> Threshold:
    evidence = _one_of_each_group(case for case in cases if on_error or case.wrong)
    cuts, wrong = _cuts(cases), sum(case.wrong for case in cases)
    shown = _safe_by_error(evidence, limit, start) if on_error else _safe_by_misses(evidence, cuts, limit)
    # The evidence weighs groups alike. A large group that breaks the limit by itself must not be hidden by that.
    safe = [cut for cut in cuts if cut.score in shown and cut.wrong <= limit * (cut.accepted if on_error else wrong)]
    best = safe[-1] if safe else None
    return Threshold(
        threshold=sign * best.score if best else None,
        comparison="ge" if sign > 0 else "le",
        risk="error" if on_error else "missed",
        limit=limit,
        coverage=best.accepted / len(cases) if best else 0,
        error=best.wrong / best.accepted if best else None,
        missed=best.wrong / wrong if best and wrong else None,
        cases=len(cases),
        evidence=len(evidence),
        needed=cases_needed(limit),
        reason=None if best else _why_none(len(evidence), limit, on_error=on_error),
    )


def cases_needed(limit: float, doubt: float = _DOUBT) -> int:
    """How many cases with no miss show that the rate of misses is under the limit."""
    return math.ceil(math.log(doubt) / math.log1p(-limit))


def checked_limit(name: str, limit: object) -> float:
    if not isinstance(limit, Real) or not 1e-9 <= float(limit) < 1:
        raise InputError(f"{name} is a fraction above 0 and below 1, such as 0.02 for 2%, not {limit!r}")
    return float(limit)


def _safe_by_error(evidence: Sequence[_Scored], limit: float, start: int | None) -> set[float]:
    """Exact binomial tests in a fixed order, from strict to loose, which stop at the first that fails.

    So the search spends the 5% only once. But one early mistake would end it, so it starts again at a few places that
    are fixed beforehand. They share the 5%, and a search that reaches the next start carries its share on.
    A `start` that was chosen from other cases has all of the 5%.
    """
    cuts = _cuts(evidence)
    accepted = [cut.accepted for cut in cuts]
    p_values = _p_values([cut.wrong for cut in cuts], accepted, limit)
    ranks = _starts(len(evidence), limit) if start is None else [start]
    starts = Counter(bisect_left(accepted, rank) for rank in ranks)
    safe, doubt = set(), 0.0
    for index, (cut, p_value) in enumerate(zip(cuts, p_values, strict=True)):
        doubt += starts[index] * _DOUBT / len(ranks)
        if doubt and p_value <= doubt:
            safe.add(cut.score)
        else:
            doubt = 0
    return safe


def _starts(cases: int, limit: float) -> list[int]:
    """Numbers of accepted cases. They must not depend on which cases were wrong."""
    count = min(_MAX_STARTS, (cases // cases_needed(limit)).bit_length())
    if count <= 1:
        return [cases_needed(limit)]
    first = cases_needed(limit, _DOUBT / count)
    growth = max(1, _LAST_START * cases / first)
    return [round(first * growth ** (step / (count - 1))) for step in range(count)]


def _safe_by_misses(wrong: Sequence[_Scored], cuts: Sequence[_Cut], limit: float) -> set[float]:
    """Misses only grow as the threshold falls, so this is one exact bound on a quantile of the wrong cases' scores."""
    ranked = sorted((case.score for case in wrong), reverse=True)
    passing = sum(p <= _DOUBT for p in _p_values(range(len(ranked)), [len(ranked)], limit))
    return {cut.score for cut in cuts if passing and cut.score > ranked[passing - 1]}


def _p_values(misses: Sequence[int], cases: Sequence[int], limit: float) -> list[float]:
    """The chance of so few misses, were the true rate at the limit."""
    import numpy as np
    from scipy.stats import binom

    return list(np.ravel(binom.cdf(misses, cases, limit)).tolist())


def _cuts(cases: Iterable[_Scored]) -> list[_Cut]:
    """From strict to loose. Cases with one score are accepted together, as no edge can tell them apart."""
    ranked = sorted((case for case in cases if case.score != _NEVER), key=lambda case: -case.score)
    cuts, accepted, wrong = [], 0, 0
    for score, tied in groupby(ranked, key=lambda case: case.score):
        mistakes = [case.wrong for case in tied]
        accepted, wrong = accepted + len(mistakes), wrong + sum(mistakes)
        cuts.append(_Cut(score, accepted, wrong))
    return cuts


def _one_of_each_group(cases: Iterable[_Scored]) -> list[_Scored]:
    """These are independent, however alike the cases of a group are."""
    members = defaultdict(list)
    for case in cases:
        members[case.group].append(case)
    chance = random.Random(0)
    return [chance.choice(group) for group in members.values()]


def _cases(scores: list[Any], correct: list[Any], groups: list[Any] | None, sign: int) -> list[_Scored]:
    for name, given in (("correct", correct), ("groups", groups)):
        if given is not None and len(given) != len(scores):
            raise InputError(f"there are {len(scores):,} scores, and {name} has {len(given):,} values")
    return list(_checked(zip(scores, correct, groups or [None] * len(scores), strict=True), sign))


def _checked(rows: Iterable[tuple[Any, Any, Any]], sign: int) -> Iterator[_Scored]:
    for index, (score, correct, group) in enumerate(rows):
        if score is not None and not (isinstance(score, Real) and math.isfinite(score)):
            raise InputError(f"scores[{index}] is {score!r:.40}; give a finite number, or None")
        if correct not in (True, False):
            raise InputError(f"correct[{index}] is {correct!r:.40}; give True or False")
        yield _Scored(
            _NEVER if score is None else sign * float(score), not correct, object() if group is None else group
        )


def _why_none(evidence: int, limit: float, *, on_error: bool) -> str:
    needed, percent = cases_needed(limit), f"{limit * 100:g}%"
    unit = "independent cases" if on_error else "independent cases with a wrong answer"
    if evidence < needed:
        return f"Too few cases: a limit of {percent} takes {needed:,} {unit} and no miss, and there are {evidence:,}."
    return (
        f"No threshold could be shown to keep a limit of {percent} on {evidence:,} {unit}. "
        "It takes more cases, a higher limit, or a score that better tells right from wrong."
    )
