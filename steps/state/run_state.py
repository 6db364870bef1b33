"""A run's state, which is nothing but its journal folded up. Applying the same entries always gives the same state.

Each subagent and each branch has a state of its own. What belongs to the whole run, they share with their callers.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from itertools import chain
from typing import Any

from tierroute.schemas import journal
from tierroute.schemas.limits import Budget
from tierroute.schemas.messages import Block
from tierroute.schemas.money import MONEY
from tierroute.schemas.results import LIMIT_SUBTYPES, Denial, Judgement, Pending, SkippedWrite, StepError
from tierroute.steps.conversation.earlier_turns import compacted, continued
from tierroute.steps.conversation.facts import Facts
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.conversation.tags import disarm, is_note
from tierroute.steps.conversation.tool_content import result_block, result_data
from tierroute.steps.costs.ceiling import Spend
from tierroute.steps.outcomes import can_go_on
from tierroute.steps.state.fact_log import FactLog
from tierroute.steps.state.proposals import HeldWrite, voids_proposals
from tierroute.steps.state.records import ModelRequest, Visit, WriteRecord
from tierroute.steps.state.waiting import left_waiting
from tierroute.steps.values.branch_order import BranchOrder, Place
from tierroute.steps.values.json_data import byte_size, digest, joined_text

_AFTER_A_WAIT = (
    journal.RunResumed,
    journal.ModelSwitched,
    journal.AnswerGiven,
    journal.WorkerLost,
    journal.BatchCollected,
    journal.Forked,
    journal.WritesInherited,
    journal.Superseded,
)
"""The time before one of these counts against no budget."""


@dataclass
class _Shared:
    """What all agents of a run have in common."""

    resumed_at: float
    seed: str
    subagents: dict[int, "RunState"] = field(default_factory=dict)
    requests: dict[int, ModelRequest] = field(default_factory=dict)
    """By the position of their reservation, and of their outcome."""
    last_request: ModelRequest | None = None


class RunState:
    """One agent's view of a run."""

    def __init__(self, header: journal.RunStarted, caller: "RunState | None" = None) -> None:
        self.header = header
        self._callers: list[RunState] = caller.lineage if caller else []
        self.name = self.prefix = ""
        self.place: Place = ()
        self.branch: journal.BranchOf | None = None
        self.has_item, self.item = False, None
        """As JSON data: that of the nearest `Each`, unless a call to a subagent lies between."""
        self._enclosing: list[RunState] = []
        self._sharing_message: list[RunState] = []
        self._working_since = header.at
        self._output_bytes = 0

        self._shared: _Shared = caller._shared if caller else _Shared(header.at, header.seed)
        if caller:
            self._shared.subagents[header.agent] = self
        self.entries: list[journal.Entry] = caller.entries if caller else [header]
        self.asked: dict[str, Pending] = caller.asked if caller else {}
        self.calls_in_batches: dict[int, journal.CallReserved] = caller.calls_in_batches if caller else {}
        """Those of the whole run that are open, by position."""
        self.answers: dict[str, journal.AnswerGiven] = caller.answers if caller else {}

        self.next_step: str | None = header.first_step
        self.visit = Visit("", 0)
        self.visit_is_open = False
        self.path: list[str] = []
        self.finished: list[journal.StepFinished] = []
        self.outputs: dict[str, journal.StepFinished] = {}
        self.replies: dict[int, journal.AnswerGiven] = {}
        """By the position at which the step that asked for them finished."""
        self.prompt_checks: dict[str | None, dict[str, journal.HookRan]] = {}
        """What each hook said of the message (`None`), and of the reply to each question."""
        self.last_outcome: journal.StepFinished | None = None
        """The last visit that made an output or failed: what the run would end with now."""
        self.barred_by: StepError | None = None
        self.edges_taken: Counter[tuple[str, int | None]] = Counter()
        self.conversations: dict[str, Conversation] = {}
        self.upgraded: dict[str, journal.TurnDiscarded] = {}
        """The loops whose next turn is their stronger model's, each with the entry that gave it the turn."""
        self.stopped: journal.RunStopped | None = None
        self.pins: dict[str, dict[str, str]] = {}
        self.models = header.models
        """The rows whose prices it keeps."""
        self.subagents: list[tuple[str, RunState]] = []
        """Each with the step that called it."""
        self.new_budgets: list[tuple[str, Budget]] = []
        """What each resume was given, with the step at which the run then stood."""

        # Only the router's own state has these.
        self.fork: journal.Forked | None = None
        self.relatives_writes: dict[str, journal.PastWrite] = {}
        self.releasing: HeldWrite | None = None
        self.history = header.earlier
        self.superseded: journal.Superseded | None = None
        self.withdrawn: Sequence[Pending] = ()
        self._inherited_usd = Decimal(0)

        # These take in what its subagents do.
        self.attempts: list[ModelRequest] = []
        self.run_spend = Spend()
        self.step_spend: defaultdict[str, Spend] = defaultdict(Spend)
        self.evidence: BranchOrder[journal.ToolFinished] = BranchOrder()
        self.writes: list[WriteRecord] = []
        self.skipped_writes: BranchOrder[SkippedWrite] = BranchOrder()
        self.proposals: BranchOrder[HeldWrite] = BranchOrder()
        self.denials: BranchOrder[Denial] = BranchOrder()
        self.simulated = False
        self.fact_log = FactLog(partial(Facts, header.facts, self.history.facts if self.history else None))
        self.evidence_bytes: Counter[str | None] = Counter()
        """By the step whose conversation holds it, which is `None` once no conversation does."""

        if caller:
            self._place_within(caller)

    def _place_within(self, caller: "RunState") -> None:
        started = self.entries[self.header.agent]
        assert isinstance(started, journal.SubagentStarted)
        self.name, self.branch = started.call.name, started.branch
        self.prefix = f"{caller.prefix}{self.branch.label if self.branch else self.name}/"
        self.place = caller.place + (started.place or ())
        if self.branch is None:
            return
        self.fact_log = caller.fact_log.seen_from(self.place)
        self.new_budgets = caller.visit.branch_budgets.setdefault(self.name, [])
        self._enclosing = caller.enclosing if self.branch.is_step else []
        if self.branch.over is None:
            self._sharing_message, self.has_item, self.item = caller.sharing_message, caller.has_item, caller.item
        else:
            self.has_item, self.item = True, started.call.arguments

    @property
    def lineage(self) -> list["RunState"]:
        """Not kept, since a state that refers to itself stays in memory until the garbage collector comes."""
        return [*self._callers, self]

    @property
    def root(self) -> "RunState":
        return self._callers[0] if self._callers else self

    @property
    def enclosing(self) -> list["RunState"]:
        """Those whose steps a `Ref` can name, from the outside in. A branch that is a single step has its caller's."""
        return [*self._enclosing, self]

    @property
    def sharing_message(self) -> list["RunState"]:
        """From the agent that was given its message, through branches of a `Parallel`, down to itself."""
        return [*self._sharing_message, self]

    @property
    def message_text(self) -> str:
        return joined_text(self.sharing_message[0].header.message)

    @property
    def facts(self) -> Facts:
        return self.fact_log.facts

    @property
    def replies_with_branches(self) -> dict[int, journal.AnswerGiven]:
        """As `replies`, with those that its branches were given."""
        of_branches = (each.replies_with_branches.items() for _, each in self.subagents if each.branch)
        return dict(sorted(chain(self.replies.items(), *of_branches)))

    @property
    def reviews(self) -> list[Judgement]:
        return [done.judgement for done in self.finished if done.judgement]

    @property
    def latest_draft(self) -> journal.StepFinished | None:
        """The latest output that the workflow made. A person's reply is none, or a review could uphold it."""
        asking = {self.entries[position].step for position in self.replies}
        return next((done for done in reversed(self.finished) if done.has_output and done.typed_by not in asking), None)

    @property
    def last_error(self) -> StepError | None:
        return self.last_outcome.error if self.last_outcome else None

    @property
    def open_doubts(self) -> list[Pending]:
        """The writes of the whole run that have no outcome, and of which no person has spoken."""
        unknown = (write for write in self.root.writes if not (write.finished or write.started.idempotent))
        return [write.doubt for write in unknown if write.doubt.id not in self.answers]

    @property
    def held(self) -> list[HeldWrite]:
        return [proposal for proposal in self.proposals if proposal.status == "held"]

    @property
    def own_usd(self) -> Decimal:
        """A fork's budgets count what was spent before it began, but its bill does not."""
        return MONEY.subtract(self.run_spend.usd, self._inherited_usd)

    @property
    def step_label(self) -> str:
        """The open step, as the caller of the whole run knows it."""
        return self.prefix + self.visit.step

    @property
    def is_under_way(self) -> bool:
        """Whether a step has acted on the message, which it does only once the hooks have cleared it."""
        return bool(self.finished or self.conversations or self.attempts or self.asked or self.writes)

    def new_conversation(self, settings: dict[str, Any], *, caches_history: bool) -> Conversation:
        """One that holds what was said before the run's message."""
        if self._sharing_message:
            return self._sharing_message[0].new_conversation(settings, caches_history=caches_history)
        if self.history:
            return continued(self.history, settings, cache=caches_history)
        return Conversation(settings, disarm(self.header.history))

    def agent(self, position: int) -> "RunState":
        return self._shared.subagents[position] if position else self.root

    def place_of(self, entry: journal.Entry) -> Place:
        return (*self.agent(entry.agent).place, entry.position)

    def request_of(self, outcome: journal.CallAnswered | journal.CallFailed) -> ModelRequest:
        """The one that this outcome ends, whether it has been applied or is the next entry."""
        shared, position = self._shared, outcome.position if outcome.reservation is None else outcome.reservation
        request = shared.requests.get(position, shared.last_request)
        assert request is not None
        return request

    def stable_id(self, *about: Any) -> str:
        """An id that a replay of the open visit arrives at again, and that nothing else in any run has."""
        return digest(self._shared.seed, self.header.agent, self.visit.step, self.visit.number, *about)

    def pending_id(self, *about: Any) -> str:
        return f"pend_{self.stable_id(*about)}"

    def unrecorded_seconds(self, now: float) -> float:
        """After a wait, a subagent's clock starts with its next entry, since others may have their turn first."""
        return max(0.0, now - self._working_since) if self._working_since >= self._shared.resumed_at else 0.0

    def apply(self, entry: journal.Entry) -> None:
        """Takes the entry of any agent of the run."""
        self.entries.append(entry)
        if isinstance(entry, journal.RunStarted):
            started = self.entries[entry.agent]
            assert isinstance(started, journal.SubagentStarted)
            caller = self.agent(started.agent)
            caller.subagents.append((started.step, RunState(entry, caller)))
            return
        owner = self if entry.agent == self.header.agent else self.agent(entry.agent)
        if isinstance(entry, _AFTER_A_WAIT):
            owner._working_since = entry.at
            self._shared.resumed_at = self._shared.resumed_at if entry.agent else entry.at
        else:
            owner._charge_time(entry.at)
        _HANDLERS[type(entry)](owner, entry)

    def _on_run_resumed(self, entry: journal.RunResumed) -> None:
        self.stopped = None
        if entry.budget:
            self.new_budgets.append((self.next_step or self.visit.step, entry.budget))
            if self.barred_by and self.barred_by.subtype in LIMIT_SUBTYPES:
                self.barred_by = None

    def _on_model_switched(self, entry: journal.ModelSwitched) -> None:
        self.models = self.models | {entry.model: entry.row}
        self.pins[entry.step] = self.pins[entry.step] | {"model": entry.pin}
        if conversation := self.conversations.get(entry.step):
            conversation.switch_model(entry.model, entry.effort)

    def _on_wait_ended(self, _: journal.WorkerLost | journal.BatchCollected) -> None:
        """Only the clock changes."""

    def _on_superseded(self, entry: journal.Superseded) -> None:
        self.superseded = entry
        self.withdrawn = left_waiting(self.entries, lambda each: self.agent(each.agent).prefix + each.step)

    def _on_history_compacted(self, entry: journal.HistoryCompacted) -> None:
        assert self.history is not None
        self.history, self.visit.batched_summary = compacted(self.history, entry), None

    def _on_forked(self, entry: journal.Forked) -> None:
        self.fork, self._shared.seed = entry, entry.seed
        while self.calls_in_batches:  # Their results go to the original, so here they count at their worst case.
            position, _ = self.calls_in_batches.popitem()
            self._shared.requests[position].close(journal.CallFailed(reason="the original's", unconfirmed=True))
        self.attempts, self._inherited_usd = [], self.run_spend.usd

    def _on_writes_inherited(self, entry: journal.WritesInherited) -> None:
        self.relatives_writes |= {write.started.key: write for write in entry.writes}

    def _on_release_started(self, entry: journal.ReleaseStarted) -> None:
        self.releasing = held = next(each for each in self.proposals if each.notice.position == entry.proposal)
        for agent, visit in held.visits:
            self.agent(agent).visit, self.agent(agent)._working_since = visit, entry.at
        del visit.tool_results[held.notice.turn, held.notice.call.id]

    def _on_run_stopped(self, entry: journal.RunStopped) -> None:
        self.stopped = entry
        self.visit.lacks_model |= self.visit_is_open and bool(entry.error and entry.error.cause == "model_not_found")
        self.asked.update({item.id: item for item in entry.pending})
        if entry.agent and entry.error and not can_go_on(entry.error):  # Its caller goes on without it.
            self._void_proposals(None)

    def _on_answer_given(self, entry: journal.AnswerGiven) -> None:
        self.answers[entry.pending_id] = entry

    def _on_step_started(self, entry: journal.StepStarted) -> None:
        if self.visit_is_open:  # It begins again, with another model.
            self.conversations.pop(entry.step, None)
        else:
            self.path.append(entry.step)
        self.pins[entry.step] = entry.pins
        self.visit = Visit(entry.step, entry.visit)
        self.visit_is_open = True

    def _on_step_finished(self, entry: journal.StepFinished) -> None:
        self.visit_is_open = False
        self.next_step = entry.to
        self._end_upgrade(entry.step)
        self.finished.append(entry)
        self.edges_taken[entry.step, entry.edge] += 1
        for state in self.sharing_message if entry.claims else ():
            state.fact_log.add(self.place_of(entry), entry)
        if self.branch and entry.has_output and not self.visit.branch_bytes:  # Or its own branches have told of it.
            self._tell_size_of_output(byte_size(entry.output))
        if self.answers and not entry.error and (reply := self.answers.get(self.pending_id("question"))):
            self.replies[entry.position] = reply
        if entry.has_output:
            self.outputs[entry.step] = entry
        if entry.has_output or entry.error:
            self.last_outcome = entry
        if entry.bars_models:
            self.barred_by = entry.error
        if voids_proposals(entry):
            self._void_proposals(entry)

    def _tell_size_of_output(self, size: int) -> None:
        growth, self._output_bytes = size - self._output_bytes, size
        for caller, callee in zip(reversed(self._callers), reversed(self.lineage), strict=False):
            if callee.branch is None:
                break
            caller.visit.branch_bytes += growth

    def _void_proposals(self, by: journal.StepFinished | None) -> None:
        for held in self.held:
            held.is_void, held.voided_by = True, by

    def _on_conversation_opened(self, entry: journal.ConversationOpened) -> None:
        self.conversations[entry.step] = self.new_conversation(entry.settings, caches_history=entry.caches_history)
        self.conversations[entry.step].repeats_facts = entry.repeats_facts
        self._forget_evidence_of(entry.step)

    def _on_message_added(self, entry: journal.MessageAdded) -> None:
        self.visit.messages.add((entry.turn, entry.role))
        if entry.uses_tools:
            self._charge_turn()
        conversation = self.conversations[entry.step]
        if entry.role == "assistant":
            assert self.visit.last_reply is not None
            conversation.keep(self.visit.last_reply)
            if self.upgraded and self.visit.last_reply.stop_reason == "tool_use":
                self._end_upgrade(entry.step)
            return
        content = [block for part in entry.parts for block in self._blocks(part)]
        if entry.turn == 0:
            conversation.begin_visit(content)
        else:
            conversation.add("user", content)
        if is_note(content[-1], "facts"):
            conversation.saw_facts(content[-1], entry.position)

    def _on_turn_discarded(self, entry: journal.TurnDiscarded) -> None:
        self.visit.discards[entry.turn] = self.visit.attempts[entry.turn].discard = self.upgraded[entry.step] = entry

    def _end_upgrade(self, step: str) -> None:
        if step in self.upgraded and not self.upgraded[step].stay:
            del self.upgraded[step]

    def _on_compacted(self, entry: journal.Compacted) -> None:
        self.visit.compactions[entry.turn], self.visit.batched_summary = entry, None
        if entry.failure is None:
            fresh = self.conversations[entry.step].restarted(entry.summary, entry.kept, entry.facts)
            self.conversations[entry.step], fresh.facts_seen = fresh, entry.position
            if entry.facts:
                fresh.saw_facts(entry.facts[-1], entry.position)
            self._forget_evidence_of(entry.step)

    def _on_call_reserved(self, entry: journal.CallReserved) -> None:
        spends = [each for state in self.lineage for each in state._open_spends()]
        is_for_history = entry.for_summary and entry.turn == 0
        request = ModelRequest(self.step_label, entry, [self.run_spend] if is_for_history else spends)
        self._shared.requests[entry.position] = self._shared.last_request = request
        for state in self.lineage:
            state.attempts.append(request)
        if entry.batch:
            self.calls_in_batches[entry.position] = entry
            if entry.for_summary:
                self.visit.batched_summary = request
        if entry.key is not None:
            self.visit.side_calls[entry.key] = request
        elif request.is_turn:
            self.visit.attempts[entry.turn] = request

    def _on_call_ended(self, entry: journal.CallAnswered | journal.CallFailed) -> None:
        request = self._shared.requests[entry.position] = self.request_of(entry)
        request.close(entry)
        if request.reserved.batch:
            del self.calls_in_batches[request.reserved.position]
        for state in self.lineage:
            state.simulated |= entry.simulated
        if request.is_turn and isinstance(entry, journal.CallAnswered):
            self.visit.last_reply = entry
            self.conversations[entry.step].measure(entry, request.reserved.model)
        elif request.reserved.key and isinstance(entry, journal.CallAnswered) and entry.stop_reason == "refusal":
            self.visit.last_reply = entry  # It ends the step, whose error has its details.

    def _on_runtime_noted(self, entry: journal.RuntimeNoted) -> None:
        self.visit.runtime_notes[entry.name] = entry.data
        if entry.uses_tools:
            self._charge_turn()

    def _on_hook_ran(self, entry: journal.HookRan) -> None:
        if entry.event == "UserPromptSubmit":
            self.prompt_checks.setdefault(entry.call_id, {})[entry.hook] = entry

    def _on_tool_checked(self, entry: journal.ToolChecked) -> None:
        self.visit.checks[entry.turn, entry.call.id] = entry

    def _on_subagent_started(self, entry: journal.SubagentStarted) -> None:
        self.visit.subagents[entry.turn, entry.call.id] = entry

    def _on_write_started(self, entry: journal.WriteStarted) -> None:
        key = (entry.turn, entry.call.id)
        write = self.visit.writes.get(key)
        starts = write.starts + 1 if write else 1
        doubt = Pending(
            id=self.pending_id("in_doubt", *key, starts), kind="in_doubt", step=self.step_label, call=entry.call
        )
        if write:
            write.started, write.doubt, write.starts = entry, doubt, starts
            return
        self.visit.writes[key] = WriteRecord(entry, doubt)
        for state in self.lineage:
            state.writes.append(self.visit.writes[key])

    def _on_tool_finished(self, entry: journal.ToolFinished) -> None:
        key = (entry.turn, entry.call.id)
        self.visit.tool_results[key] = entry
        if write := self.visit.writes.get(key):
            write.finished = entry
        self._follow_proposal(entry, place := self._place_of_result(entry))
        size = byte_size([entry.call.name, entry.call.arguments, entry.content])
        for state in self.lineage:
            state.evidence.add(place, entry)
            state.evidence_bytes[entry.step if state is self else None] += size
            if entry.facts:
                state.fact_log.add(place, entry, by_write=write is not None)
            if entry.repeats:
                skipped = SkippedWrite(step=self.step_label, call=entry.call, earlier_result=result_data(entry))
                state.skipped_writes.add(place, skipped)
            if entry.denied_by:
                reason = result_data(entry)["message"]
                denial = Denial(step=self.step_label, call=entry.call, by=entry.denied_by, reason=reason)
                state.denials.add(place, denial)

    def _place_of_result(self, entry: journal.ToolFinished) -> Place:
        """A subagent's result follows that subagent's own calls. Held writes are released after all else."""
        if self.root.releasing:
            return (entry.position,)
        started = self.visit.subagents.get((entry.turn, entry.call.id))
        return (*self.place, *((started and started.place) or ()), entry.position)

    def _follow_proposal(self, entry: journal.ToolFinished, place: Place) -> None:
        if released := self.root.releasing:
            released.outcome = entry
        elif entry.held:
            held = HeldWrite(self.step_label, entry, [(state.header.agent, state.visit) for state in self.lineage])
            for state in self.lineage:
                state.proposals.add(place, held)

    def _forget_evidence_of(self, step: str) -> None:
        self.evidence_bytes[None] += self.evidence_bytes.pop(step, 0)

    def _charge_turn(self) -> None:
        for state in self.lineage:
            for spend in state._open_spends():
                spend.turns += 1

    def _charge_time(self, now: float) -> None:
        """Each agent has its own clock, so a caller pays for the time of branches once, and each branch in full."""
        for state in (*self._callers, self):  # This runs for every entry, so it has `unrecorded_seconds` written out.
            since, state._working_since = state._working_since, now
            if now > since >= self._shared.resumed_at:
                state.run_spend.seconds += now - since
                state.step_spend[state.visit.step if state.visit_is_open else ""].seconds += now - since

    def _open_spends(self) -> tuple[Spend, Spend]:
        return self.run_spend, self.step_spend[self.visit.step if self.visit_is_open else ""]

    def _blocks(self, part: Block | int) -> list[Block]:
        if not isinstance(part, int):
            return [part]
        match self.entries[part]:
            case journal.RunStarted(message=blocks) | journal.AnswerGiven(reply=blocks):
                return list(disarm(blocks))
            case journal.ToolFinished() as finished:
                return [result_block(finished)]
        raise AssertionError(f"entry {part} has no content")


_HANDLERS: dict[type, Callable[[RunState, Any], None]] = {
    journal.RunResumed: RunState._on_run_resumed,
    journal.ModelSwitched: RunState._on_model_switched,
    journal.WorkerLost: RunState._on_wait_ended,
    journal.BatchCollected: RunState._on_wait_ended,
    journal.Superseded: RunState._on_superseded,
    journal.HistoryCompacted: RunState._on_history_compacted,
    journal.Forked: RunState._on_forked,
    journal.WritesInherited: RunState._on_writes_inherited,
    journal.ReleaseStarted: RunState._on_release_started,
    journal.RunStopped: RunState._on_run_stopped,
    journal.AnswerGiven: RunState._on_answer_given,
    journal.StepStarted: RunState._on_step_started,
    journal.StepFinished: RunState._on_step_finished,
    journal.ConversationOpened: RunState._on_conversation_opened,
    journal.MessageAdded: RunState._on_message_added,
    journal.TurnDiscarded: RunState._on_turn_discarded,
    journal.Compacted: RunState._on_compacted,
    journal.CallReserved: RunState._on_call_reserved,
    journal.CallAnswered: RunState._on_call_ended,
    journal.CallFailed: RunState._on_call_ended,
    journal.RuntimeNoted: RunState._on_runtime_noted,
    journal.HookRan: RunState._on_hook_ran,
    journal.ToolChecked: RunState._on_tool_checked,
    journal.SubagentStarted: RunState._on_subagent_started,
    journal.WriteStarted: RunState._on_write_started,
    journal.ToolFinished: RunState._on_tool_finished,
}
