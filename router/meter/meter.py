"""The one way to make a paid call: bound it, reserve its worst case, send it, settle it, retry, and fall back."""

import asyncio
import math
from collections.abc import Awaitable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.protocol import RouterBackend
from tierroute.router.meter.calls import ModelCall, Sendable
from tierroute.router.meter.fallback import Chain, Unanswered
from tierroute.router.meter.ledger import PAYING, Ledger
from tierroute.router.meter.replies import read_reply
from tierroute.router.meter.reservations import Reservation, require_within, reserve, settle
from tierroute.router.meter.retries.backoff import given_up, with_retries
from tierroute.router.meter.retries.throttle import Throttles
from tierroute.schemas.journal import CallAnswered, CallFailed
from tierroute.schemas.models import ModelTable
from tierroute.steps.costs.ceiling import OutputTokenRange, WorstCase, with_margin
from tierroute.steps.costs.pricing import served_by
from tierroute.steps.outcomes import StepFailed

__all__ = ["Meter", "ModelCall"]


@dataclass(frozen=True)
class Meter:
    """The meter of one backend. Any number of its calls can be open at once, under one ledger or several."""

    backend: RouterBackend
    table: ModelTable
    throttles: Throttles
    retries: int
    region: str | None = None

    async def call(self, call: ModelCall, ledger: Ledger) -> CallAnswered:
        """Raises `StepFailed` if a limit or the API stands in the way, and `Halt` at the ledger's cap."""
        if (seconds := ledger.seconds_left) <= 0:
            raise ledger.first_to_expire().out_of_time()
        chain = self._chain(call, ledger) if call.fallbacks and self.backend.allows_fallback else None
        try:
            async with asyncio.timeout(seconds) if seconds < math.inf else nullcontext():  # That needs no event loop.
                reservation, reply = await (chain.answer() if chain else self._with_retries(call, ledger))
        except TimeoutError:
            too_late = ledger.first_to_expire().out_of_time()
            raise chain.out_of_time(too_late) if chain else too_late from None
        except ApiFailure as failure:
            raise given_up(failure, ledger.seconds_left) from None
        # What server tools add cannot be reserved.
        require_within(reservation.entry, reply, ledger, may_pass=call.conversation.has_server_tools)
        return reply

    async def count_tokens(self, conversation: Sendable) -> int | None:
        """An input bound from the API's own count, where it can give one. It is free."""
        length = len(conversation.messages)
        if length not in conversation.counted:
            try:
                tokens = await self.backend.count_tokens(conversation.prompt(), region=self.region)
            except ApiFailure as failure:
                if failure.retryable or failure.cause == "key_refused":
                    raise
                tokens, conversation.why_uncounted = None, str(failure)  # A gateway may serve messages all the same.
            conversation.counted = {length: with_margin(tokens) if tokens else None}
        return conversation.counted[length]

    def _with_retries(self, call: ModelCall, ledger: Ledger) -> Awaitable[tuple[Reservation, CallAnswered]]:
        attempt = partial(self._attempt, ledger, call)
        return with_retries(attempt, self.throttles.of(call.model.id), self.retries, lambda: ledger.seconds_left)

    def _chain(self, call: ModelCall, ledger: Ledger) -> Chain[tuple[Reservation, CallAnswered]]:
        attempt = partial(self._attempt, ledger)
        return Chain(call, ledger, attempt, throttles=self.throttles, backend=self.backend, retries=self.retries)

    async def _attempt(
        self, ledger: Ledger, call: ModelCall, patience: float | None = None
    ) -> tuple[Reservation, CallAnswered]:
        """It is settled whatever happens: an attempt with no outcome would be on no receipt."""
        reservation = await self._reserve(call, within_model_limit(call), ledger)
        outcome: CallAnswered | CallFailed | None = None
        may_be_sent = False
        try:
            await ledger.commit()
            may_be_sent = True
            sending = self._send(ledger, call, reservation.entry.max_tokens)
            outcome = reply = await (sending if patience is None else _within(patience, sending))
            reply.fallback_model = call.in_place_of and call.model_id
        except ApiFailure as failure:
            outcome = CallFailed(reason=str(failure), unconfirmed=failure.maybe_billed, simulated=failure.simulated)
            outcome.window_is_full = failure.window_is_full and not call.in_place_of
            raise
        finally:
            outcome = outcome or CallFailed(reason="given up before the reply came", unconfirmed=may_be_sent)
            await settle(ledger, reservation, outcome)
        return reservation, reply

    async def _send(self, ledger: Ledger, call: ModelCall, max_tokens: int) -> CallAnswered:
        request = call.conversation.request(max_tokens, cache_tail=call.cache_tail)
        on_text = call.listen() if call.listen else None
        token = PAYING.set(paying := [ledger])
        try:
            response = await self.backend.send(request, on_text=on_text, region=self.region)
        finally:
            paying.clear()
            with suppress(ValueError):  # The garbage collector closes an abandoned call in a context of its own.
                PAYING.reset(token)
        return read_reply(response, call.model, self.table)

    async def _reserve(self, call: ModelCall, output: OutputTokenRange, ledger: Ledger) -> Reservation:
        """Use the free bound from bytes where it holds and fits, and ask the API to count where it does not."""
        if call.conversation.unmeasured_media.blocks:
            return await self._reserve_for_media(call, output, ledger)
        bound = call.conversation.input_bound
        at_first = OutputTokenRange(output.wanted, output.wanted) if call.counts_before_lowering else output
        try:
            return await self._reserve_for(bound, call, at_first, ledger)
        except StepFailed:
            counted = min(await self.count_tokens(call.conversation) or bound, bound)
            if counted == bound and at_first == output:
                raise
        return await self._reserve_for(counted, call, output, ledger)

    async def _reserve_for_media(self, call: ModelCall, output: OutputTokenRange, ledger: Ledger) -> Reservation:
        conversation, window = call.conversation, call.model.context_window
        if counted := await self.count_tokens(conversation):
            return await self._reserve_for(counted, call, output, ledger)
        is_unbounded = conversation.unmeasured_media.is_unbounded
        bound = window if is_unbounded else min(conversation.input_bound, window)
        try:
            return await self._reserve_for(bound, call, output, ledger)
        except StepFailed as failure:
            how = "only the window bounds a PDF" if is_unbounded else "each is taken at its largest"
            why = f": {conversation.why_uncounted}" if conversation.why_uncounted else ""
            what = "its images or documents"
            if hidden := conversation.unmeasured_media.hidden:
                how, what = f"only the window bounds {hidden}", "the prompt"
            failure.reason += f" ({how}, as {what} could not be counted{why})"
            raise

    async def _reserve_for(
        self, input_tokens: int, call: ModelCall, output: OutputTokenRange, ledger: Ledger
    ) -> Reservation:
        of_model = partial(
            WorstCase.of,
            input_tokens=input_tokens,
            regional_multiplier=self.backend.regional_multiplier(call.model_id),
            caches_for_an_hour=call.conversation.caches_for_an_hour,
        )
        worst = of_model(call.model)
        if call.last_answerer:  # A gateway that has answered with a dearer model may do so again.
            again = of_model(served_by(call.last_answerer, call.model, self.table))
            worst = max(worst, again, key=lambda each: each.usd(output.wanted))
        return await self._set_aside(ledger, call, worst, output)

    def _set_aside(
        self, ledger: Ledger, call: ModelCall, worst: WorstCase, output: OutputTokenRange
    ) -> Awaitable[Reservation]:
        return reserve(ledger, call.model_id, worst, output, in_place_of=call.in_place_of)


async def _within(seconds: float, sending: Awaitable[CallAnswered]) -> CallAnswered:
    try:
        async with asyncio.timeout(seconds):
            return await sending
    except TimeoutError:
        raise Unanswered(seconds) from None


def within_model_limit(call: ModelCall) -> OutputTokenRange:
    limit = call.model.max_output_tokens
    if call.output.least > limit:
        needed = f"this call needs room for {call.output.least:,}"
        raise StepFailed("error_truncated", f"{call.model_id} gives {limit:,} tokens at most, and {needed}")
    return OutputTokenRange(min(call.output.wanted, limit), call.output.least)
