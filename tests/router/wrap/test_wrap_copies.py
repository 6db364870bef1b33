"""No copy of a wrapped client gets past its limits."""

from decimal import Decimal

import anthropic
import pytest
from cloud_servers import Bedrock, Vertex, no_credential_chains
from wrapped import OPUS, ask, text_of, wrapped

from tierroute import Budget, CallRefusedError, DataPolicy, spending, wrap
from tierroute.testing import Simulator

WAYS = {
    "with_middleware": lambda client, added: client.with_middleware(added),
    "appended": lambda client, added: client.with_options(middleware=[*client.middleware, added]),
    "in its place": lambda client, added: client.copy(middleware=[added]),
    "a copy's copy": lambda client, added: client.copy(middleware=anthropic.not_given).with_middleware(added).copy(),
}


def and_then_opus(request, call_next):
    call_next(request)
    return call_next(request.copy(body=request.json | {"model": OPUS}))


@pytest.mark.parametrize("add", WAYS.values(), ids=WAYS)
def test_each_request_of_middleware_that_is_added_later_is_metered(add):
    client, sim = wrapped()
    ask(add(outer := wrap(client), and_then_opus))
    assert (len(sim.requests), spending(client).cost_usd, spending(outer).cost_usd) == (2, sim.bill, sim.bill)
    with pytest.raises(CallRefusedError, match="the data policy"):
        ask(add(wrap(sim.client(), data_policy=DataPolicy(models=["sonnet"])), and_then_opus))


@pytest.mark.parametrize("middleware", [None, []])
def test_a_copy_with_no_middleware_keeps_the_ceiling(middleware, is_async):
    client, _ = wrapped(is_async=is_async, budget=Budget(usd=0))
    with pytest.raises(CallRefusedError):
        ask(client.with_options(middleware=middleware))


@pytest.mark.parametrize(
    ("cloud_type", "option", "home", "near", "abroad"),
    [
        (Bedrock, "aws_region", "eu-west-1", "eu-north-1", "us-east-1"),
        (Vertex, "region", "europe-west1", "europe-west4", "global"),
    ],
)
def test_a_copy_in_another_region_is_held_to_the_data_policy(cloud_type, option, home, near, abroad, tmp_path):
    with no_credential_chains(tmp_path), cloud_type("a", "b") as cloud:
        client = wrap(wrap(cloud.client(region=home), data_policy=DataPolicy(region="eu")))
        with pytest.raises(CallRefusedError, match="not known to be in 'eu'"):
            ask(client.with_options(**{option: abroad}).with_options(timeout=5))
        assert cloud.received == []
        assert (text_of(ask(client.copy(**{option: near}))), text_of(ask(client))) == ("a", "b")


def test_a_copy_pays_its_own_regions_price(tmp_path):
    with no_credential_chains(tmp_path), Vertex("a") as cloud:
        ask((client := wrap(cloud.client(region="global"))).with_options(region="europe-west1"))
        assert spending(client).cost_usd == cloud.sim.bill * Decimal("1.1")


def test_an_untested_release_of_the_sdk_keeps_its_private_methods(monkeypatch):
    monkeypatch.setattr(anthropic, "__version__", "2.99.0")
    client = wrap(Simulator("a").client())
    assert (text_of(ask(client)), "_add_client_headers" in vars(client)) == ("a", False)
