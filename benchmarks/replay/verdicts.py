"""What the replays of one call site show. Each cheaper model is set against the site's own, replayed too.

A model does not always agree with itself, so the question is whether a cheaper one agrees as often as it does.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, NamedTuple

from tierroute.benchmarks.compare.results.recommendation import MIN_SCORED
from tierroute.benchmarks.replay.costs import share_saved
from tierroute.benchmarks.replay.sites import Period, Site
from tierroute.benchmarks.statistics.paired import Unit, Verdict, accuracy_interval, paired, units_needed, verdict_of
from tierroute.benchmarks.statistics.score_interval import Interval
from tierroute.schemas.results import Value

MONTH_DAYS = 30
_LEAST_SELF_AGREEMENT = 0.5
"""Below this, a model that never agreed would be nearly as good."""
_EXAMPLES = 5

Decision = Literal["move", "keep", "too_few_calls", "undecided"]


class Outcome(NamedTuple):
    """One model's replay of one call. `agrees` is `None` if it could not be scored, and `usd` if there was no reply."""

    agrees: bool | None
    usd: Decimal | None = None
    problem: str | None = None


@dataclass
class Replayed:
    """One recorded call, and its outcomes by model."""

    run_id: str
    conversation: str
    usd: Decimal
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def agrees(self, model: str) -> bool | None:
        return self.outcomes[model].agrees if model in self.outcomes else None

    def has_reply_of(self, model: str) -> bool:
        return model in self.outcomes and self.outcomes[model].usd is not None


class ModelReport(Value):
    """How one model did on the calls on which both it and the site's own were scored.

    Attributes:
        difference: Its agreement less that of the site's own model.
        conversations_needed: About how many in all would give a verdict.
        problems: The calls that got no reply or no score, by reason.
        disagreed: The run ids of a few calls on which it disagreed.
    """

    model: str
    calls: int
    conversations: int
    problems: dict[str, int]
    disagreed: list[str]
    agreement: float | None = None
    agreement_interval: Interval | None = None
    difference: float | None = None
    interval: Interval | None = None
    verdict: Verdict | None = None
    conversations_needed: int | None = None
    monthly_saving_usd: float | None = None
    monthly_saving_interval: Interval | None = None


class SiteReport(Value):
    """The decision on one call site. `models` begins with its own."""

    name: str
    model: str
    decision: Decision
    move_to: str | None = None
    reason: str
    calls: int
    monthly_usd: float
    monthly_saving_usd: float | None = None
    skipped: dict[str, int]
    models: list[ModelReport]


def not_replayed(site: Site, period: Period, decision: Decision, reason: str) -> SiteReport:
    return SiteReport(
        name=site.name,
        model=site.model,
        decision=decision,
        reason=reason,
        calls=site.calls,
        monthly_usd=float(site.usd) * MONTH_DAYS / period.days,
        skipped=site.skipped,
        models=[],
    )


def report_on(
    site: Site, period: Period, replays: Sequence[Replayed], cheaper: Sequence[str], margin: float
) -> SiteReport:
    base = not_replayed(site, period, "undecided", "")
    # What was not recorded is taken to be like what was. What cannot be replayed stays where it is.
    movable_usd = base.monthly_usd * float(site.replayable_usd / site.recorded_usd)
    # Each model is one more chance of a wrong move, and together they may have 5%.
    confidence = 1 - 0.1 / max(len(cheaper), 2)
    own = _agreement_of(site.model, site.model, replays)
    others = [_beside_own(model, site.model, replays, margin, confidence, movable_usd) for model in cheaper]
    decision, best, reason = _decide(own, others, replays, margin)
    chosen = {"move_to": best.model, "monthly_saving_usd": best.monthly_saving_usd} if best else {}
    return base.model_copy(update={"decision": decision, "reason": reason, "models": [own, *others], **chosen})


def _units(model: str, own: str, replays: Sequence[Replayed]) -> list[Unit]:
    """A conversation is one piece of evidence, however many calls it has."""
    pairs = defaultdict(list)
    for each in replays:
        if None not in (pair := (each.agrees(own), each.agrees(model))):
            pairs[each.conversation].append(pair)
    return [Unit(len(found), *(side.count(True) for side in zip(*found, strict=True))) for found in pairs.values()]


def _agreement_of(model: str, own: str, replays: Sequence[Replayed]) -> ModelReport:
    units, outcomes = _units(model, own, replays), [each.outcomes[model] for each in replays if model in each.outcomes]
    calls = sum(unit.trials for unit in units)
    return ModelReport(
        model=model,
        calls=calls,
        conversations=len(units),
        problems=Counter(outcome.problem for outcome in outcomes if outcome.problem),
        disagreed=sorted(each.run_id for each in replays if each.agrees(model) is False)[:_EXAMPLES],
        agreement=sum(unit.design for unit in units) / calls if units else None,
        agreement_interval=accuracy_interval([(unit.trials, unit.design) for unit in units]) if units else None,
    )


def _beside_own(
    model: str, own: str, replays: Sequence[Replayed], margin: float, confidence: float, movable_usd: float
) -> ModelReport:
    report = _agreement_of(model, own, replays)
    if not (units := _units(model, own, replays)):
        return report
    difference, interval, _ = paired(units, confidence=confidence)
    verdict = verdict_of(interval, margin)
    needed = units_needed(units, margin, confidence=confidence) if verdict == "inconclusive" else None
    found = {"difference": difference, "interval": interval, "verdict": verdict, "conversations_needed": needed}
    return report.model_copy(update=found | _saving(model, replays, movable_usd))


def _saving(model: str, replays: Sequence[Replayed], movable_usd: float) -> dict[str, object]:
    costs: dict[str, tuple[float, float]] = {}
    for each in replays:
        if (outcome := each.outcomes.get(model)) and outcome.usd is not None:
            was, now = costs.get(each.conversation, (0, 0))
            costs[each.conversation] = (was + float(each.usd), now + float(outcome.usd))
    if not any(was for was, _ in costs.values()):
        return {}
    share, interval = share_saved([*costs.values()])
    in_dollars = interval and (interval[0] * movable_usd, interval[1] * movable_usd)
    return {"monthly_saving_usd": share * movable_usd, "monthly_saving_interval": in_dollars}


def _decide(
    own: ModelReport, others: Sequence[ModelReport], replays: Sequence[Replayed], margin: float
) -> tuple[Decision, ModelReport | None, str]:
    if not replays:
        return "too_few_calls", None, "The replay stopped before any of its calls."
    sound = [each for each in others if each.calls >= MIN_SCORED * len(replays)]
    unscored = f"Too many of its {len(replays):,} replays got no reply or no score."
    if not sound or own.agreement is None or own.agreement_interval is None:
        return "undecided", None, unscored
    if own.agreement < _LEAST_SELF_AGREEMENT:
        return "undecided", None, _unsteady(own.model, own.agreement)
    paying = [each for each in sound if (each.monthly_saving_usd or 0) > 0]
    if passed := [each for each in paying if each.verdict in ("better", "non_inferior")]:
        best = max(passed, key=lambda each: each.monthly_saving_usd or 0)
        within = f"to within {margin * 100:g} points"
        return "move", best, f"{best.model} agrees with the recorded replies as often as {own.model} does, {within}."
    if unsure := [each for each in paying if each.verdict == "inconclusive"]:
        return "too_few_calls", None, _too_few(min(unsure, key=lambda each: each.conversations_needed or 0))
    if len(sound) < len(others):
        return "undecided", None, unscored
    return "keep", None, _why_kept(own.model, [each.model for each in others], replays)


def _why_kept(own: str, others: Sequence[str], replays: Sequence[Replayed]) -> str:
    """A model that took none of the requests has shown nothing of its answers."""
    untried = [model for model in others if not any(each.has_reply_of(model) for each in replays)]
    worse = f"Each other model agrees less often than {own} does, or would cost no less."
    if not untried:
        return worse
    refused = f"Its requests, as they are, are not taken by {' or '.join(untried)}."
    return refused if len(untried) == len(others) else f"{refused} {worse}"


def _unsteady(model: str, agreement: float) -> str:
    return (
        f"{model} repeats its own recorded reply in only {agreement:.0%} of calls, so agreement shows little. "
        "If a field holds free text, leave it out with --ignore-field."
    )


def _too_few(report: ModelReport) -> str:
    have = f"Too few conversations ({report.conversations:,}) were replayed to settle {report.model}."
    return f"{have} About {report.conversations_needed:,} would." if report.conversations_needed else have
