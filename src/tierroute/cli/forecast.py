"""`tierroute forecast`"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from tierroute.benchmarks.forecast import api
from tierroute.benchmarks.forecast.assumptions import (
    ITEMS,
    OTHER_STEPS,
    OUTPUT_TOKENS,
    TOOL_RESULT_TOKENS,
    TOOL_TURNS,
    Assumptions,
)
from tierroute.benchmarks.forecast.tokens import DEFAULT_ENCODING
from tierroute.cli.shared.loading import flow_argument, load
from tierroute.cli.shared.terminal import json_option, say, say_json, say_table
from tierroute.schemas.errors import InputError
from tierroute.schemas.models import AS_OF
from tierroute.schemas.money import exact_arithmetic

_BY_STEP = re.compile(r"(?:(?P<step>[^=]+)=)?(?P<number>\d{1,12})")
_SHARE = re.compile(r"(?P<step>[^:=]+):(?P<to>[^:=]+)=(?P<number>\d*\.?\d+)(?P<percent>%?)")


def _read_by_step(_: click.Context, option: click.Parameter, values: Sequence[str]) -> dict[str, int]:
    found = (_match(_BY_STEP, value, option, "a whole number, as in 300 or triage=300") for value in values)
    return {match["step"] or OTHER_STEPS: int(match["number"]) for match in found}


def _read_shares(_: click.Context, option: click.Parameter, values: Sequence[str]) -> dict[str, dict[str, float]]:
    shares: dict[str, dict[str, float]] = {}
    for value in values:
        match = _match(_SHARE, value, option, "two steps and a share, as in triage:review=0.05 or triage:review=5%")
        shares.setdefault(match["step"], {})[match["to"]] = float(match["number"]) / (100 if match["percent"] else 1)
    return shares


def _match(form: re.Pattern[str], value: str, option: click.Parameter, wanted: str) -> re.Match[str]:
    if match := form.fullmatch(value.replace(" ", "")):
        return match
    raise InputError(f"{option.opts[0]} needs {wanted}, not {value!r}")


def _by_step_option(
    flag: str, meaning: str, default: int | str
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    text = f"{meaning}  [default: {default}]"
    return click.option(flag, metavar="[STEP=]N", multiple=True, callback=_read_by_step, help=text)


@click.command()
@flow_argument
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--text-column", "column", metavar="NAME", help="The table's column of messages.  [default: text]")
@_by_step_option("--output-tokens", "The length of each reply, thinking included.", OUTPUT_TOKENS)
@_by_step_option("--tool-turns", "The tool calls in each visit to a loop.", TOOL_TURNS)
@_by_step_option("--tool-result-tokens", "The length of each tool result.", TOOL_RESULT_TOKENS)
@_by_step_option("--items", "The length of the list that an `each` step works through.", ITEMS)
@_by_step_option(
    "--upgraded-turns", "The turns of a visit that an upgrade discards.", "a write and the answer, if listed"
)
@click.option(
    "--share",
    "shares",
    metavar="STEP:NEXT=FRACTION",
    multiple=True,
    callback=_read_shares,
    help="How many of a step's runs take this edge.  [default: equal shares]",
)
@click.option("--cache-hit-rate", default=1.0, show_default=True, help="How often a cached prompt is still there.")
@click.option("--encoding", metavar="NAME", default=DEFAULT_ENCODING, show_default=True, help="tiktoken's encoding.")
@json_option
def forecast(flow: Path, file: Path, as_json: bool, **options: Any) -> None:
    """Estimate what the workflow FLOW would cost over the messages in FILE. It calls no model.

    FILE is a table (CSV, TSV, xlsx or JSON Lines), a folder of .eml and .txt files, or one message's file.
    What only a run can tell is assumed; the flags that set it may be repeated.
    """
    result = api.forecast(load(flow, None), file, **options)
    if as_json:
        say_json(result.model_dump(mode="json"))
        return
    messages = f"{result.messages:,} message{'s' * (result.messages != 1)}"
    say(f"About {_total(result)} for {messages}.", bold=True)
    say(f"This is an estimate at the prices of {AS_OF}, and no ceiling.\n")
    _show_costs(result)
    say("\nIt assumes what only a run can tell:")
    for flag, assumed in _assumed(result.assumptions):
        say(f"  {flag:<21} {assumed}")
    for index, warning in enumerate(result.warnings):
        say("\n" * (index == 0) + f"Warning: {warning}", fg="yellow")


@exact_arithmetic
def _total(result: api.Forecast) -> str:
    return f"${result.cost_usd:,.{2 if result.cost_usd >= 1 else 4}f}"


def _show_costs(result: api.Forecast) -> None:
    header = ["step", "model", "visits", "prompt median", "p95", "per message", "total"]
    say_table(header, [*map(_step_row, result.steps), ["total", "", "", "", "", *_money(result)]], align="<<>>>>>")
    say()
    paths = {"cheapest": result.cheapest_path, "dearest": result.dearest_path}
    rows = [[label, *_money(path), " -> ".join(path.steps)] for label, path in paths.items()]
    say_table(["path", "per message", "if all took it", "steps"], rows, align="<>><")


def _step_row(step: api.StepForecast) -> list[str]:
    sizes = [f"{step.prompt_tokens_median:,}", f"{step.prompt_tokens_p95:,}"]
    return [step.step, step.model, f"{step.visits_per_message:.2f}", *sizes, *_money(step)]


@exact_arithmetic
def _money(item: api.Forecast | api.StepForecast | api.PathForecast) -> list[str]:
    return [f"${item.cost_per_message_usd:.6f}", f"${item.cost_usd:,.4f}"]


def _assumed(assumed: Assumptions) -> Iterator[tuple[str, str]]:
    numbers = {
        "--output-tokens": assumed.output_tokens,
        "--tool-turns": assumed.tool_turns,
        "--tool-result-tokens": assumed.tool_result_tokens,
        "--items": assumed.items,
        "--upgraded-turns": assumed.upgraded_turns,
    }
    yield from ((flag, _numbers(by_step)) for flag, by_step in numbers.items() if by_step)
    for step, shares in assumed.shares.items():
        ways = [f"{share:.1%} to {to}" for to, share in shares.items()]
        ending = round(1 - sum(shares.values()), 6)
        yield "--share", f"from {step}: " + ", ".join([*ways, f"{ending:.1%} end"] if ending > 0 else ways)
    yield "--cache-hit-rate", f"{assumed.cache_hit_rate:g}"


def _numbers(by_step: Mapping[str, int]) -> str:
    if len(distinct := set(by_step.values())) == 1:
        return str(*distinct)
    return ", ".join(f"{step}={number}" for step, number in by_step.items())
