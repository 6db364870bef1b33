"""Runs several agents of one run at once, and decides how the group ends if not all of them finish."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from tierroute.router.run.stop_signal import Stopped, StopSignal
from tierroute.router.threads import uninterrupted
from tierroute.steps.outcomes import Pause, StepFailed, is_doubt, joined_pause


class Seat(NamedTuple):
    """One agent's part in a group: the group's journal position with its own index, and the signal that stops it."""

    place: tuple[int, int]
    signal: StopSignal


async def side_by_side(
    jobs: Sequence[Callable[[], Awaitable[object]]], concurrency: int, signal: StopSignal
) -> list[Exception | None]:
    """What each job raised. Anything but a pause sets the signal. No job outlives this, even if it is cancelled."""
    raised: list[Exception | None] = [None] * len(jobs)
    waiting = iter(enumerate(jobs))

    async def work() -> None:
        for index, job in waiting:
            try:
                await job()
            except Exception as why:
                raised[index] = why
                if not isinstance(why, Pause):
                    signal.set()

    workers = [asyncio.create_task(work()) for _ in range(min(concurrency, len(jobs)))]
    try:
        await asyncio.gather(*workers)
    finally:
        # A cancelled `gather` has cancelled them all, and a second time would cut their cleaning up short.
        if unfinished := [each for each in workers if each.cancelling() or each.cancel()]:
            await uninterrupted(asyncio.wait(unfinished))
    return raised


def gravest(raised: Sequence[Exception]) -> Exception:
    """What the group ends with. Among equals it is the first agent's, and a pause holds all that they wait for."""
    if not isinstance(worst := min(raised, key=_rank), Pause):
        return worst
    return joined_pause(raised)


def _rank(why: Exception) -> int:
    """A write in doubt goes to a person whatever else happened. No retry is offered if another failure is final."""
    match why:
        case Pause():
            return 0 if is_doubt(why) else 6
        case Stopped():
            return 5
        case StepFailed():
            return 2 if why.bars_models else 4 if why.retryable else 3
    return 1
