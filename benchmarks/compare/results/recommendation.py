"""Says what to ship, what that costs and how sure it is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tierroute.benchmarks.compare.results.choice import Choice, PassedOver, choose
from tierroute.benchmarks.compare.results.contrasts import Trials, is_routed, is_single
from tierroute.benchmarks.compare.results.figures import Cases
from tierroute.benchmarks.compare.results.report import Contrast, DesignReport, Recommendation
from tierroute.benchmarks.compare.results.trial import CAPPED
from tierroute.benchmarks.compare.results.wording import cost_change, listed
from tierroute.benchmarks.pages.formatting import percent, usd

MIN_SCORED = 0.9
_MOST_NAMED = 3
_READ_THE_FAILURES = "Read the cases that they fail. Where all fail the same one, check its label first."


def recommend(designs: Sequence[DesignReport], trials: Trials, cases: Cases, margin: float) -> Recommendation:
    """The first design is the baseline."""
    by_name = sorted(designs, key=lambda design: design.name)
    unit = "conversations" if any(case.earlier for case in cases.values()) else "messages"
    words, shipped = _Words(designs[0], by_name, margin, unit), None
    passing = [design for design in by_name if not design.failed_gates]
    if not any(design.cases for design in designs):
        lines = ["No case was scored, so there is no verdict."]
    elif gaps := [gap for design in by_name if (gap := _gap(design, trials, cases))]:
        lines = [*words.too_many_dropped(gaps)]
    elif len(designs) == 1:
        lines = [*words.alone()]
    elif all_are_bad(designs):
        lines = [*words.all_bad(by_name, choose(designs, trials, cases, margin))]
    elif not passing:
        lines = ["Ship none of these: every design fails a gate.", _READ_THE_FAILURES]
    elif all_are_bad(passing):
        lines = [*words.all_bad(passing, choose(designs, trials, cases, margin))]
    else:
        choice = choose(designs, trials, cases, margin)
        shipped = choice.shown
        lines = [*(words.ship(shipped, choice) if shipped else words.too_early(choice))]
    if any(design.simulated for design in designs):
        lines[0] = f"{lines[0].removesuffix('.')} (simulated)."
    lines += [_barred(design, passing) for design in by_name if design.failed_gates]
    reason = "\n".join(" ".join(line.splitlines()) for line in lines)  # A name or an id cannot start a line of its own.
    return Recommendation(design=shipped.name if shipped else None, reason=reason)


def all_are_bad(designs: Sequence[DesignReport]) -> bool:
    return any(design.cases for design in designs) and all(_is_bad(design) for design in designs if design.cases)


def caveat_on(found: Contrast, design: DesignReport) -> str | None:
    """Why a design's good verdict is no good news, if it is not."""
    if found.verdict not in ("better", "non_inferior"):
        return None
    if design.failed_gates:
        return "it fails a gate"
    if _is_thinly_scored(design):
        return "too many of its trials were dropped"
    return "it gets most cases wrong" if _is_bad(design) else None


def _barred(design: DesignReport, passing: Sequence[DesignReport]) -> str:
    """A gate takes a design out of the running, and that must not hide that it is the most accurate."""
    sentence = f"{design.name} fails a gate: it {listed(design.failed_gates)}."
    if passing and design.cases and all((design.accuracy or 0) > (each.accuracy or 0) for each in passing):
        return f"{sentence} Yet it got {_right(design)}, a larger share than any design that passes."
    return sentence


def _is_bad(design: DesignReport) -> bool:
    return 2 * design.correct < design.cases


def _is_thinly_scored(design: DesignReport) -> bool:
    return design.cases < MIN_SCORED * design.attempted or CAPPED in design.dropped


def _gap(design: DesignReport, trials: Trials, cases: Cases) -> str | None:
    """What is missing from a design's trials, if that could hide that it is the best or that it fails a gate."""
    if _is_thinly_scored(design):
        return f"{design.name} was scored on only {design.cases:,} of {design.attempted:,} trials"
    unscored = (trial.case for trial in trials[design.name] if trial.outcome == "dropped")
    if not design.failed_gates and (case := next((case for case in unscored if cases[case].must_pass), None)):
        return f"{design.name} was not scored on the must-pass case {case}"
    return None


@dataclass(frozen=True)
class _Words:
    """The lines of each kind of recommendation. The first line of each can stand alone."""

    baseline: DesignReport
    designs: Sequence[DesignReport]
    margin: float
    unit: str

    def ship(self, design: DesignReport, choice: Choice) -> Iterator[str]:
        advice = f"{'Keep' if design is self.baseline else 'Ship'} {design.name}"
        if is_single(design) and any(map(is_routed, self.designs)):
            advice = f"One model is enough. {advice}"
        yield f"{advice}: {self._price(design)}."
        yield self._how_sure(design, choice)
        yield from self._missed(design)
        yield from self._passed_over(choice.passed_over)
        if unpriced := [each.name for each in choice.rivals if each.cost_per_case_usd is None]:
            yield f"No cost is known for {listed(sorted(unpriced))}, so the choice may not be the cheapest."

    def too_early(self, choice: Choice) -> Iterator[str]:
        """The baseline stays unless there is evidence against it."""
        standing = [each for each in choice.passed_over if not each.worse_than]
        kept = next((rival for rival in choice.rivals if any(each.design is rival for each in standing)), None)
        if any(each.design is self.baseline for each in standing):
            kept = self.baseline
        if kept is None:
            yield f"Ship none of these: no design that passes the gates is as accurate as {self.baseline.name}."
        else:
            advice = f"Keep {kept.name}" if kept is self.baseline else f"Use {kept.name}"
            yield f"Too early to choose. {advice} for now: {self._price(kept)}."
            margin = f"within {self._points} of" if self.margin else "more accurate than"
            yield f"No design is yet shown to be {margin} all the others. {_counts(kept, choice)}"
            yield from self._missed(kept)
        yield from self._passed_over(choice.passed_over, kept)

    def too_many_dropped(self, gaps: Sequence[str]) -> Iterator[str]:
        more = [f"{len(gaps) - _MOST_NAMED:,} more designs have gaps"] if gaps[_MOST_NAMED:] else []
        yield f"Too many trials were dropped to recommend a design: {listed([*gaps[:_MOST_NAMED], *more])}."
        is_capped = any(CAPPED in design.dropped for design in self.designs)
        keep = f"Keep {self.baseline.name} for now. " if self.designs[1:] and not self.baseline.failed_gates else ""
        yield f"{keep}{'Raise the cap' if is_capped else 'Mend what dropped them'}, and run the comparison again."

    def alone(self) -> Iterator[str]:
        yield f"{self.baseline.name} got {_right(self.baseline)}, and {self._price(self.baseline)}."
        yield "There is no other design to set it against, so none is recommended."

    def all_bad(self, bad: Sequence[DesignReport], choice: Choice) -> Iterator[str]:
        """`bad` are all the designs, or all that pass the gates."""
        top, is_all = max(bad, key=lambda design: design.accuracy or 0), len(bad) == len(self.designs)
        which = "design" if is_all else "design that passes the gates"
        if not top.correct:
            yield f"Ship none of these: no {which} got any case right."
            return
        yield f"Ship none of these yet: every {which} gets most cases wrong. The best, {top.name}, got {_right(top)}."
        if is_all and (design := choice.shown):
            yield f"If the task is just that hard, {design.name} is as good as any: {self._price(design)}."

    @property
    def _points(self) -> str:
        return f"{100 * self.margin:g} point{'' if self.margin == 0.01 else 's'}"

    def _price(self, design: DesignReport) -> str:
        cost, before = design.cost_per_case_usd, self.baseline.cost_per_case_usd
        price = "its cost is not known" if cost is None else f"it costs {usd(1000 * cost)} per 1,000 {self.unit}"
        if design is self.baseline or before is None:
            return price
        change = f" ({cost_change(float(cost / before))})" if cost is not None and before else ""
        unit = f" per 1,000 {self.unit}" if cost is None else ""
        return f"{price}, against {usd(1000 * before)}{unit} for {self.baseline.name}{change}"

    def _how_sure(self, design: DesignReport, choice: Choice) -> str:
        if not (others := [rival for rival in choice.rivals if rival is not design]):
            return f"It is the only design that passes the gates. It got {_right(design)}."
        best = others[0].name
        if others[1:]:
            best = "any other design" + (" that passes the gates" if len(others) + 1 < len(self.designs) else "")
        claim = f"at most {self._points} less accurate" if self.margin else "no less accurate"
        return f"With 95% confidence, it is {claim} than {best}. {_counts(design, choice)}"

    def _missed(self, design: DesignReport) -> Iterator[str]:
        if (counts := design.escalations) and counts.missed:
            yield f"{design.name} missed {counts.missed:,} of {counts.due:,} escalations."

    def _passed_over(self, passed: Sequence[PassedOver], kept: DesignReport | None = None) -> Iterator[str]:
        """Of those still open, the cheapest is the one worth settling."""
        if hope := next((each for each in passed if not each.worse_than), None):
            name = hope.design.name
            lead = "" if hope.design is kept else f"{name} may be as good, and {self._price(hope.design)}. "
            yield lead + _what_would_settle(hope)
        worse = [(each.design, each.worse_than) for each in passed if each.worse_than]
        for design, rival in worse[:_MOST_NAMED]:
            yield f"{design.name} is less accurate than {rival.name}: {_against(design, rival)}."
        if rest := worse[_MOST_NAMED:]:
            yield f"Also shown to be less accurate: {listed([design.name for design, _ in rest])}."


def _what_would_settle(doubt: PassedOver) -> str:
    name = doubt.design.name
    if doubt.only_dropped:
        dropped = doubt.design.attempted - doubt.design.cases
        return f"Running the {dropped:,} dropped trials of {name} again would settle it."
    if doubt.cases_needed:
        return f"At these rates, about {doubt.cases_needed:,} cases in all would settle it for {name}."
    return "At these rates no number of cases would settle it, but a wider margin could."


def _counts(design: DesignReport, choice: Choice) -> str:
    rival = next(rival for rival in choice.rivals if rival is not design)
    return f"{design.name} got {_right(design)}, and {rival.name} got {_right(rival)}."


def _right(design: DesignReport) -> str:
    return f"{design.correct:,} of {design.cases:,} right"


def _against(design: DesignReport, rival: DesignReport) -> str:
    return f"{percent(design.accuracy)} right against {percent(rival.accuracy)}"
