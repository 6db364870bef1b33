"""Sends a table through `run --each --batch-api`, and reports the command's peak memory and what the rows cost.

    python perf/message_batches.py 10000 50000

The simulator serves on loopback from this process, so its memory is not the command's. Every reply is simulated.
"""

import json
import os
import subprocess
import sys
import tempfile
from decimal import Decimal
from pathlib import Path

from tierroute.schemas.models import ModelTable
from tierroute.testing import Reply, Request, Simulator

FLOW = "version: 1\nsteps:\n  - {name: sort, kind: prompt, model: haiku, prompt: Name the queue., max_tokens: 1024}\n"
TOKENS_IN, TOKENS_OUT = 120, 30


def respond(request: Request) -> Reply:
    return Reply(request.text.split()[1], usage={"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT})


def list_price(rows: int) -> Decimal:
    model = ModelTable().find("haiku")
    assert model is not None
    return (
        rows * (TOKENS_IN * Decimal(str(model.prices.input)) + TOKENS_OUT * Decimal(str(model.prices.output))) / 10**6
    )


def measure(rows: int, folder: Path) -> str:
    (folder / "flow.yaml").write_text(FLOW)
    with (folder / "rows.csv").open("w") as file:
        file.write("id,text\n")
        file.writelines(f"{n},Ticket {n} says that the kettle which came last week leaks.\n" for n in range(rows))
    with (sim := Simulator(respond=respond, keep_requests=False)).serve() as url:
        flags = f"--id-column id --max-usd 100 --store runs.db --batch-api --poll-seconds 1 --base-url {url} --json"
        command = [sys.executable, "-m", "tierroute", *f"run flow.yaml --each rows.csv --out out.jsonl {flags}".split()]
        environment = {"ANTHROPIC_API_KEY": "dummy", "HOME": str(folder)}
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as child:
            assert child.stdout is not None
            summary = json.loads(child.stdout.read())
            _, _, used = os.wait4(child.pid, 0)
    with (folder / "out.jsonl").open() as file:
        in_order = sum(json.loads(line)["output"] == str(number) for number, line in enumerate(file))
    cpu, sent = used.ru_utime + used.ru_stime, sum(batch.size for batch in sim.batches)
    cells = [f"{rows:,}", f"{in_order:,}", f"{sent:,}", len(sim.batches), f"{used.ru_maxrss / 1024:.0f} MB"]
    shares = [f"{Decimal(str(usd)) / list_price(rows):.4f}" for usd in (summary["cost_usd"], sim.bill)]
    return " | ".join(map(str, [*cells, f"{1000 * cpu / rows:.1f} ms", *shares]))


def main() -> None:
    print("SIMULATED\nrows | right and in order | requests | message batches | peak memory | CPU a row", end="")
    print(" | receipts / list price | bill / list price")
    for rows in map(int, sys.argv[1:] or ["2000"]):
        with tempfile.TemporaryDirectory() as folder:
            print(measure(rows, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
