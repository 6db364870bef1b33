"""Gives the page's templates what they show of a comparison."""

from collections.abc import Iterator
from pathlib import Path

from tierroute.benchmarks.compare.html import cases, charts, links, tables, words
from tierroute.benchmarks.compare.results.judge_report import judge_in_words
from tierroute.benchmarks.compare.results.recommendation import caveat_on
from tierroute.benchmarks.compare.results.report import ComparisonReport
from tierroute.benchmarks.compare.results.wording import cost_change
from tierroute.benchmarks.pages.charts import colour
from tierroute.benchmarks.pages.renderer import Renderer

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPT = "".join((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("data.js", "views.js", "list.js"))
_RENDERER = Renderer(
    _TEMPLATES,
    filters=words.FILTERS,
    style=(_TEMPLATES / "cases.css").read_text(encoding="utf-8"),
    script=f'"use strict";\n{_SCRIPT}',
)


def render_page(comparison: ComparisonReport) -> str:
    """The whole page, to be saved as UTF-8."""
    return "".join(page_chunks(comparison))


def page_chunks(comparison: ComparisonReport) -> Iterator[str]:
    return _RENDERER.chunks(
        comparison=comparison,
        unit="cases" if comparison.repeats == 1 else "runs",
        colour={design.name: colour(index) for index, design in enumerate(comparison.designs)},
        scatter=charts.scatter(comparison.designs),
        difference_axis=charts.difference_axis(comparison),
        listing=cases.listing(comparison),
        files=list(dict.fromkeys(case.file_name for case in comparison.labelled if case.file_name)),
        links=links,
        outcomes=words.OUTCOMES,
        caveat_on=caveat_on,
        judge_in_words=judge_in_words,
        verdicts=words.VERDICTS,
        confusion_of=tables.confusion_of,
        cost_change=cost_change,
        must_pass_missed=tables.must_pass_missed,
        step_routes=tables.step_routes,
        model_routes=tables.model_routes,
    )
