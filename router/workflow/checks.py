"""Finds, when a router is built, the faults that would otherwise show up in a run, after money was spent."""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations

from tierroute.router.workflow.data_policy import policy_faults
from tierroute.router.workflow.graph import Workflow, fault_in_branch, within_reach
from tierroute.router.workflow.hosted_steps import hosted_faults
from tierroute.router.workflow.rule_checks import rule_faults
from tierroute.router.workflow.subagent import AgentNode
from tierroute.schemas.edges import Ref
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.models import limits_schemas, thinking_off
from tierroute.schemas.spec import repeats, suggest
from tierroute.steps.edges.references import ITEM
from tierroute.steps.edges.routing import ORDERINGS, Condition, Route
from tierroute.steps.kinds.agent_sdk import AgentSdk
from tierroute.steps.kinds.base import BaseStep, ModelUse
from tierroute.steps.kinds.linear_model import LinearModel
from tierroute.steps.outputs.api_schema import over_limits
from tierroute.steps.outputs.majority import AGREEMENT
from tierroute.steps.outputs.output_type import WHOLE, InvalidOutput, shape_of
from tierroute.steps.values.json_data import to_json
from tierroute.steps.values.shapes import ANYTHING, Shape

Faults = Iterator[WorkflowError]


class _Unproducible(Exception):
    """A path names something that is never there."""


def check(root: AgentNode) -> None:
    own = chain(_faults(root.workflow), _size_faults(root), rule_faults(root.workflow))
    for fault in chain(own, hosted_faults(root), policy_faults(root)):
        raise fault


def _faults(workflow: Workflow) -> Faults:
    yield from _graph_faults(workflow)
    for step in workflow.steps.values():
        yield from _model_faults(workflow, step)
        yield from _order_faults(workflow, step)
        yield from _reference_faults(workflow, step)
        for index, route in enumerate(workflow.routes[step.name]):
            for problem, *option in _route_problems(workflow, step, route):
                yield step.fault(f"edge to {route.edge.to!r}: {problem}", *step.option_of_edge(index), *option)
        yield from _shadowed_edge_faults(workflow, step)
        yield from _ending_faults(workflow, step)
        yield from _claim_faults(step)
        yield from _branch_faults(workflow, step)
    for name, classifier in workflow.classifiers.items():
        yield from _unsure_faults(workflow, workflow.steps[name])
        yield from _label_faults(workflow, workflow.steps[name], classifier)
    yield from _quota_faults(workflow)
    yield from _namesake_faults(workflow)
    yield from _sandbox_faults(workflow)
    yield from _workspace_faults(workflow)


def _workspace_faults(workflow: Workflow) -> Faults:
    steps = [step for step in workflow.steps.values() if isinstance(step, AgentSdk) and step.uses_files]
    for option in ("files", "workspaces"):
        for step in (step for step in steps if str(getattr(step, option)) != str(getattr(steps[0], option))):
            yield step.fault(
                f"{option}: it shares a working directory with {steps[0].name}; give both the same", option
            )


def _sandbox_faults(workflow: Workflow) -> Faults:
    known = dict.fromkeys(tool.name for tool in workflow.tools)
    for option in ("writes", "tools"):
        for name in (name for name in getattr(workflow.sandbox, option) if name not in known):
            problem = f"sandbox: {option}: no step has a tool {name!r}; {suggest(name, known)}"
            yield WorkflowError(problem, option=("sandbox", option))


def _namesake_faults(workflow: Workflow) -> Faults:
    """A repeated write is known by its tool's name, so one of two namesakes would be skipped for the other."""
    code_by_name: dict[str, object] = {}
    for step in workflow.steps.values():
        for tool in within_reach(step):
            if tool.writes and code_by_name.setdefault(tool.name, tool.code) != tool.code:
                yield step.fault(f"two different tools that write are named {tool.name!r}; rename one")


def _graph_faults(workflow: Workflow) -> Faults:
    import networkx as nx

    reachable = {workflow.first, *nx.descendants(workflow.graph, workflow.first)}
    for name, step in workflow.steps.items():
        if name not in reachable:
            yield step.fault(f"no edge leads here from the first step, {workflow.first!r}")
    hops = [(name, edge.to) for name, step in workflow.steps.items() for edge in step.edges if not edge.max_visits]
    unbounded: nx.DiGraph[str] = nx.DiGraph(hops)
    if not nx.is_directed_acyclic_graph(unbounded):
        cycle = nx.find_cycle(unbounded)
        names = " -> ".join([cycle[0][0], *(hop[1] for hop in cycle)])
        last = workflow.steps[cycle[-1][0]]
        yield last.fault(f"the cycle {names} has no bound; give one of its edges max_visits", "next")


def _model_faults(workflow: Workflow, step: BaseStep) -> Faults:
    if step.summarized_by and not workflow.table.find(step.summarized_by):
        yield step.fault(_unpriced(workflow, step.summarized_by), "summary_model")
    for use in step.model_uses:
        yield from _request_faults(workflow, step, use)


def _request_faults(workflow: Workflow, step: BaseStep, use: ModelUse) -> Faults:
    model = workflow.table.find(use.model)
    if model is None:
        yield step.fault(_unpriced(workflow, use.model), use.option)
        return
    if use.effort and use.effort not in model.efforts:
        levels = f"takes {', '.join(model.efforts)}" if model.efforts else "has no such setting"
        at = ("upgrade", "effort") if use.option == "upgrade" else ("effort",)
        yield step.fault(f"{': '.join(at)}: {use.model} rejects {use.effort!r}; it {levels}", *at)
    if not use.thinking and not thinking_off(use.model, use.effort):
        when = f" at the effort {use.effort!r}" if thinking_off(use.model) else ""
        yield step.fault(f"thinking: {use.model} always thinks{when}; a lower `effort` makes it think less", "thinking")
    if (use.max_tokens or 0) > model.max_output_tokens:
        yield step.fault(f"max_tokens: {use.model} gives {model.max_output_tokens:,} at most", "max_tokens")


def _size_faults(root: AgentNode) -> Faults:
    """In subagents too, since a variant can change their models after they were checked."""
    for agent in root.agents():
        for step, use in agent.workflow.model_uses:
            models = [use.model, *(each.id for each in agent.workflow.fallbacks(step, use.model))]
            limited = None if use.is_guess else next(filter(limits_schemas, models), None)
            if use.schema and limited and (problem := over_limits(use.schema)):
                model = limited if limited == use.model else f"its fallback {limited}"
                problem = f"output: {problem} on {model}; Sonnet 5.6 and Opus 5.6 have no such limit"
                yield WorkflowError(problem, step=agent.prefix + step.name, option=("output",))


def _unpriced(workflow: Workflow, name: str) -> str:
    return (
        f"model {name!r} has no price, so no budget can hold it; {suggest(name, workflow.table.names)}"
        f" (To add a price, give the workflow model_table=[Model(id={name!r}, prices=Prices(...))].)"
    )


def _order_faults(workflow: Workflow, step: BaseStep) -> Faults:
    for name in step.steps_seen or ():
        try:
            _require_seen(workflow, step, name)
        except _Unproducible as problem:
            yield step.fault(f"sees: {problem}", "sees")
    if step.as_reviewer and (step.name == workflow.first or not workflow.producers_before(step.name, drafts=True)):
        yield step.fault("a review needs a step before it that writes a draft")


def _reference_faults(workflow: Workflow, step: BaseStep) -> Faults:
    for option, ref in step.refs_used:
        try:
            shape = _reference_shape(workflow, step, ref)
            if ref is step.items_from and not shape.item(0):
                raise _Unproducible("it is never a list")
        except _Unproducible as problem:
            yield step.fault(f"{option}: reference {ref.path!r}: {problem}", option)


def _reference_shape(workflow: Workflow, step: BaseStep, ref: Ref) -> Shape:
    head, *fields = ref.path.split(".")
    if workflow.enclosed_by and head not in workflow.steps_before(step.name):
        outer, name = workflow.enclosed_by
        return _reference_shape(outer, outer.steps[name], ref)
    if head == "previous":
        makers = workflow.producers_before(step.name)
        if not (shape := Shape.union(workflow.shape_after(maker.name, fields) for maker in makers)):
            raise _Unproducible("no step that leads here produces that")
        return shape
    if head == "error":
        if fields not in ([], ["step"], ["subtype"], ["reason"]):
            raise _Unproducible("an error has the fields step, subtype and reason")
        return Shape.of({"type": "string" if fields else "object"})
    if head in ("message", "facts_block"):
        if fields:
            raise _Unproducible(f"{head} has no fields")
        return Shape.of({"type": "string" if head == "message" else "array"})
    # The caller of a run can give any fact, and only the step that runs a branch knows its items.
    if head == "facts" or _means_item(workflow, ref):
        return ANYTHING
    _require_earlier(workflow, step, head)
    return _field_shape(workflow, head, fields)


def _require_seen(workflow: Workflow, step: BaseStep, name: str) -> None:
    """A branch with no item of its own sees what its caller does."""
    if workflow.enclosed_by and name not in workflow.steps_before(step.name):
        outer, caller = workflow.enclosed_by
        if outer.steps[caller].items_from:
            raise _Unproducible("an item's branch is shown no earlier step")
        _require_seen(outer, outer.steps[caller], name)
    else:
        _require_earlier(workflow, step, name)


def _branch_faults(workflow: Workflow, step: BaseStep) -> Faults:
    """A router was checked when it was built, but for its references to an item."""
    for name, branch in workflow.branches[step.name].items():
        faults = [_faults(branch.workflow), rule_faults(branch.workflow)] if branch.is_step else []
        if step.items_from:
            faults.append(_item_faults(branch.workflow, _reference_shape(workflow, step, step.items_from).item(0)))
        yield from (fault_in_branch(step, name, fault) for fault in chain(*faults))


def _item_faults(workflow: Workflow, item: Shape) -> Faults:
    for step in workflow.steps.values():
        for option, ref in (used for used in step.refs_used if _means_item(workflow, used[1])):
            shape = item
            for field in ref.path.split(".")[1:]:
                if not shape.field(field):
                    problem = f"an item has no field {field!r}; {suggest(field, shape.fields)}"
                    yield step.fault(f"{option}: reference {ref.path!r}: {problem}", option)
                shape = shape.field(field)
        for name, branch in () if step.items_from else workflow.branches[step.name].items():
            yield from (fault_in_branch(step, name, fault) for fault in _item_faults(branch.workflow, item))


def _means_item(workflow: Workflow, ref: Ref) -> bool:
    if ref.path.partition(".")[0] != ITEM or (ITEM in workflow.steps and not workflow.enclosed_by):
        return False
    return workflow.enclosed_by is None or _means_item(workflow.enclosed_by[0], ref)


def _route_problems(workflow: Workflow, step: BaseStep, route: Route) -> Iterator[tuple[str, ...]]:
    """Each problem, followed by the path to it within the edge."""
    if "error_refusal" in route.edge.errors and route.leads_to_model:
        yield "a refusal never leads to another model step", "on"
    for test in route.tests:
        try:
            _check_operand(test)
            _check_values(test, _tested_shape(workflow, step, route, test))
            _check_share(workflow, step, test)
        except _Unproducible as problem:
            yield f"when {test.key}: {problem}", "when", test.key


def _shadowed_edge_faults(workflow: Workflow, step: BaseStep) -> Faults:
    routes = workflow.routes[step.name]
    for (_, earlier), (index, later) in combinations(enumerate(routes), 2):
        if _shadows(earlier, later):
            problem = f"edge to {later.edge.to!r}: it is never taken, as the edge to {earlier.edge.to!r} matches first"
            yield step.fault(problem, *step.option_of_edge(index))


def _shadows(earlier: Route, later: Route) -> bool:
    if earlier.tests or earlier.edge.may_be_passed_over:
        return False
    if not (earlier.edge.errors and later.edge.errors):
        return not (earlier.edge.errors or later.edge.errors)
    # After some errors an edge to a model is passed over.
    return not earlier.leads_to_model and (
        "error" in earlier.edge.errors or {*later.edge.errors} <= {*earlier.edge.errors}
    )


def _tested_shape(workflow: Workflow, step: BaseStep, route: Route, test: Condition) -> Shape:
    if test.source == "facts":
        return _fact_shape(workflow, test.fields)
    if test.source in (None, step.name):
        if route.edge.errors:
            raise _Unproducible("a step that failed has no output to test")
        return _field_shape(workflow, step.name, test.fields)
    _require_earlier(workflow, step, test.source or "")
    return _field_shape(workflow, test.source or "", test.fields)


def _check_operand(test: Condition) -> None:
    if test.comparison not in ("is", "in", "ne", *ORDERINGS):
        raise _Unproducible(f"{test.comparison!r} is not a comparison; use lt, le, gt, ge or ne")
    if test.comparison in ORDERINGS and type(test.operand) not in (int, float, str):
        raise _Unproducible(f"{test.comparison} needs a number, or text such as a date")
    if not test.values:
        raise _Unproducible("an empty list never matches")


def _check_values(test: Condition, shape: Shape) -> None:
    for value in test.values:
        if test.comparison in ORDERINGS and shape.is_enumerable:
            if not any(map(test.holds_for, shape.listed)):
                raise _Unproducible(f"none of its values passes the test `{test}`")
        elif not shape.admits(value):
            hint = f"; {suggest(value, shape.listed)}" if shape.is_enumerable else ", which is of another type"
            raise _Unproducible(f"it is never {to_json(value)}{hint}")


def _check_share(workflow: Workflow, step: BaseStep, test: Condition) -> None:
    """`agreement: {lt: 2}` reads like a count of votes, and would send every run along the edge."""
    source = workflow.steps.get(test.source or step.name)
    is_share = list(test.fields) == [AGREEMENT] and source and any(use.votes for use in source.model_uses)
    if is_share and not all(0 <= value <= 1 for value in test.values):
        raise _Unproducible("it is the share of the votes that agree, from 0 to 1")


def _require_earlier(workflow: Workflow, step: BaseStep, name: str) -> None:
    if name not in (earlier := workflow.steps_before(step.name)):
        raise _Unproducible(f"{name!r} is not a step before this one; {suggest(name, sorted(earlier))}")


def _field_shape(workflow: Workflow, name: str, fields: Sequence[str]) -> Shape:
    for depth, field in enumerate(fields):
        if not workflow.shape_after(name, fields[: depth + 1]):
            known = workflow.shape_after(name, fields[:depth]).fields
            hint = suggest(field, known) if known or depth else f"its whole output is called {WHOLE!r}"
            if field == AGREEMENT and name in workflow.model_steps:
                hint = "only a step with `votes` has that"
            raise _Unproducible(f"step {name!r} produces no field {field!r}; {hint}")
    return workflow.shape_after(name, fields)


def _fact_shape(workflow: Workflow, fields: Sequence[str]) -> Shape:
    tools = workflow.tools
    shape = Shape.union(shape_of(tool.returns).field(fields[0]) for tool in tools if fields[0] in tool.facts)
    if not shape:
        known = suggest(fields[0], dict.fromkeys(fact for tool in tools for fact in tool.facts))
        raise _Unproducible(f"no tool declares that fact with @tool(facts=...); {known}")
    for field in fields[1:]:
        if not (shape := shape.field(field)):
            raise _Unproducible(f"that fact has no field {field!r}")
    # Tools often give a price as text, which is compared as a number.
    return Shape.union([shape, Shape.of({"type": "number"})]) if shape.admits("") else shape


def _ending_faults(workflow: Workflow, step: BaseStep) -> Faults:
    """A step that ends the run, unless that is sampled, must be able to give its output type.

    Other endings are held to it in the run.
    """
    if workflow.output is None or any(not edge.errors and edge.sample is None for edge in step.edges):
        return
    makers = workflow.producers_after(step.name)
    if any(maker.name in workflow.classifiers for maker in makers):
        return
    made = [maker.output_type for maker in makers]
    if made and not any(one is None or workflow.output.could_adopt(one) for one in made):
        gives, remedy = made[0].name if made[0] else "something else", step.ending_remedy
        yield step.fault(f"it ends the run with {gives}, but the router's output is {workflow.output.name}; {remedy}")


def _unsure_faults(workflow: Workflow, step: BaseStep) -> Faults:
    unsure = {"sure": False, "label": None}

    def takes_unsure(test: Condition) -> bool:
        field = ".".join(test.fields)
        return test.source in (None, step.name) and field in unsure and test.holds_for(unsure[field])

    routes = (route for route in workflow.routes[step.name] if not route.edge.errors and route.edge.sample is None)
    if not any(all(map(takes_unsure, route.tests)) for route in routes):
        yield step.fault("it needs an edge for the messages that it is not sure of, with when: {sure: false}", "next")


def _label_faults(workflow: Workflow, step: BaseStep, classifier: LinearModel) -> Faults:
    """Each label with which the run can end here must fit the router's output."""
    if workflow.output is None:
        return
    routes = [route for route in workflow.routes[step.name] if not (route.edge.errors or route.edge.may_be_passed_over)]
    for label in classifier.labels:
        if any(all(_takes_label(step, test, label) for test in route.tests) for route in routes):
            continue
        try:
            workflow.output.of_label(label, classifier.threshold or 0)
        except InvalidOutput as problem:
            yield step.fault(
                f"it can end the run with the label {label!r}, which does not make the router's output, "
                f"{workflow.output.name}: {problem}. Change that type, or lead on to a step that makes it"
            )


def _takes_label(step: BaseStep, test: Condition, label: str) -> bool:
    """Whether the test can hold when the step is sure of this label."""
    sure, field = {"sure": True, "label": label}, ".".join(test.fields)
    return test.source not in (None, step.name) or field not in sure or test.holds_for(sure[field])


def _claim_faults(step: BaseStep) -> Faults:
    made = shape_of(step.output_type)
    for name in step.facts:
        if not made.field(name):
            yield step.fault(f"facts: its output has no field {name!r}; {suggest(name, made.fields)}", "facts")


def _quota_faults(workflow: Workflow) -> Faults:
    for index, repeated in repeats(quota.name for quota in workflow.quotas):
        yield WorkflowError(f"two quotas are named {repeated!r}", option=("quotas", index))
