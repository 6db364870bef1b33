"""Deletes the sessions that Anthropic keeps of a run, before the run that knows of them is deleted."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.protocol import RouterBackend
from tierroute.router.backend.sdk import SdkBackend
from tierroute.router.runtimes.managed.deletion import delete_session, sessions_of
from tierroute.router.threads import in_thread, uninterrupted, wait_for
from tierroute.router.workflow.subagent import AgentNode
from tierroute.schemas.errors import TierrouteError
from tierroute.schemas.labels import without_items
from tierroute.steps.state.run_state import RunState

T = TypeVar("T")


class SessionKept(TierrouteError):
    """A session could not be deleted, and so its run stays."""


class HostedSessions:
    """The sessions that these backends can reach. With none, it uses the key in the environment."""

    def __init__(self, backend: RouterBackend | None = None, agents: Sequence[AgentNode] = ()) -> None:
        self._backend = backend
        self._by_prefix = {agent.prefix: agent.backend for agent in agents}
        self._wait_for: Callable[[Coroutine[Any, Any, None]], None] = wait_for

    def delete(self, state: RunState) -> None:
        """From sync code. Raises `SessionKept`."""
        if any(sessions_of(state)):
            self._wait_for(self.adelete(state))

    async def adelete(self, state: RunState) -> None:
        if state.header.launch.get("simulate"):  # They ended with that command.
            return
        for prefix, noted in sessions_of(state):
            self._backend = self._backend or SdkBackend()
            try:
                await delete_session(self._by_prefix.get(without_items(prefix), self._backend), noted)
            except ApiFailure as failure:
                if failure.simulated or not noted["simulated"]:  # Else its simulator is gone, and nothing is kept.
                    what = f"its session {noted.get('id', '')}".strip()
                    problem = f"run {state.header.run_id!r} stays, as {what} at Anthropic could not be deleted"
                    raise SessionKept(f"{problem}: {failure}") from failure

    async def during(self, deleting: Callable[[], T]) -> T:
        """Run sync code that calls `delete`, with its requests on this event loop, where an async client may live."""
        loop = asyncio.get_running_loop()
        self._wait_for = lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
        return await uninterrupted(in_thread(deleting))
