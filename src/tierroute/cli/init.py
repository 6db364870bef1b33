"""`tierroute init`"""

import shlex
import shutil
from pathlib import Path

import click

from tierroute.cli.terminal import say
from tierroute.schemas.errors import InputError

EXAMPLE = Path(__file__).parent.parent / "examples" / "warranty_desk"


@click.command()
@click.argument("folder", type=click.Path(path_type=Path), default="warranty-desk")
def init(folder: Path) -> None:
    """Copy the warranty-desk example into FOLDER, as a starting point. Nothing is overwritten."""
    files = [
        path.relative_to(EXAMPLE)
        for path in sorted(EXAMPLE.rglob("*"))
        if path.is_file() and path.name != "__init__.py" and path.parent.name != "__pycache__"
    ]
    if taken := next((folder / file for file in files if (folder / file).exists()), None):
        raise InputError(f"{taken} exists, so nothing was copied; choose another folder")
    try:
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(EXAMPLE / file, folder / file)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    email = next(file for file in files if file.suffix == ".eml")
    say(f"Copied the example to {folder}. Try:\n")
    say(f"  cd {shlex.quote(str(folder))}\n  tierroute check loop.yaml\n  tierroute run loop.yaml {email} --simulate")
