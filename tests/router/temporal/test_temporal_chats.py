"""A chat's turn that is approved through a dispatcher, against real Temporal and PostgreSQL servers."""

import asyncio
import uuid

import pytest
from support import agent, refunding, scripted

from tierroute import Dispatcher

pytest_plugins = ["server_fixtures"]


@pytest.mark.parametrize("is_in_time", [True, False])
def test_an_approved_call_is_made_by_a_worker_unless_the_user_writes_first(url, temporal, shop, is_in_time):
    router, sim = scripted(agent(shop.tools), refunding(), "One.", "Two.", store=url)
    dispatcher = Dispatcher(router, temporal=temporal.address, task_queue=uuid.uuid4().hex)
    chat = router.thread("c")

    async def talk():
        paused = await chat.asend("Refund A1")
        await dispatcher.aresume(paused.run_id, approve=[paused.pending[0].id])
        if not is_in_time:
            await chat.asend("Wait, no")
        worker = asyncio.create_task(dispatcher.awork())
        try:
            result = await dispatcher.aresult(paused.run_id)
        finally:
            worker.cancel()
            await asyncio.wait([worker])
        if is_in_time:
            await chat.asend("Thanks")
        return result

    result = asyncio.run(asyncio.wait_for(talk(), 120))

    assert (len(shop.calls), sim.rejected) == (int(is_in_time), [])
    if is_in_time:
        assert (result.output, len(sim.requests[-1].tool_results)) == ("One.", 1)
    else:
        assert (result.subtype, result.cause) == ("error_rejected", "withdrawn")
        assert "refund did not run" in result.reason
        assert "were not made" in sim.requests[-1].text
