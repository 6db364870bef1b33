"""The client's CPU time per turn of one tool loop, for tierroute and its peers, against one server on loopback.

    python perf/overhead.py [--turns 5 50 200] [--rounds 41] [--stream] [--only tierroute sqlite]

In each round every contender has a go, in a new order. A ratio is the median of the rounds' own ratios to the
hand-written loop, so a slow spell of the machine falls on both sides of it.
"""

import argparse
import asyncio
import gc
import platform
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median, quantiles

import overhead_loops as loops
from overhead_server import ANSWER, server, task

from tierroute import Quota, SqliteStore

BASELINE = "hand-written"
LEAST_TURNS_PER_ROUND = 50
PACKAGES = ["anthropic", "pydantic", "pydantic-ai-slim", "langchain", "langchain-anthropic", "langgraph"]


def contenders(folder: Path) -> dict[str, Callable[[str, bool], loops.Run]]:
    return {
        BASELINE: loops.hand_written,
        "tierroute": loops.tierroute,
        "sqlite": partial(loops.tierroute, store=folder / "runs.db"),
        "sqlite-always-sync": partial(loops.tierroute, store=SqliteStore(folder / "synced.db", always_sync=True)),
        "sqlite-quota": partial(loops.tierroute, store=folder / "quota.db", quotas=[Quota("all", usd=10**6)]),
        "tool-runner": loops.tool_runner,
        "pydantic-ai": loops.pydantic_ai,
        "langchain": loops.langchain,
        "hand-written-sync": loops.hand_written_sync,
        "tierroute-sync": loops.tierroute_sync,
    }


async def cpu_per_turn(run: loops.Run, turns: int, runs: int) -> float:
    """In milliseconds, of all threads, in user and system mode."""
    gc.collect()  # Nobody pays for another's garbage.
    started = time.process_time()
    for _ in range(runs):
        if (answer := await run(task(turns))) != ANSWER:
            raise SystemExit(f"a loop ended with {answer!r}")
    return (time.process_time() - started) * 1000 / (turns * runs)


async def measure(runs: dict[str, loops.Run], turns: int, rounds: int) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in random.Random(number).sample(list(runs), len(runs)):
            times[name].append(await cpu_per_turn(runs[name], turns, max(1, LEAST_TURNS_PER_ROUND // turns)))
    return times


def show(times: dict[str, list[float]]) -> None:
    for name, own in times.items():
        ratios = [each / base for each, base in zip(own, times[BASELINE], strict=True)]
        low, middle, high = quantiles(ratios, method="inclusive")
        print(f"  {name:18} {median(own):6.2f} ms  {middle:5.2f} times  (quartiles {low:.2f} to {high:.2f})")


def installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


async def main(options: argparse.Namespace) -> None:
    print(f"Python {platform.python_version()}, {', '.join(map(installed, PACKAGES))}")
    with server() as url, tempfile.TemporaryDirectory() as folder:
        makers = contenders(Path(folder))
        try:
            runs = {name: makers[name](url, options.stream) for name in [BASELINE, *(options.only or makers)]}
        except KeyError as name:
            raise SystemExit(f"there is no contender {name}; choose from {', '.join(makers)}") from None
        except ModuleNotFoundError as error:
            raise SystemExit(f"{error}; run: pip install --group peers") from None
        for run in runs.values():
            await cpu_per_turn(run, turns=10, runs=3)
        gc.freeze()  # Or a collection would cost each contender the time to walk all the others' modules.
        for turns in options.turns:
            print(f"{turns} turns, {'streaming' if options.stream else 'not streaming'}, {options.rounds} rounds")
            show(await measure(runs, turns, options.rounds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, nargs="+", default=[5, 50, 200], help="model calls in a run")
    parser.add_argument("--rounds", type=int, default=41, choices=range(2, 100), metavar="2..99")
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--only", nargs="+", metavar="CONTENDER", help="these, beside the hand-written loop")
    asyncio.run(main(parser.parse_args()))
