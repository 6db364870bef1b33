"""`tierroute audit`, on stores that routers have filled."""

import json
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from support import ruling

from tierroute import Each, Edge, Function, Prompt, Ref, Review, Router, SqliteStore
from tierroute.cli import main
from tierroute.router.store import Lease
from tierroute.schemas.runs import Hop, RunRoute, SampleLine
from tierroute.testing import Fault, Reply, Simulator

pytest_plugins = ["server_fixtures"]

MONDAY = datetime(2026, 11, 2, tzinfo=UTC)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIERROUTE_STORE", "runs.db")


def respond(request):
    """The message says what the reviewer does."""
    if "haiku" in request.model:
        return "An answer."
    if "REFUSE" in request.text:
        return Reply("No.", stop_reason="refusal")
    if "OUTAGE" in request.text and "opus" in request.model:
        return Fault.status(529)
    if "BACK" in request.text and "sent_back" in json.dumps(request.schema):
        return ruling("sent_back")
    return ruling("replaced", "Better.") if "WRONG" in request.text else ruling("upheld")


def desk(rate=1, store="runs.db", **options):
    review = Review("review", send_back="answer", fallback=["sonnet"])
    steps = Prompt("answer", model="haiku", next=Edge("review", sample=rate)), review
    return Router(*steps, client=Simulator(respond=respond).async_client(), store=store, retries=0, **options)


def command(*words):
    return CliRunner().invoke(main, ["audit", *map(str, words)])


def audit(*words):
    result = command("--json", *words)
    found = json.loads(result.stdout)
    assert result.exit_code == {"ok": 0, "alarm": 1, "too_little_data": 3}[found["status"]]
    return found


def total(*words):
    [edge] = audit(*words)["sampled_edges"]
    return edge["total"]


def list_runs(*routes, **fields):
    """Many live runs, an hour apart, as a router would list them but in a fraction of the time."""
    router = Router(Function("a", lambda ctx: "done"))
    like = router.status(router.run("Go.").run_id)
    with closing(SqliteStore("runs.db")) as store:
        for number, route in enumerate(routes):
            own = {"run_id": f"listed-{number}", "started_at": MONDAY + timedelta(hours=number), "cost_usd": 1}
            store.claim(lease := Lease(own["run_id"], 60))
            # As `running`, since the store waits for the disk otherwise.
            store.append(lease, [], like.model_copy(update=own | {"route": route, "subtype": "running"} | fields))


def sampled(outcome, count, rate=0.5):
    return [RunRoute([Hop("answer", None, False)], [SampleLine("answer", "review", "", rate, outcome)])] * count


def going(to, count):
    return [RunRoute([Hop("triage", to, False)], [])] * count


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_each_kind_of_review_is_counted_once_and_forks_not_at_all(kind, request):
    place = "runs.db" if kind == "sqlite" else request.getfixturevalue("url")
    router = desk(store=place)
    results = [router.run(text) for text in ("Fine.", "Fine.", "WRONG", "BACK", "REFUSE", "OUTAGE WRONG")]
    assert results[3].path == ["answer", "review"] * 2
    router.fork(results[2].run_id, at="review")
    found = audit("--store", place, "--max-overturned", 0.05)
    assert (found["status"], found["simulated"], found["runs"], found["forks_left_out"]) == (
        "too_little_data",
        True,
        6,
        1,
    )
    counts = {"runs": 6, "reviews": 4, "overturned": 2, "failed": 1, "open": 0, "by_fallback": 1, "rate": 0.5}
    assert found["sampled_edges"][0]["total"].items() >= (counts | {"overturned_by_fallback": 1}).items()


def test_a_review_that_is_under_way_is_open():
    seen = []

    def look(request):
        if "opus" in request.model:
            seen.append(total())
        return respond(request)

    desk().with_options(client=Simulator(respond=look).async_client()).run("Fine.")
    assert (seen[0]["open"], seen[0]["rate"], total()["open"], total()["rate"]) == (1, None, 0, 0)


def test_a_failed_review_counts_once_it_is_resumed():
    client = Simulator("An answer.", Fault.status(529), Fault.status(529), ruling("replaced", "Better.")).async_client()
    router = desk().with_options(client=client)
    failed = router.run("Go.")
    assert (total()["failed"], total()["overturned"]) == (1, 0)
    router.resume(failed.run_id).unwrap()
    assert (total()["failed"], total()["overturned"]) == (0, 1)


def test_the_items_of_a_run_are_one_piece_of_evidence():
    steps = Function("list", lambda ctx: ["Fine.", "WRONG", "Fine."], next="each")
    inner, client = desk(store=None), Simulator(respond=respond).async_client()
    Router(steps, Each("each", over=Ref("list"), run=inner), client=client, store="runs.db").run("Go.").unwrap()
    [edge] = audit()["sampled_edges"]
    assert (edge["step"], edge["total"]["reviews"], edge["total"]["overturned"]) == ("each/answer", 1, 1)


def test_runs_are_filtered_and_told_apart_by_version():
    desk(name="desk", version="1").run("Fine.", tenant="acme", tags={"channel": "mail"})
    desk(name="desk", version="2").run("WRONG")
    desk(name="other").run("Fine.")
    [edge] = audit("--name", "desk")["sampled_edges"]
    assert [(row["version"], row["rate"]) for row in edge["by_version"]] == [("1", 0), ("2", 1)]
    assert [edge["name"] for edge in audit()["sampled_edges"]] == ["desk", "other"]
    for flags in (["--version", 2], ["--tenant", "acme"], ["--tag", "channel=mail"]):
        assert audit(*flags)["runs"] == 1
    assert (audit("--since", "1h")["runs"], audit("--until", "1h")["runs"]) == (3, 0)


def test_a_run_that_is_listed_without_its_route_is_read_from_its_journal():
    router = desk()
    run_id = router.run("WRONG").run_id
    before = audit()
    with closing(SqliteStore("runs.db")) as store:
        store.claim(lease := Lease(run_id, 60))
        store.append(lease, [], store.info(run_id).model_copy(update={"route": None}))
    assert audit() == before


def test_simulated_runs_are_marked_and_never_mixed_with_live_ones():
    desk().run("WRONG")
    shown = command().stdout
    assert shown.startswith("SIMULATED")
    assert "disagreement with the reviewer" in shown
    list_runs(*sampled("upheld", 2))
    assert audit().items() >= {"simulated": False, "runs": 2, "simulated_left_out": 1}.items()
    assert total()["overturned"] == 0


def test_all_is_well_only_once_the_interval_is_within_the_limit():
    list_runs(*sampled("upheld", 200))
    assert audit("--max-overturned", 0.05)["status"] == "ok"
    assert audit("--max-overturned", 0.02)["status"] == "too_little_data"
    assert "--max-overturned" in audit()["reasons"][0]
    weeks = audit()["sampled_edges"][0]["by_week"]
    assert [(row["week"], row["reviews"]) for row in weeks] == [("2026-W45", 168), ("2026-W46", 32)]


def test_a_late_rise_is_an_alarm_though_the_whole_is_within_the_limit():
    list_runs(*sampled("upheld", 1200), *sampled("overturned", 12))
    found = audit("--max-overturned", 0.05)
    [edge] = found["sampled_edges"]
    assert edge["total"]["interval"][1] < 0.05
    assert edge["rise"] == {"since": "2026-12-22T00:00:00Z", "reviews": 12, "overturned": 12}
    assert found["status"] == "alarm"
    assert command("--max-overturned", 0.05).stdout.startswith("ALARM")


@pytest.mark.parametrize("outcome", ["failed", "open", "fallback_upheld", "fallback_overturned"])
def test_reviews_with_no_verdict_neither_raise_an_alarm_nor_hide_one(outcome):
    list_runs(*sampled("upheld", 600), *sampled(outcome, 12))
    found = audit("--max-overturned", 0.1)
    assert found["status"] == "too_little_data"
    assert "could be hiding a rise" in found["reasons"][0]
    assert total()["interval"][0] == 0
    assert total()["interval"][1] > 12 / 612


def test_old_reviews_do_not_vouch_for_a_deploy_that_lost_the_edge():
    list_runs(*sampled("upheld", 48), *[RunRoute([Hop("answer", None, False)], [])] * 100, subtype="success")
    found = audit("--max-overturned", 0.3)
    assert found["status"] == "too_little_data"
    assert found["sampled_edges"][0]["lapse"] == {"since": "2026-11-03T23:00:00Z", "runs": 100}
    assert "none of the 100 runs since 2026-11-03 23:00 UTC has matched" in found["reasons"][0]
    assert audit("--max-overturned", 0.3, "--until", "2026-11-07")["status"] == "ok"


def test_runs_that_are_under_way_are_no_lapse():
    list_runs(*sampled("upheld", 48), *going("answer", 100))
    assert audit("--max-overturned", 0.3)["status"] == "ok"


def test_nor_is_a_gap_in_an_edge_that_seldom_matches():
    list_runs(*(sampled("upheld", 1) + going("other", 100)) * 2, subtype="success")
    assert audit()["sampled_edges"][0]["lapse"] is None


def test_a_new_sample_rate_does_not_tilt_the_estimate():
    good = sampled("upheld", 90, 0.9) + sampled("not_drawn", 10, 0.9)
    bad = sampled("upheld", 5, 0.1) + sampled("overturned", 5, 0.1) + sampled("not_drawn", 90, 0.1)
    list_runs(*good, *bad)
    assert total()["rate"] == pytest.approx(0.45)  # Of the reviews, only 5% overturned.
    assert total()["interval"][0] < 0.45 < total()["interval"][1]


def test_a_shift_in_traffic_is_an_alarm_with_no_review_at_all():
    list_runs(*(going("cheap", 9) + going("dear", 1)) * 40, *(going("cheap", 1) + going("dear", 1)) * 200)
    found = audit()
    shift = {"since": "2026-11-18T16:00:00Z", "before": 0.1, "after": 0.5}
    assert (found["status"], found["traffic"][1]["shift"]) == ("alarm", shift)
    assert "triage -> dear: its share of the step's runs went from 10.0% to 50.0%" in found["reasons"][1]
    assert audit("--max-shift", 0.4)["status"] == audit("--since", "2026-11-19")["status"] == "ok"
    assert audit("--max-shift", 0.4, "--max-overturned", 0.05)["status"] == "too_little_data"
    assert audit("--since", "2026-12-01")["status"] == "too_little_data"


def test_traffic_is_counted_as_if_no_sample_were_taken_and_failures_are_in_it():
    def first(ctx):
        return 1 / len(ctx.message.strip("."))

    for rate in (0, 1):
        steps = Function("a", first, next=[Edge("x", sample=rate), "b"]), Function("x", first), Function("b", first)
        router = Router(*steps, store="runs.db")
        router.run("Go.")
    router.run(".")
    found = audit()
    shares = {(edge["step"], edge["to"], edge["failed"]): edge["share"] for edge in found["traffic"]}
    assert shares == {("a", "b", False): 2 / 3, ("a", None, True): 1 / 3, ("b", None, False): 1}
    assert found["sampled_edges"] == []


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--store", "typo.db"], "there is no store"),
        (["--max-overturned", 5], "such as 0.05, not 5"),
        (["--max-overturned", "nan"], "--max-overturned"),
        (["--max-shift", -1], "--max-shift"),
    ],
)
def test_a_fault_is_no_alarm(flags, complaint):
    SqliteStore("runs.db").close()
    result = command(*flags)
    assert (result.exit_code, complaint in result.stderr) == (2, True)


def test_nor_is_a_crash(monkeypatch):
    SqliteStore("runs.db").close()
    monkeypatch.setattr(SqliteStore, "runs", lambda *_: 1 / 0)
    assert command().exit_code == 2
