"""The facts of a run, each with its source. They are read from the journal, so no compaction can touch them."""

from typing import Any

from tierroute.schemas.chats import PastFacts
from tierroute.schemas.journal import StepFinished, ToolFinished
from tierroute.schemas.messages import Block
from tierroute.schemas.results import Fact
from tierroute.steps.conversation.tags import note
from tierroute.steps.values.json_data import byte_size, digest, to_json

_MAX_ARGUMENT_BYTES = 64
"""An id says what a fact is about. A longer argument is a model's prose, and has no place among confirmed facts."""
_MAX_REPEATED_FACTS = 12
"""A conversation that has seen the block is sent all of it again while it is this short, and then only changes."""
_MAX_CARRIED_FACTS = 50
"""No compaction shortens the block, so a long chat hands on only its latest lines."""
_ONLY_CHANGES = "new or changed; the earlier facts still hold"
_HEADINGS = {"confirmed": "confirmed by the tool", "given": "given by the", "claimed": "unverified claim from the step"}


class Facts:
    """The facts of one run, by source.

    A lookup replaces the facts of the same lookup before it. Nothing else replaces anything.
    """

    def __init__(self, given: dict[str, Any], past: PastFacts | None = None) -> None:
        self.confirmed: dict[str, Any] = {}
        """The latest value that a tool gave for each name."""
        self._given = given
        self._facts: dict[str, tuple[int, Fact]] = {}
        self._lookups: dict[str, str] = {}
        """For each fingerprint of a lookup, the key of its fact."""
        if past:
            self.confirmed, self._lookups = dict(past.confirmed), dict(past.lookups)
            self._facts = {key: (0, fact) for key, fact in past.lines.items()}
            self._given = (past.lines["caller"].values if "caller" in past.lines else {}) | given
        self._add("caller", 0, Fact(status="given", source="caller", values=self._given))

    @property
    def values(self) -> dict[str, Any]:
        """What can be relied on, by name. That leaves out claims."""
        return self._given | self.confirmed

    @property
    def block(self) -> list[Fact]:
        return [fact.model_copy(deep=True) for _, fact in self._facts.values()]

    def confirm(self, done: ToolFinished, *, by_write: bool) -> None:
        if not done.facts:
            return
        call = done.call
        about = {name: value for name, value in call.arguments.items() if byte_size(value) <= _MAX_ARGUMENT_BYTES}
        fact = Fact(status="confirmed", source=call.name, arguments=about, values=done.facts)
        self._add(f"write {done.position} at {done.at}" if by_write else self._lookup_key(done), done.position, fact)
        self.confirmed |= done.facts

    def claim(self, done: StepFinished) -> None:
        if done.claims:
            _, earlier = self._facts.get(key := f"step {done.step}", (0, None))
            values = (earlier.values if earlier else {}) | done.claims
            self._add(key, done.position, Fact(status="claimed", source=done.step, values=values))

    def carried_over(self, *, with_claims: bool) -> PastFacts:
        """For the next turn of a chat."""
        keys = [key for key, (_, fact) in self._facts.items() if with_claims or fact.status != "claimed"]
        lines = {key: self._facts[key][1] for key in keys if key == "caller" or key in keys[-_MAX_CARRIED_FACTS:]}
        lookups = {fingerprint: key for fingerprint, key in self._lookups.items() if key in lines}
        return PastFacts(lines=lines, confirmed=dict(self.confirmed), lookups=lookups)

    def notes(self, *, since: int = -1) -> list[Block]:
        """The block, for a conversation that knows the facts up to this position. Nothing, if none has changed."""
        changed = [fact for position, fact in self._facts.values() if position > since]
        if not changed:
            return []
        if len(changed) == len(self._facts) or len(self._facts) <= _MAX_REPEATED_FACTS:
            return [note("facts", "\n".join(_line(fact) for _, fact in self._facts.values()))]
        return [note("facts", "\n".join([_ONLY_CHANGES, *map(_line, changed)]))]

    def _lookup_key(self, done: ToolFinished) -> str:
        fingerprints = [digest(done.call.name, done.call.arguments), *done.fingerprints]
        key = next((self._lookups[each] for each in fingerprints if each in self._lookups), fingerprints[0])
        self._lookups |= dict.fromkeys(fingerprints, key)
        return key

    def _add(self, key: str, position: int, fact: Fact) -> None:
        _, earlier = self._facts.get(key, (0, None))
        if fact.values and fact != earlier:
            self._facts.pop(key, None)  # The newest comes last.
            self._facts[key] = (position, fact)


def is_whole(block: Block) -> bool:
    """Whether a note of facts has all of them."""
    return not block["text"].partition("\n")[2].startswith(_ONLY_CHANGES)


def _line(fact: Fact) -> str:
    about = f" for {to_json(fact.arguments)}" if fact.arguments else ""
    line = f"{_HEADINGS[fact.status]} {fact.source}{about}: {to_json(fact.values)}"
    return " ".join(line.splitlines())  # JSON lets some line breaks through, and a value must not start a line.
