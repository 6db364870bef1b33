"""The seam to outside runtimes, tried with one that plays a list of calls."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from tierroute import Answer, Budget, Hook, HookOutput, Permissions, Router, WorkflowError
from tierroute.schemas.results import ToolCall
from tierroute.steps.kinds.runtime import RuntimeStep
from tierroute.steps.outputs.output_type import OutputType
from tierroute.steps.tools.builtin import Builtin, BuiltinFailed
from tierroute.testing import Simulator


class Command(BaseModel):
    command: str
    timeout: int | None = None


SHELL = Builtin(name="shell", writes=True, repeatable=True, arguments=Command)


@dataclass(frozen=True)
class Played(RuntimeStep):
    kind = runtime = "played"
    output_type = OutputType(str)
    limits = Budget(turns=3)

    @property
    def toolbox(self):
        return {"shell": SHELL}


class Player:
    def __init__(self):
        self.commands, self.ran, self.sessions = [], [], 0

    async def prepare(self, step, backend):
        pass

    async def perform(self, step, host):
        if host.noted("session") is None:
            self.sessions += 1
            await host.note("session", {"id": self.sessions})
        results = []
        for turn, command in enumerate(self.commands):
            if not host.noted(f"turn {turn}"):
                await host.note(f"turn {turn}", True, uses_tools=True)
            call = ToolCall(id="call", name="shell", arguments={"command": command})
            results += await host.call_tools(turn, [call], SimpleNamespace(run=self.run, passed=lambda call: None))
        return step.output_type.read([" | ".join(result.content for result in results)])

    async def run(self, call):
        self.ran.append(call.arguments)
        if error := {"hang": TimeoutError(), "false": BuiltinFailed("exit 1\nno")}.get(call.arguments["command"]):
            raise error
        return "ok"


@pytest.fixture
def player(monkeypatch):
    monkeypatch.setitem(sys.modules, "tierroute.router.runtimes.played.runtime", player := Player())
    return player


def desk(hooks=(), store=None, **rules):
    client = Simulator().async_client()
    return Router(Played("work"), permissions=Permissions(**rules), hooks=hooks, client=client, store=store)


def test_a_builtin_passes_rules_and_approvals_and_a_resume_finds_its_notes(player, tmp_path):
    player.commands = ["ls", "rm x", "make"]
    options = {"allow": ["shell(command=ls)"], "deny": ["shell(command=rm *)"], "store": tmp_path / "runs.db"}
    paused = desk(**options).run("go")
    assert (paused.subtype, player.ran) == ("paused", [{"command": "ls"}])
    done = desk(**options).resume(paused.run_id, approve=[paused.pending[0].id])
    assert (done.subtype, player.sessions, len(done.permission_denials)) == ("success", 1, 1)
    assert player.ran == [{"command": "ls"}, {"command": "make"}]


def test_the_runtime_gets_the_arguments_as_a_hook_left_them(player):
    player.commands = ["ls"]
    hook = Hook("PreToolUse", lambda call: HookOutput(updated_input=call.tool_input | {"timeout": 5}))
    desk([hook], allow=["shell"]).run("go")
    assert player.ran == [{"command": "ls", "timeout": 5}]


def test_a_failure_is_told_whole_and_an_unknown_outcome_goes_to_a_person(player):
    player.commands = ["false", "hang"]
    router = desk(allow=["shell"])
    [doubt] = (paused := router.run("go")).pending
    done = router.resume(paused.run_id, answers=[Answer(doubt.id, happened=True)])
    assert (doubt.kind, len(player.ran)) == ("in_doubt", 2)
    assert "exit 1\\nno" in done.output


def test_noted_turns_count_against_the_budget(player):
    player.commands = ["ls"] * 4
    assert (desk(allow=["shell"]).run("go").subtype, len(player.ran)) == ("error_max_turns", 3)


def test_holding_a_builtin_and_message_batches_are_refused(player):
    with pytest.raises(WorkflowError, match="shell is a built-in tool"):
        desk(hold=["*"])
    with pytest.raises(WorkflowError, match="cannot wait for a message batch"):
        list(desk().map(["go"], batch_api=True))
    assert player.sessions == 0
