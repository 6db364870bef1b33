"""Plays an outcome table through the simulator, and sets what `tune` finds and spends beside `calibrate`.

The workflow is one step on the table's dearest model, and a check. The simulator answers each task with the outcome
that the table has for that model, at the recorded cost. So the figures are simulated, from recorded outcomes.
"""

import argparse
import json
from decimal import Decimal
from pathlib import Path

from tierroute import Case, Function, Prompt, Reject, Router, calibrate, tune
from tierroute.schemas.models import ModelTable
from tierroute.testing import Reply, Simulator


def played(rows):
    """A router, its cases and its simulator."""
    by_id, table = {row["id"]: row["tiers"] for row in rows}, ModelTable()

    def respond(request):
        outcome, prices = by_id[request.text.split()[0]][request.model], table.find(request.model).prices
        millionths = Decimal(str(outcome["cost_usd"])) * 1_000_000
        output_tokens = max(int(millionths / prices.output) - 1, 1)  # A few calls are recorded as free.
        input_tokens = max(round((millionths - output_tokens * prices.output) / prices.input), 1)
        answer = "right" if outcome["correct"] else "wrong" if outcome["check_passed"] else "fails its tests"
        return Reply(answer, usage={"input_tokens": input_tokens, "output_tokens": output_tokens})

    def run_tests(context) -> None:
        if context.previous == "fails its tests":
            raise Reject("a test failed")

    simulator, dearest = Simulator(respond=respond, keep_requests=False), max(_spent(rows), key=_spent(rows).get)
    solve = Prompt("solve", model=dearest, effort="high", max_tokens=16_000, next="check")
    router = Router(solve, Function("check", run_tests), client=simulator.async_client())
    return router, [Case(row["id"], f"{row['id']} {row['text']}", {"output": "right"}) for row in rows], simulator


def _spent(rows):
    return {model: sum(row["tiers"][model]["cost_usd"] for row in rows) for model in rows[0]["tiers"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--margin", type=float, action="append", help="repeatable; by default 0.02 and 0.05")
    parser.add_argument("--cases", type=int, help="use only the first so many")
    given = parser.parse_args()
    rows = [json.loads(line) for line in given.table.read_text(encoding="utf-8").splitlines()][: given.cases]
    print(f"The full table of {len(rows):,} cases cost ${sum(_spent(rows).values()):.2f}.")
    for margin in given.margin or (0.02, 0.05):
        router, cases, simulator = played(rows)
        tuning = tune(router, cases, max_usd=25, margin=margin, models=[*_spent(rows)], efforts=["high"])
        print(f"\ntune, margin {margin} (simulated; billed ${simulator.bill:.2f})\n{tuning.reason}")
        if not given.cases:
            print(f"calibrate, on the full table\n{calibrate(given.table, max_loss=margin).headline}")
