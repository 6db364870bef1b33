"""A chat that grows long is compacted, and never comes to a dead end."""

import pytest
from support import agent

from tierroute import Budget, CompactBoundary, Edge, Function, Permissions, Prompt, Quota, Router, tool
from tierroute.testing import Fault, Reply, Simulator, ToolUse

PAGE = "word " * 200


def is_for_summary(request):
    return "your summary will stand in" in request.system


def chatting(step, summary="They spoke of words.", answer=lambda _: Reply(PAGE, output_tokens=400), **options):
    sim = Simulator(respond=lambda request: summary if is_for_summary(request) else answer(request))
    steps = step if isinstance(step, list) else [step]
    return Router(*steps, client=sim.async_client(), retries=0, **options), sim


@pytest.mark.parametrize("has_tools", [False, True])
def test_older_turns_become_a_summary_that_the_turn_pays_for(shop, has_tools):
    step = agent(shop.tools, model="claude-sonnet-5-6") if has_tools else Prompt("agent")
    router, sim = chatting(step, quotas=[Quota("all", usd=10)])
    chat = router.thread("c", history_tokens=4000)

    turns = [
        list(chat.stream(f"message {number}.", facts={"tier": "gold"} if number == 0 else {})) for number in range(30)
    ]

    results = [turn[-1] for turn in turns]
    boundaries = [event for turn in turns for event in turn if isinstance(event, CompactBoundary)]
    assert ({each.subtype for each in results}, sim.rejected) == ({"success"}, [])
    assert 2 <= len(boundaries) == sum(map(is_for_summary, sim.requests)) <= 10
    assert all(each.tokens_after < 1500 < 4000 < each.tokens_before for each in boundaries)
    assert sum(each.cost_usd for each in results) == sim.bill
    last = sim.requests[-1].text
    assert [part in last for part in ("They spoke of words.", "message 28.", "gold", "message 0.")] == [1, 1, 1, 0]
    assert "They spoke of words." in [each for each in sim.requests if is_for_summary(each)][-1].text
    assert len(chat.messages) == 60


def test_the_summary_is_not_taken_from_the_first_steps_budget():
    router, sim = chatting([Function("first", lambda _: None, next="say"), Prompt("say")])
    assert {router.thread("c", history_tokens=1000).send("Hi").subtype for _ in range(5)} == {"success"}

    router, sim = chatting(
        Prompt("say", budget=Budget(tokens=4000), max_tokens=500), summary=Reply("s", output_tokens=4000)
    )
    assert {router.thread("c", history_tokens=1000).send("Hi").subtype for _ in range(5)} == {"success"}
    assert any(map(is_for_summary, sim.requests))


def test_a_history_that_has_outgrown_a_budget_fails_one_turn():
    router, _ = chatting(Prompt("say", budget=Budget(tokens=4000), max_tokens=500))
    subtypes = [router.thread("c").send(PAGE).subtype for _ in range(20)]
    failed = [number for number, subtype in enumerate(subtypes) if subtype != "success"]
    assert failed
    assert all(number + 1 not in failed for number in failed)


def test_an_outage_of_the_summary_loses_no_history():
    router, sim = chatting(Prompt("say"), summary=Fault.status(529))
    assert {router.thread("c", history_tokens=1000).send(f"message {n}.").subtype for n in range(8)} == {"success"}
    assert "message 0." in sim.requests[-1].text


def test_turns_that_can_never_be_summarized_are_cut_and_the_model_is_told():
    router, sim = chatting(Prompt("say"), summary=Reply(stop_reason="refusal"))
    assert {router.thread("c", history_tokens=1000).send(f"message {n}.").subtype for n in range(20)} == {"success"}
    assert sim.requests[-1].text.count("earlier turns were cut") == 1
    assert len(str(sim.requests[-1].messages)) < 8000


def test_a_loop_that_compacts_within_a_turn_keeps_the_chats_summary_and_the_chat_goes_on():
    @tool(writes=False)
    def read(page: int) -> str:
        """Read a page."""
        return f"{page} " + "text " * 1500

    script = iter([PAGE] * 8 + [ToolUse("read", {"page": number}) for number in range(5)] + ["Read.", "Bye."])
    router, sim = chatting(agent([read], context_tokens=6000), answer=lambda _: next(script))
    results = [router.thread("c").send("Go on") for _ in range(10)]
    assert ([each.output for each in results[-2:]], sim.rejected) == (["Read.", "Bye."], [])
    assert all("They spoke of words." in each.text for each in [*filter(is_for_summary, sim.requests)][1:])


def test_the_facts_block_stays_short_while_edges_keep_every_value():
    @tool(writes=True, facts=["number"])
    def count(number: int) -> dict[str, int]:
        """Count."""
        return {"number": number}

    script = iter(item for number in range(60) for item in (ToolUse("count", {"number": number}), "ok"))
    steps = [agent([count], next=[Edge("done", when={"facts.number": 59})]), Function("done", lambda _: "all")]
    router, _ = chatting(steps, answer=lambda _: next(script), permissions=Permissions(allow=["count"]))
    *_, last = (router.thread("c").send("Next", facts={} if number else {"tier": "gold"}) for number in range(60))
    assert (last.output, last.facts, len(last.facts_block)) == ("all", {"tier": "gold", "number": 59}, 52)
