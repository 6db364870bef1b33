"""`map`, `amap` and `run --each`."""

import asyncio
import csv
import itertools
import json
import threading
from contextlib import aclosing
from pathlib import Path

import pandas as pd
import pytest
from click.testing import CliRunner

from tierroute import (
    Budget,
    Edge,
    Function,
    InputError,
    Item,
    MemoryStore,
    MissingKeyError,
    Prompt,
    Router,
    SqliteStore,
    StoreError,
)
from tierroute.cli import main
from tierroute.router.store import Lease
from tierroute.testing import Fault, Simulator

TEXTS = [f"message {number}" for number in range(12)]


def echoing(*steps, **options):
    sim = Simulator(respond=lambda request: request.text)
    steps = steps or [Prompt("echo", model="haiku")]
    return Router(*steps, client=sim.async_client(), **options), sim


def subtypes(results):
    return [result.subtype for result in results]


def test_results_keep_the_order_of_the_items_whichever_ends_first():
    last_has_begun, running, peaks = asyncio.Event(), set(), []

    async def work(ctx) -> str:
        running.add(ctx.message)
        peaks.append(len(running))
        if ctx.message == TEXTS[0]:
            await last_has_begun.wait()
        if ctx.message == TEXTS[-1]:
            last_has_begun.set()
        await asyncio.sleep(0)
        running.remove(ctx.message)
        return ctx.message

    assert [result.output for result in Router(Function("work", fn=work)).map(TEXTS, concurrency=3)] == TEXTS
    assert 1 < max(peaks) <= 3


def test_endless_items_are_read_as_needed_on_the_callers_thread():
    threads = []
    items = (threads.append(threading.current_thread()) or "hello" for _ in itertools.count())
    results = echoing()[0].map(items, concurrency=2)
    assert threads == []
    assert subtypes(itertools.islice(results, 3)) == ["success"] * 3
    results.close()
    assert (len(threads) <= 3 + 8, set(threads)) == (True, {threading.current_thread()})


def test_closing_cancels_the_open_runs_and_they_can_be_resumed():
    stuck = {"message 1", "message 2"}

    async def work(ctx) -> str:
        if ctx.message in stuck:
            await asyncio.Event().wait()
        return ctx.message

    async def items():
        for text in TEXTS:
            yield text

    async def take_one():
        async with aclosing(router.amap(items(), batch_id="b", concurrency=2)) as results:
            return await anext(results)

    router = Router(Function("work", fn=work))
    assert (asyncio.run(take_one()).output, router.runs(subtype="running")) == (TEXTS[0], [])
    stuck.clear()
    assert [result.output for result in router.map(TEXTS, batch_id="b")] == TEXTS


def test_a_known_batch_pays_only_for_new_items_and_tenants_do_not_share_one():
    router, sim = echoing()
    a, b, c = (Item(text, id=text) for text in "abc")
    list(router.map([a, b, a], batch_id="b"))
    assert ([result.output for result in router.map([c, b, a], batch_id="b")], len(sim.requests)) == (list("cba"), 3)
    assert ([result.tenant for result in router.map([a], batch_id="b", tenant="ann")], len(sim.requests)) == (
        ["ann"],
        4,
    )


def test_a_bad_item_fails_alone():
    router, _ = echoing()
    list(router.map(["first"], batch_id="b"))
    results = list(router.map(["edited", " ", None, Item("x", id=""), "fine"], batch_id="b"))
    assert subtypes(results) == ["error_rejected"] * 4 + ["success"]
    assert "another message" in results[0].reason


def test_the_cap_holds_across_passes_and_items_beyond_it_cost_no_request():
    handed_off = []
    router, sim = echoing(
        Prompt("echo", model="haiku", next=[Edge("person", on="error")]),
        Function("person", fn=lambda ctx: handed_off.append(1)),
    )
    items = [Item("word " * 200, id=str(number)) for number in range(30)]
    list(router.map(items[-2:], batch_id="b"))
    cap = Budget(usd=sim.bill * 6)
    results = list(router.map(items, batch_id="b", budget=cap, concurrency=1))

    left = [result for result in results if result.subtype != "success"]
    assert {(result.subtype, result.retryable) for result in left} == {("error_quota", True)}
    assert (subtypes([results[0], *results[-2:]]), handed_off) == (["success"] * 3, [])
    assert (sim.bill <= cap.usd, len(router.runs())) == (True, 30 - len(left) + 1)
    assert len(sim.counted) <= len(router.runs())

    paid = sim.bill
    assert (subtypes(router.map(items, batch_id="b", budget=cap)), sim.bill) == (subtypes(results), paid)
    assert (subtypes(router.map(items, batch_id="b", budget=Budget(usd=1))), len(sim.requests)) == (
        ["success"] * 30,
        30,
    )


@pytest.mark.parametrize(
    ("lease_seconds", "held_for", "subtype"), [(30, 0.3, "success"), (0.1, 600, "error_during_execution")]
)
def test_a_dead_workers_lease_is_waited_out_and_a_live_ones_is_not(lease_seconds, held_for, subtype):
    [result] = echoing()[0].map(["hello"], batch_id="b")
    store = MemoryStore()
    store.claim(Lease(result.run_id, held_for))
    router, _ = echoing(store=store, lease_seconds=lease_seconds)
    assert subtypes(router.map(["hello", "next"], batch_id="b")) == [subtype, "success"]


def test_a_missing_key_or_a_broken_store_ends_the_batch(tmp_path):
    class Full(SqliteStore):
        def append(self, lease, entries, info):
            raise StoreError("the disk is full")

    with pytest.raises(MissingKeyError):
        list(Router(Prompt("echo")).map(TEXTS))
    with pytest.raises(StoreError):
        list(echoing(store=Full(tmp_path / "runs.db"))[0].map(TEXTS))


def test_a_refused_key_ends_the_batch_before_it_fails_every_item():
    sim = Simulator(Fault.status(401), respond=lambda request: "hi")
    router = Router(Prompt("echo"), client=sim.async_client())
    with pytest.raises(MissingKeyError, match="401"):
        list(router.map(TEXTS, batch_id="b", concurrency=1))
    assert len(sim.requests) == 1
    assert subtypes(router.map(TEXTS, batch_id="b"))[1:] == ["success"] * 11


def test_a_reason_that_only_quotes_a_refused_key_or_the_cap_stops_nothing():
    quoting = Fault.status(400, message="the API answered 401; the cap on the batch is reached")
    router = Router(Prompt("echo"), client=Simulator(quoting, respond=lambda request: "hi").async_client())
    first, *rest = router.map(TEXTS, batch_id="b", concurrency=1)
    assert (first.subtype, first.cause, subtypes(rest)) == ("error_api", None, ["success"] * 11)


def test_items_read_before_their_source_fails_still_get_results():
    def items():
        yield from TEXTS[:3]
        raise OSError("gone")

    results = echoing()[0].map(items())
    assert [next(results).output for _ in range(3)] == TEXTS[:3]
    with pytest.raises(OSError, match="gone"):
        next(results)


@pytest.mark.parametrize(
    ("items", "options", "problem"),
    [
        ("hello", {}, "not str"),
        (pd.DataFrame({"text": TEXTS}), {}, "a DataFrame is a table; give one of its columns"),
        (TEXTS, {"budget": Budget(usd=1, tokens=5)}, "only usd; set tokens"),
        (TEXTS, {"budget": 1}, "must be a Budget"),
        (TEXTS, {"concurrency": 0}, "concurrency"),
    ],
)
def test_bad_options_are_refused_at_the_call(items, options, problem):
    with pytest.raises(InputError, match=problem):
        echoing()[0].map(items, **options)


def test_a_simulator_can_forget_its_requests():
    sim = Simulator("hi", keep_requests=False)
    result = Router(Prompt("echo"), client=sim.async_client()).run("hello")
    assert (result.output, sim.requests, sim.bill) == ("hi", [], result.cost_usd)


MODULE = """\
import tierroute
@tierroute.tool(writes=True)
def pay() -> str:
    with open("paid", "a") as file:
        file.write("x")
    return "paid"
"""
PAYING = "{version: 1, module: desk.py, permissions: {allow: [pay]}, steps: [{name: pay, kind: call, tool: pay}]}"


@pytest.fixture
def each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("desk.py").write_text(MODULE)
    Path("pay.yaml").write_text(PAYING)
    Path("echo.yaml").write_text("{version: 1, steps: [{name: echo, kind: prompt, model: haiku}]}")

    def each(table, *options, flow="pay.yaml", out="out.jsonl"):
        Path("in.csv").write_bytes(table.encode())
        return CliRunner().invoke(
            main, ["run", flow, "--each", "in.csv", "--out", out, *options], catch_exceptions=False
        )

    return each


def written():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def writes():
    return len(Path("paid").read_text())


def test_each_writes_a_line_for_every_row_and_a_summary(each):
    ran = each("Ref,Body\n7,hello\n8,\n", "--text-column", "body", "--id-column", "ref", "--simulate", "--json")
    lines = [(line["line"], line["id"], line["subtype"], line["output"], line["simulated"]) for line in written()]
    assert lines == [(2, "7", "success", "paid", True), (3, "8", "error_rejected", None, True)]
    assert (ran.exit_code, json.loads(ran.stdout)["subtypes"]) == (1, {"success": 1, "error_rejected": 1})
    assert (ran.stderr.count("\n"), "runs.db" in ran.stderr) == (1, True)


def test_a_column_of_ids_reaches_the_results_unasked_but_rows_stay_known_by_their_text(each):
    each("ID,text\n1,broken\n2,late\n")
    each("ID,text\n1,late\n2,broken\n")
    assert ([(line["id"], line["text"]) for line in written()], writes()) == ([("1", "late"), ("2", "broken")], 2)


def test_each_resumes_after_the_file_is_sorted_added_to_and_saved_another_way(each):
    each('text\nb\n"a\nz"\nb\n')
    ran = each('\ufeffText;note\r\nnew;\r\n"a\r\nz";\r\nb;\r\nb;\r\n')
    assert (ran.exit_code, "4 rows, 3 already begun" in ran.stderr, writes()) == (0, True, 4)


def test_a_row_that_may_have_been_edited_is_not_written_again_unasked(each):
    each("text\nbroken\nlate\n")
    ran = each("text\nbroken!\nlate\n")
    assert (ran.exit_code, "--accept-changes" in ran.stderr, writes()) == (2, True, 2)
    assert (each("text\nbroken!\nlate\n", "--accept-changes").exit_code, writes()) == (0, 3)


def test_an_edited_row_with_an_id_fails_and_a_changed_workflow_is_announced(each):
    each("id,text\n1,broken\n2,late\n", "--id-column", "id")
    Path("pay.yaml").write_text(PAYING.replace("name: pay", "name: refund"))
    ran = each("id,text\n1,broken!\n2,late\n", "--id-column", "id")
    assert [line["subtype"] for line in written()] == ["error_rejected", "success"]
    assert ("workflow has changed" in ran.stderr, writes()) == (True, 2)


def test_a_live_batch_takes_nothing_from_a_simulated_one_and_its_failure_spares_the_output(each):
    each("text\nhello\n", "--simulate", "--batch-id", "b", flow="echo.yaml")
    before = written()
    ran = each("text\nhello\n", "--batch-id", "b", flow="echo.yaml")
    assert (ran.exit_code, "no API key" in ran.stderr, written()) == (2, True, before)
    assert list(Path().glob("*.partial")) == []


def test_each_goes_on_under_a_higher_cap(each):
    each("text\na\nb\n", "--simulate", "--max-usd", "0", flow="echo.yaml")
    stopped = [(line["subtype"], line["cause"], line["retryable"]) for line in written()]
    assert stopped == [("error_quota", "batch_cap", True)] * 2
    assert each("text\na\nb\n", "--simulate", "--max-usd", "1", flow="echo.yaml").exit_code == 0


def test_csv_cells_are_never_formulas(each):
    each("text\n=1+1\nCafé\n", out="out.csv")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["text"] for row in csv.DictReader(file)] == ["'=1+1", "Café"]


@pytest.mark.parametrize(
    ("table", "out", "problem"),
    [
        ("id,text\n1,a\n", "./in.csv", "would overwrite"),
        ("id,text\n1,a\n", "out.txt", ".jsonl or .csv"),
        ("id,text\n1,a\n", "nowhere/out.csv", "cannot write"),
        ("id,text\n1,a\n1,b\n", "out.csv", "lines 2 and 3 have the same id"),
        ("id,text\n1,a\n,b\n", "out.csv", "line 3 has no id"),
        ("id,text\n1,a\n2,b,c\n", "out.csv", "line 3"),
        ("id,text\n", "out.csv", "no rows"),
    ],
)
def test_a_bad_table_or_output_is_refused_before_any_row_runs(each, table, out, problem):
    ran = each(table, "--id-column", "id", out=out)
    assert (ran.exit_code, Path("paid").exists(), Path("in.csv").read_text()) == (2, False, table)
    assert problem in ran.stderr
