"""What a router was built from, once its options are checked."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tierroute.router.backend.protocol import RouterBackend
from tierroute.router.meter.retries.throttle import Throttles
from tierroute.router.runtimes.host import runtime_of
from tierroute.router.store import Store
from tierroute.router.workflow.graph import Workflow
from tierroute.router.workflow.subagent import AgentNode
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.limits import Quota
from tierroute.steps.kinds.runtime import RuntimeStep

_SIMULATED_QUOTA = " (simulated)"


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A workflow and all that it runs with. It runs nothing itself: an `Engine` is built on it.

    Attributes:
        has_own_client: Whether a client was given. If not, as a subagent it uses its caller's.
        launch: How the command line was called. It goes into each run's header, to find the run's workflow again.
    """

    workflow: Workflow
    backend: RouterBackend
    has_own_client: bool
    store: Store
    lease_seconds: float
    retries: int
    throttles: Throttles
    make_deps: Callable[[], Any] | None
    launch: Mapping[str, Any] = field(default_factory=dict)
    name: str | None = None
    version: str | None = None

    def __post_init__(self) -> None:
        for option, value in (("name", self.name), ("version", self.version)):
            if value is not None and not (isinstance(value, str) and value.isprintable() and 0 < len(value) <= 256):
                expected = "expected text of 1 to 256 printable characters"
                raise WorkflowError(f"{option}: {expected}, not {value!r:.60}", option=(option,))

    @cached_property
    def agents(self) -> list[AgentNode]:
        """The workflow, and then its subagents at any depth."""
        return list(AgentNode([self.workflow], self.backend).agents())

    @cached_property
    def runtime_steps(self) -> list[tuple[AgentNode, RuntimeStep]]:
        steps = ((agent, step) for agent in self.agents for step in agent.workflow.steps.values())
        return [(agent, step) for agent, step in steps if isinstance(step, RuntimeStep)]

    @property
    def subagent_with_own_client(self) -> str | None:
        """The first whose requests would get past a client that is put in the router's place."""
        return next((each.prefix[:-1] for each in self.agents if each.has_own_client), None)

    def quotas_of(self, workflow: Workflow) -> Sequence[Quota]:
        """Simulated spend meets the same ceilings, but must not use up what live runs on the store have left."""
        if not self.launch.get("simulate"):
            return workflow.quotas
        return [replace(q, name=q.name.removesuffix(_SIMULATED_QUOTA) + _SIMULATED_QUOTA) for q in workflow.quotas]

    async def open_backends(self) -> None:
        for agent in self.agents:
            if agent.workflow.model_uses:
                await agent.backend.open()
        await self.prepare_runtimes()

    async def prepare_runtimes(self) -> None:
        for agent, step in self.runtime_steps:
            await runtime_of(step).prepare(step, agent.backend)


def require_valid(lease_seconds: object, retries: object) -> None:
    if not (isinstance(lease_seconds, int | float) and 0 < lease_seconds < math.inf):
        raise WorkflowError("lease_seconds: expected a number over 0", option=("lease_seconds",))
    if not isinstance(retries, int) or retries < 0:
        raise WorkflowError("retries: expected a whole number, 0 or more", option=("retries",))
