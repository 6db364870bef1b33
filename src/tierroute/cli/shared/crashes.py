"""Tells the user when their own code raises. A run survives that, so it would otherwise pass for a model's mistake."""

import logging
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from tierroute.cli.shared.terminal import say_aside


@contextmanager
def crashes_shown() -> Iterator[None]:
    logger, handler = logging.getLogger("tierroute"), _OncePerPlace(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _OncePerPlace(logging.Handler):
    """A log handler that reports an exception once for each place that raises it.

    One slip would otherwise be told for every row of a batch.
    """

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._told: set[tuple[type, str]] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (error := record.exc_info[1]) and error.__traceback__:  # Or nothing raised it.
            place = _place(error)
            if (type(error), place) not in self._told:
                self._told.add((type(error), place))
                # Not its message, which could hold what a hook is there to hide.
                say_aside(f"Warning: {record.getMessage()}: {type(error).__name__} at {place}")


def _place(error: BaseException) -> str:
    """The last line of the user's that it came through, or else the line that raised it."""
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    frames = [*traceback.walk_tb(error.__traceback__)]
    theirs = [
        (frame, line)
        for frame, line in frames
        if not frame.f_code.co_filename.startswith((*libraries, "<"))
        and not frame.f_globals.get("__name__", "").startswith("tierroute.")
    ]
    frame, line = (theirs or frames)[-1]
    return f"{frame.f_code.co_filename}:{line}"
