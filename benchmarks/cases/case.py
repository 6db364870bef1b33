"""One labelled message, which may be the last of a conversation."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tierroute.schemas.errors import InputError
from tierroute.schemas.messages import Message
from tierroute.steps.outputs.output_type import WHOLE
from tierroute.steps.values.conversion import to_data_with_gaps
from tierroute.steps.values.json_data import digest


@dataclass(frozen=True, slots=True)
class Case:
    """A message, and what a design should make of it. The labels never reach a design.

    Attributes:
        expected: The right value of each field to score, by its dotted path. An output with no fields is `output`.
        replies: The answers to the design's questions, in order.
        group: Cases of one group, such as a thread or a customer, count as one piece of evidence.
        must_pass: A gate fails if a design gets it wrong.
        message: What to send in place of `text`, such as the path of an email with its attachments.
        earlier: The user's messages before this one. A design answers each in turn, and only its last answer is scored.
        history: Or else the turns before this one as they were recorded, each with `role` and `content`. None is run.
        labelled_by: Who gave the labels. If it is `model`, reports say that they measure agreement, not accuracy.
        source: Where it was read, such as a file and a line, for an error to name.
        file_name: The name of that file or folder, without its path, for a report to name.
    """

    id: str
    text: str
    expected: Mapping[str, Any] = field(default_factory=dict)
    replies: Sequence[str] = ()
    group: str | None = None
    must_pass: bool = False
    message: Message | None = None
    earlier: Sequence[Message] = field(default=(), kw_only=True)
    history: Sequence[Mapping[str, Any]] = field(default=(), kw_only=True)
    labelled_by: str | None = field(default=None, kw_only=True)
    source: str = field(default="", compare=False, repr=False, kw_only=True)
    file_name: str = field(default="", compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.expected, Mapping):
            example = f"{{'FIELD': {self.expected!r:.40}}}"
            raise InputError(f"case {self.id}: expected goes by field, as in {example}; a bare output's is {WHOLE!r}")
        if isinstance(self.replies, str):
            raise InputError(f"case {self.id}: give replies as a list, even of one")
        if not isinstance(self.earlier, list | tuple):
            raise InputError(f"case {self.id}: give earlier as a list of the user's messages, even of one")
        if any(isinstance(message, Mapping) and "role" in message for message in self.earlier):
            raise InputError(f"case {self.id}: earlier takes the user's messages alone; give turns as history")
        if not isinstance(self.history, list | tuple) or not all(map(_is_turn, self.history)):
            raise InputError(f"case {self.id}: history is a list of turns, with a role (user or assistant) and content")
        if self.earlier and self.history:
            raise InputError(f"case {self.id}: give earlier, which is run, or history, which is fixed, but not both")

    @property
    def digest(self) -> str:
        """Stands for all that a design is sent."""
        last = digest(self.text, list(self.replies), _contents(self.message))
        if not (self.earlier or self.history):
            return last
        return digest(last, bool(self.earlier), [[role, _parts(said)] for role, said in _turns_before(self)])


def said_before(case: Case) -> list[tuple[str, str]]:
    """The role and the text of each turn before the last message. An attachment is only named."""
    return [(role, _text_of(said)) for role, said in _turns_before(case)]


def sent_in_place(case: Case) -> str:
    """The text of its `message`, if it has one that says anything else. An attachment is only named."""
    text = _text_of(case.message) if case.message else ""
    return "" if text.split() == case.text.split() else text


def _turns_before(case: Case) -> list[tuple[str, Any]]:
    return [*(("user", said) for said in case.earlier), *((turn["role"], turn["content"]) for turn in case.history)]


def _is_turn(turn: object) -> bool:
    return isinstance(turn, Mapping) and turn.get("role") in ("user", "assistant") and "content" in turn


def _parts(said: Any) -> list[Any]:
    return [_contents(part) for part in (said if isinstance(said, list | tuple) else [said])]


def _text_of(said: Any) -> str:
    if isinstance(said, list | tuple):
        return "\n".join(map(_text_of, said))
    if isinstance(said, Path):
        return f"[{said.name}]"
    block = said if isinstance(said, str) else to_data_with_gaps(said)
    return str(block.get("text", f"[{block.get('type')}]") if isinstance(block, dict) else block)


def _contents(message: Any) -> Any:
    if isinstance(message, Path) and message.is_file():
        return hashlib.sha256(message.read_bytes()).hexdigest()
    return to_data_with_gaps(message)
