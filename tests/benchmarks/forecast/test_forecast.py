"""Forecasts: the arithmetic, the assumptions, the messages and the command."""

import json
import subprocess
import sys
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Literal

import pytest
import tiktoken.load
from click.testing import CliRunner
from support import CLARIFY, Decision, ruling

from tierroute import (
    Ask,
    Budget,
    Call,
    Classify,
    DataPolicy,
    Edge,
    InputError,
    Loop,
    Model,
    Permissions,
    Prices,
    Prompt,
    Review,
    Router,
    Upgrade,
    tool,
)
from tierroute import forecast as forecast_with_any_encoding
from tierroute.benchmarks.forecast.tokens import CLAUDE_TOKENS_PER_TOKEN, TokenCounter
from tierroute.cli import main
from tierroute.schemas.models import built_in_models
from tierroute.testing import Reply, Simulator, ToolUse
from tierroute.testing.api.tokens import count_text
from tierroute.testing.api.traits import traits_of

ENCODING = "cl100k_base_offline"
forecast = partial(forecast_with_any_encoding, encoding=ENCODING)

FLOW = """\
version: 1
steps:
  - name: triage
    kind: classify
    prompt: Sort the mail.
    output: {action: [close, answer, escalate]}
    next:
      - {to: reply, when: {action: answer}}
      - {to: expert, when: {action: escalate}}
  - {name: reply, kind: prompt}
  - {name: expert, kind: prompt, model: opus}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flow.yaml").write_text(FLOW)
    Path("mail.csv").write_text("id,text\n1,Where is my order?\n2,It broke.\n")


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    read_file = tiktoken.load.read_file

    def offline(path):
        if "://" in path:
            raise ConnectionError("no network")
        return read_file(path)

    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    monkeypatch.setattr("tiktoken.load.read_file", offline)


@pytest.fixture
def desk():
    return Router.from_file("flow.yaml")


@tool(writes=False)
def search(query: str) -> str:
    """Search the manuals."""
    return "result " * 200


def words(count):
    """Text of exactly this many of tiktoken's tokens."""
    return " the" * count


def visits(result):
    return {step.step: step.visits_per_message for step in result.steps}


def prompts(result):
    return {step.step: step.prompt_tokens_median for step in result.steps}


def usd(amount):
    return pytest.approx(float(amount), abs=1e-8)


def tierroute(*arguments, encoding=ENCODING):
    return CliRunner().invoke(main, ["forecast", "--encoding", encoding, *arguments], catch_exceptions=False)


def test_one_call_costs_its_prompt_and_its_reply():
    result = forecast(Router(Prompt("answer")), [words(100)] * 19 + [words(1000)] * 2, output_tokens=50)
    [step] = result.steps
    assert (result.messages, step.prompt_tokens_median, step.prompt_tokens_p95) == (21, 142 + 6, 1420 + 6)
    assert usd(result.cost_usd) == ((19 * 148 + 2 * 1426) * 2 + 21 * 50 * 10) / 1e6
    assert usd(result.cost_per_message_usd) == float(result.cost_usd) / 21
    assert result.warnings == []


@pytest.mark.parametrize(("rate", "writes"), [(1, 1), (0.5, 5.5), (0, 10)])
def test_the_shared_prefix_is_written_once_and_then_read(rate, writes):
    router = Router(Prompt("answer", prompt=words(1000)))
    result = forecast(router, [words(100)] * 10, output_tokens=0, cache_hit_rate=rate)
    assert usd(result.cost_usd) == (1420 * (writes * 2.5 + (10 - writes) * 0.1) + 10 * 148 * 2) / 1e6


def test_a_prompt_too_short_to_cache_is_paid_in_full_and_warned_of():
    result = forecast(Router(Prompt("a", model="claude-haiku-4-5", prompt=words(1000))), ["Hi"] * 10, output_tokens=0)
    assert usd(result.cost_usd) == 10 * (1100 + 1 + 6) / 1e6
    [warning] = result.warnings
    assert all(part in warning for part in ("a: its prompt is too short to cache", "1,100", "4,096"))


def test_long_prompts_and_regional_ids_cost_more():
    def cost(model, tokens):
        return float(forecast(Router(Prompt("a", model=model)), [words(tokens)], output_tokens=0).cost_usd)

    assert usd(cost("haiku", 100_000)) == 142_006 * 0.5 / 1e6
    assert usd(cost("eu.anthropic.claude-opus-5-5", 100)) == cost("opus", 100) * 1.1


def test_a_row_of_the_users_sets_the_tokenizer_and_the_overheads():
    prices = Prices(input=1, output=1, cache_read=1, cache_write_5m=1, cache_write_1h=1)

    def estimate(**facts):
        router = Router(Loop("a", model="m", tools=[search]), model_table=[Model(id="m", prices=prices, **facts)])
        return forecast(router, [words(1000)])

    assert prompts(estimate(tool_prompt_tokens=1286))["a"] == prompts(estimate())["a"] + 1000
    assert prompts(estimate(tokenizer="claude-4"))["a"] < prompts(estimate())["a"] - 320
    assert (len(estimate().warnings), len(estimate(min_cached_tokens=10).warnings)) == (1, 0)


def test_the_table_and_the_simulator_agree_on_every_model():
    for model in built_in_models():
        traits = traits_of(model.id)
        assert model.min_cached_tokens == traits.min_cached_tokens, model.id
        assert model.tool_prompt_tokens == traits.tool_prompt_tokens, model.id


def test_with_true_assumptions_it_comes_near_the_simulators_bill(monkeypatch):
    """Text is counted as the simulator does, so this checks what is sent and cached, over a loop entered twice."""
    ratio = CLAUDE_TOKENS_PER_TOKEN["claude-4.7"]
    monkeypatch.setattr(TokenCounter, "text", lambda _, text: round(count_text(text) / ratio))
    policy, text = "Be exact. " * 600, "answer " * 100
    decision = CLARIFY.model_copy(update={"reason": text})
    turns = [Reply(ToolUse("search", {"query": f"{n} {text}"})) for n in range(4)]
    verdicts = [ruling(verdict, feedback=text) for verdict in ("sent_back", "upheld")]
    sim = Simulator(*[decision, *turns[:2], decision, verdicts[0], *turns[2:], decision, verdicts[1]] * 5)
    router = Router(
        Classify("triage", prompt=policy, output=Decision, next="resolve"),
        Loop("resolve", prompt=policy, output=Decision, tools=[search], next="review"),
        Review("review", prompt=policy, send_back="resolve"),
        client=sim.async_client(),
    )
    messages = [f"Order {n} broke. " * 40 for n in range(5)]
    receipt = [line for message in messages for line in router.run(message).receipt]
    outputs = {line.step: line.usage.output_tokens // line.calls for line in receipt}
    result = forecast(
        router, messages, output_tokens=outputs, tool_result_tokens=400, shares={"review": {"resolve": 1}}
    )
    assert visits(result) == {"triage": 1, "resolve": 2, "review": 2}
    for step in result.steps:
        billed = sum(line.cost_usd for line in receipt if line.step == step.step)
        assert float(step.cost_usd) == pytest.approx(float(billed), rel=0.1), step.step


def test_a_step_reads_the_outputs_that_it_sees():
    router = Router(
        Prompt("first", next="find"),
        Call("find", tool=search, arguments={"query": "x"}, next="all"),
        Prompt("all", next="some"),
        Prompt("some", sees=["find"], next="none"),
        Prompt("none", sees=[], next="review"),
        Review("review", sees=[]),
    )
    sizes = prompts(forecast(router, ["Hi"], output_tokens=1000, tool_result_tokens=10_000))
    # A review reads its draft and the tool evidence, whatever it sees.
    thousands = {"first": 0, "all": 11, "some": 10, "none": 0, "review": 11}
    assert {name: size // 1000 for name, size in sizes.items()} == thousands


def test_edges_share_equally_what_was_not_given(desk):
    assert visits(forecast(desk, "mail.csv")) == pytest.approx({"triage": 1, "reply": 1 / 3, "expert": 1 / 3})
    result = forecast(desk, "mail.csv", shares={"triage": {"expert": 0.1}})
    assert visits(result) == pytest.approx({"triage": 1, "reply": 0.45, "expert": 0.1})
    assert (result.cheapest_path.steps, result.dearest_path.steps) == (["triage"], ["triage", "expert"])
    assert result.cheapest_path.cost_usd < result.cost_usd < result.dearest_path.cost_usd
    assert usd(result.cost_usd) == float(sum(step.cost_usd for step in result.steps))
    assert forecast(desk, "mail.csv", **result.assumptions.model_dump()) == result


def test_a_path_that_every_message_takes_costs_the_total(desk):
    result = forecast(desk, "mail.csv", shares={"triage": {"reply": 1}})
    assert result.cheapest_path == result.dearest_path
    assert usd(result.dearest_path.cost_usd) == float(result.cost_usd)
    assert visits(result)["expert"] == 0


def test_a_check_rejects_half_but_nothing_fails_unless_it_is_given_a_share():
    cascade = Router.tiers("Summarize.", check=bool)
    assert visits(forecast(cascade, ["Hi"])) == {"haiku": 1, "sonnet": 0.5, "opus": 0.25}
    fallback = Router(Prompt("a", next=Edge("b", on="error")), Prompt("b"))
    assert visits(forecast(fallback, ["Hi"]))["b"] == 0
    assert visits(forecast(fallback, ["Hi"], shares={"a": {"b": 0.2}}))["b"] == pytest.approx(0.2)


def test_a_cycle_stops_at_its_max_visits():
    ask = Edge("ask", when={"action": "clarify"}, max_visits=40)
    chat = Router(Loop("agent", output=Decision, next=ask), Ask("ask", question="And?", next="agent"))
    result = forecast(chat, ["Hi"], shares={"agent": {"ask": 1}})
    assert (visits(result), len(result.dearest_path.steps)) == ({"agent": 41}, 81)
    assert visits(forecast(chat, ["Hi"])) == pytest.approx({"agent": 2})


def classifiers_in_a_row(count, *last):
    """Of each one's five branches, the third is on Opus."""
    steps = []
    for stage in range(count):
        names = tuple(f"b{stage}_{n}" for n in range(5))
        onward = f"c{stage + 1}" if stage + 1 < count else [step.name for step in last[:1]]
        steps.append(Classify(f"c{stage}", output=Literal[names], next=[Edge(to, when={"output": to}) for to in names]))
        steps += [Prompt(name, model="opus" if name.endswith("2") else "haiku", next=onward) for name in names]
    return Router(*steps, *last)


def test_two_million_paths_are_forecast():
    result = forecast(classifiers_in_a_row(9), ["Hi"])
    assert result.dearest_path.steps[1::2] == [f"b{stage}_2" for stage in range(9)]
    assert visits(result)["b8_4"] == pytest.approx(0.2)


@pytest.mark.parametrize("last", [Prompt("z"), Prompt("z", sees=["b0_1", "b2_3"]), Review("z", sees=["b1_4"])])
def test_counting_like_ways_as_one_changes_no_cost(monkeypatch, last):
    def costs():
        result = forecast(classifiers_in_a_row(3, last), ["Hi"], output_tokens={"b0_3": 900, "b1_0": 20})
        return [float(each.cost_usd) for each in (result.cheapest_path, result.dearest_path, *result.steps)]

    merged = costs()
    monkeypatch.setattr("tierroute.benchmarks.forecast.paths._role", lambda workflow, assumed, name: name)
    assert merged == pytest.approx(costs())


def test_a_workflow_with_too_many_ways_is_refused(desk, monkeypatch):
    monkeypatch.setattr("tierroute.benchmarks.forecast.paths.MAX_POSITIONS", 2)
    with pytest.raises(InputError, match="give rare edges a share of 0"):
        forecast(desk, ["Hi"])
    assert forecast(desk, ["Hi"], shares={"triage": {"expert": 0}}).dearest_path.steps == ["triage", "reply"]


def test_guesses_are_held_to_the_limits_of_their_step():
    router = Router(Loop("a", tools=[search], max_tokens=100, budget=Budget(turns=3), next="b"), Prompt("b"))
    assumed = forecast(router, ["Hi"], output_tokens={"*": 500}, tool_turns=9).assumptions
    assert (assumed.output_tokens, assumed.tool_turns) == ({"a": 100, "b": 500}, {"a": 3})


def test_what_a_run_could_not_do_and_what_is_not_counted_are_warned_of():
    server_tool = {"type": "web_search_20250305", "name": "web_search"}
    step = Loop("a", model="claude-haiku-4-5", tools=[server_tool], budget=Budget(usd=0.1))
    warnings = "\n".join(forecast(Router(step, budget=Budget(usd=0.2)), [words(200_000)]).warnings)
    for part in ("server tools", "does not fit the window", "budget of $0.10 would stop", "budget of $0.20 would stop"):
        assert part in warnings


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"output_tokens": -1}, "output_tokens: Input should be greater than or equal to 0"),
        ({"output_tokens": {"triag": 1}}, "did you mean 'triage'"),
        ({"tool_turns": {"reply": 1}}, "'reply' is not a step that this applies to"),
        ({"tool_turns": 10**9}, "tool_turns: Input should be less than"),
        ({"cache_hit_rate": float("nan")}, "cache_hit_rate"),
        ({"shares": {"triage": 0.5}}, "shares: triage: Input should be a valid dictionary"),
        ({"shares": {"nowhere": {}}}, "there is no step 'nowhere'"),
        ({"shares": {"reply": {"expert": 1}}}, "no edge leads from 'reply' to 'expert'"),
        ({"shares": {"triage": {"reply": 0.6, "expert": 0.6}}}, "add up to 1.2"),
        ({"column": "body"}, "there is no column 'body'"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(desk, options, problem):
    with pytest.raises(InputError, match=problem):
        forecast(desk, "mail.csv", **options)


def test_shares_that_leave_runs_nowhere_to_go_are_refused():
    with pytest.raises(InputError, match="the rest has no other way to go"):
        forecast(Router(Prompt("a", next="b"), Prompt("b")), ["Hi"], shares={"a": {"b": 0.5}})


def test_a_table_a_folder_a_file_and_a_list_give_the_same_forecast(desk):
    Path("inbox").mkdir()
    Path("inbox/one.txt").write_text("It broke.")
    Path("export.txt").write_text("id\tBody\n1\tIt broke.\n", encoding="utf-16")
    expected = forecast(desk, ["It broke."])
    assert forecast(desk, "inbox") == forecast(desk, Path("inbox/one.txt")) == expected
    assert forecast(desk, "export.txt", column="body") == expected


def test_whatever_is_left_out_is_named(desk):
    Path("gaps.csv").write_text("id,text\n1,Hi\n" + "2,\n" * 5)
    assert "no text: line 3, line 4, line 5 and 2 more." in forecast(desk, "gaps.csv").warnings[0]
    Path("inbox/old").mkdir(parents=True)
    Path("inbox/a.EML").write_text("From: a@example.com\nSubject: Hi\n\nIt broke.\n")
    Path("inbox/b.txt").touch()
    Path("inbox/c.pdf").touch()
    result = forecast(desk, "inbox")
    assert (result.messages, [line.split(": ")[1] for line in result.warnings[:2]]) == (1, ["b.txt.", "c.pdf, old."])
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assert "without their images" in forecast(desk, [["Look", image]]).warnings[0]


@pytest.mark.parametrize(
    "text", ["<|endoftext|>", "a" + " " * 1_500_000 + "b", "\ud800"], ids=["special", "gap", "half"]
)
def test_text_that_trips_tiktoken_is_counted(desk, text):
    assert prompts(forecast(desk, [text]))["triage"] >= prompts(forecast(desk, ["a"]))["triage"]


def test_the_command_shows_costs_assumptions_and_warnings():
    shown = tierroute("flow.yaml", "mail.csv", "--share", "triage:expert=10%", "--output-tokens", "triage=40").stdout
    for part in (
        "for 2 messages",
        "triage -> expert",
        "triage=40, reply=300, expert=300",
        "from triage: 10.0% to expert, 45.0% to reply, 45.0% end",
        "Warning: triage: its prompt is too short to cache",
    ):
        assert part in shown


def test_the_json_is_the_functions_result_with_money_as_numbers(desk):
    flags = ["--output-tokens", "triage=40", "--output-tokens", "90", "--share", "triage:reply=.5", "--json"]
    report = json.loads(tierroute("flow.yaml", "mail.csv", *flags).stdout)
    result = forecast(desk, "mail.csv", output_tokens={"triage": 40, "*": 90}, shares={"triage": {"reply": 0.5}})
    assert report == result.model_dump(mode="json")
    assert report["cost_usd"] == float(result.cost_usd) > 0


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["absent.csv"], "cannot read absent.csv"),
        (["absent"], "cannot read absent"),
        (["header.csv"], "there are no messages in header.csv"),
        (["mail.csv", "--tool-turns", "many"], "--tool-turns needs a whole number"),
        (["mail.csv", "--share", "expert=0.1"], "--share needs two steps and a share"),
    ],
)
def test_bad_input_gets_one_line(arguments, problem):
    Path("header.csv").write_text("text\n")
    done = tierroute("flow.yaml", *arguments)
    assert (done.exit_code, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert problem in done.stderr


def test_names_from_a_file_stay_text_in_a_terminal():
    Path("codes.csv").write_text("\x1b[2Jid,body\n")
    assert "\\x1b[2jid" in tierroute("flow.yaml", "codes.csv").stderr


def test_without_its_table_the_remedies_are_named(monkeypatch):
    monkeypatch.setattr("tiktoken.registry.ENCODINGS", {})  # Another test may have loaded the table.
    done = tierroute("flow.yaml", "mail.csv", encoding="cl100k_base")
    assert done.exit_code == 2
    assert all(part in done.stderr for part in ("TIKTOKEN_CACHE_DIR", "--encoding", ENCODING))
    assert "no encoding 'cl100k'" in tierroute("flow.yaml", "mail.csv", encoding="cl100k").stderr


def test_a_run_imports_neither_tiktoken_nor_openpyxl():
    code = (
        "import sys; sys.modules.update(tiktoken=None, openpyxl=None); from tierroute.cli import main; "
        "main(['run', 'flow.yaml', 'Hello', '--simulate'])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_denied_tool_is_not_counted_and_a_region_costs_a_tenth_more(shop):
    def usd(tools, **options):
        return forecast(Router(Loop("agent", tools=tools), **options), ["It broke."]).cost_usd

    assert usd(shop.tools, permissions=Permissions(deny=["refund"])) == usd([shop.lookup]) < usd(shop.tools)
    assert float(usd(shop.tools, data_policy=DataPolicy(region="us")) / usd(shop.tools)) == pytest.approx(1.1)


def test_a_subagent_is_named_as_not_counted():
    expert = Router(Prompt("answer")).as_tool("expert", "Ask an expert.")
    warnings = forecast(Router(Loop("agent", tools=[expert])), ["It broke."]).warnings
    assert "agent: what its subagent expert spends is not counted." in warnings


def test_a_loop_that_compacts_is_forecast_within_its_context(shop):
    def estimate(context_tokens):
        loop = Loop("agent", tools=shop.tools, context_tokens=context_tokens, budget=Budget(usd=100, turns=90))
        return forecast(Router(loop), ["It broke."], tool_turns=90, tool_result_tokens=4000)

    compacted, whole = estimate(20_000), estimate(900_000)
    assert compacted.cost_usd < whole.cost_usd
    assert not any("window" in warning for warning in compacted.warnings)


@tool(writes=True)
def order_part(part: str) -> str:
    """Order a spare part."""
    return "ordered"


def upgraded(upgrade, **guesses):
    """What each model costs where nothing is read and only replies are paid for, in replies."""
    free = {"input": 0, "cache_read": 0, "cache_write_5m": 0, "cache_write_1h": 0}
    table = [Model(id=name, prices=Prices(output=1e4, **free)) for name in ("cheap", "strong")]
    router = Router(
        Loop("a", model="cheap", tools=[search, order_part], upgrade=upgrade, budget=Budget(usd=5.5)), model_table=table
    )
    return forecast(router, ["Hi"], output_tokens=100, tool_turns=4, **guesses)


@pytest.mark.parametrize(
    ("options", "guess", "replies"),
    [
        ({}, None, [5, 1]),
        ({"on": ["write", "answer"]}, None, [5, 2]),
        ({"on": "stuck"}, None, [5, 0]),
        ({"on": "stuck"}, 3, [5, 3]),
        ({"on": "answer"}, 99, [5, 5]),
        ({"stay": True}, 2, [3, 3]),
    ],
)
def test_an_upgraded_turn_is_paid_for_on_both_models(options, guess, replies):
    result = upgraded(Upgrade("strong", **options), upgraded_turns=guess)
    assert [(step.model, step.cost_usd) for step in result.steps] == list(
        zip(["cheap", "strong"], replies, strict=True)
    )
    assert any("the budget of $5.50 would stop it" in warning for warning in result.warnings) == (sum(replies) > 5)


def test_the_stronger_model_writes_the_conversation_to_a_cache_of_its_own():
    def cost(**options):
        router = Router(Loop("a", prompt=words(1000), tools=[search], **options))
        return forecast(router, [words(5000)] * 2, tool_turns=0 if options["model"] == "sonnet" else 1).steps[-1]

    one_call, upgraded_answer = cost(model="sonnet"), cost(model="haiku", upgrade=Upgrade("sonnet", on="answer"))
    more_tokens = (upgraded_answer.cost_usd - one_call.cost_usd) / 2 * 1_000_000 / Decimal("2.5")
    assert 600 < more_tokens < 700  # The reply and the tool result of the turn before it.
