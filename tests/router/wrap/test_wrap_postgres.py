"""Wrapped clients on a real PostgreSQL server."""

from decimal import Decimal

import pytest
from wrapped import ask, listed, streamed, wrapped

from tierroute import CallRefusedError, PostgresStore, Quota, wrap
from tierroute.testing import Reply

pytest_plugins = ["server_fixtures"]


def test_clients_share_a_quota_and_a_call_through_two_of_them_counts_once(url, is_async):
    shared = {"store": url, "quotas": [Quota("team", usd=0.05)]}
    inner, sim = wrapped(*[Reply("Long.", output_tokens=2000)] * 3, is_async=is_async, **shared)
    outer = wrap(inner, **shared)
    ask(outer), streamed(inner)
    with pytest.raises(CallRefusedError, match="quota 'team'"):
        ask(outer)
    runs = listed(PostgresStore(url))
    assert [info.subtype for info in runs] == ["success", "success", "error_quota"]
    assert sum(info.cost_usd for info in runs) == sim.bill <= Decimal("0.05")
