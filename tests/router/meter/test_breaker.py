"""Later runs are spared a failing model, which is tried again by itself. Every reply here is simulated."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import agent

from tierroute import Router
from tierroute.router.meter.retries import breaker
from tierroute.testing import Fault, Simulator

OPUS, SONNET = "claude-opus-5-5", "claude-sonnet-5-5"


class Service:
    """A router on Opus, with Sonnet behind it, and the breakers' clock."""

    def __init__(self):
        self.now = 0
        self.sim = Simulator(respond=lambda _: "Done.")
        self.router = Router(agent(model="opus"), client=self.sim.client(), fallback={"opus": ["sonnet"]})

    def run(self, *, after=0):
        """The models that one more run asks."""
        self.now, before = self.now + after, len(self.sim.requests)
        self.router.run("Help.")
        return [request.model for request in self.sim.requests[before:]]

    def open_breaker(self):
        with self.sim.outage("opus"):
            self.run(), self.run()


@pytest.fixture
def service(monkeypatch):
    service = Service()
    monkeypatch.setattr(breaker, "monotonic", lambda: service.now)
    return service


def test_later_runs_go_straight_to_the_next_model_and_return_by_themselves(service, caplog):
    with service.sim.outage("opus"):
        assert [service.run() for _ in range(3)] == [[OPUS, OPUS, SONNET], [OPUS, OPUS, SONNET], [SONNET]]
    assert [service.run(after=9), service.run(after=1), service.run()] == [[SONNET], [OPUS], [OPUS]]
    assert [OPUS in record.message for record in caplog.records if record.levelname == "WARNING"] == [True]


def test_each_failed_probe_doubles_the_rest_up_to_a_minute(service):
    service.open_breaker()
    with service.sim.outage("opus"):
        for rest in (10, 20, 40, 60, 60):
            assert [service.run(after=rest - 1), service.run(after=1)] == [[SONNET], [OPUS, SONNET]]


def test_a_reply_between_failures_keeps_it_closed(service):
    for _ in range(3):
        with service.sim.outage("opus"):
            assert service.run() == [OPUS, OPUS, SONNET]
        assert service.run() == [OPUS]


def test_a_retired_model_opens_it_at_once(service):
    with service.sim.outage("opus", Fault.status(404, message="model: claude-opus-5-5")):
        assert [service.run(), service.run()] == [[OPUS, SONNET], [SONNET]]


def test_bad_requests_do_not_open_it(service):
    with service.sim.outage("opus", Fault.status(400)):
        assert [service.run() for _ in range(5)] == [[OPUS]] * 5


def test_with_every_breaker_open_the_models_are_still_asked(service):
    with service.sim.outage("sonnet"):
        service.open_breaker()
    with service.sim.outage("opus"):
        assert service.run() == [OPUS, SONNET]


def test_a_spared_model_is_asked_when_the_next_one_fails(service):
    service.open_breaker()
    with service.sim.outage("sonnet"):
        assert service.run() == [SONNET, SONNET, OPUS]


def test_a_step_with_no_fallback_is_not_kept_from_its_model(service):
    service.open_breaker()
    service.router = service.router.with_options(steps=[agent(model="opus", fallback=[])])
    assert service.run() == [OPUS]


def test_one_probe_runs_at_a_time_on_any_thread_and_a_cancelled_one_frees_its_place(service):
    service.open_breaker()
    service.now += 10
    router, before = service.router.with_options(client=service.sim.async_client()), len(service.sim.requests)

    async def probe_among_other_threads():
        probe = asyncio.create_task(router.arun("Help."))
        while len(service.sim.requests) == before:  # noqa: ASYNC110 (a simulator has no event for it)
            await asyncio.sleep(0.01)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda text: asyncio.run(service.router.arun(text)), ["Help."] * 8))
        probe.cancel()
        await asyncio.wait([probe])

    with service.sim.outage("opus", Fault.hang()):
        asyncio.run(probe_among_other_threads())
    assert [request.model for request in service.sim.requests[before:]] == [OPUS, *[SONNET] * 8]
    assert service.run() == [OPUS]


def test_another_server_has_breakers_of_its_own(service):
    service.open_breaker()
    service.router = service.router.with_options(client=service.sim.client(base_url="http://127.0.0.1:10"))
    assert service.run() == [OPUS]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_breakers_of_its_own(service):
    service.open_breaker()
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if service.run() == [OPUS] else 1)
        finally:
            os._exit(2)
    assert (os.waitpid(child, 0)[1], service.run()) == (0, [SONNET])
