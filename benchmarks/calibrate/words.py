"""A calibration in words, for the terminal and the page alike."""

import math

from tierroute.benchmarks.calibrate.report import CalibrationReport, GapRecovery, Traffic
from tierroute.benchmarks.pages.formatting import percent, points, usd
from tierroute.benchmarks.statistics.score_interval import Interval

SIMULATED = "SIMULATED: these outcomes came from a stand-in, not Claude. They say nothing of Claude's quality."
_VERDICTS = {"met": "met", "not_shown": "not shown to be met", "missed": "missed"}
_MOST_GROWTH = 1_000


def cost(result: CalibrationReport, amount: float) -> str:
    return usd(amount) if result.cost_unit == "usd" else f"{percent(amount)} strong calls"


def _per_case(result: CalibrationReport, amount: float) -> str:
    return cost(result, amount) + (" a case" if result.cost_unit == "usd" else "")


def nothing_fits(result: CalibrationReport) -> bool:
    most = result.target.max_cost
    return most is not None and not result.target_met and all(each.cost > most for each in result.models)


def headline(result: CalibrationReport, shortfall: str | None) -> str:
    if nothing_fits(result):
        cheapest = min(result.models, key=lambda each: each.cost)
        least = f"even the cheapest model, {cheapest.model}, costs {_per_case(result, cheapest.cost)}"
        return f"Nothing fits the budget of {_per_case(result, result.target.max_cost or 0)}: {least}."
    return f"{_advice(result, shortfall)} {doubt(result)}".strip()


def _advice(result: CalibrationReport, shortfall: str | None) -> str:
    if shortfall:
        return f"The data are too few to choose a routing: {shortfall}. For now, use {result.policy}."
    if result.kind == "single":
        why = "No routing that meets the target clearly beats single models"
        return f"Use one model: {result.policy}. {why if result.signals else 'There is no signal to route by'}."
    how = {"cascade": "A cascade", "category": "Routing by category", "text": "Routing on the text"}[result.kind]
    change = f"{percent(abs(result.saved))} {'less' if result.saved >= 0 else 'more'}"
    return f"{how} costs {change} than {result.reference.model}, at {points(result.difference)} points of accuracy."


def doubt(result: CalibrationReport) -> str:
    """Empty if the target is met."""
    return "" if result.target_met else f"The target is {_VERDICTS[result.target_verdict]}."


def _why_not_shown(result: CalibrationReport, growth: float | None) -> str:
    worst = -result.difference_interval[0]
    if result.target.max_cost is not None:
        why = "the cost is within it here, but could be over it on other cases"
    elif result.rule == {"model": result.reference.model}:
        why = f"{result.reference.model} did best here, but that could be luck, and another model the better one"
    elif worst > (result.target.max_loss or 0):
        why = f"the loss could be as much as {100 * worst:.1f} points"
    else:
        why = "with so many models and policies to choose from, this one could have passed by luck"
    if growth is None or growth > _MOST_GROWTH:
        return why
    needed = max(result.cases + 1, math.ceil(growth * result.cases))
    step = 10 ** max(len(str(needed)) - 2, 0)
    return f"{why}. If more cases gave the same figures, about {math.ceil(needed / step) * step:,} in all would show it"


def warnings(result: CalibrationReport, growth: float | None) -> list[str]:
    """`growth` is how many times the cases would show that the target is met."""
    found = []
    if result.target_verdict == "missed":
        found.append(f"Held out, the target was missed: {target(result)}.")
    elif result.target_verdict == "not_shown":
        found.append(f"The cases are too few to prove the target: {_why_not_shown(result, growth)}.")
    if _is_close(result):
        found.append("The choice is close: some folds chose another model, and the held-out figures include those.")
    if result.kind == "category" or (result.gap and result.gap.signal == "category"):
        found.append(
            "The category is taken to be known, at no cost, before any model is called. "
            "If it is not, pass --without category."
        )
    return found


def target(result: CalibrationReport) -> str:
    if result.target.max_cost is None:
        most = f"{100 * (result.target.max_loss or 0):g}"
        return f"at most {most} point{'' if most == '1' else 's'} of accuracy lost"
    return f"at most {_per_case(result, result.target.max_cost)}"


def facts(result: CalibrationReport) -> dict[str, str]:
    """By label. What is in brackets is a 95% interval."""
    groups = f" in {result.units:,} groups" if result.units < result.cases else ""
    return {
        "Policy": result.policy,
        "Traffic": "; ".join(map(_traffic, result.traffic)),
        "Target": f"{target(result)}: {_VERDICTS[result.target_verdict]}",
        "Accuracy": f"{percent(result.accuracy)} ({' to '.join(map(percent, result.interval))})",
        **_beside_best_model(result),
        "Best mix": _beside_best_mix(result),
        "Held out": f"{result.cases:,} cases{groups}, {result.folds} folds; "
        f"signals: {', '.join(result.signals) or 'none'}",
    }


def _is_only(result: CalibrationReport, model: str) -> bool:
    """Whether the policy is that model, and every fold chose it too. There is then nothing to set against it."""
    return result.rule == {"model": model} and not _is_close(result)


def _is_close(result: CalibrationReport) -> bool:
    return result.kind == "single" and (result.accuracy, result.cost) != (result.fitted.accuracy, result.fitted.cost)


def _beside_best_model(result: CalibrationReport) -> dict[str, str]:
    best, spent = result.reference.model, _per_case(result, result.cost)
    if _is_only(result, best):
        return {"Change": f"none, as {best} is the best single model", "Cost": spent}
    return {
        "Change": f"{_in_points(result.difference, result.difference_interval)} against {best}, the best single model",
        "Cost": f"{spent}, which saves {percent(result.saved)} ({' to '.join(map(percent, result.saved_interval))})",
    }


def _beside_best_mix(result: CalibrationReport) -> str:
    mix = result.mix
    for model, share in mix.shares.items():
        if math.isclose(share, 1) and _is_only(result, model):
            return f"no random mix of models beats {model} alone for that cost"
    shares = ", ".join(f"{percent(share)} {model}" for model, share in mix.shares.items())
    against = f"Against that, the policy is at {_in_points(mix.gain, mix.gain_interval)}"
    return f"{percent(mix.accuracy)} for that cost, at random: {shares}. {against}"


def _in_points(difference: float, interval: Interval) -> str:
    return f"{points(difference)} points ({' to '.join(map(points, interval))})"


def _traffic(share: Traffic) -> str:
    called = f" (and is called on {percent(share.called)})" if share.called > share.answered else ""
    return f"{share.model} answers {percent(share.answered)}{called}"


def gap_rows(result: CalibrationReport) -> list[list[str]]:
    rows = [_gap_row(each.signal, each) for each in result.gap_by_signal]
    return [*rows, _gap_row("chosen in each fold", result.gap)] if result.gap and len(rows) > 1 else rows


def _gap_row(name: str, gap: GapRecovery) -> list[str]:
    interval = " to ".join(f"{end:.3f}" for end in gap.interval) if gap.interval else "too few cases"
    return [name, f"{gap.apgr:.3f}", interval, percent(gap.cpt_50), percent(gap.cpt_80)]
