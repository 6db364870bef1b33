"""Turns the lines of an outcome table into the columns that a search may use."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from tierroute.benchmarks.calibrate.outcomes.lines import OutcomeLine
from tierroute.benchmarks.calibrate.outcomes.table import Array, OutcomeTable, Tier
from tierroute.schemas.errors import InputError


def table_of(lines: Sequence[OutcomeLine], models: Sequence[str], signals: Collection[str]) -> OutcomeTable:
    tiers = {model: _tier(lines, model, signals) for model in models}
    priced = {model: tier for model, tier in tiers.items() if not np.isnan(tier.cost).any()}
    has_costs = len(priced) > 1
    kept = dict(sorted(priced.items(), key=lambda item: item[1].cost.sum())) if has_costs else _weak_and_strong(tiers)
    text, group = _names([line.text for line in lines]) if "text" in signals else None, _groups(lines)
    return OutcomeTable(
        tiers=kept,
        rows=np.arange(len(lines)),
        group=group,
        category=_names([line.category for line in lines]) if "category" in signals else None,
        text=text,
        has_costs=has_costs,
        simulated=any(line.simulated for line in lines),
        warnings=(
            *_cost_warnings([model for model in tiers if model not in kept], len(priced)),
            *_copy_warnings(text, group),
        ),
    )


def _tier(lines: Sequence[OutcomeLine], model: str, signals: Collection[str]) -> Tier:
    outcomes = [line.tiers[model] for line in lines]
    _require_all_or_none(lines, model, "cost_usd")
    has_check = "check" in signals and _require_all_or_none(lines, model, "check_passed")
    return Tier(
        correct=np.array([outcome.correct for outcome in outcomes], dtype=bool),
        cost=np.array([outcome.cost_usd for outcome in outcomes], dtype=float),
        failed=np.array([not outcome.check_passed for outcome in outcomes]) if has_check else None,
        score=_numbers([outcome.score for outcome in outcomes]) if "score" in signals else None,
        agreement=_numbers([outcome.agreement for outcome in outcomes]) if "agreement" in signals else None,
        answer=_names([outcome.answer for outcome in outcomes]) if "answer" in signals else None,
        output=_names([outcome.output for outcome in outcomes]) if "output" in signals else None,
    )


def _require_all_or_none(lines: Sequence[OutcomeLine], model: str, key: str) -> bool:
    """Whether every line has it. To fill a gap with a guess would move the result, with nothing to show for it."""
    lacking = [line for line in lines if getattr(line.tiers[model], key) is None]
    if 0 < len(lacking) < len(lines):
        remedy = ", or pass --without check" if key == "check_passed" else ""
        raise InputError(
            f"{lacking[0].where}: {model!r} has no {key}, as it has in {len(lines) - len(lacking):,} other cases. "
            f"Give it in all or in none{remedy}"
        )
    return not lacking


def _numbers(values: list[float | None]) -> Array | None:
    return np.array(values, dtype=float) if any(value is not None for value in values) else None


def _names(values: Sequence[str | None]) -> Array | None:
    """`None` if they tell no cases apart."""
    return np.array(values, dtype=object) if len(set(values) - {None}) > 1 else None


def _groups(lines: Sequence[OutcomeLine]) -> Array:
    """Numbered in the order of a hash, so that folds do not follow the order of the file."""
    keys = [("group", line.group) if line.group else ("case", line.id or index) for index, line in enumerate(lines)]
    hashes = [hashlib.sha256(ascii(key).encode()).hexdigest() for key in keys]
    return np.unique(hashes, return_inverse=True)[1]


def _copy_warnings(texts: Array | None, groups: Array) -> Iterator[str]:
    """They are not grouped unasked: in real traffic a common message does come again."""
    if texts is None:
        return
    spread = Counter(text for text, _ in set(zip(texts, groups, strict=True)) if text)
    if copies := sum(spread[text] > 1 for text in texts):
        yield (
            f"{copies:,} of {len(texts):,} cases have the same text as a case outside their group, so a router on the "
            "text is tested on texts that it has seen. If they are repeats of one case, give them one `group`."
        )


def _weak_and_strong(tiers: dict[str, Tier]) -> dict[str, Tier]:
    weak, *_, strong = sorted(tiers, key=lambda model: tiers[model].correct.sum())
    calls = np.ones(len(tiers[weak].cost))
    return {weak: replace(tiers[weak], cost=0 * calls), strong: replace(tiers[strong], cost=calls)}


def _cost_warnings(left_out: list[str], priced: int) -> tuple[str, ...]:
    warnings = ["Only one model has costs, so none are used."] if priced == 1 else []
    if left_out:
        why = (
            "for want of costs" if priced > 1 else "as without costs only the weakest and the strongest model are used"
        )
        warnings.append(f"Left out, {why}: {', '.join(left_out)}.")
    return tuple(warnings)
