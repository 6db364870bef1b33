"""Puts the service together."""

import os
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from pydantic import TypeAdapter, ValidationError

from tierroute import Router
from tierroute.examples.warranty_desk.database import Database
from tierroute.examples.warranty_desk.stand_in import stand_in
from tierroute.testing import Simulator

from . import api, chat, inbox, pages, sessions
from .callers import Caller


def create_app(desk: Router[Any], callers: Mapping[str, Caller]) -> FastAPI:
    """`callers` is by token, which a program sends as a bearer token and a person signs in with."""
    app = FastAPI(title="Warranty desk", exception_handlers=dict.fromkeys(api.REFUSED, api.refusal))
    app.state.desk, app.state.callers, app.state.simulated = desk, callers, False
    app.include_router(api.routes)
    for routes in (sessions.routes, chat.routes, inbox.routes):
        app.include_router(routes, include_in_schema=False)
    app.add_exception_handler(pages.Refused, pages.refusal)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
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
    records = _records_beside(store := os.environ.get("DESK_STORE", "desk.db"))
    app = create_app(Router.from_file(workflow, client=client, store=store, make_deps=lambda: records), callers)
    app.state.simulated = not is_live  # So that the pages say so before there is a run to tell by.
    return app


def _records_beside(store: str) -> Database:
    """The desk's orders and claims, which every turn and every worker must see. Put your own records here."""
    if "://" in store or store == ":memory:":
        return Database()
    file = Path(f"{store}.records").expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch(0o600)  # Like the store, it holds what customers wrote.
    return Database(file)
