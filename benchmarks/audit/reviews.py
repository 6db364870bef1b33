"""What the sampled reviews say of the answers that were not reviewed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tierroute.benchmarks.audit.report import Estimate, Lapse, Rise, SampledEdge, Status, VersionEstimate, WeekEstimate
from tierroute.benchmarks.audit.runs import Run
from tierroute.benchmarks.statistics.sequential import has_risen, lower_bound, share_of, start_of_rise, upper_bound
from tierroute.schemas.runs import SampleOutcome

K = TypeVar("K", bound=Hashable)

FALSE_ALARMS = 0.04
"""For all sampled edges and all looks together. The traffic has the rest of 5%."""
_INTERVAL_MISSES = 0.05
_LAPSE_RUNS = 100
_LAPSE_BY_CHANCE = 1e-6


class _Answer(NamedTuple):
    """One run that matched a sampled edge. Its `number` counts its router's runs that succeeded or matched one."""

    number: int
    at: datetime
    version: str | None
    rate: float
    outcome: SampleOutcome


class _Key(NamedTuple):
    name: str | None
    step: str
    to: str
    when: str


def sampled_edges(runs: Iterable[Run], limit: float | None) -> list[SampledEdge]:
    """In the order in which they first appear, so that a new edge changes no other's test."""
    answers: defaultdict[_Key, list[_Answer]] = defaultdict(list)
    counted: Counter[str | None] = Counter()
    for run in runs:
        counted[run.name] += run.succeeded or bool(run.route.samples)  # One that is under way may yet match.
        for line in run.route.samples:
            key = _Key(run.name, line.step, line.to, line.when)
            answers[key].append(_Answer(counted[run.name], run.started_at, run.version, line.rate, line.outcome))
    return [
        _audited(key, each, _lapse(each, counted[key.name]), limit, rank)
        for rank, (key, each) in enumerate(answers.items())
    ]


def alarms(overturned: ArrayLike, limit: float, rank: int) -> NDArray[np.bool_]:
    """After each review of the edge with this rank, whether there is an alarm."""
    return has_risen(overturned, limit, FALSE_ALARMS * float(share_of(rank)))


def interval(overturned: ArrayLike, unknown: ArrayLike, drawn: ArrayLike, rank: int = 0) -> NDArray[np.float64]:
    """For the sample rate with this rank. Unknown verdicts are upheld at the lower end, overturned at the upper."""
    alpha = _INTERVAL_MISSES / 2 * share_of(rank)
    return np.array([lower_bound(overturned, drawn, alpha), upper_bound(np.add(overturned, unknown), drawn, alpha)])


def _audited(key: _Key, answers: Sequence[_Answer], lapse: Lapse | None, limit: float | None, rank: int) -> SampledEdge:
    total, drawn = _estimate(answers), [each for each in answers if each.outcome != "not_drawn"]
    rise = None if limit is None else _rise(drawn, limit, rank)
    versions, weeks = _groups(answers, lambda each: each.version), _groups(answers, _week)
    status: Status | None = None
    if limit is not None:
        status = "alarm" if rise else "too_little_data" if lapse else _status_short_of_alarm(total, drawn, limit, rank)
    return SampledEdge(
        **key._asdict(),
        status=status,
        rise=rise,
        lapse=lapse,
        total=total,
        by_version=[VersionEstimate(version=version, **vars(_estimate(each))) for version, each in versions.items()],
        by_week=[WeekEstimate(week=week, **vars(_estimate(each))) for week, each in weeks.items()],
    )


def _rise(drawn: Sequence[_Answer], limit: float, rank: int) -> Rise | None:
    """A review with no verdict counts as upheld here, so that it can cause no false alarm."""
    overturned = [each.outcome == "overturned" for each in drawn]
    if not (drawn and alarms(overturned, limit, rank)[-1]):
        return None
    start = start_of_rise(overturned, limit)
    return Rise(since=drawn[start].at, reviews=len(drawn) - start, overturned=sum(overturned[start:]))


def _lapse(answers: Sequence[_Answer], router_runs: int) -> Lapse | None:
    """Old reviews must not vouch for a deploy that has lost the edge. One that seldom matches may have long gaps."""
    first, last = answers[0], answers[-1]
    if (unmatched := router_runs - last.number) < _LAPSE_RUNS:
        return None
    chance_that_all_came_early = ((last.number - first.number) / (router_runs - first.number)) ** (len(answers) - 1)
    return Lapse(since=last.at, runs=unmatched) if chance_that_all_came_early < _LAPSE_BY_CHANCE else None


def _status_short_of_alarm(total: Estimate, drawn: Sequence[_Answer], limit: float, rank: int) -> Status:
    """Nor may such reviews hide a rise: after a long good stretch, the interval alone would hardly show them."""
    if total.interval[1] > limit or alarms([each.outcome != "upheld" for each in drawn], limit, rank)[-1]:
        return "too_little_data"
    return "ok"


def _estimate(answers: Sequence[_Answer]) -> Estimate:
    """Each sample rate is a stratum, which weighs as much as the answers that it left unreviewed."""
    by_rate = _groups(answers, lambda each: each.rate)
    strata = [Counter(each.outcome for each in group) for group in by_rate.values()]
    runs = np.array([stratum.total() for stratum in strata])
    unreviewed, upheld, overturned = (
        np.array([stratum[outcome] for stratum in strata]) for outcome in ("not_drawn", "upheld", "overturned")
    )
    drawn, reviews = runs - unreviewed, upheld + overturned
    weights = unreviewed if unreviewed.any() else runs
    ends = [interval(*counts, rank) for rank, counts in enumerate(zip(overturned, drawn - reviews, drawn, strict=True))]
    low, high = np.average(ends, axis=0, weights=weights)
    known = weights * (reviews > 0)
    counts = sum(strata, Counter[SampleOutcome]())
    return Estimate(
        runs=len(answers),
        reviews=int(reviews.sum()),
        overturned=counts["overturned"],
        failed=counts["failed"],
        open=counts["open"],
        by_fallback=counts["fallback_upheld"] + counts["fallback_overturned"],
        overturned_by_fallback=counts["fallback_overturned"],
        sample_rates=[*by_rate],
        rate=float(np.average(overturned / np.maximum(reviews, 1), weights=known)) if known.any() else None,
        interval=(float(low), float(high)),
    )


def _week(answer: _Answer) -> str:
    year, week, _ = answer.at.isocalendar()
    return f"{year}-W{week:02}"


def _groups(answers: Iterable[_Answer], key: Callable[[_Answer], K]) -> dict[K, list[_Answer]]:
    groups = defaultdict(list)
    for answer in answers:
        groups[key(answer)].append(answer)
    return groups
