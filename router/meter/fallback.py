"""Takes a call down its chain of models: which is asked next, for how long, and what is said when all have failed."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.protocol import RouterBackend
from tierroute.router.meter.calls import ModelCall
from tierroute.router.meter.ledger import Ledger
from tierroute.router.meter.retries.backoff import given_up, with_retries
from tierroute.router.meter.retries.breaker import Admission, Breaker
from tierroute.router.meter.retries.throttle import Throttles
from tierroute.schemas.fallback import FallbackModel
from tierroute.steps.outcomes import Halt, StepFailed, WindowFull

T = TypeVar("T")

RETRIES_BEFORE_NEXT = 1
"""One stray 529 should not cost a conversation its model and its cache."""
SECONDS_TO_RETRY_IN = 2.0
LEAST_SECONDS_FOR_A_REPLY = 30.0
"""While another model is left, a reply gets half the time that remains. Under this, slow cannot be told from hung."""


class Unanswered(ApiFailure):
    """A request that was given up, to leave time for another model."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"no reply came in {seconds:.0f} seconds", retryable=True, maybe_billed=True)


def is_outage(failure: ApiFailure) -> bool:
    """Whether the fault is the model's, and not the request's or the account's. A 5xx is, even if told not to retry."""
    status = failure.status or 0
    is_server_fault = status >= 500 and status != 501 and not failure.window_is_full
    return failure.retryable or is_server_fault or failure.cause == "model_not_found"


class Chain(Generic[T]):
    """One call that has fallbacks. `attempt` makes one request, and waits at most so many seconds for its reply."""

    def __init__(
        self,
        call: ModelCall,
        ledger: Ledger,
        attempt: Callable[[ModelCall, float | None], Awaitable[T]],
        *,
        throttles: Throttles,
        backend: RouterBackend,
        retries: int,
    ) -> None:
        self._call, self._ledger, self._attempt = call, ledger, attempt
        self._throttles, self._backend, self._retries = throttles, backend, retries
        self._own = FallbackModel(call.model_id, call.model)
        self._outages: dict[str, ApiFailure] = {}
        self._ends: dict[str, StepFailed | Halt] = {}
        """How each model's turn ended, in the order in which they were asked."""
        self._interrupted: tuple[str, Breaker] | None = None

    async def answer(self) -> T:
        """Raises `StepFailed` or `Halt`, as a call to one model does."""
        waiting = sorted([self._own, *self._call.fallbacks], key=lambda each: each.id != self._call.cached_by)
        hurried: list[FallbackModel] = []
        while waiting:
            model, admission = self._next_of(waiting)
            try:
                return await self._ask(model, admission, is_last=not waiting)
            except ApiFailure as failure:
                if not self._backend.allows_fallback:  # No longer: its reader has had a part of this reply.
                    raise
                if self._ends_chain(model, failure):
                    # A warm cache or an open breaker put a fallback first, and the request may be wrong only for that.
                    waiting, hurried = [self._own] if self._own in waiting else [], []
                    continue
                hurried += [model] * (bool(waiting) and failure.retryable)
                is_passed_over = not is_outage(failure)
            except (StepFailed, Halt) as limit:
                if model is self._own and not self._outages:  # A budget is a limit, not a reason to change models.
                    raise
                self._ends[model.id], is_passed_over = limit, True
            if is_passed_over and not waiting:  # The chain was shorter than it looked, so its end gets the retries.
                waiting, hurried = hurried[-1:], []
        raise self._failure()

    def out_of_time(self, failure: StepFailed) -> StepFailed:
        """The breaker hears of it, or under a short deadline a hung model would fail every run."""
        if self._interrupted:
            model_id, breaker = self._interrupted
            self._ends[model_id] = StepFailed("error_timeout", "no reply came in time")
            breaker.failed()
        failure.reason += f"; {self._report()}" if self._ends else ""
        return failure

    def _next_of(self, waiting: list[FallbackModel]) -> tuple[FallbackModel, Admission]:
        """Takes the first that its breaker admits. If none does, the first is asked all the same."""
        for index, model in enumerate(waiting):
            if (admission := self._breaker(model).admit()) != "open":
                return waiting.pop(index), admission
        return waiting.pop(0), "open"

    async def _ask(self, model: FallbackModel, admission: Admission, *, is_last: bool) -> T:
        breaker, retries, retry_until = self._breaker(model), self._retries, math.inf
        if not is_last:
            retries = min(retries, RETRIES_BEFORE_NEXT) if admission == "closed" else 0
            retry_until = time.monotonic() + SECONDS_TO_RETRY_IN
        try:
            call = self._call if model is self._own else self._call.to(model)
            return await with_retries(
                partial(self._attempt_once, call, breaker, is_last=is_last),
                self._throttles.of(model.model.id),
                retries,
                lambda: min(self._ledger.seconds_left, retry_until - time.monotonic()),
            )
        finally:
            if admission == "probe":
                breaker.end_probe()

    async def _attempt_once(self, call: ModelCall, breaker: Breaker, *, is_last: bool) -> T:
        left = self._ledger.seconds_left
        patience = max(left / 2, LEAST_SECONDS_FOR_A_REPLY)
        try:
            result = await self._attempt(call, None if is_last or patience >= left else patience)
        except ApiFailure as failure:
            if is_outage(failure):
                self._outages[call.model_id] = failure
                breaker.failed(is_conclusive=isinstance(failure, Unanswered) or failure.cause == "model_not_found")
            raise
        except asyncio.CancelledError:
            self._interrupted = call.model_id, breaker
            raise
        breaker.answered()
        return result

    def _ends_chain(self, model: FallbackModel, failure: ApiFailure) -> bool:
        """Notes the failure, and says whether no more fallbacks may be asked. Raises one that is the step's alone."""
        self._ends[model.id] = end = given_up(failure, self._ledger.seconds_left)
        if is_outage(failure):
            self._outages[model.id] = failure
            return False
        if model is self._own and (failure.window_is_full or len(self._ends) == 1):
            raise end from None
        return not failure.window_is_full  # A fallback's window may be smaller than the next one's.

    def _failure(self) -> StepFailed | Halt:
        """It is the step's own model that decides whether a limit was met, and whether a later try can succeed."""
        own = self._ends.get(self._own.id)
        if isinstance(own, Halt):
            return own
        if own and own.subtype != "error_api":
            own.reason = self._report()
            return own
        ends = [end for end in self._ends.values() if isinstance(end, StepFailed)]
        answers = [end for end in ends if end.subtype == "error_api"]
        causes = {end.cause for end in answers}
        is_own_refused = own is not None and not (own.retryable or self._own.id in self._outages)
        retryable = not is_own_refused and (own is None or any(end.retryable for end in ends))
        if "key_refused" in causes:
            return StepFailed("error_api", self._report(), cause="key_refused")
        cause = causes.pop() if len(causes) == 1 else own.cause if own and not retryable else None
        return StepFailed("error_api", self._report(), cause=cause, retryable=retryable)

    def _report(self) -> str:
        return "; ".join(f"{model_id}: {self._what_of(model_id, end)}" for model_id, end in self._ends.items())

    def _what_of(self, model_id: str, end: StepFailed | Halt) -> str:
        failure = end.failure if isinstance(end, Halt) else end
        if failure.subtype in ("error_api", "error_timeout") or isinstance(failure, WindowFull):
            return failure.reason
        outage = self._outages.get(model_id)
        return f"{outage}, and then {failure.reason}" if outage else f"passed over, as {failure.reason}"

    def _breaker(self, model: FallbackModel) -> Breaker:
        return self._throttles.breakers.of(self._backend.address, model.id)
