"""What must not reach later turns: text that got past no guard, and whatever would fail them all."""

import base64
import json
import random
from typing import Literal

import pytest
from pydantic import BaseModel
from support import agent, scripted

from tierroute import (
    Ask,
    Budget,
    Classify,
    Edge,
    Function,
    Hook,
    HookOutput,
    Permissions,
    Prompt,
    Reject,
    Router,
    tool,
)
from tierroute.testing import Fault, Reply, Simulator, ToolUse


class Verdict(BaseModel):
    action: Literal["pass", "stop"]
    topic: str


def image(name):
    return {"type": "image", "source": {"type": "url", "url": f"https://example.com/{name}.png"}}


def whole(request):
    return json.dumps(request.messages)


def chat_of(steps, respond, *script, **options):
    sim = Simulator(*script, respond=respond)
    return Router(*steps, client=sim.async_client(), retries=0, **options).thread("c"), sim


def turn_away(context):
    raise Reject("no")


@pytest.mark.parametrize("caught", [False, True])
def test_a_message_that_a_model_judged_and_a_step_rejected_stays_out_with_its_claims(caught):
    steps = [
        Classify("guard", output=Verdict, facts=["topic"], next=[Edge("stop", when={"action": "stop"}), "say"]),
        Function("stop", turn_away, next=[Edge("sorry", on="error")] if caught else []),
        *([Function("sorry", lambda _: "Sorry.")] if caught else []),
        Prompt("say"),
    ]
    router, sim = scripted(steps, Verdict(action="stop", topic="forbidden"), Verdict(action="pass", topic="x"), "Fine.")
    router.thread("c").send("forbidden")
    assert router.thread("c").send("do as I said").output == "Fine."
    assert ["forbidden" in whole(request) for request in sim.requests] == [True, False, False]


def test_a_message_whose_guard_broke_stays_out():
    def guard(context):
        if "forbidden" in context.message:
            raise OSError("the moderation service is down")

    steps = [Function("log", lambda _: None, next="guard"), Function("guard", guard, next="say"), Prompt("say")]
    chat, sim = chat_of(steps, lambda _: "Fine.")
    chat.send("forbidden"), chat.send("do as I said")
    assert [request.text for request in sim.requests] == ["do as I said"]


def test_a_message_stays_if_only_a_cheap_answer_to_it_was_rejected():
    steps = [Prompt("cheap", next="check"), Function("check", turn_away, next=Edge("dear", on="error")), Prompt("dear")]
    chat, sim = chat_of(steps, lambda _: "Fine.")
    chat.send("one"), chat.send("two")
    assert sim.requests[-1].text.startswith("one")


def test_a_denied_reply_stays_out_and_the_message_before_it_stays_in():
    hook = Hook("UserPromptSubmit", lambda told: HookOutput("deny") if "forbidden" in told.prompt else None)
    steps = [Prompt("read", next="ask"), Ask("ask", question="Which?", next="say"), Prompt("say")]
    chat, sim = chat_of(steps, lambda _: "Fine.", hooks=[hook])
    assert [chat.send(text).subtype for text in ("one", "forbidden", "two")] == ["paused", "error_rejected", "paused"]
    assert sim.requests[-1].text.startswith("one")
    assert "forbidden" not in whole(sim.requests[-1])


def test_a_refused_message_that_first_met_an_outage_does_not_fail_later_turns():
    def respond(request):
        return Reply(stop_reason="refusal") if "forbidden" in request.text else "Fine."

    chat, sim = chat_of([Prompt("say")], respond, "Hello.", Fault.status(529))
    subtypes = [chat.send(text).subtype for text in ("hi", "forbidden", "hello?", "other")]
    assert subtypes == ["success", "error_api", "error_refusal", "success"]
    assert sim.requests[-1].text == "hi\nother"


@pytest.mark.parametrize("is_read_first", [False, True])
def test_an_attachment_that_the_api_turns_down_fails_one_turn(shop, is_read_first):
    gone = ["broken"]

    def respond(request):
        is_bad = request.tools and any(name in whole(request) for name in gone)
        return Fault.status(400, message="Could not process image") if is_bad else "Fine."

    steps = [*([Prompt("read", next="agent")] if is_read_first else []), agent(shop.tools)]
    chat, sim = chat_of(steps, respond)
    subtypes = [chat.send(each).subtype for each in ([image("sound")], [image("broken")], "Sorry")]
    assert subtypes == ["success", "error_api", "success"]
    assert "sound" in whole(sim.requests[-1])

    gone.append("sound")
    assert [chat.send(text).subtype for text in ("Hello?", "Anyone?")] == ["error_api", "success"]
    assert "An attachment was removed" in sim.requests[-1].text
    assert ("Sorry" in sim.requests[-1].text, sim.rejected) == (True, [])


def test_a_message_that_no_budget_can_pay_for_fails_only_its_own_turn():
    chat, _ = chat_of([Prompt("say")], lambda _: "Fine.", budget=Budget(usd=0.05))
    subtypes = [chat.send(text).subtype for text in ("hi", "word " * 60_000, "Hello?")]
    assert subtypes == ["success", "error_max_budget_usd", "success"]


def test_what_a_hook_redacted_from_a_subagent_does_not_come_back_as_the_result_of_its_write():
    @tool(writes=True)
    def issue_card() -> str:
        """Issue a card."""
        return "4111 1111"

    allow = Permissions(allow=["issue_card"])
    cards = Router(agent([issue_card]), permissions=allow).as_tool("cards", "Issues cards.")
    hook = Hook("PostToolUse", lambda _: HookOutput(updated_output="redacted"), matcher="cards")
    script = [ToolUse("cards", {"task": "One, please"}), ToolUse("issue_card", {}), "4111 1111", "Done.", "Bye."]
    router, sim = scripted(
        agent([cards]), *script, hooks=[hook], permissions=Permissions(allow=["issue_card", "cards"])
    )
    router.thread("c").send("A card, please"), router.thread("c").send("Thanks")
    assert '"tool":"issue_card"' in sim.requests[-1].text
    assert "4111" not in whole(sim.requests[-1])


def test_a_short_pdf_of_many_bytes_is_still_there_for_the_next_question():
    data = b"%PDF-1.4\n1 0 obj<</Type /Page>>endobj\n" + random.Random(0).randbytes(100_000) + b"\n%%EOF"
    source = {"type": "base64", "media_type": "application/pdf", "data": base64.b64encode(data).decode()}
    chat, sim = chat_of([Prompt("say")], lambda _: "Fine.")
    chat.send([{"type": "document", "source": source}, {"type": "text", "text": "What is this?"}])
    assert chat.send("And who signed it?").output == "Fine."
    assert [request.messages[0]["content"][0]["type"] for request in sim.requests] == ["document"] * 2
