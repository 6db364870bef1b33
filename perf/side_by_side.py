"""Times `Each` against the latency of its calls, and its CPU at the limit on items. Every reply is simulated.

    python perf/side_by_side.py [--latency SECONDS] [--store memory|sqlite]

32 items at concurrency 16 are two waves of calls, so two calls one after another are the best that can be done.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from tierroute import Budget, Each, Function, Prompt, Ref, Router
from tierroute.testing import Simulator

TARGET = 1.3


def over_items(latency: float, store: Path | None) -> Router[Any]:
    sim = Simulator(respond=lambda _: "Read.", latency=latency, keep_requests=False)
    read = Prompt("read", model="haiku")
    split = Function("split", lambda ctx: ctx.message.splitlines(), next="each")
    each = Each("each", over=Ref("split"), run=read, concurrency=16, budget=Budget(usd=100))
    return Router(split, each, client=sim.async_client(), store=store)


async def timed(router: Router[Any], items: int) -> tuple[float, float]:
    """Seconds on the clock, and of the processor."""
    started, cpu = time.perf_counter(), time.process_time()
    result = await router.arun("\n".join(f"invoice {number}" for number in range(items)))
    assert result.unwrap() == ["Read."] * items
    return time.perf_counter() - started, time.process_time() - cpu


async def measure(latency: float, rounds: int, store: Path | None) -> None:
    slow, instant = over_items(latency, store), over_items(0, store)
    await timed(slow, 1)  # The first call builds the SDK's validators.
    ratios = [(await timed(slow, 32))[0] / (2 * latency) for _ in range(rounds)]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"32 items over two calls of {latency:g} s: {statistics.median(ratios):.2f} ({spread}); target {TARGET}")
    few, many = [(await timed(instant, items))[1] / items for items in (100, 1000)]
    print(f"CPU per item, at 1,000 items over 100: {many / few:.2f} ({many * 1000:.1f} ms, simulator included)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=1.0, help="seconds for each model call")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--store", choices=["memory", "sqlite"], default="memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "runs.db") if arguments.store == "sqlite" else None
        asyncio.run(measure(arguments.latency, arguments.rounds, store))


if __name__ == "__main__":
    main()
