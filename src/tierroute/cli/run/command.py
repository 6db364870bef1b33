"""`tierroute run`"""

import os
import re
import sys
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from tierroute.benchmarks.compare.trials.variants import variant
from tierroute.cli.run.each import Job, run_each
from tierroute.cli.shared.backend import BackendFlags, base_url_option, require_same_backend, simulate_option
from tierroute.cli.shared.batch_api import BatchFlags, batch_api_options
from tierroute.cli.shared.loading import Place, flow_argument, load, shown, store_option
from tierroute.cli.shared.report import INTERRUPTED, exit_code_of, report
from tierroute.cli.shared.stored import tag_option
from tierroute.cli.shared.terminal import json_option, prints_aside, say
from tierroute.router.chats.deliveries import deliveries
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.readers.files import read_stream
from tierroute.router.readers.messages import blocks_of_file
from tierroute.router.router import Router
from tierroute.router.run.chat_log import ChatId
from tierroute.router.run.requests import new_run_id
from tierroute.router.threads import wait_for
from tierroute.schemas.errors import InputError, TierrouteError, UnknownRunError
from tierroute.schemas.messages import Message
from tierroute.schemas.results import Result

# A mistyped file name must be an error, not a message that is paid for.
_FILE_NAME = re.compile(r"\S*[/\\]\S*|\S+\.[a-z]\w{1,4}|.*\.(eml|msg|txt|md|pdf|png|jpe?g)", re.IGNORECASE)


_ONLY_FOR_ONE = ("message", "text", "run_id", "thread", "message_id")
_ONLY_FOR_EACH = ("out", "column", "id_column", "concurrency", "batch_id", "accept_changes", "batch_api")


@click.command()
@flow_argument
@click.argument("message", required=False)
@click.option("--text", help="The message, taken as text even if it looks like a file's name.")
@click.option("--run-id", metavar="ID", help="Your own id. If the store knows it, that run is returned or continued.")
@click.option("--thread", metavar="ID", help="Send the message to this chat, which its first message begins.")
@click.option("--message-id", metavar="ID", help="With --thread: your own id, so that a repeat is answered once.")
@click.option("--tenant", metavar="NAME", help="Whose runs these are.")
@tag_option("A label by which runs are found and their costs grouped.")
@click.option("--each", "file", type=click.Path(path_type=Path), help="Route each row of this CSV, xlsx or JSON Lines.")
@click.option("--out", type=click.Path(path_type=Path), help="With --each: the .jsonl or .csv file for the results.")
@click.option(
    "--text-column",
    "column",
    default="text",
    show_default=True,
    metavar="NAME",
    help="With --each: the messages' column.",
)
@click.option(
    "--id-column", metavar="NAME", help="With --each: a column of ids. By default a row is known by its text."
)
@click.option("--concurrency", type=click.IntRange(1), default=8, show_default=True, help="With --each: rows at once.")
@click.option(
    "--max-usd",
    type=click.FloatRange(0),
    help="The ceiling on the run, or with --each on the batch, earlier passes included.",
)
@click.option("--batch-id", metavar="ID", help="With --each: the batch to begin or resume. By default from the paths.")
@click.option("--accept-changes", is_flag=True, help="With --each: route new rows even if they may be edited old ones.")
@batch_api_options("With --each: send the model calls as Message Batches, at half the price.")
@store_option
@simulate_option
@base_url_option
@json_option
def run(
    flow: Path,
    message: str | None,
    text: str | None,
    run_id: str | None,
    thread: str | None,
    message_id: str | None,
    tenant: str | None,
    tags: dict[str, str],
    file: Path | None,
    store: Place,
    simulate: bool,
    base_url: str | None,
    as_json: bool,
    **batch: Any,
) -> None:
    """Route one message, or each row of a table, through the workflow FLOW.

    MESSAGE is text, or a file: an email (.eml), text, an image or a PDF. With none, or with -, stdin is read.
    With --each, the same command again resumes the batch, and does not pay twice for a finished row.
    Exits with 0 for a success, 1 for a failure, 2 for bad input and 3 for a run that waits for a person or a batch.
    """
    _require_options_that_fit(click.get_current_context())
    backend, batch["batch_api"] = BackendFlags(simulate, base_url), BatchFlags.taken_from(batch)
    router = load(flow, backend, store=store)
    if file is not None:
        job = Job(
            flow=flow, file=file, store=shown(store), answered_by=backend.place, tenant=tenant, tags=tags, **batch
        )
        sys.exit(run_each(router, job, simulate=simulate, as_json=as_json))
    if batch["max_usd"] is not None:
        router = variant(router, {"budget.usd": batch["max_usd"]})
    if run_id is not None:
        with suppress(UnknownRunError):
            require_same_backend(Archive(router.setup.store, tenant).state(run_id), backend)
    content = _read(message) if text is None else text
    if thread is None:
        result, exit_code = _route(router, content, run_id, tenant, tags)
    else:
        chat = ChatId(thread, tenant, router.setup.name)
        _require_same_backend_in_chat(router, chat, backend)
        result, exit_code = _send(router, content, chat, message_id, tags)
    report(result, simulate=simulate, as_json=as_json)
    say(f"Run {result.run_id} is kept in {shown(store)}", err=True, dim=True)
    sys.exit(exit_code)


def _require_options_that_fit(context: click.Context) -> None:
    given = {name for name in context.params if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    if {"message", "text"} <= given:
        raise InputError("give MESSAGE or --text, not both")
    if {"thread", "run_id"} <= given:
        raise InputError("give --run-id or --thread, not both; in a chat, your own id goes in --message-id")
    if "message_id" in given and "thread" not in given:
        raise InputError("--message-id needs --thread")
    for name in _ONLY_FOR_ONE if "file" in given else _ONLY_FOR_EACH:
        if name in given:
            option = (
                "MESSAGE"
                if name == "message"
                else next(each.opts[0] for each in context.command.params if each.name == name)
            )
            raise InputError(f"give {option} or --each, not both" if "file" in given else f"{option} needs --each")
    if "file" in given and "out" not in given:
        raise InputError("--each needs --out, a .jsonl or .csv file for the results")


def _require_same_backend_in_chat(router: Router[Any], chat: ChatId, backend: BackendFlags) -> None:
    """Claude must not be shown a stand-in's answers as its own, nor a stand-in answer a real customer."""
    if run_id := _latest_turn(router, chat):
        require_same_backend(Archive(router.setup.store, chat.tenant).state(run_id), backend, flag="--thread")


def _latest_turn(router: Router[Any], chat: ChatId) -> str | None:
    turns = router.runs(thread=chat.thread, tenant=chat.tenant)  # These can have other tenants and names.
    return next((turn.run_id for turn in turns if ChatId.of(turn) == chat), None)


def _send(
    router: Router[Any], message: Message, chat: ChatId, message_id: str | None, tags: dict[str, str]
) -> tuple[Result[Any], int]:
    message_id = uuid.uuid4().hex if message_id is None else message_id
    try:
        with prints_aside():
            result = router.thread(chat.thread, tenant=chat.tenant).send(message, message_id=message_id, tags=tags)
    except KeyboardInterrupt:
        wait_for(deliveries().cancel())  # Otherwise the turn dies with this process, and keeps the chat busy.
        with suppress(TierrouteError):
            result = router.get(_latest_turn(router, chat) or "", tenant=chat.tenant)
            if chat.run_id_for(message_id) in (result.run_id, *(answer.by for answer in result.answers)):
                return result, INTERRUPTED  # The message began this turn, or replied to its question.
        raise
    return result, exit_code_of(result.subtype)


def _route(
    router: Router[Any], message: Message, run_id: str | None, tenant: str | None, tags: dict[str, str]
) -> tuple[Result[Any], int]:
    run_id = new_run_id() if run_id is None else run_id
    try:
        with prints_aside():
            result = router.run(message, run_id=run_id, tenant=tenant, tags=tags)
    except KeyboardInterrupt:
        with suppress(TierrouteError):
            return router.get(run_id, tenant=tenant), INTERRUPTED  # Money was spent, and a write may be in doubt.
        raise
    return result, exit_code_of(result.subtype)


def _read(message: str | None) -> Message:
    if message is None and sys.stdin.isatty():
        raise InputError("give a message: text, a file, or something on stdin")
    if message is None or message == "-":
        return blocks_of_file(read_stream(sys.stdin.buffer, "stdin"), "stdin")
    if os.path.exists(message):  # noqa: PTH110 (Path raises on a long text)
        return Path(message)
    if _FILE_NAME.fullmatch(message):
        raise InputError(f"there is no file {message!r}; if that is the message itself, give it with --text")
    return message
