"""Running and scoring a comparison. Every model here is simulated."""

import asyncio
import json
from decimal import Decimal
from uuid import uuid4
from xml.etree import ElementTree

import anthropic
import pytest
from pydantic import BaseModel, SecretStr
from support import CLARIFY, ESCALATE, ROUTE, Decision, agent, refunding, ruling

from tierroute import (
    Ask,
    Attempt,
    Budget,
    Call,
    Case,
    Classify,
    Edge,
    Function,
    Hook,
    InputError,
    Loop,
    MissingKeyError,
    Permissions,
    Prompt,
    Quota,
    Reject,
    Review,
    Router,
    Sandbox,
    StaleRecordingError,
    ToolError,
    Unscored,
    WorkflowError,
    acompare,
    compare,
    gate,
    saved,
    tool,
    variant,
)
from tierroute.testing import Fault, Reply, Simulator, ToolUse

POLICY = "Follow the policy. " * 400


def numbered(count, **fields):
    return [Case(str(n), f"message {n}", {"action": "route"}, **fields) for n in range(count)]


def number_in(text):
    return int(text.split()[1])


def right_on(numbers):
    return lambda text: {"action": "route" if number_in(text) in numbers else "clarify"}


def simulated(steps, respond, **options):
    sim = Simulator(respond=respond)
    return Router(*(steps if isinstance(steps, list) else [steps]), client=sim.async_client(), **options), sim


def triage(respond=lambda request: ROUTE, prompt="Sort it.", **options):
    return simulated(Classify("triage", prompt=prompt, output=Decision, **options), respond)


def calls_then_routes(call):
    return lambda request: ROUTE if request.tool_results else call


# Verdicts.


def test_84_against_86_of_100_is_inconclusive_and_says_what_would_settle_it():
    result = compare({"a": right_on(range(84)), "b": right_on(range(5, 91))}, numbered(100))
    [found] = result.comparisons
    assert [(design.correct, design.cases) for design in result.designs] == [(84, 100), (86, 100)]
    assert (found.difference, found.verdict, gate(result).exit_code) == (pytest.approx(0.02), "inconclusive", 3)
    assert (found.worse_on, len(found.better_on), found.cases_needed > 100) == (list("01234"), 7, True)
    assert "would settle it" in result.headline


@pytest.mark.parametrize(
    ("right", "verdict", "exit_code"), [(580, "better", 0), (500, "non_inferior", 0), (400, "worse", 1)]
)
def test_each_verdict_and_its_exit_code(right, verdict, exit_code):
    result = compare({"a": right_on(range(500)), "b": right_on(range(right))}, numbered(600))
    low, high = result.comparisons[0].interval
    assert (result.comparisons[0].verdict, gate(result).exit_code, low < high) == (verdict, exit_code, True)


def test_neither_repeats_nor_the_cases_of_one_group_count_as_more_evidence():
    designs = {"a": right_on(range(10)), "b": right_on(range(20))}
    grouped = [Case(case.id, case.text, case.expected, group=str(int(case.id) // 10)) for case in numbered(20)]
    once, again, together = (
        compare(designs, cases, repeats=repeats).comparisons[0]
        for cases, repeats in [(numbered(20), 1), (numbered(20), 4), (grouped, 1)]
    )
    assert (again.units, again.p_value) == (20, pytest.approx(once.p_value))
    assert (once.verdict, together.verdict, together.units) == ("better", "inconclusive", 2)


def test_several_designs_share_the_five_percent():
    designs = {"a": right_on(range(10)), "b": right_on(range(18))}
    alone = compare(designs, numbered(40)).comparisons[0]
    among = compare(designs | {"c": right_on(range(10))}, numbered(40)).comparisons[0]
    assert (among.p_value, among.confidence) == (pytest.approx(2 * alone.p_value), 0.975)
    assert among.interval[0] < alone.interval[0]


# Scoring.


@pytest.mark.parametrize(
    ("expected", "output", "is_right"),
    [
        ({"action": "Route "}, {"action": "route"}, True),
        ({"usd": "8.50"}, {"usd": 8.5}, True),
        ({"urgent": "TRUE"}, {"urgent": True}, True),
        ({"urgent": "no"}, {"urgent": False}, True),
        ({"order.id": "007"}, {"order": {"id": "007"}}, True),
        ({"order.id": "007"}, {"order": {"id": "7"}}, False),
        ({"orderid": "A1"}, {"orderId": "A1"}, True),
        ({"label": "spam"}, "spam", True),
        ({"output": "spam"}, {"label": "spam"}, True),
        ({"claim": None}, {"claim": None}, True),
        ({"claim": None}, {}, False),
        ({"a": 1, "b": 2}, {"a": 1, "b": 3}, False),
    ],
)
def test_values_match_however_a_spreadsheet_spells_them(expected, output, is_right):
    assert compare({"a": lambda text: output}, [Case("1", "hello", expected)]).designs[0].correct == is_right


def test_a_scorer_that_raises_on_three_of_four_leaves_one_scored_and_the_gate_shut():
    def scorer(case, output):
        return 1 / (case.id == "0") == 1

    result = compare({"a": right_on(range(4)), "b": right_on(range(4))}, numbered(4), scorer=scorer, margin=0.99)
    assert [(each.cases, each.attempted, each.dropped) for each in result.designs] == [(1, 4, {"scorer": 3})] * 2
    assert (gate(result).exit_code, "1 of 4 scored" in result.warnings[0]) == (2, True)


@pytest.mark.parametrize("verdict", [None, "no", 0.5])
def test_a_scorer_must_say_yes_or_no(verdict):
    assert compare({"a": str}, numbered(1), scorer=lambda case, output: verdict).designs[0].cases == 0


def test_a_designs_own_failure_is_wrong_and_the_apis_drops_the_case_from_both_sides():
    replies = {0: Reply(stop_reason="refusal"), 1: Fault.status(529), 2: "Not JSON."}
    flaky, _ = triage(lambda request: replies.get(number_in(request.text), ROUTE))
    result = compare({"steady": triage()[0], "flaky": flaky, "poor": triage(budget=Budget(usd=0))[0]}, numbered(5))
    steady, flaky, poor = result.designs
    assert (steady.cases, flaky.cases, flaky.correct, flaky.dropped) == (5, 4, 2, {"error_api": 1})
    assert flaky.failures == {"error_refusal": 1, "error_max_structured_output_retries": 1}
    assert (result.comparisons[0].cases, result.comparisons[0].difference) == (4, -0.5)
    assert (poor.cases, poor.failures) == (5, {"error_max_budget_usd": 5})


def test_a_recovery_is_shown_apart_but_an_edge_does_not_hide_a_failure_of_the_api():
    steps = [
        Classify("triage", output=Decision, next=[Edge("guess", on="error")]),
        Function("guess", lambda ctx: ROUTE),
    ]
    replies = {0: "Not JSON.", 1: Fault.status(500)}
    desk, _ = simulated(steps, lambda request: replies.get(number_in(request.text), ROUTE))
    [design] = compare({"desk": desk}, numbered(3)).designs
    assert (design.cases, design.recovered, design.recovered_correct, design.dropped) == (2, 1, 1, {"error_api": 1})


@pytest.mark.parametrize(
    ("crash", "fault"),
    [(KeyError("stock"), "look_up: KeyError: 'stock'"), (TimeoutError(), "look_up: look_up timed out")],
)
def test_a_tool_that_crashes_is_told_apart_from_one_that_refuses(crash, fault):
    @tool(writes=False)
    def look_up(number: int) -> str:
        """Find it."""
        raise crash if number == 2 else ToolError("not found")

    def respond(request):
        return ROUTE if request.tool_results else ToolUse("look_up", {"number": number_in(request.text)})

    desk, _ = simulated(Loop("work", tools=[look_up], output=Decision), respond)
    result = compare({"desk": desk}, numbered(4))
    assert [trial.fault for trial in result.trials["desk"]] == [None, None, fault, None]
    (warning,) = result.warnings
    assert "broke in 1 of 4 trials" in warning
    assert warning.endswith(f"case 2: {fault}")


def test_a_subagent_that_declines_has_not_broken():
    def decline(context):
        raise Reject("not ours")

    helper = Router(Function("decline", decline)).as_tool(name="helper", description="Ask it.")
    desk, sim = simulated(agent([helper], output=Decision), calls_then_routes(ToolUse("helper", {"task": "Go."})))
    assert compare({"desk": desk}, numbered(1)).warnings == []
    assert "not ours" in sim.requests[-1].tool_results[0].text


def test_a_hook_that_crashes_is_warned_of():
    sim = Simulator(respond=lambda request: ROUTE)
    hooks = [Hook("UserPromptSubmit", lambda given: 1 / 0)]
    desk = Router(Classify("triage", output=Decision), hooks=hooks, client=sim.async_client())
    assert "raised ZeroDivisionError" in compare({"desk": desk}, numbered(2)).warnings[0]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [({"expected": "route"}, "{'FIELD': 'route'}"), ({"expected": True}, "by field"), ({"replies": "A-1"}, "a list")],
)
def test_a_case_of_the_wrong_shape_is_refused(fields, problem):
    with pytest.raises(InputError, match=problem):
        Case("1", "hello", **fields)


def test_the_headline_names_the_most_accurate_design_even_if_two_others_come_first():
    right = {"first": 80, "poor": 20, "poorer": 10, "best": 83}
    result = compare({name: right_on(range(count)) for name, count in right.items()}, numbered(100))
    assert "best got 83 of 100 right" in result.headline


def test_a_fault_that_a_retry_gets_past_drops_nothing():
    sim = Simulator(Fault.status(529), respond=lambda request: ROUTE)
    desk = Router(Classify("triage", output=Decision), client=sim.async_client())
    assert compare({"desk": desk}, numbered(1)).designs[0].correct == 1


def test_a_refused_key_stops_the_comparison():
    desk, sim = triage(lambda request: Fault.status(401))
    with pytest.raises(MissingKeyError, match="401"):
        compare({"desk": desk}, numbered(50), concurrency=1)
    assert len(sim.requests) == 1


def test_a_callable_fails_by_its_own_fault_or_by_an_outage_and_may_say_what_it_cost():
    def theirs(text):
        if number_in(text) == 1:
            raise RuntimeError("wrapped") from anthropic.APIConnectionError(request=None)
        if number_in(text) > 1:
            raise Unscored("down") if number_in(text) == 2 else KeyError(text)
        return Attempt(ROUTE, cost_usd=0.01, model_calls=2, tools=["search"])

    design, silent = compare({"theirs": theirs, "silent": right_on([0])}, numbered(4)).designs
    assert (design.correct, design.cases, design.cost_usd, design.tool_calls) == (1, 2, Decimal("0.01"), 1)
    assert (silent.cost_usd, silent.cost_per_case_usd) == (None, None)


class Parcel:
    def __repr__(self):
        return "a parcel"


def pack(context):
    return {"action": Parcel()}


def repack(context):
    return context.outputs["pack"]


@pytest.mark.parametrize(
    "design",
    [
        lambda text: Attempt({"action": Parcel()}, cost_usd=1),
        Router(Function("pack", pack)),
        Router(Function("pack", pack, next="ask"), Ask("ask", question="Sure?", next="end"), Function("end", repack)),
    ],
    ids=["function", "step", "pause"],
)
def test_an_output_with_no_json_form_is_dropped_with_its_type_and_keeps_its_cost(design, tmp_path):
    result = compare(
        {"a": design}, [Case("1", "message 1", {"action": "a parcel"}, ["Yes."])], record=tmp_path / "r.jsonl"
    )
    [trial] = result.trials["a"]
    assert (result.designs[0].dropped, "Parcel" in trial.reason) == ({"not_json": 1}, True)
    assert trial.cost_usd == (0 if isinstance(design, Router) else 1)
    assert "no JSON form" in result.html()


@pytest.mark.parametrize(("label", "problem"), [(Parcel(), "Parcel"), (SecretStr("route"), "secrets")])
def test_a_label_with_no_json_form_needs_a_scorer(label, problem, tmp_path):
    (desk, sim), cases = triage(), [Case("1", "message 1", {"action": label})]
    with pytest.raises(InputError, match=f"case 1: .*{problem}"):
        compare({"desk": desk}, cases)
    assert sim.requests == []
    result = compare({"desk": desk, "b": str}, cases, scorer=lambda case, output: case.expected["action"] is label)
    result.save(tmp_path / "r.json")
    assert (result.designs[0].correct, "desk" in result.html()) == (1, True)


@pytest.mark.parametrize("cost", [-1, float("nan")])
def test_a_cost_that_is_no_amount_fails_its_trial(cost):
    [trial] = compare({"a": lambda text: Attempt(ROUTE, cost_usd=cost)}, numbered(1), max_usd=1).trials["a"]
    assert (trial.outcome, "cost_usd must be" in trial.reason) == ("wrong", True)


def test_the_figures_of_a_routed_design():
    drafts = [ESCALATE, ESCALATE, ESCALATE, ROUTE, ROUTE, ESCALATE]
    rulings = [ruling("replaced", ROUTE), ruling("replaced", ROUTE), ruling("upheld"), None, None, ruling("upheld")]
    wanted = ["route", "escalate", "escalate", "route", "escalate", "route"]
    steps = [Classify("triage", output=Decision, next=[Edge("review", when={"action": "escalate"})]), Review("review")]
    desk, sim = simulated(steps, lambda r: (rulings if "opus" in r.model else drafts)[number_in(r.text)])
    cases = [Case(str(n), f"message {n}", {"action": action}) for n, action in enumerate(wanted)]
    result = compare({"desk": desk}, cases)
    [design] = result.designs

    assert (design.correct, design.cost_usd, design.model_calls, result.simulated) == (3, sim.bill, 10, True)
    assert (design.reached, design.stop_reasons) == ({"claude-haiku-5-5": 6, "claude-opus-5-5": 4}, {"end_turn": 10})
    assert (design.review.reviewed, design.review.fixed, design.review.broke) == (4, 1, 1)
    assert design.review.usd_per_fix == design.cost_by_model["claude-opus-5-5"]
    assert dict(design.escalations) == {"due": 3, "missed": 2, "not_due": 3, "needless": 1}
    assert design.confusion["action"] == {"escalate": {"escalate": 1, "route": 2}, "route": {"route": 2, "escalate": 1}}
    assert (design.worst_case_usd, design.paths) == (2, {"triage > review": 4, "triage": 2})
    assert "replaced: as I see it" in result.trials["desk"][0].timeline


def test_questions_get_the_scripted_replies_and_labels_reach_no_prompt():
    steps = [
        Classify("triage", output=Decision, next=[Edge("ask", when={"action": "clarify"}, max_visits=3)]),
        Ask("ask", question="Which order?", next="triage"),
    ]
    desk, sim = simulated(steps, lambda request: ROUTE if "A1" in request.text else CLARIFY)
    expected = {"action": "route", "reason": "in warranty"}
    cases = [Case("SECRET-1", "hi", expected, replies=["Eh?", "A1"], group="SECRET"), Case("SECRET-2", "hi", expected)]
    [design] = compare({"desk": desk}, cases).designs
    assert (design.correct, design.questions, design.failures) == (1, 3, {"paused": 1})
    assert not any(word in json.dumps(request.body) for request in sim.requests for word in ("SECRET", "in warranty"))


@pytest.mark.parametrize(
    ("cases", "options", "problem"),
    [
        ([], {}, "one or more"),
        (numbered(1) * 2, {}, "two cases have the id"),
        ([Case("1", "hello")], {}, "expect nothing"),
        ([Case("1", "hello", {"acton": "route"})], {}, "no such field; did you mean 'action'"),
        (numbered(1), {"repeats": 0}, "repeats"),
        (numbered(1), {"max_usd": -1}, "max_usd"),
    ],
)
def test_bad_input_is_refused_before_anything_is_spent(cases, options, problem):
    desk, sim = triage()
    with pytest.raises(InputError, match=problem):
        compare({"desk": desk}, cases, **options)
    assert sim.requests == []


# Fairness.


def test_designs_take_turns_and_concurrency_is_bounded():
    order, sim = [], Simulator(respond=lambda request: ROUTE, latency=0.02)
    compare({name: lambda text, name=name: order.append(name) for name in "ab"}, numbered(3), concurrency=1)
    desk = Router(Classify("triage", output=Decision), client=sim.async_client())
    compare({"a": desk, "b": desk}, numbered(9), concurrency=3)
    assert ("".join(order), sim.peak_in_flight <= 3) == ("abbaab", True)


@pytest.mark.parametrize("prompt", [POLICY, None], ids=["prompt", "tools alone"])
def test_no_design_or_repeat_gains_from_a_cache_that_another_warmed(prompt):
    look = tool(writes=False, name="look", description=POLICY)(lambda: "found")
    desk, sim = simulated(
        Loop("agent", prompt=prompt, tools=[look], output=Decision), calls_then_routes(ToolUse("look"))
    )
    result = compare({"a": desk, "b": desk}, numbered(2), repeats=2, concurrency=1)
    first, *others = (
        [trial.cached_tokens for trial in trials if trial.repeat == n]
        for trials in result.trials.values()
        for n in (0, 1)
    )
    assert (others, sim.rejected) == ([first] * 3, [])
    assert 0 < first[0] < first[1]


def test_no_write_is_real_without_a_sandbox(shop):
    class Claim(BaseModel):
        claim_id: str
        order_id: str

    @tool(writes=True, facts=["claim_id"])
    def claim(order_id: str) -> Claim:
        shop.calls.append("claim")

    clerk = Router(Call("pay", tool=shop.refund, arguments={"order_id": "A2"})).as_tool("clerk", "Pays.")
    calls = Reply(refunding(), ToolUse("claim", {"order_id": "A1"}), ToolUse("clerk", {"task": "Pay."}))
    step = agent([*shop.tools, claim, clerk], output=Decision)
    desk, sim = simulated(step, calls_then_routes(calls), permissions=Permissions(allow=["claim"], hold=["refund"]))
    result = compare({"desk": desk}, numbered(1))
    assert (result.designs[0].correct, shop.calls, "no sandbox for refund, claim" in result.warnings[0]) == (
        1,
        [],
        True,
    )
    assert json.loads(sim.requests[1].tool_results[1].text) == {"claim_id": "sandbox-1", "order_id": "A1"}


def test_a_sandbox_gives_each_trial_fresh_state_and_is_used_by_nothing_else(shop):
    real, scratch, faked = [], [], []

    @tool(writes=True)
    def note(deps: list) -> int:
        deps.append("note")
        return len(deps)

    def make_scratch():
        scratch.append([])
        return scratch[-1]

    sandbox = Sandbox(
        make_deps=make_scratch, writes=["note"], tools={"refund": lambda order_id, amount: faked.append(order_id)}
    )
    options = {"sandbox": sandbox, "make_deps": lambda: real, "permissions": Permissions(allow=["*"])}
    desk, _ = simulated(
        agent([note, shop.refund], output=Decision), calls_then_routes(Reply(ToolUse("note"), refunding())), **options
    )
    assert compare({"desk": desk}, numbered(2)).warnings == []
    assert (scratch, faked, real, shop.calls) == ([["note"]] * 2, ["A1"] * 2, [], [])
    desk.run("message 0")
    assert (real, len(shop.calls)) == (["note"], 1)


def test_a_sandbox_for_no_tool_is_refused(shop):
    with pytest.raises(WorkflowError, match="did you mean 'refund'"):
        Router(agent(shop.tools), sandbox=Sandbox(writes=["refnud"]))


def test_a_comparison_touches_neither_the_routers_store_nor_its_quotas():
    desk, _ = simulated(Classify("triage", output=Decision), lambda request: ROUTE, quotas=[Quota("day", usd=0)])
    assert (compare({"desk": desk}, numbered(2)).designs[0].correct, desk.runs()) == (2, [])


# The cap, resuming and recordings.


def costly(request):
    return Reply(ROUTE, output_tokens=1000)


def test_the_cap_holds_over_all_designs_and_passes_and_makes_no_trial_wrong(tmp_path):
    steps = [Prompt("p", output=Decision, next=[Edge("guess", on="error")]), Function("guess", lambda ctx: CLARIFY)]
    desk, sim = simulated(steps, costly)
    designs, options = {"a": desk, "b": desk}, {"record": tmp_path / "r.jsonl"}
    for cap in (Decimal("0.1"), Decimal("0.1"), Decimal("0.2")):
        result = compare(designs, numbered(15), max_usd=cap, **options)
        assert cap - Decimal("0.03") < sim.bill <= cap
        assert (result.complete, gate(result).status, {each.accuracy for each in result.designs}) == (
            False,
            "broken",
            {1},
        )
    assert (compare(designs, numbered(15), **options).complete, len(sim.requests)) == (True, 30)


def test_a_callables_cost_counts_against_the_cap():
    result = compare({"a": lambda text: Attempt(ROUTE, cost_usd=1)}, numbered(9), max_usd=3, concurrency=1)
    assert (result.designs[0].cases, result.designs[0].dropped) == (3, {"capped": 6})


def test_an_interrupted_comparison_resumes_without_paying_again(tmp_path):
    calls = []

    @tool(writes=False)
    async def look() -> str:
        calls.append(1)
        if len(calls) == 3:
            running.cancel()
            await asyncio.sleep(60)
        return uuid4().hex  # So that a finished trial could not be had by replaying its requests.

    async def interrupted():
        nonlocal running
        running = asyncio.create_task(acompare({"desk": desk}, numbered(4), concurrency=1, record=path))
        await asyncio.wait([running])

    running, path = None, tmp_path / "r.jsonl"
    desk, sim = simulated(agent([look], output=Decision), calls_then_routes(ToolUse("look")))
    asyncio.run(interrupted())
    assert len(sim.requests) == 5
    path.write_bytes(path.read_bytes() + b'{"key": "cut off by a ki')
    for _ in range(2):
        [design] = compare({"desk": desk}, numbered(4), record=path).designs
        assert (design.correct, design.cost_usd, len(sim.requests), sim.rejected) == (4, sim.bill, 8, [])


def test_each_of_four_repeats_has_its_own_recording_and_a_replay_needs_no_key(tmp_path):
    answers = iter([ROUTE, CLARIFY, ROUTE, ESCALATE])
    desk, sim = triage(lambda request: next(answers))
    options = {"repeats": 4, "concurrency": 1}
    live = compare({"desk": desk, "same": right_on([0])}, numbered(1), record=tmp_path / "r.jsonl", **options)
    keyless = Router(Classify("triage", prompt="Sort it.", output=Decision))
    replayed = compare({"desk": keyless, "same": right_on([0])}, numbered(1), replay=tmp_path / "r.jsonl", **options)

    assert [trial.output["action"] for trial in replayed.trials["desk"]] == ["route", "clarify", "route", "escalate"]
    assert (replayed.comparisons, replayed.designs[0].cost_usd) == (live.comparisons, sim.bill)
    assert (replayed.comparisons[0].units, replayed.simulated, len(sim.requests)) == (1, True, 4)


@pytest.mark.parametrize(
    "change", [{"prompt": "Sort it well."}, {"model": "opus"}, {"effort": "low"}, {"max_tokens": 5}]
)
def test_a_change_makes_a_recording_stale_and_a_replay_never_goes_live(tmp_path, change):
    compare({"desk": triage()[0]}, numbered(2), record=tmp_path / "r.jsonl")
    recorded, (changed, sim) = (tmp_path / "r.jsonl").read_bytes(), triage(**change)
    with pytest.raises(StaleRecordingError, match="no reply for desk, case"):
        compare({"desk": changed}, numbered(2), replay=tmp_path / "r.jsonl")
    assert (sim.requests, sim.counted, (tmp_path / "r.jsonl").read_bytes()) == ([], [], recorded)


def test_resuming_pays_again_for_a_changed_design_alone_and_retries_what_the_api_dropped(tmp_path):
    options = {"record": tmp_path / "r.jsonl"}
    compare(
        {"a": triage(lambda r: ROUTE if number_in(r.text) else Fault.status(500))[0], "b": triage()[0]},
        numbered(3),
        **options,
    )
    assert compare({"a": triage()[0]}, numbered(3), replay=options["record"]).designs[0].dropped == {"error_api": 1}
    (same, its_sim), (changed, other_sim) = triage(), triage(prompt="New.")
    result = compare({"a": same, "b": changed}, numbered(3), **options)
    assert (len(its_sim.requests), len(other_sim.requests), result.comparisons[0].cases) == (1, 3, 3)


def test_a_file_that_is_no_recording_is_left_alone(tmp_path):
    (tmp_path / "cases.jsonl").write_text('{"id": "1"}')
    with pytest.raises(InputError, match="not a recording"):
        compare({"a": str}, numbered(1), record=tmp_path / "cases.jsonl")
    assert (tmp_path / "cases.jsonl").read_text() == '{"id": "1"}'


def test_a_saved_result_competes_again_under_todays_labels(tmp_path):
    desk, sim = triage()
    earlier = compare({"old": desk, "other": str}, numbered(4))
    earlier.save(tmp_path / "r.json")
    cases = [*numbered(2), Case("2", "message 2", {"action": "clarify"}), Case("3", "edited 3", {"action": "route"})]
    result = compare({"before": saved(tmp_path / "r.json", "old"), "now": right_on(range(4))}, cases)
    before = result.designs[0]
    assert (before.correct, before.cases, before.dropped, len(sim.requests)) == (2, 3, {"not_saved": 1}, 4)
    assert (before.cost_per_case_usd, result.simulated) == (earlier.designs[0].cost_per_case_usd, True)
    with pytest.raises(InputError, match="name one of its designs"):
        saved(tmp_path / "r.json")


# Variants and single models.


def cascade(respond):
    steps = [
        Classify(
            "triage", output=Decision, budget=Budget(usd=0.002), next=[Edge("expert", when={"action": "escalate"})]
        ),
        Prompt("expert", model="opus", output=Decision),
    ]
    return simulated(steps, respond)


def test_a_variant_changes_one_option_and_leaves_its_original():
    desk, sim = cascade(lambda request: ESCALATE)
    variant(desk, {"expert.model": "sonnet", "expert.effort": "low"}).run("hello")
    desk.run("hello")
    sent = [(request.model, request.body["output_config"].get("effort")) for request in sim.requests[1::2]]
    assert sent == [("claude-sonnet-5-5", "low"), ("claude-opus-5-5", None)]
    assert (
        variant(desk, {"triage.model": "opus", "triage.budget.usd": "0.002"}).run("x").subtype == "error_max_budget_usd"
    )


@pytest.mark.parametrize(
    ("key", "value", "problem"),
    [
        ("expret.model", "opus", "did you mean 'expert'"),
        ("expert.modle", "opus", "did you mean 'model'"),
        ("expert.model", "opsu", "did you mean 'opus'"),
    ],
)
def test_a_mistyped_variant_is_refused(key, value, problem):
    with pytest.raises(InputError, match=problem):
        variant(cascade(str)[0], {key: value})


def with_baselines(desk):
    return {"routed": desk} | {tier: variant(desk, {"*.model": tier}) for tier in ("haiku", "opus")}


def test_one_model_that_is_as_good_and_cheaper_is_said_first():
    desk, _ = cascade(lambda request: ROUTE if "workflow:output" in request.text else ESCALATE)
    result = compare(with_baselines(desk), numbered(30), margin=0.3)
    assert result.headline.startswith("One model is enough. Ship haiku: ")
    assert (result.designs[2].correct, list(result.designs[2].reached)) == (30, ["claude-opus-5-5"])


def test_a_routed_design_is_set_against_the_best_mix_at_its_cost():
    def respond(request):
        return Reply(ROUTE if "opus" in request.model or number_in(request.text) % 4 else ESCALATE, output_tokens=50)

    result = compare(with_baselines(cascade(respond)[0]), numbered(20))
    routed, haiku, opus = result.designs
    assert (routed.accuracy, haiku.accuracy, opus.accuracy, haiku.mix) == (1, 0.75, 1, None)
    assert float(routed.mix.cost_per_case_usd) == pytest.approx(float(routed.cost_per_case_usd), rel=1e-3)
    assert routed.mix.gain == pytest.approx(0.25 * routed.mix.shares["haiku"])
    assert "One model" not in result.headline


# The gate.


def test_a_must_pass_case_fails_the_gate_whatever_the_verdict_and_junit_names_it():
    cases = [*numbered(599), Case("vip <\x1b>", "message 599", {"action": "route"}, must_pass=True)]
    checked = gate(compare({"a": right_on(range(300)), "b": right_on(range(599))}, cases))
    suite = ElementTree.fromstring(checked.junit()).find("testsuite")
    failed = [case.get("name") for case in suite if case.find("failure") is not None]
    assert (checked.exit_code, suite.get("failures"), failed) == (1, "1", ["must pass vip <\ufffd>"])


def test_a_gate_with_nothing_to_check_or_no_answers_does_not_pass():
    def broken(text):
        raise KeyError

    assert gate(compare({"a": right_on(range(9))}, numbered(9))).status == "broken"
    assert gate(compare({"a": right_on(range(9))}, numbered(9, must_pass=True))).status == "pass"
    assert gate(compare({"a": broken, "b": broken}, numbered(9), margin=0.9)).status == "broken"


def test_a_gate_does_not_pass_designs_that_are_never_right_or_that_lose_cases_on_one_side():
    def flaky(text):
        if number_in(text) < 20:
            raise Unscored("down")
        return ROUTE

    assert gate(compare({"a": right_on([]), "b": right_on([])}, numbered(240))).status == "broken"
    assert gate(compare({"a": right_on(range(240)), "b": flaky}, numbered(240))).status == "inconclusive"


def test_no_trial_spends_its_own_time_waiting_for_room_under_the_cap():
    sim = Simulator(respond=lambda request: ROUTE, latency=0.25)
    step = Prompt("p", output=Decision, max_tokens=16_000, budget=Budget(usd=0.2, seconds=1.5))
    [design] = compare({"a": Router(step, client=sim.async_client())}, numbered(8), max_usd=0.2).designs
    assert (design.correct, design.failures) == (8, {})


def test_a_rehearsal_on_one_server_does_not_answer_for_another(tmp_path):
    compare({"desk": triage()[0]}, numbered(2), record=tmp_path / "r.jsonl")
    sim = Simulator(respond=lambda request: ROUTE)
    other = Router(
        Classify("triage", prompt="Sort it.", output=Decision), client=sim.async_client(base_url="http://127.0.0.1:10")
    )
    compare({"desk": other}, numbered(2), record=tmp_path / "r.jsonl")
    assert len(sim.requests) == 2


def test_a_timeout_is_replayed_as_a_timeout(tmp_path):
    desk, _ = triage(lambda request: Fault.hang(), budget=Budget(seconds=0.5))
    outcomes = [compare({"desk": desk}, numbered(1), **{way: tmp_path / "r.jsonl"}) for way in ("record", "replay")]
    assert [each.designs[0].failures for each in outcomes] == [{"error_timeout": 1}] * 2


def test_a_sandbox_does_not_borrow_the_workflows_own_deps(shop):
    with pytest.raises(InputError, match="give it make_deps too"):
        compare({"a": Router(agent(shop.tools), make_deps=dict, sandbox=Sandbox(writes=["refund"]))}, numbered(1))
