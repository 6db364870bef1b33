"""Calls the hooks of one event side by side, and records what each said."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from tierroute.router.run.budgets import Budgets
from tierroute.router.run.scope import AgentScope
from tierroute.router.threads import call_user_code, detached, within
from tierroute.schemas.errors import Reject
from tierroute.schemas.journal import HookRan
from tierroute.steps.hooks import TOOL_EVENTS, Hook, HookEvent, HookInput, HookOutput
from tierroute.steps.permissions.verdicts import Verdict
from tierroute.steps.user_context import with_copies
from tierroute.steps.values.json_data import sendable

logger = logging.getLogger("tierroute")

_BEFORE_AN_ACTION = ("UserPromptSubmit", "PreToolUse")
_GRACE_SECONDS = 0.5
"""What a hook still gets once the time is up, so that a quick one can redact or log what has already happened."""


@dataclass(frozen=True)
class HookAnswer:
    """One hook's answer. `layer` is where the hook stands among the permissions."""

    hook: str
    layer: int
    output: HookOutput
    failed: bool = False

    @property
    def verdict(self) -> Verdict | None:
        if (decision := self.output.decision) is None:
            return None
        reason = self.output.reason or f"the hook {self.hook} said {decision}"
        return Verdict(decision, "hook", sendable(reason), self.layer)


@dataclass(frozen=True)
class _Placed:
    """A hook, with its name in the journal, its layer among the permissions, and the agent that it belongs to."""

    hook: Hook
    name: str
    layer: int
    owner: AgentScope


class HookCalls:
    """The hooks that listen to one event of one agent: its own, and those of its callers."""

    def __init__(self, scope: AgentScope, event: HookEvent, tool_name: str = "", *, callers: bool = True) -> None:
        self._scope = scope
        self._event = event
        self._tool_name = tool_name
        listening = self._listening() if scope.has_hooks else ()
        self._placed = [each for each in listening if callers or each.owner is scope]

    def __bool__(self) -> bool:
        return bool(self._placed)

    async def run(self, call_id: str | None = None, **about: Any) -> list[HookAnswer]:
        self.tell_observers(call_id, **about)
        return await self.ask(call_id, **about)

    def tell_observers(self, call_id: str | None, **about: Any) -> None:
        for placed in self._placed:
            if placed.hook.observer:
                observe = partial(_observe, placed, self._input(placed, call_id, about))
                self._scope.observers.tell(placed.hook.fn, observe)

    async def ask(self, call_id: str | None, *, skip: str | None = None, **about: Any) -> list[HookAnswer]:
        """The answers of those that are not observers, in the order in which the hooks were given."""
        asked = [placed for placed in self._placed if not placed.hook.observer and placed.name != skip]
        if not asked:
            return []
        seconds = Budgets(self._scope).seconds_left
        answers = await asyncio.gather(*(_ask(each, self._input(each, call_id, about), seconds) for each in asked))
        for said in answers if self._event != "Stop" else ():  # By then the journal has its last entry.
            self._scope.record(entry_for(said, self._event, call_id))
        return answers

    def _listening(self) -> Iterator[_Placed]:
        labels: list[str] = []
        for depth, scope in enumerate(self._scope.lineage):
            step = scope.workflow.steps.get(scope.state.visit.step)
            of_step = step.hooks if step and (scope is self._scope or self._event in TOOL_EVENTS) else ()
            for layer, hooks in enumerate((scope.workflow.hooks, of_step), 2 * depth):
                for hook in hooks:
                    if hook.event == self._event and hook.matches(self._tool_name):
                        labels.append(hook.label)
                        number = labels.count(hook.label)
                        yield _Placed(hook, hook.label if number == 1 else f"{hook.label}#{number}", layer, scope)

    def _input(self, placed: _Placed, call_id: str | None, about: dict[str, Any]) -> HookInput:
        tool = {"tool_name": self._tool_name, "tool_use_id": call_id} if self._tool_name else {}
        return hook_input(placed.owner, self._scope, event=self._event, **tool, **about)


def hook_input(owner: AgentScope, source: AgentScope, **about: Any) -> HookInput:
    """A hook sees the run of the router that it belongs to, even when the event is a subagent's."""
    context, about = owner.uncopied_context(about=source), deepcopy(about) | {"step": source.state.step_label}
    if source.state.place:
        return _BranchHookInput(**(vars(context) | about))
    return HookInput(**(vars(with_copies(context)) | about))


class _BranchHookInput(HookInput):
    """Copies the outputs when they are first read. They can hold a whole list, and there are events for each item."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        vars(self)["_originals"] = {name: vars(self).pop(name) for name in ("outputs", "previous")}

    def __getattr__(self, name: str) -> Any:
        if name not in (originals := vars(self).get("_originals", ())):
            raise AttributeError(name)
        return vars(self).setdefault(name, deepcopy(originals[name]))


def entry_for(said: HookAnswer, event: str, call_id: str | None) -> HookRan:
    output = said.output
    return HookRan(
        event=event,
        hook=said.hook,
        call_id=call_id,
        decision=output.decision,
        reason=sendable(output.reason),
        context=sendable(output.additional_context),
        failed=said.failed,
    )


async def consult(
    who: str, fn: Callable[[HookInput], Any], given: HookInput, seconds: float, read: Callable[[Any], HookOutput | str]
) -> tuple[HookOutput, bool]:
    """The answer of the user's code, and whether it failed, which is a denial. `read` can say what is wrong with it."""
    try:
        answer = read(await within(seconds, call_user_code(fn, given)))
    except Reject as rejection:
        answer = read(HookOutput("deny", reason=str(rejection) or None))
    except TimeoutError:
        answer = "timed out"
    except Exception as error:
        logger.warning("%s raised in run %s", who, given.run_id, exc_info=True)
        # Not its message, which could hold the very thing that the hook is there to keep from the model.
        return HookOutput("deny", reason=f"{who} raised {type(error).__name__}"), True
    if isinstance(answer, HookOutput):
        return answer, False
    logger.warning("%s %s in run %s", who, answer, given.run_id)
    return HookOutput("deny", reason=f"{who} {answer}"), True


async def _ask(placed: _Placed, given: HookInput, seconds: float) -> HookAnswer:
    def read(answer: Any) -> HookOutput | str:
        if not isinstance(answer, HookOutput | None):
            return f"returned {type(answer).__name__}, not a HookOutput or None"
        if answer and (part := answer.out_of_place(given.event)):
            return f"answered with {part}, which has no meaning at {given.event}"
        return answer or HookOutput()

    async def seen_through(told: HookInput) -> Any:
        """The run stops waiting when its time is up, but only its own timeout cuts such a hook short."""
        call = detached(within(hook.timeout, call_user_code(hook.fn, told)))
        return await asyncio.shield(call)

    hook = placed.hook
    if given.event not in _BEFORE_AN_ACTION:
        seconds = max(seconds, _GRACE_SECONDS)
    fn = seen_through if seconds < hook.timeout and given.event not in _BEFORE_AN_ACTION else hook.fn
    output, failed = await consult(f"the hook {placed.name}", fn, given, min(seconds, hook.timeout), read)
    return HookAnswer(placed.name, placed.layer, output, failed)


async def _observe(placed: _Placed, given: HookInput) -> None:
    await consult(f"the observer {placed.name}", placed.hook.fn, given, placed.hook.timeout, lambda _: HookOutput())
