"""`tierroute check`: its paths, and what it warns of."""

import json
import random
from importlib.resources import files
from pathlib import Path

import pytest
from click.testing import CliRunner

from tierroute import Edge, Function, Prompt, Router
from tierroute.cli import main
from tierroute.router.workflow.graph import Workflow
from tierroute.testing import Reply, Simulator, placeholder

EXAMPLES = [
    files("tierroute.examples") / name
    for name in ("minimal/flow.yaml", "warranty_desk/loop.yaml", "warranty_desk/chain.yaml")
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(flow, *flags):
    ran = CliRunner().invoke(main, ["check", str(flow), *flags], catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    return ran.stdout


def check(*steps, **options):
    Path("flow.yaml").write_text(json.dumps({"version": 1, **options, "steps": steps}))
    return json.loads(printed("flow.yaml", "--json"))


def prompt(name="a", cents=10, **options):
    return {"name": name, "kind": "prompt", "model": "haiku", "budget": {"usd": cents / 100}, **options}


def choosing(name, cents, targets):
    edges = [{"to": to, "when": {"way": to}} for to in targets if to != "end"]
    return prompt(name, cents, output={"way": targets}, **({"next": edges} if edges else {}))


def classifiers(count, last_edges):
    """Each has five branches, which cost from one cent to five."""
    for stage in range(count):
        branches = [f"b{stage}_{cents}" for cents in range(1, 6)]
        yield choosing(f"c{stage}", 1, branches)
        onward = {"next": f"c{stage + 1}"} if stage + 1 < count else last_edges
        yield from (prompt(name, cents, **onward) for cents, name in enumerate(branches, 1))


def test_of_two_million_paths_the_dearest_are_listed():
    report = check(*classifiers(9, {}))
    assert report["paths"][0]["steps"] == [name for stage in range(9) for name in (f"c{stage}", f"b{stage}_5")]
    assert [path["worst_case_usd"] for path in report["paths"]] == [0.54] + [0.53] * 9 + [0.52] * 40
    assert not report["all_paths_listed"]
    assert "These are the 50 dearest" in printed("flow.yaml")


def test_a_path_goes_round_a_cycle_only_as_often_as_it_may():
    steps = [*classifiers(9, {"next": "again"}), prompt("again", 1, next=[{"to": "c0", "max_visits": 1}])]
    dearest = check(*steps)["paths"][0]
    assert (dearest["steps"].count("c0"), dearest["worst_case_usd"]) == (2, 0.91)


def test_a_cycle_with_a_high_bound_is_not_followed_to_it():
    report = check(prompt("a", next=[{"to": "b", "max_visits": 10**9}]), prompt("b", next="a"))
    assert [path["steps"] for path in report["paths"]] == [["a"], ["a", "b", "a"]]
    assert report["all_paths_listed"]


@pytest.mark.parametrize("seed", range(5))
def test_the_listed_paths_are_the_dearest_of_all(seed):
    chance, names = random.Random(seed), [f"s{n}" for n in range(14)]
    cents = {name: chance.randint(1, 99) for name in names}
    onward = {
        name: [to for to in names[n + 1 :] if to == names[n + 1] or chance.random() < 0.7] + ["end"]
        for n, name in enumerate(names)
    }

    def totals(name):
        return [0] if name == "end" else [cents[name] + rest for to in onward[name] for rest in totals(to)]

    report = check(*(choosing(name, cents[name], onward[name]) for name in names))
    assert [round(path["worst_case_usd"] * 100) for path in report["paths"]] == sorted(totals("s0"), reverse=True)[:50]


def test_finding_whose_text_is_streamed_does_not_follow_every_path(monkeypatch):
    def layer(depth):
        return [f"f{depth}_{n}" for n in range(4)] if depth < 6 else ["last"]

    def edges(depth):
        return [*(Edge(to, max_visits=1) for to in layer(depth)[1:]), Edge(layer(depth)[0])]

    checks = [Function(name, lambda ctx: None, next=edges(depth + 1)) for depth in range(6) for name in layer(depth)]
    router = Router(Prompt("first", next=edges(0)), *checks, Prompt("last"))
    asked, can_end = [], Workflow.can_end
    monkeypatch.setattr(Workflow, "can_end", lambda self, name: asked.append(name) or can_end(self, name))
    assert router.workflow.streamed_steps == {"last"}
    assert len(asked) == len(set(asked))


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"model": "claude-sonnet-4-5"}, "a uses claude-sonnet-4-5, which was retired on 2026-11-30"),
        ({"model": "claude-opus-4-5-20251101"}, "which is deprecated, and ends on 2027-01-22"),
        ({"model": "eu.anthropic.claude-opus-4-5-20251101-v1:0"}, "ends on 2027-01-22"),
        ({"kind": "loop", "summary_model": "claude-sonnet-4-5"}, "a is summarized by claude-sonnet-4-5, which was"),
        ({"output": {"reasoning": "string", "label": "string"}}, "reasoning in the output field 'reasoning'"),
        ({"output": {"items": [{"chainOfThought": "string?"}]}}, "the output field 'items.chainOfThought'"),
        ({"output": {"thinking_steps": "string[]"}}, "the output field 'thinking_steps'"),
        ({"prompt": "Sort the mail. Think step by step."}, "a asks for the model's reasoning in its prompt"),
        ({"prompt": "Do not guess. Write out your full\nreasoning first."}, "in its prompt"),
        ({"prompt": "Give step-by-step reasoning, and no more."}, "in its prompt"),
        ({"prompt": "Use <thinking> tags"}, "in its prompt"),
    ],
)
def test_what_the_api_may_turn_down_gets_a_note(options, note):
    [given] = check(prompt(cents=100, **options))["notes"]
    assert note in given
    assert f"Note: {given}" in printed("flow.yaml")


@pytest.mark.parametrize(
    "options",
    [
        {"model": "claude-haiku-4-5"},
        {"output": {"reason": "string", "explanation": "string", "needs_reasoning": "boolean", "steps": "string[]"}},
        {"output": {"thinking": ["deep", "quick"], "cotton": "string"}},
        {"prompt": "Give the customer step-by-step instructions, and a brief reason."},
        {"prompt": "Don't show your reasoning. Never think step by step."},
        {"prompt": "Think the problem through before you answer."},
    ],
)
def test_what_only_looks_like_it_gets_none(options):
    assert check(prompt(cents=100, **options))["notes"] == []


SUBAGENT = """\
from pydantic import BaseModel, Field
from tierroute import Model, Prices, Prompt, Router

class Finding(BaseModel):
    why: str = Field(description="Your step-by-step reasoning.")

prices = Prices(input=1, output=1, cache_read=1, cache_write_5m=1, cache_write_1h=1)
discounted = Model(id="claude-opus-4-5", aliases=["old"], prices=prices)
expert = Router(Prompt("study", model="old", output=Finding), model_table=[discounted]).as_tool("expert", "Knows.")
"""


def test_a_subagent_gets_notes_too_even_on_a_row_of_its_own():
    Path("with_expert.py").write_text(SUBAGENT)
    ending, reasoning = check(prompt(kind="loop", tools=["expert"]), module="with_expert.py")["notes"]
    assert ending.startswith("expert/study uses claude-opus-4-5, which is deprecated")
    assert reasoning.startswith("expert/study asks for the model's reasoning in the output field 'why'")


@pytest.mark.parametrize("flow", EXAMPLES, ids=lambda flow: flow.name)
def test_the_examples_set_effort_and_get_no_note_on_their_models(flow):
    assert all(step.effort for step in Router.from_file(flow).workflow.model_steps.values())
    assert not [note for note in json.loads(printed(flow, "--json"))["notes"] if "model" in note]


@pytest.mark.parametrize("flow", EXAMPLES, ids=lambda flow: flow.name)
def test_in_the_examples_every_step_can_think_until_the_cut_off_once(flow):
    workflow = Router.from_file(flow).workflow
    for step in workflow.model_steps.values():
        options = {name: getattr(step, name) for name in ("model", "prompt", "output", "budget", "max_tokens")}
        sim = Simulator(Reply("{", output_tokens=200_000), respond=placeholder)
        result = Router(Prompt("p", **options), budget=workflow.budget, client=sim.async_client()).run("It broke.")
        assert len(sim.requests) > 1, result.reason
        assert sim.requests[1].max_tokens >= sim.requests[0].max_tokens >= 4096


VAGUE_TOOLS = """
from tierroute import tool

def made(name, description):
    return tool(writes=False, name=name, description=description)(lambda: "found")

tools = [made("find", "Look it up."), made("search", " look it\\nup. "), made("guess", " "), made("count", "Count.")]
"""


def test_a_tool_with_no_description_or_with_that_of_another_gets_a_note():
    Path("vague.py").write_text(VAGUE_TOOLS)
    assert check(prompt(kind="loop", tools=["tools"]), module="vague.py")["notes"] == [
        "a has the tool guess, which has no description. Say when to use it.",
        "a has the same description for find and search. Say when to use which.",
    ]


def test_a_tool_that_no_model_is_shown_needs_no_description():
    Path("vague.py").write_text(VAGUE_TOOLS)
    step = prompt(kind="loop", tools=["tools"], permissions={"deny": ["guess", "search"]})
    assert [note for note in check(step, module="vague.py")["notes"] if "description" in note] == []
