"""What becomes of a run that has work to do, once the engine holds its lease."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Protocol

from tierroute.router.execution.runner import GraphRunner
from tierroute.router.lifecycle.setup import Setup
from tierroute.router.meter.batching import Wave
from tierroute.router.run.earmarks import note_success
from tierroute.router.run.events import Listener
from tierroute.router.run.hook_calls import HookCalls
from tierroute.router.run.journal import Journal
from tierroute.router.run.observers import Observers
from tierroute.router.run.scope import AgentScope, FunctionFor
from tierroute.router.threads import call_user_code
from tierroute.router.tracing import Tracing
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.limits import Quota
from tierroute.schemas.results import Result, waits_for_batch


@dataclass(frozen=True)
class RunInputs:
    """What one start or resume of a run is handed. None of it is stored."""

    deps: Any = None
    listener: Listener | None = None
    cap: Quota | None = None


class Driver(Protocol):
    """How an engine's runs are driven: here and now, or for instance by a worker later."""

    async def prepare(self, deps: Any) -> Any:
        """Gives the run's deps. It is called before the store has changed, so it can refuse the run by raising."""

    async def drive(self, journal: Journal, inputs: RunInputs) -> Result[Any]:
        """Returns once the run is stored as stopped. `inputs` has the deps that `prepare` gave."""


@dataclass(frozen=True)
class LocalDriver:
    """Drives a run in this process until it ends or pauses.

    A comparison sets `function_for`, which says what runs for each tool, and `quotas_of`, to turn the quotas off.
    With a `wave`, model calls go into message batches.
    """

    setup: Setup
    function_for: FunctionFor = attrgetter("fn")
    quotas_of: Callable[[Workflow], Sequence[Quota]] | None = None
    wave: Wave | None = None

    async def prepare(self, deps: Any) -> Any:
        await self.setup.open_backends()
        make_deps = self.setup.make_deps
        return await call_user_code(make_deps) if deps is None and make_deps else deps

    async def drive(self, journal: Journal, inputs: RunInputs) -> Result[Any]:
        setup, streamed_steps = self.setup, self.setup.workflow.streamed_steps
        scope = AgentScope(
            workflow=setup.workflow,
            state=journal.state,
            backend=setup.backend,
            retries=setup.retries,
            deps=inputs.deps,
            cap=inputs.cap,
            quotas_of=self.quotas_of or setup.quotas_of,
            function_for=self.function_for,
            throttles=setup.throttles,
            journal=journal,
            listener=inputs.listener or Listener(None, streamed_steps, streamed_steps),
            observers=Observers(),
            tracing=Tracing(setup.backend.open_telemetry),
            wave=self.wave,
        )
        await GraphRunner(scope).drive()
        result = scope.view.result()
        if result.subtype == "success" and scope.quotas:
            note_success(setup.workflow, journal.state)
        if not (result.subtype == "paused" and waits_for_batch(result.pending)):  # Nobody is to be told, or to act.
            await HookCalls(scope, "Stop").run(result=result)
        await scope.observers.catch_up()
        return result
