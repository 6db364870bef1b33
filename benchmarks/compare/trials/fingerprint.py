"""A digest of all that a design is made of, which is the same in every process.

It walks whatever fields there are, so an option that is added later is covered without a change here.
"""

import dataclasses
import hashlib
import inspect
import re
import site
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time, timedelta
from enum import Enum
from functools import cache, partial
from numbers import Number
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, get_args, get_origin
from uuid import UUID

from pydantic import AnyUrl, BaseModel
from pydantic.fields import FieldInfo

from tierroute.router.backend.custom import CustomBackend
from tierroute.router.backend.sdk import SdkBackend
from tierroute.router.lifecycle.setup import Setup
from tierroute.router.meter.retries.throttle import Throttles
from tierroute.router.router import Router
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.edges import Edge
from tierroute.schemas.limits import DataPolicy
from tierroute.steps.kinds.agent_sdk import AgentSdk
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.kinds.linear_model import LinearModel
from tierroute.steps.tools.tool import Tool
from tierroute.steps.values.json_data import digest

_UNUSED_IN_TRIALS = ("name", "version", "store", "launch")
_VALUES = (str, bytes, bytearray, Number, PurePath, date, time, timedelta, UUID, range, AnyUrl, type(None))
_MCP_CONNECTION = ("tierroute.router.mcp.connection", "McpConnection")  # By name, since the extra may be missing.
_MAX_DEPTH = 100
"""Far beyond any workflow. What a function has captured can be a chain of any length."""


def fingerprint(design: object) -> str:
    return _Walk().digest_of(design, 0)


class _Walk:
    """One walk through all that a design is made of."""

    def __init__(self) -> None:
        self._digests: dict[int, str] = {}
        self._alive: list[object] = []  # An id is used again once its object is gone.
        self._file_digest = cache(_file_digest)

    def digest_of(self, value: Any, depth: int) -> str:
        if isinstance(value, _VALUES) and not isinstance(value, Enum):
            return _spelled(value)
        if id(value) not in self._digests and depth < _MAX_DEPTH:
            self._alive.append(value)
            self._digests[id(value)] = "itself"
            parts = [self.digest_of(part, depth + 1) for part in self._parts(value)]
            self._digests[id(value)] = digest(
                type(value).__name__, sorted(parts) if isinstance(value, set | frozenset) else parts
            )
        return self._digests.get(id(value), "too deep")

    def _parts(self, value: Any) -> list[Any]:
        if origin := get_origin(value):
            return [origin, *get_args(value)]
        if isinstance(value, type):
            return list(_class_parts(value))
        if isinstance(value, FunctionType):
            return [value.__qualname__, self._source(value), *_captured(value)]
        return _own_parts(value) or _code_parts(value) or _data_parts(value) or _object_parts(value)

    def _source(self, fn: FunctionType) -> list[Any]:
        """The whole file, for the constants and helpers there. The bytecode only where that does not tell which."""
        if _is_ours(fn.__globals__.get("__name__")):
            return []
        file = self._file_digest(fn.__code__.co_filename)
        is_found = file and fn.__code__.co_name != "<lambda>"
        return [file, fn.__code__.co_firstlineno if is_found else fn.__code__]


def _own_parts(value: Any) -> list[Any] | None:
    """Of what tierroute builds from a user's options, without what it keeps for running them."""
    match value:
        case Router():
            return [value.setup]
        case Setup():
            return [field for field in _fields(value) if field[0] not in _UNUSED_IN_TRIALS]
        case Workflow():  # Its steps have read their learned models, and its rows have the built-in prices too.
            options = [field for field in _fields(value.spec) if field[0] != "steps" and field != ("fallback", None)]
            return [options, value.steps, value.models, value.output and value.output.schema]
        case BaseStep():
            return [*value.fingerprint_parts(), *_files_of(value)]
        case Tool():
            return [*_fields(value), value.definition]
        case SdkBackend() | CustomBackend():
            return [value.address, value.provider, getattr(value, "given", None)]
        case Throttles():
            return [value._default, value._limits]
        case LinearModel():
            return [value.digest]
    if (type(value).__module__, type(value).__name__) == _MCP_CONNECTION:
        return [vars(value._transport)]
    return None


def _code_parts(value: Any) -> list[Any] | None:
    match value:
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case BuiltinFunctionType():
            return [value.__qualname__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case ModuleType():
            return [value.__name__]
    return None


def _data_parts(value: Any) -> list[Any] | None:
    match value:
        case dict() | MappingProxyType():
            return list(value.items())
        case list() | tuple() | set() | frozenset() | deque():
            return list(value)
        case Enum():
            return [value.name, value.value]
        case re.Pattern():
            return [value.pattern, value.flags]
        case FieldInfo():
            return [value.asdict()]
        case BaseModel():
            return [type(value), *value, value.__pydantic_private__]
    if type(value).__module__ == "numpy" and hasattr(value, "shape"):
        return [value.shape, value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()]
    return None


def _object_parts(value: Any) -> list[Any]:
    """A library's client, lock or connection holds what differs in each process, so only its type counts."""
    if isinstance(value, DataPolicy):  # With no new option set, as the release had it, so that its trials are found.
        return [type(value), *(field for field in _fields(value) if field != ("zero_retention", False))]
    if isinstance(value, Edge):  # Likewise.
        return [type(value), *(field for field in _fields(value) if field != ("sample", None))]
    if dataclasses.is_dataclass(value):
        return [type(value), *_fields(value)]
    if isinstance(value, SimpleNamespace) or not _is_library(type(value)):
        return [type(value), *_attributes(value)]
    return [type(value), inspect.getattr_static(value, "__wrapped__", None)]


def _class_parts(cls: type) -> Iterator[Any]:
    """An output's type decides what is valid by its validators too, which no schema shows."""
    yield cls.__qualname__
    if issubclass(cls, BaseModel):
        yield from (cls.model_fields, cls.model_config)
    for base in cls.__mro__:
        if not _is_library(base):
            yield inspect.get_annotations(base)
            yield [(name, member) for name, member in vars(base).items() if _is_written(name, member)]


def _is_written(name: str, member: object) -> bool:
    """Python and libraries keep their own records in a class, under names that end in an underscore."""
    return not name.endswith("_") or isinstance(member, FunctionType)


def _captured(fn: FunctionType) -> Iterator[Any]:
    yield from (fn.__defaults__, fn.__kwdefaults__, inspect.get_annotations(fn))
    for cell in fn.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _fields(value: Any) -> list[tuple[str, Any]]:
    return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]


def _attributes(value: object) -> list[tuple[str, Any]]:
    members = (member for base in type(value).__mro__ for member in vars(base).values())
    slots = [member.__name__ for member in members if isinstance(member, MemberDescriptorType)]
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots)]


def _spelled(value: object) -> str:
    text = hex(value) if type(value) is int else repr(value)  # `repr` refuses a very long int.
    return f"{type(value).__name__}:{text}"


def _file_digest(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None


def _files_of(step: BaseStep) -> list[str]:
    """Those that its working directory starts with."""
    folder = Path(step.files) if isinstance(step, AgentSdk) and step.files else None
    return sorted(f"{path} {_file_digest(str(path))}" for path in folder.rglob("*") if path.is_file()) if folder else []


def _is_ours(module: str | None) -> bool:
    return str(module).startswith(("tierroute.router.", "tierroute.steps.", "tierroute.schemas.", "tierroute.testing."))


def _is_library(cls: type) -> bool:
    if _is_ours(cls.__module__) or str(cls.__module__).partition(".")[0] in sys.stdlib_module_names:
        return True
    return str(getattr(sys.modules.get(cls.__module__), "__file__", "")).startswith(_installed_packages())


@cache
def _installed_packages() -> tuple[str, ...]:
    return (*site.getsitepackages(), site.getusersitepackages())
