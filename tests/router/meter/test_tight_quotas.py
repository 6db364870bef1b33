"""A tight quota serves the runs that have begun before those that have not. All is simulated."""

import asyncio
import time
from contextlib import closing
from decimal import Decimal

import pytest
from store_workers import PROCESSES, spawn_fixture  # noqa: F401
from support import ROUTE, Decision, agent, refunding
from tight_quota import CAP, at_once, counted, desk, share_of_the_runs

from tierroute import Budget, Case, MemoryStore, Permissions, Prompt, Quota, Router, compare, tool, wrap
from tierroute.router.store import Exhausted, Lease
from tierroute.router.store.access import keeps_earmarks, open_place
from tierroute.router.store.earmarks import Earmark
from tierroute.testing import Reply, Simulator

pytest_plugins = ["server_fixtures"]
TEN = Quota("ten", usd=10, per="total")
ON_DISK = ["sqlite", "postgres"]


@pytest.fixture(params=ON_DISK)
def place(request, tmp_path):
    return tmp_path / "runs.db" if request.param == "sqlite" else request.getfixturevalue("reused_url")


@pytest.fixture(params=["memory", *ON_DISK])
def store(request, tmp_path):
    if request.param == "memory":
        yield MemoryStore()
        return
    place = tmp_path / "runs.db" if request.param == "sqlite" else request.getfixturevalue("reused_url")
    with closing(open_place(place)) as opened:
        yield opened


class Run:
    """A run as its store sees it. Runs begin in the order in which they are made."""

    def __init__(self, store, name, *, lease_seconds=60, idle_seconds=60, tenant=None, quotas=(TEN,)):
        store.claim(lease := Lease(name, lease_seconds))
        self.store, self.lease, self.calls, self.quotas, self.tenant = store, lease, 0, quotas, tenant
        self.began_at, self.idle_seconds = time.perf_counter(), idle_seconds

    def reserve(self, usd, earmark=0, **options):
        earmark = Earmark(Decimal(earmark), self.began_at, not self.calls, self.idle_seconds)
        call_id, usd = f"{self.lease.run_id} {self.calls}", Decimal(usd)
        answer = self.store.reserve_in_order(
            self.lease, call_id, self.quotas, self.tenant, usd, usd, earmark, **options
        )
        self.calls += isinstance(answer, Decimal)
        return answer

    def settle(self, usd):
        self.store.settle_call(f"{self.lease.run_id} {self.calls - 1}", Decimal(usd))

    def call(self, usd, earmark=0):
        assert self.reserve(usd, earmark) == usd
        self.settle(usd)
        return self


def test_a_new_run_leaves_room_for_those_that_have_begun_and_for_its_own_next_call(store):
    Run(store, "begun").call(2, earmark=4)
    new = Run(store, "new")
    assert [new.reserve(5), new.reserve(2, earmark=3), new.reserve(2, earmark=2)] == [None, None, 2]


def test_a_lone_run_gets_all_that_is_left_whatever_it_earmarks(store):
    lone = Run(store, "lone").call(6, earmark=50).call(4, earmark=50)
    assert lone.reserve(1) == Exhausted(TEN, Decimal(0))


def test_a_later_run_gives_way_to_an_earlier_one_only_while_that_is_between_calls(store):
    first, second = Run(store, "first").call(1, earmark=4), Run(store, "second").call(1, earmark=4)
    assert second.reserve(5) is None
    assert first.reserve(3, earmark=4) == 3
    assert second.reserve(5) == 5


def test_a_run_that_waits_for_its_last_call_keeps_its_place(store):
    begun, other = Run(store, "begun").call(1, earmark=1), Run(store, "other")
    assert [other.reserve(5), begun.reserve(6), Run(store, "new").reserve(1)] == [5, None, None]


def test_an_earmark_ends_with_its_lease_and_costs_nothing(store):
    paused = Run(store, "paused").call(1, earmark=3)
    Run(store, "dead", lease_seconds=1).call(1, earmark=3)
    new = Run(store, "new")
    assert new.reserve(5) is None
    store.release(paused.lease)
    assert new.reserve(8) is None
    time.sleep(1.05)
    assert new.reserve(8) == 8


def test_an_earmark_lapses_between_calls_but_not_during_one(store):
    slow, new = Run(store, "slow", idle_seconds=0.5), Run(store, "new")
    assert slow.reserve(1, earmark=5) == 1
    time.sleep(0.55)
    assert new.reserve(9) is None
    slow.settle(1)
    assert new.reserve(9) is None
    time.sleep(0.55)
    assert new.reserve(9) == 9


def test_a_reservation_that_outlives_its_lease_keeps_back_no_more_than_itself(store):
    batch = Run(store, "batch")
    assert batch.reserve(4, earmark=4, lifetime_seconds=3600) == 4
    store.release(batch.lease)
    assert Run(store, "new").reserve(6, earmark=6) == 6


def test_earmarks_are_kept_by_tenant_and_in_every_quota(store):
    each, roomy = Quota("each", usd=10, per="total", per_tenant=True), Quota("roomy", usd=99, per="total")
    Run(store, "begun", tenant="a", quotas=[roomy, each]).call(1, earmark=9)
    answers = [Run(store, name, tenant=name, quotas=[roomy, each]).reserve(5) for name in "ab"]
    assert answers == [None, 5]


def test_asking_again_for_an_open_call_gives_its_amount(store):
    first, second = Run(store, "first").call(1, earmark=1), Run(store, "second")
    assert second.reserve(5) == 5
    first.call(1, earmark=9)
    second.calls = 0
    assert second.reserve(5) == 5


def test_a_tight_quota_finishes_what_it_starts(store):
    router, sim = desk(store=store)
    finished, half_done = counted(at_once(router, 50))
    assert finished >= 19
    assert half_done <= 2
    assert sim.bill <= 1


def test_so_it_does_across_processes(place, spawn):
    open_place(place).close()
    barrier = PROCESSES.Barrier(2)
    workers = [spawn(share_of_the_runs, place, 25, barrier) for _ in range(2)]
    finished, half_done, bill = map(sum, zip(*(worker.answer() for worker in workers), strict=True))
    assert finished >= 19
    assert half_done <= 2
    assert bill <= 1


@pytest.mark.parametrize("concurrency", [8, 50])
def test_so_does_the_cap_on_a_batch(concurrency):
    router, _ = desk(quotas=[])
    finished, half_done = counted(list(router.map(["Refund A1."] * 50, concurrency=concurrency, budget=Budget(usd=1))))
    assert finished >= 19
    assert half_done <= 2


def test_long_runs_earmark_what_those_before_them_have_cost():
    router, _ = desk(calls=8, latency=0.02, tool_seconds=0, quotas=[Quota("all", usd=1.5, per="total")])
    assert router.run("Refund A1.").cost_usd == pytest.approx(Decimal("0.28"), abs=Decimal("0.02"))
    assert counted(at_once(router, 10)) == (4, 1)


def test_so_does_the_cap_on_a_comparison():
    router, _ = desk(quotas=[], budget=Budget(usd=0.1), latency=0.01)
    cases = [Case(id=str(number), text="Refund A1.", expected={"output": "Refunded."}) for number in range(50)]
    finished, half_done = counted(compare({"desk": router}, cases, max_usd=1, concurrency=50).trials["desk"])
    assert finished >= 19
    assert half_done <= 2


def test_a_run_begins_to_vote_only_if_there_is_room_for_all_its_votes():
    sim = Simulator(respond=lambda request: Reply(ROUTE, output_tokens=2000), latency=0.03)
    step = Prompt("sort", output=Decision, votes=5, max_tokens=2048)
    assert counted(at_once(Router(step, client=sim.async_client(), quotas=[CAP]), 20)) == (9, 1)


def test_runs_that_fit_all_call_at_once():
    router, sim = desk(quotas=[Quota("all", usd=2, per="total")], latency=1)
    assert (counted(at_once(router, 20)), sim.peak_in_flight) == ((20, 0), 20)


def test_nothing_is_kept_for_a_run_that_has_no_further_call():
    sim = Simulator(respond=lambda request: "Yes.", latency=1)
    at_once(Router(Prompt("answer"), client=sim.async_client(), quotas=[CAP]), 20)
    assert sim.peak_in_flight == 20


def test_a_paused_run_keeps_nobody_waiting_and_is_served_before_new_runs_once_resumed():
    router, _ = desk(quotas=[Quota("all", usd=0.2, per="total")], permissions=Permissions())
    paused = router.run("Refund A1.")
    others = router.with_options(permissions=Permissions(allow=["refund"]))

    async def together():
        news = [others.arun("Refund A1.") for _ in range(10)]
        return await asyncio.gather(*news, router.aresume(paused.run_id, approve=[paused.pending[0].id]))

    *news, resumed = asyncio.run(together())
    assert (resumed.subtype, counted(news)[0]) == ("success", 3)


def test_a_tool_that_runs_a_router_on_the_same_quota_does_not_wait_for_its_own_run_for_ever(monkeypatch):
    monkeypatch.setattr("tierroute.router.run.earmarks.IDLE_SECONDS", 0.2)
    shared = {"store": MemoryStore(), "quotas": [Quota("all", usd=0.07, per="total")]}
    inner = Router(Prompt("answer"), client=Simulator("Paid.").async_client(), **shared)

    @tool(writes=False)
    async def refund(order_id: str) -> str:
        """Ask another desk."""
        return (await inner.arun(order_id)).unwrap()

    sim = Simulator(refunding(), lambda request: Reply(request.tool_results[0].text))
    assert Router(agent([refund]), client=sim.async_client(), **shared).run("hello").output == "Paid."


def test_a_wrapped_client_waits_for_a_run_that_has_begun():
    shared = {"store": MemoryStore(), "quotas": [TEN]}
    begun, sim = Run(shared["store"], "begun").call(1, earmark=9), Simulator("Yes.")
    client = wrap(sim.async_client(), **shared)

    async def call():
        request = {"model": "claude-haiku-5-5", "max_tokens": 99, "messages": [{"role": "user", "content": "hi"}]}
        _, [waiting] = await asyncio.wait([asyncio.create_task(client.messages.create(**request))], timeout=0.5)
        assert sim.requests == []
        begun.store.release(begun.lease)
        return await waiting

    assert asyncio.run(call()).content[-1].text == "Yes."


def test_a_message_batch_does_not_take_what_a_begun_run_has_earmarked():
    shared = {"store": MemoryStore(), "quotas": [TEN]}
    begun, sim = Run(shared["store"], "begun").call(1, earmark=9), Simulator("Yes.")
    router = Router(Prompt("answer"), client=sim.async_client(), **shared)

    async def overnight():
        results = router.amap(["hello"], batch_api=True, poll_seconds=0.02)
        _, [waiting] = await asyncio.wait([asyncio.ensure_future(anext(results))], timeout=0.5)
        assert sim.requests == []
        begun.store.release(begun.lease)
        return [await waiting, *[more async for more in results]]

    assert [result.output for result in asyncio.run(overnight())] == ["Yes."]


def test_a_subclass_that_has_its_own_reservations_is_not_bypassed():
    class Counting(MemoryStore):
        calls = 0

        def reserve_call(self, *arguments, **options):
            self.calls += 1
            return super().reserve_call(*arguments, **options)

    desk(store=(store := Counting()))[0].run("Refund A1.")
    assert (store.calls, keeps_earmarks(store), keeps_earmarks(MemoryStore())) == (2, False, True)
