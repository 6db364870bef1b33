"""Learning from the cheap answer, from the table to a workflow with a learned check. All is made up or simulated."""

import json
import random
import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
from click.testing import CliRunner
from outcome_tables import HAIKU, OPUS, SONNET, USD_PER_OUTPUT_TOKEN, answered, saved, table, worked_answer

from tierroute import InputError, Learned, LearnedModel, Router, WorkflowError, calibrate
from tierroute.benchmarks.calibrate.outcomes.columns import table_of
from tierroute.benchmarks.calibrate.outcomes.lines import read_outcomes
from tierroute.benchmarks.calibrate.policies.answer_learner import AnswerLearner
from tierroute.benchmarks.calibrate.policies.text_model import TextLearner
from tierroute.cli import main
from tierroute.testing import Reply, Simulator

PLAIN = "version: 1\nsteps:\n  - {name: solve, kind: prompt, prompt: Solve it.}\n"
FULL = """\
version: 1
module: checks.py
steps:
  - name: solve
    kind: classify
    prompt: Solve it.
    output: {work: string, confidence: number, verdict: [fine, broken, other]}
    votes: 3
    next: test
  - {name: test, kind: function, fn: passes}
"""
CHECKS = """\
from tierroute import Reject

def passes(ctx) -> None:
    if ctx.previous.verdict == "broken":
        raise Reject("a test failed")
"""
ALL = ("output", "score", "agreement", "text", "check")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"plain.yaml": PLAIN, "full.yaml": FULL, "checks.py": CHECKS}.items():
        Path(name).write_text(text)


def structured(lines):
    """With the outputs that the step of `FULL` gives, and the cost of three votes."""
    for outcome in (outcome for line in lines for outcome in line["tiers"].values()):
        verdict = "fine" if outcome["check_passed"] else "broken"
        outcome["output"] = {"work": outcome["output"], "confidence": outcome["score"], "verdict": verdict}
        outcome["cost_usd"] *= 3
    return lines


@cache
def by_output():
    return calibrate(lines := answered("output", cases=150), max_loss=0.05), lines


@cache
def by_all():
    return calibrate(lines := structured(answered(*ALL, cases=200)), max_loss=0.05), lines


def replayed(flow, lines, votes=1):
    """Accuracy and cost per case. Each model replies with its output in the table, and is billed its cost there."""

    def respond(request):
        outcome = line["tiers"][request.model]
        asked[request.model] += 1
        tokens = round(outcome["cost_usd"] / votes / USD_PER_OUTPUT_TOKEN[request.model])
        usage = {"input_tokens": 0, "cache_read_input_tokens": 50, "output_tokens": tokens - 1}  # No prompt is free.
        if votes == 1:
            return Reply(outcome["output"], usage=usage)
        dissents = outcome["agreement"] < 1 and asked[request.model] == 1
        return Reply.json(outcome["output"] | ({"verdict": "other"} if dissents else {}), usage=usage)

    router, right, spent = Router.from_file(flow, client=Simulator(respond=respond).async_client()), 0, 0
    for line in lines:
        asked = Counter()
        result = router.run(line.get("text", "A question."))
        last = line["tiers"][[*asked][-1]]
        assert (result.output if votes == 1 else result.output.model_dump()) == last["output"]
        right, spent = right + last["correct"], spent + result.cost_usd
    return right / len(lines), float(spent) / len(lines)


def test_the_answers_text_is_a_signal_and_its_workflow_does_what_was_computed():
    result, lines = by_output()
    assert (result.kind, result.signals, result.gap.signal) == ("cascade", ["output"], "output")
    assert result.apgr > 0.8
    assert result.rule["rungs"][0]["learned"]["signals"] == ("output",)

    assert result.write_workflow("plain.yaml", "new.yaml") == []
    assert CliRunner().invoke(main, ["check", "new.yaml"]).exit_code == 0
    assert replayed("new.yaml", lines) == pytest.approx((result.fitted.accuracy, result.fitted.cost))

    accuracy, cost = replayed("new.yaml", answered("output", cases=100, seed=1))
    assert accuracy >= result.interval[0]
    assert result.saved_interval[0] < 1 - cost / result.reference.cost < result.saved_interval[1]


def test_signals_together_do_better_than_each_alone_and_the_workflow_has_them_all():
    result, lines = by_all()
    apgr = {each.signal: each.apgr for each in result.gap_by_signal}
    assert result.apgr == apgr.pop("combined") > max(apgr.values()) + 0.05
    assert apgr.keys() == {*ALL}
    assert "check fails or its answer's text, its score, its agreement and the message predict" in result.policy

    result.write_workflow("full.yaml", "new.yaml")
    assert replayed("new.yaml", lines, votes=3) == pytest.approx((result.fitted.accuracy, result.fitted.cost))


def test_each_lower_model_of_three_gets_a_learned_check_of_its_own():
    lines = answered("output", cases=120, models=(HAIKU, SONNET, OPUS))
    for line in lines:
        line["tiers"][OPUS]["cost_usd"] *= 4
    result = calibrate(lines, max_loss=0.1)
    result.write_workflow("plain.yaml", "new.yaml")
    assert len([*Path().glob("new.*.json")]) == 2
    assert replayed("new.yaml", lines) == pytest.approx((result.fitted.accuracy, result.fitted.cost))


@pytest.mark.parametrize("seed", range(2))
def test_answers_shuffled_against_their_outcomes_show_no_gain(seed):
    lines = answered("output", cases=200, seed=seed)
    outputs = random.Random(seed).sample([line["tiers"][HAIKU]["output"] for line in lines], len(lines))
    for line, output in zip(lines, outputs, strict=True):
        line["tiers"][HAIKU]["output"] = output
    result = calibrate(lines, max_loss=0.1)
    assert (result.kind, result.gap.interval[0] < 0.5 < result.gap.interval[1]) == ("single", True)


def test_nothing_of_the_held_out_cases_reaches_a_fit():
    def scores(others):
        lines = [*answered(*ALL, cases=60), *answered(*ALL, cases=others, seed=others)]
        whole = table_of(*read_outcomes(lines, None), ALL)
        train, learner = whole.take(whole.rows[:50]), AnswerLearner(whole)
        gains = learner.gain(train, HAIKU, OPUS, learner.views(HAIKU)[-1]), TextLearner(whole).gain(train, HAIKU, OPUS)
        return [score for gain in gains for score in gain.scores[:60]]

    assert scores(5) == pytest.approx(scores(200), abs=1e-4)


def test_a_case_without_an_output_does_not_move_up():
    lines = answered("output", cases=150)
    for line in lines[::3]:
        line["tiers"][HAIKU] |= {"output": None, "correct": True}
    wrong = sum(not line["tiers"][HAIKU]["correct"] for line in lines)
    assert 150 * calibrate(lines, max_loss=0.1).traffic[1].called == pytest.approx(wrong, abs=3)


def test_how_the_json_of_an_output_is_written_makes_no_difference():
    output = {"work": "é\n1 + 1", "confidence": 1.0}
    forms = [output, json.dumps(output, indent=2), '{"confidence":1,"work":"é\\n1 + 1"}', "1\r\né\r\n1 + 1"]
    lines = [{"tiers": {model: {"correct": True, "output": form} for model in "ab"}} for form in [*forms, "{1, 2}"]]
    assert [line.tiers["a"].output for line in read_outcomes(lines, None)[0]] == [*["1\né\n1 + 1"] * 4, "{1, 2}"]


def test_the_outputs_go_from_a_comparison_to_a_workflow_that_a_comparison_bears_out():
    draw = random.Random(0)
    answers = [worked_answer(draw, is_shaky=n % 4 == 0) for n in range(60)]
    stand_in = f"""
def stand_in(request):
    n = int(request.text.split("Problem ")[1].split(".")[0])
    work = {answers!r}[n] if "haiku" in request.model else "Done."
    return {{"work": work, "total": n + ("haiku" in request.model and n % 4 == 0) * 100}}
"""
    Path("checks.py").write_text(stand_in)
    flow = PLAIN.replace("it.}", "it., output: {work: string, total: integer}}")
    Path("flow.yaml").write_text(f"{flow}module: checks.py\nstand_in: stand_in\n")
    saved(({"id": n, "text": f"Problem {n}.", "expected.total": n} for n in range(60)), "c.jsonl")

    def run(command):
        ran = CliRunner().invoke(main, command)
        assert ran.exit_code == 0, ran.output
        return ran.stdout

    run("compare flow.yaml --baselines --cases c.jsonl --simulate --outcomes o.jsonl")
    first = json.loads(Path("o.jsonl").read_text().splitlines()[1])["tiers"]["claude-haiku-5-5"]
    assert json.loads(first["output"]) == {"work": answers[1], "total": 1}

    found = json.loads(run("calibrate o.jsonl --max-loss 0.1 --only output --workflow flow.yaml --json"))
    assert (found["simulated"], "its answer's text predicts" in found["policy"]) == (True, True)
    run("compare flow.yaml flow.calibrated.yaml --cases c.jsonl --simulate --outcomes again.jsonl")
    again = [[*json.loads(line)["tiers"].values()][1] for line in Path("again.jsonl").read_text().splitlines()]
    assert sum(each["correct"] for each in again) / 60 == pytest.approx(found["fitted"]["accuracy"])
    # A model that a case moves up to is also told why, in a few more tokens.
    assert found["fitted"]["cost"] < sum(each["cost_usd"] for each in again) / 60 < 1.5 * found["fitted"]["cost"]


def test_calibrating_again_replaces_the_learned_check():
    result, lines = by_all()
    result.write_workflow("full.yaml", "first.yaml")
    [note] = result.write_workflow("first.yaml", "again.yaml")
    assert note.startswith("The policy replaces these edges")
    assert Path("again.yaml").read_text().count("kind: learned") == 1
    assert replayed("again.yaml", lines[:20], votes=3) == replayed("first.yaml", lines[:20], votes=3)


def test_the_edges_of_the_answer_still_lead_where_they_did():
    edges = "next: [{to: ask, when: {agreement: {lt: 0.5}}}, {to: ask, on: error_refusal}, test]"
    Path("full.yaml").write_text(FULL.replace("next: test", edges) + "  - {name: ask, kind: ask, question: 'Which?'}\n")
    [note] = by_all()[0].write_workflow("full.yaml", "new.yaml")
    assert "a run can end with another step's" in note
    steps = Router.from_file("new.yaml").workflow.steps
    to_ask = [(name, edge.when, edge.on) for name in [*steps][:2] for edge in steps[name].edges if edge.to == "ask"]
    assert to_ask == [
        ("solve_haiku-4-5", None, "error_refusal"),
        ("score_solve_haiku-4-5", {"solve_haiku-4-5.agreement": {"lt": 0.5}}, ()),
    ]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [(("    votes: 3\n", ""), "takes no votes"), (("confidence: number", "sure: boolean"), "--score-field")],
)
def test_a_workflow_that_lacks_a_combined_signal_is_told_so_and_nothing_is_written(change, complaint):
    Path("full.yaml").write_text(FULL.replace(*change))
    with pytest.raises(InputError, match=complaint):
        by_all()[0].write_workflow("full.yaml", "new.yaml")
    assert not [*Path().glob("new.*")]


def test_a_learned_check_that_cannot_work_says_why():
    by_output()[0].write_workflow("plain.yaml", "new.yaml")
    calibrate(table("text", cases=100), max_loss=0.1).write_workflow("plain.yaml", "text.yaml")
    file = Path("new.solve_haiku-4-5.json")
    with pytest.raises(WorkflowError, match="give `reject_at`"):
        Router(Learned("check", model=file))
    with pytest.raises(WorkflowError, match="reads the message"):
        Router(Learned("check", model="text.router.json", reject_at=0.1))
    with pytest.raises(InputError, match="scores answers"):
        LearnedModel.load(file).predict("A question.")
    alone = Router(Learned("check", model=file, reject_at=0.1), client=Simulator().async_client())
    assert "no answer before this step" in alone.run("A question.").reason

    assert json.loads(file.read_text())["format"] == 3
    file.write_text(re.sub(r'"intercept":', '"intercept":1', file.read_text().replace('"intercept":-', '"intercept":')))
    with pytest.raises(WorkflowError, match="is damaged"):
        Router.from_file("new.yaml")
