"""Wrapped clients on the simulator, sync and async behind one face."""

import asyncio
import inspect
import time

from tierroute import wrap
from tierroute.router.store import RunQuery
from tierroute.testing import Simulator

HAIKU, SONNET, OPUS = "claude-haiku-5-5", "claude-sonnet-5-5", "claude-opus-5-5"
SECRET = "my card is 4242"


def asking(**changes):
    return {"model": SONNET, "max_tokens": 2000, "messages": [{"role": "user", "content": SECRET}]} | changes


def wrapped(*script, is_async=False, max_retries=0, **options):
    sim = Simulator(*script, respond=lambda request: "Hello.")
    return wrap((sim.async_client if is_async else sim.client)(max_retries=max_retries), **options), sim


def done(result):
    async def wait():
        return await result

    return asyncio.run(wait()) if inspect.isawaitable(result) else result


def ask(client, **changes):
    return done(client.messages.create(**asking(**changes)))


def streamed(client, **changes):
    async def read():
        async with client.messages.stream(**asking(**changes)) as stream:
            return await stream.get_final_message()

    if inspect.iscoroutinefunction(client.close):
        return asyncio.run(read())
    with client.messages.stream(**asking(**changes)) as stream:
        return stream.get_final_message()


def text_of(message):
    return "".join(block.text for block in message.content if block.type == "text")


def listed(store):
    return store.runs(RunQuery(limit=2000))[::-1]


def soon(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
