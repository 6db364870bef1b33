"""Real requests and responses of the API, through a bare client and a wrapped one."""

import inspect

import anthropic
import httpx2
import pytest
from wrapped import listed

from tierroute import CallRefusedError, MemoryStore, Quota, spending, wrap
from tierroute.schemas.journal import CallAnswered, CallReserved

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


class Playback:
    """Answers with one recording, a stream of it in small pieces, and cannot count tokens."""

    def __init__(self):
        http_client = httpx2.Client(transport=httpx2.MockTransport(self._respond), trust_env=False)
        self.client = anthropic.Anthropic(
            api_key="dummy", base_url="http://127.0.0.1:9", http_client=http_client, max_retries=0, timeout=60
        )
        self._named = set(inspect.signature(self.client.beta.messages.create).parameters)

    def play(self, client, exchange):
        """What was sent, and what the caller got. Options that the SDK has dropped go in `extra_body`."""
        self._exchange, self._sent, request = exchange, [], exchange["request"]
        named = {name: value for name, value in request.items() if name in self._named}
        extra = {name: value for name, value in request.items() if name not in self._named}
        try:
            got = client.beta.messages.create(**named, extra_body=extra)
            got = [(type(each), each.to_dict(warnings=False)) for each in (got if request.get("stream") else [got])]
        except anthropic.APIStatusError as error:
            got = type(error), str(error)
        return self._sent, got

    def _respond(self, request):
        if request.url.path.endswith("/count_tokens"):
            return httpx2.Response(404, json={})
        self._sent.append((str(request.url), request.content))
        if "sse" not in (exchange := self._exchange):
            return httpx2.Response(exchange["status"], json=exchange["response"])
        events = exchange["sse"].encode()
        pieces = (events[start : start + 301] for start in range(0, len(events), 301))
        return httpx2.Response(exchange["status"], headers={"content-type": "text/event-stream"}, content=pieces)


@pytest.fixture(scope="module")
def exchanges(recorded):
    found = [each for each in recorded("exchanges.jsonl") if each["endpoint"] == "/v1/messages"]
    assert len(found) > 800
    return found


def test_every_request_goes_through_with_the_same_bytes_and_the_same_result(exchanges):
    playback = Playback()
    client = wrap(playback.client)
    for exchange in exchanges:
        assert playback.play(client, exchange) == playback.play(playback.client, exchange), exchange["source_path"]
    assert sum(line.calls for line in spending(client).receipt) == sum(each["status"] == 200 for each in exchanges)


def test_under_a_ceiling_each_is_refused_or_stays_within_its_reservation(exchanges):
    playback, store, refused = Playback(), MemoryStore(keep_finished=2000), set()
    client = wrap(playback.client, store=store, quotas=[Quota("all", usd=10_000)])
    for exchange in exchanges:
        try:
            playback.play(client, exchange)
        except CallRefusedError as error:
            refused.add(str(error))
    journals = [store.read(info.run_id) for info in listed(store)]
    paid = [(j[e.reservation], e) for j in journals for e in j if isinstance(e, CallAnswered)]
    assert len(paid) > 650
    for reserved, reply in paid:
        assert isinstance(reserved, CallReserved)
        assert reply.usd <= reserved.usd
        assert reply.usage.prompt_tokens <= reserved.input_tokens
    assert all("whose cost has no bound" in reason or "has no price" in reason for reason in refused)
