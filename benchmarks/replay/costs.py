"""What a call would have cost on another model, had its cache been as warm as the recorded call's."""

import math
from collections.abc import Sequence
from decimal import Decimal

from tierroute.benchmarks.statistics.score_interval import Interval
from tierroute.router.backend.protocol import Body
from tierroute.schemas.models import Model, ModelTable
from tierroute.schemas.results import Usage
from tierroute.steps.costs.pricing import bill


def recorded_usd(reply: Body, model: Model, table: ModelTable) -> Decimal:
    """At list prices, as `usd_in_place_of` is, so that a region or a discount counts on both sides or on neither."""
    return usd_in_place_of(reply, _usage_of(reply), model, table, is_cached=True)


def usd_in_place_of(
    recorded: Body, usage: Usage, model: Model, table: ModelTable, *, is_cached: bool = False
) -> Decimal:
    """A replay finds the cache cold, or warm from other replays, so only its totals are taken.

    Its prompt is split into reads, writes and plain input as the recorded one was, unless the cached part would be
    too short for this model to cache.
    """
    was = _usage_of(recorded)
    for_an_hour = (recorded["usage"].get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
    parts = (was.cache_read_input_tokens, was.cache_creation_input_tokens, for_an_hour)
    read, written, for_an_hour = (part * usage.prompt_tokens // max(was.prompt_tokens, 1) for part in parts)
    if not is_cached and read + written < model.min_cached_tokens:
        read = written = for_an_hour = 0
    split = {
        "input_tokens": usage.prompt_tokens - read - written,
        "output_tokens": usage.output_tokens,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "cache_creation": {"ephemeral_1h_input_tokens": for_an_hour},
    }
    return bill({"usage": split}, model, table, regional=False)[1]


def share_saved(units: Sequence[tuple[float, float]]) -> tuple[float, Interval | None]:
    """Each unit is what one conversation cost, and what it would have. The 95% interval is a ratio estimator's."""
    from scipy.stats import t

    count, before = len(units), sum(was for was, _ in units)
    ratio = sum(now for _, now in units) / before
    if count < 2:
        return 1 - ratio, None
    error = math.sqrt(count / (count - 1) * sum((now - ratio * was) ** 2 for was, now in units)) / before
    reach = float(t.ppf(0.975, count - 1)) * error
    return 1 - ratio, (1 - ratio - reach, min(1.0, 1 - ratio + reach))


def _usage_of(reply: Body) -> Usage:
    return Usage(**{name: reply["usage"].get(name) or 0 for name in Usage.model_fields})
