"""Runs the probe's small workflows under one cap, and keeps what went over the wire for its checks to read."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import reduce
from typing import Any

from tierroute.router.backend.protocol import Backend, Body, OnText, Response
from tierroute.router.backend.sdk import SdkBackend
from tierroute.router.router import Router
from tierroute.router.run.journal import fold
from tierroute.router.store.memory.store import MemoryStore
from tierroute.router.threads import wait_for
from tierroute.schemas.events import Event
from tierroute.schemas.journal import BatchCollected, CallAnswered, CallReserved
from tierroute.schemas.limits import Permissions, Quota
from tierroute.schemas.money import MONEY, exact_arithmetic
from tierroute.schemas.results import Failure, Result
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.state.run_state import RunState


class Skip(Exception):
    """A check can say nothing either way."""


@dataclass(frozen=True)
class Exchange:
    """One request that got a response. `answered` is `None` if the router could not read or price it."""

    request: dict[str, Any]
    message: Any
    reserved: CallReserved
    answered: CallAnswered | None


@dataclass(frozen=True)
class ProbeRun:
    """One of the probe's runs, with what went over the wire for it."""

    result: Result[Any]
    events: list[Event]
    exchanges: list[Exchange]


class _Tap(Backend):
    """Keeps each exchange, as the journal has neither the requests nor the responses' own `model` and `usage`."""

    def __init__(self, wrapped: Backend) -> None:
        self.wrapped = wrapped
        self.sent: list[Body] = []
        self.received: dict[int, Response] = {}

    async def open(self) -> None:
        await self.wrapped.open()

    async def send(self, request: Body, *, on_text: OnText | None = None, region: str | None = None) -> Response:
        number = len(self.sent)
        self.sent.append(request)
        self.received[number] = await self.wrapped.send(request, on_text=on_text, region=region)
        return self.received[number]

    async def count_tokens(self, prompt: Body, *, region: str | None = None) -> int | None:
        return await self.wrapped.count_tokens(prompt, region=region)


class ProbeSession:
    """All runs of one probe, under one cap."""

    def __init__(self, client: Any, max_usd: float) -> None:
        self.client = client
        self.exchanges: list[Exchange] = []
        self.cost_usd = Decimal(0)
        self.simulated = False
        self.reached_cap = False
        self._tap = _Tap(SdkBackend(client))
        self._store = MemoryStore()
        self._cap = Quota("probe", usd=max_usd, per="total")
        self._is_cut_off = False
        self._shared: dict[Callable[[ProbeSession], ProbeRun], ProbeRun] = {}

    def run(self, step: BaseStep, message: str, *, stream: bool = False) -> ProbeRun:
        """Raises `Skip` if the cap has no room for it, or the server has proved to be out of reach."""
        self.require_in_reach()
        router: Router[Any] = Router(step, client=self._tap, store=self._store, quotas=[self._cap], retries=2)
        first = len(self._tap.sent)
        told: list[Any] = list(router.stream(message)) if stream else [router.run(message)]
        *events, result = told
        run = ProbeRun(result, events, self._exchanges_of(result.run_id, first))
        self._account_for(run)
        return run

    def map(self, step: BaseStep, messages: list[str], poll_seconds: float) -> tuple[list[Result[Any]], list[str]]:
        """Through the Message Batches API: the results, and the ids of the message batches that they came in."""
        self.require_in_reach()
        router: Router[Any] = Router(step, client=self.client, store=self._store, quotas=[self._cap], retries=2)
        results = list(router.map(messages, batch_api=True, poll_seconds=poll_seconds))
        self.cost_usd = reduce(MONEY.add, (result.cost_usd for result in results), self.cost_usd)
        for result in results:
            self.note_ending(result)
        entries = (entry for result in results for entry in self._store.read(result.run_id))
        return results, list({each.batch_id for each in entries if isinstance(each, BatchCollected) and each.batch_id})

    def run_hosted(
        self, step: BaseStep, message: str, rules: Permissions | None, client: Any = None
    ) -> tuple[Result[Any], RunState]:
        """Its requests pass through no backend. The caller deletes its session, and then calls `note_ending`."""
        self.require_in_reach()
        options: dict[str, Any] = {"store": self._store, "quotas": [self._cap], "retries": 2, "permissions": rules}
        result: Result[Any] = Router(step, client=client or self.client, **options).run(message)
        self.cost_usd = MONEY.add(self.cost_usd, result.cost_usd)
        return result, fold(self._store.read(result.run_id))

    def require_in_reach(self) -> None:
        if self._is_cut_off:
            raise Skip("not tried, as the server is out of reach or refuses the key")

    def once(self, scenario: Callable[["ProbeSession"], ProbeRun]) -> ProbeRun:
        """For a run that several checks read, so that it is paid for once."""
        if scenario not in self._shared:
            self._shared[scenario] = scenario(self)
        return self._shared[scenario]

    def count_tokens(self, request: dict[str, Any]) -> int | None:
        prompt = {name: value for name, value in request.items() if name not in ("max_tokens", "container")}
        return wait_for(self._tap.count_tokens(prompt))

    def _exchanges_of(self, run_id: str, first: int) -> list[Exchange]:
        reservations: list[CallReserved] = []
        answers: dict[int, CallAnswered] = {}
        for entry in self._store.read(run_id):
            if isinstance(entry, CallReserved):
                reservations.append(entry)
            elif isinstance(entry, CallAnswered):
                answers[first + len(reservations) - 1] = entry
        return [
            Exchange(self._tap.sent[number], self._tap.received[number].message, reserved, answers.get(number))
            for number, reserved in enumerate(reservations, start=first)
            if number in self._tap.received
        ]

    @exact_arithmetic
    def _account_for(self, run: ProbeRun) -> None:
        self.exchanges += run.exchanges
        self.cost_usd += run.result.cost_usd
        self.note_ending(run.result)

    def note_ending(self, result: Result[Any]) -> None:
        self.simulated |= result.simulated
        if isinstance(result, Failure):
            self._is_cut_off = result.cause in ("key_refused", "unreachable")
            if result.subtype == "error_quota":
                self.reached_cap = True
                raise Skip(f"the cap has no room: {result.reason}")
