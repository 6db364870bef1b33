"""Sends runs one after another while the reviewing model answers 529, and prints what each design made of it.

    python perf/outage.py [--runs N]

The API is simulated, on loopback, and the waits are real. docs/background/performance.md has the results.
"""

import argparse
import time
from typing import Any

from anthropic import Anthropic

from tierroute import Edge, Loop, Permissions, Review, Router, tool
from tierroute.testing import Reply, Request, Simulator, ToolUse

LATENCY_SECONDS = 0.05


@tool(writes=True)
def refund(order_id: str) -> str:
    """Pay an order's price back."""
    return "refunded"


def respond(request: Request) -> Any:
    if request.schema:
        return Reply.json({"verdict": "upheld", "feedback": "It is in warranty.", "replacement": None})
    return "Refunded." if request.tool_results else ToolUse("refund", {"order_id": "A1"})


RESOLVE = Loop("resolve", model="haiku", tools=[refund], next="review")
DESIGNS = {
    "no fallback": [RESOLVE, Review("review")],
    "an error edge": [RESOLVE, Review("review", next=Edge("again", on="error_api")), Review("again", model="sonnet")],
    "fallback": [RESOLVE, Review("review", fallback=["sonnet"])],
}


def measure(steps: list[Any], runs: int, down: str) -> str:
    sim = Simulator(respond=respond, latency=LATENCY_SECONDS)
    with sim.serve() as url:
        permissions = Permissions(allow=["refund"], hold=["refund"])
        router = Router(*steps, client=Anthropic(base_url=url, api_key="simulated"), permissions=permissions)
        router.run("Warm up.")
        before, started = len(sim.requests), time.perf_counter()
        with sim.outage(down):
            results = [router.run("My kettle leaks.") for _ in range(runs)]
        seconds = time.perf_counter() - started
    wasted = sum(down in request.model for request in sim.requests[before:])
    successes, refunds = sum(each.subtype == "success" for each in results), sum(len(each.writes) for each in results)
    return f"{wasted / runs:.2f} | {seconds / runs:.2f} | {successes} | {refunds}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    print(f"| Design (simulated) | Failed requests a run | Seconds a run | Successes of {runs} | Refunds made |")
    print("|---|---|---|---|---|")
    print(f"| fallback, in no outage | {measure(DESIGNS['fallback'], runs, 'claude-opus-5-6')} |", flush=True)
    for name, steps in DESIGNS.items():
        print(f"| {name} | {measure(steps, runs, 'opus')} |", flush=True)


if __name__ == "__main__":
    main()
