"""The command line."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tierroute.cli import main
from tierroute.testing import Fault, Simulator

ASIDES = b" is kept in |^Designs: "
FLOW = """\
version: 1
budget: {usd: 0.45}
steps:
  - name: triage
    kind: classify
    output: {action: [answer, escalate, ask]}
    budget: {usd: 0.005}
    next:
      - {to: reply, when: {action: answer}}
      - {to: expert, when: {action: escalate}}
      - {to: ask, when: {action: ask}}
  - {name: reply, kind: prompt, budget: {usd: 0.2}}
  - {name: expert, kind: prompt, model: opus, budget: {usd: 0.5}}
  - {name: ask, kind: ask, question: Which order?}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flow.yaml").write_text(FLOW)


def tierroute(*arguments, stdin=None):
    return CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)


def against(sim, *arguments, monkeypatch, stdin=None):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    with sim.serve() as url:
        return tierroute(*arguments, "--base-url", url, stdin=stdin)


def test_check_draws_the_graph_and_prices_each_path():
    report = json.loads(tierroute("check", "flow.yaml", "--json").stdout)
    assert {" ".join(path["steps"]): path["worst_case_usd"] for path in report["paths"]} == {
        "triage reply": 0.205,
        "triage expert": 0.45,
        "triage ask": 0.005,
    }
    assert 's0 -->|"action is escalate"| s2' in report["mermaid"]
    assert "$0.205      triage -> reply" in tierroute("check", "flow.yaml").stdout


@pytest.mark.parametrize(
    ("arguments", "stdin", "text"),
    [
        (["It broke. Help!"], None, "It broke. Help!"),
        (["long " * 2000], None, "long " * 2000),
        (["--text", "AO/18422"], None, "AO/18422"),
        (["note"], None, "From a file."),
        ([], "Café".encode("utf-16"), "Café"),
        (["-"], b"Subject: Hi\nContent-Type: text/html\n\n<p>It broke.</p>", "Subject: Hi\n\nIt broke."),
    ],
    ids=["text", "long text", "text like a path", "file", "stdin", "email on stdin"],
)
def test_run_takes_text_a_file_or_stdin(monkeypatch, arguments, stdin, text):
    Path("note").write_text("From a file.")
    sim = Simulator({"action": "answer"}, "Sorry.")
    ran = against(sim, "run", "flow.yaml", *arguments, "--json", monkeypatch=monkeypatch, stdin=stdin)

    result = json.loads(ran.stdout)
    assert (ran.exit_code, sim.requests[0].text, result["output"]) == (0, text, "Sorry.")
    assert (result["cost_usd"], result["simulated"]) == (float(sim.bill), True)


@pytest.mark.parametrize(
    ("item", "code", "line"), [({"action": "ask"}, 3, "question: Which order?"), (Fault.status(401), 1, "error_api")]
)
def test_a_pause_and_a_failure_have_their_own_exit_codes(monkeypatch, item, code, line):
    ran = against(Simulator(item), "run", "flow.yaml", "hello", monkeypatch=monkeypatch)
    assert (ran.exit_code, line in ran.stdout) == (code, True)


def test_run_keeps_its_runs_and_says_where(monkeypatch, tmp_path):
    sim = Simulator({"action": "answer"}, "Sorry.")
    command = ["run", "flow.yaml", "hello", "--run-id", "mail-1", "--tenant", "ann", "--json"]
    first, again = (against(sim, *command, monkeypatch=monkeypatch) for _ in range(2))
    assert (json.loads(again.stdout)["tenant"], again.stdout, len(sim.requests)) == ("ann", first.stdout, 2)
    store = Path(first.stderr.strip().removeprefix("Run mail-1 is kept in "))
    assert (store.is_file(), store.is_relative_to(tmp_path)) == (True, True)


def test_a_run_id_does_not_cross_between_simulated_and_other_runs(monkeypatch):
    tierroute("run", "flow.yaml", "hello", "--run-id", "tried", "--simulate")
    live = tierroute("run", "flow.yaml", "hello", "--run-id", "tried")
    assert (live.exit_code, "was started with --simulate" in live.stderr) == (2, True)

    against(Simulator({"action": "ask"}), "run", "flow.yaml", "hello", "--run-id", "real", monkeypatch=monkeypatch)
    simulated = tierroute("run", "flow.yaml", "hello", "--run-id", "real", "--simulate")
    assert (simulated.exit_code, "was started with --base-url" in simulated.stderr) == (2, True)


def test_a_run_id_that_a_simulator_answered_does_not_go_on_with_a_server_elsewhere(monkeypatch):
    arguments = ("run", "flow.yaml", "hello", "--run-id", "served")
    against(Simulator({"action": "ask"}), *arguments, monkeypatch=monkeypatch)
    monkeypatch.setattr("tierroute.cli.shared.backend.BackendFlags.is_on_this_machine", False)
    elsewhere = against(Simulator(), *arguments, monkeypatch=monkeypatch)
    assert (elsewhere.exit_code, "is simulated, and cannot go on" in elsewhere.stderr) == (2, True)


def test_ctrl_c_during_a_write_still_reports_it():
    Path("pay.py").write_text(
        "import sys, time, tierroute\n"
        "@tierroute.tool(writes=True)\n"
        "def pay() -> None: print('paying', flush=True); time.sleep(60)"
    )
    Path("pay.yaml").write_text(
        "{version: 1, module: pay.py, permissions: {allow: [pay]}, steps: [{name: pay, kind: call, tool: pay}]}"
    )
    # A process that was started in the background inherits an ignored SIGINT.
    code = "import signal, tierroute.cli; signal.signal(2, signal.default_int_handler); tierroute.cli.main()"
    command = [sys.executable, "-c", code, "run", "pay.yaml", "hello", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"paying\n"
        process.send_signal(signal.SIGINT)
        result = json.load(process.stdout)
    assert (process.returncode, result["pending"][0]["kind"]) == (130, "in_doubt")


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (("usd: 0.2}", "usd: 0.002}"), "reply can never call its model: its own budget"),
        (("usd: 0.45", "usd: 0.02"), "expert can never call its model: the run's budget"),
    ],
)
def test_check_notes_a_budget_that_cannot_pay_for_one_call(change, note):
    assert "Note" not in tierroute("check", "flow.yaml").stdout
    Path("flow.yaml").write_text(FLOW.replace(*change))
    assert note in tierroute("check", "flow.yaml").stdout


def test_a_models_text_cannot_send_codes_to_the_terminal(monkeypatch):
    sim = Simulator({"action": "answer"}, "\x1b]0;title\x07\rgone")
    ran = against(sim, "run", "flow.yaml", "hello", monkeypatch=monkeypatch)
    assert r"\x1b]0;title\x07\rgone" in ran.stdout


def test_any_workflow_can_be_simulated_and_says_so():
    ran = tierroute("run", "flow.yaml", "hello", "--simulate")
    assert (ran.exit_code, ran.stdout.startswith("SIMULATED"), "triage -> reply" in ran.stdout) == (0, True, True)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["run", "flow.yaml", "hello"], "no API key: set ANTHROPIC_API_KEY"),
        (["demo", "--live"], "no API key"),
        (["demo", "--base-url", "https://example.invalid"], "only with --live"),
        (
            ["run", "flow.yaml", "my mail.eml", "--simulate"],
            "no file 'my mail.eml'; if that is the message itself, give it with --text",
        ),
        (["run", "flow.yaml", "", "--simulate"], "empty"),
        (["run", "flow.yaml", "hello", "--base-url", "localhost"], "needs a URL"),
        (["run", "nope.yaml", "hello", "--simulate"], "cannot read nope.yaml"),
        (["check", "."], "cannot read"),
        (["run", "flow.yaml", "hello", "--text-column", "body"], "--text-column needs --each"),
        (["run", "flow.yaml", "hello", "--each", "in.csv"], "MESSAGE or --each, not both"),
        (["run", "flow.yaml", "--each", "in.csv"], "needs --out"),
    ],
)
def test_bad_input_gets_one_line_and_exit_code_2(arguments, problem):
    ran = tierroute(*arguments)
    assert (ran.exit_code, ran.stdout, ran.stderr.count("\n")) == (2, "", 1)
    assert problem in ran.stderr


@pytest.mark.parametrize(("flags", "workflow"), [([], "desk/loop.yaml"), (["--minimal"], "desk/flow.yaml")])
def test_init_gives_a_folder_whose_commands_work_and_overwrites_nothing(flags, workflow):
    lines = tierroute("init", "desk", *flags).stdout.splitlines()
    commands = [shlex.split(line) for line in lines if line.startswith("  tierroute")]
    assert len(commands) == 2
    for command in commands:
        ran = subprocess.run([sys.executable, "-m", *command], cwd="desk", capture_output=True)
        assert (ran.returncode, [line for line in ran.stderr.splitlines() if not re.search(ASIDES, line)]) == (0, [])

    Path(workflow).write_text("mine")
    assert (tierroute("init", "desk", *flags).exit_code, Path(workflow).read_text()) == (2, "mine")


@pytest.mark.parametrize(
    "command",
    [
        "cases rows.csv",
        "learn rows.csv --max-error 0.1 --out m.json",
        "run flow.yaml --each rows.csv --out o.csv --simulate",
    ],
)
def test_a_missing_column_is_told_with_the_flag_that_names_it(command):
    Path("rows.csv").write_text("body,label\nhello,greeting\n")
    assert "name yours with --text-column" in tierroute(*command.split()).stderr


def test_a_column_that_was_named_and_is_missing_points_to_no_other_flag():
    Path("rows.csv").write_text("text\nhello\n")
    refusal = tierroute("cases", "rows.csv", "--text-column=id").stderr
    assert ("no column 'id'" in refusal, "--id-column" in refusal) == (True, False)


def test_the_flags_of_runs_may_come_before_its_command():
    tierroute("run", "flow.yaml", "hello", "--simulate", "--run-id", "r", "--store", "show", "--tenant", "cost")
    flags = ["--store", "show", "--tenant=cost", "--json"]
    assert json.loads(tierroute("runs", *flags, "show", "r").stdout)["run_id"] == "r"
    assert [run["run_id"] for run in json.loads(tierroute("runs", *flags).stdout)["runs"]] == ["r"]
    assert json.loads(tierroute("runs", "--full", *flags, "show", "r").stdout)["run_id"] == "r"
    assert json.loads(tierroute("runs", *flags, "--by", "model", "cost").stdout)["by"] == ["model"]
    assert "runs list --help" in tierroute("runs", "--stor", "x").stderr


@pytest.mark.parametrize(
    "command", ["run flow.yaml --each rows.csv --out out.csv", "compare flow.yaml --cases rows.csv"]
)
def test_progress_is_shown_on_a_terminal(command):
    Path("rows.csv").write_text("text,expected\none,a\ntwo,a\nthree,a\n")
    screen, terminal = pytest.importorskip("pty").openpty()
    words = [sys.executable, "-m", "tierroute", *command.split(), "--simulate"]
    with os.fdopen(screen, "rb", buffering=0) as shown, os.fdopen(terminal, "wb") as stderr:
        subprocess.run(words, stdout=subprocess.DEVNULL, stderr=stderr, check=True)
        assert b"3/3" in shown.read(65536)


def test_the_demo_is_simulated_even_with_a_key_at_hand(monkeypatch):
    real = Simulator()
    with real.serve() as url:
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        ran = tierroute("demo")
    assert (ran.exit_code, real.requests, ran.stdout.startswith("SIMULATED")) == (0, [], True)
    assert len({line for line in ran.stdout.splitlines() if line.startswith("  path")}) >= 4
    assert "model-labelled cases (simulated)" in ran.stdout
    page = Path("tierroute-demo.html").read_text(encoding="utf-8")
    saving = r"What routing saves \(simulated\): the routed loop costs \$(\S+) .*? against \$(\S+) on Opus alone"
    routed, opus = re.search(saving, page).groups()
    assert re.search(saving, " ".join(ran.stdout.split())).groups() == (routed, opus)
    assert float(routed) < float(opus)


def test_the_demo_against_a_server_keeps_to_its_ceiling(monkeypatch):
    from tierroute.examples.warranty_desk.desk import stand_in

    sim = Simulator(respond=stand_in)
    report = json.loads(against(sim, "demo", "--max-usd", "0.25", "--json", monkeypatch=monkeypatch).stdout)
    spent = sum(run["cost_usd"] for run in report["emails"].values()) + sum(
        each["spent_usd"] for each in report["designs"]
    )
    assert 0.15 < float(sim.bill) == pytest.approx(spent)
    assert sim.bill <= 0.25
    assert "What routing saves" not in report["headline"]


def test_one_run_takes_a_ceiling():
    ran = tierroute("run", "flow.yaml", "hello", "--simulate", "--max-usd", "0", "--json")
    assert (ran.exit_code, json.loads(ran.stdout)["subtype"]) == (1, "error_max_budget_usd")
