"""The step whose tools are run by the Claude Agent SDK."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tierroute.schemas.spec import repeats, suggest
from tierroute.steps.effects import Effects
from tierroute.steps.kinds.model import Loop
from tierroute.steps.kinds.runtime import RuntimeStep
from tierroute.steps.loop.transcripts import StepTranscript
from tierroute.steps.outputs.output_type import Written
from tierroute.steps.permissions.verdicts import Layers, is_hidden
from tierroute.steps.tools import sdk_builtins
from tierroute.steps.tools.tool import Tool

_ON_THE_WEB = ("WebSearch", "WebFetch")


@dataclass(frozen=True, kw_only=True)
class AgentSdk(RuntimeStep, Loop):
    """An agent of the Claude Agent SDK, under the run's budgets and rules. It takes the options of a `Loop` too.

    It needs the extra `agent-sdk`.

    Attributes:
        builtins: The SDK's own tools that it has: `Read`, `Glob`, `Grep`, `Edit`, `Write`, `Bash` and `Agent`.
        files: A folder whose contents each run's working directory starts with. The folder itself is never changed.
        workspaces: Where to keep the working directories, each under its run's id. Without it, they go with their runs.
        shell_prefix: A command that each shell command is run through, to confine it. `{cwd}` is the working directory.
    """

    kind = runtime = "agent_sdk"

    builtins: Sequence[str] = ()
    files: Path | str | None = None
    workspaces: Path | str | None = None
    shell_prefix: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        for index, name in enumerate(self.builtins):
            if problem := self._problem_with(name):
                raise self.fault(f"builtins: {problem}", "builtins", index)
        for index, repeated in repeats(self.builtins):
            raise self.fault(f"builtins: {repeated} is listed twice", "builtins", index)
        for name in self.server_tools:
            raise self.fault(f"tools: {name} is a server tool, whose cost has no bound; use it in a Loop", "tools")
        if self.shell_prefix and sdk_builtins.BASH not in self.builtins:
            raise self.fault("shell_prefix: there is no shell to confine; add Bash to builtins", "shell_prefix")
        for option in ("files", "workspaces"):
            if getattr(self, option) is not None and not self.uses_files:
                raise self.fault(f"{option}: no tool would use them; add one such as Read to builtins", option)

    def _problem_with(self, name: str) -> str | None:
        if name in _ON_THE_WEB:
            return f"{name} makes requests that no budget could bound; give the step a tool of your own"
        if name not in sdk_builtins.NAMES:
            return f"there is no {name!r}; {suggest(name, sdk_builtins.NAMES)}"
        if any(isinstance(tool, Tool) and tool.name == name for tool in self.tools):
            return f"one of its tools is named {name!r} too"
        return None

    @property
    def uses_files(self) -> bool:
        return any(name != sdk_builtins.AGENT for name in self.builtins)

    @cached_property
    def toolbox(self) -> dict[str, Tool[..., Any]]:
        own = {tool.name: tool for tool in self.tools if isinstance(tool, Tool)}
        return own | {name: sdk_builtins.builtin(name) for name in self.builtins}

    async def converse_through(
        self, effects: Effects, transcript: StepTranscript, amend: Callable[[dict[str, Any]], dict[str, Any]]
    ) -> Written:
        """For its runtime, whose `transcript` runs the tools, and which may `amend` a new conversation's settings."""
        return (await self._ask_model(effects, self.output_type, transcript, amend))[0]

    def builtins_offered(self, layers: Layers) -> list[str]:
        return [name for name in self.builtins if not is_hidden(name, layers)]

    def has_open_shell(self, layers: Layers) -> bool:
        return sdk_builtins.BASH in self.builtins_offered(layers) and not self.shell_prefix

    def added_prompt_tokens(self, layers: Layers) -> int:
        added = (sdk_builtins.TOKENS_ADDED[name] for name in self.builtins_offered(layers))
        return sdk_builtins.PREAMBLE_TOKENS + sum(added)
