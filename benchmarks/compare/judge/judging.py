"""A judge at work in one comparison. Each judgement is a trial of its workflow, and so is capped and recorded."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.compare.judge.options import Judge, router_of
from tierroute.benchmarks.compare.judge.question import question
from tierroute.benchmarks.compare.results.judge_report import JudgeReport, label_agreement
from tierroute.benchmarks.compare.results.trial import CAPPED, Judged
from tierroute.benchmarks.compare.trials.designs import Design, WorkflowDesign
from tierroute.benchmarks.compare.trials.scoring import matches_labels
from tierroute.benchmarks.compare.trials.spend_cap import Spending
from tierroute.benchmarks.compare.trials.waves import Waves
from tierroute.schemas.errors import InputError
from tierroute.schemas.limits import DataPolicy
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.spec import suggest
from tierroute.steps.values.conversion import Unconvertible, to_data
from tierroute.steps.values.json_data import digest

_NAME, _REFERENCE = "the judge", "reference"


class Judging:
    """It judges each answer to a case once, however many designs and repeats give it.

    `cases` are those that it was given, less their references. What they still expect are labels.
    """

    def __init__(self, judge: Judge, designs: Sequence[Design], cases: Sequence[Case]) -> None:
        if any(design.name == _NAME for design in designs):
            raise InputError(f"a design cannot be named {_NAME!r} in a comparison that has one")
        self._router = router_of(replace(judge, data_policy=judge.data_policy or _policy_of(designs)))
        self._rubric, self._designs = judge.rubric, designs
        self.design = WorkflowDesign(_NAME, self._router)
        self._references, self.cases = _without_references(cases, judge.reference)
        self._judged: dict[str, Judged] = {}
        self._under_way: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._beside_labels: list[tuple[Case, bool, bool]] = []
        self._costs: list[Decimal] = []

    @property
    def _most_usd(self) -> Decimal:
        return self.design.most_usd([Case("", "")])

    @exact_arithmetic
    def worst_case_usd(self, repeats: int) -> Decimal:
        """If no two answers are the same. A draft that was reviewed is judged too."""
        return self._most_usd * len(self.cases) * repeats * sum(1 + design.has_drafts for design in self._designs)

    async def open(self) -> None:
        """A missing key shows before any design is paid for."""
        await self._router.setup.backend.open()

    def account_of(self, case: Case) -> str:
        """By case, since the cap counts earlier passes before any answer is known."""
        return digest("judgements", self.design.outline, case.id)

    async def judged(self, case: Case, answer: Any, spending: Spending, waves: Waves | None) -> Judged:
        key = digest(case.id, answer)
        while waves and self._under_way[key].locked():  # No wave is sent while a trial waits in any other way.
            await waves.wait_for_next(lacks_room=False)
        async with self._under_way[key]:
            if key not in self._judged:
                self._judged[key] = found = await self._asked(case, answer, spending, in_waves=waves is not None)
                if case.expected and found.passed is not None:
                    self._beside_labels.append((case, found.passed, matches_labels(case, answer)))
        return self._judged[key]

    async def _asked(self, case: Case, answer: Any, spending: Spending, *, in_waves: bool) -> Judged:
        asked, key = question(case, answer, self._references.get(case.id)), self.account_of(case)
        if in_waves:
            trial = await self.design.attempt(asked, 0, spending.recording, spending.account_at_once(key))
        else:
            async with spending.account(key, self._most_usd) as account:
                trial = await self.design.attempt(asked, 0, spending.recording, account)
        self._costs.append(trial.cost_usd or Decimal(0))
        spending.is_capped |= trial.subtype == CAPPED  # Answers that cannot be judged would be paid for in vain.
        if trial.subtype != "success":
            return Judged(passed=None, reason=trial.reason or "", subtype=trial.subtype, simulated=trial.simulated)
        passed, reason = trial.output["verdict"] == "pass", trial.output["explanation"]
        return Judged(passed=passed, reason=reason, subtype=trial.subtype, simulated=trial.simulated)

    @exact_arithmetic
    def report(self, repeats: int) -> JudgeReport:
        verdicts = [each.passed for each in self._judged.values()]
        return JudgeReport(
            rubric=self._rubric,
            model=self._router.workflow.model_uses[0][1].model,
            simulated=any(each.simulated for each in self._judged.values()),
            judgements=len(verdicts) - verdicts.count(None),
            unjudged=verdicts.count(None),
            cost_usd=sum(self._costs, Decimal(0)),
            worst_case_usd=self.worst_case_usd(repeats),
            agreement=label_agreement(self._beside_labels),
            references=self._references,
        )


def _policy_of(designs: Sequence[Design]) -> DataPolicy | None:
    """The judge is sent what the designs were sent, so their limits on where that may go hold for it too."""
    policies = [policy for design in designs for policy in design.data_policies]
    if any(policy != policies[0] for policy in policies):
        raise InputError("Judge: the designs have different data policies; give the judge a data_policy of its own")
    return policies[0] if policies else None


def _without_references(cases: Sequence[Case], named: str | None) -> tuple[dict[str, Any], list[Case]]:
    """The references by case, and the cases with only their labels."""
    references, labelled = {}, []
    for case in cases:
        labels = dict(case.expected)
        _as_data(case, labels)
        if found := dict(_under(named or _REFERENCE, case, labels)):
            references[case.id] = _as_data(case, found.get("", found))
        labelled.append(replace(case, expected=labels))
    if named and not references:
        known = dict.fromkeys(path for case in cases for path in case.expected)
        raise InputError(f"Judge: reference: no case expects a field {named!r}; {suggest(named, known)}")
    return references, labelled


def _as_data(case: Case, expected: Any) -> Any:
    try:
        return to_data(expected, takes_repr=False)
    except Unconvertible as problem:
        raise InputError(f"case {case.id}: a judge cannot use what it expects, as {problem}") from None


def _under(name: str, case: Case, labels: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Takes that field out of `labels`. A file gives one that has fields of its own as dotted paths."""
    for path in case.expected:
        if f"{path}.".casefold().startswith(f"{name}.".casefold()):
            yield path[len(name) + 1 :], labels.pop(path)
