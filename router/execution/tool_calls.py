"""Runs the tool calls of one turn: those that only read side by side, and those that can write one at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Literal

from tierroute.router.execution.invocation import Invocation
from tierroute.router.execution.side_by_side import Seat, side_by_side
from tierroute.router.execution.subagent_calls import ending_of_group
from tierroute.router.execution.tool_results import ToolCrashed, failure
from tierroute.router.execution.writes import write_once
from tierroute.router.run.scope import AgentScope
from tierroute.router.run.stop_signal import StopSignal
from tierroute.router.workflow.subagent import Subagent
from tierroute.schemas.errors import ToolError
from tierroute.schemas.journal import ToolFinished
from tierroute.schemas.results import Pending, ToolCall, waits_for_batch
from tierroute.schemas.spec import suggest
from tierroute.steps.outcomes import Pause
from tierroute.steps.permissions.verdicts import is_hidden
from tierroute.steps.tools.tool import Tool, can_write

Delegate = Callable[[Subagent, int, ToolCall, Seat | None], Awaitable[Any]]


def runs_alone(tool: Tool[..., Any]) -> bool:
    """In a user's own step, whose calls come one by one and so have no batch to join."""
    return tool.writes or isinstance(tool, Subagent)


class ToolCalls:
    """The tool calls of one turn of the open step."""

    def __init__(self, scope: AgentScope, turn: int, delegate: Delegate) -> None:
        self._scope = scope
        self._visit = scope.state.visit
        self._toolbox = scope.step.toolbox
        self._turn = turn
        self._delegate = delegate

    async def run(self, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        """Neighbours of one kind run together, unless they can write. Each batch waits for the one before it."""
        results = {call.id: done for call in calls if (done := self._visit.tool_results.get((self._turn, call.id)))}
        pending: list[Pending] = []
        for batch in self._batches([call for call in calls if call.id not in results]):
            if (tool := self._toolbox.get(batch[0].name)) and tool.writes:
                # Each write finds what the one before it left. One that fails its step does so before the next begins.
                async with self._scope.journal.writing:
                    answers = await self._answer_all(batch)
            else:
                answers = await self._answer_all(batch)
            results |= {each.call.id: each for each in answers if isinstance(each, ToolFinished)}
            pending += [item for each in answers if isinstance(each, Pause) for item in each.pending]
            # A write in doubt may still be running, and a subagent that waits for a message batch has yet to end.
            if pending and (pending[-1].kind == "in_doubt" or waits_for_batch(pending)):
                break
        if pending:
            raise Pause(pending)
        return [results[call.id] for call in calls]

    def _batches(self, calls: Sequence[ToolCall]) -> Iterator[list[ToolCall]]:
        for kind, group in groupby(calls, self._kind):
            adjacent = list(group)
            yield from ([call] for call in adjacent) if kind == "write" else [adjacent]

    def _kind(self, call: ToolCall) -> Literal["read", "reading subagent", "write"]:
        if isinstance(tool := self._toolbox.get(call.name), Subagent):
            return "write" if can_write(tool) else "reading subagent"
        return "write" if tool and tool.writes else "read"

    async def _answer_all(self, batch: list[ToolCall]) -> list[ToolFinished | Pause]:
        answers = await self._together(batch) if batch[1:] else [await self._answer(batch[0])]
        # Reads can be made again, so their results go with the commit before the next model call or write.
        if self._kind(batch[0]) != "read":
            await self._scope.journal.commit()
        return answers

    async def _together(self, batch: list[ToolCall]) -> list[ToolFinished | Pause]:
        if self._scope.stop_signal is None and self._kind(batch[0]) == "read":  # Nothing can stop these.
            return await asyncio.gather(*map(self._answer, batch))
        group, signal = len(self._scope.state.entries) - 1, StopSignal(self._scope.stop_signal)
        answers: dict[int, ToolFinished | Pause] = {}

        async def answer(index: int) -> None:
            answers[index] = await self._answer(batch[index], Seat((group, index), signal))

        raised = await side_by_side([partial(answer, index) for index in range(len(batch))], len(batch), signal)
        if stops := [why for why in raised if why]:
            raise ending_of_group(self._scope.state, stops)
        return [answers[index] for index in range(len(batch))]

    async def _answer(self, call: ToolCall, seat: Seat | None = None) -> ToolFinished | Pause:
        """The call's result, which is recorded, or what it waits for."""
        with self._scope.tracing.tool(call, lambda: self._visit.tool_results.get((self._turn, call.id))):
            invocation = None
            try:
                invocation = Invocation(self._scope, self._turn, self._find(call), call)
                return await (write_once(invocation, call) if invocation.tool.writes else self._read(invocation, seat))
            except ToolError as error:
                refusal = failure(self._turn, invocation.call if invocation else call, error, no_effect=True)
                self._scope.record(refusal)
                return refusal
            except Pause as pause:
                return pause

    def _find(self, call: ToolCall) -> Tool[..., Any]:
        if tool := self._toolbox.get(call.name):
            return tool
        offered = [name for name in self._toolbox if not is_hidden(name, self._scope.layers)]
        raise ToolError(f"there is no tool {call.name!r}; {suggest(call.name, offered)}", kind="not_found")

    async def _read(self, invocation: Invocation, seat: Seat | None) -> ToolFinished:
        tool = invocation.tool
        if (self._turn, invocation.call.id) not in self._visit.subagents:  # One that has started just goes on.
            self._scope.require_not_stopped()
            await invocation.clear()
        if isinstance(tool, Subagent):
            return await self._run_subagent(tool, invocation, seat)
        try:
            async with self._scope.until_stopped():
                return await invocation.invoke(min(tool.timeout, invocation.budgets.seconds_left))
        except TimeoutError:
            return await invocation.result.failed(ToolCrashed(f"{tool.name} timed out"), no_effect=True)

    async def _run_subagent(self, tool: Subagent, invocation: Invocation, seat: Seat | None) -> ToolFinished:
        self._scope.listener.tool_started(self._scope.state, invocation.call)
        try:
            output = await self._delegate(tool, self._turn, invocation.call, seat)
        except ToolError as error:
            return await invocation.result.failed(error, no_effect=False)
        return await invocation.result.succeeded(output)
