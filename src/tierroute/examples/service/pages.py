"""Renders the pages. Every value is escaped, and the browser is told to run nothing but our own files."""

from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # With no-referrer, a form's Origin would be "null".
    "Cache-Control": "no-store",
}
_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Refused(Exception):
    """A request from a browser that is turned down, with words for the person who made it."""

    def __init__(self, status: int, words: str) -> None:
        self.status, self.words = status, words


def page(request: Request, template: str, *, status: int = 200, simulated: bool = False, **values: Any) -> HTMLResponse:
    session = getattr(request.state, "session", None)
    values |= {"session": session, "path": request.url.path, "simulated": simulated or request.app.state.simulated}
    return HTMLResponse(_TEMPLATES.get_template(template).render(values), status, HEADERS)


def redirect(path: str) -> RedirectResponse:
    return RedirectResponse(path, 303, HEADERS)


async def refusal(request: Request, error: Exception) -> HTMLResponse | RedirectResponse:
    assert isinstance(error, Refused)
    if error.status == 401 and request.method == "GET":
        return redirect("/sign-in")
    return page(request, "refused.html", status=error.status, words=error.words)
