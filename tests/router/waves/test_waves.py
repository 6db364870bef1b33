"""`map(batch_api=True)`: any workflow, in waves of message batches, at half the price and under the same ceiling."""

import asyncio
import math
import time
from datetime import timedelta
from decimal import Decimal
from functools import partial

import anthropic
import pytest
from support import Shop, agent, refunding
from wave_support import ALLOWED, FAST, Poll, cost, desk, echo, from_cron, left_waiting, refunder, rows, sizes, through

from tierroute import (
    Backend,
    Budget,
    DataPolicy,
    Hook,
    InputError,
    Item,
    Loop,
    Prompt,
    Quota,
    Router,
    RunBusyError,
    TierrouteError,
    WorkflowError,
    tool,
    wrap,
)
from tierroute.router.store.memory.store import MemoryStore
from tierroute.router.waves import dispatch, job
from tierroute.testing import Fault, Reply, Simulator, ToolUse
from tierroute.testing.api import batches

pytest_plugins = ["server_fixtures"]


@pytest.mark.parametrize("client", ["client", "async_client"])
def test_a_loop_takes_a_wave_a_turn_and_costs_half(client, tmp_path):
    sim, shop = Simulator(respond=refunder), Shop()
    router = Router(agent(shop.tools), client=getattr(sim, client)(), permissions=ALLOWED, store=tmp_path / "runs.db")
    results = through(router, rows(5))
    assert [result.output for result in results] == [f"done {row}" for row in rows(5)]
    assert (sizes(sim), sim.rejected, sim.peak_in_flight) == ([5, 5, 5], [], 0)
    assert sorted(shop.calls) == sorted((name, row) for name in ("lookup", "refund") for row in rows(5))
    list_price = sum(2 * each.usage.prompt_tokens + 10 * each.usage.output_tokens for each in results) / Decimal(10**6)
    assert cost(results) == sim.bill == list_price / 2


def test_the_async_form_takes_an_async_source_and_awaits_its_callback():
    router, sim = desk(seconds=math.inf)
    told = []

    async def items():
        for row in rows(3):
            yield row

    async def on_progress(progress):
        told.append((progress.items, progress.finished, progress.requests, progress.message_batches))
        sim.end_batches()

    async def main():
        return [result.output async for result in router.amap(items(), on_progress=on_progress, **FAST)]

    assert asyncio.run(main()) == ["re A0", "re A1", "re A2"]
    assert told == [(3, 0, 3, [sim.batches[0].id]), (3, 3, 0, [])]


def test_a_cascade_sends_only_the_doubtful_items_up():
    sim = Simulator(respond=lambda request: "bad" if "A1" in request.text and "haiku" in request.model else "good")
    router = Router.tiers(check=lambda answer: answer == "good", client=sim.async_client())
    assert [result.output for result in through(router, rows(4))] == ["good"] * 4
    assert sizes(sim) == [4, 1]


def test_the_stop_table_acts_on_each_result():
    script = [Reply("long", output_tokens=900), Reply(stop_reason="refusal"), "fine"]
    router, sim = desk(*script)
    results = through(router, rows(3), concurrency=1)
    assert [result.subtype for result in results] == ["success", "error_refusal", "success"]
    assert (sizes(sim), sim.requests[-1].max_tokens, cost(results)) == ([3, 1], 1024, sim.bill)


def test_only_the_shared_prefix_is_marked_for_the_cache(shop):
    router, sim = desk(steps=[agent(shop.tools)], respond=refunder, permissions=ALLOWED)
    through(router, rows(1))
    assert all("cache_control" in request.body["system"][-1] for request in sim.requests)
    assert not any("cache_control" in str(request.messages) for request in sim.requests)


def test_errored_and_expired_items_are_retried_or_fail_alone():
    def respond(request):
        tries = sum(each.text == request.text for each in sim.requests)
        faults = {"A0": [Fault.expired(), Fault.status(529)], "A1": [Fault.status(400)], "A2": [Fault.status(500)] * 4}
        return [*faults.get(request.text, []), "ok"][tries - 1]

    router, sim = desk(respond=respond, retries=2)
    results = through(router, rows(4))
    assert [result.subtype for result in results] == ["success", "error_api", "error_api", "success"]
    assert (results[1].retryable, results[2].retryable, cost(results[1:3]), sizes(sim)) == (False, True, 0, [4, 2, 2])
    assert [result.subtype for result in through(router, rows(4))] == ["success", "error_api", "success", "success"]
    assert sizes(sim)[3:] == [1, 1]


def test_passes_that_do_not_wait_share_one_set_of_retries(shop):
    def respond(request):
        is_failing = request.text == "A0" or request.tool_results
        return Fault.status(500) if is_failing else ToolUse("lookup", {"order_id": "A1"})

    router, sim = desk(steps=[agent(shop.tools)], respond=respond, seconds=math.inf, retries=1)
    for expected in ([2, 2, 1], [2, 2, 1, 2, 2]):  # Once all have had a result, the failed are tried afresh.
        results = from_cron(partial(through, router, rows(2)), sim)
        assert ([result.subtype for result in results], sizes(sim)) == (["error_api"] * 2, expected)


def test_a_run_that_a_changed_workflow_refuses_shows_its_cost_and_can_still_go_on(shop, tmp_path):
    options = {"store": tmp_path / "runs.db", "permissions": ALLOWED}
    old, sim = desk(steps=[agent(shop.tools, model="haiku")], respond=refunder, seconds=math.inf, **options)
    left_waiting(old, rows(2))
    new = Router(agent(shop.tools, model="sonnet"), client=sim.async_client(), **options)
    results = from_cron(partial(through, new, rows(3)), sim)
    assert [result.subtype for result in results] == ["error_rejected", "error_rejected", "success"]
    assert cost(results) == sim.bill
    assert {result.subtype for result in from_cron(partial(through, old, rows(2)), sim)} == {"success"}
    assert len(sim.requests) == 3 * 3


def test_a_fallback_answers_once_the_retries_are_used_up():
    respond = lambda request: Fault.status(529) if "haiku" in request.model else "ok"  # noqa: E731
    router, sim = desk(respond=respond, retries=1, fallback={"haiku": ["sonnet"]})
    [result] = through(router, rows(1))
    assert (result.output, result.cost_usd) == ("ok", sim.bill)
    assert [request.model.split("-")[1] for request in sim.requests] == ["haiku", "haiku", "sonnet"]


def test_waiting_counts_against_no_seconds(monkeypatch, shop):
    clock, real = [0], time.time
    monkeypatch.setattr(time, "time", lambda: real() + clock[0])
    router, _ = desk(
        steps=[agent(shop.tools)], respond=refunder, seconds=3600, permissions=ALLOWED, budget=Budget(seconds=30)
    )
    [result] = through(router, rows(1), on_progress=lambda _: clock.append(clock.pop() + 4000))
    assert (result.output, clock) == ("done A0", [16000])


def test_a_call_is_reserved_at_the_batch_price():
    router, _ = desk()
    direct = router.run("A0")
    [worst] = [Decimal(each["usd"]) for each in router.export(direct.run_id)["journal"] if "max_tokens" in each]
    router, sim = desk(budget=Budget(usd=worst / 2))
    assert through(router, rows(1))[0].subtype == "success"
    assert (sim.requests[0].max_tokens, sim.counted) == (200, [])


@pytest.mark.parametrize("limit", ["cap", "quota"])
def test_what_fits_is_sent_and_the_rest_goes_in_later_waves(limit, tmp_path):
    quotas = [Quota("team", usd=0.0005)] if limit == "quota" else []
    router, sim = desk(quotas=quotas, store=tmp_path / "runs.db")
    results = through(router, rows(20), concurrency=2, budget=Budget(usd=0.0005) if limit == "cap" else None)
    assert [result.output for result in results] == [f"re {row}" for row in rows(20)]
    assert (len(sizes(sim)) > 3, sum(sizes(sim))) == (True, 20)


def test_the_cap_is_a_ceiling_and_a_higher_one_goes_on():
    router, sim = desk(respond=lambda _: Reply("ok", output_tokens=200))
    results = through(router, rows(30), budget=Budget(usd=0.0005))
    assert {result.subtype for result in results} == {"success", "error_quota"}
    assert 0.0003 < sim.bill == cost(results) <= Decimal("0.0005")
    assert {result.subtype for result in through(router, rows(30), budget=Budget(usd=1))} == {"success"}
    assert sum(sizes(sim)) == 30


def test_a_wave_is_split_and_a_long_input_is_read_in_parts(monkeypatch):
    monkeypatch.setattr(dispatch, "FULL_AT_REQUESTS", 4)
    monkeypatch.setattr(job, "MOST_OPEN_ROWS", 10)
    router, sim = desk(store=MemoryStore(keep_finished=1))
    assert [result.output for result in through(router, rows(13), concurrency=1)] == [f"re A{n}" for n in range(13)]
    assert sizes(sim) == [4, 4, 2, 3]


@pytest.mark.parametrize(("most", "expected"), [(100, [12, 12]), (5, [5, 5, 5, 5, 4])])
def test_the_open_calls_of_one_run_join_one_wave_as_far_as_the_api_allows(most, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_REQUESTS", most)
    router, sim = desk(steps=[Poll("poll")], store=tmp_path / "runs.db")
    results = through(router, rows(2))
    assert [result.output for result in results] == [[f"re re q{number}" for number in range(6)]] * 2
    assert (sum(sizes(sim)), sizes(sim)[:2], cost(results)) == (24, expected[:2], sim.bill)


def test_a_subagent_ends_before_the_write_after_it(shop):
    def respond(request):
        if not request.tools:
            return "found" if not shop.calls else "too late"
        return (
            request.tool_results[0].text if request.tool_results else Reply(ToolUse("ask", {"task": "x"}), refunding())
        )

    helper = Router(Prompt("find", model="haiku")).as_tool("ask", "Ask.")
    router, sim = desk(steps=[agent([helper, shop.refund])], respond=respond, permissions=ALLOWED)
    [result] = through(router, rows(1))
    assert (result.output, sizes(sim), len(shop.calls)) == ("found", [1, 1, 1], 1)


def test_a_summary_is_batched_too_and_paid_for_once():
    @tool(writes=False)
    def read(page: int) -> str:
        """Read a page."""
        return f"page {page} " * 400

    pages = iter(range(8))

    def respond(request):
        if not request.tools:
            return "a summary"
        return "done" if (page := next(pages, None)) is None else ToolUse("read", {"page": page})

    router, sim = desk(steps=[Loop("agent", tools=[read], context_tokens=4000)], respond=respond)
    [result] = through(router, rows(1))
    compactions = [each for each in router.export(result.run_id)["journal"] if each["kind"] == "compacted"]
    assert (result.output, result.cost_usd, sim.rejected) == ("done", sim.bill, [])
    assert sum(not request.tools for request in sim.requests) == len(compactions) > 0


def test_an_approval_pauses_its_row_alone_and_only_real_stops_reach_the_hook(shop):
    stops = []
    hook = Hook("Stop", lambda given: stops.append(given.result.subtype))
    respond = lambda request: refunder(request) if "A0" in request.text else "no"  # noqa: E731
    router, _ = desk(steps=[agent(shop.tools)], respond=respond, hooks=[hook])
    paused, done = through(router, rows(2))
    assert (paused.pending[0].kind, done.output, stops) == ("approval", "no", ["success", "paused"])
    assert router.resume(paused.run_id, approve=[paused.pending[0].id]).output == "done A0"


def test_bad_items_twins_and_a_source_that_breaks_are_treated_as_in_any_batch():
    def items():
        yield from [Item("a", id="1"), "", Item("a", id="1"), Item("other", id="1")]
        raise OSError("gone")

    router, sim = desk()
    seen = []
    with pytest.raises(OSError, match="gone"):
        seen.extend(result.subtype for result in router.map(items(), **FAST))
    assert (seen, sizes(sim)) == (["success", "error_rejected", "success", "error_rejected"], [1])


def test_a_waiting_run_is_neither_paid_for_again_nor_lost(tmp_path):
    router, sim = desk(seconds=math.inf, store=tmp_path / "runs.db")
    [run_id] = left_waiting(router, rows(1))
    [waiting] = router.resume(run_id).pending
    assert (waiting.kind, router.resume(run_id, budget=Budget(usd=5)).subtype) == ("batch", "paused")
    assert [result.subtype for result in router.map(rows(1), batch_id="night")] == ["paused"]
    assert (router.prune(older_than=timedelta(0)), len(router.runs()), router.runs(subtype="paused")) == (0, 1, [])
    with pytest.raises(RunBusyError, match="collect or cancel"):
        router.delete(run_id)
    with pytest.raises(InputError, match="takes no answer"):
        router.resume(run_id, approve=[waiting.id])
    sim.end_batches()
    later = Router(*router.workflow.steps.values(), client=sim.client(), store=tmp_path / "runs.db")
    assert [result.output for result in through(later, rows(1))] == ["re A0"]
    assert len(sim.requests) == 1


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_two_passes_at_once_create_each_batch_once(database, request, tmp_path, shop):
    store = request.getfixturevalue("url") if database == "postgres" else tmp_path / "runs.db"
    router, sim = desk(steps=[agent(shop.tools)], respond=refunder, permissions=ALLOWED, store=store)

    async def one_pass():
        return [result.output async for result in router.amap(rows(4), batch_id="night", **FAST)]

    async def both():
        return await asyncio.gather(one_pass(), one_pass())

    assert asyncio.run(both()) == [[f"done {row}" for row in rows(4)]] * 2
    assert (sizes(sim), len(shop.calls), len(router.runs())) == ([4, 4, 4], 8, 4)


def test_cancelling_keeps_what_was_finished_and_the_same_call_goes_on(monkeypatch):
    router, sim = desk(seconds=1000)
    left_waiting(router, rows(10))
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 450)
    assert router.cancel_batch("night", poll_seconds=0.001).requests == 0
    assert sum(info.cost_usd for info in router.runs()) == sim.bill > 0
    results = through(router, rows(10), on_progress=lambda _: sim.end_batches())
    assert ({result.subtype for result in results}, sizes(sim), len(sim.requests)) == ({"success"}, [10, 6], 10)
    with pytest.raises(InputError, match="no batch"):
        router.cancel_batch("day")


@pytest.mark.parametrize("made", [0, 1], ids=["while it waits", "while it runs tools"])
def test_no_write_is_begun_once_the_batch_is_cancelled(made, monkeypatch):
    monkeypatch.setattr(job, "_HEED_EVERY_SECONDS", 0)
    refunds = []

    @tool(writes=True)
    def refund(order_id: str) -> str:
        """Pay money back."""
        refunds.append(order_id)
        if len(refunds) == made:
            router.cancel_batch("night")
        return "done"

    def end_wave(progress):
        sim.end_batches()
        if progress.requests and not made:
            router.cancel_batch("night")

    def respond(request):
        return "done" if request.tool_results else refunding(request.text)

    router, sim = desk(steps=[agent([refund])], respond=respond, seconds=math.inf, permissions=ALLOWED)
    results = through(router, rows(3), on_progress=end_wave, concurrency=1)
    assert ({result.cause for result in results}, cost(results), len(refunds)) == ({"cancelled"}, sim.bill, made)
    assert {result.subtype for result in from_cron(partial(through, router, rows(3)), sim)} == {"success"}
    assert (sorted(refunds), len(sim.requests)) == (rows(3), 6)


@pytest.mark.parametrize("by", ["router", "console"])
def test_cancelling_stops_the_pass_that_is_waiting(by, monkeypatch):
    monkeypatch.setattr(job, "MOST_OPEN_ROWS", 3)
    router, sim = desk(seconds=math.inf)

    def cancel(progress):
        for batch_id in progress.message_batches:
            router.cancel_batch("night") if by == "router" else sim.client().messages.batches.cancel(batch_id)

    results = through(router, rows(5), on_progress=cancel)
    assert {(result.cause, result.retryable, result.cost_usd) for result in results} == {("cancelled", True, 0)}
    assert (len(results), sizes(sim), router.runs(subtype="waiting")) == (5, [3], [])


@pytest.mark.parametrize("fault", [Fault.disconnect(), Fault.timeout(), Fault.cut_stream()])
def test_a_batch_whose_answer_was_lost_is_found_among_strangers(fault):
    router, sim = desk(seconds=math.inf, faults={"create": [None, fault]})
    params = {"model": "claude-haiku-5-5", "max_tokens": 99, "messages": [{"role": "user", "content": "theirs"}]}

    def stranger():
        sim.client().messages.batches.create(requests=[{"custom_id": f"x-{n}", "params": params} for n in range(3)])

    stranger()
    left_waiting(router, rows(3))
    stranger()
    assert router.cancel_batch("night").in_doubt == 1
    assert not any(batch.cancelled_at for batch in sim.batches)
    results = through(router, rows(3), on_progress=lambda _: sim.end_batches())
    assert ([result.output for result in results], sizes(sim)) == (["re A0", "re A1", "re A2"], [3, 3, 3])


def test_last_months_batches_of_the_same_size_are_not_taken_for_a_lost_one(monkeypatch):
    router, sim = desk(faults={"create": [None, None, Fault.status(500)]})
    for name in ("june", "july"):
        through(router, rows(2), batch_id=name)
    archived, described = {batch.id for batch in sim.batches}, batches._described

    def with_archive(batch):
        return described(batch) | ({"archived_at": "2026-01-01T00:00:00Z"} if batch.id in archived else {})

    monkeypatch.setattr(batches, "_described", with_archive)
    billed_before, results = sim.bill, through(router, rows(2))
    assert ({result.subtype for result in results}, cost(results)) == ({"success"}, sim.bill - billed_before)


def test_a_batch_that_is_listed_late_is_not_sent_again(monkeypatch):
    router, sim = desk(faults={"create": [Fault.disconnect()]})
    page, looks = dispatch.BatchEndpoints.page, []

    async def late(*arguments):
        looks.append(found := await page(*arguments))
        return found if len(looks) > 4 else ([], False, True)

    monkeypatch.setattr(dispatch.BatchEndpoints, "page", late)
    assert [result.output for result in through(router, rows(1), poll_seconds=0.2)] == ["re A0"]
    assert (sizes(sim), len(looks)) == ([1], 5)


@pytest.mark.parametrize(
    "faults",
    [
        {"create": [Fault.status(529), Fault.status(429)]},
        {"create": [Fault.status(502)]},
        {"create": [Fault.status(413)]},
        {"retrieve": [Fault.disconnect(), Fault.status(500)], "list": [Fault.status(529)]},
        {"results": [Fault.cut_stream(), Fault.disconnect()]},
    ],
)
def test_no_fault_of_an_endpoint_has_a_request_paid_twice(faults, monkeypatch):
    monkeypatch.setattr(dispatch, "_RESULTS_AT_ONCE", 2)
    router, sim = desk(faults=faults)
    results = through(router, rows(8))
    assert [result.output for result in results] == [f"re {row}" for row in rows(8)]
    assert (len(sim.requests), cost(results)) == (8, sim.bill)


@pytest.mark.parametrize("faults", [[Fault.status(400)], [Fault.status(529)] * 4, [Fault.status(502)] * 9])
def test_a_batch_that_cannot_be_created_is_an_error_and_holds_nothing(faults):
    router, sim = desk(faults={"create": faults})
    with pytest.raises(TierrouteError, match=r"not created|got no answer"):
        through(router, rows(2))
    for info in router.runs():
        router.delete(info.run_id)
    assert sim.bill == 0


def test_a_batch_that_the_key_cannot_see_is_not_sent_again(monkeypatch):
    monkeypatch.setattr("tierroute.router.backend.message_batches.SIMULATED_HEADER", "as if it were live")
    router, _ = desk(seconds=math.inf)
    [run_id] = left_waiting(router, rows(1))
    elsewhere = router.with_options(client=(other := Simulator(respond=echo)).client())
    with pytest.raises(TierrouteError, match="key of the workspace"):
        through(elsewhere, rows(1))
    elsewhere.cancel_batch("night")
    assert (router.get(run_id).receipt[0].unconfirmed_calls, other.batches) == (1, [])
    assert through(elsewhere, rows(1))[0].subtype == "error_api"


def test_a_region_is_kept_and_priced():
    router, sim = desk(data_policy=DataPolicy(region="us"))
    [result] = through(router, rows(1))
    assert (sim.requests[0].body["inference_geo"], result.cost_usd) == ("us", sim.bill)


class Own(Backend):
    async def send(self, request, **options):
        raise AssertionError


class OldStore(MemoryStore):
    def reserve(self, *arguments):
        return super().reserve(*arguments)


LOCAL = {"base_url": "http://127.0.0.1:9"}
PRIVATE = Router(Prompt("p"), data_policy=DataPolicy(zero_retention=True)).as_tool("private", "Ask.")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (lambda: {"data_policy": DataPolicy(zero_retention=True)}, "zero retention"),
        (lambda: {"steps": [agent([PRIVATE])]}, "subagent private asks for zero retention"),
        (lambda: {"client": Own()}, "your own backend"),
        (lambda: {"client": anthropic.AnthropicBedrock(aws_region="us-east-1", **LOCAL)}, "no Message Batches"),
        (lambda: {"client": anthropic.AnthropicVertex(region="us", project_id="p", **LOCAL)}, "no Message Batches"),
        (lambda: {"client": anthropic.AnthropicFoundry(api_key="dummy", **LOCAL)}, "no Message Batches"),
        (lambda: {"store": OldStore(), "quotas": [Quota("team", usd=1)]}, "lacks reserve_call"),
    ],
)
def test_what_cannot_be_batched_is_refused_before_anything_is_read(options, problem):
    router = desk()[0].with_options(**options())
    with pytest.raises(WorkflowError, match=problem):
        router.map(rows(1), **FAST)


def test_a_wrapped_client_that_has_a_ceiling_refuses_at_once():
    router, sim = desk()
    router = router.with_options(client=wrap(sim.client(), name="app", quotas=[Quota("app", usd=1)]))
    with pytest.raises(TierrouteError, match="was not created"):
        through(router, rows(1))
    assert sim.batches == []


def test_an_old_store_serves_a_batch_that_has_no_cap():
    router, _ = desk(store=OldStore())
    assert through(router, rows(1))[0].output == "re A0"


@pytest.mark.parametrize(
    "options", [{"poll_seconds": 0}, {"poll_seconds": "1"}, {"batch_api": "no"}, {"on_progress": 1}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        through(desk()[0], rows(1), **options)
