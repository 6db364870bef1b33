"""Votes, cascades, upgrades and branches: that `tune` finds them, and writes a file that runs as it tested them."""

import runpy
import threading
from collections import Counter
from itertools import count

import pytest
from ruamel.yaml import YAML
from tune_desk import LONG_PROMPT, cases, models_of, number_of, tier_of

from tierroute import (
    Case,
    DataPolicy,
    Each,
    Edge,
    Function,
    InputError,
    Loop,
    Prompt,
    Ref,
    Review,
    Router,
    compare,
    tool,
    tune,
)
from tierroute.benchmarks.calibrate.writing.files import as_yaml
from tierroute.testing import Reply, Simulator, ToolUse

QUICK = {"max_usd": 20, "margin": 0.15, "efforts": ["high"]}

MODULE = '''
from tierroute import Reject, tool

def check(context) -> None:
    if context.previous != "ok":
        raise Reject("not ok")

def first(context) -> str:
    return context.previous["left"]

@tool(writes=False)
def look_up() -> str:
    """Look it up."""
    return "found " * 2000

@tool(writes=True)
def refund(amount: int) -> str:
    """Pay money back."""
    return f"paid {amount}"
'''


def tuned_file(tmp_path, steps, respond, labelled=None, **options):
    """The tuning, and the router of the file that it writes in another folder."""
    (tmp_path / "code.py").write_text(MODULE)
    (tmp_path / "prompt.md").write_text("Solve.")
    (tmp_path / "out").mkdir()
    head = "version: 1\nmodule: code.py\nbudget: {usd: 2}\npermissions: {allow: [refund]}\n"
    source, out = tmp_path / "flow.yaml", tmp_path / "out" / "tuned.yaml"
    source.write_text(f"{head if 'refund' in steps else head.partition('permissions')[0]}steps:\n{steps}")
    client = Simulator(respond=respond).async_client()
    tuning = tune(Router.from_file(source, client=client), labelled or cases(36), **QUICK | options)
    tuning.write_workflow(source, out)
    written = Router.from_file(out, client=client)
    [again] = compare({"written": written}, tuning.comparison.labelled).designs
    assert (again.correct, again.reached) == (
        tuning.comparison.designs[1].correct,
        tuning.comparison.designs[1].reached,
    )
    assert written.workflow.budget.usd == 2
    tuning.write_variant(tmp_path / "variant.py")
    as_variant = runpy.run_path(str(tmp_path / "variant.py"))["tuned"](Router.from_file(source))
    assert as_variant.workflow.pins == written.workflow.pins
    return tuning, written


def test_a_cascade_where_there_is_a_check(tmp_path):
    def respond(request):
        return Reply("no" if tier_of(request) != "opus" and number_of(request) % 3 == 0 else "ok", output_tokens=200)

    steps = """
  - {name: solve, kind: prompt, model: opus, prompt: {file: prompt.md}, next: check}
  - {name: check, kind: function, fn: check}
"""
    tuning, written = tuned_file(tmp_path, steps, respond)
    assert (tuning.choice["solve"].model, tuning.choice["solve"].cascade) == ("haiku", ["opus"])
    assert tuning.choice["solve"].cost_per_case_usd == tuning.comparison.designs[1].cost_per_case_usd
    assert written.run("case 3").path == ["solve_haiku", "check_haiku", "solve_opus", "check_opus"]
    assert "A cascade has replaced solve and check" in (tmp_path / "out" / "tuned.yaml").read_text()


def test_votes_where_a_cheap_model_errs_by_chance(tmp_path):
    asked, lock = Counter(), threading.Lock()

    def respond(request):
        with lock:
            asked[request.model, request.text] += 1
            is_wrong = tier_of(request) == "haiku" and asked[request.model, request.text] % 3 == 1
        return Reply.json({"label": "no" if is_wrong else "ok"}, output_tokens=100)

    steps = "  - {name: sort, kind: classify, model: sonnet, output: {label: [ok, 'no']}}"
    labelled = [Case(case.id, case.text, {"label": "ok"}) for case in cases(36)]
    tuning, written = tuned_file(tmp_path, steps, respond, labelled)
    assert (tuning.choice["sort"].model, tuning.choice["sort"].votes) == ("haiku", 3)
    assert written.workflow.steps["sort"].votes == 3


def test_an_upgrade_where_only_a_loops_write_is_hard(tmp_path):
    def respond(request):
        if not request.tool_results:
            return Reply(ToolUse("look_up"), output_tokens=500)
        if len(request.tool_results) == 1:
            return ToolUse("refund", {"amount": 999 if tier_of(request) == "haiku" else 5})
        return Reply("ok" if request.tool_results[1].input["amount"] == 5 else "no", output_tokens=500)

    steps = "  - {name: resolve, kind: loop, model: sonnet, tools: [look_up, refund]}"
    tuning, written = tuned_file(tmp_path, steps, respond, models=["haiku", "sonnet"])
    choice = tuning.choice["resolve"]
    assert (choice.model, choice.upgrade.model, choice.upgrade.on) == ("haiku", "sonnet", ["write", "invalid", "stuck"])
    assert written.workflow.steps["resolve"].upgrade.on == ("write", "invalid", "stuck")


def test_steps_within_branches_and_a_budget_that_rises(tmp_path):
    def respond(request):
        is_right = "Left" not in request.system or tier_of(request) != "haiku"
        return Reply("ok" if is_right or number_of(request) % 3 == 0 else "no", output_tokens=100)

    steps = """
  - name: both
    kind: parallel
    branches:
      left: {kind: prompt, model: haiku, prompt: Left., budget: {usd: 0.01, turns: 3}}
      right: {kind: prompt, model: opus, prompt: Right.}
    next: first
  - {name: first, kind: function, fn: first}
"""
    tuning, written = tuned_file(tmp_path, steps, respond, goal="accuracy")
    assert {step: each.model for step, each in tuning.choice.items()} == {
        "both/left/left": "sonnet",
        "both/right/right": "haiku",
    }
    assert all(each.cost_per_case_usd for each in tuning.choice.values())
    limits = written.workflow.branches["both"]["left"].workflow.steps["left"].limits
    assert (float(limits.usd), limits.turns) == (0.2, 3)
    assert "both/left/left has $0.20" in " ".join(tuning.warnings)


def test_the_items_of_an_each_are_one_step():
    def parts(context) -> list[str]:
        return ["one", "two"]

    client = Simulator(respond=lambda request: "ok").async_client()
    each = Each("each", over=Ref("parts"), run=Prompt("read", model="opus"))
    router = Router(Function("parts", parts, next="each"), each, client=client)
    tuning = tune(router, cases(36), scorer=lambda case, output: output == ["ok", "ok"], **QUICK)
    assert tuning.choice["each/read"].model == "haiku"
    assert tuning.choice["each/read"].cost_per_case_usd == tuning.comparison.designs[1].cost_per_case_usd


def test_a_step_that_no_case_reaches_keeps_its_model():
    client = Simulator(respond=lambda request: "ok").async_client()
    router = Router.tiers("Solve.", check=lambda answer: answer == "ok", models=["sonnet", "opus"], client=client)
    assert models_of(tune(router, cases(36), **QUICK).choice) == {"sonnet": "haiku", "opus": "opus"}


def test_it_also_keeps_its_model_when_the_cap_stops_the_search():
    simulator = Simulator(respond=lambda request: Reply("no" if "haiku" in request.model else "ok", output_tokens=200))
    solve = Prompt("solve", model="opus", max_tokens=500, next=Edge("rescue", on="error"))
    router = Router(solve, Prompt("rescue", model="opus"), client=simulator.async_client())
    tuning = tune(router, cases(36), max_usd=0.26, margin=0.15)
    assert (models_of(tuning.choice), tuning.complete) == ({"solve": "sonnet", "rescue": "opus"}, False)


def test_the_reviewer_of_an_audit_keeps_its_model_unless_it_is_named():
    def respond(request):
        return {"verdict": "upheld", "feedback": "Right.", "replacement": None} if request.schema else "ok"

    solve = Prompt("solve", model="sonnet", next=Edge("review", sample=0.5))
    router = Router(solve, Review("review", model="opus"), client=Simulator(respond=respond).async_client())
    tuning = tune(router, cases(36), **QUICK)
    assert models_of(tuning.choice) == {"solve": "haiku"}
    assert "keep their models unless named: review" in " ".join(tuning.warnings)
    assert models_of(tune(router, cases(36), steps=["review"], **QUICK).choice) == {"review": "haiku"}


@pytest.mark.parametrize(
    "prompt", ["Solve: é.\n\n  # Be brief. \n", "a\nb", "a\n\n\n", " a\nb", "a\r\nb", "a\n\u2028b"]
)
def test_a_prompt_is_written_exactly_and_in_its_lines_if_it_can_be(prompt):
    text = as_yaml({"steps": [{"name": "solve", "prompt": prompt}]})
    assert YAML().load(text)["steps"][0]["prompt"] == prompt
    assert ("prompt: |" in text) == (prompt[0] != " " and not {*prompt} & {"\r", "\u2028"})


def test_a_model_that_the_data_policy_bars_is_never_called():
    simulator = Simulator(respond=lambda request: "ok")
    policy = DataPolicy(models=["sonnet", "opus"])
    router = Router(Prompt("solve", model="opus"), data_policy=policy, client=simulator.async_client())
    assert tune(router, cases(36), **QUICK).choice["solve"].model == "sonnet"
    assert "haiku" not in {tier_of(request) for request in simulator.requests}


def test_a_file_that_has_changed_is_not_written_and_nobodys_work_is_overwritten(tmp_path):
    steps = "  - {name: solve, kind: prompt, model: opus, prompt: {file: prompt.md}}"
    tuning, _ = tuned_file(tmp_path, steps, lambda request: "ok")
    source, out = tmp_path / "flow.yaml", tmp_path / "out" / "tuned.yaml"
    live = tuning.model_copy(update={"simulated": False})
    live.write_workflow(source, out)
    with pytest.raises(InputError, match="is from a search that was not simulated"):
        tuning.write_workflow(source, out)
    out.write_text(out.read_text() + "# Mine now.\n")
    with pytest.raises(InputError, match="is not as `tune` wrote it"):
        live.write_workflow(source, out)
    (tmp_path / "prompt.md").write_text("Solve it otherwise.")
    with pytest.raises(InputError, match="it has changed since"):
        tuning.write_workflow(source, tmp_path / "other.yaml")
    assert [*tmp_path.glob("*.yaml")] == [source]


def test_a_loop_goes_on_from_its_recorded_turns_when_its_case_has_changed_sides(tmp_path):
    """A recorded turn's thinking is signed against the system prompt that it was sent with."""
    calls = count()

    @tool(writes=False)
    def clock() -> int:
        """Tell the time."""
        return next(calls)

    simulator = Simulator(respond=lambda request: "ok" if request.tool_results else ToolUse("clock"))
    router = Router(Loop("solve", model="sonnet", prompt=LONG_PROMPT, tools=[clock]), client=simulator.async_client())
    options = QUICK | {"models": ["haiku"], "record": tmp_path / "replies.jsonl"}
    tunings = [tune(router, cases(36), **options | {"margin": margin}) for margin in (0.15, 0.35)]
    assert not simulator.rejected
    assert [each.answer for each in tunings] == ["tuned", "tuned"]
