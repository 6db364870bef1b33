"""The example service, as two real uvicorn processes on one store. Every reply here is simulated."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx2
import pytest

from tierroute import Function, Router, SqliteStore
from tierroute.examples.service import from_environment
from tierroute.router.store import Lease

CALLERS = {
    "inbox": {"name": "inbox", "tenant": "acme"},
    "ana": {"name": "Ana", "tenant": "acme", "may_decide": True},
    "rival": {"name": "Rex", "tenant": "rival", "may_decide": True},
}
POSTAGE = {"text": "AO-20117 has a cracked hinge, photo attached. Please refund my $8.50 postage."}
UVICORN = [sys.executable, "-m", "uvicorn", "--factory", "tierroute.examples.service:from_environment", "--port", "0"]


class Worker:
    def __init__(self, process, log):
        self._process, self._log = process, log

    @property
    def url(self):
        deadline = time.monotonic() + 120
        while not (running := re.search(r"running on (\S+) ", self._log.read_text())):
            assert self._process.poll() is None, self._log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return running[1]

    def send(self, method, path, body=None, token="ana"):
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        url = f"{self.url}/messages/{path}"
        return httpx2.request(method, url, content=content, headers=headers, timeout=120, trust_env=False, verify=False)

    def pause(self, message_id):
        """The answer that would approve the refund."""
        response = self.send("PUT", message_id, POSTAGE, token="inbox")
        assert response.status_code == 202
        return {"id": response.json()["pending"][0]["id"], "approve": True}


@contextmanager
def started(store, log):
    environment = {"DESK_STORE": str(store), "DESK_CALLERS": json.dumps(CALLERS), "HOME": str(store.parent)}
    with log.open("w") as file, subprocess.Popen(UVICORN, env=environment, stdout=file, stderr=file) as process:
        try:
            yield Worker(process, log)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("service") / "runs.db"


@pytest.fixture(scope="module")
def workers(store):
    with ExitStack() as stack:
        yield [stack.enter_context(started(store, store.with_name(f"{name}.log"))) for name in "ab"]


def entries(store, run_id, kind):
    journal = Router(Function("read", fn=lambda ctx: None), store=store).export(run_id)["journal"]
    return [entry for entry in journal if entry["kind"] == kind]


def writes(store, run_id):
    return [entry["call"]["name"] for entry in entries(store, run_id, "write_started")]


def test_it_binds_to_loopback(workers):
    assert {httpx2.URL(worker.url).host for worker in workers} == {"127.0.0.1"}


def test_a_message_pauses_at_one_worker_and_is_approved_at_another(workers, store):
    first, second = workers
    paused = first.send("PUT", "m1", POSTAGE, token="inbox")
    [pending] = paused.json()["pending"]
    assert (paused.status_code, pending["kind"], pending["call"]["name"]) == (202, "approval", "issue_refund")
    assert writes(store, "acme:m1") == ["create_claim"]

    done = second.send("POST", "m1/answers", {"id": pending["id"], "approve": True})
    assert (done.status_code, done.json()["output"]["queue"], done.json()["simulated"]) == (200, "repair", True)
    assert first.send("GET", "m1").json() == done.json()
    assert writes(store, "acme:m1") == ["create_claim", "issue_refund"]
    assert [entry["by"] for entry in entries(store, "acme:m1", "answer_given")] == ["Ana"]


def test_a_browser_signs_in_at_one_worker_and_chats_at_another(workers):
    def post(worker, path, **fields):
        page = browser.get(worker.url).text
        assert '<p id="simulated" >' in page
        csrf = re.search(r'name="csrf" value="(\w+)"', page)[1]
        browser.post(worker.url + path, data=fields | {"csrf": csrf}, headers={"Origin": worker.url}).raise_for_status()

    chat = "/chats/0123456789abcdef"
    with httpx2.Client(follow_redirects=True, timeout=120, trust_env=False, verify=False) as browser:
        post(workers[0], "/sign-in", token="inbox")
        post(workers[1], f"{chat}/messages", text="The hinge has cracked.", message_id="1")
        post(workers[0], f"{chat}/messages", text="AO-20117, photo attached.", message_id="2")
        post(workers[1], f"{chat}/messages", text="AO-18422 has a cracked hinge, photo attached.", message_id="3")
        first, second = re.findall(r"CL-(\d+)", browser.get(workers[1].url + chat).text)
        assert int(second) == int(first) + 1  # Both workers keep their claims in the same records.


def test_a_proxy_that_drops_the_port_is_named_in_the_log(workers, store):
    url = workers[0].url
    refused = httpx2.post(f"{url}/sign-in", headers={"Host": "127.0.0.1", "Origin": url}, trust_env=False, verify=False)
    assert (refused.status_code, f"came from '{url}'" in store.with_name("a.log").read_text()) == (403, True)


def test_a_program_whose_answer_came_too_late_can_tell(workers):
    answer = workers[0].pause("late")
    workers[0].send("POST", "late/answers", answer | {"approve": False, "reason": "For staff only."})
    late = workers[1].send("POST", "late/answers", answer).json()["answers"]
    assert late == [{"id": answer["id"], "outcome": "denied", "by": "Ana", "at": late[0]["at"]}]


def test_a_message_and_an_approval_that_reach_both_workers_at_once_count_once(workers, store):
    def statuses(*request):
        with ThreadPoolExecutor() as pool:
            return set(pool.map(lambda worker: worker.send(*request).status_code, workers * 3))

    assert statuses("PUT", "m2", POSTAGE) - {409} == {202}
    assert statuses("POST", "m2/answers", workers[0].pause("m2")) - {409} == {200}
    assert writes(store, "acme:m2") == ["create_claim", "issue_refund"]


def test_a_run_that_another_worker_has_is_a_409(workers, store):
    approval = workers[0].pause("m3")
    SqliteStore(store).claim(Lease("acme:m3", 600))
    response = workers[1].send("POST", "m3/answers", approval)
    assert (response.status_code, response.headers["Retry-After"]) == (409, "1")


def test_another_tenant_finds_no_run_and_may_use_the_same_id(workers, store):
    worker, approval = workers[1], workers[0].pause("m4")
    assert worker.send("GET", "never-sent").status_code == 404
    assert worker.send("GET", "m4", token="rival").status_code == 404
    assert worker.send("POST", "m4/answers", approval, token="rival").status_code == 404
    assert worker.send("PUT", "m4", {"text": "It broke."}, token="rival").status_code == 200
    assert writes(store, "acme:m4") == ["create_claim"]


@pytest.mark.parametrize(("token", "status"), [(None, 401), ("unknown", 401), ("inbox", 403)])
def test_only_a_caller_who_may_decide_can_approve(workers, store, token, status):
    assert workers[1].send("POST", "m5/answers", workers[0].pause("m5"), token).status_code == status
    assert writes(store, "acme:m5") == ["create_claim"]


@pytest.mark.parametrize(("method", "body"), [("PUT", POSTAGE), ("GET", None)])
def test_nothing_is_served_without_a_token(workers, method, body):
    assert workers[0].send(method, "m5", body, token=None).status_code == 401


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("bad", b"{"),
        ("bad", b"\xff"),
        ("bad", b'{"text": NaN}'),
        ("bad", {"text": " "}),
        ("bad", {"text": ["\ud800"]}),
        ("bad", {"text": "Hello", "tenant": "rival"}),
        ("rival:bad", POSTAGE),
        ("m6", {"text": "Another message under a known id."}),
    ],
)
def test_a_bad_message_is_refused(workers, path, body):
    workers[0].pause("m6")
    assert workers[1].send("PUT", path, body).status_code in (400, 422)


@pytest.mark.parametrize(
    "change", [{"id": "pend_unknown"}, {"id": "\ud800"}, {"approve": "false"}, {"approve": None}, {"happened": True}]
)
def test_a_bad_answer_is_refused_and_the_run_stays_paused(workers, change):
    assert workers[1].send("POST", "m7/answers", workers[0].pause("m7") | change).status_code == 422
    assert workers[1].send("GET", "m7").status_code == 202


@pytest.mark.parametrize("callers", ["", '{"secret": {"name": "Ana", "tenant": null}}'])
def test_it_does_not_start_without_callers_who_each_have_a_tenant(monkeypatch, callers):
    monkeypatch.setenv("DESK_CALLERS", callers)
    with pytest.raises(SystemExit, match="set DESK_CALLERS"):
        from_environment()
