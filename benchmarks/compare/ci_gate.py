"""A comparison as a check in CI."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.recommendation import MIN_SCORED as MIN_SCORED
from tierroute.benchmarks.compare.results.report import Contrast, DesignReport
from tierroute.benchmarks.compare.results.trial import CAPPED
from tierroute.benchmarks.compare.results.wording import sentence
from tierroute.schemas.errors import InputError

Status = Literal["pass", "regression", "broken", "inconclusive"]

_EXIT_CODES: dict[Status, int] = {"broken": 2, "regression": 1, "inconclusive": 3, "pass": 0}  # The gravest first.
_BY_VERDICT: dict[str, Status] = {"better": "pass", "non_inferior": "pass", "worse": "regression"}
_NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class Check:
    """One test of one design, which is a test case in the JUnit report."""

    design: str
    name: str
    status: Status
    detail: str


@dataclass(frozen=True)
class Gate:
    """The checks that decide whether a comparison passes in CI.

    Its `status` is the gravest of its checks': broken, then regression, then inconclusive.
    """

    checks: list[Check]
    simulated: bool

    @property
    def status(self) -> Status:
        return next(status for status in _EXIT_CODES if any(check.status == status for check in self.checks))

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES[self.status]

    def junit(self) -> str:
        name = "tierroute compare" + (" (simulated)" if self.simulated else "")
        errors = sum(check.status == "broken" for check in self.checks)
        failures = sum(check.status != "pass" for check in self.checks) - errors
        counts = {"name": name, "tests": str(len(self.checks)), "failures": str(failures), "errors": str(errors)}
        root = ElementTree.Element("testsuites", counts)
        suite = ElementTree.SubElement(root, "testsuite", counts)
        for check in self.checks:
            case = ElementTree.SubElement(suite, "testcase", classname=check.design, name=check.name)
            if check.status != "pass":
                kind = "error" if check.status == "broken" else "failure"
                ElementTree.SubElement(case, kind, type=check.status, message=check.detail)
            ElementTree.SubElement(case, "system-out").text = check.detail
        ElementTree.indent(root)
        return _NOT_IN_XML.sub("\ufffd", ElementTree.tostring(root, encoding="unicode")) + "\n"


def gate(comparison: Comparison, *, min_scored: float = MIN_SCORED) -> Gate:
    """Passes if each design is `better` or `non_inferior`, and gets every must-pass case right every time.

    It is broken if the cap stopped the comparison, or if less than `min_scored` of a design or a pair was scored.
    """
    if not 0 < min_scored <= 1:
        raise InputError(f"min_scored must be over 0 and at most 1, not {min_scored}")
    checks = [_enough_scored(design, min_scored) for design in comparison.designs]
    checks += [_against_baseline(found, comparison, min_scored) for found in comparison.comparisons]
    required = [
        each for design in comparison.designs[1:] or comparison.designs for each in _must_pass(design, comparison)
    ]
    if not any(design.correct for design in comparison.designs):  # They would be as good as each other.
        checks.append(Check(comparison.designs[0].name, "any right", "broken", "no design got any case right"))
    if not (comparison.comparisons or required):
        why = "there is nothing to check: give a second design, or must-pass cases"
        checks.append(Check(comparison.designs[0].name, "against a baseline", "broken", why))
    return Gate([*checks, *required], comparison.simulated)


def _enough_scored(design: DesignReport, min_scored: float) -> Check:
    detail = f"{design.cases:,} of {design.attempted:,} scored"
    is_enough = design.cases >= min_scored * design.attempted and CAPPED not in design.dropped
    if is_enough and sum(design.failures.values()) == design.cases:
        return Check(design.name, "scored", "broken", f"{detail}, and none of them ended in an answer")
    dropped = ", ".join(f"{count:,} {cause}" for cause, count in design.dropped.items())
    return Check(
        design.name, "scored", "pass" if is_enough else "broken", f"{detail}; dropped: {dropped}" if dropped else detail
    )


def _against_baseline(found: Contrast, comparison: Comparison, min_scored: float) -> Check:
    name = f"against {found.baseline}"
    if found.cases < min_scored * comparison.cases:
        return Check(found.design, name, "broken", f"both scored only {found.cases:,} of {comparison.cases:,}")
    status = _BY_VERDICT.get(found.verdict, "inconclusive")
    pairs = list(zip(comparison.trials[found.baseline], comparison.trials[found.design], strict=True))
    lost = sum((theirs.outcome, ours.outcome) == ("correct", "dropped") for theirs, ours in pairs)
    if status == "pass" and found.interval[0] - lost / len(pairs) <= -comparison.margin:
        why = f"{lost:,} trials that {found.baseline} got right were dropped for it alone, and could change the verdict"
        return Check(found.design, name, "inconclusive", why)
    return Check(found.design, name, status, sentence(found, comparison.margin))


def _must_pass(design: DesignReport, comparison: Comparison) -> Iterator[Check]:
    outcomes: defaultdict[str, list[str]] = defaultdict(list)
    for trial in comparison.trials[design.name]:
        outcomes[trial.case].append(trial.outcome)
    for case in (case for case in comparison.labelled if case.must_pass):
        seen = outcomes[case.id]
        status: Status = "regression" if "wrong" in seen else "broken" if "dropped" in seen else "pass"
        yield Check(design.name, f"must pass {case.id}", status, f"right in {seen.count('correct')} of {len(seen)}")
