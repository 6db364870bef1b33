"""Replays each call site's sample on its own model and on cheaper ones, under one cap."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from itertools import zip_longest
from pathlib import Path
from typing import Any

from tierroute.benchmarks.cases.recorded_calls import RecordedCall
from tierroute.benchmarks.compare.judge.options import Judge
from tierroute.benchmarks.compare.results.trial import CAP_IS_REACHED
from tierroute.benchmarks.compare.trials.recording import opened
from tierroute.benchmarks.compare.trials.spend_cap import Spending
from tierroute.benchmarks.replay.agreement import agrees, is_free_text
from tierroute.benchmarks.replay.costs import recorded_usd, usd_in_place_of
from tierroute.benchmarks.replay.judging import ReplyJudge
from tierroute.benchmarks.replay.sending import Sender, Unanswered
from tierroute.benchmarks.replay.sites import NOT_RECORDED, Period, Site, Traffic
from tierroute.benchmarks.replay.verdicts import Outcome, Replayed, SiteReport, not_replayed, report_on
from tierroute.router.backend.sdk import SdkBackend
from tierroute.router.wrap.ledger import without_quotes
from tierroute.schemas.journal import CallAnswered
from tierroute.schemas.models import Model, ModelTable
from tierroute.schemas.results import Cost, Value
from tierroute.steps.costs.ceiling import dollars
from tierroute.steps.outcomes import Halt, StepFailed
from tierroute.steps.values.json_data import digest

_WEEK_DAYS = 7
_REQUEST_ID = re.compile(r" \(request [^\s)]+\)")
"""Problems are counted by their reason, which this would make different for every call."""
_Replies = list[tuple[Model, CallAnswered | Unanswered]]
"""Those to one call, with that of the site's own model first."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to replay. Of `models`, each site is sent to those that are cheaper than its own."""

    client: Any
    table: ModelTable
    models: Sequence[Model]
    judge: Judge | None
    ignored_fields: Sequence[str]
    margin: float
    max_usd: float | None
    concurrency: int
    record: Path | None


class ReplayReport(Value):
    """Which call sites could move down.

    Attributes:
        complete: Whether every sample was replayed to its end.
        days: From `first_call` to `last_call`, rounded up. Monthly figures are those days' scaled to 30.
        cost_usd: What the replays cost, beside the judge's `judge_usd`.
        left_out: The calls that belong to no site, by reason.
    """

    simulated: bool
    complete: bool
    monthly_saving_usd: float
    first_call: datetime
    last_call: datetime
    days: int
    margin: float
    cost_usd: Cost
    judge_usd: Cost
    sites: list[SiteReport]
    left_out: dict[str, int]
    warnings: list[str]


async def replay(traffic: Traffic, options: Options, on_call: Callable[[], object]) -> ReplayReport:
    """Raises `MissingKeyError` before anything is spent, and `StoreError` if the recording cannot be written."""
    with opened(options.record, None) as recording:
        return await _Replay(traffic, options, Spending(options.max_usd, recording)).run(on_call)


class _Replay:
    def __init__(self, traffic: Traffic, options: Options, spending: Spending) -> None:
        assert traffic.period is not None
        self._traffic, self._options, self._spending = traffic, options, spending
        self._period: Period = traffic.period
        self._backend, self._turn = SdkBackend(options.client), asyncio.Lock()
        self._sender = Sender(self._backend, options.table, spending.recording, options.concurrency)
        self._judge = ReplyJudge(options.judge, self._backend, spending) if options.judge else None
        self._replays: defaultdict[Site, list[Replayed]] = defaultdict(list)
        self._stopped: set[Site] = set()
        self._overrun: str | None = None

    async def run(self, on_call: Callable[[], object]) -> ReplayReport:
        settled = {site: self._without_replay(site) for site in self._traffic.sites}
        if sites := [site for site, report in settled.items() if report is None]:
            await self._backend.open()
            await self._replay_all(sites, on_call)
        return self._report([report or self._report_on(site) for site, report in settled.items()])

    def _models_for(self, site: Site) -> list[Model]:
        """Its own, and then the cheaper ones that its data may go to."""
        if (own := self._options.table.find(site.model)) is None:
            return []
        cheaper = (each for each in self._options.models if each.prices.output < own.prices.output)
        return [own, *(each for each in cheaper if not self._policy_problem(site, each.id))]

    def _policy_problem(self, site: Site, model: str) -> str | None:
        model_id = row.id if (row := self._options.table.find(model)) else model
        for policy in site.policies:
            if policy.models and model_id not in policy.models:
                return f"its data policy does not allow {model_id}"
            if policy.region and (problem := self._backend.region_problem(policy.region, model_id)):
                return problem
        return None

    def _judge_problem(self, site: Site) -> str | None:
        """Only free text goes to the judge."""
        judge = self._options.judge
        problem = judge and self._policy_problem(site, judge.model)
        if (judge and not problem) or not any(is_free_text(call.reply) for call, _ in self._traffic.calls_of(site)):
            return None
        if problem:
            return f"It has replies in free text, and {problem}. Give another --judge-model."
        return "It has replies in free text, which only a judge can score. Give --judge."

    def _without_replay(self, site: Site) -> SiteReport | None:
        """Nothing is spent on a site that no replay could decide."""
        reason: str | None
        if not (models := self._models_for(site)):
            reason = f"{site.model} is not in the table of prices."
        elif problem := self._policy_problem(site, site.model):
            reason = f"It cannot be sent with this client: {problem}."
        elif len(models) == 1:
            allowed = " and allowed by its data policy" * bool(site.policies)
            return not_replayed(site, self._period, "keep", f"None of the models to try is cheaper{allowed}.")
        elif not site.replayable_usd:
            is_unrecorded = site.skipped.keys() == {NOT_RECORDED}
            reason = "Give wrap record=True to keep its calls." if is_unrecorded else "No call can be replayed."
        elif self._options.client is None and site.is_on_a_cloud:
            reason = "Its calls went to a cloud, and are not sent elsewhere unasked. Give that cloud's --client."
        else:
            reason = self._judge_problem(site)
        return not_replayed(site, self._period, "undecided", reason) if reason else None

    def _in_turn(self, sites: Sequence[Site]) -> Iterator[tuple[Site, RecordedCall, str]]:
        """So that the cap falls on all sites alike."""
        for calls in zip_longest(*map(self._traffic.calls_of, sites)):
            yield from ((site, drawn[0], drawn[1]) for site, drawn in zip(sites, calls, strict=True) if drawn)

    def _accounts(self, sites: Sequence[Site]) -> Iterator[str]:
        for _, call, _ in self._in_turn(sites):
            yield from [_account_of(call), *([self._judge.account_of(call)] if self._judge else [])]

    async def _replay_all(self, sites: Sequence[Site], on_call: Callable[[], object]) -> None:
        if self._spending.recording.is_kept:
            self._spending.count_earlier_passes(self._accounts(sites), lambda _: Decimal(0))
        calls = self._in_turn(sites)

        async def work() -> None:
            for site, call, conversation in calls:
                if not (site in self._stopped or self._overrun):
                    await self._add(site, call, conversation)
                on_call()

        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(self._options.concurrency):
                    workers.create_task(work())
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from None

    async def _add(self, site: Site, call: RecordedCall, conversation: str) -> None:
        """A site stops at its first call that does not fit. To go on with those that do would favour short ones."""
        models = self._models_for(site)
        try:
            outcomes = await self._scored(call, await self._replies(site, call, models))
        except Halt:
            self._stopped.add(site)
        except StepFailed as failure:
            self._overrun = failure.reason
        else:
            usd = recorded_usd(call.reply, models[0], self._options.table)
            self._replays[site].append(Replayed(call.run_id, conversation, usd, outcomes))

    async def _replies(self, site: Site, call: RecordedCall, models: list[Model]) -> _Replies:
        replies: _Replies = []
        async with AsyncExitStack() as stack:
            async with self._turn:  # Under a tight cap, a later call that is cheaper would otherwise go first.
                covered = self._spending.account(_account_of(call), self._sender.worst_usd(call, models))
                account = await stack.enter_async_context(covered)
            if site in self._stopped:
                raise Halt(StepFailed("error_quota", CAP_IS_REACHED))
            for model in models:
                if self._overrun:
                    raise StepFailed("error_max_budget_usd", self._overrun)
                replies.append((model, await self._sender.send(call, model, account)))
                if isinstance(replies[0][1], Unanswered):  # The others would have nothing to be set against.
                    break
        return replies

    async def _scored(self, call: RecordedCall, replies: _Replies) -> dict[str, Outcome]:
        outcomes, in_words = {}, {}
        for model, reply in replies:
            if isinstance(reply, Unanswered):
                outcomes[model.id] = _without_reply(reply, is_own=model is replies[0][0])
                continue
            message = {"content": reply.content, "stop_reason": reply.stop_reason}
            usd = usd_in_place_of(call.reply, reply.usage, model, self._options.table)
            outcomes[model.id] = Outcome(agrees(call.reply, message, self._options.ignored_fields), usd)
            if outcomes[model.id].agrees is None:
                in_words[model.id] = message
        verdicts = await self._judge.judged(call, in_words) if self._judge and in_words else {}
        for name, judged in verdicts.items():
            problem = f"the judge failed: {without_quotes(judged.reason)}" if judged.passed is None else None
            outcomes[name] = Outcome(judged.passed, outcomes[name].usd, problem)
        return outcomes

    def _report_on(self, site: Site) -> SiteReport:
        cheaper = [model.id for model in self._models_for(site)[1:]]
        return report_on(site, self._period, self._replays[site], cheaper, self._options.margin)

    def _report(self, sites: list[SiteReport]) -> ReplayReport:
        return ReplayReport(
            simulated=self._sender.simulated or any(site.simulated for site in self._traffic.sites),
            complete=not (self._stopped or self._overrun),
            monthly_saving_usd=sum(site.monthly_saving_usd or 0 for site in sites),
            first_call=self._period.first,
            last_call=self._period.last,
            days=self._period.days,
            margin=self._options.margin,
            cost_usd=self._sender.spent_usd,
            judge_usd=self._judge.cost_usd if self._judge else Decimal(0),
            sites=sites,
            left_out=self._traffic.left_out,
            warnings=[*self._warnings()],
        )

    def _warnings(self) -> Iterator[str]:
        yield "The recorded replies are a model's own, so this measures agreement with that model, not accuracy."
        if self._period.days < _WEEK_DAYS:
            yield "The calls span less than a week, so the monthly figures may be far out."
        if self._overrun:
            yield f"The replay was stopped, as {self._overrun}."
        if names := sorted({site.name for site in self._stopped}):
            left = dollars(max(self._spending.left, Decimal(0)))
            yield f"The cap stopped {', '.join(names)}: the {left} left does not cover the worst case of a call."


def _account_of(call: RecordedCall) -> str:
    return digest("replay", call.run_id)


def _without_reply(failure: Unanswered, *, is_own: bool) -> Outcome:
    """A model that does not take the request cannot stand in, and why it does not is worth showing whole."""
    problem = _REQUEST_ID.sub("", failure.reason) if failure.is_refused else without_quotes(failure.reason)
    return Outcome(False if failure.is_refused and not is_own else None, problem=problem)
