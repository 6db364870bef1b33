"""The backend of a wrapped client: the rest of the SDK's middleware chain, which ends in one HTTP request."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import httpx2
from anthropic import APIRequest

from tierroute.router.backend.errors import SIMULATED_HEADER, ApiFailure, answer_in, failure_in, failure_of
from tierroute.router.backend.protocol import ANYWHERE, Body, OnText, Response, RouterBackend
from tierroute.router.wrap.driver import Driver, Handover
from tierroute.router.wrap.event_loops import caller
from tierroute.router.wrap.options import WrapSetup
from tierroute.router.wrap.streams import AsyncTee, Events, SyncTee
from tierroute.router.wrap.waiting import open_streams
from tierroute.steps.costs.pricing import FAST_MULTIPLIER

Forward = Callable[[APIRequest], Awaitable[Any]]


@dataclass
class Attempt:
    """One request, and what the SDK made of it: a `result` to give the app, or an `error` to raise."""

    body: Body
    result: Any = None
    error: Exception | None = None
    failure: ApiFailure | None = None
    message: Body | None = None

    def deliver(self) -> Any:
        if self.error:
            raise self.error
        return self.result


@dataclass
class NextHandler(RouterBackend):
    """Sends bodies in the place of one request's.

    Attributes:
        driver: If there is one, a stream goes to the app as it arrives. If not, it is read to its end first.
        can_fall_back: Whether to hold a stream back until its first block, so that another model can take over.
    """

    setup: WrapSetup
    request: APIRequest
    forward: Forward
    driver: Driver | None = None
    keeps_content: bool = True
    can_fall_back: bool = False
    has_ceiling: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    has_handed_over: bool = False

    @property
    def allows_fallback(self) -> bool:
        return not self.has_handed_over

    @property
    def address(self) -> str:
        return self.setup.address

    @property
    def provider(self) -> str:
        return self.setup.platform.provider

    @property
    def open_telemetry(self) -> Mapping[str, Any]:
        return {}

    async def open(self) -> None:
        """The app's client is ready."""

    def regional_multiplier(self, model_id: str) -> Decimal:
        """Fast mode multiplies every price as well, so the reservation takes it from here."""
        multiplier = self.setup.platform.regional_multiplier(model_id)
        return multiplier * FAST_MULTIPLIER if json_of(self.request).get("speed") == "fast" else multiplier

    def region_problem(self, region: str, model_id: str) -> str | None:
        return self.setup.platform.region_problem(region, model_id)

    async def send(self, request: Body, *, on_text: OnText | None = None, region: str | None = None) -> Response:
        self.attempts.append(attempt := Attempt(request))
        try:
            return await self._answer(attempt)
        except ApiFailure as failure:
            attempt.failure = failure
            raise
        except Exception as error:
            attempt.error, attempt.failure = error, failure_of(error)
            raise attempt.failure from error

    async def count_tokens(self, prompt: Body, *, region: str | None = None) -> int | None:
        """A count that fails is no reason to fail the call, which then has to fit with a looser bound."""
        query = self.request.url.partition("?")[2]
        counting = side_request(self.request, f"/v1/messages/count_tokens{'?' * bool(query)}{query}", prompt)
        counting.options.json_data = self.setup.platform.for_counting(prompt)
        try:
            match await self._json(_http_response(await self.forward(counting))):
                case {"input_tokens": int(tokens)} | {"inputTokens": int(tokens)}:
                    return tokens
        except Exception as error:
            reason = str(error if isinstance(error, ApiFailure) else failure_of(error)).partition(":")[0]
            raise ApiFailure(reason, retryable=False, maybe_billed=False) from None
        return None

    async def _answer(self, attempt: Attempt) -> Response:
        body, platform = attempt.body, self.setup.platform
        attempt.result = await self.forward(self.request if body is self.request.json else self.request.copy(body=body))
        simulated = SIMULATED_HEADER in _http_response(attempt.result).headers
        if self.request.stream and _http_response(attempt.result).is_success:
            attempt.message = await self._streamed(attempt, simulated=simulated)
        else:
            attempt.message = await self._json(_http_response(attempt.result))
        is_placed = body.get("inference_geo") not in (None, ANYWHERE)
        if not (is_placed or platform.is_regional({"model": body["model"]})):
            return Response(attempt.message, simulated=simulated)
        multiplier = platform.regional_multiplier(body["model"])
        return Response(attempt.message, simulated=simulated, regional=True, regional_multiplier=multiplier)

    async def _json(self, response: httpx2.Response) -> Any:
        if not response.is_closed:
            await self._read(response)
        if not response.is_success:
            raise failure_in(response, response.text)
        return answer_in(response)

    async def _read(self, response: httpx2.Response) -> None:
        """The response keeps what is read, for the app."""
        try:
            await response.aread() if self.setup.is_async else response.read()
        except BaseException:
            await self._close(response)
            raise

    async def _close(self, response: httpx2.Response) -> None:
        await response.aclose() if self.setup.is_async else response.close()

    async def _streamed(self, attempt: Attempt, *, simulated: bool) -> Body:
        events = Events(keeps_content=self.keeps_content)
        failure = await self._open_stream(_http_response(attempt.result), events)
        if failure is None and not events.is_over and not _http_response(attempt.result).is_closed:
            await self._hand_over(attempt)
        if message := events.message():
            return message
        reason = "the stream broke off" if events.has_failed else "the stream was not read to its end"
        raise failure or ApiFailure(reason, retryable=False, maybe_billed=True, simulated=simulated)

    async def _open_stream(self, response: httpx2.Response, events: Events) -> ApiFailure | None:
        """Gives the failure, if it has come before the app has seen anything."""
        if self.driver is None or response.is_closed:
            await self._read(response)
            events.feed(response.content)
            return events.failure(response)
        response.stream = tee = (AsyncTee if self.setup.is_async else SyncTee)(response, events, self.driver)
        if self.can_fall_back:
            try:
                await tee.read_ahead() if isinstance(tee, AsyncTee) else tee.read_ahead()
            except BaseException:
                await self._close(response)
                raise
        if events.is_over:
            await self._read(response)
        return events.failure(response)

    async def _hand_over(self, attempt: Attempt) -> None:
        """Returns when the app is done with the stream."""
        handover, attempt.result = Handover(attempt.result), None
        self.has_handed_over = True
        if self.has_ceiling:
            open_streams[handover] = caller()
        try:
            await handover
        finally:
            open_streams.pop(handover, None)


def json_of(request: APIRequest) -> Body:
    return request.json if isinstance(request.json, dict) else {}


def side_request(request: APIRequest, url: str, body: Body) -> APIRequest:
    """One of our own with the same headers and timeout. It is not streamed, and its reply is not parsed."""
    side = request.copy(url=url, body=body)
    side.stream, side.cast_to = False, object
    return side


def _http_response(result: Any) -> httpx2.Response:
    response = getattr(result, "http_response", result)
    if not isinstance(response, httpx2.Response):
        raise ApiFailure("other middleware answered in the API's place", retryable=False, maybe_billed=False)
    return response
