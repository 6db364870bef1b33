"""Prices, limits and capabilities of Claude models: one dated table. docs/reference/models.md gives the sources."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cache
from typing import Any, Literal, get_args

from pydantic import NonNegativeInt, PositiveInt

from tierroute.schemas.spec import Dollars, Spec

AS_OF = date(2026, 12, 25)
REGIONAL_MULTIPLIER = Decimal("1.1")
GOVCLOUD_MULTIPLIER = Decimal("1.2")
WEB_SEARCH_USD = Decimal("0.01")
SESSION_HOUR_USD = Decimal("0.08")
TIERS = ("haiku", "sonnet", "opus")

Effort = Literal["low", "medium", "high", "xhigh", "max"]
ALL_EFFORTS: tuple[Effort, ...] = get_args(Effort)

Tokenizer = Literal["claude-4", "claude-4.7"]
"""Named for the first generation that has it."""


@dataclass(frozen=True, kw_only=True)
class Prices(Spec):
    """A model's prices, in US dollars per million tokens."""

    input: Dollars
    output: Dollars
    cache_read: Dollars
    cache_write_5m: Dollars
    cache_write_1h: Dollars


@dataclass(frozen=True, kw_only=True)
class Model(Spec):
    """One row of the model table. Pass your own to `Router(model_table=...)` to add or replace a row."""

    id: str
    prices: Prices
    aliases: Sequence[str] = ()
    context_window: PositiveInt = 1_000_000
    max_output_tokens: PositiveInt = 128_000
    efforts: Sequence[Effort] = ALL_EFFORTS
    long_prompt_prices: Prices | None = None
    """Replace `prices` for the whole request once its prompt, cached tokens included, passes `long_prompt_tokens`."""
    long_prompt_tokens: PositiveInt = 100_000
    tokenizer: Tokenizer = "claude-4.7"
    tool_prompt_tokens: NonNegativeInt = 286
    """What the API adds, unseen, to a prompt that has any tool."""
    min_cached_tokens: NonNegativeInt = 512
    """A shorter prefix is not cached, and the API does not say so."""

    def prices_at(self, prompt_tokens: int) -> Prices:
        if self.long_prompt_prices and prompt_tokens > self.long_prompt_tokens:
            return self.long_prompt_prices
        return self.prices


def _prices(input: float, output: float, read: float, write_5m: float, write_1h: float) -> Prices:
    return Prices(input=input, output=output, cache_read=read, cache_write_5m=write_5m, cache_write_1h=write_1h)


@cache
def built_in_models() -> tuple[Model, ...]:
    def row(name: str, *prices: float, **traits: Any) -> Model:
        return Model(id=f"claude-{name}", prices=_prices(*prices), **traits)

    v4_5 = {"tokenizer": "claude-4", "tool_prompt_tokens": 496, "context_window": 200_000, "max_output_tokens": 64_000}
    v4_6 = {"tokenizer": "claude-4", "tool_prompt_tokens": 497, "efforts": ("low", "medium", "high", "max")}
    long_haiku = _prices(0.50, 2.50, 0.05, 0.625, 1)
    return (
        # name, input, output, cache read, 5-minute write, 1-hour write
        row("haiku-5-5", 0.10, 0.50, 0.01, 0.125, 0.20, aliases=["haiku"], long_prompt_prices=long_haiku),
        row("haiku-4-5", 1, 5, 0.10, 1.25, 2, efforts=(), min_cached_tokens=4096, **v4_5),
        row("sonnet-5-6", 2, 10, 0.10, 2.50, 4),
        row("sonnet-5-5", 2, 10, 0.10, 2.50, 4, aliases=["sonnet"]),
        row("sonnet-5", 2, 10, 0.20, 2.50, 4, min_cached_tokens=1024, tool_prompt_tokens=354),
        row("sonnet-4-6", 3, 15, 0.30, 3.75, 6, min_cached_tokens=1024, **v4_6),
        row("sonnet-4-5", 3, 15, 0.30, 3.75, 6, efforts=(), min_cached_tokens=1024, **v4_5),
        row("opus-5-6", 4, 20, 0.20, 5, 8),
        row("opus-5-5", 4, 20, 0.20, 5, 8, aliases=["opus"]),
        row("opus-5", 5, 25, 0.50, 6.25, 10),
        row("opus-4-8", 5, 25, 0.50, 6.25, 10, min_cached_tokens=1024, tool_prompt_tokens=290),
        row("opus-4-7", 5, 25, 0.50, 6.25, 10, min_cached_tokens=2048, tool_prompt_tokens=675),
        row("opus-4-6", 5, 25, 0.50, 6.25, 10, min_cached_tokens=4096, **v4_6),
        row("opus-4-5", 5, 25, 0.50, 6.25, 10, efforts=("low", "medium", "high"), min_cached_tokens=4096, **v4_5),
        row("fable-5-2", 8, 40, 0.20, 10, 16),
        row("fable-5-1", 10, 50, 0.25, 12.50, 20),
        row("fable-5", 10, 50, 1, 12.50, 20),
        row("mythos-5-2", 8, 40, 0.20, 10, 16),
        row("mythos-5-1", 10, 50, 0.25, 12.50, 20),
        row("mythos-5", 10, 50, 1, 12.50, 20),
    )


# What follows is kept out of the rows, which runs store and users replace to change a price.
END_OF_LIFE = {"claude-sonnet-4-5": date(2026, 11, 30), "claude-opus-4-5": date(2027, 1, 22)}
"""The day on which the Claude API stops serving a model, by the id of its row."""
_THINKING_OFF = {
    **dict.fromkeys(("haiku-4-5", "sonnet-4-5", "sonnet-4-6"), ("disabled", "max")),
    **dict.fromkeys(("opus-4-5", "opus-4-6", "opus-4-7", "opus-4-8"), ("disabled", "max")),
    **dict.fromkeys(("haiku-5-5", "sonnet-5", "opus-5"), ("disabled", "high")),
    "sonnet-5-5": ("between_tools", "high"),
}
"""For each Claude model that allows it, the `type` that turns thinking off, and the highest effort for that."""


def thinking_off(model_id: str, effort: Effort | None = None) -> dict[str, str] | None:
    """The value of `thinking` that turns it off, or `None` if this model always thinks at this effort."""
    base = base_id(model_id)
    if not base.startswith("claude-"):  # A local server's model.
        return {"type": "disabled"}
    mode, highest = _THINKING_OFF.get(base.removeprefix("claude-"), (None, "max"))
    return {"type": mode} if mode and ALL_EFFORTS.index(effort or "low") <= ALL_EFFORTS.index(highest) else None


_TAKES_THINKING_BUDGET = {
    f"claude-{name}" for name in ("haiku-4-5", "sonnet-4-5", "opus-4-5", "sonnet-4-6", "opus-4-6")
}


def nearest_thinking(thinking: dict[str, Any], model_id: str, effort: Effort | None) -> dict[str, Any] | None:
    """A value of `thinking` that was meant for another model, as this one takes it. `None` if it always thinks."""
    base, mode = base_id(model_id), thinking.get("type")
    if mode in ("disabled", "between_tools"):
        return thinking_off(model_id, effort)
    if mode == "enabled" and base.startswith("claude-") and base not in _TAKES_THINKING_BUDGET:
        return {name: value for name, value in thinking.items() if name != "budget_tokens"} | {"type": "adaptive"}
    return thinking


def base_id(model_id: str) -> str:
    """An id without its date and its cloud's additions."""
    decorated = _DECORATED_ID.fullmatch(model_id)
    return decorated["base"] if decorated else model_id


def limits_schemas(model_id: str) -> bool:
    """Whether it takes only so many optional and union fields in a schema, as all do before 5.6."""
    version = re.fullmatch(r"claude-[a-z]+-(\d+)(?:-(\d+))?", base_id(model_id))
    return version is None or (int(version[1]), int(version[2] or 0)) < (5, 6)


# claude-haiku-4-5-20251001 (dated), claude-haiku-4-5@20251001 (Vertex), eu.anthropic.claude-opus-4-6-v1:0 (Bedrock)
_DECORATED_ID = re.compile(r"(?:(?:[a-z-]+\.)?anthropic\.)?(?P<base>.+?)(?:[-@]\d{8})?(?:-v\d+(?::\d+)?)?")


class ModelTable:
    """The built-in rows, overlaid with the user's."""

    def __init__(self, extra: Iterable[Model] = ()) -> None:
        models = (*built_in_models(), *extra)
        self._rows = {model.id: model for model in models}
        self._aliases = {alias: model.id for model in models for alias in model.aliases}

    @property
    def names(self) -> list[str]:
        return [*self._aliases, *self._rows]

    @property
    def dearest(self) -> Model:
        return max(self._rows.values(), key=lambda model: model.prices.output)

    def wire_id(self, name: str) -> str:
        """The id to send: an alias is resolved, and anything else goes as written."""
        return self._aliases.get(name, name)

    def find(self, name: str) -> Model | None:
        """The row for an alias or for a plain, dated or cloud id."""
        model_id = self.wire_id(name)
        return self._rows.get(model_id) or self._rows.get(base_id(model_id))


def price_multiplier(model_id: str, region: str | None) -> Decimal:
    """Inference in one region costs more, as does a Bedrock id for one, such as `eu.anthropic.claude-opus-5-5`."""
    geography, found, _ = model_id.partition(".anthropic.")
    places = {region, geography if found else None} - {None, "global"}
    if any(str(place).startswith("us-gov") for place in places):
        return GOVCLOUD_MULTIPLIER
    return REGIONAL_MULTIPLIER if places else Decimal(1)
