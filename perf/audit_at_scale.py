"""The CPU time of `tierroute audit` on a large SQLite store. It needs a Unix.

    python perf/audit_at_scale.py [--runs 100000]

The store has copies of 500 simulated runs of three steps and a review that samples 2%, spread over 30 days.
"""

import argparse
import sqlite3
import tempfile
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from runs_at_scale import cpu_seconds

from tierroute import Edge, Prompt, Review, Router, SqliteStore
from tierroute.router.store import RunInfo, info_to_json
from tierroute.router.store.sql_rows import columns
from tierroute.testing import Reply, Simulator

ORIGINALS = 500
OLDER_RUNS = 10_000
AUDIT = "audit --max-overturned 0.9"


def originals(path: Path) -> list[RunInfo]:
    upheld = Reply.json({"verdict": "upheld", "feedback": "It is right.", "replacement": None})
    client = Simulator(respond=lambda request: upheld if request.schema else "Done.").async_client()
    steps = Prompt("a", next="b"), Prompt("b", next="c"), Prompt("c", next=Edge("review", sample=0.02))
    with closing(SqliteStore(path)) as store:
        router = Router(*steps, Review("review"), client=client, store=store)
        return [router.status(router.run("It broke.", run_id=f"r{number}").run_id) for number in range(ORIGINALS)]


def fill(path: Path, runs: int, *, as_older_release: bool = False) -> None:
    firsts = originals(path)
    names = ["run_id", "info", *columns(firsts[0])]
    row = f"SELECT {', '.join(f':{name}' for name in names)}, entries FROM runs WHERE run_id = :first"
    journal = "INSERT INTO entries SELECT ?, position, crc32, entry FROM entries WHERE run_id = ?"
    with closing(sqlite3.connect(path)) as db, db:
        for number in range(ORIGINALS, runs):
            first = firsts[number % ORIGINALS]
            changes = {"run_id": f"r{number}", "started_at": first.started_at - timedelta(days=30 * number / runs)}
            info = first.model_copy(update=changes | ({"route": None} if as_older_release else {}))
            own = {"run_id": info.run_id, "info": info_to_json(info), "started_at": info.started_at.timestamp()}
            values = columns(info) | own | {"first": first.run_id}
            db.execute(f"INSERT INTO runs ({', '.join(names)}, entries) {row}", values)
            if as_older_release:
                db.execute(journal, [info.run_id, first.run_id])


def measure(folder: Path, runs: int) -> None:
    fill(store := folder / "runs.db", runs)
    print(f"Seconds of CPU on {runs:,} runs, start-up included:")
    for command in ("runs --by day", AUDIT):
        print(f"{cpu_seconds(command, store):6.1f}  tierroute {command}")
    fill(older := folder / "older.db", count := min(runs, OLDER_RUNS), as_older_release=True)
    print(f"{cpu_seconds(AUDIT, older):6.1f}  tierroute {AUDIT}, on {count:,} runs whose journals must be read")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), parser.parse_args().runs)
