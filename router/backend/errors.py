"""Reads a failed request: is it worth another try, when, and can it have been billed?"""

import html
import json
import math
import re
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from tierroute.schemas.errors import TierrouteError, describe
from tierroute.schemas.results import ErrorCause

if TYPE_CHECKING:
    from anthropic import APIStatusError
    from httpx2 import Response

SIMULATED_HEADER = "tierroute-simulated"
LONGEST_ERROR_PAGE = 50_000

_CAUSES = ("key_refused", "unreachable", "model_not_found")
_PASSING_STREAM_ERRORS = {
    *("overloaded_error", "api_error", "rate_limit_error", "timeout_error"),
    *("throttlingexception", "internalserverexception", "serviceunavailableexception"),  # Bedrock
    *("modelstreamerrorexception", "modeltimeoutexception"),
    *("resource_exhausted", "unavailable", "internal", "deadline_exceeded"),  # Vertex
    *("server_error", "unavailable_error"),  # llama.cpp
}
_MODEL_MAY_HAVE_RUN = {408, 424, 499}
_NEVER_REACHED_THE_MODEL = {501, 505, 511, 529, 521, 523, 525, 526, 530}
"""The last five are Cloudflare's, for an origin that it could not connect to."""
_PROVIDERS_OWN_FAULTS = {
    *("api_error", "overloaded_error"),
    *("internalserverexception", "serviceunavailableexception"),  # Bedrock
    *("internal", "unavailable"),  # Vertex
    "unavailable_error",  # llama.cpp
}
_STATUS_OF_ERROR_TYPE = {"authentication_error": 401, "permission_error": 403, "not_found_error": 404}
_FIELDS_OF_AN_ANSWER = {"content", "usage", "input_tokens", "inputTokens"}

# No server has a code for these two, so the wording has to do.
_WINDOW_IS_FULL = re.compile(
    r"(prompt|input) is too long|too many total text bytes|payload size exceeds|maximum context length"
    r"|exceed(s|ed)?[ _](the )?(available |model's |maximum )?context|context[ _](size|length)[ _](has been )?exceeded",
    re.IGNORECASE,
)
_FORMAT_IS_REFUSED = re.compile(
    r"output_config(\.format)?: Extra inputs are not permitted"  # Bedrock
    r"|allowedPartnerModelFeatures.*structured_outputs",  # Vertex, under Google's default policy
    re.DOTALL,
)

# Files and routes are not found too, and roles lack other rights, so the status alone does not blame the model.
_MODEL_IS_UNAVAILABLE = {
    400: re.compile(
        r"model identifier is invalid|on-demand throughput isn.t supported|invalid model name"
        r"|not servable in region|not allowed to use publisher model|vertexai\.allowedModels",
        re.IGNORECASE,
    ),
    403: re.compile(
        r"access (to )?(the |this )?model|model access|not available for this account|bedrock:InvokeModel"
        r"|aiplatform\.endpoints\.predict|vertexai\.allowedModels|permission to use (the |this )?model",
        re.IGNORECASE,
    ),
    404: re.compile(r"(?<![/\w])model(?![/\w])|model_not_found|DeploymentNotFound|API deployment", re.IGNORECASE),
}
_MARKUP = re.compile(r"<(script|style)\b.*?(</\1>|\Z)|<[^<>]*>", re.DOTALL | re.IGNORECASE)

_CREDENTIAL_MODULES = ("botocore.exceptions", "google.auth.exceptions")
_SDK_SETUP_ERRORS = ("Could not resolve", "No project_id was given")
_SDK_EXTRAS = {"boto3": "bedrock", "botocore": "bedrock", "google": "vertex"}


class ApiFailure(Exception):
    """A request that got no answer. With this a backend tells the router what to do about it.

    Args:
        retryable: Whether the same request may get through later. The router then tries again, within its `retries`.
        maybe_billed: Whether the model may have run. If so, the call's worst case counts against the budgets.
        status: The HTTP status. After a retryable 429, all calls to the model slow down.
        cause: `key_refused`, `unreachable` or `model_not_found`. The run's result has it too.
        retry_after: The seconds to wait before the next try. By default the wait doubles.
        simulated: Whether no real server was asked.
        window_is_full: The prompt does not fit. A loop then compacts its conversation.
        format_is_refused: The server takes no `output_config.format` for this model.
    """

    def __init__(
        self,
        reason: str,
        *,
        retryable: bool,
        maybe_billed: bool,
        status: int | None = None,
        cause: ErrorCause | None = None,
        retry_after: float | None = None,
        simulated: bool = False,
        window_is_full: bool = False,
        format_is_refused: bool = False,
    ) -> None:
        if not all(type(flag) is bool for flag in (retryable, maybe_billed, simulated, window_is_full)):
            raise TypeError("retryable, maybe_billed, simulated and window_is_full must be True or False")
        if cause not in (None, *_CAUSES):
            raise ValueError(f"cause must be one of {', '.join(_CAUSES)}, not {cause!r}")
        if not (retry_after is None or (isinstance(retry_after, int | float) and 0 <= retry_after < math.inf)):
            raise ValueError(f"retry_after must be a number of seconds, 0 or more, not {retry_after!r}")
        super().__init__(reason)
        self.retryable = retryable
        self.maybe_billed = maybe_billed
        self.status = status
        self.cause = cause
        self.retry_after = retry_after
        self.simulated = simulated
        self.window_is_full = window_is_full
        self.format_is_refused = format_is_refused


def failure_of(error: Exception) -> ApiFailure:
    import anthropic
    import httpx2

    if isinstance(error, anthropic.APIStatusError):
        return _status_failure(error, in_mid_stream=error.response.is_success)
    if isinstance(error, TierrouteError) and isinstance(error, anthropic.APIError):
        return ApiFailure(f"the wrapped client refused: {error}", retryable=False, maybe_billed=False)
    if isinstance(error.__cause__, RuntimeError) and "event loop" in str(error.__cause__).lower():
        reason = "the async client's connections belong to another event loop; give the router a sync client, or none"
        return ApiFailure(reason, retryable=False, maybe_billed=True)
    if isinstance(error, anthropic.APIConnectionError | httpx2.TransportError):
        return _connection_failure(error.__cause__ or error)
    if type(error).__module__ == "botocore.eventstream":
        return ApiFailure(f"the stream was damaged: {describe(error)}", retryable=True, maybe_billed=True)
    never_sent = isinstance(error, anthropic.CredentialsError) or _is_about_credentials(error)
    reason = f"the request failed: {describe(error)}{_install_hint(error)}"
    return ApiFailure(reason, retryable=False, maybe_billed=not never_sent)


def answer_in(response: "Response") -> Any:
    """The JSON of a 200. Gateways and proxies give that status to errors and login pages too, which are raised."""
    try:
        body = json.loads(response.content)
    except ValueError:  # It may be JSON all the same, in another charset.
        body = _json_or_text(response.text)
    if isinstance(body, dict) and not body.get("error") and body.keys() & _FIELDS_OF_AN_ANSWER:
        return body
    raise failure_in(response, response.text)


def failure_in(response: "Response", text: str) -> ApiFailure:
    """For a 200 with this text in place of an answer."""
    from anthropic import APIStatusError

    body = _json_or_text(text.strip().removeprefix("data:"))
    return _status_failure(APIStatusError(text or "an empty body", response=response, body=body), in_mid_stream=False)


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except ValueError:
        return text


def _connection_failure(error: BaseException) -> ApiFailure:
    import httpx2

    never_connected = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout)
    if never_connected or _is_about_credentials(error):
        reason = f"could not reach the API: {describe(error)}"
        return ApiFailure(reason, retryable=True, maybe_billed=False, cause="unreachable")
    return ApiFailure(f"the connection to the API broke: {describe(error)}", retryable=True, maybe_billed=True)


def _is_about_credentials(error: BaseException) -> bool:
    """The cloud clients find credentials just before they send, and let other libraries' exceptions through."""
    return type(error).__module__ in _CREDENTIAL_MODULES or str(error).startswith(_SDK_SETUP_ERRORS)


def _install_hint(error: Exception) -> str:
    cause = error.__cause__ or error
    extra = _SDK_EXTRAS.get((cause.name or "").partition(".")[0]) if isinstance(cause, ImportError) else None
    return f"; install anthropic[{extra}]" if extra else ""


class _Complaint(NamedTuple):
    """What a server says went wrong."""

    code: str
    message: str


def _status_failure(error: "APIStatusError", *, in_mid_stream: bool) -> ApiFailure:
    status, headers, complaint = error.status_code, error.response.headers, _complaint(error)
    claims_success = error.response.is_success
    window_is_full = status == 413 or (status != 429 and bool(_WINDOW_IS_FULL.search(" ".join(complaint))))
    what = "the stream broke off with" if in_mid_stream else f"the API answered {status}"
    request_id = error.request_id or headers.get("x-amzn-requestid")
    request = f" (request {request_id})" if request_id else ""
    return ApiFailure(
        f"{what} {complaint.code}: {complaint.message[:500]}{request}",
        retryable=not window_is_full and _is_passing(error, complaint),
        maybe_billed=claims_success or not (window_is_full or _was_turned_away(status, complaint)),
        status=status,
        cause=_cause(_STATUS_OF_ERROR_TYPE.get(complaint.code, status) if claims_success else status, complaint),
        retry_after=None if claims_success else _retry_after(headers),  # On a 200 that header is about something else.
        simulated=SIMULATED_HEADER in headers,
        window_is_full=window_is_full,
        format_is_refused=bool(_FORMAT_IS_REFUSED.search(complaint.message)),
    )


def _was_turned_away(status: int, complaint: _Complaint) -> bool:
    """A provider does not bill its own faults. Anyone else's 5xx says only that no reply got through."""
    if status < 500:
        return status not in _MODEL_MAY_HAVE_RUN
    if status in (500, 503):
        return complaint.code.lower() in _PROVIDERS_OWN_FAULTS
    return status in _NEVER_REACHED_THE_MODEL


def _cause(status: int, complaint: _Complaint) -> ErrorCause | None:
    if status == 401:
        return "key_refused"
    wording = _MODEL_IS_UNAVAILABLE.get(status)
    return "model_not_found" if wording and wording.search(" ".join(complaint)) else None


def _complaint(error: "APIStatusError") -> _Complaint:
    """The SDK reads only Anthropic's shape of error, and the clouds and local servers each have their own."""
    fields = _error_fields(error.body)
    from_bedrock = error.response.headers.get("x-amzn-errortype", "").partition(":")[0]
    code = error.error_code or fields.get("type") or fields.get("status") or from_bedrock or "error"
    return _Complaint(str(code), str(fields.get("message") or fields.get("Message") or error.message))


def _error_fields(body: object) -> Mapping[str, Any]:
    match body:
        case [inner] | {"error": inner}:  # Vertex puts a refused stream's error in a list.
            return _error_fields(inner)
        case dict():
            return body
        case str():
            return {"message": _words_of_page(body) if body.lstrip().startswith("<") else body}
    return {}


def _words_of_page(page: str) -> str:
    """Enough to quote an error by, even from a page that is cut short or malformed."""
    return " ".join(html.unescape(_MARKUP.sub(" ", page[:LONGEST_ERROR_PAGE])).split())


def _is_passing(error: "APIStatusError", complaint: _Complaint) -> bool:
    status = error.status_code
    if complaint.code.endswith("spend_limit_reached"):
        return False
    if error.response.is_success:
        return str(error.type or complaint.code).lower() in _PASSING_STREAM_ERRORS
    # Bedrock answers 424 for a fault of the model, and asks for a retry only if it was in a stream.
    by_code = status == 424 and complaint.code.lower() in _PASSING_STREAM_ERRORS
    by_status = status in (408, 409, 429) or (status >= 500 and status != 501)
    return {"true": True, "false": False}.get(error.response.headers.get("x-should-retry", ""), by_status or by_code)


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
