"""Holds a replay of a user's own step to what the visit did before."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tierroute.router.run.scope import AgentScope
from tierroute.schemas.journal import (
    CallAnswered,
    Entry,
    RunResumed,
    StepStarted,
    SubagentStarted,
    ToolFinished,
    WorkerLost,
    WriteStarted,
)
from tierroute.schemas.results import ToolCall
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.tools.tool import can_write

_LEAST_WAIT_SECONDS = 2
"""How long one branch of the step waits for another to repeat a call, which it may never do."""
_ROUNDS_TO_REACT = 20
"""Rounds of the event loop. A result takes a few to pass through each `gather` or `wait` on its way to the code."""
_REMEDY = "Get times, random values and outside data through a tool"


class _Result(NamedTuple):
    position: int
    key: str
    first_entry: Entry
    """The first that the journal has of its call."""


class ReplayOrder:
    """Gives results, new or stored, one by one in the journal's order, so that a race always ends as it first did."""

    def __init__(self, scope: AgentScope) -> None:
        self._state = scope.state
        self._visit = visit = scope.state.visit
        self._began = asyncio.get_running_loop().time()
        self._made: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._given: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._is_on_course = True
        toolbox = scope.step.toolbox
        earlier_writes: list[WriteStarted | ToolFinished | SubagentStarted] = [
            *(write.started for write in visit.writes.values()),
            *(done for done in visit.tool_results.values() if done.held),
            *(started for started in visit.subagents.values() if can_write(toolbox[started.call.name])),
        ]
        self._writes = {entry.call.id: entry for entry in earlier_writes}

    @contextmanager
    def making(self, key: str) -> Iterator[None]:
        """Around a call, until the code has its result or has stopped waiting for it."""
        self._made[key].set()
        try:
            yield
        finally:
            _set_after(_ROUNDS_TO_REACT, self._given[key])

    async def wait_for_turn(self, position: int) -> None:
        while earlier := max((each for each in self._results_due() if each.position < position), default=None):
            if await self._is_repeated(earlier.key, earlier.first_entry):
                await self._given[earlier.key].wait()
            else:
                self._is_on_course = False

    async def require_no_second_write(self, call: ToolCall) -> None:
        """A new write may be an earlier one with other arguments, such as the time, until those have been repeated."""
        if call.id in self._writes:
            return
        for key, earlier in self._writes.items():
            if not await self._is_repeated(key, earlier):
                raise StepFailed(
                    "error_during_execution",
                    f"{call.name} was not called: the step ran again from its start, and did not repeat its earlier "
                    f"call to {earlier.call.name} with the same arguments. {_REMEDY}",
                )

    def require_decisions_used(self) -> None:
        """A person who has approved a call would take the step's success to mean that it was made."""
        for key, check in self._visit.checks.items():
            if check.asks_person and key not in self._visit.tool_results:
                raise StepFailed(
                    "error_during_execution",
                    f"{check.call.name} was not called: the step ran again from its start, and ended without the call "
                    f"that a person was asked about. {_REMEDY}",
                )

    def _results_due(self) -> Iterator[_Result]:
        """Once the code has left out one stored call, no other is waited for."""
        for result in self._results():
            if not self._given[result.key].is_set() and (self._is_on_course or self._made[result.key].is_set()):
                yield result

    def _results(self) -> Iterator[_Result]:
        for key, request in self._visit.side_calls.items():
            if isinstance(request.outcome, CallAnswered):
                yield _Result(request.outcome.position, key, request.reserved)
        for (_, key), done in self._visit.tool_results.items():
            yield _Result(done.position, key, done)

    async def _is_repeated(self, key: str, entry: Entry) -> bool:
        """The code's own work is done again too, so it gets twice the time that it first took to reach the call."""
        if not self._made[key].is_set():
            spent = asyncio.get_running_loop().time() - self._began
            with suppress(TimeoutError):
                async with asyncio.timeout(_LEAST_WAIT_SECONDS + max(0, 2 * self._seconds_to_reach(entry) - spent)):
                    await self._made[key].wait()
        return self._made[key].is_set()

    def _seconds_to_reach(self, entry: Entry) -> float:
        lineage = {state.header.agent for state in self._state.lineage}

        def starts_the_code(each: Entry) -> bool:
            is_own_start = isinstance(each, StepStarted) and each.agent == entry.agent
            return is_own_start or (isinstance(each, RunResumed | WorkerLost) and each.agent in lineage)

        start = next(filter(starts_the_code, reversed(self._state.entries[: entry.position])))
        return entry.at - start.at


def _set_after(rounds: int, event: asyncio.Event) -> None:
    if rounds:
        asyncio.get_running_loop().call_soon(_set_after, rounds - 1, event)
    else:
        event.set()
