"""Workers that are killed, cancelled or timed out. Every reply here is simulated."""

import asyncio
import json
import sys
import threading
import time
from collections import Counter

import pytest
from crash_desk import MESSAGE, RUN_ID, WRITES, Desk, crash
from support import agent, scripted

from tierroute import Answer, Budget, Permissions, SqliteStore, ToolError, tool
from tierroute.testing import Fault, Reply, ToolUse

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and a fork server")

BYPASS = Permissions(mode="bypassPermissions")


def confirmed_calls(result):
    return sum(line.calls - line.unconfirmed_calls for line in result.receipt)


def unconfirmed_calls(result):
    return sum(line.unconfirmed_calls for line in result.receipt)


def unconfirmed_usd(result):
    return sum(line.unconfirmed_usd for line in result.receipt)


def check_recovery(desk, undisturbed):
    committed = [json.loads(line) for line in desk.lines("committed")]
    result = desk.see_through()
    journal = desk.router.export(RUN_ID)["journal"]

    assert result.unwrap() == undisturbed.unwrap()
    assert desk.lines("effects") == WRITES
    assert [(write.call.name, write.status) for write in result.writes] == [(name, "done") for name in WRITES]
    assert [proposal.status for proposal in result.proposals] == ["released"]
    assert journal[: len(committed)] == committed
    assert desk.sim.rejected == []

    assert result.cost_usd - unconfirmed_usd(result) == undisturbed.cost_usd
    assert (result.usage, result.turns) == (undisturbed.usage, undisturbed.turns)
    assert unconfirmed_calls(result) <= 1
    assert 0 <= len(desk.lines("requests")) - confirmed_calls(result) <= unconfirmed_calls(result)
    largest = max(float(entry["usd"]) for entry in journal if entry["kind"] == "call_reserved")
    assert 0 <= float(desk.quota_spent() - result.cost_usd) <= largest


@pytest.mark.parametrize("delegates", [False, True], ids=["alone", "in a subagent"])
def test_a_worker_killed_at_any_moment_loses_nothing_and_repeats_no_write(tmp_path, subtests, delegates):
    whole = Desk(tmp_path / "whole", delegates=delegates)
    undisturbed, doubts = whole.see_through(), []
    assert whole.lines("effects") == WRITES

    for moment, times in Counter(whole.moments).items():
        for nth in range(1, times + 1):
            with subtests.test(moment=moment, nth=nth):
                crash(folder := tmp_path / f"{moment} {nth}", moment, nth, delegates=delegates)
                check_recovery(desk := Desk(folder, delegates=delegates), undisturbed)
                doubts += desk.lines("doubts")

    # A write is in doubt only after its intent is stored, after its effect, and before its outcome is stored.
    assert Counter(doubts) == dict.fromkeys(WRITES, 3)


def test_a_worker_killed_while_it_falls_back_loses_nothing_and_repeats_no_write(tmp_path, subtests):
    options = {"outage": True, "budget": Budget(usd=0.15)}
    whole = Desk(tmp_path / "whole", **options)
    undisturbed = whole.see_through()
    assert whole.lines("requests") == ["claude-sonnet-5-5", "claude-opus-5-5", "claude-opus-5-5"]

    first_failure = whole.moments.index("in a call that fails")
    for index, moment in list(enumerate(whole.moments))[first_failure:]:
        if moment == "before an append":  # The store is then as it was at the moment before.
            continue
        with subtests.test(moment=moment, nth=(nth := whole.moments[: index + 1].count(moment))):
            crash(folder := tmp_path / f"{moment} {nth}", moment, nth, **options)
            check_recovery(desk := Desk(folder, **options), undisturbed)
            assert desk.router.get(RUN_ID).cost_usd <= options["budget"].usd


def test_a_worker_killed_while_it_upgrades_runs_no_discarded_turn_and_buys_no_turn_twice(tmp_path, subtests):
    whole = Desk(tmp_path / "whole", upgrade=True)
    undisturbed = whole.see_through()
    assert [model.split("-")[1] for model in whole.lines("requests")] == ["sonnet", "opus", "sonnet", "opus", "sonnet"]

    for index, moment in enumerate(whole.moments):
        if moment == "before an append":  # The store is then as it was at the moment before.
            continue
        with subtests.test(moment=moment, nth=(nth := whole.moments[: index + 1].count(moment))):
            crash(folder := tmp_path / f"{moment} {nth}", moment, nth, upgrade=True)
            check_recovery(desk := Desk(folder, upgrade=True), undisturbed)
            journal = desk.router.export(RUN_ID)["journal"]
            kept = [journal[entry["parts"][0]] for entry in journal if entry.get("role") == "assistant"]
            assert [journal[reply["reservation"]]["model"].split("-")[1] for reply in kept] == [
                "opus",
                "opus",
                "sonnet",
            ]
            assert sum(line.discarded_calls for line in desk.router.get(RUN_ID).receipt) == 2


def test_the_two_calls_of_a_dead_worker_are_on_the_receipt_once(tmp_path):
    crash(tmp_path, "before settling", 2)
    desk = Desk(tmp_path)
    before, result = desk.router.get(RUN_ID), desk.see_through()

    assert (confirmed_calls(before), confirmed_calls(result), unconfirmed_calls(result)) == (2, 3, 0)
    assert len(desk.lines("requests")) == 3
    assert result.cost_usd == before.cost_usd + desk.sim.bill


def test_the_attempt_of_a_dead_worker_becomes_unconfirmed_spend(tmp_path):
    crash(tmp_path, "in a model call")
    desk = Desk(tmp_path)
    reserved = desk.router.export(RUN_ID)["journal"][-1]
    result = desk.see_through()

    assert (reserved["kind"], unconfirmed_calls(result)) == ("call_reserved", 1)
    assert float(unconfirmed_usd(result)) == float(reserved["usd"]) > 0
    assert result.cost_usd == desk.sim.bill + unconfirmed_usd(result) == desk.quota_spent()


def test_a_request_that_was_turned_away_is_stored_as_free_before_the_wait_for_its_retry(tmp_path, monkeypatch):
    desk, stored = Desk(tmp_path, script=[Fault.status(529)]), []

    def look_at_store(tries):
        stored.append(desk.router.export(RUN_ID)["journal"][-1])
        return 0

    monkeypatch.setattr("tierroute.router.meter.retries.backoff.BACKOFF", look_at_store)
    desk.see_through()
    assert [(entry["kind"], entry.get("unconfirmed")) for entry in stored] == [("call_failed", False)]


def test_time_spent_dead_counts_against_no_budget(tmp_path, monkeypatch):
    crash(tmp_path, "in a model call", budget=Budget(seconds=300))
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 86_400)
    assert Desk(tmp_path, budget=Budget(seconds=300)).see_through().subtype == "success"


@pytest.mark.parametrize(
    ("moment", "subtype"), [("in a model call", "error_during_execution"), ("after open_claim", "paused")]
)
def test_an_interrupted_run_is_shown_without_executing_or_storing_anything(tmp_path, moment, subtype):
    crash(tmp_path, moment)
    desk = Desk(tmp_path)

    assert [(info.run_id, info.subtype) for info in desk.router.runs()] == [(RUN_ID, "interrupted")]
    assert desk.router.get(RUN_ID).subtype == subtype
    assert [info.run_id for info in desk.router.runs(subtype="interrupted")] == [RUN_ID]
    assert desk.moments == []


def test_a_doubt_that_get_shows_can_be_answered_at_once(tmp_path):
    crash(tmp_path, "after open_claim")
    desk = Desk(tmp_path)
    [doubt] = desk.router.get(RUN_ID).pending
    result = desk.router.resume(RUN_ID, answers=[Answer(doubt.id, happened=True, result="CL-1")])

    assert (result.writes[0].status, result.writes[0].result) == ("done", "CL-1")
    assert desk.lines("effects") == ["open_claim"]


def test_a_message_redelivered_after_a_crash_opens_no_second_claim(tmp_path):
    crash(tmp_path, "after open_claim")
    desk = Desk(tmp_path)
    first, second = (desk.router.run(MESSAGE, run_id=RUN_ID) for _ in range(2))

    assert [(item.kind, item.call.name) for item in first.pending] == [("in_doubt", "open_claim")]
    assert second == first
    assert (desk.lines("effects"), desk.sim.requests, len(desk.router.runs())) == (["open_claim"], [], 1)


@pytest.mark.parametrize("name", ["open_claim", "refund"])
def test_an_idempotent_write_is_made_again_after_a_crash_with_the_same_key(tmp_path, name):
    crash(tmp_path, f"after {name}", idempotent=True)
    desk = Desk(tmp_path, idempotent=True)

    assert desk.see_through().subtype == "success"
    assert (desk.lines("effects"), desk.lines("doubts")) == (WRITES, [])
    assert {line.split()[0]: times for line, times in Counter(desk.lines("keys")).items()} == Counter([*WRITES, name])


def test_idempotency_keys_differ_between_calls_and_runs_and_no_model_sees_them(tmp_path):
    desks = [Desk(tmp_path / name, idempotent=True) for name in "ab"]
    assert [desk.see_through().subtype for desk in desks] == ["success", "success"]
    keys = {line.split()[1] for desk in desks for line in desk.lines("keys")}
    sent = json.dumps([request.body for desk in desks for request in desk.sim.requests])

    assert len(keys) == 2 * len(WRITES)
    assert [text for text in [*keys, "idempotency_key"] if text in sent] == []


def payer(*faults):
    """An idempotent tool that meets these faults in turn, and the keys that it is given."""
    keys, faults = [], list(faults)

    @tool(writes=True, idempotent=True, timeout=0.05)
    async def pay(order_id: str, idempotency_key: str) -> str:
        """Pay money back."""
        keys.append(idempotency_key)
        if (fault := faults.pop(0) if faults else None) == "hang":
            await asyncio.Event().wait()
        if fault:
            raise fault
        return "paid"

    return pay, keys


PAY = ToolUse("pay", {"order_id": "A1"})


def test_an_idempotent_write_is_made_again_after_a_timeout_with_the_same_key(tmp_path):
    pay, keys = payer("hang")
    router, _ = scripted(agent([pay]), PAY, "Paid.", permissions=BYPASS, store=tmp_path / "runs.db")
    failed = router.run("Pay me.")

    assert (failed.subtype, failed.retryable) == ("error_tool", True)
    assert router.resume(failed.run_id).unwrap() == "Paid."
    assert keys == [keys[0], keys[0]]


def test_an_idempotent_write_whose_second_try_fails_gets_no_new_key(tmp_path):
    pay, keys = payer("hang", ToolError("the bank is closed"))
    router, sim = scripted(agent([pay]), PAY, PAY, "Sorry.", permissions=BYPASS, store=tmp_path / "runs.db")
    router.resume(router.run("Pay me.").run_id)

    assert len(set(keys)) == 1
    assert "may have taken effect" in sim.requests[-1].tool_results[-1].text


async def cancel_when(started, work):
    task = asyncio.create_task(work)
    await asyncio.to_thread(started.wait, 60)
    task.cancel()
    return task


@pytest.mark.parametrize("writes", [False, True], ids=["a read", "a write"])
def test_a_run_cancelled_during_a_tool_call_goes_on_with_a_result_for_every_call(tmp_path, shop, writes):
    started = threading.Event()

    @tool(writes=writes)
    async def slow() -> str:
        """Hang the first time."""
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()
        return "done"

    async def cancelled():
        await asyncio.wait([await cancel_when(started, first.arun("Help.", run_id="r"))])

    calls = Reply(ToolUse("lookup", {"order_id": "A1"}), ToolUse("slow"), ToolUse("refund", {"order_id": "A1"}))
    options = {"permissions": BYPASS, "store": tmp_path / "runs.db"}
    first, _ = scripted(agent([*shop.tools, slow]), calls, **options)
    second, sim = scripted(agent([*shop.tools, slow]), "Done.", **options)
    asyncio.run(cancelled())
    result = second.resume("r")
    if writes:
        result = second.resume("r", answers=[Answer(result.pending[0].id, happened=True)])

    assert (result.unwrap(), sim.rejected) == ("Done.", [])
    results = [(each.name, each.is_error) for each in sim.requests[-1].tool_results]
    assert results == [("lookup", False), ("slow", False), ("refund", False)]
    assert shop.calls.count(("refund", "A1")) == 1


def test_a_call_cancelled_before_it_is_sent_costs_nothing(tmp_path):
    started, may_go_on = threading.Event(), threading.Event()

    class SlowStore(SqliteStore):
        def append(self, lease, entries, info):
            if entries[-1].kind == "call_reserved":
                started.set()
                may_go_on.wait(60)
            super().append(lease, entries, info)

    async def cancelled():
        task = await cancel_when(started, router.arun("Help.", run_id="r"))
        may_go_on.set()
        await asyncio.wait([task])

    router, sim = scripted(agent(), "Done.", store=SlowStore(tmp_path / "runs.db"))
    asyncio.run(cancelled())

    assert (sim.requests, router.get("r").cost_usd) == ([], 0)
    assert router.resume("r").cost_usd == sim.bill
