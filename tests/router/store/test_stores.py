"""The stores' contract, and the SQLite file: its formats, its privacy and its faults."""

import os
import sqlite3
import subprocess
import sys
import zlib
from contextlib import closing
from decimal import Decimal
from itertools import product
from typing import Any

import pytest
from store_fixture import QUOTA, desk, dump, fixture_of, restore
from support import agent, scripted

from tierroute import (
    Function,
    InputError,
    MemoryStore,
    Permissions,
    Router,
    SqliteStore,
    StoreError,
    WorkflowError,
    tool,
)
from tierroute.router.store import Lease
from tierroute.router.store.sqlite import file as sqlite_file
from tierroute.testing import StoreContract, ToolUse

FORMATS = range(1, len(sqlite_file.MIGRATIONS) + 1)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store" / "runs.db"


@pytest.fixture
def old(tmp_path):
    return restore(FORMATS[-1], tmp_path / "old.db")


def sql(path, statement, *values):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement, values).fetchall()


def files(folder):
    return {file.name: (file.read_bytes(), file.stat().st_mode) for file in folder.iterdir()}


def echo(store):
    return Router(Function("echo", lambda context: "ok"), store=store)


class TestMemoryStore(StoreContract):
    def make_store(self):
        return MemoryStore()


class TestSqliteStore(StoreContract):
    @pytest.fixture(autouse=True)
    def _path(self, path):
        self.path = path

    def make_store(self):
        return SqliteStore(self.path)


def test_the_contract_fails_a_store_that_does_not_fence():
    class Unfenced(MemoryStore):
        def _require(self, lease):
            pass

    class Contract(StoreContract):
        def make_store(self):
            return Unfenced()

    with pytest.raises(AssertionError, match="renew did not raise LeaseLostError"):
        Contract().test_a_run_is_busy_until_its_lease_is_released()


def test_the_contract_fails_a_store_that_ignores_lifetimes():
    class Forgetful(MemoryStore):
        def reserve_call(self, *arguments, lifetime_seconds=None):
            return super().reserve_call(*arguments)

    class Contract(StoreContract):
        def make_store(self):
            return Forgetful()

    with pytest.raises(AssertionError, match=r"expected \(9, None\)"):
        Contract().test_by_call_a_lifetime_outlasts_a_release_and_the_runs_deletion()


def test_the_contract_is_imported_without_pytest():
    code = "import sys; sys.modules['pytest'] = None; from tierroute.testing import StoreContract"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_memory_forgets_old_finished_runs_and_no_open_one(shop):
    store = MemoryStore(keep_finished=1)
    desk(store, shop).run("Refund A1.", run_id="paused")
    for run_id in "ab":
        echo(store).run("hello", run_id=run_id)
    assert {info.run_id for info in echo(store).runs()} == {"paused", "b"}


@pytest.mark.parametrize(
    ("store", "problem"),
    [
        (lambda: MemoryStore, "not its class"),
        (lambda: MemoryStore(keep_finished=-1), "keep_finished"),
        (lambda: type("Mine", (), {k: v for k, v in vars(MemoryStore).items() if k != "settle"})(), "lacks.*: settle"),
        (lambda: 3, "not int"),
        (lambda: ":memory:", "give none"),
    ],
)
def test_what_is_no_store_is_refused(store, problem):
    with pytest.raises(WorkflowError, match=problem):
        echo(store())


@pytest.mark.parametrize("version", FORMATS)
def test_every_format_has_a_fixture(version):
    assert f"PRAGMA user_version = {version};" in fixture_of(version).read_text(encoding="utf-8")


@pytest.mark.parametrize("version", FORMATS)
def test_a_store_of_every_format_opens_whole_and_its_runs_go_on(version, tmp_path, shop):
    path = restore(version, tmp_path / "old.db")
    router, holding = desk(path, shop), desk(path, shop, hold=["refund"])
    fork, *others = infos = router.runs()
    assert [info.run_id for info in others] == ["original", "held", "paused", "finished"]
    assert router.get(fork.run_id).forked_from == "original"
    assert router.get("finished", tenant="acme").output == "Done."

    store = SqliteStore(path)
    store.claim(lease := Lease("probe", 60))
    left = store.reserve(lease, [QUOTA], None, Decimal(6), Decimal(6)).left
    assert 5 - left == sum(info.cost_usd for info in infos) > 0

    assert (router.fork("finished", at="agent").subtype, shop.calls) == ("success", [])
    for owner, run_id in ((router, "paused"), (holding, "held")):
        assert owner.resume(run_id, approve=[owner.get(run_id).pending[0].id]).output == "Done."
    assert [name for name, _ in shop.calls] == ["refund", "refund"]


def test_an_upgraded_store_has_the_tables_of_a_new_one(tmp_path, path):
    upgraded = SqliteStore(restore(1, tmp_path / "old.db"))
    schema = "SELECT sql FROM sqlite_master ORDER BY name"
    assert sql(upgraded.path, schema) == sql(SqliteStore(path).path, schema)


def test_migrations_run_once_and_in_order(old, shop, monkeypatch):
    added = [["CREATE TABLE notes (text)"], ["INSERT INTO notes VALUES ('once')"]]
    monkeypatch.setattr(sqlite_file, "MIGRATIONS", [*sqlite_file.MIGRATIONS, *added])
    SqliteStore(old).close()
    assert desk(old, shop).get("finished").output == "Done."
    assert (sql(old, "SELECT * FROM notes"), sql(old, "PRAGMA user_version")) == ([("once",)], [(FORMATS[-1] + 2,)])


def test_a_migration_that_fails_midway_changes_nothing(old, monkeypatch):
    before = dump(old)
    added = [["DELETE FROM entries"], ["DROP TABLE spend", "DROP TABLE absent"]]
    monkeypatch.setattr(sqlite_file, "MIGRATIONS", [*sqlite_file.MIGRATIONS, *added])
    with pytest.raises(StoreError, match=r"could not be upgraded from format \d+, and is unchanged.*absent"):
        SqliteStore(old)
    assert dump(old) == before


def test_a_newer_format_is_refused_and_left_untouched(old):
    sql(old, "PRAGMA user_version = 99")
    before = files(old.parent)
    with pytest.raises(StoreError, match=r"has format 99.*upgrade tierroute"):
        SqliteStore(old)
    assert files(old.parent) == before


def test_a_store_that_is_upgraded_while_it_is_open_is_refused(old):
    router = echo(old)
    sql(old, "PRAGMA user_version = 99")
    with pytest.raises(StoreError, match="upgrade tierroute"):
        router.run("hello")


@pytest.mark.parametrize(
    "statement",
    ["CREATE TABLE runs (id)", "PRAGMA user_version = 1", "PRAGMA user_version = 99", "PRAGMA application_id = 7"],
)
def test_another_programs_database_is_refused_and_left_untouched(tmp_path, statement):
    sql(tmp_path / "theirs.db", statement)
    before = files(tmp_path)
    with pytest.raises(StoreError, match="another program's database"):
        SqliteStore(tmp_path / "theirs.db")
    assert files(tmp_path) == before


@pytest.mark.parametrize("text", ["Dear diary, " * 100, "\n"], ids=["long", "one byte"])
def test_a_file_that_is_no_database_is_refused_and_left_untouched(tmp_path, text):
    (tmp_path / "notes.txt").write_text(text)
    before = files(tmp_path)
    with pytest.raises(StoreError, match="is not a store"):
        SqliteStore(tmp_path / "notes.txt")
    assert files(tmp_path) == before


def test_a_directory_is_refused(tmp_path):
    with pytest.raises(StoreError, match="must be a file"):
        SqliteStore(tmp_path)


@pytest.mark.parametrize("is_there", [False, True], ids=["new", "an empty file"])
def test_the_files_are_private_whatever_the_umask(path, is_there):
    umask = os.umask(0)
    try:
        if is_there:
            path.parent.mkdir(mode=0o700)
            path.touch()
        (router := echo(path)).run("hello")
    finally:
        os.umask(umask)
    modes = {file.name: file.stat().st_mode & 0o777 for file in (path.parent, *path.parent.iterdir())}
    assert modes == {"store": 0o700, "runs.db": 0o600, "runs.db-wal": 0o600, "runs.db-shm": 0o600}
    assert len(router.runs()) == 1


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM entries WHERE run_id = 'paused' AND position = 2",
        "UPDATE entries SET entry = replace(entry, 'A1', 'A2')",
        "UPDATE entries SET position = 1000 WHERE run_id = 'paused' AND position = 2",
        "UPDATE runs SET info = '{'",
        "UPDATE spend SET usd = 'x'",
        "UPDATE spend SET reserved = 'x'",
    ],
)
def test_a_damaged_row_is_a_clear_error(old, shop, damage):
    router = desk(old, shop)
    [item] = router.get("paused").pending
    sql(old, damage)
    with pytest.raises(StoreError, match=r"old\.db is damaged"):
        router.resume("paused", deny=[item.id])


def test_a_damaged_run_can_be_deleted_with_a_warning_of_what_may_be_left(old, shop, caplog):
    router = desk(old, shop)
    sql(old, "DELETE FROM entries WHERE run_id = 'paused' AND position = 2")
    router.delete("paused")
    assert "paused" not in [run.run_id for run in router.runs()]
    assert "any hosted session or working directory of it is left" in caplog.text


@pytest.mark.parametrize("damage", [lambda data: data[:9000], lambda data: data[:4096].ljust(len(data), b"\xff")])
def test_a_damaged_file_is_a_clear_error_and_nothing_runs(old, shop, damage):
    old.write_bytes(damage(old.read_bytes()))
    with pytest.raises(StoreError, match=r"old\.db is damaged"):
        desk(old, shop).run("Where is A1?")
    assert shop.calls == []


def test_an_entry_of_an_unknown_kind_is_a_clear_error(old):
    line = '{"kind": "from_the_future"}'
    sql(old, "UPDATE entries SET entry = ?, crc32 = ? WHERE position = 1", line, zlib.crc32(line.encode()))
    with pytest.raises(StoreError, match="a newer release may have written it"):
        echo(old).export("finished")


def nested(depth):
    return [nested(depth - 1)] if depth else 1


ODD = {
    "nul": "a\0b",
    "surrogate": "a\ud83db",
    "big": 10**400,
    "huge": 10**5000,
    "infinite": float("inf"),
    "deep": nested(210),
    "deeper": nested(253),
    "too deep": nested(400),
}


@pytest.mark.parametrize(
    ("where", "name"),
    [
        *product(["result", "arguments"], ODD),
        *product(["facts"], [name for name in ODD if name != "too deep"]),
        *product(["message"], ["nul", "surrogate"]),
    ],
)
def test_odd_content_fares_the_same_on_disk_as_in_memory(path, name, where):
    @tool(writes=True)
    def write(value: str = "") -> Any:
        """Write."""
        return {"value": ODD[name]} if where == "result" else "ok"

    def outcome(store):
        call = ToolUse("write", {"value": ODD[name]} if where == "arguments" else {})
        router, sim = scripted(agent([write]), call, "Done.", store=store, permissions=Permissions(allow=["write"]))
        message = ODD[name] if where == "message" else "hello"
        try:
            result = router.run(message, run_id="r", facts={"value": ODD[name]} if where == "facts" else None)
        except InputError as error:
            return str(error)
        assert router.get("r") == result
        return result.subtype, [request.text for request in sim.requests]

    assert outcome(path) == outcome(None)


def test_a_deleted_runs_text_is_gone_from_the_files(path):
    router = echo(path)
    router.run("kept words", run_id="kept")
    router.run("private words " * 2000, run_id="r", tenant="private tenant")
    router.delete("r")
    # Another process reads them: closing a file would drop this one's locks on it.
    data = subprocess.run(["cat", *path.parent.iterdir()], capture_output=True, check=True).stdout
    assert (b"kept words" in data, b"private" in data) == (True, False)


def test_a_backup_of_an_open_store_resumes(path, tmp_path, shop):
    [item] = (router := desk(path, shop)).run("Refund A1.", run_id="r").pending
    sql(path, "VACUUM INTO ?", str(tmp_path / "backup.db"))
    assert desk(tmp_path / "backup.db", shop).resume("r", approve=[item.id]).output == "Done."
    assert router.get("r").subtype == "paused"
    assert sql(tmp_path / "backup.db", "PRAGMA journal_mode") == [("wal",)]
