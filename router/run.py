"""Drives one run through its graph, and gives its steps their effects."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

from tierroute.router.budgets import Budgets
from tierroute.router.client import Connection
from tierroute.router.journal import Journal
from tierroute.router.listener import Listener
from tierroute.router.model_calls import ModelCalls
from tierroute.router.threads import call_user_code, one_line, uninterrupted
from tierroute.router.tool_calls import ToolCalls, open_doubts
from tierroute.router.views import RunView
from tierroute.schemas.journal import CallAnswered, Entry, RunStopped, StepFinished, StepStarted, ToolFinished
from tierroute.schemas.results import StepError, ToolCall
from tierroute.steps.metering import Account, Room
from tierroute.steps.outcomes import Done, Output, Pause, StepFailed
from tierroute.steps.outputs import InvalidOutput
from tierroute.steps.plain import sendable
from tierroute.steps.routing import choose
from tierroute.steps.step import Step

logger = logging.getLogger("tierroute")


class Run:
    def __init__(
        self, view: RunView, journal: Journal, connection: Connection, listener: Listener, *, deps: Any, retries: int
    ) -> None:
        self.state = journal.state
        self.deps = deps
        self.permissions = view.workflow.permissions
        self._view = view
        self._workflow = view.workflow
        self._journal = journal
        self._connection = connection
        self._listener = listener
        self._retries = retries
        self._budgets = Budgets(view.workflow, journal)

    async def drive(self) -> None:
        """Go on until the run ends or pauses. Even after a cancellation, the journal says how it stopped."""
        try:
            self.record(await self._walk())
        except Pause as pause:
            self.record(RunStopped(pending=pause.pending))
        except asyncio.CancelledError:
            self.record(self._cancelled())
            raise
        finally:
            await uninterrupted(self._journal.commit())
        self._listener.withdraw_unless(self._view.last_words())

    async def _walk(self) -> RunStopped:
        while self.state.next_step is not None:
            step = self._workflow.steps[self.state.next_step]
            if self.state.barred_by and step.name in self._workflow.model_steps:
                return RunStopped(error=self.state.barred_by)
            finished = await self._visit(step)
            finished.edge, finished.why = choose(self._workflow.routes[step.name], finished, self.state)
            if finished.edge is not None:
                finished.to = step.edges[finished.edge].to
            elif finished.error:
                # The visit stays open, so that a resume can take it up where it failed.
                return RunStopped(error=finished.error, why=finished.why)
            self.record(finished)
        return RunStopped(error=self._fault_in_ending())

    async def _visit(self, step: Step) -> StepFinished:
        if not self.state.visit_is_open:
            self.record(StepStarted(step=step.name, visit=self.state.path.count(step.name) + 1))
        self._listener.step_entered(self._journal.run_id, step.name)
        try:
            return self._finished(await step.perform(self))
        except StepFailed as failure:
            return self._failed(failure)
        except Pause:
            raise
        except Exception as error:  # The user's own code runs within steps.
            logger.warning("step %s raised in run %s", step.name, self._journal.run_id, exc_info=True)
            return self._failed(StepFailed("error_during_execution", one_line(error)))

    def _finished(self, done: Done) -> StepFinished:
        visit = self.state.visit
        finished = StepFinished(step=visit.step, visit=visit.number, passed_on=done.passed_on, judgement=done.judgement)
        if done.output:
            finished.has_output, finished.output, finished.typed_by = True, done.output.data, done.output.typed_by
            finished.source = done.output.source
            self._view.remember(finished, done.output)
        return finished

    def _failed(self, failure: StepFailed) -> StepFinished:
        visit = self.state.visit
        return StepFinished(
            step=visit.step, visit=visit.number, error=self._error(failure), bars_models=failure.bars_models
        )

    def _error(self, failure: StepFailed) -> StepError:
        reply = self.state.visit.last_reply
        return StepError(
            subtype=failure.subtype,
            reason=sendable(failure.reason),
            step=self.state.visit.step,
            stop_reason=reply.stop_reason if reply else None,
            stop_details=reply.stop_details if reply else None,
            retryable=failure.retryable,
        )

    def _fault_in_ending(self) -> StepError | None:
        if error := self.state.standing_error:  # Edges led on from it, but no step made an output since.
            return error.model_copy(update={"retryable": False})
        try:
            self._view.final_output()
        except InvalidOutput as problem:
            return self._error(StepFailed("error_during_execution", str(problem)))
        return None

    def _cancelled(self) -> RunStopped:
        if doubts := open_doubts(self.state):
            return RunStopped(pending=doubts)
        return RunStopped(error=self._error(StepFailed("error_during_execution", "cancelled", retryable=True)))

    # The effects.

    def record(self, entry: Entry) -> None:
        self._journal.record(entry)

    def accounts(self) -> Sequence[Account]:
        return self._budgets.accounts()

    def output_of(self, finished: StepFinished) -> Output:
        return self._view.output_of(finished)

    async def call_model(self, turn: int, room: Room) -> CallAnswered:
        calls = ModelCalls(self._workflow, self._journal, self._connection, self._listener, self._retries)
        return await calls.call(turn, room)

    async def run_tools(self, turn: int, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        return await ToolCalls(self._workflow, self._journal, self.deps, turn).run(calls)

    async def run_function(self, fn: Callable[..., Any], argument: Any) -> Any:
        account = self._budgets.first_to_expire()
        try:
            async with asyncio.timeout(account.seconds_left) as deadline:
                return await call_user_code(fn, argument)
        except TimeoutError:
            if deadline.expired():
                raise account.out_of_time() from None
            raise
