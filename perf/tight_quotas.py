"""Counts the runs that a tight quota finishes, and times runs that fit, with and without earmarks. All is simulated.

    python perf/tight_quotas.py [--repeats N]

It begins with the shared cap of faults.py, over HTTP. docs/background/scale.md has the results.
"""

import argparse
import asyncio
import os
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import faults
from faults_contenders import CONTENDERS

from tierroute import Loop, MemoryStore, Permissions, Quota, Router, tool
from tierroute.testing import Reply, Request, Simulator, ToolUse

RUNS, LATENCY_SECONDS, REPLY_TOKENS = 50, 0.2, 2000


@dataclass(frozen=True)
class Load:
    """Each run makes `calls` model calls, with a refund between each two. `warm_up` runs go first, one by one."""

    usd: float = 1
    calls: int = 2
    max_tokens: int = 4096
    tool_seconds: float = 0
    warm_up: int = 0


TIGHT = {
    "two calls": Load(),
    "a tool that takes a second": Load(tool_seconds=1),
    "replies that fill max_tokens": Load(max_tokens=2048),
    "five calls": Load(calls=5),
    "five calls, after one run has finished": Load(calls=5, warm_up=1),
}
ROOMY = [Load(usd=usd) for usd in (100, 5, 3.5, 2.5)]


class WithoutEarmarks(MemoryStore):
    """A store with a `reserve_call` of its own is not asked to keep them."""

    def reserve_call(self, *arguments: Any, **options: Any) -> Any:
        return super().reserve_call(*arguments, **options)


async def play(load: Load, store: MemoryStore) -> tuple[int, int, float]:
    """The runs that finished, those that were stopped after a refund, and the seconds that all took."""

    @tool(writes=True)
    async def refund(order_id: str) -> str:
        """Pay money back."""
        await asyncio.sleep(load.tool_seconds)
        return f"refunded {order_id}"

    def respond(request: Request) -> Reply:
        done = len(request.tool_results)
        reply = "Refunded." if done == load.calls - 1 else ToolUse("refund", {"order_id": f"A{done}"})
        return Reply(reply, output_tokens=REPLY_TOKENS)

    sim = Simulator(respond=respond, latency=LATENCY_SECONDS, keep_requests=False)
    router: Router[Any] = Router(
        Loop("agent", tools=[refund], max_tokens=load.max_tokens, cache=False),
        client=sim.async_client(),
        store=store,
        permissions=Permissions(allow=["refund"]),
        quotas=[Quota("all", usd=load.usd, per="total")],
    )
    began = time.perf_counter()
    results = [await router.arun("Refund order A1.") for _ in range(load.warm_up)]
    results += await asyncio.gather(*(router.arun("Refund order A1.") for _ in range(RUNS - load.warm_up)))
    assert sim.bill <= load.usd
    finished = sum(result.subtype == "success" for result in results)
    return finished, sum(bool(result.writes) for result in results) - finished, time.perf_counter() - began


async def shared_cap(repeats: int) -> None:
    stage = faults.Stage()
    with stage.sim.serve() as url:
        rows = [await stage.play(faults.SCENARIOS["shared cap"], CONTENDERS["tierroute"], url) for _ in range(repeats)]
    endings = []
    for row in rows:
        finished = sum(count for ending, count in row["came_back"].items() if ending.startswith("answer"))
        endings.append((finished, sum(row["tool_ran"].values()) - finished))
    bills = [row["billed_usd"] for row in rows]
    print(f"faults.py | billed ${min(bills):.3f} to ${max(bills):.3f} | {_told(endings)}", flush=True)


def _told(endings: list[tuple[int, int]]) -> str:
    counted = sorted(Counter(endings).items())
    return ", ".join(f"{count} x {finished} finished and {half} half done" for (finished, half), count in counted)


async def main(repeats: int) -> None:
    await shared_cap(3 * repeats)
    for title, load in TIGHT.items():
        for kind in (WithoutEarmarks, MemoryStore):
            endings = [(await play(load, kind()))[:2] for _ in range(repeats)]
            print(f"{title} | {kind.__name__} | {_told(endings)}", flush=True)
    for load in ROOMY:
        pairs = [(await play(load, WithoutEarmarks()), await play(load, MemoryStore())) for _ in range(repeats)]
        ratio = statistics.median(with_them[2] / without[2] for without, with_them in pairs)
        print(f"${load.usd:g} | at least {min(pair[1][0] for pair in pairs)} finished | {ratio:.2f} times as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10)
    flags = parser.parse_args()
    os.environ.clear()  # No real key, endpoint or proxy may be found.
    asyncio.run(main(flags.repeats))
