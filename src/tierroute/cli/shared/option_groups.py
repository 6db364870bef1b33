"""Gives a command several flags at once."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def add_options(command: F, options: Sequence[Callable[[F], F]]) -> F:
    """Its help lists them in this order."""
    for option in reversed(options):
        command = option(command)
    return command
