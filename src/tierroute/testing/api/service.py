"""The simulated service: it takes a request's bytes, keeps the books and decides on a response. It does no I/O."""

import json
import logging
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal

from tierroute.schemas.models import ModelTable
from tierroute.schemas.money import MONEY
from tierroute.schemas.spec import suggest
from tierroute.testing.api import batches
from tierroute.testing.api.billing import price
from tierroute.testing.api.cache import PromptCache
from tierroute.testing.api.generation import generate
from tierroute.testing.api.managed import endpoints as managed
from tierroute.testing.api.managed.session import Played
from tierroute.testing.api.rules.conversation import ending
from tierroute.testing.api.threads import Threads
from tierroute.testing.api.validation import Accepted, validate
from tierroute.testing.placeholders import placeholder
from tierroute.testing.request import Request
from tierroute.testing.script import Fault, Reply, ScriptItem, as_reply, resolve
from tierroute.testing.wire.blocks import Json
from tierroute.testing.wire.errors import Rejected, error_body, error_type
from tierroute.testing.wire.events import events_of, first_half
from tierroute.testing.wire.responses import (
    WireResponse,
    error_response,
    final_error,
    json_response,
    script_failure,
    stream_response,
)

logger = logging.getLogger("tierroute.testing")

_RESUMABLE = ("pause_turn", "compaction")


class Api:
    """The simulated Messages API, which answers requests from a script and keeps the bill."""

    def __init__(
        self,
        script: Iterable[ScriptItem],
        *,
        respond: ScriptItem | None,
        latency: float,
        count_tokens: bool,
        inference_geo: str | None,
        models: ModelTable,
        keep_requests: bool,
        batch_seconds: float,
        batch_faults: Mapping[str, Iterable[Fault | None]],
        session_faults: Mapping[str, Iterable[Fault | None]],
    ) -> None:
        self.latency = latency
        self.requests: list[Request] = []
        self.counted: list[Request] = []
        self.rejected: list[str] = []
        self.bill = Decimal(0)
        self.peak_in_flight = 0
        self.batches = batches.Batches(self._answer_in_batch, batch_seconds, batch_faults)
        self.managed = managed.ManagedAgents(self, session_faults)
        self._script = deque(script)
        self._respond = respond
        self._outages: list[tuple[str, Fault]] = []
        self._counts_tokens = count_tokens
        self._inference_geo = inference_geo
        self._models = models
        self._cache = PromptCache(latency)
        self._pauses: set[bytes] = set()
        self._threads = Threads()
        self._keeps_requests = keep_requests
        self._received = 0
        self._in_flight = 0
        # Never held while a script's callable runs, which may block or call the simulator itself.
        self._lock = threading.Lock()

    @contextmanager
    def exchange(self, method: str, path: str, content: bytes, *, beta: bool) -> Iterator[WireResponse]:
        """Answer one HTTP request. It is in flight until the block ends."""
        route = path.partition("?")[0] if method == "POST" else ""
        if route.endswith("/v1/messages"):
            with self._flight():
                yield self._create(_parse(content), beta=beta)
        elif route.endswith("/v1/messages/count_tokens"):
            yield self._count(_parse(content), beta=beta)
        elif batches.PATH in path:
            yield self._serve(self.batches, method, path, content, beta=beta)
        elif managed.PATH.search(path.partition("?")[0]):
            yield self._serve(self.managed, method, path, content, beta=beta)
        else:
            yield final_error(f"The simulator does not serve {method} {path}", 404)

    @contextmanager
    def outage(self, model: str, fault: Fault) -> Iterator[None]:
        if (row := self._models.find(model)) is None:
            raise ValueError(f"there is no model {model!r}; {suggest(model, self._models.names)}")
        with self._lock:
            self._outages.append((row.id, fault))
        try:
            yield
        finally:
            with self._lock:
                self._outages.remove((row.id, fault))

    @contextmanager
    def _flight(self) -> Iterator[None]:
        with self._lock:
            self._in_flight += 1
            self.peak_in_flight = max(self.peak_in_flight, self._in_flight)
        try:
            yield
        finally:
            with self._lock:
                self._in_flight -= 1

    def _count(self, request: Request, *, beta: bool) -> WireResponse:
        if self._keeps_requests:
            self.counted.append(request)
        if not self._counts_tokens:
            return final_error("This simulator does not count tokens", 404)
        try:
            accepted = validate(request, self._models, self._pauses, beta=beta, counting=True)
        except Rejected as rejection:
            return self._reject(rejection)
        return json_response({"input_tokens": accepted.prompt.tokens})

    def _create(self, request: Request, *, beta: bool) -> WireResponse:
        try:
            request = self._threads.whole(request)
            number, accepted, item = self._accept(request, beta=beta, in_batch=False)
        except Rejected as rejection:
            return self._reject(rejection)
        try:
            return self._play(resolve(item, request), accepted)
        except Exception as error:
            logger.exception("The simulator's script failed at request %d", number)
            return script_failure(error)

    def _accept(self, request: Request, *, beta: bool, in_batch: bool) -> tuple[int, Accepted, ScriptItem]:
        """The request's number, and the script's item for it. Raises `Rejected`."""
        with self._lock:  # One step, so that `requests` is in the order that the script was used.
            if self._keeps_requests:
                self.requests.append(request)
            number = self._received = self._received + 1
            if in_batch:
                batches.check_params(request)
            accepted = validate(request, self._models, self._pauses, beta=beta, counting=False)
            faults = [fault for model_id, fault in self._outages if model_id == accepted.model.id]
            item = faults[-1] if faults else self._script.popleft() if self._script else self._respond
        if item is None:
            problem = f"The simulator's script ran out at request {number}. Add a reply, or pass respond=."
            item = Fault.status(400, message=problem, headers={"x-should-retry": "false"})
        return number, accepted, item

    def _serve(
        self, part: batches.Batches | managed.ManagedAgents, method: str, path: str, content: bytes, *, beta: bool
    ) -> WireResponse:
        try:
            return part.serve(method, path, content, beta=beta)
        except Rejected as rejection:
            return self._reject(rejection)

    def play(self, body: Json) -> Played:
        """A request that a hosted session makes, with all the room that its model has."""
        model = self._models.find(body["model"])
        request = Request(body | {"max_tokens": model.max_output_tokens if model else 1})
        try:
            _, accepted, item = self._accept(request, beta=False, in_batch=False)
            fault = played if isinstance(played := resolve(item, request), Fault) else None
            if fault and fault.kind in ("status", "expired"):
                return Played(None, Decimal(0), fault)
            reply = played if isinstance(played, Reply) else as_reply(played.reply or placeholder(request))
            self._charge(message := self._generate(reply, accepted), accepted)
            return Played(message, price(message, accepted.model), fault)
        except Rejected as rejection:
            response = self._reject(rejection)
        except Exception as error:
            logger.exception("The simulator's script failed in a session")
            response = script_failure(error)
        return Played(None, Decimal(0), Fault("status", code=400, body=json.loads(response.body)))

    def charge(self, usd: Decimal) -> None:
        with self._lock:
            self.bill = MONEY.add(self.bill, usd)

    def _answer_in_batch(self, request: Request, beta: bool) -> Json:
        """A request in a batch has no connection to lose, so any fault of one is an error of the server."""
        try:
            _, accepted, item = self._accept(request, beta=beta, in_batch=True)
            if isinstance(played := resolve(item, request), Reply):
                self._charge(message := self._generate(played, accepted, service_tier="batch"), accepted)
                return {"type": "succeeded", "message": message}
            if played.kind == "expired":
                return {"type": "expired"}
            response = error_response(played.code, played.body or error_body(error_type(500), "Simulated fault"), {})
        except Rejected as rejection:
            response = self._reject(rejection)
        except Exception as error:
            logger.exception("The simulator's script failed in a batch")
            response = script_failure(error)
        return {"type": "errored", "error": json.loads(response.body)}

    def _reject(self, rejection: Rejected) -> WireResponse:
        if self._keeps_requests:
            self.rejected.append(str(rejection))
        return final_error(str(rejection), rejection.status, rejection.error_code)

    def _play(self, item: Reply | Fault, accepted: Accepted) -> WireResponse:
        if isinstance(item, Fault):
            return self._play_fault(item, accepted)
        message = self._generate(item, accepted)
        response = stream_response(events_of(message)) if accepted.request.stream else json_response(message)
        self._charge(message, accepted)
        self._threads.hold(accepted.request, message)
        return response

    def _play_fault(self, fault: Fault, accepted: Accepted) -> WireResponse:
        request = accepted.request
        if fault.kind in ("status", "expired") or (fault.kind == "mid_stream" and not request.stream):
            return error_response(fault.code, fault.body, fault.headers)
        message = self._generate(placeholder(request) if fault.reply is None else as_reply(fault.reply), accepted)
        if request.stream and fault.kind in ("mid_stream", "cut_stream"):
            self._charge(_with_half_the_output(message), accepted)
            error_event = [fault.body] if fault.kind == "mid_stream" else []
            return stream_response(first_half(events_of(message)) + error_event)
        self._charge(message, accepted)
        if request.stream and fault.kind == "hang":
            return stream_response(first_half(events_of(message)), "hang")
        return WireResponse(ending=fault.kind if fault.kind in ("hang", "timeout") else "disconnect")

    def _generate(self, reply: Reply, accepted: Accepted, service_tier: str = "standard") -> Json:
        body, traits = accepted.request.body, accepted.traits
        with self._lock:
            usage = self._cache.use(accepted.prompt, accepted.breakpoints, traits.min_cached_tokens)
        region = body.get("inference_geo") or self._inference_geo or "global"
        usage |= {"service_tier": service_tier, "inference_geo": region if traits.regional_pricing else "not_available"}
        if body.get("speed"):
            usage["speed"] = body["speed"]
        message = generate(reply, accepted, usage)
        if service_tier == "batch" and reply.usage:
            message["usage"] = {"service_tier": service_tier, **reply.usage}
        if message["stop_reason"] in _RESUMABLE:
            self._pauses.add(ending(message["content"]))
        return message

    def _charge(self, message: Json, accepted: Accepted) -> None:
        self.charge(price(message, accepted.model))


def _parse(content: bytes) -> Request:
    """Anything but a JSON object reads as an empty one, which validation rejects."""
    try:
        body = json.loads(content)
    except ValueError:
        body = None
    return Request(body if isinstance(body, dict) else {})


def _with_half_the_output(message: Json) -> Json:
    usage = message["usage"]
    return {**message, "usage": {**usage, "output_tokens": ((usage.get("output_tokens") or 0) + 1) // 2}}
