"""Reads a run's state as the result that callers get."""

from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.journal import AnswerGiven, CallAnswered, PastWrite, StepFinished
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.results import (
    Answered,
    AnswerOutcome,
    EdgeTaken,
    Failure,
    Paused,
    Proposal,
    ReceiptLine,
    Result,
    Success,
    Usage,
    Write,
)
from tierroute.steps.conversation.tool_content import result_data, shown_data
from tierroute.steps.outcomes import Output
from tierroute.steps.outputs.output_type import InvalidOutput
from tierroute.steps.state.proposals import HeldWrite
from tierroute.steps.state.records import ModelRequest, WriteRecord
from tierroute.steps.state.run_state import RunState
from tierroute.steps.user_context import agreement_by_step
from tierroute.steps.values.conversion import to_data_with_gaps
from tierroute.steps.values.json_data import as_text, to_json


class RunView:
    """A run's state, with its outputs as the workflow's Python types."""

    def __init__(self, workflow: Workflow | None, state: RunState) -> None:
        """With no workflow, outputs are JSON data."""
        self.workflow = workflow
        self._state = state
        self._outputs: dict[tuple[str, int], Output] = {}
        self._branches: dict[int, RunView] = {}

    def remember(self, finished: StepFinished, output: Output) -> None:
        """Keep the very value that a step made. Only a resumed run has to rebuild it from JSON."""
        self._outputs[finished.step, finished.visit] = output

    def output_of(self, finished: StepFinished) -> Output:
        if (held := self._held_as(finished)) and held.outcome:
            return Output(deepcopy(result_data(held.outcome)), result_data(held.outcome))
        is_known = (finished.step, finished.visit) in self._outputs
        if (not is_known or self._has_released(finished.typed_by)) and (joined := self._joined_as(finished)):
            self.remember(finished, joined)
        elif not is_known:
            output = Output(
                self._restore(finished), finished.output, finished.typed_by, finished.source, finished.shown
            )
            self.remember(finished, output)
        return self._outputs[finished.step, finished.visit]

    def of_branch(self, branch: RunState) -> "RunView":
        """Raises `KeyError` if the workflow no longer has that branch."""
        assert self.workflow is not None
        if (agent := branch.header.agent) not in self._branches:
            built = self.workflow.branches[self._state.entries[agent].step][branch.name]
            self._branches[agent] = RunView(built.workflow, branch)
        return self._branches[agent]

    def joined(self, step: str, visit: int) -> Output:
        """The outputs of one visit's branches: a list if they are those of items, and otherwise a dict."""
        started = ((self._state.entries[each.header.agent], each) for _, each in self._state.subagents if each.branch)
        branches = [each for entry, each in started if (entry.step, entry.visit) == (step, visit)]
        branches.sort(key=lambda each: each.place)
        parts = [self.of_branch(each)._as_part() for each in branches]

        def join(values: list[Any]) -> Any:
            is_list = all(each.branch and each.branch.over for each in branches)
            return values if is_list else {each.name: value for each, value in zip(branches, values, strict=True)}

        is_reworded = any(part.shown is not None for part in parts)
        shown = to_json(join([part.shown or part.data for part in parts])) if is_reworded else None
        return Output(join([part.value for part in parts]), join([part.data for part in parts]), step, shown=shown)

    def final_output(self) -> Any:
        """The output that stands, held to the router's type."""
        last_outcome, wanted = self._state.last_outcome, self.workflow.output if self.workflow else None
        output = self.output_of(last_outcome) if last_outcome else Output(None, None)
        if wanted is None or (last_outcome and (held := self._held_as(last_outcome)) and held.outcome is None):
            return output.value
        try:
            return wanted.adopt(output).value
        except InvalidOutput as problem:
            raise InvalidOutput(f"the run ended with an output that is not {wanted.name}: {problem}") from None

    def last_words(self) -> object:
        """What the caller is left with: the answer, or the question that the run waits on."""
        stopped, last_outcome = self._state.stopped, self._state.last_outcome
        if stopped is None or stopped.error:
            return None
        return stopped.pending[0].question if stopped.pending else last_outcome and last_outcome.output

    def result(self) -> Result[Any]:
        stopped = self._state.stopped
        assert stopped is not None
        if stopped.pending:
            return Paused(**self._summary(), pending=deepcopy(stopped.pending))
        if stopped.error:
            return Failure(**self._summary(), **stopped.error.model_dump())
        return Success(**self._summary(), output=self.final_output())

    def _joined_as(self, finished: StepFinished) -> Output | None:
        """Each branch's output is rebuilt by its own type. The step's type, a union, could not always tell which."""
        if not (self.workflow and self.workflow.branches.get(finished.typed_by or "")):
            return None
        earlier = (done for done in reversed(self._state.finished) if done.position <= finished.position)
        made = next(done for done in earlier if done.step == finished.typed_by and done.has_output)
        with suppress(KeyError, InvalidOutput):  # The workflow has changed since.
            joined = self.joined(made.step, made.visit)
            return joined if len(joined.data) == len(made.output) else None
        return None

    def _has_released(self, step: str | None) -> bool:
        """Whether a write held within this step has a result, which takes its notice's place in a branch's output."""
        depth = len(self._state.lineage) - 1
        return any(held.outcome and held.visits[depth][1].step == step for held in self._state.proposals)

    def _as_part(self) -> Output:
        """What a branch that has ended gives to its step."""
        state = self._state
        if state.stopped and (error := state.stopped.error):
            error = error.model_copy(update={"step": state.prefix + error.step})
            return Output(error, error.model_dump(mode="json"))
        last, value = state.last_outcome and self.output_of(state.last_outcome), self.final_output()
        return last if last and last.value is value else Output(value, to_data_with_gaps(value))

    def _held_as(self, finished: StepFinished) -> HeldWrite | None:
        """The held `Call` whose notice is this output, until there is a result to take its place."""
        if not (isinstance(finished.output, dict) and "held" in finished.output):
            return None
        return next((held for held in self._state.proposals if shown_data(held.notice) == finished.output), None)

    def _restore(self, finished: StepFinished) -> Any:
        maker = self.workflow and self.workflow.steps.get(finished.typed_by or "")
        if maker and maker.output_type:
            with suppress(InvalidOutput):  # A function is free to return something else than its annotation says.
                source = finished.output if finished.source is None else finished.source
                return maker.output_type.restore(source, extra="ignore")
        return deepcopy(finished.output)

    def _summary(self) -> dict[str, Any]:
        state = self._state
        receipt = receipt_of(state)
        usage = sum((line.usage for line in receipt), Usage())
        root = state.root.header
        return {
            "run_id": state.header.run_id,
            "tenant": root.tenant,
            "name": root.name,
            "version": root.version,
            "tags": root.tags,
            "thread": root.thread,
            "forked_from": state.fork and state.fork.parent,
            "path": state.path,
            "edges": _edges(state),
            "outputs": {name: self.output_of(done).value for name, done in state.outputs.items()},
            "facts": deepcopy(state.facts.values),
            "facts_block": state.facts.block,
            "reviews": state.reviews,
            "agreement": agreement_by_step(state),
            "writes": [_write(write.doubt.step, write) for write in state.writes],
            "inherited_writes": [_write(write.started.step, write) for write in state.relatives_writes.values()],
            "skipped_writes": deepcopy(state.skipped_writes),
            "proposals": [_proposal(held, state) for held in state.proposals],
            "permission_denials": deepcopy(state.denials),
            "answers": [answered(entry, state) for entry in state.answers.values()],
            "recovered": [done.error for done in state.finished if done.error],
            "cost_usd": state.own_usd,
            "usage": usage,
            "cache_hit_rate": usage.cache_hit_rate,
            "turns": state.run_spend.turns,
            "receipt": receipt,
            "simulated": state.simulated,
        }


def _edges(state: RunState) -> list[EdgeTaken]:
    edges = [EdgeTaken(step=done.step, to=done.to, why=done.why) for done in state.finished]
    if state.stopped and state.stopped.why:
        edges.append(EdgeTaken(step=state.stopped.step, to=None, why=state.stopped.why))
    return edges


def receipt_of(state: RunState) -> list[ReceiptLine]:
    groups: defaultdict[tuple[str, str, str | None], list[ModelRequest]] = defaultdict(list)
    for attempt in sorted(state.attempts, key=lambda each: state.place_of(each.reserved)):
        groups[attempt.step, attempt.model, attempt.reserved.in_place_of].append(attempt)
    return [_receipt_line(*key, group) for key, group in groups.items()]


@exact_arithmetic
def _receipt_line(step: str, model: str, in_place_of: str | None, attempts: list[ModelRequest]) -> ReceiptLine:
    replies = [attempt.outcome for attempt in attempts if isinstance(attempt.outcome, CallAnswered)]
    unconfirmed = [attempt.reserved.usd for attempt in attempts if attempt.is_unconfirmed]
    discarded = [attempt.outcome for attempt in attempts if attempt.discard]
    usage = sum((reply.usage for reply in replies), Usage())
    return ReceiptLine(
        step=step,
        model=model,
        in_place_of=in_place_of,
        calls=len(replies) + len(unconfirmed),
        usage=usage,
        cache_hit_rate=usage.cache_hit_rate,
        cost_usd=sum([*(reply.usd for reply in replies), *unconfirmed], Decimal(0)),
        unconfirmed_calls=len(unconfirmed),
        unconfirmed_usd=sum(unconfirmed, Decimal(0)),
        runtime_usd=sum((reply.runtime_usd for reply in replies), Decimal(0)),
        overshoot_usd=sum((reply.overshoot_usd for reply in replies), Decimal(0)),
        discarded_calls=len(discarded),
        discarded_usd=sum((reply.usd for reply in discarded if isinstance(reply, CallAnswered)), Decimal(0)),
    )


def answered(entry: AnswerGiven, state: RunState) -> Answered:
    call, outcome = state.asked[entry.pending_id].call, _outcome(entry, state)
    return Answered(
        id=entry.pending_id,
        outcome=outcome,
        by=entry.by,
        at=datetime.fromtimestamp(entry.at, UTC),
        call=call and call.model_copy(deep=True),
        reason=as_text(entry.detail) if entry.detail and outcome in ("approved", "denied") else None,
    )


def _outcome(entry: AnswerGiven, state: RunState) -> AnswerOutcome:
    item = state.asked[entry.pending_id]
    if entry.expired:
        return "expired"
    if item in state.root.withdrawn:
        return "withdrawn"
    if item.kind == "question":
        return "replied"
    if item.kind == "in_doubt":
        return "happened" if entry.yes else "not_happened"
    return "approved" if entry.yes else "denied"


def _proposal(held: HeldWrite, state: RunState) -> Proposal:
    """An error voids what is held. Only a resume that gets past the error takes it up again."""
    has_failed = state.stopped is not None and state.stopped.error is not None
    status = "voided" if has_failed and held.status == "held" else held.status
    call = (held.outcome or held.notice).call.model_copy(deep=True)
    edited, skipped = call.arguments != held.notice.call.arguments, bool(held.outcome and held.outcome.repeats)
    return Proposal(step=held.step, call=call, status=status, edited=edited, skipped=skipped)


def _write(step: str, write: WriteRecord | PastWrite) -> Write:
    call, finished = write.started.call.model_copy(deep=True), write.finished
    if finished is None:
        return Write(step=step, call=call, status="in_doubt")
    if finished.withheld:
        return Write(step=step, call=call, status="done")
    status: Literal["failed", "done"] = "failed" if finished.error else "done"
    return Write(step=step, call=call, status=status, result=deepcopy(result_data(finished)))
