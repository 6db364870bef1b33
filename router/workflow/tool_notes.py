"""Tools that a model could not tell apart, as it chooses among them by their descriptions."""

from collections import defaultdict
from collections.abc import Iterator

from tierroute.router.workflow.subagent import AgentNode


def tool_notes(root: AgentNode) -> Iterator[str]:
    for agent in root.agents():
        for name, step in agent.workflow.steps.items():
            by_description = defaultdict(list)
            for tool in step.tool_definitions(agent.workflow.layers(step)):
                if "input_schema" in tool:  # The API describes a server tool itself.
                    by_description[" ".join(tool.get("description", "").casefold().split())].append(tool["name"])
            label = agent.prefix + name
            for tool_name in by_description.pop("", ()):
                yield f"{label} has the tool {tool_name}, which has no description. Say when to use it."
            for names in (names for names in by_description.values() if names[1:]):
                yield f"{label} has the same description for {' and '.join(names)}. Say when to use which."
