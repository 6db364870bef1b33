"""A seeded sample of runs, drawn in one pass."""

import heapq

from tierroute.steps.values.json_data import digest


class RunSample:
    """Keeps the `size` ids whose hashes with the seed are highest.

    So the order of the runs does not matter, a larger sample holds a smaller one, and new runs displace few.
    """

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._seed = size, seed
        self._kept: list[tuple[str, str]] = []

    def offer(self, run_id: str) -> None:
        push = heapq.heappush if len(self._kept) < self._size else heapq.heappushpop
        push(self._kept, (digest(self._seed, run_id), run_id))

    @property
    def run_ids(self) -> list[str]:
        """In the order of the draw, so that any start of it is a fair sample too."""
        return [run_id for _, run_id in sorted(self._kept, reverse=True)]
