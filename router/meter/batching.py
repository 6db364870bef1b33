"""The meter in two halves, for a call that goes into a message batch: reserve it now, and settle it hours later."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import NoReturn, Protocol

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.message_batches import KEPT_SECONDS, Outcome
from tierroute.router.backend.protocol import ANYWHERE, Body
from tierroute.router.meter.calls import ModelCall
from tierroute.router.meter.fallback import is_outage
from tierroute.router.meter.ledger import Ledger
from tierroute.router.meter.meter import Meter, within_model_limit
from tierroute.router.meter.replies import read_reply
from tierroute.router.meter.reservations import Reservation, reservation_entry, settle
from tierroute.router.meter.retries.backoff import given_up
from tierroute.schemas.journal import BatchFault, BatchTicket, CallAnswered, CallFailed, CallReserved
from tierroute.schemas.models import Model, ModelTable
from tierroute.steps.costs.ceiling import OutputTokenRange, WorstCase, fit

_NOT_SENT = "withdrawn from its message batch before any model saw it"


class Wave(Protocol):
    """Where calls wait to be sent. It sends none until its run has been stored as stopped."""

    @property
    def nonce(self) -> str:
        """Names the batch that is being filled."""

    def require_open(self) -> None:
        """Raises `Halt` if nothing more may be sent."""

    def add(self, run_id: str, reserved: CallReserved, request: Body, region: str | None) -> bool:
        """Whether there was room for it."""


class Deferred(Exception):
    """The call has no reply yet. It is in this wave, or waits for room in a later one."""


@dataclass(frozen=True)
class BatchingMeter(Meter):
    """The meter of one call. It never waits for room, as what is in its way may be a batch that has yet to be sent."""

    _: KW_ONLY
    wave: Wave
    run_id: str
    next_call_id: Callable[[], str]
    """The same after a crash, so that what a quota had granted, and the ledger had yet to store, is found again."""
    tries: int = 1

    async def defer(
        self, call: ModelCall, ledger: Ledger, last_try: tuple[CallReserved, CallFailed] | None
    ) -> NoReturn:
        """Raises `Deferred`, or what `call` does."""
        call, tries = self._next_try(call, ledger, *last_try) if last_try else (call, 1)
        self.wave.require_open()
        ledger.first_to_expire().require_time()
        try:
            await replace(self, tries=tries)._join_wave(call, ledger)
        except ApiFailure as failure:
            raise given_up(failure, ledger.seconds_left) from None
        raise Deferred

    def _next_try(
        self, call: ModelCall, ledger: Ledger, reserved: CallReserved, failed: CallFailed
    ) -> tuple[ModelCall, int]:
        """Each wave is one try. What may have been billed is never sent again unasked."""
        assert reserved.batch is not None
        ids = [each.id for each in call.fallbacks]
        asked = ids.index(reserved.model) + 1 if reserved.model in ids else 0
        same = call.to(call.fallbacks[asked - 1]) if asked else call
        if failed.fault is None:
            return same, reserved.batch.tries
        failure = ApiFailure(failed.reason, maybe_billed=failed.unconfirmed, **vars(failed.fault))
        if not failure.maybe_billed:
            if failure.retryable and reserved.batch.tries <= self.retries:
                return same, reserved.batch.tries + 1
            if is_outage(failure) and call.fallbacks[asked:] and self.backend.allows_fallback:
                return call.to(call.fallbacks[asked]), 1
        raise given_up(failure, ledger.seconds_left)

    async def _join_wave(self, call: ModelCall, ledger: Ledger) -> None:
        reservation, has_joined = await self._reserve(call, within_model_limit(call), ledger), False
        try:
            await ledger.commit()
            # The next turn is a wave away, by when a marker on this one would have cost a write for no read.
            request = call.conversation.request(reservation.entry.max_tokens, cache_tail=False)
            has_joined = self.wave.add(self.run_id, reservation.entry, request, self.region)
        finally:
            if not has_joined:
                await settle(ledger, reservation, CallFailed(reason=_NOT_SENT, unconfirmed=False))

    async def _set_aside(
        self, ledger: Ledger, call: ModelCall, worst: WorstCase, output: OutputTokenRange
    ) -> Reservation:
        worst = worst.in_batch()
        async with ledger.queue.turn:
            accounts, grant = ledger.accounts(worst), None
            max_tokens = fit(worst, output, accounts)
            if not all(account.fits_beside_open_calls(worst, max_tokens) for account in accounts):
                raise Deferred
            if ledger.quotas:
                amounts = worst.usd(output.least), worst.usd(max_tokens)
                if not (grant := await ledger.quotas.reserve_for(KEPT_SECONDS, self.next_call_id(), *amounts)):
                    raise Deferred
                max_tokens = worst.output_within(grant.usd, max_tokens)
            entry = reservation_entry(call.model_id, worst, max_tokens, call.in_place_of)
            regional = self.region not in (None, ANYWHERE)
            entry.batch = BatchTicket(self.wave.nonce, grant.call_id if grant else None, self.tries, regional)
            ledger.open(entry)
        return Reservation(entry, grant)


def read_outcome(
    reserved: CallReserved, outcome: Outcome, model: Model, table: ModelTable
) -> CallAnswered | CallFailed:
    """A batch's result as the entry that closes its call."""
    if outcome is None:
        return CallFailed(reservation=reserved.position, reason=_NOT_SENT, unconfirmed=False)
    if not isinstance(outcome, ApiFailure):
        try:
            is_regional = outcome.regional or bool(reserved.batch and reserved.batch.regional)
            reply = read_reply(replace(outcome, regional=is_regional), model, table)
        except ApiFailure as failure:
            outcome = failure
        else:
            reply.reservation, reply.turn = reserved.position, reserved.turn
            reply.fallback_model = reserved.in_place_of and reserved.model
            return reply
    return CallFailed(
        reservation=reserved.position,
        reason=str(outcome),
        unconfirmed=outcome.maybe_billed,
        simulated=outcome.simulated,
        window_is_full=outcome.window_is_full and not reserved.in_place_of,
        fault=BatchFault(outcome.retryable, outcome.status, outcome.cause),
    )
