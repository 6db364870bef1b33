"""The SDK middleware that a wrapped client has. It sorts requests, and starts a `Call` for each that is metered."""

from collections.abc import Coroutine
from typing import Any

from anthropic import APIRequest, Middleware

from tierroute.router.threads import blocking, on_this_thread
from tierroute.router.wrap.auto import AUTO, route
from tierroute.router.wrap.backend import Attempt, Forward, json_of
from tierroute.router.wrap.call import Call
from tierroute.router.wrap.driver import Driver
from tierroute.router.wrap.endpoints import endpoint_of
from tierroute.router.wrap.errors import CallRefusedError
from tierroute.router.wrap.options import WrapSetup
from tierroute.router.wrap.spending import BLOCKS


class Metering(Middleware):
    """The SDK runs it once for each attempt, inside its own loop of retries."""

    def __init__(self, setup: WrapSetup) -> None:
        self.setup = setup

    def handle(self, request: APIRequest, call_next: Any) -> Any:
        if not _is_metered(request):
            return call_next(self._passed(request))

        async def forward(request: APIRequest) -> Any:
            return blocking(call_next, request)

        if not request.stream:
            return on_this_thread(self._call(request, forward, None))
        driver = Driver()
        return driver.start(self._call(request, forward, driver)).run()

    async def handle_async(self, request: APIRequest, call_next: Any) -> Any:
        if not _is_metered(request):
            return await call_next(self._passed(request))
        if not request.stream:
            return await self._call(request, call_next, None)
        driver = Driver()
        return await driver.start(self._call(request, call_next, driver)).arun()

    def _call(self, request: APIRequest, forward: Forward, driver: Driver | None) -> Coroutine[Any, Any, Any]:
        work = route if json_of(request)["model"] == AUTO else _as_asked
        return Call(self.setup, request, forward, driver).run(work)

    def _passed(self, request: APIRequest) -> APIRequest:
        """Raises `CallRefusedError` if it could get past a ceiling or the data policy."""
        setup, endpoint = self.setup, endpoint_of(request.method, request.url)
        if endpoint == "count":
            return self._for_counting(request)
        if endpoint == "free":
            return request
        what = f"{request.method.upper()} {request.path}"
        what += " without a model, max_tokens and messages as JSON data" * (endpoint == "messages")
        if setup.options.quotas or setup.tally.budget or any(block.tally.budget for block in BLOCKS.get()):
            raise CallRefusedError("error_rejected", f"{what} cannot be metered, so no ceiling can hold for it")
        if setup.has_policy:
            raise CallRefusedError("error_rejected", f"{what} cannot be held to the data policy")
        setup.warn_once(f"{what} cannot be metered, so what it costs is not booked")
        return request

    def _for_counting(self, request: APIRequest) -> APIRequest:
        """Counting is free, but shows the prompt to a model. For `auto`, that is the first tier."""
        setup, body = self.setup, json_of(request)
        if body.get("model") == AUTO and setup.tiers:
            first = next(iter(setup.tiers.values()))
            return request.copy(body=setup.platform.for_counting(body | {"model": first.id}))
        if setup.has_policy and (problem := setup.policy_problem(str(body.get("model")))):
            raise CallRefusedError("error_rejected", problem)
        return request


def _is_metered(request: APIRequest) -> bool:
    if endpoint_of(request.method, request.url) != "messages":
        return False
    match request.json:
        case {"model": str(), "max_tokens": int(), "messages": list()}:
            return True
    return False


def _as_asked(call: Call) -> Coroutine[Any, Any, Attempt]:
    return call.ask(json_of(call.request))
