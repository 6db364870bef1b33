"""Open runs across a deploy: a step with a new model, and a rollback past a tool."""

from dataclasses import replace

import pytest
from support import agent, refunding

from tierroute import Ask, InputError, Loop, MemoryStore, Permissions, Router, SqliteStore, WorkflowError, tool
from tierroute.schemas.edges import Edge
from tierroute.schemas.models import Prices
from tierroute.testing import Fault, Reply, Simulator, ToolUse

HAIKU, SONNET = "claude-haiku-5-5", "claude-sonnet-5-5"


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return SqliteStore(tmp_path / "runs.db") if request.param == "sqlite" else MemoryStore()


def deploy(sim, store, *steps, **options):
    return Router(*steps, client=sim.async_client(), store=store, **options)


def models(sim):
    return [request.model for request in sim.requests]


def test_an_open_run_goes_on_with_a_new_model_only_on_request(shop, store):
    sim = Simulator(refunding(), "Done.")
    [pending] = deploy(sim, store, agent(shop.tools, model=HAIKU)).run("Refund A1.", run_id="r").pending
    new = deploy(sim, store, Loop("agent", prompt="New.", tools=shop.tools, model=SONNET, effort="low"))
    with pytest.raises(WorkflowError, match=r"differs in its model.*switch_model=True"):
        new.resume("r", approve=[pending.id])

    result = new.resume("r", approve=[pending.id], switch_model=True)
    before, after = (request.body for request in sim.requests)
    assert (result.unwrap(), shop.calls, sim.rejected) == ("Done.", [("refund", "A1")], [])
    assert (after["system"], after["tools"], len(after["messages"])) == (before["system"], before["tools"], 3)
    assert after["output_config"] == {"effort": "low"}
    assert [line.model for line in result.receipt] == models(sim) == [HAIKU, SONNET]
    assert result.cost_usd == sim.bill
    assert new.get("r") == result


def test_a_paused_run_can_be_switched_before_it_is_answered_and_keeps_the_new_prices(shop, store):
    sim = Simulator(refunding(), "Done.")
    paused = deploy(sim, store, agent(shop.tools, model=HAIKU)).run("Refund A1.", run_id="r")
    new = deploy(sim, store, agent(shop.tools, model=SONNET))
    assert (new.resume("r", switch_model=True).pending, shop.calls, models(sim)) == (paused.pending, [], [HAIKU])

    row = new.workflow.models[SONNET]
    dearer = replace(row, prices=Prices(**{name: 2 * price for name, price in vars(row.prices).items()}))
    result = new.with_options(model_table=[dearer]).resume("r", approve=[paused.pending[0].id])
    assert (result.unwrap(), result.cost_usd, models(sim)) == ("Done.", sim.bill, [HAIKU, SONNET])


def test_a_run_whose_model_was_retired_halfway_is_finished_by_the_next(shop, store):
    sim, rules = (
        Simulator(refunding(), Fault.status(404, message=f"model: {HAIKU}"), "Done."),
        Permissions(allow=["refund"]),
    )
    failed = deploy(sim, store, agent(shop.tools, model=HAIKU), permissions=rules).run("Refund A1.", run_id="r")
    assert failed.cause == "model_not_found"
    new = deploy(sim, store, agent(shop.tools, model=SONNET), permissions=rules)
    assert (new.resume("r", switch_model=True).unwrap(), shop.calls) == ("Done.", [("refund", "A1")])


def test_the_first_call_to_the_new_model_is_not_bounded_by_the_old_ones_count(shop, store):
    def tokens_reserved(model, run_id):
        sim = Simulator(refunding(), "Done.")
        old = deploy(sim, store, agent(shop.tools, model=HAIKU))
        [pending] = old.run("Refund A1. " * 300, run_id=run_id).pending
        deploy(sim, store, agent(shop.tools, model=model)).resume(run_id, approve=[pending.id], switch_model=True)
        return [entry["input_tokens"] for entry in old.export(run_id)["journal"] if entry["kind"] == "call_reserved"]

    (_, measured), (in_bytes, switched) = tokens_reserved(HAIKU, "same"), tokens_reserved(SONNET, "switched")
    assert measured < in_bytes < switched


def test_a_subagents_step_is_switched_too(shop, store):
    sim = Simulator(ToolUse("clerk", {"task": "Refund A1."}), refunding(), "Refunded.", "Done.")

    def desk(model):
        clerk = Router(agent(shop.tools, model=model)).as_tool("clerk", "Makes refunds.")
        return deploy(sim, store, Loop("front", model=HAIKU, tools=[clerk]))

    [pending] = desk(HAIKU).run("Refund A1.", run_id="r").pending
    assert desk(SONNET).resume("r", approve=[pending.id], switch_model=True).unwrap() == "Done."
    assert (models(sim), sim.rejected) == ([HAIKU, HAIKU, SONNET, HAIKU], [])


def test_a_chat_goes_on_after_one_of_its_turns_was_switched(shop, store):
    def thought(*content):
        return Reply(*content, thinking="Let me see.")

    sim = Simulator(thought("Hello."), thought(refunding()), thought("Done."), thought("Bye."))
    chat = deploy(sim, store, agent(shop.tools, model=HAIKU)).thread("c")
    chat.send("Hi.")
    paused = chat.send("Refund A1.")
    new = deploy(sim, store, agent(shop.tools, model=SONNET))
    assert new.resume(paused.run_id, approve=[paused.pending[0].id], switch_model=True).unwrap() == "Done."
    assert (new.thread("c").send("Thanks.").unwrap(), sim.rejected) == ("Bye.", [])


def test_a_switch_excuses_no_other_change_and_changes_no_finished_run(shop, store):
    sim = Simulator(refunding(), "Done.")
    old = deploy(sim, store, agent(shop.tools, model=HAIKU))
    old.run("Refund A1.", run_id="open")
    old.run("Hello.", run_id="finished")
    stored, new = [old.export("open"), old.export("finished")], deploy(sim, store, agent([shop.refund], model=SONNET))
    with pytest.raises(WorkflowError, match=r"changed: the step 'agent' has lost its tool lookup\. "):
        new.resume("open", switch_model=True)
    with pytest.raises(InputError, match="switch_model takes True or False"):
        new.resume("open", switch_model="opus")
    assert new.resume("finished", switch_model=True).unwrap() == "Done."
    assert [old.export("open"), old.export("finished")] == stored


@tool(writes=True)
def voucher(order_id: str) -> str:
    """Give a voucher."""
    return "given"


def across_a_rollback(shop, store, second_reply):
    """A run that began before `voucher` was deployed, and entered its loop again while that was there."""
    sim = Simulator("Which order?", second_reply, "Done.")

    def desk(tools):
        ask = Ask("ask", question="Which order?", next="agent")
        return deploy(sim, store, agent(tools, next=[Edge("ask", max_visits=1)]), ask)

    desk(shop.tools).run("Refund me.", run_id="r")
    [pending] = desk([*shop.tools, voucher]).resume("r", reply="A1").pending
    assert all("voucher" not in [each["name"] for each in request.body["tools"]] for request in sim.requests)
    return desk(shop.tools).resume("r", approve=[pending.id])


def test_a_run_survives_a_rollback_past_a_tool_that_it_was_never_sent(shop, store):
    assert (across_a_rollback(shop, store, refunding()).unwrap(), shop.calls) == ("Done.", [("refund", "A1")])


def test_a_tool_that_was_called_unsent_must_stay(shop, store):
    with pytest.raises(WorkflowError, match="has lost its tool voucher"):
        across_a_rollback(shop, store, ToolUse("voucher", {"order_id": "A1"}))
