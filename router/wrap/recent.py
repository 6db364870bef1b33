"""A small memory of what went through a client, which a later request may refer to."""

from collections import OrderedDict
from collections.abc import Hashable

_MOST_KEPT = 10_000


class Recent:
    """The latest numbers by key, for any number of threads. It keeps only a key's hash, since keys can be long."""

    def __init__(self) -> None:
        self._numbers: OrderedDict[int, int] = OrderedDict()

    def get(self, key: Hashable) -> int | None:
        return self._numbers.get(hash(key))

    def note(self, key: Hashable, number: int) -> None:
        self._numbers[hash(key)] = number
        if len(self._numbers) > _MOST_KEPT:
            self._numbers.popitem(last=False)
