"""What a new message does to a turn that still waits for someone."""

import asyncio
import time

import pytest
from support import agent, refunding, scripted

from tierroute import Answer, Call, Permissions, Prompt, Router, tool
from tierroute.testing import ToolUse

PAY = ToolUse("pay", {"order_id": "A1"})


def slow_payment(keys, **options):
    """A write whose first call times out."""

    @tool(writes=True, timeout=0.05, **options)
    async def pay(order_id: str, idempotency_key: str) -> str:
        """Pay."""
        keys.append(idempotency_key)
        await asyncio.sleep(10 if len(keys) == 1 else 0)
        return "paid"

    return pay


@pytest.mark.parametrize("held", [False, True])
def test_wait_no_withdraws_the_approval_and_reaches_the_model(shop, held):
    script = [refunding(), *(["I have refunded it."] if held else []), "Kept."]
    router, sim = scripted(agent(shop.tools), *script, permissions=Permissions(hold=["refund"] if held else []))
    chat = router.thread("c")
    paused = chat.send("Refund A1", message_id="m1")

    assert chat.send("Wait, no, keep it").output == "Kept."

    told = sim.requests[-1]
    assert told.text.endswith("Wait, no, keep it")
    assert told.text.count('"tool":"refund"') == 1
    assert "were not made" in told.text
    assert all(message["role"] == "user" for message in told.messages)
    for late in (router.resume(paused.run_id, approve=[paused.pending[0].id]), chat.send("Refund A1", message_id="m1")):
        assert (late.subtype, late.cause, late.writes) == ("error_rejected", "withdrawn", [])
        assert "refund did not run" in late.reason
        assert [proposal.status for proposal in late.proposals] == ["voided"] * held
    assert (shop.calls, sim.rejected, router.runs(subtype="paused")) == ([], [], [])
    assert [message.role for message in chat.messages] == ["user", "user", "assistant"]


def test_an_approval_of_a_subagents_call_is_withdrawn_too(shop):
    clerk = Router(agent(shop.tools)).as_tool("clerk", "Does the paperwork.")
    router, _ = scripted(agent([clerk]), ToolUse("clerk", {"task": "Refund"}), refunding(), "Kept.")
    paused = router.thread("c").send("Refund A1")
    router.thread("c").send("No")
    assert router.resume(paused.run_id, approve=[paused.pending[0].id]).cause == "withdrawn"
    assert shop.calls == []


@pytest.mark.parametrize("held", [False, True])
def test_an_approved_turn_goes_on_and_the_next_one_knows_the_result(shop, held):
    permissions = Permissions(hold=["refund"] if held else [])
    router, sim = scripted(agent(shop.tools), refunding(), "Refunded.", "Bye.", permissions=permissions)
    chat = router.thread("c")
    paused = chat.send("Refund A1")
    router.resume(paused.run_id, approve=[paused.pending[0].id])
    chat.send("Thanks")
    assert "refund 1" in str(sim.requests[-1].messages)
    assert [message.text for message in chat.messages] == ["Refund A1", "Refunded.", "Thanks", "Bye."]


def test_the_notice_of_a_held_call_is_no_answer(shop):
    step = Call("pay", tool=shop.refund, arguments={"order_id": "A1"})
    router, _ = scripted(step, permissions=Permissions(hold=["refund"], allow=["refund"]))
    router.thread("c").send("Refund")
    assert router.thread("c").messages[-1].text == "refund 1"


def test_an_approval_that_expired_does_not_revive_a_withdrawn_turn(shop):
    router, sim = scripted(agent(shop.tools), refunding(), "Kept.", permissions=Permissions(approval_seconds=0.01))
    paused = router.thread("c").send("Refund A1")
    time.sleep(0.02)
    router.thread("c").send("No")
    assert (router.resume(paused.run_id).cause, len(sim.requests)) == ("withdrawn", 2)


@pytest.mark.parametrize("happened", [True, False])
def test_a_write_in_doubt_is_not_repeated_by_later_turns_until_a_person_has_checked(happened):
    keys = []
    script = [PAY, PAY, "Unknown.", PAY, "Still unknown.", PAY, "Paid."]
    router, sim = scripted(agent([slow_payment(keys)]), *script, permissions=Permissions(allow=["pay"]))
    chat = router.thread("c")
    first = chat.send("Pay A1")

    assert [chat.send("Try again").writes for _ in range(2)] == [[], []]
    assert "Nobody knows yet" in sim.requests[-1].text
    assert router.get(first.run_id).pending == first.pending

    checked = router.resume(first.run_id, answers=[Answer(first.pending[0].id, happened=happened)])
    assert (checked.cause, [write.status for write in checked.writes]) == (
        "withdrawn",
        ["done" if happened else "failed"],
    )
    assert (len(keys), len(sim.requests)) == (1, 5)

    assert [write.status for write in chat.send("Pay it once more").writes] == ["done"]
    assert f'"took_effect":{str(happened).lower()}' in sim.requests[-1].text


def test_an_idempotent_write_with_no_outcome_keeps_its_key_until_it_has_one():
    keys = []
    step = agent([slow_payment(keys, idempotent=True)])
    router, _ = scripted(step, PAY, "Hello.", PAY, "Paid.", PAY, "Paid.", permissions=Permissions(allow=["pay"]))
    results = [router.thread("c").send(text) for text in ("Pay", "Hello?", "Pay", "Pay again")]
    assert [each.subtype for each in results] == ["error_tool", "success", "success", "success"]
    assert keys[0] == keys[1] != keys[2]


def test_closing_withdraws_what_waits(shop):
    router, _ = scripted([Call("pay", tool=shop.refund, arguments={"order_id": "A1"}, next="say"), Prompt("say")])
    paused = router.thread("c").send("Refund")
    router.thread("c").close()
    assert "the chat was closed" in router.resume(paused.run_id, approve=[paused.pending[0].id]).reason
    assert shop.calls == []
