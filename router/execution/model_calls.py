"""A step's model calls. Each is answered from the journal if it was made before, and otherwise through the meter."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from functools import partial

from tierroute.router.execution.batched_calls import defer
from tierroute.router.meter.ledger import Ledger
from tierroute.router.meter.meter import ModelCall
from tierroute.router.meter.reservations import require_within
from tierroute.router.run.budgets import Budgets, budget_given_after
from tierroute.router.run.scope import AgentScope
from tierroute.router.threads import uninterrupted
from tierroute.schemas.journal import CallAnswered, CallFailed, CallReserved
from tierroute.schemas.limits import Budget
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.costs.ceiling import Account, OutputTokenRange, Spend, WorstCase
from tierroute.steps.outcomes import Halt, StepFailed, WindowFull
from tierroute.steps.state.records import ModelRequest
from tierroute.steps.state.run_state import RunState

_CACHE_SECONDS = 300


async def call_for_turn(scope: AgentScope, turn: int, output: OutputTokenRange) -> CallAnswered:
    """One turn of the open step's own conversation."""
    state, ledger = scope.state, _JournalLedger(scope, turn)
    conversation, last = state.conversations[state.visit.step], state.visit.last_reply
    if reply := _replayed(scope, state.visit.attempts.get(turn), conversation, ledger):
        return reply
    upgrade, may_be_discarded = scope.step.turn_upgrade, False
    if upgrade and state.visit.step in state.upgraded:
        conversation = conversation.upgraded(upgrade.model, upgrade.effort)
    elif upgrade:
        may_be_discarded = True
    call = _call(scope, conversation, output)
    # After a change of model the free bound is by bytes, which would leave a tight budget little room for the reply.
    call.counts_before_lowering = upgrade is not None and conversation.is_measured_by_another
    call.cache_tail, call.last_answerer = state.visit.step in scope.workflow.cached_steps, last.model if last else None
    call.cached_by = _warm_fallback(state, conversation) if call.fallbacks and call.cache_tail else None
    call.listen = partial(scope.listener.begin_attempt, state, may_be_discarded)
    return await _made(scope, call, ledger, state.visit.attempts.get(turn))


async def call_for_summary(
    scope: AgentScope, turn: int, request: Conversation, output: OutputTokenRange
) -> CallAnswered:
    return await _summary(scope, request, output, _JournalLedger(scope, turn, for_summary=True))


async def call_for_history(scope: AgentScope, request: Conversation, output: OutputTokenRange) -> CallAnswered:
    return await _summary(scope, request, output, _HistoryLedger(scope, 0, for_summary=True))


def side_ledger(scope: AgentScope, key: str) -> Ledger:
    """For a request that an outside runtime makes itself."""
    return _JournalLedger(scope, 0, key=key)


class SideCalls:
    """The calls that one visit makes outside a conversation of its own. Any number can be open at once."""

    def __init__(self, scope: AgentScope, *, cache_tail: bool = False) -> None:
        self._scope = scope
        self._cache_tail = cache_tail
        self._running: set[asyncio.Task[CallAnswered]] = set()
        self._has_ended = False
        self._stopped_by: StepFailed | Halt | None = None

    async def call(self, key: str, request: Conversation, output: OutputTokenRange) -> CallAnswered:
        """It has a task of its own, so that the visit can wait for it even if its caller does not."""
        self._running.add(task := asyncio.create_task(self._call(key, request, output)))
        task.add_done_callback(self._running.discard)
        return await task

    async def end(self) -> None:
        """No call outlives its visit. Those that are sent are seen through, so that a resume need not pay again.

        Raises what stopped all model calls, even if the step has caught it.
        """
        self._has_ended, task = True, asyncio.current_task()
        try:
            if self._running and not (task and task.cancelling()):
                await asyncio.wait(self._running)
        finally:
            if unfinished := [each for each in self._running if each.cancel()]:
                await uninterrupted(asyncio.wait(unfinished))
        if self._stopped_by and not (task and task.cancelling()):
            raise self._stopped_by

    def require_open(self) -> None:
        if self._has_ended or self._stopped_by:
            raise self._stopped_by or StepFailed(
                "error_during_execution", "the call was not sent, as its step has ended"
            )

    async def _call(self, key: str, request: Conversation, output: OutputTokenRange) -> CallAnswered:
        self.require_open()
        scope, ledger = self._scope, _SideLedger(self._scope, key, self)
        try:
            if reply := _replayed(scope, earlier := scope.state.visit.side_calls.get(key), request, ledger):
                return reply
            call = _call(scope, request, output)
            call.cache_tail = self._cache_tail
            return await _made(scope, call, ledger, earlier)
        except (StepFailed, Halt) as stop:
            if isinstance(stop, Halt) or stop.bars_models:
                self._stopped_by = self._stopped_by or stop
            raise


class _JournalLedger(Budgets):
    """The budgets of a run's open step, with its calls kept in the run's journal."""

    def __init__(self, scope: AgentScope, turn: int, *, for_summary: bool = False, key: str | None = None) -> None:
        super().__init__(scope)
        self.quotas, self.queue = scope.quotas, scope.journal.queue
        self._turn, self._for_summary, self._key = turn, for_summary, key

    def accounts(self, worst: WorstCase | None = None) -> Sequence[Account]:
        if worst:  # Asked before each attempt is reserved, and again after each wait for other calls.
            self._scope.require_not_stopped()
        return super().accounts(worst)

    def open(self, reserved: CallReserved) -> None:
        reserved.turn, reserved.for_summary, reserved.key = self._turn, self._for_summary, self._key
        self._scope.record(reserved)

    def close(self, reserved: CallReserved, outcome: CallAnswered | CallFailed) -> None:
        if isinstance(outcome, CallAnswered):
            outcome.turn = self._turn
        outcome.reservation = reserved.position
        self._scope.record(outcome)

    async def commit(self) -> None:
        await self._scope.journal.commit()


class _HistoryLedger(_JournalLedger):
    """The ledger of a chat's summary. It has a budget of its own, since the first step's is not made for it."""

    def accounts(self, worst: WorstCase | None = None) -> Sequence[Account]:
        own = Account(Budget().with_step_defaults(), Spend(), whole_run=False, owner="the summary's")
        return [*(account for account in super().accounts() if account.whole_run), own]


class _SideLedger(_JournalLedger):
    """The ledger of a side call, which may have waited for its turn until its visit is over."""

    def __init__(self, scope: AgentScope, key: str, calls: SideCalls) -> None:
        super().__init__(scope, 0, key=key)
        self._calls = calls

    def accounts(self, worst: WorstCase | None = None) -> Sequence[Account]:
        if worst:
            self._calls.require_open()
        return super().accounts(worst)


def _call(scope: AgentScope, conversation: Conversation, output: OutputTokenRange) -> ModelCall:
    model_id = conversation.settings["model"]
    model, fallbacks = scope.model(model_id), scope.fallbacks(scope.step, model_id)
    if conversation.is_measured_by_another:
        conversation = conversation.for_model(model_id, model)
    return ModelCall(conversation, model, output, fallbacks=fallbacks)


async def _summary(
    scope: AgentScope, request: Conversation, output: OutputTokenRange, ledger: _JournalLedger
) -> CallAnswered:
    reply = _replayed(scope, earlier := scope.state.visit.batched_summary, request, ledger)
    return reply or await _made(scope, _call(scope, request, output), ledger, earlier)


def _made(
    scope: AgentScope, call: ModelCall, ledger: _JournalLedger, earlier: ModelRequest | None
) -> Awaitable[CallAnswered]:
    """No call is made directly beside one that is in a message batch, as it could wait hours for that one's room."""
    if scope.wave or scope.state.calls_in_batches:
        return defer(scope, call, ledger, earlier)
    return scope.meter.call(call, ledger)


def _warm_fallback(state: RunState, conversation: Conversation) -> str | None:
    """Each change of model writes the whole conversation to another cache, so a fallback keeps it while it is warm."""
    last = conversation.last_measure
    if not (last and last.fallback_model and time.time() - last.at < _CACHE_SECONDS):
        return None
    has_moved = state.request_of(last).reserved.in_place_of != conversation.settings["model"]
    return None if has_moved else last.fallback_model


def _replayed(
    scope: AgentScope, earlier: ModelRequest | None, conversation: Conversation, ledger: _JournalLedger
) -> CallAnswered | None:
    outcome = earlier and earlier.outcome
    if isinstance(outcome, CallFailed) and outcome.window_is_full:
        raise WindowFull(outcome.reason)
    if not (earlier and isinstance(outcome, CallAnswered)):
        return None
    # A run that an overshoot stopped goes on once it is given a budget that covers what was spent.
    may_pass = conversation.has_server_tools or budget_given_after(scope.state, outcome) is not None
    require_within(earlier.reserved, outcome, ledger, may_pass=may_pass)
    return outcome
