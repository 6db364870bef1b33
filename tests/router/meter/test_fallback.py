"""Which faults move a call to another model, and what that may cost. Every reply here is simulated."""

import asyncio
import time
from decimal import Decimal

import pytest
from support import agent, scripted

from tierroute import Budget, Model, Prices, Quota, Router
from tierroute.router.meter import fallback
from tierroute.testing import Fault, Reply, Simulator, ToolUse

OPUS, SONNET, HAIKU, OLD_HAIKU = "claude-opus-5-5", "claude-sonnet-5-5", "claude-haiku-5-5", "claude-haiku-4-5"
DOWN, GONE = Fault.status(529), Fault.status(404, message="model: claude-opus-5-5")
TOO_LONG = Fault.status(400, message="prompt is too long: 250000 tokens > 200000 maximum")
LOOK_UP = ToolUse("lookup", {"order_id": "A1"})


def on_opus(*script, fallback=("sonnet",), tools=(), **options):
    return scripted(agent(tools, model="opus"), *script, fallback={"opus": fallback}, **options)


def asked(sim):
    return [request.model for request in sim.requests]


def reservations(router, result):
    return [entry for entry in router.export(result.run_id)["journal"] if entry["kind"] == "call_reserved"]


@pytest.mark.parametrize(
    ("fault", "tries"),
    [
        (DOWN, 2),
        (Fault.status(500), 2),
        (Fault.status(502), 2),
        (Fault.status(429), 2),
        (Fault.disconnect(), 2),
        (Fault.timeout(), 2),
        (Fault.status(429, retry_after=30), 1),
        (Fault.status(529, headers={"x-should-retry": "false"}), 1),
        (GONE, 1),
    ],
)
def test_the_next_model_answers_in_an_outage(fault, tries):
    router, sim = on_opus("Done.")
    with sim.outage("opus", fault):
        result = router.run("Help.")

    assert (result.unwrap(), asked(sim)) == ("Done.", [OPUS] * tries + [SONNET])
    assert [(line.model, line.in_place_of) for line in result.receipt] == [(OPUS, None), (SONNET, OPUS)]
    assert (result.recovered, sim.rejected) == ([], [])


@pytest.mark.parametrize(
    "answer",
    [
        Reply(stop_reason="refusal"),
        Fault.status(400),
        Fault.status(401),
        Fault.status(403),
        Fault.status(404, message="no such file"),
        Fault.status(429, error_code="enforced_spend_limit_reached"),
    ],
)
def test_no_other_model_is_asked_after_a_refusal_or_a_fault_of_the_request_or_the_account(answer):
    router, sim = on_opus(answer, "Never sent.")
    assert (router.run("Help.").retryable, asked(sim)) == (False, [OPUS])


@pytest.mark.parametrize(
    ("answer", "subtype", "cause"),
    [
        (Reply(stop_reason="refusal"), "error_refusal", None),
        (Fault.status(400), "error_api", None),
        (Fault.status(401), "error_api", "key_refused"),
    ],
)
def test_such_an_answer_from_a_fallback_model_ends_the_chain(answer, subtype, cause):
    router, sim = on_opus(DOWN, DOWN, answer, "Never sent.", fallback=["sonnet", "haiku"])
    result = router.run("Help.")
    assert (result.subtype, result.cause, asked(sim)) == (subtype, cause, [OPUS, OPUS, SONNET])


def test_a_warm_fallback_model_that_turns_a_request_down_gives_the_conversation_back(shop):
    script = [DOWN, LOOK_UP, Fault.status(400), "Done."]
    router, sim = on_opus(*script, fallback=["sonnet", "haiku"], tools=shop.tools, retries=0)
    assert (router.run("Help.").unwrap(), asked(sim)) == ("Done.", [OPUS, SONNET, SONNET, OPUS])


@pytest.mark.parametrize(("answer", "subtype"), [("Done.", "success"), (Fault.status(400), "error_api")])
def test_an_open_breaker_does_not_keep_a_request_from_the_only_model_that_may_take_it(answer, subtype):
    router, sim = on_opus(GONE, "First.", Fault.status(400), answer)
    router.run("Help.")
    result = router.run("Help.")
    assert (result.subtype, getattr(result, "retryable", False)) == (subtype, False)
    assert asked(sim) == [OPUS, SONNET, SONNET, OPUS]


def test_one_stray_fault_changes_no_model():
    router, sim = on_opus(DOWN, "Done.")
    assert (router.run("Help.").unwrap(), asked(sim)) == ("Done.", [OPUS, OPUS])


def test_with_no_retries_each_model_is_asked_once():
    router, sim = on_opus(DOWN, DOWN, retries=0)
    assert (router.run("Help.").subtype, asked(sim)) == ("error_api", [OPUS, SONNET])


def test_the_last_model_gets_the_usual_retries_and_the_error_says_what_each_answered():
    router, sim = on_opus("Done.", fallback=["sonnet", "haiku"])
    with sim.outage("opus", GONE), sim.outage("sonnet"), sim.outage("haiku", Fault.status(500)):
        result = router.run("Help.")

    assert asked(sim) == [OPUS, SONNET, SONNET, *[HAIKU] * 4]
    assert (result.subtype, result.retryable, result.cause) == ("error_api", True, None)
    for model, status in [(OPUS, 404), (SONNET, 529), (HAIKU, 500)]:
        assert f"{model}: the API answered {status}" in result.reason
    assert router.resume(result.run_id).unwrap() == "Done."


def test_a_chain_of_retired_models_says_so():
    router, _ = on_opus(GONE, GONE)
    result = router.run("Help.")
    assert (result.cause, result.retryable) == ("model_not_found", False)


def test_the_fallback_model_is_sent_the_same_conversation(shop):
    router, sim = on_opus(LOOK_UP, DOWN, DOWN, "Done.", tools=shop.tools)
    result = router.run("Help.")
    failed, answered = sim.requests[-2:]

    assert answered.body == failed.body | {"model": SONNET}
    assert answered.messages[1]["content"][0]["type"] == "thinking"
    assert (result.unwrap(), shop.calls, sim.rejected) == ("Done.", [("lookup", "A1")], [])
    assert result.cost_usd == sim.bill


@pytest.mark.parametrize(
    ("model", "effort", "max_tokens"),
    [("sonnet", "xhigh", 100_000), ("claude-sonnet-4-6", "high", 100_000), (OLD_HAIKU, None, 64_000)],
)
def test_options_are_fitted_to_the_fallback_model(model, effort, max_tokens):
    step = agent(model="opus", effort="xhigh", max_tokens=100_000, fallback=[model], budget=Budget(usd=5))
    router, sim = scripted(step, DOWN, DOWN, "Done.")

    assert (router.run("Help.").unwrap(), sim.rejected) == ("Done.", [])
    assert sim.requests[-1].body.get("output_config") == (effort and {"effort": effort})
    assert sim.requests[-1].max_tokens == max_tokens


@pytest.mark.parametrize("cache", [True, False], ids=["staying", "returning"])
@pytest.mark.parametrize(("own", "other"), [(OLD_HAIKU, SONNET), (SONNET, OLD_HAIKU)])
def test_the_input_bound_holds_across_tokenizers(shop, own, other, cache):
    counts = {SONNET: 14_000, OLD_HAIKU: 10_000}

    def counted(content):
        return lambda request: Reply(content, usage={"input_tokens": counts[request.model], "output_tokens": 20})

    calls = [counted(ToolUse("lookup", {"order_id": order})) for order in ("A1", "A2")]
    step = agent(shop.tools, model=own, fallback=[other], cache=cache)
    router, sim = scripted(step, calls[0], DOWN, DOWN, calls[1], counted("Done."))
    result = router.run("word " * 8000)

    assert (result.unwrap(), asked(sim)[-1]) == ("Done.", other if cache else own)
    assert all(each["input_tokens"] >= counts[each["model"]] for each in reservations(router, result))


def test_thinking_that_the_fallback_model_did_not_read_is_in_the_bound_of_the_model_that_does(shop):
    hidden = {"type": "thinking", "thinking": "", "signature": "short"}
    thought = Reply(hidden, LOOK_UP, thinking=False, usage={"input_tokens": 500, "output_tokens": 4000})
    unread = Reply(ToolUse("lookup", {"order_id": "A2"}), usage={"input_tokens": 600, "output_tokens": 20})
    step = agent(shop.tools, model="opus", fallback=["sonnet"], cache=False)
    router, _ = scripted(step, thought, DOWN, DOWN, unread, "Done.")
    last = reservations(router, router.run("Help."))[-1]

    assert (last["model"], last["input_tokens"] > 4600) == (OPUS, True)


def test_a_fallback_model_with_too_small_a_window_is_passed_over():
    router, sim = on_opus(DOWN, DOWN, TOO_LONG, "Done.", fallback=[OLD_HAIKU, "sonnet"])
    assert (router.run("Help.").unwrap(), asked(sim)) == ("Done.", [OPUS, OPUS, OLD_HAIKU, SONNET])


def test_a_full_window_of_a_fallback_model_is_not_taken_for_the_steps_own_on_resume():
    router, sim = on_opus(DOWN, TOO_LONG, "Done.", fallback=[OLD_HAIKU], retries=0)
    with sim.outage("opus"), sim.outage(OLD_HAIKU, TOO_LONG):
        failed = router.run("Help.")
    assert (failed.subtype, failed.retryable) == ("error_api", True)
    assert router.resume(failed.run_id).unwrap() == "Done."


def test_a_dearer_model_is_reserved_and_billed_at_its_own_prices():
    router, sim = scripted(agent(model="haiku", fallback=["opus"]), DOWN, DOWN, Reply("Done.", output_tokens=4000))
    result = router.run("Help.")
    on_haiku, _, on_opus = (Decimal(each["usd"]) for each in reservations(router, result))

    assert on_haiku < result.cost_usd == sim.bill <= on_opus


@pytest.mark.parametrize("limit", [{"budget": Budget(usd=0.01)}, {"quotas": [Quota("team", usd=0.01)]}])
def test_a_model_that_does_not_fit_the_budget_is_passed_over(limit):
    router, sim = scripted(agent(model="haiku", fallback=["opus", OLD_HAIKU]), DOWN, DOWN, "Done.", **limit)
    assert (router.run("Help.").unwrap(), asked(sim)) == ("Done.", [HAIKU, HAIKU, OLD_HAIKU])


def test_when_no_fallback_model_fits_the_steps_own_gets_its_retries_and_the_run_can_go_on():
    router, sim = scripted(agent(model="haiku", fallback=["opus"]), "Done.", budget=Budget(usd=0.01))
    with sim.outage("haiku"):
        result = router.run("Help.")

    assert (result.subtype, result.retryable, asked(sim)) == ("error_api", True, [HAIKU] * 6)
    assert f"{OPUS}: passed over, as the next call could take" in result.reason
    assert router.resume(result.run_id).unwrap() == "Done."


def test_a_spent_budget_is_no_reason_to_change_models():
    router, sim = on_opus("Never sent.", fallback=["haiku"], budget=Budget(usd=0.01))
    assert (router.run("Help.").subtype, asked(sim)) == ("error_max_budget_usd", [])


def test_a_cheaper_model_goes_on_with_what_a_lost_reply_has_left():
    router, sim = on_opus(Fault.disconnect(), "Done.", fallback=["haiku"], budget=Budget(usd=0.11))
    result = router.run("Help.")
    assert (result.unwrap(), asked(sim)) == ("Done.", [OPUS, HAIKU])
    assert sim.bill <= result.cost_usd <= Decimal("0.11")


def test_a_run_keeps_the_price_that_its_fallback_model_had_at_its_start(tmp_path):
    first, sim = on_opus(store=tmp_path / "runs.db")
    with sim.outage("opus"), sim.outage("sonnet"):
        failed = first.run("Help.")
    prices = Prices(input=50, output=50, cache_read=50, cache_write_5m=50, cache_write_1h=50)
    dearer = [Model(id=SONNET, prices=prices)]
    second, sim = on_opus(DOWN, DOWN, "Done.", store=tmp_path / "runs.db", model_table=dearer)

    assert second.resume(failed.run_id).cost_usd == sim.bill > 0


def test_a_hung_model_leaves_half_the_time_to_the_next_and_later_runs_do_not_wait(monkeypatch):
    monkeypatch.setattr(fallback, "LEAST_SECONDS_FOR_A_REPLY", 0)
    router, sim = on_opus("Warm.", "Done.", "Done.")
    router.run("Help.")
    router = router.with_options(budget=Budget(seconds=5))
    with sim.outage("opus", Fault.hang()):
        first, second = router.run("Help."), router.run("Help.")

    assert (first.unwrap(), second.unwrap(), asked(sim)[1:]) == ("Done.", "Done.", [OPUS, SONNET, SONNET])
    assert (first.receipt[0].model, first.receipt[0].unconfirmed_calls) == (OPUS, 1)


def test_under_a_short_deadline_a_hung_model_is_named_and_soon_avoided():
    router, sim = on_opus("Warm.", "Done.")
    router.run("Help.")
    with sim.outage("opus", Fault.hang()):
        late = [router.with_options(budget=Budget(seconds=0.5)).run("Help.") for _ in range(3)]
        assert router.run("Help.").unwrap() == "Done."

    assert {(each.subtype, each.reason.rpartition("; ")[2]) for each in late} == {
        ("error_timeout", f"{OPUS}: no reply came in time")
    }


def looking_up(times):
    def respond(request):
        done = len(request.tool_results)
        return "Done." if done == times else ToolUse("lookup", {"order_id": f"A{done}"})

    return respond


def test_a_loop_stays_with_the_model_that_has_it_in_its_cache(shop):
    sim = Simulator(DOWN, DOWN, respond=looking_up(3))
    router = Router(agent(shop.tools, model="opus", fallback=["sonnet"]), client=sim.async_client())
    result = router.run("word " * 2000)

    assert asked(sim) == [OPUS, OPUS, *[SONNET] * 4]
    assert result.receipt[-1].cache_hit_rate > 0.6
    assert [line.model for line in router.run("Help.").receipt] == [OPUS]


def test_a_loop_returns_to_its_own_model_if_the_other_fails_in_turn(shop):
    router, sim = on_opus(DOWN, DOWN, LOOK_UP, DOWN, DOWN, "Done.", tools=shop.tools)
    assert (router.run("Help.").unwrap(), asked(sim)[2:], sim.rejected) == ("Done.", [*[SONNET] * 3, OPUS], [])


@pytest.mark.parametrize(("pause", "model"), [(60, SONNET), (600, OPUS)])
def test_after_a_pause_a_loop_returns_to_its_own_model_once_the_cache_is_cold(shop, monkeypatch, pause, model):
    router, sim = on_opus(DOWN, DOWN, ToolUse("refund", {"order_id": "A1"}), "Done.", tools=shop.tools)
    paused, now = router.run("Help."), time.time
    monkeypatch.setattr(time, "time", lambda: now() + pause)

    assert router.resume(paused.run_id, approve=[paused.pending[0].id]).unwrap() == "Done."
    assert (asked(sim)[3:], shop.calls, sim.rejected) == ([model], [("refund", "A1")], [])


def test_many_runs_in_an_outage_stay_within_their_quota():
    sim = Simulator(respond=lambda _: Reply("Done.", output_tokens=2000), latency=0.002)
    router = Router(agent(model="haiku", fallback=["opus"]), client=sim.async_client(), quotas=[Quota("q", usd=0.5)])

    async def run_all():
        return await asyncio.gather(*(router.arun("Help.") for _ in range(30)))

    with sim.outage("haiku"):
        results = asyncio.run(run_all())
    assert Decimal("0.4") < sum(result.cost_usd for result in results) == sim.bill <= Decimal("0.5")
    assert {result.subtype for result in results} == {"success", "error_api"}
