"""Branches, votes and chats in message batches: whatever one run has open at once goes into one wave."""

import time
from typing import Literal

import pytest
from pydantic import BaseModel
from wave_support import cost, desk, rows, sizes, through

from tierroute import Budget, Classify, Each, Function, Parallel, Prompt, Ref
from tierroute.testing import Fault

SMALL = {"model": "haiku", "max_tokens": 200}


class Sorted(BaseModel):
    queue: Literal["a", "b"]


def parts(ctx) -> list[str]:
    return [f"{ctx.message}.{number}" for number in range(10)]


def each(**options):
    return [
        Function("split", fn=parts, next="all"),
        Each("all", over=Ref("split"), run=Prompt("one", **SMALL), **options),
    ]


def test_all_items_of_an_each_join_one_wave_and_no_branch_counts_the_wait(monkeypatch, tmp_path):
    clock, real = [0], time.time
    monkeypatch.setattr(time, "time", lambda: real() + clock[0])
    router, sim = desk(steps=each(concurrency=2), seconds=3600, budget=Budget(seconds=60), store=tmp_path / "runs.db")
    results = through(router, rows(2), on_progress=lambda _: clock.append(clock.pop() + 4000))
    assert [result.output for result in results] == [[f"re {row}.{n}" for n in range(10)] for row in rows(2)]
    assert (sizes(sim), cost(results)) == ([20], sim.bill)


def test_branches_that_lack_room_beside_their_siblings_go_into_later_waves():
    router, sim = desk(steps=each(budget=Budget(usd=0.0005)))
    [result] = through(router, rows(1))
    assert (len(result.output), sum(sizes(sim)), len(sizes(sim)) > 2) == (10, 10, True)


def test_votes_and_parallel_branches_share_a_wave():
    branches = {"sort": Classify("sort", output=Sorted, votes=5, **SMALL), "say": Prompt("say", **SMALL)}
    respond = lambda request: {"queue": "b"} if request.schema else "hello"  # noqa: E731
    router, sim = desk(steps=[Parallel("both", branches=branches)], respond=respond)
    results = through(router, rows(3))
    assert [result.output for result in results] == [{"sort": Sorted(queue="b"), "say": "hello"}] * 3
    assert (sizes(sim), cost(results)) == ([18], sim.bill)


@pytest.mark.parametrize("fault", [Fault.status(400), Fault.status(529)])
def test_a_failed_branch_ends_its_run_and_its_siblings_calls_are_still_counted(fault):
    long = Prompt("first", next="second", **SMALL), Prompt("second", **SMALL)
    branches = {"long": desk(steps=long)[0].with_options(client=None), "bad": Prompt("bad", prompt="bad", **SMALL)}
    respond = lambda request: fault if "bad" in request.system else "ok"  # noqa: E731
    router, sim = desk(steps=[Parallel("both", branches=branches)], respond=respond, retries=0)
    [result] = through(router, rows(1))
    assert (result.subtype, result.cost_usd, router.runs(subtype="waiting")) == ("error_api", sim.bill, [])
    assert sum("bad" in request.system for request in sim.requests) == 1
