"""Shows a comparison in 100 columns."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal

from tierroute.benchmarks.cases.warnings import some_of
from tierroute.benchmarks.compare.ci_gate import Gate
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.figures import NO_ANSWER
from tierroute.benchmarks.compare.results.judge_report import judge_in_words
from tierroute.benchmarks.compare.results.recommendation import caveat_on
from tierroute.benchmarks.compare.results.report import Contrast, DesignReport
from tierroute.cli.shared.terminal import SIMULATED, WIDTH, one_line, say, say_paragraph, say_table
from tierroute.schemas.money import exact_arithmetic
from tierroute.steps.costs.ceiling import dollars

_LABEL_WIDTH, _CELL_WIDTH = 26, 22
_MOST_IDS, _MOST_CONFUSIONS = 10, 5

Row = tuple[str, Callable[[DesignReport], str]]


@exact_arithmetic
def show_comparison(comparison: Comparison) -> None:
    if comparison.simulated:
        say_paragraph(SIMULATED, fg="yellow")
        say()
    advice, *points = comparison.recommendation.reason.split("\n")
    say_paragraph(advice, bold=True)
    for point in points:
        say_paragraph(point)
    if not comparison.complete:
        say_paragraph("The cap stopped the comparison early. With a higher --max-usd, it goes on.", fg="yellow")
    rows, designs = list(_rows(comparison)), comparison.designs
    abreast = _abreast(rows, designs)
    for start in range(0, len(designs), abreast):
        say()
        _table(rows, designs[start : start + abreast])
    for found, design in zip(comparison.comparisons, designs[1:], strict=True):
        _show_contrast(found, design)
    for design in designs:
        _show_details(design)
    if comparison.judge:
        say()
        say_paragraph("The judge", bold=True)
        for line in judge_in_words(comparison.judge):
            say_paragraph(line, indent="  ")
    for warning in comparison.warnings:
        say()
        say_paragraph(warning, fg="yellow")


def show_gate(gate: Gate) -> None:
    say()
    say(f"Gate: {gate.status}" + (" (simulated)" if gate.simulated else ""), bold=True)
    for check in (check for check in gate.checks if check.status != "pass"):
        say_paragraph(f"{check.status}: {check.design}, {check.name}: {check.detail}", indent="  ")


def _rows(comparison: Comparison) -> Iterator[Row]:
    designs = comparison.designs
    yield "scored", lambda d: _of(d.cases, d.attempted)
    yield "correct", lambda d: _of(d.correct, d.cases)
    yield "accuracy", lambda d: _share(d.accuracy)
    yield "  95% interval", lambda d: " to ".join(map(_share, d.interval)) if d.interval else "-"
    yield "ended with no answer", lambda d: _of(sum(d.failures.values()), d.cases)
    yield "recovered by an error edge", lambda d: _of(d.recovered, d.cases)
    if any(design.recovered for design in designs):
        yield "  of those, correct", lambda d: _of(d.recovered_correct, d.recovered)
    yield "cost of those scored", lambda d: _usd(d.cost_usd)
    yield "  per case", lambda d: _usd(d.cost_per_case_usd)
    yield "  per correct case", lambda d: _usd(d.cost_per_correct_usd)
    yield "  dearest case", lambda d: _usd(d.dearest_case_usd)
    yield "  worst case, by budgets", lambda d: _usd(d.worst_case_usd)
    yield "latency p50, p95", _latencies
    yield "model calls", lambda d: f"{d.model_calls:,}"
    yield from _counts("  {}", designs, lambda d: d.stop_reasons, lambda d: d.model_calls)
    yield "tool calls", lambda d: f"{d.tool_calls:,}"
    yield "questions asked", lambda d: f"{d.questions:,}"
    yield "cache hit rate", lambda d: _share(d.cache_hit_rate)
    yield from _counts("reached {}", designs, lambda d: d.reached, lambda d: d.cases)
    if any(design.escalations for design in designs):
        yield "missed escalations", lambda d: _of(e.missed, e.due) if (e := d.escalations) else "-"
        yield "needless escalations", lambda d: _of(e.needless, e.not_due) if (e := d.escalations) else "-"
    if any(design.review for design in designs):
        yield "drafts the review fixed", lambda d: _of(r.fixed, r.reviewed) if (r := d.review) else "-"
        yield "drafts the review broke", lambda d: _of(r.broke, r.reviewed) if (r := d.review) else "-"
        yield "review's cost per fix", lambda d: _usd(d.review.usd_per_fix if d.review else None)


def _counts(
    label: str,
    designs: Sequence[DesignReport],
    counts: Callable[[DesignReport], Mapping[str, int]],
    total: Callable[[DesignReport], int],
) -> Iterator[Row]:
    def row(name: str) -> Row:
        return label.format(name.removeprefix("claude-")), lambda d: _of(counts(d).get(name, 0), total(d))

    return map(row, sorted({name for design in designs for name in counts(design)}))


def _abreast(rows: Sequence[Row], designs: Sequence[DesignReport]) -> int:
    """As few tables as the cells allow, of about the same size."""
    widest = max(len(text) for design in designs for text in (design.name, *(cell(design) for _, cell in rows)))
    room = (WIDTH - _LABEL_WIDTH - 2) // (min(widest, _CELL_WIDTH) + 2)
    return math.ceil(len(designs) / math.ceil(len(designs) / room))


def _table(rows: Iterable[Row], designs: Sequence[DesignReport]) -> None:
    width = (WIDTH - _LABEL_WIDTH - 2) // len(designs) - 2
    header = ["", *(_fitted(design.name, width) for design in designs)]
    cells = [[_fitted(label, _LABEL_WIDTH), *(_fitted(cell(d), width) for d in designs)] for label, cell in rows]
    say_table(header, cells, align="<" + ">" * len(designs))


def _show_contrast(found: Contrast, design: DesignReport) -> None:
    say()
    caveat = f", but {why}" if (why := caveat_on(found, design)) else ""
    say_paragraph(f"{found.design} against {found.baseline}: {found.verdict}{caveat}", bold=True)
    if found.difference is None:
        return
    low, high = (100 * bound for bound in found.interval)
    groups = f" in {found.units:,} groups" if found.units < found.cases else ""
    interval = f"{100 * found.confidence:.3g}% interval {low:+z.1f} to {high:+z.1f}"
    figures = f"{100 * found.difference:+z.1f} points, {interval}, p = {found.p_value:.3g}"
    say_paragraph(f"{figures}, on {found.cases:,} cases{groups}", indent="  ")
    for word, ids in (("better", found.better_on), ("worse", found.worse_on)):
        if ids:
            say_paragraph(f"{word} on {len(ids):,}: {some_of(ids, _MOST_IDS)}", indent="  ")


def _show_details(design: DesignReport) -> None:
    if lines := list(_details(design)):
        say()
        say_paragraph(design.name, bold=True)
    for line in lines:
        say_paragraph(line, indent="  ")


def _details(design: DesignReport) -> Iterator[str]:
    if design.failures:
        yield "no answer: " + ", ".join(f"{count:,} {subtype}" for subtype, count in design.failures.items())
    for path, table in design.confusion.items():
        slips = [(count, wanted, said) for wanted, row in table.items() for said, count in row.items()]
        slips = sorted((slip for slip in slips if slip[2] not in (slip[1], NO_ANSWER)), reverse=True)
        if common := [
            f"{_fitted(said, 30)} for {_fitted(wanted, 30)} ({n:,})" for n, wanted, said in slips[:_MOST_CONFUSIONS]
        ]:
            yield f"most often wrong in {path}: {', '.join(common)}"
    if mix := design.mix:
        shares = " and ".join(f"{share:.0%} {name}" for name, share in mix.shares.items())
        figures = f"gets {mix.accuracy:.1%} at {_usd(mix.cost_per_case_usd)} a case, on {mix.cases:,} cases"
        gain = f"routing adds {100 * mix.gain:+z.1f} points"
        yield f"the best mix of single models within its cost, {shares}, {figures}; {gain}"


def _fitted(text: str, width: int) -> str:
    """Variants of one workflow differ at their end, so the middle goes."""
    line = one_line(text)
    return line if len(line) <= width else f"{line[: width // 3]}~{line[width // 3 + 1 - width :]}"


def _latencies(design: DesignReport) -> str:
    return (
        f"{design.latency_p50_seconds:.2f} s, {design.latency_p95_seconds:.2f} s"
        if design.latency_p50_seconds is not None
        else "-"
    )


def _of(count: int, total: int) -> str:
    return f"{count:,} of {total:,}"


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def _usd(usd: Decimal | None) -> str:
    return "-" if usd is None else dollars(usd)
