"""`tierroute runs export --as-cases`, and the commands that read what it writes."""

import json
import stat
import tracemalloc
from pathlib import Path
from typing import Literal

import pytest
from click.testing import CliRunner
from pydantic import BaseModel

from tierroute import (
    Ask,
    Backend,
    Classify,
    Edge,
    Function,
    Loop,
    Prompt,
    Review,
    Router,
    compare,
    read_cases,
    tool,
    wrap,
)
from tierroute.cli import main
from tierroute.router.backend.protocol import Response
from tierroute.router.backend.sdk import SdkBackend
from tierroute.testing import Reply, Simulator, ToolUse

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}


class Sorted(BaseModel):
    intent: Literal["refund", "shipping"]
    note: str


class Unmarked(Backend):
    """The simulator without its mark, so that runs are stored as live ones are."""

    def __init__(self, simulator):
        self.wrapped = SdkBackend(simulator.async_client())

    async def send(self, request, **options):
        return Response((await self.wrapped.send(request, **options)).message)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIERROUTE_STORE", "runs.db")


def sort(request):
    return Sorted(intent="refund" if "money" in request.text else "shipping", note="Seen.")


def desk(*steps, script=(), respond=sort, **options):
    client = Unmarked(Simulator(*script, respond=respond, keep_requests=False))
    steps = steps or [Classify("sort", prompt="Sort it.", output=Sorted)]
    return Router(*steps, **{"client": client, "store": "runs.db", "name": "desk"} | options)


def cli(*words):
    return CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)


def export(*flags):
    """The cases by id, and the summary."""
    done = cli("runs", "export", "--as-cases", "--out", "cases.jsonl", "--json", *flags)
    assert done.exit_code == 0, done.output
    return {case.id: case for case in read_cases("cases.jsonl")}, json.loads(done.stdout)


def test_cases_compare_and_learn_read_it_and_say_whose_labels_they_are():
    router = desk()
    for number in range(80):
        router.run(f"I want my money back, order {number}" if number % 2 else f"Where is parcel {number}?")
    cases, summary = export("--field", "intent")
    assert (summary["cases"], summary["skipped"]) == (80, {})
    assert {(case.expected["intent"], "money" in case.text) for case in cases.values()} == {
        ("refund", True),
        ("shipping", False),
    }
    shown = json.loads(cli("cases", "cases.jsonl", "--json").stdout)
    assert (shown["unused_columns"], shown["cases"][0]["labelled_by"]) == ([], "model")
    caveat = "are model-labelled. On those, a score is agreement with that model, not accuracy."
    assert f"80 of 80 cases {caveat}" in cli("cases", "cases.jsonl").stdout

    comparison = compare({"desk": desk(store=None)}, "cases.jsonl")
    assert comparison.designs[0].accuracy == 1
    assert comparison.warnings[0] == f"80 of 80 cases {caveat}"

    learned = cli("learn", "cases.jsonl", "--max-error", 0.2, "--out", "model.json", "--json")
    assert json.loads(learned.stdout)["labels"] == ["refund", "shipping"]
    assert f"80 of 80 training messages {caveat}" in learned.stderr

    export()
    refused = cli("learn", "cases.jsonl", "--max-error", 0.2, "--out", "model.json")
    assert "--label-column expected.intent" in refused.stderr
    named = cli("learn", "cases.jsonl", "--max-error", 0.2, "--out", "model.json", "--label-column", "expected.intent")
    assert named.exit_code == 0


def test_what_gives_no_label_is_counted_by_reason():
    @tool(writes=True)
    def refund() -> str:
        """Pay."""
        return "paid"

    desk().run("money", run_id="good", facts={"tier": "gold"})
    desk().fork("good", at="sort")
    desk(script=[Reply("{", stop_reason="refusal")]).run("fails")
    desk(client=Simulator(respond=sort).async_client()).run("money", run_id="rehearsed")
    agent = desk(Loop("act", prompt="Act.", tools=[refund]), script=[ToolUse("refund")] * 2, respond=lambda _: "No.")
    agent.run("waits")
    denied = agent.run("is denied")
    agent.resume(denied.run_id, deny=[denied.pending[0].id])
    cases, summary = export()
    assert [*cases] == ["good"]
    assert summary["skipped"] == {
        "a fork, which repeats another run's message": 1,
        "ended with no answer": 1,
        "simulated, which --include-simulated takes too": 1,
        "not finished": 1,
        "a call was denied or changed by a person, or a wait expired": 1,
    }
    assert "1 of the runs were given facts" in summary["warnings"][1]
    assert export("--include-simulated")[0]["rehearsed"].labelled_by == "simulator"
    assert "1 of 2 cases are labelled by the simulator" in cli("cases", "cases.jsonl").stdout


def test_a_steps_label_is_what_its_review_left():
    steps = [
        Classify("sort", prompt="Sort.", output=Sorted, next=[Edge("review", when={"intent": "refund"}), Edge("say")]),
        Review("review", prompt="Check.", next="say"),
        Prompt("say", prompt="Answer."),
    ]

    def respond(request):
        if "opus" not in request.model:
            return sort(request) if "Sort." in request.system else "Thanks."
        better = {"intent": "shipping", "note": "No."} if "parcel" in request.text else None
        return Reply.json({"verdict": "replaced" if better else "upheld", "feedback": "", "replacement": better})

    router = desk(*steps, respond=respond)
    for run_id, text in {"unseen": "Hello", "upheld": "money", "replaced": "money for a parcel"}.items():
        assert router.run(text, run_id=run_id).subtype == "success"
    labels = {name: case.expected["intent"] for name, case in export("--step", "sort")[0].items()}
    assert labels == {"unseen": "shipping", "upheld": "refund", "replaced": "shipping"}
    assert export("--step", "sort", "--reviewed")[0].keys() == {"upheld", "replaced"}
    assert export()[0]["upheld"].expected == {"output": "Thanks."}
    assert "Skipped 3: no review" in cli("runs", "export", "--as-cases", "--reviewed").stderr
    assert "did you mean 'sort'" in cli("runs", "export", "--as-cases", "--step", "srot").stderr


def test_replies_and_attachments_reach_a_design_again():
    steps = [Ask("ask", question="Which?", next="sort"), Classify("sort", prompt="Sort.", output=Sorted)]
    router = desk(*steps)
    router.run(["Look at this", IMAGE], run_id="asked")
    router.resume("asked", reply="My money")
    case = export()[0]["asked"]
    assert (case.replies, case.message[1], case.expected["intent"]) == (("My money",), IMAGE, "refund")
    assert compare({"again": desk(*steps, store=None)}, "cases.jsonl").designs[0].accuracy == 1
    assert "the user's own reply" in cli("runs", "export", "--as-cases", "--step", "ask").stderr


def test_each_turn_of_a_chat_is_a_case_with_its_history_in_its_threads_group():
    router = desk(Prompt("say", prompt="Answer."), respond=lambda request: f"#{len(request.messages)}")
    for tenant in ("acme", "zeta"):
        for text in ("One", "Two"):
            router.thread("c7", tenant=tenant).send(text)
    cases = export()[0].values()
    assert sorted(case.group for case in cases) == ["desk/acme/c7"] * 2 + ["desk/zeta/c7"] * 2
    second = next(case for case in cases if case.text == "Two")
    assert second.history == ({"role": "user", "content": "One"}, {"role": "assistant", "content": "#1"})
    assert compare({"again": router.with_options(store=None)}, "cases.jsonl").designs[0].accuracy == 1
    assert {case.group for case in export("--tenant", "acme")[0].values()} == {"desk/acme/c7"}


def test_an_answer_that_no_case_can_hold_does_not_spoil_the_file():
    answers = {"formula": "#N/A", "dotted": {"a.b": 1}, "empty": {"a": None}, "json": '{"a": 1}', "list": [1, 2]}
    router = desk(Function("code", fn=lambda ctx: answers[ctx.message]))
    for name in answers:
        assert router.run(name, run_id=name).subtype == "success"
    cases, summary = export()
    assert {name: case.expected["output"] for name, case in cases.items()} == {"json": '{"a": 1}', "list": [1, 2]}
    assert summary["skipped"] == {"the answer cannot be written as a label": 2, "the answer is empty": 1}
    assert cases["json"].labelled_by == "workflow"


def test_a_misspelt_field_is_an_error_even_beside_a_good_one_and_a_rare_field_is_not():
    answers = {"plain": {"trade": "plumber"}, "rare": {"trade": "roofer", "job": {"Urgent": True}}}
    router = desk(Function("code", fn=lambda ctx: answers[ctx.message]))
    for name in answers:
        router.run(name, run_id=name)
    for fields in (["--field", "job.urgnt"], ["--field", "trade", "--field", "job.urgnt"]):
        done = cli("runs", "export", "--as-cases", "--out", "cases.jsonl", *fields)
        assert (done.exit_code, Path("cases.jsonl").exists()) == (2, False)
        assert "no answer has a field 'job.urgnt'; did you mean 'job.Urgent'?" in done.stderr
    assert export("--field", "trade", "--field", "job.urgent")[0]["rare"].expected["job.urgent"] is True


def test_it_warns_of_fields_that_any_design_would_pass_or_none_would():
    desk(Function("code", fn=lambda ctx: {"trade": "plumber", "flat": None, "reply": "We will come. " * 5})).run("Hi")
    _, empty, prose = export()[1]["warnings"]
    assert empty.startswith("1 of the runs have no value in flat")
    assert prose.startswith("1 of the runs have free text in reply")
    assert len(export("--field", "trade")[1]["warnings"]) == 1


def test_the_file_can_be_read_and_corrected_in_any_language():
    text = "钥匙断了, Tür 💧\u2028one\x85two \u202e"
    desk().run(text + ".")
    assert [case.text for case in export()[0].values()] == [text + "."]
    [line] = Path("cases.jsonl").read_text(encoding="utf-8").splitlines()
    assert r"钥匙断了, Tür 💧\u2028one\u0085two \u202e" in line


def test_a_sample_is_seeded_and_drawn_from_the_usable_runs_that_fit():
    router = desk(script=[Reply("{", stop_reason="refusal")] * 10)
    for number in range(50):
        router.run("money", run_id=f"r{number}", tags={"odd": str(number % 2)})
    first, summary = export("--sample", 10, "--tag", "odd=1")
    assert (summary["cases"], summary["usable"]) == (10, 20)
    assert all(int(name[1:]) % 2 for name in first)
    assert [*export("--sample", 10, "--tag", "odd=1")[0]] == [*first]
    assert export("--sample", 15, "--tag", "odd=1")[0].keys() > first.keys()
    assert export("--sample", 10, "--tag", "odd=1", "--seed", 1)[0].keys() != first.keys()
    assert [*export("--limit", 2, "--subtype", "success")[0]] == ["r49", "r48"]


def test_recorded_calls_are_cases_grouped_by_conversation():
    script = ["Hello.", '{"intent": "refund"}', ToolUse("look"), Reply("Cut", stop_reason="max_tokens")]
    client = wrap(Simulator(*script).client(), store="runs.db", record=True)
    said = [{"role": "user", "content": "Hi"}]
    ask = {"model": "claude-opus-5-5", "max_tokens": 500}
    said.append({"role": "assistant", "content": client.messages.create(**ask, messages=said).content})
    client.messages.create(**ask, messages=[*said, {"role": "user", "content": "Money"}])
    tools = [{"name": "look", "input_schema": {"type": "object"}}]
    client.messages.create(**ask, messages=said[:1], tools=tools)
    client.messages.create(**ask, messages=said[:1])
    cases, summary = export("--include-simulated")
    second, first = cases.values()
    assert (first.expected, second.expected) == ({"output": "Hello."}, {"intent": "refund"})
    assert first.group == second.group is not None
    assert sum(summary["skipped"].values()) == 2


def test_the_file_is_private_and_survives_an_export_that_fails():
    desk().run("money")
    export()
    before = Path("cases.jsonl").read_text()
    assert stat.S_IMODE(Path("cases.jsonl").stat().st_mode) == 0o600
    failed = cli("runs", "export", "--as-cases", "--out", "cases.jsonl", "--field", "nothing")
    assert (failed.exit_code, Path("cases.jsonl").read_text()) == (2, before)
    assert not [*Path().glob("*.partial")]
    assert cli("runs", "export", "--as-cases").stdout == before


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["--sample", 3], "--sample goes with --as-cases"),
        (["--as-cases", "--seed", 0], "--seed goes with --sample"),
        (["--as-cases", "--out", "cases.csv"], "end the name in .jsonl"),
        (["--as-cases", "--out", "runs.db"], "would overwrite"),
        (["--as-cases", "--name", "other"], "no run fits"),
    ],
)
def test_bad_flags(flags, error):
    desk().run("money")
    done = cli("runs", "export", *flags)
    assert done.exit_code == 2
    assert error in done.stderr


def test_it_holds_one_run_at_a_time():
    router = desk(Function("code", fn=lambda ctx: "ok"))
    for number in range(60):
        router.run(f"{number} " + "x" * 200_000)
    cli("runs", "export", "--as-cases", "--out", "cases.jsonl", "--limit", 1)
    tracemalloc.start()
    done = cli("runs", "export", "--as-cases", "--out", "cases.jsonl", "--sample", 50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert done.exit_code == 0
    assert peak < Path("cases.jsonl").stat().st_size / 3
