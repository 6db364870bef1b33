"""One simulated session: the hosted loop, whose model requests are those of the simulated Messages API."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple, Protocol

from tierroute.testing.api.managed.resources import TOOLSET, now, policies_of
from tierroute.testing.api.managed.sdk_types import checked_event
from tierroute.testing.api.managed.tally import Tally
from tierroute.testing.script import Fault
from tierroute.testing.wire.blocks import THINKING_TYPES, Json, new_id, text_block
from tierroute.testing.wire.errors import Rejected

_TRIES = 3
_ERRORS = {429: "model_rate_limited_error", 529: "model_overloaded_error"}
_CALL_ID_IN = {
    "user.custom_tool_result": "custom_tool_use_id",
    "user.tool_result": "tool_use_id",
    "user.tool_confirmation": "tool_use_id",
}


class Played(NamedTuple):
    """What came of one model request. With a `fault`, a `message` is what was billed of it."""

    message: Json | None
    usd: Decimal
    fault: Fault | None = None


class Models(Protocol):
    """The rest of the simulator, as a session needs it."""

    def play(self, body: Json) -> Played:
        """Answer and bill a request of the Messages API that has no `max_tokens`."""

    def charge(self, usd: Decimal) -> None: ...


@dataclass
class _Call:
    """A tool call of the latest reply. `awaits` is the type of the event that it needs from the client, if any."""

    block: Json
    is_custom: bool
    awaits: str | None
    result: Json | None = None


class SimulatedSession:
    """One session that the simulator has accepted.

    Attributes:
        events: Its history, as the API lists it.
        ran: The calls of built-in tools that its cloud sandbox would have run. The simulator runs nothing.
    """

    def __init__(self, fixed: Json, models: Models, on_work: Callable[["SimulatedSession"], None] | None) -> None:
        self.id: str = fixed["id"]
        self.fixed = fixed
        self.status = "idle"
        self.is_deleted = False
        self.events: list[Json] = []
        self.ran: list[Json] = []
        self._models, self._on_work = models, on_work
        self._policies = policies_of(fixed["agent"])
        self._messages: list[Json] = []
        self._queued: list[Json] = []
        self._calls: dict[str, _Call] = {}
        self._stop_reason: str | None = None
        self._hanging: tuple[str, Played] | None = None
        self._failures = 0
        self._tally = Tally(models.charge)

    def described(self) -> Json:
        usage = self._tally.usage()
        return self.fixed | {
            "status": self.status,
            "usage": usage,
            "stats": {"active_seconds": usage["active_seconds"]},
        }

    # What a client does.

    def take(self, events: list[Json]) -> list[Json]:
        """Raises `Rejected`, and has then taken none of them."""
        if self.status == "terminated":
            raise Rejected("The session has terminated")
        stamped = [checked_event(event | {"id": new_id("sevt"), "processed_at": now()}) for event in events]
        for event in stamped:
            self._require_awaited(event, stamped)
        for event in stamped:
            if event["type"] == "user.message":
                self._start()  # A real recording has the status before the message that led to it.
            self.events.append(event | {"processed_at": now()})
            self._apply(event)
        return stamped

    def set_budget(self, budget: Json | None) -> None:
        if not self.fixed.get("budget"):
            raise Rejected("budget_create_only: a budget cannot be added to a session that has none")
        if self._tally.has_reached(budget):
            raise Rejected("budget_not_raised: the budget must be above what the session has consumed")
        self.fixed["budget"] = budget
        if self.status == "idle" and self._stop_reason == "budget_reached":
            self._start()

    def delete(self) -> None:
        if self.status in ("running", "rescheduling"):
            raise Rejected("A running session cannot be deleted. Interrupt it first")
        self.is_deleted = True
        self.emit("session.deleted")

    def _require_awaited(self, event: Json, together: list[Json]) -> None:
        if field := _CALL_ID_IN.get(event["type"]):
            call, twins = self._calls.get(event[field]), [each for each in together if each.get(field) == event[field]]
            if call is None or call.awaits != event["type"] or twins[1:]:
                raise Rejected(f"{field}: the session does not wait for a {event['type']} for {event[field]}")
            if event.get("deny_message") and event["result"] == "allow":
                raise Rejected("deny_message: only allowed when result is 'deny'")
        elif event["type"] not in ("user.message", "user.interrupt"):
            raise Rejected(f"The simulator takes no {event['type']}")
        elif event["type"] == "user.message" and (self._waiting or self._is_at_budget):
            raise Rejected("The session takes no message while it waits for a tool call or is at its budget")
        if any(block.get("text") == "" for block in event.get("content") or ()):
            raise Rejected("content: a text block must not be empty")

    def _apply(self, event: Json) -> None:
        if event["type"] == "user.interrupt":
            self._interrupt()
        elif event["type"] == "user.message":
            self._queued += event["content"]
        else:
            self._answer(event[_CALL_ID_IN[event["type"]]], event)
            self._wait_or_go_on()

    def _answer(self, call_id: str, event: Json) -> None:
        call = self._calls[call_id]
        if event["type"] != "user.tool_confirmation":
            call.awaits, call.result = None, {name: event[name] for name in ("content", "is_error") if event.get(name)}
        elif event["result"] == "allow":
            call.awaits = self._result_awaited(call.block["name"], is_custom=call.is_custom)
        else:
            self._close(call_id, event.get("deny_message") or "The user denied this call.")

    def _interrupt(self) -> None:
        """The turn then ends as any other does."""
        if self._hanging:
            self._end_request(*self._hanging)
        for call_id in [call_id for call_id, call in self._calls.items() if call.result is None]:
            self._close(call_id, "The call was interrupted.")
        self._hanging = None
        self._idle("end_turn")

    # What the service does.

    def advance(self) -> None:
        """Go on until the session is idle. Time passes only when somebody looks, so no thread is needed."""
        while self.status == "running" and not self._hanging:
            self._hand_over_results()
            if self._is_at_budget:
                self._idle("budget_reached")
            else:
                self._ask_model()

    def _hand_over_results(self) -> None:
        """A built-in tool runs only once every call of its reply has been answered."""
        for call_id, call in self._calls.items():
            if call.result is None:
                self._run_builtin(call_id, call.block)
        results = [
            {"type": "tool_result", "tool_use_id": each.block["id"], **(each.result or {})}
            for each in self._calls.values()
        ]
        if content := [*results, *self._queued]:
            self._messages.append({"role": "user", "content": content})
        self._calls, self._queued = {}, []

    def _run_builtin(self, call_id: str, block: Json) -> None:
        self.ran.append({"name": block["name"], "input": block["input"]})
        if block["name"] == "web_search":
            self._tally.add_search()
        self._close(call_id, f"This is a simulated result of {block['name']}. Nothing was run.", is_error=False)

    def _ask_model(self) -> None:
        start = self.emit("span.model_request_start")
        played = self._models.play(self._request())
        self._tally.add_request(played.message["usage"] if played.message else {}, played.usd)
        if played.fault and played.fault.kind == "hang":
            self._hanging = start, played
        elif played.fault or not played.message:
            self._end_request(start, played)
            self._fail(played.fault or Fault.status(500))
        else:
            self._failures = 0
            self._tell(played.message)  # A call is seen before the end of its request, as in a real recording.
            self._end_request(start, played)
            self._after(played.message)

    def _end_request(self, start: str, played: Played) -> None:
        usage, is_error = self._tally.requests[-1], played.fault is not None
        self.emit("span.model_request_end", model_request_start_id=start, model_usage=usage, is_error=is_error)

    def _request(self) -> Json:
        agent, model = self.fixed["agent"], self.fixed["agent"]["model"]
        custom = {each["name"]: each for each in agent["tools"] if each["type"] not in (TOOLSET, "mcp_toolset")}
        builtin = {"description": "A built-in tool.", "input_schema": {"type": "object"}}
        tools = [{"name": name} | {key: custom.get(name, builtin)[key] for key in builtin} for name in self._policies]
        body = {
            "model": model["id"],
            "system": agent.get("system"),
            "tools": tools,
            "messages": list(self._messages),
            "cache_control": {"type": "ephemeral"},
            "output_config": model.get("effort") and {"effort": model["effort"]["type"]},
            "inference_geo": model.get("inference_geo"),
        }
        return {name: value for name, value in body.items() if value}

    def _tell(self, message: Json) -> None:
        """No event says that a reply was cut off. Only the call that was being written is left out."""
        content = [block for block in message["content"] if block["type"] != "text" or block["text"].strip()]
        if message["stop_reason"] == "max_tokens" and content and content[-1]["type"] == "tool_use":
            content.pop()
        if any(block["type"] not in THINKING_TYPES for block in content):
            self._messages.append({"role": "assistant", "content": content})
        for block in content:
            if block["type"] == "text":
                self.emit("agent.message", content=[text_block(block["text"])])
            elif block["type"] == "tool_use":
                self._open_call(block)
            elif block["type"] in THINKING_TYPES:
                self.emit("agent.thinking")

    def _open_call(self, block: Json) -> None:
        name, policy = block["name"], self._policies.get(block["name"])
        is_custom = any(tool.get("name") == name for tool in self.fixed["agent"]["tools"])
        permission = "deny" if policy is None else "allow" if policy == "always_allow" else "ask"
        kind = "agent.custom_tool_use" if is_custom else "agent.tool_use"
        call_id = self.emit(kind, name=name, input=block["input"], evaluated_permission=permission)
        awaits = "user.tool_confirmation" if permission == "ask" else self._result_awaited(name, is_custom=is_custom)
        self._calls[call_id] = _Call(block, is_custom, awaits)
        if permission == "deny":
            self._close(call_id, f"There is no tool {name}.")

    def _result_awaited(self, name: str, *, is_custom: bool) -> str | None:
        if is_custom:
            return "user.custom_tool_result"
        return "user.tool_result" if self._on_work and not name.startswith("web_") else None

    def _close(self, call_id: str, text: str, *, is_error: bool = True) -> None:
        call = self._calls[call_id]
        call.awaits, call.result = None, {"content": [text_block(text)], "is_error": is_error}
        if call.is_custom:
            self.emit("user.custom_tool_result", custom_tool_use_id=call_id, **call.result)
        else:
            self.emit("agent.tool_result", tool_use_id=call_id, **call.result)

    def _after(self, message: Json) -> None:
        if message["stop_reason"] == "refusal":
            for call_id in [call_id for call_id, call in self._calls.items() if call.result is None]:
                self._close(call_id, "The reply was refused.")
            details = {name: (message["stop_details"] or {}).get(name) for name in ("category", "explanation")}
            self._idle("refusal", stop_details={"type": "refusal", **details})
        elif self._calls:
            self._wait_or_go_on()
        elif not self._queued:
            self._idle("end_turn")

    def _fail(self, fault: Fault) -> None:
        self._failures += 1
        is_terminal = 400 <= fault.code < 500 and fault.code not in (408, 429)
        retry = "terminal" if is_terminal else "retrying" if self._failures < _TRIES else "exhausted"
        message = fault.body.get("error", {}).get("message", "Simulated fault")
        kind = _ERRORS.get(fault.code, "model_request_failed_error")
        self.emit("session.error", error={"type": kind, "message": message, "retry_status": {"type": retry}})
        if is_terminal:
            self.status = "terminated"
            self.emit("session.status_terminated")
        elif retry == "exhausted":
            self._failures = 0
            self._idle("retries_exhausted")
        else:
            self.emit("session.status_rescheduled")
            self.emit("session.status_running")

    def _wait_or_go_on(self) -> None:
        if self._waiting:
            self._idle("requires_action")
        else:
            self._start()

    def _start(self) -> None:
        if self.status != "running":
            self.status = "running"
            self.emit("session.status_running")
        if self._on_work:
            self._on_work(self)

    def _idle(self, reason: str, **more: Json) -> None:
        self.status, self._stop_reason = "idle", reason
        self.emit("session.usage", usage=self._tally.usage(), budget=self.fixed.get("budget"))
        waiting = {"event_ids": self._waiting} if reason == "requires_action" else {}
        self.emit("session.status_idle", stop_reason={"type": reason, **waiting}, **more)

    def emit(self, kind: str, **fields: object) -> str:
        self.events.append(
            event := checked_event({"id": new_id("sevt"), "type": kind, "processed_at": now(), **fields})
        )
        return str(event["id"])

    @property
    def _waiting(self) -> list[str]:
        return [call_id for call_id, call in self._calls.items() if call.awaits]

    @property
    def _is_at_budget(self) -> bool:
        return self._tally.has_reached(self.fixed.get("budget"))
