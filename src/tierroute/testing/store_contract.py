"""The tests that every store must pass. They use plain `assert`, so this module needs no test runner."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, TypeVar

from tierroute.router.store import (
    CallReservingStore,
    Entry,
    Exhausted,
    Lease,
    LeaseLostError,
    Quota,
    RunBusyError,
    RunInfo,
    RunQuery,
    Store,
)
from tierroute.router.store.access import reserves_by_call
from tierroute.schemas.journal import CallReserved, StepFinished
from tierroute.schemas.results import Pending

T = TypeVar("T")

_LONG = 3600
_START = datetime(2026, 1, 2, 3, 4, 5, 678901, UTC)
_QUOTA = Quota("all", usd=10, per="total")
_ODD_TEXT = "nul \0, quotes '\"; -- %s \\u0000, lines \r\n\u2028, é, 🙂"


def _by_call(test: Callable[["StoreContract", CallReservingStore], None]) -> Callable[["StoreContract"], None]:
    """Gives a test its store, if routers would reserve by call in it. Of any other store, the test asks nothing."""

    def if_it_applies(self: "StoreContract") -> None:  # Not `wraps`, as pytest would take `store` for a fixture.
        if reserves_by_call(store := self.make_store()):
            test(self, store)

    return if_it_applies


class StoreContract(ABC):
    """The tests of a store. Subclass it under a name that pytest collects, such as `TestMine`, and define `make_store`.

    The tests named `test_by_call_*` apply only to a `CallReservingStore`, and any other store passes them.

    Leases run out in real time, so a store may use its server's clock. `short_lease_seconds` is how long such a lease
    lasts; raise it if a few calls to your store can take that long.
    """

    short_lease_seconds: float = 1.0

    @abstractmethod
    def make_store(self) -> Store:
        """A new, empty store. Each test calls it once."""

    def test_an_unknown_run_has_no_journal_and_is_not_listed(self) -> None:
        store = self.make_store()
        _claimed(store, "r")
        _same((store.read("r"), store.info("r"), store.runs(RunQuery())), ([], None, []))

    def test_each_run_keeps_its_own_entries_in_order(self) -> None:
        store = self.make_store()
        first, second = _claimed(store, "r"), _claimed(store, "R")
        entries = [_entry(position) for position in range(12)]
        store.append(first, entries[:3], _info("r"))
        store.append(second, [_entry(0, "other")], _info("R"))
        store.append(first, entries[3:], _info("r"))
        store.release(first)
        _same((store.read("r"), store.read("R")), (entries, [_entry(0, "other")]))

    def test_odd_content_comes_back_as_it_was(self) -> None:
        store, nested = self.make_store(), list[Any]()
        for _ in range(300):
            nested = [nested]
        values = [_ODD_TEXT, "\ud83d", nested, 10**40 + 1, 0.1 + 0.2, 1e308, "x" * 1_000_000, {"": None, "\0": True}]
        entries = [_entry(position, value) for position, value in enumerate(values)]
        usd = Decimal("0.123456789012345678901")
        entries.append(CallReserved(position=len(values), turn=1, model="m", input_tokens=1, max_tokens=1, usd=usd))
        pending = [Pending(id="p", kind="question", step="s", question=_ODD_TEXT)]
        info = _add(store, "'; -- %é", entries, subtype="paused", pending=pending, cost_usd=usd)
        _same((store.read(info.run_id), store.info(info.run_id)), (entries, info))

    def test_the_order_of_keys_is_kept(self) -> None:
        """A request that is rebuilt in another order misses the prompt cache."""
        store = self.make_store()
        _add(store, "r", [_entry(0, {"zz": 1, "a": 2, "m": 3})])
        [entry] = store.read("r")
        assert isinstance(entry, StepFinished)
        _same(list(entry.output), ["zz", "a", "m"])

    def test_an_append_replaces_what_is_listed(self) -> None:
        store = self.make_store()
        _add(store, "r", subtype="paused")
        info = _add(store, "r", [_entry(1)], cost_usd=Decimal(2), updated_at=_START + timedelta(1))
        _same((store.info("r"), store.runs(RunQuery(subtype="success"))), (info, [info]))
        _same(store.runs(RunQuery(subtype="paused")), [])

    def test_a_running_run_with_no_lease_is_interrupted(self) -> None:
        store = self.make_store()
        _add(store, "dead", subtype="running")
        store.append(_claimed(store, "live"), [_entry(0)], _info("live", subtype="running"))
        _same(store.info("dead"), _info("dead", subtype="interrupted"))
        _same(store.runs(RunQuery(subtype="interrupted")), [_info("dead", subtype="interrupted")])
        _same(store.runs(RunQuery(subtype="running")), [_info("live", subtype="running")])

    def test_a_list_fits_every_field_of_its_query(self) -> None:
        store = self.make_store()
        _add(store, "a", tenant="acme")
        _add(store, "b", tenant="acme", subtype="paused", origin="a")
        _add(store, "c", tenant="Acme", subtype="paused")
        _add(store, "d")
        _same(_ids(store), ["d", "c", "b", "a"])
        _same(_ids(store, tenant="acme"), ["b", "a"])
        _same(_ids(store, tenant="acme", subtype="paused"), ["b"])
        _same(_ids(store, origin="a"), ["b"])
        _same(_ids(store, tenant="%"), [])

    def test_a_list_leaves_out_no_run_that_fits_the_newer_fields(self) -> None:
        """A store may ignore these fields, since what it lists is filtered again."""
        store, later = self.make_store(), _START + timedelta(1)
        _add(store, "a", name="desk", version="1", tags={"channel": "mail", "plan": "pro"})
        _add(store, "b", name="desk", version="2", tags={"channel": "mail 2"}, thread="c7", started_at=later)
        _add(store, "c", name="Desk", kind="call")
        _add(store, "d", thread="c7", kind="thread")
        queries = [
            RunQuery(name="desk"),
            RunQuery(version="1"),
            RunQuery(tags={"plan": "pro", "channel": "mail"}),
            RunQuery(thread="c7"),
            RunQuery(kinds=("thread",)),
            RunQuery(since=later),
            RunQuery(until=later),
        ]
        everything = [info for run_id in "bdca" if (info := store.info(run_id))]
        _same(len(everything), 4)
        for query in queries:
            _same(list(filter(query.fits, store.runs(query))), list(filter(query.fits, everything)))

    def test_pages_go_from_the_latest_start_and_break_ties_by_id(self) -> None:
        store = self.make_store()
        for run_id, microseconds in (("c", 0), ("a", 1), ("d", 0), ("b", 0), ("e", -1)):
            _add(store, run_id, started_at=_START + timedelta(microseconds=microseconds))
        _same(_ids(store, limit=2), ["a", "d"])
        _same(_ids(store, limit=2, after=(_START, "d")), ["c", "b"])
        _same(_ids(store, after=(_START, "")), ["e"])

    def test_a_deleted_run_is_gone_and_its_id_is_free(self) -> None:
        store = self.make_store()
        _add(store, "kept")
        _add(store, "r")
        store.delete(lease := _claimed(store, "r"))
        store.release(lease)
        _same((store.read("r"), store.info("r"), _ids(store)), ([], None, ["kept"]))
        _add(store, "r", [_entry(0, "anew")])
        _same((store.read("r"), store.read("kept")), ([_entry(0, "anew")], [_entry(0)]))

    def test_a_run_is_busy_until_its_lease_is_released(self) -> None:
        store = self.make_store()
        lease = _claimed(store, "r")
        _raises(RunBusyError, _claimed, store, "r")
        store.release(lease)
        _require_fenced(store, lease)
        _claimed(store, "r")

    def test_of_many_claims_at_once_one_wins(self) -> None:
        store = self.make_store()

        def wins(_: int) -> bool:
            try:
                return bool(_claimed(store, "r"))
            except RunBusyError:
                return False

        _same(sum(_at_once(wins)), 1)

    def test_a_lease_that_ran_out_can_do_nothing_whether_or_not_another_has_the_run(self) -> None:
        store = self.make_store()
        old = _claimed(store, "r", self.short_lease_seconds)
        store.append(old, [_entry(0)], _info("r", subtype="running"))
        _reserve(store, old, 4)
        time.sleep(self.short_lease_seconds * 1.1)
        _same(_ids(store, subtype="interrupted"), ["r"])
        _require_fenced(store, old)
        _same(_left(store), 6)  # Its reservation counts as spent,

        new = _claimed(store, "r")
        _require_fenced(store, old)
        store.settle(old, Decimal(1))
        store.release(old)
        store.renew(new)
        _same((store.read("r"), _left(store)), ([_entry(0)], 6))  # and only once.

    def test_a_renewed_lease_outlasts_its_first_term(self) -> None:
        store = self.make_store()
        lease = _claimed(store, "r", self.short_lease_seconds)
        for _ in range(6):
            time.sleep(self.short_lease_seconds / 5)
            store.renew(lease)
        _raises(RunBusyError, _claimed, store, "r")

    def test_a_reservation_is_cut_to_what_is_left_and_settled_exactly_once(self) -> None:
        store = self.make_store()
        lease = _claimed(store, "r")
        _same(_reserve(store, lease, 4), 4)
        store.settle(lease, Decimal("3.000000001"))
        store.settle(lease, Decimal(3))
        _same(store.reserve(lease, [_QUOTA], None, Decimal(1), Decimal(9)), Decimal("6.999999999"))
        store.settle(lease, Decimal(6))
        _same(_reserve(store, lease, 1), Exhausted(_QUOTA, Decimal("0.999999999")))

    def test_a_run_waits_while_the_reservations_of_others_are_in_its_way(self) -> None:
        store = self.make_store()
        first, second = _claimed(store, "a"), _claimed(store, "b")
        _same((_reserve(store, first, 6), _reserve(store, second, 6)), (6, None))
        store.settle(first, Decimal(1))
        _same(_reserve(store, second, 6), 6)

    def test_a_reservation_that_is_never_settled_counts_as_spent(self) -> None:
        store = self.make_store()
        lease = _claimed(store, "r")
        _reserve(store, lease, 1)
        _reserve(store, lease, 2)
        store.release(lease)
        _same(_left(store), 7)

    def test_a_reservation_is_made_in_all_quotas_or_in_none(self) -> None:
        store, small = self.make_store(), Quota("small", usd=3, per="total")
        lease = _claimed(store, "r")
        _same(store.reserve(lease, [_QUOTA, small], None, Decimal(4), Decimal(4)), Exhausted(small, Decimal(3)))
        _same(store.reserve(lease, [_QUOTA, small], None, Decimal(1), Decimal(4)), 3)
        store.settle(lease, Decimal(2))
        _same((_left(store), _left(store, small)), (8, 1))

    def test_tenants_share_a_quota_unless_it_is_per_tenant(self) -> None:
        store, each = self.make_store(), Quota("each", usd=5, per="total", per_tenant=True)
        store.reserve(lease := _claimed(store, "r"), [_QUOTA, each], "acme", Decimal(2), Decimal(2))
        store.settle(lease, Decimal(2))
        _same([_left(store, each, tenant) for tenant in ("acme", "other", None)], [3, 5, 5])
        _same(_left(store, _QUOTA, "other"), 8)

    def test_a_shared_quota_and_a_per_tenant_one_of_the_same_name_have_separate_totals(self) -> None:
        store, each = self.make_store(), Quota(_QUOTA.name, usd=5, per="total", per_tenant=True)
        store.reserve(lease := _claimed(store, "r"), [_QUOTA, each], None, Decimal(2), Decimal(2))
        store.settle(lease, Decimal(2))
        _same((_left(store), _left(store, each)), (8, 3))

    def test_deleting_a_run_keeps_what_a_quota_has_counted(self) -> None:
        store = self.make_store()
        _add(store, "r")
        _reserve(store, lease := _claimed(store, "r"), 4)
        store.settle(lease, Decimal(4))
        store.delete(lease)
        _same(_left(store), 6)

    def test_many_reservations_at_once_stay_within_the_quota(self) -> None:
        store = self.make_store()
        _same(_at_once(lambda number: _reserve(store, _claimed(store, str(number)), 3)).count(Decimal(3)), 3)

    @_by_call
    def test_by_call_a_lease_has_many_reservations_and_each_is_settled_once(self, store: CallReservingStore) -> None:
        lease = _claimed(store, "r")
        _same([_reserve_call(store, lease, call_id, 3) for call_id in "abcd"], [3, 3, 3, None])
        for call_id, usd in (("b", "0.000000001"), ("b", "3"), ("d", "3"), ("unknown", "3")):
            store.settle_call(call_id, Decimal(usd))
        _same((_reserve_call(store, lease, "d", 3), _left(store)), (3, Decimal("9.999999999")))

    @_by_call
    def test_by_call_asking_again_for_an_open_call_changes_nothing(self, store: CallReservingStore) -> None:
        lease = _claimed(store, "r")
        _same([_reserve_call(store, lease, "a", usd) for usd in (6, 6, 2)], [6, 6, 6])
        _same(_reserve_call(store, lease, "b", 4), 4)
        store.release(lease)
        _same(_left(store), 0)

    @_by_call
    def test_by_call_a_reservation_is_cut_to_fit_all_quotas_or_made_in_none(self, store: CallReservingStore) -> None:
        lease, each = _claimed(store, "r"), Quota("each", usd=3, per="total", per_tenant=True)
        _same(
            store.reserve_call(lease, "a", [_QUOTA, each], "acme", Decimal(4), Decimal(4)), Exhausted(each, Decimal(3))
        )
        _same(store.reserve_call(lease, "b", [_QUOTA, each], "acme", Decimal(1), Decimal(4)), 3)
        _same(store.reserve_call(lease, "c", [_QUOTA, each], "acme", Decimal(1), Decimal(1)), None)
        store.settle_call("b", Decimal(2))
        store.release(lease)
        _same((_left(store), _left(store, each, "acme"), _left(store, each, "other")), (8, 1, 3))

    @_by_call
    def test_by_call_and_by_lease_share_totals_and_leave_each_other_open(self, store: CallReservingStore) -> None:
        lease = _claimed(store, "r")
        _same((_reserve_call(store, lease, "a", 6), _reserve(store, lease, 5)), (6, None))
        _same((_reserve(store, lease, 4), _reserve_call(store, lease, "b", 1)), (4, None))
        store.settle(lease, Decimal(1))
        _same(_left(store), 9)
        store.settle_call("a", Decimal(2))
        _same(_left(store), 7)

    @_by_call
    def test_by_call_a_release_counts_what_is_open_under_that_lease_as_spent(self, store: CallReservingStore) -> None:
        lease, other = _claimed(store, "r"), _claimed(store, "other")
        for owner, call_id, usd in ((lease, "a", 1), (lease, "b", 2), (other, "c", 4)):
            _reserve_call(store, owner, call_id, usd)
        store.release(lease)
        store.settle_call("a", Decimal(0))
        _raises(LeaseLostError, _reserve_call, store, lease, "d", 1)
        _same(_left(store), 7)

    @_by_call
    def test_by_call_only_a_lifetime_outlasts_a_lease_that_ran_out(self, store: CallReservingStore) -> None:
        lease = _claimed(store, "r", self.short_lease_seconds)
        for call_id, usd, lifetime in (("a", 1, None), ("b", 2, None), ("batch", 4, _LONG)):
            _reserve_call(store, lease, call_id, usd, lifetime)
        time.sleep(self.short_lease_seconds * 1.1)
        _raises(LeaseLostError, _reserve_call, store, lease, "batch", 4, _LONG)
        _same((_left(store), _reserve(store, _claimed(store, "r"), 4)), (7, None))
        for call_id in ("a", "batch"):
            store.settle_call(call_id, Decimal("0.5"))
        _same(_left(store), Decimal("6.5"))

    @_by_call
    def test_by_call_a_lifetime_outlasts_a_release_and_the_runs_deletion(self, store: CallReservingStore) -> None:
        _add(store, "r")
        _reserve_call(store, lease := _claimed(store, "r"), "batch", 6, _LONG)
        _reserve_call(store, lease, "a", 1)
        store.delete(lease)
        store.release(lease)
        other = _claimed(store, "other")
        _same((_left(store), _reserve_call(store, other, "b", 4)), (9, None))
        _same(_reserve_call(store, other, "batch", 6, _LONG), 6)
        for usd in (2, 3):
            store.settle_call("batch", Decimal(usd))
        _same((_left(store), _reserve_call(store, other, "b", 7)), (7, 7))

    @_by_call
    def test_by_call_a_reservation_counts_as_spent_once_its_lifetime_is_over(self, store: CallReservingStore) -> None:
        lease = _claimed(store, "r")
        for call_id, usd in (("late", 1), ("never", 2), ("asked again", 3)):
            _reserve_call(store, lease, call_id, usd, self.short_lease_seconds)
        time.sleep(self.short_lease_seconds * 1.1)
        store.settle_call("late", Decimal(0))
        _same((_reserve_call(store, lease, "asked again", 1, _LONG), _left(store)), (1, 4))
        store.settle_call("never", Decimal(0))
        _same(_left(store), 4)

    @_by_call
    def test_by_call_many_at_once_stay_within_the_quota_and_count_once(self, store: CallReservingStore) -> None:
        lease = _claimed(store, "r")
        _same(_at_once(lambda number: _reserve_call(store, lease, str(number), 3)).count(Decimal(3)), 3)

        def settle_all(_: int) -> None:
            for number in range(8):
                store.settle_call(str(number), Decimal(1))

        _at_once(settle_all)
        _same(_left(store), 7)


def _entry(position: int, output: Any = "text") -> Entry:
    return StepFinished(position=position, at=_START.timestamp(), step="s", visit=1, has_output=True, output=output)


def _info(run_id: str, **changes: Any) -> RunInfo:
    return RunInfo(
        run_id=run_id,
        tenant=None,
        subtype="success",
        step="s",
        pending=[],
        retryable=False,
        cost_usd=Decimal(0),
        simulated=True,
        origin=None,
        started_at=_START,
        updated_at=_START,
    ).model_copy(update=changes)


def _claimed(store: Store, run_id: str, seconds: float = _LONG) -> Lease:
    store.claim(lease := Lease(run_id, seconds))
    return lease


def _add(store: Store, run_id: str, entries: list[Entry] | None = None, **changes: Any) -> RunInfo:
    store.append(lease := _claimed(store, run_id), entries or [_entry(0)], info := _info(run_id, **changes))
    store.release(lease)
    return info


def _ids(store: Store, **query: Any) -> list[str]:
    return [info.run_id for info in store.runs(RunQuery(**query))]


def _reserve(store: Store, lease: Lease, usd: int) -> Decimal | Exhausted | None:
    return store.reserve(lease, [_QUOTA], None, Decimal(usd), Decimal(usd))


def _reserve_call(
    store: CallReservingStore, lease: Lease, call_id: str, usd: int, lifetime: float | None = None
) -> Decimal | Exhausted | None:
    return store.reserve_call(lease, call_id, [_QUOTA], None, Decimal(usd), Decimal(usd), lifetime_seconds=lifetime)


def _left(store: Store, quota: Quota = _QUOTA, tenant: str | None = None) -> Decimal:
    """What settled spend leaves, found by asking for too much."""
    too_much = Decimal(math.ceil(quota.usd) + 1)
    answer = store.reserve(lease := _claimed(store, "probe"), [quota], tenant, too_much, too_much)
    store.release(lease)
    assert isinstance(answer, Exhausted), f"more than the whole quota was asked for, and the answer was {answer!r}"
    return answer.left


def _require_fenced(store: Store, lease: Lease) -> None:
    _raises(LeaseLostError, store.renew, lease)
    for subtype in ("running", "success"):
        _raises(LeaseLostError, store.append, lease, [_entry(1)], _info(lease.run_id, subtype=subtype))
    _raises(LeaseLostError, _reserve, store, lease, 1)
    _raises(LeaseLostError, store.delete, lease)


def _at_once(call: Callable[[int], T], threads: int = 8) -> list[T]:
    barrier = threading.Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda _: call(barrier.wait()), range(threads)))


def _same(actual: object, expected: object) -> None:
    """pytest explains a failed `assert` only in test modules."""
    assert actual == expected, f"expected {expected!r:.1000}, but got {actual!r:.1000}"


def _raises(expected: type[Exception], call: Callable[..., object], *arguments: Any) -> None:
    try:
        call(*arguments)
    except expected:
        return
    raise AssertionError(f"{call.__name__.lstrip('_')} did not raise {expected.__name__}")
