"""What the tests of `AgentSdk` share. The executable is the real one, and every reply is simulated."""

import os
import sys
import time
from multiprocessing import forkserver
from unittest.mock import patch

import crash_desk
import psutil
from support import scripted

from tierroute import AgentSdk, Permissions, Router, SqliteStore
from tierroute.testing import Simulator, ToolUse

ALL = ["Read", "Glob", "Grep", "Edit", "Write", "Bash", "Agent"]
BYPASS = Permissions(mode="bypassPermissions")


def bash(command, **arguments):
    return ToolUse("Bash", {"command": command, **arguments})


def read(path):
    return ToolUse("Read", {"file_path": str(path)})


def delegating(task="Look into it.", **arguments):
    return ToolUse("Agent", {"description": "Help", "prompt": task, **arguments})


def is_subagent(request):
    return "Fix it." not in request.system


def fixer(folder, builtins=ALL, **options):
    """Its runs work in `folder`, each under its id."""
    return AgentSdk("fix", prompt="Fix it.", builtins=builtins, workspaces=folder, **options)


def desk_in(folder, *script, step=None, **options):
    return scripted(fixer(folder, **step or {}), *script, **{"permissions": BYPASS, **options})


def results_in(request):
    return [result.text for result in request.tool_results]


def processes_in(folder):
    """Those that work in this folder, as the SDK's and its shell's do."""
    return [each for each in psutil.process_iter(["cwd"]) if (each.info["cwd"] or "").startswith(str(folder))]


def until(is_so, seconds=30):
    deadline = time.monotonic() + seconds
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_fork_server():
    """So that no worker has to import the SDK."""
    forkserver.set_forkserver_preload(["pytest", "crash_warm_up", "tierroute.router.runtimes.agent_sdk.transcripts"])
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()


class SdkDesk(crash_desk.Desk):
    def __init__(self, *arguments, **options):
        with patch.object(crash_desk, "Loop", AgentSdk):
            super().__init__(*arguments, **options)


class ShellDesk:
    """Its one command makes a write, leaves a process behind in a session of its own, and does not end."""

    COMMAND = "echo paid >> ledger; (setsid sleep 600 &); touch started; sleep 600"

    def __init__(self, folder):
        self.sim = Simulator(respond=lambda request: "Done." if request.tool_results else bash(self.COMMAND))
        store = SqliteStore(folder / "runs.db")
        self.router = Router(fixer(folder), client=self.sim.async_client(), store=store, permissions=BYPASS)


def work_in_shell(folder):
    ShellDesk(folder).router.run("go", run_id="r")
