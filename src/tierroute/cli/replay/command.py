"""`tierroute replay`"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from tierroute.benchmarks.compare.judge.options import Judge
from tierroute.benchmarks.replay import api
from tierroute.benchmarks.replay.judging import RUBRIC
from tierroute.benchmarks.replay.sites import Traffic
from tierroute.cli.replay.report import show_report
from tierroute.cli.shared.backend import BackendFlags, base_url_option
from tierroute.cli.shared.flag_values import text_or_file
from tierroute.cli.shared.output_files import require_apart
from tierroute.cli.shared.python_names import from_python
from tierroute.cli.shared.report import INTERRUPTED
from tierroute.cli.shared.run_filters import chosen_runs, router_filter_options
from tierroute.cli.shared.stored import existing_store, stored_options
from tierroute.cli.shared.terminal import prints_aside, say_aside, say_json
from tierroute.router.backend.sdk import default_client
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.threads import wait_for
from tierroute.schemas.errors import InputError
from tierroute.schemas.models import TIERS, Model, ModelTable
from tierroute.schemas.spec import suggest
from tierroute.steps.values.json_data import is_finite

_FILTERS = ("tenant", "name", "version", "tags", "thread", "since", "until")


@click.command()
@click.option("--max-usd", type=click.FloatRange(0), help="The cap on all replays and judgements. It is required.")
@click.option("--model", "models", multiple=True, metavar="NAME", help="A model to try. By default, each cheaper tier.")
@click.option("--sample", type=click.IntRange(1), default=200, show_default=True, help="Calls from each call site.")
@click.option("--seed", type=int, default=0, help="Draw another sample.")
@click.option(
    "--margin",
    type=click.FloatRange(0, 0.25),
    default=0.05,
    show_default=True,
    help="Agreement that may be lost.",
)
@click.option(
    "--judge",
    is_flag=False,
    flag_value=RUBRIC,
    metavar="[RUBRIC|@FILE]",
    help="Have a model score free text. With no rubric, it asks if a reply could stand in for the recorded one.",
)
@click.option("--judge-model", metavar="MODEL", help="The judge's model. By default, opus.")
@click.option("--ignore-field", "ignored", multiple=True, metavar="NAME", help="A field or argument that may differ.")
@click.option("--group-tag", metavar="KEY", help="Calls with one value of this tag are one conversation.")
@click.option("--concurrency", type=click.IntRange(1), default=8, show_default=True, help="Calls at once.")
@click.option("--record", type=click.Path(path_type=Path), help="Keep every reply here, and pay for none twice.")
@click.option("--client", metavar="FILE.py:NAME", help="The SDK client to send with, such as a cloud's.")
@click.option("--include-simulated", is_flag=True, help="Take calls that the simulator answered too.")
@click.option("--simulate", is_flag=True, help="No key, no cost: the simplest valid value answers.")
@base_url_option
@router_filter_options
@stored_options
def replay(store: Path | str, as_json: bool, **flags: Any) -> None:
    """Send the calls that wrap recorded to cheaper models, and say which call sites could move down.

    A call site is the calls of one name. No tool is run. --model and --ignore-field may be repeated.
    """
    table = ModelTable()
    _require_usable(flags, store)
    models = _models(flags["models"] or TIERS, table)
    traffic = _traffic(store, table, flags)
    options = api.Options(
        client=_client(flags),
        table=table,
        models=models,
        judge=_judge(flags),
        ignored_fields=flags["ignored"],
        **{name: flags[name] for name in ("margin", "max_usd", "concurrency", "record")},
    )
    if flags["simulate"] and options.judge:
        say_aside("A simulated judge passes every answer.")
    try:
        report = _with_progress(traffic, options)
    except KeyboardInterrupt:
        say_aside("Interrupted." + (" The same command goes on from here." if flags["record"] else ""))
        sys.exit(INTERRUPTED)
    report = report.model_copy(update={"simulated": report.simulated or flags["simulate"]})
    if as_json:
        say_json(report.model_dump(mode="json"))
    else:
        show_report(report)


def _require_usable(flags: dict[str, Any], store: Path | str) -> None:
    backend = BackendFlags(flags["simulate"], flags["base_url"])
    if flags["client"] and (backend.simulate or backend.base_url):
        raise InputError("give --client without --simulate and --base-url")
    if flags["max_usd"] is None and not backend.simulate:
        raise InputError("replays cost money; give a cap, as with --max-usd 5, or try it with --simulate")
    if not is_finite([flags["max_usd"], flags["margin"]]):
        raise InputError("--max-usd and --margin need finite numbers")
    if flags["judge_model"] and flags["judge"] is None:
        raise InputError("--judge-model goes with --judge")
    if flags["record"] and isinstance(store, Path):
        require_apart("--record", flags["record"], [("the store", store)])


def _models(names: Sequence[str], table: ModelTable) -> list[Model]:
    models = {}
    for name in names:
        if (row := table.find(name)) is None:
            raise InputError(f"--model: there is no model {name!r}; {suggest(name, table.names)}")
        models[row.id] = row
    return [*models.values()]


def _traffic(store: Path | str, table: ModelTable, flags: dict[str, Any]) -> Traffic:
    opened = existing_store(store)
    drawn = {name: flags[name] for name in ("sample", "seed", "group_tag")}
    traffic = Traffic(Archive(opened, flags["tenant"]), table, **drawn)
    infos = chosen_runs(opened, kind="call", **{name: flags[name] for name in _FILTERS})
    traffic.read(infos, takes_simulated=flags["simulate"] or flags["include_simulated"])
    if not traffic.sites:
        why = "".join(f" Left out {count:,}: {reason}." for reason, count in traffic.left_out.items())
        raise InputError(f"there is no call to replay.{why or ' Calls are kept by wrap(store=..., record=True).'}")
    if flags["group_tag"] and not traffic.has_group_tag:
        raise InputError(f"--group-tag: no call has the tag {flags['group_tag']!r}")
    return traffic


def _client(flags: dict[str, Any]) -> Any:
    if flags["simulate"]:
        from tierroute.testing.workflow_file import stand_in_client

        return stand_in_client(None)
    if flags["client"]:
        with prints_aside():
            return from_python(flags["client"])
    return default_client(base_url=flags["base_url"]) if flags["base_url"] else None


def _judge(flags: dict[str, Any]) -> Judge | None:
    if flags["judge"] is None:
        return None
    return Judge(text_or_file(flags["judge"]), model=flags["judge_model"] or Judge.model)


def _with_progress(traffic: Traffic, options: api.Options) -> api.ReplayReport:
    calls = sum(len(site.sample.run_ids) for site in traffic.sites)
    bar: Any = click.progressbar(length=calls, file=sys.stderr, hidden=not sys.stderr.isatty(), show_pos=True)
    with bar:
        return wait_for(api.replay(traffic, options, lambda: bar.update(1)))
