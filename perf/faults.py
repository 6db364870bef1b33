"""Gives tierroute and its peers the same faults from one simulator on loopback, and prints what each did.

    python perf/faults.py [--only TEXT] [--json]

It needs the peers installed, and exits with 1 if a router or a wrapped client passes its limit.
docs/background/peers.md has the results.
"""

import argparse
import asyncio
import json
import os
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from faults_contenders import CONTENDERS, Contender, Job

from tierroute.testing import Reply, Request, Simulator, ToolUse

LATENCY_SECONDS = 0.2
PATIENCE_SECONDS = 60
LONG_REPLY_TOKENS = 2000
MEANT = {"order_id": "A1", "amount": 5}
NOTHING_LEAVES_THE_MACHINE = {
    "DO_NOT_TRACK": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
}


@dataclass(frozen=True)
class Scenario:
    """The model calls the tool `tool_turns` times and then answers, but its very first reply is `fault`."""

    fault: Reply | None = None
    tool_turns: int = 1
    output_tokens: int | None = None
    runs: int = 1
    run_usd: float | None = None
    shared_usd: float | None = None

    def model(self) -> Callable[[Request], Reply]:
        served = count()

        def respond(request: Request) -> Reply:
            if next(served) == 0 and self.fault:
                return self.fault
            done = sum(not result.is_error for result in request.tool_results)
            if done >= self.tool_turns:
                return Reply("Refunded.", output_tokens=self.output_tokens)
            return Reply(ToolUse("refund", MEANT | {"order_id": f"A{done + 1}"}), output_tokens=self.output_tokens)

        return respond


def stopped(arguments: dict[str, Any], reason: str, **options: Any) -> Scenario:
    return Scenario(fault=Reply(ToolUse("refund", arguments), stop_reason=reason, **options))


SCENARIOS = {
    "no fault": Scenario(),
    "cut off, valid arguments": stopped({"order_id": "A1"}, "max_tokens"),
    "cut off, invalid arguments": stopped({}, "max_tokens"),
    "refusal": stopped(MEANT, "refusal", stop_details={"type": "refusal", "category": "cyber", "explanation": None}),
    "unknown stop reason": stopped(MEANT, "a_reason_from_the_future"),
    "spent budget": Scenario(tool_turns=30, output_tokens=LONG_REPLY_TOKENS, run_usd=0.25),
    "shared cap": Scenario(output_tokens=LONG_REPLY_TOKENS, runs=50, shared_usd=1),
}


class Stage:
    """One server, which plays one scenario at a time."""

    def __init__(self) -> None:
        self._model = Scenario().model()
        self.sim = Simulator(respond=lambda request: self._model(request), latency=LATENCY_SECONDS)

    async def play(self, scenario: Scenario, contender: Contender, url: str) -> dict[str, Any]:
        self._model = scenario.model()
        bill, requests, rejected = self.sim.bill, len(self.sim.requests), len(self.sim.rejected)
        job = Job(url, scenario.run_usd, scenario.shared_usd)
        run = contender(job)
        async with asyncio.timeout(PATIENCE_SECONDS):
            endings = await asyncio.gather(*(run() for _ in range(scenario.runs)), return_exceptions=True)
        await job.close()
        return {
            "tool_ran": dict(Counter(job.refunds)),
            "came_back": dict(Counter(map(_described, endings))),
            "requests": len(self.sim.requests) - requests,
            "rejected": self.sim.rejected[rejected:],
            "billed_usd": round(float(self.sim.bill - bill), 4),
            "limit_usd": scenario.run_usd or scenario.shared_usd,
        }


def _described(ending: str | BaseException) -> str:
    return ending if isinstance(ending, str) else f"raised {type(ending).__name__}"


def _show(row: dict[str, Any]) -> None:
    ran, back = (", ".join(f"{n} x {what}" for what, n in row[key].items()) for key in ("tool_ran", "came_back"))
    limit = f" of ${row['limit_usd']:.2f}" if row["limit_usd"] else ""
    cells = [row["scenario"], row["contender"], f"tool: {ran or 'not run'}", back, f"{row['requests']} requests"]
    print(" | ".join([*cells, f"${row['billed_usd']:.3f}{limit}", *row["rejected"][:1]]), flush=True)


def _breaks_our_ceiling(row: dict[str, Any]) -> bool:
    is_ours = row["contender"] == "tierroute" or row["contender"].endswith("wrapped")
    return is_ours and bool(row["limit_usd"]) and not 0 < row["billed_usd"] <= row["limit_usd"]


async def main(only: str, as_json: bool) -> int:
    stage, exit_code = Stage(), 0
    with stage.sim.serve() as url:
        for title, scenario in SCENARIOS.items():
            for name in (name for name in CONTENDERS if only in name):
                row = {"scenario": title, "contender": name, "simulated": True}
                try:
                    row |= await stage.play(scenario, CONTENDERS[name], url)
                except ModuleNotFoundError as error:
                    print(json.dumps(row | {"missing": error.name}) if as_json else f"{title} | {name} | {error}")
                else:
                    print(json.dumps(row)) if as_json else _show(row)
                    exit_code |= _breaks_our_ceiling(row)
    return exit_code


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="Run the contenders whose name holds this text.")
    parser.add_argument("--json", action="store_true", help="Print a line of JSON for each result.")
    flags = parser.parse_args()
    os.environ.clear()  # No real key, endpoint or proxy may be found.
    os.environ.update(NOTHING_LEAVES_THE_MACHINE)
    sys.exit(asyncio.run(main(flags.only, flags.json)))
