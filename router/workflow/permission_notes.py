"""What a workflow's permissions mean in practice, said before anything runs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from tierroute.router.workflow.graph import Workflow
from tierroute.router.workflow.subagent import subagents_of
from tierroute.schemas.limits import Permissions
from tierroute.steps.permissions.rules import parse_rule
from tierroute.steps.permissions.verdicts import Layers, approvers, decide
from tierroute.steps.tools.tool import Tool


def permission_notes(workflow: Workflow, outer: Layers = ()) -> Iterator[str]:
    for step in workflow.steps.values():
        layers = [*outer, *workflow.layers(step)]
        for rules in layers:
            if rules.mode == "bypassPermissions" and rules.allow:
                yield "the allow list does not limit bypassPermissions: only deny and ask rules stop a call."
        for tool in step.toolbox.values():
            if note := _note_on(tool, layers):
                yield note
            if tool.writes and (
                holds := [rule for rules in layers for rule in rules.hold if parse_rule(rule).names(tool.name)]
            ):
                yield f"{tool.name} is held until the last decision stands, by the rule {' and '.join(holds)}."
        for subagent in subagents_of(step).values():
            yield from permission_notes(subagent.workflow, layers)


def _note_on(tool: Tool[..., Any], layers: Layers) -> str | None:
    """From the verdict on a call that no condition matches."""
    verdict = decide(tool, {}, [_without_conditions(rules) for rules in layers])
    scoped = [rule for rules in layers for rule in (*rules.allow, *rules.ask) if _has_conditions_on(tool, rule)]
    unless = f", except as {' and '.join(scoped)} says" if scoped else ""
    if verdict.decision == "deny":
        return f"{tool.name} is denied{unless}."
    if verdict.decision == "ask" and None in approvers(layers, verdict.layer):
        return f"{tool.name} pauses the run for approval{unless}."
    return None


def _has_conditions_on(tool: Tool[..., Any], text: str) -> bool:
    return bool((rule := parse_rule(text)).conditions) and rule.names(tool.name)


def _without_conditions(rules: Permissions) -> Permissions:
    def bare(texts: Sequence[str]) -> list[str]:
        return [text for text in texts if not parse_rule(text).conditions]

    return replace(rules, allow=bare(rules.allow), deny=bare(rules.deny), ask=bare(rules.ask))
