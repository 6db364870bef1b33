"""One call of a wrapped client, from the app's request to what the app gets back."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import httpx2
from anthropic import APIRequest

from tierroute.router.backend.protocol import Body
from tierroute.router.meter.calls import ModelCall
from tierroute.router.meter.meter import Meter
from tierroute.router.wrap.backend import Attempt, Forward, NextHandler
from tierroute.router.wrap.books import recorded_request
from tierroute.router.wrap.bounds import other_models, output_range, remember, size_of, unbounded_part
from tierroute.router.wrap.driver import Driver
from tierroute.router.wrap.errors import CallRefusedError
from tierroute.router.wrap.ledger import CallLedger, Outcome, without_quotes
from tierroute.router.wrap.options import WrapSetup
from tierroute.router.wrap.request import AppRequest
from tierroute.schemas.errors import describe
from tierroute.schemas.fallback import FallbackModel
from tierroute.schemas.journal import CallAnswered, CallFailed, CallReserved
from tierroute.schemas.models import Model
from tierroute.schemas.results import StepError
from tierroute.steps.costs.ceiling import WorstCase
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.values.json_data import sendable

logger = logging.getLogger("tierroute")

_SDK_TIMEOUT_SECONDS = 600.0


class Call:
    """One run of the SDK's middleware. The SDK's own retry of it is another."""

    def __init__(self, setup: WrapSetup, request: APIRequest, forward: Forward, driver: Driver | None) -> None:
        self.setup, self.request = setup, request
        self._forward, self._driver = forward, driver
        self._ledger = CallLedger(setup, _timeout_of(request))

    async def run(self, work: Any) -> Any:
        """Books whatever comes of `work`, a coroutine function that gives the `Attempt` that the app is to get."""
        ledger, error, reply = self._ledger, None, None
        try:
            self._begin()
            attempt: Attempt = await work(self)
            error, reply = self._error_in(attempt), attempt.message
        except BaseException as raised:
            error = _error_for(raised)
            raise
        finally:
            await ledger.end(error, sendable(reply) if ledger.records else None)
        return attempt.deliver()

    async def ask(self, body: Body, *, request: APIRequest | None = None, reads_stream: bool = False) -> Attempt:
        """One model's answer, or that of its fallback. Raises `CallRefusedError` if nothing may be sent.

        Args:
            request: What the body goes in, if not the app's own request.
            reads_stream: Whether to read a stream to its end before the app gets it.
        """
        setup, ledger = self.setup, self._ledger
        backend = NextHandler(setup, request or self.request, self._forward, None if reads_stream else self._driver)
        backend.keeps_content, backend.has_ceiling = reads_stream or ledger.records, ledger.has_ceiling
        try:
            call = self._model_call(self._within_policy(body))
            backend.can_fall_back = bool(call.fallbacks)
            reply = await Meter(backend, setup.table, setup.throttles, retries=0).call(call, ledger)
        except CallRefusedError:
            raise
        except Exception as error:
            return await self._after_failure(error, backend, body)
        if ledger.has_ceiling and (message := backend.attempts[-1].message):
            remember(message, reply, setup.recent)
        return backend.attempts[-1]

    def may_ask_again(self) -> None:
        """Then each reply is settled at once, as what comes next may need what it had reserved."""
        self._ledger.ends_with_a_reply = False

    def _begin(self) -> None:
        ledger = self._ledger
        try:
            ledger.begin(self._to_record() if ledger.records else None)
        except Exception as error:
            if ledger.has_ceiling:
                raise _unkept(error) from None
            logger.warning("a call could not be recorded", exc_info=True)

    def _to_record(self) -> Body:
        """With the data policy, which binds whoever sends the request again."""
        setup, request = self.setup, recorded_request(self.request.json, self.request.headers)  # type: ignore[arg-type]
        policy = {"models": setup.allowed or None, "region": setup.region}
        return request | {"data_policy": policy} if setup.has_policy else request

    def _within_policy(self, body: Body) -> Body:
        setup = self.setup
        if not setup.has_policy:
            return body
        for model_id in (body["model"], *other_models(body)):
            if problem := setup.policy_problem(model_id):
                raise CallRefusedError("error_rejected", problem)
        if setup.region is None:
            return body
        if (asked := body.get("inference_geo")) not in (None, setup.region):
            raise CallRefusedError(
                "error_rejected", f"the data policy keeps inference in {setup.region!r}, not {asked!r}"
            )
        return setup.platform.for_sending(body, setup.region)

    def _model_call(self, body: Body) -> ModelCall:
        setup, model_id, size = self.setup, body["model"], None
        row = setup.table.find(model_id)
        if self._ledger.has_ceiling:
            _require_bounded(body, row)
            size = size_of(body, setup.recent)
        else:
            self._ledger.revise = partial(self._revised, body, row is None)
        row = row or setup.unpriced(model_id)
        if body["max_tokens"] > row.max_output_tokens:  # That is for the API to refuse.
            row = replace(row, max_output_tokens=body["max_tokens"])
        fallbacks = [self._beside(model_id, each) for each in setup.fallbacks.of(model_id)]
        request = AppRequest(body, row, size)
        return ModelCall(request, row, output_range(body), fallbacks=fallbacks, counts_before_lowering=True)

    def _beside(self, model_id: str, fallback: FallbackModel) -> FallbackModel:
        """With the id that this client's server knows it by, and in the same geography as the model asked for."""
        platform = self.setup.platform
        region = self.setup.region or platform.geography_of(model_id)
        return FallbackModel(platform.for_sending({"model": fallback.id}, region)["model"], fallback.model)

    def _revised(self, body: Body, is_unpriced: bool, reserved: CallReserved, outcome: Outcome) -> Outcome:
        """With no ceiling, a cost that is not known is estimated only now, and is booked as unconfirmed."""
        setup = self.setup
        if isinstance(outcome, CallFailed):
            if outcome.unconfirmed:
                size, row = size_of(body, setup.recent), setup.table.find(reserved.model) or setup.table.dearest
                reserved.input_tokens = min(size.tokens, row.context_window)
                worst = WorstCase.of(row, reserved.input_tokens, caches_for_an_hour=size.caches_for_an_hour)
                reserved.usd += worst.input_usd
            return outcome
        if not is_unpriced or setup.table.find(outcome.model or reserved.model):
            return outcome
        return self._unpriced(reserved, outcome)

    def _unpriced(self, reserved: CallReserved, reply: CallAnswered) -> CallFailed:
        reason = "its model has no price, so its tokens are booked as unconfirmed, at the highest prices"
        self.setup.warn_once(f"{reserved.model}: {reason}; add a row to model_table")
        reserved.input_tokens, reserved.max_tokens = reply.usage.prompt_tokens, reply.usage.output_tokens
        reserved.usd = reply.usd
        return CallFailed(reason=reason, unconfirmed=True, simulated=reply.simulated)

    async def _after_failure(self, error: Exception, backend: NextHandler, body: Body) -> Attempt:
        """The app gets what the SDK would have given it, unless the meter stood in the way."""
        attempts = backend.attempts
        if attempts and attempts[-1].message is not None:  # It is paid for.
            logger.warning("a reply was passed on, though %s", without_quotes(_reason(error)))
            return attempts[-1]
        if isinstance(error, StepFailed) and error.subtype not in ("error_api", "error_truncated"):
            raise CallRefusedError(error.subtype, _in_our_words(error.reason, attempts)) from None
        if attempts:
            return _worth_raising(attempts)
        if self._ledger.has_ceiling or self.setup.has_policy:
            raise _unkept(error) from None
        logger.warning("a call could not be metered, and is sent all the same", exc_info=error)
        return Attempt(body, result=await self._forward(backend.request.copy(body=body)))

    def _error_in(self, attempt: Attempt) -> StepError | None:
        if (failure := attempt.failure) is None:
            return None
        reason = str(failure) if self._ledger.records else without_quotes(str(failure))
        return StepError(subtype="error_api", reason=reason, step="", cause=failure.cause)


def _require_bounded(body: Body, row: Model | None) -> None:
    if row is None:
        reason = f"{body['model']} has no price, so no ceiling can hold for it; add a row to model_table"
        raise CallRefusedError("error_rejected", reason)
    if part := unbounded_part(body):
        reason = f"no ceiling can hold for {part}, whose cost has no bound; use a client with no budget or quota"
        raise CallRefusedError("error_rejected", reason)


def _worth_raising(attempts: list[Attempt]) -> Attempt:
    """The first that the SDK would retry, unless the app already has the last one's stream."""
    if (last := attempts[-1]).result is None and last.error is None:
        return last
    return next((each for each in attempts if each.failure and each.failure.retryable), last)


def _in_our_words(reason: str, attempts: list[Attempt]) -> str:
    """A refusal's reason is stored, and may tell of what the server said to an earlier attempt."""
    for said in (str(each.failure) for each in attempts if each.failure):
        reason = reason.replace(said, without_quotes(said))
    return reason


def _unkept(error: Exception) -> CallRefusedError:
    reason = f"the call was not sent, as its limits could not be checked ({_reason(error)})"
    return CallRefusedError("error_during_execution", reason)


def _reason(error: Exception) -> str:
    return error.reason if isinstance(error, StepFailed) else describe(error)


def _error_for(raised: BaseException) -> StepError:
    if isinstance(raised, CallRefusedError):
        reason = "no answer passed its check" if raised.reply is not None else raised.message
        return StepError(subtype=raised.subtype, reason=reason, step="")
    is_given_up = not isinstance(raised, Exception)
    reason = "the caller gave it up" if is_given_up else f"{type(raised).__name__} was raised"
    return StepError(subtype="error_during_execution", reason=reason, step="")


def _timeout_of(request: APIRequest) -> float:
    timeout = request.timeout.read if isinstance(request.timeout, httpx2.Timeout) else request.timeout
    return timeout if isinstance(timeout, int | float) else _SDK_TIMEOUT_SECONDS
