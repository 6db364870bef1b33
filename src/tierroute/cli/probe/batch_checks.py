"""What tierroute assumes of the Message Batches API. These wait for their batches, which can take an hour or more."""

import secrets
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property

from tierroute.cli.probe.checks import SAY_OK, Broken
from tierroute.cli.probe.session import ProbeSession, Skip
from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.message_batches import BatchEndpoints, Outcome, RemoteBatch
from tierroute.router.backend.protocol import Response
from tierroute.router.backend.sdk import SdkBackend
from tierroute.router.run.events import in_sync
from tierroute.router.threads import wait_for
from tierroute.schemas.errors import TierrouteError
from tierroute.schemas.results import Failure
from tierroute.steps.costs.ceiling import dollars
from tierroute.steps.kinds.model import Prompt

_ITEMS = 2
# No model can answer it, so it costs nothing whatever becomes of its batch.
_INVALID = {"model": "claude-haiku-5-5", "max_tokens": 1, "messages": []}


@dataclass
class BatchChecks:
    """One paid batch of two requests through a router, and two free ones through the endpoints themselves."""

    session: ProbeSession
    poll_seconds: float
    _nonce: str = field(default_factory=lambda: secrets.token_hex(6))
    _free: list[RemoteBatch] = field(default_factory=list)

    @property
    def by_name(self) -> dict[str, Callable[[ProbeSession], str]]:
        checks = {"listing": self.listing, "results": self.results, "errors": self.errors, "cancel": self.cancel}
        return {f"batch_{name}": lambda _, check=check: check() for name, check in checks.items()}  # type: ignore[misc]

    def listing(self) -> str:
        created = self._create("listed")
        self._free.append(created)
        page, _, _ = wait_for(self._api.page(100))
        if (found := next((each for each in page if each.id == created.id), None)) is None:
            raise Broken("a new batch was not listed at once")
        if found.size != _ITEMS:
            raise Broken(f"a batch of {_ITEMS} requests was listed with {found.size}")
        if (times := [each.created_at for each in page]) != sorted(times, reverse=True):
            raise Broken("the list is not newest first")
        return "a new batch was listed at once, with its size, in a list that is newest first"

    def results(self) -> str:
        step = Prompt("batch", model="haiku", effort="low", max_tokens=1024, max_repairs=0)
        try:
            results, batch_ids = self.session.map(step, [SAY_OK] * _ITEMS, self.poll_seconds)
        except TierrouteError as error:
            raise Broken(str(error)) from None
        if failure := next((each for each in results if isinstance(each, Failure)), None):
            raise Broken(failure.reason)
        replies = [each for batch_id in batch_ids for each in self._outcomes(batch_id).values()]
        tiers = {each.message["usage"].get("service_tier") for each in replies if isinstance(each, Response)}
        if tiers != {"batch"}:
            raise Broken(f"the replies name the service tier {tiers!r:.60}, and so are priced in full")
        cost = dollars(sum(each.cost_usd for each in results[1:]) + results[0].cost_usd)
        return f"{_ITEMS} replies reached their runs at the batch price, {cost}"

    def errors(self) -> str:
        if not self._free:
            raise Skip("no batch could be created")
        outcomes = self._outcomes(self._free[0].id)
        if sorted(outcomes) != self._ids("listed"):
            raise Broken(f"the results have the ids {sorted(outcomes)!r:.120}")
        if not all(isinstance(each, ApiFailure) and each.status == 400 for each in outcomes.values()):
            raise Broken("an invalid request did not end as an invalid_request_error")
        return "each invalid request was accepted, and then errored under its own id"

    def cancel(self) -> str:
        batch = self._create("cancelled")
        if not wait_for(self._api.cancel(batch.id)).is_cancelled:
            raise Skip("the batch had ended before it could be cancelled")
        if len(outcomes := self._outcomes(batch.id)) != _ITEMS:
            raise Broken(f"a cancelled batch of {_ITEMS} requests had {len(outcomes)} results")
        return "a cancelled batch ended, with a result for each request"

    @cached_property
    def _api(self) -> BatchEndpoints:
        return BatchEndpoints(SdkBackend(self.session.client))

    def _ids(self, name: str) -> list[str]:
        return [f"{self._nonce}-{name}-{number}" for number in range(_ITEMS)]

    def _create(self, name: str) -> RemoteBatch:
        self.session.require_in_reach()
        return wait_for(self._api.create([self._api.encoded(each, _INVALID, None) for each in self._ids(name)]))

    def _outcomes(self, batch_id: str) -> dict[str, Outcome]:
        while not (batch := wait_for(self._api.retrieve(batch_id))).has_ended:
            time.sleep(self.poll_seconds)
        with closing(in_sync(self._api.results(batch))) as results:
            return dict(results)
