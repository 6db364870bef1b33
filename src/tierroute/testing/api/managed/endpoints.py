"""Routes a request to the agents, environments and sessions of one workspace."""

import json
import re
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from tierroute.testing.api.managed.resources import new_agent, new_environment, now, snapshot
from tierroute.testing.api.managed.sdk_types import check_params, checked
from tierroute.testing.api.managed.session import Models, SimulatedSession
from tierroute.testing.api.managed.work_queue import WorkQueue
from tierroute.testing.script import Fault
from tierroute.testing.wire.blocks import Json, compact, new_id
from tierroute.testing.wire.errors import Rejected
from tierroute.testing.wire.responses import WireResponse, error_response, json_response, stream_response

PATH = re.compile(r"/v1/((?:agents|environments|sessions)(?:/.*)?)$")
_SESSION_ENDPOINTS = {
    "POST sessions": "create",
    "GET sessions": "list",
    "GET sessions/*": "retrieve",
    "POST sessions/*": "update",
    "DELETE sessions/*": "delete",
    "POST sessions/*/events": "send",
    "GET sessions/*/events": "events",
    "GET sessions/*/events/stream": "stream",
}
_LONGEST_PAGE = 50
"""Short, so that a client which reads only the first page is found out."""


class _Asked(NamedTuple):
    """A request. `parts` are those of its path after /v1."""

    method: str
    parts: list[str]
    query: dict[str, list[str]]
    body: Json


class ManagedAgents:
    """The Managed Agents of one workspace."""

    def __init__(self, models: Models, faults: Mapping[str, Iterable[Fault | None]]) -> None:
        if unknown := faults.keys() - _SESSION_ENDPOINTS.values():
            known = ", ".join(_SESSION_ENDPOINTS.values())
            raise ValueError(f"session_faults: there is no endpoint {min(unknown)!r}, only {known}")
        self.sessions: dict[str, SimulatedSession] = {}
        self._models = models
        self._faults = {name: deque(given) for name, given in faults.items()}
        self._stored: dict[str, dict[str, Json]] = {"agents": {}, "environments": {}}
        self._work = WorkQueue()
        self._lock = threading.RLock()
        self._is_advancing = False

    def serve(self, method: str, path: str, content: bytes, *, beta: bool) -> WireResponse:
        """Raises `Rejected`. A fault that is no HTTP error strikes once the endpoint has done its work."""
        if not beta:
            raise Rejected("Managed Agents need the header anthropic-beta: managed-agents-2026-04-01")
        route, _, query = path.partition("?")
        parts = PATH.split(route)[1].split("/")
        endpoint = _SESSION_ENDPOINTS.get(f"{method} {'/'.join([parts[0], *['*'] * len(parts[1:2]), *parts[2:]])}", "")
        with self._lock:
            fault = faults.popleft() if (faults := self._faults.get(endpoint)) else None
            if fault and (fault.kind in ("status", "expired") or (fault.kind == "mid_stream" and endpoint != "stream")):
                return error_response(fault.code, fault.body, fault.headers)
            if endpoint == "stream":
                return self._stream(self._session(parts[1]), fault)
            try:
                asked = _Asked(method, parts, parse_qs(query), json.loads(content or "{}"))
                response = json_response(self._on_session(endpoint, asked) if endpoint else self._on_other(asked))
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise Rejected(f"The request is malformed: {error!r}") from error
        if fault and fault.kind == "cut_stream":
            return replace(response, body=response.body[: len(response.body) // 2])
        if fault:
            return WireResponse(ending=fault.kind if fault.kind in ("hang", "timeout") else "disconnect")
        return response

    def advance(self) -> None:
        with self._lock:
            for session in list(self.sessions.values()):
                self._advance(session)

    def _advance(self, session: SimulatedSession) -> None:
        if not self._is_advancing:  # A script's callable may look at the simulator.
            self._is_advancing = True
            try:
                session.advance()
            finally:
                self._is_advancing = False

    def _on_other(self, asked: _Asked) -> Any:
        match asked.method, asked.parts:
            case "POST", ["agents" | "environments" as kind]:
                made = (new_agent if kind == "agents" else new_environment)(asked.body)
                return self._stored[kind].setdefault(made["id"], made)
            case "GET", ["agents" | "environments" as kind]:
                return _page(list(reversed(self._stored[kind].values())), asked.query)
            case "GET", ["agents" | "environments" as kind, resource_id]:
                return self._find(kind, resource_id)
            case "GET", ["environments", environment_id, "work", "poll"]:
                return self._work.poll(environment_id)
            case "POST", ["environments", _, "work", work_id, action]:
                return self._work.act_on(work_id, action)
        raise Rejected(f"The simulator does not serve {asked.method} /v1/{'/'.join(asked.parts)}", status=404)

    def _on_session(self, endpoint: str, asked: _Asked) -> Json:
        if endpoint == "create":
            return self._create(asked.body)
        if endpoint == "list":
            return self._list(asked.query)
        session = self._session(asked.parts[1])
        if endpoint == "send":
            return {"data": session.take(asked.body["events"])}
        if endpoint == "delete":
            session.delete()
            return {"id": session.id, "type": "session_deleted"}
        if endpoint == "update":
            check_params(asked.body, "SessionUpdateParams")
            session.fixed |= {name: asked.body[name] for name in ("title",) if name in asked.body}
            if "budget" in asked.body:
                session.set_budget(asked.body["budget"])
            return checked(session.described(), "BetaManagedAgentsSession")
        answer = session.described() if endpoint == "retrieve" else _events_page(session, asked.query)
        self._advance(session)  # Afterwards, so that what follows is seen only by a stream that was open before.
        return answer

    def _create(self, body: Json) -> Json:
        """There is no idempotency key, so the same request makes another session."""
        check_params(body, "SessionCreateParams")
        given = dict(body)
        first_events, reference = given.pop("initial_events", []), given["agent"]
        reference = {"id": reference} if isinstance(reference, str) else reference
        environment = self._find("environments", given["environment_id"])
        if len(metadata := given.get("metadata", {})) > 16 or any(len(value) > 512 for value in metadata.values()):
            raise Rejected("metadata: at most 16 pairs, with values of up to 512 characters")
        defaults: Json = {"metadata": {}, "resources": [], "vault_ids": [], "outcome_evaluations": []}
        fixed = {"id": new_id("sesn"), "type": "session", "created_at": now(), "updated_at": now()}
        made = {
            "agent": snapshot(self._find("agents", reference["id"]), reference),
            "async_tools": {"type": "disabled"},
        }
        on_work = self._work.add if environment["config"]["type"] == "self_hosted" else None
        session = SimulatedSession(defaults | given | fixed | made, self._models, on_work)
        checked(session.described(), "BetaManagedAgentsSession")
        session.take(first_events)
        return self.sessions.setdefault(session.id, session).described()

    def _list(self, query: dict[str, list[str]]) -> Json:
        kept = [each.described() for each in self.sessions.values() if not each.is_deleted]
        found = [each for each in kept if each["agent"]["id"] in query.get("agent_id", [each["agent"]["id"]])]
        found = [each for each in found if _is_within(each["created_at"], query)]
        return _page(found if query.get("order") == ["asc"] else found[::-1], query)

    def _stream(self, session: SimulatedSession, fault: Fault | None) -> WireResponse:
        """It has only what happens from now on. One with a fault loses all of that."""
        if fault and fault.kind in ("mid_stream", "cut_stream", "hang"):
            events = [fault.body] if fault.kind == "mid_stream" else [{"type": "ping"}]
            return stream_response(events, "hang" if fault.kind == "hang" else "complete")
        if fault:
            return WireResponse(ending="timeout" if fault.kind == "timeout" else "disconnect")
        sent = len(session.events)

        def more() -> bytes | None:
            nonlocal sent
            with self._lock:
                self._advance(session)
                news, sent = session.events[sent:], len(session.events)
            has_ended = session.is_deleted or session.status == "terminated"
            return (
                None
                if has_ended and not news
                else b"".join(b"event: message\ndata: %b\n\n" % compact(each) for each in news)
            )

        return replace(stream_response([{"type": "ping"}]), more=more)

    def _session(self, session_id: str) -> SimulatedSession:
        if (session := self.sessions.get(session_id)) is None or session.is_deleted:
            raise Rejected(f"There is no session {session_id}", status=404)
        return session

    def _find(self, kind: str, resource_id: str) -> Json:
        if resource_id not in self._stored[kind]:
            raise Rejected(f"There is no {kind[:-1]} {resource_id}", status=404)
        return self._stored[kind][resource_id]


def _events_page(session: SimulatedSession, query: dict[str, list[str]]) -> Json:
    types = query.get("types[]") or query.get("types")
    events = (each for each in session.events if not types or each["type"] in types)
    return _page([each for each in events if _is_within(each["processed_at"], query)], query)


def _is_within(stamp: str, query: dict[str, list[str]]) -> bool:
    at = datetime.fromisoformat(stamp)
    since, until = (map(datetime.fromisoformat, query.get(f"created_at[{end}]", ())) for end in ("gte", "lte"))
    return all(at >= each for each in since) and all(at <= each for each in until)


def _page(items: list[Json], query: dict[str, list[str]]) -> Json:
    start = int(query.get("page", ["0"])[0])
    end = start + min(int(query.get("limit", ["20"])[0]), _LONGEST_PAGE)
    return {"data": items[start:end], "next_page": str(end) if end < len(items) else None}
