"""Gives a step what it asks of the outside world. steps/effects.py says what each effect is."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any, NoReturn

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.execution.branch_calls import BranchCalls
from tierroute.router.execution.model_calls import call_for_summary, call_for_turn
from tierroute.router.execution.runtime_visits import RuntimeVisit
from tierroute.router.execution.subagent_calls import Walk
from tierroute.router.execution.supervisor import Supervisor
from tierroute.router.execution.tool_calls import Delegate, ToolCalls
from tierroute.router.run.budgets import Budgets
from tierroute.router.run.hook_calls import HookCalls
from tierroute.router.run.journal import as_it_was
from tierroute.router.run.scope import AgentScope
from tierroute.router.threads import Overdue, call_user_code, within
from tierroute.router.workflow.data_policy import summary_model
from tierroute.schemas.journal import CallAnswered, Entry, HookRan, StepFinished, ToolFinished
from tierroute.schemas.models import Model
from tierroute.schemas.results import ToolCall
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.costs.ceiling import Account, OutputTokenRange
from tierroute.steps.effects import BranchCall
from tierroute.steps.hooks import HookEvent
from tierroute.steps.loop.summaries import summary_settings
from tierroute.steps.outcomes import Output, StepFailed
from tierroute.steps.outputs.output_type import Written
from tierroute.steps.permissions.verdicts import Layers
from tierroute.steps.state.run_state import RunState
from tierroute.steps.user_context import Context
from tierroute.steps.values.json_data import sendable


class StepEffects:
    """The effects of one visit."""

    def __init__(self, scope: AgentScope, delegate: Delegate, walk: Walk) -> None:
        self.state = scope.state
        self._scope = scope
        self._delegate = delegate
        self._walk = walk
        self._budgets = Budgets(scope)
        self._refolded: RunState | None = None

    @property
    def layers(self) -> Layers:
        return self._scope.layers

    def model(self, model_id: str) -> Model:
        return self._scope.model(model_id)

    def wire_id(self, model: str) -> str:
        return self._scope.workflow.table.wire_id(model)

    def state_on_entry(self) -> RunState:
        visit = self.state.visit
        if self._refolded is None and (since := [*visit.tool_results.values(), *visit.subagents.values()]):
            self._refolded = as_it_was(self.state, min(entry.position for entry in since))
        return self._refolded or self.state

    def context(self) -> Context:
        return self._scope.context(self.state_on_entry())

    def record(self, entry: Entry) -> None:
        self._scope.record(entry)

    def accounts(self) -> Sequence[Account]:
        return self._budgets.accounts()

    def output_of(self, finished: StepFinished) -> Output:
        return self._scope.view.output_of(finished)

    async def call_model(self, turn: int, output_range: OutputTokenRange) -> CallAnswered:
        return await call_for_turn(self._scope, turn, output_range)

    async def count_tokens(self, conversation: Conversation) -> int | None:
        try:
            async with asyncio.timeout(self._budgets.seconds_left):
                return await self._scope.meter.count_tokens(conversation)
        except (ApiFailure, TimeoutError):  # An estimate will do. The next call meets the same fault, and reports it.
            return None

    def summary_settings(self) -> dict[str, Any]:
        workflow = self._scope.workflow
        model = summary_model(self._scope.step, self._scope.workflows)
        return summary_settings(model, workflow.models[model])

    async def summarize(self, turn: int, request: Conversation, output_range: OutputTokenRange) -> CallAnswered:
        return await call_for_summary(self._scope, turn, request, output_range)

    async def run_tools(self, turn: int, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        return await ToolCalls(self._scope, turn, self._delegate).run(calls)

    async def run_branches(self, calls: Sequence[BranchCall], concurrency: int, *, collects_errors: bool) -> Output:
        return await BranchCalls(self._walk, self._scope, calls, collects_errors=collects_errors).run(concurrency)

    async def run_in_runtime(self) -> Written:
        return await RuntimeVisit(self._scope, self, self._delegate).run()

    async def run_function(self, fn: Callable[..., Any], argument: Any) -> Any:
        account = self._budgets.first_to_expire()
        account.require_time()
        try:
            async with self._scope.until_stopped():
                value = await within(account.seconds_left, call_user_code(fn, argument))
        except Overdue:
            raise account.out_of_time() from None
        self._budgets.first_to_expire().require_time()  # Async code that blocks the loop cannot be stopped on time.
        return value

    @cached_property
    def _supervisor(self) -> Supervisor:
        return Supervisor(self._scope, self._delegate)

    async def supervise(self, fn: Callable[..., Any], argument: Any) -> Any:
        return await self._supervisor.run(self.run_function(fn, argument))

    async def supervise_each(self, fn: Callable[[Any], Awaitable[Any]], arguments: Sequence[Any]) -> list[Any]:
        async def each_at_once(given: Sequence[Any]) -> list[Any]:
            return await asyncio.gather(*map(fn, given))

        return list(await self.supervise(each_at_once, arguments))

    async def call_aside(self, key: str, request: Conversation, output_range: OutputTokenRange) -> CallAnswered:
        return await self._supervisor.call_model(key, request, output_range)

    async def call_tool(self, call: ToolCall) -> ToolFinished:
        return await self._supervisor.call_tool(call)

    def stop(self, failure: StepFailed) -> NoReturn:
        self._supervisor.stop(failure)

    async def check_prompt(self, text: str, pending_id: str | None) -> None:
        """A hook that failed denies, though it has not judged the text. So a resume asks again."""
        is_message = pending_id is None
        if pending_id not in self.state.prompt_checks or any(ran.failed for ran in self._denials(pending_id)):
            # A subagent's message is a model's, and no business of its callers' hooks. A reply is a person's.
            hooks = HookCalls(self._scope, "UserPromptSubmit", callers=not is_message)
            await hooks.run(pending_id, prompt=text)
        if denials := self._denials(pending_id):
            reason = denials[0].reason or f"the hook {denials[0].hook} said deny"
            retryable = all(ran.failed for ran in denials)
            raise StepFailed("error_rejected", reason, retryable=retryable, bars_models=is_message)

    def _denials(self, pending_id: str | None) -> list[HookRan]:
        return [ran for ran in self.state.prompt_checks.get(pending_id, {}).values() if ran.decision == "deny"]

    async def notify(self, event: HookEvent, **about: Any) -> list[str]:
        answers = await hooks.run(**about) if (hooks := HookCalls(self._scope, event)) else []
        return [sendable(note) for said in answers if (note := said.output.additional_context)]
