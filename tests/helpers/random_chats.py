"""One chat drawn from a seed, over the workflows, replies and faults of a random run."""

from dataclasses import dataclass, field
from decimal import Decimal
from unittest import mock

from random_runs import RandomRun

from tierroute import Router
from tierroute.testing.api import service


@dataclass
class Turn:
    """What really happened in one run of the chat, and the latest that the router said of it."""

    result: object = None
    billed: Decimal = Decimal(0)
    writes: list = field(default_factory=list)
    approved: set = field(default_factory=set)


class RandomChat(RandomRun):
    def __init__(self, seed):
        super().__init__(seed)
        self.turns, self.late_effects, self.compactions = {}, [], 0

    def __repr__(self):
        return f"RandomChat({self.seed})"

    def _maybe_cancel(self):
        """Cancelling a send stops nothing."""

    def _draw_fault(self, reply):
        while (fault := super()._draw_fault(reply)).kind == "hang":
            pass
        return fault

    async def play(self):
        self._router = Router(
            *self.steps,
            client=self.sim.async_client(),
            budget=self.budget,
            quotas=self.quotas,
            permissions=self._permissions,
            retries=self._pick(0, 3),
            fallback=self.fallback,
            make_deps=self._as_deps,
        )
        chat, sent = self._router.thread("chat", history_tokens=self._pick(1000, 30_000)), []
        with mock.patch.object(service, "price", self._price):
            for number in range(5):
                sent.append(f"Message {number}. " + "壊れた。" * self._pick(0, 0, 200))
                await self._note(chat.asend(sent[-1], message_id=str(number)))
                while self._chance(0.6):
                    again = self._random.randrange(len(sent))
                    await self._note(
                        self._resume() if self._chance(0.5) else chat.asend(sent[again], message_id=str(again))
                    )
        for run_id, turn in self.turns.items():
            turn.result = await self._router.aget(run_id)
            self.compactions += "history_compacted" in str(self._router.export(run_id))
        return self

    async def _resume(self):
        """Any turn, with the answers to what it last said that it waits for."""
        run_id = self._pick(*self.turns, *list(self.turns)[-1:] * 3)
        self.approved = self.turns[run_id].approved
        answers = [self._answer(item) for item in getattr(self.turns[run_id].result, "pending", ())]
        return await self._router.aresume(run_id, answers=answers)

    async def _note(self, work):
        bill, writes = self.sim.bill, len(self.writes)
        result = await work
        turn = self.turns.setdefault(result.run_id, Turn())
        turn.result, turn.billed = result, turn.billed + self.sim.bill - bill
        turn.writes += self.writes[writes:]
        if result.run_id != list(self.turns)[-1] and (self.sim.bill, len(self.writes)) != (bill, writes):
            self.late_effects.append(result)
