"""The HTML page, as a browser shows it."""

from dataclasses import replace
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path

import pytest
from comparison_page import assert_counts_lead_to_their_cases, design, numbered, outage
from comparison_page import browser as browser
from comparison_page import show as show
from playwright.sync_api import Error

from tierroute import Router
from tierroute.benchmarks.cases.reader import read_cases
from tierroute.benchmarks.compare.api import compare
from tierroute.benchmarks.compare.trials.variants import variant
from tierroute.examples.warranty_desk import desk
from tierroute.testing import Simulator

DESK = Path(desk.__file__).parent


@pytest.fixture(scope="module")
def warranty():
    loop = Router.from_file(DESK / "loop.yaml", client=Simulator(respond=desk.stand_in).async_client())
    designs = {"loop": loop, "idle": lambda text: "no idea", "haiku": variant(loop, {"*.model": "haiku"})}
    return compare(designs, list(read_cases(DESK / "cases.jsonl"))[::4])


def test_the_page_gives_the_verdict_and_marks_every_section_as_simulated(show, warranty):
    page = show(warranty)
    assert " ".join(page.locator("h1, .rest").all_inner_texts()) == warranty.headline
    assert page.title().startswith("SIMULATED")
    assert "say nothing about Claude's quality" in page.inner_text(".banner")
    assert [text.endswith("Simulated") for text in page.locator("section > h2").all_inner_texts()] == [True] * 7


def green(page):
    """The text of all that has the colour of good news, above the list of cases."""
    return page.locator("header .verdict, #difference .verdict").evaluate_all(
        """all => all.filter(e => { const [r, g] = getComputedStyle(e).color.match(/\\d+/g); return g - r > 30 })
            .map(e => e.innerText)"""
    )


def test_the_page_opens_with_the_design_to_ship_and_marks_its_card(show):
    page = show(compare({"dear": design(cost_usd=0.02), "cheap": design(cost_usd=0.005)}, numbered(200)))
    assert page.inner_text("h1") == "Ship cheap: it costs $5.00 per 1,000 messages, against $20.00 for dear (75% less)."
    assert page.locator("header .card", has_text="Recommended").locator("h2").inner_text() == "cheap"
    assert green(page) == ["Recommended", "As good, within the margin"]


def test_a_more_accurate_design_that_fails_a_gate_is_not_green(show):
    cases = [replace(case, must_pass=case.id == "c0") for case in numbered(60)]
    page = show(compare({"a": design(2), "b": design(60)}, cases))
    assert page.inner_text("#difference .verdict") == "More accurate, but it fails a gate"
    assert "b fails a gate: it fails 1 of 1 must-pass cases (c0)." in page.locator(".rest").all_inner_texts()
    assert green(page) == []
    assert_counts_lead_to_their_cases(page, "header a[href*='kind=must-pass']", at_least=2)


def test_a_saving_is_put_in_the_same_words_in_the_recommendation_and_beside_the_difference(show):
    page = show(compare({"a": design(cost_usd=0.05), "b": design(cost_usd=0.001)}, numbered(200)))
    assert ("(98% less)" in page.inner_text("h1"), "Costs 98% less." in page.inner_text("#difference")) == (True, True)


def test_a_tie_of_designs_that_get_nothing_right_is_not_green(show):
    page = show(compare({"a": design(1), "b": design(1)}, numbered(200)))
    assert (page.inner_text("h1"), green(page)) == ("Ship none of these: no design got any case right.", [])


def test_the_page_has_the_figures_routes_review_and_random_mix(show, warranty):
    page, loop = show(warranty), warranty.designs[0]
    assert f"{loop.correct} of {loop.cases}" in page.inner_text("#figures")
    assert next(iter(loop.paths)).replace(">", "→") in page.inner_text("#flow")
    assert "haiku-5-5 → sonnet-5-5" in page.inner_text("#flow")
    assert f"reviewed {loop.review.reviewed} of {loop.cases}" in page.inner_text("#review")
    assert "100% to haiku" in page.inner_text("#cost")


def test_the_counts_of_reviews_and_routes_lead_to_their_cases(show, warranty):
    assert_counts_lead_to_their_cases(show(warranty), "#review a, #flow .c0 a", at_least=8)


def test_the_policy_stops_a_script_that_got_into_the_page(show):
    page = show(compare({"a": design()}, numbered(2)))
    for markup in ("document.body.innerHTML = '<b>'", "document.createElement('script').text = 'window.ran = 1'"):
        with pytest.raises(Error, match="Trusted"):
            page.evaluate(markup)
    file = Path(page.url.removeprefix("file://"))
    file.write_text(file.read_text("utf-8").replace("<main>", "<script>window.ran = 1</script><main>"), "utf-8")
    page.reload()
    assert page.evaluate("window.ran") is None


def test_labels_do_not_overlap_when_designs_coincide_or_have_no_cost(show):
    designs = {f"design {n}": design(5, cost_usd=0.00012 if n % 3 else None) for n in range(12)}
    page = show(compare(designs, numbered(10)))
    boxes = page.locator(".labels li, .plot text:visible").evaluate_all(
        "all => all.map(e => e.getBoundingClientRect())"
    )
    assert page.locator(".labels li").count() == 12
    assert "80.0% at an unknown cost" in page.inner_text(".labels")
    for a, b in combinations(boxes, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]


def test_the_difference_is_drawn_to_the_scale_of_zero_and_the_margin(show):
    comparison = compare({"a": design(2), "b": design()}, numbered(40), margin=0.1)
    page = show(comparison)

    def at(mark, attribute):
        return float(page.get_attribute(f"#difference .{mark}", attribute).rstrip("%"))

    scale = (at("zero", "x1") - at("margin", "x1")) / 0.1
    drawn = [(at(*mark) - at("zero", "x1")) / scale for mark in (("range", "x1"), ("range", "x2"), ("dot", "cx"))]
    assert drawn == pytest.approx([*comparison.comparisons[0].interval, 0.5], abs=0.002)


def test_one_design_shows_its_mistakes_and_is_not_called_simulated(show):
    page = show(compare({"only": design(5)}, numbered(10)))
    assert page.locator(".case summary b").all_inner_texts() == ["c0", "c5"]
    assert page.locator(".matrix tbody td").all_inner_texts() == ["4", "1", "1", "4"]
    assert "simulated" not in (page.title() + page.inner_text("body")).lower()


def test_with_nothing_scored_there_is_no_verdict(show):
    page = show(compare({"a": outage, "b": outage}, numbered(3)))
    assert page.inner_text("h1") == "No case was scored, so there is no verdict."
    assert "the service is down" in page.inner_text("#warnings")
    assert "0 of 3 cases" in page.inner_text("#figures")


def test_a_comparison_stopped_by_its_cap_says_it_is_incomplete(show):
    designs = {"a": design(cost_usd=1), "b": design(2, cost_usd=1)}
    page = show(compare(designs, numbered(10), max_usd=5, concurrency=1))
    assert page.title().startswith("Incomplete")
    assert "This comparison is incomplete" in page.inner_text("header")
    assert "the spending cap was reached" in page.inner_text("#figures")


def test_many_labels_are_ranked_by_their_mistakes(show):
    page = show(compare({"a": design(labels=77), "b": design(2, labels=77)}, numbered(770, labels=77)))
    assert page.locator("#confusion .route").count() == 2 * 77
    assert "Taken for label_1 (5)" in page.inner_text("#confusion")


def test_the_page_has_its_date_and_the_name_of_its_cases_file_but_no_path(show, tmp_path):
    (tmp_path / "march.csv").write_text("text,expected.label\n1,label_1\n")
    days = {f"{datetime.now(UTC):%Y-%m-%d}"}
    page = show(compare({"a": design()}, tmp_path / "march.csv"))
    assert page.inner_text(".over time")[:10] in {*days, f"{datetime.now(UTC):%Y-%m-%d}"}
    assert "1 case from march.csv" in page.inner_text(".over")
    assert tmp_path.name not in page.content()
