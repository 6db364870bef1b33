"""What a chat's turn is handed of the turns before it, and what a caller reads of them."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from tierroute.schemas.messages import Block
from tierroute.schemas.results import Fact, Value
from tierroute.schemas.runs import RunSubtype


class ChatMessage(Value):
    """One thing that the user or the workflow said in a chat.

    Attributes:
        text: Without attachments. For an answer that is not text, it is its JSON.
        output: The value of an answer. It is `None` for the user's messages and for an `Ask` step's questions.
        subtype: Where the turn that it belongs to stands. A turn that failed or waits for approval has no answer.
    """

    role: Literal["user", "assistant"]
    text: str
    output: Any = None
    run_id: str
    subtype: RunSubtype
    at: datetime


@dataclass(kw_only=True)
class PastTurn:
    """One earlier turn, as messages that are ready to send.

    Attributes:
        messages: As any step can read it, with its tool calls as text.
        own: As the conversations that had tools held it, thinking included, by the digest of their settings.
        came_to_nothing: It failed, with no answer and no write.
    """

    messages: list[Block]
    own: dict[str, list[Block]] = field(default_factory=dict)
    came_to_nothing: bool = False


@dataclass(kw_only=True)
class PastFacts:
    """The facts that a turn ended with."""

    lines: dict[str, Fact] = field(default_factory=dict)
    confirmed: dict[str, Any] = field(default_factory=dict)
    lookups: dict[str, str] = field(default_factory=dict)


@dataclass(kw_only=True)
class ChatHistory:
    """All that a turn knows of its chat. It is in the turn's own header, so that a resume needs no other run.

    Attributes:
        max_tokens: The size beyond which the turn begins by compacting this.
        is_too_long: Whether the turn before ran out of room, so that this is compacted whatever its size.
        unknown_writes: By the key of each write that has no outcome yet, the run that began it.
    """

    max_tokens: int
    summary: str | None = None
    turns: list[PastTurn] = field(default_factory=list)
    facts: PastFacts = field(default_factory=PastFacts)
    is_too_long: bool = False
    unknown_writes: dict[str, str] = field(default_factory=dict)
