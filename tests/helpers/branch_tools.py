"""What the tests of `Parallel` and `Each` share."""

import asyncio
import json

from tierroute import Each, Function, Ref, Router
from tierroute.testing import Simulator


def listing(items, then="each"):
    return Function("list", lambda ctx: items, next=then)


def over(items, run, *after, respond=None, latency=0, router=None, **options):
    """A router that works through `items`, and its simulator."""
    sim = Simulator(respond=respond or (lambda request: request.text.upper()), latency=latency)
    each = Each("each", over=Ref("list"), run=run, next=after[0].name if after else None, **options)
    return Router(listing(items), each, *after, client=sim.async_client(), **(router or {})), sim


def item_in(request):
    return request.messages[0]["content"][0]["text"]


def bodies(sim):
    """What was sent, whatever the order. The simulator numbers its tool calls as they come, so those are left out."""
    return sorted(json.dumps([each.system, each.text, [r.text for r in each.tool_results]]) for each in sim.requests)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110 (what it waits for has no event)
            await asyncio.sleep(0.001)
