"""A loop gives some of its turns to a stronger model. Every reply here is simulated."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import ROUTE, Decision, agent, refunding, scripted

from tierroute import (
    Ask,
    Budget,
    DataPolicy,
    Edge,
    Loop,
    Permissions,
    Router,
    TextDelta,
    TurnUpgraded,
    Upgrade,
    WorkflowError,
    tool,
)
from tierroute.testing import Fault, Reply, Simulator, ToolUse

HAIKU, SONNET, OPUS = "claude-haiku-5-5", "claude-sonnet-5-5", "claude-opus-5-5"
ALLOW = Permissions(allow=["refund"])


def looking(order_id="A1"):
    return ToolUse("lookup", {"order_id": order_id})


def desk(shop, *script, upgrade=None, step=None, **options):
    loop = agent(shop.tools, model="haiku", upgrade=upgrade or Upgrade("sonnet"), **(step or {}))
    return scripted(loop, *script, **{"permissions": ALLOW, **options})


def asked(sim):
    assert sim.rejected == []
    return [request.model for request in sim.requests]


def reasons(router, result):
    return [entry["why"] for entry in router.export(result.run_id)["journal"] if entry["kind"] == "turn_discarded"]


def unmarked(messages):
    return [[{k: v for k, v in block.items() if k != "cache_control"} for block in m["content"]] for m in messages]


def test_a_write_is_discarded_unrun_and_the_stronger_model_takes_the_turn(shop):
    router, sim = desk(shop, looking(), Reply("A wrong idea.", refunding("A9"), looking("A7")), refunding(), "Done.")
    result = router.run("Refund A1.")

    assert (result.output, result.turns) == ("Done.", 2)
    assert asked(sim) == [HAIKU, HAIKU, SONNET, HAIKU]
    assert shop.calls == [("lookup", "A1"), ("refund", "A1")]
    _, discarded, retaken, last = sim.requests
    assert retaken.body == discarded.body | {"model": SONNET}
    assert "A wrong idea" not in str(last.body)
    assert "A9" not in str(last.body)


def test_the_discarded_turn_is_on_the_receipt(shop):
    router, sim = desk(shop, refunding("A9"), refunding(), "Done.")
    result = router.run("Refund A1.")
    cheap, strong = result.receipt

    assert result.cost_usd == sim.bill
    assert (cheap.model, cheap.calls, cheap.discarded_calls) == (HAIKU, 2, 1)
    assert 0 < cheap.discarded_usd < cheap.cost_usd
    assert (strong.model, strong.calls, strong.discarded_calls, strong.in_place_of) == (SONNET, 1, 0, None)


def test_each_model_has_its_own_effort_and_only_the_loops_own_stops_thinking(shop):
    upgrade, step = Upgrade("sonnet", effort="high"), {"effort": "low", "thinking": False}
    router, sim = desk(shop, refunding(), refunding(), "Done.", upgrade=upgrade, step=step)
    router.run("Refund A1.").unwrap()

    sent = [(request.body["output_config"]["effort"], "thinking" in request.body) for request in sim.requests]
    assert sent == [("low", True), ("high", False), ("low", True)]


def test_the_same_model_can_take_the_turn_with_more_effort(shop):
    upgrade = Upgrade("haiku", effort="max")
    router, sim = desk(shop, refunding("A9"), refunding(), "Done.", upgrade=upgrade, step={"effort": "low"})
    router.run("Refund A1.").unwrap()

    assert [request.body["output_config"]["effort"] for request in sim.requests] == ["low", "max", "low"]
    assert shop.calls == [("refund", "A1")]


def test_an_upgrade_to_the_very_same_request_does_nothing(shop):
    router, sim = desk(shop, refunding(), "Done.", upgrade=Upgrade(HAIKU))
    assert (router.run("Refund A1.").output, asked(sim)) == ("Done.", [HAIKU, HAIKU])


def test_a_subagent_that_can_write_counts_as_a_write(shop):
    clerk = Router(Loop("work", model="opus", tools=shop.tools)).as_tool("clerk", "Works a claim.")
    loop = agent([clerk], model="haiku", upgrade=Upgrade("sonnet", on="write"))
    router, sim = scripted(loop, ToolUse("clerk", {"task": "Refund A1."}), "No need.")
    assert (router.run("Refund A1.").output, asked(sim)) == ("No need.", [HAIKU, SONNET])


@pytest.mark.parametrize(
    "bad",
    [
        "Not JSON.",
        {"action": "dance", "reason": "none"},
        Reply(),
        Reply(ROUTE, stop_reason="schema_enforcement_failed"),
        ToolUse("no_such_tool"),
        ToolUse("lookup", {"order": 7}),
    ],
    ids=repr,
)
def test_invalid_output_goes_to_the_stronger_model_with_no_repair(shop, bad):
    router, sim = desk(shop, bad, ROUTE, step={"output": Decision, "max_repairs": 0})
    result = router.run("It broke.")

    assert (result.output, asked(sim), reasons(router, result)) == (ROUTE, [HAIKU, SONNET], ["invalid"])
    assert len(sim.requests[1].messages) == 1


def test_a_valid_answer_is_validated_no_more_often_than_without_an_upgrade(shop):
    seen = []

    class Counted(Decision):
        def model_post_init(self, _):
            seen.append(self)

    scripted(agent(output=Counted), ROUTE)[0].run("It broke.").unwrap()
    without = len(seen)
    desk(shop, ROUTE, step={"output": Counted})[0].run("It broke.").unwrap()
    assert len(seen) == 2 * without


def test_the_stronger_model_keeps_the_turn_through_its_own_repairs_and_cut_offs(shop):
    script = ["Not JSON.", "Nor this.", Reply(ROUTE, output_tokens=5000), looking(), ROUTE]
    router, sim = desk(shop, *script, step={"output": Decision})
    assert (router.run("It broke.").output, asked(sim)) == (ROUTE, [HAIKU, SONNET, SONNET, SONNET, HAIKU])


def test_what_is_not_listed_stays_with_the_loops_own_model(shop):
    script = [refunding(), looking(), looking(), looking(), "Not JSON.", ROUTE]
    router, sim = desk(shop, refunding(), *script, upgrade=Upgrade("sonnet", on="write"), step={"output": Decision})
    assert (router.run("It broke.").output, asked(sim)) == (ROUTE, [HAIKU, SONNET, *[HAIKU] * 5])


@pytest.mark.parametrize("orders", [["A1", "A1", "A1"], ["B1", "B2", "B3"]], ids=["repeats", "fails"])
def test_a_model_that_is_stuck_is_relieved(shop, orders):
    router, sim = desk(shop, *map(looking, orders), looking("A2"), looking("A3"), "Found it.")
    result = router.run("Where is it?")

    assert (result.output, reasons(router, result)) == ("Found it.", ["stuck"])
    assert asked(sim) == [HAIKU, HAIKU, HAIKU, SONNET, HAIKU, HAIKU]
    assert [order for _, order in shop.calls] == [*orders[:2], "A2", "A3"]


def test_asking_again_for_a_result_that_changes_is_not_being_stuck():
    states = iter(["queued", "packed", "sent", "delivered"])
    status = tool(writes=False, name="status", description="The parcel's state.")(lambda: next(states))
    router, sim = scripted(agent([status], model="haiku", upgrade=Upgrade("sonnet")), *[ToolUse("status")] * 4, "Here.")
    assert (router.run("Where is it?").output, set(asked(sim))) == ("Here.", {HAIKU})


def test_a_refusal_is_put_to_no_other_model(shop):
    router, sim = desk(shop, Reply(stop_reason="refusal"), upgrade=Upgrade("sonnet", on=["answer", "invalid"]))
    assert (router.run("Hm.").subtype, asked(sim)) == ("error_refusal", [HAIKU])


@pytest.mark.parametrize(("stay", "later"), [(False, HAIKU), (True, SONNET)])
def test_with_stay_the_stronger_model_keeps_the_loop_even_when_the_run_comes_back(shop, stay, later):
    loop = agent(shop.tools, model="haiku", upgrade=Upgrade("sonnet", stay=stay), next=[Edge("ask", max_visits=1)])
    steps = [loop, Ask("ask", question="Anything else?", next="agent")]
    router, sim = scripted(steps, refunding(), refunding(), "Done.", looking(), "Bye.", permissions=ALLOW)
    result = router.resume(router.run("Refund A1.").run_id, reply="Where is it?")
    assert (result.output, asked(sim)) == ("Bye.", [HAIKU, SONNET, later, later, later])


def test_a_stream_never_shows_a_discarded_turn(shop):
    script = [Reply("Refunding A9.", refunding("A9")), refunding(), "It is all done."]
    router, _ = desk(shop, *script)
    events = list(router.stream("Refund A1."))

    assert [event.text for event in events if isinstance(event, TextDelta)] == ["It is all done."]
    assert [event.type for event in events[1:5]] == ["model_replied", "turn_upgraded", "model_replied", "tool_started"]
    assert events[2] == TurnUpgraded(step="agent", why="write", from_model=HAIKU, to_model=SONNET)


def test_an_upgraded_answer_is_streamed_as_it_is_written(shop):
    answer = "The answer of the stronger model. " * 20
    router, _ = desk(shop, "A first try.", answer, upgrade=Upgrade("sonnet", on="answer"))
    *events, result = router.stream("Hello?")
    texts = [event.text for event in events if isinstance(event, TextDelta)]

    assert "".join(texts) == result.output == answer
    assert (len(texts) > 1, "text_withdrawn" in [event.type for event in events]) == (True, False)


def test_a_person_is_asked_only_about_the_stronger_models_call(shop):
    router, sim = desk(shop, refunding("A9"), refunding(), "Done.", permissions=None)
    paused = router.run("Refund A1.")
    assert [item.call.arguments["order_id"] for item in paused.pending] == ["A1"]

    assert router.resume(paused.run_id, approve=[paused.pending[0].id]).output == "Done."
    assert (asked(sim), shop.calls) == ([HAIKU, SONNET, HAIKU], [("refund", "A1")])


@pytest.mark.parametrize(("upgrade", "taker"), [(Upgrade("opus"), OPUS), (None, HAIKU)])
def test_a_discarded_turn_stays_discarded_when_the_upgrade_is_changed_before_a_resume(shop, upgrade, taker):
    gone = Fault.status(404, message="model: gone")
    router, sim = desk(shop, refunding("A9"), gone, refunding(), "Done.")
    failed = router.run("Refund A1.")
    changed = router.with_options(steps=[agent(shop.tools, model="haiku", upgrade=upgrade)])

    assert changed.resume(failed.run_id).output == "Done."
    assert (asked(sim), shop.calls) == ([HAIKU, SONNET, taker, HAIKU], [("refund", "A1")])


def test_an_upgrade_that_is_added_before_a_resume_discards_no_turn_that_was_kept(shop):
    router, sim = scripted(agent(shop.tools, model="haiku"), refunding(), "Done.")
    paused = router.run("Refund A1.")
    changed = router.with_options(steps=[agent(shop.tools, model="haiku", upgrade=Upgrade("sonnet"))])
    assert (changed.resume(paused.run_id, approve=[paused.pending[0].id]).output, asked(sim)) == ("Done.", [HAIKU] * 2)


def test_a_budget_too_small_for_the_stronger_model_stops_the_run_and_the_write_is_not_made(shop):
    router, sim = desk(shop, refunding("A9"), refunding(), "Done.", budget=Budget(usd=0.005))
    failed = router.run("Refund A1.")
    assert (failed.subtype, asked(sim), shop.calls) == ("error_max_budget_usd", [HAIKU], [])

    assert router.resume(failed.run_id, budget=Budget(usd=1)).output == "Done."
    assert (asked(sim), shop.calls) == ([HAIKU, SONNET, HAIKU], [("refund", "A1")])


def test_a_discarded_turn_uses_up_no_turn_and_none_is_bought_when_no_turn_is_left(shop):
    script = [refunding("A9"), refunding(), refunding("A8"), refunding("A2"), "Done."]
    router, sim = desk(shop, *script, budget=Budget(turns=1))
    failed = router.run("Refund A1 and A2.")
    assert (failed.subtype, asked(sim)) == ("error_max_turns", [HAIKU, SONNET, HAIKU])

    assert router.resume(failed.run_id, budget=Budget(turns=2)).output == "Done."
    assert shop.calls == [("refund", "A1"), ("refund", "A2")]


def test_an_outage_of_the_stronger_model_never_hands_the_turn_back(shop):
    script = [refunding("A9"), Fault.status(529), refunding(), "Done."]
    upgrade = Upgrade("sonnet", effort="max")
    router, sim = desk(shop, *script, upgrade=upgrade, fallback={"sonnet": ["haiku", "opus"]}, retries=0)
    result = router.run("Refund A1.")

    assert asked(sim) == [HAIKU, SONNET, OPUS, HAIKU]
    assert sim.requests[2].body["output_config"] == {"effort": "max"}
    assert (result.receipt[-1].model, result.receipt[-1].in_place_of) == (OPUS, SONNET)


def test_the_stronger_model_is_not_asked_twice_when_it_has_stood_in(shop):
    router, sim = desk(shop, Fault.status(529), refunding(), "Done.", fallback={"haiku": ["sonnet"]}, retries=0)
    result = router.run("Refund A1.")
    assert (result.output, asked(sim)[:2], reasons(router, result)) == ("Done.", [HAIKU, SONNET], [])


def test_a_chat_goes_on_with_the_turns_that_were_kept(shop):
    router, sim = desk(
        shop, refunding("A9"), refunding(), "Done.", "You are welcome.", upgrade=Upgrade("sonnet", stay=True)
    )
    chat = router.thread("c1")
    chat.send("Refund A1.").unwrap()
    chat.send("Thanks.").unwrap()

    assert asked(sim) == [HAIKU, SONNET, SONNET, HAIKU]
    assert unmarked(sim.requests[3].messages[:3]) == unmarked(sim.requests[2].messages)
    assert "A9" not in str(sim.requests[3].body)


def test_it_holds_in_message_batches(shop):
    router, sim = desk(shop, refunding("A9"), refunding(), "Done.")
    [result] = router.map(["Refund A1."], batch_id="night", batch_api=True, poll_seconds=1e-4)

    assert (result.output, result.cost_usd, shop.calls) == ("Done.", sim.bill, [("refund", "A1")])
    assert [(line.model, line.calls, line.discarded_calls) for line in result.receipt] == [
        (HAIKU, 2, 1),
        (SONNET, 1, 0),
    ]


def test_the_stronger_model_keeps_its_turn_across_a_compaction_which_sees_no_discarded_turn(shop):
    too_long = Fault.status(400, message="prompt is too long: 1000001 tokens > 1000000 maximum")
    router, sim = desk(shop, looking(), refunding("A9"), too_long, "A1 was looked up.", refunding(), "Done.")

    assert router.run("Refund A1.").output == "Done."
    assert asked(sim) == [HAIKU, HAIKU, SONNET, HAIKU, SONNET, HAIKU]
    assert "<workflow:transcript>" in sim.requests[3].text
    assert "A9" not in str([request.body for request in sim.requests])


def test_the_stronger_model_finds_its_cache_after_many_turns_of_the_other(shop):
    lookups = [looking(f"A{number}") for number in range(15)]
    router, _ = desk(shop, refunding(), refunding(), *lookups, refunding("A2"), refunding("A2"), "Done.")
    strong = router.run("Refund A1 and A2. " * 400).receipt[1]
    assert strong.usage.cache_read_input_tokens > 1500


def test_the_steps_span_says_why_each_turn_was_upgraded(shop):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    client = Simulator(refunding(), refunding(), Reply(), "Done.").async_client(
        open_telemetry={"tracer_provider": provider}
    )
    Router(agent(shop.tools, model="haiku", upgrade=Upgrade("sonnet")), client=client, permissions=ALLOW).run("Refund.")

    [span] = [span for span in exporter.get_finished_spans() if span.name == "invoke_agent agent"]
    assert span.attributes["tierroute.upgrades"] == ("write", "invalid")
    assert span.attributes["tierroute.upgrade_model"] == SONNET


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda: Upgrade("sonnet", on=["writes"]), "on: there is no 'writes'; did you mean 'write'"),
        (lambda: Upgrade("sonnet", on=[]), "on: list at least one of write, answer"),
        (lambda: agent(upgrade="sonnet"), r"upgrade: expected an Upgrade, such as Upgrade\('sonnet'\)"),
        (lambda: Router(agent(upgrade=Upgrade("sonet"))), "model 'sonet' has no price"),
        (lambda: Router(agent(upgrade=Upgrade("claude-haiku-4-5", effort="low"))), "upgrade: effort: .* rejects 'low'"),
        (
            lambda: Router(agent(upgrade=Upgrade("opus")), data_policy=DataPolicy(models=["sonnet"])),
            f"upgrade: the data policy allows {SONNET}, and not {OPUS}",
        ),
    ],
)
def test_a_bad_upgrade_is_refused_when_it_is_built(build, problem):
    with pytest.raises(WorkflowError, match=problem):
        build()
