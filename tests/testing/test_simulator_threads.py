"""Conversations that the server holds."""

import anthropic
import pytest

from tierroute import wrap
from tierroute.testing import Simulator, ToolUse

ASK = {"model": "claude-sonnet-5-5", "max_tokens": 500, "messages": [{"role": "user", "content": "Hi"}]}


@anthropic.beta_tool
def look() -> str:
    """Look."""
    return "Found."


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_works_with_its_defaults_and_a_script_sees_the_whole_conversation(stream):
    sim = Simulator(ToolUse("look"), ToolUse("look"), "Done.")
    runner = wrap(sim.client()).beta.messages.tool_runner(**ASK, system="Help.", tools=[look], stream=stream)
    assert runner.until_done().content[-1].text == "Done."
    assert [(each.body["thread"]["type"], len(each.messages), each.system) for each in sim.requests] == [
        ("create", 1, "Help."),
        ("continue", 3, "Help."),
        ("continue", 5, "Help."),
    ]
    assert sim.rejected == []


def test_a_thread_that_it_does_not_hold_is_not_found():
    thread = {"type": "continue", "previous_message_id": "msg_other"}
    with pytest.raises(anthropic.NotFoundError, match="thread_not_found"):
        Simulator("Hello.").client().beta.messages.create(**ASK, thread=thread, betas=["message-threads"])
