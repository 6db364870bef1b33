"""With no options a wrapped client does what a bare one does."""

import asyncio
import contextvars
import gzip
import json
import subprocess
import sys
import threading
from decimal import Decimal

import anthropic
import httpx2
import pytest
from cloud_servers import Bedrock, Vertex, no_credential_chains
from pydantic import BaseModel
from wrapped import HAIKU, SONNET, ask, asking, done, streamed, text_of, wrapped

from tierroute import Budget, CallRefusedError, DataPolicy, InputError, WorkflowError, spending, wrap
from tierroute.testing import Fault, Reply, Simulator, ToolUse

pytestmark = pytest.mark.filterwarnings("ignore:The model .* is deprecated:DeprecationWarning")


class City(BaseModel):
    name: str


def mocked(respond, **options):
    http_client = httpx2.Client(transport=httpx2.MockTransport(respond), trust_env=False)
    return anthropic.Anthropic(api_key="dummy", base_url="http://127.0.0.1:9", http_client=http_client, **options)


def test_every_form_of_call_is_booked_at_what_it_was_billed(is_async):
    client, sim = wrapped(City(name="Oslo"), is_async=is_async)
    assert done(client.messages.parse(**asking(), output_format=City)).parsed_output == City(name="Oslo")
    assert type(ask(client)) is anthropic.types.Message
    assert text_of(streamed(client)) == "Hello."
    assert type(done(client.beta.messages.create(**asking()))) is anthropic.types.beta.BetaMessage
    assert text_of(streamed(client.with_options(timeout=5))) == "Hello."
    assert text_of(done(done(client.messages.with_raw_response.create(**asking())).parse())) == "Hello."
    assert done(client.messages.count_tokens(model=SONNET, messages=asking()["messages"])).input_tokens
    [line] = spending(client).receipt
    assert (line.step, line.model, line.calls, line.unconfirmed_calls) == ("call", SONNET, 6, 0)
    assert spending(client).cost_usd == sim.bill > 0
    assert spending(client).simulated


def test_the_tool_runner_and_streaming_responses_are_booked():
    @anthropic.beta_tool
    def weather(city: str) -> str:
        """The weather."""
        return "rain"

    client, sim = wrapped(ToolUse("weather", {"city": "Oslo"}))
    assert text_of(client.beta.messages.tool_runner(**asking(), tools=[weather], thread=False).until_done()) == "Hello."
    with client.messages.with_streaming_response.create(**asking()) as response:
        assert json.loads(b"".join(response.iter_bytes()))["type"] == "message"
    with client.messages.with_streaming_response.create(**asking(), stream=True) as response:
        assert "event: message_stop" in list(response.iter_lines())
    assert client.post("/v1/messages", body=asking(), cast_to=httpx2.Response).status_code == 200
    assert (spending(client).receipt[0].calls, spending(client).cost_usd) == (5, sim.bill)


def test_the_client_that_was_given_stays_bare():
    bare = Simulator("a").client()
    client = wrap(bare)
    ask(bare)
    assert (type(client), bare.middleware, spending(client).cost_usd) == (type(bare), (), 0)
    with pytest.raises(InputError, match="not wrapped"):
        spending(bare)


@pytest.mark.parametrize("fault", [*map(Fault.status, (400, 401, 429, 500, 529)), Fault.disconnect(), Fault.timeout()])
@pytest.mark.parametrize("call", [ask, streamed])
def test_errors_and_the_number_of_attempts_are_the_sdks(fault, call, is_async):
    def outcome(through):
        sim = Simulator(respond=lambda request: fault)
        with pytest.raises(anthropic.APIError) as raised:
            call(through((sim.async_client if is_async else sim.client)(max_retries=2)))
        return type(raised.value), str(raised.value).partition("request_id")[0], len(sim.requests)

    assert outcome(wrap) == outcome(lambda client: client)


def test_headers_are_those_of_a_bare_client():
    seen = []

    def respond(request):
        seen.append({name: value for name, value in request.headers.items() if name != "x-stainless-raw-response"})
        return httpx2.Response(400, json={})

    bare = mocked(respond, default_headers={"anthropic-workspace-id": "w", "anthropic-beta": "one", "x-app": "a"})
    for options in ({}, {"betas": ["two"], "workspace_id": "v", "extra_headers": {"X-App": anthropic.omit}}):
        for client in (bare, wrap(bare), wrap(bare).with_options(timeout=600).with_options(timeout=bare.timeout)):
            with pytest.raises(anthropic.BadRequestError):
                client.with_options(timeout=9).beta.messages.create(**asking(), **options)
        assert seen[-3] == seen[-2] == seen[-1]
        for client in (bare, wrap(bare)):
            with pytest.raises(anthropic.BadRequestError):
                client.beta.messages.create(**asking(), **options)
        assert seen[-2] == seen[-1]


def test_a_sync_call_is_made_on_the_callers_thread_even_inside_an_event_loop(tmp_path):
    marker, seen = contextvars.ContextVar("marker"), []

    def respond(request):
        seen.append((threading.current_thread(), marker.get()))
        return "Hello."

    async def main():
        marker.set("mine")
        client, _ = wrapped(respond, respond, store=tmp_path / "runs.db", budget=Budget(usd=1))
        ask(client), streamed(client)

    asyncio.run(main())
    assert seen == [(threading.current_thread(), "mine")] * 2


def test_a_compressed_stream_is_read_and_booked():
    sim = Simulator("Hello.")
    with sim.client().messages.with_streaming_response.create(**asking(), stream=True) as response:
        packed = gzip.compress(response.read().replace(b"\n", b"\r\n"))
    pieces = [packed[start : start + 7] for start in range(0, len(packed), 7)]
    client = wrap(mocked(lambda _: httpx2.Response(200, headers={"content-encoding": "gzip"}, content=iter(pieces))))
    assert (text_of(streamed(client)), spending(client).cost_usd) == ("Hello.", sim.bill)


def test_a_cost_that_is_not_known_is_unconfirmed_and_never_nothing(caplog):
    message = {"type": "message", "content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn"}
    usage = {"input_tokens": 1000, "output_tokens": 100}
    replies = iter([message | {"model": "llama", "usage": usage}, message | {"model": SONNET, "usage": {}}])
    client = wrap(mocked(lambda _: httpx2.Response(200, json=next(replies))))
    assert text_of(ask(client, model="llama")) == text_of(ask(client)) == "Hi"
    unpriced, unread = spending(client).receipt
    assert unpriced.unconfirmed_usd == unpriced.cost_usd == Decimal("0.015")
    assert unread.unconfirmed_usd == unread.cost_usd > Decimal("0.024")
    assert "llama: its model has no price" in caplog.text
    assert "a reply was passed on, though" in caplog.text


@pytest.mark.parametrize("cloud_type", [Bedrock, Vertex])
def test_cloud_clients_keep_their_class_and_fall_back_within_their_region(cloud_type, is_async, tmp_path):
    region, model = ("eu-west-1", f"eu.anthropic.{SONNET}") if cloud_type is Bedrock else ("europe-west1", SONNET)
    with no_credential_chains(tmp_path), cloud_type("a", Fault.status(429), "b") as cloud:

        def client(**options):
            bare = cloud.client(is_async=is_async, region=region).with_options(max_retries=0)
            made = wrap(bare, budget=Budget(usd=1), **options)
            assert type(made) is type(bare)
            return made

        assert text_of(streamed(first := client(data_policy=DataPolicy(region="eu")), model=model)) == "a"
        assert text_of(ask(second := client(fallback={"sonnet": ["haiku"]}), model=model)) == "b"
        assert spending(second).receipt[0].model == model.replace(SONNET, HAIKU)
        billed = cloud.sim.bill * (1 if cloud_type is Bedrock else Decimal("1.1"))  # It cannot see Vertex's region.
        assert spending(first).cost_usd + spending(second).cost_usd == billed
        with pytest.raises(CallRefusedError, match="not known to be in 'us'"):
            ask(client(data_policy=DataPolicy(region="us")), model=model)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"budget": 5}, "must be a Budget"),
        ({"budget": Budget(turns=3)}, "only usd and tokens"),
        ({"quotas": [5]}, "quotas: "),
        ({"models": ["haiku", "sonet"]}, "did you mean 'sonnet'"),
        ({"models": "haiku"}, "give a list"),
        ({"fallback": {"opus": "sonnet"}}, "expected a list"),
        ({"models": ["opus"], "data_policy": DataPolicy(models=["haiku"])}, "the data policy allows"),
        ({"check": lambda: True}, "one argument"),
        ({"check": asyncio.sleep}, "cannot await"),
        ({"record": True}, "give a store"),
        ({"tags": {"a": 1}}, "the tag 'a'"),
    ],
)
def test_bad_options_are_refused_at_once(options, problem):
    with pytest.raises(WorkflowError, match=problem):
        wrapped(Reply("unused"), **options)


def test_only_a_client_can_be_wrapped_and_the_sdk_is_imported_only_then():
    with pytest.raises(WorkflowError, match="expected a client"):
        wrap(anthropic.Anthropic)
    code = "import sys; from tierroute import Router, metered; sys.exit('anthropic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
