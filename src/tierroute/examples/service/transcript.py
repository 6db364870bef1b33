"""A chat as its customer may see it: no facts, no receipts, and none of the desk's reasons for its own staff."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from tierroute import ChatMessage, Pending, Result, Router, RunBusyError

State = Literal["idle", "working", "waiting", "stopped"]

# An escalation's own reason is written for the colleague who takes over.
_HANDED_OFF = (
    "A person will take over your case, and has all that you wrote here. "
    "If a battery is swollen, leaking or hot, stop using it and do not charge it."
)


class Line(NamedTuple):
    role: Literal["user", "assistant", "notice"]
    text: str


@dataclass
class Transcript:
    """`state` is that of the latest turn, `run_id`. One that has `stopped` can be tried again."""

    lines: list[Line] = field(default_factory=list)
    state: State = "idle"
    run_id: str | None = None
    simulated: bool = False


async def transcript_of(desk: Router[Any], thread: str, tenant: str) -> Transcript:
    messages = await desk.thread(thread, tenant=tenant).amessages()
    transcript = Transcript()
    for run_id, group in groupby(messages, lambda message: message.run_id):
        said = list(group)
        transcript.lines += [Line(message.role, _words(message)) for message in said]
        transcript.run_id, transcript.state = run_id, "working"
        result = await _result_of(desk, run_id, tenant)
        if result and said[0].subtype in (result.subtype, "interrupted"):  # Or it moved on between the reads.
            transcript.state, notice = _standing(result, is_latest=run_id == messages[-1].run_id)
            transcript.lines += [Line("notice", text) for text in (*_refunds(result), notice) if text]
            transcript.simulated |= result.simulated
    return transcript


async def _result_of(desk: Router[Any], run_id: str, tenant: str) -> Result[Any] | None:
    """`None` while a worker has the run."""
    try:
        return await desk.aget(run_id, tenant=tenant)
    except RunBusyError:
        return None


def has_expired(item: Pending) -> bool:
    """The run itself finds out only when it is next resumed."""
    return item.expires_at is not None and item.expires_at <= datetime.now(UTC)


def _words(message: ChatMessage) -> str:
    """Change this to suit your own workflow's output."""
    match json.loads(message.text) if isinstance(message.output, BaseModel | dict) else None:
        case {"action": "escalate"}:
            return _HANDED_OFF
        case {"action": "clarify", "reason": reason, "question": question}:
            return f"{reason}\n{question}"
        case {"reason": reason, "claim_id": str(claim_id)} if claim_id not in reason:
            return f"{reason} Your claim number is {claim_id}."
        case {"reason": reason}:
            return str(reason)
    return message.text


def _refunds(result: Result[Any]) -> Iterator[str]:
    """The answer was written before anyone approved, so it cannot say this."""
    for write in result.writes:
        if (write.call.name, write.status) == ("issue_refund", "done"):
            yield f"Your refund of ${float(write.call.arguments['amount']):.2f} has been issued."


def _standing(result: Result[Any], *, is_latest: bool) -> tuple[State, str | None]:
    if result.subtype == "success":
        return "idle", None
    if result.subtype == "paused":
        return _waiting_for(result.pending)
    deniers = {denial.by for denial in result.permission_denials}
    if result.cause == "withdrawn":
        return "idle", "You wrote again before this was finished, so we went on with your newer message."
    if result.retryable and is_latest:
        return "stopped", "Something went wrong on our side. Your message is safe."
    if result.subtype == "error_tool" and deniers & {"person", "expiry"}:
        why = "This was not approved." if "person" in deniers else "Nobody approved this in time."
        return "idle", f"{why} Write again, and we will tell you where the rest of your case stands."
    if result.subtype == "error_refusal":
        return "idle", "We cannot help with that message. Please put it another way."
    return "idle", "We could not answer this message." + " Please send it again." * is_latest


def _waiting_for(pending: list[Pending]) -> tuple[State, str | None]:
    kinds = {item.kind for item in pending}
    if "in_doubt" in kinds:
        return "waiting", "We were interrupted, and a person is checking what went through."
    if any(map(has_expired, pending)):
        return "stopped", "Nobody approved this in time."
    if "approval" in kinds:
        return "waiting", "Waiting for approval. The answer will appear here. If you write again, that withdraws it."
    return "idle", None
