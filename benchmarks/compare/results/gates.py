"""What bars a design from being recommended, however accurate it is."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tierroute.benchmarks.cases.warnings import some_of
from tierroute.benchmarks.compare.results.figures import Cases, escalation_of, unit_of
from tierroute.benchmarks.compare.results.report import DesignReport
from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.benchmarks.statistics.paired import sign_flip_test

_ALPHA = 0.05
_MOST_IDS = 3


def failed_gates(
    design: DesignReport, own: Sequence[Trial], baseline: Sequence[Trial], cases: Cases, escalation: Mapping[str, Any]
) -> Iterator[str]:
    """Each in words that follow the design's name."""
    required = {case.id for case in cases.values() if case.must_pass}
    if failed := list(dict.fromkeys(each.case for each in own if each.outcome == "wrong" and each.case in required)):
        yield f"fails {len(failed):,} of {len(required):,} must-pass cases ({some_of(failed, _MOST_IDS)})"
    if (counts := design.escalations) and counts.missed:
        missed = f"misses {counts.missed:,} of {counts.due:,} escalations"
        if 2 * counts.missed > counts.due:
            yield missed
        elif _misses_more(own, baseline, cases, escalation):
            yield f"{missed}, clearly more than the baseline"


def _misses_more(own: Sequence[Trial], baseline: Sequence[Trial], cases: Cases, escalation: Mapping[str, Any]) -> bool:
    """Escalations are often too few to move the accuracy, so they get a paired test of their own."""
    extra: defaultdict[object, int] = defaultdict(int)
    for pair in zip(own, baseline, strict=True):
        if all(trial.outcome != "dropped" for trial in pair):
            case = cases[pair[0].case]
            ours, theirs = (escalation_of(trial, case, escalation) == (True, False) for trial in pair)
            extra[unit_of(case)] += ours - theirs
    return sum(extra.values()) > 0 and sign_flip_test(list(extra.values())) <= _ALPHA
