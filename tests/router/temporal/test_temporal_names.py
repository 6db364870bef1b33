"""Routers of two names behind one Temporal task queue."""

import asyncio
import uuid
from contextlib import asynccontextmanager

import pytest

from tierroute import Dispatcher, Function, InputError, Router, UnknownRunError

pytest_plugins = ["server_fixtures"]


@asynccontextmanager
async def working(dispatcher):
    worker = asyncio.create_task(dispatcher.awork(grace_seconds=0))
    try:
        yield
    finally:
        worker.cancel()
        await asyncio.gather(worker, return_exceptions=True)


def test_a_worker_leaves_a_run_of_another_name_to_the_right_one(tmp_path, temporal, caplog):
    queue = uuid.uuid4().hex

    def dispatcher(name):
        router = Router(Function("answer", lambda context: f"by {name}"), name=name, store=tmp_path / "runs.db")
        return Dispatcher(router, temporal=temporal.address, task_queue=queue)

    async def scenario():
        summarizer, translator = dispatcher("summarizer"), dispatcher("translator")
        await summarizer.asubmit("Hello.", run_id="r", tags={"channel": "mail"})
        with pytest.raises(InputError, match="belongs to the router 'summarizer'"):
            await translator.asubmit("Hello.", run_id="r")
        for verb in (translator.aresume, translator.acancel, translator.aresult):
            with pytest.raises(UnknownRunError, match="belongs to the router 'summarizer'"):
                await verb("r")
        async with asyncio.timeout(120):
            async with working(translator):
                while "belongs to the router 'summarizer'" not in caplog.text:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            async with working(summarizer):
                return await summarizer.aresult("r")

    result = asyncio.run(scenario())
    assert (result.output, result.name, result.tags) == ("by summarizer", "summarizer", {"channel": "mail"})
