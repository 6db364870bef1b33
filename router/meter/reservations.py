"""Sets a call's worst case aside before it is sent, and holds the call to that afterwards."""

from decimal import Decimal
from typing import NamedTuple

from tierroute.router.meter.ledger import Ledger
from tierroute.router.meter.quotas import Grant
from tierroute.schemas.journal import CallAnswered, CallFailed, CallReserved
from tierroute.steps.costs.ceiling import OutputTokenRange, WorstCase, dollars, fit
from tierroute.steps.outcomes import StepFailed


class Reservation(NamedTuple):
    """One open call: in the ledger's budgets, and in its quotas if it has any."""

    entry: CallReserved
    grant: Grant | None


async def reserve(
    ledger: Ledger, model_id: str, worst: WorstCase, output: OutputTokenRange, *, in_place_of: str | None = None
) -> Reservation:
    """Raises `StepFailed` if what is spent leaves too little. If only open calls are in the way, it waits for them."""
    async with ledger.queue.turn:
        max_tokens, grant = await _max_tokens(ledger, worst, output), None
        if ledger.quotas:
            grant = await ledger.quotas.reserve(worst.usd(output.least), worst.usd(max_tokens))
            max_tokens = worst.output_within(grant.usd, max_tokens)
        ledger.open(entry := reservation_entry(model_id, worst, max_tokens, in_place_of))
    return Reservation(entry, grant)


def reservation_entry(model_id: str, worst: WorstCase, max_tokens: int, in_place_of: str | None) -> CallReserved:
    tokens, usd = worst.input_tokens, worst.usd(max_tokens)
    return CallReserved(
        turn=0, model=model_id, input_tokens=tokens, max_tokens=max_tokens, usd=usd, in_place_of=in_place_of
    )


async def settle(ledger: Ledger, reservation: Reservation, outcome: CallAnswered | CallFailed) -> None:
    """The ledger comes first: a crash must neither lose a paid reply nor charge for a request turned away."""
    entry, grant = reservation
    try:
        ledger.close(entry, outcome)
        await ledger.commit()
    finally:
        ledger.queue.call_closed()
        if grant:
            await ledger.quotas.settle(grant, cost_of(entry, outcome))


def require_within(reserved: CallReserved, reply: CallAnswered, ledger: Ledger, *, may_pass: bool) -> None:
    """The input bound is measured, not proven, so a call that passed its reservation stops all model calls.

    With `may_pass`, that takes passing a budget too.
    """
    tokens, allowed = reply.usage.total_tokens, reserved.input_tokens + reserved.max_tokens
    if reply.usd <= reserved.usd and tokens <= allowed:
        return
    accounts = ledger.accounts()
    if reply.usd > reserved.usd and not (may_pass and all(account.usd_left >= 0 for account in accounts)):
        reason = f"a call cost {dollars(reply.usd)}, more than the {dollars(reserved.usd)} reserved for it"
        reason += f"; {reply.model} answered in place of {reserved.model}" if reply.model else ""
        raise StepFailed("error_max_budget_usd", reason, bars_models=True)
    if tokens > allowed and any(account.tokens_left < 0 for account in accounts):
        reason = f"a call took {tokens:,} tokens, more than the {allowed:,} reserved for it"
        raise StepFailed("error_max_budget_tokens", reason, bars_models=True)


async def _max_tokens(ledger: Ledger, worst: WorstCase, output: OutputTokenRange) -> int:
    """Open calls never shrink it, so that a reply is not cut off merely because others were under way."""
    while True:
        accounts = ledger.accounts(worst)
        max_tokens = fit(worst, output, accounts)
        if all(account.fits_beside_open_calls(worst, max_tokens) for account in accounts):
            return max_tokens
        await ledger.queue.wait_for_a_call_to_close()


def cost_of(reserved: CallReserved, outcome: CallAnswered | CallFailed) -> Decimal:
    if isinstance(outcome, CallAnswered):
        return outcome.usd
    return reserved.usd if outcome.unconfirmed else Decimal(0)
