"""What in a prompt costs tokens that its size in bytes does not bound: images and documents."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tierroute.schemas.messages import Block
from tierroute.steps.values.json_data import byte_size

MOST_IMAGE_TOKENS = 4784
"""The API scales a larger image down to this, from any source. Models before 4.7 stop at 1,568."""


class Media(NamedTuple):
    """The images and documents of some content."""

    blocks: int = 0
    extra_tokens: int = 0
    """The most that they cost beyond a token for each byte of the content, less `image_bytes`."""
    image_bytes: int = 0
    is_unbounded: bool = False
    """A PDF's pages and text are compressed, and a document that is given by its URL or file id has no size here."""
    hidden: str | None = None
    """What makes it unbounded, for a request that can hold more such things than documents."""

    def including(self, content: list[Block]) -> "Media":
        blocks, extra_tokens, image_bytes, is_unbounded, hidden = self
        for block in objects_in(content):
            if block.get("type") not in ("image", "document") or not isinstance(source := block.get("source"), dict):
                continue
            blocks += 1
            if block["type"] == "image":
                extra_tokens += MOST_IMAGE_TOKENS
                image_bytes += len(data) if isinstance(data := source.get("data"), str) else 0
            elif source.get("type") not in ("text", "content"):
                is_unbounded = True
            elif block.get("citations"):  # The API marks each sentence, so that it can be cited.
                extra_tokens += byte_size(source)
        return Media(blocks, extra_tokens, image_bytes, is_unbounded, hidden)


def objects_in(content: list[Block]) -> Iterator[Block]:
    """At any depth, since each kind of result nests its blocks in its own way. A tool's input is only text."""
    waiting: list[Any] = [content]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            yield value
            waiting += (inner for name, inner in value.items() if name != "input")
        elif isinstance(value, list):
            waiting += value
