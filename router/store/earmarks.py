"""Earmarks, by which a tight quota serves the runs that have begun before those that have not.

An earmark is no reservation. It only makes later runs wait, so it never refuses a call and is never counted as spent.
"""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple, Protocol

from tierroute.router.store import Balance, CallReservingStore, Exhausted, Lease
from tierroute.schemas.limits import Quota
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.spec import exact


class Earmark(NamedTuple):
    """What a run asks its quotas to keep for its later calls. It ends with the run's lease.

    Attributes:
        began_at: When the run first spent or wrote. Of two runs that have begun, the earlier is served first.
        is_new: Whether the run has yet to begin.
        idle_seconds: How long it lasts while the run has no call open, and waits for none. Without that limit, a tool
            that makes calls under the same quota would wait for its own run.
    """

    usd: Decimal
    began_at: float
    is_new: bool
    idle_seconds: float


class Rival(NamedTuple):
    """Another run's earmark in one balance, which has not lapsed."""

    usd: Decimal
    began_at: float
    has_open_call: bool


class EarmarkingStore(CallReservingStore, Protocol):
    """One of our own stores. Any other serves calls in the order in which they happen to ask."""

    def reserve_in_order(
        self,
        lease: Lease,
        call_id: str,
        quotas: Sequence[Quota],
        tenant: str | None,
        least: Decimal,
        most: Decimal,
        earmark: Earmark,
        *,
        lifetime_seconds: float | None = None,
    ) -> Decimal | Exhausted | None:
        """As `reserve_call`, but it also gives `None` if the call `must_give_way` in any of the quotas.

        In each, `amount_to_earmark` then takes the place of the lease's earmark.
        """


@exact_arithmetic
def must_give_way(earmark: Earmark, rivals: Iterable[Rival], free: Decimal) -> bool:
    """`free` is what the call's reservation would leave of a balance. A run that is alone never gives way.

    A run begins only if there is room for all that have begun, and for itself, to go on. After that it gives way only
    to earlier runs that are between calls, so the earliest never waits for an earmark.
    """
    if earmark.is_new:
        theirs = sum(rival.usd for rival in rivals)
        return theirs > 0 and theirs + earmark.usd > free
    earlier = (rival for rival in rivals if rival.began_at < earmark.began_at and not rival.has_open_call)
    return sum(rival.usd for rival in earlier) > free


def amount_to_earmark(earmark: Earmark, most: Decimal, answer: Decimal | Exhausted | None) -> Decimal:
    """A run that has begun keeps its place while it waits, even for its last call."""
    if isinstance(answer, Decimal):
        return earmark.usd
    return max(earmark.usd, most) if answer is None and not earmark.is_new else Decimal(0)


@exact_arithmetic
def free_after(quota: Quota, balance: Balance, usd: Decimal) -> Decimal:
    return exact(quota.usd) - balance.spent - balance.reserved - usd
