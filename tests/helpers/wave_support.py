"""What the tests of message batches share."""

import asyncio
from contextlib import suppress

import pytest
from support import refunding

from tierroute import Permissions, Prompt, Router, Step
from tierroute.testing import Simulator, ToolUse

FAST = {"batch_api": True, "poll_seconds": 0.001}
ALLOWED = Permissions(allow=["refund"])


def echo(request):
    return f"re {request.text}"


def refunder(request):
    order = request.text.split()[0]
    turns = [ToolUse("lookup", {"order_id": order}), refunding(order), f"done {order}"]
    return turns[len(request.tool_results)]


def desk(*script, steps=None, respond=echo, seconds=0.0, faults=None, **options):
    sim = Simulator(*script, respond=respond, batch_seconds=seconds, batch_faults=faults)
    steps = steps or [Prompt("answer", model="haiku", max_tokens=200)]
    return Router(*steps, client=sim.async_client(), **options), sim


def through(router, items, **options):
    return list(router.map(items, **{"batch_id": "night", **FAST, **options}))


def rows(count):
    return [f"A{number}" for number in range(count)]


def sizes(sim):
    return [batch.size for batch in sim.batches]


def cost(results):
    return sum(result.cost_usd for result in results)


class Left(Exception):
    pass


def leave(_):
    raise Left


def from_cron(one_pass, sim):
    """What the first pass gives that has nothing to wait for. Each message batch ends between two passes."""

    def leave_if_waiting(progress):
        if progress.requests:
            raise Left

    for _ in range(12):
        with suppress(Left):
            return one_pass(on_progress=leave_if_waiting)
        sim.end_batches()
    pytest.fail(f"no pass was the last, after message batches of {sizes(sim)}")


def left_waiting(router, items, **options):
    """The runs of a pass that ended at its first wait."""
    with pytest.raises(Left):
        through(router, items, on_progress=leave, **options)
    return [info.run_id for info in router.runs(subtype="waiting")]


class Poll(Step):
    model: str = "haiku"

    async def run(self, ctx) -> list[str]:
        async def chain(number):
            return await ctx.ask(await ctx.ask(f"q{number}"))

        return await asyncio.gather(*map(chain, range(6)))
