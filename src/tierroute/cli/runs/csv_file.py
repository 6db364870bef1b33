"""The `--csv` of `tierroute runs` and `tierroute runs cost`."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from tierroute.cli.shared.loading import Place
from tierroute.cli.shared.output_files import FOR_EXCEL, require_writable, row_writer
from tierroute.cli.shared.terminal import say_aside
from tierroute.router.atomic_write import replacing
from tierroute.schemas.errors import InputError

csv_option = click.option("--csv", type=click.Path(path_type=Path), metavar="FILE", help="Write the rows to this file.")


def require_usable(csv: Path | None, store: Place, *, as_json: bool) -> None:
    if csv is None:
        return
    if as_json:
        raise InputError("give --csv or --json, not both")
    if str(csv) == "-":
        raise InputError("--csv needs the name of a file")
    require_writable({"csv": csv}, [("the store", Path(store).expanduser())])


def write_csv(out: Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    count = 0
    with replacing(out, FOR_EXCEL) as file:
        (write := row_writer(file))(header)
        for row in rows:
            write(f"{cell:f}" if isinstance(cell, Decimal) else cell for cell in row)
            count += 1
    say_aside(f"Wrote {count:,} row{'s' * (count != 1)} to {out}.")
