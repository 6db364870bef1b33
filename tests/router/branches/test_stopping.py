"""Branches that fail, pause, write or meet a limit. Every reply here is simulated."""

import asyncio
from collections import Counter
from decimal import Decimal

import pytest
from branch_tools import item_in, listing, over, until
from support import ruling

from tierroute import (
    Answer,
    Budget,
    Call,
    DataPolicy,
    Edge,
    Function,
    Hook,
    Loop,
    Parallel,
    Permissions,
    Prompt,
    Quota,
    Ref,
    Reject,
    Review,
    Router,
    ToolError,
    WorkflowError,
    tool,
)
from tierroute.testing import Fault, Reply, Simulator, ToolUse

ALLOW = {"permissions": Permissions(mode="bypassPermissions")}


def paying(tool):
    return Call("pay", tool=tool, arguments={"order_id": Ref("item")})


def guard(condition):
    async def reject(ctx):
        await until(condition)
        raise Reject("not safe")

    return Function("guard", reject)


def asked(sim):
    return Counter(map(item_in, sim.requests))


# Budgets.


def test_a_branch_waits_for_its_siblings_reservations():
    router, sim = over([*"abcdefgh"], Prompt("read"), latency=0.02, budget=Budget(usd=0.11))
    assert router.run("Go.").unwrap() == [*"ABCDEFGH"]
    assert sim.peak_in_flight == 2


def test_branches_spend_no_more_than_the_budget_and_a_higher_one_finishes_the_rest():
    def respond(request):
        return Reply("Long.", output_tokens=min(request.max_tokens, 1000))

    router, sim = over([*"abcdefgh"], Prompt("read"), respond=respond, router={"budget": Budget(usd=0.05)})
    stopped = router.run("Go.")
    assert (stopped.subtype, stopped.step) == ("error_max_budget_usd", "each")
    assert Decimal("0.03") < stopped.cost_usd == sim.bill <= Decimal("0.05")

    assert router.resume(stopped.run_id, budget=Budget(usd=1)).unwrap() == ["Long."] * 8
    assert asked(sim) == Counter("abcdefgh")


def test_a_higher_budget_lifts_that_of_the_branch_that_stopped_the_run():
    router, _ = over(["a", "b"], Prompt("read", budget=Budget(usd=0.001)))
    stopped = router.run("Go.")
    assert stopped.reason.startswith("in each[0]: the next call could take")
    assert router.resume(stopped.run_id, budget=Budget(usd=1)).unwrap() == ["A", "B"]


def test_money_is_kept_back_for_a_review_of_all_the_outputs():
    def respond(request):
        return ruling("upheld") if request.schema else "word " * 900

    def play(usd):
        read, budget = Prompt("read", model="haiku", max_tokens=1500), {"budget": Budget(usd=usd)}
        router, _ = over([*"abcdefgh"], read, Review("review"), respond=respond, router=budget)
        result = router.run("Go.")
        return result.subtype if result.subtype == "success" else result.step

    assert {play(cents / 100) for cents in range(6, 42, 3)} == {"each", "success"}


def sleeping(seconds):
    async def sleep(ctx):
        await asyncio.sleep(seconds)
        return "slept"

    return Function("sleep", sleep)


def test_the_step_is_charged_wall_time_and_not_the_sum_of_its_branches():
    router, _ = over(list(range(100)), sleeping(0.2), concurrency=100, budget=Budget(seconds=10))
    assert router.run("Go.").subtype == "success"


def test_a_branch_is_charged_its_own_time_while_its_siblings_write_the_journal(monkeypatch):
    now = [1e9]
    monkeypatch.setattr("time.time", lambda: now[0])

    async def tick(ctx):
        now[0] += 10

    async def wait(ctx):
        await until(lambda: now[0] >= 1e9 + 100)
        return "late"

    busy = Router(Function("tick", tick, next=Edge("tick", max_visits=9)))
    slow = Router(Function("wait", wait), budget=Budget(seconds=50))
    result = Router(Parallel("p", branches={"slow": slow, "busy": busy})).run("Go.")
    assert (result.subtype, result.reason[:10]) == ("error_timeout", "in p/slow:")


def test_a_branch_that_waits_for_a_person_is_not_charged_for_its_siblings_time(monkeypatch, shop):
    now = [1e9]
    monkeypatch.setattr("time.time", lambda: now[0])

    async def long(ctx):
        await asyncio.sleep(0.05)
        now[0] += 100

    pay = Call("pay", tool=shop.refund, arguments={"order_id": "A1"}, budget=Budget(seconds=50))
    router = Router(Parallel("p", branches={"pay": pay, "long": Function("long", long)}))
    paused = router.run("Go.")
    assert router.resume(paused.run_id, approve=[paused.pending[0].id]).subtype == "success"


def test_the_data_policy_covers_branches():
    with pytest.raises(WorkflowError, match="step 'each/read': model: the data policy allows"):
        over([], Prompt("read", model="opus"), router={"data_policy": DataPolicy(models=["haiku"])})


# Failures.


def test_a_failed_branch_stops_the_rest_and_its_error_takes_the_steps_edges(shop):
    sim = Simulator(ToolUse("refund", {"order_id": "A1"}), latency=0.2)
    branches = {"guard": guard(lambda: sim.requests), "work": Loop("work", tools=shop.tools), "idle": sleeping(300)}
    checks = Parallel("p", branches=branches, next=Edge("decline", on="error_rejected"))
    router = Router(checks, Function("decline", lambda ctx: ctx.error.reason), client=sim.async_client(), **ALLOW)
    result = router.run("Go.")

    assert (result.unwrap(), shop.calls) == ("in p/guard: not safe", [])
    # The call that was on its way came back, so its real cost is known.
    assert [(line.calls, line.unconfirmed_calls, line.cost_usd) for line in result.receipt] == [(1, 0, sim.bill)]


def test_a_failed_branch_cuts_no_write_short_and_lets_no_other_begin():
    log = []

    @tool(writes=True)
    async def pay(order_id: str) -> str:
        """Pay it."""
        log.append(f"start {order_id}")
        await asyncio.sleep(0.1)
        log.append(f"end {order_id}")
        return "paid"

    payers = {name: Call("pay", tool=pay, arguments={"order_id": name}) for name in "ab"}
    result = Router(Parallel("p", branches={**payers, "guard": guard(lambda: log)}), **ALLOW).run("Go.")

    assert (result.subtype, log) == ("error_rejected", ["start a", "end a"])
    assert [write.status for write in result.writes] == ["done"]


@pytest.mark.parametrize("collect_errors", [False, True])
def test_after_a_retryable_fault_no_request_is_paid_for_again(collect_errors):
    faults = [Fault.status(529)]

    def respond(request):
        return faults.pop() if item_in(request) == "b" and faults else item_in(request)

    options = {"latency": 0.01, "concurrency": 3, "collect_errors": collect_errors, "router": {"retries": 0}}
    router, sim = over([*"abcdefgh"], Prompt("read"), respond=respond, **options)
    failed = router.run("Go.")
    assert (failed.subtype, failed.retryable, "h" in asked(sim)) == ("error_api", True, False)

    result = router.resume(failed.run_id)
    assert (result.unwrap(), result.cost_usd) == ([*"abcdefgh"], sim.bill)
    assert asked(sim) == Counter("abbcdefgh")


def test_a_refusal_is_never_collected_and_bars_models():
    refusal = Reply(stop_reason="refusal")
    router, sim = over([*"abc"], Prompt("read"), respond=lambda _: refusal, concurrency=1, collect_errors=True)
    assert (router.run("Go.").subtype, len(sim.requests)) == ("error_refusal", 1)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_refusal_counts_even_if_its_branch_is_still_handing_off_when_another_fails(shop, is_nested):
    left = []
    hand_off = Call("hand_off", tool=shop.refund, arguments={"order_id": "A1"})
    work = Router(Prompt("work", next=Edge("hand_off", on="error")), hand_off, hooks=[Hook("StepStop", left.append)])
    branches = {"work": Parallel("in", branches={"work": work}) if is_nested else work, "guard": guard(lambda: left)}
    sim = Simulator(Reply(stop_reason="refusal"), "Another model answers.")
    both = Parallel("p", branches=branches, next=Edge("again", on="error"))

    assert Router(both, Prompt("again"), client=sim.async_client()).run("Go.").subtype == "error_refusal"
    assert len(sim.requests) == 1


def test_a_call_that_waits_for_a_quota_is_not_sent_once_a_sibling_has_failed():
    sim = Simulator(respond=lambda _: "Done.", latency=0.5)
    branches = {"a": Prompt("a"), "b": Prompt("b"), "guard": guard(lambda: sim.peak_in_flight)}
    room_for_one = [Quota("all", usd=0.06)]
    result = Router(Parallel("p", branches=branches), quotas=room_for_one, client=sim.async_client()).run("Go.")
    assert (result.subtype, len(sim.requests)) == ("error_rejected", 1)


def test_no_write_follows_one_that_fails_its_step(tmp_path):
    tried = []

    @tool(writes=True)
    def pay(order_id: str) -> str:
        """Pay it."""
        tried.append(order_id)
        raise ToolError("the account is closed")

    router, _ = over([*"abcd"], paying(pay), router=ALLOW | {"store": tmp_path / "runs.db"})
    assert (router.run("Go.").subtype, tried) == ("error_tool", ["a"])


def test_a_finished_branch_is_stored_while_its_siblings_go_on(tmp_path):
    async def slow(ctx):
        async with asyncio.timeout(5):
            while "QUICK" not in str(await router.aexport(ctx.run_id)):  # noqa: ASYNC110 (the store has no event)
                await asyncio.sleep(0.01)
        return "SLOW"

    branches = {"quick": Function("quick", lambda ctx: "QUICK"), "slow": Function("slow", slow)}
    router = Router(listing([], then="p"), Parallel("p", branches=branches), store=tmp_path / "runs.db")
    assert router.run("Go.").unwrap() == {"quick": "QUICK", "slow": "SLOW"}


def test_a_cancelled_run_leaves_no_branch_running_and_goes_on():
    async def play():
        task = asyncio.create_task(router.arun("Go.", run_id="r"))
        await until(lambda: len(sim.requests) > 2)
        task.cancel()
        await asyncio.wait([task])
        assert (await router.aexport("r"))["journal"][-1]["kind"] == "run_stopped"
        return await router.aresume("r")

    router, sim = over([*"abcdef"], Prompt("read"), latency=0.05, concurrency=2)
    assert asyncio.run(play()).unwrap() == [*"ABCDEF"]
    assert asked(sim)["a"] == 1


# Approvals and writes.


def test_approvals_are_answered_together_or_apart(shop):
    router, _ = over(["A1", "A2", "A3"], paying(shop.refund), concurrency=1, collect_errors=True)
    first, second, third = (paused := router.run("Go.")).pending
    assert [item.step for item in paused.pending] == ["each[0]/pay", "each[1]/pay", "each[2]/pay"]

    assert router.resume(paused.run_id, approve=[second.id]).pending == [first, third]
    done = router.resume(paused.run_id, approve=[third.id], deny=[first.id]).unwrap()
    assert (done[0].subtype, done[1:]) == ("error_tool", ["refund 1", "refund 2"])
    assert shop.calls == [("refund", "A2"), ("refund", "A3")]


def test_an_edit_to_a_branchs_call_is_checked_at_once(shop):
    router, _ = over(["A1"], paying(shop.refund))
    paused = router.run("Go.")
    with pytest.raises(Exception, match="refund cannot take these"):
        router.resume(paused.run_id, answers=[Answer(paused.pending[0].id, approve=True, arguments={"amount": "x"})])


def test_writes_go_one_at_a_time_and_none_is_taken_for_a_doubt():
    open_writes, peak = [], []

    @tool(writes=True)
    async def pay(order_id: str) -> str:
        """Pay it."""
        open_writes.append(order_id)
        await asyncio.sleep(0.005)
        peak.append(len(open_writes))
        return open_writes.pop()

    router, _ = over([*"abcabc"], paying(pay), router=ALLOW)
    result = router.run("Go.")
    assert (result.unwrap(), peak) == ([*"abcabc"], [1, 1, 1])
    assert [each.step for each in result.skipped_writes] == ["each[3]/pay", "each[4]/pay", "each[5]/pay"]


@pytest.mark.parametrize("approved", [[0], [1], [0, 1]])
def test_the_same_write_in_two_branches_needs_one_approval_and_is_made_once(shop, approved):
    router, _ = over(["A1", "A1"], paying(shop.refund), concurrency=1)
    paused = router.run("Go.")
    result = router.resume(paused.run_id, approve=[paused.pending[index].id for index in approved])
    assert (result.unwrap(), shop.calls) == (["refund 1", "refund 1"], [("refund", "A1")])


def test_held_writes_are_released_in_the_items_order_and_the_same_one_once(shop):
    rules = {"permissions": Permissions(allow=["refund"], hold=["refund"])}
    router, _ = over(["A1", "A2", "A1"], paying(shop.refund), router=rules)
    result = router.run("Go.")

    assert result.unwrap() == ["refund 1", "refund 2", "refund 1"]
    assert [(each.status, each.skipped) for each in result.proposals] == [("released", False)] * 2 + [
        ("released", True)
    ]


def test_a_failed_guard_voids_what_its_sibling_holds(shop):
    pay = Call("pay", tool=shop.refund, arguments={"order_id": "A1"})
    checks = Parallel("p", branches={"pay": pay, "guard": guard(lambda: True)})
    result = Router(checks, permissions=Permissions(allow=["refund"], hold=["refund"])).run("Go.")
    assert ([each.status for each in result.proposals], shop.calls) == (["voided"], [])


@pytest.mark.parametrize("is_branch", [True, False])
def test_no_branch_or_subagent_answers_with_a_draft_whose_held_write_was_dropped(shop, is_branch):
    def check(ctx):
        raise ConnectionError("the checker is down")

    work = Router(
        Loop("work", tools=[shop.refund], next="check"),
        Function("check", check, next=Edge("keep", on="error")),
        Function("keep", lambda ctx: ctx.outputs["work"]),
    )
    as_subagent = Call("p", tool=work.as_tool("work", "Refunds."), arguments={"task": "Refund A1."})
    result = Router(
        Parallel("p", branches={"work": work}) if is_branch else as_subagent,
        permissions=Permissions(allow=["refund"], hold=["refund"]),
        client=Simulator(ToolUse("refund", {"order_id": "A1"}), "It is refunded.").async_client(),
    ).run("Refund A1.")
    assert (result.subtype, shop.calls) == ("error_tool", [])
    assert "which an error voided" in result.reason


def test_a_write_in_doubt_holds_up_other_writes_and_outranks_a_failure():
    made = []

    @tool(writes=True, timeout=0.05)
    async def pay(order_id: str) -> str:
        """Pay it."""
        made.append(order_id)
        await asyncio.sleep(300)

    payers = {name: Call("pay", tool=pay, arguments={"order_id": name}) for name in "ab"}
    router = Router(Parallel("p", branches={**payers, "guard": guard(lambda: made)}), **ALLOW)
    [doubt] = (paused := router.run("Go.")).pending
    result = router.resume(paused.run_id, answers=[Answer(doubt.id, happened=True)])

    assert (doubt.kind, doubt.step, result.subtype) == ("in_doubt", "p/a/pay", "error_rejected")
    assert (made, [write.status for write in result.writes]) == (["a"], ["done"])


def test_a_chat_withdraws_the_approved_calls_of_items_that_had_not_begun():
    @tool(writes=True, idempotent=True, timeout=0.01)
    async def pay(order_id: str) -> str:
        """Pay it."""
        await asyncio.sleep(300)

    router, _ = over([*"abc"], paying(pay))
    paused = router.thread("c1").send("Pay.")
    assert router.resume(paused.run_id, approve=[item.id for item in paused.pending]).retryable
    router.thread("c1").send("No, wait.")
    assert [each.outcome for each in router.resume(paused.run_id).answers] == ["approved", "withdrawn", "withdrawn"]


def test_a_fork_runs_the_branches_again_and_repeats_no_write(shop):
    router, _ = over(["A1", "A2"], paying(shop.refund), router=ALLOW)
    first = router.run("Go.")
    assert router.fork(first.run_id, at="each").unwrap() == first.unwrap()
    assert len(shop.calls) == 2


def test_a_paused_run_refuses_a_changed_branch(shop, tmp_path):
    options = {"router": {"store": tmp_path / "runs.db"}}
    paused = over(["A1"], paying(shop.refund), **options)[0].run("Go.")
    changed, _ = over(["A1"], Call("pay", tool=shop.refund, arguments={"order_id": "A2"}), **options)
    with pytest.raises(WorkflowError, match=r"the step 'each\[0\]/pay' differs in its arguments"):
        changed.resume(paused.run_id, approve=[paused.pending[0].id])
