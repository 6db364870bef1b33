"""Where a valid workflow's upgrade would not do what it is meant for."""

from collections.abc import Iterator

from tierroute.router.workflow.graph import Workflow
from tierroute.router.workflow.subagent import AgentNode
from tierroute.steps.kinds.model import Loop
from tierroute.steps.tools.tool import can_write


def upgrade_notes(root: AgentNode) -> Iterator[str]:
    for agent in root.agents():
        for name, step in agent.workflow.model_steps.items():
            if isinstance(step, Loop) and (note := _note(agent.workflow, step)):
                yield f"{agent.prefix}{name} {note}."


def _note(workflow: Workflow, loop: Loop) -> str | None:
    if (upgrade := loop.upgrade) is None:
        return None
    if loop.turn_upgrade is None:
        return "never upgrades, as its upgrade has its own model and effort"
    if upgrade.on == ("write",) and not any(map(can_write, loop.toolbox.values())):
        return "never upgrades, as it does so only on a write, and none of its tools can write"
    if workflow.models[upgrade.model].prices.output < workflow.models[loop.model].prices.output:
        return f"upgrades to {upgrade.model}, which is cheaper than its own {loop.model}"
    return None
