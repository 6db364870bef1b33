"""`tune` through the simulator: what it finds, what it pays, and what it says."""

import asyncio
import re
from dataclasses import replace
from decimal import Decimal

import pytest
from tune_desk import LONG_PROMPT, cases, chain, models_of, needs_sonnet_to_solve, number_of, repeated, tier_of

from tierroute import Case, InputError, Judge, Prompt, Router, atune, compare, tune
from tierroute.testing import Fault, Reply, Simulator

QUICK = {"max_usd": 5, "margin": 0.2, "efforts": ["high"]}
PLANTED = {"read": "haiku", "solve": "sonnet"}


@pytest.fixture(scope="module")
def tuned():
    router, simulator = chain(latency=0.001)
    lines = []
    return tune(router, cases(), on_status=lines.append, **QUICK), simulator.bill, [*simulator.requests], lines


def test_it_finds_the_planted_design_and_gives_its_router(tuned):
    tuning, *_ = tuned
    assert (tuning.answer, tuning.verdict, tuning.difference) == ("tuned", "non_inferior", 0)
    assert models_of(tuning.choice) == PLANTED
    assert tuning.saved == pytest.approx(1 - (0.5 + 10) / 40, abs=0.01)
    assert tuning.reason.startswith("Ship the tuned workflow")
    assert "(simulated)" in tuning.reason.split("\n")[0]
    assert [line.model for line in tuning.router.run("case 1").receipt] == ["claude-haiku-5-5", "claude-sonnet-5-5"]


def test_no_request_is_paid_twice_and_its_cost_is_the_bill(tuned):
    tuning, bill, requests, _ = tuned
    assert repeated(request.body for request in requests) == 0
    assert tuning.cost_usd == bill


def test_the_figures_are_of_cases_that_the_search_never_saw(tuned):
    tuning, _, requests, _ = tuned
    held_out = {int(case.id[1:]) for case in tuning.comparison.labelled}
    first = next(index for index, request in enumerate(requests) if number_of(request) in held_out)
    assert len(held_out) == tuning.held_out_cases >= 24
    assert {number_of(request) for request in requests[first:]} == held_out
    assert not any(tier_of(each) == "haiku" and "Solve" in each.system for each in requests[first:])


def test_it_shows_progress_and_has_a_page(tuned):
    tuning, *_, lines = tuned
    assert lines[0] == "$0.00 spent. Design 1: the original"
    assert "Testing on" in lines[-1]
    assert len(lines) == tuning.designs_tried + 1
    assert "Ship the tuned workflow" in tuning.html()


def test_designs_that_run_at_once_share_a_step_and_each_has_its_true_cost():
    """The two finalists have the same `solve`, on different inputs, so one reads what the other has cached."""
    options = {"prompt": "Use your own words. " + LONG_PROMPT}
    router, simulator = chain(**options)
    tuning = tune(router, cases(), steps=["read"], concurrency=1, **QUICK)
    alone = compare({"original": router, "tuned": tuning.router}, tuning.comparison.labelled, concurrency=1)
    for shared, own in zip(tuning.comparison.designs, alone.designs, strict=True):
        assert shared.cache_hit_rate > 0.5
        assert shared.cost_usd == pytest.approx(own.cost_usd, rel=Decimal("0.005"))
    router, simulator = chain(latency=0.002)
    tuning = tune(router, cases(), steps=["solve"], **QUICK)
    assert repeated(request.body for request in simulator.requests) == 0
    assert tuning.choice["solve"].model == "sonnet"
    assert [*tuning.choice] == ["solve"]


def test_it_keeps_a_workflow_that_cannot_be_cheaper():
    router, _ = chain(lambda request: "ok" if tier_of(request) == "opus" else "no")
    tuning = tune(router, cases(), steps=["solve"], **QUICK)
    assert (tuning.answer, tuning.saved, tuning.finalist) == ("keep", 0, None)
    assert tuning.router is router
    assert tuning.choice == tuning.original
    with pytest.raises(InputError, match="no tuned workflow to write"):
        tuning.write_workflow("flow.yaml", "out.yaml")


def test_a_winner_that_fails_on_the_held_out_cases_is_not_shipped(tuned):
    held_out = {int(case.id[1:]) for case in tuned[0].comparison.labelled}
    router, _ = chain(lambda each: "no" if tier_of(each) != "opus" and number_of(each) in held_out else "ok")
    tuning = tune(router, cases(), **QUICK)
    assert (tuning.answer, tuning.verdict) == ("keep", "worse")
    assert models_of(tuning.choice) == {"read": "opus", "solve": "opus"} != models_of(tuning.finalist)


def test_a_safer_design_is_sought_if_the_winner_is_not_confirmed(tuned):
    held_out = {int(case.id[1:]) for case in tuned[0].comparison.labelled}
    hard = {min({*range(48)} - held_out), *sorted(held_out)[:12]}
    router, _ = chain(lambda each: "no" if tier_of(each) == "haiku" and number_of(each) in hard else "ok")
    tuning = tune(router, cases(), steps=["solve"], **QUICK)
    assert (tuning.answer, tuning.choice["solve"].model) == ("tuned", "sonnet")
    assert "tested first, and not confirmed: solve: haiku" in tuning.reason


def test_the_design_that_filled_the_cache_does_not_look_dear():
    router, _ = chain(lambda request: "ok", prompt=LONG_PROMPT, latency=0.005)
    tuning = tune(router, cases(), steps=["solve"], max_usd=5, margin=0.2, models=["haiku"])
    assert str(tuning.choice["solve"]) == "haiku, low effort"


def test_too_few_cases_are_foretold_and_confirm_nothing():
    router, _ = chain()
    lines = []
    tuning = tune(router, cases(24), on_status=lines.append, **QUICK | {"margin": 0.02})
    assert "16 held-out cases cannot show that it is within 2 points" in lines[0]
    assert (tuning.answer, tuning.verdict, tuning.choice) == ("too_few_cases", "inconclusive", tuning.original)
    assert tuning.cases_needed == 284
    assert "with a margin of 0.2." in tuning.reason


def test_a_handful_of_independent_cases_costs_nothing():
    router, simulator = chain()
    grouped = [replace(case, group=str(number % 5)) for number, case in enumerate(cases())]
    assert tune(router, grouped, **QUICK).answer == "too_few_cases"
    assert tune(router, cases(10), max_usd=5, on_status=pytest.fail).answer == "too_few_cases"
    assert not simulator.requests


def test_the_margin_that_it_suggests_allows_for_fewer_held_out_cases(tmp_path):
    def respond(request):  # As often right as Opus, but on other cases.
        return "no" if number_of(request) % 7 == (tier_of(request) == "haiku") else "ok"

    router = Router(Prompt("solve", model="opus"), client=Simulator(respond=respond).async_client())
    options = QUICK | {"models": ["haiku"], "record": tmp_path / "replies.jsonl"}
    first = tune(router, cases(120), **options | {"margin": 0.05})
    [margin] = re.findall(r"with a margin of (0.\d+)", first.reason)
    second = tune(router, cases(120), **options | {"margin": float(margin)})
    assert float(margin) > 0.01 - first.interval[0]
    assert (first.answer, first.held_out_cases) == ("too_few_cases", 80)
    assert (second.answer, second.held_out_cases) == ("tuned", 60)


def test_a_long_round_shows_its_progress():
    router, lines = Router(Prompt("solve"), client=Simulator(respond=lambda request: "ok").async_client()), []
    tune(router, cases(90), on_status=lines.append, **QUICK | {"margin": 0.07, "models": ["haiku"]})
    assert lines[-1].endswith("spent. 100 of this round's 120 trials are done")


def test_labels_that_the_original_never_matches_stop_the_search():
    router, simulator = chain(lambda request: "never ok")
    tuning = tune(router, cases(), **QUICK)
    assert tuning.answer == "not_scored"
    assert "gave never ok" in tuning.reason
    assert {tier_of(request) for request in simulator.requests} == {"opus"}


def test_a_must_pass_case_bars_a_design():
    router, _ = chain(lambda request: "no" if tier_of(request) == "haiku" and number_of(request) == 7 else "ok")
    labelled = [replace(case, must_pass=case.id == "c7") for case in cases()]
    assert tune(router, labelled, steps=["solve"], **QUICK).choice["solve"].model == "sonnet"


def test_a_model_that_the_api_refuses_loses_its_place_and_is_reported():
    router, _ = chain(lambda request: Fault.status(404) if tier_of(request) == "haiku" else "ok")
    tuning = tune(router, cases(), steps=["solve"], **QUICK)
    assert tuning.choice["solve"].model == "sonnet"
    assert "No score was given to" in tuning.warnings[0]


@pytest.mark.parametrize("cap", [0, 0.13, 0.2])
def test_the_cap_holds_and_a_higher_one_goes_on(cap, tmp_path):
    router, simulator = chain()
    options = QUICK | {"record": tmp_path / "replies.jsonl"}
    stopped = tune(router, cases(), **options | {"max_usd": cap})
    assert simulator.bill == stopped.cost_usd <= Decimal(str(cap))
    assert (stopped.answer, stopped.complete) == ("cap_reached", False)
    assert ("Tuning cost" in stopped.reason) == bool(simulator.bill)
    assert re.search(r"try a cap of \$|can reserve up to \$", stopped.reason)
    tuning = tune(router, cases(), **options)
    assert models_of(tuning.choice) == PLANTED
    assert tuning.cost_usd == simulator.bill
    assert repeated(request.body for request in simulator.requests) == 0


def test_an_interrupted_search_resumes_and_a_finished_one_is_free(tuned, tmp_path):
    router, simulator = chain()
    options = QUICK | {"record": tmp_path / "replies.jsonl"}

    async def interrupted():
        task = asyncio.ensure_future(atune(router, cases(), **options))
        while len(simulator.requests) < 60:  # noqa: ASYNC110
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(interrupted())
    resumed, sent = tune(router, cases(), **options), len(simulator.requests)
    assert (resumed.choice, resumed.saved) == (tuned[0].choice, tuned[0].saved)
    assert ("cost at most" in resumed.reason) == any("got no reply" in each for each in resumed.warnings)
    assert sent - len(tuned[2]) <= 8  # Those that were in flight.
    assert tune(router, cases()[::-1], **options).model_dump() == resumed.model_dump()
    assert len(simulator.requests) == sent


def test_in_batches_it_finds_the_same_for_half_the_price(tuned):
    router, simulator = chain()
    tuning = tune(router, cases(), batch_api=True, poll_seconds=0.001, **QUICK)
    assert models_of(tuning.choice) == PLANTED
    assert tuning.cost_usd == simulator.bill
    assert tuning.choice["solve"].cost_per_case_usd == pytest.approx(tuned[0].choice["solve"].cost_per_case_usd / 2)
    assert len(simulator.requests) > 100
    assert repeated(request.body for request in simulator.requests) == 0


def test_a_judge_scores_each_answer_once_under_the_cap():
    def grade(request):
        return {"explanation": "As seen.", "verdict": "pass" if "answer>\nok" in request.text else "fail"}

    (router, simulator), judging = chain(), Simulator(respond=grade)
    judge, unlabelled = Judge("It is ok.", client=judging.async_client()), [Case(c.id, c.text) for c in cases()]
    tuning = tune(router, unlabelled, scorer=judge, **QUICK)
    assert models_of(tuning.choice) == PLANTED
    assert tuning.cost_usd == simulator.bill + judging.bill
    assert repeated(request.body for request in judging.requests) == 0


def by_tier(request):
    """Haiku solves 1 case in 2, Sonnet 3 in 4, and Opus all."""
    if request.system.startswith("Read"):
        return needs_sonnet_to_solve(request)
    is_right = number_of(request) % 4 < {"haiku": 2, "sonnet": 3, "opus": 4}[tier_of(request)]
    return Reply("ok" if is_right else "no", output_tokens=100)


@pytest.mark.parametrize(
    ("original", "options", "solver", "verdict"),
    [
        ("sonnet", {"max_cost": 0.0025}, "opus", "better"),
        ("opus", {"max_cost": 0.0015}, "sonnet", "worse"),
    ],
)
def test_the_most_accuracy_within_a_cost(original, options, solver, verdict):
    tuning = tune(chain(by_tier, model=original)[0], cases(80), max_usd=5, efforts=["high"], **options)
    assert (tuning.answer, tuning.verdict) == ("tuned", verdict)
    assert models_of(tuning.choice) == {"read": "haiku", "solve": solver}
    assert f"points {'more' if verdict == 'better' else 'less'} accurate" in tuning.reason.split("\n")[0]
    assert tuning.comparison.designs[1].cost_per_case_usd <= options["max_cost"]


def test_a_cost_that_no_design_fits_is_said_first():
    tuning = tune(chain()[0], cases(12), max_usd=5, max_cost=1e-9)
    assert tuning.reason.startswith("Keep what you have, or raise the limit")


def test_the_least_cost_per_correct_case_says_what_it_loses():
    router, _ = chain(lambda request: "no" if tier_of(request) == "haiku" and number_of(request) % 8 == 0 else "ok")
    tuning = tune(router, cases(), max_usd=5, efforts=["high"], goal="cost-per-correct")
    assert models_of(tuning.choice) == {"read": "haiku", "solve": "haiku"}
    assert "It is not shown to be within 2 points" in tuning.reason


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"steps": ["solv"]}, "there is no step 'solv'.*solve"),
        ({"steps": "solve"}, "steps"),
        ({"models": ["sonet"]}, "there is no model 'sonet'"),
        ({"models": []}, "models: list at least one"),
        ({"efforts": ["hard"]}, "efforts"),
        ({"goal": "cost", "max_cost": 1}, "max_cost goes with the goal 'accuracy'"),
        ({"max_usd": None}, "max_usd"),
        ({"max_usd": float("nan")}, "max_usd"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_spent(options, problem):
    router, simulator = chain()
    with pytest.raises(InputError, match=problem):
        tune(router, cases(), **QUICK | options)
    assert not simulator.requests
