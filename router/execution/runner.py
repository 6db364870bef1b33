"""Drives one agent of a run through its graph."""

import asyncio
import logging
from functools import partial

from tierroute.router.execution.effects import StepEffects
from tierroute.router.execution.held_writes import release, untrue_answer
from tierroute.router.execution.history_compaction import compact_history
from tierroute.router.execution.subagent_calls import delegate
from tierroute.router.run.journal import interruption
from tierroute.router.run.scope import AgentScope
from tierroute.router.runtimes.managed.open_sessions import interrupt_open_sessions
from tierroute.schemas.errors import describe
from tierroute.schemas.journal import RunStopped, StepFinished, StepStarted
from tierroute.schemas.results import StepError
from tierroute.steps.edges.routing import choose
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.outcomes import Done, Halt, Pause, StepFailed, can_go_on
from tierroute.steps.outputs.output_type import InvalidOutput
from tierroute.steps.values.json_data import sendable

logger = logging.getLogger("tierroute")


class GraphRunner:
    """One agent's walk through its workflow, from step to step."""

    def __init__(self, scope: AgentScope) -> None:
        self._scope = scope
        self._state = scope.state
        self._workflow = scope.workflow
        self._view = scope.view
        self._delegate = partial(delegate, self._walk_of, scope)
        self._effects = StepEffects(scope, self._delegate, self._walk_of)

    async def drive(self) -> None:
        """Go on until the run ends or pauses. Even after a cancellation, the journal says how it stopped."""
        scope = self._scope
        with scope.tracing.run(self._state):
            try:
                scope.record(await self._with_releases(await self._walk()))
            except Pause as pause:
                scope.record(RunStopped(pending=pause.pending))
            except Halt as halt:
                scope.record(RunStopped(error=self._error(halt.failure)))
            except asyncio.CancelledError:
                scope.record(interruption(self._state, "cancelled"))
                raise
            finally:
                await scope.journal.commit()
        scope.listener.withdraw_unless(self._view.last_words())

    @staticmethod
    async def _walk_of(subagent: AgentScope) -> RunStopped:
        stopped = await GraphRunner(subagent)._walk()
        return stopped if stopped.error else RunStopped(error=untrue_answer(subagent.state))

    async def _walk(self) -> RunStopped:
        while self._state.next_step is not None:
            step = self._workflow.steps[self._state.next_step]
            if self._state.barred_by and step.calls_models:
                return RunStopped(error=self._state.barred_by)
            finished = self._routed(await self._visit(step))
            if finished.error and (finished.edge is not None or not can_go_on(finished.error, by="new_budget")):
                await interrupt_open_sessions(self._scope)
            if finished.edge is not None:
                finished.to = step.edges[finished.edge].to
            elif finished.error:
                # The visit stays open, so that a resume can take it up where it failed.
                await self._effects.notify("StepStop", error=finished.error, previous=None)
                return RunStopped(error=finished.error, why=finished.why)
            self._scope.record(finished)
            if finished.to:
                await self._scope.journal.commit()
            await self._effects.notify("StepStop")
        return RunStopped(error=self._fault_in_ending())

    def _routed(self, finished: StepFinished) -> StepFinished:
        routes = self._workflow.routes[finished.step]
        try:
            finished.edge, finished.why, finished.draws = choose(routes, finished, self._state)
        except StepFailed as failure:
            return self._routed(self._failed(failure))
        return finished

    async def _with_releases(self, stopped: RunStopped) -> RunStopped:
        if stopped.error or not self._state.proposals:
            return stopped
        error = untrue_answer(self._state) or await release(self._scope, self._delegate)
        return RunStopped(error=error or self._fault_in_ending())

    async def _visit(self, step: BaseStep) -> StepFinished:
        scope, state = self._scope, self._state
        if is_new := not state.visit_is_open:
            scope.require_not_stopped()
            number = state.path.count(step.name) + 1
            scope.record(StepStarted(step=step.name, visit=number, pins=self._workflow.pins[step.name]))
        elif state.pins[step.name].get("model") != self._workflow.pins[step.name].get("model"):
            scope.record(StepStarted(step=step.name, visit=state.visit.number, pins=self._workflow.pins[step.name]))
        scope.listener.step_entered(state)
        with scope.tracing.step(step, state, scope.backend.provider) as trace_ending:
            finished = await self._perform(step, is_new=is_new)
            trace_ending(finished)
        return finished

    async def _perform(self, step: BaseStep, *, is_new: bool) -> StepFinished:
        try:
            if len(self._state.path) == 1:  # Within the first visit, so that its error edges can take a denial.
                await self._effects.check_prompt(self._state.message_text, None)
                await compact_history(self._scope, self._effects)
            if is_new:
                await self._effects.notify("StepStart")
            return self._finished(step, await step.perform(StepEffects(self._scope, self._delegate, self._walk_of)))
        except StepFailed as failure:
            if failure.agent not in (None, self._state.header.agent):
                raise
            return self._failed(failure)
        except (Pause, Halt):
            raise
        except Exception as error:  # The user's own code runs within steps.
            self._scope.journal.held_lease.require()  # A fault of the store is no failure of the step.
            logger.warning("step %s raised in run %s", step.name, self._state.header.run_id, exc_info=True)
            return self._failed(StepFailed("error_during_execution", describe(error)))

    def _finished(self, step: BaseStep, done: Done) -> StepFinished:
        visit = self._state.visit
        finished = StepFinished(step=visit.step, visit=visit.number, passed_on=done.passed_on, judgement=done.judgement)
        finished.tally = done.tally
        if output := done.output:
            finished.has_output, finished.output, finished.typed_by = True, output.data, output.typed_by
            finished.source, finished.shown = output.source, output.shown
            fields = output.data if isinstance(output.data, dict) else {}
            finished.claims = {name: fields[name] for name in step.facts if fields.get(name) is not None}
            self._view.remember(finished, output)
        return finished

    def _failed(self, failure: StepFailed) -> StepFinished:
        visit = self._state.visit
        return StepFinished(
            step=visit.step, visit=visit.number, error=self._error(failure), bars_models=failure.bars_models
        )

    def _error(self, failure: StepFailed) -> StepError:
        reply = self._state.visit.last_reply
        return StepError(
            subtype=failure.subtype,
            reason=sendable(failure.reason),
            step=self._state.visit.step,
            cause=failure.cause,
            stop_reason=reply.stop_reason if reply else None,
            stop_details=reply.stop_details if reply else None,
            retryable=failure.retryable,
        )

    def _fault_in_ending(self) -> StepError | None:
        if error := self._state.last_error:  # Edges led on from it, but no step made an output since.
            return error.model_copy(update={"retryable": False})
        try:
            self._view.final_output()
        except InvalidOutput as problem:
            return self._error(StepFailed("error_during_execution", str(problem)))
        return None
