"""What must hold for any workflow, reply, fault and cap. A failure names its seed: `RandomRun(seed).play()`."""

import asyncio
from collections import Counter
from decimal import Decimal

import pytest
import tenacity
from random_runs import STOP_REASONS, RandomRun

from tierroute import Answer, Budget, Loop, Permissions, Quota, Router, tool
from tierroute.router.meter.retries import backoff
from tierroute.schemas.models import ModelTable
from tierroute.testing import Fault, Reply, Simulator, ToolUse

pytestmark = pytest.mark.slow

SEEDS = range(300)
QUOTA = Decimal("0.50")


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(backoff, "BACKOFF", tenacity.wait_none())


@pytest.fixture(scope="module")
def cached_runs():
    return []


@pytest.fixture
def runs(cached_runs):
    """Played once, but within a test, where the environment has been cleared."""

    async def play_all():
        return [await RandomRun(seed).play() for seed in SEEDS]

    if not cached_runs:
        cached_runs += asyncio.run(play_all())
    return cached_runs


def ceilings(run):
    """Each budget of a run, with the charges that count against it."""
    yield run.budget, run.charges
    for step in run.steps:
        if getattr(step, "budget", None):
            yield step.budget.with_step_defaults(), [charge for charge in run.charges if charge.step == step.name]


def billed(charges):
    return sum(charge.usd for charge in charges)


def test_the_bill_never_passes_a_dollar_budget_or_a_quota(runs):
    for run in runs:
        assert billed(run.charges) == run.sim.bill, run
        for budget, charges in [*ceilings(run), *((quota, run.charges) for quota in run.quotas)]:
            assert budget.usd is None or billed(charges) <= Decimal(str(budget.usd)), run


def test_billed_tokens_never_pass_a_token_budget(runs):
    for run in runs:
        for budget, charges in ceilings(run):
            assert budget.tokens is None or sum(charge.tokens for charge in charges) <= budget.tokens, run


def test_tools_run_in_no_more_turns_than_a_budget_has(runs):
    for run in runs:
        acted_on = [effect.after for effect in run.effects if effect.tool != "hand_off"]
        for budget, charges in ceilings(run):
            assert budget.turns is None or sum(charge in acted_on for charge in charges) <= budget.turns, run


def test_the_receipt_equals_the_bill_apart_from_unconfirmed_attempts(runs):
    for run in runs:
        result = run.results[-1]
        assert result.cost_usd == sum(line.cost_usd for line in result.receipt), run
        assert {charge.step for charge in run.charges} <= {line.step for line in result.receipt}, run
        for line in result.receipt:
            charges = [each for each in run.charges if (each.step, each.model) == (line.step, line.model)]
            # A loop's stronger model has a second line if it has also stood in for the loop's own.
            lines = [each for each in result.receipt if (each.step, each.model) == (line.step, line.model)]
            cost = sum(each.cost_usd for each in lines)
            assert cost - sum(each.unconfirmed_usd for each in lines) <= billed(charges) <= cost, run
            if not any(each.unconfirmed_calls for each in lines):
                assert (cost, sum(each.calls for each in lines)) == (billed(charges), len(charges)), run
                assert sum(each.usage.total_tokens for each in lines) == sum(each.tokens for each in charges), run


def test_only_a_listed_stand_in_answers_for_a_step_and_the_receipt_says_so(runs):
    wire_id = ModelTable().wire_id
    for run in runs:
        steps = {step.name: step for step in run.steps}
        for line in run.results[-1].receipt:
            step = steps[line.step]
            fallback = run.fallback or {}
            listed = {step.model: fallback.get(step.model, []) if step.fallback is None else step.fallback}
            if upgrade := getattr(step, "upgrade", None):
                others = [] if step.fallback == [] else fallback.get(upgrade.model, [])
                listed[upgrade.model] = [other for other in others if other != step.model]
            allowed = [(wire_id(model), None) for model in listed]
            allowed += [(wire_id(other), wire_id(model)) for model, others in listed.items() for other in others]
            assert (line.model, line.in_place_of) in allowed, run


def discarded_replies(run):
    for index, entry in enumerate(run.journal):
        if entry["kind"] == "turn_discarded":
            yield next(each for each in reversed(run.journal[:index]) if each["kind"] == "call_answered")


def test_a_discarded_turn_is_paid_for_and_is_never_run_or_sent_back(runs):
    for run in runs:
        discarded, receipt = list(discarded_replies(run)), run.results[-1].receipt
        assert sum(line.discarded_calls for line in receipt) == len(discarded), run
        assert sum(line.discarded_usd for line in receipt) == sum(Decimal(each["usd"]) for each in discarded), run
        ids = {block["id"] for reply in discarded for block in reply["content"] if block["type"] == "tool_use"}
        ran = {entry["call"]["id"] for entry in run.journal if "call" in entry}
        sent = str([request.messages for request in run.sim.requests]) if ids else ""
        assert [each for each in ids if each in ran or each in sent] == [], run


def test_a_loop_that_upgrades_its_writes_makes_none_that_its_own_model_asked_for(runs):
    for run in runs:
        own = {step.name: step.model for step in run.steps if "write" in getattr(step.turn_upgrade, "on", ())}
        for charge in (effect.after for effect in run.effects if effect.tool == "refund" and effect.after.step in own):
            assert charge.model != ModelTable().wire_id(own[charge.step]), run


def test_tools_run_only_for_a_whole_reply_that_stopped_for_them(runs):
    for run in runs:
        for effect in run.effects:
            if effect.tool != "hand_off":
                assert (effect.after.message["stop_reason"], effect.after.broken) == ("tool_use", False), run
                assert (effect.tool, {"ticket": effect.ticket}) in effect.after.calls, run


def test_a_write_runs_at_most_once_and_is_reported(runs):
    for run in runs:
        assert len(run.writes) == len(set(run.writes)), run
        reported = {(write.call.name, write.call.arguments["ticket"]) for write in run.results[-1].writes}
        assert set(run.writes) <= reported, run


def test_a_guarded_tool_runs_only_once_approved(runs):
    for run in runs:
        assert {(each.tool, each.ticket) for each in run.effects if each.tool in run.guarded} <= run.approved, run


def test_a_run_never_waits_for_an_answer_that_it_has(runs):
    for run in runs:
        assert run.asked_again == [], run


def test_no_request_is_rejected(runs):
    for run in runs:
        assert run.sim.rejected == [], run


def test_only_a_finished_reply_is_a_success(runs):
    for run in runs:
        if run.results[-1].subtype == "success" and not run.results[-1].recovered:
            last = run.charges[-1]
            assert last.message["stop_reason"] in ("end_turn", "stop_sequence"), run
            assert (last.broken, last.calls) == (False, []), run


def test_no_model_is_called_after_a_refusal(runs):
    for run in runs:
        if not run.cancellations:  # A cancelled run may never have seen the refusal.
            assert all(each.broken or each.message["stop_reason"] != "refusal" for each in run.charges[:-1]), run


def features(run):
    """What a run went through."""
    for result in run.results:
        yield result.subtype
        yield from (error.subtype for error in result.recovered)
        yield from (item.kind for item in getattr(result, "pending", ()))
        yield from (review.verdict for review in result.reviews)
    yield from (f"upgrade on {entry['why']}" for entry in run.journal if entry["kind"] == "turn_discarded")
    for charge in run.charges:
        yield (charge.message["stop_reason"], "with calls" if charge.calls else "without calls")
    asked_for = [call.get("ticket") for charge in run.charges for name, call in charge.calls if name == "refund"]
    caps = [(Decimal(str(budget.usd)), billed(charges)) for budget, charges in ceilings(run) if budget.usd]
    unconfirmed = any(line.unconfirmed_calls for line in run.results[-1].receipt)
    stood_in = {(line.step, line.model) for line in run.results[-1].receipt if line.in_place_of}
    proposers = [effect.after for effect in run.effects if effect.tool == "refund"]
    flags = {
        "write by a stand-in": any((charge.step, charge.model) in stood_in for charge in proposers),
        "write after an upgrade": proposers and any(line.discarded_calls for line in run.results[-1].receipt),
        "review by a stand-in": any(review.by_fallback for review in run.results[-1].reviews),
        "stand-in passed over": any("passed over" in getattr(result, "reason", "") for result in run.results),
        "streamed": any(request.stream for request in run.sim.requests),
        "counted tokens": run.sim.counted,
        "unconfirmed attempt": unconfirmed,
        "exact receipt": run.charges and not unconfirmed,
        "spent 90% of a budget": any(bill > cap * Decimal("0.9") for cap, bill in caps),
        "write asked for again": any(asked_for.count(ticket) > 1 for _, ticket in run.writes),
        "approved write": run.approved & set(run.writes),
        "success after a cancellation": run.cancellations and run.results[-1].subtype == "success",
    }
    yield from (name for name, holds in flags.items() if holds)


def test_the_draws_reach_what_matters(runs):
    reached = Counter(feature for run in runs for feature in set(features(run)))
    expected = [
        *("success", "approval", "question", "in_doubt", "upheld", "replaced", "sent_back"),
        *("error_max_budget_usd", "error_max_budget_tokens", "error_max_turns", "error_quota", "error_api"),
        *("error_refusal", "error_truncated", "error_max_structured_output_retries", "error_during_execution"),
        *("streamed", "counted tokens", "unconfirmed attempt", "exact receipt", "spent 90% of a budget"),
        *("write asked for again", "approved write", "success after a cancellation"),
        *("write by a stand-in", "review by a stand-in", "stand-in passed over"),
        *("upgrade on write", "upgrade on answer", "upgrade on invalid", "write after an upgrade"),
        *((reason, calls) for reason in STOP_REASONS for calls in ("with calls", "without calls")),
    ]
    assert [feature for feature in expected if not reached[feature]] == []


@tool(writes=False)
async def look_up(order_id: str) -> str:
    """Find one order."""
    return "Delivered."


LOOK_UP = ToolUse("look_up", {"order_id": "AO-1"})


# Resuming replays the open step. These corners of a replay are too rare for a few hundred seeds.


@pytest.mark.parametrize("ask", [[], ["look_up"]], ids=["straight through", "paused"])
def test_a_replay_does_not_hold_an_old_turn_to_the_turns_spent_since(ask):
    sim = Simulator(Reply(stop_reason="pause_turn"), LOOK_UP, "Done.")
    step = Loop("resolve", tools=[look_up], budget=Budget(turns=1))
    router = Router(step, client=sim.async_client(), permissions=Permissions(ask=ask))
    result = router.run("Where is my order?")
    if ask:
        result = router.resume(result.run_id, approve=[result.pending[0].id])
    assert result.unwrap() == "Done."


def test_a_replay_adds_nothing_to_the_conversation():
    paused, malformed = Reply("Searching.", stop_reason="pause_turn"), Reply(stop_reason="schema_enforcement_failed")
    sim = Simulator(paused, malformed, LOOK_UP, Fault.status(529), "Done.")
    router = Router(Loop("resolve", tools=[look_up]), client=sim.async_client(), retries=0)
    assert router.resume(router.run("Where is my order?").run_id).unwrap() == "Done."
    assert sim.requests[-1].messages == sim.requests[-2].messages


def test_a_cancellation_does_not_reopen_a_doubt_that_was_settled():
    cancel_once = []

    @tool(writes=False)
    async def check() -> None:
        """Check the account."""
        if cancel_once:
            cancel_once.pop().cancel()
            await asyncio.sleep(0)

    @tool(writes=True)
    async def refund() -> None:
        """Refund the order."""
        raise TimeoutError

    async def settle_cancel_and_resume():
        paused = await router.arun("Refund me.")
        approval, doubt = paused.pending
        answers = [Answer(approval.id, approve=True), Answer(doubt.id, happened=True)]
        cancel_once.append(asyncio.create_task(router.aresume(paused.run_id, answers=answers)))
        await asyncio.wait(cancel_once)
        return await router.aresume(paused.run_id, answers=answers)

    sim = Simulator(Reply(ToolUse("check"), ToolUse("refund")), "Done.")
    permissions = Permissions(ask=["check"], allow=["refund"])
    router = Router(Loop("resolve", tools=[check, refund]), client=sim.async_client(), permissions=permissions)
    assert asyncio.run(settle_cancel_and_resume()).unwrap() == "Done."


def share_a_quota(*, model, output_tokens, max_tokens=None):
    """Fifty runs at once, each of two calls."""

    def respond(request):
        content = "Done." if request.tool_results else LOOK_UP
        return Reply(content, output_tokens=output_tokens)

    async def run_all():
        return await asyncio.gather(*(router.arun(f"Where is order {number}?") for number in range(50)))

    sim = Simulator(respond=respond, latency=0.005)
    step = Loop("resolve", model=model, tools=[look_up], max_tokens=max_tokens)
    router = Router(step, client=sim.async_client(), quotas=[Quota("desk", usd=QUOTA)])
    results = asyncio.run(run_all())
    assert sum(result.cost_usd for result in results) == sim.bill
    assert sim.rejected == []
    assert sim.peak_in_flight > 1
    return sim, Counter(result.subtype for result in results)


@pytest.mark.parametrize(("model", "output_tokens"), [("sonnet", 600), ("sonnet", 1000), ("opus", 900), ("opus", 4000)])
def test_runs_that_want_more_than_their_quota_spend_most_of_it_and_no_more(model, output_tokens):
    sim, subtypes = share_a_quota(model=model, output_tokens=output_tokens)
    assert QUOTA * Decimal("0.8") <= sim.bill <= QUOTA
    assert subtypes["error_quota"] > 0
    assert set(subtypes) <= {"success", "error_quota"}


def test_runs_that_fit_in_their_quota_all_succeed():
    _, subtypes = share_a_quota(model="haiku", output_tokens=300)
    assert subtypes == {"success": 50}


@pytest.mark.parametrize("max_tokens", [4096, 16_000])
def test_runs_that_fit_all_succeed_even_if_their_reservations_do_not(max_tokens):
    sim, subtypes = share_a_quota(model="sonnet", output_tokens=300, max_tokens=max_tokens)
    assert subtypes == {"success": 50}
    assert sim.bill <= QUOTA
    assert sim.peak_in_flight < 50
