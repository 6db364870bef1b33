"""What an upgrade would save on recorded conversations, if every model said just what the recorded one did.

    python tests/helpers/upgrade_study.py tau2_airline_sonnet45.jsonl tau2_airline_policy.md

The bills are simulated. They say nothing of how well any model would have handled these conversations.
"""

import argparse
import asyncio
import json
from pathlib import Path

from airline import Backend, airline_tools, as_reply, calls_in, said_by

from tierroute import Budget, Loop, Permissions, Router, Upgrade
from tierroute.testing import Simulator

DESIGNS = {
    "Sonnet alone": {"model": "sonnet"},
    "Haiku alone": {"model": "haiku"},
    "on write, invalid, stuck": {"model": "haiku", "upgrade": Upgrade("sonnet")},
    "on those and answer": {"model": "haiku", "upgrade": Upgrade("sonnet", on=["write", "invalid", "stuck", "answer"])},
}


async def play(conversations, policy, tools, options, *, shares_cache):
    """The receipt lines of all the conversations, each played as a chat."""
    lines, turns, sim = [], [], None

    def respond(request):
        """A discarded turn is in no history, so the stronger model is served the same reply."""
        return as_reply(turns[len(said_by("assistant", request.messages))])

    for conversation in conversations:
        sim = sim if sim and shares_cache else Simulator(respond=respond)
        _, *messages = conversation["messages"]  # A chat begins with its user, so the greeting is left out.
        turns[:], backend = said_by("assistant", messages), Backend(messages)
        chat = Router(
            Loop("agent", prompt=policy, tools=tools, budget=Budget(usd=2, turns=50), **options),
            client=sim.async_client(),
            permissions=Permissions(allow=[each.name for each in tools if each.writes]),
        ).thread("chat")
        for message in said_by("user", messages)[:-1]:  # The customer's last words were never answered.
            result = await chat.asend(message["content"], deps=backend)
            result.unwrap()
            lines += result.receipt
        assert backend.calls == [(call["name"], call["arguments"]) for call in calls_in(messages)]
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("recordings", type=Path)
    parser.add_argument("policy", type=Path)
    parser.add_argument("--conversations", type=int, help="play only the first so many")
    arguments = parser.parse_args()
    conversations = [json.loads(line) for line in arguments.recordings.read_text("utf-8").split("\n") if line]
    policy, tools = arguments.policy.read_text("utf-8"), airline_tools(conversations)
    played = conversations[: arguments.conversations]

    print(f"Simulated bills for {len(played)} conversations. The quality of each design is unknown.")
    for cache, shares_cache in {"the prompt stays cached": True, "each conversation starts cold": False}.items():
        print(f"\nIf {cache}:")
        baseline = None
        for name, options in DESIGNS.items():
            lines = asyncio.run(play(played, policy, tools, options, shares_cache=shares_cache))
            usd, discarded = sum(line.cost_usd for line in lines), sum(line.discarded_calls for line in lines)
            baseline = baseline or usd
            turns = sum(line.calls for line in lines) - discarded
            print(f"  {name:<26} ${usd:.3f}  saves {1 - usd / baseline:6.1%}  {discarded} of {turns} turns upgraded")


if __name__ == "__main__":
    main()
