"""Ends a chat's turn for good once the chat has moved on. All that it can still take is word of a write in doubt."""

from tierroute.router.run.journal import record, recover
from tierroute.schemas.journal import AnswerGiven, RunStopped, Superseded, ToolFinished
from tierroute.schemas.results import StepError
from tierroute.steps.outcomes import can_go_on
from tierroute.steps.state.records import WriteRecord
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import to_json


def supersede(state: RunState, why: str) -> None:
    """For a run that no worker has. What it waits for is withdrawn, and what it holds is never made."""
    if state.stopped is None:
        recover(state)
    assert state.stopped is not None
    if state.superseded or not (state.stopped.pending or can_go_on(state.stopped.error, by="new_budget")):
        return
    record(Superseded(why=why), state)
    for item in state.withdrawn:
        record(AnswerGiven(pending_id=item.id, by=None, yes=False, detail=f"withdrawn, as {why}"), state)
    _stop(state, None if state.withdrawn else state.stopped.error)


def take_answers(state: RunState, answers: list[AnswerGiven]) -> None:
    """A write that did not happen is not tried again, since the user may have changed their mind."""
    for answer in answers:
        record(answer, state)
    if answers:
        _stop(state, None)


def _stop(state: RunState, error: StepError | None) -> None:
    for write in state.writes:
        if write.finished is None and (answer := state.answers.get(write.doubt.id)):
            record(_outcome(write, answer), state.agent(write.started.agent))
    if doubts := state.open_doubts:
        record(RunStopped(pending=doubts), state)
    else:
        record(RunStopped(error=error.model_copy(update={"retryable": False}) if error else _withdrawal(state)), state)


def _outcome(write: WriteRecord, answer: AnswerGiven) -> ToolFinished:
    done = ToolFinished(turn=write.started.turn, call=write.started.call, content="done", whole=answer.detail)
    if not answer.yes:
        done.content = to_json({"error": "error", "message": "a person found that this call had no effect"})
        done.is_json, done.whole, done.error, done.no_effect = True, None, "error", True
    return done


def _withdrawal(state: RunState) -> StepError:
    assert state.superseded is not None
    calls = ", ".join(dict.fromkeys(item.call.name for item in state.withdrawn if item.call))
    reason = f"the turn was withdrawn, as {state.superseded.why}" + (f"; {calls} did not run" if calls else "")
    return StepError(subtype="error_rejected", cause="withdrawn", reason=reason, step=state.visit.step)
