"""A `ManagedAgent` in workflow files, the command line and comparisons. All replies are simulated."""

import json
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner
from hosted import Report, hosted

from tierroute import Case, InputError, Loop, Router, StaleRecordingError, compare, variant
from tierroute.cli import main
from tierroute.cli.probe.stand_in import stand_in
from tierroute.testing import Reply, Simulator, placeholder

FLOW = """
version: 1
steps:
  - name: research
    kind: managed_agent
    accepts: [soft_cap, retention]
    builtins: [read]
    output: {verdict: [safe, recalled]}
    budget: {usd: 0.1}
"""
CASES = [Case(id=str(number), text=f"Case {number}", expected={"refunded": 0}) for number in range(3)]


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flow.yaml").write_text(FLOW)

    def run(*words, exit_code=0):
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result.output if exit_code == 2 else result.stdout

    return run


def test_check_promises_no_ceiling_and_points_to_what_is_not_accepted(cli):
    told = cli("check", "flow.yaml")
    assert "No run can cost more" not in told
    assert "research is hosted" in told
    Path("flow.yaml").write_text(FLOW.replace("soft_cap, ", ""))
    assert "flow.yaml:6" in cli("check", "flow.yaml", exit_code=2)


def test_forecast_prices_it_and_says_what_it_leaves_out(cli):
    Path("tickets.csv").write_text("text\nWas it recalled?\n")
    found = json.loads(cli("forecast", "flow.yaml", "tickets.csv", "--encoding", "cl100k_base_offline", "--json"))
    assert found["cost_usd"] > 0
    assert any("runtime" in warning for warning in found["warnings"])


def test_a_simulated_run_is_shown_and_deleted_with_no_key(cli):
    result = json.loads(cli("run", "flow.yaml", "--text", "Hi", "--simulate", "--json"))
    assert (result["output"], result["simulated"]) == ({"verdict": "safe"}, True)
    assert "sesn_" in cli("runs", "show", result["run_id"])
    cli("runs", "delete", result["run_id"])


def test_an_answer_to_a_session_that_ended_with_its_simulator_is_refused_and_not_stored(cli):
    Path("ls.py").write_text(
        "from tierroute.testing import ToolUse\nreply = lambda _: ToolUse('bash', {'command': 'ls'})"
    )
    Path("flow.yaml").write_text(FLOW.replace("[read]", "[bash]") + "module: ls.py\nstand_in: reply\n")
    paused = json.loads(cli("run", "flow.yaml", "--text", "Hi", "--simulate", "--run-id", "r1", "--json", exit_code=3))
    before = cli("runs", "show", "r1", "--json")
    told = cli("runs", "approve", "r1", paused["pending"][0]["id"], exit_code=2)
    assert "the simulated session of research ended" in " ".join(told.split())
    assert cli("runs", "show", "r1", "--json") == before
    cli("runs", "fork", "r1", "--at", "research", exit_code=3)


def test_runs_show_has_the_fee_and_the_overshoot_and_delete_reaches_the_server(cli, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    with (sim := Simulator(Reply("Long", output_tokens=50_000))).serve() as url:
        cli("run", "flow.yaml", "--text", "Hi", "--base-url", url, "--run-id", "r1", exit_code=1)
        shown = cli("runs", "show", "r1")
        assert f"${sim.bill - Decimal('0.1'):.6f} was past a budget" in shown
        assert "$0.000100 is for the time" in shown
        cli("runs", "delete", "r1", "--base-url", url)
    assert sim.sessions[0].is_deleted


def test_the_probe_passes_on_the_simulator_and_leaves_no_session(cli, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    with (sim := Simulator(respond=stand_in)).serve() as url:
        found = json.loads(cli("probe", "--managed-agents", "--base-url", url, "--json"))
    assert [each["status"] for each in found["checks"] if each["name"].startswith("session_")] == ["pass"] * 6
    assert (found["simulated"], found["cost_usd"]) == (True, pytest.approx(float(sim.bill)))
    assert [session.is_deleted for session in sim.sessions] == [True] * 4


@pytest.mark.parametrize(
    ("check", "target", "broken"),
    [
        ("session_listing", "endpoints.ManagedAgents._list", lambda *_: {"data": []}),
        (
            "session_confirmation",
            "session.SimulatedSession._run_builtin",
            lambda self, call, _: self._close(call, "No."),
        ),
        ("session_budget", "session.SimulatedSession._is_at_budget", False),
        ("session_usage", "tally._SECONDS_A_REQUEST", 0),
        ("session_deletion", "session.SimulatedSession.delete", lambda _: None),
    ],
)
def test_the_probe_fails_on_a_service_that_breaks_an_assumption(cli, monkeypatch, check, target, broken):
    monkeypatch.setattr(f"tierroute.testing.api.managed.{target}", broken)
    found = json.loads(cli("probe", "--managed-agents", "--simulate", "--json", exit_code=1))
    assert [each["name"] for each in found["checks"] if each["status"] == "fail"] == [check]


def test_a_variant_of_an_option_that_the_service_lacks_is_refused():
    with pytest.raises(InputError, match="takes no max_tokens"):
        variant(Router(hosted()), {"*.max_tokens": 100})


def designs(sim, shop):
    session = Router(hosted([shop.lookup], builtins=["read"], output=Report), client=sim.async_client())
    small = variant(session, {"*.model": "haiku", "agent.tools": ["-read"], "agent.prompt": "Be brief."})
    return {"loop": Router(Loop("agent", output=Report), client=sim.async_client()), "hosted": session, "small": small}


def test_a_comparison_sets_it_beside_a_loop_deletes_its_sessions_and_replays(shop, tmp_path):
    sim, tape = Simulator(respond=placeholder), tmp_path / "tape.jsonl"
    found = compare(designs(sim, shop), CASES, max_usd=5, record=tape)
    assert [each.accuracy for each in found.designs] == [1, 1, 1]
    assert sum(each.spent_usd for each in found.designs) == sim.bill
    assert any("is hosted" in warning for warning in found.warnings)
    assert [session.is_deleted for session in sim.sessions] == [True] * 6
    assert [each.tools for each in sim.requests if "haiku" in each.model] == [["lookup", "final_answer"]] * 3

    again = designs(silent := Simulator(), shop)
    assert [each.accuracy for each in compare(again, CASES, replay=tape).designs] == [1, 1, 1]
    with pytest.raises(StaleRecordingError):
        compare(again | {"small": variant(again["small"], {"agent.effort": "low"})}, CASES, replay=tape)
    assert silent.sessions == []


def test_a_comparisons_cap_stops_its_sessions(shop):
    sim = Simulator(respond=lambda _: Reply(Report(refunded=0), output_tokens=3000))
    compare({"hosted": designs(sim, shop)["hosted"]}, CASES, repeats=4, max_usd=0.1)
    assert 0 < sim.bill <= Decimal("0.1")
    assert len(sim.sessions) < 12
