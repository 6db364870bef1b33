"""Cases that are conversations. Every model here is simulated."""

import asyncio
import json
from decimal import Decimal

import pytest

from tierroute import (
    Ask,
    Attempt,
    Budget,
    Case,
    InputError,
    Loop,
    Prompt,
    Router,
    Sandbox,
    StaleRecordingError,
    acompare,
    compare,
    saved,
    tool,
)
from tierroute.testing import Fault, Reply, Simulator, ToolUse

CHAT = Case("1", "third", {"output": "done"}, earlier=["first", "second"])
LOGGED = [{"role": "assistant", "content": "Who is there?"}, {"role": "user", "content": "Ada"}]


def desk(*script, steps=None, respond=None, **options):
    sim = Simulator(*script, respond=respond)
    return Router(*(steps or [Prompt("say")]), client=sim.async_client(), **options), sim


def trial_of(design, case=CHAT, **options):
    [trial] = compare({"a": design}, [case], **options).trials["a"]
    return trial


def said(request):
    return [(message["role"], message["content"][0]["text"]) for message in request.messages]


@tool(writes=True)
def add(item: str, deps: list) -> int:
    """Add to the basket."""
    deps.append(item)
    return len(deps)


def shop(*script):
    baskets = []
    sandbox = Sandbox(make_deps=lambda: baskets.append([]) or baskets[-1], writes=["add"])
    step = Loop("agent", prompt="Follow the policy. " * 400, tools=[add])
    return *desk(*script, steps=[step], sandbox=sandbox, name="shop"), baskets


SHOPPING = [ToolUse("add", {"item": "tea"}), "one", ToolUse("add", {"item": "tea"}), "two", "done"]


def test_the_turns_share_deps_are_approved_and_are_summed_as_a_real_chat_bills_them():
    router, sim, baskets = shop(*SHOPPING)
    trial = trial_of(router)
    assert (trial.outcome, trial.model_calls, trial.tools, trial.path) == ("correct", 5, ["add"] * 2, ["agent"])
    assert (baskets, router.runs()) == ([["tea", "tea"]], [])
    assert trial.stop_reasons == {"tool_use": 2, "end_turn": 3}
    assert trial.cached_tokens > 0.7 * trial.prompt_tokens
    assert trial.cost_usd == sum(trial.cost_by_model.values())
    assert [line for line in trial.timeline.splitlines() if line.startswith("user")] == [
        f"user: {text}" for text in ("first", "second", "third")
    ]

    live, live_sim, _ = shop(*SHOPPING)
    cost = 0
    for text in ("first", "second", "third"):
        result = live.thread("c").send(text, deps=[])
        if result.subtype == "paused":
            result = live.resume(result.run_id, approve=[result.pending[0].id], deps=[])
        cost += result.cost_usd
    assert len(sim.requests[-1].messages) == len(live_sim.requests[-1].messages) == 9
    assert trial.cost_usd == pytest.approx(cost, rel=Decimal("0.02"))  # A trial's prompt has a tag more.


def test_a_fixed_history_is_shown_and_not_run():
    router, sim = desk("done")
    assert trial_of(router, Case("1", "Hi", {"output": "done"}, history=LOGGED)).outcome == "correct"
    [request] = sim.requests
    assert said(request)[:2] == [("assistant", "Who is there?"), ("user", "Ada")]


@pytest.mark.parametrize(
    ("second", "ending"),
    [(Reply(stop_reason="refusal"), ("wrong", "error_refusal")), (Fault.status(400), ("dropped", "error_api"))],
)
def test_a_turn_that_fails_ends_the_trial_which_keeps_its_cost(second, ending):
    router, sim = desk("done", second, "done")
    trial = trial_of(router)
    assert ((trial.outcome, trial.subtype), trial.output, len(sim.requests)) == (ending, None, 2)
    assert trial.cost_usd > 0


def test_a_message_that_cannot_be_sent_is_found_before_any_is_paid_for():
    router, sim = desk()
    assert (trial_of(router, Case("1", " ", {"output": "x"}, earlier=["Hi"])).subtype, sim.requests) == ("bad_case", [])


@pytest.mark.parametrize(("replies", "calls"), [([], 1), (["A1", "A2"], 2)])
def test_a_question_takes_the_replies_and_then_the_next_message(replies, calls):
    router, sim = desk(steps=[Ask("ask", question="Which?", next="say"), Prompt("say")], respond=lambda _: "done")
    trial = trial_of(router, Case("1", "second", {"output": "done"}, replies, earlier=["first"]))
    assert (trial.outcome, trial.questions, trial.model_calls) == ("correct", calls, calls)
    assert all(text in json.dumps(sim.requests[-1].body) for text in ("first", "second", *replies))


def test_the_cap_stops_a_conversation_and_a_recording_goes_on_with_it(tmp_path):
    step = Prompt("say", max_tokens=2000)
    router, sim = desk(steps=[step], respond=lambda _: Reply("done", output_tokens=1900))
    whole = trial_of(router).cost_usd
    cap, record = whole * Decimal("0.72"), tmp_path / "r.jsonl"

    capped = trial_of(router, max_usd=cap, record=record)
    assert (capped.outcome, capped.subtype, len(sim.requests)) == ("dropped", "capped", 3 + 2)
    assert whole / 2 < capped.cost_usd <= cap
    assert (trial_of(router, max_usd=cap, record=record).subtype, len(sim.requests)) == ("capped", 3 + 2)

    resumed = trial_of(router, max_usd=1, record=record)
    assert (resumed.outcome, resumed.cost_usd) == ("correct", whole)
    # The first turn is not bought again. The second is, as the cap had cut its reply short.
    assert [len(request.messages) for request in sim.requests[3 + 2 :]] == [3, 5]


def test_a_recording_replays_and_an_edit_to_an_earlier_message_is_noticed(tmp_path):
    record, edited = tmp_path / "r.jsonl", Case("1", "third", {"output": "done"}, earlier=["first", "other"])
    router, sim, _ = shop(*SHOPPING)
    first = compare({"a": router}, [CHAT], record=record)
    again = trial_of(router, replay=record)
    assert (again.outcome, again.cost_usd, len(sim.requests)) == ("correct", first.designs[0].cost_usd, 5)
    with pytest.raises(StaleRecordingError):
        trial_of(router, edited, replay=record)
    first.save(tmp_path / "main.json")
    main = saved(tmp_path / "main.json")
    assert [trial_of(main, case).subtype for case in (CHAT, edited)] == [
        "success",
        "not_saved",
    ]


def test_a_long_chat_is_compacted_at_the_trials_cost_and_replays(tmp_path):
    router, sim = desk(respond=lambda _: "done")
    case = Case("1", "Well?", {"output": "done"}, earlier=["word " * 9000, "more " * 9000])
    trial = trial_of(router, case, record=tmp_path / "r.jsonl")
    assert (trial.outcome, trial.model_calls, len(sim.requests)) == ("correct", 4, 4)
    assert trial_of(router, case, replay=tmp_path / "r.jsonl").cost_usd == trial.cost_usd


@pytest.mark.parametrize(("budget", "worst"), [(Budget(usd=0.25), "0.6"), (Budget(usd=5), "2.3")])
def test_the_worst_case_covers_every_turn_and_its_summary(budget, worst):
    router, _ = desk(steps=[Prompt("say", budget=Budget(usd=0.1))], respond=lambda _: "done", budget=budget)
    assert compare({"a": router}, [CHAT]).designs[0].worst_case_usd == Decimal(worst)


def test_an_interrupted_comparison_leaves_no_turn_running():
    async def interrupt():
        reached, stopped = asyncio.Event(), asyncio.Event()

        @tool(writes=False)
        async def wait() -> None:
            """Wait."""
            reached.set()
            try:
                await asyncio.sleep(60)
            finally:
                stopped.set()

        router, _ = desk("one", ToolUse("wait"), steps=[Loop("agent", tools=[wait])])
        comparing = asyncio.create_task(acompare({"a": router}, [CHAT]))
        await reached.wait()
        comparing.cancel()
        await stopped.wait()

    asyncio.run(asyncio.wait_for(interrupt(), 20))


def test_a_function_is_called_for_each_message_with_its_own_answers():
    heard = []

    def answer(text, history):
        heard.append([turn["content"] for turn in history])
        return Attempt("done" if text == "third" else text.upper(), cost_usd=0.1, model_calls=1, tools=[text])

    trial = trial_of(answer)
    assert (trial.outcome, trial.cost_usd, trial.model_calls) == ("correct", Decimal("0.3"), 3)
    assert (trial.tools, heard[-1]) == (["first", "second", "third"], ["first", "FIRST", "second", "SECOND"])

    heard.clear()
    compare({"a": answer}, [Case(str(n), "Hi", {"output": "HI"}, history=LOGGED[: 2 * n]) for n in (0, 1)])
    assert sorted(heard) == [[], ["Who is there?", "Ada"]]

    capped = trial_of(answer, max_usd=0.15)
    assert (capped.subtype, capped.cost_usd, capped.output) == ("capped", Decimal("0.2"), None)


def test_a_function_with_no_history_is_refused_before_anything_is_spent():
    router, sim = desk()
    with pytest.raises(InputError, match="case 1 is a conversation, and plain takes only one message"):
        compare({"a": router, "plain": lambda text: text}, [CHAT])
    assert sim.requests == []


def test_the_page_shows_the_whole_conversation_as_text():
    cases = [
        Case("1", "last", {"output": "x"}, earlier=["<b>1</b>"]),
        Case("2", "b", {"output": "x"}, history=LOGGED),
    ]
    page = compare({"a": lambda text, history: "wrong"}, cases).html()
    assert "user: &lt;b&gt;1&lt;/b&gt;" in page
    assert "assistant: Who is there?\nuser: Ada" in page
