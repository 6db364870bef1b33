"""The soft cap. The replies are scripted and the bills simulated."""

from decimal import Decimal

import pytest
from hosted import BYPASS, bash, desk, hosted

from tierroute import Budget, DataPolicy, Edge, Loop, Parallel, Prompt, Quota, Router
from tierroute.testing import Fault, Reply, Simulator, ToolUse


def lookups(count, tokens=2000):
    return [Reply(ToolUse("lookup", {"order_id": f"A{number}"}), output_tokens=tokens) for number in range(count)]


def cap_of(session):
    return Decimal(session.fixed["budget"]["max_list_cost"]["amount"]) / 100


def test_replies_of_a_usual_size_stay_under_the_budget_and_a_larger_budget_goes_on(shop):
    router, sim = desk(hosted(shop.tools, budget=Budget(usd=0.25)), *lookups(15), "Done")
    failed = router.run("Hi")
    assert (failed.subtype, failed.cost_usd, failed.receipt[0].overshoot_usd) == ("error_max_budget_usd", sim.bill, 0)
    assert Decimal("0.2") < sim.bill <= cap_of(sim.sessions[0]) <= Decimal("0.25")

    result = router.resume(failed.run_id, budget=Budget(usd=1))
    assert (result.unwrap(), result.cost_usd, len(shop.calls), len(sim.sessions)) == ("Done", sim.bill, 15, 1)


def test_one_long_reply_passes_the_budget_and_nothing_follows_it(shop):
    steps = [
        hosted(shop.tools, budget=Budget(usd=0.25), next=[Edge("other", on="error")]),
        Prompt("other"),
    ]
    router, sim = desk(steps, *lookups(1, tokens=100_000), "Never sent")
    result = router.run("Hi")
    assert (result.subtype, result.cost_usd, shop.calls, len(sim.requests)) == ("error_max_budget_usd", sim.bill, [], 1)
    assert result.receipt[0].overshoot_usd == sim.bill - Decimal("0.25") > Decimal("0.75")


def test_an_answer_that_passed_the_budget_is_kept_for_a_resume_that_covers_it():
    router, sim = desk(hosted(), Reply("Done", output_tokens=30_000), budget=Budget(usd=0.1))
    failed = router.run("Hi")
    assert failed.subtype == router.resume(failed.run_id).subtype == "error_max_budget_usd"
    result = router.resume(failed.run_id, budget=Budget(usd=1))
    assert (result.unwrap(), result.cost_usd, len(sim.requests)) == ("Done", sim.bill, 1)


@pytest.mark.parametrize(("tokens", "ending"), [(11_000, "success"), (20_000, "error_max_budget_usd")])
def test_a_hosted_subagent_stops_its_caller_only_if_it_has_passed_a_budget(shop, tokens, ending):
    helper = Router(hosted([shop.lookup], budget=Budget(usd=0.12))).as_tool("helper", "Ask.")
    script = [ToolUse("helper", {"task": "t"}), *lookups(1, tokens), "I could not finish."]
    assert desk(Loop("outer", tools=[helper]), *script)[0].run("Hi").subtype == ending


def test_a_long_reply_within_the_budget_is_no_overshoot(shop):
    router, sim = desk(hosted(shop.tools), *lookups(1, tokens=30_000), "Done")
    result = router.run("Hi")
    assert (result.unwrap(), result.cost_usd, result.receipt[0].overshoot_usd) == ("Done", sim.bill, 0)


@pytest.mark.parametrize(
    "limits", [{"budget": Budget(usd=0.25)}, {"quotas": [Quota("team", usd=0.25)]}], ids=["budget", "quota"]
)
def test_a_session_that_goes_on_by_itself_is_held_by_its_own_cap(limits):
    """The service answers a call to an unknown tool, so the session never stops to ask."""
    sim = Simulator(respond=Reply(ToolUse("unknown"), output_tokens=2000))
    result = Router(hosted(), client=sim.async_client(), **limits).run("Hi")
    assert result.subtype in ("error_max_budget_usd", "error_quota")
    assert (
        Decimal("0.2") < result.cost_usd == sim.bill < Decimal("0.25") + Decimal("0.01") + sim.bill / len(sim.requests)
    )


def test_sessions_side_by_side_take_turns_under_one_budget():
    sim = Simulator(respond=lambda request: "Done" if request.tool_results else bash("ls"))
    step = Parallel("all", branches={name: hosted(builtins=["bash"]) for name in "abcd"})
    router = Router(step, client=sim.async_client(), permissions=BYPASS, budget=Budget(usd=0.11))
    result = router.run("Hi")
    assert (result.subtype, result.cost_usd, len(result.writes)) == ("success", sim.bill, 4)
    router.delete(result.run_id)
    assert all(session.is_deleted for session in sim.sessions)


def test_a_request_that_was_turned_away_does_not_shrink_the_next_reservation(shop):
    router, _ = desk(hosted(shop.tools), *lookups(1, tokens=9000), *[Fault.status(529)] * 3, "Done")
    result = router.resume(router.run("Hi").run_id)
    reserved = [entry for entry in router.export(result.run_id)["journal"] if entry["kind"] == "call_reserved"]
    assert (result.unwrap(), reserved[-1]["input_tokens"] > 9000) == ("Done", True)


def test_with_no_room_for_a_request_no_session_is_made():
    router, sim = desk(hosted(budget=Budget(usd=0.005)))
    assert (router.run("Hi").subtype, sim.sessions, sim.bill) == ("error_max_budget_usd", [], 0)


def test_a_quota_is_charged_the_real_cost_and_then_refuses():
    router, sim = desk(hosted(), Reply("Done", output_tokens=20_000), quotas=[Quota("team", usd=0.1)])
    assert router.run("Hi").subtype == "success"
    assert (router.run("Again").subtype, len(sim.sessions)) == ("error_quota", 1)


@pytest.mark.parametrize("durable", [False, True])
def test_the_overshoot_is_what_passed_the_tightest_budget_or_quota(shop, durable, tmp_path):
    quotas, store = [Quota("month", usd=5), Quota("day", usd=0.15)], tmp_path / "runs.db" if durable else None
    script = [Reply("Done", output_tokens=8000), *lookups(1, tokens=20_000), "Never sent"]
    router, sim = desk(hosted(shop.tools), *script, quotas=quotas, store=store)
    assert router.run("Hi").receipt[0].overshoot_usd == 0
    failed = router.run("Again")
    assert (failed.subtype, len(sim.requests)) == ("error_quota", 2)
    assert failed.receipt[0].overshoot_usd == sim.bill - Decimal("0.15") > 0


def test_a_builtin_is_not_started_without_room_for_the_request_after_it():
    step = hosted(builtins=["bash"], budget=Budget(usd=0.05))
    router, sim = desk(step, Reply(bash("ls"), output_tokens=3500), "Done", permissions=BYPASS)
    failed = router.run("Hi")
    assert (failed.subtype, failed.writes, sim.sessions[0].ran) == ("error_max_budget_usd", [], [])
    assert router.resume(failed.run_id, budget=Budget(usd=1)).unwrap() == "Done"


def test_runtime_searches_and_the_region_are_on_the_receipt():
    step, search = hosted(builtins=["web_search"]), ToolUse("web_search", {"query": "recalls"})
    router, sim = desk(step, search, "Done", data_policy=DataPolicy(region="us"))
    [line] = router.run("Hi").receipt
    assert (line.cost_usd, line.calls, line.usage.web_search_requests) == (sim.bill, 2, 1)
    assert line.runtime_usd == Decimal(9) / 3600 * Decimal("0.08")
    assert sim.requests[0].body["inference_geo"] == "us"


def test_a_cost_that_the_tokens_do_not_explain_is_taken_from_the_services_own_count():
    sim = Simulator(Reply("Done", output_tokens=50_000), inference_geo="us")  # A workspace's default, at 1.1 times.
    assert abs(Router(hosted(), client=sim.async_client()).run("Hi").cost_usd - sim.bill) <= Decimal("0.005")
