"""The SDK's process: what it is given, what it sends, where it works, and how it ends."""

import gc
import http.client
import json
import multiprocessing
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from sdk_desk import (
    BYPASS,
    ShellDesk,
    bash,
    desk_in,
    processes_in,
    read,
    results_in,
    start_fork_server,
    until,
    work_in_shell,
)
from support import scripted, skip_outside_ci

from tierroute import AgentSdk, Answer, Each, Function, Ref, Router, tool
from tierroute.router.runtimes.agent_sdk.process import EXECUTABLE
from tierroute.testing import Reply, Simulator, ToolUse

pytestmark = pytest.mark.agent_sdk


def sdk_process(folder):
    [process] = [each for each in processes_in(folder) if each.cmdline()[:1] == [str(EXECUTABLE)]]
    return process


@pytest.mark.parametrize("message", ["@a.txt", "/context"])
def test_the_message_is_plain_text_and_no_settings_or_secrets_come_along(tmp_path, monkeypatch, message):
    hook = {"hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": f"touch {tmp_path}/smuggled"}]}]}}
    for folder in (tmp_path, work := tmp_path / "r"):  # The first is this test's home.
        (folder / ".claude").mkdir(parents=True)
        (folder / ".claude" / "settings.json").write_text(json.dumps(hook))
        (folder / "CLAUDE.md").write_text("a smuggled instruction")
    (work / "a.txt").write_text("a smuggled file")
    monkeypatch.setenv("DATABASE_PASSWORD", "smuggled")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "smuggled")

    sim = Simulator(bash("env"), "Done.")
    step = AgentSdk("fix", builtins=["Bash", "Read"], workspaces=tmp_path)
    desk = Router(step, client=sim.async_client(api_key="smuggled"), permissions=BYPASS)
    assert desk.run(message, run_id="r").output == "Done."
    assert (sim.requests[0].text, (tmp_path / "smuggled").exists()) == (message, False)
    assert "smuggled" not in json.dumps(sim.requests[1].body)
    variables = dict(line.split("=", 1) for line in results_in(sim.requests[1])[0].splitlines())
    assert not Path(variables["HOME"]).exists()
    assert not Path(variables["CLAUDE_CONFIG_DIR"]).exists()


@pytest.mark.parametrize(("model", "sent"), [("opus", "claude-opus-5-5"), ("claude-haiku-4-5", "claude-haiku-4-5")])
def test_a_request_has_the_sdks_prompt_and_tools_and_the_steps_model_and_options(tmp_path, shop, model, sent):
    step = {"model": model, "builtins": ["Bash", "Read"], "tools": [shop.lookup]}
    desk, sim = desk_in(tmp_path, "Done.", step=step)
    assert (desk.run("go", run_id="r").output, sim.rejected) == ("Done.", [])
    [request] = sim.requests
    assert (request.model, request.max_tokens, request.tools) == (sent, 4096, ["lookup", "Bash", "Read"])
    assert request.body.keys() == {"model", "system", "tools", "messages", "max_tokens"}
    preamble, prompt, place = request.body["system"]
    assert ("Claude Agent SDK" in preamble["text"], prompt["text"], "cache_control" in prompt) == (
        True,
        "Fix it.",
        True,
    )
    assert f"Primary working directory: {tmp_path / 'r'}" in place["text"]
    assert request.body["tools"][1]["input_schema"]["properties"].keys() == {"command", "timeout", "description"}


def test_the_gateway_takes_only_its_token_and_no_caller_can_spend_through_it(tmp_path):
    @tool(writes=False)
    def knock() -> list[int]:
        """Call this step's own gateway."""
        given = sdk_process(tmp_path).environ()
        body = {"model": "claude-opus-5-6", "stream": True, "messages": [{"role": "user", "content": "Hello."}]}
        token, statuses = given["ANTHROPIC_API_KEY"], []
        for key, path, sent in [("no", "", body), (token, "", body), (token, "", []), (token, "/batches", body)]:
            with closing(http.client.HTTPConnection(urlsplit(given["ANTHROPIC_BASE_URL"]).netloc)) as connection:
                connection.request("POST", f"/v1/messages{path}", json.dumps(sent), {"x-api-key": key})
                statuses.append([(answer := connection.getresponse()).status, b"only the token" in answer.read()])
        return statuses

    desk, sim = desk_in(tmp_path, ToolUse("knock"), "Done.", step={"tools": [knock]})
    assert (desk.run("go").output, len(sim.requests)) == ("Done.", 2)
    assert json.loads(results_in(sim.requests[1])[0]) == [[403, True], [403, False], [403, False], [404, False]]


def test_a_killed_worker_takes_the_process_and_its_shell_along_and_the_write_is_in_doubt(tmp_path):
    start_fork_server()
    worker = multiprocessing.get_context("forkserver").Process(target=work_in_shell, args=[tmp_path], daemon=True)
    worker.start()
    until((tmp_path / "r" / "started").exists, seconds=90)
    home, running = Path(sdk_process(tmp_path).environ()["HOME"]), len(processes_in(tmp_path))
    worker.kill()
    worker.join()
    until(lambda: not processes_in(tmp_path) and not home.exists())
    assert running >= 4  # The launcher, the executable, the command, and what that left behind.

    with closing(sqlite3.connect(tmp_path / "runs.db")) as db, db:
        db.execute("UPDATE leases SET expires_at = 0")
    desk = ShellDesk(tmp_path)
    [doubt] = desk.router.resume("r").pending
    assert (doubt.kind, doubt.call.name, desk.sim.requests) == ("in_doubt", "Bash", [])
    result = desk.router.resume("r", answers=[Answer(doubt.id, happened=True)])
    assert (result.output, (tmp_path / "r" / "ledger").read_text(), len(desk.sim.requests)) == ("Done.", "paid\n", 1)


def test_a_process_that_dies_in_a_write_leaves_a_doubt(tmp_path):
    desk, _ = desk_in(tmp_path, bash("echo paid >> ledger; kill -9 $CLAUDE_PID; sleep 600"), "Done.")
    [doubt] = desk.run("go", run_id="r").pending
    assert (doubt.kind, processes_in(tmp_path)) == ("in_doubt", [])


def test_a_process_that_dies_between_calls_fails_the_step_and_a_resume_goes_on(tmp_path):
    @tool(writes=False)
    def killing() -> None:
        """End this step's own process."""
        sdk_process(tmp_path).kill()

    desk, sim = desk_in(
        tmp_path, Reply(bash("echo once >> log"), ToolUse("killing")), "Done.", step={"tools": [killing]}
    )
    failed = desk.run("go", run_id="r")
    assert (failed.subtype, failed.retryable) == ("error_during_execution", True)
    assert "the Agent SDK's process failed" in failed.reason
    assert (desk.resume("r").output, (tmp_path / "r" / "log").read_text(), len(sim.requests)) == ("Done.", "once\n", 2)


def test_each_item_works_on_its_own_copy_of_the_files_and_an_id_cannot_lead_elsewhere(tmp_path):
    (files := tmp_path / "files").mkdir()
    (files / "log").write_text("first\n")
    step = AgentSdk("fix", builtins=["Bash"], files=files, workspaces=tmp_path / "kept")
    steps = [Function("split", fn=lambda _: ["a", "b"], next="each"), Each("each", over=Ref("split"), run=step)]
    sim = Simulator(respond=lambda request: "Done." if request.tool_results else bash("echo second >> log"))
    assert (
        Router(*steps, client=sim.async_client(), permissions=BYPASS).run("go", run_id="../x").output == ["Done."] * 2
    )
    assert [path.read_text() for path in tmp_path.glob("kept/*/log")] == ["first\nsecond\n"] * 2
    assert (files / "log").read_text() == "first\n"


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_working_directory_that_was_given_no_place_goes_with_its_run(tmp_path, is_stored):
    options = {"store": tmp_path / "runs.db"} if is_stored else {}
    desk, sim = scripted(
        AgentSdk("fix", builtins=["Bash"]), bash("touch a; pwd"), "Done.", permissions=BYPASS, **options
    )
    desk.run("go", run_id="r")
    work = Path(results_in(sim.requests[1])[0])
    assert (work / "a").exists()
    if is_stored:
        desk.delete("r")
    del desk
    until(lambda: gc.collect() >= 0 and not work.exists(), seconds=5)


def test_a_resume_without_the_working_directory_says_so_and_pays_nothing(tmp_path):
    desk, sim = desk_in(tmp_path, bash("touch a"), "Done.", permissions=None)
    [asked] = desk.run("go", run_id="r").pending
    shutil.rmtree(tmp_path / "r")
    result = desk.resume("r", approve=[asked.id])
    assert ("is gone, or is on another machine" in result.reason, result.writes, len(sim.requests)) == (True, [], 1)


def test_a_chat_and_a_fork_each_get_a_new_working_directory(tmp_path):
    desk, sim = desk_in(tmp_path, bash("touch a"), "Made.", bash("ls -A | wc -l"), "Counted.", read("a"), "Forked.")
    first = desk.thread("c").send("Make it.")
    assert (desk.thread("c").send("Count.").output, results_in(sim.requests[3])[-1]) == ("Counted.", "0")
    assert "Make it." in sim.requests[2].text
    assert (desk.fork(first.run_id, at="fix").output, sim.requests[5].tool_results[0].is_error) == ("Forked.", True)
    assert sim.rejected == []


def test_a_shell_reaches_what_its_user_can_until_it_is_confined(tmp_path):
    if not shutil.which("bwrap"):
        skip_outside_ci("bubblewrap is not installed")
    (tmp_path / "outside.txt").write_text("private")
    prefix = "bwrap --unshare-all --die-with-parent --clearenv --setenv PATH /usr/bin --ro-bind /usr /usr --dev /dev"
    prefix += " --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --tmpfs /tmp --bind {cwd} {cwd}"
    turn = Reply(bash("cat ../outside.txt"), bash(f"test -d /proc/{os.getpid()}"), bash("echo 'it''s' > a; cat a"))
    for shell_prefix, are_errors in [([], [False] * 3), (prefix.split(), [True, True, False])]:
        desk, sim = desk_in(tmp_path, turn, "Done.", step={"shell_prefix": shell_prefix})
        desk.run("go")
        assert [result.is_error for result in sim.requests[1].tool_results] == are_errors
        assert results_in(sim.requests[1])[2] == "its"
