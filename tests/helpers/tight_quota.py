"""Runs that refund and then answer, more of them than their quota pays for. All is simulated."""

import asyncio

from support import agent

from tierroute import Permissions, Quota, Router, tool
from tierroute.testing import Reply, Simulator, ToolUse

CAP = Quota("all", usd=1, per="total")
"""It pays for 21 runs of two calls."""


def desk(*, calls=2, latency=0.03, tool_seconds=0.02, max_tokens=4096, **options):
    @tool(writes=True)
    async def refund(order_id: str) -> str:
        """Pay money back."""
        await asyncio.sleep(tool_seconds)
        return "paid"

    def respond(request):
        done = len(request.tool_results)
        reply = "Refunded." if done == calls - 1 else ToolUse("refund", {"order_id": f"A{done}"})
        return Reply(reply, output_tokens=2000)

    sim = Simulator(respond=respond, latency=latency, keep_requests=False)
    options = {"quotas": [CAP], "permissions": Permissions(allow=["refund"])} | options
    return Router(agent([refund], max_tokens=max_tokens, cache=False), client=sim.async_client(), **options), sim


def at_once(router, runs):
    async def gathered():
        return await asyncio.gather(*(router.arun("Refund A1.") for _ in range(runs)))

    return asyncio.run(gathered())


def counted(results):
    """The runs that finished, and those that paid for a call and were then stopped."""
    finished = sum(result.subtype == "success" for result in results)
    return finished, sum(bool(result.cost_usd) for result in results) - finished


def share_of_the_runs(place, runs, barrier):
    router, sim = desk(store=place)
    barrier.wait(120)
    return *counted(at_once(router, runs)), sim.bill
