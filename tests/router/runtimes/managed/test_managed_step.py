"""A `ManagedAgent` against the simulator: its answers, its tools and the rules in front of them."""

import asyncio

import pytest
from hosted import ACCEPTS, BYPASS, Report, answer, bash, desk, events, hosted, read
from support import refunding, ruling

from tierroute import (
    Answer,
    Budget,
    Edge,
    Hook,
    HookOutput,
    Loop,
    ManagedAgent,
    Parallel,
    Permissions,
    Prompt,
    Review,
    Router,
    SqliteStore,
    tool,
)
from tierroute.testing import Fault, Reply, Simulator, ToolUse, placeholder
from tierroute.testing.api.managed.session import SimulatedSession

LOOKUP = ToolUse("lookup", {"order_id": "A1"})


def last_results(sim):
    return sim.requests[-1].tool_results


@pytest.mark.parametrize("sync", [False, True], ids=["async client", "sync client"])
def test_it_runs_our_tools_and_gives_a_validated_answer(shop, sync):
    step = hosted(shop.tools, output=Report, effort="low")
    router, sim = desk(step, LOOKUP, refunding(), answer(10), permissions=BYPASS, sync=sync)
    result = router.run("Refund A1", instructions="Be brief.", facts={"tier": "gold"})

    assert result.unwrap() == Report(refunded=10)
    assert shop.calls == [("lookup", "A1"), ("refund", "A1")]
    assert (result.turns, result.facts["price"], result.simulated) == (2, 99, True)
    assert result.cost_usd == sim.bill
    first = sim.requests[0]
    assert first.tools == ["lookup", "refund", "final_answer"]
    assert first.body["output_config"] == {"effort": "low"}
    assert all(words in first.system + first.text for words in ("Help the customer.", "Be brief.", "Refund A1", "gold"))
    assert (len(sim.sessions), len(sim.requests), sim.rejected) == (1, 3, [])


def test_the_same_script_answers_a_session_as_answers_a_loop():
    assert desk(hosted(), "Hello")[0].run("Hi").unwrap() == "Hello"
    assert desk(hosted(output=Report), Report(refunded=3))[0].run("Hi").unwrap() == Report(refunded=3)
    assert desk(hosted(output=Report), placeholder)[0].run("Hi").unwrap() == Report(refunded=0)


def test_runs_that_start_together_share_one_agent_and_one_environment_with_no_network():
    sim = Simulator(respond=placeholder)
    for _ in range(2):
        assert len(list(Router(hosted(), client=sim.async_client()).map(["a", "b", "c"]))) == 3
    beta = sim.client().beta
    [environment], [_] = beta.environments.list(), beta.agents.list()
    assert (environment.config.networking.type, environment.config.networking.allowed_hosts) == ("limited", [])
    assert len(sim.sessions) == 6


def test_an_invalid_answer_is_repaired_and_then_given_up():
    router, sim = desk(hosted(output=Report), answer(-1), "Prose", answer(5))
    assert router.run("Hi").unwrap() == Report(refunded=5)
    assert "greater than or equal to 0" in last_results(sim)[0].text

    router, sim = desk(hosted(output=Report, max_repairs=1), answer(-1), answer(-2), answer(5))
    assert router.run("Hi").subtype == "error_max_structured_output_retries"
    assert (len(sim.requests), len(events(sim, "user.interrupt"))) == (2, 1)


def test_an_answer_beside_other_calls_is_not_taken(shop):
    router, _ = desk(hosted(shop.tools, output=Report), Reply(refunding(), answer(10)), answer(0),
                     permissions=Permissions(deny=["refund(amount>1)"]))  # fmt: skip
    assert router.run("Hi").unwrap() == Report(refunded=0)


def test_earlier_turns_and_files_reach_the_session():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
    history = [{"role": "user", "content": "I am Ada"}, {"role": "assistant", "content": "Hello Ada"}]
    router, sim = desk(hosted(), "A crack")
    assert router.run([{"type": "text", "text": "What is this?"}, image], history=history).unwrap() == "A crack"
    assert "Hello Ada" in sim.requests[0].text
    assert image in sim.requests[0].messages[0]["content"]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "search_result", "source": "s", "title": "t", "content": [{"type": "text", "text": "x"}]},
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "x"}]}},
    ],
)
def test_a_block_that_a_session_does_not_take_is_named_before_one_is_made(block):
    router, sim = desk(hosted())
    assert (f"takes no {block['type']}" in router.run([block]).reason, sim.sessions) == (True, [])


def test_a_chat_has_a_session_for_each_turn():
    router, sim = desk(hosted(), "Hello Ada", "Ada")
    chat = router.thread("c1")
    assert [chat.send(text).unwrap() for text in ("I am Ada", "Who am I?")] == ["Hello Ada", "Ada"]
    assert "Hello Ada" in sim.requests[1].text
    assert (len(sim.sessions), sim.rejected) == (2, [])


def test_it_can_be_a_branch_and_have_a_subagent_under_a_tight_budget():
    helper = Router(Prompt("help", max_tokens=4096)).as_tool("helper", "Ask for help.")
    step = hosted([helper], builtins=["read"])
    router, sim = desk(Parallel("both", branches={"a": step}), Reply(ToolUse("helper", {"task": "t"}), read("a")),
                       "Helped", "Done", budget=Budget(usd=0.07, seconds=20))  # fmt: skip
    result = router.run("Hi")
    assert (result.unwrap(), result.cost_usd) == ({"a": "Done"}, sim.bill)


def test_a_review_reads_its_draft_and_its_tool_calls(shop):
    steps = [hosted(shop.tools, output=Report, next="review"), Review("review")]
    router, sim = desk(steps, LOOKUP, answer(1), ruling("upheld"), budget=Budget(usd=0.5))
    assert router.run("Hi").unwrap() == Report(refunded=1)
    assert '"price":99' in sim.requests[-1].text


def test_a_second_visit_has_a_new_session():
    router, sim = desk(hosted(next=[Edge("agent", max_visits=1)]), "First", "Second")
    assert router.run("Hi").unwrap() == "Second"
    assert len(sim.sessions) == 2


# Fails closed, as far as the service says why a request stopped.


def test_a_complete_call_in_a_refused_reply_does_not_run(shop):
    refused = Reply(refunding(), stop_reason="refusal", stop_details={"type": "refusal", "category": "cyber"})
    result = desk(hosted(shop.tools), refused, permissions=BYPASS)[0].run("Hi")
    assert (result.subtype, result.stop_details["category"], shop.calls) == ("error_refusal", "cyber", [])


def test_a_reply_that_fills_the_models_limit_runs_no_tool_and_is_no_answer(shop):
    for content in ([refunding(), "and then " * 400], ["Half an answer"]):
        step = hosted(shop.tools, budget=Budget(usd=5))
        result = desk(step, Reply(*content, output_tokens=130_000), permissions=BYPASS)[0].run("Hi")
        assert (result.subtype, shop.calls) == ("error_truncated", [])


def test_a_cut_off_that_the_service_hides_passes_as_text_but_not_as_structured_output():
    assert desk(hosted(), Reply("Half an", stop_reason="max_tokens"))[0].run("Hi").unwrap() == "Half an"
    router, _ = desk(hosted(output=Report), Reply('{"refunded": 1', stop_reason="max_tokens"), answer(12))
    assert router.run("Hi").unwrap() == Report(refunded=12)


def test_an_overloaded_model_fails_the_step_and_a_resume_goes_on_in_the_same_session():
    router, sim = desk(hosted(), *[Fault.status(529)] * 3, "Done")
    failed = router.run("Hi")
    assert (failed.subtype, failed.retryable, "overloaded" in failed.reason) == ("error_api", True, True)
    result = router.resume(failed.run_id)
    assert (result.unwrap(), result.cost_usd, len(sim.sessions)) == ("Done", sim.bill, 1)


def test_a_terminated_session_fails_for_good_with_its_reason():
    result = desk(hosted(), Fault.status(400, message="prompt is too long"))[0].run("Hi")
    assert (result.subtype, result.retryable, "too long" in result.reason) == ("error_api", False, True)


def test_a_turn_that_somebody_interrupts_is_no_answer_and_its_call_never_starts(shop):
    router, sim = desk(hosted(shop.tools), Reply("I will refund it", refunding()), "Not refunded")
    paused = router.run("Hi")
    sim.client().beta.sessions.events.send(sim.sessions[0].id, events=[{"type": "user.interrupt"}])
    failed = router.resume(paused.run_id, approve=[paused.pending[0].id])
    assert (failed.subtype, failed.reason) == ("error_api", "the session was interrupted")
    assert (router.resume(paused.run_id).unwrap(), shop.calls) == ("Not refunded", [])


def emitting(monkeypatch, change):
    """Make the simulator's sessions do what the SDK's types allow, and its own reading of them does not."""
    emit = SimulatedSession.emit
    monkeypatch.setattr(SimulatedSession, "emit", lambda self, kind, **fields: emit(self, kind, **change(kind, fields)))


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        ("agent.message", {"content": [{"type": "text", "text": "Half"}, {"type": "redacted"}]}, "withheld"),
        ("span.model_request_end", {"is_error": True}, "did not finish"),
        ("agent.tool_use", {"evaluated_permission": "allow"}, "without asking"),
        ("session.status_idle", {"stop_reason": {"type": "requires_action", "event_ids": ["sevt_1"]}}, "no tool call"),
    ],
)
def test_nothing_runs_after_an_event_that_should_not_have_come(shop, monkeypatch, kind, fields, reason):
    emitting(monkeypatch, lambda emitted, given: given | fields if emitted == kind else given)
    step = hosted(shop.tools, builtins=["bash"])
    router, sim = desk(step, Reply("On it", refunding(), bash("ls")), permissions=BYPASS)
    assert (reason in router.run("Hi").reason, shop.calls, sim.sessions[0].ran) == (True, [], [])


def test_a_call_with_no_evaluated_permission_runs_once_though_it_is_listed_twice(shop, monkeypatch):
    def change(kind, fields):
        if listed := fields.get("stop_reason", {}).get("event_ids"):
            return {"stop_reason": {"type": "requires_action", "event_ids": listed * 2}}
        return {name: value for name, value in fields.items() if name != "evaluated_permission"}

    emitting(monkeypatch, change)
    router, sim = desk(hosted(shop.tools), Reply(LOOKUP, refunding()), "Done", permissions=BYPASS)
    assert (router.run("Hi").unwrap(), len(shop.calls), sim.rejected) == ("Done", 2, [])


def test_turns_are_counted(shop):
    router, _ = desk(hosted(shop.tools, budget=Budget(turns=1)), LOOKUP, refunding(), "Done", permissions=BYPASS)
    failed = router.run("Hi")
    assert (failed.subtype, shop.calls) == ("error_max_turns", [("lookup", "A1")])
    assert router.resume(failed.run_id, budget=Budget(turns=2)).unwrap() == "Done"


def test_a_session_that_is_out_of_time_is_interrupted_and_paid_for():
    desk(hosted(), "Done")[0].run("The first run imports the SDK's types, which must not use up the time.")
    router, sim = desk(hosted(budget=Budget(seconds=3)), Fault.hang(), "Done")
    failed = router.run("Hi")
    assert (failed.subtype, sim.sessions[-1].status) == ("error_timeout", "idle")
    assert (failed.cost_usd, failed.receipt[0].unconfirmed_calls) == (sim.bill, 0)
    assert router.resume(failed.run_id, budget=Budget(seconds=60)).unwrap() == "Done"


# Rules and approvals.


def test_rules_stand_in_front_of_our_tools_and_the_services_own(shop):
    rules = Permissions(allow=["refund", "bash"], deny=["refund(amount>400)", "bash(command=rm*)", "glob"])
    step = hosted(shop.tools, builtins=["bash", "glob"])
    router, sim = desk(
        step, refunding(amount="4.5e2"), bash("rm -r /"), bash("ls"), bash("ls"), "Done", permissions=rules
    )
    result = router.run("Hi")

    assert [denial.call.name for denial in result.permission_denials] == ["refund", "bash"]
    assert (shop.calls, sim.sessions[0].ran) == ([], [{"name": "bash", "input": {"command": "ls"}}] * 2)
    assert [write.status for write in result.writes] == ["done", "done"]
    assert "glob" not in sim.requests[0].tools
    assert [each.is_error for each in last_results(sim)] == [True, True, False, False]
    assert result.cost_usd == sim.bill


@pytest.mark.parametrize(
    ("rule", "path", "is_denied"),
    [
        ("secrets/*", "/workspace/secrets/key", True),
        ("secrets/*", "../workspace/secrets/key", True),
        ("secrets/*", "/workspace/docs/../secrets//key", True),
        ("prod.env", "~/app/prod.env", True),
        ("/workspace/secrets/*", "secrets/key", True),
        ("/workspace/secrets/*", "../workspace/secrets/key", True),
        ("secrets/*", "docs/secrets/howto", False),
        ("secrets/*", "/workspace/no-secrets/key", False),
        ("/etc/*", "/workspace/etc/motd", False),
        ("/etc/*", "notes.txt", False),
    ],
)
def test_a_rule_stops_a_file_wherever_the_working_directory_is(rule, path, is_denied):
    rules = Permissions(deny=[f"read(file_path={rule})"])
    router, sim = desk(hosted(builtins=["read"]), read(path), "Done", permissions=rules)
    assert (len(router.run("Hi").permission_denials), len(sim.sessions[0].ran)) == (is_denied, not is_denied)


def test_a_rule_allows_only_the_path_as_written_and_stops_a_url_in_any_spelling():
    rules = Permissions(allow=["write(file_path=docs/*)"], deny=["web_fetch(url=https://example.com/*)"])
    fetches = [ToolUse("web_fetch", {"url": url}) for url in ("https://example.com:443/a", "https://example.com")]
    write = ToolUse("write", {"file_path": "/elsewhere/docs/a", "content": ""})
    router, sim = desk(hosted(builtins=["write", "web_fetch"]), *fetches, write, permissions=rules)
    assert (router.run("Hi").subtype, sim.sessions[0].ran) == ("paused", [])


def out_of_turns(**options):
    return hosted(builtins=["read"], budget=Budget(turns=1), **options)


@pytest.mark.parametrize(
    ("steps", "before", "still_waits"),
    [
        ([out_of_turns()], [], True),
        ([out_of_turns(next=[Edge("other", on="error")]), Prompt("other")], [], False),
        (
            [Loop("outer", tools=[Router(out_of_turns()).as_tool("help", "Ask.")])],
            [ToolUse("help", {"task": "t"})],
            False,
        ),
        ([Parallel("all", branches={"a": out_of_turns()})], [], True),
        ([Parallel("all", branches={"a": out_of_turns()}, collect_errors=True)], [], False),
        (
            [Parallel("all", branches={"a": out_of_turns()}, next=[Edge("other", on="error")]), Prompt("other")],
            [],
            False,
        ),
    ],
    ids=["resumable", "an edge", "a subagent", "a resumable branch", "a collected error", "an edge past a branch"],
)
def test_a_session_keeps_its_self_hosted_worker_only_while_it_can_be_resumed(steps, before, still_waits):
    """The SDK's worker serves one session at a time, and stays for as long as that waits for a call."""
    router, sim = desk(steps, *before, read("a"), read("b"), "Done")
    assert router.run("Hi").subtype == ("error_max_turns" if still_waits else "success")
    last = events(sim, "session.status_idle")[-1]
    assert last["stop_reason"]["type"] == ("requires_action" if still_waits else "end_turn")


def test_a_builtin_that_was_not_given_does_not_run():
    router, sim = desk(hosted(builtins=["read"]), bash("ls"), "Done", permissions=BYPASS)
    result = router.run("Hi")
    assert (result.unwrap(), sim.sessions[0].ran, result.cost_usd) == ("Done", [], sim.bill)


@pytest.mark.parametrize(
    "hook",
    [lambda _: 1 / 0, lambda _: HookOutput("allow", updated_input={"command": "ls -l"})],
    ids=["a hook that raises", "a hook that rewrites"],
)
def test_a_builtin_runs_only_as_it_was_checked(hook):
    router, sim = desk(
        hosted(builtins=["bash"]), bash("ls"), "Done", hooks=[Hook("PreToolUse", hook)], permissions=BYPASS
    )
    assert (router.run("Hi").unwrap(), sim.sessions[0].ran) == ("Done", [])


def test_reads_run_together_and_of_two_writes_the_second_is_put_off(shop):
    script = [Reply(read("a"), LOOKUP, read("b"), bash("one")), Reply(bash("one"), bash("two")), bash("two"), "Done"]
    router, sim = desk(hosted(shop.tools, builtins=["read", "bash"]), *script, permissions=BYPASS)
    result = router.run("Hi")
    assert [[*call["input"].values()] for call in sim.sessions[0].ran] == [["a"], ["b"], ["one"], ["two"]]
    assert [write.call.arguments["command"] for write in result.writes] == ["one", "two"]
    assert sim.rejected == []


def test_several_approvals_are_answered_by_another_router_later(shop, tmp_path):
    sim = Simulator(Reply(refunding("A1"), refunding("A2")), Reply(read("a"), read("secret")), bash("ls"), "Done")

    def fresh():
        step, rules = hosted(shop.tools, builtins=["read", "bash"]), Permissions(ask=["read(file_path=secret)"])
        return Router(step, client=sim.async_client(), store=SqliteStore(tmp_path / "runs.db"), permissions=rules)

    paused = fresh().run("Hi")
    first, second = paused.pending
    paused = fresh().resume(paused.run_id, answers=[Answer(first.id, approve=True), Answer(second.id, approve=False)])
    assert (shop.calls, sim.sessions[0].ran) == ([("refund", "A1")], [])
    for name in ("read", "bash"):
        [item] = paused.pending
        assert (item.call.name, paused.cost_usd) == (name, sim.bill)
        paused = fresh().resume(paused.run_id, approve=[item.id])
    assert (paused.unwrap(), paused.cost_usd, paused.turns) == ("Done", sim.bill, 3)
    assert ([call["name"] for call in sim.sessions[0].ran], len(sim.sessions)) == (["read", "read", "bash"], 1)


def test_the_same_write_twice_runs_once_and_a_held_one_runs_at_the_end(shop):
    router, _ = desk(hosted(shop.tools), refunding(), refunding(), "Done", permissions=BYPASS)
    assert (len(router.run("Hi").skipped_writes), shop.calls) == (1, [("refund", "A1")])

    router, _ = desk(
        hosted(shop.tools), refunding("A2"), "Done", permissions=Permissions(allow=["refund"], hold=["refund"])
    )
    assert ([each.status for each in router.run("Hi").proposals], shop.calls[1:]) == (["released"], [("refund", "A2")])


def test_a_long_result_of_ours_is_trimmed():
    @tool(writes=False, max_result_bytes=1000)
    def dump() -> str:
        return "word " * 10_000

    router, sim = desk(hosted([dump]), ToolUse("dump"), "Done")
    assert router.run("Hi").unwrap() == "Done"
    assert 0 < len(last_results(sim)[0].text) <= 1000


def test_in_a_self_hosted_environment_the_sdks_worker_runs_only_what_is_allowed(shop, tmp_path):
    def write(name):
        return ToolUse("write", {"file_path": name, "content": "hello"})

    sim = Simulator(Reply(LOOKUP, write("a.txt")), write("b.txt"), Reply(read("a.txt"), read("none")), answer(0))
    environment = sim.client().beta.environments.create(name="ours", config={"type": "self_hosted"})
    step = ManagedAgent(
        "agent",
        accepts=ACCEPTS,
        tools=shop.tools,
        builtins=["read", "write"],
        environment=environment.id,
        output=Report,
    )
    router = Router(
        step, client=sim.async_client(), permissions=Permissions(allow=["write"], deny=["write(file_path=b*)"])
    )
    (workdir := tmp_path / "sandbox").mkdir()

    async def with_worker():
        work = sim.async_client().beta.environments.work
        worker = asyncio.create_task(
            work.worker(environment_id=environment.id, environment_key="dummy", workdir=workdir).run()
        )
        try:
            return await router.arun("Hi")
        finally:
            worker.cancel()
            await asyncio.wait([worker])

    result = asyncio.run(with_worker())
    assert (result.unwrap(), [path.name for path in workdir.iterdir()]) == (Report(refunded=0), ["a.txt"])
    assert "hello" in last_results(sim)[-2].text
    assert [each.is_error for each in last_results(sim)] == [False, False, True, False, True]
    assert (len(events(sim, "user.tool_result")), sim.sessions[0].ran, sim.rejected) == (3, [], [])
    assert result.cost_usd == sim.bill
