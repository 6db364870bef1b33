"""Runs a user's own step, so that neither what its code catches nor what it leaves running changes how it must end."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

from tierroute.router.execution.model_calls import SideCalls
from tierroute.router.execution.replay_order import ReplayOrder
from tierroute.router.execution.tool_calls import Delegate, ToolCalls, runs_alone
from tierroute.router.run.budgets import Budgets
from tierroute.router.run.scope import AgentScope
from tierroute.router.threads import detached, uninterrupted
from tierroute.schemas.journal import CallAnswered, ToolFinished
from tierroute.schemas.results import ToolCall, waits_for_batch
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.costs.ceiling import OutputTokenRange
from tierroute.steps.loop.turns import refusal
from tierroute.steps.outcomes import Pause, StepFailed, is_doubt, joined_pause
from tierroute.steps.stop_table import Verb, verb_for
from tierroute.steps.tools.tool import can_write

T = TypeVar("T")
_TURN = 1
"""All of the step's tool calls are filed under one turn, and told apart by their ids."""
_IDLE_ROUNDS = 100
"""Rounds of the event loop. A stored result takes some twenty to reach the code, which may then ask for more."""


class Supervisor:
    """The code of one visit, and its calls. Each call has a task of its own, which the code cannot cut short."""

    def __init__(self, scope: AgentScope, delegate: Delegate) -> None:
        self._scope = scope
        self._visit = scope.state.visit
        self._delegate = delegate
        self._side_calls = SideCalls(scope)
        self._replay = ReplayOrder(scope)
        self._code: asyncio.Future[Any] | None = None
        self._is_over = False
        self._stops: list[BaseException] = []
        self._running: dict[asyncio.Task[Any], Callable[[], bool]] = {}
        """Each call's task, and how to tell whether it has begun and must be seen through."""
        self._tools_in_line: dict[asyncio.Task[Any], bool] = {}
        """The open tool calls, and whether each runs alone."""

    async def run(self, code: Coroutine[Any, Any, T]) -> T:
        """Raises whatever stopped the step, in place of what its code made of that."""
        self._code = task = detached(code)
        try:
            await asyncio.wait([task])
            self._close()
            await self._wait_for_calls()
        finally:
            self._is_over = True
            if unfinished := [each for each in (task, *self._running) if each.cancel()]:
                await uninterrupted(asyncio.wait(unfinished))
        if self._stops:
            raise _gravest(self._stops)
        output = task.result()
        self._replay.require_decisions_used()
        return output

    def stop(self, why: BaseException) -> NoReturn:
        """The code sees a cancellation, which `except Exception` lets through and `finally` cleans up after."""
        self._note_stop(why)
        raise asyncio.CancelledError

    async def call_model(self, key: str, request: Conversation, output: OutputTokenRange) -> CallAnswered:
        await self._require_open()

        def is_sent() -> bool:
            return key in self._visit.side_calls and self._visit.side_calls[key].outcome is None

        with self._replay.making(key):
            task = self._start(self._side_calls.call(key, request, output), is_sent)
            reply = await self._result_of(task, lets_through=StepFailed)
            await self._replay.wait_for_turn(reply.position)
        return reply

    async def call_tool(self, call: ToolCall) -> ToolFinished:
        await self._require_open()
        with self._replay.making(call.id):
            if (result := self._visit.tool_results.get((_TURN, call.id))) is None:
                result = await self._result_of(await self._line_up(call))
            await self._replay.wait_for_turn(result.position)
        return result

    async def _line_up(self, call: ToolCall) -> "asyncio.Task[ToolFinished]":
        """As in a model's turn, a write or a subagent waits for the calls before it, and those after it wait for it."""
        tool, has_begun = self._scope.step.toolbox[call.name], asyncio.Event()
        try:
            if can_write(tool):
                await self._replay.require_no_second_write(call)
        except StepFailed as failure:
            self.stop(failure)
        await self._require_open()
        ahead = [task for task, is_alone in self._tools_in_line.items() if runs_alone(tool) or is_alone]
        # Calls that are in line at an approval go on, so that a person is asked about them all at once.
        task = self._start(self._run_tool(call, ahead, has_begun), lambda: has_begun.is_set() or self._awaits_approval)
        self._tools_in_line[task] = runs_alone(tool)
        task.add_done_callback(self._tools_in_line.pop)
        return task

    async def _run_tool(self, call: ToolCall, ahead: list[asyncio.Task[Any]], has_begun: asyncio.Event) -> ToolFinished:
        if ahead:
            await asyncio.wait(ahead)
        has_begun.set()
        budgets = Budgets(self._scope)
        try:
            budgets.first_to_expire().require_time()
            [result] = await ToolCalls(self._scope, _TURN, self._delegate).run([call])
            if result.error:
                budgets.first_to_expire().require_time()
        except Exception as why:  # At once, before the next in line begins.
            self.stop(why)
        return result

    @property
    def _awaits_approval(self) -> bool:
        return bool(self._stops) and all(map(_is_for_a_decision, self._stops))

    async def _require_open(self) -> None:
        if self._is_over:
            await asyncio.sleep(0)  # Code that catches everything and tries again must not block the event loop.
            raise asyncio.CancelledError

    def _start(self, call: Coroutine[Any, Any, T], has_begun: Callable[[], bool]) -> "asyncio.Task[T]":
        self._running[task := asyncio.create_task(call)] = has_begun
        task.add_done_callback(self._running.pop)
        return task

    async def _result_of(self, task: "asyncio.Task[T]", lets_through: type[Exception] | tuple[()] = ()) -> T:
        try:
            return await asyncio.shield(task)
        except lets_through:
            raise
        except Pause as pause:
            await self._let_others_join_the_wave(pause)
            self.stop(pause)
        except Exception as why:
            self.stop(why)
        except asyncio.CancelledError:
            if task in self._running and not self._running[task]():
                task.cancel()
            task.add_done_callback(self._see_to_abandoned)
            raise

    async def _let_others_join_the_wave(self, pause: Pause) -> None:
        """The code goes on until it has no more to ask, or each call of a `gather` would take its own wave."""
        self._stops.append(pause)
        idle_rounds = 0
        while not self._is_over and idle_rounds < _IDLE_ROUNDS:
            idle_rounds = 0 if self._running else idle_rounds + 1
            await (asyncio.wait(self._running) if self._running else asyncio.sleep(0))

    def _see_to_abandoned(self, task: "asyncio.Task[Any]") -> None:
        """A refusal or a spent budget counts, even if the code has stopped waiting for that call."""
        if task.cancelled():
            return
        if why := task.exception():
            if not isinstance(why, StepFailed) or why.bars_models:
                self._note_stop(why)
        elif isinstance(reply := task.result(), CallAnswered) and verb_for(reply) is Verb.FAIL_REFUSED:
            self._note_stop(refusal(reply))

    def _note_stop(self, why: BaseException) -> None:
        self._stops.append(why)
        self._close()
        if self._code:
            self._code.cancel()

    def _close(self) -> None:
        self._is_over = True
        for task, has_begun in self._running.items():
            if not has_begun():
                task.cancel()

    async def _wait_for_calls(self) -> None:
        try:
            await self._side_calls.end()
        except Exception as why:
            self._stops.append(why)
        if self._running:
            await asyncio.wait(self._running)
        await asyncio.sleep(0)  # For the callbacks of those that have just ended.


def _is_for_a_decision(why: BaseException) -> bool:
    return isinstance(why, Pause) and not (is_doubt(why) or waits_for_batch(why.pending))


def _gravest(stops: list[BaseException]) -> BaseException:
    """A write in doubt goes to a person whatever else happened. A pause holds all that the calls wait for."""

    def rank(why: BaseException) -> int:
        if isinstance(why, Pause):
            return 0 if is_doubt(why) else 3
        return 1 if not isinstance(why, StepFailed) else 2 if why.bars_models else 3

    if not isinstance(gravest := min(stops, key=rank), Pause):
        return gravest
    return joined_pause(stops)
