"""A worker with a hosted step, which can kill itself after its nth effect: a commit, a request or a write."""

import os
import signal
from itertools import count

import anthropic
import httpx2
from hosted import BYPASS, Report, hosted

from tierroute import Quota, Router, SqliteStore, tool

RUN_ID = "r1"


class Worker:
    def __init__(self, folder, client, passes=lambda: None):
        self._effects = folder / "refunds"
        self._effects.touch()

        @tool(writes=True)
        def refund(order_id: str) -> str:
            """Pay money back."""
            with self._effects.open("a") as file:
                file.write("x")
            passes()
            return "refunded"

        store = SqliteStore(folder / "runs.db")
        append = store._append

        def watched(*arguments):
            append(*arguments)
            passes()

        store._append = watched
        step = hosted([refund], builtins=["bash"], output=Report)
        self.router = Router(step, client=client, store=store, permissions=BYPASS, quotas=[Quota("team", usd=5)])

    def refunds(self):
        return len(self._effects.read_text())


def work(folder, url, fatal_moment):
    moments = count(1)

    def passes():
        if next(moments) == fatal_moment:
            os.kill(os.getpid(), signal.SIGKILL)

    async def after(response):
        if response.request.method == "POST":
            passes()

    http_client = httpx2.AsyncClient(event_hooks={"response": [after]}, trust_env=False, verify=False)
    client = anthropic.AsyncAnthropic(base_url=url, api_key="dummy", http_client=http_client)
    Worker(folder, client, passes).router.run("Hi", run_id=RUN_ID).unwrap()
