"""The Message Batches endpoints, through a client of the SDK. Each method makes one attempt, or raises `ApiFailure`."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from tierroute.router.backend.clouds import ClaudeApi
from tierroute.router.backend.errors import SIMULATED_HEADER, ApiFailure, failure_of
from tierroute.router.backend.protocol import ANYWHERE, Body, Response, RouterBackend
from tierroute.router.backend.sdk import SdkBackend
from tierroute.schemas.errors import WorkflowError, describe
from tierroute.steps.conversation.encoding import encode

T = TypeVar("T")

MAX_REQUESTS, MAX_BYTES = 100_000, 256_000_000
KEPT_SECONDS = 29 * 24 * 3600
"""How long after a batch's creation its results can be read."""

_STATUS_OF_ERROR = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}


@dataclass(frozen=True)
class RemoteBatch:
    """What the API says of a message batch. `created_at` is by the server's clock."""

    id: str
    size: int
    created_at: float
    has_ended: bool
    is_cancelled: bool
    has_results: bool
    simulated: bool


Outcome = Response | ApiFailure | None
"""What became of one request of a batch. `None` says that it was withdrawn before any model saw it."""


class BatchEndpoints:
    """The batches of one client's workspace. Raises `WorkflowError` for a backend that has none."""

    def __init__(self, backend: RouterBackend) -> None:
        if not isinstance(backend, SdkBackend):
            raise _fault("a batch would bypass your own backend's `send`; give the router a client of the SDK")
        if not isinstance(backend.platform, ClaudeApi):
            raise _fault("Bedrock, Vertex and Foundry have no Message Batches; use a client of Anthropic's own API")
        self._backend = backend

    def encoded(self, custom_id: str, request: Body, region: str | None) -> bytes:
        """One request of a batch. As bytes, thousands of them take little memory, and keep no run's state alive."""
        self._backend.require_region(region, request["model"])
        params = self._backend.platform.for_sending(request, None if region == ANYWHERE else region)
        return encode({"custom_id": custom_id, "params": params})

    async def create(self, requests: Sequence[bytes]) -> RemoteBatch:
        """Not idempotent: after a failure that is not a plain refusal, the batch may exist."""
        return await self._ask(lambda api: api.create(requests=[*map(json.loads, requests)]), _batch)

    async def retrieve(self, batch_id: str) -> RemoteBatch:
        return await self._ask(lambda api: api.retrieve(batch_id), _batch)

    async def cancel(self, batch_id: str) -> RemoteBatch:
        return await self._ask(lambda api: api.cancel(batch_id), _batch)

    async def page(self, limit: int, after_id: str | None = None) -> tuple[list[RemoteBatch], bool, bool]:
        """The workspace's batches, newest first; whether there are more; and whether a simulator said so."""
        options = {"after_id": after_id} if after_id else {}

        def read(body: Any, simulated: bool) -> tuple[list[RemoteBatch], bool, bool]:
            return [_batch(each, simulated) for each in body["data"]], bool(body["has_more"]), simulated

        return await self._ask(lambda api: api.list(limit=limit, **options), read)

    async def results(self, batch: RemoteBatch) -> AsyncGenerator[tuple[str, Outcome], None]:
        """Each request's `custom_id` and outcome, in any order, read as they are needed."""
        try:
            decoder = await self._backend.with_client(lambda client: client.messages.batches.results(batch.id))
        except ApiFailure as failure:  # The SDK first retrieves the batch again, and that answer can be damaged too.
            failure.retryable |= isinstance(failure.__cause__, json.JSONDecodeError)
            raise
        async with aclosing(self._lines(decoder)) as lines:
            count = 0
            async for line in lines:
                count += 1
                yield _read(line, _result, batch.simulated)
        if count < batch.size:
            reason = f"the results of {batch.id} broke off after {count:,} of {batch.size:,}"
            raise ApiFailure(reason, retryable=True, maybe_billed=False)

    async def _lines(self, decoder: Any) -> AsyncGenerator[bytes, None]:
        """The SDK's decoder reads 64 bytes at a time, into models that would only be turned back into dicts."""
        response, rest = decoder.http_response, b""
        chunks = response.aiter_bytes() if hasattr(decoder, "__aiter__") else response.iter_bytes()
        following: Any = anext if isinstance(chunks, AsyncIterator) else next
        try:
            while (chunk := await self._backend.with_client(lambda _: following(chunks, None))) is not None:
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(bytes.strip, lines):
                    yield line
            if rest.strip():
                yield rest
        finally:
            with suppress(ApiFailure):
                await self._backend.with_client(lambda _: decoder.close())

    async def _ask(self, call: Callable[[Any], Any], read: Callable[[Any, bool], T]) -> T:
        raw = await self._backend.with_client(lambda client: call(client.messages.batches.with_raw_response))
        return _read(raw.http_response.content, read, SIMULATED_HEADER in raw.headers)


def _read(text: bytes, read: Callable[[Any, bool], T], simulated: bool) -> T:
    try:
        return read(json.loads(text), simulated)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        reason = f"the answer is not one of the Message Batches API ({describe(error)})"
        raise ApiFailure(reason, retryable=True, maybe_billed=True, simulated=simulated) from error


def _batch(body: Any, simulated: bool) -> RemoteBatch:
    return RemoteBatch(
        id=str(body["id"]),
        size=sum(body["request_counts"].values()),
        created_at=datetime.fromisoformat(body["created_at"]).timestamp(),
        has_ended=body["processing_status"] == "ended",
        is_cancelled=bool(body.get("cancel_initiated_at")),
        has_results=bool(body.get("results_url")) and not body.get("archived_at"),
        simulated=simulated,
    )


def _result(line: Any, simulated: bool) -> tuple[str, Outcome]:
    custom_id, result = str(line["custom_id"]), line["result"]
    match result["type"]:
        case "succeeded":
            return custom_id, Response(result.get("message"), simulated=simulated)
        case "errored":
            return custom_id, _errored(result["error"], simulated)
        case "canceled":
            return custom_id, None
        case "expired":
            reason = "the request expired in its message batch, before any model saw it"
            return custom_id, ApiFailure(reason, retryable=True, maybe_billed=False, simulated=simulated)
    reason = f"its message batch gave a result of the unknown type {result['type']!r:.60}"
    return custom_id, ApiFailure(reason, retryable=False, maybe_billed=True, simulated=simulated)


def _errored(envelope: Any, simulated: bool) -> ApiFailure:
    """An item's error has no HTTP status. Given its type's, it is read as a direct call's is, but is never billed."""
    import anthropic
    import httpx2

    status = _STATUS_OF_ERROR.get(envelope["error"]["type"], 500)
    response = httpx2.Response(status, request=httpx2.Request("POST", "/"))
    failure = failure_of(anthropic.APIStatusError("an error", response=response, body=envelope))
    failure.maybe_billed, failure.simulated = False, simulated
    return failure


def _fault(problem: str) -> WorkflowError:
    return WorkflowError(f"batch_api: {problem}", option=("client",))
