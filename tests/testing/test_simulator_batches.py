"""The simulator's Message Batches endpoints, through the real SDK."""

import math
import time

import anthropic
import pytest

from tierroute.testing import Fault, Simulator
from tierroute.testing.api import batches


def params(text="Hello", **more):
    return {"model": "claude-haiku-5-5", "max_tokens": 200, "messages": [{"role": "user", "content": text}], **more}


def numbered(count):
    return [{"custom_id": f"r{number}", "params": params(f"n{number}")} for number in range(count)]


def api_of(sim):
    return sim.client(max_retries=0).messages.batches


def results(api, batch):
    return {line.custom_id: line.result for line in api.results(batch.id)}


def test_results_come_out_of_order_and_cost_half():
    direct, sim = (Simulator(respond=lambda request: request.text) for _ in range(2))
    for each in numbered(8):
        direct.client().messages.create(**each["params"])
    with sim.serve() as url:
        api = anthropic.Anthropic(base_url=url, api_key="dummy").messages.batches
        found = results(api, api.create(requests=numbered(8)))
    assert sorted(found) == [f"r{number}" for number in range(8)] != list(found)
    assert all(result.message.content[-1].text == f"n{name[1:]}" for name, result in found.items())
    assert {result.message.usage.service_tier for result in found.values()} == {"batch"}
    assert sim.bill == direct.bill / 2 > 0


def test_nothing_shows_before_the_end_and_a_bad_request_only_then():
    sim = Simulator("fine", Fault.expired(), Fault.status(529), Fault.disconnect(), batch_seconds=math.inf)
    api, bad = api_of(sim), [params(stream=True), params(max_tokens=0), params(model="haiku")]
    batch = api.create(requests=numbered(4) + [{"custom_id": f"bad{n}", "params": each} for n, each in enumerate(bad)])
    assert (api.retrieve(batch.id).request_counts.processing, sim.bill, sim.rejected) == (7, 0, [])
    with pytest.raises(anthropic.BadRequestError, match="has not ended"):
        api.delete(batch.id)
    sim.end_batches()
    found = results(api, batch)
    assert (found["r0"].type, found["r1"].type) == ("succeeded", "expired")
    errors = [found[name].error.error.type for name in ("r2", "r3", "bad0", "bad1", "bad2")]
    assert errors == ["overloaded_error", "api_error", *["invalid_request_error"] * 2, "not_found_error"]
    assert sim.batches[0].counts == {"succeeded": 1, "expired": 1, "errored": 5}


@pytest.mark.parametrize(
    "requests",
    [[], numbered(1) * 2, [{"custom_id": "a b", "params": {}}], [{"custom_id": "a" * 65, "params": {}}], numbered(4)],
)
def test_a_bad_envelope_is_rejected_at_once(requests, monkeypatch):
    monkeypatch.setattr(batches, "MAX_REQUESTS", 3)
    with pytest.raises(anthropic.BadRequestError):
        api_of(sim := Simulator()).create(requests=requests)
    assert sim.batches == []


def test_the_list_is_newest_first_and_in_pages():
    api = api_of(Simulator(respond="ok"))
    ids = [api.create(requests=numbered(1)).id for _ in range(5)]
    assert [batch.id for batch in api.list(limit=2)] == ids[::-1]
    assert [batch.id for batch in api.list(limit=1, before_id=ids[2]).data] == [ids[3]]
    api.delete(ids[0])
    with pytest.raises(anthropic.NotFoundError):
        api.retrieve(ids[0])


def test_a_cancelled_batch_bills_what_it_had_finished(monkeypatch):
    api = api_of(sim := Simulator(respond="ok", batch_seconds=1000))
    batch, later = api.create(requests=numbered(10)), time.time() + 450
    monkeypatch.setattr(time, "time", lambda: later)
    assert api.cancel(batch.id).processing_status == "canceling"
    counts = api.retrieve(batch.id).request_counts
    assert (counts.succeeded, counts.canceled, len(sim.requests)) == (4, 6, 4)


def test_a_lost_answer_leaves_a_batch_and_the_sdks_own_retries_make_more():
    sim = Simulator(respond="ok", batch_faults={"create": [Fault.status(529), Fault.disconnect()]})
    sim.client(max_retries=2).messages.batches.create(requests=numbered(1))
    assert len(sim.batches) == 2
    with pytest.raises(ValueError, match="no endpoint 'make'"):
        Simulator(batch_faults={"make": []})
