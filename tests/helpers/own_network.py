"""A pytest plugin. Tests marked `agent_sdk` start the SDK's executable, whose sockets pytest-socket cannot watch.

So they are run by a second pytest, with an empty environment, in a network namespace that has only loopback. Their
reports come back here. Where no namespace can be made they are skipped, and in CI they fail.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache

import pytest
from support import skip_outside_ci

MARK = "agent_sdk"
_REPORTS = "OWN_NETWORK_REPORTS"
_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_IS_INSIDE = _REPORTS in os.environ
_inner = pytest.StashKey()


def in_own_network(command, **variables):
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    given = [f"{name}={value}" for name, value in {"PATH": _PATH, **variables}.items()]
    return [
        "env",
        "-i",
        *given,
        "unshare",
        "--net",
        *as_root,
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
        *command,
    ]


@cache
def can_make_one():
    return sys.platform == "linux" and subprocess.run(in_own_network(["true"]), capture_output=True).returncode == 0


def pytest_configure(config):
    config.addinivalue_line("markers", f"{MARK}: starts the Agent SDK's executable, and so gets a network of its own")
    if _IS_INSIDE:
        config.pluginmanager.register(_Reporter(config))


@pytest.fixture(autouse=True)
def only_in_own_network(request, monkeypatch):
    if not request.node.get_closest_marker(MARK):
        refuse = lambda *_: pytest.fail(f"a test that runs an AgentSdk step must be marked {MARK}")  # noqa: E731
        monkeypatch.setattr("tierroute.router.runtimes.agent_sdk.runtime.perform", refuse)
    elif not _IS_INSIDE:
        skip_outside_ci("no network namespace can be made here: it takes Linux, unshare and iproute2")
    else:
        routes = subprocess.check_output(["ip", "route", "show", "table", "main"])
        assert (routes, "lo" in dict(socket.if_nameindex()).values()) == (b"", True)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    if _IS_INSIDE or not item.get_closest_marker(MARK) or not can_make_one():
        return None
    if _inner not in item.config.stash:
        item.config.stash[_inner] = _InnerPytest(item.session)
    item.session._setupstate.teardown_exact(None)  # What the test before left set up for this one goes unused.
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in item.config.stash[_inner].reports_of(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


class _InnerPytest:
    """It runs all the marked tests in their order, each when it is told to."""

    def __init__(self, session):
        self._config, closing = session.config, ExitStack()
        self._config.add_cleanup(closing.close)
        self._output = closing.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        ids = [item.nodeid for item in session.items if item.get_closest_marker(MARK)]
        ours, theirs = socket.socketpair()
        variables = {_REPORTS: theirs.fileno(), "CI": os.environ.get("CI", "")}
        command = in_own_network([sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *ids], **variables)
        pipes = {"stdout": self._output, "stderr": subprocess.STDOUT, "pass_fds": [theirs.fileno()]}
        with theirs:
            closing.enter_context(subprocess.Popen(command, cwd=self._config.rootpath, **pipes))
        self._line = closing.enter_context(closing.enter_context(ours).makefile("rw", buffering=1))

    def reports_of(self, item):
        try:
            print(item.nodeid, file=self._line, flush=True)
            for line in self._line:
                report = self._config.hook.pytest_report_from_serializable(config=self._config, data=json.loads(line))
                report.longrepr = tuple(report.longrepr) if isinstance(report.longrepr, list) else report.longrepr
                yield report
                if report.when == "teardown":
                    return
        except ConnectionError:
            pass
        self._output.seek(0)
        why = f"the pytest in the network namespace has ended:\n{self._output.read()}"
        yield pytest.TestReport(item.nodeid, item.location, {}, "failed", why, "call")


class _Reporter:
    """The inner pytest's end of the line."""

    def __init__(self, config):
        self._config = config
        self._line = socket.socket(fileno=int(os.environ[_REPORTS])).makefile("rw")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        while node_id := self._line.readline().rstrip("\n"):
            self._config.hook.pytest_runtest_protocol(item=items[node_id], nextitem=None)
        return True

    def pytest_runtest_logreport(self, report):
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        print(json.dumps(data, default=str), file=self._line, flush=True)
