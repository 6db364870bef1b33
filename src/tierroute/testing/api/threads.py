"""Conversations that the server holds, as it does by default for the SDK's tool runner."""

from tierroute.testing.request import Request
from tierroute.testing.wire.blocks import Json
from tierroute.testing.wire.errors import Rejected

_KEPT_FROM_THE_FIRST = ("system", "tools")


class Threads:
    def __init__(self) -> None:
        self._held: dict[str, Json] = {}
        """By the id of a reply, the request that it answered with the reply appended."""

    def whole(self, request: Request) -> Request:
        """The request as the model reads it, with all that the server holds. Raises `Rejected`."""
        thread, added = request.body.get("thread"), request.body.get("messages")
        if not (isinstance(thread, dict) and thread.get("type") == "continue" and isinstance(added, list)):
            return request
        if (held := self._held.get(previous := str(thread.get("previous_message_id")))) is None:
            raise Rejected(f"thread: no thread has the message {previous}", status=404, error_code="thread_not_found")
        settings = {name: held[name] for name in _KEPT_FROM_THE_FIRST if name in held}
        return Request(request.body | settings | {"messages": [*held["messages"], *added]})

    def hold(self, request: Request, reply: Json) -> None:
        if request.body.get("thread"):
            turn = {"role": "assistant", "content": reply["content"]}
            self._held[reply["id"]] = request.body | {"messages": [*request.messages, turn]}
