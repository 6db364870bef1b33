"""The Agent SDK's own tools that a step can have, as hooks and rules see them."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from tierroute.steps.tools.builtin import Builtin

AGENT, BASH = "Agent", "Bash"
PATH_ARGUMENTS = ("file_path", "path")
_LONGEST_COMMAND_SECONDS = 600
_PADDED = re.compile(r"\A[\s\ufeff]|[\s\ufeff]\Z")


def _within_workspace(path: str) -> str:
    if path.startswith(("/", "~")) or ".." in PurePosixPath(path).parts or "\0" in path:
        raise ValueError("it must lie within the working directory")
    if _PADDED.search(path):  # The SDK would trim it, and so open another file than the one that was checked.
        raise ValueError("it must not begin or end with white space")
    return path


_Path = Annotated[str, AfterValidator(_within_workspace)]
"""By the time a call is checked, a path within the working directory has been made relative to it."""


class _Arguments(BaseModel):
    """What is not listed is neither offered nor accepted, such as running a command in the background."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Read(_Arguments):
    file_path: _Path
    offset: int | None = None
    limit: int | None = None


class _Write(_Arguments):
    file_path: _Path
    content: str


class _Edit(_Arguments):
    file_path: _Path
    old_string: str
    new_string: str
    replace_all: bool | None = None


class _Glob(_Arguments):
    pattern: _Path
    path: _Path = "."


class _Grep(_Arguments):
    pattern: str
    path: _Path = "."
    glob: str | None = None
    type: str | None = None
    output_mode: Literal["content", "files_with_matches", "count"] | None = None
    before: int | None = Field(None, alias="-B")
    after: int | None = Field(None, alias="-A")
    around: int | None = Field(None, alias="-C")
    context: int | None = None
    line_numbers: bool | None = Field(None, alias="-n")
    ignore_case: bool | None = Field(None, alias="-i")
    only_matching: bool | None = Field(None, alias="-o")
    head_limit: int | None = None
    offset: int | None = None
    multiline: bool | None = None


class _Bash(_Arguments):
    command: str
    timeout: int | None = Field(None, gt=0, le=_LONGEST_COMMAND_SECONDS * 1000)
    description: str | None = None


class _Agent(_Arguments):
    description: str
    prompt: str = Field(pattern=r"\S")
    subagent_type: str | None = None


# The same command or edit is often wanted again, as when tests are run before and after a change.
_WRITES: dict[str, Any] = {"writes": True, "repeatable": True}
_OPTIONS: dict[str, dict[str, Any]] = {
    "Read": {"arguments": _Read, "writes": False},
    "Glob": {"arguments": _Glob, "writes": False},
    "Grep": {"arguments": _Grep, "writes": False},
    "Edit": {"arguments": _Edit, "edits": True, **_WRITES},
    "Write": {"arguments": _Write, "edits": True, **_WRITES},
    BASH: {"arguments": _Bash, "timeout": _LONGEST_COMMAND_SECONDS + 60, **_WRITES},
    # It counts as a read, since each of the subagent's own calls passes the rules. The budget bounds its time.
    AGENT: {"arguments": _Agent, "writes": False, "timeout": 86_400},
}
NAMES = tuple(_OPTIONS)

PREAMBLE_TOKENS = 310
TOKENS_ADDED = {"Read": 310, "Glob": 110, "Grep": 470, "Edit": 140, "Write": 100, BASH: 640, AGENT: 1000}
"""For forecasts: what the SDK's descriptions add to the definitions here, as tiktoken counts."""


def builtin(name: str) -> Builtin:
    return Builtin(name=name, description=f"The Agent SDK's {name} tool.", **_OPTIONS[name])
