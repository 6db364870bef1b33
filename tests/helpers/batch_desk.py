"""A batch whose process can be killed at any moment. The simulator outlives it, as the API would."""

import multiprocessing
import os
import signal
import sqlite3
import sys
from contextlib import closing
from decimal import Decimal
from unittest.mock import patch

import anthropic
import httpx2

from tierroute import Budget, Each, Function, Loop, Permissions, Prompt, Quota, Ref, Router, SqliteStore, tool
from tierroute.router.backend.message_batches import BatchEndpoints
from tierroute.router.store import Lease
from tierroute.testing import ToolUse

ORDERS = ["A1", "A2"]
CAP = Budget(usd=0.0006)
"""It holds the worst case of few calls, so that one left reserved would soon be in the way."""
QUOTA = Quota("desk", usd=1, per="total")


def respond(request):
    if request.tools and not request.tool_results and request.text == "A1":
        return ToolUse("refund", {"order_id": request.text})
    return f"about {request.text}"


class BatchDesk:
    """A loop refunds the first order, and the second gets two letters side by side."""

    def __init__(self, folder, url, fatal=None):
        self.folder, self._fatal, self.moments = folder, fatal, []

        @tool(writes=True)
        def refund(order_id: str) -> str:
            """Pay money back."""
            with (folder / "effects").open("a") as file:
                file.write(f"{order_id}\n")
            return "done"

        def letters(ctx) -> list[str]:
            return [f"{ctx.message} to the {whom}" for whom in ("customer", "bank") if ctx.message == "A2"]

        small = {"model": "haiku", "max_tokens": 200}
        self.store = SqliteStore(folder / "runs.db")
        self.store._append = self._watched("append", self.store._append)
        self.store.reserve_call = self._watched("reserve", self.store.reserve_call)
        self.store.settle_call = self._watched("settle", self.store.settle_call)
        self.router = Router(
            Loop("resolve", tools=[refund], next="split", **small),
            Function("split", fn=letters, next="write"),
            Each("write", over=Ref("split"), run=Prompt("letter", **small)),
            # Loading certificates would take most of the time, and loopback needs none.
            client=anthropic.Anthropic(base_url=url, api_key="dummy", http_client=httpx2.Client(verify=False)),
            store=self.store,
            quotas=[QUOTA],
            permissions=Permissions(allow=["refund"]),
        )

    def run(self):
        create = BatchEndpoints.create

        async def watched_create(*arguments):
            batch = await create(*arguments)
            self._passes("create")
            return batch

        with patch.object(BatchEndpoints, "create", watched_create):
            options = {"batch_id": "night", "batch_api": True, "poll_seconds": 0.001, "budget": CAP, "concurrency": 1}
            return list(self.router.map(ORDERS, **options))

    @property
    def effects(self):
        path = self.folder / "effects"
        return path.read_text().split() if path.exists() else []

    def quota(self):
        """What is spent of it, and whether any is still reserved."""
        self.store.claim(lease := Lease("audit", 60))
        left = self.store.reserve(lease, [QUOTA], None, Decimal(2), Decimal(2)).left
        return QUOTA.usd - left, self.store.reserve(lease, [QUOTA], None, left, left) is None

    def _watched(self, name, method):
        def watched(*arguments, **options):
            result = method(*arguments, **options)
            self._passes(name)
            return result

        return watched

    def _passes(self, moment):
        self.moments.append(moment)
        if len(self.moments) == self._fatal:
            os.kill(os.getpid(), signal.SIGKILL)


def crash(folder, url, nth):
    """Let a real process work until its `nth` change to the store or the API, and end its leases."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "crash_warm_up"])
    worker = context.Process(target=_work, args=(folder, url, nth), daemon=True)
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # Python 3.11 preloads without `sys.path`.
        worker.start()
    worker.join(120)
    assert worker.exitcode == -signal.SIGKILL
    with closing(sqlite3.connect(folder / "runs.db")) as db, db:
        db.execute("UPDATE leases SET expires_at = 0")


def _work(folder, url, nth):
    BatchDesk(folder, url, nth).run()
