"""A data policy at work: which models a workflow may use, and what in it would break the policy."""

from collections.abc import Iterator, Sequence

from tierroute.router.backend.protocol import ANYWHERE
from tierroute.router.workflow.graph import SUMMARY_MODEL, Workflow
from tierroute.router.workflow.subagent import AgentNode
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.spec import suggest
from tierroute.steps.kinds.base import BaseStep


def summary_model(step: BaseStep, lineage: Sequence[Workflow]) -> str:
    """The id of the model that summarizes this step's conversation."""
    table = lineage[-1].table
    if step.summarized_by:
        return table.wire_id(step.summarized_by)
    default = table.wire_id(SUMMARY_MODEL)
    return step.model_uses[0].model if _model_problem(default, lineage) else default


def history_summary_model(workflow: Workflow) -> str | None:
    """That of a chat's summaries: a loop's, or else the cheapest. Either is one that the policy was checked for."""
    if loop := next((step for step in workflow.steps.values() if step.compacts_at), None):
        return summary_model(loop, [workflow])
    used = [*(use.model for _, use in workflow.model_uses), *(model for _, model in workflow.models_of_step_branches)]
    return min(used, key=lambda model: workflow.models[model].prices.input, default=None)


def regions_of(lineage: Sequence[Workflow]) -> list[str]:
    """The regions that bind the last of these workflows, from the outside in. More than one is a fault."""
    regions = (workflow.policy.region for workflow in lineage)
    return list(dict.fromkeys(region for region in regions if region and region != ANYWHERE))


def policy_faults(root: AgentNode) -> Iterator[WorkflowError]:
    workflow = root.workflow
    for index, name in enumerate(workflow.policy.models or ()):
        if workflow.table.find(name) is None:
            problem = f"data_policy: there is no model {name!r}; {suggest(name, workflow.table.names)}"
            yield WorkflowError(problem, option=("data_policy", "models", index))
    for agent in root.agents():
        regions = regions_of(agent.lineage)
        if regions[1:]:
            problem = f"data_policy: the subagent {agent.prefix[:-1]} has the region {regions[1]!r}, not {regions[0]!r}"
            yield WorkflowError(problem, option=("data_policy", "region"))
        for step in agent.workflow.steps.values():
            yield from _step_faults(agent, step, regions)


def _step_faults(agent: AgentNode, step: BaseStep, regions: list[str]) -> Iterator[WorkflowError]:
    models = [(use.option, use.model) for use in step.model_uses]
    if step.compacts_at:
        models.append(("summary_model", summary_model(step, agent.lineage)))
    models += [("fallback", each.id) for _, model in models for each in agent.workflow.fallbacks(step, model)]
    for option, model in models:
        by_region = (agent.backend.region_problem(region, model) for region in regions)
        if problem := _model_problem(model, agent.lineage) or next(filter(None, by_region), None):
            at = "data_policy" if agent.prefix else option  # A subagent's step is in another file.
            yield WorkflowError(f"{option}: {problem}", step=agent.prefix + step.name, option=(at,))


def _model_problem(model: str, lineage: Sequence[Workflow]) -> str | None:
    """A model is the same under its alias, its dated id and its cloud id."""
    row = lineage[-1].table.find(model)
    for workflow in lineage:
        allowed = [workflow.table.find(name) for name in workflow.policy.models or ()]
        if allowed and not any(row and each and each.id == row.id for each in allowed):
            return f"the data policy allows {', '.join(each.id for each in allowed if each)}, and not {model}"
    return None
