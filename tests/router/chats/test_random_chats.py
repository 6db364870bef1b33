"""What must hold for any chat: random workflows, replies, faults, fallbacks, redeliveries and changes of mind."""

import asyncio
from decimal import Decimal

import pytest
from random_chats import RandomChat

pytestmark = pytest.mark.slow

SEEDS = range(130)


@pytest.fixture(scope="module")
def cached_chats():
    return []


@pytest.fixture
def chats(cached_chats):
    """Played once, but within a test, where the environment has been cleared."""

    async def play_all():
        return [await RandomChat(seed).play() for seed in SEEDS]

    if not cached_chats:
        cached_chats += asyncio.run(play_all())
    return cached_chats


def test_no_request_is_rejected(chats):
    assert [(chat, chat.sim.rejected) for chat in chats if chat.sim.rejected] == []


def test_no_turn_passes_its_budget_and_no_chat_its_quota(chats):
    for chat in chats:
        for turn in chat.turns.values():
            assert turn.billed <= turn.result.cost_usd, chat
            assert chat.budget.usd is None or turn.billed <= Decimal(str(chat.budget.usd)), chat
        assert sum(turn.billed for turn in chat.turns.values()) == chat.sim.bill, chat
        assert all(chat.sim.bill <= Decimal(str(quota.usd)) for quota in chat.quotas), chat


def test_no_write_is_made_twice_in_a_turn_or_without_its_approval(chats):
    for chat in chats:
        for turn in chat.turns.values():
            assert len(turn.writes) == len(set(turn.writes)), chat
            assert {write for write in turn.writes if write[0] in chat.guarded} <= turn.approved, chat


def test_a_turn_that_the_chat_has_left_spends_and_writes_nothing_more(chats):
    assert [chat for chat in chats if chat.late_effects] == []


def test_the_draws_reach_what_they_are_meant_to(chats):
    results = [turn.result for chat in chats for turn in chat.turns.values()]
    assert sum(getattr(each, "cause", None) == "withdrawn" for each in results) >= 10
    assert sum(each.subtype == "success" for each in results) >= 100
    assert sum(bool(each.inherited_writes) for each in results) >= 3
    assert sum(bool(chat.fallback and chat.compactions) for chat in chats) >= 10
    assert sum(any(line.discarded_calls for line in each.receipt) for each in results) >= 20
