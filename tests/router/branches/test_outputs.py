"""What branches are given, and what comes of them. Every reply here is simulated."""

import asyncio
from collections.abc import Sequence
from datetime import date
from decimal import Decimal

import pytest
from branch_tools import bodies, item_in, listing, over, until
from pydantic import BaseModel
from support import ruling

from tierroute import (
    Answer,
    Ask,
    Call,
    Classify,
    Each,
    Edge,
    Function,
    Hook,
    HookOutput,
    Loop,
    Parallel,
    Permissions,
    Prompt,
    Ref,
    Review,
    Router,
    Step,
    StepError,
    Tool,
    WorkflowError,
    tool,
)
from tierroute.testing import Fault, Reply, Simulator, ToolUse


class Line(BaseModel):
    sku: str
    price: Decimal
    due: date


class Order(BaseModel):
    order_id: str
    lines: list[Line]


class Guard(BaseModel):
    safe: bool


LINES = [Line(sku="K-1", price=Decimal("9.90"), due=date(2027, 1, 5)), Line(sku="K-2", price=1, due=date(2027, 2, 5))]
ORDER = Order(order_id="A1", lines=LINES)


def parse(ctx) -> Order:
    return ORDER


def same_line(ctx) -> Line:
    return ctx.item


def test_parallel_gives_a_dict_by_branch_and_calls_at_once():
    sim = Simulator(respond=lambda request: {"safe": True} if request.schema else "A summary.", latency=0.05)
    branches = {"guard": Classify("check", output=Guard), "sum": Router(Prompt("write"))}
    result = Router(Parallel("both", branches=branches), client=sim.async_client()).run("Hello.")

    assert result.unwrap() == {"guard": Guard(safe=True), "sum": "A summary."}
    assert [line.step for line in result.receipt] == ["both/guard/check", "both/sum/write"]
    assert (result.cost_usd, result.path, sim.peak_in_flight) == (sim.bill, ["both"], 2)


def test_each_item_is_its_branchs_whole_message():
    router, sim = over(["one", {"n": 2}, 3, " ", None], Prompt("read", prompt="Read."))
    result = router.run("The email.", instructions="Be brief.")

    assert result.unwrap() == ["ONE", '{"N":2}', "3", '" "', "NULL"]
    assert {request.system for request in sim.requests} == {"Read.\nBe brief."}
    assert [line.step for line in result.receipt] == [f"each[{index}]/read" for index in range(5)]


def test_outputs_are_in_the_items_order_and_no_more_run_at_once_than_allowed():
    running, peak = set(), []

    async def work(ctx):
        running.add(ctx.item)
        peak.append(len(running))
        await asyncio.sleep((9 - ctx.item) / 1000)
        running.remove(ctx.item)
        return ctx.item * 2

    router, _ = over(list(range(9)), Function("work", work), concurrency=3)
    assert (router.run("Go.").unwrap(), max(peak)) == ([0, 2, 4, 6, 8, 10, 12, 14, 16], 3)


def test_a_parallel_branch_sees_what_a_step_in_its_place_would():
    def sent(judge):
        sim = Simulator("A draft.", "Fine.")
        router = Router(Prompt("draft", next="judge"), judge, client=sim.async_client())
        history = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
        router.run("Write.", history=history, facts={"tier": "gold"}, instructions="Be brief.").unwrap()
        return sim.requests[-1].body

    step = Prompt("judge", prompt="Judge the draft.")
    assert sent(Parallel("judge", branches={"a": step})) == sent(step)
    assert sent(Parallel("judge", branches={"a": Router(step)})) == sent(step)


def test_code_in_a_parallel_branch_has_the_outputs_so_far_and_the_message_is_stored_once():
    look = Function("look", lambda ctx: [ctx.message, ctx.previous.order_id, [*ctx.outputs]])
    router = Router(Function("parse", parse, next="p"), Parallel("p", branches={"a": look, "b": look}))
    result = router.run("A long scan.")

    assert result.unwrap()["b"] == ["A long scan.", "A1", ["parse"]]
    headers = [entry for entry in router.export(result.run_id)["journal"] if entry["kind"] == "run_started"]
    assert [bool(entry["message"]) for entry in headers] == [True, False, False]


def test_items_and_outputs_keep_their_types_in_another_process(tmp_path):
    def build():
        confirm = Router(Ask("ask", question=Ref("item.sku"), next="same"), Function("same", same_line))
        inner = Each("lines", over=Ref("parse.lines"), run=confirm)
        return Router(
            Function("parse", parse, next="p"),
            Parallel("p", branches={"lines": inner, "again": Function("again", parse)}, next="wait"),
            Ask("wait", question="Go on?", next="end"),
            Function("end", lambda ctx: ctx.outputs["p"]),
            store=tmp_path / "runs.db",
        )

    paused = build().run("Go.", run_id="r")
    assert [(item.step, item.question) for item in paused.pending] == [
        ("p/lines/lines[0]/ask", "K-1"),
        ("p/lines/lines[1]/ask", "K-2"),
    ]
    build().resume("r", answers=[Answer(item.id, reply="Yes.") for item in paused.pending])
    assert build().resume("r", reply="Yes.").unwrap() == {"lines": LINES, "again": ORDER}
    assert build().get("r").outputs["p"] == {"lines": LINES, "again": ORDER}


def test_a_step_as_a_branch_refers_to_its_item_and_to_earlier_steps():
    @tool(writes=False, fields=["sku"])
    def stock(order_id: str, sku: str) -> dict[str, str]:
        """Look up the stock."""
        return {"sku": f"{order_id} {sku}", "supplier": "secret"}

    sim = Simulator("Done.")
    call = Call("stock", tool=stock, arguments={"order_id": Ref("parse.order_id"), "sku": Ref("item.sku")})
    each = Each("each", over=Ref("parse.lines"), run=call, next="tell")
    result = Router(Function("parse", parse, next="each"), each, Prompt("tell"), client=sim.async_client()).run("Go.")

    assert [line["sku"] for line in result.outputs["each"]] == ["A1 K-1", "A1 K-2"]
    assert "A1 K-2" in sim.requests[0].text
    assert "secret" not in sim.requests[0].text


def test_a_routers_reference_never_finds_an_outer_step_of_the_same_name():
    @tool(writes=False)
    def echo(order_id: str = "none") -> str:
        """Say it back."""
        return order_id

    inner = Router(
        Function("first", lambda ctx: "skip", next=[Edge("echo", when={"output": "skip"}), "parse"]),
        Function("parse", parse, next="echo"),
        Call("echo", tool=echo, arguments={"order_id": Ref("parse.order_id", optional=True)}),
    )
    router = Router(Function("parse", parse, next="p"), Parallel("p", branches={"a": inner}))
    assert router.run("Go.").unwrap() == {"a": "none"}


def test_only_the_doubtful_items_go_up_a_tier():
    def respond(request):
        return {"safe": "opus" in request.model or item_in(request) != "odd"}

    cascade = Router(
        Classify("cheap", output=Guard, next=Edge("dear", when={"safe": False})),
        Classify("dear", output=Guard, model="opus"),
    )
    router, _ = over(["a", "odd", "b"], cascade, respond=respond)
    result = router.run("Go.")

    assert result.unwrap() == [Guard(safe=True)] * 3
    assert [line.step for line in result.receipt] == ["each[0]/cheap", "each[1]/cheap", "each[1]/dear", "each[2]/cheap"]


def test_edges_test_a_branchs_output():
    checks = Parallel("p", branches={"g": Classify("g", output=Guard)}, next=Edge("no", when={"g.safe": False}))
    router = Router(checks, Function("no", lambda ctx: "No."), client=Simulator({"safe": False}).async_client())
    assert router.run("Go.").unwrap() == "No."


def test_collected_failures_are_values_also_when_read_back(tmp_path):
    def respond(request):
        return Fault.status(400) if item_in(request) == "bad" else {"safe": True}

    options = {"respond": respond, "collect_errors": True, "router": {"store": tmp_path / "runs.db"}}
    router, _ = over(["a", "bad", "b"], Classify("check", output=Guard), **options)
    result = router.run("Go.")
    first, failed, last = result.unwrap()

    assert (first, last) == (Guard(safe=True), Guard(safe=True))
    assert (type(failed), failed.subtype, failed.step) == (StepError, "error_api", "each[1]/check")
    assert router.get(result.run_id).output == result.output


@pytest.mark.parametrize(
    ("items", "reason"),
    [
        (list(range(1001)), "'list' has 1,001 items, and the limit is 1,000"),
        ("some text", "'list' is not a list"),
        (["fine", "x" * 2_000_001], "the item for each[1] has 2,000,001 characters"),
    ],
    ids=["too many", "no list", "too long"],
)
def test_a_bad_list_fails_before_any_item_is_paid_for(items, reason):
    router, sim = over(items, Prompt("read"))
    assert reason in router.run("Go.").reason
    assert sim.requests == []


def test_an_empty_list_gives_an_empty_list_and_a_missing_one_must_be_optional():
    def run(**options):
        return Router(Each("each", over=Ref("facts.rows", **options), run=Function("f", lambda ctx: 1))).run("Go.")

    assert over([], Prompt("read"))[0].run("Go.").unwrap() == run(optional=True).unwrap() == []
    assert run().reason == "the reference 'facts.rows' has no value"


def priced(delays, seen):
    """Each item looks up its price and is refunded, and a review reads it all."""

    @tool(writes=False, facts=["price"])
    async def lookup(sku: str) -> dict[str, str]:
        """Find a price."""
        await asyncio.sleep(delays[sku])
        return {"price": f"{sku} dollars"}

    @tool(writes=True)
    def refund(sku: str) -> str:
        """Pay it back."""
        return "paid"

    def respond(request):
        if request.schema:
            return ruling("upheld")
        name = ["lookup", "refund", None][len(request.tool_results)]
        return ToolUse(name, {"sku": item_in(request)}) if name else "Done."

    def guard(call):
        seen.append((call.item, call.facts))

    rules = {"permissions": Permissions(allow=["refund"], hold=["refund"]), "hooks": [Hook("PreToolUse", guard)]}
    return over([*delays], Loop("work", tools=[lookup, refund]), Review("review"), respond=respond, router=rules)


def test_results_and_later_prompts_do_not_depend_on_which_branch_was_quicker():
    def play(delays):
        router, sim = priced(dict(zip("abc", delays, strict=True)), [])
        result = router.run("Go.")
        writes = [write.call.arguments for write in result.writes]
        return bodies(sim), result.unwrap(), result.facts, result.facts_block, writes, [x.step for x in result.receipt]

    assert play([0, 0.05, 0.1]) == play([0.1, 0.05, 0])
    assert play([0.1, 0.05, 0])[2] == {"price": "c dollars"}


def test_a_hook_sees_its_branchs_facts_and_no_siblings():
    router, _ = priced({"a": 0, "b": 0.05}, seen := [])
    router.run("Go.", facts={"tier": "gold"}).unwrap()

    assert {(item, facts.get("price")) for item, facts in seen} == {
        *(("a", None), ("a", "a dollars"), ("b", None), ("b", "b dollars")),
    }
    assert all(facts["tier"] == "gold" for _, facts in seen)


def test_a_hook_in_a_branch_gets_copies_of_the_outputs():
    def spoil(call):
        call.outputs.get("list", []).append("spoilt")
        seen.append((call.previous, call.outputs))

    seen = []
    router, _ = over(["a"], Prompt("read"), router={"hooks": [Hook("StepStart", spoil)]})
    assert router.run("Go.").outputs["list"] == ["a"]
    assert seen[-1] == (["a"], {"list": ["a", "spoilt"]})


def test_a_parallel_branch_in_a_chat_has_the_earlier_turns_and_hands_on_its_facts(shop):
    def respond(request):
        return ToolUse("lookup", {"order_id": "A1"}) if request.tools and not request.tool_results else "Noted."

    sim = Simulator(respond=respond)
    both = Parallel("p", branches={"look": Loop("look", tools=[shop.lookup]), "tone": Prompt("tone")}, next="reply")
    chat = Router(both, Prompt("reply"), client=sim.async_client()).thread("c1")
    chat.send("My order is A1.").unwrap()
    sent = len(sim.requests)
    chat.send("What did it cost?").unwrap()

    assert all("My order is A1." in each.text and '"price":99' in each.text for each in sim.requests[sent:])


def test_in_a_chat_each_message_answers_the_first_question_that_a_branch_still_has():
    questions = {"size": Ask("size", question="Which size?"), "day": Ask("day", question="Which day?")}
    chat = Router(Parallel("p", branches=questions)).thread("c1")
    assert [item.question for item in chat.send("A coat, please.").pending] == ["Which size?", "Which day?"]
    assert [item.question for item in chat.send("Large.").pending] == ["Which day?"]
    assert chat.send("Monday.").unwrap() == {"size": "Large.", "day": "Monday."}


def test_a_chat_remembers_what_the_user_told_a_branch():
    sim = Simulator(respond=lambda request: "Noted.")
    size = Router(Ask("size", question="Which size?", next="note"), Prompt("note"))
    both = Parallel("p", branches={"size": size, "greet": Prompt("greet")})
    chat = Router(both, client=sim.async_client()).thread("c1")
    for message in ("A coat, please.", "Large.", "And a hat."):
        chat.send(message)
    assert all(said in sim.requests[-1].text for said in ("A coat, please.", "Large.", "And a hat."))


def test_a_chat_whose_models_are_all_in_branches_is_summarized_to_fit_them():
    sim = Simulator(respond=lambda request: "Noted." if request.system == "Reply." else "THE SUMMARY")
    both = Parallel("p", branches={"reply": Loop("reply", prompt="Reply.", context_tokens=4000)}, next="pick")
    chat = Router(both, Function("pick", lambda ctx: ctx.previous["reply"]), client=sim.async_client()).thread("c1")
    for number in range(6):
        chat.send(f"Message {number}. " + "word " * 300).unwrap()

    assert "THE SUMMARY" in sim.requests[-1].text
    assert "Message 0." not in sim.requests[-1].text


def test_a_step_of_your_own_asks_and_calls_within_a_branch_and_after_a_pause(shop):
    class Settle(Step):
        tools: Sequence[Tool]
        model: str = "haiku"

        async def run(self, ctx) -> str:
            await ctx.call("lookup", order_id=ctx.item)
            said = await ctx.ask()
            await ctx.call("refund", order_id=ctx.item)
            return said

    router, sim = over(["Ab", "Ac"], Settle("settle", tools=shop.tools))
    paused = router.run("Go.")
    assert router.resume(paused.run_id, approve=[item.id for item in paused.pending]).unwrap() == ["AB", "AC"]
    assert (len(sim.requests), len(shop.calls)) == (2, 4)


def test_rules_and_hooks_above_bind_every_branch(shop):
    def no_b(call):
        return HookOutput("deny") if call.tool_input["order_id"] == "AB" else None

    router, _ = over(
        ["AA", "AB", "AC"],
        Call("pay", tool=shop.refund, arguments={"order_id": Ref("item")}),
        collect_errors=True,
        permissions=Permissions(deny=["refund(order_id=AC)"]),
        hooks=[Hook("PreToolUse", no_b, matcher="refund")],
        router={"permissions": Permissions(allow=["refund"])},
    )
    result = router.run("Go.")

    assert shop.calls == [("refund", "AA")]
    assert [(each.step, each.by) for each in result.permission_denials] == [
        ("each[1]/pay", "hook"),
        ("each[2]/pay", "rule"),
    ]


def test_reading_subagents_run_side_by_side_and_are_reported_in_the_order_of_their_calls():
    ended = []

    @tool(writes=False, facts=["found"])
    async def search(query: str) -> dict[str, str]:
        """Search."""
        await until(lambda: query == "second" or ended)
        ended.append(query)
        return {"found": query}

    def respond(request):
        if request.tool_results:
            return "Done."
        if request.tools == ["search"]:
            return ToolUse("search", {"query": item_in(request)})
        return Reply(ToolUse("scout", {"task": "first"}), ToolUse("scout", {"task": "second"}))

    scout = Router(Loop("look", tools=[search])).as_tool("scout", "Searches.")
    result = Router(Loop("lead", tools=[scout]), client=Simulator(respond=respond).async_client()).run("Go.")

    assert (result.unwrap(), ended) == ("Done.", ["second", "first"])
    assert [fact.values["found"] for fact in result.facts_block] == ["first", "second"]


def checks(**options):
    branches = {"guard": Classify("guard", output=Guard), "split": Router(Function("parse", parse))}
    return Parallel("checks", branches=branches, **options)


def each(path, run=None):
    return Each("each", over=Ref(path), run=run or Prompt("read"))


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda: [checks(next="each"), each("checks.split.line")], "no field 'line'; did you mean 'lines'"),
        (lambda: [checks(next="each"), each("checks.spilt.lines")], "no field 'spilt'; did you mean 'split'"),
        (lambda: [checks(next="each"), each("checks.split.order_id")], "over: .* is never a list"),
        (lambda: [checks(next=Edge("a", when={"guard.safe": "yes"})), Prompt("a")], 'it is never "yes"'),
        (
            lambda: [checks(next="each"), each("checks.split.lines", Ask("ask", question=Ref("item.suk")))],
            "'item.suk': an item has no field 'suk'; did you mean 'sku'",
        ),
        (
            lambda: [checks(next="each"), each("checks.split.lines", Router(Ask("ask", question=Ref("item.suk"))))],
            "an item has no field 'suk'",
        ),
        (lambda: [Parallel("p", branches={"a": Ask("a", question=Ref("later.x"))})], "'later' is not a step before"),
        (lambda: [Parallel("p", branches={"a": Prompt("a", model="gpt")})], "step 'p': branches: a: model 'gpt'"),
        (lambda: [Parallel("p", branches={"a": Prompt("a", next="b")})], "make the branch a router"),
        (lambda: [Parallel("p", branches={"a": print})], "branches: a: expected a step or a router"),
        (lambda: [Parallel("p", branches={"a.b": Prompt("a")})], "a name is made of"),
        (lambda: [Parallel("p", branches={})], "at least one"),
        (lambda: [listing([]), Each("each", over=Ref("list"), run=Prompt("a"), concurrency=0)], "concurrency"),
    ],
)
def test_faults_are_found_when_the_router_is_built(build, problem):
    with pytest.raises(WorkflowError, match=problem):
        Router(*build())
