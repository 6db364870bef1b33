"""Runs the tool calls of one turn: reads side by side, writes one at a time and at most once."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from tierroute.router.budgets import Budgets
from tierroute.router.journal import Journal
from tierroute.router.threads import call_user_code, one_line
from tierroute.router.workflow import Workflow
from tierroute.schemas.errors import ToolError
from tierroute.schemas.journal import AnswerGiven, ToolFinished, WriteStarted
from tierroute.schemas.results import Pending, ToolCall
from tierroute.schemas.spec import suggest
from tierroute.steps.outcomes import Pause
from tierroute.steps.permissions import permission_for
from tierroute.steps.plain import sendable, to_data, to_json
from tierroute.steps.state import RunState, WriteRecord, result_data
from tierroute.steps.tools import DEPS, Tool

logger = logging.getLogger("tierroute")


def doubt_about(write: WriteRecord, state: RunState) -> Pending:
    started = write.started
    pending_id = state.pending_id("in_doubt", started.turn, started.call.id, write.starts)
    return Pending(id=pending_id, kind="in_doubt", step=started.step, call=started.call)


def open_doubts(state: RunState) -> list[Pending]:
    doubts = (doubt_about(write, state) for write in state.visit.writes.values() if not write.finished)
    return [doubt for doubt in doubts if doubt.id not in state.answers]


class ToolCalls:
    def __init__(self, workflow: Workflow, journal: Journal, deps: Any, turn: int) -> None:
        self._journal = journal
        self._state = journal.state
        self._visit = journal.state.visit
        self._toolbox = workflow.steps[self._visit.step].toolbox
        self._permissions = workflow.permissions
        self._budgets = Budgets(workflow, journal)
        self._deps = deps
        self._turn = turn

    async def run(self, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        """A write waits for the calls before it, and the calls after it wait for the write."""
        pending: list[Pending] = []
        for batch in self._batches(calls):
            waits = await asyncio.gather(*map(self._answer, batch)) if batch[1:] else [await self._answer(batch[0])]
            pending += [item for items in waits for item in items]
            await self._journal.commit()
            if pending and pending[-1].kind == "in_doubt":  # That write may still be running.
                break
        if pending:
            raise Pause(pending)
        return [self._visit.tool_results[self._turn, call.id] for call in calls]

    def _batches(self, calls: Sequence[ToolCall]) -> Iterator[list[ToolCall]]:
        unanswered = [call for call in calls if (self._turn, call.id) not in self._visit.tool_results]
        for writes, group in groupby(unanswered, lambda c: c.name in self._toolbox and self._toolbox[c.name].writes):
            adjacent = list(group)
            yield from ([call] for call in adjacent) if writes else [adjacent]

    async def _answer(self, call: ToolCall) -> list[Pending]:
        """Record the call's result, or say what it waits for."""
        try:
            tool = self._find(call)
            arguments = tool.parse(call.arguments)
            self._journal.record(await (self._write if tool.writes else self._read)(tool, call, arguments))
        except ToolError as error:
            self._journal.record(self._failure(call, error, no_effect=True))
        except Pause as pause:
            return pause.pending
        return []

    def _find(self, call: ToolCall) -> Tool[..., Any]:
        if tool := self._toolbox.get(call.name):
            return tool
        offered = [name for name, tool in self._toolbox.items() if permission_for(tool, self._permissions) != "deny"]
        raise ToolError(f"there is no tool {call.name!r}; {suggest(call.name, offered)}", kind="not_found")

    async def _read(self, tool: Tool[..., Any], call: ToolCall, arguments: dict[str, Any]) -> ToolFinished:
        self._require_leave(tool, call)
        try:
            return await self._invoke(tool, call, arguments, min(tool.timeout, self._seconds_left))
        except TimeoutError:
            raise ToolError(f"{tool.name} timed out") from None

    async def _write(self, tool: Tool[..., Any], call: ToolCall, arguments: dict[str, Any]) -> ToolFinished:
        key, fingerprint = (self._turn, call.id), tool.fingerprint(arguments)
        if unfinished := self._visit.writes.get(key):
            answer = self._answer_to(doubt_about(unfinished, self._state))
            if answer.yes:
                return self._success(tool, call, answer.detail)
        elif not tool.repeatable and (earlier := self._same_write(call, fingerprint)):
            return self._repeat(call, earlier)
        self._require_leave(tool, call)
        if doubts := open_doubts(self._state):
            raise Pause(doubts)
        self._journal.record(WriteStarted(turn=self._turn, call=call, fingerprint=fingerprint))
        await self._journal.commit()
        try:
            # The deadline does not cut a write short, since that would only put its outcome in doubt.
            return await self._invoke(tool, call, arguments, tool.timeout)
        except TimeoutError:
            raise Pause([doubt_about(self._visit.writes[key], self._state)]) from None

    def _require_leave(self, tool: Tool[..., Any], call: ToolCall) -> None:
        permission = permission_for(tool, self._permissions)
        if permission == "deny":
            raise ToolError(f"a rule denies {tool.name}", kind="not_allowed")
        if self._seconds_left <= 0:
            raise ToolError("not run, because the time budget is used up")
        pending_id = self._state.pending_id("approval", self._turn, call.model_dump())
        if permission == "ask" or pending_id in self._state.answers:  # A denial stands, whatever the rules are by now.
            answer = self._answer_to(Pending(id=pending_id, kind="approval", step=self._visit.step, call=call))
            if not answer.yes:
                raise ToolError(answer.detail or "a person denied this call", kind="not_allowed")

    def _answer_to(self, item: Pending) -> AnswerGiven:
        if answer := self._state.answers.get(item.id):
            return answer
        raise Pause([item])

    def _same_write(self, call: ToolCall, fingerprint: str) -> ToolFinished | None:
        """A write that crashed counts too: it may have had its effect first."""
        for write in self._state.writes:
            # The arguments as sent are compared as well, since a default such as the time differs on every call.
            sent_again = (write.started.call.name, write.started.call.arguments) == (call.name, call.arguments)
            if (
                (sent_again or write.started.fingerprint == fingerprint)
                and write.finished
                and not write.finished.no_effect
            ):
                return write.finished
        return None

    @property
    def _seconds_left(self) -> float:
        return self._budgets.first_to_expire().seconds_left

    async def _invoke(
        self, tool: Tool[..., Any], call: ToolCall, arguments: dict[str, Any], seconds: float
    ) -> ToolFinished:
        deps = {DEPS: self._deps} if tool.takes_deps else {}
        try:
            async with asyncio.timeout(seconds):
                return self._success(tool, call, to_data(await call_user_code(tool.fn, **arguments, **deps)))
        except (ToolError, TimeoutError):
            raise
        except Exception as error:
            logger.warning("tool %s raised in run %s", tool.name, self._journal.run_id, exc_info=True)
            return self._failure(call, ToolError(one_line(error)), no_effect=False)

    def _success(self, tool: Tool[..., Any], call: ToolCall, data: Any) -> ToolFinished:
        is_text = isinstance(data, str) and bool(data.strip())  # The API rejects blank text, so that goes quoted.
        facts = {name: data[name] for name in tool.facts if isinstance(data, dict) and name in data}
        content = data if is_text else to_json(data)
        return ToolFinished(turn=self._turn, call=call, content=content, is_json=not is_text, facts=facts)

    def _repeat(self, call: ToolCall, earlier: ToolFinished) -> ToolFinished:
        if earlier.error:
            raise ToolError(f"not run again, as it may have taken effect before: {result_data(earlier)['message']}")
        return ToolFinished(turn=self._turn, call=call, content=earlier.content, is_json=earlier.is_json)

    def _failure(self, call: ToolCall, error: ToolError, *, no_effect: bool) -> ToolFinished:
        content = to_json({"error": error.kind, "message": sendable(str(error))})
        return ToolFinished(
            turn=self._turn, call=call, content=content, is_json=True, error=error.kind, no_effect=no_effect
        )
