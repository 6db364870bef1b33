"""`tierroute replay`, on calls that a wrapped client recorded, against a simulator on loopback."""

import json
import random
import time
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import anthropic
import pytest
from click.testing import CliRunner
from cloud_servers import AWS_KEYS, Bedrock, no_credential_chains

from tierroute import DataPolicy, metered, wrap
from tierroute.benchmarks.cases.server_threads import BROKEN_THREAD
from tierroute.benchmarks.replay.sites import Period, Site
from tierroute.benchmarks.replay.verdicts import Outcome, Replayed, report_on
from tierroute.cli import main
from tierroute.testing import Fault, Reply, Simulator, ToolUse

HAIKU, SONNET, OPUS = "claude-haiku-5-5", "claude-sonnet-5-5", "claude-opus-5-5"
TOOLS = [{"name": name, "input_schema": {"type": "object"}} for name in ("look", "pay")]
DAY = 86_400


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIERROUTE_STORE", "runs.db")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")


def labelled(request):
    return Reply.json({"number": int(request.text.split()[-1])})


def user(text):
    return {"role": "user", "content": text}


def record(count, respond=labelled, *, name="sort", record=True, **request):
    """Gives what the calls were billed."""
    simulator = Simulator(respond=respond)
    client = wrap(simulator.client(), name=name, store="runs.db", record=record)
    for number in range(count):
        client.beta.messages.create(**{"model": OPUS, "max_tokens": 500, "messages": [user(f"No. {number}")]} | request)
    return simulator.bill


def cli(*words):
    return CliRunner().invoke(main, ["replay", *map(str, words)], catch_exceptions=False)


def replay(simulator, *flags, cap=5, as_json=True):
    with simulator.serve() as url:
        done = cli("--base-url", url, "--include-simulated", "--max-usd", cap, *["--json"] * as_json, *flags)
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout) if as_json else done.stdout


def only_site(simulator, *flags):
    """With its models by id."""
    (site,) = replay(simulator, *flags)["sites"]
    return site | {"models": {each["model"]: each for each in site["models"]}}


def test_a_site_moves_to_the_cheapest_model_that_agrees_and_saves_by_its_whole_volume(monkeypatch):
    billed = record(30)
    with monkeypatch.context() as earlier:
        now = time.time()
        earlier.setattr("time.time", lambda: now - 9.5 * DAY)
        billed += record(30, record=False)

    simulator = Simulator(respond=lambda request: labelled(request) if request.model != HAIKU else Reply.json({}))
    report = replay(simulator, "--margin", 0.15)
    (site,) = report["sites"]
    assert (site["decision"], site["move_to"], site["calls"], report["days"]) == ("move", SONNET, 60, 10)
    assert {each["model"]: each["verdict"] for each in site["models"]} == {
        OPUS: None,
        HAIKU: "worse",
        SONNET: "non_inferior",
    }
    assert site["monthly_usd"] == pytest.approx(float(billed) * 3)
    assert report["monthly_saving_usd"] == pytest.approx(float(billed) * 3 / 2)  # Sonnet is half the price.
    assert Decimal(str(report["cost_usd"])) == simulator.bill
    assert report["simulated"]
    assert "not accuracy" in report["warnings"][0]


def test_the_terminal_gives_the_decision_with_its_evidence():
    record(15)
    said = replay(Simulator(respond=labelled), "--margin", 0.25, "--model", "haiku", as_json=False)
    assert said.startswith("SIMULATED")
    for part in ("1 of 1 call site could move", f"sort, on {OPUS}: move to {HAIKU}", "100% (80% to 100%)", "1 day"):
        assert part in said


def test_few_calls_decide_nothing():
    record(5)
    site = only_site(Simulator(respond=labelled))
    assert (site["decision"], site["monthly_saving_usd"]) == ("too_few_calls", None)
    assert site["models"][HAIKU]["conversations_needed"] > 50


def test_a_cheaper_model_is_held_to_how_often_the_sites_own_agrees_with_itself():
    record(40)

    def every(nth):
        return lambda request: labelled(request) if int(request.text.split()[-1]) % nth else Reply.json({})

    site = only_site(Simulator(respond=every(4)), "--margin", 0.1, "--model", "haiku")
    assert (site["decision"], site["models"][HAIKU]["agreement"]) == ("move", 0.75)
    site = only_site(Simulator(respond=every(1)), "--margin", 0.1, "--model", "haiku")
    assert site["decision"] == "undecided"
    assert "in only 0% of calls" in site["reason"]


def test_the_calls_of_a_conversation_are_one_piece_of_evidence():
    """Its system prompt changes, it drops old turns, and all conversations open with the same example."""
    client = wrap(Simulator(respond=labelled).client(), store="runs.db", record=True)
    example = [user("No. 0"), {"role": "assistant", "content": "An example."}]
    for chat in range(3):
        said = []
        for turn in range(6):
            said = [*said[-2:], user(f"No. {100 * chat + turn + 1}")]
            with metered(tags={"customer": "one"}):
                reply = client.messages.create(model=OPUS, max_tokens=99, system=f"{turn}", messages=example + said)
            said.append({"role": "assistant", "content": reply.content[-1].text})
    flags = ("--margin", 0.25, "--model", "haiku")
    site = only_site(Simulator(respond=labelled), *flags)
    haiku = site["models"][HAIKU]
    assert (haiku["calls"], haiku["conversations"], site["decision"]) == (18, 3, "too_few_calls")
    tagged = only_site(Simulator(respond=labelled), *flags, "--group-tag", "customer")
    assert tagged["models"][HAIKU]["conversations"] == 1


@pytest.mark.parametrize(
    ("reply", "flags", "agreement"),
    [
        (Reply("On it.", ToolUse("pay", {"usd": 1.0, "why": "a"}), ToolUse("look")), [], 1),
        (Reply(ToolUse("look"), ToolUse("pay", {"usd": True, "why": "a"})), [], 0),
        (Reply(ToolUse("look"), ToolUse("pay", {"usd": 1, "why": "b"})), [], 0),
        (Reply(ToolUse("look"), ToolUse("pay", {"usd": 1, "why": "b"})), ["--ignore-field", "why"], 1),
        (Reply(ToolUse("look"), ToolUse("pay", {"usd": 1, "why": "a"}), stop_reason="max_tokens"), [], 0),
        (Reply(ToolUse("look")), [], 0),
        (Reply("Paid."), [], 0),
        (Fault.status(400), [], 0),
        (Fault.status(404), [], None),
    ],
)
def test_which_replies_agree(reply, flags, agreement):
    recorded = Reply(ToolUse("look"), ToolUse("pay", {"usd": 1, "why": "a"}))
    record(1, lambda _: recorded, tools=TOOLS)
    simulator = Simulator(recorded, reply)
    site = only_site(simulator, "--model", "haiku", *flags)
    assert site["models"][HAIKU]["agreement"] == agreement
    assert (site["decision"] == "undecided") == (agreement is None)
    assert len(simulator.requests) == 2


def test_a_request_goes_as_the_app_sent_it_within_what_the_model_takes():
    def respond(request):
        return Reply.json({"done": True}) if request.tool_results else ToolUse("look")

    recording = Simulator(respond=respond)
    client = wrap(recording.client(), store="runs.db", record=True)
    system = [{"type": "text", "text": "Help.", "cache_control": {"type": "ephemeral"}}]
    ask = {"model": OPUS, "max_tokens": 100_000, "tools": TOOLS, "system": system, "output_config": {"effort": "max"}}
    said = [user("Look")]
    for _ in range(2):
        with client.beta.messages.stream(**ask, messages=said, betas=["context-management-2025-06-27"]) as stream:
            content = stream.get_final_message().content
        result = {"type": "tool_result", "tool_use_id": getattr(content[-1], "id", ""), "content": "Found."}
        said = [*said, {"role": "assistant", "content": content}, user([result])]

    simulator = Simulator(respond=respond)
    site = only_site(simulator, "--model", "claude-haiku-4-5")
    assert (site["models"]["claude-haiku-4-5"]["agreement"], simulator.rejected) == (1, [])
    sent = {each.model: each.body for each in simulator.requests if each.tool_results}
    assert sent[OPUS] == recording.requests[1].body
    assert (sent["claude-haiku-4-5"]["max_tokens"], sent["claude-haiku-4-5"]["output_config"]) == (64_000, {})


def test_the_tool_runners_calls_are_rebuilt_from_their_thread_and_no_tool_runs():
    looked = []

    @anthropic.beta_tool
    def look() -> str:
        """Look."""
        looked.append(1)
        return "Found."

    def respond(request):
        return Reply.json({"done": True}) if len(request.messages) == 5 else ToolUse("look")

    recording = Simulator(respond=respond)
    client = wrap(recording.client(), store="runs.db", record=True)
    for number in range(2):
        ask = {"model": OPUS, "max_tokens": 500, "system": "Help.", "messages": [user(f"No. {number}")]}
        client.beta.messages.tool_runner(**ask, tools=[look]).until_done()

    simulator = Simulator(respond=respond)
    haiku = only_site(simulator, "--model", "haiku")["models"][HAIKU]
    assert (haiku["calls"], haiku["conversations"], haiku["agreement"], len(looked)) == (6, 2, 1, 4)
    again = [each.body for each in simulator.requests if each.model == OPUS]
    assert all(
        {name: part for name, part in each.body.items() if name != "thread"} in again for each in recording.requests
    )

    first = json.loads(CliRunner().invoke(main, ["runs", "--kind", "call", "--json"]).stdout)["runs"][-1]
    assert CliRunner().invoke(main, ["runs", "delete", first["run_id"]]).exit_code == 0
    assert only_site(simulator, "--model", "haiku")["skipped"] == {BROKEN_THREAD: 2}


def test_a_turn_in_a_thread_is_exported_with_its_history():
    client = wrap(Simulator("Which order?", "Refunded.").client(), store="runs.db", record=True)
    thread = client.beta.messages.thread(model=OPUS, max_tokens=500)
    thread.send(user("It broke."))
    thread.send(user("A-1"))
    done = CliRunner().invoke(main, ["runs", "export", "--as-cases", "--include-simulated"])
    second, first = map(json.loads, done.stdout.splitlines())
    assert all(text in json.dumps(second["messages"]) for text in ("It broke.", "Which order?", "A-1"))
    assert first["group"] == second["group"]


def test_a_replay_keeps_to_the_data_policy_of_the_wrapped_client():
    def made_under(name, reply, **policy):
        client = Simulator(reply).client()
        client = wrap(client, name=name, store="runs.db", record=True, data_policy=DataPolicy(**policy))
        client.messages.create(model=OPUS, max_tokens=500, messages=[user("No. 1")])

    made_under("sort", "{}", models=["opus", "sonnet"], region="us")
    made_under("alone", "{}", models=["opus"])
    made_under("write", "Hello.", models=["opus", "sonnet"])
    simulator = Simulator(respond=lambda _: "{}")
    sites = {each["name"]: each for each in replay(simulator, "--judge", "--judge-model", "haiku")["sites"]}
    assert [(each.model, each.body["inference_geo"]) for each in simulator.requests] == [(OPUS, "us"), (SONNET, "us")]
    assert "allowed by its data policy" in sites["alone"]["reason"]
    assert f"does not allow {HAIKU}" in sites["write"]["reason"]


def test_betas_are_sent_again_with_the_client_that_is_named():
    record(1, betas=["context-management-2025-06-27"])
    Path("cloud.py").write_text(
        "from tierroute.testing import Simulator\n"
        "client = Simulator(respond=lambda _: '{}').client()\n"
        "note = lambda request: open('betas', 'a').write(request.headers['anthropic-beta'] + ' ')\n"
        "client._client.event_hooks['request'].append(note)\n"
    )
    assert cli("--client", "cloud.py:client", "--max-usd", 1, "--include-simulated").exit_code == 0
    assert Path("betas").read_text().split() == ["context-management-2025-06-27"] * 3


def test_calls_on_bedrock_stay_there_and_in_their_geography(tmp_path):
    with no_credential_chains(tmp_path), Bedrock(respond=prose) as cloud:
        client = wrap(cloud.client(region="eu-west-1"), store="runs.db", record=True)
        client.messages.create(model=f"eu.anthropic.{OPUS}", max_tokens=500, messages=[user("No. 1")])
        flags = ["--max-usd", 5, "--include-simulated", "--json", "--judge", "--judge-model", "sonnet"]
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("ANTHROPIC_API_KEY")
            assert "--client" in json.loads(cli(*flags).stdout)["sites"][0]["reason"]
        options = AWS_KEYS | {"aws_region": "eu-west-1", "base_url": cloud.url}
        Path("aws.py").write_text(f"import anthropic\nclient = anthropic.AnthropicBedrock(**{options})")
        (site,) = json.loads(cli(*flags, "--client", "aws.py:client").stdout)["sites"]
    assert [each["agreement"] for each in site["models"]] == [1, 0, 1]
    invoked = {each.path.split("/")[2] for each in cloud.received if each.path.endswith("invoke")}
    assert invoked == {f"eu.anthropic.{model}" for model in (HAIKU, SONNET, OPUS)}


def test_what_the_server_would_run_is_never_sent_and_saves_nothing():
    record(15)
    searching = record(15, tools=[{"type": "web_search_20250305", "name": "web_search"}])
    record(1, name="plain", record=False)
    record(1, name="cheap", model=HAIKU)
    simulator = Simulator(respond=labelled)
    sites = {each["name"]: each for each in replay(simulator, "--model", "sonnet", "--margin", 0.25)["sites"]}
    assert len(simulator.requests) == 30
    assert not any(request.tools for request in simulator.requests)
    site = sites["sort"]
    assert site["skipped"] == {"it has the server tool web_search_20250305, which the server would run": 15}
    assert site["monthly_saving_usd"] == pytest.approx((site["monthly_usd"] - 30 * float(searching)) / 2)
    assert (sites["plain"]["decision"], sites["cheap"]["decision"]) == ("undecided", "keep")
    assert "record=True" in sites["plain"]["reason"]


@pytest.mark.parametrize(("model", "cached", "usd"), [(HAIKU, 3000, 0.00009), ("claude-haiku-4-5", 3000, 0.0036)])
def test_a_cheaper_model_is_priced_with_the_cache_that_production_had(model, cached, usd):
    """The replay finds it cold. Haiku 4.5 caches nothing under 4,096 tokens, and so is dearer than a cached Opus."""
    warm = {"input_tokens": 100, "cache_read_input_tokens": cached, "output_tokens": 100}
    cold = {"input_tokens": 100, "cache_creation_input_tokens": cached, "output_tokens": 100}
    billed = record(1, lambda _: Reply.json({}, usage=warm), system="Help. " * 1000)
    site = only_site(Simulator(respond=lambda _: Reply.json({}, usage=cold)), "--model", model)
    assert site["models"][model]["monthly_saving_usd"] == pytest.approx(30 * (float(billed) - usd))
    assert (site["decision"] == "keep") == (usd > billed)


def test_the_cap_holds_and_a_recording_goes_on_without_paying_twice():
    record(12)
    record(12, name="other")
    simulator = Simulator(respond=lambda request: Reply(*labelled(request).content, output_tokens=400), latency=0.01)
    with simulator.serve() as url:
        flags = ["--base-url", url, "--include-simulated", "--json", "--record", "replies.jsonl"]
        first = json.loads(cli(*flags, "--max-usd", 0.1).stdout)
        assert Decimal("0.07") < simulator.bill <= Decimal("0.1")
        assert Decimal(str(first["cost_usd"])) == simulator.bill
        assert not first["complete"]
        assert "The cap stopped other, sort" in first["warnings"][-1]
        assert all(site["models"][0]["calls"] >= 3 for site in first["sites"])
        cli(*flags, "--max-usd", 0.1)
        assert simulator.bill <= Decimal("0.1")
        assert json.loads(cli(*flags, "--max-usd", 1).stdout)["complete"]
    assert len(simulator.requests) == 24 * 3


def test_a_call_that_passes_its_reservation_stops_the_replay():
    record(5)
    simulator = Simulator(respond=lambda _: Reply.json({}, usage={"input_tokens": 900_000, "output_tokens": 5}))
    report = replay(simulator, "--concurrency", 1)
    assert (len(simulator.requests), report["complete"]) == (1, False)
    assert "more than the" in report["warnings"][-1]


def prose(request):
    if "You grade" not in request.system:
        return f"{request.model} says that {request.text} has shipped."
    return Reply.json({"explanation": "So it is.", "verdict": "fail" if HAIKU in request.text else "pass"})


def test_free_text_needs_a_judge_which_is_shown_the_recorded_reply():
    record(15, lambda request: f"{request.text} is on its way.", system="Be kind.")
    simulator = Simulator(respond=prose)
    site = only_site(simulator)
    assert (site["decision"], simulator.requests) == ("undecided", [])
    assert "--judge" in site["reason"]

    report = replay(simulator, "--judge", "--margin", 0.25)
    assert report["sites"][0]["move_to"] == SONNET
    assert Decimal(str(report["cost_usd"])) + Decimal(str(report["judge_usd"])) == simulator.bill
    asked = next(each.text for each in simulator.requests if "You grade" in each.system and "No. 7 " in each.text)
    assert "No. 7 is on its way." in asked.partition("<workflow:reference>")[2]
    assert "Be kind." in asked


def test_the_judge_sees_what_tools_gave_and_one_that_fails_scores_nothing():
    called = {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "look", "input": {}}]}
    result = user([{"type": "tool_result", "tool_use_id": "t1", "content": "In Oslo."}])
    record(1, lambda _: "It is in Oslo.", tools=TOOLS, messages=[user("Where?"), called, result])
    simulator = Simulator(respond=lambda request: Fault.status(400) if "You grade" in request.system else "Oslo.")
    Path("rubric.md").write_text("It is polite.")
    site = only_site(simulator, "--judge", "@rubric.md", "--judge-model", "sonnet")
    assert (site["decision"], site["models"][HAIKU]["agreement"]) == ("undecided", None)
    assert next(iter(site["models"][HAIKU]["problems"])).startswith("the judge failed")
    asked = simulator.requests[-1]
    assert (asked.model, asked.tools) == (SONNET, [])
    assert "It is polite." in asked.system
    assert "In Oslo." in asked.text


def test_the_judge_is_under_the_cap_and_keeps_to_the_calls_region():
    record(15, lambda _: "On its way.", inference_geo="us")
    simulator = Simulator(respond=lambda request: Reply(*_content(prose(request)), output_tokens=400))
    report = replay(simulator, "--judge", cap=0.3)
    assert (report["complete"], report["judge_usd"] != 0) == (False, True)
    assert simulator.bill <= Decimal("0.3")
    assert {request.body["inference_geo"] for request in simulator.requests} == {"us"}


def _content(answer):
    return answer.content if isinstance(answer, Reply) else [answer]


def test_simulate_needs_no_key_and_no_cap(monkeypatch):
    record(2)
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert json.loads(cli("--simulate", "--json").stdout)["simulated"]
    assert "no API key" in cli("--max-usd", 1, "--include-simulated").stderr


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ([], "give a cap"),
        (["--max-usd", "nan"], "finite"),
        (["--max-usd", 1], "Left out 1: simulated"),
        (["--simulate", "--name", "other"], "there is no call to replay"),
        (["--simulate", "--model", "hiaku"], "did you mean 'haiku'"),
        (["--simulate", "--group-tag", "chat"], "no call has the tag 'chat'"),
        (["--simulate", "--judge-model", "opus"], "--judge-model goes with --judge"),
        (["--simulate", "--record", "runs.db"], "would overwrite"),
    ],
)
def test_bad_flags(flags, error):
    record(1)
    done = cli(*flags)
    assert done.exit_code == 2
    assert error in done.stderr


@pytest.mark.parametrize("turns", [1, 8])
def test_models_that_lose_the_whole_margin_are_seldom_moved_to(turns):
    """Two such models, in 100 conversations whose calls all agree or all differ."""
    one, chance, now = Decimal(1), random.Random(turns), datetime.now(UTC)
    site = Site("sort", OPUS, None, calls=1, usd=one, recorded_usd=one, replayable_usd=one)

    def moves(cheap):
        replays = []
        for chat in range(100):
            rates = {OPUS: 0.97, SONNET: cheap, HAIKU: cheap}
            outcomes = {model: Outcome(chance.random() < rate, one / 2) for model, rate in rates.items()}
            replays += [Replayed("run", str(chat), one, outcomes)] * turns
        return report_on(site, Period(now, now), replays, [HAIKU, SONNET], 0.1).decision == "move"

    assert sum(moves(0.87) for _ in range(300)) <= 15
    assert sum(moves(0.97) for _ in range(20)) >= 15


@pytest.mark.parametrize(
    ("model", "thinking", "sent"),
    [
        (SONNET, {"type": "between_tools"}, {"type": "disabled"}),
        ("claude-sonnet-4-6", {"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}),
    ],
)
def test_a_cheaper_model_is_not_failed_for_how_the_call_spells_its_thinking(model, thinking, sent):
    record(1, model=model, thinking=thinking, max_tokens=2000)
    simulator = Simulator(respond=labelled)
    assert only_site(simulator, "--model", "haiku")["models"][HAIKU]["agreement"] == 1
    assert [request.body["thinking"] for request in simulator.requests] == [thinking, sent]


def test_a_model_that_takes_none_of_the_requests_is_not_said_to_answer_worse():
    forced = {"tools": TOOLS, "tool_choice": {"type": "any"}}
    record(12, lambda _: ToolUse("look"), model="claude-opus-5", **forced)
    site = only_site(Simulator(respond=lambda _: ToolUse("look")), "--model", "sonnet")
    assert (site["decision"], site["reason"]) == ("keep", f"Its requests, as they are, are not taken by {SONNET}.")
    [(problem, calls)] = site["models"][SONNET]["problems"].items()
    assert ("tool_choice" in problem, calls) == (True, 12)
