"""What can compete in a comparison: a workflow, any callable, or an earlier result."""

import inspect
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import KW_ONLY, dataclass, field, replace
from decimal import Decimal
from typing import Any

from tierroute.benchmarks.cases.case import Case, said_before
from tierroute.benchmarks.compare.results.transcript import Event, packed
from tierroute.benchmarks.compare.results.trial import CAP_IS_REACHED, CAPPED, Trial
from tierroute.benchmarks.compare.trials.backend import TrialBackend
from tierroute.benchmarks.compare.trials.batched_backend import BatchedDriver, BatchedTrialBackend
from tierroute.benchmarks.compare.trials.fingerprint import fingerprint
from tierroute.benchmarks.compare.trials.observing import observed
from tierroute.benchmarks.compare.trials.outline import function_outline, is_told_by_outline, workflow_outline
from tierroute.benchmarks.compare.trials.playing import Player
from tierroute.benchmarks.compare.trials.recording import Recording
from tierroute.benchmarks.compare.trials.sandbox import function_for, stubbed_writes
from tierroute.benchmarks.compare.trials.spend_cap import Account
from tierroute.benchmarks.compare.trials.waves import Waves
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.lifecycle.driver import LocalDriver
from tierroute.router.lifecycle.engine import Engine
from tierroute.router.lifecycle.hosted_sessions import SessionKept
from tierroute.router.router import Router
from tierroute.router.store.memory.store import MemoryStore
from tierroute.router.threads import call_user_code, uninterrupted, within
from tierroute.router.workflow import summary
from tierroute.router.workflow.graph import Workflow
from tierroute.router.workflow.hosted_steps import hosted_steps
from tierroute.schemas.errors import InputError, TierrouteError, describe
from tierroute.schemas.limits import Budget, DataPolicy
from tierroute.schemas.money import MONEY, exact_arithmetic
from tierroute.schemas.results import Result
from tierroute.schemas.spec import Dollars, exact
from tierroute.steps.outputs.output_type import described, shape_of
from tierroute.steps.state.run_state import RunState
from tierroute.steps.tools.tool import Tool, return_hint
from tierroute.steps.values.json_data import as_text, digest
from tierroute.steps.values.shapes import ANYTHING, Shape

_CALLABLE_SECONDS = 600
logger = logging.getLogger("tierroute")


@dataclass(frozen=True)
class Attempt:
    """What a callable design returns, if it can say more than its output."""

    output: Any
    _: KW_ONLY
    cost_usd: Dollars | None = None
    model_calls: int = 0
    tools: Sequence[str] = ()
    simulated: bool = False


class Unscored(TierrouteError):
    """Raise this in a callable design for a failure that is not its own, such as an outage. The trial is dropped."""


class Design(ABC):
    """One competitor in a comparison."""

    name: str
    fields: Sequence[str] = ()
    """Those that its output can have, if all are known."""
    shape: Shape = ANYTHING
    """Of its output, by which labels are read."""
    outline: str | None = None
    """The cap counts the earlier passes of each design that has this name and outline."""
    data_policies: Sequence[DataPolicy] = ()
    """The limits on where its cases may go."""

    runs_again_in_replay = True
    """If not, its requests cannot be recorded, and a replay takes its finished trials."""

    @property
    def has_drafts(self) -> bool:
        """Whether a trial can have a draft to score beside its output."""
        return False

    def fingerprint(self) -> str | None:
        """Changes with the design, so that a finished trial is reused only for the design that made it."""
        return None

    def most_usd(self, cases: Sequence[Case]) -> Decimal | None:
        """The most that one of these cases can cost, if that is known."""
        return None

    def require_able(self, cases: Sequence[Case]) -> None:
        """Refuses cases that it has no way to take, before anything is spent."""
        return

    async def prepare(self) -> None:
        """Refuses to run on this machine, before any design has spent anything."""
        return

    @abstractmethod
    async def attempt(self, case: Case, repeat: int, recording: Recording, account: Account) -> Trial:
        """The trial, not yet scored."""

    def warnings(self) -> Iterator[str]:
        return iter(())


class WorkflowDesign(Design):
    """A design that is a router."""

    def __init__(self, name: str, router: Router[Any]) -> None:
        self.name = name
        self._setup, self._workflow = router.setup, router.workflow
        self._waves: Waves | None = None
        self._make_deps = self._workflow.sandbox.make_deps or self._setup.make_deps
        self._run_usd = summary.ceiling(self._workflow, self._workflow.steps)
        self.fields, self.outline = _output_fields(self._workflow), workflow_outline(self._setup)
        self.shape = Shape.union(map(shape_of, self._workflow.output_types))
        self.data_policies = [policy] if (policy := self._workflow.spec.data_policy) else []
        self._hosted = hosted_steps(self._setup.agents[0])
        self.runs_again_in_replay = not self._hosted
        if subagent := self._setup.subagent_with_own_client:
            raise InputError(f"{name}: its subagent {subagent} has a client of its own; give it none")
        if self._workflow.sandbox.writes and self._setup.make_deps and not self._workflow.sandbox.make_deps:
            raise InputError(f"{name}: its sandbox would write with the workflow's own deps; give it make_deps too")
        if self._make_deps is None and (needy := [tool.name for tool in _own_tools(self._workflow) if tool.takes_deps]):
            raise InputError(f"{name}: {needy[0]} takes deps, and each trial needs its own; give it make_deps")

    @property
    def has_drafts(self) -> bool:
        return any(step.as_reviewer for step in self._workflow.steps.values())

    def warnings(self) -> Iterator[str]:
        if names := stubbed_writes(self._workflow):
            remedy = "To have them made, name the tools in the design's `sandbox`."
            yield f"with no sandbox for {', '.join(names)}, calls were not made and got a made-up result. {remedy}"
        for name in self._hosted:
            yield f"{name} is hosted, so one request of each trial can pass its budget and the comparison's cap."

    def fingerprint(self) -> str:
        return fingerprint(self._setup) + (" in batches" if self._waves else "")

    async def prepare(self) -> None:
        await self._setup.prepare_runtimes()

    def send_in(self, waves: Waves) -> None:
        """From now on its calls go through message batches. Raises `WorkflowError` if they cannot."""
        waves.add_design(self.name, self._setup)
        self._waves = waves

    @exact_arithmetic
    def most_usd(self, cases: Sequence[Case]) -> Decimal:
        """Each turn has fresh budgets, and each but the first may begin with a summary that has its own."""
        later_usd = self._run_usd + exact(Budget().with_step_defaults().usd or 0) if self._run_usd else self._run_usd
        if (limit := self._workflow.budget.usd) is not None:
            later_usd = min(later_usd, exact(limit))
        later_turns = max(len(case.earlier) for case in cases)
        return self._run_usd + later_turns * later_usd if later_turns else self._run_usd

    async def attempt(self, case: Case, repeat: int, recording: Recording, account: Account) -> Trial:
        if self._hosted:
            recording.refuse_to_replay(f"{self.name} has no result for case {case.id}, or it has changed")
        backend, store = self._backend(case, repeat, recording, account), MemoryStore()
        setup = replace(self._setup, backend=backend, store=store)
        driver = LocalDriver(setup, function_for(self._workflow), quotas_of=lambda _: ())
        engine = Engine(setup, BatchedDriver(driver, backend) if isinstance(backend, BatchedTrialBackend) else driver)
        deps = await call_user_code(self._make_deps) if self._make_deps else None
        started, by_run = time.perf_counter(), dict[str, Result[Any]]()
        try:
            async with aclosing(Player(engine, case, repeat, deps, account).results()) as results:
                async for result in results:
                    by_run[result.run_id] = result
                    if backend.failure:  # The trial is dropped, so later turns would be paid for in vain.
                        break
        except InputError as error:
            return Trial(case=case.id, subtype="bad_case", reason=str(error))
        finally:
            if self._hosted:
                await uninterrupted(_delete_sessions(engine))
        backend.finish()
        trial = self._observed(case, [*by_run.values()], [*map(Archive(store).state, by_run)])
        if result.subtype == "success":
            trial.take_output(result.output)
        trial.seconds = time.perf_counter() - started + backend.replayed_seconds
        trial.batched = self._waves is not None
        if result.subtype == "error_quota" and result.cause == "batch_cap":
            trial.subtype, trial.reason = CAPPED, CAP_IS_REACHED
            trial.cost_usd = MONEY.subtract(trial.cost_usd or Decimal(0), account.refused_usd)
        elif failure := backend.failure:  # Even if an edge led on from it, the design did not get its chance.
            trial.subtype, trial.reason = "error_api", str(failure)
        elif outage := next((e for e in result.recovered if self._hosted and e.subtype == "error_api"), None):
            trial.subtype, trial.reason = "error_api", outage.reason
        return trial

    def _observed(self, case: Case, results: Sequence[Result[Any]], states: Sequence[RunState]) -> Trial:
        return observed(case, results, states, self._workflow)

    def _backend(self, case: Case, repeat: int, recording: Recording, account: Account) -> TrialBackend:
        tape, salt = recording.tape(self.name, case.id, repeat), digest(recording.salt, self.name, repeat)
        live = self._setup.backend
        if waves := self._waves:
            return BatchedTrialBackend(live, tape, account, salt=salt, waves=waves, batches=waves.of[self.name])
        return TrialBackend(live, tape, account, salt=salt)


class CallableDesign(Design):
    """It is given a case's text and, if it has a parameter `history`, what was said before."""

    runs_again_in_replay = False

    def __init__(self, name: str, fn: Callable[..., Any]) -> None:
        self.name, self._fn, self.shape = name, fn, shape_of(described(return_hint(fn)))
        self.outline, self.is_told_by_outline = function_outline(fn), is_told_by_outline(fn)
        self._history = _history_parameter(fn)

    def fingerprint(self) -> str:
        return fingerprint(self._fn)

    def warnings(self) -> Iterator[str]:
        yield "a callable's writes and cache were not controlled, and its cost is its own word."

    def require_able(self, cases: Sequence[Case]) -> None:
        if not self._history and (chat := next((case for case in cases if case.earlier or case.history), None)):
            remedy = "give it a parameter `history`, as in `def answer(text, history)`"
            raise InputError(f"case {chat.id} is a conversation, and {self.name} takes only one message; {remedy}")

    async def attempt(self, case: Case, repeat: int, recording: Recording, account: Account) -> Trial:
        recording.refuse_to_replay(f"{self.name} has no result for case {case.id}, or it has changed")
        trial, before = Trial(case=case.id, subtype="success"), said_before(case)
        texts = [*(text for _, text in before if case.earlier), case.text]
        said, costs = [] if case.earlier else before, []
        events: list[Event] = []
        for number, text in enumerate(texts):
            if number and account.is_cap_reached:
                trial.subtype, trial.reason = CAPPED, CAP_IS_REACHED
            if trial.subtype != "success":
                trial.output = None
                break
            await account.reserve()  # Of nothing, as its cost is unknown. It shows that the recording can be written.
            earlier_tools = len(trial.tools)
            costs.append(await self._take_turn(trial, text, said))
            account.charge(costs[-1] or Decimal(0))
            said = [*said, ("user", text), ("assistant", as_text(trial.output))]
            events += [Event("user", "", "user", text)] if case.earlier else []
            events += [Event("tool", "", str(name)) for name in trial.tools[earlier_tools:]]
            if case.earlier and trial.subtype == "success":
                events.append(Event("output", "", "output", as_text(trial.output)))
        trial.transcript = packed(events)
        trial.cost_usd = _total(costs, is_whole=trial.subtype == "success")
        trial.timeline = f"{self.name}: {trial.reason or 'returned'}"
        return trial

    async def _take_turn(self, trial: Trial, text: str, said: list[tuple[str, str]]) -> Decimal | None:
        """Adds one call to the trial, and gives its cost if that is known."""
        history = [{"role": role, "content": content} for role, content in said]
        is_wanted = self._history and (history or self._history.default is self._history.empty)
        trial.output, cost, started = None, None, time.perf_counter()
        try:
            call = call_user_code(self._fn, text, **({"history": history} if is_wanted else {}))
            answer = await within(_CALLABLE_SECONDS, call)
            attempt = answer if isinstance(answer, Attempt) else Attempt(answer)
            cost = None if attempt.cost_usd is None else _valid_cost(attempt.cost_usd)
            trial.tools += attempt.tools
            trial.model_calls += attempt.model_calls
            trial.simulated = trial.simulated or attempt.simulated
            trial.take_output(attempt.output)
        except Exception as error:
            trial.subtype = "error_api" if _is_outage(error) else "error_during_execution"
            trial.reason = describe(error)
        trial.seconds += time.perf_counter() - started
        return cost


def _history_parameter(fn: Callable[..., Any]) -> inspect.Parameter | None:
    """The first parameter takes the text, whatever its name."""
    try:
        _, *others = inspect.signature(fn).parameters.values()
    except (ValueError, TypeError):
        return None
    by_name = (each for each in others if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY))
    return next((each for each in by_name if each.name == "history"), None)


@exact_arithmetic
def _total(costs: list[Decimal | None], *, is_whole: bool) -> Decimal | None:
    """Unknown if an answer came without its cost. A trial that was cut short has what it is known to have spent."""
    known = [cost for cost in costs if cost is not None]
    return sum(known, Decimal(0)) if known and (len(known) == len(costs) or not is_whole) else None


def _valid_cost(cost_usd: Dollars) -> Decimal:
    """Any other would raise the cap, or end it."""
    if not (usd := exact(cost_usd)).is_finite() or usd < 0:
        raise ValueError(f"cost_usd must be a number from 0 up, not {cost_usd}")
    return usd


def _is_outage(error: BaseException | None) -> bool:
    """Libraries wrap the SDK's errors in their own."""
    import anthropic

    return error is not None and (isinstance(error, Unscored | anthropic.APIError) or _is_outage(error.__cause__))


@dataclass
class SavedDesign(Design):
    """Its outputs are scored again, against today's labels."""

    name: str
    trials: Mapping[tuple[str, int], Trial] = field(repr=False)
    worst_case_usd: Decimal | None = None

    @property
    def has_drafts(self) -> bool:
        return any(trial.reviews for trial in self.trials.values())

    def most_usd(self, cases: Sequence[Case]) -> Decimal | None:
        return self.worst_case_usd

    async def attempt(self, case: Case, repeat: int, recording: Recording, account: Account) -> Trial:
        trial = self.trials.get((case.id, repeat))
        if trial is None or trial.digest != case.digest:
            why = "it has no such trial" if trial is None else "the case has been edited since"
            return Trial(case=case.id, subtype="not_saved", reason=why)
        return replace(trial)


async def _delete_sessions(engine: Engine) -> None:
    """A trial's store goes with it, and nothing else would know of them."""
    archive = Archive(engine.store)
    for info in list(archive.runs()):
        try:
            await engine.hosted_sessions().adelete(archive.state(info.run_id))
        except SessionKept as error:
            logger.warning("a trial has left a hosted session behind: %s", error)


def _own_tools(workflow: Workflow) -> Iterator[Tool[..., Any]]:
    """Those that can get no deps but the run's."""
    for name, step in workflow.steps.items():
        yield from step.toolbox.values()
        for branch in (each for each in workflow.branches[name].values() if each.make_deps is None):
            yield from _own_tools(branch.workflow)


def _output_fields(workflow: Workflow) -> list[str]:
    types = workflow.output_types
    if not all(each and each.shape.fields for each in types):
        return []
    return list(dict.fromkeys(name for each in types if each for name in each.shape.fields))
