"""Takes the designs and the cases as a user gives them, and refuses what cannot be compared."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, TypeAlias

from pydantic import Secret, SecretBytes, SecretStr

from tierroute.benchmarks.cases.case import Case
from tierroute.benchmarks.cases.reader import read_cases
from tierroute.benchmarks.compare.trials.designs import CallableDesign, Design, SavedDesign, WorkflowDesign
from tierroute.router.router import Router
from tierroute.schemas.errors import InputError
from tierroute.schemas.spec import suggest
from tierroute.steps.outputs.output_type import WHOLE
from tierroute.steps.values.conversion import Unconvertible, to_data, to_data_with_gaps

FilePath: TypeAlias = str | os.PathLike[str]
Competitor: TypeAlias = Router[Any] | FilePath | SavedDesign | Callable[..., Any]


def designs_of(designs: Mapping[str, Competitor]) -> list[Design]:
    if not isinstance(designs, Mapping) or not designs:
        raise InputError('designs must be a dict by name, such as {"chain": chain, "loop": loop}')
    return [_design(str(name), competitor) for name, competitor in designs.items()]


def _design(name: str, competitor: Competitor) -> Design:
    if isinstance(competitor, SavedDesign):
        renamed = copy(competitor)
        renamed.name = name
        return renamed
    if isinstance(competitor, str | os.PathLike):
        return WorkflowDesign(name, Router.from_file(competitor))
    if isinstance(competitor, Router):
        return WorkflowDesign(name, competitor)
    if callable(competitor):
        return CallableDesign(name, competitor)
    raise InputError(f"{name} is a {type(competitor).__name__}, and no router, file, saved result or function")


def cases_of(cases: FilePath | Iterable[Case], *, has_scorer: bool) -> list[Case]:
    labelled = list(read_cases(cases) if isinstance(cases, str | os.PathLike) else cases)
    if not labelled or not all(isinstance(case, Case) for case in labelled):
        raise InputError("cases must be one or more of Case(id, text, expected), or the path of a file of them")
    if repeated := [case_id for case_id, count in Counter(case.id for case in labelled).items() if count > 1]:
        raise InputError(f"two cases have the id {repeated[0]!r}")
    if not has_scorer and (bare := [case.id for case in labelled if not case.expected]):
        problem = f"{len(bare):,} of the cases, such as {bare[0]!r}, expect nothing, so any answer would be right"
        raise InputError(f"{problem}; give them an expected.FIELD, or give a scorer")
    for case in () if has_scorer else labelled:
        if why := _why_not_data(case.expected):
            raise InputError(f"case {case.id}: what it expects cannot be matched, as {why}; give a scorer")
    return labelled


def _why_not_data(expected: Mapping[str, Any]) -> str | None:
    if any(isinstance(value, Secret | SecretStr | SecretBytes) for value in expected.values()):
        return "all secrets look the same in an output"
    try:
        to_data(expected, takes_repr=False)
    except Unconvertible as problem:
        return str(problem)
    return None


def as_reported(case: Case) -> Case:
    """A scorer can take labels of any type, and reports show them as data."""
    return replace(case, expected=to_data_with_gaps(case.expected)) if _why_not_data(case.expected) else case


def require_fields(design: Design, cases: Sequence[Case]) -> None:
    """A field that no output can have would be paid for on every case, and score nothing."""
    known = {name.casefold(): name for name in design.fields}
    for name in dict.fromkeys(path.partition(".")[0] for case in cases for path in case.expected) if known else ():
        if name.casefold() not in known and not (name == WHOLE and len(known) == 1):
            raise InputError(
                f"the cases expect {name!r}, and {design.name} has no such field; {suggest(name, known.values())}"
            )


def require_known_escalation(escalation: Mapping[str, Any], cases: Sequence[Case]) -> None:
    known = {path.casefold(): path for case in cases for path in case.expected}
    if unknown := [path for path in escalation if path.casefold() not in known]:
        raise InputError(f"escalation: no case expects a field {unknown[0]!r}; {suggest(unknown[0], known.values())}")
    if problem := _why_not_data(escalation):
        raise InputError(f"escalation: {problem}")
