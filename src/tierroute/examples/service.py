"""The warranty desk as a web service. Workers share nothing but the store, so any of them can take any request.

pip install fastapi uvicorn
uvicorn --factory tierroute.examples.service:from_environment
"""

import os
import secrets
from collections.abc import Mapping
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Path, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from tierroute import Answer, InputError, Result, Router, RunBusyError, UnknownRunError
from tierroute.examples.warranty_desk.stand_in import stand_in
from tierroute.testing import Simulator


class Caller(BaseModel, extra="forbid", strict=True):
    name: str = Field(min_length=1)
    tenant: str = Field(min_length=1)  # Never None, which would find every tenant's runs.
    may_decide: bool = False  # Otherwise whoever asks for a refund could approve it.


class Incoming(BaseModel, extra="forbid"):
    text: str = Field(max_length=100_000)


class Decided(BaseModel, extra="forbid", strict=True):
    """Part of an `Answer`, which cannot be the body itself: its `reply` may name a file on this machine."""

    id: str
    approve: bool | None = None
    reason: str | None = None
    happened: bool | None = None
    result: Any = None


def authenticate(request: Request, bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Caller:
    """Put your own authentication here. The tenant must come from it, and never from what the caller sends."""
    callers: Mapping[str, Caller] = request.app.state.callers
    for token, caller in callers.items():
        if secrets.compare_digest(token.encode(), bearer.credentials.encode()):
            return caller
    raise HTTPException(401, "unknown token", {"WWW-Authenticate": "Bearer"})


Authenticated = Annotated[Caller, Depends(authenticate)]


def run_id_of(caller: Authenticated, message_id: Annotated[str, Path(pattern=r"^[\w.@+=-]{1,128}$")]) -> str:
    """Run ids are unique in a store. The prefix lets two tenants use the same message id."""
    return f"{caller.tenant}:{message_id}"


def desk_of(request: Request) -> Any:
    return request.app.state.desk


RunId = Annotated[str, Depends(run_id_of)]
Desk = Annotated[Router[Any], Depends(desk_of)]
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
    """Answer one pending item, and go on with the run."""
    if not caller.may_decide:
        raise HTTPException(403, f"{caller.name} may not answer pending items")
    answers = [Answer(**decided.model_dump())]
    return _response(await desk.aresume(run_id, answers=answers, by=caller.name, tenant=caller.tenant))


def _response(result: Result[Any]) -> JSONResponse:
    """The rest of a result, such as the facts and the receipt, is not the caller's to see."""
    body = result.model_dump(mode="json", include={"subtype", "output", "pending", "retryable", "simulated"})
    return JSONResponse(body, 202 if result.subtype == "paused" else 503 if body.get("retryable") else 200)


async def _refusal(request: Request, error: Exception) -> JSONResponse:
    match error:
        case RequestValidationError():  # FastAPI's own reply quotes the input, and fails on one that is not UTF-8.
            return JSONResponse({"detail": [f"{each['loc']}: {each['msg']}" for each in error.errors()]}, 422)
        case RunBusyError():
            return JSONResponse({"detail": str(error)}, 409, {"Retry-After": "1"})
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, UnknownRunError) else 422)


def create_app(desk: Router[Any], callers: Mapping[str, Caller]) -> FastAPI:
    """`callers` is by bearer token."""
    refused = (RequestValidationError, InputError, RunBusyError, UnknownRunError)
    app = FastAPI(title="Warranty desk", exception_handlers=dict.fromkeys(refused, _refusal))
    app.state.desk, app.state.callers = desk, callers
    app.include_router(routes)
    return app


def from_environment() -> FastAPI:
    """It is simulated unless DESK_LIVE is 1, and does not start without DESK_CALLERS."""
    try:
        callers = TypeAdapter(dict[str, Caller]).validate_json(os.environ.get("DESK_CALLERS", ""))
    except ValidationError:  # Its message would put the tokens in the log.
        raise SystemExit(
            'set DESK_CALLERS to {"TOKEN": {"name": "...", "tenant": "...", "may_decide": true}}'
        ) from None
    is_live = os.environ.get("DESK_LIVE") == "1"
    client = None if is_live else Simulator(respond=stand_in, keep_requests=False).async_client()
    workflow = str(files("tierroute.examples.warranty_desk") / "loop.yaml")
    return create_app(Router.from_file(workflow, client=client, store=os.environ.get("DESK_STORE", "desk.db")), callers)
