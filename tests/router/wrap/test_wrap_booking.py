"""What a wrapped client keeps of its calls."""

import asyncio
import json
from datetime import timedelta

import anthropic
import pytest
from click.testing import CliRunner
from wrapped import SECRET, ask, asking, listed, streamed, wrapped

from tierroute import (
    Budget,
    CallRefusedError,
    MemoryStore,
    Prompt,
    Quota,
    Reject,
    Router,
    SqliteStore,
    WorkflowError,
    metered,
    spending,
)
from tierroute.cli import main
from tierroute.schemas.journal import ConversationOpened, StepFinished
from tierroute.testing import Fault, Reply


def cli(*words, store):
    result = CliRunner().invoke(main, [*words, "--store", str(store)], catch_exceptions=False)
    return result.stdout if result.exit_code == 0 else result.output


def test_blocks_set_the_name_tenant_and_tags_and_have_a_receipt(is_async):
    store = MemoryStore()
    client, sim = wrapped(is_async=is_async, store=store, name="app", version="7", tags={"team": "a", "env": "prod"})
    ask(client)
    with metered(tenant="acme", tags={"team": "b"}) as outer:
        ask(client)
        with metered(name="summary") as inner:
            streamed(client)
    assert [(info.kind, info.name, info.version, info.tenant, info.tags["team"]) for info in listed(store)] == [
        ("call", "app", "7", None, "a"),
        ("call", "app", "7", "acme", "b"),
        ("call", "summary", "7", "acme", "b"),
    ]
    costs = [info.cost_usd for info in listed(store)]
    assert (sum(costs), outer.cost_usd, inner.cost_usd) == (sim.bill, sum(costs[1:]), costs[2])
    assert [(line.step, line.calls) for line in spending(client).receipt] == [("app", 2), ("summary", 1)]


def test_tasks_keep_their_own_blocks_budgets_and_tenants_quotas():
    long = Reply("Long.", output_tokens=2000)
    client, _ = wrapped(*[long] * 9, is_async=True, quotas=[Quota("plan", usd=0.05, per_tenant=True)])

    async def serve(tenant, budget):
        async with metered(tenant=tenant, budget=budget) as block:
            with pytest.raises(CallRefusedError) as raised:  # noqa: PT012
                while True:
                    await client.messages.create(**asking())
        return raised.value.subtype, block.receipt[0].calls

    async def main():
        return await asyncio.gather(serve("a", None), serve("b", Budget(usd=0.03)))

    assert asyncio.run(main()) == [("error_quota", 2), ("error_max_budget_usd", 1)]


@pytest.mark.parametrize("options", [{}, {"quotas": [Quota("q", usd=1)]}])
def test_no_word_of_a_prompt_or_a_reply_is_stored(options, tmp_path):
    def check(message):
        raise Reject(SECRET)

    refusal = Reply(SECRET, stop_reason="refusal", stop_details={"type": "refusal", "explanation": SECRET})
    script = [SECRET, SECRET, refusal, Fault.status(400, message=SECRET), SECRET]
    client, _ = wrapped(*script, store=tmp_path / "runs.db", models=["haiku"], check=check, **options)
    ask(client), streamed(client), ask(client)
    with pytest.raises(anthropic.BadRequestError, match=SECRET):
        ask(client)
    with pytest.raises(CallRefusedError, match=SECRET):
        ask(client, model="auto")
    stored = b"".join(file.read_bytes() for file in tmp_path.glob("runs.db*"))
    assert b"the API answered 400 invalid_request_error" in stored
    assert SECRET.encode() not in stored


def test_a_recorded_call_keeps_all_that_it_takes_to_send_it_again():
    client, sim = wrapped(store=(store := MemoryStore()), record=True, name="summary")
    server = {"type": "url", "name": "a", "url": "https://example.com"}
    replies = [
        client.beta.messages.create(**asking(), betas=["a"], mcp_servers=[server | {"authorization_token": "t"}]),
        streamed(client),
    ]
    requests = [asking(betas=["a"], mcp_servers=[server]), asking(stream=True)]
    for info, request, reply in zip(listed(store), requests, replies, strict=True):
        entries = {type(entry): entry for entry in store.read(info.run_id)}
        assert (info.name, entries[ConversationOpened].settings) == ("summary", request)
        assert entries[StepFinished].output["content"] == reply.to_dict()["content"]
    assert sim.requests[0].body["mcp_servers"][0]["authorization_token"] == "t"


@pytest.mark.parametrize("record", [False, True])
def test_the_commands_work_on_calls(record, tmp_path):
    path = tmp_path / "runs.db"
    client, sim = wrapped(Fault.status(529), store=path, name="support", max_retries=1, record=record)
    ask(client)
    failed, answered = listed(SqliteStore(path))
    assert answered.run_id in cli("runs", store=path)
    assert "529" in cli("runs", "show", failed.run_id, store=path)
    shown = cli("runs", "show", answered.run_id, store=path)
    assert ("stopped with end_turn" in shown, SECRET in shown) == (True, record)
    assert json.loads(cli("runs", "cost", "--json", store=path))["simulated"]["total"]["cost_usd"] == float(sim.bill)
    assert "a call of a wrapped client" in cli("runs", "resume", failed.run_id, store=path)
    router = Router(Prompt("answer"), client=sim.client(), store=path)
    with pytest.raises(WorkflowError, match="a call of a wrapped client"):
        router.resume(failed.run_id)
    assert router.prune(older_than=timedelta(0)) == 2


def test_a_call_whose_process_died_counts_in_full_and_can_be_pruned():
    class Dying(MemoryStore):
        def append(self, lease, entries, info):
            if not self.read(lease.run_id):
                super().append(lease, entries, info)

    client, sim = wrapped(store=(store := Dying()), budget=Budget(usd=1))
    ask(client)
    router = Router(Prompt("answer"), client=sim.client(), store=store)
    [info] = listed(store)
    assert info.subtype == "interrupted"
    assert router.prune(older_than=timedelta(0)) == 1
