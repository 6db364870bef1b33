"""The `tierroute runs` commands that execute: they answer, resume or fork a stored run."""

import getpass
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from tierroute.cli.shared.backend import BackendFlags, backend_for, base_url_option, simulate_option
from tierroute.cli.shared.loading import file_of_flow, load
from tierroute.cli.shared.report import INTERRUPTED, exit_code_of, report
from tierroute.cli.shared.stored import F, existing_store, note_needed_flags, stored_options
from tierroute.cli.shared.terminal import prints_aside, say_aside
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.lifecycle.ownership import require_own
from tierroute.router.readers.files import read_stream
from tierroute.router.readers.messages import blocks_of_file
from tierroute.router.router import Router
from tierroute.router.runtimes.managed.open_sessions import open_sessions
from tierroute.schemas.errors import InputError, TierrouteError
from tierroute.schemas.journal import RunStarted
from tierroute.schemas.limits import Budget
from tierroute.schemas.messages import Answer, Message
from tierroute.schemas.results import Result
from tierroute.steps.outcomes import can_go_on
from tierroute.steps.state.run_state import RunState

_ANSWERED_BY = {"approval": "approve or deny", "question": "reply", "in_doubt": "resolve"}


class _StoredRun:
    """A run, with the workflow and the backend that it was started with."""

    def __init__(
        self,
        run_id: str | None,
        *,
        store: Path,
        tenant: str | None,
        as_json: bool,
        flow: Path | None,
        simulate: bool,
        base_url: str | None,
        switch_model: bool = False,
    ) -> None:
        self.switch_model = switch_model
        asked, self._store = BackendFlags(simulate, base_url), existing_store(store)
        self._archive, self._as_json = Archive(self._store, tenant), as_json
        self.run_id = self._archive.latest().run_id if run_id is None else run_id
        self._state = self._archive.state(self.run_id)
        self._flow, self._backend = flow or _flow_of(self._state.header), backend_for(self._state, asked)
        note_needed_flags(self._state.header, flow, base_url=bool(base_url))

    def answer(self, kind: str, answers: Sequence[Answer], by: str | None) -> None:
        for answer in answers:
            if (item := self._state.asked.get(answer.id)) and item.kind != kind:
                raise InputError(f"{item.id} is of the kind {item.kind}; answer it with {_ANSWERED_BY[item.kind]}")
        by = _os_user() if by is None else by
        self.execute(lambda router: self._answered(router, answers, by))

    def execute(self, verb: Callable[[Router[Any]], Result[Any]], *, is_fork: bool = False) -> None:
        if self._backend.simulate and not is_fork:
            _require_no_open_session(self._state)
        router = load(self._flow, self._backend, store=self._store)
        try:
            with prints_aside():
                result = verb(router)
        except KeyboardInterrupt:
            say_aside("Interrupted. `tierroute runs` lists the run, and `resume` takes it up.")
            if not is_fork:
                with suppress(TierrouteError):  # Money was spent, and a write may be in doubt.
                    self._report(router.get(self.run_id))
            sys.exit(INTERRUPTED)
        self._report(result)
        sys.exit(exit_code_of(result.subtype))

    def _answered(self, router: Router[Any], answers: Sequence[Answer], by: str | None) -> Result[Any]:
        """An answer that came too late changes nothing, and whoever gave it must not think that it did."""
        result = router.resume(self.run_id, answers=answers, by=by, switch_model=self.switch_model)
        ids = {answer.id for answer in answers}
        for first in (each for each in result.answers if each.id in ids):
            if first.outcome == "expired":
                say_aside(f"{first.id} had expired into a denial, which stands.")
            elif first.outcome == "withdrawn":
                say_aside(f"{first.id} was withdrawn when its chat moved on, so your answer was not used.")
            elif first.id in self._state.answers or first.by != by:
                say_aside(f"{first.id} was already answered by {first.by or 'someone'}, and that answer stands.")
        return result

    def _report(self, result: Result[Any]) -> None:
        report(result, simulate=self._backend.simulate, as_json=self._as_json, names_run=True)


def _require_no_open_session(state: RunState) -> None:
    """Before an answer is stored, which could then never be acted on."""
    for agent, _ in open_sessions(state):
        if all(map(_may_go_on, (state, agent))):
            raise InputError(
                f"run {state.header.run_id!r} cannot go on: the simulated session of {agent.step_label} ended with the"
                " command that started it. To rehearse a resume, keep a Simulator().serve() running, and give each"
                " command its --base-url"
            )


def _may_go_on(state: RunState) -> bool:
    return state.stopped is None or bool(state.stopped.pending) or can_go_on(state.stopped.error, by="new_budget")


def _flow_of(header: RunStarted) -> Path:
    if header.source == "call":
        require_own(header, None, InputError)
    if not header.launch:
        remedy = "name its workflow file with --flow, or its router, as in --flow app.py:router"
        raise InputError(f"run {header.run_id!r} was started from Python; {remedy}")
    if (file := file_of_flow(flow := Path(header.launch["flow"]))) and not file.is_file():
        raise InputError(f"run {header.run_id!r} was started with {flow}, which is gone; name its workflow with --flow")
    return flow


def _os_user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return None


def _run_options(command: F) -> F:
    text = "The workflow file, or app.py:router.  [default: the one that the run was started with]"
    flow_option = click.option("--flow", type=click.Path(path_type=Path), help=text)
    return stored_options(flow_option(simulate_option(base_url_option(command))))


_switch_option = click.option(
    "--switch-model", is_flag=True, help="If a step that the run is in has another model now, go on with that one."
)


def _answer_options(command: F) -> F:
    by_option = click.option("--by", metavar="NAME", help="Who decided, for the journal.  [default: your user name]")
    return by_option(_switch_option(_run_options(command)))


def _budget_options(command: F) -> F:
    above_zero = click.FloatRange(min=0, min_open=True)
    units = {"seconds": above_zero, "turns": click.IntRange(0), "tokens": click.IntRange(0), "usd": click.FloatRange(0)}
    for unit, kind in units.items():
        text = f"The run's new ceiling on {unit}, with what it has used."
        command = click.option(f"--max-{unit}", type=kind, metavar="N", help=text)(command)
    return command


def _take_budget(options: dict[str, Any]) -> Budget | None:
    limits = {unit: options.pop(f"max_{unit}") for unit in ("usd", "tokens", "turns", "seconds")}
    return Budget(**limits) if any(limit is not None for limit in limits.values()) else None


@click.command()
@click.argument("run_id")
@click.argument("pending_ids", metavar="PENDING_ID...", nargs=-1, required=True)
@click.option("--arguments", metavar="JSON", help="""Change these arguments of the call, as in '{"amount": 50}'.""")
@_answer_options
def approve(run_id: str, pending_ids: Sequence[str], arguments: str | None, by: str | None, **options: Any) -> None:
    """Approve pending calls, and go on with the run."""
    if arguments is not None and len(pending_ids) > 1:
        raise InputError("--arguments changes one call, so give one PENDING_ID")
    edits = None if arguments is None else _json_object(arguments)
    answers = [Answer(pending_id, approve=True, arguments=edits) for pending_id in pending_ids]
    _StoredRun(run_id, **options).answer("approval", answers, by)


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(data := json.loads(text), dict):
            return data
    raise InputError(f"""--arguments needs a JSON object such as '{{"amount": 50}}', not {text!r:.60}""")


@click.command()
@click.argument("run_id")
@click.argument("pending_ids", metavar="PENDING_ID...", nargs=-1, required=True)
@click.option("--reason", metavar="TEXT", help="Why not. The model is told.")
@_answer_options
def deny(run_id: str, pending_ids: Sequence[str], reason: str | None, by: str | None, **options: Any) -> None:
    """Refuse pending calls, and go on with the run."""
    answers = [Answer(pending_id, approve=False, reason=reason) for pending_id in pending_ids]
    _StoredRun(run_id, **options).answer("approval", answers, by)


@click.command()
@click.argument("run_id")
@click.argument("pending_id")
@click.argument("text", required=False)
@click.option("--file", type=click.Path(path_type=Path), help="The reply as an email, text, image or PDF file.")
@_answer_options
def reply(run_id: str, pending_id: str, text: str | None, file: Path | None, by: str | None, **options: Any) -> None:
    """Answer a pending question with TEXT, a file or stdin, and go on with the run."""
    _StoredRun(run_id, **options).answer("question", [Answer(pending_id, reply=_reply_of(text, file))], by)


def _reply_of(text: str | None, file: Path | None) -> Message:
    if text is not None and file is not None:
        raise InputError("give TEXT or --file, not both")
    if file is not None:
        return file
    if text is not None and text != "-":
        return text
    if text is None and sys.stdin.isatty():
        raise InputError("give a reply: TEXT, --file, or something on stdin")
    return blocks_of_file(read_stream(sys.stdin.buffer, "stdin"), "stdin")


@click.command()
@click.argument("run_id")
@click.argument("pending_id")
@click.option("--happened", is_flag=True, help="The write took effect, and is not made again.")
@click.option("--not-happened", is_flag=True, help="The write took no effect, and is made now.")
@click.option("--result", metavar="JSON", help="What the tool would have returned, as JSON or else as text.")
@_answer_options
def resolve(
    run_id: str, pending_id: str, happened: bool, not_happened: bool, result: Any, by: str | None, **options: Any
) -> None:
    """Say whether a write in doubt happened, and go on with the run."""
    if happened == not_happened:
        raise InputError("give either --happened or --not-happened")
    if result is not None:
        if not_happened:
            raise InputError("--result goes only with --happened")
        with suppress(ValueError, RecursionError):
            result = json.loads(result)
    _StoredRun(run_id, **options).answer("in_doubt", [Answer(pending_id, happened=happened, result=result)], by)


@click.command()
@click.argument("run_id", required=False)
@_budget_options
@_switch_option
@_run_options
def resume(run_id: str | None, **options: Any) -> None:
    """Go on with a run that was interrupted, hit a limit or is retryable. With no RUN_ID, the latest of --tenant."""
    if run_id is None and options["tenant"] is None:
        raise InputError("give a RUN_ID, or a --tenant whose latest run is to go on")
    budget = _take_budget(options)
    run = _StoredRun(run_id, **options)
    run.execute(lambda router: router.resume(run.run_id, budget=budget, switch_model=run.switch_model))


@click.command()
@click.argument("run_id")
@click.option("--at", metavar="STEP", required=True, help="The step to run again from.")
@click.option("--visit", type=click.IntRange(1), default=1, show_default=True, help="Which visit to that step.")
@_budget_options
@_run_options
def fork(run_id: str, at: str, visit: int, **options: Any) -> None:
    """Run again from a step, as a new run. The original stays whole, and none of its writes is repeated."""
    budget = _take_budget(options)
    run = _StoredRun(run_id, **options)
    run.execute(lambda router: router.fork(run_id, at=at, visit=visit, budget=budget), is_fork=True)
