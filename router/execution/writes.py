"""Makes a write at most once: its intent is stored before it starts, and an unknown outcome goes to a person."""

from dataclasses import replace

from tierroute.router.approvals.gate import Held
from tierroute.router.execution.invocation import Invocation
from tierroute.router.execution.tool_results import MayRepeat
from tierroute.schemas.journal import ToolFinished, WriteStarted
from tierroute.schemas.results import ToolCall
from tierroute.steps.conversation.tool_content import result_data
from tierroute.steps.outcomes import Halt, Pause, StepFailed
from tierroute.steps.state.proposals import notice_for
from tierroute.steps.state.records import WriteRecord
from tierroute.steps.tools.past_writes import known_writes, repeat_notice, repeated_write
from tierroute.steps.values.branch_order import are_side_by_side
from tierroute.steps.values.json_data import digest, to_json


async def write_once(write: Invocation, sent: ToolCall) -> ToolFinished:
    """Its result, or a notice that it is held or was made before. Raises `Pause` for an approval or a doubt.

    The caller holds the journal's lock on writing, or a sibling's write in flight would be taken for a doubt.
    """
    state, gate = write.scope.state, write.gate
    if unfinished := state.visit.writes.get((write.turn, sent.id)):
        return await _continue(write, unfinished)
    write.scope.require_not_stopped()
    # The arguments as sent count as well, since what a validator or a hook makes of them can differ each time.
    fingerprints = [digest(sent.name, sent.arguments, "as sent"), *gate.fingerprints]
    if notice := _skip_if_repeated(write, fingerprints):  # Then nobody need be asked.
        return notice
    asked_for = write.call
    try:
        await write.clear()
    except Held:
        return _hold(write, sent, fingerprints)
    if write.call is not asked_for:
        fingerprints = list(dict.fromkeys([*fingerprints, *gate.fingerprints]))
    if notice := _skip_if_repeated(write, fingerprints):
        return notice
    # What is left to repeat here is an idempotent write with no outcome.
    earlier = repeated_write(state, write.tool, fingerprints) if write.tool.idempotent else None
    key = earlier.started.key if earlier else state.stable_id("write", write.turn, sent.id)
    return await _start(write, fingerprints, key)


async def _continue(write: Invocation, unfinished: WriteRecord) -> ToolFinished:
    """An idempotent write may have had its effect, so no rule can stop it any more, and it is seen through."""
    if not unfinished.started.idempotent:
        if (answer := write.scope.state.answers.get(unfinished.doubt.id)) is None:
            raise Pause([unfinished.doubt])
        if answer.yes:
            return await write.result.succeeded(answer.detail)
        await write.clear()
    return await _start(write, unfinished.started.fingerprints, unfinished.started.key)


async def _start(write: Invocation, fingerprints: list[str], key: str) -> ToolFinished:
    scope, tool = write.scope, write.tool
    if doubts := scope.state.open_doubts:
        raise Pause(doubts)
    # That a second try had no effect says nothing of the first, so the same call must not get a new key later.
    is_second_try = tool.idempotent and any(each.started.key == key for each in known_writes(scope.state))
    if not is_second_try:
        scope.require_not_stopped()
    scope.record(
        WriteStarted(turn=write.turn, call=write.call, fingerprints=fingerprints, key=key, idempotent=tool.idempotent)
    )
    await scope.journal.commit()
    try:
        # The deadline does not cut a write short, since that would only put its outcome in doubt.
        return await write.invoke(tool.timeout, key, is_second_try=is_second_try)
    except TimeoutError:
        if tool.idempotent:
            reason = f"{tool.name} timed out; a resume makes the call again, with the same key"
            raise Halt(StepFailed("error_tool", reason, retryable=True)) from None
        raise Pause([scope.state.visit.writes[write.turn, write.call.id].doubt]) from None


def _hold(write: Invocation, sent: ToolCall, fingerprints: list[str]) -> ToolFinished:
    """What siblings hold is left out, so that the notice does not depend on which of them was quicker."""
    known = write.scope.state.root.proposals.seen_from(write.scope.state.place)
    is_held = any({*fingerprints} & {*held.notice.fingerprints} for held in known if held.status == "held")
    notice = notice_for(len(known) + 1, is_duplicate=is_held and not write.tool.repeatable)
    entry = replace(_notice(write, notice), notes=write.gate.check.notes, held=sent, fingerprints=fingerprints)
    write.scope.record(entry)
    return entry


def _skip_if_repeated(write: Invocation, fingerprints: list[str]) -> ToolFinished | None:
    """The notice that it is not made again, with the earlier result."""
    state = write.scope.state
    earlier = repeated_write(state, write.tool, fingerprints)
    if earlier is None or (earlier.finished is None and write.tool.idempotent):
        return None
    if (finished := earlier.finished) is None:
        if doubts := state.open_doubts:
            raise Pause(doubts)
        raise MayRepeat("not run again, as an earlier call with these arguments may have taken effect")
    if finished.error:
        raise MayRepeat(f"not run again, as it may have taken effect before: {result_data(finished)['message']}")
    is_relatives = earlier.started.key in state.root.relatives_writes
    is_news = is_relatives or are_side_by_side(state.agent(earlier.started.agent).place, state.place)
    entry = replace(
        _notice(write, repeat_notice(finished)),
        is_notice=True,
        whole=result_data(finished),
        notes=finished.notes,
        facts=finished.facts if is_news else {},
        repeats=earlier.started.key,
    )
    write.scope.record(entry)
    return entry


def _notice(write: Invocation, content: object) -> ToolFinished:
    return ToolFinished(turn=write.turn, call=write.call, content=to_json(content), is_json=True)
