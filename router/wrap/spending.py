"""What a wrapped client or a block of code has spent in this process, and its budget."""

import logging
import os
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple
from weakref import WeakSet

from tierroute.router.run.requests import valid_name, valid_tags, valid_tenant
from tierroute.schemas.errors import InputError
from tierroute.schemas.journal import CallAnswered, CallFailed, CallReserved
from tierroute.schemas.limits import Budget
from tierroute.schemas.money import MONEY
from tierroute.schemas.results import ReceiptLine, Usage
from tierroute.steps.costs.ceiling import Account, Spend
from tierroute.steps.state.records import ModelRequest

logger = logging.getLogger("tierroute")

_USAGE_FIELDS = tuple(Usage.model_fields)
_LEFT_BEHIND = (
    "a `metered` block ended in another context than it began in, so its name and budget did not hold after its first "
    "`yield`; FastAPI runs each step of a sync generator or dependency that way, so make it async"
)


class Labels(NamedTuple):
    """What a call is booked under."""

    name: str | None = None
    tenant: str | None = None
    tags: Mapping[str, str] = {}

    @classmethod
    def checked(cls, name: str | None, tenant: str | None, tags: Mapping[str, str] | None) -> "Labels":
        return cls(None if name is None else valid_name(name, "name"), valid_tenant(tenant), valid_tags(tags))

    def under(self, other: "Labels") -> "Labels":
        """With all that the other one sets in place of its own."""
        return Labels(other.name or self.name, other.tenant or self.tenant, {**self.tags, **other.tags})


@dataclass
class _Line:
    """A line of a receipt while it grows."""

    calls: int = 0
    usd: Decimal = Decimal(0)
    unconfirmed_calls: int = 0
    unconfirmed_usd: Decimal = Decimal(0)
    usage: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_USAGE_FIELDS, 0))

    def add(self, request: ModelRequest) -> None:
        self.calls += 1
        if isinstance(reply := request.outcome, CallAnswered):
            self.usd = MONEY.add(self.usd, reply.usd)
            for name, count in vars(reply.usage).items():
                self.usage[name] += count
        else:
            self.usd = MONEY.add(self.usd, request.reserved.usd)
            self.unconfirmed_calls += 1
            self.unconfirmed_usd = MONEY.add(self.unconfirmed_usd, request.reserved.usd)

    def as_receipt_line(self, name: str, model: str) -> ReceiptLine:
        usage = Usage(**self.usage)
        return ReceiptLine(
            step=name,
            model=model,
            calls=self.calls,
            usage=usage,
            cache_hit_rate=usage.cache_hit_rate,
            cost_usd=self.usd,
            unconfirmed_calls=self.unconfirmed_calls,
            unconfirmed_usd=self.unconfirmed_usd,
        )


class Tally:
    """The calls of one client or block, for any number of threads and event loops."""

    def __init__(self, budget: Budget | None, owner: str) -> None:
        if not isinstance(budget, Budget | None):
            raise InputError(f"budget must be a Budget, such as Budget(usd=5), not {type(budget).__name__}")
        if budget and (budget.turns is not None or budget.seconds is not None):
            raise InputError("the budget of a wrapped client or a block has only usd and tokens, not turns or seconds")
        self.budget = None if budget is None or (budget.usd is None and budget.tokens is None) else budget
        self.turn = threading.Lock()
        """Held by the call that is reserving."""
        self.simulated = False
        self._owner = owner
        self._spend = Spend()
        self._lines: dict[tuple[str, str], _Line] = {}
        self._lock = threading.Lock()
        _tallies.add(self)

    def account(self) -> Account:
        with self._lock:
            return Account(self.budget or Budget(), self._spend.after(0), whole_run=True, owner=self._owner)

    def open(self, reserved: CallReserved) -> ModelRequest:
        with self._lock:
            return ModelRequest(reserved.step, reserved, [self._spend] if self.budget else [])

    def close(self, request: ModelRequest, outcome: CallAnswered | CallFailed) -> None:
        with self._lock:
            request.close(outcome)
            self.simulated |= outcome.simulated
            if isinstance(outcome, CallAnswered) or outcome.unconfirmed:
                key = (request.step, request.model)
                (self._lines.get(key) or self._lines.setdefault(key, _Line())).add(request)

    def receipt(self) -> list[ReceiptLine]:
        with self._lock:
            return [line.as_receipt_line(*key) for key, line in self._lines.items()]

    def after_fork(self) -> None:
        """The parent's open calls never end here, so they count in full, and its threads' locks are never released."""
        spend = self._spend
        self._spend = Spend(MONEY.add(spend.usd, spend.reserved_usd), spend.tokens + spend.reserved_tokens)
        self.turn, self._lock = threading.Lock(), threading.Lock()


def _after_fork() -> None:
    for tally in _tallies:
        tally.after_fork()


_tallies: WeakSet[Tally] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Spending:
    """What a wrapped client, or a block of code, has spent so far in this process. A stream counts once it ends."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    @property
    def cost_usd(self) -> Decimal:
        total = Decimal(0)
        for line in self.receipt:
            total = MONEY.add(total, line.cost_usd)
        return total

    @property
    def receipt(self) -> list[ReceiptLine]:
        """A line for each name and model. The name is the line's `step`."""
        return self._tally.receipt()

    @property
    def simulated(self) -> bool:
        """Whether any reply came from the simulator."""
        return self._tally.simulated

    def __repr__(self) -> str:
        calls = sum(line.calls for line in self.receipt)
        return f"<Spending ${self.cost_usd:.6f} in {calls} calls{', simulated' * self.simulated}>"


class Block(NamedTuple):
    """One `metered` block."""

    labels: Labels
    tally: Tally


BLOCKS: ContextVar[tuple[Block, ...]] = ContextVar("tierroute_blocks", default=())
"""Those that the code is in, from the outside in."""


class Metered:
    """What `metered` gives. It is no decorator, since around an async function that would end before the calls."""

    def __init__(self, labels: Labels, tally: Tally) -> None:
        self._block = Block(labels, tally)
        self._is_open = False

    def __enter__(self) -> Spending:
        if self._is_open:
            raise InputError("this block is already open: call metered() for each `with`")
        self._is_open = True
        BLOCKS.set((*BLOCKS.get(), self._block))
        return Spending(self._block.tally)

    def __exit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        """In a generator, a block can end out of turn, or in another context than it began in."""
        self._is_open, blocks = False, BLOCKS.get()
        if self._block in blocks:
            BLOCKS.set(tuple(each for each in blocks if each is not self._block))
        elif kind is not GeneratorExit:
            logger.warning(_LEFT_BEHIND)

    async def __aenter__(self) -> Spending:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None = None, *_: object) -> None:
        self.__exit__(kind)


def metered(
    *,
    name: str | None = None,
    tenant: str | None = None,
    tags: Mapping[str, str] | None = None,
    budget: Budget | None = None,
) -> Metered:
    """Book the calls that wrapped clients make within a `with` block under this name, tenant and tags.

    It works in sync and async code alike, and holds for the tasks that the block starts. Blocks can be nested.

    Args:
        budget: A ceiling on those calls together.
    """
    return Metered(Labels.checked(name, tenant, tags), Tally(budget, "the block's"))
