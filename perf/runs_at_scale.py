"""The CPU time of `tierroute runs` and `tierroute runs cost` on a large SQLite store. It needs a Unix.

    python perf/runs_at_scale.py [--runs 100000]

The store has copies of one simulated run of three steps on three models, spread over 30 days, 4 names and 8 tag values.
Only the last measure needs journals, so only the runs that it sums have them.
"""

import argparse
import resource
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from tierroute import Prompt, Router, SqliteStore
from tierroute.router.store import RunInfo, info_to_json
from tierroute.router.store.sql_rows import columns
from tierroute.testing import Simulator

OLDER_RUNS = 5000
COMMANDS = (
    "runs",
    "runs --name router-1 --tag channel=1 --since 7d",
    "runs --by name --by day",
    "runs --csv out.csv",
    "runs cost",
    "runs cost --by name --by tag:channel --by day --csv out.csv",
    "runs cost --name router-1 --since 7d",
)


def first_run(path: Path) -> RunInfo:
    steps = Prompt("a", model="haiku", next="b"), Prompt("b", model="sonnet", next="c"), Prompt("c", model="opus")
    with closing(SqliteStore(path)) as store:
        router = Router(*steps, client=Simulator(respond=lambda request: "Done.").async_client(), store=store)
        router.run("It broke.", run_id="first").unwrap()
        return router.status("first")


def copy_of(first: RunInfo, number: int, runs: int) -> RunInfo:
    hours = 720 * number // runs
    started_at = first.started_at - timedelta(hours=hours, microseconds=number)
    spend = [line._replace(hour=line.hour - 3600 * hours) for line in first.spend or ()]
    labels = {"name": f"router-{number % 4}", "version": "1", "tags": {"channel": str(number % 8)}}
    return first.model_copy(update={"run_id": f"run_{number:032}", "started_at": started_at, "spend": spend, **labels})


def fill(path: Path, runs: int, *, as_older_release: bool = False) -> None:
    first = first_run(path)
    names = ["run_id", "info", *columns(first)]
    values = ", ".join(f":{name}" for name in names)
    row = f"SELECT {values}, entries FROM runs WHERE run_id = 'first'"
    listing = f"INSERT INTO runs ({', '.join(names)}, entries) {row}"
    journal = "INSERT INTO entries SELECT ?, position, crc32, entry FROM entries WHERE run_id = 'first'"
    with closing(sqlite3.connect(path)) as db, db:
        for info in (copy_of(first, number, runs) for number in range(1, runs)):
            text = info_to_json(info.model_copy(update={"spend": None}) if as_older_release else info)
            own = {"run_id": info.run_id, "info": text, "started_at": info.started_at.timestamp()}
            db.execute(listing, columns(info) | own)
            if as_older_release:
                db.execute(journal, [info.run_id])


def cpu_seconds(command: str, store: Path) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    line = [sys.executable, "-m", "tierroute", *command.split(), "--store", str(store)]
    subprocess.run(line, check=True, capture_output=True, cwd=store.parent)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def measure(folder: Path, runs: int) -> None:
    fill(store := folder / "runs.db", runs)
    print(f"Seconds of CPU on {runs:,} runs, start-up included:")
    for command in COMMANDS:
        print(f"{cpu_seconds(command, store):6.1f}  tierroute {command}")
    fill(older := folder / "older.db", OLDER_RUNS, as_older_release=True)
    once, again = (cpu_seconds("runs cost", older) for _ in range(2))
    print(f"{OLDER_RUNS:,} runs of an older release: {once:.1f} for the first sum, and {again:.1f} for the next")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), parser.parse_args().runs)
