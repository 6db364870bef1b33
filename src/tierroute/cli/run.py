"""`tierroute run`"""

import os
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path

import click

from tierroute.cli.loading import Backend, base_url_option, flow_argument, load, simulate_option
from tierroute.cli.report import show_result
from tierroute.cli.terminal import SIMULATED, json_option, say, say_json
from tierroute.router.files import read_stream
from tierroute.router.inputs import blocks_of_file
from tierroute.schemas.errors import InputError
from tierroute.schemas.messages import Message
from tierroute.steps.plain import to_data

_EXIT_CODES = {"success": 0, "paused": 3}

# A mistyped file name must be an error, not a message that is paid for.
_FILE_NAME = re.compile(r"\S*[/\\]\S*|\S+\.[a-z]\w{1,4}|.*\.(eml|msg|txt|md|pdf|png|jpe?g)", re.IGNORECASE)


@click.command()
@flow_argument
@click.argument("message", required=False)
@click.option("--text", help="The message, taken as text even if it looks like a file's name.")
@simulate_option
@base_url_option
@json_option
def run(flow: Path, message: str | None, text: str | None, simulate: bool, base_url: str | None, as_json: bool) -> None:
    """Route one message through the workflow FLOW.

    MESSAGE is text, or a file: an email (.eml), text, an image or a PDF. With none, or with -, stdin is read.
    Exits with 0 for a success, 1 for a failed run, 2 for bad input and 3 for a run that waits for a person.
    """
    if message is not None and text is not None:
        raise InputError("give MESSAGE or --text, not both")
    router = load(flow, Backend(simulate, base_url))
    with redirect_stdout(sys.stderr):  # What tools print must not spoil --json.
        result = router.run(_read(message) if text is None else text)
    simulated = simulate or result.simulated
    if as_json:
        say_json(to_data(result) | {"simulated": simulated})
    else:
        if simulated:
            say(SIMULATED + "\n", fg="yellow")
        show_result(result)
    sys.exit(_EXIT_CODES.get(result.subtype, 1))


def _read(message: str | None) -> Message:
    if message is None and sys.stdin.isatty():
        raise InputError("give a message: text, a file, or something on stdin")
    if message is None or message == "-":
        return blocks_of_file(read_stream(sys.stdin.buffer, "stdin"), "stdin")
    is_file = os.path.isfile(message) or _FILE_NAME.fullmatch(message)  # noqa: PTH113 (Path raises on a long text)
    return Path(message) if is_file else message
