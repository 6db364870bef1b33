"""Tries a request again after a passing fault."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from itertools import count
from typing import TypeVar

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.meter.retries.throttle import Throttle
from tierroute.steps.outcomes import StepFailed, WindowFull

T = TypeVar("T")


def _doubling_wait(tries: int) -> float:
    """From half a second up to 8, with jitter."""
    return 2.0 ** min(tries - 2, 3) + random.uniform(0, 0.25)


BACKOFF = _doubling_wait


async def with_retries(
    attempt: Callable[[], Awaitable[T]], throttle: Throttle, retries: int, seconds_left: Callable[[], float]
) -> T:
    """A plain loop, since a retry library's bookkeeping would be paid for on every call that never fails."""
    for tries in count(1):
        try:
            return await _in_turn(attempt, throttle, tries, seconds_left)
        except ApiFailure as failure:
            if not failure.retryable or tries > retries or (wait := _wait(failure, tries)) >= seconds_left():
                raise
        await asyncio.sleep(wait)
    raise AssertionError("count() has no end")


def given_up(failure: ApiFailure, seconds_left: float) -> StepFailed:
    if failure.window_is_full:
        return WindowFull(str(failure))
    is_late = failure.retry_after and failure.retry_after >= seconds_left
    why = f"; it asks for a wait of {failure.retry_after:.0f} seconds, past the deadline" if is_late else ""
    return StepFailed("error_api", f"{failure}{why}", cause=failure.cause, retryable=failure.retryable)


async def _in_turn(
    attempt: Callable[[], Awaitable[T]], throttle: Throttle, tries: int, seconds_left: Callable[[], float]
) -> T:
    """The place comes before the reservation, so that a call in the throttle's queue holds no money."""
    ticket, answered = await throttle.enter(seconds_left), False
    try:
        result, answered = await attempt(), True
    except ApiFailure as failure:
        if failure.status == HTTPStatus.TOO_MANY_REQUESTS and failure.retryable:
            throttle.slow_down(ticket, _wait(failure, tries))
        raise
    finally:
        throttle.leave(answered=answered)
    return result


def _wait(failure: ApiFailure, tries: int) -> float:
    return BACKOFF(tries) if failure.retry_after is None else failure.retry_after
