"""Who is calling, and the desk that they are calling."""

import secrets
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field

from tierroute import Router


class Caller(BaseModel, extra="forbid", strict=True):
    name: str = Field(min_length=1)
    tenant: str = Field(min_length=1)  # Never None, which would find every tenant's runs.
    may_decide: bool = False  # Otherwise whoever asks for a refund could approve it.


def caller_with(request: Request, token: str) -> Caller | None:
    callers: Mapping[str, Caller] = request.app.state.callers
    return next(
        (each for known, each in callers.items() if secrets.compare_digest(known.encode(), token.encode())), None
    )


def authenticate(request: Request, bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Caller:
    """Put your own authentication here. The tenant must come from it, and never from what the caller sends."""
    if caller := caller_with(request, bearer.credentials):
        return caller
    raise HTTPException(401, "unknown token", {"WWW-Authenticate": "Bearer"})


def desk_of(request: Request) -> Any:
    return request.app.state.desk


Authenticated = Annotated[Caller, Depends(authenticate)]
Desk = Annotated[Router[Any], Depends(desk_of)]
