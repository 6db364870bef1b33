"""Start-up time, and what many runs cost in memory and in the store. It needs a Unix, and none of the peers.

    python perf/overhead_scale.py imports | at-once | in-a-row | listing

Each is a command of its own, so that the memory it reports is its own.
"""

import argparse
import asyncio
import gc
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from statistics import median

from overhead_loops import async_client, desk
from overhead_server import ANSWER, server, task

from tierroute import Ask, Function, Quota, Router, SqliteStore
from tierroute.router.store import Lease

ROUNDS = 11
PAUSED_RUNS = 100
QUOTA = Quota("desk", usd=10**6, per_tenant=True)


def imports(folder: Path) -> None:
    """With compiled files, as after any install. The first round writes them, and is not counted."""
    commands = {
        "import anthropic": ["-c", "import anthropic"],
        "from tierroute import Router": ["-c", "from tierroute import Router"],
        "tierroute --help": ["-m", "tierroute", "--help"],
    }

    def cpu_seconds(arguments: list[str]) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        environment = {"PYTHONPYCACHEPREFIX": str(folder)}
        subprocess.run([sys.executable, *arguments], env=environment, check=True, stdout=subprocess.DEVNULL)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    _, *rounds = ({name: cpu_seconds(each) for name, each in commands.items()} for _ in range(ROUNDS + 1))
    for name in commands:
        ratio = median(times[name] / times["import anthropic"] for times in rounds)
        print(f"{name:30} {median(times[name] for times in rounds):.3f} s of CPU  {ratio:.2f} times")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def at_once(_: Path) -> None:
    async def all_of(router: Router[str]) -> list[str]:
        results = await asyncio.gather(*(router.arun(task(5)) for _ in range(1000)))
        return [result.output for result in results if result.subtype == "success"]

    with server(latency=0.2) as url:
        router = desk(async_client(url))
        before, cpu, clock = peak_megabytes(), time.process_time(), time.monotonic()
        answers = asyncio.run(all_of(router))
    took = f"{time.monotonic() - clock:.1f} s, {time.process_time() - cpu:.1f} s of CPU"
    print(f"{answers.count(ANSWER)} of 1000 finished in {took}; peak {peak_megabytes():.0f} MB, from {before:.0f}")


def in_a_row(_: Path) -> None:
    async def one_by_one(router: Router[str]) -> None:
        for number in range(1, 20_001):
            if (answer := (await router.arun(task(2))).unwrap()) != ANSWER:
                raise SystemExit(f"a run ended with {answer!r}")
            if number % 2000 == 0:
                gc.collect()
                print(f"after {number:6} runs: peak {peak_megabytes():.1f} MB, {sys.getallocatedblocks():,} blocks")

    with server() as url:
        asyncio.run(one_by_one(desk(async_client(url), quotas=[QUOTA])))


def filled_store(path: Path, runs: int) -> SqliteStore:
    """The oldest runs are paused. The rest are copies of one that finished, with a quota total for every ten."""
    store = SqliteStore(path)
    asking = Router(Ask("ask", question="Which order?"), store=store)
    for _ in range(PAUSED_RUNS):
        asking.run("It broke.")
    Router(Function("done", fn=lambda context: "Done."), store=store).run("It broke.", run_id="first")
    with closing(sqlite3.connect(path)) as db, db:
        copies = [{"id": os.urandom(16).hex(), "n": n} for n in range(runs - PAUSED_RUNS - 1)]
        row = ":id, tenant, origin, subtype, started_at + :n, entries, replace(info, 'first', :id)"
        columns = "run_id, tenant, origin, subtype, started_at, entries, info"
        db.executemany(f"INSERT INTO runs ({columns}) SELECT {row} FROM runs WHERE run_id = 'first'", copies)
        db.executemany(
            "INSERT INTO entries SELECT :id, position, crc32, entry FROM entries WHERE run_id = 'first'", copies
        )
        total = "INSERT INTO spend (quota, period, tenant, usd) VALUES ('desk', date('now'), :id, '0.01')"
        db.executemany(total, copies[::10])
    return store


def listing(folder: Path) -> None:
    stores = {runs: filled_store(folder / f"{runs}.db", runs) for runs in (10_000, 100_000)}

    def list_pending(store: SqliteStore) -> Callable[[], object]:
        router = Router(Ask("ask", question="Which order?"), store=store)
        assert len(router.runs(subtype="paused")) == PAUSED_RUNS
        return lambda: router.runs(subtype="paused")

    def check_quota(store: SqliteStore) -> Callable[[], object]:
        store.claim(lease := Lease("measuring", 3600))
        cent = Decimal("0.01")
        return lambda: (store.reserve_call(lease, "call", [QUOTA], "acme", cent, cent), store.settle_call("call", cent))

    for prepare in (list_pending, check_quota):
        calls = [prepare(store) for store in stores.values()]
        rounds = [[milliseconds_of(call) for call in calls] for _ in range(ROUNDS)]
        few, many = (median(column) for column in zip(*rounds, strict=True))
        ratio = median(large / small for small, large in rounds)
        print(f"{prepare.__name__}: {few:.2f} ms of CPU at 10,000 runs, {many:.2f} at 100,000: {ratio:.2f} times")


def milliseconds_of(call: Callable[[], object], times: int = 50) -> float:
    started = time.process_time()
    for _ in range(times):
        call()
    return (time.process_time() - started) * 1000 / times


if __name__ == "__main__":
    measures = {each.__name__.replace("_", "-"): each for each in (imports, at_once, in_a_row, listing)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    with tempfile.TemporaryDirectory() as scratch:
        measures[parser.parse_args().measure](Path(scratch))
