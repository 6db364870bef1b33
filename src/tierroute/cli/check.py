"""`tierroute check`"""

from pathlib import Path

import click

from tierroute.cli.shared.loading import flow_argument, load
from tierroute.cli.shared.terminal import json_option, say, say_json, say_table
from tierroute.router.workflow import summary
from tierroute.router.workflow.dearest_paths import dearest_paths
from tierroute.router.workflow.fallback_notes import fallback_notes
from tierroute.router.workflow.hosted_steps import hosted_steps
from tierroute.router.workflow.model_notes import model_notes
from tierroute.router.workflow.permission_notes import permission_notes
from tierroute.router.workflow.subagent import AgentNode
from tierroute.router.workflow.tool_notes import tool_notes
from tierroute.router.workflow.upgrade_notes import upgrade_notes
from tierroute.schemas.models import AS_OF
from tierroute.steps.costs.ceiling import dollars
from tierroute.steps.kinds.agent_sdk import AgentSdk

MAX_PATHS = 50


@click.command()
@flow_argument
@json_option
def check(flow: Path, as_json: bool) -> None:
    """Validate the workflow FLOW, draw it, and price each path. It spends nothing."""
    root = load(flow, None).setup.agents[0]
    workflow = root.workflow
    paths, all_listed = dearest_paths(workflow, MAX_PATHS)
    ceiling, notes = summary.ceiling(workflow, workflow.steps), _notes(root)
    if as_json:
        listed = [{"steps": path.steps, "worst_case_usd": float(path.usd)} for path in paths]
        say_json(
            {
                "mermaid": summary.mermaid(workflow),
                "paths": listed,
                "all_paths_listed": all_listed,
                "worst_case_usd": float(ceiling),
                "notes": notes,
            }
        )
        return
    say(f"{flow} is valid.\n", bold=True)
    say(summary.mermaid(workflow) + "\n")
    say_table(["worst case", "path"], [[dollars(path.usd), " -> ".join(path.steps)] for path in paths], align="<<")
    if not all_listed:
        say(f"  There are too many paths to list. These are the {len(paths)} dearest that were found.")
    promise = "The budgets of a run come to" if hosted_steps(root) else "No run can cost more than"
    say(f"\n{promise} {dollars(ceiling)}, at the prices of {AS_OF}.")
    for note in notes:
        say(f"Note: {note}")


def _notes(root: AgentNode) -> list[str]:
    workflow = root.workflow
    notes = [*model_notes(root), *fallback_notes(root), *upgrade_notes(root), *tool_notes(root)]
    notes += summary.starved_steps(workflow)
    terms = "one request can pass any budget, and Anthropic keeps its sessions until their runs are deleted"
    notes += [f"{name} is hosted: {terms}." for name in hosted_steps(root)]
    for agent in root.agents():
        for name in (name for name, step in agent.workflow.steps.items() if step.server_tools):
            notes.append(
                f"{agent.prefix}{name} has server tools, and the ceiling cannot cover what they add to a call."
            )
        for name, step in agent.workflow.steps.items():
            if isinstance(step, AgentSdk) and step.has_open_shell(agent.workflow.layers(step)):
                reach = "it can reach all that this user can, the API key too; see shell_prefix"
                notes.append(f"{agent.prefix}{name} has a shell that is not confined: {reach}.")
    return list(dict.fromkeys([*notes, *permission_notes(workflow)]))
