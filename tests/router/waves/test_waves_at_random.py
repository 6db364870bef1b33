"""The random runs, through message batches whose endpoints fail too. A failure names its seed."""

import asyncio
from decimal import Decimal
from unittest import mock

import pytest
from random_runs import MAX_RESUMES, RandomRun

from tierroute import Budget, Router, TierrouteError
from tierroute.testing import Fault, Simulator
from tierroute.testing.api import service

pytestmark = pytest.mark.slow

FAULTS = [Fault.disconnect(), Fault.timeout(), Fault.cut_stream(), *map(Fault.status, (429, 500, 502, 529))]


class RandomBatch(RandomRun):
    """Its passes are cancelled at random, and so is the batch itself."""

    async def play(self):
        faults = {name: self._draw_endpoint_faults() for name in ("create", "list", "retrieve", "results")}
        self.sim = Simulator(respond=self._respond, batch_faults=faults)
        self.cap = self._draw_usd() / 4 if self._chance(0.3) else None
        options = {"budget": self.budget, "quotas": self.quotas, "permissions": self._permissions}
        self.router = Router(
            *self.steps, client=self.sim.async_client(), fallback=self.fallback, make_deps=self._as_deps, **options
        )
        with mock.patch.object(service, "price", self._price):
            for _ in range(MAX_RESUMES):
                self._task = asyncio.create_task(self._pass())
                await asyncio.wait([self._task])
                if self._task.cancelled():
                    await self._meddle()
                elif (result := self._task.result()) and not getattr(result, "retryable", False):
                    break
            self._cancel_rate = self._fault_rate = 0
            self._outages, self._task = {}, asyncio.create_task(asyncio.sleep(0))
            while not (result := await self._pass()):
                pass
        self.result = await self.router.aget(result.run_id)
        return self

    def _draw_endpoint_faults(self):
        return [self._pick(*FAULTS) if self._chance(self._fault_rate) else None for _ in range(8)]

    async def _pass(self):
        budget = self.cap and Budget(usd=self.cap)
        results = self.router.amap(["Broken."], batch_id="b", batch_api=True, poll_seconds=1e-4, budget=budget)
        try:
            [result] = [each async for each in results]
        except TierrouteError as error:
            if "was not created" not in str(error):
                raise
            return None
        return result

    async def _meddle(self):
        self.cancellations += 1
        [info] = await self.router.aruns()
        if info.subtype == "waiting" and self._chance(0.5):
            await self.router.acancel_batch("b", poll_seconds=1e-4)


def test_no_overspend_no_write_twice_and_no_request_paid_twice():
    async def play_all():
        return [await RandomBatch(seed).play() for seed in range(120)]

    for run in (runs := asyncio.run(play_all())):
        billed = sum(charge.usd for charge in run.charges)
        # Each reply that was billed is on the receipt, once. One that was bought twice would be on the bill alone.
        assert (run.result.cost_usd, run.sim.bill, run.sim.rejected) == (billed, billed, []), run
        assert sum(line.calls for line in run.result.receipt) == len(run.charges), run
        assert {charge.message["usage"]["service_tier"] for charge in run.charges} <= {"batch"}, run
        for usd in filter(None, [run.cap, run.budget.usd, *(quota.usd for quota in run.quotas)]):
            assert billed <= Decimal(str(usd)), run
        for step in (step for step in run.steps if getattr(step, "budget", None)):
            charges, budget = [each for each in run.charges if each.step == step.name], step.budget
            assert budget.usd is None or sum(each.usd for each in charges) <= Decimal(str(budget.usd)), run
            assert budget.tokens is None or sum(each.tokens for each in charges) <= budget.tokens, run
        assert len(run.writes) == len(set(run.writes)), run
    assert min(sum(map(bool, column)) for column in zip(*map(reached, runs), strict=True)) >= 3


def reached(run):
    subtype = run.result.subtype
    errored = [batch for batch in run.sim.batches if batch.counts["errored"]]
    return run.cancellations, run.writes, errored, subtype == "success", subtype == "error_quota"
