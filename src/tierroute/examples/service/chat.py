"""The customer's chat page."""

import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse

from tierroute import Event, InputError, Result, RunBusyError, RunInfo, UnknownRunError, WorkflowError

from .callers import Caller, Desk
from .pages import HEADERS, Refused, page, redirect
from .sessions import Form, SignedIn, checked_form
from .transcript import transcript_of

_MAX_CHARACTERS = 10_000
_RECENT_TURNS = 200
# By step or tool. Events hold arguments, results and drafts, so the browser is sent these words and nothing else.
_PROGRESS = {
    "triage": "Reading your message",
    "resolve": "Working on your case",
    "review": "Taking a second look",
    "lookup_order": "Looking up your order",
    "create_claim": "Opening your claim",
}


def thread_of(caller: SignedIn, chat_id: str) -> str:
    """With the caller's name in front, no id can lead to another customer's chat."""
    if not re.fullmatch(r"[0-9a-f]{16}", chat_id):
        raise Refused(404, "There is no such chat.")
    return f"{caller.name}/{chat_id}"


ThreadId = Annotated[str, Depends(thread_of)]
routes = APIRouter(prefix="/chats")


@routes.get("")
async def latest(caller: SignedIn, desk: Desk) -> Response:
    return redirect(f"/chats/{next(iter(await _chats_of(caller, desk)), 'new')}")


@routes.get("/new")
async def new() -> Response:
    """Nothing is stored until its first message."""
    return redirect(f"/chats/{secrets.token_hex(8)}")


@routes.get("/{chat_id}")
async def show(request: Request, thread: ThreadId, caller: SignedIn, desk: Desk) -> Response:
    transcript, chats = await transcript_of(desk, thread, caller.tenant), await _chats_of(caller, desk)
    return page(
        request, "chat.html", simulated=transcript.simulated, transcript=transcript, chats=chats, limit=_MAX_CHARACTERS
    )


@routes.post("/{chat_id}/messages")
async def send(thread: ThreadId, caller: SignedIn, form: Form, desk: Desk) -> Response:
    """The turn goes on if the browser leaves, and a `message_id` that comes twice is answered once."""
    text, message_id = form.get("text", ""), form.get("message_id", "")
    if not text.strip() or len(text) > _MAX_CHARACTERS:
        raise Refused(422, f"A message needs some text, and at most {_MAX_CHARACTERS:,} characters.")
    chat = desk.thread(thread, tenant=caller.tenant)
    events = chat.astream(text, message_id=message_id, tags={"customer": caller.name})
    try:
        first = await anext(events)  # Before the status is sent, so that 200 means that the chat has the message.
    except InputError:
        raise Refused(422, "This chat cannot take that message. Please begin a new chat.") from None
    return _progress(first, events)


@routes.get("/{chat_id}/progress")
async def attach(thread: ThreadId, caller: SignedIn, desk: Desk) -> Response:
    """Ends when the latest turn does."""
    events = desk.thread(thread, tenant=caller.tenant).aattach()
    try:
        return _progress(await anext(events), events)
    except UnknownRunError:
        return Response(headers=HEADERS)


@routes.post("/{chat_id}/retry", dependencies=[Depends(checked_form)])
async def retry(chat_id: str, thread: ThreadId, caller: SignedIn, desk: Desk) -> Response:
    """Goes on from where the turn stopped, so no write is made twice."""
    transcript = await transcript_of(desk, thread, caller.tenant)
    if transcript.state == "stopped":
        try:
            with suppress(RunBusyError):  # A second click.
                await desk.aresume(transcript.run_id, tenant=caller.tenant)
        except WorkflowError:
            raise Refused(409, "The desk has changed since then. Please go back, and write to us again.") from None
    return redirect(f"/chats/{chat_id}")


async def _chats_of(caller: Caller, desk: Desk) -> dict[str, RunInfo]:
    """The latest turn of each, by chat id, the newest first."""
    chats: dict[str, RunInfo] = {}
    for turn in await desk.aruns(tenant=caller.tenant, tags={"customer": caller.name}, limit=_RECENT_TURNS):
        if turn.thread:
            chats.setdefault(turn.thread.rpartition("/")[2], turn)
    return chats


def _progress(first: Event | Result[Any], rest: AsyncGenerator[Event | Result[Any], None]) -> Response:
    async def lines() -> AsyncIterator[str]:
        async with aclosing(rest):
            yield _line(first)
            async for event in rest:
                yield _line(event)

    return StreamingResponse(lines(), media_type="text/plain", headers=HEADERS)


def _line(event: Event | Result[Any]) -> str:
    name = event.step if event.type == "step_entered" else event.call.name if event.type == "tool_started" else ""
    return _PROGRESS.get(name, "") + "\n"
