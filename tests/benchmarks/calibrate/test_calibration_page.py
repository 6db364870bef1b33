"""The calibration's page, as a browser shows it. The outcomes are made up."""

import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from comparison_page import browser as browser
from comparison_page import fits
from outcome_tables import HAIKU, OPUS, SONNET, answered, saved, table

from tierroute import calibrate
from tierroute.cli import main

HOSTILE = "</pre>\"'><script>window.ran=1</script><img src=x.png onerror=window.ran=1>$(x)"
BROKEN_WORDS = r"""cells => cells.flatMap(cell => [...cell.textContent.matchAll(/[^\s-]+/g)].filter(word => {
    const range = new Range();
    range.setStart(cell.firstChild, word.index);
    range.setEnd(cell.firstChild, word.index + word[0].length);
    return range.getClientRects().length > 1;
}).map(word => word[0]))"""
FLOW = """\
version: 1
steps:
  - {name: solve, kind: prompt, prompt: Solve it., output: {score: number, other: number}}
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def show(browser):
    """Open a page on a phone. It may not make a request, log an error or stick out."""
    context = browser.new_context(viewport={"width": 390, "height": 800})

    def open_page(html):
        file, page, requests, logged = Path("shown.html").absolute(), context.new_page(), [], []
        file.write_text(html, encoding="utf-8")
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: logged.append(message.text))
        page.goto(file.as_uri())
        assert (requests, logged) == ([file.as_uri()], [])
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        return page

    yield open_page
    context.close()


def by_topic(topics, easy):
    """Haiku is right only on the first `easy` topics."""
    return [
        {
            "category": topic,
            "tiers": {"haiku": {"correct": n < easy, "cost_usd": 0.001}, "opus": {"correct": True, "cost_usd": 0.01}},
        }
        for n, topic in enumerate(topics)
        for _ in range(20)
    ]


def test_every_category_of_the_policy_is_stated_with_the_share_that_each_model_gets(show):
    topics = [f"topic_{n:02}" for n in range(16)]
    result = calibrate(by_topic(topics, easy=12))
    page = show(result.html())
    listed = ", ".join(map(repr, topics[:12]))
    assert page.inner_text(".policy") == f"haiku for {listed}; opus for any other category"
    rows = [" ".join(text.split()) for text in page.locator("#policy .route").all_inner_texts()]
    assert rows == ["haiku answers 75.0%", "opus answers 25.0%"]
    assert "Save the outcomes as outcomes.jsonl first" in page.inner_text("#deploy")


def test_a_cascade_shows_what_each_model_passes_on(show):
    haiku = [{"correct": n % 5 > 0, "cost_usd": 0.001, "check_passed": n % 5 > 0} for n in range(300)]
    result = calibrate([{"tiers": {"haiku": each, "opus": {"correct": True, "cost_usd": 0.01}}} for each in haiku])
    assert result.model_dump()["traffic"] == [
        {"model": "haiku", "called": 1, "answered": 0.8},
        {"model": "opus", "called": 0.2, "answered": 0.2},
    ]
    page = show(result.html())
    assert "answers 80.0%, passes on 20.0%" in page.inner_text("#policy")
    track, hit = (page.locator(f"#policy .{part}").first.bounding_box()["width"] for part in ("track", "hit"))
    assert hit / track == pytest.approx(0.8, abs=0.01)


def test_the_command_on_the_page_writes_the_policy_on_the_page(show):
    outcomes = saved(table("score", models=(HAIKU, SONNET, OPUS)), "my outcomes.jsonl")
    Path("flow.yaml").write_text(FLOW.replace(", other: number", ""))
    result = calibrate(outcomes, max_cost=0.002, models=[HAIKU, OPUS], signals=["score"])
    assert result.policy != calibrate(outcomes, signals=["score"]).policy
    write, check = (shlex.split(text) for text in show(result.html()).locator("#deploy pre").all_inner_texts())
    assert CliRunner().invoke(main, write[1:]).exit_code == 0
    assert result.policy in " ".join(Path("flow.calibrated.yaml").read_text().replace("#", "").split())
    Path("cases.csv").write_text("text,score\nA question.,1\n")
    ran = CliRunner().invoke(main, [*check[1:], "--simulate", "--expected", "score=score"])
    assert (ran.exit_code, "flow.calibrated against flow" in ran.stdout) == (0, True), ran.output


def test_the_command_keeps_the_flags_that_the_workflow_needs(show):
    Path("desk.yaml").write_text(FLOW)
    flags = ["--workflow", "desk.yaml", "--out", "new.yaml", "--score-field", "score"]
    assert CliRunner().invoke(main, ["calibrate", saved(table("score")), "--html", "page.html", *flags]).exit_code == 0
    page = show(Path("page.html").read_text(encoding="utf-8"))
    assert page.locator("#deploy pre").first.inner_text().endswith(" ".join(flags))
    assert "flow.yaml" not in page.inner_text("#deploy")


@pytest.mark.parametrize("cases", [20, 400])
def test_when_nothing_fits_the_budget_that_is_the_headline_and_there_is_no_command(show, cases):
    page = show(calibrate(by_topic(range(cases // 20), easy=9), max_cost=0.0005).html())
    assert page.inner_text("h1") == (
        "Nothing fits the budget of $0.0005 a case: even the cheapest model, haiku, costs $0.001 a case."
    )
    assert "Raise --max-cost above $0.001" in page.inner_text("#deploy")
    assert page.locator("#deploy pre").count() == 0


def test_hostile_and_long_names_stay_text_and_simulated_outcomes_are_marked(show):
    lines = [line | {"simulated": True} for line in by_topic([HOSTILE, "W" * 200, *"abcd"], easy=3)]
    page = show(calibrate(saved(lines, name := "a; $(b) <i>.jsonl")).html())
    assert (page.evaluate("window.ran"), page.locator("script, img, i").count()) == (None, 0)
    assert repr(HOSTILE) in page.inner_text(".policy")
    assert shlex.split(page.locator("#deploy pre").first.inner_text())[2] == name
    assert all(text.endswith("Simulated") for text in page.locator("section > h2").all_inner_texts())


def facts_on(page):
    return dict(row.split("\n", 1) for row in page.locator(".facts tr").all_inner_texts())


def test_one_model_is_not_set_against_itself(show):
    best = facts_on(show(calibrate(table(cases=200)).html()))
    assert best["Change"] == f"none, as {OPUS} is the best single model"
    assert best["Best mix"] == f"no random mix of models beats {OPUS} alone for that cost"
    assert "saves" not in best["Cost"]

    cheap = facts_on(show(calibrate(table(cases=200), max_loss=0.5).html()))
    assert cheap["Change"].endswith(f"against {OPUS}, the best single model")
    assert cheap["Best mix"] == f"no random mix of models beats {HAIKU} alone for that cost"

    routed = facts_on(show(calibrate(table("check", cases=200)).html()))
    assert "Against that, the policy is at +" in routed["Best mix"]


@pytest.mark.parametrize("width", [320, 390])
def test_no_word_of_the_tables_is_broken_on_a_phone(show, width):
    page = show(calibrate(answered("score", "agreement", cases=100), max_loss=0.05).html())
    page.set_viewport_size({"width": width, "height": 800})
    assert {"agreement", "CPT(50%)"} <= {*page.inner_text("#gap table").split()}
    assert page.locator("#gap th, #gap td, .facts th, #policy bdi").evaluate_all(BROKEN_WORDS) == []
    assert fits(page)
