"""Choosing, grouping and exporting stored runs, and naming a router that is built in Python."""

import csv
import json
import sys
import time
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import postgres_fixture
import pytest
import store_fixture
from click.testing import CliRunner
from servers import sql

from tierroute import PostgresStore, Prompt, Router, SqliteStore, StoreError
from tierroute.cli import main
from tierroute.router.store.access import open_place
from tierroute.testing import Simulator

pytest_plugins = ["server_fixtures"]

APP = """\
from tierroute import Ask, Prompt, Router

print("noise")
steps = [Ask("ask", question="Which order?", next="answer"), Prompt("answer", model="haiku")]
router = Router(*steps, name="desk")
other = Router(*steps, name="other")
stored = Router(*steps, store="own.db")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIERROUTE_STORE", "runs.db")
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("app.py").write_text(APP)


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, monkeypatch):
    place = "runs.db" if request.param == "sqlite" else request.getfixturevalue("url")
    monkeypatch.setenv("TIERROUTE_STORE", place)
    return place


@pytest.fixture
def costs(place, monkeypatch):
    """Three runs, either side of a new year, and what each cost."""
    client = Simulator(respond=lambda request: "Hi.").async_client()
    router = Router(Prompt("answer", model="haiku"), client=client, store=place)
    runs = [
        ("a", "2025-12-31T23:30", "desk", "1", {"channel": "mail"}),
        ("b", "2026-01-01T00:30", "desk", "2", {"channel": "=1+1", "plan": "pro"}),
        ("c", "2026-01-05T09:00", "translator", "1", {}),
    ]
    costs = {}
    for run_id, moment, name, version, tags in runs:
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp)
            named = router.with_options(name=name, version=version)
            costs[run_id] = named.run("Hello. " * 9 * (len(costs) + 1), run_id=run_id, tags=tags).cost_usd
    router.setup.store.close()
    return costs


def tierroute(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def data(*arguments):
    return json.loads(tierroute(*arguments, "--json").stdout)


def rows_of(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def forbid_journals(monkeypatch):
    for store in (SqliteStore, PostgresStore):
        monkeypatch.setattr(store, "read", lambda *_: pytest.fail("a journal was read"))


def test_lists_sums_and_exports_take_the_same_filters(costs):
    filters = {
        "--name desk": "ba",
        "--version 1": "ca",
        "--tag channel=mail": "a",
        "--tag plan=pro --tag channel==1+1": "b",
        "--tag channel=mai": "",
        "--thread c7": "",
        "--kind call": "",
        "--since 2026-01-01": "cb",
        "--until 2026-01-01T01:30+01:00": "a",
        "--since 9999w --until 1s --name translator": "c",
    }
    for flags, wanted in filters.items():
        assert [run["run_id"] for run in data("runs", *flags.split())["runs"]] == list(wanted), flags
        total = data("runs", "cost", *flags.split())["simulated"]["total"]
        assert total["cost_usd"] == float(sum(costs[run_id] for run_id in wanted)), flags
        assert len(tierroute("runs", "export", *flags.split()).stdout.splitlines()) == len(wanted), flags


def test_runs_and_costs_are_grouped_with_no_journal_read(costs, monkeypatch):
    forbid_journals(monkeypatch)
    groupings = {
        "name": {"desk": "ab", "translator": "c"},
        "version": {"1": "ac", "2": "b"},
        "tag:channel": {None: "c", "=1+1": "b", "mail": "a"},
        "thread": {None: "abc"},
        "hour": {"2025-12-31T23:00Z": "a", "2026-01-01T00:00Z": "b", "2026-01-05T09:00Z": "c"},
        "week": {"2026-W01": "ab", "2026-W02": "c"},
        "month": {"2025-12": "a", "2026-01": "bc"},
    }
    for by, groups in groupings.items():
        wanted = [(key, len(ids), float(sum(costs[run_id] for run_id in ids))) for key, ids in groups.items()]
        summed = data("runs", "cost", "--by", by)["simulated"]["groups"]
        assert [(group[by], group["calls"], group["cost_usd"]) for group in summed] == wanted
        counted = data("runs", "--by", by)["groups"]
        assert [(group[by], group["succeeded"], group["simulated_usd"]) for group in counted] == wanted


def test_csv_has_exact_costs_and_no_formula(costs):
    tierroute("runs", "cost", "--by", "tag:channel", "--csv", "cost.csv")
    rows = [(row["tag:channel"], row["simulated"], Decimal(row["cost_usd"])) for row in rows_of("cost.csv")]
    assert rows == [("", "true", costs["c"]), ("'=1+1", "true", costs["b"]), ("mail", "true", costs["a"])]
    tierroute("runs", "--name", "desk", "--csv", "runs.csv")
    _, first = rows_of("runs.csv")
    assert (first["run_id"], first["version"], json.loads(first["tags"])) == ("a", "1", {"channel": "mail"})
    tierroute("runs", "--by", "name", "--csv", "names.csv")
    assert [(row["name"], row["runs"]) for row in rows_of("names.csv")] == [("desk", "2"), ("translator", "1")]


def test_a_list_is_cut_at_50_only_where_it_is_printed():
    router = Router(Prompt("answer", model="haiku"), client=Simulator().async_client(), store="runs.db")
    list(router.map(["Hello."] * 51))
    tierroute("runs", "--csv", "runs.csv")
    assert (len(rows_of("runs.csv")), data("runs", "--by", "kind")["groups"][0]["runs"]) == (51, 51)
    assert len(data("runs")["runs"]) == 50


def test_tables_show_names_and_prune_takes_one(costs):
    assert "translator" in tierroute("runs").stdout
    assert "channel=mail" in tierroute("runs", "show", "a").stdout
    assert tierroute("runs", "--by", "name").stdout.splitlines()[1].split()[:5] == ["desk", "2", "2", "0", "0"]
    assert data("runs", "prune", "--older-than", "1d", "--name", "desk") == {"deleted": 2}
    assert [run["run_id"] for run in data("runs")["runs"]] == ["c"]


@pytest.mark.parametrize("version", [1, 2])
def test_the_journals_of_an_older_release_are_read_once(place, version, monkeypatch):
    if place == "runs.db":
        store_fixture.restore(version, place)
    else:
        sql(place, postgres_fixture.fixture_of(version).read_text(encoding="utf-8"))
    listed, first = data("runs"), data("runs", "cost", "--by", "step", "--by", "day")
    assert first["simulated"]["total"]["cost_usd"] == pytest.approx(sum(run["cost_usd"] for run in listed["runs"]))
    assert first["simulated"]["total"]["calls"] > 0
    forbid_journals(monkeypatch)
    assert (data("runs"), data("runs", "cost", "--by", "step", "--by", "day")) == (listed, first)


def test_an_older_store_that_cannot_be_written_is_still_summed(monkeypatch, caplog):
    def refuse(*_):
        raise StoreError("the store is read-only")

    open_place(store_fixture.restore(2, "runs.db")).close()
    with monkeypatch.context() as patch:
        patch.setattr(SqliteStore, "relist", refuse)
        summed = data("runs", "cost")
    assert (summed, "is read-only" in caplog.text) == (data("runs", "cost"), True)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("runs --since yesterday", "--since needs a time such as"),
        ("runs cost --until 99999999w", "--until needs a time such as"),
        ("runs --tag mail", "--tag needs KEY=VALUE"),
        ("runs --tag a=b --tag a=c", "two values"),
        ("runs cost --by tag:", "or tag:KEY"),
        ("runs --csv out.csv --json", "give --csv or --json, not both"),
        ("runs cost --csv runs.db", "would overwrite runs.db, which is the store"),
        ("runs export r --name desk", "not both"),
        ("check app.py", "as in app.py:router"),
        ("check app.py:steps", "must be a Router, and is a list"),
        ("check app.py:routr", "has no 'routr'"),
        ("check gone.py:router", "gone.py failed to load"),
    ],
)
def test_bad_flags_are_refused(line, problem):
    result = tierroute(*line.split())
    assert (result.exit_code, problem in " ".join(result.stderr.split())) == (2, True), result.stderr


def test_a_router_in_python_is_checked_run_and_resumed_from_another_folder(tmp_path, monkeypatch):
    assert data("check", "app.py:router")["paths"][0]["steps"] == ["ask", "answer"]
    paused = data("run", "app.py:router", "It broke.", "--simulate", "--tag", "channel=mail")
    assert (paused["name"], paused["tags"]) == ("desk", {"channel": "mail"})
    reply = ["runs", "reply", paused["run_id"], paused["pending"][0]["id"], "A1", "--store", str(tmp_path / "runs.db")]
    assert "belongs to the router 'desk'" in tierroute(*reply, "--flow", "app.py:other").stderr
    monkeypatch.chdir(tmp_path.parent)
    result = data(*reply)
    assert (result["subtype"], result["simulated"]) == ("success", True)


def test_a_router_with_its_own_store_is_not_run_on_the_default_one(monkeypatch):
    monkeypatch.delenv("TIERROUTE_STORE")
    assert "has a store of its own" in tierroute("run", "app.py:stored", "It broke.", "--simulate").stderr
    assert data("run", "app.py:stored", "It broke.", "--simulate", "--store", "own.db")["subtype"] == "paused"


def test_a_flag_switches_an_open_run_to_the_new_model():
    steps = "[{name: agent, kind: loop, model: MODEL, next: ask}, {name: ask, kind: ask, question: Which}]"
    Path("flow.yaml").write_text(f"version: 1\nsteps: {steps.replace('MODEL', 'haiku')}")
    paused = data("run", "flow.yaml", "It broke.", "--simulate")
    Path("flow.yaml").write_text(f"version: 1\nsteps: {steps.replace('MODEL', 'sonnet')}")
    reply = ["runs", "reply", paused["run_id"], paused["pending"][0]["id"], "A1"]
    assert "--switch-model" in tierroute(*reply).stderr
    assert data(*reply, "--switch-model")["subtype"] == "success"
    assert "to claude-sonnet" in tierroute("runs", "show", paused["run_id"]).stdout


@pytest.mark.parametrize(("name", "is_told"), [("desk", False), ("dsek", True)])
def test_a_sum_of_no_runs_says_so(name, is_told):
    Router(Prompt("answer"), client=Simulator("Hi.").async_client(), name="desk", store="runs.db").run("Hi.")
    assert ("No runs were found" in CliRunner().invoke(main, ["runs", "cost", "--name", name]).stderr) == is_told
