"""The flags with which a command goes through the Message Batches API, and what it says while it waits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import click

from tierroute.cli.shared.option_groups import add_options
from tierroute.cli.shared.terminal import say, say_aside, say_json
from tierroute.router.waves.job import CANCEL_POLL_SECONDS, POLL_SECONDS
from tierroute.schemas.errors import InputError
from tierroute.schemas.runs import BatchProgress

F = TypeVar("F", bound=Callable[..., Any])

WAITING = 3


def batch_api_options(what_it_does: str) -> Callable[[F], F]:
    options = [
        click.option("--batch-api", is_flag=True, help=what_it_does),
        click.option(
            "--poll-seconds",
            type=click.FloatRange(0, math.inf, min_open=True, max_open=True),
            metavar="N",
            help=f"With --batch-api: how often to ask whether a wave has ended.  [default: {POLL_SECONDS}]",
        ),
        click.option("--no-wait", is_flag=True, help="With --batch-api: exit with 3 in place of waiting."),
        click.option("--cancel", is_flag=True, help="With --batch-api: cancel what this command has sent."),
    ]

    def decorate(command: F) -> F:
        return add_options(command, options)

    return decorate


class LeftWaiting(Exception):
    """Ends a command that was told not to wait."""

    def __init__(self, progress: BatchProgress) -> None:
        self.progress = progress


@dataclass(frozen=True)
class BatchFlags:
    """The flags that go with --batch-api."""

    poll_seconds: float | None
    no_wait: bool
    cancel: bool

    @classmethod
    def taken_from(cls, flags: dict[str, Any]) -> Self | None:
        """Removes them from `flags`. `None` without --batch-api."""
        given = {name: flags.pop(name) for name in ("poll_seconds", "no_wait", "cancel")}
        if given["no_wait"] and given["cancel"]:
            raise InputError("give --no-wait or --cancel, not both")
        if flags.pop("batch_api"):
            return cls(**given)
        if name := next((name for name, value in given.items() if value), None):
            raise InputError(f"--{name.replace('_', '-')} needs --batch-api")
        return None

    @property
    def cancel_poll_seconds(self) -> float:
        return self.poll_seconds or CANCEL_POLL_SECONDS

    def options(self, unit: str) -> dict[str, Any]:
        """For `map` or `compare`. A line is printed when something has changed, so that a night's log stays short."""
        last = None

        def on_progress(progress: BatchProgress) -> None:
            nonlocal last
            if progress.finished == progress.items and not progress.requests:
                return
            if progress != last:
                say_aside(_described(last := progress, unit))
            if self.no_wait:
                raise LeftWaiting(progress)

        return {"batch_api": True, "poll_seconds": self.poll_seconds or POLL_SECONDS, "on_progress": on_progress}


def report_waiting(progress: BatchProgress, as_json: bool, **more: Any) -> None:
    if as_json:
        say_json({"waiting": True, **progress.model_dump(exclude={"batch_id"}), **more})
    else:
        say("Not finished yet. The same command collects the results, and goes on.")


def report_cancelled(left: BatchProgress, as_json: bool, **more: Any) -> None:
    if as_json:
        say_json({"cancelled": True, "requests": left.requests, "in_doubt": left.in_doubt, **more})
        return
    uncollected = f" {left.requests:,} requests have yet to be collected." if left.requests else ""
    doubt = " A message batch whose answer was lost is not cancelled, as it may be another's." if left.in_doubt else ""
    say(f"Cancelled.{uncollected}{doubt} Without --cancel, the same command goes on from here.")


def _described(progress: BatchProgress, unit: str) -> str:
    done = f"{progress.finished:,} of {progress.items:,} {unit} are finished. " if progress.items else ""
    if not progress.requests:
        return f"{done}Waiting for room in a quota, or in the API's queue."
    where = [*progress.message_batches, *["a batch whose answer was lost"] * progress.in_doubt]
    return f"{done}Waiting for {progress.requests:,} requests in {', '.join(where)}."
