"""Agents and environments as the API describes them, with its defaults filled in."""

import re
from datetime import UTC, datetime
from typing import Any

from tierroute.testing.api.managed.sdk_types import check_params, checked
from tierroute.testing.wire.blocks import Json, new_id
from tierroute.testing.wire.errors import Rejected

TOOLSET = "agent_toolset_20260401"
BUILTINS = ("bash", "read", "write", "edit", "glob", "grep", "web_fetch", "web_search")
_MAX_SYSTEM_CHARACTERS, _MAX_TOOLS = 100_000, 256


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def new_agent(body: Json) -> Json:
    check_params(body, "AgentCreateParams")
    fixed = {"id": new_id("agent"), "type": "agent", "version": 1, "created_at": now(), "updated_at": now()}
    defaults = {"metadata": {}, "mcp_servers": [], "skills": [], "execution_identity": {"type": "service_account"}}
    return checked(defaults | _resolved(body) | fixed, "BetaManagedAgentsAgent")


def snapshot(agent: Json, reference: Json) -> Json:
    """The agent as one session has it."""
    check_params(reference, "BetaManagedAgentsAgentWithOverridesParams")
    overrides = {name: value for name, value in reference.items() if name not in ("id", "type", "version")}
    kept = {name: value for name, value in agent.items() if name not in ("created_at", "updated_at", "metadata")}
    return _resolved(kept | overrides)


def new_environment(body: Json) -> Json:
    check_params(body, "EnvironmentCreateParams")
    config = body.get("config") or {"type": "cloud"}
    if config["type"] == "cloud":
        networking = config.get("networking") or {"type": "unrestricted"}
        if networking["type"] == "limited":
            networking = {"allow_mcp_servers": False, "allow_package_managers": False, "allowed_hosts": []} | networking
        none: Json = {name: [] for name in ("apt", "cargo", "gem", "go", "npm", "pip")}
        config = config | {"networking": networking, "packages": none | (config.get("packages") or {})}
    fixed = {"id": new_id("env"), "type": "environment", "config": config, "created_at": now(), "updated_at": now()}
    return checked({"metadata": {}} | body | fixed, "BetaEnvironment")


def policies_of(agent: Json) -> dict[str, str]:
    """The permission policy of each tool that the agent has."""
    policies = {}
    for tool in agent["tools"]:
        if tool["type"] == "custom":
            policies[tool["name"]] = (tool.get("permission_policy") or {"type": "always_allow"})["type"]
        elif tool["type"] == TOOLSET:
            configs = dict.fromkeys(BUILTINS, tool["default_config"]) | {each["name"]: each for each in tool["configs"]}
            policies |= {name: each["permission_policy"]["type"] for name, each in configs.items() if each["enabled"]}
    return policies


def _resolved(agent: Json) -> Json:
    model = {"id": agent["model"]} if isinstance(agent["model"], str) else dict(agent["model"])
    if isinstance(model.get("effort"), str):
        model["effort"] = {"type": model["effort"]}
    if len(agent.get("system") or "") > _MAX_SYSTEM_CHARACTERS:
        raise Rejected(f"system: at most {_MAX_SYSTEM_CHARACTERS} characters")
    if len(tools := agent.get("tools") or []) > _MAX_TOOLS:
        raise Rejected(f"tools: at most {_MAX_TOOLS}")
    return agent | {"model": model, "tools": [_resolved_tool(tool) for tool in tools]}


def _resolved_tool(tool: Any) -> Json:
    if tool["type"] == "custom" and not (re.fullmatch(r"[\w-]{1,128}", tool["name"]) and tool["description"]):
        raise Rejected("tools: a custom tool needs a description, and a name of letters, digits, '_' and '-'")
    if tool["type"] != TOOLSET:
        return dict(tool)
    default = {"enabled": True, "permission_policy": {"type": "always_allow"}} | (tool.get("default_config") or {})
    configs = [default | {"type": each["name"]} | each for each in tool.get("configs", ())]
    return {"type": TOOLSET, "default_config": default, "configs": configs}
