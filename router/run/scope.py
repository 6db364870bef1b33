"""One agent of a run, which is the router itself, a subagent or a branch, with all that binds it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from tierroute.router.backend.protocol import RouterBackend
from tierroute.router.meter.batching import Wave
from tierroute.router.meter.meter import Meter
from tierroute.router.meter.quotas import Quotas
from tierroute.router.meter.retries.throttle import Throttles
from tierroute.router.run.earmarks import earmark_of
from tierroute.router.run.events import Listener
from tierroute.router.run.journal import Journal, record
from tierroute.router.run.observers import Observers
from tierroute.router.run.results import RunView
from tierroute.router.run.stop_signal import StopSignal
from tierroute.router.tracing import Tracing
from tierroute.router.workflow.data_policy import regions_of
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.fallback import FallbackModel
from tierroute.schemas.journal import Entry
from tierroute.schemas.limits import Permissions, Quota
from tierroute.schemas.models import Model
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.state.run_state import RunState
from tierroute.steps.tools.tool import Tool
from tierroute.steps.user_context import Context, context_of, continuing, with_copies

FunctionFor = Callable[[Tool[..., Any]], Callable[..., Any]]


@dataclass(frozen=True, kw_only=True)
class AgentScope:
    """One agent of one run, with all that it works with."""

    workflow: Workflow
    state: RunState
    backend: RouterBackend
    retries: int
    deps: Any
    caller: "AgentScope | None" = None
    stop_signal: StopSignal | None = None
    """That of the nearest group of agents which work side by side."""
    item: Any = None
    """The Python value of the nearest `Each`'s item."""
    # These serve the whole run.
    cap: Quota | None
    quotas_of: Callable[[Workflow], Sequence[Quota]]
    function_for: FunctionFor
    throttles: Throttles
    journal: Journal
    listener: Listener
    observers: Observers
    tracing: Tracing
    wave: Wave | None = None
    """With one, model calls go into message batches."""

    @cached_property
    def view(self) -> RunView:
        if self.caller and self.state.branch:
            return self.caller.view.of_branch(self.state)
        return RunView(self.workflow, self.state)

    @property
    def lineage(self) -> Sequence["AgentScope"]:
        """From the router that was called down to this agent. A subagent is bound by all that binds its callers."""
        return [*self.caller.lineage, self] if self.caller else [self]

    @cached_property
    def workflows(self) -> Sequence[Workflow]:
        return [scope.workflow for scope in self.lineage]

    @cached_property
    def has_hooks(self) -> bool:
        return any(each.hooks or any(step.hooks for step in each.steps.values()) for each in self.workflows)

    @cached_property
    def quotas(self) -> Quotas:
        given = [quota for workflow in self.workflows for quota in self.quotas_of(workflow)]
        # Two with one name and period share a total, and the lower binds.
        by_total = {(q.name, q.per, q.per_tenant): q for q in sorted(given, key=attrgetter("usd"), reverse=True)}
        binding = [*by_total.values(), *([self.cap] if self.cap else [])]
        earmark_for = partial(earmark_of, self.workflows, self.state)
        pause = self.stop_signal.sleep if self.stop_signal else None
        return Quotas(self.journal.held_lease, binding, self.state.root.header.tenant, self.cap, pause, earmark_for)

    @cached_property
    def meter(self) -> Meter:
        region = next(iter(regions_of(self.workflows)), None)
        return Meter(self.backend, self.workflow.table, self.throttles, self.retries, region)

    @property
    def step(self) -> BaseStep:
        return self.workflow.steps[self.state.visit.step]

    @property
    def layers(self) -> list[Permissions]:
        """Two for each agent: its router's, then its open step's."""
        return [rules for scope in self.lineage for rules in scope.workflow.layers(scope.step)]

    def model(self, model_id: str) -> Model:
        """The header has no row for a model that came into the workflow after the run began."""
        return self.state.models.get(model_id) or self.workflow.models[model_id]

    def fallbacks(self, step: BaseStep, model_id: str) -> Sequence[FallbackModel]:
        """At the prices that the run began with."""
        return [FallbackModel(each.id, self.model(each.id)) for each in self.workflow.fallbacks(step, model_id)]

    def context(self, state: RunState) -> Context:
        return with_copies(self.uncopied_context(state))

    def uncopied_context(self, state: RunState | None = None, *, about: "AgentScope | None" = None) -> Context:
        """For an event of an agent within this one, it has that agent's item and none of its siblings' facts."""
        state, place = state or self.state, (about or self).state.place
        facts = state.facts if place == state.place else state.fact_log.seen_from(place).facts
        item = about.item if about else self.item if state.has_item else None
        own = context_of(state, self.view.output_of, self.deps, facts, item)
        if self.caller and state.sharing_message[1:]:
            return continuing(self.caller.uncopied_context(about=self), own, has_outcome=state.last_outcome is not None)
        return own

    def require_not_stopped(self) -> None:
        """Before anything new that costs money or has an effect."""
        if self.stop_signal:
            self.stop_signal.require_unset()

    def until_stopped(self) -> AbstractAsyncContextManager[None]:
        """Around work that can be cancelled, and done again, at no cost."""
        return self.stop_signal.interrupting() if self.stop_signal else nullcontext()

    def record(self, entry: Entry) -> None:
        record(entry, self.state)
        self.listener.saw(entry, self.state)
