"""Sends a recorded request to one model, through the meter and under the cap and recording of a comparison."""

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple, NoReturn, cast

from tierroute.benchmarks.cases.recorded_calls import RecordedCall
from tierroute.benchmarks.compare.trials.backend import TrialBackend
from tierroute.benchmarks.compare.trials.recording import Recording
from tierroute.benchmarks.compare.trials.spend_cap import Account
from tierroute.router.backend.protocol import Body, OnText, Response, Wrapper
from tierroute.router.backend.sdk import SdkBackend
from tierroute.router.meter.ledger import Queue
from tierroute.router.meter.meter import Meter, ModelCall
from tierroute.router.meter.quotas import Quotas
from tierroute.router.meter.reservations import cost_of
from tierroute.router.meter.retries.throttle import Throttles
from tierroute.router.store.lease import HeldLease
from tierroute.router.wrap.bounds import size_of
from tierroute.router.wrap.recent import Recent
from tierroute.router.wrap.request import AppRequest, for_model
from tierroute.schemas.journal import CallAnswered, CallFailed, CallReserved
from tierroute.schemas.models import Model, ModelTable
from tierroute.steps.costs.ceiling import OutputTokenRange, WorstCase
from tierroute.steps.outcomes import StepFailed

_RETRIES = 2
_NAMED = ("model", "max_tokens", "messages", "inference_geo")
"""What the backend itself reads of a request."""


class Unanswered(NamedTuple):
    """Why there is no reply. A request that `is_refused` is one that this model does not take."""

    reason: str
    is_refused: bool


class Sender:
    """Only ever sends the one request: no tool is run, and no conversation goes on."""

    def __init__(self, backend: SdkBackend, table: ModelTable, recording: Recording, concurrency: int) -> None:
        self._sdk, self._table, self._recording = backend, table, recording
        self._throttles = Throttles(concurrency, table)
        self.spent_usd = Decimal(0)
        self.simulated = False

    def worst_usd(self, call: RecordedCall, models: Sequence[Model]) -> Decimal:
        requests = ((model, self._request(call, model)) for model in models)
        return sum((_worst_usd(request, model) for model, request in requests), Decimal(0))

    async def send(self, call: RecordedCall, model: Model, account: Account) -> CallAnswered | Unanswered:
        """Raises `Halt` at the cap, and `StepFailed` if a call cost more than was reserved."""
        tape, ledger = self._recording.tape(model.id, call.run_id, 0), _Ledger(account)
        backend = TrialBackend(_AsTheAppSent(self._sdk), tape, account, salt="")
        request = self._request(call, model)
        # A reply that the cap cut short would count against the model, so `max_tokens` is never lowered.
        output = OutputTokenRange(*[request.settings["max_tokens"]] * 2)
        try:
            meter = Meter(backend, self._table, self._throttles, _RETRIES)
            reply = await meter.call(ModelCall(request, model, output), ledger)
        except StepFailed as failure:
            if failure.bars_models:
                raise
            status = backend.failure and backend.failure.status
            return Unanswered(failure.reason, is_refused=status == 400 or failure.subtype == "error_truncated")
        finally:
            self.spent_usd += ledger.usd
            backend.finish()
        self.simulated |= reply.simulated
        return Unanswered(f"{reply.model} answered in its place", is_refused=False) if reply.model else reply

    def _id_beside(self, call: RecordedCall, model: Model) -> str:
        """The id of a model in the geography that the recorded call kept to."""
        if self._table.find(call.model) is model:
            return call.model
        platform = self._sdk.platform
        return str(platform.for_sending({"model": model.id}, platform.geography_of(call.model))["model"])

    def _request(self, call: RecordedCall, model: Model) -> AppRequest:
        body = {name: value for name, value in call.request.items() if name != "stream"}
        body = for_model(body, self._id_beside(call, model), model)
        if region := call.policy and call.policy.region:
            body = self._sdk.platform.for_sending(body, region)
        return _Request(body, model, size_of(body, Recent()))


class _Request(AppRequest):
    def prompt(self) -> Body:
        """What needs a beta to be sent needs it to be counted."""
        return super().prompt() | {"betas": self.settings.get("betas")}


def _worst_usd(request: AppRequest, model: Model) -> Decimal:
    worst = WorstCase.of(model, request.input_bound, caches_for_an_hour=request.caches_for_an_hour)
    return worst.usd(request.settings["max_tokens"])


class _AsTheAppSent(Wrapper):
    """An app's request may have betas and options that `messages.create` has no argument for."""

    async def open(self) -> None:
        await self.wrapped.open()

    async def send(self, request: Body, *, on_text: OnText | None = None, region: str | None = None) -> Response:
        return await self.wrapped.send(_as_arguments(request), region=region)

    async def count_tokens(self, prompt: Body, *, region: str | None = None) -> int | None:
        return await self.wrapped.count_tokens(_as_arguments(prompt), region=region)


def _as_arguments(request: Body) -> Body:
    named = {name: value for name, value in request.items() if name in _NAMED}
    rest = {name: value for name, value in request.items() if name not in (*_NAMED, "betas")}
    betas = {"anthropic-beta": ",".join(request["betas"])} if request.get("betas") else {}
    return named | {"extra_body": rest, "extra_headers": betas}


class _Ledger:
    """A call that has no budget of its own. The account holds it to the cap as it is sent."""

    seconds_left = math.inf
    quotas = Quotas(cast(HeldLease, None), (), None, None)

    def __init__(self, account: Account) -> None:
        self._account, self.queue = account, Queue()
        self.usd = self._refused_usd = Decimal(0)

    def first_to_expire(self) -> NoReturn:
        raise AssertionError("it has no deadline")

    def accounts(self, worst: WorstCase | None = None) -> tuple[()]:
        return ()

    def open(self, reserved: CallReserved) -> None:
        self._refused_usd = self._account.refused_usd
        self._account.saw(reserved)

    def close(self, reserved: CallReserved, outcome: CallAnswered | CallFailed) -> None:
        self._account.saw(outcome)
        if self._account.refused_usd == self._refused_usd:  # Or the cap kept it back.
            self.usd += cost_of(reserved, outcome)

    async def commit(self) -> None:
        """The account writes to the recording itself."""
