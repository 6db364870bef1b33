"""What a call cost, from the usage that the API reported."""

import re
from collections.abc import Mapping
from dataclasses import astuple, replace
from decimal import Decimal
from functools import reduce
from operator import add
from typing import Any

from tierroute.schemas.models import REGIONAL_MULTIPLIER, WEB_SEARCH_USD, Model, ModelTable
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.results import Usage
from tierroute.schemas.spec import exact

MILLION = 1_000_000

# A refusal that comes before any output is free, except in these categories.
_BILLED_REFUSALS = {"bio", "frontier_llm", "reasoning_extraction"}
FAST_MULTIPLIER, BATCH_MULTIPLIER = Decimal(2), Decimal("0.5")
# Gateways spell ids in ways of their own, such as anthropic/claude-sonnet-5.5:beta.
_CLAUDE_NAME = re.compile(r"claude-[a-z]+-\d{1,2}([-.]\d{1,2})?(?!\d)")


@exact_arithmetic
def bill(
    message: Mapping[str, Any],
    model: Model,
    table: ModelTable,
    *,
    regional: bool,
    regional_multiplier: Decimal = REGIONAL_MULTIPLIER,
) -> tuple[Usage, Decimal]:
    """The usage and the cost of one response to a request for `model`."""
    reported = message.get("usage") or {}
    searches = (reported.get("server_tool_use") or {}).get("web_search_requests") or 0
    answerer = served_by(message.get("model"), model, table)
    # The top-level numbers leave out compaction and advisor passes. `iterations` has every pass.
    passes = reported.get("iterations") or [reported]
    priced = [
        _price_pass(message, each, served_by(each.get("model"), answerer, table), is_last=each is passes[-1])
        for each in passes
    ]
    usage, usd = (reduce(add, column) for column in zip(*priced, strict=True))
    if searches:
        usage += Usage(web_search_requests=searches)
    if _is_free_refusal(message, usage):
        return usage, Decimal(0)
    if regional or reported.get("inference_geo") == "us":
        usd *= regional_multiplier
    if reported.get("speed") == "fast":
        usd *= FAST_MULTIPLIER
    if reported.get("service_tier") == "batch":
        usd *= BATCH_MULTIPLIER
    return usage, usd + searches * WEB_SEARCH_USD


def served_by(named: object, asked: Model, table: ModelTable) -> Model:
    """The row for the model that a response names. One with no row gets the highest prices, to keep the ceiling."""
    if not isinstance(named, str) or not _is_another_model(named, asked, table):
        return asked
    return table.find(named) or table.find(_claude_name(named) or named) or replace(table.dearest, id=named)


def _is_another_model(named: str, asked: Model, table: ModelTable) -> bool:
    if named in ("", asked.id):
        return False
    row, name, asked_name = table.find(named), _claude_name(named), _claude_name(asked.id)
    if (row and row.id == asked.id) or (name and name == asked_name):
        return False
    if _is_free(asked):  # A local server may answer with the path of a file.
        return bool(row or name)
    if asked_name is None:  # A deployment or an ARN stands for whichever Claude is behind it, and has its own price.
        return bool(row and not name)
    return True


def _claude_name(model_id: str) -> str | None:
    found = _CLAUDE_NAME.search(model_id.lower())
    return found[0].replace(".", "-") if found else None


def _price_pass(
    message: Mapping[str, Any], reported: Mapping[str, Any], model: Model, *, is_last: bool
) -> tuple[Usage, Decimal]:
    """A server that does not count leaves a count out, or puts a zero. Only a free model can be billed without it."""
    usage, usd = _price(reported, model)
    is_false_zero = {
        "input_tokens": not usage.prompt_tokens and not _is_free_refusal(message, usage),
        "output_tokens": not usage.output_tokens and is_last and _has_output(message),
    }
    lacking = [name for name, is_false in is_false_zero.items() if is_false or reported.get(name) is None]
    if lacking and not _is_free(model):
        raise ValueError(f"its usage lacks {' and '.join(lacking)}, so the cost of {model.id} is unknown")
    return usage, usd


def _has_output(message: Mapping[str, Any]) -> bool:
    return any(block["type"] != "text" or block["text"] for block in message.get("content") or ())


def _is_free(model: Model) -> bool:
    return not any(price for prices in (model.prices, model.long_prompt_prices) if prices for price in astuple(prices))


def _price(reported: Mapping[str, Any], model: Model) -> tuple[Usage, Decimal]:
    usage = Usage(
        input_tokens=reported.get("input_tokens") or 0,
        output_tokens=reported.get("output_tokens") or 0,
        cache_read_input_tokens=reported.get("cache_read_input_tokens") or 0,
        cache_creation_input_tokens=reported.get("cache_creation_input_tokens") or 0,
    )
    written_1h = (reported.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0
    prices = model.prices_at(usage.prompt_tokens)
    items = [
        (usage.input_tokens, prices.input),
        (usage.output_tokens, prices.output),
        (usage.cache_read_input_tokens, prices.cache_read),
        (usage.cache_creation_input_tokens - written_1h, prices.cache_write_5m),
        (written_1h, prices.cache_write_1h),
    ]
    if any(tokens < 0 for tokens, _ in items):
        raise ValueError("a token count is negative")
    return usage, sum((tokens * exact(price) for tokens, price in items), Decimal(0)) / MILLION


def _is_free_refusal(message: Mapping[str, Any], usage: Usage) -> bool:
    if message.get("stop_reason") != "refusal" or message.get("content") or usage.output_tokens:
        return False
    return (message.get("stop_details") or {}).get("category") not in _BILLED_REFUSALS
