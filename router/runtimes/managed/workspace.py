"""What all sessions of a workspace share: one stored agent, whose settings each overrides, and one environment."""

import asyncio
from collections.abc import Callable
from weakref import WeakKeyDictionary

from tierroute.router.backend.protocol import Body
from tierroute.router.backend.sdk import SdkBackend
from tierroute.router.runtimes.managed.endpoints import Endpoints

NAME = "tierroute"
_NO_NETWORK = {"type": "limited", "allowed_hosts": [], "allow_mcp_servers": False, "allow_package_managers": False}

_found: WeakKeyDictionary[SdkBackend, dict[str, str]] = WeakKeyDictionary()
_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


async def shared_agent(api: Endpoints, model: str) -> str:
    """One that somebody has given other agents to call is passed over, as each could pass the budget."""
    return await _found_or_made(api, "agents", lambda agent: not agent.get("multiagent"), model=model)


async def default_environment(api: Endpoints) -> str:
    """One whose network somebody has opened is passed over."""

    def is_closed(environment: Body) -> bool:
        networking = environment["config"].get("networking") or {}
        return all(networking.get(name) == value for name, value in _NO_NETWORK.items())

    return await _found_or_made(api, "environments", is_closed, config={"type": "cloud", "networking": _NO_NETWORK})


def forget(api: Endpoints) -> None:
    """For when either may have been archived since it was found."""
    _found.pop(api.backend, None)


async def _found_or_made(api: Endpoints, resource: str, fits: Callable[[Body], bool], **params: object) -> str:
    """An agent can never be deleted, so runs that start together take turns, and make one between them."""

    def is_ours(item: Body) -> bool:
        return item["metadata"].get("made_by") == NAME and not item.get("archived_at") and fits(item)

    known = _found.setdefault(api.backend, {})
    if resource not in known:
        async with _locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            if resource not in known:
                item = await api.find(resource, is_ours, limit=100)
                item = item or await api.call(resource, "create", name=NAME, metadata={"made_by": NAME}, **params)
                known[resource] = item["id"]
    return known[resource]
