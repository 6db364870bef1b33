"""A step can turn thinking off, and stop at a text. Every reply here is simulated."""

import anthropic
import pytest
from support import ROUTE, Decision, agent, refunding, scripted

from tierroute import Budget, Classify, Prompt, Router, TextDelta, WorkflowError, variant
from tierroute.schemas.models import ALL_EFFORTS, built_in_models
from tierroute.testing import Fault, Reply, Simulator, ToolUse


@pytest.mark.parametrize(("model", "mode"), [("haiku", "disabled"), ("sonnet", "between_tools")])
def test_thinking_is_turned_off_in_the_way_that_each_model_takes(model, mode):
    thinking, _ = scripted(Classify("sort", model=model, output=Decision), ROUTE)
    router, sim = scripted(Classify("sort", model=model, output=Decision, thinking=False), ROUTE)
    result = router.run("It broke.")

    assert (result.output, sim.requests[0].body["thinking"]) == (ROUTE, {"type": mode})
    assert result.usage.output_tokens < thinking.run("It broke.").usage.output_tokens


def test_every_model_and_effort_is_either_refused_when_built_or_taken_by_the_api():
    taken = set()
    for model in built_in_models():
        for effort in (None, *(each for each in ALL_EFFORTS[2:4] if each in model.efforts)):
            try:
                router, sim = scripted(Prompt("reply", model=model.id, effort=effort, thinking=False), "Hello.")
            except WorkflowError as error:
                assert "always thinks" in str(error)  # noqa: PT017
                continue
            assert (router.run("Hi.").subtype, sim.rejected) == ("success", []), (model.id, effort)
            taken.add((model.id.removeprefix("claude-"), effort))
    assert {("haiku-5-5", "high"), ("sonnet-5-5", None), ("opus-4-8", "xhigh")} <= taken
    assert not {("haiku-5-5", "xhigh"), ("opus-5-5", None), ("sonnet-5-6", None)} & taken


def test_a_stand_in_turns_it_off_in_its_own_way_or_thinks():
    step = Prompt("reply", model="haiku", thinking=False, fallback=["opus", "sonnet"])
    router, sim = scripted(step, Fault.status(529), Fault.status(529), "Hello.", retries=0)

    assert (router.run("Hi.").output, sim.rejected) == ("Hello.", [])
    assert [each.body.get("thinking") for each in sim.requests] == [
        {"type": "disabled"},
        None,
        {"type": "between_tools"},
    ]


def test_a_run_can_switch_to_a_model_that_always_thinks(shop):
    router, sim = scripted(agent(shop.tools, model="haiku", thinking=False), refunding(), "Done.")
    paused = router.run("Refund A1.")
    changed = router.with_options(steps=[agent(shop.tools, model="opus")])
    result = changed.resume(paused.run_id, approve=[paused.pending[0].id], switch_model=True)
    assert (result.output, sim.rejected) == ("Done.", [])


def test_a_variant_can_set_thinking_and_one_on_a_model_that_always_thinks_does():
    router = variant(Router(Prompt("reply", model="haiku")), {"reply.thinking": "false"})
    models = ["sonnet", "opus"]
    assert [variant(router, {"*.model": each}).workflow.steps["reply"].thinking for each in models] == [False, True]


def test_a_reply_ends_at_the_first_stop_sequence_and_is_finished():
    router, _ = scripted(Prompt("reply", stop_sequences=["END", "\nUser:"]), "It left today.\nUser: Thanks. END")
    *events, result = router.stream("Where is it?")

    assert "".join(each.text for each in events if isinstance(each, TextDelta)) == result.output == "It left today."
    assert [each.stop_reason for each in events if each.type == "model_replied"] == ["stop_sequence"]


def test_a_stop_before_any_text_is_no_answer():
    router, sim = scripted(Prompt("reply", stop_sequences=["END"]), "END", "It left today. END")
    assert (router.run("Where is it?").output, sim.rejected) == ("It left today. ", [])


def test_no_tool_runs_after_a_stop_sequence(shop):
    call = ToolUse("lookup", {"order_id": "A1"})
    script = [Reply(call, "And END"), Reply("No need. END", call)]
    router, sim = scripted(agent(shop.tools, stop_sequences=["END"]), *script)
    assert (router.run("Where is it?").output, shop.calls, sim.rejected) == ("No need. ", [], [])


def test_tokens_are_counted_without_the_stop_sequences():
    router, sim = scripted(Prompt("reply", stop_sequences=["END"], budget=Budget(usd=0.06)), "Hello.")
    assert (router.run("word " * 8000).subtype, len(sim.counted), sim.rejected) == ("success", 1, [])


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"stop_sequences": "END"}, "stop_sequences: give a list, even of one"),
        ({"stop_sequences": ["\n"]}, "only white space"),
        ({"stop_sequences": ["}"], "output": Decision}, "would cut its JSON short"),
    ],
)
def test_bad_stop_sequences_are_refused_when_the_step_is_built(options, problem):
    with pytest.raises(WorkflowError, match=problem):
        Prompt("reply", **options)


def test_the_simulator_names_the_sequence_and_refuses_a_blank_one():
    request = {"model": "claude-haiku-5-5", "max_tokens": 99, "messages": [{"role": "user", "content": "Count."}]}
    create = Simulator("1, 2, 3, 4").client().messages.create
    message = create(**request, stop_sequences=["4", ", 3"])

    assert (message.content[-1].text, message.stop_reason, message.stop_sequence) == ("1, 2", "stop_sequence", ", 3")
    with pytest.raises(anthropic.BadRequestError, match="non-whitespace"):
        create(**request, stop_sequences=[" "])
