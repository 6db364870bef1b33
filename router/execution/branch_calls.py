"""The branches of one visit to a `Parallel` or an `Each`. Each is a subagent that no tool call stands for."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from tierroute.router.execution.side_by_side import Seat, side_by_side
from tierroute.router.execution.subagent_calls import Walk, ending_of_group, fatal_failure, scope_within, tell_own_stop
from tierroute.router.readers.messages import blocks_of
from tierroute.router.run.budgets import budget_given_after
from tierroute.router.run.journal import record
from tierroute.router.run.scope import AgentScope
from tierroute.router.run.stop_signal import StopSignal
from tierroute.router.runtimes.managed.open_sessions import interrupt_open_sessions
from tierroute.schemas.errors import InputError, ToolError
from tierroute.schemas.journal import RunResumed, SubagentStarted
from tierroute.schemas.limits import Budget
from tierroute.schemas.messages import Block
from tierroute.schemas.results import ToolCall
from tierroute.steps.effects import BranchCall
from tierroute.steps.outcomes import Output, Pause, StepFailed, can_go_on
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import digest, to_json


class BranchCalls:
    """Takes each branch as far as it can go. A resume finds those that were begun in the journal."""

    def __init__(self, walk: Walk, caller: AgentScope, calls: Sequence[BranchCall], *, collects_errors: bool) -> None:
        self._walk = walk
        self._caller = caller
        self._calls = calls
        self._collects_errors = collects_errors
        self._visit = caller.state.visit
        self._signal = StopSignal(caller.stop_signal)
        first = next(iter(self._visit.subagents.values()), None)
        self._group = first.place[0] if first and first.place else len(caller.state.entries) - 1

    async def run(self, concurrency: int) -> Output:
        """Raises `Pause` only once every branch has finished or waits."""
        messages = [self._message(call) for call in self._calls]  # A bad item is found before any is paid for.
        jobs = [partial(self._run_one, index, message) for index, message in enumerate(messages)]
        self._take_up([state for index in range(len(jobs)) if (state := self._state(index))])
        raised = await side_by_side(jobs, concurrency, self._signal)
        if overtaken := self._waiting_for_writes_made(raised):
            again = await side_by_side([jobs[index] for index in overtaken], concurrency, self._signal)
            for index, why in zip(overtaken, again, strict=True):
                raised[index] = why
        if stops := [why for why in raised if why]:
            raise ending_of_group(self._caller.state, stops)
        return self._caller.view.joined(self._visit.step, self._visit.number)

    def _take_up(self, begun: Sequence[RunState]) -> None:
        """Before any goes on, since a new budget, or a failure that is final, holds for its siblings too."""
        for state in begun:
            if budget := self._new_budget(state):
                record(RunResumed(budget=budget), state)
            if _has_ended(state) and self._failure(state):
                self._signal.set()

    async def _run_one(self, index: int, message: list[Block]) -> None:
        state = self._state(index)
        if state is None or not _has_ended(state):
            # A write that has begun gets its outcome, even if the step is to fail.
            if not (state and any(write.finished is None for write in state.writes)):
                self._signal.require_unset()
            state = state or self._begin(index, message)
            await self._go_on(index, state)
        if failure := self._failure(state):
            raise failure

    async def _go_on(self, index: int, state: RunState) -> None:
        branch = self._caller.workflow.branches[self._visit.step][self._calls[index].name]
        try:
            scope = await scope_within(self._caller, branch, state, Seat((self._group, index), self._signal))
        except ToolError as error:
            raise StepFailed("error_during_execution", str(error)) from None
        if state.stopped:
            scope.record(RunResumed())
        scope.record(await self._walk(scope))
        if self._failure(state):  # Before anything is waited for, or its siblings would go on meanwhile.
            self._signal.set()
        else:
            await interrupt_open_sessions(scope)
        await scope.journal.commit()  # The next commit may be long in coming, and a crash would have it run again.
        await tell_own_stop(scope)

    def _state(self, index: int) -> RunState | None:
        started = self._visit.subagents.get((0, str(index)))
        return self._caller.state.agent(started.position) if started else None

    def _begin(self, index: int, message: list[Block]) -> RunState:
        caller, (name, branch, item) = self._caller, self._calls[index]
        header = caller.workflow.branches[self._visit.step][name].workflow.header(caller.state.header.run_id, message)
        call = ToolCall(id=str(index), name=name, arguments=item)
        caller.record(started := SubagentStarted(turn=0, call=call, place=(self._group, index), branch=branch))
        caller.journal.begin_agent(replace(header, instructions=caller.state.header.instructions), started)
        return caller.state.agent(started.position)

    def _message(self, call: BranchCall) -> list[Block]:
        """A branch with no item works on its caller's message, which is stored only once."""
        if call.branch.over is None:
            return []
        is_text = isinstance(call.item, str) and call.item.strip()  # The API rejects blank text, so that goes quoted.
        try:
            return blocks_of(call.item if is_text else to_json(call.item), f"item for {call.branch.label}")
        except InputError as error:
            raise StepFailed("error_during_execution", str(error)) from None

    def _new_budget(self, state: RunState) -> Budget | None:
        """One that a resume was given is meant for the branch whose limit stopped the run too."""
        if not (state.stopped and _has_ended(state) and can_go_on(state.stopped.error, by="new_budget")):
            return None
        # If it held writes, those were dropped, and its model would go on as if they were not.
        if state.proposals or self._failure(state) is None:
            return None
        return budget_given_after(state, state.stopped)

    def _failure(self, state: RunState) -> StepFailed | None:
        assert state.stopped is not None
        assert state.branch is not None
        error, label = state.stopped.error, state.branch.label
        if (fatal := fatal_failure(state, label)) or error is None or self._collects_errors:
            return fatal
        return StepFailed(error.subtype, f"in {label}: {error.reason}", cause=error.cause)

    def _waiting_for_writes_made(self, raised: Sequence[Exception | None]) -> list[int]:
        """The branches that wait for the approval of a call which a sibling has made since. Nobody need be asked."""
        if not (pauses := {index: why for index, why in enumerate(raised) if isinstance(why, Pause)}):
            return []
        made = _digests(write.started.call for write in self._caller.state.writes if write.finished)
        return [
            index
            for index, pause in pauses.items()
            if made & _digests(item.call for item in pause.pending if item.call and item.kind == "approval")
        ]


def _has_ended(state: RunState) -> bool:
    return state.stopped is not None and not can_go_on(state.stopped.error)


def _digests(calls: Iterable[ToolCall]) -> set[str]:
    return {digest(call.name, call.arguments) for call in calls}
