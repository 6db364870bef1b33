"""What a step that runs at Anthropic cannot be combined with, and what must be said wherever a cap is named."""

from collections.abc import Iterator

from tierroute.router.backend.hosted import why_no_sessions
from tierroute.router.workflow.subagent import AgentNode
from tierroute.schemas.errors import WorkflowError


def hosted_steps(root: AgentNode) -> list[str]:
    """By their full names, with those of subagents and branches."""
    return [name for _, name in _hosted(root)]


def hosted_faults(root: AgentNode) -> Iterator[WorkflowError]:
    for agent, name in _hosted(root):
        if any(workflow.policy.zero_retention for workflow in agent.lineage):
            problem = (
                "the data policy asks for zero retention, and Anthropic keeps a hosted session until it is deleted"
            )
            yield WorkflowError(f"{problem}; use a Loop", step=name, option=("kind",))
        if why := why_no_sessions(agent.backend):
            yield WorkflowError(f"client: {why}", step=name, option=("kind",))


def _hosted(root: AgentNode) -> Iterator[tuple[AgentNode, str]]:
    for agent in root.agents():
        yield from ((agent, agent.prefix + name) for name, step in agent.workflow.steps.items() if step.is_hosted)
