"""Which trials of a recording are reused: those of the same design, in any process, and no others."""

import dataclasses
import inspect
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Literal

import pytest
import recorded_designs
from places import FIXTURES, HELPERS
from pydantic import BaseModel, Field, create_model, field_validator
from support import ROUTE, Decision, ruling

from tierroute import (
    Ask,
    Budget,
    Call,
    Case,
    Classify,
    DataPolicy,
    Edge,
    Function,
    Hook,
    Loop,
    McpServer,
    Model,
    Permissions,
    Prices,
    Prompt,
    Quota,
    Ref,
    Review,
    Router,
    Sandbox,
    StaleRecordingError,
    compare,
    gate,
    saved,
    tool,
)
from tierroute.benchmarks.compare.trials.designs import WorkflowDesign
from tierroute.cli.init import EXAMPLE
from tierroute.testing import Simulator

CASES = [Case(str(n), f"message {n}", {"action": "route"}) for n in range(2)]
PRICES = Prices(input=2, output=10, cache_read=0.1, cache_write_5m=2.5, cache_write_1h=4)


@pytest.fixture
def record(tmp_path):
    return tmp_path / "r.jsonl"


def reused(comparison):
    return [text.partition(":")[0] for text in comparison.warnings if "came from the recording" in text]


def is_reused(record, first, second):
    compare({"a": first}, CASES, record=record)
    return reused(compare({"a": second}, CASES, record=record)) == ["a"]


@tool(writes=False)
def look(order: str = "") -> str:
    return order


def nothing(context=None):
    return None


def desk(sim, *, loop={}, review={}, visits=1, question="Which?", **options):  # noqa: B006
    steps = [
        Loop("agent", output=Decision, tools=[look], next="review", **loop),
        Review("review", send_back="agent", next=Edge("ask", when={"action": "clarify"}, max_visits=visits), **review),
        Ask("ask", question=question, next="agent"),
    ]
    return Router(*steps, client=sim.async_client(), **options)


def upholding():
    return Simulator(respond=lambda request: ruling("upheld") if "opus" in request.model else ROUTE)


@pytest.mark.parametrize(
    "change",
    [
        {"review": {"max_send_backs": 2}},
        {"review": {"evidence_tokens": 5000}},
        {"loop": {"context_tokens": 50_000}},
        {"loop": {"summary_model": "sonnet"}},
        {"visits": 2},
        {"question": "Which one?"},
        {"model_table": [Model(id="claude-sonnet-5-5", prices=replace(PRICES, output=11))]},
        {"sandbox": Sandbox(make_deps=nothing)},
        {"data_policy": DataPolicy(models=["sonnet", "opus"])},
        {"permissions": Permissions(can_use_tool=nothing)},
        {"make_deps": nothing},
        {"retries": 0},
        {"max_in_flight": {"opus": 1}},
    ],
    ids=lambda change: f"{change!r:.40}",
)
def test_a_changed_option_runs_the_trials_again_and_pays_for_no_request_twice(record, change):
    sim = upholding()
    assert not is_reused(record, desk(sim), desk(sim, **change))
    assert len(sim.requests) == 4
    assert reused(compare({"a": desk(sim)}, CASES, record=record)) == ["a"]


def test_a_reply_is_not_reused_for_another_region(record):
    sim = upholding()
    compare({"a": desk(sim)}, CASES, record=record)
    before = sim.bill
    result = compare({"a": desk(sim, data_policy=DataPolicy(region="us"))}, CASES, record=record)
    assert (result.designs[0].cost_usd, len(sim.requests)) == (sim.bill - before, 8)


def with_everything():
    helper = Router(Prompt("help", budget=Budget(usd=1)), hooks=[Hook("Stop", nothing)]).as_tool("helper", "Helps.")
    return Router(
        Classify("sort", output=Decision, hooks=[Hook("StepStart", nothing)], next=Edge("call")),
        Call("call", tool=look, arguments={"order": Ref("sort.reason")}, next="check"),
        Function("check", nothing, next="ask"),
        Ask("ask", question="Which?", next="agent"),
        Loop("agent", tools=[helper], permissions=Permissions(), next="review"),
        Review("review"),
        budget=Budget(usd=5),
        quotas=[Quota("day", usd=5)],
        permissions=Permissions(),
        data_policy=DataPolicy(),
        sandbox=Sandbox(),
        model_table=[Model(id="other", prices=PRICES, long_prompt_prices=replace(PRICES))],
    )


def fields_within(value):
    """Each dataclass that a design is made of, with each of its fields."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield value, field.name
            yield from fields_within(getattr(value, field.name))
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from fields_within(item)
    elif hasattr(value, "spec"):
        yield from ((value.spec, field.name) for field in dataclasses.fields(value.spec) if field.name != "steps")
        yield from fields_within([value.steps, *(held for name, held in vars(value.spec).items() if name != "steps")])


def test_every_field_of_every_part_is_in_the_fingerprint():
    router = with_everything()
    design, missed, kinds = WorkflowDesign("a", router), set(), set()
    before = design.fingerprint()
    for part, name in list(fields_within(router.setup)):
        kept = getattr(part, name)
        object.__setattr__(part, name, replace(kept, timeout=1) if name == "tool" else "changed")
        if design.fingerprint() == before:
            missed.add(name)
        object.__setattr__(part, name, kept)
        kinds.add(type(part).__name__)
    assert (missed, design.fingerprint()) == ({"store", "launch", "name", "version"}, before)
    assert kinds >= {
        "Subagent",
        "Tool",
        "Hook",
        "Edge",
        "Ref",
        "Prices",
        "Sandbox",
        "DataPolicy",
        "Permissions",
        "Prompt",
    }


def test_every_option_of_a_router_is_held_in_such_a_field():
    setup = with_everything().setup
    held = {field.name for part in (setup, setup.workflow.spec) for field in dataclasses.fields(part)}
    assert set(inspect.signature(Router).parameters) - held == {"client", "max_in_flight"}
    assert {"backend", "throttles"} <= held


def test_a_field_that_a_subclass_adds_is_covered(record):
    @dataclass(frozen=True, kw_only=True)
    class Tuned(Function):
        level: int = 1

    assert not is_reused(record, *(Router(Tuned("f", lambda context: ROUTE, level=level)) for level in (1, 2)))


class Agent:
    def __init__(self, action):
        self.options, self.calls = {"action": action}, 0

    def __call__(self, text):
        self.calls += 1
        return self.options


def say(action, text):
    return {"action": action}


def closing_over(action):
    return lambda text: {"action": action}


def with_default(action):
    return lambda text, action=action: {"action": action}


def with_no_file(action):
    return eval(f"lambda text: {{'action': {action!r}}}")


def as_tiers(action):
    client = Simulator(respond=lambda request: ROUTE).async_client()
    return Router.tiers(output=Decision, check=lambda output: output.action == action, client=client)


def with_validator(action):
    class Checked(BaseModel):
        action: str

        @field_validator("action")
        @classmethod
        def overrule(cls, given):
            return action

    return routing(Checked)


def with_description(action):
    inner = create_model("Inner", __doc__=action, note=(str, ""))
    return routing(create_model("Outer", action=(Literal["route"], Field()), inner=(inner | None, None)))


def routing(output):
    client = Simulator(respond=lambda request: '{"action": "route"}').async_client()
    return Router(Classify("sort", output=output), client=client)


@pytest.mark.parametrize(
    "make",
    [
        Agent,
        lambda action: Agent(action).__call__,
        lambda action: partial(say, action),
        closing_over,
        with_default,
        with_no_file,
        lambda action: Router(Function("f", closing_over(action))),
        as_tiers,
        with_validator,
        with_description,
    ],
)
def test_what_code_has_captured_is_part_of_its_design(record, make):
    assert not is_reused(record, make("route"), make("clarify"))
    assert reused(compare({"a": make("route")}, CASES, record=record)) == ["a"]


def test_two_lambdas_of_one_line_are_two_designs(record):
    assert not is_reused(record, lambda text: len(text) > 1, lambda text: len(text) < 1)


def test_state_that_a_design_changes_as_it_runs_does_not_make_it_another(record):
    agent = Agent("route")
    assert is_reused(record, agent, agent)
    assert compare({"a": agent}, CASES, replay=record).designs[0].correct == agent.calls == 2
    agent.options["action"] = "clarify"
    with pytest.raises(StaleRecordingError):
        compare({"a": agent}, CASES, replay=record)


def test_captured_cycles_and_long_chains_are_no_fault(record):
    agent, chain = Agent("route"), None
    for number in range(5000):
        chain = [chain, chain, number]
    agent.itself, agent.chain, agent.large = agent, chain, 10**5000
    assert is_reused(record, agent, agent)


def test_an_mcp_servers_options_are_part_of_the_design_and_its_session_is_not(tmp_path):
    def fingerprint(**options):
        arguments = [HELPERS / "mcp_shop.py", tmp_path / "log"]
        with McpServer("shop", command=sys.executable, args=arguments, only=["lookup"], **options) as server:
            return WorkflowDesign("a", Router(Loop("agent", tools=server.tools()))).fingerprint()

    assert fingerprint() == fingerprint() != fingerprint(env={"SHOP": "other"})


def test_a_fingerprint_is_the_same_in_every_process():
    code = f"""
import threading, test_compare_recordings as t
from tierroute import Router
from tierroute.benchmarks.compare.inputs import designs_of
agent = t.Agent(frozenset("abcdef"))
agent.lock, agent.client, agent.marker = threading.Lock(), t.Simulator().client(), object()
files = [{str(EXAMPLE / "loop.yaml")!r}, {str(EXAMPLE / "chain.yaml")!r}]
designs = [*files, t.with_everything(), t.as_tiers("a"), t.with_validator("a"), t.with_no_file("a"), agent]
print([design.fingerprint() for design in designs_of(dict(enumerate(designs)))])
"""
    environments = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code], cwd=Path(__file__).parent, env=env | {"PYTHONPATH": str(HELPERS)}
        )
        for env in environments
    )
    assert first == second


# What the first release wrote.


@pytest.fixture
def old(record, monkeypatch):
    """Compares its designs on a copy of its recording."""
    shutil.copy(FIXTURES / "recording-format-1.jsonl", record)
    monkeypatch.setattr(recorded_designs, "ran", [])

    def run(way="record", changes={}, **options):  # noqa: B006
        designs = recorded_designs.designs(run.sim, **changes)
        return compare(designs, recorded_designs.CASES, **{way: record}, **options)

    run.sim = Simulator(respond=recorded_designs.answer)
    return run


def figures(designs):
    return [(each["name"], each["correct"], each["cost_usd"]) for each in designs]


THEN = json.loads((FIXTURES / "comparison-format-1.json").read_text())["designs"]
SPENT = sum(Decimal(str(design["cost_usd"] or 0)) for design in THEN)


@pytest.mark.parametrize("way", ["record", "replay"])
def test_an_old_recording_gives_its_figures_again_at_no_cost_under_a_cap_that_it_has_nearly_spent(old, record, way):
    before = record.read_bytes()
    for _ in range(2):
        result = old(way, max_usd=SPENT + Decimal("0.0001"))
        assert figures(result.model_dump(mode="json")["designs"]) == figures(THEN)
    assert (old.sim.requests, recorded_designs.ran, record.read_bytes()[: len(before)]) == ([], [], before)
    assert any(text.startswith("partial: the recording is too old") for text in result.warnings) == (way == "replay")


def test_an_old_recording_gives_no_trial_to_a_changed_design(old):
    result = old(changes={"visits": 2, "word": "no"})
    assert (reused(result), [each.correct for each in result.designs], old.sim.requests) == (
        ["plain"],
        [6, 6, 6, 0],
        [],
    )


def test_what_an_old_recording_spent_counts_even_where_its_replies_are_of_no_more_use(old, monkeypatch):
    monkeypatch.setattr(recorded_designs, "heard", ["second"])
    result = old(max_usd=SPENT + Decimal("0.026"))
    assert (len(old.sim.requests), result.designs[0].dropped) == (2, {"capped": 4})
    assert result.designs[0].spent_usd == old.sim.bill


def test_an_old_saved_comparison_is_the_baseline_of_a_gate():
    baseline = saved(FIXTURES / "comparison-format-1.json", "desk")
    results = [
        compare({"then": baseline, "now": partial(recorded_designs.fixed, word)}, recorded_designs.CASES, margin=0.5)
        for word in ("yes", "no")
    ]
    assert [gate(result).status for result in results] == ["pass", "regression"]
