"""The names by which results tell of a step within a branch, such as `extract[3]/read`."""

import re

_INDEX = re.compile(r"\[\d+\]")


def without_items(label: str) -> str:
    """The name that the step has for all items, such as `extract/read`."""
    return _INDEX.sub("", label) if "[" in label else label
