"""One run with branches, drawn from a seed: its shape, caps, replies, faults, delays, cancellations and answers."""

import asyncio
import random
from collections import Counter
from decimal import Decimal

from tierroute import Answer, Budget, Each, Function, Loop, Parallel, Permissions, Quota, Ref, Reject, Router, tool
from tierroute.testing import Fault, Reply, Simulator, ToolUse

RUN_ID = "run"
MAX_RESUMES = 25


@tool(writes=False)
async def look_up(ticket: int, deps) -> str:
    """Read a ticket."""
    await deps.dawdle()
    return "Open."


@tool(writes=True)
async def refund(ticket: int, deps) -> str:
    """Refund a ticket."""
    return await deps.refund(ticket)


async def guard(ctx) -> str:
    await ctx.deps.dawdle()
    if ctx.deps.rejects:
        raise Reject("not safe")
    return "safe"


class RandomBranches:
    """After `play`, `refunds` and `answered` say what really happened, and `results` what the router said of it."""

    def __init__(self, seed):
        self.seed, self._random = seed, random.Random(seed)
        self.refunds, self.results, self.approved, self.asked_again = [], [], set(), []
        self.answered = Counter()
        """How often each turn of each branch got a whole reply, which is billed."""
        self.cancellations = self.most_writes_at_once = self._writes_open = 0
        self._asked = set()
        self.rejects = self._chance(0.15)
        self._fault_rate, self._cancel_rate = self._pick(0, 0, 0.15), self._pick(0, 0, 0.1)
        self.step_usd, self.run_usd, self.quota_usd = (self._draw_usd() for _ in range(3))
        self.needs_approval, self._is_held = self._chance(0.4), self._chance(0.3)
        self.sim = Simulator(respond=self._respond)

    def __repr__(self):
        return f"RandomBranches({self.seed})"

    def _chance(self, probability):
        return self._random.random() < probability

    def _pick(self, *options):
        return self._random.choice(options)

    def _draw_usd(self):
        return Decimal(self._random.randint(2, 15)) / 100 if self._chance(0.25) else Decimal(5)

    def _draw_router(self):
        items = [f"item {number}" for number in range(self._random.randint(1, 5))]
        step, options = self._draw_each("each"), {"budget": Budget(usd=self.step_usd)}
        if self._chance(0.5):
            branches = {"each": step, "guard": Function("guard", guard), "alone": self._draw_worker("alone")}
            step = Parallel("work", branches=branches, collect_errors=self._chance(0.3), **options)
        else:
            step = self._draw_each("work", **options)
        return Router(
            Function("list", lambda ctx: items, next="work"),
            step,
            client=self.sim.async_client(),
            budget=Budget(usd=self.run_usd),
            quotas=[Quota("shared", usd=self.quota_usd)] if self.quota_usd < 5 else [],
            permissions=Permissions(allow=["refund"] * (not self.needs_approval), hold=["refund"] * self._is_held),
            retries=self._pick(0, 2),
        )

    def _draw_each(self, name, **options):
        run, concurrency = self._draw_worker("item"), self._pick(1, 2, 8)
        return Each(
            name, over=Ref("list"), run=run, concurrency=concurrency, collect_errors=self._chance(0.3), **options
        )

    def _draw_worker(self, prompt):
        loop = Loop("loop", prompt=prompt, tools=[look_up, refund], max_tokens=self._pick(1100, 4096))
        return self._pick(loop, Router(loop))

    def _respond(self, request):
        self._maybe_cancel()
        if self._chance(self._fault_rate):
            return self._pick(Fault.status(400), Fault.status(529), Fault.status(529), Fault.disconnect())
        self.answered[request.system, request.text, len(request.messages)] += 1
        length = self._pick(None, None, min(request.max_tokens, 1000))
        if len(request.messages) > 3 or self._chance(0.25):
            return Reply("Done.", output_tokens=length)
        names = [self._pick("look_up", "refund") for _ in range(self._pick(1, 2))]
        return Reply(*(ToolUse(name, {"ticket": self._random.randint(1, 4)}) for name in names), output_tokens=length)

    async def dawdle(self):
        """Time is counted in turns of the event loop."""
        self._maybe_cancel()
        for _ in range(self._pick(0, 1, 10, 100)):
            await asyncio.sleep(0)

    async def refund(self, ticket):
        self._writes_open += 1
        self.most_writes_at_once = max(self.most_writes_at_once, self._writes_open)
        try:
            await self.dawdle()
            self.refunds.append(ticket)
            await self.dawdle()
        finally:
            self._writes_open -= 1
        if self._chance(0.1):
            raise TimeoutError
        return "Refunded."

    def _maybe_cancel(self):
        if self._chance(self._cancel_rate):
            asyncio.get_running_loop().call_soon(self._task.cancel)

    async def play(self):
        router = self._draw_router()
        result = await self._outcome(router, router.arun("Help.", run_id=RUN_ID, deps=self))
        for _ in range(MAX_RESUMES):
            if result.subtype != "paused" and (result.subtype == "error_quota" or not getattr(result, "retryable", 0)):
                break
            pending = getattr(result, "pending", [])
            answers = [self._answer(item) for item in self._pick(pending, pending[:1], pending[-1:])]
            result = await self._outcome(router, router.aresume(RUN_ID, answers=answers, deps=self))
        self.journal = (await router.aexport(RUN_ID))["journal"]
        return self

    async def _outcome(self, router, work):
        self._task = asyncio.create_task(work)
        await asyncio.wait([self._task])
        self.cancellations += self._task.cancelled()
        self.results.append(await router.aget(RUN_ID) if self._task.cancelled() else self._task.result())
        return self.results[-1]

    def _answer(self, item):
        self.asked_again += [item] * (item.id in self._asked)
        self._asked.add(item.id)
        ticket = item.call.arguments["ticket"]
        if item.kind == "in_doubt":
            return Answer(item.id, happened=ticket in self.refunds)
        if approve := self._chance(0.8):
            self.approved.add(ticket)
        return Answer(item.id, approve=approve)
