"""`fallback` in a workflow: where it applies, what is refused, and who is told. Every reply here is simulated."""

import json
from decimal import Decimal

import pytest
from click.testing import CliRunner
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import create_model
from support import agent, refunding, ruling, scripted

from tierroute import (
    Budget,
    Case,
    DataPolicy,
    Edge,
    Function,
    ModelReplied,
    Permissions,
    Prompt,
    Reject,
    Review,
    Router,
    Step,
    TextDelta,
    TextWithdrawn,
    WorkflowError,
    compare,
    forecast,
    tool,
    variant,
)
from tierroute.cli import main
from tierroute.testing import Fault, Reply, Simulator, ToolUse

OPUS, SONNET, HAIKU = "claude-opus-5-5", "claude-sonnet-5-5", "claude-haiku-5-5"
DOWN = Fault.status(529)
TO_SONNET = {"opus": ["sonnet"]}


def answered(result):
    return [(line.step, line.model, line.in_place_of) for line in result.receipt if line.calls]


def while_down(model, *steps, script=("Done.",), **options):
    router, sim = scripted(list(steps), *script, **options)
    with sim.outage(model):
        result = router.run("Help.")
    assert sim.rejected == []
    return result


@pytest.mark.parametrize(
    ("own", "models"), [(None, [SONNET]), (["haiku"], [HAIKU]), (["opus", "haiku"], [HAIKU]), ([], [])]
)
def test_a_steps_list_outranks_the_routers(own, models):
    result = while_down("opus", agent(model="opus", fallback=own), fallback=TO_SONNET)
    assert [model for _, model, _ in answered(result)] == models


def test_what_is_listed_for_a_model_holds_for_its_dated_id():
    dated = "claude-haiku-4-5-20251001"
    result = while_down(dated, agent(model=dated), fallback={"claude-haiku-4-5": ["haiku"]})
    assert answered(result) == [("agent", HAIKU, dated)]


def test_lists_are_not_chained():
    router, sim = scripted(agent(model="opus"), "Never sent.", fallback={"opus": ["sonnet"], "sonnet": ["haiku"]})
    with sim.outage("opus"), sim.outage("sonnet"):
        assert router.run("Help.").subtype == "error_api"


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"fallback": ["sonnet"]}, "fallback: .*(mapping|Mapping|dictionary)"),
        ({"fallback": {"opus": "sonnet"}}, "fallback: .*opus"),
        ({"fallback": {"opsu": ["sonnet"]}}, "there is no model 'opsu'; did you mean 'opus'"),
        ({"fallback": {"opus": ["sonet"]}}, "there is no model 'sonet'; did you mean 'sonnet'"),
        ({"fallback": {"opus": [OPUS]}}, "cannot stand in for itself"),
        ({"fallback": {"opus": ["sonnet", SONNET]}}, "listed twice"),
        ({"fallback": {"opus": ["sonnet"], OPUS: ["haiku"]}}, "named twice"),
        ({"fallback": TO_SONNET, "data_policy": DataPolicy(models=["opus"])}, f"allows {OPUS}, and not {SONNET}"),
        ({"fallback": {"opus": ["claude-haiku-4-5"]}, "data_policy": DataPolicy(region="us")}, "fallback: .*haiku-4-5"),
    ],
)
def test_a_bad_mapping_is_refused_when_the_router_is_built(options, problem):
    with pytest.raises(WorkflowError, match=problem):
        Router(agent(model="opus"), **options)


def test_a_fallback_model_must_take_the_steps_schema():
    wide = create_model("Wide", **{f"field_{number}": (str | None, ...) for number in range(40)})
    Router(Prompt("fill", model="claude-opus-5-6", output=wide, fallback=["claude-sonnet-5-6"]))
    with pytest.raises(WorkflowError, match=f"on its fallback {SONNET}"):
        Router(Prompt("fill", model="claude-opus-5-6", output=wide, fallback=["sonnet"]))


@pytest.mark.parametrize(("own", "subtype"), [(TO_SONNET, "success"), (None, "error_api")])
def test_a_subagent_has_a_fallback_of_its_own(own, subtype):
    clerk = Router(Prompt("work", model="opus"), fallback=own).as_tool("clerk", "Works a claim.")
    script = [ToolUse("clerk", {"task": "Work it."}), "Worked.", "Done."]
    result = while_down("opus", agent([clerk]), script=script, fallback={"opus": ["haiku"]})

    assert result.subtype == subtype
    assert answered(result)[1:] == ([("clerk/work", SONNET, OPUS)] if own else [])


def test_a_callers_data_policy_binds_the_fallback_of_its_subagent():
    clerk = Router(Prompt("work", model="opus"), fallback=TO_SONNET).as_tool("clerk", "Works a claim.")
    with pytest.raises(WorkflowError, match=f"'clerk/work': fallback: the data policy allows {OPUS}, and not {SONNET}"):
        Router(agent([clerk], model="opus"), data_policy=DataPolicy(models=["opus"]))


def test_the_fallback_model_is_kept_in_the_region():
    router, sim = scripted(
        agent(model="opus"), DOWN, DOWN, "Ok.", fallback=TO_SONNET, data_policy=DataPolicy(region="us")
    )
    assert router.run("Help.").cost_usd == sim.bill
    assert (sim.requests[-1].model, sim.requests[-1].body["inference_geo"]) == (SONNET, "us")


def test_the_asks_of_a_custom_step_fall_back():
    class Asking(Step):
        model: str = "opus"
        fallback: str = "an option of its own"

        async def run(self, context) -> str:
            return await context.ask("Well?")

    assert answered(while_down("opus", Asking("ask"), fallback=TO_SONNET)) == [("ask", SONNET, OPUS)]


def test_a_summary_falls_back():
    @tool(writes=False)
    def read(page: int) -> str:
        """Read one page."""
        return "x" * 7000

    def respond(request):
        return next(turns) if request.tools else "Pages were read."

    turns, sim = iter([*(ToolUse("read", {"page": page}) for page in range(6)), "Done."]), Simulator(respond=respond)
    router = Router(agent([read], context_tokens=8000), client=sim.async_client(), fallback={"haiku": ["opus"]})
    with sim.outage("haiku"):
        result = router.run("Help.")
    assert (result.unwrap(), answered(result)) == ("Done.", [("agent", SONNET, None), ("agent", OPUS, HAIKU)])


def test_a_run_that_paused_before_there_was_a_fallback_goes_on_with_one(tmp_path, shop):
    before, _ = scripted(agent(shop.tools, model="opus"), refunding(), store=tmp_path / "runs.db")
    paused = before.run("Help.")
    after, sim = scripted(agent(shop.tools, model="opus", fallback=["sonnet"]), "Done.", store=tmp_path / "runs.db")
    with sim.outage("opus"):
        result = after.resume(paused.run_id, approve=[paused.pending[0].id])

    assert (result.unwrap(), shop.calls, sim.rejected) == ("Done.", [("refund", "A1")], [])
    assert after.workflow.digest == before.workflow.digest


def test_a_run_that_is_moved_to_another_model_does_not_stay_with_the_old_ones_fallback(tmp_path, shop):
    def on(model, *script):
        return scripted(agent(shop.tools, model=model, fallback=["sonnet"]), *script, store=tmp_path / "runs.db")

    paused = on("haiku", DOWN, DOWN, refunding())[0].run("Help.")
    result = on("opus", "Done.")[0].resume(paused.run_id, approve=[paused.pending[0].id], switch_model=True)
    assert answered(result) == [("agent", SONNET, HAIKU), ("agent", OPUS, None)]


def test_a_chat_goes_on_through_an_outage(shop):
    script = [ToolUse("lookup", {"order_id": "A1"}), "One.", "Two.", "Three."]
    router, sim = scripted(agent(shop.tools, model="opus"), *script, fallback=TO_SONNET)
    chat = router.thread("c1")
    turns = [chat.send("First.")]
    with sim.outage("opus"):
        turns.append(chat.send("Second."))
    turns.append(chat.send("Third."))

    assert [(each.unwrap(), answered(each)[0][1]) for each in turns] == [
        ("One.", OPUS),
        ("Two.", SONNET),
        ("Three.", OPUS),
    ]
    assert (len(sim.requests[-1].tool_results), sim.rejected) == (1, [])


def reviewed_refund(shop, *after, **review):
    steps = [agent(shop.tools, next="review"), Review("review", **review), *after]
    permissions = Permissions(allow=["refund"], hold=["refund"])
    return scripted(steps, refunding(), "Refunded.", ruling("upheld"), fallback=TO_SONNET, permissions=permissions)


def test_a_held_write_survives_and_the_review_is_marked(shop):
    router, sim = reviewed_refund(shop)
    with sim.outage("opus"):
        result = router.run("Help.")

    assert (result.unwrap(), shop.calls) == ("Refunded.", [("refund", "A1")])
    assert [(review.verdict, review.by_fallback) for review in result.reviews] == [("upheld", True)]
    assert router.get(result.run_id).reviews == result.reviews


@pytest.mark.parametrize(("down", "status"), [("opus", "voided"), ("haiku", "released")])
def test_an_edge_and_a_function_can_refuse_to_act_on_such_a_review(shop, down, status):
    def refuse(context):
        raise Reject(f"by a fallback: {context.reviews[-1].by_fallback}")

    router, sim = reviewed_refund(shop, Function("refuse", fn=refuse), next=Edge("refuse", when={"by_fallback": True}))
    with sim.outage(down):
        result = router.run("Help.")

    assert [proposal.status for proposal in result.proposals] == [status]
    assert getattr(result, "reason", None) == ("by a fallback: True" if down == "opus" else None)


def test_money_is_kept_back_for_the_dearest_model_that_may_review():
    def respond(request):
        return ruling("upheld") if request.schema else Reply("Draft.", output_tokens=request.max_tokens)

    sim = Simulator(respond=respond)
    steps = Prompt("draft", max_tokens=20_000, next="review"), Review("review", model="haiku", fallback=["opus"])
    with sim.outage("haiku"):
        result = Router(*steps, client=sim.async_client(), budget=Budget(usd=0.1)).run("Help.")
    assert (answered(result)[-1], sim.bill <= Decimal("0.1")) == (("review", OPUS, HAIKU), True)


def test_streamed_text_is_withdrawn_and_the_event_says_who_answered():
    broken = Fault.mid_stream("Half of what Opus had to say about it.")
    router, _ = scripted(agent(model="opus"), broken, broken, "Done.", fallback=TO_SONNET)
    events, screen = list(router.stream("Help.")), ""
    for event in events:
        screen = "" if isinstance(event, TextWithdrawn) else screen + (event.text if type(event) is TextDelta else "")

    assert (screen, sum(isinstance(event, TextWithdrawn) for event in events)) == ("Done.", 2)
    assert [(each.model, each.in_place_of) for each in events if isinstance(each, ModelReplied)] == [(SONNET, OPUS)]


def test_the_steps_span_says_who_answered():
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    client = Simulator(DOWN, DOWN, "Draft.", "Done.").async_client(open_telemetry={"tracer_provider": provider})
    Router(agent(model="opus", next="reply"), Prompt("reply"), client=client, fallback=TO_SONNET).run("Help.")
    spans = {span.name: span.attributes for span in exporter.get_finished_spans()}

    fell_back = spans["invoke_agent agent"]
    assert (fell_back["tierroute.fallback_models"], fell_back["tierroute.in_place_of"]) == ((SONNET,), (OPUS,))
    assert "tierroute.fallback_models" not in spans["invoke_agent reply"]


FLOW = """\
version: 1
fallback: {opus: [sonnet]}
steps:
  - {name: draft, kind: prompt, model: haiku, fallback: [%s], budget: {usd: 0.01}, next: review}
  - {name: review, kind: review}
"""


def command(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.output


def test_a_file_falls_back_and_runs_show_tells_of_it(tmp_path):
    (flow := tmp_path / "flow.yaml").write_text(FLOW % "")
    sim = Simulator("Draft.", DOWN, DOWN, ruling("upheld"))
    result = Router.from_file(flow, client=sim.async_client(), store=tmp_path / "runs.db").run("Help.")
    shown = command("runs", "show", result.run_id, "--store", tmp_path / "runs.db")

    for words in (f"{SONNET}, in place of {OPUS}, stopped", "upheld (by a fallback model)", f"{SONNET} (for {OPUS})"):
        assert words in shown


def test_a_fault_in_a_files_fallback_has_its_line(tmp_path):
    (flow := tmp_path / "flow.yaml").write_text(FLOW % "sonet")
    with pytest.raises(WorkflowError, match=r"flow.yaml:4: step 'draft': fallback: there is no model 'sonet'"):
        Router.from_file(flow)


def test_check_draws_fallback_models_and_notes_those_that_would_not_help(tmp_path):
    (flow := tmp_path / "flow.yaml").write_text(FLOW % "claude-opus-4-5")
    checked = json.loads(command("check", flow, "--json"))

    assert f"{OPUS} or else {SONNET}" in checked["mermaid"]
    assert [note.partition(", which ")[2][:21] for note in checked["notes"]] == [
        "is deprecated, and en",
        "is always passed over",
    ]


def test_check_notes_a_small_window_and_a_subagent_with_no_fallback(tmp_path):
    (tmp_path / "clerk.yaml").write_text("version: 1\nsteps: [{name: work, kind: prompt}]\n")
    (flow := tmp_path / "flow.yaml").write_text(
        "version: 1\nfallback: {sonnet: [claude-haiku-4-5]}\nsteps:\n"
        "  - name: agent\n    kind: loop\n    context_tokens: 400000\n"
        "    tools: [{subagent: clerk.yaml, name: clerk, description: Works a claim.}]\n"
    )
    window, subagent = json.loads(command("check", flow, "--json"))["notes"]
    assert "outgrows its window of 200,000 tokens" in window
    assert subagent.startswith(f"clerk/work has no fallback for {SONNET}, though its caller has")


def test_a_forecast_says_what_a_dearer_fallback_model_would_cost():
    def forecast_of(**step):
        return forecast(Router(Prompt("reply", **step)), ["Help."], encoding="cl100k_base_offline")

    with_both, on_opus = forecast_of(fallback=["haiku", "opus"]), forecast_of(model="opus")
    assert with_both.cost_usd == forecast_of().cost_usd
    [warning] = with_both.warnings
    assert warning.startswith(f"reply: while {OPUS} answers in place of {SONNET}, it costs $")
    assert float(warning.split("$")[1].split()[0]) == pytest.approx(float(on_opus.cost_usd), abs=1e-6)


CASES = [Case(id=f"c{number}", text=f"Help {number}.", expected={"output": "Done."}) for number in range(2)]


def test_a_comparison_never_lets_another_model_answer():
    sim = Simulator(respond=lambda _: "Done.")
    router = Router(agent(model="opus", fallback=["haiku"]), client=sim.async_client(), fallback={"haiku": ["sonnet"]})
    designs = {"loop": router, "loop@haiku": variant(router, {"agent.model": "haiku"})}
    with sim.outage("opus"), sim.outage("haiku"):
        compare(designs, CASES, max_usd=5)
    assert ({request.model for request in sim.requests}, sim.bill) == ({OPUS, HAIKU}, 0)


def test_an_open_breaker_changes_neither_a_comparison_nor_its_replay(tmp_path):
    sim = Simulator(respond=lambda _: "Done.")
    router = Router(agent(model="opus"), client=sim.async_client(), fallback=TO_SONNET)
    with sim.outage("opus"):
        assert [router.run("Help.").receipt[0].model for _ in range(3)][-1] == SONNET
    before, path = len(sim.requests), tmp_path / "recording.jsonl"
    compare({"loop": router}, CASES, max_usd=5, record=path)
    compare({"loop": router.with_options(retries=1)}, CASES, replay=path)  # Another design, so its trials run again.
    assert [request.model for request in sim.requests[before:]] == [OPUS, OPUS]


@pytest.mark.parametrize("own", [None, ["haiku"]])
def test_a_single_model_baseline_has_no_fallback_wherever_it_runs(own):
    router, sim = scripted(agent(fallback=own), "Never sent.", fallback=TO_SONNET)
    with sim.outage("opus"):
        assert variant(router, {"*.model": "opus"}).run("Help.").subtype == "error_api"
