"""A workflow at a glance, without running it: its diagram, and the most that a run can cost."""

from collections.abc import Iterable, Iterator
from decimal import Decimal

from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.spec import exact
from tierroute.steps.costs.ceiling import Spend, WorstCase, dollars
from tierroute.steps.edges.routing import percent
from tierroute.steps.kinds.base import BaseStep, ModelUse, Reviewer


@exact_arithmetic
def ceiling(workflow: Workflow, steps: Iterable[str]) -> Decimal:
    """The most that a run through these steps can cost. A step's budget covers all its visits, so it counts once."""
    budgets = (workflow.steps[name].limits.usd for name in set(steps) if workflow.steps[name].calls_models)
    total = sum((exact(usd or 0) for usd in budgets), Decimal(0))
    return total if workflow.budget.usd is None else min(total, exact(workflow.budget.usd))


@exact_arithmetic
def starved_steps(workflow: Workflow) -> list[str]:
    """Says which steps cannot afford the floor of a single call, however short the message."""
    branches = (branch for by_name in workflow.branches.values() for branch in by_name.values())
    within = [f"{branch.label}/{note}" for branch in branches for note in starved_steps(branch.workflow)]
    return [*_starved_steps(workflow), *within, *_starved_branches(workflow)]


def _starved_branches(workflow: Workflow) -> Iterator[str]:
    for name, step in workflow.steps.items():
        usd = min(exact(each) for each in (step.limits.usd, workflow.budget.usd) if each is not None)
        for branch in workflow.branches[name].values():
            for inner, use in branch.workflow.model_uses:
                if (floor := WorstCase.of(branch.workflow.models[use.model], 0).usd(use.room.least)) > usd:
                    why = f"a budget above it is under the {dollars(floor)} that a call reserves"
                    yield f"{branch.label}/{inner.name} can never call {use.model}: {why}."


def _starved_steps(workflow: Workflow) -> Iterator[str]:
    for step, use in workflow.model_uses:
        name, floor = step.name, WorstCase.of(workflow.models[use.model], 0).usd(use.room.least)
        never = f"{name} can never call {use.model if step.model_uses[1:] else 'its model'}"
        reviews = workflow.reviews_ahead[name]
        kept = sum(_kept_for(review, workflow, use.room.least) for review in reviews)
        if floor > exact(step.limits.usd or 0):
            yield f"{never}: its own budget is under the {dollars(floor)} that a call reserves."
        elif workflow.budget.usd is not None and floor + kept > exact(workflow.budget.usd):
            what = "a call and the review after it reserve" if kept else "a call reserves"
            yield f"{never}: the run's budget is under the {dollars(floor + kept)} that {what}."
        elif use.votes and (each := floor * use.votes) > ceiling(workflow, [name]):
            yield f"{name} cannot have its {use.votes} votes open at once: its budget is under their {dollars(each)}."


def _kept_for(review: Reviewer, workflow: Workflow, tokens_to_read: int) -> Decimal:
    fallbacks = workflow.fallbacks(workflow.steps[review.name], review.model)
    models = [workflow.models[review.model], *(each.model for each in fallbacks)]
    return max(review.need(model, tokens_to_read, Spend()).usd for model in models)


def mermaid(workflow: Workflow) -> str:
    return "\n    ".join(["flowchart TD", *_chart(workflow)])


def _chart(workflow: Workflow, within: str = "") -> list[str]:
    # Nodes are numbered, because a step may have a name that Mermaid reserves, such as `end`.
    nodes = {name: f"{within}s{index}" for index, name in enumerate(workflow.steps)}
    lines = [f'{node}["{name}<br>{_caption(workflow, name)}"]' for name, node in nodes.items()]
    for name, node in nodes.items():
        for route in workflow.routes[name]:
            bound = f"(max_visits {route.edge.max_visits})" if route.edge.max_visits else ""
            sample = "" if route.edge.sample is None else f"(sample {percent(route.edge.sample)})"
            label = " ".join(filter(None, [str(route).replace('"', ""), sample, bound]))
            arrow = ("-.->" if route.edge.errors else "-->") + (f'|"{_escape(label)}"|' if label else "")
            lines.append(f"{node} {arrow} {nodes[route.edge.to]}")
        if workflow.can_end(name) and not within:
            lines.append(f"{node} --> result([result])")
        lines += _branch_charts(workflow, name, node)
    return lines


def _branch_charts(workflow: Workflow, name: str, node: str) -> Iterator[str]:
    items = workflow.steps[name].items_from
    for index, (key, branch) in enumerate(workflow.branches[name].items()):
        box, title = f"{node}b{index}", f"each of {items.path}" if items else key
        yield f'subgraph {box}["{_escape(title)}"]'
        yield from (f"    {line}" for line in _chart(branch.workflow, box))
        yield from ("end", f"{node} === {box}")


def _caption(workflow: Workflow, name: str) -> str:
    step = workflow.steps[name]
    models = dict.fromkeys(_models_of(workflow, step, use) for use in step.model_uses)
    if models or (step.built_branches and step.calls_models):
        votes = [f"votes {use.votes}" for use in step.model_uses[:1] if use.votes]
        return _escape(", ".join([step.kind, *models, *votes, dollars(ceiling(workflow, [name]))]))
    return " ".join([step.kind, *step.toolbox])


def _models_of(workflow: Workflow, step: BaseStep, use: ModelUse) -> str:
    chain = " or else ".join([use.model, *(each.id for each in workflow.fallbacks(step, use.model))])
    if use.option != "upgrade" or (upgrade := step.turn_upgrade) is None:
        return chain
    return f"up to {chain} on {' or '.join(upgrade.on)}" + " to stay" * upgrade.stay


def _escape(label: str) -> str:
    return "".join(f"#{ord(char)};" if char in '"#<>|&`' else char for char in label)
