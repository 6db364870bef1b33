"""Routers with names on one store, the tags of runs, and the status of a run under way."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tierroute import (
    Ask,
    Function,
    InputError,
    Item,
    MemoryStore,
    Prompt,
    Router,
    RunBusyError,
    SqliteStore,
    UnknownRunError,
    WorkflowError,
)
from tierroute.router.store import RunQuery
from tierroute.testing import Simulator


class OldStore(MemoryStore):
    """It knows only the fields that a query had in the first release."""

    def runs(self, query):
        known = ("subtype", "tenant", "origin", "after", "limit")
        return super().runs(RunQuery(**{name: getattr(query, name) for name in known}))


@pytest.fixture(params=["memory", "sqlite", "old"])
def store(request, tmp_path):
    makers = {"memory": MemoryStore, "sqlite": lambda: SqliteStore(tmp_path / "runs.db"), "old": OldStore}
    return makers[request.param]()


def asking(store, name=None, **options):
    steps = Ask("ask", question="Which?", next="done"), Function("done", lambda context: f"by {name}")
    return Router(*steps, store=store, name=name, **options)


def finished(router, run_id, **options):
    router.run("Hello.", run_id=run_id, **options)
    return router.resume(run_id, reply="That one.")


def ids(infos):
    return [info.run_id for info in infos]


def test_a_run_carries_its_name_version_and_tags(store):
    router = asking(store, "desk", version="2026-12")
    result = finished(router, "r", tags={"channel": "mail"})
    for told in (result, router.get("r"), router.status("r"), *router.runs()):
        assert (told.name, told.version, told.tags, told.thread) == ("desk", "2026-12", {"channel": "mail"}, None)


def test_a_run_keeps_the_version_that_started_it_and_a_fork_gets_the_new_one(store):
    old = asking(store, "desk", version="1")
    old.run("Hello.", run_id="r", tags={"a": "b"})
    new = old.with_options(version="2")
    assert new.workflow.digest == asking(store).workflow.digest
    assert new.resume("r", reply="That one.").version == "1"
    fork = new.fork("r", at="done")
    assert (fork.name, fork.version, fork.tags) == ("desk", "2", {"a": "b"})


@pytest.mark.parametrize(
    "verb",
    [
        lambda router: router.get("r"),
        lambda router: router.status("r"),
        lambda router: router.resume("r", reply="That one."),
        lambda router: router.fork("r", at="ask"),
        lambda router: router.export("r"),
        lambda router: router.delete("r"),
    ],
)
def test_the_run_of_another_name_is_refused(store, verb):
    summarizer = asking(store, "summarizer")
    summarizer.run("Hello.", run_id="r")
    before = summarizer.export("r")
    with pytest.raises(UnknownRunError, match="belongs to the router 'summarizer', and this one is 'translator'"):
        verb(asking(store, "translator"))
    assert summarizer.export("r") == before


@pytest.mark.parametrize("name", ["translator", None])
def test_a_known_id_of_another_name_is_refused_alone_and_in_a_batch(store, name):
    summarizer, other = asking(store, "summarizer"), asking(store, name)
    finished(summarizer, "r")
    with pytest.raises(InputError, match="belongs to the router 'summarizer'"):
        other.run("Hello.", run_id="r")
    list(summarizer.map(["Hello."], batch_id="night"))
    [result] = other.map(["Hello."], batch_id="night")
    assert (result.subtype, "belongs to the router 'summarizer'" in result.reason) == ("error_rejected", True)


def test_another_tenant_does_not_learn_whose_a_run_is(store):
    asking(store, "summarizer").run("Hello.", run_id="r", tenant="acme")
    with pytest.raises(UnknownRunError, match="has no run 'r'"):
        asking(store, "translator").get("r", tenant="other")


def test_a_named_router_lists_and_prunes_only_its_own(store):
    desk, other = asking(store, "desk"), asking(store, "other")
    finished(desk, "own", tenant="acme")
    finished(asking(store), "nameless", tenant="acme")
    finished(other, "theirs", tenant="acme")
    other.run("Hello.", run_id="their open one", tenant="acme")
    assert ids(desk.runs()) == ids(desk.runs(limit=1)) == ids(asyncio.run(desk.aruns())) == ["own"]
    assert desk.resume(tenant="acme").run_id == "own"
    assert desk.prune(older_than=timedelta(0)) == 1
    assert ids(asking(store).runs()) == ["their open one", "theirs", "nameless"]


def test_a_router_that_gains_a_name_finds_and_finishes_its_open_runs(store):
    asking(store).run("Hello.", run_id="before")
    desk = asking(store, "desk")
    desk.run("Hello.", run_id="after")
    assert ids(desk.runs(subtype="paused")) == ids(desk.runs()) == ["after", "before"]
    assert desk.resume("before", reply="That one.").output == "by desk"
    assert (ids(desk.runs()), desk.get("before").name) == (["after"], None)


def test_a_router_with_no_name_reads_every_run_but_goes_on_with_no_named_one(store):
    asking(store, "desk").run("Hello.", run_id="r")
    nameless = asking(store)
    assert (ids(nameless.runs()), nameless.get("r").subtype) == (["r"], "paused")
    for verb in (lambda: nameless.resume("r", reply="That one."), lambda: nameless.fork("r", at="ask")):
        with pytest.raises(WorkflowError, match="run 'r' belongs to the router 'desk', and this one has no name"):
            verb()
    assert ids(nameless.runs(subtype="paused")) == ["r"]


def test_runs_are_found_by_version_tags_and_time(store):
    desk = asking(store, "desk", version="1")
    desk.run("Hello.", run_id="a", tags={"channel": "mail", "plan": "pro"})
    desk.run("Hello.", run_id="b", tags={"channel": "mail 2"})
    desk.with_options(version="2").run("Hello.", run_id="c", tags={"channel": "mail"})
    start = desk.status("b").started_at
    assert ids(desk.runs(version="1")) == ["b", "a"]
    assert ids(desk.runs(tags={"channel": "mail"})) == ["c", "a"]
    assert ids(desk.runs(tags={"channel": "mail", "plan": "pro"}, limit=1)) == ["a"]
    assert ids(desk.runs(tags={"channel": "%"})) == ids(desk.runs(thread="c7")) == []
    assert (ids(desk.runs(since=start)), ids(desk.runs(until=start))) == (["c", "b"], ["a"])
    with pytest.raises(InputError, match="since must be a datetime with a time zone"):
        desk.runs(since=datetime.now(UTC).replace(tzinfo=None))


def test_an_items_tags_outrank_those_of_its_batch():
    items = ["One.", Item("Two.", id="2", tags={"lang": "fr"}), Item("Three.", id="3", tags={"lang": 3})]
    one, two, three = asking(None).map(items, tags={"job": "night", "lang": "en"})
    assert (one.tags, two.tags) == ({"job": "night", "lang": "en"}, {"job": "night", "lang": "fr"})
    assert (three.subtype, "the tag 'lang' must be text" in three.reason) == ("error_rejected", True)


@pytest.mark.parametrize(
    ("tags", "problem"),
    [
        (["a"], "must be a dict"),
        ({str(number): "x" for number in range(33)}, "can have 32 tags, not 33"),
        ({"a=b": "c"}, "with no '='"),
        ({"k" * 65: "c"}, "1 to 64"),
        ({"a": "b\nc"}, "printable"),
        ({"a": "b" * 257}, "1 to 256"),
    ],
)
def test_bad_tags_are_refused_before_anything_is_stored(tags, problem):
    router = asking(None)
    with pytest.raises(InputError, match=problem):
        router.run("Hello.", tags=tags)
    assert router.runs() == []


@pytest.mark.parametrize("options", [{"name": ""}, {"name": "a\nb"}, {"version": 2}])
def test_a_bad_name_or_version_is_refused(options):
    with pytest.raises(WorkflowError, match="expected text of 1 to 256 printable characters"):
        asking(None).with_options(**options)


def test_a_workflow_file_gives_a_name_and_a_version(tmp_path):
    path, steps = tmp_path / "flow.yaml", "steps: [{name: ask, kind: ask, question: Which}]"
    path.write_text(f"version: 1\nname: desk\nrouter_version: '1.10'\n{steps}")
    assert (Router.from_file(path).setup.name, Router.from_file(path).setup.version) == ("desk", "1.10")
    assert Router.from_file(path, version="2").setup.version == "2"
    path.write_text(f"version: 1\nrouter_version: 1.10\n{steps}")
    with pytest.raises(WorkflowError, match=r"flow.yaml:2.*put it in quotes"):
        Router.from_file(path)


def test_the_status_of_a_running_run_has_its_step_and_its_cost_so_far(store):
    has_begun, may_end = threading.Event(), threading.Event()

    def slow(context):
        has_begun.set()
        return may_end.wait(30)

    steps = Prompt("draft", model="haiku", next="send"), Function("send", slow)
    router = Router(*steps, store=store, client=Simulator(respond=lambda request: "Hi.").async_client())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(router.run, "Hello.", run_id="r")
        try:
            assert has_begun.wait(30)
            status = router.status("r")
            assert asyncio.run(router.astatus("r")) == status
            with pytest.raises(RunBusyError):
                router.get("r")
        finally:
            may_end.set()
    assert (status.subtype, status.step) == ("running", "send")
    assert status.cost_usd == running.result().cost_usd > 0
