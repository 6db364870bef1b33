"""`compare(batch_api=True)` keeps its cap, its recordings and its resumability."""

import math
from decimal import Decimal
from functools import partial

import pytest
from support import Shop, agent
from wave_support import FAST, Left, Poll, from_cron, leave, refunder, sizes

from tierroute import Case, DataPolicy, Prompt, Router, StaleRecordingError, WorkflowError, compare
from tierroute.benchmarks.compare.api import cancel_batches
from tierroute.testing import Fault, Reply, Simulator

CASES = [Case(f"c{number}", f"A{number}") for number in range(6)]


def is_done(case, output):
    return output == f"done {case.text}"


def compared(sim, steps=None, **options):
    designs = {
        name: Router(steps or agent(Shop().tools, model=name), client=sim.client()) for name in ("haiku", "sonnet")
    }
    return compare(designs, CASES, **{"scorer": is_done, **FAST, **options})


def trials(comparison):
    return [trial for own in comparison.trials.values() for trial in own]


def cost(comparison):
    return sum(trial.cost_usd or 0 for trial in trials(comparison))


def test_all_trials_share_each_wave_and_the_report_says_what_the_figures_mean():
    comparison = compared(sim := Simulator(respond=refunder), concurrency=2)
    assert ({trial.outcome for trial in trials(comparison)}, sizes(sim), cost(comparison)) == (
        {"correct"},
        [6] * 6,
        sim.bill,
    )
    assert any("at batch prices" in warning and "Latencies" in warning for warning in comparison.warnings)
    assert comparison.designs[0].latency_p50_seconds is None
    assert "at batch prices" in comparison.html()


def test_calls_side_by_side_share_a_wave_and_a_fault_is_retried():
    sim = Simulator(Fault.expired(), respond="same")
    comparison = compared(sim, Poll("poll"), scorer=lambda case, output: output == ["same"] * 6)
    assert ({trial.outcome for trial in trials(comparison)}, len(sim.requests)) == ({"correct"}, 2 * 6 * 12 + 1)
    assert sizes(sim)[:2] == [36, 36]


@pytest.mark.parametrize("faults", [{}, {"create": [Fault.disconnect()]}])
def test_each_pass_collects_what_the_last_one_sent_and_a_replay_sends_nothing(faults, tmp_path):
    sim, record = Simulator(respond=refunder, batch_seconds=math.inf, batch_faults=faults), tmp_path / "tape.jsonl"
    for _ in range(3):
        with pytest.raises(Left):
            compared(sim, record=record, on_progress=leave, max_usd=5)
        sim.end_batches()
    comparison = compared(sim, record=record, max_usd=5)
    assert ({trial.outcome for trial in trials(comparison)}, sizes(sim), cost(comparison)) == (
        {"correct"},
        [6] * 6,
        sim.bill,
    )
    idle = Simulator()
    assert cost(compared(idle, replay=record)) == sim.bill
    with pytest.raises(StaleRecordingError):
        compared(idle, replay=record, batch_api=False)
    assert (idle.batches, idle.requests) == ([], [])


@pytest.mark.parametrize(("status", "tries"), [(400, 1), (500, 3)])
def test_passes_that_do_not_wait_share_one_set_of_retries(status, tries, tmp_path):
    sim = Simulator(
        respond=lambda request: Fault.status(status) if request.text == "A0" else "", batch_seconds=math.inf
    )
    router = Router(Prompt("answer", model="haiku"), client=sim.client(), retries=2)
    one_pass = partial(compare, {"haiku": router}, CASES, scorer=is_done, record=tmp_path / "tape.jsonl", **FAST)
    for rounds in (1, 2):  # Once all have had a result, the failed are tried afresh.
        assert trials(from_cron(one_pass, sim))[0].subtype == "error_api"
        assert sum(request.text == "A0" for request in sim.requests) == rounds * tries


def test_the_cap_holds_across_passes_and_what_fits_goes_first(tmp_path):
    sim = Simulator(respond=lambda request: Reply(f"done {request.text}", output_tokens=150))
    options = {"steps": Prompt("answer", model="haiku", max_tokens=200), "record": tmp_path / "tape.jsonl"}
    for cap in ("0.0003", "0.0003", "0.0004"):
        comparison = compared(sim, max_usd=Decimal(cap), **options)
        assert (comparison.complete, cost(comparison)) == (False, sim.bill)
        assert Decimal(cap) / 2 < sim.bill <= Decimal(cap)
    assert compared(sim, max_usd=1, **options).complete
    assert len(sim.requests) == 12


def test_cancelling_releases_what_was_reserved(tmp_path):
    sim, record = Simulator(respond="ok", batch_seconds=math.inf), tmp_path / "tape.jsonl"
    designs = {"one": Router(Prompt("answer", model="haiku", max_tokens=200), client=sim.client())}
    options = {"scorer": is_done, "record": record, "max_usd": 0.001, **FAST}
    with pytest.raises(Left):
        compare(designs, CASES, on_progress=leave, **options)
    assert (cancel_batches(designs, record, 0.001).requests, sim.bill) == (0, 0)
    assert compare(designs, CASES, on_progress=lambda _: sim.end_batches(), **options).complete
    assert sizes(sim) == [6, 6]


def test_a_design_that_cannot_be_batched_stops_all_before_anything_is_sent():
    open_one = Router(Prompt("answer"), client=(sim := Simulator()).client())
    private = open_one.with_options(data_policy=DataPolicy(zero_retention=True))
    with pytest.raises(WorkflowError, match="zero retention"):
        compare({"open": open_one, "private": private}, CASES, scorer=is_done, **FAST)
    assert sim.batches == []


def test_a_chat_goes_turn_by_turn_and_so_does_the_summary_of_its_history():
    sim = Simulator(respond=lambda request: "a summary" if "summary" in request.system else "noted")
    router = Router(agent(Shop().tools, context_tokens=4000), client=sim.client())
    case = Case("chat", "And now?", earlier=["word " * 700] * 3)
    comparison = compare({"desk": router}, [case], scorer=lambda _, output: output == "noted", **FAST)
    summaries = sum(not request.tools for request in sim.requests)
    assert ([trial.outcome for trial in trials(comparison)], cost(comparison)) == (["correct"], sim.bill)
    assert (summaries > 0, sizes(sim), sim.peak_in_flight) == (True, [1] * (4 + summaries), 0)
