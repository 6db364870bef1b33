"""Reads the values of flags that hold more than a word."""

import os
from pathlib import Path

from tierroute.router.readers.files import decode, read_bytes
from tierroute.schemas.errors import InputError


def text_or_file(given: str) -> str:
    """`@FILE` stands for that file's text."""
    if given.startswith("@"):
        return decode(read_bytes(Path(given[1:])), given[1:]).replace("\r\n", "\n").strip()
    if os.path.isfile(given):  # noqa: PTH113 (Path raises for a long text)
        raise InputError(f"{given} would be sent as it stands; for the text of that file, write @{given}")
    return given


def settings(text: str, option: str) -> dict[str, str]:
    pairs = [[part.strip() for part in setting.split("=", 1)] for setting in text.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        example = "resolve.model=haiku,resolve.effort=low" if option == "--variant" else "action=escalate"
        hint = "; put a prompt that has commas in a file, and write STEP.prompt=@FILE" if ".prompt=" in text else ""
        raise InputError(f"{option} takes settings such as {example}, not {text!r}{hint}")
    return {name: value for name, value in pairs}  # noqa: C416 (the pairs are lists)
