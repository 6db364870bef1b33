"""The budgets that bound the open step of a run, and reserving a call against them and the quotas."""

import asyncio
import random
import time
from dataclasses import replace
from decimal import Decimal

from tierroute.router.journal import Journal
from tierroute.router.store import Exhausted
from tierroute.router.workflow import Workflow
from tierroute.steps import briefing
from tierroute.steps.metering import COUNT_MARGIN, Account, Room, Spend, WorstCase, dollars, fit
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.plain import byte_size

_LONGEST_QUOTA_POLL = 0.25


class Budgets:
    def __init__(self, workflow: Workflow, journal: Journal) -> None:
        self._workflow = workflow
        self._journal = journal
        self._state = journal.state

    def accounts(self) -> list[Account]:
        """The run's account comes first, so that it is the one blamed when both are short."""
        state = self._state
        step = self._workflow.steps[state.visit.step]
        passed = state.unrecorded_seconds(time.time())
        run_spend, step_spend = state.run_spend, state.step_spend[step.name]
        run = Account(self._workflow.budget, replace(run_spend, seconds=run_spend.seconds + passed), whole_run=True)
        own = Account(step.limits, replace(step_spend, seconds=step_spend.seconds + passed), whole_run=False)
        # A hand-off must be able to run after the run's budget is spent.
        return [own] if state.barred_by else [run, own]

    def first_to_expire(self) -> Account:
        return min(self.accounts(), key=lambda account: account.seconds_left)

    async def reserve(self, worst: WorstCase, room: Room) -> int:
        """The `max_tokens` to send, with its worst case held in the quotas. Raises `StepFailed` if there is no room."""
        run, own = self.accounts()
        max_tokens = fit(worst, room, [self._less_reviews(run, worst), own])
        if not self._workflow.quotas:
            return max_tokens
        return worst.output_within(await self._hold(worst.usd(room.least), worst.usd(max_tokens)), max_tokens)

    async def settle(self, usd: Decimal) -> None:
        if self._workflow.quotas:
            await self._journal.store.settle(self._journal.run_id, usd)

    async def _hold(self, least: Decimal, most: Decimal) -> Decimal:
        # Polling, because the other runs may be in other processes.
        delay = 0.005
        while (
            held := await self._journal.store.hold(self._journal.run_id, self._workflow.quotas, least, most)
        ) is None:
            await asyncio.sleep(random.uniform(delay / 2, delay))
            delay = min(delay * 1.5, _LONGEST_QUOTA_POLL)
        if isinstance(held, Exhausted):
            quota = f"quota {held.quota.name!r} has {dollars(max(held.left, Decimal(0)))} left this {held.quota.per}"
            raise StepFailed("error_quota", f"the next call could take {dollars(least)}, and {quota}", retryable=True)
        return held

    def _less_reviews(self, run: Account, drafting: WorstCase) -> Account:
        """A review reads what the open step has read, the other steps' evidence, and the draft that is to come."""
        state = self._state
        reviews = [(step, state.header.models[step.model]) for step in self._workflow.reviews_ahead[state.visit.step]]
        if not reviews or (run.budget.usd is None and run.budget.tokens is None):
            return run
        to_read = drafting.input_tokens + byte_size(briefing.evidence(state, skip_step=state.visit.step))
        needs = [review.need(model, to_read, state.step_spend[review.name]) for review, model in reviews]
        per_token = [Spend(WorstCase.of(model, 1).input_usd * COUNT_MARGIN, tokens=1) for _, model in reviews]
        return replace(run, kept_back=Spend.total(needs), kept_per_token=Spend.total(per_token))
