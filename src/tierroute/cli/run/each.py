"""`tierroute run --each`: routes every row of a table as one batch, which the same command resumes."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from tierroute.cli.run.each_input import Table
from tierroute.cli.run.each_output import require_usable, writing
from tierroute.cli.shared.batch_api import WAITING, BatchFlags, LeftWaiting, report_cancelled, report_waiting
from tierroute.cli.shared.report import INTERRUPTED, exit_code_of
from tierroute.cli.shared.terminal import prints_aside, say, say_json, say_simulated, say_table
from tierroute.router.bulk import Item, RunIds, batch_digest
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.router import Router
from tierroute.router.run.requests import valid_name
from tierroute.router.store.access import each_run
from tierroute.schemas.errors import InputError
from tierroute.schemas.limits import Budget
from tierroute.schemas.money import MONEY
from tierroute.schemas.results import Failure, Result, waits_for_batch
from tierroute.schemas.runs import RunQuery
from tierroute.steps.outcomes import can_go_on


@dataclass(frozen=True, kw_only=True)
class Job:
    """`answered_by` keeps simulated batches apart from live ones. `store` is as it may be shown."""

    flow: Path
    file: Path
    out: Path
    store: str
    answered_by: str
    tenant: str | None
    tags: dict[str, str]
    column: str
    id_column: str | None
    concurrency: int
    max_usd: float | None
    batch_id: str | None
    accept_changes: bool
    batch_api: BatchFlags | None = None

    @property
    def name(self) -> str:
        """Made from where the files are, not from what they hold, so that saving them again changes nothing."""
        if self.batch_id is not None:
            return valid_name(self.batch_id, "--batch-id")
        return "batch_" + batch_digest(str(self.flow.resolve()), str(self.file.resolve()))[:16]

    @property
    def stored_name(self) -> str:
        return batch_digest(self.answered_by, self.name)


@dataclass
class _Totals:
    """What the rows have come to so far."""

    simulated: bool
    subtypes: Counter[str] = field(default_factory=Counter)
    retryable: int = 0
    in_batches: int = 0
    cost_usd: Decimal = Decimal(0)

    def add(self, result: Result[Any]) -> None:
        self.subtypes[result.subtype] += 1
        self.retryable += isinstance(result, Failure) and can_go_on(result)
        self.in_batches += result.subtype == "paused" and waits_for_batch(result.pending)
        self.cost_usd = MONEY.add(self.cost_usd, result.cost_usd)
        self.simulated |= result.simulated


def run_each(router: Router[Any], job: Job, *, simulate: bool, as_json: bool) -> int:
    """Gives the exit code."""
    if job.batch_api and job.batch_api.cancel:
        return _cancel(router, job, job.batch_api, as_json)
    require_usable(job.out, inputs={"--each": job.file, "FLOW": job.flow, "--store": Path(job.store)})
    with closing(Table(job.file, job.column, job.id_column)) as table:
        _announce(router, job, table)
        try:
            totals = _route(router, job, table, simulate)
        except LeftWaiting as left:
            report_waiting(left.progress, as_json, batch_id=job.name, simulated=simulate)
            return WAITING
        except KeyboardInterrupt:
            if job.batch_api:
                say("What was sent goes on with the API, and is billed. To stop it, add --cancel.", err=True)
            say(f"Stopped, and {job.out} is as it was. The same command goes on from here.", err=True)
            say("A write that was under way is in doubt; `tierroute runs --subtype paused` lists those.", err=True)
            return INTERRUPTED
    _report(job, totals, as_json)
    return exit_code_of(*totals.subtypes)


def _cancel(router: Router[Any], job: Job, flags: BatchFlags, as_json: bool) -> int:
    say(f"Cancelling batch {job.name}. The API takes a while, and bills what it has finished.", err=True)
    left = router.cancel_batch(job.stored_name, tenant=job.tenant, poll_seconds=flags.cancel_poll_seconds)
    report_cancelled(left, as_json, batch_id=job.name)
    return 0


def _announce(router: Router[Any], job: Job, table: Table) -> None:
    """Says whether this is a new batch or an old one, and what has changed since."""
    setup, ids = router.setup, RunIds(job.stored_name, job.tenant)
    known, first = 0, None
    for run_id in _stored_runs(router, ids, table):
        known, first = known + 1, first or run_id
    if known < table.count_with_text() and not job.accept_changes:
        _require_no_lost_rows(router, job, ids, known)
    stored = f"{known:,} already begun" if known else "none begun before"
    say(f"Batch {job.name}: {len(table):,} rows, {stored}. Its runs are kept in {job.store}", err=True)
    if first and Archive(setup.store).state(first).header.workflow_digest != setup.workflow.digest:
        remedy = "A new --batch-id routes every row again, and makes its writes again."
        say(f"The workflow has changed since this batch began. Finished rows keep their results. {remedy}", err=True)


def _stored_runs(router: Router[Any], ids: RunIds, table: Table) -> Iterator[str]:
    return filter(router.setup.store.info, (ids.of(row.key) for row in table))


def _require_no_lost_rows(router: Router[Any], job: Job, ids: RunIds, known: int) -> None:
    """If one row is gone and another is new, they may be the same row, whose writes would then be made twice."""
    setup = router.setup
    if not any(tool.writes for tool in setup.workflow.tools):
        return
    runs = each_run(setup.store, RunQuery(tenant=job.tenant))
    if (lost := sum(info.run_id.startswith(ids.prefix) for info in runs) - known) > 0:
        raise InputError(
            f"{job.file} has new rows, and has lost {lost:,} that this batch has begun. If a row's text or id was "
            "edited, its writes would be made again. Restore it, or route the new rows with --accept-changes"
        )


def _route(router: Router[Any], job: Job, table: Table, simulate: bool) -> _Totals:
    totals = _Totals(simulate)
    results = router.map(
        (Item(row.text, id=row.key) for row in table),
        concurrency=job.concurrency,
        budget=None if job.max_usd is None else Budget(usd=job.max_usd),
        batch_id=job.stored_name,
        tenant=job.tenant,
        **(job.batch_api.options("rows") if job.batch_api else {}),
        tags=job.tags,
    )
    bar = click.progressbar(
        table,
        length=len(table),
        file=sys.stderr,
        hidden=bool(job.batch_api) or not sys.stderr.isatty(),
        show_pos=True,
        item_show_func=lambda _: f"${totals.cost_usd:.2f}" + (" simulated" if totals.simulated else ""),
    )
    with prints_aside(), writing(job.out) as write, closing(results), bar:
        for row, result in zip(bar, results, strict=True):
            totals.add(result)
            write(row, result, simulate)
    return totals


def _report(job: Job, totals: _Totals, as_json: bool) -> None:
    rows, subtypes = totals.subtypes.total(), dict(totals.subtypes.most_common())
    if as_json:
        counts = {"rows": rows, "subtypes": subtypes, "retryable": totals.retryable, "cost_usd": float(totals.cost_usd)}
        places = {"out": str(job.out), "store": job.store}
        say_json({"batch_id": job.name, **counts, **places, "simulated": totals.simulated})
        return
    if totals.simulated:
        say_simulated()
    say_table(["result", "rows"], ([name, f"{count:,}"] for name, count in subtypes.items()), align="<>")
    say(f"\nWrote {rows:,} rows to {job.out}. They have cost ${totals.cost_usd:.6f}, earlier passes included.")
    if totals.in_batches:
        say(f"{totals.in_batches:,} rows wait for a message batch. With --batch-api, the same command collects them.")
    if subtypes.get("paused", 0) > totals.in_batches:
        say("`tierroute runs --subtype paused` lists the rows that wait for a person.")
    if totals.retryable:
        cap = ", given a higher --max-usd or quota" if "error_quota" in subtypes else ""
        say(f"The same command tries {totals.retryable:,} of them again{cap}.")
