"""What a tool is: a typed function whose signature and docstring tell the model how to call it."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Annotated, Any, Generic, Never, ParamSpec, TypeVar, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from tierroute.schemas.errors import ToolError, WorkflowError, summarize
from tierroute.schemas.messages import Block
from tierroute.schemas.spec import Seconds, Spec, require_no_generator, suggest
from tierroute.steps.conversation.trimming import MIN_BYTES
from tierroute.steps.outputs.model_json import JsonInput
from tierroute.steps.outputs.output_type import OutputType, described, shape_of
from tierroute.steps.outputs.union_tags import with_tags_required
from tierroute.steps.tools.arguments import (
    Arguments,
    has_identity,
    identity,
    parts_of,
)
from tierroute.steps.values.conversion import Unconvertible, materialized
from tierroute.steps.values.json_data import digest, is_finite, sendable
from tierroute.steps.values.shapes import Schema, Shape, essence

P = ParamSpec("P")
R = TypeVar("R")

DEPS, IDEMPOTENCY_KEY = "deps", "idempotency_key"
MAX_RESULT_BYTES = 50_000
FINGERPRINT_PREFIX = "2:"


@dataclass(frozen=True)
class Tool(Spec, Generic[P, R]):
    """A function that a model may call. Make one with `@tool`. It can still be called as the function it was."""

    fn: Callable[P, R]
    _: KW_ONLY
    name: str
    writes: bool
    edits: bool = False
    description: str | None = None
    timeout: Seconds = 60
    repeatable: bool = False
    idempotent: bool = False
    facts: Sequence[str] = ()
    fields: Sequence[str] | None = None
    max_result_bytes: Annotated[int, Field(ge=MIN_BYTES)] = MAX_RESULT_BYTES

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", self.name):
            raise self.fault("the API takes a name of 1 to 64 letters, digits, '_' or '-'")
        try:
            self.definition  # noqa: B018 (built now, so that a bad signature fails where it is written)
        except (PydanticUserError, NameError) as error:
            raise self.fault(f"a parameter's type has no JSON schema: {str(error).splitlines()[0]}") from None
        if self.edits and not self.writes:
            raise self.fault("an edit is a write; give it writes=True")
        self._check_function()
        self._check_named_fields()

    def _check_function(self) -> None:
        try:
            require_no_generator(self.fn)
        except ValueError as problem:
            raise self.fault(str(problem)) from None
        for name in self.takes.fields:
            if not re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name):
                raise self.fault(f"the API takes no parameter called {name!r}, only 1 to 64 of a-z, A-Z, 0-9 and _.-")

    def _check_named_fields(self) -> None:
        returned = shape_of(self.returns)
        for fact in self.facts:
            if not returned.field(fact):
                raise self.fault(f"facts: it returns no field {fact!r}; {suggest(fact, returned.fields)}")
        for path in self.fields or ():
            *parents, name = path.split(".")
            if not returned.along([*parents, name]):
                raise self.fault(
                    f"fields: it returns no field {path!r}; {suggest(name, returned.along(parents).fields)}"
                )

    def fault(self, problem: str, *option: str | int) -> WorkflowError:
        return WorkflowError(f"tool {self.name!r}: {problem}", option=option)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.fn(*args, **kwargs)

    @cached_property
    def definition(self) -> Block:
        """The tool as the API is told of it."""
        description = self.description or inspect.getdoc(_source_of(self.fn)) or ""
        return {
            "name": self.name,
            "description": sendable(description),
            "input_schema": with_tags_required(self._schema),
        }

    @cached_property
    def takes(self) -> Shape:
        """The shape of its arguments."""
        return self._input.shape

    @cached_property
    def returns(self) -> OutputType | None:
        return described(return_hint(self.fn))

    @cached_property
    def takes_deps(self) -> bool:
        return DEPS in inspect.signature(self.fn).parameters

    @cached_property
    def takes_key(self) -> bool:
        return self.writes and IDEMPOTENCY_KEY in inspect.signature(self.fn).parameters

    @property
    def calls_models(self) -> bool:
        return False

    @property
    def inner_tools(self) -> Sequence["Tool[..., Any]"]:
        """The tools that can run within a call of this one."""
        return ()

    @property
    def code(self) -> object:
        """Equal for two tools that do the same, such as one function in two loads of a workflow's module."""
        if inspect.isfunction(self.fn) and not self.fn.__closure__:
            return self.fn.__code__.co_filename, self.fn.__code__
        return self.fn

    def pin(self) -> Any:
        """What a call that is under way depends on, as JSON data."""
        return [essence(self._schema), self.writes, self.idempotent, type(self).__name__]

    def parse(self, arguments: Any) -> dict[str, Any]:
        """Validate what a model sent, and give the keyword arguments for the function."""
        try:
            parsed = self._input.validate(arguments, by_name=True)
            values = ((key, getattr(parsed, key)) for key in parsed.model_fields_set)
            given = {key: materialized(value) for key, value in values if type(value) not in (str, int, bool)}
        except ValidationError as error:
            raise ToolError(f"bad arguments: {summarize(error)}") from None
        except Exception as error:  # pydantic lets through what a validator raises, other than a ValueError.
            raise ToolError(f"bad arguments: {error}") from error
        if given and not all(map(is_finite, parts_of(given))):
            raise ToolError("bad arguments: numbers must be finite")
        return {name: given.get(key, getattr(parsed, key)) for key, name in self._parameter_names.items()}

    def fingerprint(self, parsed: Arguments) -> str:
        """The same for any two calls that mean the same, however their arguments were spelled."""
        return FINGERPRINT_PREFIX + digest(self.name, identity(parsed))

    @cached_property
    def _schema(self) -> Schema:
        schema = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        del schema["title"]
        return dict(sendable(schema))

    @cached_property
    def _input(self) -> JsonInput:
        return JsonInput(TypeAdapter(self._arguments))

    @cached_property
    def _parameter_names(self) -> dict[str, str]:
        return {key: field.alias or key for key, field in self._arguments.model_fields.items()}

    @cached_property
    def _arguments(self) -> type[BaseModel]:
        notes = {
            note.arg_name: note.description for note in docstring_parser.parse(_source_of(self.fn).__doc__ or "").params
        }
        hidden = {
            DEPS,
            *([IDEMPOTENCY_KEY] if self.takes_key else ()),
            *(self.fn.keywords if isinstance(self.fn, partial) else ()),
        }
        parameters = [p for p in inspect.signature(self.fn).parameters.values() if p.name not in hidden]
        # The fields go by aliases, so that a parameter may be called `json`, `schema` or `copy`. Their own names are
        # accepted too, so they must be ones that no parameter can have.
        fields: dict[str, Any] = {f"parameter {p.name}": self._field(p, notes.get(p.name)) for p in parameters}
        return create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)

    def _field(self, parameter: inspect.Parameter, note: str | None) -> tuple[Any, Any]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise self.fault(f"parameter {parameter.name!r} cannot be passed by name")
        if parameter.name == "self":
            raise self.fault("make a tool of a bound method, as in tool(writes=False)(shop.lookup)")
        if parameter.annotation is parameter.empty:
            raise self.fault(f"parameter {parameter.name!r} needs a type annotation")
        field = Field(alias=parameter.name, description=note) if note else Field(alias=parameter.name)
        default = ... if parameter.default is parameter.empty else parameter.default
        return Annotated[_resolve(parameter.annotation, self.fn), field], default


def tool(
    *_bare: Never,  # So that a bare @tool is told that `writes` is missing.
    writes: bool,
    edits: bool = False,
    name: str | None = None,
    description: str | None = None,
    timeout: float = 60,
    repeatable: bool = False,
    idempotent: bool = False,
    facts: Sequence[str] = (),
    fields: Sequence[str] | None = None,
    max_result_bytes: int = MAX_RESULT_BYTES,
) -> Callable[[Callable[P, R]], Tool[P, R]]:
    """Make a tool of a typed function, sync or async.

    A parameter named `deps` gets the run's. In a write, one named `idempotency_key` gets a text that is the same for
    each attempt at one call. Models are shown neither.

    Args:
        writes: Whether the tool changes anything. A write needs an allow rule or an approval, and runs at most once.
        edits: Marks a write that the mode `acceptEdits` lets run.
        name: What the model calls it. By default the function's name.
        description: What the model is told of it. By default the docstring.
        timeout: Seconds to wait for it. A write that takes longer pauses the run as `in_doubt`.
        repeatable: Lets one run make the same write with the same arguments again.
        idempotent: A second call with the same key does no harm, so one with no known outcome is made again.
        facts: Fields of the result that later steps and edges see as confirmed facts.
        fields: The only fields of the result that models see, such as `items.sku`. By default all.
        max_result_bytes: The most of a result that models see. A mark shows where it was cut.
    """

    def decorate(fn: Callable[P, R]) -> Tool[P, R]:
        return Tool(
            fn,
            name=name or getattr(_source_of(fn), "__name__", ""),
            writes=writes,
            edits=edits,
            description=description,
            timeout=timeout,
            repeatable=repeatable,
            idempotent=idempotent,
            facts=facts,
            fields=fields,
            max_result_bytes=max_result_bytes,
        )

    return decorate


def can_write(tool: Tool[..., object]) -> bool:
    """Itself, or through the tools of a subagent."""
    return any(each.writes for each in (tool, *tool.inner_tools))


def return_hint(fn: Callable[..., Any]) -> Any:
    """A function's return annotation, or `Any` if it has none that can be resolved."""
    try:
        return _resolve(getattr(_source_of(fn), "__annotations__", {}).get("return", Any), fn)
    except NameError:
        return Any


def _source_of(fn: Any) -> Any:
    """The function whose name, docstring and annotations describe a partial or a callable object."""
    while isinstance(fn, partial):
        fn = fn.func
    return fn if hasattr(fn, "__name__") else type(fn).__call__


def _resolve(annotation: Any, fn: Callable[..., Any]) -> Any:
    # One annotation at a time: the type of `deps` may be imported only for type checkers.
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    return get_type_hints(holder, getattr(inspect.unwrap(_source_of(fn)), "__globals__", {}), include_extras=True)[
        "hint"
    ]


def fingerprints_of(tool: Tool[..., Any], sent: Arguments, parsed: Arguments) -> list[str]:
    """Two calls are the same if they share one: with the defaults, or without, as a default may be the time."""
    try:
        whole = tool.fingerprint(parsed)
    except Unconvertible:  # Where a validator has made an object of its own, what was sent stands for it.
        parsed = {name: value if has_identity(value) else sent.get(name) for name, value in parsed.items()}
        whole = tool.fingerprint(parsed)
    given = identity({name: value for name, value in parsed.items() if name in sent}, with_defaults=False)
    return list(dict.fromkeys([whole, FINGERPRINT_PREFIX + digest(tool.name, given)]))


class _WithoutTitles(GenerateJsonSchema):
    """A title only repeats its field's name, and is paid for on every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False
