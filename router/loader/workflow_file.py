"""Builds from a workflow file the same steps and options that Python code would."""

import dataclasses
import importlib
import inspect
import json
import re
import sys
import traceback
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Generic, Protocol, TypeVar, get_type_hints

from tierroute.router.loader.inline_schema import SCALARS, inline_type
from tierroute.router.loader.typed_options import Reader, TypedOptions
from tierroute.router.loader.yaml_document import MAX_BYTES, YamlDocument
from tierroute.router.mcp.server import McpServer
from tierroute.router.readers.files import decode, read_bytes
from tierroute.schemas.edges import Edge, Ref
from tierroute.schemas.errors import InputError, OptionPath, WorkflowError, describe
from tierroute.schemas.limits import Budget, DataPolicy, Permissions, Quota
from tierroute.schemas.models import Model, Prices
from tierroute.schemas.spec import suggest
from tierroute.schemas.upgrade import Upgrade
from tierroute.steps.hooks import Hook
from tierroute.steps.kinds.agent_sdk import AgentSdk
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.kinds.branching import Each, Parallel
from tierroute.steps.kinds.learned import Learned
from tierroute.steps.kinds.managed_agent import ManagedAgent
from tierroute.steps.kinds.model import Classify, Loop, Prompt
from tierroute.steps.kinds.no_model import Ask, Call, Function
from tierroute.steps.kinds.review import Review
from tierroute.steps.tools.sandbox import Sandbox
from tierroute.steps.tools.tool import Tool

T = TypeVar("T")

_RUNTIMES = (AgentSdk, ManagedAgent)
KINDS: dict[str, type[BaseStep]] = {
    kind.kind: kind
    for kind in (Classify, Loop, Review, Prompt, Call, Function, Ask, Learned, Parallel, Each, *_RUNTIMES)
}
_ROUTER_OPTIONS = (
    "name",
    "router_version",
    "output",
    "budget",
    "quotas",
    "permissions",
    "hooks",
    "data_policy",
    "retries",
    "fallback",
    "max_in_flight",
    "lease_seconds",
    "model_table",
    "make_deps",
    "sandbox",
)


class _Router(Protocol):
    """What a file needs of the routers of its subagents."""

    def as_tool(self, name: str, description: str) -> Tool[..., Any]: ...


RouterT = TypeVar("RouterT", bound=_Router)


class WorkflowFile(Generic[RouterT]):
    """One workflow file, read into steps and options. `router` builds them, and those of its subagents' files."""

    def __init__(self, path: Path, router: Callable[..., RouterT], callers: tuple[Path, ...] = ()) -> None:
        self._router = router
        self._lineage = (*callers, path.resolve())
        self._subagents: list[WorkflowFile[RouterT]] = []
        self._document = YamlDocument(path)
        self._data = self._document.data
        self._module: ModuleType | None = None
        self._inline_types: dict[str, Any] = {}
        self._mcp_servers: dict[str, McpServer] = {}
        # How the value under each key is read. Any other key's value is passed as it stands.
        self._readers: dict[str, Reader] = {
            "output": self._output,
            "prompt": self._prompt,
            "budget": self._spec_reader(Budget),
            "permissions": self._spec_reader(Permissions),
            "hooks": _each(self._spec_reader(Hook)),
            "data_policy": self._spec_reader(DataPolicy),
            "sandbox": self._sandbox,
            "prices": self._spec_reader(Prices),
            "long_prompt_prices": self._spec_reader(Prices),
            "quotas": _each(self._spec_reader(Quota)),
            "model_table": _each(self._spec_reader(Model)),
            "next": self._next,
            "upgrade": self._upgrade,
            "tools": self._tool_list,
            "tool": self._tool,
            "arguments": _with_references,
            "question": _with_references,
            "over": _with_references,
            "branches": self._branches,
            "run": self._branch,
            "files": self._folder,
            "workspaces": self._path,
            **dict.fromkeys(("fn", "make_deps", "can_use_tool"), self._named),
        }
        with self._located():
            _check_keys(
                self._data, ("version", "module", "steps", "stand_in", *_ROUTER_OPTIONS), ("version", "steps"), ()
            )
            if self._data["version"] != 1:
                problem = "version: this release reads version 1; the router's own version goes in router_version"
                raise WorkflowError(problem, option=("version",))
            self._module = self._import(self._data["module"]) if "module" in self._data else None
            self.steps: list[BaseStep] = _each(self._step)(self._data["steps"], ("steps",))
            self.options = self._read({key: self._data[key] for key in _ROUTER_OPTIONS if key in self._data}, ())
            if "router_version" in self.options:  # In a file, `version` is that of its format.
                self.options["version"] = _text(self.options.pop("router_version"), "router_version")
            self.stand_in = self._named(self._data["stand_in"], ("stand_in",)) if "stand_in" in self._data else None

    @property
    def model_rows(self) -> list[Model]:
        """The rows that it and its subagents add to the model table."""
        return [*(row for file in self._subagents for row in file.model_rows), *(self.options.get("model_table") or ())]

    def build(self, **options: Any) -> RouterT:
        with self._located(overridden=options):
            return self._router(*self.steps, **(self.options | options))

    @contextmanager
    def _located(self, overridden: Collection[str] = ()) -> Iterator[None]:
        """Give an error its file and line. Its `option` starts at its step, or at the top if it names none."""
        try:
            yield
        except WorkflowError as error:
            if error.location:  # It is in a subagent's file.
                raise
            if not error.step and error.option and error.option[0] in overridden:  # It is in the caller's code.
                raise
            names = self._step_names()
            if error.step and error.step in names:
                error.option = ("steps", names.index(error.step), *error.option)
            elif error.option[:1] == ("steps",) and error.option[1:]:
                error.step = names[int(error.option[1])]
            error.location = self._document.location(error.option)
            raise

    def _step_names(self) -> list[str | None]:
        steps = self._data.get("steps") if isinstance(self._data, dict) else None
        if not isinstance(steps, list):
            return []
        return [str(step["name"]) if isinstance(step, dict) and "name" in step else None for step in steps]

    def _step(self, data: Any, at: OptionPath) -> BaseStep:
        _check_keys(data, data if isinstance(data, dict) else (), ("name", "kind"), at)
        kind, options = str(data["kind"]), {key: value for key, value in data.items() if key != "kind"}
        if kind not in KINDS:
            return self._custom_step(self._custom_kind(kind, at), options, at)
        if kind == Learned.kind and isinstance(options.get("model"), str):
            options["model"] = self._path(options["model"], at)
        _require_options_of(kind, options, at)
        return self._spec(KINDS[kind], options, at)

    def _custom_kind(self, kind: str, at: OptionPath) -> type[BaseStep]:
        names = vars(self._module) if self._module else {}
        kinds: dict[str, type[BaseStep]] = {name: value for name, value in names.items() if _is_custom_kind(value)}
        if kind in kinds:
            return kinds[kind]
        if kind in names and names[kind] not in KINDS.values():
            raise WorkflowError(f"kind: {kind} must be a subclass of Step with a method `run`", option=(*at, "kind"))
        hint = " (A step of your own needs the workflow's `module`.)" if kind[:1].isupper() and not names else ""
        raise WorkflowError(f"kind: there is no {kind!r}; {suggest(kind, KINDS | kinds)}{hint}", option=(*at, "kind"))

    def _custom_step(self, kind: type[BaseStep], data: dict[str, Any], at: OptionPath) -> BaseStep:
        _check_options(kind, data, at)
        hints = {}
        with suppress(NameError):  # The step reports it.
            hints = get_type_hints(kind, include_extras=True)
        options: dict[str, Any] = {
            key: None if value is None else self._custom_reader(key, hints.get(key))(value, (*at, key))
            for key, value in data.items()
        }
        with _at(at):
            try:
                return kind(**options)
            except (TypeError, ValueError) as error:  # From its own `__post_init__`.
                raise WorkflowError(describe(error)) from error

    def _custom_reader(self, key: str, hint: Any) -> Reader:
        if key in ("next", "hooks", "budget", "permissions", "output"):
            return self._readers[key]
        if key.rpartition("_")[2] == "prompt" and hint in (str, str | None):
            return self._prompt
        by_type = {Tool: self._tool, Path: self._path, Ref: _with_references, Any: _with_references}
        return partial(TypedOptions(by_type, named=self._named, tools=self._tool_list).read, hint)

    def _path(self, data: Any, _: OptionPath) -> Path:
        return self._beside(data).absolute()

    def _folder(self, data: Any, at: OptionPath) -> Path:
        if not (path := self._path(data, at)).is_dir():
            raise WorkflowError(f"{at[-1]}: {path} is no folder", option=at)
        return path

    def _spec_reader(self, spec: type[Any]) -> Reader:
        return lambda data, at: self._spec(spec, data, at)

    def _spec(self, spec: type[T], data: Any, at: OptionPath) -> T:
        _check_options(spec, data, at)
        options = data if spec is Prices else self._read(data, at)  # A price, too, is called `output`.
        with _at(at):
            return spec(**options)

    def _read(self, data: dict[str, Any], at: OptionPath) -> dict[str, Any]:
        return {
            key: self._readers[key](value, (*at, key)) if key in self._readers and value is not None else value
            for key, value in data.items()
        }

    def _tool_list(self, data: Any, at: OptionPath) -> list[Any]:
        return [tool for tools in _each(self._tools)(data, at) for tool in tools]

    def _tools(self, data: Any, at: OptionPath) -> list[Any]:
        """One entry of `tools`: a subagent, an MCP server, a server tool's definition, or a name in the module."""
        if isinstance(data, dict) and "subagent" in data:
            return [self._subagent(data, at)]
        if isinstance(data, dict) and "mcp" in data:
            _check_keys(data, ["mcp"], ["mcp"], at)
            data, at = self._mcp_server(data["mcp"], (*at, "mcp")), (*at, "mcp")
        found = data if isinstance(data, dict | McpServer) else self._named(data, at)
        with _at(at):
            return found.tools() if isinstance(found, McpServer) else found if isinstance(found, list) else [found]

    def _tool(self, data: Any, at: OptionPath) -> Any:
        """The tool of a `Call`."""
        if isinstance(data, dict) and "mcp" not in data:
            return self._subagent(data, at)
        if len(tools := self._tools(data, at)) != 1:
            problem = f"tool: a call takes one tool, and this gives {len(tools)}; for an MCP server, name one in `only`"
            raise WorkflowError(problem, option=at)
        return tools[0]

    def _mcp_server(self, data: Any, at: OptionPath) -> McpServer:
        if isinstance(data, dict) and "command" in data:  # So that its paths resolve beside the workflow.
            data = data | {"cwd": str(self._beside(data.get("cwd", ".")))}
        # The same server written twice is one server.
        return self._mcp_servers.setdefault(json.dumps(data, default=str), self._spec(McpServer, data, at))

    def _subagent(self, data: dict[str, Any], at: OptionPath) -> Any:
        _check_keys(
            data, ("subagent", "name", "description", "max_result_bytes"), ("subagent", "name", "description"), at
        )
        router = self._router_in(data, "subagent", at)
        with _at(at):
            return router.as_tool(**{key: value for key, value in data.items() if key != "subagent"})

    def _branches(self, data: Any, at: OptionPath) -> dict[str, Any]:
        _check_keys(data, data if isinstance(data, dict) else ["NAME: STEP"], (), at)
        return {name: self._branch(branch, (*at, name)) for name, branch in data.items()}

    def _branch(self, data: Any, at: OptionPath) -> BaseStep | RouterT:
        """`{workflow: FILE}`, or a step, which is named after its key unless it has a name."""
        if isinstance(data, dict) and "workflow" in data and "kind" not in data:
            _check_keys(data, ["workflow"], ["workflow"], at)
            return self._router_in(data, "workflow", at)
        return self._step({"name": at[-1]} | data if isinstance(data, dict) else data, at)

    def _router_in(self, data: dict[str, Any], key: str, at: OptionPath) -> RouterT:
        path = self._beside(data[key])
        if not path.is_file() or path.resolve() in self._lineage:
            problem = "would be its own subagent" if path.is_file() else "is no file"
            raise WorkflowError(f"{key}: {path} {problem}", option=(*at, key))
        self._subagents.append(WorkflowFile(path, self._router, self._lineage))
        return self._subagents[-1].build()

    def _sandbox(self, data: Any, at: OptionPath) -> Sandbox:
        _check_keys(data, ("make_deps", "writes", "tools"), (), at)
        tools = data.get("tools") or {}
        _check_keys(tools, tools if isinstance(tools, dict) else ["TOOL: FUNCTION"], (), (*at, "tools"))
        options = self._read({key: value for key, value in data.items() if key != "tools"}, at)
        stand_ins = {name: self._named(fn, (*at, "tools", name)) for name, fn in tools.items()}
        with _at(at):
            return Sandbox(**options, tools=stand_ins)

    def _next(self, data: Any, at: OptionPath) -> Any:
        if isinstance(data, list):
            return _each(self._next)(data, at)
        return data if isinstance(data, str) else self._spec(Edge, data, at)

    def _upgrade(self, data: Any, at: OptionPath) -> Upgrade:
        """A model's name, or a mapping of options."""
        return self._spec(Upgrade, {"model": data} if isinstance(data, str) else data, at)

    def _output(self, data: Any, at: OptionPath) -> Any:
        if isinstance(data, str) and data.rstrip("?[]") not in SCALARS:
            return self._named(data, at)
        # The same schema written twice is one type.
        return self._inline_types.setdefault(json.dumps(data), inline_type(data, "Output", at))

    def _prompt(self, data: Any, at: OptionPath) -> Any:
        """Text, `{file: name}`, or a list of these, which are joined as paragraphs."""
        if isinstance(data, list):
            return "\n\n".join(_each(self._prompt)(data, at))
        if isinstance(data, str):
            if re.fullmatch(r"\S+\.(md|txt)", data):
                raise WorkflowError(f"prompt: to read it from a file, write {{file: {data}}}", option=at)
            return data
        _check_keys(data, ["file"], ["file"], at)
        path = self._beside(data["file"])
        try:
            return decode(read_bytes(path, limit=MAX_BYTES), str(path)).strip()
        except InputError as error:
            raise WorkflowError(f"prompt: {error}", option=at) from None

    def _named(self, name: Any, at: OptionPath) -> Any:
        if self._module is None:
            raise WorkflowError(f"{name!r} must come from a Python file, and the workflow names no `module`", option=at)
        if not hasattr(self._module, str(name)):
            public = [known for known in vars(self._module) if not known.startswith("_")]
            raise WorkflowError(f"{self._data['module']} has no {name!r}; {suggest(name, public)}", option=at)
        return getattr(self._module, name)

    def _import(self, name: Any) -> ModuleType:
        """Load the file within a package of its own, so that it can import its neighbours and meets no other's."""
        path = self._beside(name)
        if path.suffix != ".py" or not path.is_file():
            raise WorkflowError(f"module: there is no Python file {path}", option=("module",))
        package = ModuleType(f"_tierroute_workflow_{uuid.uuid4().hex}")
        package.__path__ = [str(path.parent.resolve())]
        sys.modules[package.__name__] = package
        try:
            return importlib.import_module(f"{package.__name__}.{path.stem}")
        except Exception as error:
            raise WorkflowError(
                f"module: {name} failed to load: {_explain(error, path)}", option=("module",)
            ) from error

    def _beside(self, name: Any) -> Path:
        return self._document.path.parent / str(name).replace("\\", "/")


@contextmanager
def _at(at: OptionPath) -> Iterator[None]:
    try:
        yield
    except WorkflowError as error:
        raise WorkflowError(error.problem, option=(*at, *error.option)) from None


def _text(value: Any, key: str) -> str | None:
    """YAML reads 1.10 as the number 1.1, so it cannot be turned back into text."""
    if not isinstance(value, str | None):
        raise WorkflowError(f"{key}: expected text; put it in quotes", option=(key,))
    return value


def _is_custom_kind(value: object) -> bool:
    is_step = isinstance(value, type) and issubclass(value, BaseStep) and not inspect.isabstract(value)
    return is_step and value not in KINDS.values()


def _options_of(spec: type[Any]) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(spec) if field.init}


def _check_options(spec: type[Any], data: Any, at: OptionPath) -> None:
    fields = _options_of(spec)
    required = [name for name, f in fields.items() if f.default is f.default_factory is dataclasses.MISSING]
    _check_keys(data, fields, required, at)


def _require_options_of(kind: str, keys: Collection[str], at: OptionPath) -> None:
    """A key of another kind of step is no misspelling."""
    own = _options_of(KINDS[kind])
    for key in keys:
        if key not in own and (owners := [name for name, spec in KINDS.items() if key in _options_of(spec)]):
            raise WorkflowError(f"kind {kind} has no {key!r}; that needs kind {' or '.join(owners)}", option=(*at, key))


def _explain(error: Exception, module: Path) -> str:
    if isinstance(error, ModuleNotFoundError) and module.with_name(f"{error.name}.py").exists():
        return f"import the file beside it relatively, as `from . import {error.name}`"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == module.resolve()]
    return describe(error) + (f" (line {frames[-1].lineno})" if frames else "")


def _each(read: Reader) -> Reader:
    def read_all(data: Any, at: OptionPath) -> list[Any]:
        if not isinstance(data, list):
            raise WorkflowError(f"{at[-1]}: expected a list", option=at)
        return [read(item, (*at, index)) for index, item in enumerate(data)]

    return read_all


def _with_references(data: Any, at: OptionPath) -> Any:
    """`{ref: parse.order_id}` is a `Ref`, at any depth."""
    if isinstance(data, dict):
        if isinstance(data.get("ref"), str) and data.keys() <= {"ref", "optional"}:
            return Ref(data["ref"], optional=data.get("optional") is True)
        return {key: _with_references(value, at) for key, value in data.items()}
    return [_with_references(item, at) for item in data] if isinstance(data, list) else data


def _check_keys(data: Any, known: Collection[str], required: Collection[str], at: OptionPath) -> None:
    if not isinstance(data, dict):
        keys = ", ".join(required or known)
        raise WorkflowError(f"expected a mapping with keys such as {keys}, and found {repr(data)[:60]}", option=at)
    for key in data:
        if key not in known:
            raise WorkflowError(f"unknown key {key!r}; {suggest(key, known)}", option=(*at, key))
    for key in required:
        if key not in data:
            raise WorkflowError(f"the key {key!r} is missing", option=at)
