"""Lost answers, dropped streams and killed workers, against a simulator that outlives them."""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
import sys
from contextlib import closing
from unittest.mock import patch

import pytest
from hosted import BYPASS, Report, answer, bash, desk, events, hosted
from hosted_worker import RUN_ID, Worker, work
from support import refunding

from tierroute import Answer
from tierroute.testing import Fault, Simulator

LOST = [Fault.disconnect(), Fault.timeout(), Fault.cut_stream(), Fault.status(529), Fault.mid_stream()]


def refund_desk(shop, faults, **options):
    step = hosted(shop.tools, builtins=["bash"], output=Report)
    return desk(step, refunding(), bash("ls"), "Prose", answer(10), faults=faults, permissions=BYPASS, **options)


def check_once(result, sim, shop):
    assert (result.unwrap(), shop.calls) == (Report(refunded=10), [("refund", "A1")])
    assert (len(sim.sessions), len(sim.sessions[0].ran), len(sim.requests), sim.rejected) == (1, 1, 4, [])
    assert len(events(sim, "user.message")) == 2  # The first, and the repair.


@pytest.mark.parametrize("endpoint", ["create", "update", "send", "events", "stream"])
@pytest.mark.parametrize("fault", LOST, ids=lambda fault: fault.kind)
def test_with_every_other_answer_lost_nothing_happens_twice(shop, endpoint, fault):
    faults = [fault] * 8 if endpoint == "send" and fault.kind not in ("status", "mid_stream") else [fault, None] * 8
    router, sim = refund_desk(shop, {endpoint: faults})
    check_once(result := router.run("Hi"), sim, shop)
    assert result.cost_usd == sim.bill


@pytest.mark.parametrize(
    ("endpoint", "nth"), [("create", 0), ("send", 0), ("send", 1), ("send", 3), ("events", 0), ("events", 1)]
)
def test_a_lost_answer_that_is_not_retried_is_picked_up_by_a_resume(shop, endpoint, nth):
    router, sim = refund_desk(shop, {endpoint: [*[None] * nth, Fault.disconnect()]}, retries=0)
    failed = router.run("Hi")
    assert (failed.subtype, failed.retryable) == ("error_api", True)
    assert failed.cost_usd >= sim.bill
    check_once(result := router.resume(failed.run_id), sim, shop)
    assert 0 <= result.cost_usd - sim.bill <= result.receipt[0].unconfirmed_usd


def test_a_session_is_not_made_again_while_the_list_cannot_be_read(shop):
    router, sim = refund_desk(shop, {"create": [Fault.disconnect()], "list": [Fault.status(529)] * 2}, retries=2)
    failed = router.run("Hi")
    assert (failed.subtype, len(sim.sessions)) == ("error_api", 1)
    check_once(router.resume(failed.run_id), sim, shop)


def test_deleting_a_run_finds_the_session_whose_id_never_arrived(shop):
    router, sim = refund_desk(shop, {"create": [Fault.disconnect()]}, retries=0)
    router.delete(router.run("Hi").run_id)
    assert [session.is_deleted for session in sim.sessions] == [True]


def test_a_cancelled_run_finds_the_reply_that_it_paid_for():
    async def cancelled_then_resumed():
        def reply(_):
            task.cancel()
            return "Done"

        router, sim = desk(hosted(), reply)
        await asyncio.wait([task := asyncio.create_task(router.arun("Hi", run_id="r1"))])
        assert task.cancelled()
        return await router.aresume("r1"), sim

    result, sim = asyncio.run(cancelled_then_resumed())
    assert (result.unwrap(), len(sim.requests)) == ("Done", 1)


def killed_at(moment, folder, url):
    """Whether a real process got as far as that moment, and was killed there."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "crash_warm_up", "hosted_warm_up", "hosted_worker"])
    process = context.Process(target=work, args=(folder, url, moment), daemon=True)
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        process.start()
    process.join(120)
    assert process.exitcode in (0, -signal.SIGKILL)
    with closing(sqlite3.connect(folder / "runs.db")) as db, db:
        db.execute("UPDATE leases SET expires_at = 0")
    return process.exitcode != 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and a fork server")
def test_a_worker_killed_at_any_moment_repeats_no_write_and_starts_no_second_session(tmp_path):
    doubts = []
    for moment in range(1, 100):
        (folder := tmp_path / str(moment)).mkdir()
        sim = Simulator(refunding(), bash("ls"), answer(10))
        with sim.serve() as url:
            if not killed_at(moment, folder, url):
                break
        worker = Worker(folder, sim.async_client())
        result = worker.router.run("Hi", run_id=RUN_ID)
        if result.subtype == "paused":
            [doubt] = result.pending
            doubts.append(doubt.call.name)
            happened = bool(worker.refunds() if doubt.call.name == "refund" else sim.sessions[0].ran)
            result = worker.router.resume(RUN_ID, answers=[Answer(doubt.id, happened=happened)])

        assert (result.unwrap(), worker.refunds()) == (Report(refunded=10), 1), moment
        assert (len(sim.sessions), len(sim.sessions[0].ran), len(sim.requests), sim.rejected) == (1, 1, 3, []), moment
        assert [write.status for write in result.writes] == ["done", "done"], moment
        assert 0 <= result.cost_usd - sim.bill <= result.receipt[0].unconfirmed_usd, moment
        assert result.turns == 2
    assert 20 < moment < 99
    assert set(doubts) == {"refund", "bash"}
