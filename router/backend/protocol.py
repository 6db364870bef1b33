"""What a router needs from whatever answers its requests."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import Any, Protocol

from tierroute.router.backend.errors import ApiFailure
from tierroute.schemas.models import REGIONAL_MULTIPLIER

Body = dict[str, Any]
OnText = Callable[[str], None]

ANYWHERE = "global"
"""The region that limits nothing."""


@dataclass(frozen=True)
class Response:
    """A backend's answer to one request.

    Attributes:
        message: The JSON of a message of the Messages API. The call is priced by its `usage`.
        simulated: Whether it is made up. Results then say so.
        regional: Whether the call is billed at the regional price, which is the usual one times `regional_multiplier`.
    """

    message: Any
    _: KW_ONLY
    simulated: bool = False
    regional: bool = False
    regional_multiplier: Decimal = REGIONAL_MULTIPLIER


class Backend(Protocol):
    """Whatever answers a router's requests. Give one as `Router(client=...)`.

    It makes one attempt at one request. Budgets, quotas and retries are the router's. A subclass need only write
    `send`. One that passes requests on to another backend keeps that in an attribute named `wrapped`, where the router
    finds the SDK client's address and tracing options.
    """

    async def open(self) -> None:
        """Get ready. It is called each time that a run starts or resumes, and by raising it refuses that run."""

    @abstractmethod
    async def send(self, request: Body, *, on_text: OnText | None = None, region: str | None = None) -> Response:
        """Answer a request of the Messages API, or raise `ApiFailure`. Any other error counts as possibly billed.

        Args:
            on_text: Takes the reply's text piece by piece, if somebody is listening.
            region: Where inference must stay. It is always one for which `keeps_region` is true.
        """

    async def count_tokens(self, prompt: Body, *, region: str | None = None) -> int | None:
        """The input tokens of a request that has no `max_tokens`, or `None` if they cannot be counted for free."""
        return None

    def keeps_region(self, region: str, model: str) -> bool:
        """Whether this model's inference is sure to stay in that region. Only `True` lets a data policy name it."""
        return False


class RouterBackend(Backend):
    """A backend as a router holds it: one that fails only in known ways, and says what it can of its server."""

    @property
    def allows_fallback(self) -> bool:
        """Whether a failing model's requests may go to another. Not where it is that model which is being measured."""
        return True

    @property
    @abstractmethod
    def address(self) -> str:
        """Tells one server's recorded replies from another's. It is empty for the default client."""

    @property
    @abstractmethod
    def provider(self) -> str:
        """OpenTelemetry's `gen_ai.provider.name`, as in the SDK's own spans."""

    @property
    @abstractmethod
    def open_telemetry(self) -> Mapping[str, Any]:
        """The SDK client's option of that name."""

    @abstractmethod
    def regional_multiplier(self, model_id: str) -> Decimal:
        """The most that the prices are multiplied by if a call is regional."""

    @abstractmethod
    def region_problem(self, region: str, model_id: str) -> str | None:
        """Why this model's inference cannot be kept in that region, and what to change. Sends nothing."""

    async def admit_hosted_call(self) -> None:
        """Called in place of `send` for a reserved request that a hosted session makes. It refuses by raising."""

    def keeps_region(self, region: str, model: str) -> bool:
        return self.region_problem(region, model) is None

    def require_region(self, region: str | None, model_id: str) -> None:
        if region is not None and (problem := self.region_problem(region, model_id)):
            raise ApiFailure(problem, retryable=False, maybe_billed=False)


class Wrapper(RouterBackend):
    """The base of a backend that stands in front of another, and so has the same server."""

    def __init__(self, wrapped: RouterBackend) -> None:
        self.wrapped = wrapped

    @property
    def allows_fallback(self) -> bool:
        return self.wrapped.allows_fallback

    @property
    def address(self) -> str:
        return self.wrapped.address

    @property
    def provider(self) -> str:
        return self.wrapped.provider

    @property
    def open_telemetry(self) -> Mapping[str, Any]:
        return self.wrapped.open_telemetry

    def regional_multiplier(self, model_id: str) -> Decimal:
        return self.wrapped.regional_multiplier(model_id)

    def region_problem(self, region: str, model_id: str) -> str | None:
        return self.wrapped.region_problem(region, model_id)

    async def admit_hosted_call(self) -> None:
        await self.wrapped.admit_hosted_call()
