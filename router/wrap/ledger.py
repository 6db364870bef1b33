"""What pays for one call of a wrapped client: the budgets of the client and its blocks, its quotas, and its journal."""

import math
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from tierroute.router.meter.ledger import Ledger, payer
from tierroute.router.meter.quotas import Quotas
from tierroute.router.run.journal import fold, info_of
from tierroute.router.run.requests import new_run_id
from tierroute.router.store import Store
from tierroute.router.store.lease import HeldLease
from tierroute.router.wrap.books import is_same_store, last_words, report_unbooked
from tierroute.router.wrap.lease import CallLease
from tierroute.router.wrap.options import WrapSetup
from tierroute.router.wrap.spending import BLOCKS, Labels, Tally
from tierroute.router.wrap.waiting import Patience, SharedQueue
from tierroute.schemas import journal
from tierroute.schemas.journal import CallAnswered, CallFailed, CallReserved
from tierroute.schemas.limits import Quota
from tierroute.schemas.results import StepError
from tierroute.schemas.runs import RunInfo
from tierroute.steps.costs.ceiling import Account, WorstCase
from tierroute.steps.state.records import ModelRequest
from tierroute.steps.state.run_state import RunState

Outcome = CallAnswered | CallFailed
UNNAMED = "call"
_NO_QUOTAS = Quotas(cast(HeldLease, None), (), None, None)
_SERVERS_WORDS = re.compile(r"(:| \().*", re.DOTALL)


class CallLedger:
    """One call, with all its attempts. What a router or an outer wrap is already paying into, it leaves out.

    Under a ceiling each reservation is stored before its request is sent. Without one, all is stored at the end.
    """

    seconds_left = math.inf
    """The SDK keeps the time."""

    def __init__(self, setup: WrapSetup, timeout: float) -> None:
        self._setup = setup
        self._outer = payer()
        self.labels, self._tallies = self._labels_and_tallies()
        self._budgeted = [tally for tally in self._tallies if tally.budget]
        self.has_ceiling = bool(self._budgeted or setup.options.quotas)
        self._patience = Patience(timeout)
        self.queue = SharedQueue(self._budgeted, self._patience)
        self.quotas = _NO_QUOTAS
        self.store = setup.books.store if setup.books else None
        self.revise: Callable[[CallReserved, Outcome], Outcome] | None = None
        """Corrects what an attempt is booked at, where no ceiling had it worked out beforehand."""
        self.ends_with_a_reply = True
        """Whether nothing that takes time or money follows the first reply."""
        self._step = self.labels.name or UNNAMED
        self._is_booked = bool(setup.books and setup.books.is_given and not self._payers_on_store())
        self._entries: list[journal.Entry] = []
        self._stored = 0
        self._open: list[ModelRequest] = []
        self._lease: CallLease | None = None
        self._state: RunState | None = None

    @property
    def records(self) -> bool:
        return self._is_booked and self._setup.options.record

    def begin(self, request: dict[str, Any] | None) -> None:
        """`request` is what to record. `end` must follow, even if this raises."""
        if (books := self._setup.books) is None:
            return
        run_id = new_run_id()
        if self._is_booked:
            self._begin_journal(run_id, request)
        if self.has_ceiling:
            self._lease = CallLease(books, run_id)
            self.quotas = Quotas(self._lease, self._own_quotas(), self.labels.tenant, None, pause=self._patience.pause)

    async def end(self, error: StepError | None, reply: dict[str, Any] | None) -> None:
        """It raises nothing of the store's: the app has paid for its reply, and open reservations count in full."""
        self.revise = None  # It refers to the call, which would keep the request until the garbage collector came.
        info = self._end_journal(error, reply) if self._entries else None
        try:
            if self._lease:
                await self._lease.end(self._entries[self._stored :], info)
            elif info and self._setup.books:
                await self._setup.books.add(self._entries, info)
        except Exception as failure:
            report_unbooked(info, failure)

    def first_to_expire(self) -> Account:
        raise AssertionError("a wrapped client has no budget of seconds")

    def accounts(self, worst: WorstCase | None = None) -> Sequence[Account]:
        return [tally.account() for tally in self._budgeted]

    def open(self, reserved: CallReserved) -> None:
        reserved.step, reserved.key = self._step, UNNAMED
        self._note(reserved)
        self._open = [tally.open(reserved) for tally in self._tallies]

    def close(self, reserved: CallReserved, outcome: Outcome) -> None:
        outcome = self.revise(reserved, outcome) if self.revise else outcome
        for tally, request in zip(self._tallies, self._open, strict=True):
            tally.close(request, outcome)
        if self._is_booked:
            self._note(replace(outcome, reservation=reserved.position) if self.records else _bare(outcome, reserved))
        if self._lease:
            self._lease.is_ending = self.ends_with_a_reply and isinstance(outcome, CallAnswered)

    async def commit(self) -> None:
        """The last reply is stored by `end`, which follows at once. Until then its reservation counts in full."""
        if self._lease and not self._lease.is_ending and (fresh := self._entries[self._stored :]):
            self._stored += len(fresh)
            await self._lease.append(fresh, self._listing())

    def _labels_and_tallies(self) -> tuple[Labels, list[Tally]]:
        labels, tallies, outer = self._setup.labels, [self._setup.tally], self._outer
        if isinstance(outer, CallLedger):
            return labels.under(outer.labels), tallies
        for block in BLOCKS.get():
            labels = labels.under(block.labels)
            tallies.append(block.tally)
        return labels.under(Labels(tenant=outer.quotas.tenant)) if outer else labels, tallies

    def _payers_on_store(self) -> list[Ledger]:
        found, outer = [], self._outer
        while outer and self.store:
            store: Store | None = outer.store if isinstance(outer, CallLedger) else outer.quotas.lease.store
            if store and is_same_store(store, self.store):
                found.append(outer)
            outer = outer._outer if isinstance(outer, CallLedger) else None
        return found

    def _own_quotas(self) -> list[Quota]:
        """Reserved twice, a quota would count the call twice, and the second reservation could wait for the first."""
        held = {
            (each.name, each.per, each.per_tenant) for outer in self._payers_on_store() for each in outer.quotas.quotas
        }
        return [each for each in self._setup.options.quotas if (each.name, each.per, each.per_tenant) not in held]

    def _begin_journal(self, run_id: str, request: dict[str, Any] | None) -> None:
        name, tenant, tags = self.labels
        header = journal.RunStarted(run_id=run_id, workflow_digest="", models={}, first_step=self._step, message=[])
        header.source, header.name, header.version = "call", name, self._setup.version
        header.tenant, header.tags, header.at = tenant, dict(tags), time.time()
        header.message = last_words(request) if request else []
        self._entries.append(header)
        self._note(journal.StepStarted())
        if request:
            self._note(journal.ConversationOpened(settings=request))

    def _end_journal(self, error: StepError | None, reply: dict[str, Any] | None) -> RunInfo:
        if error:
            error = error.model_copy(update={"step": self._step})
        elif reply and self.records:
            self._note(journal.StepFinished(has_output=True, output=reply))
        self._note(journal.RunStopped(error=error))
        return self._listing()

    def _listing(self) -> RunInfo:
        self._state = self._state or fold(self._entries[:1])
        for entry in self._entries[len(self._state.entries) :]:
            self._state.apply(entry)
        return info_of(self._state)

    def _note(self, entry: journal.Entry) -> None:
        if self._entries:
            entry.position, entry.at, entry.step, entry.visit = len(self._entries), time.time(), self._step, 1
            self._entries.append(entry)


def without_quotes(reason: str) -> str:
    """What a server says of a request may quote it, so only our own words before that are kept."""
    return _SERVERS_WORDS.sub("", reason)


def _bare(outcome: Outcome, reserved: CallReserved) -> Outcome:
    """With nothing of the prompt or the reply."""
    if isinstance(outcome, CallFailed):
        return replace(outcome, reservation=reserved.position, reason=without_quotes(outcome.reason))
    details = outcome.stop_details and {"category": outcome.stop_details.get("category")}
    return replace(outcome, reservation=reserved.position, content=[], stop_details=details, container=None)
