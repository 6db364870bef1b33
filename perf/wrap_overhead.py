"""The CPU that a wrapped client takes for one call, over the bare client's, against a server on loopback.

    python perf/wrap_overhead.py [--rounds N] [--calls N]

docs/background/performance.md has the results.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import anthropic
from overhead_server import ANSWER, MODEL, TOOL_NAMES, server, task

from tierroute import Budget, MemoryStore, Quota, spending, wrap

TARGET = 1.25
NO_SHORTCUT = "no options, no shortcut"
SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}, "limit": {"type": "integer"}}}
SHORT = {"model": MODEL, "max_tokens": 1024, "messages": [{"role": "user", "content": task(1)}]}
EARLIER = [{"role": role, "content": "A few words about the order. " * 10} for role in ("user", "assistant")] * 10
CHAT = SHORT | {
    "system": "You run a support desk. " * 100,
    "tools": [{"name": name, "description": "Looks a record up.", "input_schema": SCHEMA} for name in TOOL_NAMES],
    "messages": [*EARLIER, *SHORT["messages"]],
}
REQUESTS = {"one line": SHORT, "21 messages": CHAT, "streamed": SHORT | {"stream": True}}


def setups(folder: Path) -> dict[str, dict[str, Any]]:
    quotas = [Quota("all", usd=1_000_000)]
    return {
        "no options": {},
        NO_SHORTCUT: {},
        "budget": {"budget": Budget(usd=1_000_000)},
        "memory store": {"store": MemoryStore()},
        "memory, quota": {"store": MemoryStore(), "quotas": quotas},
        "SQLite": {"store": folder / "plain.db"},
        "SQLite, quota": {"store": folder / "quota.db", "quotas": quotas},
    }


def call_sync(client: Any, request: dict[str, Any], calls: int) -> None:
    for _ in range(calls):
        reply = client.messages.create(**request)
        assert list(reply)[-1].type == "message_stop" if "stream" in request else reply.content[0].text == ANSWER


async def call_async(client: Any, request: dict[str, Any], calls: int) -> None:
    for _ in range(calls):
        reply = await client.messages.create(**request)
        if "stream" in request:
            assert [event async for event in reply][-1].type == "message_stop"
        else:
            assert reply.content[0].text == ANSWER


def measure(bare: Any, request: dict[str, Any], runner: asyncio.Runner, flags: Any) -> tuple[float, dict[str, float]]:
    """The bare client's microseconds, and each setup's ratio: medians over rounds in which all take turns."""

    def cpu(client: Any) -> float:
        began = time.process_time()
        if isinstance(client, anthropic.Anthropic):
            call_sync(client, request, flags.calls)
        else:
            runner.run(call_async(client, request, flags.calls))
        return (time.process_time() - began) / flags.calls

    with tempfile.TemporaryDirectory() as folder:
        clients = {name: wrap(bare, **options) for name, options in setups(Path(folder)).items()}
        with mock.patch("tierroute.router.wrap.header_shortcut.TESTED_RELEASES", ()):  # As with a newer SDK.
            clients[NO_SHORTCUT] = wrap(bare)
        rounds = [{name: (cpu(bare), cpu(each)) for name, each in clients.items()} for _ in range(flags.rounds + 1)][1:]
    for client in clients.values():
        [line] = spending(client).receipt
        assert (line.calls, line.unconfirmed_calls) == ((flags.rounds + 1) * flags.calls, 0)
    ratios = {name: statistics.median(each[name][1] / each[name][0] for each in rounds) for name in clients}
    return statistics.median(each["no options"][0] for each in rounds) * 1e6, ratios


def main(flags: Any) -> None:
    worst: dict[str, float] = {}
    print(" | ".join(["client", "request", "bare", *setups(Path())]))
    with server() as url, asyncio.Runner() as runner:
        for kind, client_type in (("sync", anthropic.Anthropic), ("async", anthropic.AsyncAnthropic)):
            bare = client_type(base_url=url, api_key="dummy")
            for title, request in REQUESTS.items():
                microseconds, ratios = measure(bare, request, runner, flags)
                print(
                    " | ".join([kind, title, f"{microseconds:.0f} us", *(f"{r:.2f}" for r in ratios.values())]),
                    flush=True,
                )
                worst = {name: max(ratio, worst.get(name, 0)) for name, ratio in ratios.items()}
            bare.close() if kind == "sync" else runner.run(bare.close())
    for name, ratio in worst.items():
        print(f"{name}: at most {ratio:.2f}, which {'meets' if ratio <= TARGET else 'misses'} the target of {TARGET}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--calls", type=int, default=10, help="In a row, for each client in each round.")
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_") or name.lower().endswith("_proxy")]:
        del os.environ[name]
    main(parser.parse_args())
