"""Audits stored runs, and says in one word how they stand."""

from collections.abc import Iterable

from tierroute.benchmarks.audit import words
from tierroute.benchmarks.audit.report import Audit, SampledEdge, Status, Traffic
from tierroute.benchmarks.audit.reviews import sampled_edges
from tierroute.benchmarks.audit.runs import read_runs
from tierroute.benchmarks.audit.traffic import traffic_of
from tierroute.benchmarks.statistics.sequential import SPLIT_EVERY
from tierroute.router.store import Store
from tierroute.schemas.errors import InputError
from tierroute.schemas.runs import RunInfo

MAX_SHIFT = 0.05
_RUNS_FOR_TRAFFIC = 2 * SPLIT_EVERY


def audit_runs(
    store: Store, newest_first: Iterable[RunInfo], *, max_overturned: float | None, max_shift: float = MAX_SHIFT
) -> Audit:
    if max_overturned is not None and not 0 < max_overturned < 1:
        raise InputError(f"--max-overturned is a share above 0 and below 1, such as 0.05, not {max_overturned:g}")
    if not 0 <= max_shift <= 1:
        raise InputError(f"--max-shift is a share from 0 to 1, such as 0.05, not {max_shift:g}")
    evidence = read_runs(store, newest_first)
    edges, traffic = sampled_edges(evidence.runs, max_overturned), traffic_of(evidence.runs, max_shift)
    status, reasons = _conclusion(edges, traffic, max_overturned)
    return Audit(
        status=status,
        reasons=reasons,
        simulated=evidence.simulated,
        runs=len(evidence.runs),
        forks_left_out=evidence.forks_left_out,
        simulated_left_out=evidence.simulated_left_out,
        max_overturned=max_overturned,
        max_shift=max_shift,
        sampled_edges=edges,
        traffic=traffic,
    )


def _conclusion(edges: list[SampledEdge], traffic: list[Traffic], limit: float | None) -> tuple[Status, list[str]]:
    def findings(status: Status) -> list[str]:
        return [words.finding(edge, limit) for edge in edges if limit and edge.status == status]

    if alarms := [*findings("alarm"), *words.shifts(traffic)]:
        return "alarm", alarms
    if gaps := findings("too_little_data") or _gaps(edges, traffic, limit):
        return "too_little_data", gaps
    return "ok", [*findings("ok"), _too_few_runs(traffic) or "No shift in the traffic was found."]


def _gaps(edges: list[SampledEdge], traffic: list[Traffic], limit: float | None) -> list[str]:
    """A job that has checked nothing must not say that all is well."""
    if not traffic:
        return ["There are no runs to audit. If you expected some, check --store and the filters."]
    if edges and limit is None:
        return ["There is no limit to hold the reviews to. Give one with --max-overturned."]
    if limit and not edges:
        return ["No run has matched a sampled edge that leads to a review."]
    return [gap] if not edges and (gap := _too_few_runs(traffic)) else []


def _too_few_runs(traffic: list[Traffic]) -> str | None:
    if max(edge.runs for edge in traffic) >= _RUNS_FOR_TRAFFIC:
        return None
    return f"No step has had {_RUNS_FOR_TRAFFIC} runs, so it is too early to tell of a shift in the traffic."
