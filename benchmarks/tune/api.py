"""Searches for the model and the effort of every step, and tests the winner on cases that the search never saw."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, TypedDict, Unpack

from pydantic import Field, PositiveInt

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.inputs import FilePath
from tierroute.benchmarks.compare.judge.options import Judge
from tierroute.benchmarks.compare.scored_cases import ScoredCases
from tierroute.benchmarks.compare.trials.designs import WorkflowDesign
from tierroute.benchmarks.compare.trials.recording import Recording, opened
from tierroute.benchmarks.compare.trials.scoring import Scorer
from tierroute.benchmarks.compare.trials.waves import Waves
from tierroute.benchmarks.tune.designs.options import space_of
from tierroute.benchmarks.tune.search.finding import find
from tierroute.benchmarks.tune.search.goals import GoalName, goal_named
from tierroute.benchmarks.tune.search.split import split
from tierroute.benchmarks.tune.trials.design import ALL_DESIGNS, Shared
from tierroute.benchmarks.tune.trials.evaluator import TrialEvaluator
from tierroute.benchmarks.tune.trials.sharing import InFlight, SharedSpending
from tierroute.benchmarks.tune.tuning import Tuning, tuning_of
from tierroute.benchmarks.tune.words import Words, too_few_for_a_tie
from tierroute.router.router import Router
from tierroute.router.threads import wait_for
from tierroute.router.waves.job import POLL_SECONDS
from tierroute.schemas.errors import InputError
from tierroute.schemas.models import Effort
from tierroute.schemas.runs import BatchProgress
from tierroute.schemas.spec import Dollars, Seconds, Spec
from tierroute.steps.values.json_data import digest


class TuneOptions(TypedDict, total=False):
    """The keyword arguments of `tune`, which describes them."""

    goal: GoalName | None
    margin: float
    max_cost: Dollars | None
    steps: Sequence[str] | None
    models: Sequence[str] | None
    efforts: Sequence[Effort] | None
    scorer: Scorer | Judge | None
    escalation: Mapping[str, Any] | None
    concurrency: int
    record: FilePath | None
    on_status: Callable[[str], object] | None
    batch_api: bool
    poll_seconds: float
    on_progress: Callable[[BatchProgress], object] | None


@dataclass(frozen=True, kw_only=True)
class _Options(Spec):
    """Those arguments, checked and with their defaults."""

    max_usd: Dollars
    goal: GoalName | None = None
    margin: Annotated[float, Field(ge=0, lt=1)] = 0.02
    max_cost: Dollars | None = None
    steps: Sequence[str] | None = None
    models: Sequence[str] | None = None
    efforts: Sequence[Effort] | None = None
    scorer: Callable[[Any, Any], Any] | None = None
    escalation: Mapping[str, Any] | None = None
    concurrency: PositiveInt = 8
    record: Path | None = None
    on_status: Callable[[str], object] | None = None
    batch_api: bool = False
    poll_seconds: Seconds = POLL_SECONDS
    on_progress: Callable[[BatchProgress], object] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_cost is not None and self.goal_name != "accuracy":
            raise self.fault(f"max_cost goes with the goal 'accuracy', not {self.goal!r}")
        for name in ("steps", "models", "efforts"):
            if getattr(self, name) is not None and not getattr(self, name):
                raise self.fault(f"{name}: list at least one, or leave it out")

    @property
    def goal_name(self) -> GoalName:
        return self.goal or ("cost" if self.max_cost is None else "accuracy")

    def fault(self, problem: str, *option: str | int) -> Any:
        return InputError(problem)


def tune(
    workflow: Router[Any] | FilePath,
    cases: FilePath | Iterable[Case],
    *,
    max_usd: Dollars,
    **options: Unpack[TuneOptions],
) -> Tuning:
    """Search for the best model and effort of every step, with votes, cascades and upgrades where a step allows them.

    Args:
        workflow: A router, or the path of a workflow file. It stays as it is.
        cases: The cases, or the path of a file or folder of them. Half or more are held out from the search.
        max_usd: The cap on all that it spends, with its earlier passes on the same `record`.
        goal: `cost` is the least cost within the margin, and the default. `accuracy` is the most accuracy within
            `max_cost`. `cost-per-correct` is the least cost for each right answer, whatever the loss.
        margin: How much less accurate than the original a design may be.
        max_cost: The most that a case may cost on average. It sets the goal `accuracy`. By default, as now.
        steps: Tune only these. By default, all but the reviews that an edge samples for an audit.
        models: Try only these. By default, the three tiers and the workflow's own.
        efforts: Try only these. By default, `low`, `medium` and `high`.
        scorer: As for `compare`: a function or a `Judge`.
        escalation: As for `compare`.
        concurrency: How many trials run at once.
        record: A file that keeps every reply. With it, the same call goes on from where it was stopped.
        on_status: Is given a line for people as each design is begun, and within a long round.
        batch_api: Send the calls through the Message Batches API. All costs are then at batch prices.
        poll_seconds: With `batch_api`, how often to ask whether a wave has ended.
        on_progress: With `batch_api`, it is given a `BatchProgress` of the trials before each such wait.

    Raises:
        InputError: The workflow, the cases or an option cannot be used, or `record` is in use. Nothing has been spent.
        StoreError: The recording cannot be written. What it has is kept, and nothing more is sent.
    """
    return wait_for(atune(workflow, cases, max_usd=max_usd, **options))


async def atune(
    workflow: Router[Any] | FilePath,
    cases: FilePath | Iterable[Case],
    *,
    max_usd: Dollars,
    **options: Unpack[TuneOptions],
) -> Tuning:
    """The async form of `tune`."""
    judge = scorer if isinstance(scorer := options.get("scorer"), Judge) else None
    given = _Options(max_usd=max_usd, **(options | {"scorer": None} if judge else options))  # type: ignore[arg-type]
    router = _router(workflow)
    original = WorkflowDesign("the workflow", router)
    scored = ScoredCases([original], cases, judge or given.scorer, given.escalation)
    space = space_of(router, steps=given.steps, models=given.models, efforts=given.efforts)
    parts, say = split(scored.cases, given.margin), given.on_status or (lambda _: None)
    if given.goal_name == "cost" and (doubt := too_few_for_a_tie(parts, given.margin)):
        say(doubt)
    max_cost = None if given.max_cost is None else float(given.max_cost)
    await router.setup.backend.open()  # A missing key shows before any file is made.
    if scored.judging:
        await scored.judging.open()
    with _recording(given.record) as recording:
        # Another workflow or other cases have a cap of their own, though they share what replies they can.
        account = digest(ALL_DESIGNS, original.outline, sorted(case.digest for case in scored.cases))
        spending = SharedSpending(given.max_usd, recording, account)
        waves = _waves(router, scored, spending, given) if given.batch_api else None
        if waves:
            await waves.collect_earlier()
        spending.count_earlier_passes()
        evaluator = TrialEvaluator(
            router=router,
            space=space,
            scored=scored,
            shared=Shared(recording, original.fingerprint(), waves, InFlight()),
            spending=spending,
            margin=given.margin,
            concurrency=given.concurrency,
            on_status=say,
        )
        goal, cap = goal_named(given.goal_name, max_cost), float(given.max_usd)
        finding = await find(
            space, evaluator, parts, goal, margin=given.margin, max_usd=cap, in_batches=given.batch_api
        )
        words = Words(
            finding=finding,
            space=space,
            cases=parts,
            goal=given.goal_name,
            margin=given.margin,
            max_cost=max_cost,
            max_usd=cap,
            cost_usd=spending.spent_usd,
            has_unanswered_calls=bool(spending.unanswered_usd),
            worst_case_usd=original.most_usd(scored.cases),
            is_simulated=evaluator.is_simulated,
            first_trial=evaluator.first_trial,
        )
        return tuning_of(words, evaluator)


def _router(workflow: Router[Any] | FilePath) -> Router[Any]:
    if isinstance(workflow, str | os.PathLike):
        return Router.from_file(workflow)
    if not isinstance(workflow, Router):
        raise InputError(f"tune takes a router or the path of a workflow file, not a {type(workflow).__name__}")
    return workflow


@contextmanager
def _recording(path: Path | None) -> Iterator[Recording]:
    """Designs share their replies through it, so there always is one."""
    with TemporaryDirectory() as folder, opened(path or Path(folder) / "recording.jsonl", None) as recording:
        yield recording


def _waves(router: Router[Any], scored: ScoredCases, spending: SharedSpending, given: _Options) -> Waves:
    waves = Waves(spending, given.poll_seconds, given.on_progress)
    waves.add_design(ALL_DESIGNS, router.setup)
    if scored.judging:
        scored.judging.design.send_in(waves)
    return waves
