"""The approvals inbox, for the callers who may decide. Every read and every answer names their tenant."""

from contextlib import suppress
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Request, Response
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from tierroute import Answer, InputError, Result, RunBusyError, UnknownRunError, WorkflowError

from .approvals import Item, conversation_of, items_of
from .callers import Caller, Desk
from .pages import Refused, page, redirect
from .sessions import Form, SignedIn

_RECENT_RUNS = 50
_MAX_REASON_CHARACTERS = 1000
_OPEN: tuple[Literal["paused", "interrupted"], ...] = ("paused", "interrupted")
# A colleague's answer or the customer's message may have the run for a moment.
_WHILE_BUSY = AsyncRetrying(
    retry=retry_if_exception_type(RunBusyError), wait=wait_fixed(0.1), stop=stop_after_delay(5), reraise=True
)


def decider(caller: SignedIn) -> Caller:
    if not caller.may_decide:
        raise Refused(403, "The inbox is for people who may approve.")
    return caller


Decider = Annotated[Caller, Depends(decider)]


async def item_of(caller: Decider, desk: Desk, run: str = "", id: str = "") -> Item:
    try:
        items: list[Item] = await _WHILE_BUSY.copy()(items_of, desk, await desk.astatus(run, tenant=caller.tenant))
        return {item.request.id: item for item in items}[id]
    except RunBusyError:
        raise Refused(409, "The desk is working on this case. Go back and reload, to see where it stands.") from None
    except (InputError, UnknownRunError, KeyError):
        raise Refused(404, "There is no such request, or the desk no longer waits for it.") from None


Found = Annotated[Item, Depends(item_of)]
routes = APIRouter(prefix="/inbox")


@routes.get("")
async def show_all(request: Request, caller: Decider, desk: Desk) -> Response:
    runs = await desk.aruns(tenant=caller.tenant, limit=_RECENT_RUNS)
    for subtype in _OPEN:
        runs += await desk.aruns(tenant=caller.tenant, subtype=subtype)
    items = []
    for run in {run.run_id: run for run in runs}.values():
        with suppress(RunBusyError, UnknownRunError):  # It waits for nobody just now, or has been pruned.
            items += await items_of(desk, run)
    waiting = sorted((item for item in items if item.is_waiting), key=lambda item: item.run.updated_at)
    settled = [item for item in items if not item.is_waiting]
    return page(request, "inbox.html", simulated=any(run.simulated for run in runs), waiting=waiting, settled=settled)


@routes.get("/item")
async def show(request: Request, item: Found, desk: Desk, late: bool = False) -> Response:
    lines = await conversation_of(desk, item.run)
    values = {"item": item, "lines": lines, "late": late, "limit": _MAX_REASON_CHARACTERS}
    return page(request, "item.html", simulated=item.run.simulated, status=200, **values)


@routes.post("/item")
async def decide(caller: Decider, form: Form, item: Found, desk: Desk) -> Response:
    if item.is_own(caller):
        raise Refused(403, "This came from your own chat, so a colleague must decide.")
    outcome, run_id = form.get("answer", ""), item.run.run_id
    answers = [_answer(item.request.id, outcome, form.get("reason", "").strip())]
    try:
        result: Result[Any] = await _WHILE_BUSY.copy()(
            desk.aresume, run_id, answers=answers, by=caller.name, tenant=caller.tenant
        )
    except RunBusyError:
        raise Refused(409, "This case is busy, so your answer was not recorded. Go back and reload.") from None
    except WorkflowError:
        raise Refused(409, "The desk has changed since this was asked, so your answer was not recorded.") from None
    except InputError:
        raise Refused(422, "That answer does not fit this request.") from None
    # The first answer stands, and it may have been a colleague's.
    was_used = (item.request.id, caller.name, outcome) in [(each.id, each.by, each.outcome) for each in result.answers]
    return redirect("/inbox/item?" + urlencode({"run": run_id, "id": item.request.id, "late": not was_used}))


def _answer(id: str, outcome: str, reason: str) -> Answer:
    match outcome:
        case "happened" | "not_happened":
            return Answer(id, happened=outcome == "happened")
        case "approved":
            return Answer(id, approve=True)
        case "denied" if 0 < len(reason) <= _MAX_REASON_CHARACTERS:
            return Answer(id, approve=False, reason=reason)
        case "denied":
            raise Refused(422, f"To deny, give a reason of at most {_MAX_REASON_CHARACTERS:,} characters.")
    raise Refused(422, "That is no answer that the inbox knows.")
