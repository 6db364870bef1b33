"""What runs have asked a person, and what really became of it. All of it is read from their results."""

from dataclasses import dataclass
from typing import Any

from tierroute import Answered, Pending, Result, Router, RunInfo, ToolCall, Write

from .callers import Caller
from .transcript import Line, has_expired, transcript_of


@dataclass(frozen=True)
class Item:
    """An approval or a write in doubt, which is `Pending` until it is `Answered`."""

    run: RunInfo
    result: Result[Any]
    request: Pending | Answered

    @property
    def customer(self) -> str | None:
        return self.run.tags.get("customer")

    def is_own(self, caller: Caller) -> bool:
        return self.customer == caller.name

    @property
    def state(self) -> str:
        """The answer's `outcome`, or until there is one, the `kind` of what waits."""
        if isinstance(self.request, Answered):
            return self.request.outcome
        return "expired" if has_expired(self.request) else self.request.kind

    @property
    def is_waiting(self) -> bool:
        return self.state in ("approval", "in_doubt")

    @property
    def call(self) -> ToolCall:
        """As it was made, if it was: an approval from outside the inbox can change its arguments."""
        assert self.request.call is not None
        return self._write.call if self.state == "approved" and self._write else self.request.call

    @property
    def effect(self) -> str:
        """What became of the call, since an approval is not yet a write. words.html has a sentence for each."""
        if self._write:
            return self._write.status
        if any(skipped.call.id == self.call.id for skipped in self.result.skipped_writes):
            return "skipped"
        can_go_on = self.result.subtype == "paused" or getattr(self.result, "retryable", False)
        return "not_yet" if can_go_on and self.state == "approved" else "not_made"

    @property
    def _write(self) -> Write | None:
        call = self.request.call
        return next((each for each in reversed(self.result.writes) if call and each.call.id == call.id), None)


async def items_of(desk: Router[Any], run: RunInfo) -> list[Item]:
    """Raises `RunBusyError` while a worker has the run."""
    result = await desk.aget(run.run_id, tenant=run.tenant)
    requests: list[Pending | Answered] = [*result.answers, *(result.pending if result.subtype == "paused" else ())]
    return [Item(run, result, request) for request in requests if request.call]


async def conversation_of(desk: Router[Any], run: RunInfo) -> list[Line]:
    """As the customer has it. A message that came through the routes for programs has no chat around it."""
    assert run.tenant is not None
    if run.thread is not None:
        return (await transcript_of(desk, run.thread, run.tenant)).lines
    start, *_ = (await desk.aexport(run.run_id, tenant=run.tenant))["journal"]
    return [Line("user", "\n".join(block.get("text", "[an attachment]") for block in start["message"]))]
