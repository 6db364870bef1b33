"""Finds the answer that most votes gave. It goes by the answers alone, and never by the order in which they came."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from tierroute.steps.values.json_data import as_number, to_json
from tierroute.steps.values.shapes import Schema, Shape

AGREEMENT = "agreement"
"""What edges and references call the share of a step's votes that gave its output."""
_SELF_RATING = "confidence"
"""A field of this name says what the model thinks of its answer, and is no part of that answer."""
_MAX_DEPTH = 6  # A type can contain itself.

_Reading = Callable[[Any, Shape], Hashable | None]
"""What is compared of a value that has no parts. `None` leaves it out."""


def majority(answers: Sequence[Any], shape: Shape) -> tuple[int, int]:
    """The index of the winner among answers that are JSON data, and how many of them agree with it, itself included.

    Choices are counted first, so that votes which differ only in an amount do not split and lose to a rarer choice.
    """
    choices = [_compared(answer, shape, _choice) for answer in answers]
    reading = _exact_value if _has_more_than_text(shape, _MAX_DEPTH) else _any_value
    wholes = [_compared(answer, shape, reading) for answer in answers]
    by_choice, by_whole = Counter(choices), Counter(wholes)
    texts = [list(_texts(answer)) for answer in answers]
    by_text = Counter(text for each in texts for text in each)

    def rank(index: int) -> tuple[int, int, int, str]:
        seconded = sum(by_text[text] - 1 for text in texts[index])
        return -by_choice[choices[index]], -by_whole[wholes[index]], -seconded, to_json(answers[index])

    winner = min(range(len(answers)), key=rank)
    return winner, by_whole[wholes[winner]]


def _texts(data: Any, path: tuple[Hashable, ...] = ()) -> Iterator[Hashable]:
    """Each with its place. Free text decides no agreement, but a name that most votes read must not lose to a slip."""
    if isinstance(data, str):
        yield path, _plain(data)
    elif isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _texts(value, (*path, key))


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _compared(data: Any, shape: Shape, reading: _Reading) -> Hashable | None:
    """Equal for two answers that agree."""
    parts: list[tuple[Hashable, Hashable | None]]
    if isinstance(data, dict):
        names = (name for name in data if _counts(name, shape))
        parts = [(name, _compared(data[name], shape.field(name), reading)) for name in names]
    elif isinstance(data, list):
        is_set = all(form.get("uniqueItems") for form in shape.forms if form.get("type") == "array")
        parts = [(is_set or at, _compared(item, shape.item(at), reading)) for at, item in enumerate(data)]
    else:
        return reading(data, shape)
    return frozenset(part for part in parts if part[1] is not None) or None


def _counts(name: str, shape: Shape) -> bool:
    return name != _SELF_RATING or shape.fields in ([], [name])


def _choice(value: Any, shape: Shape) -> Hashable | None:
    return to_json(value) if shape.is_enumerable else None


def _exact_value(value: Any, shape: Shape) -> Hashable | None:
    is_free_text = isinstance(value, str) and value not in shape.listed and any(map(_takes_any_text, shape.forms))
    if is_free_text:
        return None
    # Money is stored as text, and 5.00 is 5.
    number = as_number(value) if shape.admits(0) else None
    return to_json(value) if number is None else number


def _any_value(value: Any, shape: Shape) -> Hashable | None:
    """For an output that has only text. To leave that out would make any two answers agree."""
    return _plain(value) if isinstance(value, str) else to_json(value)


def _takes_any_text(form: Schema) -> bool:
    return form.get("type", "string") == "string" and not form.keys() & {"enum", "const", "pattern", "format"}


def _has_more_than_text(shape: Shape, depth: int) -> bool:
    leaves = (form for form in shape.forms if form.get("type") not in ("object", "array", "null"))
    if not all(map(_takes_any_text, leaves)):
        return True
    within = [*(shape.field(name) for name in shape.fields if _counts(name, shape)), *shape.contents]
    return depth > 0 and any(_has_more_than_text(each, depth - 1) for each in within if each)
