"""Answers the probe's prompts under --simulate, as an obedient model would."""

import json

from tierroute.cli.probe.checks import COUNT
from tierroute.steps.kinds.managed_agent import ANSWER_TOOL
from tierroute.testing import Reply, Request, ToolUse, placeholder


def stand_in(request: Request) -> Reply:
    if "bash" in request.tools:
        commands = ["echo denied", "echo allowed"][len(request.tool_results) :]
        return Reply(ToolUse("bash", {"command": commands[0]}) if commands else "allowed")
    if request.tool_results and ANSWER_TOOL in request.tools:
        return Reply(ToolUse(ANSWER_TOOL, json.loads(request.tool_results[-1].text)))
    if request.tool_results:
        return Reply.json(json.loads(request.tool_results[-1].text))
    if request.tools:
        return Reply(ToolUse(request.tools[0], {"number": 570}))
    if COUNT in request.text:
        return Reply(", ".join(map(str, range(1, 41))))
    return placeholder(request)
