"""Puts back the history that the server kept for a recorded call, as it does by default for the SDK's tool runner."""

from dataclasses import replace

from tierroute.benchmarks.cases.recorded_calls import RecordedCall
from tierroute.router.backend.protocol import Body
from tierroute.router.lifecycle.archive import Archive

BROKEN_THREAD = "an earlier call of its thread was not recorded, was cut off, or is outside the filters"
_KEPT_FROM_THE_FIRST = ("system", "tools")
_BETA = "message-threads-"


def previous_reply(call: RecordedCall) -> str | None:
    """The id of the reply that it continues. Such a request has only the messages since."""
    return (call.request.get("thread") or {}).get("previous_message_id")


class ServerThreads:
    """It holds only ids, and reads a call again when it is wanted. That raises `UnknownRunError` if it is gone."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._links: dict[str | None, tuple[str, str | None]] = {}
        """For each reply in a thread, its run and the reply before it."""

    def add(self, call: RecordedCall) -> None:
        if call.request.get("thread") and call.is_finished and call.reply.get("id"):
            self._links[call.reply["id"]] = (call.run_id, previous_reply(call))

    def read(self, run_id: str) -> RecordedCall:
        """As it was sent."""
        call = RecordedCall.of(self._archive.journal(run_id))
        assert call is not None
        return call

    def with_settings(self, call: RecordedCall) -> RecordedCall | None:
        """With the system prompt and tools of its thread, once all calls are added. `None` if one is missing."""
        if (earlier := self._earlier(call)) is None:
            return None
        first = self.read(earlier[0]).request if earlier else {}
        request = call.request | {name: first[name] for name in _KEPT_FROM_THE_FIRST if name in first}
        return replace(call, request=_without_thread(request))

    def whole(self, call: RecordedCall) -> RecordedCall | None:
        """With its history too, and so as it would be sent with no thread."""
        if (alone := self.with_settings(call)) is None:
            return None
        messages: list[Body] = []
        for each in map(self.read, self._earlier(call) or ()):
            messages += [*each.request["messages"], {"role": "assistant", "content": each.reply["content"]}]
        return replace(alone, request=alone.request | {"messages": [*messages, *call.request["messages"]]})

    def _earlier(self, call: RecordedCall) -> list[str] | None:
        """Their run ids, oldest first."""
        run_ids: list[str] = []
        reply = previous_reply(call)
        while reply:
            if reply not in self._links or len(run_ids) > len(self._links):  # A server that repeats ids makes a loop.
                return None
            run_id, reply = self._links[reply]
            run_ids.append(run_id)
        return run_ids[::-1]


def _without_thread(request: Body) -> Body:
    rest = {name: value for name, value in request.items() if name not in ("thread", "betas")}
    betas = [beta for beta in request.get("betas") or () if not beta.startswith(_BETA)]
    return rest | {"betas": betas} if betas else rest
