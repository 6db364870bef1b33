"""What must hold for any branches, replies, faults and caps. A failure names its seed. Every reply is simulated."""

import asyncio
from collections import Counter

import pytest
from random_branches import RandomBranches

pytestmark = pytest.mark.slow

SEEDS = range(200)


@pytest.fixture(scope="module")
def cached_runs():
    return []


@pytest.fixture
def runs(cached_runs):
    """Played once, but within a test, where the environment has been cleared."""

    async def play_all():
        return [await RandomBranches(seed).play() for seed in SEEDS]

    if not cached_runs:
        cached_runs += asyncio.run(play_all())
    return cached_runs


def unconfirmed(run, what):
    return sum(getattr(line, f"unconfirmed_{what}") for line in run.results[-1].receipt)


def test_the_bill_passes_no_budget_and_no_quota(runs):
    for run in runs:
        assert run.sim.bill <= min(run.step_usd, run.run_usd, run.quota_usd), run


def test_the_receipt_equals_the_bill_apart_from_unconfirmed_attempts(runs):
    for run in runs:
        cost = run.results[-1].cost_usd
        assert cost - unconfirmed(run, "usd") <= run.sim.bill <= cost, run
        assert run.sim.rejected == [], run


def test_no_request_is_paid_for_twice_unless_a_cancellation_lost_its_reply(runs):
    for run in runs:
        repeats = run.answered.total() - len(run.answered)
        assert repeats <= (unconfirmed(run, "calls") if run.cancellations else 0), run


def test_writes_go_one_at_a_time_and_each_is_made_once_and_reported(runs):
    for run in runs:
        assert run.most_writes_at_once <= 1, run
        assert len(run.refunds) == len(set(run.refunds)), run
        assert set(run.refunds) <= {write.call.arguments["ticket"] for write in run.results[-1].writes}, run


def test_a_write_waits_for_its_approval_and_nobody_is_asked_twice(runs):
    for run in runs:
        assert not run.needs_approval or set(run.refunds) <= run.approved, run
        assert run.asked_again == [], run


def test_every_run_comes_to_an_end_and_no_branch_outlives_it(runs):
    for run in runs:
        assert run.results[-1].subtype != "paused", run
        assert (run.journal[-1]["kind"], run.journal[-1]["agent"]) == ("run_stopped", 0), run


def features(run):
    for result in run.results:
        pending = getattr(result, "pending", ())
        yield from (result.subtype, *(item.kind for item in pending), *(each.status for each in result.proposals))
        yield from ["several branches wait"] * (len({item.step for item in pending}) > 1)
    last = run.results[-1]
    flags = {
        "calls at once": run.sim.peak_in_flight > 1,
        "a sibling's write skipped": {each.step for each in last.skipped_writes} - {each.step for each in last.writes},
        "success after a cancellation": run.cancellations and last.subtype == "success",
        "success after a fault": last.subtype == "success" and any(x.subtype == "error_api" for x in run.results),
        "a collected failure": last.subtype == "success" and "StepError" in repr(last.output),
    }
    yield from (name for name, holds in flags.items() if holds)


def test_the_draws_reach_what_matters(runs):
    reached = Counter(feature for run in runs for feature in set(features(run)))
    expected = [
        *("success", "approval", "in_doubt", "released", "voided", "several branches wait", "calls at once"),
        *("error_max_budget_usd", "error_quota", "error_api", "error_rejected", "a collected failure"),
        *("a sibling's write skipped", "success after a cancellation", "success after a fault"),
    ]
    assert [feature for feature in expected if not reached[feature]] == []
