"""The order of what happens in a run, as if agents that work side by side had worked one after another.

The journal's order depends on which reply came first. What later prompts and results are built from must not.
"""

from bisect import bisect_left, bisect_right
from typing import TypeVar

T = TypeVar("T")

Place = tuple[int, ...]
"""An agent's place has two numbers for each group that it is in: the group's journal position, and its index there.

The router's own place is empty. An entry's is its agent's, followed by its own position.
"""


def are_side_by_side(one: Place, other: Place) -> bool:
    """Of two agents: whether their places part at an index within one group."""
    return next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), 0) % 2 == 1


class BranchOrder(list[T]):
    """A list that is sorted by the places of its items. It is changed only through `add`."""

    __slots__ = ("_places",)  # Every open run has several, and a dict for each would add up.

    def __init__(self) -> None:
        self._places: list[Place] = []

    def add(self, place: Place, item: T) -> bool:
        """Whether it went to the end."""
        index = bisect_right(self._places, place)
        self._places.insert(index, place)
        self.insert(index, item)
        return index == len(self) - 1

    def seen_from(self, agent: Place) -> "BranchOrder[T]":
        """A copy without what came from the agents beside this one."""
        cuts: list[Place] = []
        for depth in range(0, len(agent), 2):
            *outer, group, index = agent[: depth + 2]
            cuts += [(*outer, group, 0), (*outer, group, index), (*outer, group, index + 1), (*outer, group + 1)]
        bounds = [0, *sorted(bisect_left(self._places, cut) for cut in cuts), len(self)]
        seen: BranchOrder[T] = BranchOrder()
        for start, end in zip(bounds[::2], bounds[1::2], strict=True):
            seen += self[start:end]
            seen._places += self._places[start:end]
        return seen
