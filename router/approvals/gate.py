"""Stands in front of one tool call: its hooks, then the rules, then whoever must approve it."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from tierroute.router.run.budgets import Budgets
from tierroute.router.run.hook_calls import HookAnswer, HookCalls, consult, entry_for, hook_input
from tierroute.router.run.scope import AgentScope
from tierroute.schemas.errors import ToolError
from tierroute.schemas.journal import AnswerGiven, ToolChecked
from tierroute.schemas.results import Denier, Pending, ToolCall
from tierroute.steps.hooks import HookOutput
from tierroute.steps.outcomes import Pause
from tierroute.steps.outputs.model_json import MissingTag, require_tags
from tierroute.steps.permissions.verdicts import Verdict, approvers, decide, is_held, is_hidden
from tierroute.steps.tools.arguments import is_flat, require_exact_decimals, unquoted
from tierroute.steps.tools.rewrites import BadRewrite, changes_by, merged, with_changes
from tierroute.steps.tools.tool import Tool, fingerprints_of
from tierroute.steps.values.json_data import sendable, to_json

_LONGEST_WAIT = timedelta(days=36_500).total_seconds()
_MAX_EDITS = 3
"""Two callbacks, or a callback and a hook, could otherwise undo each other's edits for ever."""


class Denied(ToolError):
    """A hook, a rule, the mode or an approver refused the call."""

    def __init__(self, by: Denier, reason: str) -> None:
        super().__init__(reason, kind="not_allowed")
        self.by = by


class Held(Exception):
    """The call is only proposed for now."""


class ToolGate:
    """The checks in front of one tool call.

    `check.call` and `arguments` are the call as it now stands, after any rewrite.
    """

    def __init__(self, scope: AgentScope, turn: int, tool: Tool[..., Any], call: ToolCall) -> None:
        self._scope = scope
        self._tool = tool
        self._hooks = HookCalls(scope, "PreToolUse", tool.name)
        self._earlier = scope.state.visit.checks.get((turn, call.id))
        self._may_hold = scope.state.root.releasing is None and (turn, call.id) not in scope.state.visit.writes
        self.check = replace(self._earlier) if self._earlier else ToolChecked(turn=turn, call=call)
        is_settled = self._earlier or is_flat(call.arguments) or not scope.step.model_calls_tools
        self.arguments = self._parsed() if is_settled else self._read_from_model()
        self._approvers_notes: list[str] = []

    @property
    def fingerprints(self) -> list[str]:
        return fingerprints_of(self._tool, self.check.call.arguments, self.arguments)

    def _read_from_model(self) -> dict[str, Any]:
        call = self.check.call
        if (sent := unquoted(call.arguments, self._tool.takes)) != call.arguments:
            self.check.call = call.model_copy(update={"arguments": sent})
        require_exact_decimals(sent, arguments := self._parsed())
        try:
            require_tags(sent, self._tool.takes)
        except MissingTag as problem:
            raise ToolError(f"bad arguments: {problem}") from None
        return arguments

    def _parsed(self) -> dict[str, Any]:
        try:
            return self._tool.parse(self.check.call.arguments)
        except ToolError:
            # Naming the bad arguments would describe a tool that was not offered, and invite another try.
            if is_hidden(self._tool.name, self._scope.layers):
                raise Denied("rule", f"a rule denies every call to {self._tool.name}") from None
            raise

    async def clear(self) -> None:
        """Returns only if the call may run. Raises `Denied`, `Held`, or `Pause` while it waits for a person."""
        is_new = self._earlier is None
        if self.check.asks_person and (answer := self._require_persons_yes()) and answer.arguments is not None:
            self._take_edit(answer)
            is_new = True
        verdict = self._verdict(await (self._hooks_afresh() if is_new else self._hooks_again()))
        if not self.check.asks_person:
            await self._seek_approval(verdict)
            self.check.notes = [*self.check.notes, *dict.fromkeys(self._approvers_notes)]
        if self.check != self._earlier and (self._earlier or self._hooks or verdict.decision != "allow"):
            self._scope.record(replace(self.check))
        if self.check.asks_person:
            self._require_persons_yes()

    def _verdict(self, answers: list[HookAnswer]) -> Verdict:
        if self._may_hold and is_held(self._tool, self.arguments, self._scope.layers):
            self._scope.record(replace(self.check, asks_person=None, approved=False))
            raise Held
        hooks = [said.verdict for said in answers if said.verdict]
        verdict = decide(self._tool, self.arguments, self._scope.layers, hooks)
        if verdict.decision == "deny":
            raise Denied(verdict.by, verdict.reason)
        return verdict

    # Hooks.

    async def _hooks_afresh(self) -> list[HookAnswer]:
        if not self._hooks:
            return []
        self._hooks.tell_observers(self.check.call.id, tool_input=self.arguments)
        answers = await self._ask_hooks()
        self.check.notes = [sendable(note) for said in answers if (note := said.output.additional_context)]
        if not (changes := self._changes(answers)):
            return answers
        self._change("hook", changes)
        self.check.rewritten = {hook: list(names) for hook, names in changes.items()}
        # Each hook must have seen the arguments that run, and only one that rewrote them alone already has.
        alone = next(iter(changes)) if len(changes) == 1 else None
        # What a hook allowed were other arguments. What it objected to still counts.
        standing = [said for said in answers if said.hook == alone or said.output.decision != "allow"]
        return [*standing, *await self._hooks_on_settled_arguments(skip=alone)]

    async def _hooks_again(self) -> list[HookAnswer]:
        """After a pause, a write is checked against what holds now. For a read, what the hooks said stands."""
        return await self._hooks_on_settled_arguments() if self._tool.writes else []

    async def _hooks_on_settled_arguments(self, skip: str | None = None) -> list[HookAnswer]:
        answers = await self._ask_hooks(skip)
        for hook, changes in self._changes(answers).items():
            if others := changes.keys() - self.check.rewritten.get(hook, ()):
                raise Denied("hook", f"the hook {hook} changed {min(others)} after the arguments had been checked")
        return answers

    async def _ask_hooks(self, skip: str | None = None) -> list[HookAnswer]:
        if not self._hooks:
            return []
        answers = await self._hooks.ask(self.check.call.id, skip=skip, tool_input=self.arguments)
        if denial := next((said.verdict for said in answers if said.output.decision == "deny"), None):
            raise Denied("hook", denial.reason)
        return answers

    def _changes(self, answers: list[HookAnswer], by: Denier = "hook") -> dict[str, dict[str, Any]]:
        """For each hook that changes arguments, their new values."""
        wanted = {said.hook: said.output.updated_input for said in answers if said.output.updated_input is not None}
        try:
            changes = {
                hook: changes_by(hook, new, self._tool, self.check.call, self.arguments) for hook, new in wanted.items()
            }
        except BadRewrite as problem:
            raise Denied(by, str(problem)) from None
        return {hook: changed for hook, changed in changes.items() if changed}

    def _change(self, by: Denier, changes: dict[str, dict[str, Any]]) -> None:
        try:
            call = with_changes(self.check.call, merged(changes))
            self.check.call, self.arguments = call, self._tool.parse(call.arguments)
        except (BadRewrite, ToolError) as problem:
            raise Denied(by, f"the rewritten arguments cannot be used: {problem}") from None

    # Approval.

    async def _seek_approval(self, verdict: Verdict) -> None:
        editor = None
        for _ in range(_MAX_EDITS + 1):
            if verdict.decision != "ask":
                self.check.asks_person = verdict.reason if verdict.decision == "defer" else None
                return
            if (editor := await self._ask_approvers(verdict, skip=editor)) is None:
                return
            self.check.rewritten = {}
            verdict = self._verdict(await self._hooks_afresh())
            if self.check.rewritten:  # These are no longer the arguments that the editor approved.
                editor = None
        raise Denied("can_use_tool", "the approval callbacks and hooks keep changing the arguments")

    async def _ask_approvers(self, verdict: Verdict, skip: object) -> object:
        """Stops at a callback that edits the arguments, and returns it, for then all must be checked anew."""
        asked = approvers(self._scope.layers, verdict.layer)
        self.check.asks_person = verdict.reason if None in asked else None
        for callback in () if self.check.approved else asked:
            if callback is None or callback is skip:
                continue
            said = await self._ask_callback(callback)
            if changes := self._changes([said], "can_use_tool"):
                self._change("can_use_tool", changes)
                return callback
            if said.output.decision != "allow":
                self.check.asks_person = sendable(said.output.reason) or verdict.reason
        self.check.approved = any(asked)
        return None

    async def _ask_callback(self, callback: Any) -> HookAnswer:
        scope, call = self._scope, self.check.call
        owner = next(each for each in scope.lineage if any(rules.can_use_tool is callback for rules in each.layers))
        about = {"tool_name": call.name, "tool_use_id": call.id, "tool_input": self.arguments}
        given = hook_input(owner, scope, event="PreToolUse", **about)
        said = HookAnswer(
            "can_use_tool", 0, *await consult("can_use_tool", callback, given, Budgets(scope).seconds_left, _approval)
        )
        scope.record(entry_for(said, "PermissionRequest", call.id))
        if said.output.decision == "deny":
            raise Denied("can_use_tool", sendable(said.output.reason) or "can_use_tool denied this call")
        if note := said.output.additional_context:
            self._approvers_notes.append(sendable(note))
        return said

    # A person.

    def _require_persons_yes(self) -> AnswerGiven | None:
        """Their answer, unless it was they who gave the call the arguments that it has."""
        state, check = self._scope.state, self.check
        if check.edit and state.answers[check.edit].arguments == check.call.arguments:
            return None
        pending_id = state.pending_id("approval", check.turn, check.call.model_dump(), check.edit)
        if (answer := state.answers.get(pending_id)) is None:
            raise Pause([state.asked.get(pending_id) or self._pending(pending_id)])
        if answer.expired:
            raise Denied("expiry", "nobody approved this call in time")
        if not answer.yes:
            raise Denied("person", answer.detail or "a person denied this call")
        return answer

    def _pending(self, pending_id: str) -> Pending:
        waits = [min(rules.approval_seconds, _LONGEST_WAIT) for rules in self._scope.layers if rules.approval_seconds]
        return Pending(
            id=pending_id,
            kind="approval",
            step=self._scope.state.step_label,
            call=self.check.call,
            reason=self.check.asks_person,
            expires_at=datetime.now(UTC) + timedelta(seconds=min(waits)) if waits else None,
        )

    def _take_edit(self, answer: AnswerGiven) -> None:
        """With other arguments it is another call, on which nothing has had its say."""
        call = self.check.call.model_copy(update={"arguments": answer.arguments})
        self.check = ToolChecked(turn=self.check.turn, call=call, edit=answer.pending_id)
        self.arguments = self._parsed()
        self._approvers_notes.append(f"A person changed this call's arguments to {to_json(answer.arguments)}")


def _approval(answer: Any) -> HookOutput | str:
    if isinstance(answer, bool):
        return HookOutput("allow" if answer else "deny")
    if not isinstance(answer, HookOutput) or answer.decision is None or answer.out_of_place("PreToolUse"):
        return "returned neither a bool nor a HookOutput with a decision"
    if answer.updated_input is not None and answer.decision in ("ask", "defer"):
        return "edited a call that it did not allow"
    return answer
