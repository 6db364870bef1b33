"""Fifty support conversations by Claude Sonnet 4.5, from τ²-Bench, replayed through `Loop` and `Ask`, and as chats."""

import asyncio
from collections import Counter, deque

import pytest
from airline import Backend, airline_tools, as_reply, calls_in, said_by

from tierroute import Ask, Budget, Edge, Loop, Permissions, Ref, Router
from tierroute.testing import Simulator


class Stage:
    """One simulator, and so one cache, that plays conversation after conversation."""

    def __init__(self):
        self.replies = deque()
        self.sim = Simulator(respond=lambda _: self.replies.popleft())


async def replay(messages, policy, tools, stage):
    greeting, *rest = messages
    # The customer's last words end the conversation, and were never answered.
    opening, *replies, _ = (message["content"] for message in said_by("user", rest))
    turns = said_by("assistant", rest)
    sim, backend = stage.sim, Backend(rest)
    stage.replies.extend(map(as_reply, turns))
    requests_before, bill_before = len(sim.requests), sim.bill
    desk = Router(
        Loop("agent", prompt=policy, tools=tools, budget=Budget(usd=2, turns=50), next="ask"),
        Ask("ask", question=Ref("agent"), next=[Edge("agent", max_visits=50)]),
        client=sim.async_client(),
        permissions=Permissions(allow=[each.name for each in tools if each.writes]),
    )

    results = [await desk.arun(opening, history=[greeting], deps=backend)]
    for reply in replies:
        results.append(await desk.aresume(results[-1].run_id, reply=reply, deps=backend))

    assert sim.rejected == []
    assert [result.subtype for result in results] == ["paused"] * len(results)
    questions = [turn["content"] for turn in turns if turn["stop_reason"] == "end_turn"]
    assert [item.question for result in results for item in result.pending] == questions
    assert backend.calls == [(call["name"], call["arguments"]) for call in calls_in(rest)]
    assert len(sim.requests) - requests_before == len(turns)
    assert results[-1].cost_usd == sim.bill - bill_before

    # The model was sent the conversation as it was recorded, with nothing of the workflow's in between.
    last = sim.requests[-1]
    assert last.messages[0]["content"][0]["text"] == greeting["content"]
    assert last.text == "\n".join([opening, *replies])
    for sent, result in zip(last.tool_results, said_by("tool", rest), strict=True):
        assert sent.is_error == result["error"]
        assert result["content"] in sent.text if result["error"] else result["content"] == sent.text

    usage = results[-1].usage
    return Counter(
        conversations=1,
        requests=len(turns),
        tool_calls=len(backend.calls),
        questions=len(questions),
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cache_read_input_tokens,
    )


@pytest.mark.parametrize(("cache", "least_share"), [("shared", 0.9), ("cold", 0.8)])
def test_recorded_conversations_replay_call_for_call_and_mostly_from_cache(recorded, cache, least_share):
    conversations, policy = recorded("tau2_airline_sonnet45.jsonl"), recorded("tau2_airline_policy.md")
    tools, shared = airline_tools(conversations), Stage()

    totals = Counter()
    for each in conversations:
        totals += asyncio.run(replay(each["messages"], policy, tools, shared if cache == "shared" else Stage()))

    assert [totals[name] for name in ("conversations", "requests", "tool_calls", "questions")] == [50, 467, 371, 250]
    share = totals["cached_tokens"] / totals["prompt_tokens"]
    print(f"{cache} cache: {share:.1%} of {totals['prompt_tokens']:,} simulated input tokens were read from it")
    assert share >= least_share


async def replay_as_chat(chat, messages, stage):
    """A chat begins with its user, so the greeting is left out."""
    _, *rest = messages
    turns, backend = said_by("assistant", rest), Backend(rest)
    stage.replies.extend(map(as_reply, turns))
    results = [await chat.asend(message["content"], deps=backend) for message in said_by("user", rest)[:-1]]

    assert [each.unwrap() for each in results] == [t["content"] for t in turns if t["stop_reason"] == "end_turn"]
    assert backend.calls == [(call["name"], call["arguments"]) for call in calls_in(rest)]
    assert len(stage.sim.requests[-1].tool_results) == len(backend.calls)
    return results


def test_recorded_conversations_replay_through_threads_and_mostly_from_cache(recorded):
    conversations, policy = recorded("tau2_airline_sonnet45.jsonl"), recorded("tau2_airline_policy.md")
    tools, stage = airline_tools(conversations), Stage()
    desk = Router(
        Loop("agent", prompt=policy, tools=tools, budget=Budget(usd=2, turns=50)),
        client=stage.sim.async_client(),
        permissions=Permissions(allow=[each.name for each in tools if each.writes]),
    )

    results = []
    for number, each in enumerate(conversations):
        results += asyncio.run(replay_as_chat(desk.thread(str(number)), each["messages"], stage))

    assert (len(results), len(stage.sim.requests), stage.sim.rejected) == (250, 467, [])
    assert sum(each.cost_usd for each in results) == stage.sim.bill
    tokens = sum(each.usage.prompt_tokens for each in results)
    share = sum(each.usage.cache_read_input_tokens for each in results) / tokens
    print(f"threads: {share:.1%} of {tokens:,} simulated input tokens were read from the cache")
    assert share >= 0.9
