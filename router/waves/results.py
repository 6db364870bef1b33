"""A job as the generators that `map` and `amap` give. Items are read, and progress is told, on the caller's thread."""

import inspect
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from contextlib import aclosing, closing
from itertools import islice
from typing import Any

from tierroute.router.bulk import Item, in_async
from tierroute.router.run.events import in_sync
from tierroute.router.waves.job import Job, Wanted
from tierroute.schemas.errors import InputError
from tierroute.schemas.messages import Message
from tierroute.schemas.results import Result
from tierroute.schemas.runs import BatchProgress

OnProgress = Callable[[BatchProgress], object]


class BatchThroughApi:
    """A job's results, in the items' order."""

    def __init__(self, job: Job, on_progress: OnProgress | None) -> None:
        if not (on_progress is None or callable(on_progress)):
            raise InputError(f"on_progress must be a function, not {type(on_progress).__name__}")
        self._job, self._on_progress = job, on_progress

    def results(self, items: Iterable[Message | Item]) -> Generator[Result[Any], None, None]:
        source, fault = iter(items), None
        with closing(in_sync(self._job.steps())) as steps:
            for step in steps:
                if isinstance(step, Wanted):
                    try:
                        step.items = list(islice(source, 1))
                    except Exception as error:  # What was read before the fault still gets its results.
                        fault = error
                elif not isinstance(step, BatchProgress):
                    yield step
                elif self._on_progress:
                    self._on_progress(step)
        if fault:
            raise fault

    async def aresults(
        self, items: Iterable[Message | Item] | AsyncIterable[Message | Item]
    ) -> AsyncGenerator[Result[Any], None]:
        source, fault = aiter(items) if isinstance(items, AsyncIterable) else in_async(items), None
        async with aclosing(self._job.steps()) as steps:
            async for step in steps:
                if isinstance(step, Wanted):
                    try:
                        step.items = [await anext(source)]
                    except StopAsyncIteration:
                        pass
                    except Exception as error:
                        fault = error
                elif not isinstance(step, BatchProgress):
                    yield step
                elif self._on_progress and inspect.isawaitable(told := self._on_progress(step)):
                    await told
        if fault:
            raise fault
