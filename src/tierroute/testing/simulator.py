"""The simulator as a test holds it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from tierroute.schemas.models import Model, ModelTable
from tierroute.testing.api.batches import SimulatedBatch
from tierroute.testing.api.managed.session import SimulatedSession
from tierroute.testing.api.service import Api
from tierroute.testing.request import Request
from tierroute.testing.script import Fault, ScriptItem, as_reply

if TYPE_CHECKING:
    import anthropic

# Given outright, so that the SDK takes neither from the environment. Nothing ever connects to this address.
_SDK_OPTIONS: dict[str, Any] = {"api_key": "simulated", "base_url": "http://127.0.0.1:9"}


class Simulator:
    """A stand-in for the Messages API that rejects what the API rejects and keeps its own bill.

    Each valid request takes the next item of `script`, and `respond` answers once those are used up. `latency` is
    in seconds per request. `inference_geo` plays a workspace's default region, and `model_table` adds models.
    Without `keep_requests`, `requests`, `counted` and `rejected` stay empty, so that a long batch fits in memory.
    A message batch takes `batch_seconds`. `batch_faults` has, by endpoint, a fault or `None` for each of its calls.
    `session_faults` is the same for the sessions of Managed Agents, whose model requests take the script's items too.
    """

    def __init__(
        self,
        *script: ScriptItem,
        respond: Callable[[Request], ScriptItem] | None = None,
        latency: float = 0.0,
        count_tokens: bool = True,
        inference_geo: str | None = None,
        model_table: Iterable[Model] = (),
        keep_requests: bool = True,
        batch_seconds: float = 0.0,
        batch_faults: Mapping[str, Iterable[Fault | None]] | None = None,
        session_faults: Mapping[str, Iterable[Fault | None]] | None = None,
    ) -> None:
        self._api = Api(
            [item if callable(item) or isinstance(item, Fault) else as_reply(item) for item in script],
            respond=respond,
            latency=latency,
            count_tokens=count_tokens,
            inference_geo=inference_geo,
            models=ModelTable(model_table),
            keep_requests=keep_requests,
            batch_seconds=batch_seconds,
            batch_faults=batch_faults or {},
            session_faults=session_faults or {},
        )

    def client(self, **sdk_options: Any) -> "anthropic.Anthropic":
        """The real SDK, connected in process."""
        import anthropic
        import httpx2

        from tierroute.testing.transports.in_process import SyncTransport

        http_client = httpx2.Client(transport=SyncTransport(self._api), trust_env=False)
        return anthropic.Anthropic(http_client=http_client, **(_SDK_OPTIONS | sdk_options))

    def async_client(self, **sdk_options: Any) -> "anthropic.AsyncAnthropic":
        """The real async SDK, connected in process. It works in any event loop."""
        import anthropic
        import httpx2

        from tierroute.testing.transports.in_process import AsyncTransport

        http_client = httpx2.AsyncClient(transport=AsyncTransport(self._api), trust_env=False)
        return anthropic.AsyncAnthropic(http_client=http_client, **(_SDK_OPTIONS | sdk_options))

    def serve(self) -> AbstractContextManager[str]:
        """Serve HTTP on a free loopback port for the length of a `with` block, and give the base URL."""
        from tierroute.testing.transports.server import serve

        return serve(self._api)

    def end_batches(self) -> None:
        """End every message batch now, however long `batch_seconds` is."""
        self._api.batches.end_due(everything=True)

    @property
    def batches(self) -> list[SimulatedBatch]:
        """Every message batch that was created, oldest first."""
        self._api.batches.end_due()
        return self._api.batches.accepted

    @property
    def sessions(self) -> list[SimulatedSession]:
        """Every session of Managed Agents that was created, oldest first. Deleted ones are among them."""
        self._api.managed.advance()
        return list(self._api.managed.sessions.values())

    def outage(self, model: str, fault: Fault | None = None) -> AbstractContextManager[None]:
        """Fail each request to this model for the length of a `with` block, by default with 529. The script waits."""
        return self._api.outage(model, fault or Fault.status(529))

    @property
    def requests(self) -> list[Request]:
        """Every request for a message, rejected ones too."""
        return self._api.requests

    @property
    def counted(self) -> list[Request]:
        """Every request to count tokens."""
        return self._api.counted

    @property
    def rejected(self) -> list[str]:
        """Why each invalid request was rejected."""
        return self._api.rejected

    @property
    def bill(self) -> Decimal:
        """The total so far, in US dollars."""
        self._api.batches.end_due()  # A batch is billed whether or not anyone asks for its results.
        self._api.managed.advance()
        return self._api.bill

    @property
    def peak_in_flight(self) -> int:
        """The most requests for a message that were open at once."""
        return self._api.peak_in_flight
