"""Messages that come twice or at once, listeners that leave, and chats that end."""

import asyncio
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from support import agent, refunding, scripted

from tierroute import (
    Ask,
    InputError,
    MemoryStore,
    Permissions,
    Prompt,
    Router,
    RunBusyError,
    TextDelta,
    ToolStarted,
    UnknownRunError,
    tool,
)
from tierroute.router.lifecycle.deletion import leased
from tierroute.testing import Simulator, ToolUse

pytest_plugins = ["server_fixtures"]
NOW = timedelta(0)


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "postgres":
        return request.getfixturevalue("url")
    return tmp_path / "runs.db" if request.param == "sqlite" else MemoryStore()


def echo(store, latency=0.02):
    """It answers with all that the user has said."""
    sim = Simulator(respond=lambda request: request.text.replace("\n", " "), latency=latency)
    return Router(Prompt("say"), client=sim.async_client(), store=store), sim


class SlowWrite:
    def __init__(self):
        self.may_end, self.effects = threading.Event(), []

        @tool(writes=True)
        def pay() -> str:
            """Pay."""
            assert self.may_end.wait(30)
            self.effects.append("paid")
            return "paid"

        self.step, self.options = agent([pay]), {"permissions": Permissions(allow=["pay"])}


def test_messages_sent_at_once_are_taken_in_order_and_a_redelivered_one_is_answered_once(store):
    router, sim = echo(store)

    async def send_all():
        return await asyncio.gather(*(router.thread("c").asend(text, message_id=text) for text in "abacbd"))

    assert [result.output for result in asyncio.run(send_all())] == ["a", "a b", "a", "a b c", "a b", "a b c d"]
    assert (len(sim.requests), sim.peak_in_flight, len(router.runs())) == (4, 1, 4)


def _send_all(place, ready, texts):
    router, _ = echo(place)
    ready.wait(60)
    for text in texts:
        router.thread("c").send(text, message_id=text)


def test_processes_that_share_a_chat_see_each_others_turns(tmp_path):
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(2)
    workers = [
        context.Process(target=_send_all, args=(tmp_path / "runs.db", ready, texts)) for texts in ("axbyc", "xdyef")
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(120)

    texts = [message.text for message in echo(tmp_path / "runs.db")[0].thread("c").messages]
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert sorted(texts[::2]) == list("abcdefxy")
    assert texts[1::2] == [" ".join(texts[: index + 1 : 2]) for index in range(0, 16, 2)]


def test_the_same_id_with_another_text_is_refused():
    router, _ = echo(None)
    router.thread("c").send("a", message_id="m")
    with pytest.raises(InputError, match="another message with this message_id"):
        router.thread("c").send("b", message_id="m")


def test_a_message_that_could_not_begin_holds_up_no_other_and_can_be_sent_again():
    def no_deps():
        raise ConnectionError

    router, _ = echo(None)
    router.thread("c").send("a")
    with pytest.raises(ConnectionError):
        router.with_options(make_deps=no_deps).thread("c").send("b", message_id="b")
    assert [router.thread("c").send(text, message_id=text).output for text in "cb"] == ["a c", "a c b"]


def test_a_message_sent_while_the_turn_runs_withdraws_the_approval_that_it_comes_to(shop):
    sim = Simulator(refunding(), "Kept.", latency=0.05)
    chat = Router(agent(shop.tools), client=sim.async_client()).thread("c")

    async def both():
        return await asyncio.gather(chat.asend("Refund"), chat.asend("Wait, no"))

    assert [result.subtype for result in asyncio.run(both())] == ["paused", "success"]
    assert chat.messages[0].subtype == "error_rejected"


def test_a_closed_stream_leaves_no_write_in_doubt_and_a_client_attaches_again(tmp_path):
    write = SlowWrite()
    router, _ = scripted(write.step, ToolUse("pay"), "It is paid.", store=tmp_path / "runs.db", **write.options)
    elsewhere = router.with_options(store=tmp_path / "runs.db")
    stream = router.thread("c").stream("Pay")
    next(event for event in stream if isinstance(event, ToolStarted))
    stream.close()

    with pytest.raises(RunBusyError):
        router.thread("c").delete()
    assert [(message.text, message.subtype) for message in router.thread("c").messages] == [("Pay", "running")]
    attached = router.thread("c").attach()
    next(event for event in attached if isinstance(event, ToolStarted))
    with ThreadPoolExecutor() as pool:
        from_elsewhere = pool.submit(lambda: list(elsewhere.thread("c").attach()))
        write.may_end.set()
        *events, result = attached

    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == result.output == "It is paid."
    assert ([each.status for each in result.writes], write.effects) == (["done"], ["paid"])
    assert from_elsewhere.result() == [result]


def test_a_cancelled_send_goes_on():
    write = SlowWrite()
    router, _ = scripted(write.step, ToolUse("pay"), "Paid.", **write.options)

    async def leave_and_return():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(router.thread("c").asend("Pay"), 0.05)
        write.may_end.set()
        return [each async for each in router.thread("c").aattach()]

    assert asyncio.run(leave_and_return())[-1].output == "Paid."


def test_attaching_to_a_turn_that_has_stopped_does_not_make_it_busy(shop, monkeypatch):
    router, _ = scripted(agent(shop.tools), refunding())
    paused = router.thread("c").send("Refund")
    monkeypatch.delattr(MemoryStore, "claim")
    assert list(router.thread("c").attach()) == [paused]


def test_there_is_nothing_to_attach_to_in_a_new_chat():
    with pytest.raises(UnknownRunError, match="no message yet"):
        list(echo(None)[0].thread("c").attach())


def test_a_closed_chat_can_be_read_and_takes_no_new_message(store):
    chat = echo(store)[0].thread("c")
    chat.send("a", message_id="a")
    chat.close()
    chat.close()
    with pytest.raises(InputError, match="is closed"):
        chat.send("b")
    assert (chat.send("a", message_id="a").output, len(chat.messages)) == ("a", 2)


def test_a_chat_is_deleted_only_as_a_whole(store):
    router, _ = echo(store)
    first, _ = router.thread("c").send("a"), router.thread("c").send("b")
    with pytest.raises(InputError, match="to delete the whole chat") as refusal:
        router.delete(first.run_id)
    record = str(refusal.value).split("'")[-2]
    with pytest.raises(UnknownRunError):
        router.resume(record)
    with pytest.raises(InputError, match="no run"):
        router.run("a", run_id=record)
    router.delete(record)
    assert (router.runs(), router.thread("c").send("c").output) == ([], "c")


def test_a_chat_that_is_busy_after_a_reply_is_left_whole_by_a_delete(store):
    router, _ = scripted([Ask("ask", question="Which?", next="say"), Prompt("say")], "a", "b", store=store)
    chat = router.thread("c")
    *_, last = [chat.send(text) for text in ("one", "A1", "two", "A2")]

    with leased(router.setup.store, last.run_id), pytest.raises(RunBusyError):  # As while an approver resumes it.
        chat.delete()

    assert (len(chat.messages), chat.send("three").subtype) == (8, "paused")


def test_idle_chats_are_pruned_unless_someone_but_their_user_is_waited_for(shop, store):
    router, _ = scripted(agent(shop.tools), "a", "b", "c", refunding(), store=store)
    asking = router.with_options(steps=[Ask("ask", question="Which?")])
    for name in ("done", "done", "approval", "approval"):
        router.thread(name).send("Hi")
    asking.thread("question").send("Hi")

    assert router.prune(older_than=timedelta(hours=1)) == router.prune(older_than=NOW, tenant="other") == 0
    assert router.prune(older_than=NOW) == 3
    assert [len(router.thread(name).messages) for name in ("done", "question", "approval")] == [0, 0, 3]


def test_the_memory_store_does_not_forget_a_chat_by_itself():
    router, _ = echo(MemoryStore(keep_finished=0), latency=0)
    assert [router.thread("c").send(text).output for text in "ab"] == ["a", "a b"]
