"""The simulated Message Batches endpoints. A batch's requests are answered when it ends, and its results shuffled."""

import json
import random
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qsl

from tierroute.testing.request import Request
from tierroute.testing.script import Fault
from tierroute.testing.wire.blocks import Json, new_id
from tierroute.testing.wire.errors import Rejected
from tierroute.testing.wire.responses import WireResponse, error_response, json_response

PATH = "/v1/messages/batches"
MAX_REQUESTS, MAX_BYTES = 100_000, 256_000_000
_DAY = 24 * 3600
_CUSTOM_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_ENDPOINTS = {
    ("POST", False, ""): "create",
    ("GET", False, ""): "list",
    ("GET", True, ""): "retrieve",
    ("DELETE", True, ""): "delete",
    ("POST", True, "cancel"): "cancel",
    ("GET", True, "results"): "results",
}


@dataclass
class SimulatedBatch:
    """One batch that the simulator has accepted. `counts` has its results by type, once it has ended."""

    id: str
    size: int
    created_at: float
    counts: Counter[str] = field(default_factory=Counter)
    cancelled_at: float | None = None
    ended_at: float | None = None


class Batches:
    """The batches of one workspace. `answer` gives the result of one request, and bills it."""

    def __init__(
        self, answer: Callable[[Request, bool], Json], seconds: float, faults: Mapping[str, Iterable[Fault | None]]
    ) -> None:
        if unknown := faults.keys() - _ENDPOINTS.values():
            raise ValueError(
                f"batch_faults: there is no endpoint {min(unknown)!r}, only {', '.join(_ENDPOINTS.values())}"
            )
        self.accepted: list[SimulatedBatch] = []
        self._answer, self._seconds = answer, seconds
        self._faults = {name: deque(given) for name, given in faults.items()}
        self._listed: dict[str, SimulatedBatch] = {}
        self._unanswered: dict[str, tuple[list[Json], bool]] = {}
        self._results: dict[str, bytes] = {}
        self._lock = threading.RLock()

    def serve(self, method: str, path: str, content: bytes, *, beta: bool) -> WireResponse:
        """Raises `Rejected`. A fault that is no HTTP error strikes once the endpoint has done its work."""
        route, _, query = path.partition(PATH)[2].partition("?")
        batch_id, _, action = route.removeprefix("/").partition("/")
        if (endpoint := _ENDPOINTS.get((method, bool(batch_id), action))) is None:
            raise Rejected(f"The simulator does not serve {method} {path}", status=404)
        with self._lock:
            fault = faults.popleft() if (faults := self._faults.get(endpoint)) else None
            if fault and fault.kind in ("status", "mid_stream", "expired"):
                return error_response(fault.code, fault.body, fault.headers)
            self.end_due()
            if endpoint == "create":
                response = self._create(content, beta)
            else:
                response = self._act_on(batch_id, endpoint) if batch_id else self._list(dict(parse_qsl(query)))
        if fault and fault.kind == "cut_stream":
            return replace(response, body=response.body[: len(response.body) // 2])
        if fault:
            return WireResponse(ending=fault.kind if fault.kind in ("hang", "timeout") else "disconnect")
        return response

    def end_due(self, *, everything: bool = False) -> None:
        """Time passes only when somebody looks, so no thread is needed."""
        with self._lock:
            for batch in [self._listed[batch_id] for batch_id in self._unanswered]:
                if everything or batch.cancelled_at or time.time() >= batch.created_at + self._seconds:
                    self._end(batch)

    def _create(self, content: bytes, beta: bool) -> WireResponse:
        requests = _requests_in(content)
        batch = SimulatedBatch(new_id("msgbatch"), len(requests), time.time())
        self.accepted.append(batch)
        self._listed[batch.id], self._unanswered[batch.id] = batch, (requests, beta)
        return json_response(_described(batch))

    def _list(self, query: Mapping[str, str]) -> WireResponse:
        limit, ids = query.get("limit", "20"), list(reversed(self._listed))
        if not (limit.isdecimal() and 1 <= int(limit) <= 1000):
            raise Rejected("limit: Input should be between 1 and 1000")
        if before := query.get("before_id"):
            ids = ids[: ids.index(self._find(before).id)]
        elif after := query.get("after_id"):
            ids = ids[ids.index(self._find(after).id) + 1 :]
        page = ids[-int(limit) :] if before else ids[: int(limit)]
        ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
        data = [_described(self._listed[each]) for each in page]
        return json_response({"data": data, "has_more": len(page) < len(ids), **ends})

    def _act_on(self, batch_id: str, endpoint: str) -> WireResponse:
        batch = self._find(batch_id)
        if endpoint in ("results", "delete") and not batch.ended_at:
            raise Rejected(f"Batch {batch_id} has not ended")
        if endpoint == "results":
            response = json_response({})
            headers = {**response.headers, "content-type": "application/x-jsonl"}
            return replace(response, headers=headers, body=self._results[batch_id])
        if endpoint == "delete":
            del self._listed[batch_id], self._results[batch_id]
            return json_response({"id": batch_id, "type": "message_batch_deleted"})
        if endpoint == "cancel" and not batch.ended_at:
            batch.cancelled_at = time.time()
        return json_response(_described(batch))

    def _find(self, batch_id: str) -> SimulatedBatch:
        if batch_id not in self._listed:
            raise Rejected(f"There is no batch {batch_id}", status=404)
        return self._listed[batch_id]

    def _end(self, batch: SimulatedBatch) -> None:
        """A batch that is cancelled has answered as large a share of its requests as of its time has passed."""
        if batch.id not in self._unanswered:  # A script's callable has looked at the simulator.
            return
        requests, beta = self._unanswered.pop(batch.id)
        share = (batch.cancelled_at - batch.created_at) / self._seconds if batch.cancelled_at and self._seconds else 1
        lines = []
        for number, each in enumerate(requests, 1):
            is_reached = number <= share * batch.size
            result = self._answer(Request(each["params"]), beta) if is_reached else {"type": "canceled"}
            batch.counts[result["type"]] += 1
            lines.append(json.dumps({"custom_id": each["custom_id"], "result": result}, ensure_ascii=False) + "\n")
        random.Random(len(lines)).shuffle(lines)
        self._results[batch.id], batch.ended_at = "".join(lines).encode(errors="backslashreplace"), time.time()


def check_params(request: Request) -> None:
    """What a direct call may have, and a request in a batch may not."""
    for name in ("stream", "speed", "thread", "cache_hint", "context_hint", "fallbacks"):
        if request.body.get(name):
            raise Rejected(f"{name}: not supported in a batch")
    if request.body.get("max_tokens") == 0:
        raise Rejected("max_tokens: 0 is not supported in a batch")


def _requests_in(content: bytes) -> list[Json]:
    """Only the envelope is checked now. A bad request shows when the batch ends."""
    if len(content) > MAX_BYTES:
        raise Rejected(f"A batch can have {MAX_BYTES} bytes at most", status=413)
    try:
        requests: Any = json.loads(content)["requests"]
        ids = [each["custom_id"] for each in requests if isinstance(each["params"], dict)]
    except (ValueError, LookupError, TypeError):
        raise Rejected("requests: expected a list of objects with custom_id and params") from None
    if not 1 <= len(ids) == len(requests) <= MAX_REQUESTS:
        raise Rejected(f"requests: expected 1 to {MAX_REQUESTS} objects with custom_id and params")
    if not all(isinstance(each, str) and _CUSTOM_ID.fullmatch(each) for each in ids):
        raise Rejected(f"requests: a custom_id should match pattern '^{_CUSTOM_ID.pattern}$'")
    if len(set(ids)) < len(ids):
        raise Rejected("requests: custom_ids must be unique within a batch")
    return list(requests)


def _described(batch: SimulatedBatch) -> Json:
    """Like the API, it shows no progress before the end."""
    counts = {
        kind: batch.counts[kind] if batch.ended_at else 0 for kind in ("succeeded", "errored", "canceled", "expired")
    }
    return {
        "id": batch.id,
        "type": "message_batch",
        "processing_status": "ended" if batch.ended_at else "canceling" if batch.cancelled_at else "in_progress",
        "request_counts": {"processing": 0 if batch.ended_at else batch.size, **counts},
        "created_at": _stamp(batch.created_at),
        "expires_at": _stamp(batch.created_at + _DAY),
        "ended_at": _stamp(batch.ended_at),
        "cancel_initiated_at": _stamp(batch.cancelled_at),
        "archived_at": None,
        "results_url": f"{PATH}/{batch.id}/results" if batch.ended_at else None,
    }


def _stamp(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
