"""`result.answers`: how each pending item was settled. Every reply here is simulated."""

import time
from datetime import UTC, datetime

import pytest

from tierroute import Answer, Answered, Ask, Loop, Permissions, Router, tool
from tierroute.testing import Simulator, ToolUse


@tool(writes=True)
def refund(order_id: str) -> str:
    """Pay an order back."""
    if order_id == "lost":
        raise TimeoutError("the bank did not answer")
    return "paid"


def desk(order_id="A1", **options):
    client = Simulator(ToolUse("refund", {"order_id": order_id}), "Done.", "Done.").async_client()
    return Router(Loop("agent", tools=[refund]), client=client, **options)


def told(result):
    return [(each.outcome, each.by, each.reason) for each in result.answers]


@pytest.mark.parametrize(("approve", "outcome"), [(True, "approved"), (False, "denied")])
def test_the_first_answer_is_shown_to_whoever_comes_later(approve, outcome, tmp_path):
    paused = (router := desk(store=tmp_path / "runs.db")).run("Refund A1.")
    [item], before = paused.pending, datetime.now(UTC)
    assert paused.answers == []

    reason = "withdrawn, as I say"
    first = router.resume(paused.run_id, answers=[Answer(item.id, approve=approve, reason=reason)], by="Ana")
    late = router.resume(paused.run_id, answers=[Answer(item.id, approve=not approve)], by="Ben")
    [answer] = late.answers
    assert answer == Answered(id=item.id, outcome=outcome, by="Ana", at=answer.at, call=item.call, reason=reason)
    assert before <= answer.at <= datetime.now(UTC)
    assert first.answers == late.answers == router.get(paused.run_id).answers


def test_an_approval_that_came_after_the_expiry():
    paused = (router := desk(permissions=Permissions(approval_seconds=0.001))).run("Refund A1.")
    time.sleep(0.01)
    assert told(router.resume(paused.run_id, approve=[paused.pending[0].id], by="Ana")) == [("expired", None, None)]


def test_an_approval_that_came_after_the_user_wrote_again():
    paused = (chat := (router := desk()).thread("c")).send("Refund A1.")
    chat.send("Wait, no.")
    assert told(router.resume(paused.run_id, approve=[paused.pending[0].id], by="Ana")) == [("withdrawn", None, None)]


def test_a_question_is_replied_to_or_withdrawn():
    router = Router(Ask("ask", question="Which order?"))
    assert told(router.resume(router.run("Hi").run_id, reply="A1", by="Tom")) == [("replied", "Tom", None)]
    paused = (chat := router.thread("c")).send("Hi")
    chat.close()
    assert told(router.get(paused.run_id)) == [("withdrawn", None, None)]


@pytest.mark.parametrize(("happened", "outcome"), [(True, "happened"), (False, "not_happened")])
def test_a_write_in_doubt(happened, outcome):
    paused = (router := desk("lost")).run("Refund it.")
    doubt = router.resume(paused.run_id, approve=[paused.pending[0].id], by="Ana")
    result = router.resume(paused.run_id, answers=[Answer(doubt.pending[0].id, happened=happened)], by="Ben")
    assert told(result) == [("approved", "Ana", None), (outcome, "Ben", None)]
