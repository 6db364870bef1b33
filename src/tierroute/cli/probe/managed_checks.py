"""What tierroute assumes of Managed Agents. Each session that these checks make is deleted again."""

import secrets
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from anthropic import APIRequest, Middleware

from tierroute.cli.probe.checks import Broken, Locker
from tierroute.cli.probe.session import ProbeSession, Skip
from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.protocol import Body
from tierroute.router.backend.sdk import SdkBackend
from tierroute.router.runtimes.managed import workspace
from tierroute.router.runtimes.managed.deletion import delete_session, sessions_of
from tierroute.router.runtimes.managed.endpoints import Endpoints
from tierroute.router.runtimes.managed.session import find_session
from tierroute.router.threads import wait_for
from tierroute.schemas.limits import Budget, Permissions
from tierroute.schemas.models import ModelTable
from tierroute.schemas.results import Failure, Result
from tierroute.steps.costs.ceiling import dollars
from tierroute.steps.kinds.managed_agent import ManagedAgent
from tierroute.steps.tools.tool import tool

OPEN_LOCKER = "Open locker 7 with the tool, and tell me the code inside."
TWO_COMMANDS = "Run the command `echo denied`. Whatever comes of it, then run `echo allowed`, and say what it printed."
_SMALL: dict[str, Any] = {"accepts": ["soft_cap", "retention"], "effort": "low", "budget": Budget(seconds=180, turns=4)}
_ONE_CENT = {"type": "limit", "max_list_cost": {"amount": "1", "currency": "USD"}}


@dataclass(frozen=True)
class _Seen:
    """One run, the events of its session, and why that could not be deleted, if it could not."""

    result: Result[Any]
    events: list[Body]
    left_behind: str | None

    def of(self, kind: str) -> list[Body]:
        return [event for event in self.events if event["type"] == kind]

    def output(self) -> Any:
        if isinstance(self.result, Failure):
            raise Broken(self.result.reason)
        return self.result.unwrap()


class _TightCap(Middleware):
    """Keeps a session's own cap at one cent until its first tool call is answered, so that it has to stop there."""

    def __init__(self) -> None:
        self._sends = 0

    async def handle_async(self, request: APIRequest, call_next: Any) -> Any:
        body = request.json if isinstance(request.json, dict) else {}
        self._sends += "events" in body
        if "budget" in body and self._sends < 2:
            request = request.copy(body=body | {"budget": _ONE_CENT} if "agent" in body else {"title": workspace.NAME})
        return await call_next(request)


class ManagedChecks:
    """Three paid sessions through a router, and a free one through the endpoints themselves."""

    def __init__(self, session: ProbeSession) -> None:
        self._session = session
        self._api = Endpoints(SdkBackend(session.client))
        self._code = f"K{secrets.token_hex(4).upper()}"
        self._seen: dict[str, _Seen] = {}

    @property
    def by_name(self) -> dict[str, Callable[[ProbeSession], str]]:
        checks = (self.listing, self.tools, self.confirmation, self.usage, self.budget, self.deletion)
        return {f"session_{check.__name__}": lambda _, check=check: check() for check in checks}  # type: ignore[misc]

    def listing(self) -> str:
        self._session.require_in_reach()
        return wait_for(self._listing())

    async def _listing(self) -> str:
        agent = await workspace.shared_agent(self._api, ModelTable().wire_id("haiku"))
        noted = {"key": self._code, "agent": agent, "since": time.time(), "until": time.time(), "is_sent": True}
        options = {"environment_id": await workspace.default_environment(self._api), "budget": _ONE_CENT}
        made = await self._api.call(
            "sessions", "create", agent=agent, metadata={"tierroute_key": self._code}, **options
        )
        try:
            found = await find_session(self._api, noted)
        finally:
            await delete_session(self._api.backend, noted | {"id": made["id"], "simulated": False})
        if found is None:
            raise Broken("a new session was not listed at once, with its metadata")
        if found["status"] != "idle":
            raise Broken(f"a session with no message was {found['status']}")
        return "a new session was listed at once, with its metadata, and was idle"

    def tools(self) -> str:
        seen = self._locker("haiku")
        if seen.output().code != self._code:
            raise Broken("the answer does not hold the tool's result")
        return "the session stopped for our tool, and its validated answer held the result"

    def confirmation(self) -> str:
        rules = Permissions(allow=["bash(command=echo allowed)"], mode="dontAsk")
        seen = self._run("commands", ManagedAgent("commands", model="haiku", builtins=["bash"], **_SMALL), rules=rules)
        seen.output()
        verdicts = {each["tool_use_id"]: each["result"] for each in seen.of("user.tool_confirmation")}
        if {*verdicts.values()} != {"allow", "deny"}:
            raise Skip("the model did not ask for both commands")
        for result in seen.of("agent.tool_result"):
            if bool(result.get("is_error")) != (verdicts.get(result["tool_use_id"]) != "allow"):
                raise Broken("the result of a command did not follow its confirmation")
        return "each command waited for us, and only the one that was allowed ran"

    def usage(self) -> str:
        (seen := self._locker("haiku")).output()
        stops = [index for index, event in enumerate(seen.events) if event["type"] == "session.status_idle"]
        if not all(any(e["type"] == "session.usage" for e in seen.events[max(i - 3, 0) : i]) for i in stops[:-1]):
            raise Broken("the session went idle with no usage event before it")
        told, used = seen.of("session.usage")[-1]["usage"], seen.result.usage
        if (told.get("output_tokens"), told.get("input_tokens")) != (used.output_tokens, used.input_tokens):
            raise Broken("the tokens of its requests do not add up to the session's")
        if not told.get("active_seconds") or not told.get("list_cost"):
            raise Broken("the usage event lacks active_seconds or list_cost")
        listed = Decimal(told["list_cost"]["amount"]) / 100
        if abs(listed - seen.result.cost_usd) > Decimal("0.01"):
            raise Broken(f"the service counts {dollars(listed)}, and the receipt {dollars(seen.result.cost_usd)}")
        return "its requests add up to the session's usage, which came before each stop"

    def budget(self) -> str:
        (seen := self._locker("sonnet", is_capped=True)).output()
        if int(seen.of("session.usage")[0]["usage"]["list_cost"]["amount"]) < 2:
            raise Skip("its first request did not pass the cap of one cent")
        reasons = [event["stop_reason"]["type"] for event in seen.of("session.status_idle")]
        if "budget_reached" not in reasons:
            raise Broken("a session that had passed its cap made another request")
        return "a session stopped at its cap after one request, and went on when that was raised"

    def deletion(self) -> str:
        if not (made := [seen for seen in self._seen.values() if seen.events or seen.left_behind]):
            raise Skip("no session could be made")
        if problem := next(filter(None, (seen.left_behind for seen in made)), None):
            raise Broken(problem)
        return f"{len(made)} sessions were deleted, and were no longer listed"

    def _locker(self, model: str, *, is_capped: bool = False) -> _Seen:
        @tool(writes=False)
        def open_locker(number: int) -> dict[str, str]:
            """Open one locker, and read the code inside."""
            return {"code": self._code}

        # New, so that no cache has it, and long enough to cost over a cent and a half.
        padding = f"Probe {secrets.token_hex(4)}. " + "The lockers are blue. " * (1000 if is_capped else 0)
        step = ManagedAgent("locker", model=model, prompt=padding, tools=[open_locker], output=Locker, **_SMALL)
        return self._run(model, step, client=self._session.client.with_middleware(_TightCap()) if is_capped else None)

    def _run(self, name: str, step: ManagedAgent, *, rules: Permissions | None = None, client: Any = None) -> _Seen:
        """Once for each name, however many checks read it."""
        if name not in self._seen:
            result, state = self._session.run_hosted(step, OPEN_LOCKER if step.tools else TWO_COMMANDS, rules, client)
            noted = next((noted for _, noted in sessions_of(state)), None)
            self._seen[name] = _Seen(result, *(wait_for(self._read_and_delete(noted)) if noted else ([], None)))
            self._session.note_ending(result)
        return self._seen[name]

    async def _read_and_delete(self, noted: Body) -> tuple[list[Body], str | None]:
        events: list[Body] = []
        try:
            try:
                if "id" in noted:
                    async with aclosing(self._api.each("sessions.events", noted["id"], limit=1000)) as listed:
                        events = [event async for event in listed]
            finally:
                await delete_session(self._api.backend, noted)
            is_left = await find_session(self._api, noted)
        except ApiFailure as failure:
            return events, f"the session {noted.get('id', '')} could not be read and deleted: {failure}"
        return events, f"the session {noted.get('id', '')} is still listed after it was deleted" if is_left else None
