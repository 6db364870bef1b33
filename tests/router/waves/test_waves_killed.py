"""A process that sends message batches is killed after each change that it makes. Every reply is simulated."""

import sys
from collections import Counter

import pytest
from batch_desk import CAP, BatchDesk, crash, respond

from tierroute import Answer
from tierroute.testing import Simulator

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and a fork server")]


def asked(sim):
    return Counter((request.text, len(request.messages)) for request in sim.requests)


def see_through(desk):
    """A write in doubt goes to a person, whose answer takes its run on with direct calls."""
    for result in desk.run():
        for item in getattr(result, "pending", ()):
            happened = item.call.arguments["order_id"] in desk.effects
            desk.router.resume(result.run_id, answers=[Answer(item.id, happened=happened)])
    return desk.run()


def test_no_kill_has_a_request_paid_twice_a_write_made_twice_or_the_cap_passed(tmp_path, subtests):
    with (undisturbed := Simulator(respond=respond)).serve() as url:
        whole = BatchDesk(tmp_path / "whole", url)
        outputs = [result.unwrap() for result in whole.run()]
    assert (set(asked(undisturbed).values()), whole.moments.count("create") > 1) == ({1}, True)

    for nth, moment in enumerate(whole.moments, 1):
        with subtests.test(nth=nth, after=moment), (sim := Simulator(respond=respond)).serve() as url:
            crash(folder := tmp_path / str(nth), url, nth)
            results = see_through(desk := BatchDesk(folder, url))
            assert [result.unwrap() for result in results] == outputs
            assert (asked(sim), sorted(desk.effects)) == (asked(undisturbed), ["A1"])
            assert sum(result.cost_usd for result in results) == sim.bill <= CAP.usd
            assert desk.quota() == (sim.bill, False)
