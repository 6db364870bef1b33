"""Puts a streamed response together, as plain dicts.

The SDK's own accumulator drops what its stable types lack, such as `usage.iterations`, which is billed.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any


class StreamedMessage:
    def __init__(self, on_text: Callable[[str], None] | None) -> None:
        self.message: dict[str, Any] = {}
        self.is_complete = False
        """A stream can end early and raise nothing."""
        self._on_text = on_text
        self._has_broken_json = False
        self._tool_json: defaultdict[int, list[str]] = defaultdict(list)

    def feed(self, event: dict[str, Any]) -> None:
        match event["type"]:
            case "message_start":
                self.message = event["message"] | {"content": event["message"].get("content") or []}
            case "content_block_start":
                self.message["content"].append(event["content_block"])
            case "content_block_delta":
                self._extend(event["index"], event["delta"])
            case "content_block_stop":
                self._finish(event["index"])
            case "message_delta":
                self.message |= event["delta"]
                # The counts are cumulative.
                self.message["usage"] |= {name: count for name, count in event["usage"].items() if count is not None}
            case "message_stop":
                # A cut-off explains broken JSON. Under `tool_use`, the tool would run with no arguments.
                self.is_complete = not (self._has_broken_json and self.message.get("stop_reason") == "tool_use")

    def _finish(self, index: int) -> None:
        if text := "".join(self._tool_json[index]):
            try:
                self.message["content"][index]["input"] = json.loads(text)
            except ValueError:
                self._has_broken_json = True

    def _extend(self, index: int, delta: dict[str, Any]) -> None:
        block = self.message["content"][index]
        match delta.pop("type"):
            case "input_json_delta":
                self._tool_json[index].append(delta["partial_json"])
            case "citations_delta":
                block["citations"] = [*(block.get("citations") or []), delta["citation"]]
            case "signature_delta":
                block["signature"] = delta["signature"]
            case kind:
                for name, more in delta.items():
                    block[name] = (block.get(name) or "") + more if isinstance(more, str) else more
                if kind == "text_delta" and self._on_text:
                    self._on_text(delta["text"])
