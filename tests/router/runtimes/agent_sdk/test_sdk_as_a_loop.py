"""The loop's own tests of stop reasons, budgets and kills, with an `AgentSdk` in the place of the `Loop`."""

import importlib.util

import pytest
import support
from crash_desk import WRITES, crash
from places import ROOT
from sdk_desk import SdkDesk, start_fork_server

from tierroute import AgentSdk

pytestmark = pytest.mark.agent_sdk


def borrow(path, *names):
    spec = importlib.util.spec_from_file_location(f"borrowed_{names[0]}", ROOT / "tests" / path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.Prompt = module.Classify = AgentSdk
    globals().update({name: getattr(module, name) for name in names})
    return module


@pytest.fixture(autouse=True)
def in_place_of_the_loop(monkeypatch):
    monkeypatch.setattr(support, "Loop", AgentSdk)


borrow(
    "steps/test_loop.py",
    "test_every_call_is_answered_in_one_message_in_order",
    "test_a_finished_reply_is_the_output",
    "test_a_tool_call_that_max_tokens_cut_off_does_not_run_even_if_it_is_valid",
    "test_a_cut_off_reply_is_truncated_when_the_budget_has_no_more_room",
    "test_a_cut_off_reply_is_truncated_at_the_models_own_limit",
    "test_a_bad_stop_reason_runs_no_tool_and_fails_with_its_cost",
    "test_a_refusal_keeps_its_details_and_is_billed_by_category",
    "test_a_tool_call_under_another_stop_reason_is_discarded_and_repaired",
    "test_invalid_output_gets_bounded_billed_repairs_then_its_error",
    "test_constraints_stay_off_the_wire_and_are_enforced_locally",
    "test_asking_for_the_same_calls_forever_stops_long_before_the_budget",
)
borrow(
    "router/meter/test_budgets.py",
    "test_no_call_is_made_with_less_room_than_the_floor",
    "test_each_kind_of_budget_stops_a_step_or_a_run",
    "test_the_last_allowed_turn_can_still_be_answered",
    "test_a_step_with_no_budget_has_a_finite_one",
    "test_a_steps_budget_covers_all_its_visits",
    "test_a_call_that_passes_its_reservation_is_recorded_and_stops_the_run",
    "test_a_runs_budget_keeps_back_what_its_review_needs",
    "test_once_the_runs_budget_is_spent_only_steps_without_a_model_run",
)
crashes = borrow(
    "router/store/test_crashes.py", "test_a_run_cancelled_during_a_tool_call_goes_on_with_a_result_for_every_call"
)


def test_a_worker_killed_in_a_call_in_a_write_or_after_a_commit_loses_nothing_and_repeats_no_write(tmp_path, subtests):
    start_fork_server()
    whole = SdkDesk(tmp_path / "whole")
    undisturbed, doubts = whole.see_through(), []
    assert whole.lines("effects") == WRITES

    for index, moment in enumerate(whole.moments):
        nth = whole.moments[: index + 1].count(moment)
        # Each kill costs two starts of the executable, so of the commits only every third is tried.
        if moment.startswith("before") or (moment == "after an append" and nth % 3):
            continue
        with subtests.test(moment=moment, nth=nth):
            crash(folder := tmp_path / f"{moment} {nth}", moment, nth, kind=SdkDesk)
            crashes.check_recovery(desk := SdkDesk(folder), undisturbed)
            doubts += desk.lines("doubts")
    assert set(doubts) == set(WRITES)
