"""Tells whoever streams a run what is happening, as events that end in its result."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine, Generator
from copy import deepcopy
from typing import Any, TypeVar

from tierroute.router.backend.protocol import OnText
from tierroute.router.threads import uninterrupted, wait_for
from tierroute.schemas import events, journal
from tierroute.schemas.events import Event
from tierroute.schemas.labels import without_items
from tierroute.schemas.results import StepError, ToolCall
from tierroute.steps.conversation.tool_content import shown_data
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.branch_order import Place, are_side_by_side
from tierroute.steps.values.json_data import texts_of

Emit = Callable[[Event], None]


class Listener:
    """The source of a run's events.

    Keeps one rule: the text that was streamed since the last withdrawal is the answer, or on its way to be it.

    That is the text of `streamed_steps`. Any other step in `text_from` keeps its text once it has finished.
    Agents that work side by side withdraw none of each other's.
    The text of a turn that an upgrade may discard is held back, and comes whole if the turn is kept.
    """

    def __init__(self, emit: Emit | None, streamed_steps: Collection[str], text_from: Collection[str]) -> None:
        self._emit = emit
        self._streamed_steps = streamed_steps
        self._text_from = text_from
        self._shown: dict[Place, list[events.TextDelta]] = {}
        self._held_back: dict[Place, OnText] = {}

    def step_entered(self, state: RunState) -> None:
        if self._emit:
            self._emit(events.StepEntered(run_id=state.header.run_id, step=state.step_label))

    def tool_started(self, state: RunState, call: ToolCall) -> None:
        if self._emit:
            self._emit(events.ToolStarted(step=state.step_label, call=deepcopy(call)))

    def saw(self, entry: journal.Entry, state: RunState) -> None:
        if self._emit is None:
            return
        match entry:
            case journal.CallFailed() | journal.StepFinished(error=StepError()):
                self.withdraw_unless(None, state.place)  # At once, since a retry's wait or a hand-off can take long.
            case journal.StepFinished() if self._is_aside_of(state):
                del self._shown[state.place]
            case journal.MessageAdded(role="assistant") if show := self._held_back.pop(state.place, None):
                assert state.visit.last_reply is not None
                if text := "".join(texts_of(state.visit.last_reply.content)):
                    show(text)
        if event := _event_for(entry, state):
            self._emit(event)

    def begin_attempt(self, state: RunState, may_be_discarded: bool = False) -> OnText | None:
        """Where the attempt's text goes. With nobody listening to it, the call is not streamed."""
        if (emit := self._emit) is None:
            return None
        self.withdraw_unless(None, state.place)
        self._held_back.pop(state.place, None)
        if without_items(step := state.step_label) not in self._text_from:
            return None

        def show(text: str) -> None:
            self._shown.setdefault(state.place, []).append(delta := events.TextDelta(step=step, text=text))
            emit(delta)

        if may_be_discarded:
            self._held_back[state.place] = show
            return None
        return show

    def withdraw_unless(self, answer: object, by: Place = ()) -> None:
        for place, shown in list(self._shown.items()):
            if self._emit and not are_side_by_side(place, by) and answer != "".join(delta.text for delta in shown):
                self._emit(events.TextWithdrawn(step=self._shown.pop(place)[0].step))

    def _is_aside_of(self, state: RunState) -> bool:
        shown, step = self._shown.get(state.place), state.step_label
        return bool(shown and shown[0].step == step and step not in self._streamed_steps)


def _event_for(entry: journal.Entry, state: RunState) -> Event | None:
    step = state.step_label
    match entry:
        case journal.StepFinished():
            return events.StepLeft(step=step, to=entry.to, why=entry.why)
        case journal.RunStopped(why=str(why)):
            return events.StepLeft(step=step, to=None, why=why)
        case journal.CallAnswered(stop_reason=stop_reason, usage=usage, usd=usd):
            request = state.request_of(entry)
            return events.ModelReplied(
                step=step,
                model=request.model,
                stop_reason=stop_reason,
                usage=usage,
                cost_usd=usd,
                in_place_of=request.reserved.in_place_of,
            )
        case journal.TurnDiscarded(why=trigger_name, to_model=to_model):
            from_model = state.visit.attempts[entry.turn].model
            return events.TurnUpgraded(step=step, why=trigger_name, from_model=from_model, to_model=to_model)
        case journal.ToolFinished(denied_by=str()):
            return events.ToolDenied(**state.denials[-1].model_dump())
        case journal.ToolFinished(held=ToolCall()):
            return events.ToolHeld(step=step, call=deepcopy(entry.call))
        case journal.ToolFinished():
            return events.ToolEnded(step=step, call=deepcopy(entry.call), content=shown_data(entry), error=entry.error)
        case journal.Compacted(failure=None, trigger=trigger, tokens_before=before, tokens_after=after):
            return events.CompactBoundary(step=step, trigger=trigger, tokens_before=before, tokens_after=after)
        case journal.HistoryCompacted(tokens_before=before, tokens_after=after) if entry.turns_dropped:
            return events.CompactBoundary(step=step, trigger="budget", tokens_before=before, tokens_after=after)
    return None


T = TypeVar("T")


async def streamed(run: Callable[[Emit], Coroutine[Any, Any, T]]) -> AsyncGenerator[Event | T, None]:
    """Closing the stream cancels the run."""
    events: asyncio.Queue[Event | None] = asyncio.Queue()
    running = asyncio.create_task(run(events.put_nowait))
    running.add_done_callback(lambda _: events.put_nowait(None))
    try:
        while (event := await events.get()) is not None:
            yield event
        yield running.result()
    finally:
        running.cancel()
        await uninterrupted(asyncio.wait([running]))


def in_sync(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    async def following() -> T | None:
        return await anext(items, None)

    try:
        while (item := wait_for(following())) is not None:
            yield item
    finally:
        if not sys.is_finalizing():  # By then the background loop has stopped, and would never answer.
            wait_for(items.aclose())
