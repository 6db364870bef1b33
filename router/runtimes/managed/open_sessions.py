"""The sessions that an unfinished visit has left waiting."""

from collections.abc import Iterator
from contextlib import suppress

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.run.scope import AgentScope
from tierroute.router.runtimes.managed.endpoints import Endpoints
from tierroute.router.runtimes.managed.session import ANSWER_NOTE, SESSION_NOTE
from tierroute.router.workflow.subagent import AgentNode
from tierroute.schemas.labels import without_items
from tierroute.steps.state.run_state import RunState


def open_sessions(state: RunState) -> Iterator[tuple[RunState, str]]:
    """Those of the open visit, its branches and its unanswered subagents: each id, after the agent that has it."""
    if not state.visit_is_open:
        return
    notes = state.visit.runtime_notes
    if "id" in notes.get(SESSION_NOTE, ()) and ANSWER_NOTE not in notes:
        yield state, notes[SESSION_NOTE]["id"]
    for call, started in state.visit.subagents.items():
        if call not in state.visit.tool_results:
            yield from open_sessions(state.agent(started.position))


async def interrupt_open_sessions(scope: AgentScope) -> None:
    """For a visit that nothing will resume. A self-hosted worker would stay with its session, and serve no other."""
    for agent, session_id in open_sessions(scope.state):
        root = scope.lineage[0]
        backends = {each.prefix: each.backend for each in AgentNode([root.workflow], root.backend).agents()}
        with suppress(ApiFailure):
            await Endpoints(backends.get(without_items(agent.prefix), scope.backend)).interrupt(session_id)
