"""The `Dispatcher`: a router's runs, driven by workers on any machine. Each sync verb only waits for its async form."""

import asyncio
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Unpack

import tenacity

from tierroute.router.lifecycle.archive import Archive
from tierroute.router.lifecycle.engine import Engine
from tierroute.router.router import Router
from tierroute.router.run.journal import fold, is_as_listed
from tierroute.router.run.requests import (
    AnswerOptions,
    ResumeRequest,
    RunRequest,
    SubmitOptions,
    new_run_id,
    require_concurrency,
    valid_name,
)
from tierroute.router.run.results import RunView
from tierroute.router.store.access import is_in_memory
from tierroute.router.temporal.cancellation import cancel_stored
from tierroute.router.temporal.queueing import QueueingDriver
from tierroute.router.threads import wait_for
from tierroute.schemas.errors import DispatchError, InputError, RunBusyError, WorkflowError
from tierroute.schemas.messages import Message
from tierroute.schemas.results import OutputT, Result
from tierroute.schemas.runs import OPEN_SUBTYPES, RunInfo
from tierroute.steps.outcomes import can_go_on
from tierroute.steps.state.run_state import RunState

if TYPE_CHECKING:
    from temporalio.client import Client

TASK_QUEUE = "tierroute"
CONCURRENCY = 50
GRACE_SECONDS = 20.0
_LONGEST_POLL_SECONDS = 1.0
_UNDER_WAY = ("queued", "running", "interrupted")

# A run is listed as paused a moment before its worker lets go of it.
_when_free = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: type(error) is RunBusyError),
    wait=tenacity.wait_random_exponential(0.02, max=0.5),
    stop=tenacity.stop_after_delay(5),
    reraise=True,
)


class Dispatcher(Generic[OutputT]):
    """Puts messages and answers in the router's store, and tells Temporal only which run has work.

    Args:
        router: Built from the same workflow, and on the same store, as the workers'.
        temporal: `host:port`, or a connected client. By default Temporal's own settings, or else `localhost:7233`.
        task_queue: The workers of one queue all run the same workflow.
    """

    def __init__(
        self, router: Router[OutputT], *, temporal: "str | Client | None" = None, task_queue: str = TASK_QUEUE
    ) -> None:
        try:
            from tierroute.router.temporal.client import Link
        except ImportError as error:
            remedy = "Temporal needs the temporal extra: pip install 'tierroute[temporal]'"
            raise DispatchError(f"{remedy} ({error})") from None
        if not isinstance(router, Router):
            raise WorkflowError(f"expected a Router, not {type(router).__name__}")
        if is_in_memory(router.setup.store):
            raise WorkflowError("workers cannot share a store in memory; give the router store='postgresql://...'")
        self._engine = Engine(router.setup, QueueingDriver(router.setup))
        self._link = Link(self._engine, temporal, valid_name(task_queue, "task_queue"))

    def submit(self, message: Message, **options: Unpack[SubmitOptions]) -> str:
        """Store a message for a worker to route, and give its run's id. The options are those of `Router.run`."""
        return wait_for(self.asubmit(message, **options))

    async def asubmit(self, message: Message, **options: Unpack[SubmitOptions]) -> str:
        _require_no_deps(options)
        request = RunRequest(message, **options)
        run_id = new_run_id() if request.run_id is None else valid_name(request.run_id)
        await self._link.connect()  # First, so that with a wrong address nothing is stored.
        if await self._store(replace(request, run_id=run_id)):
            await self._link.wake(run_id)
        return run_id

    def resume(self, run_id: str, **options: Unpack[AnswerOptions]) -> None:
        """Store any answers, and have a worker go on with the run. The options are those of `Router.resume`."""
        wait_for(self.aresume(run_id, **options))

    async def aresume(self, run_id: str, **options: Unpack[AnswerOptions]) -> None:
        _require_no_deps(options)
        request = ResumeRequest(valid_name(run_id), **options)
        await self._link.connect()
        await self._follow_temporal(await self._engine.ask(self._engine.archive(request.tenant).info, run_id))
        if _may_go_on(await _when_free(self._engine.resume)(request)):
            await self._link.wake(run_id)

    def cancel(self, run_id: str, *, tenant: str | None = None) -> None:
        """End a run for good, unless it has ended. One that a worker has makes no more model calls and starts no write.

        It does not wait for a write that is under way; `result` does. Only a fork goes on from a cancelled run.

        Raises:
            RunBusyError: The run is being driven, and not by a worker of this task queue.
        """
        wait_for(self.acancel(run_id, tenant=tenant))

    async def acancel(self, run_id: str, *, tenant: str | None = None) -> None:
        # Before the lease, so that no tenant can keep another's run busy, or reach its workflow.
        await self._engine.ask(self._engine.archive(tenant).info, run_id)
        try:
            was_open = await cancel_stored(self._engine, run_id, tenant)
        except RunBusyError:
            if await self._link.cancel(run_id):
                return
            was_open = await _when_free(cancel_stored)(self._engine, run_id, tenant)
        if was_open:
            await self._link.close(run_id)

    def result(self, run_id: str, *, seconds: float | None = None, tenant: str | None = None) -> Result[OutputT]:
        """The run's result, once it has ended or paused. After `seconds` it raises `TimeoutError`; the run goes on."""
        return wait_for(self.aresult(run_id, seconds=seconds, tenant=tenant))

    async def aresult(self, run_id: str, *, seconds: float | None = None, tenant: str | None = None) -> Result[OutputT]:
        archive, delay = self._engine.archive(tenant), 0.02
        async with asyncio.timeout(None if seconds is None else _valid_seconds(seconds, "seconds")):
            while True:
                result = await self._engine.ask(self._settled, archive, run_id)
                is_waiting = _has_timer(result) if result else delay == _LONGEST_POLL_SECONDS
                if is_waiting and await self._follow_temporal(await self._engine.ask(archive.info, run_id)):
                    result = await self._engine.ask(self._settled, archive, run_id)
                if result:
                    return result
                await asyncio.sleep(delay := min(delay * 1.5, _LONGEST_POLL_SECONDS))

    def work(self, *, concurrency: int = CONCURRENCY, grace_seconds: float = GRACE_SECONDS) -> None:
        """Be a worker until interrupted. Runs then get `grace_seconds` to end, and after that go to other workers."""
        asyncio.run(self.awork(concurrency=concurrency, grace_seconds=grace_seconds))

    async def awork(self, *, concurrency: int = CONCURRENCY, grace_seconds: float = GRACE_SECONDS) -> None:
        """The async form of `work`, which ends when it is cancelled."""
        require_concurrency(concurrency)
        _valid_seconds(grace_seconds, "grace_seconds")
        await self._engine.setup.open_backends()  # A worker with no key must not take runs.
        await self._link.work(concurrency, grace_seconds, self._admit)

    def _admit(self, state: RunState) -> None:
        """Raises if this worker must leave the run to another."""

    @_when_free
    async def _store(self, request: RunRequest) -> bool:
        """Whether a worker may have anything to do. A run that is under way is only checked to be the same."""
        info = await self._engine.ask(self._engine.store.info, request.run_id)
        if info:
            await self._engine.known(await request.read(self._engine.workflow))
            if await self._follow_temporal(info):
                return False
        return bool(info and info.subtype in _UNDER_WAY) or _may_go_on(await self._engine.start(request))

    async def _follow_temporal(self, run: RunInfo) -> bool:
        """Whether its workflow was cancelled or terminated. Temporal runs no code for the latter, so this stores it."""
        if run.subtype not in OPEN_SUBTYPES or not await self._link.is_cancelled(run):
            return False
        if run.subtype != "running":  # Otherwise its worker does.
            with suppress(RunBusyError):
                await cancel_stored(self._engine, run.run_id)
        return True

    def _settled(self, archive: Archive, run_id: str) -> Result[OutputT] | None:
        if (info := archive.info(run_id)).subtype in _UNDER_WAY:
            return None
        state = fold(archive.journal(run_id))
        return RunView(self._engine.workflow, state).result() if is_as_listed(state, info) else None


def _may_go_on(result: Result[Any]) -> bool:
    return result.subtype == "paused" or (result.subtype != "success" and can_go_on(result))


def _has_timer(result: Result[Any]) -> bool:
    """Only then does a run that has stopped have an open workflow."""
    return result.subtype == "paused" and any(item.expires_at for item in result.pending)


def _require_no_deps(options: Mapping[str, object]) -> None:
    if "deps" in options:
        raise InputError("deps are not stored, so they cannot reach a worker; give the router make_deps")


def _valid_seconds(seconds: float, name: str) -> float:
    if not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
        raise InputError(f"{name} must be a number, 0 or more, not {seconds!r}")
    return seconds
