"""One run drawn from a seed: its workflow, caps, replies, faults, cancellations and the answers that people give."""

import asyncio
import math
import random
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal
from unittest import mock

from pydantic import BaseModel

from tierroute import (
    Answer,
    Ask,
    Budget,
    Call,
    Classify,
    Edge,
    Loop,
    Permissions,
    Prompt,
    Quota,
    Review,
    Router,
    ToolError,
    Upgrade,
    tool,
)
from tierroute.schemas.models import ModelTable
from tierroute.steps.stop_table import STOP_TABLE
from tierroute.testing import Fault, Reply, Simulator, ToolUse
from tierroute.testing.api import billing, service

RUN_ID = "run"
MAX_RESUMES = 12
STOP_REASONS = [*STOP_TABLE, "a_reason_from_the_future", None]
MODELS = ["haiku", "sonnet", "opus", "claude-haiku-4-5", "claude-sonnet-5-6"]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="}}


class Decision(BaseModel):
    action: Literal["done", "again"]


@tool(writes=False)
async def look_up(ticket: int, deps) -> str:
    """Read a ticket."""
    return await deps.use_tool("look_up", ticket)


@tool(writes=True)
async def refund(ticket: int, deps) -> str:
    """Refund a ticket."""
    return await deps.use_tool("refund", ticket)


@tool(writes=True)
async def hand_off(ticket: int, deps) -> str:
    """Give a ticket to a person."""
    return await deps.use_tool("hand_off", ticket)


@dataclass
class Charge:
    """One message as the simulator billed it. A `broken` one never reached the client whole."""

    step: str
    model: str
    message: dict
    usd: Decimal
    broken: bool

    @property
    def tokens(self):
        return sum(count for name, count in self.message["usage"].items() if name.endswith("_tokens"))

    @property
    def calls(self):
        return [(block["name"], block["input"]) for block in self.message["content"] if block["type"] == "tool_use"]


@dataclass
class Effect:
    """A tool did its work, while `after` was the latest message of a model."""

    tool: str
    ticket: int
    after: Charge | None


class RandomRun:
    """After `play`, `charges` and `effects` say what really happened, and `results` what the router said of it."""

    def __init__(self, seed):
        self.seed = seed
        self.charges, self.effects, self.results = [], [], []
        self.approved, self.asked_again = set(), []
        self.cancellations = 0
        self._random = random.Random(seed)
        self._tickets = 0
        self._answered = set()
        self._cap_rate = self._pick(0.05, 0.2, 0.4)
        self._fault_rate = self._pick(0, 0.1, 0.3)
        self._oddity_rate = self._pick(0, 0.2, 0.6)
        self._cancel_rate = self._pick(0, 0, 0.25)
        self._structured = self._chance(0.6)
        self.sim = Simulator(
            respond=self._respond, count_tokens=self._chance(0.9), inference_geo=self._pick(None, "us")
        )
        self.steps = self._draw_steps()
        self.budget = self._draw_budget()
        self.quotas = [Quota("shared", usd=self._draw_usd())] if self._chance(self._cap_rate) else []
        tools = sorted({name for step in self.steps for name in step.toolbox})
        self.guarded = [name for name in tools if self._chance(0.4)]
        self._permissions = Permissions(allow=[name for name in tools if name not in self.guarded], ask=self.guarded)
        self._draw_fallback(random.Random(f"fallback {seed}"))
        self._draw_upgrades(random.Random(f"upgrade {seed}"))

    def __repr__(self):
        return f"RandomRun({self.seed})"

    def _chance(self, probability):
        return self._random.random() < probability

    def _pick(self, *options):
        return self._random.choice(options)

    def _between(self, low, high):
        """Each order of magnitude is as likely as any other."""
        return math.exp(self._random.uniform(math.log(low), math.log(high)))

    # The workflow.

    def _draw_usd(self):
        return round(self._between(0.005, 0.3), 4)

    def _draw_budget(self):
        return Budget(
            usd=self._draw_usd() if self._chance(self._cap_rate) else None,
            tokens=int(self._between(3_000, 60_000)) if self._chance(self._cap_rate) else None,
            turns=self._random.randint(0, 3) if self._chance(self._cap_rate) else None,
        )

    def _draw_steps(self):
        kinds = [
            *self._pick([], [Classify if self._structured else Prompt]),
            Loop,
            *self._pick([], [], [Ask, Loop], [Prompt]),
            *self._pick([], [Review]),
            *self._pick([], [], [Call]),
        ]
        names = [f"{kind.kind}_{index}" for index, kind in enumerate(kinds)]
        return [self._draw_step(kind, names, index) for index, kind in enumerate(kinds)]

    def _draw_step(self, kind, names, index):
        name, onward = names[index], names[index + 1 : index + 2]
        edges = [Edge(to) for to in onward] + [Edge(to, on="error") for to in onward if self._chance(0.5)]
        if kind is Ask:
            return Ask(name, question="Which ticket?", next=edges)
        if kind is Call:
            return Call(name, tool=hand_off, arguments={"ticket": 0}, keep_output=True)
        if self._chance(0.3):
            back = self._pick(*names[: index + 1])
            condition = {"when": {"action": "again"}} if self._structured and self._chance(0.5) else {"on": "error"}
            edges.insert(0, Edge(back, max_visits=2, **condition))
        own_options = {Loop: {"tools": [look_up, refund]}, Review: {"send_back": self._pick(None, names[index - 1])}}
        return kind(
            name,
            model=self._pick(*MODELS),
            prompt=f"{name}\n" + "Follow the policy. " * self._pick(0, 10, 300),
            output=Decision if self._structured else None,
            budget=self._draw_budget(),
            max_tokens=self._pick(None, None, 200, 2_000, 22_000),
            max_tokens_floor=self._pick(1024, 64),
            max_repairs=self._pick(0, 2, 2),
            next=edges,
            **own_options.get(kind, {}),
        )

    def _draw_fallback(self, draw):
        """Stand-ins, and for each model the requests of the run during which it is down, and how."""
        self.fallback, self._outages = None, {}
        if draw.random() < 0.6:
            return
        others = {model: [other for other in MODELS if other != model] for model in MODELS}
        self.fallback = {model: draw.sample(others[model], draw.randint(1, 2)) for model in MODELS}
        for index, step in enumerate(self.steps):
            if hasattr(step, "fallback") and draw.random() < 0.2:
                self.steps[index] = replace(step, fallback=draw.sample(MODELS, draw.randint(0, 2)))
        faults = [*map(Fault.status, (429, 500, 529)), Fault.status(404, message="model: gone"), Fault.disconnect()]
        for model in draw.sample(MODELS, 3):
            start = draw.choice([0, 0, 1, 2, 4])
            self._outages[ModelTable().wire_id(model)] = (
                range(start, start + draw.choice([3, 6, 99])),
                draw.choice(faults),
            )

    def _draw_upgrades(self, draw):
        for index, step in enumerate(self.steps):
            if isinstance(step, Loop) and draw.random() < 0.35:
                on = draw.sample(["write", "answer", "invalid", "stuck"], draw.randint(1, 4))
                model = draw.choice([other for other in MODELS if other != step.model])
                thinking = step.model in ("opus", "claude-sonnet-5-6") or draw.random() < 0.7
                upgrade = Upgrade(model, on=on, stay=draw.random() < 0.3)
                self.steps[index] = replace(step, upgrade=upgrade, thinking=thinking)

    # The model.

    def _respond(self, request):
        reply = self._draw_reply(request)
        item = self._draw_fault(reply) if self._chance(self._fault_rate) else reply
        during, fault = self._outages.get(request.model, ((), None))
        item = fault if len(self.sim.requests) - 1 in during else item
        self._serving = (request.system.partition("\n")[0], isinstance(item, Fault))
        if isinstance(item, Fault) and item.kind == "hang":
            self._cancel_after(self._pick(0, 50))
        else:
            self._maybe_cancel()
        return item

    def _price(self, message, model):
        step, broken = self._serving
        self.charges.append(Charge(step, model.id, message, billing.price(message, model), broken))
        return self.charges[-1].usd

    def _draw_fault(self, reply):
        return self._pick(
            Fault.status(self._pick(400, 408, 429, 500, 529)),
            Fault.status(429, error_code="enforced_spend_limit_reached"),
            Fault.disconnect(),
            Fault.timeout(),
            Fault.hang(reply),
            Fault.mid_stream(reply),
            Fault.cut_stream(reply),
        )

    def _draw_reply(self, request):
        # A reply that takes all of its room costs the most that a call can.
        length = self._pick(None, None, None, request.max_tokens, int(self._between(50, 20_000)))
        calls = [self._draw_call() for _ in range(self._pick(1, 1, 2, 4))]
        if not self._chance(self._oddity_rate):
            content = calls if request.tools and self._chance(0.6) else [self._draw_answer(request)]
            return Reply(*content, output_tokens=length)
        text = self._pick([], [""], [" \n"], ["Not JSON."], ['{"action": 7}'], [self._draw_answer(request)])
        reason = self._pick(*STOP_REASONS) if self._chance(0.7) else self._pick("end_turn", "pause_turn")
        details = {"type": "refusal", "category": self._pick("cyber", "bio", None)} if reason == "refusal" else None
        content = [*text, *self._pick([], calls)]
        return Reply(*content, stop_reason=reason, stop_details=details, output_tokens=length)

    def _draw_answer(self, request):
        action = self._pick("done", "again")
        draft = f'{{"action": "{action}"}}' if self._structured else '"Sorted."'
        if not request.system.startswith("review"):
            return draft
        verdict = self._pick("upheld", "replaced", "sent_back")
        return f'{{"verdict": "{verdict}", "feedback": "Check the date.", "replacement": {draft}}}'

    def _draw_call(self):
        self._tickets += 1
        ticket = self._random.randint(1, self._tickets) if self._chance(0.4) else self._tickets
        name = self._pick("look_up", "refund") if self._chance(0.9) else "no_such_tool"
        return ToolUse(name, {"ticket": ticket if self._chance(0.9) else "not a number"})

    # The tools.

    async def use_tool(self, name, ticket):
        self._maybe_cancel()
        await asyncio.sleep(0)
        if self._chance(0.1):
            raise self._pick(ToolError("no such ticket"), TimeoutError())
        self.effects.append(Effect(name, ticket, self.charges[-1] if self.charges else None))
        await asyncio.sleep(0)
        if self._chance(0.1):
            raise self._pick(RuntimeError("the connection was lost"), TimeoutError())
        return "Détails du dossier. " * self._pick(0, 1, 1, 400)

    # The caller.

    def _maybe_cancel(self):
        if self._chance(self._cancel_rate):
            self._cancel_after(self._random.randint(0, 4))

    def _cancel_after(self, ticks, task=None):
        """Time is counted in turns of the event loop, so that a seed always cancels at the same point."""
        task = task or self._task
        if ticks:
            asyncio.get_running_loop().call_soon(self._cancel_after, ticks - 1, task)
        else:
            task.cancel()

    async def play(self, **options):
        router = Router(
            *self.steps,
            client=self.sim.async_client(),
            budget=self.budget,
            quotas=self.quotas,
            permissions=self._permissions,
            retries=self._pick(0, 3),
            fallback=self.fallback,
            make_deps=self._as_deps,
            **options,
        )
        with mock.patch.object(service, "price", self._price):
            result = await self._outcome(router, self._start(router))
            for _ in range(MAX_RESUMES):
                if result.subtype != "paused" and not getattr(result, "retryable", False):
                    break
                answers = [self._answer(item) for item in getattr(result, "pending", ())]
                result = await self._outcome(router, router.aresume(RUN_ID, answers=answers))
                if self._chance(0.3):  # A double click.
                    result = await self._outcome(router, router.aresume(RUN_ID, answers=answers))
        self.journal = router.export(RUN_ID)["journal"]
        return self

    async def _as_deps(self):
        return self

    async def _start(self, router):
        message = ["My headphones broke. 壊れた。" * self._pick(1, 1, 20, 400), *self._pick([], [], [], [IMAGE])]
        if self._chance(0.5):
            return await router.arun(message, run_id=RUN_ID)
        return [event async for event in router.astream(message, run_id=RUN_ID)][-1]

    async def _outcome(self, router, work):
        self._task = asyncio.create_task(work)
        await asyncio.wait([self._task])
        self.cancellations += self._task.cancelled()
        self.results.append(await router.aget(RUN_ID) if self._task.cancelled() else self._task.result())
        return self.results[-1]

    def _answer(self, item):
        if item.id in self._answered:
            self.asked_again.append(item)
        self._answered.add(item.id)
        if item.kind == "question":
            return Answer(item.id, reply="The first one.")
        call = (item.call.name, item.call.arguments["ticket"])
        if item.kind == "in_doubt":
            return Answer(item.id, happened=call in self.writes)
        if approve := self._chance(0.8):
            self.approved.add(call)
        return Answer(item.id, approve=approve)

    @property
    def writes(self):
        return [(effect.tool, effect.ticket) for effect in self.effects if effect.tool != "look_up"]
