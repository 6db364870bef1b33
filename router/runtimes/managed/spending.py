"""Pays for a session from the run's budgets and quotas.

Every tool call waits for us, so the session stops after each model request. Before it is let go on, the next request
is reserved as any other, and the session's own cap is moved to just that far. When it has stopped again, the ledger is
charged what the session has cost so far, less what it was charged before. So a crash counts nothing twice.
"""

import math
from contextlib import suppress
from decimal import Decimal

from tierroute.router.backend.protocol import Body
from tierroute.router.meter.ledger import Ledger
from tierroute.router.meter.reservations import Reservation, cost_of, require_within, reserve, settle
from tierroute.router.runtimes.host import Host
from tierroute.router.runtimes.managed.history import History
from tierroute.schemas.journal import CallAnswered, CallFailed, CallReserved
from tierroute.schemas.models import SESSION_HOUR_USD, WEB_SEARCH_USD
from tierroute.schemas.money import MONEY, exact_arithmetic
from tierroute.schemas.results import Usage
from tierroute.schemas.spec import exact
from tierroute.steps.costs.ceiling import HIDDEN_TOKENS, WorstCase
from tierroute.steps.costs.pricing import bill
from tierroute.steps.kinds.managed_agent import EXPECTED_OUTPUT
from tierroute.steps.outcomes import Halt, StepFailed
from tierroute.steps.state.records import ModelRequest

_ZERO, _CENT, _BILLIONTH = Decimal(0), Decimal("0.01"), Decimal("1e-9")
_INPUTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class Spending:
    """What one visit has set aside for its session, and has been charged for it."""

    def __init__(self, host: Host, model_id: str, history: History) -> None:
        self._host, self._scope, self._history = host, host.scope, history
        self._model_id, self._model = model_id, host.scope.model(model_id)
        self._open: tuple[Ledger, Reservation] | None = None
        self.is_running = False
        """Whether the session may have been let go on, so that the open reservation may be used."""

    @property
    def is_reserved(self) -> bool:
        return self._open is not None

    @property
    def next_input(self) -> int:
        """The tokens that the next request will have, but for those that it is yet to be sent."""
        usages = (request["model_usage"] for request in reversed(self._history.requests))
        sizes = (sum(used.get(name) or 0 for name in (*_INPUTS, "output_tokens")) for used in usages)
        return HIDDEN_TOKENS + next(filter(None, sizes), 0)  # One that was turned away has no size.

    async def reserve(self, input_tokens: int) -> None:
        """For the next request, unless that has been done. Raises `StepFailed` if there is no room for it."""
        if self._open:
            return
        ledger, worst = self._next_ledger(), WorstCase.of(self._model, min(input_tokens, self._model.context_window))
        self._open = ledger, await reserve(ledger, self._model_id, worst, EXPECTED_OUTPUT)
        await ledger.commit()
        await self._scope.backend.admit_hosted_call()

    @property
    @exact_arithmetic
    def cap_cents(self) -> int:
        """The session's budget: what it has cost, and what is reserved. It must be above the service's own count."""
        assert self._open is not None
        listed = self._listed_usd()
        return math.ceil(max(self._total()[1] + self._open[1].entry.usd, listed + _CENT if listed else _ZERO) / _CENT)

    async def settle(self, *, simulated: bool) -> None:
        """For a session that has stopped: charge what has not been charged yet."""
        outcome = self._due(simulated=simulated)
        if not (self._open or outcome.usd or outcome.usage.total_tokens):
            return
        ledger, reservation = self._open or await self._after_the_fact(outcome.usd)
        self._open, self.is_running = None, False
        try:
            if outcome.usd > reservation.entry.usd:
                outcome.overshoot_usd = await _overshoot(ledger, outcome.usd)
        finally:
            await settle(ledger, reservation, outcome)

    def require_within_budgets(self) -> None:
        """A request may pass its reservation, but not a budget. The run goes on once its budgets cover what it cost."""
        last = next((each for each in reversed(self._attempts) if isinstance(each.outcome, CallAnswered)), None)
        if last and isinstance(reply := last.outcome, CallAnswered):
            require_within(last.reserved, reply, self._next_ledger(), may_pass=True)

    async def give_up(self, *, simulated: bool) -> None:
        """For a visit that stops with a reservation open. A resume makes up the difference from the real cost."""
        if opened := self._open:
            reason = "given up while its session was at work" if self.is_running else "no request was made"
            self._open = None
            await settle(*opened, CallFailed(reason=reason, unconfirmed=self.is_running, simulated=simulated))

    async def _after_the_fact(self, usd: Decimal) -> tuple[Ledger, Reservation]:
        """After a restart, the session may have spent what is no longer reserved. That counts, room or no room."""
        ledger, grant = self._next_ledger(), None
        with suppress(StepFailed, Halt):
            grant = await ledger.quotas.reserve(_ZERO, usd) if ledger.quotas else None
        ledger.open(entry := CallReserved(turn=0, model=self._model_id, input_tokens=0, max_tokens=0, usd=_ZERO))
        return ledger, Reservation(entry, grant)

    @property
    def _attempts(self) -> list[ModelRequest]:
        return list(self._scope.state.visit.side_calls.values())

    def _next_ledger(self) -> Ledger:
        return self._host.ledger(f"session {len(self._attempts)}")

    @exact_arithmetic
    def _due(self, *, simulated: bool) -> CallAnswered:
        usage, usd = self._total()
        runtime_usd, counts = self._runtime_usd(), vars(usage).copy()
        for attempt in self._attempts:
            usd -= cost_of(attempt.reserved, attempt.outcome) if attempt.outcome else _ZERO
            if isinstance(reply := attempt.outcome, CallAnswered):
                runtime_usd -= reply.runtime_usd
                counts = {name: max(count - getattr(reply.usage, name), 0) for name, count in counts.items()}
        return CallAnswered(
            turn=0,
            content=[],
            stop_reason=self._history.stop_reason or "terminated",
            stop_details=self._history.status.get("stop_details"),
            container=None,
            usage=Usage(**counts),
            usd=max(usd, _ZERO),
            runtime_usd=max(runtime_usd, _ZERO),
            simulated=simulated,
        )

    @exact_arithmetic
    def _total(self) -> tuple[Usage, Decimal]:
        """The service's own figure is rounded to a cent, so it counts only where it shows that ours is too low."""
        searches = (self._history.usage.get("server_tool_use") or {}).get("web_search_requests") or 0
        usage, usd = Usage(web_search_requests=searches), searches * WEB_SEARCH_USD + self._runtime_usd()
        for request in self._history.requests:
            used, cost = self._priced(request["model_usage"])
            usage, usd = usage + used, usd + cost
        listed = self._listed_usd()
        return usage, listed if listed - usd >= _CENT else usd

    def _priced(self, reported: Body) -> tuple[Usage, Decimal]:
        if not any(reported.get(name) for name in _INPUTS):  # It was turned away.
            return Usage(), _ZERO
        is_regional = self._scope.meter.region is not None
        return bill({"usage": reported}, self._model, self._scope.workflow.table, regional=is_regional)

    def _listed_usd(self) -> Decimal:
        return int((self._history.usage.get("list_cost") or {}).get("amount", 0)) * _CENT

    def _runtime_usd(self) -> Decimal:
        seconds = exact(self._history.usage.get("active_seconds") or 0)
        return (seconds * SESSION_HOUR_USD / 3600).quantize(_BILLIONTH).normalize()


async def _overshoot(ledger: Ledger, usd: Decimal) -> Decimal:
    """How much of a cost that is yet to be settled lies past the tightest budget or quota."""
    in_quotas = await ledger.quotas.usd_left() if ledger.quotas else None
    rooms = [account.usd_left for account in ledger.accounts()] + ([] if in_quotas is None else [in_quotas])
    return max(MONEY.subtract(usd, max(min(rooms), _ZERO)), _ZERO)
