"""A design's verdict against the baseline in words, and the phrases that a recommendation shares with it."""

from collections.abc import Sequence

from tierroute.benchmarks.compare.results.report import Contrast


def sentence(found: Contrast, margin: float) -> str:
    if found.difference is None:
        return f"{found.design} and {found.baseline} have no scored case in common."
    low, high = (100 * bound for bound in found.interval)
    evidence = f"{100 * found.difference:+z.1f} points, from {low:+z.1f} to {high:+z.1f}, on {found.cases:,} cases"
    claim = {
        "better": "is more accurate than",
        "non_inferior": f"is at most {100 * margin:g} points less accurate than",
        "worse": "is less accurate than",
        "inconclusive": "cannot yet be told from",
    }[found.verdict]
    more = f" At these rates, about {found.cases_needed:,} cases would settle it." if found.cases_needed else ""
    cost = "" if found.cost_ratio is None else f", and costs {cost_change(found.cost_ratio)}"
    return f"{found.design} {claim} {found.baseline} ({evidence}){cost}.{more}"


def cost_change(ratio: float) -> str:
    if abs(ratio - 1) < 0.005:
        return "the same"
    if ratio >= 2:
        return f"{ratio:.1f} times as much"
    return f"{min(abs(ratio - 1), 0.99 if 0 < ratio < 1 else 1):.0%} {'less' if ratio < 1 else 'more'}"


def listed(parts: Sequence[str]) -> str:
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if parts[1:] else parts[0]
