"""A worker is killed while branches are under way. Every reply here is simulated."""

import json
import sys
from collections import Counter

import pytest
from branching_desk import BranchingDesk
from crash_desk import RUN_ID, WRITES, crash

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and a fork server")]


def check_recovery(desk, undisturbed):
    committed = [json.loads(line) for line in desk.lines("committed")]
    result = desk.see_through()
    journal = desk.router.export(RUN_ID)["journal"]

    assert result.unwrap() == undisturbed.unwrap()
    assert desk.lines("effects") == WRITES
    assert [(write.call.name, write.status) for write in result.writes] == [(name, "done") for name in WRITES]
    assert journal[: len(committed)] == committed
    assert desk.sim.rejected == []

    # Only a call whose reply died with the worker is sent again, and that one is on the receipt as unconfirmed.
    lost = sum(line.unconfirmed_calls for line in result.receipt)
    assert len(desk.lines("turns")) - len(set(desk.lines("turns"))) <= lost <= 3
    assert result.cost_usd - sum(line.unconfirmed_usd for line in result.receipt) == undisturbed.cost_usd
    assert result.cost_usd <= desk.quota_spent()
    return lost


def test_a_worker_killed_among_branches_repeats_no_write_and_no_stored_call(tmp_path, subtests):
    whole = BranchingDesk(tmp_path / "whole")
    undisturbed, doubts, lost = whole.see_through(), set(), set()
    assert (whole.lines("effects"), len(whole.lines("turns"))) == (WRITES, 6)

    for moment, times in Counter(whole.moments).items():
        # Branches share commits as their timing has it, so the last few may not come in another run.
        for nth in range(1, times * 3 // 4, 4) if "append" in moment else range(1, times + 1, 2):
            with subtests.test(moment=moment, nth=nth):
                crash(folder := tmp_path / f"{moment} {nth}", moment, nth, kind=BranchingDesk)
                lost.add(check_recovery(desk := BranchingDesk(folder), undisturbed))
                doubts.update(desk.lines("doubts"))

    assert doubts == set(WRITES)
    assert max(lost) > 1
