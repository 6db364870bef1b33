"""The workflows that `calibrate` writes, run on the simulator with the outcomes that they were chosen on."""

import json
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from outcome_tables import HAIKU, OPUS, SONNET, USD_PER_OUTPUT_TOKEN, saved, table

from tierroute import Router
from tierroute.benchmarks.calibrate.api import calibrate
from tierroute.cli import main
from tierroute.cli.init import EXAMPLE
from tierroute.schemas.errors import InputError
from tierroute.testing import Reply, Simulator

FLOW = """\
version: 1
module: checks.py
steps:
  - name: solve
    kind: prompt
    prompt: [{file: prompt.md}, Be brief.]
    output: {correct: boolean, check_passed: boolean, score: number, answer: [billing, shipping, returns, legal]}
    next: test
  - {name: test, kind: function, fn: passes}
"""
WITH_CATEGORY = FLOW.replace("steps:", "steps:\n  - {name: look, kind: function, fn: topic, next: solve}")
WITH_TWO_TASKS = FLOW.replace("passes}", "passes, next: more}\n  - {name: more, kind: prompt}")
CHECKS = """\
from tierroute import Reject

def passes(ctx) -> None:
    if not ctx.previous.check_passed:
        raise Reject("a test failed")

def topic(ctx):
    return {"category": ctx.deps}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("elsewhere").mkdir()
    for name, text in {"flow.yaml": FLOW, "checks.py": CHECKS, "prompt.md": "Solve it."}.items():
        Path(name).write_text(text)


def replayed(flow, lines):
    """Accuracy and cost per case. Each reply is billed what the table says."""
    padding = []

    def respond(request):
        outcome = line["tiers"][request.model]
        assert request.system.startswith("Solve it.")
        assert 'workflow:output step="solve' not in request.text
        output = {"check_passed": True, "score": 1, "answer": "legal"} | outcome
        cost, price = output.pop("cost_usd"), USD_PER_OUTPUT_TOKEN[request.model]
        written, read = divmod(round(50 * cost / price), 50)  # A cached token is the smallest coin.
        written, read = written + 1, read + 50  # No count may be 0, so these are added and taken off again.
        padding.append(2 * price)
        return Reply.json(output, usage={"input_tokens": 0, "cache_read_input_tokens": read, "output_tokens": written})

    router, right, spent = Router.from_file(flow, client=Simulator(respond=respond).async_client()), 0, 0
    for line in lines:
        result = router.run(line.get("text", "A question."), deps=line.get("category"))
        assert result.subtype in ("success", "error_rejected"), result.reason
        right += result.subtype == "success" and result.output.correct
        spent += result.cost_usd
    return right / len(lines), (float(spent) - sum(padding)) / len(lines)


def assert_runs_as_computed(lines, kind, **options):
    result = calibrate(lines, **options)
    result.write_workflow("flow.yaml", "elsewhere/new.yaml")
    assert result.kind == kind
    assert CliRunner().invoke(main, ["check", "elsewhere/new.yaml"]).exit_code == 0
    assert replayed("elsewhere/new.yaml", lines) == pytest.approx((result.fitted.accuracy, result.fitted.cost))
    return Path("elsewhere/new.yaml").read_text()


@pytest.mark.parametrize(
    ("signal", "kind"),
    [(None, "single"), *((each, "cascade") for each in ("check", "score", "answer")), ("category",) * 2, ("text",) * 2],
)
def test_the_written_workflow_costs_and_scores_what_was_computed(signal, kind):
    Path("flow.yaml").write_text(WITH_CATEGORY if signal == "category" else FLOW)
    assert_runs_as_computed(table(signal, cases=150, models=(HAIKU, SONNET, OPUS)), kind, max_loss=0.02)


def test_so_does_the_cascade_for_real_claude_outcomes(recorded):
    Path("flow.yaml").write_text(FLOW.replace("next: test", "max_tokens: 20000\n    next: test"))
    assert_runs_as_computed(recorded("mbpp_claude.jsonl"), "cascade", signals=["check"])


def test_a_workflow_that_is_a_cascade_already_is_calibrated_again():
    calibrate(table("check", models=(SONNET, OPUS)), max_cost=1).write_workflow("flow.yaml", "first.yaml")
    Path("first.yaml").replace("flow.yaml")
    assert "name: solve_sonnet" in Path("flow.yaml").read_text()
    assert f"model: {SONNET}" not in assert_runs_as_computed(table("check", cases=150), "cascade")


@pytest.mark.parametrize("signal", ["check", "text"])
def test_the_warranty_desk_keeps_its_triage_retries_and_review_around_the_routed_step(signal):
    shutil.copytree(str(EXAMPLE), "desk")
    notes = calibrate(table(signal, cases=150)).write_workflow("desk/loop.yaml", "new.yaml", step="resolve")
    assert f"Work that a review sends back goes to {OPUS}." in notes
    ran = CliRunner().invoke(main, "run new.yaml desk/emails/2-cracked-headband.eml --simulate --json")
    result = json.loads(ran.stdout)
    assert (result["output"]["action"], result["path"][0]) == ("route", "triage")
    assert result["path"][-2].startswith("resolve_")


def test_code_that_names_a_renamed_step_is_pointed_out():
    Path("checks.py").write_text(CHECKS.replace("ctx.previous", 'ctx.outputs["solve"]'))
    [note] = calibrate(table("check")).write_workflow("flow.yaml", "new.yaml")
    assert note.startswith("checks.py mentions 'solve'")


def test_a_check_that_would_reject_right_answers_stays_and_what_it_costs_is_said():
    lines = table("check", cases=150)
    for line in lines[::10]:
        line["tiers"][OPUS]["check_passed"] = False
    result = calibrate(lines)
    [note] = result.write_workflow("flow.yaml", "new.yaml")
    lost = round(150 * (result.fitted.accuracy - replayed("new.yaml", lines)[0]))
    assert lost > 0
    assert f"In {lost} of 150 cases it rejects" in note
    assert "is not shown to be met by this workflow" in Path("new.yaml").read_text()


def with_a_higher_tier(then):
    higher = FLOW[FLOW.index("  - name: solve") : FLOW.index("    next: test")].replace("solve", "big")
    lower = FLOW.replace("next: test", "next: [{to: big, when: {answer: legal}}, test]")
    Path("flow.yaml").write_text(f"{lower}{higher}    model: opus\n    next: {then}\n")


@pytest.mark.parametrize(
    ("then", "lost"),
    [
        ("guard\n  - {name: guard, kind: function, fn: topic}", "the check 'guard'"),
        ("sign\n  - {name: sign, kind: ask, question: 'Send it?'}", "the edge from 'big' to 'sign'"),
    ],
)
def test_a_safeguard_that_only_a_higher_tier_has_is_not_dropped(then, lost):
    with_a_higher_tier(then)
    with pytest.raises(InputError, match=f"would lose {lost}"):
        calibrate(table("check")).write_workflow("flow.yaml", "new.yaml")


def test_an_edge_to_a_higher_tier_that_the_policy_replaces_is_pointed_out():
    with_a_higher_tier("test")
    [note] = calibrate(table("check")).write_workflow("flow.yaml", "new.yaml")
    assert re.search("solve to big when .*legal", note)


def test_each_tier_keeps_a_sampled_review():
    sampled = "passes, next: [{to: review, sample: 0.02}]}\n  - {name: review, kind: review}"
    Path("flow.yaml").write_text(FLOW.replace("passes}", sampled))
    calibrate(table("check")).write_workflow("flow.yaml", "new.yaml", step="solve")
    diagram = Router.from_file("new.yaml", client=Simulator().async_client()).mermaid()
    assert diagram.count("(sample 2%)") == diagram.count("<br>function") > 1


def test_a_sampled_edge_is_not_split_into_several_draws():
    Path("flow.yaml").write_text(WITH_CATEGORY.replace("next: solve", "next: [{to: solve, sample: 0.5}]"))
    with pytest.raises(InputError, match="a sampled edge leads into 'solve'"):
        calibrate(table("category")).write_workflow("flow.yaml", "new.yaml")


def test_a_dearer_model_gets_a_larger_budget_and_no_effort_that_it_rejects():
    Path("flow.yaml").write_text(FLOW.replace("next: test", "effort: low\n    budget: {usd: 0.1}\n    next: test"))
    calibrate(table("check")).write_workflow("flow.yaml", "new.yaml")
    written = Path("new.yaml").read_text()
    assert (re.findall(r"usd: ([\d.]+)", written), written.count("effort: low")) == (["0.1", "0.25"], 1)


@pytest.mark.parametrize("taken", ["new.yaml", "new.router.json"])
def test_nothing_is_overwritten_and_no_half_is_left(taken):
    Path(taken).write_text("mine")
    with pytest.raises(InputError, match="never overwritten"):
        calibrate(table("text")).write_workflow("flow.yaml", "new.yaml")
    assert {path.name: path.read_text() for path in Path().glob("new.*")} == {taken: "mine"}


@pytest.mark.parametrize(
    ("signal", "flow", "complaint"),
    [
        ("check", FLOW.partition("    next:")[0], "no function step follows 'solve'"),
        ("category", FLOW, "needs a step before 'solve'"),
        ("score", FLOW.replace("score: number", "a: number, b: number"), "--score-field"),
        ("check", WITH_TWO_TASKS, "--step"),
        (
            "check",
            FLOW.replace("passes}", "passes, next: ask}\n  - {name: ask, kind: ask, question: {ref: solve.answer}}"),
            "cannot take this policy.*step 'ask'",
        ),
    ],
)
def test_a_workflow_that_cannot_take_the_policy_is_told_why(signal, flow, complaint):
    Path("flow.yaml").write_text(flow)
    with pytest.raises(InputError, match=complaint):
        calibrate(table(signal)).write_workflow("flow.yaml", "new.yaml")
    assert not Path("new.yaml").exists()


def test_the_command_reads_what_compare_writes_and_marks_it_simulated():
    stand_in = """
def stand_in(request):
    wrong = "haiku" in request.model and "hard" in request.text
    return {"correct": True, "check_passed": not wrong, "score": 0.5, "answer": "legal"}
"""
    Path("checks.py").write_text(CHECKS + stand_in)
    Path("flow.yaml").write_text(FLOW + "stand_in: stand_in\n")
    saved(({"id": n, "text": "easy" if n % 4 else "hard", "expected.answer": "legal"} for n in range(40)), "c.jsonl")
    compare = "compare flow.yaml --baselines --cases c.jsonl --simulate --outcomes o.jsonl"
    assert CliRunner().invoke(main, compare).exit_code == 0
    tiers = json.loads(Path("o.jsonl").read_text().splitlines()[1])["tiers"]
    assert tiers["claude-sonnet-5-5"].items() >= {"check_passed": True, "score": 0.5, "answer": "legal"}.items()

    ran = CliRunner().invoke(main, "calibrate o.jsonl --max-loss 0.05 --only check --workflow flow.yaml --html p.html")
    assert ran.exit_code == 0, ran.output
    assert "claude-haiku-5-5, then claude-sonnet-5-5 if its check fails" in ran.stdout
    files = (Path(name).read_text(encoding="utf-8") for name in ("p.html", "flow.calibrated.yaml"))
    assert all("SIMULATED" in each for each in (ran.stdout, *files))


def test_the_command_prints_json_and_leaves_out_a_signal():
    file = saved(table("category"))
    report, blind = (
        json.loads(CliRunner().invoke(main, ["calibrate", file, "--json", *flags]).stdout)
        for flags in ([], ["--without", "category"])
    )
    assert (report["kind"], report["reference"]["model"], blind["policy"]) == ("category", OPUS, f"{OPUS} alone")
    assert all(0.5 < figure <= 1 for figure in (report["accuracy"], report["saved"], report["apgr"]))


def test_names_from_the_table_stay_text_in_the_terminal_the_page_and_the_workflow():
    hostile = "<script>\x1b[2J\nsteps: []"
    lines = [line | {"category": line["category"].replace("billing", hostile)} for line in table("category", cases=150)]
    Path("flow.yaml").write_text(WITH_CATEGORY)
    ran = CliRunner().invoke(
        main, ["calibrate", saved(lines), "--html", "p.html", "--workflow", "flow.yaml"], color=True
    )
    assert ("<script>" in ran.stdout, "\x1b[2J" in ran.output) == (True, False)
    assert "<script>" not in Path("p.html").read_text(encoding="utf-8")
    assert replayed("flow.calibrated.yaml", lines)[1] == pytest.approx(calibrate(lines).fitted.cost)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--html outcomes.jsonl", "would overwrite"),
        ("--workflow flow.yaml --out flow.yaml", "never overwritten"),
        ("--out new.yaml", "--out needs --workflow"),
        ("--workflow flow.yaml --step solv", "no step 'solv' with a model"),
        ("--workflow two.yaml", "say with --step which step to route; those with a model: solve, more"),
        ("--workflow prompt.md", "prompt.md"),
    ],
)
def test_the_command_refuses_bad_files_and_steps_before_it_starts(flags, complaint):
    Path("two.yaml").write_text(WITH_TWO_TASKS)
    ran = CliRunner().invoke(main, f"calibrate {saved(table(cases=5))} {flags}")
    assert (ran.exit_code, ran.stdout, complaint in ran.stderr) == (2, "", True)


def test_a_loop_loses_its_upgrade_as_the_baselines_did():
    """Kept, it would hand the answers of every copy, even of Opus, to a model that the policy does not have."""
    Path("flow.yaml").write_text(
        FLOW.replace("kind: prompt", f"kind: loop\n    upgrade: {{model: {SONNET}, on: answer}}")
    )
    written = assert_runs_as_computed(table("check", cases=100), "cascade", max_loss=0.02)
    assert "The upgrade of 'solve' is left out" in written
