"""What a client was wrapped with, once its options are checked, and what all its calls share."""

import copy
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import StrictBool

from tierroute.router.backend.clouds import Platform, platform_of
from tierroute.router.backend.protocol import ANYWHERE
from tierroute.router.meter.retries.throttle import MAX_IN_FLIGHT, Throttle, Throttles
from tierroute.router.tiers import tiers_of
from tierroute.router.wrap.books import Books
from tierroute.router.wrap.recent import Recent
from tierroute.router.wrap.spending import Labels, Tally
from tierroute.schemas.errors import WorkflowError
from tierroute.schemas.fallback import Fallback, FallbackModel
from tierroute.schemas.limits import DataPolicy, Quota
from tierroute.schemas.models import TIERS, Model, ModelTable
from tierroute.schemas.spec import TAKES_ONE_ARGUMENT, Spec, repeats, suggest

logger = logging.getLogger("tierroute")


@dataclass(frozen=True, kw_only=True)
class Options(Spec):
    """The options of `wrap` that have a type to check."""

    quotas: Sequence[Quota]
    data_policy: DataPolicy | None
    model_table: Sequence[Model]
    check: Annotated[Callable[[Any], Any], TAKES_ONE_ARGUMENT] | None
    record: StrictBool

    def over(self, inner: "Options") -> "Options":
        """For a client that is wrapped again. The inner wrap keeps its own quotas."""
        table, policy = [*inner.model_table, *self.model_table], self.data_policy or inner.data_policy
        return replace(self, model_table=table, data_policy=policy, check=self.check or inner.check)

    def fault(self, problem: str, *option: str | int) -> WorkflowError:
        return WorkflowError(problem, option=option)


class _Unthrottled(Throttle, Throttles):
    """The app decides how many calls it makes at once, and the SDK how long to wait after a 429. Breakers stay."""

    def __init__(self, table: ModelTable) -> None:
        Throttles.__init__(self, MAX_IN_FLIGHT, table)

    def of(self, model_id: str) -> Throttle:
        return self

    async def enter(self, seconds_left: Callable[[], float]) -> int:
        return 0

    def leave(self, *, answered: bool) -> None:
        pass

    def slow_down(self, ticket: int, seconds: float) -> None:
        pass


@dataclass(kw_only=True)
class WrapSetup:
    """One `wrap`. The copies of its client share it."""

    options: Options
    labels: Labels
    version: str | None
    books: Books | None
    tally: Tally
    platform: Platform
    address: str
    is_async: bool
    models: Sequence[str] | None
    fallback: Mapping[str, Sequence[str]] | None
    recent: Recent = field(default_factory=Recent)

    def __post_init__(self) -> None:
        """Raises `WorkflowError`."""
        options = self.options
        self.table = ModelTable(options.model_table)
        self.throttles: Throttles = _Unthrottled(self.table)
        policy = options.data_policy or DataPolicy()
        self.region = None if policy.region == ANYWHERE else policy.region
        self.allowed = [self._found(name, "data_policy").model.id for name in policy.models or ()]
        self.has_policy = bool(self.allowed or self.region)
        self.fallbacks = Fallback(self.fallback, self.table, policy)
        self.tiers = self._tiers()
        self._warned: set[str] = set()
        for _, name in repeats(quota.name for quota in options.quotas):
            raise options.fault(f"quotas: two are named {name!r}", "quotas")
        for fallback in (each for chain in self.fallbacks.chains.values() for each in chain):
            self._require_allowed(fallback.id, "fallback")
        if inspect.iscoroutinefunction(options.check) and not self.is_async:
            raise options.fault("check: a sync client cannot await it; give a plain function", "check")
        if options.record and not (self.books and self.books.is_given):
            raise options.fault("record: give a store to keep the calls in", "record")

    def for_client(self, client: Any) -> "WrapSetup":
        """For a copy of the client, which may have another region. It shares all that is spent and remembered."""
        platform, address = platform_of(client), str(client.base_url)
        if (vars(platform), address) == (vars(self.platform), self.address):
            return self
        moved = copy.copy(self)
        moved.platform, moved.address = platform, address
        moved.tiers = moved._tiers() if self.models is None else self.tiers
        return moved

    def policy_problem(self, model_id: str) -> str | None:
        row = self.table.find(model_id)
        if self.allowed and not (row and row.id in self.allowed):
            return f"the data policy allows {', '.join(self.allowed)}, and not {model_id}"
        return self.platform.region_problem(self.region, model_id) if self.region else None

    def unpriced(self, model_id: str) -> Model:
        """A row for a model that has none, at the highest prices."""
        return replace(self.table.dearest, id=model_id)

    def warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < 1000:
            self._warned.add(message)
            logger.warning("%s", message)

    def _tiers(self) -> dict[str, FallbackModel]:
        """Of the default tiers, those that the data policy allows."""
        if self.models is None:
            usual = {name: self._found(name, "models") for name in TIERS}
            return {name: tier for name, tier in usual.items() if not self.policy_problem(tier.id)}
        tiers = {name: self._found(model, "models") for name, model in tiers_of(self.models).items()}
        for tier in tiers.values():
            self._require_allowed(tier.id, "models")
        return tiers

    def _found(self, name: str, option: str) -> FallbackModel:
        if not (row := self.table.find(name)):
            raise self.options.fault(f"{option}: there is no model {name!r}; {suggest(name, self.table.names)}", option)
        return FallbackModel(self.table.wire_id(name), row)

    def _require_allowed(self, model_id: str, option: str) -> None:
        if problem := self.policy_problem(model_id):
            raise self.options.fault(f"{option}: {problem}", option)
