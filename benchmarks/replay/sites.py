"""Reads a store's wrapped calls as call sites: how much each one spends, and a sample of it to replay."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from tierroute.benchmarks.cases.recorded_calls import Conversations, RecordedCall
from tierroute.benchmarks.cases.sampling import RunSample
from tierroute.benchmarks.cases.server_threads import BROKEN_THREAD, ServerThreads, previous_reply
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.wrap.bounds import unbounded_part
from tierroute.router.wrap.ledger import UNNAMED
from tierroute.schemas.errors import UnknownRunError
from tierroute.schemas.journal import CallAnswered, CallReserved, Entry
from tierroute.schemas.limits import DataPolicy
from tierroute.schemas.models import ModelTable
from tierroute.schemas.runs import RunInfo

NOT_RECORDED = "made without record=True"
_SERVER_STATE = ("resumption", "container")


@dataclass(eq=False)
class Site:
    """The calls of one name that one model answered.

    Attributes:
        usd: What that model's answers cost. `recorded_usd` is the part that was recorded, and `replayable_usd` the
            part of that which can be sent again.
        skipped: The calls that cannot, by reason.
        policies: The data policies that its calls were made under.
    """

    name: str
    model: str
    sample: RunSample
    calls: int = 0
    usd: Decimal = Decimal(0)
    recorded_usd: Decimal = Decimal(0)
    replayable_usd: Decimal = Decimal(0)
    skipped: Counter[str] = field(default_factory=Counter)
    policies: list[DataPolicy] = field(default_factory=list)
    simulated: bool = False
    is_on_a_cloud: bool = False


class Period(NamedTuple):
    """From the first call to the last."""

    first: datetime
    last: datetime

    @property
    def days(self) -> int:
        """Rounded up, so that a busy hour is not taken for a rate."""
        return max(1, math.ceil((self.last - self.first) / timedelta(days=1)))


class Traffic:
    """All the calls that were chosen. It holds no request, and reads one again when it is wanted.

    Attributes:
        left_out: The calls that belong to no site, by reason.
    """

    def __init__(self, archive: Archive, table: ModelTable, *, sample: int, seed: int, group_tag: str | None) -> None:
        self._archive, self._table, self._size, self._seed, self._group_tag = archive, table, sample, seed, group_tag
        self._sites: dict[tuple[str, str], Site] = {}
        self._conversations, self._threads = Conversations(), ServerThreads(archive)
        self._continuing: list[tuple[Site, str, CallAnswered]] = []
        self.period: Period | None = None
        self.left_out: Counter[str] = Counter()
        self.has_group_tag = False

    @property
    def sites(self) -> list[Site]:
        """The dearest first."""
        return sorted(self._sites.values(), key=lambda site: (-site.usd, site.name, site.model))

    def read(self, infos: Iterable[RunInfo], *, takes_simulated: bool) -> None:
        for info in infos:
            if info.simulated and not takes_simulated:
                self.left_out["simulated, which --include-simulated takes too"] += 1
                continue
            with suppress(UnknownRunError):  # It was deleted since it was listed.
                self._add(info, self._archive.journal(info.run_id))
        for site, run_id, answer in self._continuing:  # Only now are all the calls before them known.
            with suppress(UnknownRunError):
                self._offer(site, self._threads.read(run_id), answer)

    def calls_of(self, site: Site) -> Iterator[tuple[RecordedCall, str]]:
        """Its sample, each call with its conversation."""
        for run_id in site.sample.run_ids:
            with suppress(UnknownRunError):
                info, call = self._archive.info(run_id), self._threads.whole(self._threads.read(run_id))
                assert call is not None
                tag = info.tags.get(self._group_tag or "")
                yield call, self._conversations.of(call) if tag is None else f"tag {tag}"

    def _add(self, info: RunInfo, entries: list[Entry]) -> None:
        reserved = [entry for entry in entries if isinstance(entry, CallReserved)]
        answers = [entry for entry in entries if isinstance(entry, CallAnswered)]
        if info.subtype != "success" or not answers:
            self.left_out["no reply, or none with a price"] += 1
            return
        site, usd = self._site(info.name or UNNAMED, answers[-1].model or reserved[-1].model), answers[-1].usd
        first, last = self.period or (info.started_at, info.started_at)
        self.period = Period(min(first, info.started_at), max(last, info.started_at))
        site.calls, site.usd, site.simulated = site.calls + 1, site.usd + usd, site.simulated or info.simulated
        if (call := RecordedCall.of(entries)) is None:
            site.skipped[NOT_RECORDED] += 1
            return
        self._threads.add(call)
        self.has_group_tag |= self._group_tag in info.tags
        site.recorded_usd += usd
        site.is_on_a_cloud |= "anthropic." in call.model or "@" in call.model  # As Bedrock and Vertex spell ids.
        if call.policy and call.policy not in site.policies:
            site.policies.append(call.policy)
        if previous_reply(call):
            self._continuing.append((site, call.run_id, replace(answers[-1], content=[])))
        else:
            self._conversations.add(call)
            self._offer(site, call, answers[-1])

    def _offer(self, site: Site, call: RecordedCall, answer: CallAnswered) -> None:
        alone = self._threads.with_settings(call)
        if reason := _why_not_replayable(alone, answer) if alone else BROKEN_THREAD:
            site.skipped[reason] += 1
        else:
            site.replayable_usd += answer.usd
            site.sample.offer(call.run_id)

    def _site(self, name: str, model_id: str) -> Site:
        row = self._table.find(model_id)
        if (key := (name, row.id if row else model_id)) not in self._sites:
            self._sites[key] = Site(*key, RunSample(self._size, self._seed))
        return self._sites[key]


def _why_not_replayable(call: RecordedCall, answer: CallAnswered) -> str | None:
    """The app's own tools are only described to a model. What the server runs would run again."""
    if part := unbounded_part(call.request):
        return f"it has {part}, which the server would run"
    if option := next((name for name in _SERVER_STATE if call.request.get(name)), None):
        return f"its `{option}` is kept on the server, where a replay would change it"
    if answer.model:
        return "another model answered than the one that was asked"
    return None if call.is_finished else "its reply was cut off or refused"
