"""What the loop does with each stop reason, and with output that is not what was asked for."""

import enum
import pickle
from typing import Literal, get_args

import pytest
from anthropic.types import StopReason
from anthropic.types.beta import BetaStopReason
from pydantic import BaseModel, Field, model_validator
from support import ROUTE, Decision, agent, scripted

from tierroute import Ask, Budget, Classify, Permissions, Prompt, RunFailedError
from tierroute.steps.stop_table import STOP_TABLE
from tierroute.testing import Reply, ToolUse

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SEARCHING = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "recall"}}


def test_the_stop_table_has_exactly_the_sdks_stop_reasons():
    assert set(STOP_TABLE) == {*get_args(StopReason), *get_args(BetaStopReason)}


def test_every_call_is_answered_in_one_message_in_order(shop):
    calls = [ToolUse("lookup", {"order_id": order}, id=f"call_{order}") for order in ("A1", "B2", "A3")]
    desk, sim = scripted(agent(shop.tools), Reply("Looking.", *calls), "Done.")
    result = desk.run("hello")

    _, turn, results = sim.requests[1].messages
    assert [block["type"] for block in turn["content"]] == ["thinking", "text", "tool_use", "tool_use", "tool_use"]
    *answers, facts = results["content"]
    assert [block["tool_use_id"] for block in answers] == ["call_A1", "call_B2", "call_A3"]
    assert facts["text"].startswith("<workflow:facts>")
    assert (result.output, result.turns, result.cost_usd, sim.rejected) == ("Done.", 1, sim.bill, [])


@pytest.mark.parametrize("reason", ["end_turn", "stop_sequence"])
def test_a_finished_reply_is_the_output(reason):
    desk, _ = scripted(Classify("triage", output=Decision), Reply(ROUTE, stop_reason=reason))
    assert desk.run("hello").unwrap() == ROUTE


def test_a_tool_call_that_max_tokens_cut_off_does_not_run_even_if_it_is_valid(shop):
    cut_off = Reply(ToolUse("refund", {"order_id": "A1"}), stop_reason="max_tokens")
    desk, sim = scripted(agent(shop.tools), cut_off, "Done.", permissions=Permissions(allow=["refund"]))

    assert desk.run("hello").output == "Done."
    assert shop.calls == []
    assert [request.max_tokens for request in sim.requests] == [4096, 8192]
    assert sim.requests[1].messages == sim.requests[0].messages


def test_a_cut_off_reply_is_truncated_when_the_budget_has_no_more_room():
    desk, sim = scripted(agent(budget=Budget(usd=0.06)), Reply("long", output_tokens=9000))
    result = desk.run("hello")
    assert (result.subtype, result.stop_reason, result.cost_usd) == ("error_truncated", "max_tokens", sim.bill)
    assert len(sim.requests) == 1


def test_a_cut_off_reply_is_truncated_at_the_models_own_limit():
    desk, sim = scripted(Prompt("p", model="haiku", max_tokens=128_000), Reply("long", output_tokens=200_000))
    assert (desk.run("hello").subtype, len(sim.requests)) == ("error_truncated", 1)


@pytest.mark.parametrize(
    ("reason", "subtype"),
    [
        ("refusal", "error_refusal"),
        ("model_context_window_exceeded", "error_truncated"),
        ("a_reason_from_the_future", "error_during_execution"),
        ("server_timeout", "error_during_execution"),
        (None, "error_during_execution"),
    ],
)
def test_a_bad_stop_reason_runs_no_tool_and_fails_with_its_cost(shop, reason, subtype):
    desk, sim = scripted(agent(shop.tools), Reply("Sure.", ToolUse("lookup", {"order_id": "A1"}), stop_reason=reason))
    result = desk.run("hello")

    assert (result.subtype, result.stop_reason, result.step, shop.calls) == (subtype, reason, "agent", [])
    assert result.cost_usd == sim.bill > 0
    assert not hasattr(result, "output")
    with pytest.raises(RunFailedError, match=subtype):
        result.unwrap()


@pytest.mark.parametrize(("category", "billed"), [("cyber", False), ("bio", True)])
def test_a_refusal_keeps_its_details_and_is_billed_by_category(category, billed):
    details = {"type": "refusal", "category": category, "explanation": "Not this."}
    usage = {"input_tokens": 20, "output_tokens": 0}
    desk, sim = scripted(agent(), Reply(stop_reason="refusal", stop_details=details, usage=usage))
    result = desk.run("hello")
    assert (result.stop_details, result.reason) == (details, f"the model refused: {category}: Not this.")
    assert (result.cost_usd, result.cost_usd > 0) == (sim.bill, billed)


@pytest.mark.parametrize("reason", ["end_turn", "pause_turn", "schema_enforcement_failed"])
def test_a_tool_call_under_another_stop_reason_is_discarded_and_repaired(shop, reason):
    odd = Reply("Sure.", ToolUse("lookup", {"order_id": "A1"}), stop_reason=reason)
    desk, sim = scripted(agent(shop.tools), odd, "Done.")
    assert (desk.run("hello").output, shop.calls, sim.rejected) == ("Done.", [], [])
    assert {message["role"] for message in sim.requests[1].messages} == {"user"}


def test_a_paused_turn_is_sent_back_as_the_last_message():
    desk, sim = scripted(agent([SEARCH]), Reply(SEARCHING, stop_reason="pause_turn"), "No recall.")
    assert desk.run("hello").output == "No recall."
    assert sim.requests[0].body["tools"] == [SEARCH]
    assert sim.requests[1].messages[-1]["content"][-1] == SEARCHING


@pytest.mark.parametrize(
    "bad", ["I think we should route it.", Reply(), Reply(" \n"), {"action": "dance"}, Reply(stop_reason="tool_use")]
)
def test_invalid_output_gets_bounded_billed_repairs_then_its_error(bad):
    desk, sim = scripted(Classify("triage", output=Decision), bad, bad, bad, ROUTE)
    result = desk.run("hello")
    assert (result.subtype, len(sim.requests), sim.rejected) == ("error_max_structured_output_retries", 3, [])
    assert (result.receipt[0].calls, result.cost_usd) == (3, sim.bill)


def test_an_empty_reply_is_no_success_for_text_either():
    desk, _ = scripted(Prompt("p", max_repairs=0), Reply())
    assert desk.run("hello").reason == "no valid output after 0 repairs: the reply was empty"


def test_an_empty_text_block_is_not_sent_back(shop):
    desk, sim = scripted(agent(shop.tools), Reply("", ToolUse("lookup", {"order_id": "A1"})), "Done.")
    assert (desk.run("hello").subtype, sim.rejected) == ("success", [])


class Offer(BaseModel):
    percent: int = Field(ge=1, le=50)
    code: str = Field(max_length=4)
    reason: str | None = None

    @model_validator(mode="after")
    def large_offers_need_a_reason(self):
        if self.percent > 20 and not self.reason:
            raise ValueError("over 20 percent needs a reason")
        return self


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"percent": 0}, "greater than or equal to 1"),
        ({"code": "TOOLONG"}, "at most 4 characters"),
        ({"percent": 30}, "over 20 percent needs a reason"),
    ],
)
def test_constraints_stay_off_the_wire_and_are_enforced_locally(fault, complaint):
    good = {"percent": 10, "code": "TEN", "reason": None}
    desk, sim = scripted(Classify("offer", output=Offer), good | fault, good)

    assert desk.run("hello").output == Offer(**good)
    fields = sim.requests[0].schema["properties"]
    assert fields["percent"] == {"type": "integer", "description": "(minimum: 1, maximum: 50)"}
    assert "maxLength" not in fields["code"]
    assert sim.requests[0].schema["required"] == ["percent", "code", "reason"]
    assert complaint in sim.requests[1].text


class Mood(enum.Enum):
    CALM = "calm"


class Reading(BaseModel):
    moods: list[Mood]
    note: str
    score: float = 0


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        (Literal["spam", "ham"], {"output": "Spam"}, "spam"),
        (bool, {"output": True}, True),
        (list[int], {"output": [1, 2]}, [1, 2]),
        (Reading, {"moods": ["CALM"], "note": "CALM"}, Reading(moods=[Mood.CALM], note="CALM")),
    ],
)
def test_any_output_type_works_and_enums_match_in_any_letter_case(output, reply, value):
    desk, sim = scripted(Classify("c", output=output), reply)
    assert (desk.run("hello").unwrap(), sim.rejected) == (value, [])


@pytest.mark.parametrize("number", ["NaN", "1e999", '"inf"'])
def test_output_with_a_number_that_is_not_finite_is_invalid(number):
    desk, _ = scripted(Classify("c", output=Reading, max_repairs=0), f'{{"moods":[],"note":"","score":{number}}}')
    assert desk.run("hello").subtype == "error_max_structured_output_retries"


@pytest.mark.parametrize("orders", [["A1"], ["A1", "A2"]])
def test_asking_for_the_same_calls_forever_stops_long_before_the_budget(shop, orders):
    desk, sim = scripted(agent(shop.tools), *[ToolUse("lookup", {"order_id": order}) for order in orders * 20])
    result = desk.run("hello", run_id="stuck")
    assert (result.subtype, result.run_id, result.turns) == ("error_during_execution", "stuck", len(orders) + 3)
    assert "no progress" in result.reason
    assert result.cost_usd == sim.bill > 0


@pytest.mark.parametrize("is_local", [False, True])
def test_the_error_of_unwrap_carries_the_result_even_when_it_is_pickled(is_local):
    class Local(Decision):
        pass

    steps = [Classify("sort", output=Local if is_local else Decision, next="ask"), Ask("ask", question="Which order?")]
    result = scripted(steps, ROUTE)[0].run("It broke.")
    with pytest.raises(RunFailedError) as raised:
        result.unwrap()
    copy = pickle.loads(pickle.dumps(raised.value))

    assert (raised.value.result is result, str(copy)) == (True, str(raised.value))
    assert copy.result == result.model_copy(update={"outputs": {"sort": ROUTE.model_dump() if is_local else ROUTE}})
    assert isinstance(result.outputs["sort"], Decision)


def test_a_failure_is_on_its_error_and_an_error_with_no_result_still_pickles():
    result = scripted(Prompt("reply"), Reply(stop_reason="refusal"))[0].run("Hm.")
    with pytest.raises(RunFailedError) as raised:
        result.unwrap()
    assert pickle.loads(pickle.dumps(raised.value)).result == result
    assert pickle.loads(pickle.dumps(RunFailedError("by hand"))).result is None
