"""One request through any client of the anthropic SDK, sync or async. Retries and budgets are not decided here."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import replace
from decimal import Decimal
from http import HTTPStatus
from typing import Any, TypeVar

from tierroute.router.backend.clouds import platform_of
from tierroute.router.backend.encoded_bodies import post_encoded_bodies
from tierroute.router.backend.errors import SIMULATED_HEADER, ApiFailure, answer_in, failure_of
from tierroute.router.backend.inherited_sockets import separate_from_parent
from tierroute.router.backend.protocol import ANYWHERE, Body, OnText, Response, RouterBackend
from tierroute.router.backend.stream import BodyStart, StreamedMessage
from tierroute.router.backend.telemetry import is_within_trace, tracer_for
from tierroute.router.threads import background, in_thread, on_background_loop
from tierroute.schemas.errors import MissingKeyError, TierrouteError, WorkflowError
from tierroute.steps.values.json_data import text_block, to_json

T = TypeVar("T")

MAX_TOKENS_UNSTREAMED = 21_333
"""Above this the SDK insists on streaming, since the reply could take over ten minutes."""


def default_client(*, base_url: str | None = None) -> Any:
    import anthropic  # It takes a second, which `tierroute check` and `--help` should not.

    try:
        client = anthropic.AsyncAnthropic(base_url=base_url)
    except anthropic.AnthropicError as error:
        raise MissingKeyError(f"the API credentials cannot be loaded: {error}") from error
    if not (client.api_key or client.auth_token or client.credentials):
        raise MissingKeyError("no API key: set ANTHROPIC_API_KEY")
    return client


def is_sdk_client(client: object) -> bool:
    return hasattr(client, "messages") and hasattr(client, "with_options")


class SdkBackend(RouterBackend):
    """The backend that sends through a client of the anthropic SDK: sync or async, Anthropic's own or a cloud's.

    A router makes one from its `client`. Make one yourself to wrap it. With no client, it reads the environment.
    """

    def __init__(self, client: Any = None) -> None:
        if client is not None and not is_sdk_client(client):
            problem = f"expected a client of the anthropic SDK, not {type(client).__name__}"
            raise WorkflowError(f"client: {problem}", option=("client",))
        self._given = client
        self.platform = platform_of(client)
        self._models_without_formats: set[str] = set()
        self._opened_by: int | None = None
        """The id of the process."""
        self._sdk: Any = None
        self._untraced: Any = None
        self._records_spans = False
        self._is_async = False
        self._lives_in_background = False

    async def open(self) -> None:
        """Raises `MissingKeyError` or `WorkflowError` before a run has started."""
        if self._opened_by != os.getpid():
            client = self._given or self._sdk or await in_thread(default_client)
            separate_from_parent(client)
            # An async client's connections work only on the loop that opened them. Ours, and one that the sync API
            # uses first, stay on the background loop, so that `run` and `arun` can be mixed.
            self._lives_in_background = self._given is None or background.is_current()
            self._is_async = inspect.iscoroutinefunction(client.close)
            self._untraced = client.with_options(max_retries=0, open_telemetry=False)
            post_encoded_bodies(self._untraced)
            self._sdk = client.with_options(max_retries=0)
            self._opened_by = os.getpid()
        self._records_spans = bool(tracer_for(self.open_telemetry))  # A provider may be new since the last run.

    @property
    def open_telemetry(self) -> dict[str, Any]:
        options = getattr(self._sdk or self._given, "open_telemetry", None)
        return options if isinstance(options, dict) else {}

    @property
    def address(self) -> str:
        return str(getattr(self._given, "base_url", ""))

    @property
    def provider(self) -> str:
        return self.platform.provider

    @property
    def _messages(self) -> Any:
        """The SDK works out a span's attributes before it finds that nothing records them."""
        return (self._sdk if self._records_spans or is_within_trace() else self._untraced).messages

    def region_problem(self, region: str, model_id: str) -> str | None:
        return None if region == ANYWHERE else self.platform.region_problem(region, model_id)

    def regional_multiplier(self, model_id: str) -> Decimal:
        return self.platform.regional_multiplier(model_id)

    async def send(self, request: Body, *, on_text: OnText | None = None, region: str | None = None) -> Response:
        await self._open_if_new()
        self.require_region(region, request["model"])
        body = self.platform.for_sending(request, None if region == ANYWHERE else region)
        response = await self._with_format_fallback(lambda body: self._create(body, on_text), body)
        if not self.platform.is_regional(body):
            return response
        return replace(response, regional=True, regional_multiplier=self.regional_multiplier(request["model"]))

    async def count_tokens(self, prompt: Body, *, region: str | None = None) -> int | None:
        """`None` where this server cannot count, or not this prompt. A 200 that is no count is raised."""
        await self._open_if_new()
        self.require_region(region, prompt["model"])
        try:
            response = await self._with_format_fallback(self._count, self.platform.for_counting(prompt))
        except ApiFailure as failure:
            if failure.retryable or failure.cause == "key_refused" or failure.status == HTTPStatus.OK:
                raise
            return None
        match response.message:
            case {"input_tokens": int(tokens)} | {"inputTokens": int(tokens)}:  # The second is Bedrock's.
                return tokens
        return None

    async def with_client(self, call: Callable[[Any], Any]) -> Any:
        """For other endpoints: what `call` makes of the client, which never retries. Raises `ApiFailure`."""

        async def with_async_client() -> Any:
            return await call(self._sdk)

        await self._open_if_new()
        return await self._either(with_async_client, lambda: call(self._sdk))

    async def _open_if_new(self) -> None:
        """A user's wrapper need not pass `open` on."""
        if self._opened_by != os.getpid():
            try:
                await self.open()
            except TierrouteError as error:
                raise ApiFailure(str(error), retryable=False, maybe_billed=False) from error

    async def _with_format_fallback(self, call: Callable[[Body], Awaitable[Response]], body: Body) -> Response:
        """The clouds refuse `output_config.format` in some cases, and only the refusal, which is free, tells which."""
        if "format" not in body.get("output_config", ()):
            return await call(body)
        if body["model"] not in self._models_without_formats:
            try:
                return await call(body)
            except ApiFailure as failure:
                if not failure.format_is_refused:
                    raise
                self._models_without_formats.add(body["model"])
        return await call(with_schema_in_prompt(body))

    async def _create(self, request: Body, on_text: OnText | None) -> Response:
        if on_text or request["max_tokens"] > MAX_TOKENS_UNSTREAMED:
            return await self._stream(request, on_text)
        return await self._post(self._messages.with_raw_response.create, request)

    async def _count(self, prompt: Body) -> Response:
        return await self._post(self._messages.with_raw_response.count_tokens, prompt)

    async def _post(self, method: Callable[..., Any], body: Body) -> Response:
        async def with_async_client() -> Response:
            raw = await method(**body)
            return Response(answer_in(raw.http_response), simulated=SIMULATED_HEADER in raw.headers)

        def with_sync_client() -> Response:
            raw = method(**body)
            return Response(answer_in(raw.http_response), simulated=SIMULATED_HEADER in raw.headers)

        return await self._either(with_async_client, with_sync_client)

    async def _stream(self, request: Body, on_text: OnText | None) -> Response:
        loop, home, abandoned = asyncio.get_running_loop(), threading.current_thread(), threading.Event()

        def relay(text: str) -> None:
            if on_text is None or abandoned.is_set():
                return
            if threading.current_thread() is home:
                on_text(text)
            else:
                loop.call_soon_threadsafe(relay, text)

        streamed, start = StreamedMessage(relay), BodyStart()
        try:
            return await self._read_stream(request, streamed, start, abandoned)
        except ApiFailure:
            if not streamed.message:
                start.raise_if_no_stream()
            raise
        finally:
            abandoned.set()

    async def _read_stream(
        self, request: Body, streamed: StreamedMessage, start: BodyStart, abandoned: threading.Event
    ) -> Response:
        async def with_async_client() -> bool:
            async with await self._messages.create(**request, stream=True) as events:
                start.watch(events.response)
                async for event in events:
                    streamed.feed(_as_data(event))
                return SIMULATED_HEADER in events.response.headers

        def with_sync_client() -> bool:
            with self._messages.create(**request, stream=True) as events:
                start.watch(events.response)
                for event in events:
                    if abandoned.is_set():
                        break
                    streamed.feed(_as_data(event))
                return SIMULATED_HEADER in events.response.headers

        simulated = await self._either(with_async_client, with_sync_client)
        if not streamed.is_complete:
            raise ApiFailure("the stream was incomplete", retryable=True, maybe_billed=True, simulated=simulated)
        return Response(streamed.message, simulated=simulated)

    async def _either(self, if_async: Callable[[], Coroutine[Any, Any, T]], if_sync: Callable[[], T]) -> T:
        try:
            if not self._is_async:
                return await in_thread(if_sync)
            return await (on_background_loop(if_async()) if self._lives_in_background else if_async())
        except ApiFailure:
            raise
        except Exception as error:
            raise failure_of(error) from error


def _as_data(event: Any) -> Any:
    return event if isinstance(event, dict) else event.to_dict(mode="json", warnings=False)


def with_schema_in_prompt(body: Body) -> Body:
    """The same words on every turn, since thinking blocks are signed against `system`."""
    config = dict(body["output_config"])
    schema = to_json(config.pop("format")["schema"])
    ask = f"Your final reply must be only JSON that fits this schema, with no code fence and no other text: {schema}"
    changed = body | {"system": [*body.get("system", ()), text_block(ask)], "output_config": config}
    return {name: value for name, value in changed.items() if value != {}}
