"""Signs a browser in, and refuses requests that another site has made it send.

The cookie is signed with the caller's token and does not contain it. So any worker can check it with nothing stored,
and withdrawing a token ends its sessions.
"""

import hmac
import logging
import secrets
import time
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response

from .callers import Caller, caller_with
from .pages import Refused, page, redirect

logger = logging.getLogger("uvicorn.error")  # The server's own log. Those under `tierroute` are silent until set up.

_COOKIE = "desk_session"
_SESSION_SECONDS = 12 * 3600
_MAX_FORM_BYTES = 200_000


@dataclass(frozen=True)
class Session:
    """A browser. Before it signs in it has a random cookie, so that the sign-in form can have a CSRF token too."""

    cookie: str
    caller: Caller | None = None

    @property
    def csrf(self) -> str:
        return _signature(self.cookie, "csrf")


def _signature(key: str, text: str) -> str:
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


def _same(one: str, other: str) -> bool:
    return secrets.compare_digest(one.encode(), other.encode())


def session_of(request: Request) -> Session:
    cookie = request.cookies.get(_COOKIE) or secrets.token_hex()
    claim, _, signature = cookie.rpartition(".")
    callers = request.app.state.callers.items()
    signers = (each for token, each in callers if token and _same(_signature(token, claim), signature))
    caller = next(signers, None)
    is_valid = caller and time.time() < int(claim.partition(".")[0])
    request.state.session = session = Session(cookie, caller if is_valid else None)
    return session


AnySession = Annotated[Session, Depends(session_of)]


def signed_in(session: AnySession) -> Caller:
    if session.caller is None:
        raise Refused(401, "You are signed out. Please sign in again.")
    return session.caller


async def checked_form(request: Request, session: AnySession) -> dict[str, str]:
    """The fields of a form that came from one of our own pages. Every route that changes anything depends on this."""
    forged = Refused(403, "That did not come from a current page of this site. Nothing was done; please reload.")
    if (origin := request.headers.get("Origin")) != (own := f"{request.url.scheme}://{request.url.netloc}"):
        advice = "If that is this site, have the proxy pass on Host, with its port, and X-Forwarded-Proto"
        logger.warning("refused a form for %.200r that came from %.200r. %s", own, origin, advice)
        raise forged
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_FORM_BYTES:
            raise Refused(413, "That is too long. Please shorten it.")
    try:
        form = dict(parse_qsl(body.decode(), errors="strict", max_num_fields=10))
    except ValueError:
        raise Refused(400, "That form could not be read.") from None
    if not _same(form.get("csrf", ""), session.csrf):
        raise forged
    return form


SignedIn = Annotated[Caller, Depends(signed_in)]
Form = Annotated[dict[str, str], Depends(checked_form)]
routes = APIRouter()


@routes.get("/")
async def home(caller: SignedIn) -> Response:
    return redirect("/inbox" if caller.may_decide else "/chats")


@routes.get("/sign-in")
async def show_sign_in(request: Request, session: AnySession) -> Response:
    if session.caller:
        return redirect("/")
    return _with_cookie(request, page(request, "sign_in.html", is_wrong=False), session.cookie)


@routes.post("/sign-in")
async def sign_in(request: Request, form: Form) -> Response:
    token = form.get("token", "").strip()
    if not (token and caller_with(request, token)):
        return page(request, "sign_in.html", status=401, is_wrong=True)
    claim = f"{int(time.time()) + _SESSION_SECONDS}.{secrets.token_hex(16)}"
    return _with_cookie(request, redirect("/"), f"{claim}.{_signature(token, claim)}")


@routes.post("/sign-out", dependencies=[Depends(checked_form)])
async def sign_out(request: Request) -> Response:
    return _with_cookie(request, redirect("/sign-in"), secrets.token_hex())


def _with_cookie(request: Request, response: Response, value: str) -> Response:
    response.set_cookie(_COOKIE, value, httponly=True, samesite="lax", secure=request.url.scheme == "https")
    return response
