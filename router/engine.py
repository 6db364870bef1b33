"""Starts and resumes runs: takes a run from the store, drives it if there is anything to do, and gives it back."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from tierroute.router.client import Connection
from tierroute.router.inputs import blocks_of, history_of, instructions_of
from tierroute.router.journal import Journal, fold
from tierroute.router.listener import Listener
from tierroute.router.run import Run
from tierroute.router.store import Store
from tierroute.router.threads import call_user_code, uninterrupted
from tierroute.router.views import RunView
from tierroute.router.workflow import Workflow
from tierroute.schemas.errors import InputError, RunBusyError, UnknownRunError, WorkflowError
from tierroute.schemas.journal import AnswerGiven, Entry, RunResumed, RunStarted
from tierroute.schemas.messages import Event, Message
from tierroute.schemas.results import Result
from tierroute.steps.plain import to_data
from tierroute.steps.state import RunState

Emit = Callable[[Event], None]


@dataclass(frozen=True, kw_only=True)
class Engine:
    workflow: Workflow
    connection: Connection
    store: Store
    retries: int
    make_deps: Callable[[], Any] | None

    def header(
        self,
        message: Message,
        run_id: str | None,
        history: Sequence[Any],
        instructions: str | None,
        facts: Mapping[str, Any] | None,
    ) -> RunStarted:
        if not isinstance(instructions, str | None) or not isinstance(facts, Mapping | None):
            raise InputError("instructions must be text, and facts a dict")
        return RunStarted(
            run_id=new_run_id() if run_id is None else _valid(run_id),
            workflow_digest=self.workflow.digest,
            models=self.workflow.models,
            first_step=self.workflow.first,
            message=blocks_of(message, "message"),
            history=history_of(history or ()),
            instructions=instructions_of(instructions),
            facts=to_data(dict(facts or {})),
        )

    async def start(self, header: RunStarted, deps: Any, emit: Emit | None = None) -> Result[Any]:
        """A known id gives that run, so that a message which is delivered twice is handled once."""
        async with self._claimed(header.run_id) as stored:
            if stored:
                state = self._load(stored)
                if state.header.message != header.message:
                    raise InputError(f"run {header.run_id!r} exists, and was started with another message")
                return await self._go_on(state, [], deps, emit)
            deps = await self._prepare(deps)
            header.at, header.had_deps = time.time(), deps is not None
            return await self._drive(Journal(self.store, RunState(header), stored=0), deps, emit)

    async def resume(self, run_id: str, answers: Callable[[RunState], list[AnswerGiven]], deps: Any) -> Result[Any]:
        async with self._claimed(_valid(run_id)) as stored:
            state = self._load(_known(run_id, stored))
            return await self._go_on(state, answers(state), deps, None)

    async def get(self, run_id: str) -> Result[Any]:
        state = fold(_known(run_id, await self.store.read(_valid(run_id))))
        if state.stopped is None:
            raise RunBusyError(f"run {run_id!r} is busy: it has no result yet")
        return RunView(self.workflow, state).result()

    @asynccontextmanager
    async def _claimed(self, run_id: str) -> AsyncIterator[list[Entry]]:
        stored = await self.store.claim(run_id)
        try:
            yield stored
        finally:
            await uninterrupted(self.store.release(run_id))

    def _load(self, stored: list[Entry]) -> RunState:
        state = fold(stored)
        if state.header.workflow_digest != self.workflow.digest:
            what = "steps, edges, models, prompts, schemas or tools"
            raise WorkflowError(f"run {state.header.run_id!r} was started by a workflow with other {what}")
        return state

    async def _go_on(self, state: RunState, answers: list[AnswerGiven], deps: Any, emit: Emit | None) -> Result[Any]:
        stopped = state.stopped
        if stopped and not (stopped.error.retryable if stopped.error else stopped.pending and answers):
            return RunView(self.workflow, state).result()
        deps = await self._prepare(deps)
        if deps is None and state.header.had_deps and any(tool.takes_deps for tool in self.workflow.tools):
            raise InputError(
                f"run {state.header.run_id!r} was started with deps, which are not stored; pass them again"
            )
        journal = Journal(self.store, state, stored=len(state.entries))
        for answer in answers:
            journal.record(answer)
        journal.record(RunResumed())
        return await self._drive(journal, deps, emit)

    async def _prepare(self, deps: Any) -> Any:
        """Whatever can fail here does so before the journal has changed."""
        if self.workflow.model_steps:
            await self.connection.open()
        return await call_user_code(self.make_deps) if deps is None and self.make_deps else deps

    async def _drive(self, journal: Journal, deps: Any, emit: Emit | None) -> Result[Any]:
        view = RunView(self.workflow, journal.state)
        listener = Listener(emit, self.workflow.speakers)
        await Run(view, journal, self.connection, listener, deps=deps, retries=self.retries).drive()
        return view.result()


def new_run_id() -> str:
    return f"run_{uuid.uuid4().hex}"


def _valid(run_id: str) -> str:
    if not (isinstance(run_id, str) and run_id.isprintable() and 0 < len(run_id) <= 256):
        raise InputError("run_id must be text of 1 to 256 printable characters, such as result.run_id")
    return run_id


def _known(run_id: str, stored: list[Entry]) -> list[Entry]:
    if not stored:
        raise UnknownRunError(f"this store has no run {run_id!r}")
    return stored
