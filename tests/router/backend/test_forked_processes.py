"""A client that was used before a fork, with real forks and a server that keeps its connections alive."""

import asyncio
import http.client
import json
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import pytest
from anthropic.lib.credentials import AccessToken
from cloud_servers import AWS_KEYS, no_credential_chains
from cloud_wire import json_answer, serving, tls_contexts
from support import agent

from tierroute import Budget, Prompt, Router, WorkflowError
from tierroute.testing import Simulator, ToolUse

pytestmark = [
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system does not fork"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]

ECHO = Prompt("echo", budget=Budget(seconds=20))
CLIENTS = {
    "Anthropic": {"api_key": "dummy"},
    "AnthropicBedrock": {"aws_region": "us-east-1", **AWS_KEYS},
    "AnthropicBedrockMantle": {"aws_region": "us-east-1", **AWS_KEYS},
    "AnthropicVertex": {"region": "global", "project_id": "shop", "access_token": "dummy"},
    "AnthropicAWS": {"aws_region": "us-east-1", "workspace_id": "w", **AWS_KEYS},
    "AnthropicGoogleCloud": {"project": "shop", "workspace_id": "w", "token_provider": lambda: "dummy"},
    "AnthropicFoundry": {"api_key": "dummy"},
}


class EchoServer:
    """Says each message back, and notes the connection that it came on. The message "hold" waits to be let go."""

    def __init__(self):
        self.received = {}
        self.is_holding, self.let_go = threading.Event(), threading.Event()

    def answer(self, received):
        text = received.body["messages"][0]["content"][0]["text"]
        self.received[text] = received
        if text == "hold":
            self.is_holding.set()
            self.let_go.wait(30)
        usage = {"input_tokens": 10, "output_tokens": 1}
        return json_answer({"content": [{"type": "text", "text": text}], "stop_reason": "end_turn", "usage": usage})

    def client(self, name="Anthropic", **options):
        kind = getattr(anthropic, name)
        return kind(**{"base_url": self.url, **CLIENTS[name.removeprefix("Async")], **options})

    def ports(self, *texts):
        return {self.received[text].port for text in texts}

    def assert_kept_apart(self):
        """Each process has one connection, and the parent's has outlived the child."""
        parents, childs = self.ports("before", "after"), self.ports("child", "child again")
        assert (len(parents), len(childs), parents & childs) == (1, 1, set())


@pytest.fixture
def server(no_credentials, tmp_path):
    echo = EchoServer()
    with no_credential_chains(tmp_path), serving(echo.answer, keep_alive=True) as echo.url:
        yield echo
        echo.let_go.set()


def in_child(work):
    """What `work` returns in a forked process, or raises there."""
    context = multiprocessing.get_context("fork")
    reading, writing = context.Pipe(duplex=False)

    def report():
        try:
            writing.send(work())
        except Exception as error:
            writing.send(f"{type(error).__name__}: {error}")

    child = context.Process(target=report)
    child.start()
    try:
        assert reading.poll(40), "the child hangs"
        return reading.recv()
    finally:
        child.kill()
        child.join()


def run_across_fork(desk):
    assert desk.run("before").unwrap() == "before"
    assert in_child(lambda: [desk.run(text).unwrap() for text in ("child", "child again")]) == ["child", "child again"]
    assert desk.run("after").unwrap() == "after"


def ask_directly(client, text):
    message = {"role": "user", "content": [{"type": "text", "text": text}]}
    return client.messages.create(model="claude-sonnet-5-5", max_tokens=9, messages=[message])


def test_the_default_client_has_a_connection_for_each_process(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    run_across_fork(Router(ECHO))
    server.assert_kept_apart()


@pytest.mark.parametrize("name", CLIENTS)
@pytest.mark.parametrize("prefix", ["", "Async"])
def test_a_given_client_has_a_connection_for_each_process(server, prefix, name):
    run_across_fork(Router(ECHO, client=server.client(prefix + name)))
    server.assert_kept_apart()


def test_processes_that_run_at_once_each_get_their_own_answers(server):
    desk = Router(ECHO, client=server.client())
    desk.run("before")
    texts = [[f"tenant {tenant}, message {number}" for number in range(4)] for tenant in range(3)]

    def serve(own):
        return in_child(lambda: [desk.run(text).unwrap() for text in own])

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(serve, texts)) == texts
    assert len(server.ports("before", *(own[0] for own in texts))) == 4


class Stamping(httpx2.BaseTransport):
    def __init__(self):
        self.inner = httpx2.HTTPTransport(local_address="127.0.0.1")

    def handle_request(self, request):
        request.headers["x-stamp"] = "kept"
        return self.inner.handle_request(request)


def test_a_wrapped_transport_is_kept(server):
    run_across_fork(Router(ECHO, client=server.client(http_client=httpx2.Client(transport=Stamping()))))
    server.assert_kept_apart()
    assert server.received["child"].headers["x-stamp"] == "kept"


@pytest.mark.parametrize(("name", "kind"), [("Anthropic", httpx2.Client), ("AsyncAnthropic", httpx2.AsyncClient)])
def test_a_proxy_is_kept(server, name, kind):
    through_proxy = kind(proxy=httpx2.Proxy(server.url, headers={"x-proxy": "kept"}))
    run_across_fork(Router(ECHO, client=server.client(name, base_url=f"{server.url}/api", http_client=through_proxy)))
    server.assert_kept_apart()
    assert server.received["child"].headers["x-proxy"] == "kept"


@pytest.mark.parametrize(("name", "kind"), [("Anthropic", httpx2.Client), ("AsyncAnthropic", httpx2.AsyncClient)])
def test_a_private_certificate_is_kept_and_the_parents_session_is_unharmed(name, kind, tmp_path):
    echo, (servers, clients) = EchoServer(), tls_contexts(tmp_path)
    with serving(echo.answer, keep_alive=True, tls=servers) as echo.url:
        run_across_fork(Router(ECHO, client=echo.client(name, http_client=kind(verify=clients))))
    echo.assert_kept_apart()


def test_a_router_built_in_the_child_over_a_client_that_only_the_app_had_used(server):
    client = server.client()
    ask_directly(client, "before")
    texts = ["child", "child again"]
    assert in_child(lambda: [Router(ECHO, client=client).run(text).unwrap() for text in texts]) == texts
    ask_directly(client, "after")
    server.assert_kept_apart()


def test_an_async_client_that_only_the_app_had_used_on_its_own_loop(server):
    client, texts = server.client("AsyncAnthropic"), ["child", "child again"]

    async def run_and_close():
        async with client:
            return [(await Router(ECHO, client=client).arun(text)).unwrap() for text in texts]

    with asyncio.Runner() as runner:
        runner.run(ask_directly(client, "before"))
        assert in_child(lambda: asyncio.run(run_and_close())) == texts
        runner.run(ask_directly(client, "after"))
    server.assert_kept_apart()


IMPORTED_AFTER_THE_FORK = """
import os, sys, anthropic, httpx2

# On a busy machine, the child's imports outlast the few seconds for which an idle connection is kept.
http_client = anthropic.DefaultHttpxClient(limits=httpx2.Limits(keepalive_expiry=90))
client = anthropic.Anthropic(api_key="dummy", base_url=sys.argv[1], http_client=http_client)

def ask(text):
    message = {"role": "user", "content": [{"type": "text", "text": text}]}
    client.messages.create(model="claude-sonnet-5-5", max_tokens=9, messages=[message])

ask("before")
if os.fork():
    os.wait()
    ask("after")
else:
    from tierroute import Prompt, Router

    for text in ("child", "child again"):
        Router(Prompt("echo"), client=client).run(text)
"""


def test_a_child_that_is_the_first_to_import_the_library(server):
    subprocess.run([sys.executable, "-c", IMPORTED_AFTER_THE_FORK, server.url], check=True, timeout=90)
    server.assert_kept_apart()


def test_a_subagents_own_client(server):
    helper = Router(ECHO, client=server.client()).as_tool("helper", description="Says it back.")

    def delegate_once(request):
        return request.tool_results[0].text if request.tool_results else ToolUse("helper", {"task": request.text})

    run_across_fork(Router(agent([helper]), client=Simulator(respond=delegate_once).client()))
    server.assert_kept_apart()


def test_a_child_that_closes_the_client_leaves_the_parents_open_call_alone(server):
    desk = Router(Prompt("echo", budget=Budget(seconds=10)), client=(client := server.client("AsyncAnthropic")))
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(desk.run, "hold")
        assert server.is_holding.wait(20)
        assert in_child(lambda: asyncio.run(client.close())) is None
        server.let_go.set()
    assert held.result().unwrap() == "hold"


@pytest.mark.parametrize(("name", "kind"), [("Anthropic", httpx2.Client), ("AsyncAnthropic", httpx2.AsyncClient)])
def test_a_call_that_the_parent_has_open_takes_no_place_in_the_child(server, name, kind):
    client = server.client(name, http_client=kind(limits=httpx2.Limits(max_connections=1)))
    desk = Router(Prompt("echo", budget=Budget(seconds=10)), client=client, max_in_flight=1)
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(desk.run, "hold")
        assert server.is_holding.wait(20)
        answer = in_child(lambda: desk.run("child").unwrap())
        server.let_go.set()
    assert (answer, held.result().unwrap()) == ("child", "hold")


def test_a_token_that_the_parent_is_fetching_is_not_waited_for(server):
    parent = os.getpid()

    def fetch_token():
        if os.getpid() == parent:
            server.is_holding.set()
            server.let_go.wait(30)
        return AccessToken(token="dummy", expires_at=None)

    desk = Router(ECHO, client=anthropic.Anthropic(credentials=fetch_token, base_url=server.url))
    with ThreadPoolExecutor(1) as thread:
        held = thread.submit(desk.run, "before")
        assert server.is_holding.wait(20)
        answer = in_child(lambda: desk.run("child").unwrap())
        server.let_go.set()
    assert (answer, held.result().unwrap()) == ("child", "before")


class OwnSocket(httpx2.BaseTransport):
    def __init__(self, url):
        self.connection = http.client.HTTPConnection(url.removeprefix("http://"))

    def handle_request(self, request):
        self.connection.request("POST", request.url.path, request.read())
        return httpx2.Response(200, json=json.load(self.connection.getresponse()))


def test_a_transport_with_its_own_sockets_is_refused_only_if_one_is_the_parents(server):
    desk = Router(ECHO, client=server.client(http_client=httpx2.Client(transport=OwnSocket(server.url))))
    assert in_child(lambda: [desk.run("unused so far").unwrap() for _ in range(2)]) == ["unused so far"] * 2

    desk.run("before")
    refusal = in_child(lambda: desk.run("child").unwrap())
    assert refusal.startswith(f"{WorkflowError.__name__}: client: its OwnSocket has a connection that was opened")
    assert (desk.run("after").unwrap(), "child" in server.received) == ("after", False)
