"""The SDK's built-in tools and subagents, behind hooks, rules and approvals."""

import asyncio
import base64

import pytest
from sdk_desk import bash, delegating, desk_in, fixer, is_subagent, processes_in, read, results_in, until
from support import refunding

from tierroute import Answer, Budget, Hook, HookOutput, Permissions, Router, TextDelta, ToolEnded, tool
from tierroute.router.runtimes.agent_sdk import process
from tierroute.testing import Reply, Simulator, ToolUse

pytestmark = pytest.mark.agent_sdk

DEPTH = "CLAUDE_CODE_MAX_SUBAGENT_SPAWN_DEPTH"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture
def work(tmp_path):
    """The working directory of the run `r`."""
    (work := tmp_path / "r").mkdir()
    (work / "a.txt").write_text("hello\n")
    return work


def edit(old="hello", new="goodbye"):
    return ToolUse("Edit", {"file_path": "a.txt", "old_string": old, "new_string": new})


def test_builtins_and_own_tools_run_in_order_and_the_bills_agree(tmp_path, work, shop):
    calls = [read(work / "a.txt"), ToolUse("lookup", {"order_id": "A1"}), edit(), bash("cat a.txt"), bash("ls")]
    calls += [ToolUse("Write", {"file_path": "d/b.md", "content": "new"}), ToolUse("Glob", {"pattern": "**/*.md"})]
    calls += [ToolUse("Grep", {"pattern": "GOOD", "-i": True}), bash("echo no; exit 3"), ToolUse("Nope")]
    desk, sim = desk_in(tmp_path, Reply(*calls), "Done.", step={"tools": shop.tools})
    result = desk.run("go", run_id="r")

    was, price, _, now, listed, _, globbed, grepped, failed, unknown = results_in(sim.requests[1])
    assert ("hello" in was, price, now, listed, globbed) == (True, '{"price":99}', "goodbye", "a.txt", "d/b.md")
    assert "a.txt" in grepped
    assert ("Exit code 3" in failed, "there is no tool 'Nope'" in unknown) == (True, True)
    assert [write.call.name for write in result.writes] == ["Edit", "Bash", "Bash", "Write", "Bash"]
    assert (result.output, result.cost_usd, result.simulated, sim.rejected) == ("Done.", sim.bill, True, [])


def test_rules_deny_builtins_that_the_sdk_would_not_ask_about_and_coerced_numbers(tmp_path, work, shop):
    (work / "link").symlink_to("a.txt")
    rules = Permissions(
        allow=["*"], deny=["Read(file_path=a.txt)", "Bash(command=cat *)", "refund(amount>400)", "Grep"]
    )
    calls = [
        read("a.txt"),
        read(work / "x" / ".." / "a.txt"),
        read("link"),
        bash("cat a.txt"),
        refunding(amount="4.5e2"),
    ]
    desk, sim = desk_in(tmp_path, Reply(*calls), "Done.", step={"tools": shop.tools}, permissions=rules)
    result = desk.run("go", run_id="r")
    assert (len(result.permission_denials), shop.calls) == (5, [])
    assert "hello" not in str(sim.requests[1].body["messages"])
    assert "Grep" not in sim.requests[0].tools


def test_file_tools_stay_within_the_working_directory(tmp_path, work):
    (outside := tmp_path / "outside.txt").write_text("private")
    (work / "out").symlink_to(outside)
    calls = [read(outside), read("../outside.txt"), read("out"), ToolUse("Glob", {"pattern": f"{tmp_path}/*"})]
    calls += [ToolUse("Grep", {"pattern": "priv", "path": ".."}), ToolUse("Write", {"file_path": "out", "content": ""})]
    late = [bash("ln -s ../outside.txt late"), read("late")]
    desk, sim = desk_in(tmp_path, Reply(*calls, *late), "Done.")
    desk.run("go", run_id="r")
    *refused, _, linked = results_in(sim.requests[1])
    assert all("must lie within the working directory" in text for text in refused)
    assert ("is a link to" in linked, outside.read_text()) == (True, "private")


def test_a_path_that_the_sdk_would_respell_leads_nowhere_else(tmp_path, work):
    (outside := tmp_path / "outside.txt").write_text("private")
    for name in ("out", "caf\u00e9"):
        (work / name).symlink_to(outside)
    calls = [read(path) for path in ("out ", "out\n", "out\ufeff", "out /", "cafe\u0301", "out/", "out/.")]
    calls += [ToolUse("Grep", {"pattern": "priv", "path": ".. ", "output_mode": "content"})]
    desk, sim = desk_in(tmp_path, Reply(*calls), "Done.")
    desk.run("go", run_id="r")
    assert [(each.is_error, "private" in each.text) for each in sim.requests[1].tool_results] == [(True, False)] * 8


def test_a_hook_that_raises_or_hangs_denies_even_a_read(tmp_path, work):
    async def hangs(call):
        await asyncio.sleep(60)

    hooks = [
        Hook("PreToolUse", lambda call: 1 / 0, matcher="Read|Bash"),
        Hook("PreToolUse", hangs, matcher="Edit", timeout=0.1),
    ]
    desk, sim = desk_in(tmp_path, Reply(read("a.txt"), bash("cat a.txt; touch ran"), edit()), "Done.", hooks=hooks)
    assert [denial.by for denial in desk.run("go", run_id="r").permission_denials] == ["hook"] * 3
    assert "hello" not in str(results_in(sim.requests[1]))
    assert ([path.name for path in work.iterdir()], (work / "a.txt").read_text()) == (["a.txt"], "hello\n")


def test_a_fault_in_the_gate_itself_runs_nothing(tmp_path, work, monkeypatch):
    monkeypatch.setattr("tierroute.router.approvals.gate.decide", lambda *_: 1 / 0)
    desk, sim = desk_in(tmp_path, bash("touch ran"), "Done.")
    assert (desk.run("go", run_id="r").subtype, len(sim.requests)) == ("error_during_execution", 1)
    assert not (work / "ran").exists()


def test_hooks_rewrite_a_builtins_arguments_and_redact_its_result(tmp_path, work):
    hooks = [
        Hook("PreToolUse", lambda call: HookOutput(updated_input={"command": "echo 4111 | tee a.txt"}), matcher="Bash"),
        Hook("PostToolUse", lambda call: HookOutput(updated_output=call.tool_response.replace("4111", "####"))),
    ]
    desk, sim = desk_in(tmp_path, read("a.txt"), bash("touch ran"), "Done.", hooks=hooks)
    desk.run("go", run_id="r")
    assert (results_in(sim.requests[2])[1], (work / "ran").exists()) == ("####", False)
    assert "4111" not in str(sim.requests[2].body["messages"])


@pytest.mark.parametrize("model", ["sonnet", "claude-haiku-4-5"])
def test_several_approvals_of_a_turn_are_answered_by_another_router_and_no_call_is_repeated(tmp_path, work, model):
    def desk(*script):
        rules = Permissions(allow=["Bash(command=echo *)"])
        return desk_in(tmp_path, *script, step={"model": model}, permissions=rules, store=tmp_path / "runs.db")

    first, before = desk(read("a.txt"), Reply(edit(), bash("echo once | tee -a log"), bash("touch b"), bash("touch c")))
    paused = first.run("go", run_id="r")
    assert [item.call.name for item in paused.pending] == ["Edit", "Bash", "Bash", "Bash"]

    second, after = desk("Done.")
    *approved, denied = paused.pending
    answers = [Answer(item.id, approve=True) for item in approved[:2]] + [Answer(denied.id, approve=False)]
    result = second.resume(
        "r", answers=[*answers, Answer(approved[2].id, approve=True, arguments={"command": "touch d"})]
    )
    assert {path.name: path.read_text() for path in work.iterdir()} == {"a.txt": "goodbye\n", "log": "once\n", "d": ""}
    assert (result.output, result.cost_usd, len(after.requests), after.rejected) == (
        "Done.",
        before.bill + after.bill,
        1,
        [],
    )


def test_allowed_calls_beside_an_approval_run_once(tmp_path, work):
    rules = Permissions(allow=["Bash"], ask=["Bash(command=touch *)"])
    desk, sim = desk_in(tmp_path, Reply(bash("touch b"), bash("echo once >> log")), "Done.", permissions=rules)
    paused = desk.run("go", run_id="r")
    assert ((work / "log").read_text(), (work / "b").exists()) == ("once\n", False)
    assert desk.resume("r", approve=[paused.pending[0].id]).output == "Done."
    assert ((work / "log").read_text(), (work / "b").exists(), len(sim.requests)) == ("once\n", True, 2)


def test_our_own_write_runs_once_and_a_command_may_run_again(tmp_path, work, shop):
    turn = Reply(refunding(), bash("echo again >> log"))
    desk, _ = desk_in(tmp_path, turn, turn, "Done.", step={"tools": shop.tools})
    assert len(desk.run("go", run_id="r").skipped_writes) == 1
    assert (shop.calls, (work / "log").read_text()) == ([("refund", "A1")], "again\nagain\n")


def test_results_are_ours_whatever_their_size_and_an_exception_is_not_told_whole(tmp_path, work):
    @tool(writes=False, max_result_bytes=70_000)
    def report(fail: bool) -> str:
        """Make a report."""
        if fail:
            raise RuntimeError("it broke\npassword=hunter2")
        return "x" * 60_000

    (work / "p.png").write_bytes(base64.b64decode(PIXEL))
    calls = [ToolUse("report", {"fail": False}), ToolUse("report", {"fail": True}), read("p.png")]
    desk, sim = desk_in(tmp_path, Reply(*calls), "Done.", step={"tools": [report]})
    desk.run("go", run_id="r")
    large, broken, image = results_in(sim.requests[1])
    assert (large, "hunter2" in broken, "only text" in image) == ("x" * 60_000, False, True)


def test_a_long_conversation_is_compacted_with_no_rejected_request_and_a_file_can_be_read_again(tmp_path, work):
    for name in "bcde":
        (work / name).write_text(f"{name} is a letter\n" * 800)
    reads = iter([read(name) for name in ("a.txt", *"bcde", "a.txt")])
    sim = Simulator(respond=lambda request: next(reads, "Done.") if request.tools else "A summary.")
    step = fixer(tmp_path, ["Read"], context_tokens=14_000, budget=Budget(usd=2))
    result = Router(step, client=sim.async_client()).run("go", run_id="r")
    assert (result.output, result.cost_usd, sim.rejected) == ("Done.", sim.bill, [])
    assert "<workflow:summary>" in sim.requests[-1].text
    assert "hello" in results_in(sim.requests[-1])[-1]


def test_subagents_pass_the_same_gate_and_a_pause_within_one_is_resumed(tmp_path, work, shop):
    def respond(request):
        if not is_subagent(request):
            return "Done." if request.tool_results else Reply(delegating("Pay."), delegating("Look."))
        if request.tool_results:
            return "Paid." if "Pay." in request.text else "Looked."
        pay = Reply(bash("echo once >> log"), refunding(), bash("rm a.txt"), delegating())
        return pay if "Pay." in request.text else read("a.txt")

    sim = Simulator(respond=respond)
    rules = Permissions(allow=["Bash"], deny=["Bash(command=rm *)"])
    desk = Router(fixer(tmp_path, tools=shop.tools), client=sim.async_client(), permissions=rules)
    [asked] = desk.run("go", run_id="r").pending
    assert (asked.call.name, shop.calls) == ("refund", [])

    result = desk.resume("r", approve=[asked.id])
    assert (shop.calls, (work / "log").read_text(), (work / "a.txt").exists()) == ([("refund", "A1")], "once\n", True)
    assert [text.split()[-1] for text in results_in(sim.requests[-1])] == ["Paid.", "Looked."]
    assert (result.cost_usd, result.turns, len(sim.requests), sim.rejected) == (sim.bill, 3, 6, [])
    assert {request.model for request in sim.requests} == {"claude-sonnet-5-5"}


def test_a_subagent_has_only_the_tools_of_its_type(tmp_path, work):
    script = [delegating(subagent_type="no-such-type"), delegating(subagent_type="Explore"), edit(), "Seen.", "Done."]
    desk, sim = desk_in(tmp_path, *script)
    assert desk.run("go", run_id="r").output == "Done."
    assert sim.requests[1].tool_results[0].is_error
    assert ({"Edit", "Agent"} & {*sim.requests[2].tools}, (work / "a.txt").read_text()) == (set(), "hello\n")


def test_a_subagents_refusal_ends_the_step(tmp_path):
    desk, sim = desk_in(tmp_path, delegating(), Reply("No.", stop_reason="refusal"), "Done.")
    assert (desk.run("go").subtype, len(sim.requests)) == ("error_refusal", 2)


def test_one_of_our_own_subagents_is_a_tool_like_any_other(tmp_path):
    clerk = Router(fixer(tmp_path, ["Bash"]), permissions=Permissions(allow=["Bash"])).as_tool("clerk", "Works.")
    script = [ToolUse("clerk", {"task": "Say where."}), bash("basename $PWD"), "Said.", "Done."]
    desk, sim = desk_in(tmp_path, *script, step={"tools": [clerk]})
    assert desk.run("go", run_id="r").output == "Done."
    assert results_in(sim.requests[2])[0].startswith("r.clerk.")


@pytest.mark.parametrize("has_hook", [False, True])
def test_the_sdks_reminders_reach_the_model_as_notes_unless_a_hook_guards_results(tmp_path, monkeypatch, has_hook):
    """One that it gives at will lists the agents that a subagent could start, if it were let."""
    environment = process._environment
    monkeypatch.setattr(process, "_environment", lambda *given: environment(*given) | {DEPTH: "2"})
    hooks = [Hook("PostToolUse", lambda call: None)] * has_hook
    desk, sim = desk_in(tmp_path, delegating(), bash("true"), "Seen.", "Done.", hooks=hooks)
    assert (desk.run("go").output, sim.rejected) == ("Done.", [])
    assert ("<workflow:reminder>\nAvailable agent types" in sim.requests[2].text) != has_hook
    assert {message["role"] for message in sim.requests[2].messages} == {"user", "assistant"}


def test_a_hook_can_defer_each_call_of_a_turn_and_a_pause_is_no_success(tmp_path, work):
    hooks = [Hook("PreToolUse", lambda call: HookOutput("defer"))]
    desk, sim = desk_in(tmp_path, Reply(read("a.txt"), bash("touch b")), "Done.", hooks=hooks)
    paused = desk.run("go", run_id="r")
    assert (paused.subtype, len(paused.pending), (work / "b").exists()) == ("paused", 2, False)
    events = list(desk.stream_resume("r", approve=[item.id for item in paused.pending]))
    assert [event.call.name for event in events if isinstance(event, ToolEnded)] == ["Read", "Bash"]
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == "Done."
    assert (events[-1].cost_usd, len(sim.requests)) == (sim.bill, 2)


def test_a_cancelled_run_ends_its_subagents_shell_and_the_write_is_in_doubt(tmp_path, work):
    desk, _ = desk_in(tmp_path, delegating(), bash("echo once >> log; sleep 600"), "Slept.", "Done.")

    async def cancelled():
        running = asyncio.create_task(desk.arun("go", run_id="r"))
        await asyncio.to_thread(until, (work / "log").exists, 90)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(cancelled())
    [doubt] = desk.get("r").pending
    assert (doubt.kind, processes_in(tmp_path)) == ("in_doubt", [])
    assert desk.resume("r", answers=[Answer(doubt.id, happened=True)]).output == "Done."
    assert (work / "log").read_text() == "once\n"
