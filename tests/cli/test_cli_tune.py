"""`tierroute tune`, on the simulator and on a server that speaks the API."""

import json
import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner
from tune_desk import needs_sonnet_to_solve

from tierroute.cli import main
from tierroute.testing import Simulator

FLOW = """
version: 1
steps:
  - {name: read, kind: prompt, model: opus, prompt: Read., next: solve}
  - {name: solve, kind: prompt, model: opus, prompt: Solve.}
"""
QUICK = ["--cases", "cases.csv", "--max-usd", "5", "--margin", "0.25", "--effort", "high"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    Path("flow.yaml").write_text(FLOW)
    Path("cases.csv").write_text("text,expected.output\n" + "".join(f"case {n},ok\n" for n in range(30)))


def tierroute(*words, exit_code=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def test_it_writes_the_workflow_and_the_page_and_a_second_run_is_free():
    simulator = Simulator(respond=needs_sonnet_to_solve)
    with simulator.serve() as url:
        command = ["tune", "flow.yaml", *QUICK, "--out", "tuned.yaml", "--base-url", url]
        found, sent = json.loads(tierroute(*command, "--json").stdout), len(simulator.requests)
        shown = tierroute(*command)
    assert {step: (each["model"], each["effort"]) for step, each in found["choice"].items()} == {
        "read": ("haiku", "high"),
        "solve": ("sonnet", "high"),
    }
    assert (found["verdict"], found["difference"], len(found["interval"])) == ("non_inferior", 0, 2)
    assert found["saved"] > 0.7
    assert found["cost_usd"] == float(simulator.bill)
    assert len(simulator.requests) == sent
    assert Path("flow.tune.jsonl").exists()
    assert "Ship the tuned workflow" in shown.stdout
    assert "Design 2: read: haiku" in shown.stderr
    assert "Ship the tuned workflow" in Path("tuned.html").read_text(encoding="utf-8")
    assert "model: sonnet" in Path("tuned.yaml").read_text()
    tierroute("check", "tuned.yaml")


def test_it_can_leave_its_batches_and_cancel_them_or_collect_them_later():
    simulator = Simulator(respond=needs_sonnet_to_solve, batch_seconds=3600)
    with simulator.serve() as url:
        command = ["tune", "flow.yaml", *QUICK, "--step", "solve", "--base-url", url, "--batch-api", "--json"]
        assert json.loads(tierroute(*command, "--no-wait", exit_code=3).stdout)["waiting"]
        assert json.loads(tierroute(*command, "--cancel", "--poll-seconds", "0.01").stdout)["cancelled"]
        for _ in range(12):
            simulator.end_batches()
            if (result := CliRunner().invoke(main, [*command, "--no-wait"])).exit_code != 3:
                break
    found = json.loads(result.stdout)
    assert (found["choice"]["solve"]["model"], found["cost_usd"]) == ("sonnet", float(simulator.bill))


def test_nothing_is_written_as_tuned_that_was_not_confirmed():
    Path("app.py").write_text("def ok(request): return 'ok'\n")
    Path("flow.yaml").write_text(FLOW + "module: app.py\nstand_in: ok\n")
    result = tierroute("tune", "flow.yaml", *QUICK, "--margin", "0.02", "--simulate")
    assert result.stdout.startswith("SIMULATED")
    assert "Too few cases" in result.stdout
    assert "flow.tuned.yaml was not written" in result.stderr
    assert {path.name for path in Path().glob("flow.*")} == {"flow.yaml", "flow.tuned.html"}


def test_a_python_router_gets_its_variant():
    Path("app.py").write_text("from tierroute import *\ndesk = Router(Prompt('solve', model='opus'))\n")
    with Simulator(respond=needs_sonnet_to_solve).serve() as url:
        assert "It changes solve: sonnet" in tierroute("tune", "app.py:desk", *QUICK, "--base-url", url).stdout
    assert runpy.run_path("desk_tuned.py")["CHANGES"] == {"solve.model": "sonnet", "solve.effort": "high"}
    refusal = tierroute("tune", "app.py:desk", *QUICK, "--simulate", "--out", "x.yaml", exit_code=2)
    assert "give a name such as desk_tuned.py" in refusal.stderr


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--out", "flow.yaml"], "would overwrite flow.yaml"),
        (["--out", "mine.yaml"], "never overwritten"),
        (["--out", "nowhere/tuned.yaml"], "there is no folder"),
        (["--html", "cases.csv"], "would overwrite cases.csv"),
        (["--no-wait"], "needs --batch-api"),
    ],
)
def test_what_could_not_be_written_is_refused_first(flags, problem):
    Path("mine.yaml").write_text("mine")
    result = tierroute("tune", "flow.yaml", *QUICK, "--simulate", *flags, exit_code=2)
    assert problem in result.stderr
    assert "spent" not in result.stderr
