"""Reads a failed request: is it worth another try, when, and can it have been billed?"""

import math
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING

from tierroute.router.threads import one_line

if TYPE_CHECKING:
    from anthropic import APIStatusError

SIMULATED_HEADER = "tierroute-simulated"

_PASSING_STREAM_ERRORS = {"overloaded_error", "api_error", "rate_limit_error", "timeout_error"}
_GAVE_UP_WAITING = {408, 499, 504}


class ApiFailure(Exception):
    def __init__(
        self,
        reason: str,
        *,
        retryable: bool,
        maybe_billed: bool,
        status: int | None = None,
        retry_after: float | None = None,
        simulated: bool = False,
    ) -> None:
        super().__init__(reason)
        self.retryable = retryable
        self.maybe_billed = maybe_billed
        self.status = status
        self.retry_after = retry_after
        self.simulated = simulated


def failure_of(error: Exception) -> ApiFailure:
    import anthropic
    import httpx2

    if isinstance(error, anthropic.APIStatusError):
        return _status_failure(error)
    if isinstance(error.__cause__, RuntimeError) and "event loop" in str(error.__cause__).lower():
        reason = "the async client's connections belong to another event loop; give the router a sync client, or none"
        return ApiFailure(reason, retryable=False, maybe_billed=True)
    if isinstance(error, anthropic.APIConnectionError | httpx2.TransportError):
        cause = error.__cause__ or error
        never_sent = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout)
        what = "could not reach the API" if never_sent else "the connection to the API broke"
        return ApiFailure(f"{what}: {one_line(cause)}", retryable=True, maybe_billed=not never_sent)
    never_sent = isinstance(error, anthropic.CredentialsError)
    return ApiFailure(f"the request failed: {one_line(error)}", retryable=False, maybe_billed=not never_sent)


def _status_failure(error: "APIStatusError") -> ApiFailure:
    status, headers = error.status_code, error.response.headers
    in_mid_stream = status == 200
    if (error.error_code or "").endswith("spend_limit_reached"):
        retryable = False
    elif in_mid_stream:
        retryable = error.type in _PASSING_STREAM_ERRORS
    else:
        by_status = status in (408, 409, 429) or (status >= 500 and status != 501)
        retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), by_status)
    what = "the stream broke off with" if in_mid_stream else f"the API answered {status}"
    request = f" (request {error.request_id})" if error.request_id else ""
    return ApiFailure(
        f"{what} {error.error_code or error.type or 'error'}: {str(error.api_message or error.message)[:500]}{request}",
        retryable=retryable,
        maybe_billed=in_mid_stream or status in _GAVE_UP_WAITING,
        status=status,
        retry_after=None if in_mid_stream else _retry_after(headers),  # On a 200 that header is about something else.
        simulated=SIMULATED_HEADER in headers,
    )


def _retry_after(headers: Mapping[str, str]) -> float | None:
    readings: tuple[Callable[[], float], ...] = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for read in readings:
        try:
            seconds = read()
        except (KeyError, ValueError):
            continue
        if math.isfinite(seconds):
            return max(0.0, seconds)
    return None
