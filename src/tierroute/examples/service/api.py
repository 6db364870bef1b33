"""The routes for programs, which send a bearer token and JSON."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from tierroute import Answer, InputError, Result, RunBusyError, UnknownRunError

from .callers import Authenticated, Desk

REFUSED = (RequestValidationError, InputError, RunBusyError, UnknownRunError)


class Incoming(BaseModel, extra="forbid"):
    text: str = Field(max_length=100_000)


class Decided(BaseModel, extra="forbid", strict=True):
    """Part of an `Answer`, which cannot be the body itself: its `reply` may name a file on this machine."""

    id: str
    approve: bool | None = None
    reason: str | None = None
    happened: bool | None = None
    result: Any = None


def run_id_of(caller: Authenticated, message_id: Annotated[str, Path(pattern=r"^[\w.@+=-]{1,128}$")]) -> str:
    """Run ids are unique in a store. The prefix lets two tenants use the same message id."""
    return f"{caller.tenant}:{message_id}"


RunId = Annotated[str, Depends(run_id_of)]
routes = APIRouter(prefix="/messages/{message_id}")


@routes.put("")
async def receive(message: Incoming, run_id: RunId, caller: Authenticated, desk: Desk) -> JSONResponse:
    """Route a message. Sent again, it returns or continues the same run."""
    return _response(await desk.arun(message.text, run_id=run_id, tenant=caller.tenant))


@routes.get("")
async def show(run_id: RunId, caller: Authenticated, desk: Desk) -> JSONResponse:
    """Say where a message stands."""
    return _response(await desk.aget(run_id, tenant=caller.tenant))


@routes.post("/answers")
async def decide(decided: Decided, run_id: RunId, caller: Authenticated, desk: Desk) -> JSONResponse:
    """Answer one pending item, and go on with the run. `answers` shows whether another answer came first."""
    if not caller.may_decide:
        raise HTTPException(403, f"{caller.name} may not answer pending items")
    answers = [Answer(**decided.model_dump())]
    return _response(await desk.aresume(run_id, answers=answers, by=caller.name, tenant=caller.tenant))


def _response(result: Result[Any]) -> JSONResponse:
    """The rest of a result, such as the facts and the receipt, is not the caller's to see."""
    body = result.model_dump(mode="json", include={"subtype", "output", "pending", "retryable", "simulated"})
    body["answers"] = [each.model_dump(mode="json", include={"id", "outcome", "by", "at"}) for each in result.answers]
    return JSONResponse(body, 202 if result.subtype == "paused" else 503 if body.get("retryable") else 200)


async def refusal(request: Request, error: Exception) -> JSONResponse:
    match error:
        case RequestValidationError():  # FastAPI's own reply quotes the input, and fails on one that is not UTF-8.
            return JSONResponse({"detail": [f"{each['loc']}: {each['msg']}" for each in error.errors()]}, 422)
        case RunBusyError():
            return JSONResponse({"detail": str(error)}, 409, {"Retry-After": "1"})
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, UnknownRunError) else 422)
