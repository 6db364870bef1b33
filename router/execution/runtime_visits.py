"""Hosts a visit that an outside runtime makes. router/runtimes/host.py says what each method is."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from tierroute.router.execution.model_calls import SideCalls, side_ledger
from tierroute.router.execution.side_by_side import Seat
from tierroute.router.execution.tool_calls import Delegate, ToolCalls
from tierroute.router.meter.ledger import Ledger
from tierroute.router.run.scope import AgentScope
from tierroute.router.runtimes.host import BuiltinRunner, runtime_of
from tierroute.schemas.journal import CallAnswered, RuntimeNoted, ToolFinished
from tierroute.schemas.results import ToolCall
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.costs.ceiling import OutputTokenRange
from tierroute.steps.effects import Effects
from tierroute.steps.kinds.runtime import RuntimeStep
from tierroute.steps.outcomes import Pause
from tierroute.steps.outputs.output_type import Written
from tierroute.steps.tools.builtin import Builtin
from tierroute.steps.tools.tool import Tool


class RuntimeVisit:
    """The open visit, for its step's runtime."""

    def __init__(self, scope: AgentScope, effects: Effects, delegate: Delegate) -> None:
        self.scope, self.effects = scope, effects
        self._delegate = delegate
        self._side_calls = SideCalls(scope, cache_tail=scope.step.caches_conversation)

    async def run(self) -> Written:
        step = self.scope.step
        assert isinstance(step, RuntimeStep)
        try:
            return await runtime_of(step).perform(step, self)
        finally:
            await self._side_calls.end()

    def noted(self, name: str) -> Any:
        return self.scope.state.visit.runtime_notes.get(name)

    async def note(self, name: str, data: Any, *, uses_tools: bool = False) -> None:
        for account in self.effects.accounts() if uses_tools else ():
            account.require_turn()
        self.scope.record(RuntimeNoted(name=name, data=data, uses_tools=uses_tools))
        await self.scope.journal.commit()

    def ledger(self, key: str) -> Ledger:
        return side_ledger(self.scope, key)

    async def call_model(self, key: str, request: Conversation, output_range: OutputTokenRange) -> CallAnswered:
        return await self._side_calls.call(key, request, output_range)

    async def call_tools(self, turn: int, calls: Sequence[ToolCall], builtins: BuiltinRunner) -> list[ToolFinished]:
        return await _RuntimeCalls(self.scope, turn, self._delegate, builtins).run(calls)


class _RuntimeCalls(ToolCalls):
    """A turn's calls, of which the runtime runs those to its own tools once they are cleared."""

    def __init__(self, scope: AgentScope, turn: int, delegate: Delegate, builtins: BuiltinRunner) -> None:
        super().__init__(scope, turn, delegate)
        self._builtins = builtins

    async def run(self, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        for call in calls:
            if (self._turn, call.id) in self._visit.tool_results:
                self._builtins.passed(call)
        return await super().run(calls)

    def _find(self, call: ToolCall) -> Tool[..., Any]:
        tool = super()._find(call)
        return tool.run_by(partial(self._run_builtin, call)) if isinstance(tool, Builtin) else tool

    async def _run_builtin(self, call: ToolCall, /, **arguments: Any) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        return await self._builtins.run(call.model_copy(update={"arguments": given}))

    async def _answer(self, call: ToolCall, seat: Seat | None = None) -> ToolFinished | Pause:
        try:
            return await super()._answer(call, seat)
        finally:
            self._builtins.passed(call)

    async def _together(self, batch: list[ToolCall]) -> list[ToolFinished | Pause]:
        """A built-in that reads can fail the step, unlike our own, and its neighbours must not outlive that."""
        if self._scope.stop_signal or self._kind(batch[0]) != "read":
            return await super()._together(batch)
        tasks = [asyncio.ensure_future(self._answer(call)) for call in batch]
        await asyncio.gather(*tasks, return_exceptions=True)
        return [task.result() for task in tasks]
