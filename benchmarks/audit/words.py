"""An audit's findings as sentences."""

from collections.abc import Iterator

from tierroute.benchmarks.audit.report import Audit, Estimate, SampledEdge, Traffic


def edge_label(edge: SampledEdge) -> str:
    return f"{_router(edge.name)}{edge.step} -> {edge.to}" + (f" ({edge.when})" if edge.when else "")


def traffic_label(edge: Traffic) -> str:
    way = (f"{edge.to} (on an error)" if edge.to else "failure") if edge.failed else edge.to or "end"
    return f"{_router(edge.name)}{edge.step} -> {way}"


def interval_text(estimate: Estimate) -> str:
    return "{:.1%} to {:.1%}".format(*estimate.interval)


def finding(edge: SampledEdge, limit: float) -> str:
    label, total, allowed = edge_label(edge), edge.total, f"{limit * 100:g}%"
    if rise := edge.rise:
        count = f"{rise.overturned:,} of {rise.reviews:,} sampled answers since {rise.since:%Y-%m-%d %H:%M} UTC"
        return f"{label}: the rate has been above {allowed}. The reviewer overturned {count}."
    if lapse := edge.lapse:
        unmatched = f"none of the {lapse.runs:,} runs since {lapse.since:%Y-%m-%d %H:%M} UTC has matched this edge"
        return f"{label}: {unmatched}. If you removed or changed it on purpose, move --since past that time."
    if edge.status == "ok":
        return f"{label}: at most {total.interval[1]:.1%} would be overturned, and the limit is {allowed}."
    unknown = total.failed + total.open + total.by_fallback
    if total.interval[1] <= limit:
        return f"{label}: reviews with no verdict could be hiding a rise above {allowed}. There are {unknown:,} in all."
    counts = f"{total.reviews:,} with a verdict, {unknown:,} without"
    return f"{label}: the reviews so far ({counts}) put the rate at {interval_text(total)}. The limit is {allowed}."


def shifts(traffic: list[Traffic]) -> Iterator[str]:
    for edge in traffic:
        if shift := edge.shift:
            change = f"from {shift.before:.1%} to {shift.after:.1%}, at about {shift.since:%Y-%m-%d %H:%M} UTC"
            yield f"{traffic_label(edge)}: its share of the step's runs went {change}."


def left_out(audit: Audit) -> Iterator[str]:
    if audit.forks_left_out:
        yield f"Forks left out, as they repeat a message: {audit.forks_left_out:,}."
    if audit.simulated_left_out:
        yield f"Simulated runs left out: {audit.simulated_left_out:,}."


def _router(name: str | None) -> str:
    return f"{name}: " if name else ""
