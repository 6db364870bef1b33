"""`tierroute runs`, and those of its commands that read or remove runs. None of these needs a workflow."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import click

from tierroute.cli.runs.as_cases import CaseFlags, as_cases_options, export_cases
from tierroute.cli.runs.costs import cost
from tierroute.cli.runs.listing import list_runs
from tierroute.cli.runs.resuming import approve, deny, fork, reply, resolve, resume
from tierroute.cli.runs.timeline import show_timeline, timeline
from tierroute.cli.shared.backend import BackendFlags, base_url_option, is_simulated
from tierroute.cli.shared.report import show_ending, show_receipt
from tierroute.cli.shared.run_filters import age_of, chosen_runs, filter_options, name_option
from tierroute.cli.shared.stored import existing_store, note_needed_flags, store_or_empty, stored_options
from tierroute.cli.shared.terminal import (
    one_line,
    say,
    say_chunks,
    say_field,
    say_json,
    say_simulated,
)
from tierroute.router.backend.sdk import SdkBackend, default_client
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.lifecycle.hosted_sessions import HostedSessions
from tierroute.router.run.results import RunView, receipt_of
from tierroute.schemas.errors import InputError, UnknownRunError
from tierroute.schemas.runs import RunInfo, RunSubtype
from tierroute.steps.values.conversion import to_data_with_gaps


class _ListsByDefault(click.Group):
    """A group that runs `list` when it is given no command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and (not args[0].startswith("-") or args[0] in ctx.help_option_names):
            return super().parse_args(ctx, args)
        # Flags may come before the command, as in `runs --store FILE show ID`.
        lenient: dict[str, Any] = {"resilient_parsing": True, "allow_interspersed_args": False}
        rest = self.commands["list"].make_context("list", [*args], ctx, ignore_unknown_options=True, **lenient).args
        if (name := next((word for word in rest if word in self.commands), None)) is None:
            return super().parse_args(ctx, ["list", *args])
        at = rest.index(name) - len(rest)
        return super().parse_args(ctx, [name, *args[:at], *args[at:][1:]])


@click.group(cls=_ListsByDefault, commands=[list_runs, approve, deny, reply, resolve, resume, fork, cost])
def runs() -> None:
    """See, answer, resume and remove stored runs. With no command, list them.

    A command that goes on with a run exits as `tierroute run` does.
    """


@runs.command()
@click.argument("run_id")
@click.option("--full", is_flag=True, help="Do not cut long texts short.")
@stored_options
def show(run_id: str, full: bool, store: Path, tenant: str | None, as_json: bool) -> None:
    """Show a run's timeline: each stop reason, edge, tool result, fact, denial, review, decision and cost."""
    archive = Archive(existing_store(store), tenant)
    state, info = archive.state(run_id), archive.info(run_id)
    events, result = list(timeline(state)), RunView(None, state).result() if state.stopped else None
    if as_json:
        told = {
            "simulated": is_simulated(state),
            "timeline": to_data_with_gaps(events),
            "result": to_data_with_gaps(result),
        }
        say_json(info.model_dump(mode="json") | told)
        return
    if is_simulated(state):
        say_simulated()
    tags, flow = ", ".join(f"{key}={value}" for key, value in info.tags.items()), state.header.launch.get("flow")
    whose = {label: getattr(info, label) for label in ("name", "version", "tenant", "thread")}
    heading = {"run": run_id, **whose, "tags": tags, "flow": flow, "subtype": info.subtype}
    for label, value in heading.items():
        if value:
            say_field(label, value, wrap=False)
    say()
    show_timeline(events, full=full)
    if result:
        say()
        note_needed_flags(state.header)
        show_ending(result)
    show_receipt(receipt_of(state))


@runs.command()
@click.argument("run_id", required=False)
@click.option("--subtype", type=click.Choice(get_args(RunSubtype)), metavar="NAME", help="Only these, such as success.")
@filter_options
@click.option("--limit", type=click.IntRange(1, 10**9), metavar="N", help="Only the latest N runs.")
@as_cases_options
@stored_options
def export(run_id: str | None, store: Path, tenant: str | None, as_json: bool, **filters: Any) -> None:
    """Print all that is stored of a run, as JSON. With no RUN_ID, of every run that fits, as one line each.

    With --as-cases, each run that has an answer becomes a labelled case.
    """
    as_cases = CaseFlags.taken_from(filters, store)
    if run_id is not None and any(filters.values()):
        raise InputError("give a RUN_ID, or flags that choose among the runs, not both")
    archive = Archive(opened := existing_store(store), tenant)
    if as_cases and run_id is not None:
        export_cases(archive, lambda: [archive.info(run_id)], as_cases, as_json=as_json)
    elif as_cases:
        export_cases(archive, lambda: chosen_runs(opened, tenant=tenant, **filters), as_cases, as_json=as_json)
    elif run_id is not None:
        say_json(archive.export(run_id))
    else:
        say_chunks(_export_lines(archive, chosen_runs(opened, tenant=tenant, **filters)))


def _export_lines(archive: Archive, infos: Iterator[RunInfo]) -> Iterator[str]:
    for info in infos:
        with suppress(UnknownRunError):  # It was deleted since it was listed.
            yield json.dumps(archive.export(info.run_id)) + "\n"


@runs.command()
@click.argument("run_id")
@base_url_option
@stored_options
def delete(run_id: str, base_url: str | None, store: Path, tenant: str | None, as_json: bool) -> None:
    """Forget a run for good, with its hosted sessions, though not what quotas have counted of it."""
    Archive(existing_store(store), tenant).delete(run_id, _sessions_at(base_url))
    if as_json:
        say_json({"deleted": 1})
    else:
        say(f"Deleted {one_line(run_id)}.")


@runs.command()
@click.option("--older-than", metavar="AGE", required=True, help="Such as 90d. The units are s, m, h, d and w.")
@name_option
@base_url_option
@stored_options
def prune(
    older_than: str, name: str | None, base_url: str | None, store: Path, tenant: str | None, as_json: bool
) -> None:
    """Delete the runs that ended longer ago than AGE. Paused and interrupted runs stay."""
    if (age := age_of(older_than)) is None:
        units = "a whole number and one of s, m, h, d or w"
        raise InputError(f"--older-than needs {units}, as in 90d, not {older_than!r}")
    deleted = Archive(store_or_empty(store), tenant, name).prune(age, _sessions_at(base_url))
    if as_json:
        say_json({"deleted": deleted})
    else:
        say(f"Deleted {deleted:,} run{'s' * (deleted != 1)}.")


def _sessions_at(base_url: str | None) -> HostedSessions:
    """With no URL, no key is needed until a run turns out to have had a session."""
    url = BackendFlags(simulate=False, base_url=base_url).base_url
    return HostedSessions(SdkBackend(default_client(base_url=url)) if url else None)
