"""Makes the fixture of the store's present format, when run as a script. A released one never changes."""

import sqlite3
import tempfile
from contextlib import closing
from decimal import Decimal
from pathlib import Path

from places import FIXTURES
from support import Shop, agent

from tierroute import Permissions, Quota, Router
from tierroute.router.store import Lease
from tierroute.router.store.access import open_place
from tierroute.router.store.sqlite.schema import MIGRATIONS
from tierroute.testing import Simulator, ToolUse

QUOTA = Quota("all", usd=5, per="total")
BATCHES = Quota("batches", usd=5, per="total")
CENTURY = 100 * 365 * 86_400


def fixture_of(version):
    return FIXTURES / f"store-format-{version}.sql"


def respond(request):
    name = "lookup" if "Where" in request.text else "refund"
    return "Done." if request.tool_results else ToolUse(name, {"order_id": "A1"})


def desk(path, shop, *, hold=()):
    client = Simulator(respond=respond).async_client()
    return Router(agent(shop.tools), client=client, store=path, quotas=[QUOTA], permissions=Permissions(hold=hold))


def fill(path):
    router = desk(path, Shop())
    paused = router.run("Refund A1.", run_id="finished", tenant="acme")
    router.resume("finished", approve=[paused.pending[0].id], by="ana")
    router.run("Refund A1.", run_id="paused")
    desk(path, Shop(), hold=["refund"]).run("Refund A1.", run_id="held")
    router.run("Where is A1?", run_id="original", tags={"channel": "mail"})
    router.fork("original", at="agent")
    with closing(open_place(path)) as store:
        store.claim(lease := Lease("batch", 60))
        store.reserve_call(lease, "waiting", [BATCHES], None, Decimal(3), Decimal(3), lifetime_seconds=CENTURY)
        store.release(lease)


def dump(path):
    with closing(sqlite3.connect(path)) as db:
        names = ("application_id", "user_version", "journal_mode")
        marks = [f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};" for name in names]
        return "\n".join([*marks, *db.iterdump(), ""])


def restore(version, path):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(fixture_of(version).read_text(encoding="utf-8"))
    return path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder) / "runs.db")
        header = "-- Simulated runs, made by tests/helpers/store_fixture.py.\n"
        fixture_of(len(MIGRATIONS)).write_text(header + dump(Path(folder) / "runs.db"), encoding="utf-8")
