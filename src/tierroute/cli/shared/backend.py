"""Who answers a command's requests, and the guard that keeps simulated and live runs from mixing."""

from dataclasses import dataclass
from urllib.parse import urlsplit

import click

from tierroute.schemas.errors import InputError
from tierroute.schemas.journal import CallAnswered
from tierroute.steps.state.run_state import RunState

simulate_option = click.option(
    "--simulate",
    is_flag=True,
    help="No key, no cost: the workflow's stand_in answers, or else the simplest valid value.",
)
base_url_option = click.option("--base-url", metavar="URL", help="Call this server in place of the API.")


@dataclass(frozen=True)
class BackendFlags:
    """Who answers: a stand-in, another server, or the API."""

    simulate: bool
    base_url: str | None = None

    def __post_init__(self) -> None:
        if self.simulate and self.base_url:
            raise InputError("give --simulate or --base-url, not both")
        if self.base_url is not None and not _host(self.base_url):
            raise InputError(f"--base-url needs a URL such as http://127.0.0.1:8080, not {self.base_url!r}")

    @property
    def name(self) -> str:
        return _name(self.simulate, bool(self.base_url))

    @property
    def place(self) -> str:
        """Batches are stored under these words, so they must not change. A rehearsal here is not a gateway's batch."""
        return "local server" if self.base_url and self.is_on_this_machine else self.name

    @property
    def is_on_this_machine(self) -> bool:
        return self.simulate or _host(self.base_url or "") in ("127.0.0.1", "::1", "localhost")


def backend_for(state: RunState, asked: BackendFlags) -> BackendFlags:
    """A run goes on with whoever has answered it, so that no stand-in's decision is taken for Claude's."""
    run, launch = f"run {state.header.run_id!r}", state.header.launch
    if launch:
        if launch["base_url"] and not asked.base_url:
            raise InputError(f"{run} was started with --base-url, which is not stored; give it again")
        if asked.base_url and not launch["base_url"]:
            raise InputError(f"{run} was started without --base-url, and must go on without it")
    if is_simulated(state):
        if asked.base_url and not asked.is_on_this_machine:
            raise InputError(f"{run} is simulated, and cannot go on with a server on another machine")
        return BackendFlags(not asked.base_url, asked.base_url)
    if asked.simulate and (launch or any(isinstance(entry, CallAnswered) for entry in state.entries)):
        raise InputError(f"{run} is live, and cannot go on with --simulate")
    return asked


def require_same_backend(state: RunState, asked: BackendFlags, *, flag: str = "--run-id") -> None:
    """For `run`, which takes the flags as they are given, where `backend_for` fills them in."""
    has_base_url = state.header.launch.get("base_url", False)
    was = _name(is_simulated(state) and not has_base_url, has_base_url)
    if was != asked.name:
        how = "live, with neither --simulate nor --base-url" if was == "live" else f"with --{was}"
        run = f"run {state.header.run_id!r}"
        raise InputError(f"{run} was started {how}; run it that way again, or give another {flag}")
    backend_for(state, asked)  # One --base-url may have been a simulator's, and the next be Claude's.


def is_simulated(state: RunState) -> bool:
    return state.simulated or bool(state.header.launch.get("simulate"))


def _name(simulate: bool, has_base_url: bool) -> str:
    return "simulate" if simulate else "base-url" if has_base_url else "live"


def _host(url: str) -> str | None:
    try:
        parts = urlsplit(url)
        return parts.hostname if parts.scheme in ("http", "https") and parts.port != 0 else None
    except ValueError:
        return None
