"""A tuned file takes the place of no other, but for one that an earlier search wrote and nobody has edited."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from tierroute.benchmarks.calibrate.writing.files import as_comment, create
from tierroute.router.readers.files import read_bytes
from tierroute.schemas.errors import InputError
from tierroute.steps.values.json_data import digest


class Heading(NamedTuple):
    """The comment at the top of a tuned file."""

    paragraphs: Sequence[str]
    is_simulated: bool


def require_replaceable(out: Path, *, is_simulated: bool) -> None:
    """A rehearsal never replaces what a paid search found."""
    if not os.path.lexists(out):
        return
    first, _, rest = read_bytes(out).decode(errors="replace").replace("\r\n", "\n").partition("\n")
    if first not in (_first_line(rest, is_simulated=True), _first_line(rest, is_simulated=is_simulated)):
        is_paid_for = first == _first_line(rest, is_simulated=False)
        why = "is from a search that was not simulated" if is_paid_for else "is not as `tune` wrote it"
        raise InputError(f"{out} exists and {why}, so it is never overwritten; give another name")


@contextmanager
def drafted(out: Path, heading: Heading, body: str) -> Iterator[Path]:
    """Gives a draft beside `out` to read back, which becomes `out` unless that raises."""
    require_replaceable(out, is_simulated=heading.is_simulated)
    draft, text = out.with_name(f"{uuid.uuid4().hex}{out.suffix}"), as_comment(heading.paragraphs) + body
    with ExitStack() as undo:
        create(draft, f"{_first_line(text, is_simulated=heading.is_simulated)}\n{text}", undo)
        yield draft
        try:
            draft.replace(out)
        except OSError as error:
            raise InputError(f"cannot write {out}: {error.strerror}") from None


def _first_line(text: str, *, is_simulated: bool) -> str:
    command = "tierroute tune" + " --simulate" * is_simulated
    return f"# Written by `{command}`, which may write it again until it is edited. Checksum: {digest(text)[:12]}"
