"""When `calibrate` says that its target is met, and how it says that it is not. All but MBPP is made up."""

import json
import random
from pathlib import Path

import pytest
from calibration_study import MADE_UP, World, a_confidence, study
from click.testing import CliRunner
from outcome_tables import OPUS, saved, table

from tierroute import calibrate
from tierroute.cli import main

FLOW = "version: 1\nsteps:\n  - {name: solve, kind: prompt, prompt: Solve it., output: {score: number}}\n"
NOT_SHOWN = "not shown to be met"


def two_models(cases, cheap_is_right, cheap_cost=lambda n: 1):
    top = {"correct": True, "cost_usd": 1_000}
    cheap = ({"correct": cheap_is_right(n), "cost_usd": cheap_cost(n)} for n in range(cases))
    return [{"tiers": {"cheap": each, "top": top}} for each in cheap]


def test_sonnet_is_not_said_to_meet_the_target_on_small_samples_of_mbpp_where_it_leads_by_luck(recorded):
    lines = recorded("mbpp_claude.jsonl")
    results = [calibrate(random.Random(seed).sample(lines, 100), signals=["check"]) for seed in range(100, 120)]
    lucky = [each for each in results if each.policy == "claude-sonnet-5 alone" and each.difference >= -0.01]
    assert len(lucky) >= 5
    assert not any(each.target_met for each in lucky)
    assert all("too few to prove the target" in each.warnings[0] for each in lucky)


def test_the_luckiest_of_several_models_that_are_just_outside_is_not_said_to_meet_it():
    counts = study(World.made_up(*MADE_UP["Four models, each just outside"]), cases=100, draws=10)
    assert counts["shown", False] == 0
    assert counts["estimate", False] >= 2


@pytest.mark.parametrize("signals", [{}, {"check_passed": True}])
def test_each_other_model_or_cascade_that_was_tried_asks_for_more_evidence(signals):
    top, cheap = {"correct": True, "cost_usd": 10}, {"cost_usd": 1} | signals
    answers = [
        cheap | ({"correct": n % 4 > 0, "check_passed": n % 4 > 0} if signals else {"correct": True})
        for n in range(400)
    ]
    others = {f"other{n}": cheap | {"correct": False} for n in range(2)}
    alone, among = (
        calibrate([{"tiers": {"cheap": each, "top": top} | more} for each in answers]) for more in ({}, others)
    )
    assert (alone.policy, alone.difference_interval) == (among.policy, among.difference_interval)
    assert (alone.target_verdict, among.target_verdict) == ("met", "not_shown")
    assert "luck" in among.warnings[0]


@pytest.mark.parametrize(("cases", "verdict"), [(370, "not_shown"), (390, "met")])
def test_two_models_that_never_disagree_take_as_many_cases_as_in_a_comparison(cases, verdict):
    result = calibrate(two_models(cases, lambda n: True))
    assert (result.policy, result.target_verdict, result.target_met) == ("cheap alone", verdict, verdict == "met")
    assert ["about 390 in all" in each for each in result.warnings] == [True] * (verdict != "met")


def test_repeats_of_a_case_are_no_further_evidence():
    lines = two_models(1_000, lambda n: True)
    assert calibrate(lines).target_met
    assert not calibrate([line | {"group": f"g{n // 5}"} for n, line in enumerate(lines)]).target_met


def test_a_model_that_leads_by_far_is_shown_to_be_the_best_on_few_cases():
    result = calibrate(table(cases=100))
    assert (result.policy, result.target_verdict, result.warnings) == (f"{OPUS} alone", "met", [])


@pytest.mark.parametrize(
    ("cost", "verdict"), [(lambda n: 2, "met"), (lambda n: 1 + 50 * (n == 0), "not_shown"), (lambda n: 2.1, "missed")]
)
def test_a_mean_cost_within_the_limit_is_not_enough_where_costs_have_a_long_tail(cost, verdict):
    assert calibrate(two_models(100, lambda n: True, cost), max_cost=2).target_verdict == verdict


def test_a_threshold_stays_far_enough_from_the_limit_to_be_shown_to_hold():
    draw = random.Random(0)
    result = calibrate([line for _ in range(3_000) for line in a_confidence(draw)], max_loss=0.03)
    assert (result.kind, result.target_met) == ("cascade", True)
    assert result.difference_interval[0] > -0.03
    assert result.saved > 0.45


@pytest.mark.parametrize(("max_loss", "is_met"), [("0.01", False), ("0.1", True)])
def test_the_terminal_the_json_the_page_and_the_workflow_agree_on_the_target(tmp_path, monkeypatch, max_loss, is_met):
    monkeypatch.chdir(tmp_path)
    Path("flow.yaml").write_text(FLOW)
    command = ["calibrate", saved(table("score")), "--max-loss", max_loss]
    shown = CliRunner().invoke(main, [*command, "--html", "page.html", "--workflow", "flow.yaml"]).stdout
    report = json.loads(CliRunner().invoke(main, [*command, "--json"]).stdout)
    title = Path("page.html").read_text(encoding="utf-8").partition("<h1>")[2].partition("</h1>")[0]
    heading = Path("flow.calibrated.yaml").read_text(encoding="utf-8").splitlines()[1]

    assert (report["target_met"], report["target_verdict"]) == (is_met, "met" if is_met else "not_shown")
    assert [NOT_SHOWN in each for each in (shown.splitlines()[0], report["headline"], title, heading)] == [
        not is_met
    ] * 4


def test_a_workflow_with_other_model_steps_is_never_said_to_meet_the_target(tmp_path):
    (tmp_path / "flow.yaml").write_text(FLOW.replace("}}\n", "}, next: more}\n  - {name: more, kind: prompt}\n"))
    result = calibrate(table("score"), max_loss=0.1)
    result.write_workflow(tmp_path / "flow.yaml", tmp_path / "new.yaml", step="solve")
    assert result.target_met
    assert f"{NOT_SHOWN} by this workflow" in (tmp_path / "new.yaml").read_text(encoding="utf-8")
