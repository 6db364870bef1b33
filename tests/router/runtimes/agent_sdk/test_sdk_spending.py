"""Scripts on which the SDK, left to itself, passes its budget or calls a failure a success. All bills are simulated."""

import itertools
import time
from decimal import Decimal

import pytest
from sdk_desk import BYPASS, bash, delegating, desk_in, fixer, is_subagent, processes_in
from support import Decision

from tierroute import Budget, DataPolicy, Quota, Router, Upgrade
from tierroute.testing import Fault, Reply, Simulator

pytestmark = pytest.mark.agent_sdk

numbers = itertools.count()


def working(tokens):
    return lambda request: Reply(bash(f"echo {next(numbers)}"), output_tokens=tokens)


def five_subagents(**arguments):
    def respond(request):
        if is_subagent(request) or request.tool_results:
            return working(2000)
        return Reply(*(delegating(f"Part {n}.", **arguments) for n in range(5)))

    return respond


@pytest.mark.parametrize(
    ("step", "usd", "respond"),
    [
        ({}, "0.25", working(2000)),
        ({"max_tokens": 128_000}, "0.25", working(128_000)),
        ({"model": "opus"}, "0.01", working(128_000)),
        ({"max_tokens": 4096}, "0.25", working(4000)),
        ({"max_tokens": 32_000}, "0.25", lambda request: Fault.cut_stream(working(2000)(request))),
        ({"model": "opus"}, "0.25", five_subagents(run_in_background=True)),
        ({"model": "opus"}, "0.25", five_subagents()),
    ],
    ids=["2,000 a turn", "one long reply", "too little", "4,000 a turn", "cut streams", "background", "foreground"],
)
def test_the_bill_stays_within_the_budget(tmp_path, step, usd, respond):
    sim, usd = Simulator(respond=respond), Decimal(usd)
    step = fixer(tmp_path, ["Bash", "Agent"], budget=Budget(usd=usd), **step)
    result = Router(step, client=sim.async_client(), permissions=BYPASS).run("go")
    assert result.subtype in ("error_max_budget_usd", "error_truncated")  # The last reply may get too little room.
    assert (sim.rejected, processes_in(tmp_path)) == ([], [])
    assert sim.bill <= result.cost_usd <= usd
    assert (sim.bill > 0) == (usd > Decimal("0.01"))


def test_subagents_wait_for_room_and_all_finish(tmp_path):
    def respond(request):
        return "Done." if is_subagent(request) or request.tool_results else five_subagents()(request)

    sim = Simulator(respond=respond, latency=0.3)
    result = Router(fixer(tmp_path, ["Read", "Agent"], budget=Budget(usd=0.2)), client=sim.async_client()).run("go")
    assert (result.output, len(sim.requests), result.cost_usd) == ("Done.", 7, sim.bill)
    assert 1 < sim.peak_in_flight < 5


def test_a_quota_stops_it_and_the_data_policy_sets_the_region_of_a_subagent_too(tmp_path):
    options = {"quotas": [Quota("team", usd=0.1, per="day")], "data_policy": DataPolicy(region="us")}
    desk, sim = desk_in(tmp_path, delegating(), *[working(2000)] * 9, **options)
    assert (desk.run("go").subtype, sim.bill <= Decimal("0.1")) == ("error_quota", True)
    assert {request.body["inference_geo"] for request in sim.requests} == {"us"}
    assert is_subagent(sim.requests[-1])


@pytest.mark.parametrize(
    ("reason", "subtype"),
    [
        ("max_tokens", "success"),
        ("end_turn", "success"),
        ("model_context_window_exceeded", "error_truncated"),
        ("refusal", "error_refusal"),
        ("a_reason_from_the_future", "error_during_execution"),
    ],
)
def test_a_complete_command_in_a_stream_runs_only_under_tool_use(tmp_path, reason, subtype):
    """The SDK starts a tool when its block ends, which is before the stop reason has come."""
    script = [Reply(bash("touch ran"), "And then...", stop_reason=reason), "Done."]
    desk, sim = desk_in(tmp_path, *script, step={"max_tokens": 22_000, "budget": Budget(usd=2)})
    result = desk.run("go", run_id="r")
    assert (result.subtype, sim.requests[0].stream, (tmp_path / "r" / "ran").exists()) == (subtype, True, False)
    assert (len(sim.requests), result.cost_usd) == (2 if subtype == "success" else 1, sim.bill)


@pytest.mark.parametrize(
    ("script", "step", "ending"),
    [
        ([Reply("The first half", stop_reason="max_tokens"), "The whole."], {}, "The whole."),
        ([Reply("Half.", stop_reason="pause_turn"), "The rest."], {}, "The rest."),
        ([Reply("Half.", stop_reason="a_reason_from_the_future")], {}, "error_during_execution"),
        ([Fault.status(400)], {}, "error_api"),
        ([Fault.status(529), "Done."], {}, "Done."),
        (["Prose."] * 3, {"output": Decision}, "error_max_structured_output_retries"),
        ([{"action": "dance"}] * 5, {"output": Decision, "max_repairs": 4}, "error_max_structured_output_retries"),
    ],
    ids=["cut off", "paused", "unknown", "an API error", "overloaded", "prose", "five invalid outputs"],
)
def test_only_a_finished_valid_answer_is_a_success(tmp_path, script, step, ending):
    desk, sim = desk_in(tmp_path, *script, step=step)
    result = desk.run("go")
    assert (getattr(result, "output", result.subtype), len(sim.requests)) == (ending, len(script))
    assert (result.cost_usd, sim.rejected) == (sim.bill, [])


def test_time_running_out_leaves_the_attempt_unconfirmed_and_ends_the_process(tmp_path):
    desk, sim = desk_in(tmp_path, "Warm.", Fault.hang())
    began = time.monotonic()
    desk.run("go")
    seconds = 1 + 3 * (time.monotonic() - began)  # Enough for the process to start, however busy the machine.
    result = desk.with_options(budget=Budget(seconds=seconds)).run("go")
    assert (result.subtype, len(sim.requests), processes_in(tmp_path)) == ("error_timeout", 2, [])
    assert result.cost_usd == result.receipt[0].unconfirmed_usd > 0


def test_a_stronger_model_can_take_the_turn_of_a_write(tmp_path):
    step = {"model": "haiku", "upgrade": Upgrade("sonnet", on=["write"])}
    desk, sim = desk_in(tmp_path, bash("touch cheap"), bash("touch dear"), "Done.", step=step)
    assert (desk.run("go", run_id="r").output, sim.rejected) == ("Done.", [])
    assert [path.name for path in (tmp_path / "r").iterdir()] == ["dear"]
