"""The built-in tools of Managed Agents, with the arguments that rules can test. A call with any other is refused."""

from functools import cache
from typing import Annotated, Any, NamedTuple

from pydantic import ConfigDict, Field, create_model

from tierroute.steps.tools.builtin import Builtin

_SECONDS = 360
"""A self-hosted worker gives a call up after 325, and then says so."""
# They stay text, since a call must run as it was sent. The format tells a rule which spellings mean the same.
_Path = Annotated[str, Field(json_schema_extra={"format": "hosted-path"})]
_Url = Annotated[str, Field(json_schema_extra={"format": "uri"})]


class _Kind(NamedTuple):
    """What a built-in tool does, and what it takes."""

    description: str
    required: dict[str, Any]
    optional: dict[str, Any]
    writes: bool = False
    edits: bool = False


BUILTINS = {
    "bash": _Kind("Run a shell command.", {}, {"command": str, "restart": bool, "timeout_ms": int}, writes=True),
    "read": _Kind("Read a file.", {"file_path": _Path}, {"view_range": list[int]}),
    "write": _Kind("Write a file.", {"file_path": _Path, "content": str}, {}, writes=True, edits=True),
    "edit": _Kind(
        "Replace text in a file.",
        {"file_path": _Path, "old_string": str, "new_string": str},
        {"replace_all": bool},
        writes=True,
        edits=True,
    ),
    "glob": _Kind("Find files by name.", {"pattern": str}, {"path": _Path}),
    "grep": _Kind("Search the text of files.", {"pattern": str}, {"path": _Path}),
    "web_fetch": _Kind("Fetch a web page.", {"url": _Url}, {}),
    "web_search": _Kind("Search the web.", {"query": str}, {}),
}


@cache
def hosted_builtin(name: str) -> Builtin:
    """It is repeatable, since running the tests again after an edit is no mistake."""
    kind = BUILTINS[name]
    fields: dict[str, Any] = {field: (hint, ...) for field, hint in kind.required.items()}
    fields |= {field: (hint | None, None) for field, hint in kind.optional.items()}
    return Builtin(
        name=name,
        description=kind.description,
        arguments=create_model(name, __config__=ConfigDict(extra="forbid"), **fields),
        writes=kind.writes,
        edits=kind.edits,
        repeatable=kind.writes,
        timeout=_SECONDS,
    )
