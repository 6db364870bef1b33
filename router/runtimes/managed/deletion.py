"""Deletes the sessions that a run has had."""

from collections.abc import Iterator
from http import HTTPStatus

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.protocol import Body, RouterBackend
from tierroute.router.meter.retries.backoff import with_retries
from tierroute.router.meter.retries.throttle import Throttle
from tierroute.router.runtimes.managed.endpoints import Endpoints
from tierroute.router.runtimes.managed.session import SESSION_NOTE, find_session
from tierroute.schemas.journal import RuntimeNoted
from tierroute.steps.state.run_state import RunState

_RETRIES, _SECONDS = 3, 60.0


def sessions_of(state: RunState) -> Iterator[tuple[str, Body]]:
    """Each with the prefix of its agent's steps. Those that a fork has copied are its original's."""
    own = state.entries[state.fork.position if state.fork else 0 :]
    notes = (each for each in own if isinstance(each, RuntimeNoted) and each.name == SESSION_NOTE)
    latest = {each.data["key"]: each for each in notes if isinstance(each.data, dict) and "is_sent" in each.data}
    return ((state.agent(each.agent).prefix, each.data) for each in latest.values() if each.data["is_sent"])


async def delete_session(backend: RouterBackend, noted: Body) -> None:
    """Raises `ApiFailure` unless the session is known to be gone."""
    api = Endpoints(backend)
    await with_retries(lambda: _delete(api, noted), Throttle(1), _RETRIES, lambda: _SECONDS)


async def _delete(api: Endpoints, noted: Body) -> None:
    try:
        session = (
            await api.call("sessions", "retrieve", noted["id"]) if "id" in noted else await find_session(api, noted)
        )
    except ApiFailure as failure:
        if failure.status != HTTPStatus.NOT_FOUND:
            raise
        session = None
    if session is None:
        await _require_same_workspace(api, noted)
    elif session["status"] in ("idle", "terminated"):
        await api.call("sessions", "delete", session["id"])
    else:
        await api.interrupt(session["id"])
        raise ApiFailure("it is still running, and has been told to stop", retryable=True, maybe_billed=False)


async def _require_same_workspace(api: Endpoints, noted: Body) -> None:
    """Another workspace's key finds no session either. An agent can never be deleted, so it tells the two apart."""
    try:
        await api.call("agents", "retrieve", noted["agent"])
    except ApiFailure as failure:
        if failure.status != HTTPStatus.NOT_FOUND:
            raise
        if not noted["simulated"]:
            raise ApiFailure("this key is another workspace's", retryable=False, maybe_billed=False) from None
