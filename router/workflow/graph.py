"""A workflow: steps and rules that have been checked against each other, and what follows from their graph."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import UnionType
from typing import TYPE_CHECKING, Any, Union, get_args, get_origin

from pydantic import InstanceOf

from tierroute.router.backend.protocol import RouterBackend
from tierroute.router.workflow.learned_file import LearnedModel
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.fallback import Fallback, FallbackModel, fallbacks_for
from tierroute.schemas.journal import RunStarted
from tierroute.schemas.limits import Budget, DataPolicy, Permissions, Quota
from tierroute.schemas.messages import Block
from tierroute.schemas.models import Model, ModelTable
from tierroute.schemas.spec import Spec, repeats, suggest
from tierroute.steps.edges.references import BY_FALLBACK, means_verdict
from tierroute.steps.edges.routing import Route, tests_of
from tierroute.steps.hooks import Hook
from tierroute.steps.kinds.base import BaseStep, BuiltBranch, ModelUse, Reviewer
from tierroute.steps.kinds.learned import RouterOutput
from tierroute.steps.kinds.linear_model import LinearModel
from tierroute.steps.kinds.model import ModelStep
from tierroute.steps.outputs.api_schema import UnusableSchema
from tierroute.steps.outputs.majority import AGREEMENT
from tierroute.steps.outputs.output_type import WHOLE, OutputType, shape_of
from tierroute.steps.tools.sandbox import Sandbox
from tierroute.steps.tools.tool import Tool
from tierroute.steps.values.json_data import digest
from tierroute.steps.values.shapes import Shape

if TYPE_CHECKING:
    import networkx as nx

SUMMARY_MODEL = "haiku"
_NO_RULES = Permissions()


@dataclass(frozen=True, kw_only=True)
class WorkflowSpec(Spec):
    """A workflow as its author wrote it, in Python or in a file."""

    steps: Sequence[InstanceOf[BaseStep]]
    output: Any
    budget: Budget | None
    quotas: Sequence[Quota]
    permissions: Permissions | None
    hooks: Sequence[Hook]
    data_policy: DataPolicy | None
    model_table: Sequence[Model]
    sandbox: Sandbox | None
    fallback: Mapping[str, Sequence[str]] | None = None

    def fault(self, problem: str, *option: str | int) -> WorkflowError:
        return WorkflowError(problem, option=option)


@dataclass(frozen=True, kw_only=True)
class Branch(BuiltBranch):
    """A branch as a workflow of its own. What it has no value for, it takes from its caller."""

    label: str
    workflow: "Workflow"
    is_step: bool = False
    backend: RouterBackend | None = None
    retries: int | None = None
    make_deps: Callable[[], Any] | None = None

    @property
    def output_types(self) -> Sequence[OutputType | None]:
        return self.workflow.output_types

    @property
    def calls_models(self) -> bool:
        return any(step.calls_models for step in self.workflow.steps.values())


class Workflow:
    """The steps and rules of a router, as a graph.

    That of a branch which is a single step is `enclosed_by` the workflow and the step that have the branch.
    """

    def __init__(self, spec: WorkflowSpec, enclosed_by: "tuple[Workflow, str] | None" = None) -> None:
        self.spec = spec
        self.enclosed_by = enclosed_by
        self.sandbox = spec.sandbox or Sandbox()
        self.budget = spec.budget or Budget()
        self.quotas = spec.quotas
        self.permissions = spec.permissions or _NO_RULES
        self.hooks = spec.hooks
        self.policy = spec.data_policy or DataPolicy()
        self.table = ModelTable(spec.model_table)
        self.steps = {
            step.name: step.with_models_found(self.table.wire_id, LearnedModel.load) for step in _distinct(spec)
        }
        self.fallback = Fallback(spec.fallback, self.table, self.policy)
        self._own_fallbacks = {name: self._checked_fallbacks(step) for name, step in self.steps.items()}
        self.steps = {name: step.with_branches(partial(self._branch, step)) for name, step in self.steps.items()}
        self.branches = {name: branches_of(step) for name, step in self.steps.items()}
        self.first = spec.steps[0].name
        self.graph = _graph(self.steps)
        try:
            self.output = None if spec.output is None else RouterOutput(spec.output, self.classifiers)
        except UnusableSchema as error:
            raise spec.fault(f"output: {error}", "output") from None
        for step in self.steps.values():
            self.steps[step.name] = step.with_draft_type(partial(self._draft_type, step))
        self.routes = {name: self._routes(step) for name, step in self.steps.items()}

    @cached_property
    def model_steps(self) -> dict[str, ModelStep]:
        """Those that are one conversation with one model, which can be streamed or copied for another model."""
        return {name: step for name, step in self.steps.items() if isinstance(step, ModelStep)}

    @cached_property
    def model_uses(self) -> list[tuple[BaseStep, ModelUse]]:
        return [(step, use) for step in self.steps.values() for use in step.model_uses]

    @cached_property
    def classifiers(self) -> dict[str, LinearModel]:
        return {name: model for name, step in self.steps.items() if (model := step.local_classifier)}

    @cached_property
    def tools(self) -> list[Tool[..., Any]]:
        """All that can run, those of its subagents and branches too."""
        return [tool for step in self.steps.values() for tool in within_reach(step)]

    @cached_property
    def models_of_step_branches(self) -> list[tuple[BaseStep, str]]:
        """Each with the step that has the branch. They share this workflow's table, client and data policy."""
        built = [(self.steps[name], each) for name, by_name in self.branches.items() for each in by_name.values()]
        within = [(step, branch.workflow) for step, branch in built if branch.is_step]
        own = [(step, use.model) for step, inner in within for _, use in inner.model_uses]
        return own + [(step, model) for step, inner in within for _, model in inner.models_of_step_branches]

    @cached_property
    def sharing_message(self) -> list["Workflow"]:
        """Its branches, at any depth, that work on its own message and history."""
        steps = (name for name, step in self.steps.items() if not step.items_from)
        branches = [branch.workflow for name in steps for branch in self.branches[name].values()]
        return [each for branch in branches for each in (branch, *branch.sharing_message)]

    @cached_property
    def models(self) -> dict[str, Model]:
        """The table's row for each model id that can be sent."""
        compacted = (step for step in self.steps.values() if step.compacts_at)
        uses = [(step, use.model) for step, use in self.model_uses] + self.models_of_step_branches
        uses += [(step, self.table.wire_id(step.summarized_by or SUMMARY_MODEL)) for step in compacted]
        ids = [*(model_id for _, model_id in uses), *(each.id for use in uses for each in self.fallbacks(*use))]
        return {model_id: row for model_id in ids if (row := self.table.find(model_id))}

    @cached_property
    def output_types(self) -> list[OutputType | None]:
        """Those that a run can end with. `None` is one that is not known."""
        if self.output:
            return [self.output]
        return [maker.output_type for name in self.steps if self.can_end(name) for maker in self.producers_after(name)]

    @cached_property
    def cached_steps(self) -> set[str]:
        """The steps whose conversation is worth caching, since it can get another turn."""
        return {
            name
            for name, step in self.steps.items()
            if step.caches_conversation and (step.toolbox or step.server_tools or name in self.steps_before(name))
        }

    @cached_property
    def pins(self) -> dict[str, dict[str, str]]:
        """For each step, a short digest of each part that a run depends on."""
        edges = {name: {"edges": [route.pin() for route in routes]} for name, routes in self.routes.items()}
        return {
            name: {aspect: digest(value)[:12] for aspect, value in (step.pins() | edges[name]).items()}
            for name, step in self.steps.items()
        }

    @cached_property
    def digest(self) -> str:
        return digest(self.pins, [use.prompt for _, use in self.model_uses])

    @cached_property
    def reviews_ahead(self) -> dict[str, list[Reviewer]]:
        """For each step that is not a review, the reviews that can come after it."""
        reviews = [review for step in self.steps.values() if (review := step.as_reviewer)]
        before = {review.name: self.steps_before(review.name) for review in reviews}
        return {
            name: [] if step.as_reviewer else [review for review in reviews if name in before[review.name]]
            for name, step in self.steps.items()
        }

    @cached_property
    def streamed_steps(self) -> set[str]:
        """The steps whose text can reach the caller with no other model in between."""
        return {
            name
            for name, step in self.model_steps.items()
            if step.output_type.is_text and not step.as_reviewer and self._is_heard(name)
        }

    def fallbacks(self, step: BaseStep, model_id: str) -> Sequence[FallbackModel]:
        """For one of the models that this step sends to, in order. They are no part of its pins."""
        own = self._own_fallbacks[step.name]
        if own is None or (step.own_fallbacks and model_id != step.model_uses[0].model):
            own = self.fallback.of(model_id)
        if own and step.turn_upgrade and model_id == step.turn_upgrade.model != step.model_uses[0].model:
            # The turn was taken from the step's own model, so an outage must not hand it back.
            return [each for each in own if each.model != self.table.find(step.model_uses[0].model)]
        return own

    def layers(self, step: BaseStep) -> tuple[Permissions, Permissions]:
        return self.permissions, step.rules or _NO_RULES

    def header(self, run_id: str, message: list[Block]) -> RunStarted:
        return RunStarted(
            run_id=run_id, workflow_digest=self.digest, models=self.models, first_step=self.first, message=message
        )

    def steps_before(self, name: str) -> set[str]:
        """The steps that can have run when this one is entered. In a cycle that includes itself."""
        import networkx as nx

        direct = set(self.graph.predecessors(name))
        return direct.union(*(nx.ancestors(self.graph, step) for step in direct))

    def producers_after(self, name: str) -> list[BaseStep]:
        """The steps whose output can be standing when this one has finished."""
        step = self.steps[name]
        return [step] * step.makes_output + (self.producers_before(name) if step.passes_output_on else [])

    def producers_before(self, name: str, *, drafts: bool = False) -> list[BaseStep]:
        """The steps whose output can be standing when this one is entered. `drafts` looks past errors and replies."""
        producers, waiting, seen = {}, [name], {name}
        while waiting:
            for source, _, index in self.graph.in_edges(waiting.pop(), keys=True):
                step = self.steps[source]
                failed = bool(step.edges[index].errors)
                skipped = drafts and (failed or step.asks_person)
                if step.makes_output and not (failed or skipped):
                    producers[source] = step
                if source not in seen and (skipped or (step.passes_output_on and not failed)):
                    seen.add(source)
                    waiting.append(source)
        return list(producers.values())

    def shape_after(self, name: str, fields: Sequence[str]) -> Shape:
        """The shape of a field of this step's output. It is empty if the step cannot produce that field."""
        step = self.steps[name]
        if list(fields) == [AGREEMENT] and any(use.votes for use in step.model_uses):
            return Shape.of({"type": "number"})
        if (review := step.as_reviewer) and means_verdict(fields, shape_of(step.output_type).fields):
            return review.first_ruling.shape.field("verdict")
        if review and list(fields) == [BY_FALLBACK] and BY_FALLBACK not in shape_of(step.output_type).fields:
            return Shape.of({"type": "boolean"})
        shape = Shape.union(shape_of(maker.output_type) for maker in self.producers_after(name))
        if list(fields) == [WHOLE] and not shape.fields:
            return shape
        for field in fields:
            shape = shape.field(field)
        return shape

    def can_end(self, name: str) -> bool:
        """Whether the step may succeed and match no edge. Only single tests of listed values prove otherwise."""
        routes = [r for r in self.routes[name] if not r.edge.errors and not r.edge.may_be_passed_over]
        if any(not route.tests for route in routes):
            return False
        tests = [route.tests[0] for route in routes if len(route.tests) == 1 and route.tests[0].source is None]
        for key, fields in {test.key: test.fields for test in tests}.items():
            shape = self.shape_after(name, fields)
            rivals = [test for test in tests if test.key == key]
            if shape.is_enumerable and all(any(t.holds_for(value) for t in rivals) for value in shape.listed):
                return False
        return True

    def _branch(self, step: BaseStep, name: str, given: Any) -> Branch:
        """A single step is built anew for each workflow, since it has that workflow's model table and fallback."""
        label = step.label_of_branch(name)
        if isinstance(given, Branch) and not given.is_step:
            return replace(given, label=label)
        if not isinstance(given, Branch | BaseStep):
            tool = given.as_tool("branch", "A branch.")
            return Branch(
                label=label,
                workflow=tool.workflow,
                backend=tool.backend,
                retries=tool.retries,
                make_deps=tool.make_deps,
            )
        steps = given.workflow.spec.steps if isinstance(given, Branch) else [given]
        unset: dict[str, Any] = dict.fromkeys(("output", "budget", "permissions", "data_policy", "sandbox"))
        try:
            workflow = Workflow(replace(self.spec, steps=steps, quotas=(), hooks=(), **unset), (self, step.name))
        except WorkflowError as error:
            raise fault_in_branch(step, name, error) from None
        return Branch(label=label, workflow=workflow, is_step=True)

    def _checked_fallbacks(self, step: BaseStep) -> Sequence[FallbackModel] | None:
        """Its own model is left out, so that steps can share a list and a variant can take any model."""
        if step.own_fallbacks is None:
            return None
        try:
            listed = fallbacks_for(None, step.own_fallbacks, self.table, self.policy)
        except WorkflowError as error:
            raise step.fault(error.problem, *error.option) from None
        return [each for each in listed if each.id != step.model_uses[0].model]

    def _is_heard(self, speaker: str) -> bool:
        waiting, seen = [speaker], {name for name, step in self.steps.items() if step.model_uses}
        while waiting:
            name = waiting.pop()
            onward = {route.edge.to for route in self.routes[name] if not route.edge.errors} - seen
            if self.can_end(name) or any(self.steps[to].asks_person for to in onward):
                return True
            seen |= onward
            waiting += [to for to in onward if self.steps[to].passes_output_on]
        return False

    def _routes(self, step: BaseStep) -> list[Route]:
        ways = ((edge, self.steps[edge.to]) for edge in step.edges)
        return [Route(edge, tests_of(edge, self.steps), to.calls_models, bool(to.as_reviewer)) for edge, to in ways]

    def _draft_type(self, review: BaseStep) -> Any:
        producers = self.producers_before(review.name, drafts=True)
        known = [made for step in producers if step is not review and (made := step.output_type)]
        types = {_without_none(made.annotation): made.name for made in known}
        if len(types) > 1:
            raise review.fault(f"its drafts can be {' or '.join(types.values())}; say which it returns with `output`")
        return next(iter(types), self.output.annotation if self.output else None)


def within_reach(step: BaseStep) -> Iterator[Tool[..., Any]]:
    for tool in step.toolbox.values():
        yield from (tool, *tool.inner_tools)
    for branch in branches_of(step).values():
        yield from branch.workflow.tools


def branches_of(step: BaseStep) -> dict[str, Branch]:
    return {name: branch for name, branch in step.built_branches.items() if isinstance(branch, Branch)}


def fault_in_branch(step: BaseStep, name: str, fault: WorkflowError) -> WorkflowError:
    option = step.option_of_branch(name)
    return step.fault(": ".join([*map(str, option), fault.problem]), *option, *fault.option)


def _without_none(annotation: Any) -> Any:
    """A function that returns `None` passes on another's output, so `None` is no part of its own type."""
    options = [option for option in get_args(annotation) if option is not type(None)]
    return options[0] if get_origin(annotation) in (Union, UnionType) and len(options) == 1 else annotation


def _distinct(spec: WorkflowSpec) -> Sequence[BaseStep]:
    if not spec.steps:
        raise spec.fault("a workflow needs at least one step", "steps")
    for index, name in repeats(step.name for step in spec.steps):
        raise spec.fault(f"two steps are named {name!r}", "steps", index, "name")
    return spec.steps


def _graph(steps: dict[str, BaseStep]) -> "nx.MultiDiGraph[str]":
    import networkx as nx  # Slow to import, and not needed until a router is built.

    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    graph.add_nodes_from(steps)
    for step in steps.values():
        for index, edge in enumerate(step.edges):
            if edge.to not in steps:
                problem = f"there is no step {edge.to!r} to go to; {suggest(edge.to, steps)}"
                raise step.fault(problem, *step.option_of_edge(index))
            graph.add_edge(step.name, edge.to, key=index)
    return graph
