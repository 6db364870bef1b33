"""A session's events so far, and what follows from them. It does no I/O."""

from typing import Any

from tierroute.router.backend.protocol import Body
from tierroute.schemas.results import ToolCall
from tierroute.steps.values.json_data import sendable

CUSTOM_CALL, BUILTIN_CALL = "agent.custom_tool_use", "agent.tool_use"
IDLE = "session.status_idle"
_ENDINGS = ("session.status_terminated", "session.deleted")
_STATUSES = (IDLE, "session.status_running", "session.status_rescheduled", *_ENDINGS)
_RESULTS = ("agent.tool_result", "user.tool_result", "user.custom_tool_result")


def call_answered_by(event: Body) -> str | None:
    return event.get("custom_tool_use_id") or event.get("tool_use_id")


class History:
    """An event may come twice, from the list and from the stream. It counts once.

    Attributes:
        status: The latest event that says whether the session is at work.
        requests: The end of each model request.
        reply: The events since the latest model request began.
        results: By call, the event that closed it, whoever sent that.
        answered: The calls that need nothing more from a client but a self-hosted worker.
        allowed: The calls of built-in tools that we have let run.
        usage: The session's totals, as it last gave them.
    """

    def __init__(self) -> None:
        self.status: Body = {"id": None, "type": IDLE, "stop_reason": {"type": "end_turn"}}
        self.last_idle_at: str | None = None
        self.requests: list[Body] = []
        self.reply: list[Body] = []
        self.calls: dict[str, Body] = {}
        self.results: dict[str, Body] = {}
        self.answered: set[str | None] = set()
        self.allowed: set[str] = set()
        self.usage: Body = {}
        self.messages = 0
        self._seen: set[str] = set()
        self._queued: set[str] = set()
        self._messages_sent = 0
        self._has_unread_message = False
        self._left: str | None = None

    def __len__(self) -> int:
        return len(self._seen)

    def add(self, event: Body) -> None:
        if event.get("processed_at"):
            self._queued.discard(event["id"])
        if "id" not in event or event["id"] in self._seen:  # A preview of an event has no id.
            return
        self._seen.add(event["id"])
        self.reply.append(event := sendable(event))
        self._apply(event["type"], event)

    def _apply(self, kind: str, event: Body) -> None:
        if kind in _STATUSES:
            self.status = event
            self._has_unread_message &= kind == IDLE
            self.last_idle_at = event["processed_at"] if kind == IDLE else self.last_idle_at
        elif kind == "span.model_request_start":
            self.reply = []
        elif kind == "span.model_request_end":
            self.requests.append(event)
        elif kind == "session.usage":
            self.usage = event["usage"]
        elif kind == "user.message":
            self.messages, self._has_unread_message = self.messages + 1, self.status["type"] == IDLE
            self._queued |= set() if event.get("processed_at") else {event["id"]}
        elif kind in (CUSTOM_CALL, BUILTIN_CALL):
            self.calls[event["id"]] = event
        elif call_id := call_answered_by(event):
            self.answered.add(call_id)
            self.allowed |= {call_id} if event.get("result") == "allow" else set()
            self.results |= {call_id: event} if kind in _RESULTS else {}

    def note_sent(self, events: list[Body]) -> None:
        """The session has these, though its history may not show it yet."""
        self.answered.update(map(call_answered_by, events))
        self._messages_sent = self.messages + sum(event["type"] == "user.message" for event in events)

    def note_budget_raised(self) -> None:
        """That is all it takes for a session at its budget to go on."""
        if self.stop_reason == "budget_reached":
            self._left = self.status["id"]

    @property
    def has_ended(self) -> bool:
        return self.status["type"] in _ENDINGS

    @property
    def stop_reason(self) -> str | None:
        return str(self.status["stop_reason"]["type"]) if self.status["type"] == IDLE else None

    @property
    def waiting(self) -> list[str]:
        """The calls that the session has stopped for. No other may run, as the service may have refused it."""
        listed = self.status["stop_reason"]["event_ids"] if self.stop_reason == "requires_action" else ()
        return [call_id for call_id in dict.fromkeys(listed) if call_id not in self.answered]

    @property
    def is_at_rest(self) -> bool:
        """Whether the session does nothing more until we do."""
        if self.stop_reason is None:
            return self.has_ended
        if self._queued or self._has_unread_message or self.messages < self._messages_sent:
            return False
        if self.stop_reason == "requires_action":
            return bool(self.waiting)
        return self._left is None or self._left != self.status["id"]

    def in_reply(self, kind: str) -> list[Body]:
        return [event for event in self.reply if event["type"] == kind]

    def call(self, call_id: str) -> ToolCall:
        return ToolCall(id=call_id, name=self.calls[call_id]["name"], arguments=self.calls[call_id]["input"])

    @property
    def texts(self) -> list[str]:
        """What the latest reply said."""
        return [block["text"] for block in self._said() if block["type"] == "text"]

    @property
    def is_redacted(self) -> bool:
        return any(block["type"] != "text" for block in self._said())

    def _said(self) -> list[Body]:
        return [block for event in self.in_reply("agent.message") for block in event["content"]]

    @property
    def last_error(self) -> dict[str, Any]:
        return next((dict(event["error"]) for event in reversed(self.in_reply("session.error"))), {})
