"""The SDK's agents, turn by turn: each is handed the calls of a reply that has passed the stop table."""

import asyncio
import re
import shlex
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tierroute.router.backend.protocol import Body
from tierroute.router.run.budgets import Budgets
from tierroute.router.run.hook_calls import HookCalls
from tierroute.router.runtimes.agent_sdk.gateway import Channel
from tierroute.router.runtimes.agent_sdk.requests import reminders_in, with_sdk_opening
from tierroute.router.runtimes.agent_sdk.session import HandedCall, SdkEnded, Session
from tierroute.router.runtimes.agent_sdk.workspace import relative
from tierroute.router.runtimes.host import Host
from tierroute.router.threads import uninterrupted
from tierroute.schemas.errors import ToolError
from tierroute.schemas.journal import ToolFinished
from tierroute.schemas.messages import Block
from tierroute.schemas.results import ToolCall
from tierroute.steps.kinds.agent_sdk import AgentSdk
from tierroute.steps.outcomes import Pause, is_doubt
from tierroute.steps.tools.builtin import BuiltinFailed
from tierroute.steps.tools.sdk_builtins import AGENT, BASH, PATH_ARGUMENTS

_PATIENCE_SECONDS = 120
"""For the process to start, or to come back after a turn whose calls have all ended."""
_CHANGE_A_FILE = ("Edit", "Write")
_MIRRORED_CHARACTERS = 1000
"""Of a result of the step's own tools. The model reads the journal's, so the SDK's copy need not be whole."""
_SUBAGENT_FOOTER = re.compile(r"\nagentId: [^\n]*\n<usage>[^<]*</usage>\s*\Z")
"""An id that the model has no tool for, and a usage that is not the real one."""


@dataclass
class Visit:
    """What the agents of one visit share.

    Attributes:
        run_subagent: Takes a subagent to its answer, given the key that its calls are filed under, and its task.
        failure: Why a subagent failed. The others then begin nothing new.
    """

    step: AgentSdk
    host: Host
    session: Session
    cwd: Path
    run_subagent: Callable[["Agent", str, str], Awaitable[str]]
    failure: Exception | None = None

    def __post_init__(self) -> None:
        calls = (done.call for done in self.host.scope.state.evidence if not done.error)
        self.files_known = {_file_of(call) for call in calls if call.name in ("Read", *_CHANGE_A_FILE)}
        """Those that an earlier process of this run has read or written."""

    def require_open(self) -> None:
        if self.failure:
            raise self.failure


class Agent:
    """The main agent or a subagent."""

    def __init__(self, visit: Visit, channel: Channel) -> None:
        self.visit, self.channel = visit, channel
        self._read_elsewhere = set(visit.files_known)

    async def next_request(self) -> Body:
        budgets = Budgets(self.visit.host.scope)
        try:
            async with asyncio.timeout(min(_PATIENCE_SECONDS, budgets.seconds_left)):
                await self.visit.session.wait_for(self.channel.request)
        except TimeoutError:
            budgets.first_to_expire().require_time()
            raise SdkEnded(f"made no request for {_PATIENCE_SECONDS} seconds") from None
        return self.channel.request.result()

    def opened(self, settings: dict[str, Any]) -> dict[str, Any]:
        """With what its first request adds to them."""
        visit, first = self.visit, self.channel.request.result()
        names, cwd = visit.session.sdk_names, str(visit.cwd)
        return with_sdk_opening(
            settings, first, prompt=self.channel.prompt, sdk_names=names, cwd=cwd, cache=visit.step.cache
        )

    async def run_tools(self, turn: int, calls: Sequence[ToolCall]) -> tuple[list[ToolFinished], list[Block]]:
        """Their results, and the SDK's reminders."""
        visit = self.visit
        visit.require_open()
        visit.session.require_running()
        await self.next_request()
        checked = [_as_checked(call, visit) for call in calls]
        await self._read_again(checked)
        handed = {call.id: visit.session.hand(call) for call in calls}
        self.channel.reply([each.block for each in handed.values()])
        async with _Turn(visit, turn, handed) as runner:
            results = await visit.host.call_tools(turn, checked, runner)
        reminders = reminders_in(await self.next_request())
        # A reminder can quote a file that has changed, past a hook that is there to redact it.
        return results, [] if HookCalls(visit.host.scope, "PostToolUse", "Read") else reminders

    async def _read_again(self, calls: Sequence[ToolCall]) -> None:
        """For some models the SDK changes only a file that its own process has read. Nobody is shown the results."""
        paths = self._read_elsewhere & {_file_of(call) for call in calls if call.name in _CHANGE_A_FILE}
        self._read_elsewhere -= paths
        within = (str(self.visit.cwd / path) for path in paths if path and relative(path, self.visit.cwd) == path)
        if reads := [self.visit.session.hand(ToolCall(id="", name="Read", arguments={"file_path": p})) for p in within]:
            for read in reads:
                read.allow(read.block["input"])
            self.channel.reply([read.block for read in reads])
            await self.next_request()


class _Turn:
    """The `BuiltinRunner` of one turn. On leaving it, no call is left waiting, and no subagent is left working."""

    def __init__(self, visit: Visit, turn: int, handed: dict[str, HandedCall]) -> None:
        self._visit, self._turn, self._handed = visit, turn, handed
        self._subagents: list[asyncio.Task[str]] = []

    async def __aenter__(self) -> "_Turn":
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        for handed in self._handed.values():
            handed.deny()
        try:
            if self._subagents and not isinstance(error, asyncio.CancelledError):
                await asyncio.wait(self._subagents)  # Past its deadline too, or a write of theirs would be cut short.
        finally:
            if unfinished := [task for task in self._subagents if task.cancel()]:
                await uninterrupted(asyncio.wait(unfinished))
        stops = [why for task in self._subagents if not task.cancelled() and (why := task.exception())]
        doubts = [why for why in stops if is_doubt(why)]
        if doubts and not isinstance(
            error, Pause | asyncio.CancelledError
        ):  # It goes to a person whatever else failed.
            raise doubts[0]

    def passed(self, call: ToolCall) -> None:
        handed, done = self._handed[call.id], self._visit.host.scope.state.visit.tool_results.get((self._turn, call.id))
        if done and call.name in self._visit.session.sdk_names:
            handed.own_result = done.content[:_MIRRORED_CHARACTERS]
            handed.allow({})
        handed.deny()

    async def run(self, call: ToolCall) -> str:
        visit, handed = self._visit, self._handed[call.id]
        if visit.session.has_ended and visit.step.toolbox[call.name].writes:
            raise ToolError("not run, as the process that runs built-in tools has ended")
        if call.name == AGENT:
            self._subagents.append(task := asyncio.create_task(self._subagent(call, handed)))
            return await asyncio.shield(task)
        handed.allow(_as_run(call, visit))
        try:
            return await self._result(handed)
        except SdkEnded:
            if visit.step.toolbox[call.name].writes:
                raise TimeoutError from None
            raise

    async def _subagent(self, call: ToolCall, handed: HandedCall) -> str:
        visit, channel = self._visit, self._visit.session.gateway.open_channel()
        handed.allow(call.arguments | {"prompt": channel.prompt})
        try:
            await visit.session.wait_for(channel.request, handed.result)
            if channel.request.done():
                key = f"{self._turn}.{call.id}"
                channel.finish(await visit.run_subagent(Agent(visit, channel), key, call.arguments["prompt"]))
        except Exception as why:
            if not isinstance(why, Pause):
                visit.failure = visit.failure or why
            raise
        finally:
            channel.finish("Stopped.")
        return _SUBAGENT_FOOTER.sub("", await self._result(handed))

    async def _result(self, handed: HandedCall) -> str:
        await self._visit.session.wait_for(handed.result)
        result = handed.result.result()
        blocks = [{"type": "text", "text": result.content}] if isinstance(result.content, str) else result.content or []
        if any(block["type"] != "text" for block in blocks):
            raise BuiltinFailed("the result is an image or a document, and only text can be shown")
        text = "\n".join(block["text"] for block in blocks)
        if result.is_error:
            raise BuiltinFailed(text.removeprefix("<tool_use_error>").removesuffix("</tool_use_error>"))
        return text


def _file_of(call: ToolCall) -> str:
    return str(call.arguments.get("file_path", "")) if isinstance(call.arguments, dict) else ""


def _as_checked(call: ToolCall, visit: Visit) -> ToolCall:
    """With its paths relative to the working directory, so that a rule can name them."""
    if call.name not in visit.step.builtins or not isinstance(given := call.arguments, dict):
        return call
    paths = {name: relative(given[name], visit.cwd) for name in PATH_ARGUMENTS if isinstance(given.get(name), str)}
    if call.name == "Glob" and isinstance(pattern := given.get("pattern"), str):
        paths["pattern"] = pattern.removeprefix(f"{visit.cwd}/")
    return call.model_copy(update={"arguments": given | paths})


def _as_run(call: ToolCall, visit: Visit) -> dict[str, Any]:
    arguments = dict(call.arguments)
    for name in arguments.keys() & PATH_ARGUMENTS:
        # A call before it, or a hook's rewrite, may have put a link in its way since the rules saw it.
        if (real := relative(arguments[name], visit.cwd)) != str(Path(arguments[name])):
            raise ToolError(f"{arguments[name]} is a link to {real}; name that instead", kind="not_allowed")
        arguments[name] = str(visit.cwd / real)
    if call.name == BASH and visit.step.shell_prefix:
        prefix = [word.replace("{cwd}", str(visit.cwd)) for word in visit.step.shell_prefix]
        arguments["command"] = shlex.join([*prefix, "bash", "-c", arguments["command"]])
    return arguments
