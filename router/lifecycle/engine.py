"""Starts, resumes and forks runs: takes a run from the store, drives it if there is anything to do, gives it back."""

import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

from tierroute.router.approvals.answers import expiries, new_answers
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.lifecycle.driver import Driver, LocalDriver, RunInputs
from tierroute.router.lifecycle.forks import forked, inherit, relatives_writes
from tierroute.router.lifecycle.hosted_sessions import HostedSessions
from tierroute.router.lifecycle.ownership import require_own
from tierroute.router.lifecycle.resume_checks import Switch, model_switches, require_same
from tierroute.router.lifecycle.setup import Setup
from tierroute.router.lifecycle.superseding import take_answers
from tierroute.router.run.events import Emit, Listener
from tierroute.router.run.journal import Journal, fold, record, recover
from tierroute.router.run.requests import ForkRequest, ResumeRequest, RunRequest, new_run_id, require_same_message
from tierroute.router.run.results import RunView
from tierroute.router.store.access import in_store
from tierroute.router.store.lease import HeldLease, holding
from tierroute.router.threads import in_thread
from tierroute.schemas.errors import InputError
from tierroute.schemas.journal import Entry, PastWrite, RunResumed, RunStarted
from tierroute.schemas.limits import Quota
from tierroute.schemas.results import Result, waits_for_batch
from tierroute.schemas.spec import suggest
from tierroute.steps.outcomes import can_go_on
from tierroute.steps.state.run_state import RunState

T = TypeVar("T")


class Engine:
    """The verbs that need a run's lease. It decides whether a run has work to do, and leaves the work to its driver."""

    def __init__(self, setup: Setup, driver: Driver | None = None) -> None:
        self.setup = setup
        self.workflow, self.store, self.lease_seconds = setup.workflow, setup.store, setup.lease_seconds
        self._driver = driver or LocalDriver(setup)

    def archive(self, tenant: str | None = None) -> Archive:
        return Archive(self.store, tenant, self.setup.name)

    def hosted_sessions(self) -> HostedSessions:
        return HostedSessions(self.setup.backend, self.setup.agents)

    async def deleting(self, delete: Callable[[HostedSessions], T]) -> T:
        """Call something that deletes runs, and waits for their hosted sessions to be deleted first."""
        sessions = self.hosted_sessions()
        return await sessions.during(lambda: delete(sessions))

    def listener(self, emit: Emit | None = None, text_from: Collection[str] | None = None) -> Listener:
        streamed_steps = self.workflow.streamed_steps
        return Listener(
            emit, streamed_steps, streamed_steps if text_from is None else self._model_steps_named(text_from)
        )

    def _model_steps_named(self, text_from: Collection[str]) -> list[str]:
        if not isinstance(text_from, Iterable):
            raise InputError(f"text_from takes the names of steps, not {text_from!r}")
        names = [text_from] if isinstance(text_from, str) else list(text_from)
        known = [agent.prefix + step for agent in self.setup.agents for step in agent.workflow.model_steps]
        for name in names:
            if name not in known:
                raise InputError(f"text_from: {name!r} is no step with a model; {suggest(name, known)}")
        return names

    async def start(
        self, request: RunRequest, listener: Listener | None = None, *, cap: Quota | None = None
    ) -> Result[Any]:
        """A known id gives that run, so that a message which is delivered twice is handled once.

        `cap` is a quota whose end stops the run where it is, whatever its edges say.
        """
        header, inputs = await request.read(self.workflow), RunInputs(request.deps, listener, cap)
        if request.run_id is not None and (known := await self.known(header)) and _is_at_rest(known):
            return RunView(self.workflow, known).result()  # It needs no lease, and so is never busy.
        async with holding(self.store, header.run_id, self.lease_seconds) as held_lease:
            if request.run_id is not None and (state := await self.known(header)):
                return await self.resume_if_needed(held_lease, state, inputs)
            return await self.begin(held_lease, header, inputs)

    async def begin(
        self, held_lease: HeldLease, header: RunStarted, inputs: RunInputs, past_writes: list[PastWrite] | None = None
    ) -> Result[Any]:
        """Drive a run that the store does not have yet. It repeats none of `past_writes`."""
        deps = await self._driver.prepare(inputs.deps)
        header.at, header.had_deps, header.launch = time.time(), deps is not None, dict(self.setup.launch)
        header.name, header.version = self.setup.name, self.setup.version
        journal = Journal(held_lease, RunState(header), stored=0)
        if past_writes:
            inherit(journal.state, past_writes)
        return await self._driver.drive(journal, replace(inputs, deps=deps))

    async def resume(
        self, request: ResumeRequest, listener: Listener | None = None, *, cap: Quota | None = None
    ) -> Result[Any]:
        archive = self.archive(request.tenant)
        # Before the lease, so that no tenant can keep another's run busy.
        info = await self.ask(archive.latest if request.run_id is None else lambda: archive.info(str(request.run_id)))
        async with holding(self.store, info.run_id, self.lease_seconds) as held_lease:
            state = fold(await self.ask(archive.journal, info.run_id))
            require_own(state.header, self.setup.name)
            return await self.resume_if_needed(held_lease, state, RunInputs(request.deps, listener, cap), request)

    async def go_on(
        self, run_id: str, admit: Callable[[RunState], object], inputs: RunInputs | None = None
    ) -> Result[Any]:
        """As `start` does for a known id, so no limit is tried again. `admit` can refuse the run by raising."""
        async with holding(self.store, run_id, self.lease_seconds) as held_lease:
            state = fold(await self.ask(Archive(self.store).journal, run_id))
            require_own(state.header, self.setup.name)  # Not as unknown, which would keep it from the right worker.
            admit(state)
            return await self.resume_if_needed(held_lease, state, inputs or RunInputs())

    async def fork(self, request: ForkRequest) -> Result[Any]:
        entries = await self.ask(self.archive(request.tenant).journal, request.run_id)
        state = forked(entries, new_run_id(), request.at, request.visit)
        require_own(replace(state.header, run_id=request.run_id), self.setup.name)
        state.header.name, state.header.version = self.setup.name, self.setup.version
        async with holding(self.store, state.header.run_id, self.lease_seconds) as held_lease:
            news: list[Entry] = [RunResumed(budget=request.budget)] if request.budget else []
            return await self._continue(Journal(held_lease, state, stored=0), news, RunInputs(request.deps))

    async def get(self, run_id: str, tenant: str | None) -> Result[Any]:
        return RunView(self.workflow, await self.ask(self.archive(tenant).stopped_state, run_id)).result()

    async def ask(self, call: Callable[..., T], *arguments: Any) -> T:
        """Call something that uses the store."""
        return await in_store(self.store, call, *arguments)

    async def known(self, header: RunStarted) -> RunState | None:
        """The stored run with this id, which must have been started with the same message."""
        if not (entries := await self.ask(self.store.read, header.run_id)):
            return None
        if not isinstance(entries[0], RunStarted):
            raise InputError(f"the run id {header.run_id!r} is taken by a record that is no run")
        _require_same_request((state := fold(entries)).header, header, self.setup.name)
        return state

    async def resume_if_needed(
        self, held_lease: HeldLease, state: RunState, inputs: RunInputs, request: ResumeRequest | None = None
    ) -> Result[Any]:
        journal = Journal(held_lease, state, stored=len(state.entries))
        if state.stopped is None:
            recover(state)
        expired = {denial.pending_id: denial for denial in expiries(state)}
        # On a thread, since a reply can be a file.
        answers = await in_thread(lambda: new_answers(state, request, self.setup.agents)) if request else []
        news: list[Entry] = [*expired.values(), *(each for each in answers if each.pending_id not in expired)]
        switches = model_switches(self.workflow, state) if request and request.switch_model else []
        if state.superseded:
            take_answers(state, answers)
        elif _has_work(state, [*news, *(switch.entry for switch in switches)], request):
            resumed = RunResumed(budget=request.budget if request else None)
            return await self._continue(journal, [*news, resumed], inputs, switches)
        await journal.commit()
        return RunView(self.workflow, state).result()

    async def _continue(
        self, journal: Journal, news: list[Entry], inputs: RunInputs, switches: Sequence[Switch] = ()
    ) -> Result[Any]:
        """Whatever can refuse does so before the store has changed."""
        state = journal.state
        require_same(self.workflow, state, may_switch=bool(switches))
        deps = await self._driver.prepare(inputs.deps)
        if deps is None and state.header.had_deps:  # A hook that finds none could let through what it should deny.
            run = f"run {state.header.run_id!r}"
            raise InputError(f"{run} was started with deps, which are not stored; pass them again")
        async with self._among_relatives(journal):
            for switch in switches:
                record(switch.entry, switch.agent)
            for entry in news:
                record(entry, state)
            await journal.commit()
            return await self._driver.drive(journal, replace(inputs, deps=deps))

    @asynccontextmanager
    async def _among_relatives(self, journal: Journal) -> AsyncIterator[None]:
        """Of a run and its forks, only one may be writing: the one that has the lease on the first of them."""
        header = journal.state.header
        if not any(tool.writes for tool in self.workflow.tools):
            yield
            return
        async with journal.held_lease.along_with(header.origin):
            inherit(journal.state, await self.ask(relatives_writes, self.store, header))
            yield


def _require_same_request(stored: RunStarted, new: RunStarted, name: str | None) -> None:
    if stored.tenant != new.tenant:
        raise InputError(f"the run id {new.run_id!r} is taken by a run that has another tenant, or none")
    require_own(stored, name, InputError)
    require_same_message(stored, new)


def _is_at_rest(state: RunState) -> bool:
    return state.stopped is not None and not _has_work(state, [])


def _has_work(state: RunState, answers: list[Entry], request: ResumeRequest | None = None) -> bool:
    assert state.stopped is not None
    if state.superseded:
        return False
    if waits_for_batch(state.stopped.pending) and not state.calls_in_batches:
        return True
    if state.stopped.pending:
        return bool(answers or expiries(state) or (request and request.budget))
    return can_go_on(state.stopped.error, by="run" if request is None else "new_budget" if request.budget else "resume")
