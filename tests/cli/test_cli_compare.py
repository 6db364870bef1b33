"""`tierroute compare`, on the simulator."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import exit_code_unread

from tierroute.cli import main
from tierroute.cli.init import EXAMPLE
from tierroute.testing import Reply, Simulator

FLOW = """\
version: 1
steps:
  - {name: triage, kind: classify, prompt: Sort it., output: {action: [route, escalate]}, budget: {usd: 0.01}}
"""
HOSTILE = '=HYPERLINK("x") \x1b[2J'
AGENTS = """\
def always_route(text):
    print("noise")
    return {"action": "route"}

def always_escalate(text):
    return {"action": "escalate"}

def lenient(case, output):
    return True
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flow.yaml").write_text(FLOW)
    Path("agents.py").write_text(AGENTS)
    Path("script.py").write_text("raise SystemExit(0)")
    rows = [
        ["ID", "Text", "Expected.Action"],
        *([f"{n:03}", f"message {n}", "route"] for n in range(11)),
        [HOSTILE] * 2 + ["route"],
    ]
    with Path("cases.csv").open("w", encoding="utf-8-sig", newline="") as file:  # As Excel saves it.
        csv.writer(file).writerows(rows)


def compare(*arguments, cases="cases.csv"):
    return CliRunner().invoke(main, ["compare", *arguments, "--cases", str(cases)], catch_exceptions=False)


def routes(request):
    return Reply.json({"action": "route"}, output_tokens=1000)


def test_json_has_the_designs_the_comparisons_and_every_trial():
    ran = compare("flow.yaml", "agents.py:always_escalate", "agents.py:always_route", "--simulate", "--json")
    report = json.loads(ran.stdout)
    assert [(each["name"], each["cases"], each["correct"]) for each in report["designs"]] == [
        ("flow", 12, 12),
        ("always_escalate", 12, 0),
        ("always_route", 12, 12),
    ]
    worse = report["comparisons"][0]
    assert (worse["design"], worse["difference"], worse["verdict"]) == ("always_escalate", -1, "worse")
    assert worse["interval"][1] < 0 < worse["p_value"] < 0.05
    assert (report["simulated"], report["trials"][0]["case"], len(report["trials"]), ran.exit_code) == (
        True,
        "000",
        36,
        0,
    )
    assert isinstance(report["designs"][0]["cost_usd"], float)
    assert "cost at most $0.12" in ran.stderr


def test_every_output_is_marked_simulated_and_keeps_text_as_text():
    files = {"--html": "r.html", "--csv": "r.csv", "--save": "r.json", "--junit": "r.xml", "--outcomes": "o.jsonl"}
    flags = [word for pair in files.items() for word in pair]
    ran = compare("flow.yaml", "agents.py:always_escalate", "--baselines", "--simulate", *flags)
    assert all("simulated" in Path(name).read_text(encoding="utf-8").lower() for name in files.values())
    assert (ran.stdout.startswith("SIMULATED"), "\x1b" in ran.stdout) == (True, False)
    assert max(map(len, ran.stdout.splitlines())) <= 100
    assert "budgets rise with its model's price" in ran.stderr
    with Path("r.csv").open(encoding="utf-8-sig", newline="") as file:
        *_, last = csv.DictReader(file)
    assert (last["id"], last["text"], last["design"]) == (f"'{HOSTILE}", f"'{HOSTILE}", "flow@opus")
    outcome = json.loads(Path("o.jsonl").read_text().splitlines()[0])
    assert outcome["tiers"]["claude-opus-5-5"]["correct"] is True


def test_one_command_says_which_decisions_get_worse_on_haiku(monkeypatch):
    def respond(request):
        return {"action": "escalate" if "haiku" in request.model and "message 7" in request.text else "route"}

    Path("flow.yaml").write_text(FLOW.replace("budget: {usd: 0.01}", "model: sonnet"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    with Simulator(respond=respond).serve() as url:
        ran = compare("flow.yaml", "--variant", "triage.model=haiku", "--base-url", url)
    assert "flow[triage.model=haiku] against flow" in ran.stdout
    assert "worse on 1: 007" in ran.stdout


def test_two_checkouts_of_one_workflow_keep_their_own_modules():
    for name in ("old", "new"):
        shutil.copytree(EXAMPLE, name, ignore=shutil.ignore_patterns("__*"))
    Path("new/desk.py").write_text(Path("new/desk.py").read_text().replace("MAX_PRICE_USD = 400", "MAX_PRICE_USD = 1"))
    Path("few.jsonl").write_text(
        '{"text": "AO-20117 has a cracked hinge, photo attached.", "expected.queue": "repair"}'
    )
    report = json.loads(compare("old/chain.yaml", "new/chain.yaml", "--simulate", "--json", cases="few.jsonl").stdout)
    assert [(each["name"], each["correct"]) for each in report["designs"]] == [
        ("old/chain.yaml", 1),
        ("new/chain.yaml", 0),
    ]


def test_the_same_command_resumes_a_capped_comparison_and_a_whole_one_starts_afresh(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    sim = Simulator(respond=routes)
    with sim.serve() as url:
        command = "flow.yaml", "flow.yaml", "--base-url", url
        stopped = compare(*command, "--max-usd", "0.005", "--gate")
        assert (stopped.exit_code, "The cap stopped" in stopped.stdout, 0 < sim.bill <= 0.005) == (2, True, True)
        assert [(compare(*command).exit_code, len(sim.requests)) for _ in range(2)] == [(0, 24), (0, 48)]


def test_a_recording_replays_with_no_key_until_the_prompt_changes(monkeypatch):
    with monkeypatch.context() as with_key, Simulator(respond=routes).serve() as url:
        with_key.setenv("ANTHROPIC_API_KEY", "dummy")
        live = json.loads(compare("flow.yaml", "--base-url", url, "--record", "r.jsonl", "--json").stdout)
    replayed = json.loads(compare("flow.yaml", "--replay", "r.jsonl", "--json").stdout)
    assert replayed["designs"][0]["cost_usd"] == live["designs"][0]["cost_usd"] > 0
    Path("flow.yaml").write_text(FLOW.replace("Sort it.", "Sort it well."))
    stale = compare("flow.yaml", "--replay", "r.jsonl", "--gate")
    assert (stale.exit_code, "is stale" in stale.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [
        (["agents.py:always_route", "--margin", "0.5"], 0),
        (["agents.py:always_escalate"], 1),
        (["agents.py:always_route"], 3),
        (["agents.py:always_escalate", "--scorer", "agents.py:lenient", "--margin", "0.5"], 0),
    ],
)
def test_the_gate_against_a_saved_result(arguments, exit_code):
    compare("flow.yaml", "--simulate", "--save", "main.json")
    assert compare("main.json", *arguments, "--gate").exit_code == exit_code


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["flow.yaml"], "no API key"),
        (["flow.yaml", "--simulate", "--csv", "cases.csv"], "would overwrite"),
        (["flow.yaml", "--simulate", "--html", "no/such/r.html"], "no folder"),
        (["flow.yaml", "--simulate", "--variant", "triage.model"], "takes settings such as"),
        (["flow.yaml", "--simulate", "--variant", "triage.effort=hard"], "effort"),
        (["flow.yaml", "--replay", "none.jsonl"], "cannot open the recording"),
        (["agents.py:always_rout"], "did you mean 'always_route'"),
        (["agents.py"], "name the function"),
        (["script.py:f", "--gate"], "failed to load"),
        (["flow.yaml", "--simulate", "--escalation", "acton=escalate"], "did you mean 'action'"),
        (["nope.py:f"], "failed to load"),
        (["agents.py:lenient", "--baselines"], "need a workflow"),
    ],
)
def test_bad_input_gets_a_line_that_names_the_cause(arguments, problem):
    ran = compare(*arguments)
    assert (ran.exit_code, problem in ran.stderr.splitlines()[-1], ran.stdout) == (2, True, "")


def test_no_cases_cannot_pass():
    Path("cases.csv").write_text("id,text,expected.action\n")
    assert compare("flow.yaml", "flow.yaml", "--simulate", "--gate").exit_code == 2


@pytest.mark.parametrize("style", [[], ["--json"]])
def test_a_reader_that_leaves_costs_neither_the_reports_nor_the_exit_code(style):
    command = ["compare", "agents.py:always_route", "--cases", "cases.csv", "--simulate", "--save", "out.json", *style]
    assert exit_code_unread(*command) == 0
    assert json.loads(Path("out.json").read_text())["designs"][0]["correct"] == 12


def test_a_reader_that_leaves_midway_does_not_break_code_that_prints():
    Path("slow.py").write_text("def route(text):\n    input()\n    print(text)\n    return {'action': 'route'}")
    command = ["compare", "slow.py:route", "--cases", "cases.csv", "--concurrency=1", "--simulate", "--save", "o.json"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-m", "tierroute", *command], **pipes) as process:
        process.stdout.readline()
        process.stdout.close()
        process.stdin.write(b"\n" * 12)
        process.stdin.flush()
        assert process.wait() == 0
    assert json.loads(Path("o.json").read_text())["designs"][0]["correct"] == 12


def test_an_outcome_table_that_calibrate_would_refuse_is_refused_before_it_is_paid_for():
    ran = compare("flow.yaml", "--baselines", "--simulate", "--outcomes", "outcomes.csv")
    assert (ran.exit_code, ran.stdout, "in a .jsonl file" in ran.stderr) == (2, "", True)
    assert "--baselines adds" in compare("flow.yaml", "--simulate", "--outcomes", "outcomes.jsonl").stderr


def test_a_workflow_and_its_baselines_share_one_table():
    lines = compare("flow.yaml", "--baselines", "--simulate").stdout.splitlines()
    assert [line.split()[1:] for line in lines if line.startswith("  accuracy")] == [["100.0%"] * 4]
    assert max(map(len, lines)) <= 100


@pytest.mark.parametrize(
    ("right", "wrong", "line"), [("ORDERS[order_id]", "ORDRS", 16), ("re.search", "rx.search", 21)]
)
def test_a_crash_in_the_users_code_is_told_once_with_its_line(right, wrong, line):
    CliRunner().invoke(main, ["init", "--minimal", "desk"])
    tools = Path("desk/tools.py")
    tools.write_text(tools.read_text().replace(right, wrong))
    compared = compare("desk/flow.yaml", "--simulate", cases="desk/cases.csv")
    ran = CliRunner().invoke(main, ["run", "desk/flow.yaml", "Where is A-1?", "--simulate"])
    for stderr in (compared.stderr, ran.stderr):
        (warning,) = [each for each in stderr.splitlines() if each.startswith("Warning: ")]
        assert warning.endswith(f": NameError at {tools.resolve()}:{line}")


def test_a_judge_and_a_prompt_come_from_files_and_reach_the_server(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    Path("rubric.md").write_bytes(b"\xef\xbb\xbfIt routes,\r\nalways.\r\n")
    Path("short.md").write_text("Sort it, fast.")
    verdict = Reply.json({"explanation": HOSTILE, "verdict": "fail"})
    sim = Simulator(respond=lambda request: verdict if "It routes,\nalways." in request.system else routes(request))
    words = ["--variant", "triage.prompt=@short.md", "--judge", "@rubric.md", "--judge-model", "sonnet"]
    with sim.serve() as url:
        ran = compare(
            "flow.yaml", *words, "--base-url", url, "--record", "r.jsonl", "--csv", "t.csv", "--save", "c.json"
        )
    report = json.loads(Path("c.json").read_text())
    assert sum(request.system.startswith("Sort it, fast.") for request in sim.requests) == 12
    assert report["judge"]["cost_usd"] + sum(each["spent_usd"] for each in report["designs"]) == pytest.approx(
        float(sim.bill)
    )
    assert "Answers judged by claude-sonnet-5-5 (simulated): 12, for $" in ran.stdout
    assert "failed 12 that they call right" in ran.stdout
    assert next(csv.DictReader(Path("t.csv").read_text("utf-8-sig").splitlines()))["judge_reason"][:3] == "'=H"
    assert json.loads(compare("flow.yaml", *words, "--replay", "r.jsonl", "--json").stdout)["judge"] == report["judge"]


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--judge", "flow.yaml"], "write @flow.yaml"),
        (["--judge", "@absent.md"], "absent.md"),
        (["--judge-model", "haiku"], "needs a judge"),
        (["--judge", "Good.", "--scorer", "agents.py:lenient"], "not both"),
        (["--variant", "triage.prompt=Sort it, fast."], "STEP.prompt=@FILE"),
        (["--variant", "triage.prompt=@agents.py", "--html", "agents.py"], "a prompt"),
        (["--variant", "triage.tools=none"], "cannot be varied"),
    ],
)
def test_a_bad_judge_or_variant_is_refused(words, problem):
    ran = compare("flow.yaml", "--simulate", *words)
    assert (ran.exit_code, problem in ran.stderr) == (2, True), ran.stderr
