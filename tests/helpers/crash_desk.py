"""A desk whose worker can be killed at any moment. What must outlive the worker is kept in files."""

import json
import multiprocessing
import os
import signal
import sqlite3
import sys
from contextlib import closing
from decimal import Decimal
from unittest.mock import patch

from tierroute import Answer, Loop, Permissions, Prompt, Quota, Router, SqliteStore, Upgrade, tool
from tierroute.router.store import Lease
from tierroute.schemas.journal import entry_codec
from tierroute.testing import Fault, Reply, Simulator, ToolUse

RUN_ID = "claim-1"
MESSAGE = "My kettle leaks."
CHANGE_OF_MIND = "Wait, no, I will keep it."
WRITES = ["open_claim", "send_label", "refund"]
QUOTA = Quota("desk", usd=100, per="total")
USAGE = {"input_tokens": 100, "output_tokens": 10}  # Fixed, so that a cold cache does not change what a call costs.


class Desk:
    """One reply reads twice in parallel, and makes an allowed write, one that needs approval and one that is held.

    The process kills itself the `nth` time that it passes `moment`. With `outage`, Sonnet goes down after its first
    reply, and Opus stands in. With `upgrade`, Opus takes the turns that write or answer.
    """

    def __init__(
        self,
        folder,
        moment=None,
        nth=1,
        *,
        delegates=False,
        idempotent=False,
        outage=False,
        upgrade=False,
        script=(),
        **options,
    ):
        self.folder, self._fatal = folder, (moment, nth)
        self.moments, self._outage = [], outage
        self.store = _watched(SqliteStore(folder / "runs.db"), self)
        self.sim = Simulator(*script, respond=self._respond)
        permissions = Permissions(allow=["open_claim"], hold=["refund"])
        tools = self._tools(idempotent)
        if delegates:
            clerk = Router(Loop("work", prompt="Work the claim.", tools=tools), permissions=permissions)
            tools = [clerk.as_tool("clerk", "Works a claim.")]
        stronger = Upgrade("opus", on=["write", "answer"]) if upgrade else None
        self.router = Router(
            Loop("resolve", prompt="Resolve the claim.", tools=tools, next="reply", upgrade=stronger),
            Prompt("reply", prompt="Write to the customer."),
            client=self.sim.async_client(),
            store=self.store,
            permissions=permissions,
            **{"quotas": [QUOTA], "fallback": {"sonnet": ["opus"]} if outage else None, **options},
        )

    def see_through(self):
        """Deliver the message, approve all that is asked, and tell the truth about a write in doubt."""
        result = self.router.run(MESSAGE, run_id=RUN_ID)
        for _ in range(len(WRITES) + 1):
            if result.subtype == "paused":
                result = self.router.resume(RUN_ID, answers=[self.answer(item) for item in result.pending])
        return result

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def note(self, name, line):
        with (self.folder / name).open("a") as file:
            file.write(f"{line}\n")

    def passes(self, moment):
        self.moments.append(moment)
        if (moment, self.moments.count(moment)) == self._fatal:
            os.kill(os.getpid(), signal.SIGKILL)

    def quota_spent(self):
        self.store.claim(lease := Lease("audit", 60))
        too_much = Decimal(QUOTA.usd + 1)
        return QUOTA.usd - self.store.reserve(lease, [QUOTA], None, too_much, too_much).left

    def answer(self, item):
        if item.kind == "approval":
            return Answer(item.id, approve=True)
        self.note("doubts", item.call.name)
        return Answer(item.id, happened=item.call.name in self.lines("effects"))

    def _respond(self, request):
        if self._outage and "sonnet" in request.model and self._is_done(request):
            self.passes("in a call that fails")
            return Fault.status(529)
        self.note("requests", request.model)
        self.passes("in a model call")
        if self._is_done(request):
            return Reply("All done.", usage=USAGE)
        if request.tools == ["clerk"]:
            return Reply(ToolUse("clerk", {"task": "Work the kettle claim."}), usage=USAGE)
        calls = [ToolUse(name, {"order_id": "A1"}) for name in ["find_order", "find_customer", *WRITES]]
        return Reply(*calls, usage=USAGE)

    def _is_done(self, request):
        return request.tool_results or not request.tools

    def _tools(self, idempotent):
        def read(name):
            async def fn(order_id: str) -> str:
                self.passes(f"after {name}")
                return "found"

            return tool(name=name, description=name, writes=False)(fn)

        def write(name):
            def fn(order_id: str, idempotency_key: str) -> str:
                if not (idempotent and f"{name} {idempotency_key}" in self.lines("keys")):
                    self.note("effects", name)
                self.note("keys", f"{name} {idempotency_key}")
                self.passes(f"after {name}")
                return "done"

            return tool(name=name, description=name, writes=True, idempotent=idempotent)(fn)

        return [read("find_order"), read("find_customer"), *map(write, WRITES)]


class ChatDesk(Desk):
    """The claim comes in a chat. While its approvals wait, the customer changes their mind."""

    @property
    def chat(self):
        return self.router.thread("c7")

    def send_first(self):
        return self.chat.send(MESSAGE, message_id="m1")

    def send_second(self):
        return self.chat.send(CHANGE_OF_MIND, message_id="m2")

    def see_through(self):
        first = self.send_first()
        if doubts := [item for item in getattr(first, "pending", ()) if item.kind == "in_doubt"]:
            self.router.resume(first.run_id, answers=[self.answer(item) for item in doubts])
        return self.send_second()

    def _is_done(self, request):
        return CHANGE_OF_MIND in request.text or super()._is_done(request)


def _watched(store, desk):
    """Not a subclass, since that would never be asked to append at once."""
    append, settle = store._append, store.settle_call

    def watched_append(lease, entries, info, mode):
        desk.passes("before an append")
        append(lease, entries, info, mode)
        for entry in entries:
            desk.note("committed", json.dumps(entry_codec().dump_python(entry, mode="json")))
        desk.passes("after an append")

    def watched_settle(call_id, usd):
        desk.passes("before settling")
        settle(call_id, usd)

    store._append, store.settle_call = watched_append, watched_settle
    return store


def crash(folder, moment, nth=1, **options):
    """Let a real process work until it is killed, and end its lease as if the time had passed."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "crash_warm_up"])
    worker = context.Process(target=_work, args=(folder, moment, nth), kwargs=options, daemon=True)
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # Python 3.11 preloads without `sys.path`.
        worker.start()
    worker.join(120)
    assert worker.exitcode == -signal.SIGKILL, f"the worker did not reach {moment} for time {nth}"
    with closing(sqlite3.connect(folder / "runs.db")) as db, db:
        db.execute("UPDATE leases SET expires_at = 0")


def _work(folder, moment, nth, kind=Desk, **options):
    kind(folder, moment, nth, **options).see_through()
