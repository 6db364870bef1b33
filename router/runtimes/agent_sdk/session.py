"""One process of the SDK, in which no tool runs until the step has said so."""

import asyncio
import itertools
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import claude_agent_sdk as sdk
import mcp.types
from mcp.server import Server

from tierroute.router.runtimes.agent_sdk.gateway import Gateway
from tierroute.router.runtimes.agent_sdk.process import DAY_SECONDS, Launch
from tierroute.router.threads import uninterrupted
from tierroute.schemas.errors import describe
from tierroute.schemas.messages import Block
from tierroute.schemas.results import ToolCall
from tierroute.steps.outcomes import StepFailed

OWN_PROMPT = "(the step's own prompt)"
"""Marks the place of the step's prompt among the SDK's. Neither it nor the message is given to the process."""
_SERVER = "tierroute"
_MAX_MESSAGE_BYTES = 64 * 2**20
_SECONDS_TO_END = 10


class SdkEnded(StepFailed):
    """The process has ended, or stopped answering. A resume starts another."""

    def __init__(self, how: str) -> None:
        super().__init__("error_during_execution", f"the Agent SDK's process {how}", retryable=True)


class HandedCall:
    """A call that the SDK has been given. Its hook waits for `allow` or `deny`, of which the first stands."""

    def __init__(self, block: Block) -> None:
        loop = asyncio.get_running_loop()
        self.block = block
        self.verdict: asyncio.Future[dict[str, Any] | None] = loop.create_future()
        self.result: asyncio.Future[sdk.ToolResultBlock] = loop.create_future()
        self.own_result = ""
        """For a tool of the step's own, which has run by the time that the SDK calls it."""

    def allow(self, arguments: dict[str, Any]) -> None:
        if not self.verdict.done():
            self.verdict.set_result(arguments)

    def deny(self) -> None:
        if not self.verdict.done():
            self.verdict.set_result(None)


class Session:
    """The process, its gateway, and the calls that it has been handed."""

    def __init__(self, model: str, builtins: Sequence[str], own_tools: Sequence[str]) -> None:
        self.gateway = Gateway()
        self.main = self.gateway.open_channel()
        self._model, self._builtins = model, list(builtins)
        self.sdk_names = {name: f"mcp__{_SERVER}__{name}" for name in own_tools}
        """The model is shown the step's own tools under their own names, which its prompt may mention."""
        self._calls: dict[str, HandedCall] = {}
        self._numbers = itertools.count(1)
        self._errors: deque[str] = deque(maxlen=3)
        self._process: asyncio.Task[str]

    @asynccontextmanager
    async def running(self, cwd: Path | None) -> AsyncIterator[Path]:
        """Gives its working directory, which is an empty one if none is given."""
        with tempfile.TemporaryDirectory(prefix="tierroute-", ignore_cleanup_errors=True) as folder:
            async with self.gateway.serving() as url:
                cwd = cwd or Path(folder, "home")
                launch = Launch(Path(folder), cwd, url, self.gateway.token)
                self._process = asyncio.create_task(self._follow(self._options(launch.script, cwd)))
                try:
                    yield cwd
                finally:
                    await uninterrupted(self._end(launch))

    async def _end(self, launch: Launch) -> None:
        launch.end()
        for handed in self._calls.values():
            handed.deny()
        await asyncio.wait([self._process], timeout=_SECONDS_TO_END)
        if self._process.cancel():  # Something that could not be killed holds its pipes open.
            await asyncio.wait([self._process])

    def hand(self, call: ToolCall) -> HandedCall:
        """Under an id of this session's, since some servers use one id many times."""
        name, arguments = self.sdk_names.get(call.name, call.name), call.arguments
        block = {"type": "tool_use", "id": f"toolu_{next(self._numbers):08}", "name": name}
        self._calls[block["id"]] = handed = HandedCall(
            block | {"input": arguments if isinstance(arguments, dict) else {}}
        )
        return handed

    @property
    def has_ended(self) -> bool:
        return self._process.done()

    async def wait_for(self, *any_of: "asyncio.Future[Any]") -> None:
        """Raises `SdkEnded` if none of them will ever be done."""
        await asyncio.wait([*any_of, self._process], return_when=asyncio.FIRST_COMPLETED)
        if not any(each.done() for each in any_of):
            self.require_running()

    def require_running(self) -> None:
        if self.has_ended:
            raise SdkEnded("; ".join([self._process.result(), *self._errors]))

    def _options(self, script: Path, cwd: Path) -> sdk.ClaudeAgentOptions:
        server = Server(_SERVER, on_list_tools=self._list_tools, on_call_tool=self._call_tool)
        return sdk.ClaudeAgentOptions(
            cli_path=script,
            cwd=cwd,
            model=self._model,
            system_prompt=OWN_PROMPT,
            verbatim_prompts=True,
            tools=self._builtins,
            mcp_servers={_SERVER: {"type": "sdk", "name": _SERVER, "instance": server}} if self.sdk_names else {},
            strict_mcp_config=True,
            setting_sources=[],
            permission_mode="dontAsk",
            hooks={"PreToolUse": [sdk.HookMatcher(hooks=[self._before_tool], timeout=DAY_SECONDS)]},
            extra_args={"no-session-persistence": None},
            max_buffer_size=_MAX_MESSAGE_BYTES,
            stderr=self._errors.append,
        )

    async def _follow(self, options: sdk.ClaudeAgentOptions) -> str:
        """Gives how it ended. What it says of success or cost is never read."""
        try:
            async for message in sdk.query(prompt=self.main.prompt, options=options):
                for block in message.content if isinstance(message, sdk.UserMessage) else ():
                    handed = self._calls.get(getattr(block, "tool_use_id", ""))
                    if isinstance(block, sdk.ToolResultBlock) and handed and not handed.result.done():
                        handed.result.set_result(block)
        except Exception as error:
            return f"failed ({describe(error)})"
        return "ended before its step did"

    async def _before_tool(self, _: Any, call_id: str | None, __: Any) -> Any:
        """It must not raise, for the SDK would then let a read go ahead. So it only looks up what was decided."""
        handed = self._calls.get(call_id or "")
        arguments = await asyncio.shield(handed.verdict) if handed else None
        answer = (
            {"permissionDecision": "deny"}
            if arguments is None
            else {"permissionDecision": "allow", "updatedInput": arguments}
        )
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **answer}}

    async def _list_tools(self, *_: Any) -> mcp.types.ListToolsResult:
        """Their arguments are validated by the gate, so the SDK is given no schema to reject them by."""
        tools = [mcp.types.Tool(name=name, input_schema={"type": "object"}) for name in self.sdk_names]
        return mcp.types.ListToolsResult(tools=tools)

    async def _call_tool(self, _: Any, request: mcp.types.CallToolRequestParams) -> mcp.types.CallToolResult:
        handed = self._calls[str(dict(request.meta or {})["claudecode/toolUseId"])]
        return mcp.types.CallToolResult(content=[mcp.types.TextContent(type="text", text=handed.own_result)])
