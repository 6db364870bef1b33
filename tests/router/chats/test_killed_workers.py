"""A chat's worker is killed at each moment of two turns. Every reply here is simulated."""

import sys
from collections import Counter
from decimal import Decimal

import pytest
from crash_desk import WRITES, ChatDesk, crash

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and a fork server")


def moments_of(desk):
    return [(moment, nth) for moment, times in Counter(desk.moments).items() for nth in range(1, times + 1)]


def test_a_chat_whose_messages_are_delivered_again_ends_as_if_nothing_had_happened(tmp_path, subtests):
    whole = ChatDesk(tmp_path / "whole", outage=True)
    whole.see_through()
    said = [(message.role, message.text) for message in whole.chat.messages]
    assert (whole.lines("effects"), len(said)) == (WRITES[:1], 3)

    for moment, nth in moments_of(whole):
        with subtests.test(moment=moment, nth=nth):
            crash(folder := tmp_path / f"{moment} {nth}", moment, nth, kind=ChatDesk, outage=True)
            (desk := ChatDesk(folder, outage=True)).see_through()

            assert [(message.role, message.text) for message in desk.chat.messages] == said
            assert (desk.lines("effects"), desk.sim.rejected) == (WRITES[:1], [])
            lines = [line for info in desk.router.runs() for line in desk.router.get(info.run_id).receipt]
            assert len(desk.lines("requests")) <= sum(line.calls for line in lines) <= len(whole.lines("requests")) + 1
            assert desk.quota_spent() >= sum((line.cost_usd for line in lines), Decimal(0))


def test_a_new_message_after_a_kill_is_answered_and_the_old_turn_never_goes_on(tmp_path, subtests):
    whole = ChatDesk(tmp_path / "whole")
    whole.send_first()

    for moment, nth in moments_of(whole):
        with subtests.test(moment=moment, nth=nth):
            crash(folder := tmp_path / f"{moment} {nth}", moment, nth, kind=ChatDesk)
            desk = ChatDesk(folder)
            effects = desk.lines("effects")
            assert desk.send_second().unwrap() == "All done."
            assert (desk.sim.rejected, bool(effects) <= ("open_claim" in desk.sim.requests[0].text)) == ([], True)

            for info in desk.router.runs():
                answers = [desk.answer(item) for item in info.pending]
                assert desk.router.resume(info.run_id, answers=answers).subtype != "paused"
            assert desk.lines("effects") == effects
