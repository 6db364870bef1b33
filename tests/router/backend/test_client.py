"""Talking to the API through the real SDK: retries, broken replies, and sync beside async."""

import asyncio
import json
import socket
import subprocess
import sys

import anthropic
import httpx2
import pytest
from support import agent, scripted

import tierroute
from tierroute import Budget, MissingKeyError, Prompt, Router, tool
from tierroute.testing import Fault, Simulator, ToolUse


def answering(handler):
    transport = httpx2.Client(transport=httpx2.MockTransport(handler))
    return anthropic.Anthropic(api_key="dummy", base_url="http://127.0.0.1", http_client=transport)


def test_five_retries_are_exactly_six_requests_whatever_the_client_is_set_to():
    sim = Simulator(respond=lambda request: Fault.status(500))
    result = Router(Prompt("p"), client=sim.client(max_retries=9), retries=5).run("hello")
    assert (result.subtype, result.retryable, result.cost_usd, len(sim.requests)) == ("error_api", True, 0, 6)


@pytest.mark.parametrize(
    "fault",
    [
        Fault.status(400),
        Fault.status(401),
        Fault.status(429, error_code="enforced_spend_limit_reached"),
        Fault.status(429, error_code="contract_spend_limit_reached", retry_after=0),
        Fault.status(500, headers={"x-should-retry": "false"}),
    ],
)
def test_a_lasting_error_is_not_retried(fault):
    desk, sim = scripted(Prompt("p"), fault, "ok")
    result = desk.run("hello")
    assert (result.subtype, result.retryable, len(sim.requests)) == ("error_api", False, 1)


@pytest.mark.parametrize(
    ("headers", "seconds"), [({"retry-after": "0.2"}, 0.2), ({"retry-after": "7", "retry-after-ms": "150"}, 0.15)]
)
def test_retry_after_is_honoured(monkeypatch, headers, seconds):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda delay: waits.append(delay) or sleep(delay))
    desk, _ = scripted(Prompt("p"), Fault.status(429, headers=headers), "ok")
    assert (desk.run("hello").output, max(waits)) == ("ok", seconds)


@pytest.mark.parametrize("retry_after", ["3600", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_a_retry_after_past_the_deadline_fails_at_once(retry_after):
    step = Prompt("p", budget=Budget(seconds=30))
    desk, sim = scripted(step, Fault.status(429, headers={"retry-after": retry_after}), "ok")
    result = desk.run("hello")
    assert (result.subtype, result.retryable, len(sim.requests)) == ("error_api", True, 1)
    assert "past the deadline" in result.reason


@pytest.mark.parametrize("fault", [Fault.timeout(), Fault.disconnect(), Fault.status(504)])
def test_unconfirmed_attempts_count_against_the_budget(fault):
    desk, sim = scripted(Prompt("p", budget=Budget(usd=0.10)), *[fault] * 4)
    result = desk.run("hello")
    assert (result.subtype, len(sim.requests)) == ("error_max_budget_usd", 2)
    assert sim.bill < result.cost_usd == result.receipt[0].unconfirmed_usd <= 0.10


def test_a_request_that_never_left_costs_nothing():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = anthropic.Anthropic(api_key="dummy", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}")
        result = Router(Prompt("p"), client=client).run("hello")
    assert (result.subtype, result.cost_usd) == ("error_api", 0)
    assert "could not reach the API" in result.reason
    assert result.cause == "unreachable"


@pytest.mark.parametrize(
    "body",
    ["<html>Log in to the proxy</html>", "[]", '{"content": []}', '{"content": [1], "usage": {"input_tokens": -1}}'],
)
def test_a_response_that_is_no_message_is_an_error_and_never_free(body):
    result = Router(Prompt("p"), client=answering(lambda request: httpx2.Response(200, text=body))).run("hello")
    assert (result.subtype, result.receipt[0].unconfirmed_calls, result.simulated) == ("error_api", 1, False)


def test_nan_and_half_a_character_in_a_reply_do_not_break_the_next_request():
    ran, usage = [], '"usage": {"input_tokens": 1, "output_tokens": 1}'
    call = '{"type": "tool_use", "id": "a", "name": "pay", "input": {"amount": NaN}}'
    bodies = [
        f'{{"content": [{{"type": "text", "text": "\\ud83d"}}, {call}], "stop_reason": "tool_use", {usage}}}',
        f'{{"content": [{{"type": "text", "text": "Done."}}], "stop_reason": "end_turn", {usage}}}',
    ]

    @tool(writes=False)
    def pay(amount: float) -> None:
        ran.append(amount)

    desk = Router(agent([pay]), client=answering(lambda request: httpx2.Response(200, text=bodies.pop(0))))
    assert (desk.run("hello").output, ran) == ("Done.", [])


def test_a_streamed_tool_call_with_broken_json_does_not_run():
    events = [
        {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 1}}},
        {
            "type": "content_block_start",
            "index": 0,
            "content_block": {"type": "tool_use", "id": "a", "name": "pay", "input": {}},
        },
        {"type": "content_block_delta", "index": 0, "delta": {"type": "input_json_delta", "partial_json": '{"a": 5'}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 1}},
        {"type": "message_stop"},
    ]
    body, ran = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events), []
    pay = tool(writes=False, name="pay")(lambda: ran.append(1))
    desk = Router(agent([pay]), client=answering(lambda request: httpx2.Response(200, text=body)), retries=0)
    assert (list(desk.stream("hello"))[-1].reason, ran) == ("the stream was incomplete", [])


@pytest.mark.parametrize("client", [anthropic.Anthropic, anthropic.AsyncAnthropic, None])
def test_the_sync_api_works_inside_a_running_loop_and_after_it_has_closed(client, monkeypatch):
    sim = Simulator(*"abcde")
    with sim.serve() as url:
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        desk = Router(Prompt("p"), client=client and client(), retries=0)

        async def notebook():
            return [desk.run("1"), desk.run("2"), await desk.arun("3")]

        results = [*asyncio.run(notebook()), desk.run("4"), asyncio.run(desk.arun("5"))]
    assert [result.unwrap() for result in results] == list("abcde")
    assert all(result.simulated for result in results)


def test_an_async_client_from_a_closed_loop_is_an_error_and_is_not_paid_for_twice():
    sim = Simulator(*"abc")
    with sim.serve() as url:
        desk = Router(Prompt("p"), client=anthropic.AsyncAnthropic(api_key="dummy", base_url=url))
        first, second = (asyncio.run(desk.arun("hello")) for _ in range(2))
    assert (first.output, second.receipt[0].calls) == ("a", 1)
    assert "another event loop" in second.reason


def test_the_sync_api_inside_an_async_tool_is_an_error_and_no_deadlock():
    inner, _ = scripted(Prompt("p"), "ok")

    @tool(writes=False)
    async def nested() -> str:
        return inner.run("hello").unwrap()

    desk, sim = scripted(agent([nested]), ToolUse("nested"), "Done.")
    desk.run("hello")
    assert "await its async form" in sim.requests[1].tool_results[0].text


def test_a_missing_key_is_an_exception_before_anything_is_stored():
    with pytest.raises(MissingKeyError, match="ANTHROPIC_API_KEY"):
        Router(Prompt("p")).run("hello")


FOR_THE_SDKS_CLIENTS = {"wrap", "metered", "spending", "Spending", "CallRefusedError"}


def test_building_a_router_does_not_import_the_sdk():
    names = ", ".join(set(tierroute.__all__) - FOR_THE_SDKS_CLIENTS)
    code = f"import sys, tierroute.cli; from tierroute import {names}; Router(Prompt('p'))"
    code += "; print('anthropic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"
