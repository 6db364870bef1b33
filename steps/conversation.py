"""One step's conversation with its model, and a bound on its size in tokens.

It only ever grows. Thinking blocks are signed against everything before them, so any edit would be answered with 400.
"""

from typing import Any

from tierroute.schemas.journal import CallAnswered
from tierroute.schemas.messages import Block
from tierroute.steps.metering import HIDDEN_TOKENS
from tierroute.steps.plain import byte_size
from tierroute.steps.stop import STOP_TABLE, Verb

CACHE_MARKER = {"cache_control": {"type": "ephemeral"}}


class Conversation:
    def __init__(self, settings: dict[str, Any], history: list[Block]) -> None:
        self.settings = settings
        self.messages: list[Block] = []
        self.has_open_turn = False
        """Whether the last turn still waits for tool results, or to be resumed."""
        self.has_unmeasured_media = False
        self._container: str | None = None
        self._tokens = byte_size(settings)
        for message in history:
            self.add(message["role"], message["content"])

    @property
    def input_bound(self) -> int:
        """The last prompt as the API measured it, plus a token for each byte that was added since."""
        return self._tokens + HIDDEN_TOKENS

    @property
    def has_server_tools(self) -> bool:
        return any("type" in tool for tool in self.settings.get("tools", ()))

    def add(self, role: str, content: list[Block]) -> None:
        self.messages.append({"role": role, "content": content})
        self._tokens += byte_size(self.messages[-1])
        self.has_unmeasured_media |= _holds_media(content)
        self.has_open_turn = False

    def measure(self, reply: CallAnswered) -> None:
        self._container = reply.container or self._container
        if reply.usage.prompt_tokens:
            self._tokens = reply.usage.prompt_tokens
            self.has_unmeasured_media = False

    def keep(self, reply: CallAnswered) -> None:
        """Add the model's turn as it came, but for empty text blocks, which the API sends and will not take back."""
        content = [block for block in reply.content if block["type"] != "text" or block["text"]]
        self.messages.append({"role": "assistant", "content": content})
        self._tokens += reply.usage.output_tokens  # Hidden thinking is billed again as input, so bytes would miss it.
        self.has_open_turn = STOP_TABLE[reply.stop_reason] is not Verb.FINISH

    def prompt(self) -> dict[str, Any]:
        """The request as `count_tokens` takes it."""
        return {**self.settings, "messages": self.messages}

    def request(self, max_tokens: int, *, cache_tail: bool) -> dict[str, Any]:
        """`cache_tail` pays to write the conversation to the cache, so that the next turn can read it."""
        request = {**self.prompt(), "max_tokens": max_tokens}
        if cache_tail and self.messages[-1]["role"] == "user":
            *blocks, last = self.messages[-1]["content"]
            request["messages"] = [*self.messages[:-1], {"role": "user", "content": [*blocks, last | CACHE_MARKER]}]
        if self._container:
            request["container"] = self._container
        return request


def _holds_media(blocks: list[Block]) -> bool:
    """Images and documents cost tokens that have nothing to do with their size in bytes."""
    return any(
        block.get("type") in ("image", "document")
        or (isinstance(block.get("content"), list) and _holds_media(block["content"]))
        for block in blocks
    )
