"""A wrapped client in the ways that web frameworks run an app's code."""

import contextvars
import subprocess
import sys

import anthropic
import pytest
from wrapped import SONNET, ask, asking, listed, soon, streamed, wrapped

from tierroute import Budget, MemoryStore, Quota, SqliteStore, metered, wrap
from tierroute.router.store.sqlite.file import SqliteFile
from tierroute.testing import Fault, Simulator


def replies(client, tenant):
    with metered(tenant=tenant):
        yield ask(client)


def test_a_block_in_a_generator_may_end_in_another_context(caplog):
    client, _ = wrapped(store=(store := MemoryStore()))
    steps = replies(client, "acme")
    for _ in range(2):  # As Starlette runs a sync generator.
        contextvars.copy_context().run(next, steps, None)
    assert [info.tenant for info in listed(store)] == ["acme"]
    assert "did not hold after its first `yield`" in caplog.text


def test_blocks_that_end_out_of_turn_leave_no_tenant_behind():
    client, _ = wrapped(store=(store := MemoryStore()))
    first, second = replies(client, "one"), replies(client, "two")
    next(first), next(second)
    first.close(), ask(client), second.close(), ask(client)
    assert [info.tenant for info in listed(store)] == ["one", "two", "two", None]


DROPS_A_STREAM = """
import asyncio, threading, time
from tierroute import MemoryStore, wrap
from tierroute.testing import Simulator

class Slow(MemoryStore):
    def append(self, lease, entries, info):
        has_begun.set()
        time.sleep(0.3)
        print(info.subtype)

has_begun, client = threading.Event(), wrap(Simulator("Hello.").client(), store=Slow())
asyncio.BaseEventLoop.__init__ = None  # Under gevent, every greenlet would find itself in such a loop.
messages = [{"role": "user", "content": "Hi"}]
client.messages.create(model="claude-sonnet-5-5", max_tokens=9, messages=messages, stream=True)
assert has_begun.wait(20)
"""


def test_a_dropped_stream_is_booked_with_no_event_loop_and_before_the_process_exits():
    ended = subprocess.run([sys.executable, "-c", DROPS_A_STREAM], capture_output=True, text=True, check=True)
    assert ended.stdout == "error_api\n"


def test_an_async_client_works_under_trio(tmp_path):
    trio = pytest.importorskip("trio")

    async def main(url):
        async with anthropic.AsyncAnthropic(api_key="dummy", base_url=url) as bare:
            client = wrap(bare, store=store, quotas=[Quota("q", usd=0.03)], models=["sonnet"], check=bool)

            async def read(model):
                async with client.messages.stream(**asking(model=model)) as stream:
                    await stream.get_final_text()

            async with trio.open_nursery() as nursery:  # The quota has room for one at a time.
                for model in (SONNET, "auto", SONNET):
                    nursery.start_soon(read, model)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(read, SONNET)
                await trio.to_thread.run_sync(soon, lambda: len(sim.requests) == 4)
                nursery.cancel_scope.cancel()

    sim, store = Simulator("a", "b", "c", Fault.hang("Hello there")), SqliteStore(tmp_path / "runs.db")
    with sim.serve() as url:
        trio.run(main, url)
    soon(lambda: listed(store)[-1].subtype != "running")
    assert [info.subtype == "success" for info in listed(store)] == [True, True, True, False]


@pytest.mark.parametrize(
    ("options", "commits", "synced"),
    [({}, 1, 0), ({"budget": Budget(usd=1)}, 2, 0), ({"quotas": [Quota("q", usd=1)]}, 3, 2), ({"record": True}, 1, 1)],
)
@pytest.mark.parametrize("call", [ask, streamed])
def test_a_call_takes_few_commits_and_syncs_its_quota(options, commits, synced, call, is_async, tmp_path, monkeypatch):
    store, modes, begin = SqliteStore(tmp_path / "runs.db"), [], SqliteFile._transaction
    client, sim = wrapped(is_async=is_async, store=store, **options)

    def noted(file, *, writes, mode):
        modes.append(mode.name)
        return begin(file, writes=writes, mode=mode)

    with monkeypatch.context() as patch:
        patch.setattr(SqliteFile, "_transaction", noted)
        call(client)
    assert (len(modes), modes.count("SYNCED")) == (commits, synced)
    assert [(info.subtype, info.cost_usd) for info in listed(store)] == [("success", sim.bill)]


def test_a_check_can_spend_what_its_own_call_had_reserved(tmp_path):
    shared = {"store": tmp_path / "runs.db", "quotas": [Quota("q", usd=0.03)]}
    judge, _ = wrapped(**shared)
    client, _ = wrapped(models=["sonnet"], check=lambda message: bool(ask(judge, timeout=0.2)), **shared)
    assert ask(client, model="auto").stop_reason == "end_turn"
