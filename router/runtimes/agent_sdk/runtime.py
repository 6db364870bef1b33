"""The `Runtime` of an `AgentSdk` step. The modules that need the extra are imported late."""

import sys
from importlib import import_module
from pathlib import Path

from tierroute.router.backend.protocol import RouterBackend
from tierroute.router.runtimes.agent_sdk.workspace import workspace_for
from tierroute.router.runtimes.host import Host
from tierroute.router.threads import in_thread
from tierroute.steps.kinds.agent_sdk import AgentSdk
from tierroute.steps.outputs.output_type import Written

_HOW_TO_INSTALL = "pip install 'tierroute[agent-sdk]'"


async def prepare(step: AgentSdk, backend: RouterBackend) -> None:
    await in_thread(lambda: _require_ready(step))  # The import takes a second.


def _require_ready(step: AgentSdk) -> None:
    if sys.platform == "win32":
        raise step.fault("an AgentSdk step needs Linux or macOS; on Windows, use WSL or a container")
    if step.files is not None and not Path(step.files).is_dir():
        raise step.fault(f"files: {step.files} is no folder", "files")
    if step.files and step.workspaces and Path(step.workspaces).resolve().is_relative_to(Path(step.files).resolve()):
        raise step.fault("workspaces: it lies within `files`, so each run would get a copy of the others", "workspaces")
    try:
        import_module(f"{__package__}.transcripts")
    except ModuleNotFoundError as error:
        raise step.fault(f"an AgentSdk step needs {error.name}: {_HOW_TO_INSTALL}") from None
    from tierroute.router.runtimes.agent_sdk.process import EXECUTABLE

    if not EXECUTABLE.is_file():
        raise step.fault(
            "this build of claude-agent-sdk bundles no executable, and no other is used; install its wheel"
        )


async def perform(step: AgentSdk, host: Host) -> Written:
    from tierroute.router.runtimes.agent_sdk.agents import Agent, Visit
    from tierroute.router.runtimes.agent_sdk.session import Session
    from tierroute.router.runtimes.agent_sdk.transcripts import MainTranscript, run_subagent

    own_tools = [name for name in step.toolbox if name not in step.builtins]
    session = Session(step.model, step.builtins, own_tools)
    async with session.running(await workspace_for(step, host) if step.uses_files else None) as cwd:
        agent = Agent(Visit(step, host, session, cwd, run_subagent), session.main)
        await agent.next_request()
        return await step.converse_through(host.effects, MainTranscript(agent), agent.opened)
