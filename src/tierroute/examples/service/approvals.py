"""What runs have asked a person, and what really became of it. All of it is read from the store."""

from dataclasses import dataclass
from typing import Any

from tierroute import Pending, Result, Router, RunInfo

from .callers import Caller
from .transcript import Line, has_expired, result_of, transcript_of

Json = dict[str, Any]


@dataclass(frozen=True)
class Item:
    """An approval or a write in doubt. `answer` is from the journal. `result` is `None` while the run is busy."""

    run: RunInfo
    pending: Pending
    answer: Json | None
    result: Result[Any] | None
    message: str

    @property
    def customer(self) -> str | None:
        return self.run.tags.get("customer")

    def is_own(self, caller: Caller) -> bool:
        return self.customer == caller.name

    @property
    def state(self) -> str:
        """`waiting`, `expired`, `withdrawn`, `yes` or `no`."""
        if self.answer is None:
            if has_expired(self.pending):
                return "expired"
            is_asked = self.result is None or (self.result.subtype == "paused" and self.pending in self.result.pending)
            return "waiting" if is_asked else "withdrawn"
        if self.answer.get("expired"):
            return "expired"
        if self.answer.get("by") is None and str(self.answer.get("detail")).startswith("withdrawn"):
            return "withdrawn"
        return "yes" if self.answer.get("yes", True) else "no"

    @property
    def effect(self) -> str:
        """What became of the call, since an approval is not yet a write. words.html has a sentence for each."""
        if self.result is None:
            return "under_way"
        call = self.pending.call
        assert call is not None
        if writes := [write for write in self.result.writes if write.call.id == call.id]:
            return writes[-1].status
        if any(skipped.call.id == call.id for skipped in self.result.skipped_writes):
            return "skipped"
        can_go_on = self.result.subtype == "paused" or getattr(self.result, "retryable", False)
        return "not_yet" if can_go_on and self.state == "yes" else "not_made"


async def items_of(desk: Router[Any], run: RunInfo) -> list[Item]:
    assert run.tenant is not None
    result = await result_of(desk, run.run_id, run.tenant)
    journal: list[Json] = (await desk.aexport(run.run_id, tenant=run.tenant))["journal"]
    stops = (entry for entry in journal if entry["kind"] == "run_stopped")
    asked = {item["id"]: Pending(**item) for stop in stops for item in stop.get("pending", ())}
    if result and result.subtype == "paused":  # A write that a dead worker left in doubt is in no entry yet.
        asked |= {item.id: item for item in result.pending}
    answers = {entry["pending_id"]: entry for entry in journal if entry["kind"] == "answer_given"}
    message = "\n".join(block.get("text", "[an attachment]") for block in journal[0]["message"])
    return [Item(run, item, answers.get(item.id), result, message) for item in asked.values() if item.call]


async def conversation_of(desk: Router[Any], item: Item) -> list[Line]:
    """As the customer has it. A message that came through the routes for programs has no chat around it."""
    if item.run.thread is None or item.run.tenant is None:
        return [Line("user", item.message)]
    return (await transcript_of(desk, item.run.thread, item.run.tenant)).lines
