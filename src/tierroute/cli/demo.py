"""`tierroute demo`"""

import email
import email.policy
import sys
import textwrap
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from tierroute.benchmarks.cases.reader import read_cases
from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.wording import cost_change
from tierroute.benchmarks.compare.trials.variants import variant
from tierroute.benchmarks.pages.formatting import usd
from tierroute.cli.compare.command import with_progress
from tierroute.cli.compare.report import show_comparison
from tierroute.cli.init import EXAMPLE
from tierroute.cli.shared.backend import BackendFlags, base_url_option, simulate_option
from tierroute.cli.shared.loading import load
from tierroute.cli.shared.output_files import require_writable
from tierroute.cli.shared.report import show_result
from tierroute.cli.shared.terminal import json_option, say, say_json, say_simulated
from tierroute.router.atomic_write import replacing
from tierroute.schemas.errors import InputError
from tierroute.schemas.limits import Quota
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.results import Result
from tierroute.schemas.spec import exact
from tierroute.steps.values.conversion import to_data_with_gaps

_OPUS_ALONE = "loop@opus"


@click.command()
@click.option("--live", is_flag=True, help="Call the real API, which costs money.")
@click.option("--max-usd", type=float, default=5, show_default=True, help="The ceiling on the whole demo.")
@click.option(
    "--html",
    type=click.Path(path_type=Path),
    default="tierroute-demo.html",
    show_default=True,
    help="Where to write the report.",
)
@simulate_option
@base_url_option
@json_option
def demo(live: bool, max_usd: float, html: Path, simulate: bool, base_url: str | None, as_json: bool) -> None:
    """Route a few warranty emails, then compare a chain, the routed loop and Opus alone. Simulated unless --live."""
    backend = _backend(live, simulate, base_url)
    require_writable({"html": html}, [])
    desk, results = load(EXAMPLE / "loop.yaml", backend, quotas=[Quota("demo", usd=max_usd)]), {}
    for path in sorted((EXAMPLE / "emails").glob("*.eml")):
        results[path.name] = result = desk.run(path)
        if not as_json:
            _show_email(path, result, is_first=len(results) == 1)
    broken = all(map(_met_api_error, results.values()))  # A wrong key, say, would only fail again on every case.
    comparison = None if broken else _compare_designs(backend, _left_of(max_usd, results.values()))
    if comparison:
        with replacing(html) as file:
            file.write(comparison.html())
    if as_json:
        figures = comparison.model_dump(mode="json") if comparison else {"designs": []}
        simulated = any(result.simulated for result in results.values())
        say_json(figures | {"simulated": simulated, "emails": to_data_with_gaps(results)})
    elif comparison:
        _show_designs(comparison, html)
    sys.exit(1 if broken else 0)


def _backend(live: bool, simulate: bool, base_url: str | None) -> BackendFlags:
    if live and simulate:
        raise InputError("give --live or --simulate, not both")
    backend = BackendFlags(simulate or not (live or base_url), base_url)
    if not (live or backend.is_on_this_machine):
        raise InputError("the demo calls a server on another machine only with --live")
    return backend


def _met_api_error(result: Result[Any]) -> bool:
    return "error_api" in (result.subtype, *(error.subtype for error in result.recovered))


@exact_arithmetic
def _left_of(max_usd: float, results: Iterable[Result[Any]]) -> Decimal:
    return max(exact(max_usd) - sum(result.cost_usd for result in results), Decimal(0))


def _compare_designs(backend: BackendFlags, max_usd: Decimal) -> Comparison:
    designs = {name: load(EXAMPLE / f"{name}.yaml", backend) for name in ("chain", "loop")}
    designs[_OPUS_ALONE] = variant(designs["loop"], {"*.model": "opus"})
    comparison = with_progress(designs, read_cases(EXAMPLE / "cases.jsonl"), max_usd=max_usd, concurrency=4)
    if not (saving := _saving(comparison)):
        return comparison
    advice = comparison.recommendation.model_copy(update={"reason": f"{comparison.recommendation.reason}\n{saving}"})
    return comparison.model_copy(update={"recommendation": advice, "headline": f"{comparison.headline} {saving}"})


@exact_arithmetic
def _saving(comparison: Comparison) -> str | None:
    """Only if both were scored on every case, or else their costs would be those of different cases."""
    _, routed, opus = comparison.designs
    if routed.dropped or opus.dropped or not (routed.cost_per_case_usd and opus.cost_per_case_usd):
        return None
    change = cost_change(float(routed.cost_per_case_usd / opus.cost_per_case_usd))
    return (
        f"What routing saves{' (simulated)' if comparison.simulated else ''}: the routed loop costs "
        f"{usd(1000 * routed.cost_per_case_usd)} per 1,000 messages, against {usd(1000 * opus.cost_per_case_usd)} "
        f"on Opus alone ({change}). They got {routed.correct} and {opus.correct} of {opus.cases} right."
    )


def _show_designs(comparison: Comparison, html: Path) -> None:
    mark = " (simulated)" if comparison.simulated else ""
    say(f"A fixed chain, the routed loop and Opus alone, on {comparison.cases} model-labelled cases{mark}\n", bold=True)
    show_comparison(comparison)
    if comparison.simulated:
        say("\nThe same rules stand in for every model in each design, so only cost and calls can differ much.")
    if saving := _saving(comparison):  # Again, since the tables have pushed it off the screen.
        say("\n" + textwrap.fill(saving, 100), bold=True)
    say("\nMake it your own with: tierroute init")
    say(f"The report is at {html.absolute().as_uri()}")


def _show_email(path: Path, result: Result[Any], *, is_first: bool) -> None:
    if is_first and result.simulated:
        say_simulated()
    subject = email.message_from_bytes(path.read_bytes(), policy=email.policy.default)["Subject"]
    say(f"{path.name}: {subject}", bold=True)
    show_result(result)
    say()
