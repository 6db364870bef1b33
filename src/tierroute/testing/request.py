"""A request as a script or a test sees it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tierroute.steps.kinds.managed_agent import ANSWER_TOOL
from tierroute.testing.wire.blocks import Json, as_blocks, text_of


class ReceivedToolResult(NamedTuple):
    """A tool's result in a request, with the call that it answers."""

    name: str
    input: Json
    text: str
    is_error: bool


@dataclass(frozen=True)
class Request:
    """One request that reached the simulator. `body` is its JSON; the rest are views of that."""

    body: Json

    @property
    def model(self) -> str:
        return str(self.body.get("model", ""))

    @property
    def max_tokens(self) -> int:
        """Zero for a request to count tokens, which has no limit to give."""
        return int(self.body.get("max_tokens", 0))

    @property
    def stream(self) -> bool:
        return bool(self.body.get("stream"))

    @property
    def system(self) -> str:
        """The text of the system prompt, then of any system messages, joined by newlines."""
        return text_of([*as_blocks(self.body.get("system")), *self._blocks("system")])

    @property
    def messages(self) -> list[Json]:
        return list(self.body.get("messages", ()))

    @property
    def tools(self) -> list[str]:
        """The names of the tools on offer."""
        return [tool["name"] for tool in self.body.get("tools", ()) if "name" in tool]

    @property
    def schema(self) -> Json | None:
        """The JSON schema that the answer must fit. A `ManagedAgent` gives it as that of a tool."""
        output_format = self.body.get("output_config", {}).get("format") or {}
        of_tool = (tool.get("input_schema") for tool in self.body.get("tools", ()) if tool.get("name") == ANSWER_TOOL)
        return output_format.get("schema") or next(of_tool, None)

    @property
    def text(self) -> str:
        """The text blocks of all user messages, joined by newlines."""
        return text_of(list(self._blocks("user")))

    @property
    def tool_results(self) -> list[ReceivedToolResult]:
        """Each tool result so far, in order, with the call that it answers."""
        calls = {block["id"]: block for block in self._blocks("assistant") if block["type"] == "tool_use"}
        return [
            ReceivedToolResult(call["name"], call["input"], text_of(as_blocks(block.get("content"))), is_failure(block))
            for block in self._blocks("user")
            if block["type"] == "tool_result" and (call := calls.get(block["tool_use_id"]))
        ]

    def _blocks(self, role: str) -> Iterator[Json]:
        for message in self.messages:
            if message["role"] == role:
                yield from as_blocks(message["content"])


def is_failure(tool_result: Json) -> bool:
    return bool(tool_result.get("is_error")) or tool_result.get("status") == "failed"
