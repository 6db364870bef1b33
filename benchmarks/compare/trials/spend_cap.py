"""The cap on a whole comparison, which a recording carries from one pass to the next.

A request's worst case is on disk before the request is sent, and its cost takes that line's place once it is known.
So however a pass ends, the recording holds at least what was billed.
"""

import asyncio
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal

from tierroute.benchmarks.compare.trials.recording import Recording
from tierroute.schemas import journal
from tierroute.schemas.errors import StoreError
from tierroute.schemas.limits import Quota
from tierroute.schemas.money import MONEY, exact_arithmetic
from tierroute.schemas.spec import Dollars, exact

_SPENT = "spent/"
_LOST = "lost"
"""Where a recording with no `spent/` lines has the total of the calls that got no reply."""
_ZERO = Decimal(0)


class Spending:
    """`left` is the cap, less what is spent and the worst case of each request that is in flight."""

    def __init__(self, max_usd: Dollars | None, recording: Recording) -> None:
        self.recording = recording
        self.left = Decimal("Infinity") if max_usd is None or recording.replays else exact(max_usd)
        self.is_capped = False
        self.unanswered_usd = _ZERO
        """The worst case of earlier passes' calls that got no reply."""
        self._held = _ZERO
        self._earlier: dict[str, Decimal] = {}
        self._under_way: list[Account] = []
        self._changed = asyncio.Condition()

    @exact_arithmetic
    def count_earlier_passes(self, accounts: Iterable[str], unlisted_usd: Callable[[str], Decimal]) -> None:
        """Counts what these accounts spent, and every call with no reply. `unlisted_usd` has no `spent/` line."""
        spent: defaultdict[str | None, Decimal] = defaultdict(Decimal)
        for line in self.recording.values_under(_SPENT):
            spent[line.get("account")] += Decimal(line["usd"])
        self.unanswered_usd = spent[None] + Decimal(self.recording.get(_LOST) or 0)
        self._earlier = {key: usd for key in accounts if (usd := spent.get(key, _ZERO) + unlisted_usd(key))}
        if usd := sum(self._earlier.values(), self.unanswered_usd):
            self.left -= usd
            self.is_capped = self.left <= 0

    @property
    def left_at_best(self) -> Decimal:
        """If every request that is in a message batch turns out to be free."""
        return MONEY.add(self.left, self._held)

    def hold(self, usd: Decimal) -> str:
        """Reserves a request that goes into a message batch, and gives the key of its line in the recording."""
        self.left, self._held = MONEY.subtract(self.left, usd), MONEY.add(self._held, usd)
        return _new_line()

    @exact_arithmetic
    def release(self, held: Decimal, *, spent: Decimal) -> None:
        self.left, self._held = self.left + held - spent, self._held - held

    def account_at_once(self, key: str, worst_usd: Decimal = _ZERO) -> "Account":
        """For a trial whose waiting counts against no time, and which so need not be covered as a whole."""
        return Account(self, key, worst_usd, earlier_usd=self._earlier.get(key, _ZERO))

    @asynccontextmanager
    async def account(self, key: str, worst_usd: Decimal) -> AsyncIterator["Account"]:
        """Waits until the cap covers this trial and all that are under way, or until there are none.

        So no trial waits for another's reservation, which would count against its own time.
        """
        account = self.account_at_once(key, worst_usd)
        async with self._changed:
            await self._changed.wait_for(lambda: not self._under_way or self._covers(account))
            self._under_way.append(account)
        try:
            yield account
        finally:
            self._under_way.remove(account)
            async with self._changed:
                self._changed.notify_all()

    @exact_arithmetic
    def _covers(self, account: "Account") -> bool:
        return sum(max(each.may_spend, _ZERO) for each in (*self._under_way, account)) <= self.left


@dataclass
class _OpenCall:
    """A call's worst case, and its line in the recording once it is to be sent."""

    usd: Decimal = _ZERO
    line: str | None = None


class Account:
    """One trial's spend. A recorded reply counts as it did when it was bought, and only once."""

    def __init__(self, spending: Spending, key: str, worst_usd: Decimal, *, earlier_usd: Decimal) -> None:
        self.may_spend = worst_usd
        self.is_new = not earlier_usd
        """Whether no earlier pass has paid for any of it."""
        self.refused_usd = _ZERO
        """The worst case of the requests that the cap kept back, which its run counted as if they were sent."""
        self._spending, self._recording, self.key = spending, spending.recording, key
        self._already_counted = earlier_usd
        self._calls: defaultdict[object, _OpenCall] = defaultdict(_OpenCall)

    @property
    def _call(self) -> _OpenCall:
        """The meter reserves, sends and settles a call within one task, and many can be open at once."""
        return self._calls[asyncio.current_task()]

    @property
    def is_cap_reached(self) -> bool:
        return self._spending.is_capped

    def quota(self) -> Quota | None:
        """For the run to fit `max_tokens` to. A trial that is not new has none, as it would bar paid replies too."""
        left = self._spending.left
        return Quota("comparison", usd=max(left, _ZERO), per="total") if self.is_new and left.is_finite() else None

    def saw(self, entry: journal.Entry) -> None:
        """Follows the trial's run. A call that may have been billed stays at its worst case."""
        match entry:
            case journal.CallReserved():
                self._call.usd, self._call.line = entry.usd, None
            case journal.CallAnswered() if self._call.line is None:
                self._count_recorded_reply(entry.usd)
            case journal.CallAnswered():
                self.settle(entry.usd)
            case journal.CallFailed(unconfirmed=False) if self._call.line:
                self.settle(_ZERO)

    async def reserve(self) -> bool:
        """Whether the next request may be sent. Raises `StoreError` if the recording cannot be written."""
        if self._call.usd > max(self._spending.left, _ZERO):
            self.refused_usd = MONEY.add(self.refused_usd, self._call.usd)
            return False
        self._call.line = _new_line()
        self._take(self._call.usd)
        self._recording.put(self._call.line, {"usd": str(self._call.usd)})
        await self._recording.sync()
        return True

    def settle(self, usd: Decimal) -> None:
        assert self._call.line is not None
        self._take(MONEY.subtract(usd, self._call.usd))
        self._write(self._call.line, usd)

    def charge(self, usd: Decimal) -> None:
        """What a function says that it has spent, of which nothing could be reserved."""
        self.settle(usd)
        self._spending.is_capped |= usd > 0 and self._spending.left <= 0

    @exact_arithmetic
    def _count_recorded_reply(self, usd: Decimal) -> None:
        counted = min(usd, self._already_counted)
        self._already_counted -= counted
        if usd > counted:
            self._take(usd - counted)
            self._write(_new_line(), usd - counted)

    @exact_arithmetic
    def _take(self, usd: Decimal) -> None:
        self._spending.left -= usd
        self.may_spend -= usd

    def _write(self, line: str, usd: Decimal) -> None:
        with suppress(StoreError):  # The reservation stands, and the recording raises this again at its next use.
            self._recording.put(line, {"account": self.key, "usd": str(usd)})


def _new_line() -> str:
    return _SPENT + uuid.uuid4().hex
