"""With a budget or a quota, a wrapped client is a ceiling."""

import asyncio
import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal

import anthropic
import httpx2
import pytest
from wrapped import OPUS, SONNET, ask, asking, listed, soon, streamed, text_of, wrapped

from tierroute import (
    Budget,
    CallRefusedError,
    MemoryStore,
    Prompt,
    Quota,
    Router,
    SqliteStore,
    StoreError,
    TierrouteError,
    metered,
    spending,
    wrap,
)
from tierroute.schemas.journal import CallReserved
from tierroute.testing import Fault, Reply, Simulator

LONG = Reply("Long.", output_tokens=2000)
PDF = {"type": "document", "source": {"type": "url", "url": "https://example.com/a.pdf"}}


@pytest.fixture(params=["budget", "quota", "sqlite"])
def ceiling(request, tmp_path):
    def of(usd):
        store = {"store": tmp_path / "runs.db"} if request.param == "sqlite" else {}
        return {"budget": Budget(usd=usd)} if request.param == "budget" else {"quotas": [Quota("q", usd=usd)]} | store

    return of


def reserved_for(*script, **changes):
    client, _ = wrapped(*script, store=(store := MemoryStore()), budget=Budget(usd=100))
    with suppress(anthropic.BadRequestError):
        client.beta.messages.create(**asking(**changes))
    return next(entry for entry in store.read(listed(store)[0].run_id) if isinstance(entry, CallReserved))


def test_max_tokens_is_lowered_only_to_fit_and_then_the_call_is_refused(ceiling, is_async):
    client, sim = wrapped(*[LONG] * 9, is_async=is_async, max_retries=2, **ceiling(0.06))
    ask(client), streamed(client), ask(client)
    with pytest.raises(CallRefusedError, match="the next call could take") as raised:
        ask(client)
    first, second, third = (request.body["max_tokens"] for request in sim.requests)
    assert first == second == 2000 > third >= 1024
    assert spending(client).cost_usd == sim.bill <= Decimal("0.06")
    assert isinstance(raised.value, TierrouteError)
    assert isinstance(raised.value, anthropic.APIError)
    assert pickle.loads(pickle.dumps(raised.value)).subtype in ("error_quota", "error_max_budget_usd")


def test_a_refusal_is_not_retried_by_the_sdk():
    client, _ = wrapped(max_retries=2, budget=Budget(usd=0), store=(store := MemoryStore()))
    with pytest.raises(CallRefusedError):
        ask(client)
    assert [info.subtype for info in listed(store)] == ["error_max_budget_usd"]


def test_threads_and_event_loops_share_one_ceiling(ceiling):
    sim = Simulator(respond=lambda request: LONG, latency=0.01)
    options = ceiling(0.5)
    client = wrap(sim.async_client(), **options)

    async def many():
        calls = (client.messages.create(**asking()) for _ in range(12))
        return await asyncio.gather(*calls, return_exceptions=True)

    with ThreadPoolExecutor(4) as pool:
        ends = [end for each in pool.map(lambda _: asyncio.run(many()), range(4)) for end in each]
    assert {type(end) for end in ends} == {anthropic.types.Message, CallRefusedError}
    assert Decimal("0.48") < sim.bill == spending(client).cost_usd <= Decimal("0.5")
    assert sim.peak_in_flight > 1


def test_sync_threads_share_one_ceiling(ceiling):
    sim = Simulator(respond=lambda request: LONG, latency=0.01)
    client = wrap(sim.client(), **ceiling(0.3))

    def spend(call):
        with suppress(CallRefusedError):
            while True:
                call(client)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(spend, [ask, streamed] * 4))
    assert Decimal("0.28") < sim.bill == spending(client).cost_usd <= Decimal("0.3")


def test_a_thinking_budget_is_kept_and_a_call_for_no_tokens_still_pays_for_its_input():
    thinking = {
        "model": "claude-sonnet-4-6",
        "max_tokens": 8000,
        "thinking": {"type": "enabled", "budget_tokens": 4000},
    }
    client, sim = wrapped(budget=Budget(usd=0.1))
    ask(client, **thinking)
    assert 5024 <= sim.requests[0].body["max_tokens"] < 8000
    with pytest.raises(CallRefusedError):
        ask(wrapped(budget=Budget(usd=0.07))[0], **thinking)
    with pytest.raises(CallRefusedError):
        ask(wrapped(budget=Budget(usd=0.0001))[0], max_tokens=0)
    ask(client, max_tokens=0)
    assert sim.requests[-1].body["max_tokens"] == 0


def test_a_budget_of_tokens_holds():
    client, sim = wrapped(LONG, budget=Budget(tokens=3090))
    ask(client)
    assert (len(sim.counted), sim.requests[0].body["max_tokens"]) == (1, 2000)  # It fits once it is counted.
    with pytest.raises(CallRefusedError, match="budget is 3,090 tokens"):
        ask(client)


def test_dearer_options_raise_the_reservation():
    plain = reserved_for(model=OPUS).usd
    assert reserved_for(model=OPUS, speed="fast").usd >= 2 * plain
    assert reserved_for(model=OPUS, cache_control={"type": "ephemeral", "ttl": "1h"}).usd > plain * Decimal("1.05")
    image = {"type": "image", "source": {"type": "file", "file_id": "file_1"}}
    assert reserved_for(messages=[{"role": "user", "content": [image]}]).input_tokens > 4784


def test_thinking_that_it_has_seen_is_bounded_and_other_thinking_is_counted():
    client, sim = wrapped(Reply("Hm.", output_tokens=1900), store=(store := MemoryStore()), budget=Budget(usd=1))
    turns = [*asking()["messages"], {"role": "assistant", "content": ask(client).content}]
    turns.append({"role": "user", "content": "And?"})
    reply = ask(client, messages=turns)
    reserved = next(entry for entry in store.read(listed(store)[1].run_id) if isinstance(entry, CallReserved))
    assert (reserved.input_tokens >= reply.usage.input_tokens > 1500, sim.counted) == (True, [])
    ask(wrap(sim.client(), budget=Budget(usd=1)), messages=turns)
    assert len(sim.counted) == 1


def test_what_cannot_be_counted_is_bounded_by_the_window():
    sim = Simulator("a", count_tokens=False)
    with pytest.raises(CallRefusedError, match="only the window bounds a PDF or a file, as the prompt could not be"):
        ask(wrap(sim.client(), budget=Budget(usd=1)), messages=[{"role": "user", "content": [PDF]}])
    assert sim.requests == []


def test_the_tool_runners_thread_is_bounded_by_what_the_server_holds():
    def respond(request):
        held = 40_000 * len(sent)
        sent.append(request.content)
        call = {"type": "tool_use", "id": f"toolu_{held}", "name": "look", "input": {}}
        message = {"id": f"msg_{held}", "type": "message", "role": "assistant", "model": SONNET, "content": [call]}
        usage = {"input_tokens": held + 100, "output_tokens": 40_000}
        return httpx2.Response(200, json=message | {"stop_reason": "tool_use", "usage": usage})

    @anthropic.beta_tool
    def look() -> str:
        """Look."""
        return "nothing"

    sent, http_client = [], httpx2.Client(transport=httpx2.MockTransport(respond), trust_env=False)
    bare = anthropic.Anthropic(api_key="dummy", base_url="http://127.0.0.1:9", http_client=http_client, timeout=9)
    client = wrap(bare, budget=Budget(usd=1.9))
    with pytest.raises(CallRefusedError, match="the next call could take"):
        client.beta.messages.tool_runner(**asking(max_tokens=40_000), tools=[look]).until_done()
    assert (len(sent), b"previous_message_id" in sent[-1]) == (3, True)
    with pytest.raises(CallRefusedError, match="a thread that began elsewhere"):
        client.beta.messages.create(**asking(), thread={"type": "continue", "previous_message_id": "msg_other"})


SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ADDED = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": SEARCH}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": "llama"}, "llama has no price"),
        ({"tools": [SEARCH]}, "the server tool web_search_20250305"),
        ({"tools": [{"type": "advisor_20260301", "name": "advisor", "model": OPUS}]}, "the server tool advisor"),
        ({"messages": [{"role": "system", "content": [ADDED]}]}, "the server tool web_search"),
        ({"mcp_servers": [{"type": "url", "name": "a", "url": "https://example.com"}]}, "an MCP server"),
        ({"fallbacks": "default"}, "`fallbacks`"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compaction"),
        ({"extra_body": {"compaction": {"type": "summarize"}}}, "compaction"),
        ({"messages": [5]}, "its limits could not be checked"),
    ],
)
def test_what_has_no_bound_is_refused_only_under_a_ceiling(changes, cause):
    client, sim = wrapped()
    with metered(budget=Budget(usd=100)), pytest.raises(CallRefusedError, match=cause):
        client.beta.messages.create(**asking(**changes))
    assert sim.requests == []
    with suppress(anthropic.APIStatusError):
        client.beta.messages.create(**asking(**changes))
    assert len(sim.requests) == 1


def test_paid_endpoints_that_cannot_be_metered_are_refused_and_free_ones_pass(caplog):
    sent = []
    transport = httpx2.MockTransport(lambda request: sent.append(request.url.path) or httpx2.Response(200, json={}))
    http_client = httpx2.Client(transport=transport, trust_env=False)
    bare = anthropic.Anthropic(api_key="dummy", base_url="http://127.0.0.1:9", http_client=http_client)
    paid = [
        lambda client: client.messages.batches.create(requests=[]),
        lambda client: client.beta.sessions.create(agent="a", environment_id="e"),
        lambda client: client.post("/v1/complete", body={}, cast_to=object),
        lambda client: client.post("/v1/files/../messages", body=asking(), cast_to=object),
        lambda client: client.post("/v1/messages", content=b"{}", cast_to=object),
    ]
    client = wrap(bare, quotas=[Quota("q", usd=1)])
    for call in paid:
        with pytest.raises(CallRefusedError, match="cannot be metered"):
            call(client)
    client.models.retrieve(SONNET), client.messages.batches.cancel("b"), client.files.upload(file=b"a")
    client.messages.count_tokens(model=SONNET, messages=[])
    assert len(sent) == 4
    for call in paid:
        call(wrap(bare))
    assert (len(sent), "POST /v1/messages/batches cannot be metered" in caplog.text) == (9, True)


@pytest.mark.parametrize("how", ["closed", "dropped", "dropped unread", "in a cycle", "broken", "cut"])
def test_a_stream_that_is_not_finished_counts_in_full_and_holds_nothing(how, ceiling):
    fault = {"broken": Fault.mid_stream("Hel"), "cut": Fault.cut_stream("Hel")}.get(how, Fault.hang("Hello there"))
    client, _ = wrapped(fault, **ceiling(0.045))
    stream = client.messages.create(**asking(), stream=True)
    if how != "dropped unread":
        assert next(stream).type == "message_start"  # It arrives while the server still hangs.
    if how in ("broken", "cut"):
        with suppress(anthropic.APIStatusError):
            list(stream)
    elif how == "closed":
        stream.close()
    else:
        stream.cycle = stream if how == "in a cycle" else None
        del stream
        gc.collect() if how == "in a cycle" else None
        soon(lambda: spending(client).receipt)
    [line] = spending(client).receipt
    assert line.unconfirmed_usd == line.cost_usd > Decimal("0.022")
    assert text_of(ask(client)) == "Hello."


@pytest.mark.parametrize("how", ["cancelled", "cancelled in a stream", "closed", "dropped with its loop"])
def test_an_async_call_that_is_given_up_counts_in_full_and_holds_nothing(how, tmp_path):
    store = SqliteStore(tmp_path / "runs.db")
    client, sim = wrapped(Fault.hang("Hello there"), is_async=True, store=store, quotas=[Quota("q", usd=0.045)])

    async def call():
        stream = await client.messages.create(**asking(), stream=how != "cancelled")
        async for _ in stream:
            if how != "cancelled in a stream":
                break
        if how == "closed":
            await stream.close()

    async def main():
        task = asyncio.create_task(call())
        while not sim.requests:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.wait([task], timeout=0.05 if "cancelled" in how else None)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    soon(lambda: listed(store)[0].subtype != "running")
    assert listed(store)[0].cost_usd == spending(client).receipt[0].unconfirmed_usd > Decimal("0.022")
    assert text_of(ask(client)) == "Hello."


def test_ctrl_c_settles_the_call():
    def interrupt(request):
        raise KeyboardInterrupt

    client, _ = wrapped(interrupt, store=(store := MemoryStore()), quotas=[Quota("q", usd=0.045)])
    with pytest.raises(KeyboardInterrupt):
        ask(client)
    assert (listed(store)[0].subtype, text_of(ask(client))) == ("error_during_execution", "Hello.")


def test_a_call_does_not_wait_for_ever_for_its_callers_own_stream(ceiling, monkeypatch):
    monkeypatch.setattr("tierroute.router.wrap.waiting.SECONDS_BEHIND_ITSELF", 0.05)
    client, _ = wrapped(**ceiling(0.03))
    stream = client.messages.create(**asking(), stream=True)
    with pytest.raises(CallRefusedError, match="read or close its streams first"):
        ask(client)
    with ThreadPoolExecutor() as pool, pytest.raises(CallRefusedError, match=r"calls that are still open$"):
        pool.submit(ask, client, timeout=0.05).result()
    list(stream)
    assert text_of(ask(client)) == "Hello."


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_counts_its_parents_open_stream_and_leaves_it_to_the_parent(tmp_path):
    client, sim = wrapped(store=(store := SqliteStore(tmp_path / "runs.db")), budget=Budget(usd=0.045))
    stream = client.messages.create(**asking(), stream=True)
    if (child := os.fork()) == 0:
        try:
            stream.close()
            ask(client)
            os._exit(0 if sim.requests[-1].body["max_tokens"] < 2000 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    list(stream)
    assert [info.subtype for info in listed(store)] == ["success", "success"]


class Down(MemoryStore):
    """Fails at the nth write."""

    def __init__(self, fails_from):
        super().__init__()
        self.left = fails_from

    def append(self, *arguments):
        self.left -= 1
        if self.left < 0:
            raise StoreError("the disk is full")
        super().append(*arguments)


def test_a_store_that_is_down_stops_a_call_only_under_a_ceiling_and_never_loses_a_paid_reply(is_async, caplog):
    quotas = [Quota("q", usd=1)]
    client, sim = wrapped(is_async=is_async, store=Down(0), quotas=quotas)
    with pytest.raises(CallRefusedError, match="the disk is full"):
        ask(client)
    assert sim.requests == []
    for options in ({"store": Down(0)}, {"store": Down(1), "quotas": quotas}):
        for call in (ask, streamed):
            caplog.clear()
            client, sim = wrapped(is_async=is_async, **options | {"store": Down(options["store"].left)})
            assert (text_of(call(client)), spending(client).cost_usd) == ("Hello.", sim.bill)
            assert f"a call that cost ${sim.bill}" in caplog.text


def test_routers_and_clients_share_a_quota(tmp_path):
    shared = {"store": tmp_path / "runs.db", "quotas": [Quota("team", usd=0.03)]}
    client, sim = wrapped(LONG, **shared)
    ask(client)
    assert Router(Prompt("answer"), client=sim.client(), **shared).run("Hi").subtype == "error_quota"


def test_a_call_counts_once_through_two_wraps_or_a_router(tmp_path, is_async):
    shared = {"store": tmp_path / "runs.db", "quotas": [Quota("team", usd=0.07)]}
    inner, sim = wrapped(*[LONG] * 9, is_async=is_async, name="inner", **shared)
    outer = wrap(inner, name="outer", **shared)
    router = Router(Prompt("answer", max_tokens=2000), client=outer, **shared)
    with metered() as block:
        ask(outer), streamed(outer)
    assert block.cost_usd == sim.bill
    assert router.run("Hi").subtype == "success"
    runs = listed(SqliteStore(shared["store"]))
    assert [(info.kind, info.name) for info in runs] == [("call", "outer"), ("call", "outer"), ("run", None)]
    assert sum(info.cost_usd for info in runs) == spending(inner).cost_usd == spending(outer).cost_usd == sim.bill


def test_an_inner_wraps_own_ceiling_still_holds():
    inner, sim = wrapped(quotas=[Quota("team", usd=0)])
    with pytest.raises(CallRefusedError, match="quota 'team'"):
        ask(outer := wrap(inner, name="outer"))
    result = Router(Prompt("answer"), client=inner).run("Hi")
    assert (result.cost_usd, spending(outer).cost_usd, sim.requests) == (0, 0, [])
    assert "the wrapped client refused" in result.reason
