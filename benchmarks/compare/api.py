"""Runs designs over the same cases, and says which is better and how sure that is."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack

from pydantic import Field, PositiveInt

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.inputs import (
    Competitor,
    FilePath,
    designs_of,
)
from tierroute.benchmarks.compare.judge.judging import Judging
from tierroute.benchmarks.compare.judge.options import Judge
from tierroute.benchmarks.compare.scored_cases import ScoredCases
from tierroute.benchmarks.compare.trials.designs import Design, WorkflowDesign
from tierroute.benchmarks.compare.trials.recording import opened
from tierroute.benchmarks.compare.trials.runner import Runner
from tierroute.benchmarks.compare.trials.scoring import Scorer
from tierroute.benchmarks.compare.trials.spend_cap import Spending
from tierroute.benchmarks.compare.trials.waves import Waves
from tierroute.router.threads import wait_for
from tierroute.router.waves.job import POLL_SECONDS
from tierroute.schemas.errors import InputError
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.runs import BatchProgress
from tierroute.schemas.spec import Dollars, Seconds, Spec


class CompareOptions(TypedDict, total=False):
    """The keyword arguments of `compare`, which describes them."""

    scorer: Scorer | Judge | None
    repeats: int
    concurrency: int
    max_usd: Dollars | None
    margin: float
    escalation: Mapping[str, Any] | None
    record: FilePath | None
    replay: FilePath | None
    on_trial: Callable[[], object] | None
    batch_api: bool
    poll_seconds: float
    on_progress: Callable[[BatchProgress], object] | None


@dataclass(frozen=True, kw_only=True)
class _Options(Spec):
    """Those arguments, checked and with their defaults."""

    scorer: Callable[[Any, Any], Any] | None = None
    repeats: PositiveInt = 1
    concurrency: PositiveInt = 8
    max_usd: Dollars | None = None
    margin: Annotated[float, Field(ge=0, lt=1)] = 0.02
    escalation: Mapping[str, Any] | None = None
    record: Path | None = None
    replay: Path | None = None
    on_trial: Callable[[], object] | None = None
    batch_api: bool = False
    poll_seconds: Seconds = POLL_SECONDS
    on_progress: Callable[[BatchProgress], object] | None = None

    def fault(self, problem: str, *option: str | int) -> Any:
        return InputError(problem)


def compare(
    designs: Mapping[str, Competitor], cases: FilePath | Iterable[Case], **options: Unpack[CompareOptions]
) -> Comparison:
    """Run each design on each case. The first design is the baseline.

    Args:
        designs: By name: a router, the path of a workflow file, a `saved` result, or a function of a case's text.
        cases: The cases, or the path of a file or folder of them.
        scorer: Is given a case and an output as JSON data, and says if it is right. Or a `Judge`, whose calls
            count against `max_usd`. By default, the expected fields say.
        repeats: How often each case is run. The case stays the unit of evidence.
        concurrency: How many trials run at once.
        max_usd: The cap on the whole comparison, with these designs' earlier passes on the same `record`.
        margin: How much less accurate a design may be and still count as `non_inferior`.
        escalation: The fields of an output that is an escalation. By default, one that is expected to be "escalate".
        record: A file that keeps every reply. If it exists, what it has is not paid for again.
        replay: Such a file, to answer from with no key and no request.
        on_trial: Called after each trial, for a progress bar.
        batch_api: Send the workflows' calls through the Message Batches API. Costs are then at batch prices, and there
            are no latencies. With `record`, the process can exit, and the same call collects the results later.
        poll_seconds: With `batch_api`, how often to ask whether a wave has ended.
        on_progress: With `batch_api`, it is given a `BatchProgress` of the trials before each such wait.

    Raises:
        InputError: The designs, the cases or an option cannot be used, or `record` is in use. Nothing has been spent.
        StoreError: The recording cannot be written. What it has is kept, and nothing more is sent.
        StaleRecordingError: A replay came to a request that was not recorded.
    """
    return wait_for(acompare(designs, cases, **options))


async def acompare(
    designs: Mapping[str, Competitor], cases: FilePath | Iterable[Case], **options: Unpack[CompareOptions]
) -> Comparison:
    """The async form of `compare`."""
    judge = scorer if isinstance(scorer := options.get("scorer"), Judge) else None
    given = _Options(**(options | {"scorer": None} if judge else options))  # type: ignore[arg-type]
    entrants = designs_of(designs)
    scored = ScoredCases(entrants, cases, judge or given.scorer, given.escalation)
    with opened(given.record, given.replay) as recording:
        spending = Spending(given.max_usd, recording)
        waves = _waves(entrants, scored.judging, spending, given) if given.batch_api else None
        for design in entrants:
            await design.prepare()
        if scored.judging and not recording.replays:
            await scored.judging.open()
        runner = Runner(entrants, scored.cases, given.repeats, spending, scored.scorer, scored.judging)
        trials = await runner.run(given.concurrency, given.on_trial or (lambda: None), waves)
    return scored.concluded(
        entrants, scored.cases, trials, repeats=given.repeats, margin=given.margin, warnings=runner.warnings()
    )


def cancel_batches(
    designs: Mapping[str, Competitor], record: Path, poll_seconds: float, judge: Judge | None = None
) -> BatchProgress:
    """Cancel what a comparison has left with the API, and record what that had finished."""
    with opened(record, None) as recording:
        entrants, spending = designs_of(designs), Spending(None, recording)
        judging = Judging(replace(judge, reference=None), entrants, []) if judge else None
        waves = _waves(entrants, judging, spending, _Options(poll_seconds=poll_seconds))
        wait_for(waves.collect_earlier(cancels=True))
        return waves.progress


def _waves(designs: Sequence[Design], judging: Judging | None, spending: Spending, given: _Options) -> Waves:
    waves = Waves(spending, given.poll_seconds, given.on_progress)
    for design in designs:
        if isinstance(design, WorkflowDesign):
            design.send_in(waves)
    if judging:
        judging.design.send_in(waves)
    return waves


@exact_arithmetic
def worst_case_usd(designs: Sequence[Design], cases: Sequence[Case], repeats: int) -> Decimal:
    """Of the workflows. A callable's cost is not known in advance."""
    workflows = (design for design in designs if isinstance(design, WorkflowDesign))
    return sum((design.most_usd([case]) for design in workflows for case in cases), Decimal(0)) * repeats
