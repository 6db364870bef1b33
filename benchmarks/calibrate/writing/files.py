"""Writes a workflow's data as a new file."""

import io
import textwrap
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import LiteralScalarString

from tierroute.benchmarks.calibrate.writing.template import Data
from tierroute.schemas.errors import InputError


def create(path: Path, text: str, undo: ExitStack) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            undo.callback(path.unlink, missing_ok=True)
            file.write(text)
    except FileExistsError:
        raise InputError(f"{path} exists, and is never overwritten; give the new workflow another name") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def as_yaml(data: Data) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.default_flow_style, yaml.width = None, 4096
    yaml.representer.ignore_aliases = lambda data: True
    yaml.dump(_with_blocks(data), text)
    return text.getvalue()


def _with_blocks(value: Any) -> Any:
    """A prompt of several lines is written as those lines, unless a block could not hold it exactly."""
    match value:
        case dict():
            return {key: _with_blocks(each) for key, each in value.items()}
        case list():
            return [_with_blocks(each) for each in value]
        case str() if "\n" in value and not value[0].isspace() and value.replace("\n", "").isprintable():
            return LiteralScalarString(value)
    return value


def as_comment(paragraphs: Iterable[str]) -> str:
    """A user's name for something must not be able to end it."""
    plain = ("".join(char if char.isprintable() else " " for char in each) for each in paragraphs)
    return "".join(f"# {line}\n" for each in plain for line in textwrap.wrap(each, 118))
