"""The entries that an agent's facts come from. They are folded in the branches' order, whichever came first."""

from collections.abc import Callable

from tierroute.schemas.journal import StepFinished, ToolFinished
from tierroute.steps.conversation.facts import Facts
from tierroute.steps.values.branch_order import BranchOrder, Place


class FactLog:
    """`initial` makes the facts that the run began with."""

    def __init__(self, initial: Callable[[], Facts]) -> None:
        self._initial = initial
        self._sources: BranchOrder[tuple[StepFinished | ToolFinished, bool]] = BranchOrder()
        self._facts: Facts | None = None
        self._folded = 0

    @property
    def facts(self) -> Facts:
        if self._facts is None:
            self._facts, self._folded = self._initial(), 0
        for entry, by_write in self._sources[self._folded :]:
            if isinstance(entry, StepFinished):
                self._facts.claim(entry)
            else:
                self._facts.confirm(entry, by_write=by_write)
        self._folded = len(self._sources)
        return self._facts

    def add(self, place: Place, entry: StepFinished | ToolFinished, *, by_write: bool = False) -> None:
        if not self._sources.add(place, (entry, by_write)):
            self._facts = None

    def seen_from(self, agent: Place) -> "FactLog":
        """A copy without what the agents beside this one have found."""
        seen = FactLog(self._initial)
        seen._sources = self._sources.seen_from(agent)
        return seen
