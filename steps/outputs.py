"""The type of a step's output: how to ask a model for it, read it from a reply, and store it."""

import json
from functools import cached_property
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from tierroute.schemas.errors import summarize
from tierroute.steps.plain import is_finite, sendable, to_json
from tierroute.steps.shapes import ANYTHING, Schema, Shape
from tierroute.steps.wire_schema import UnusableSchema, wire_schema

WHOLE = "output"
"""What an output with no fields is called: on the wire, where the root must be an object, and in edges."""


class InvalidOutput(ValueError):
    """The message is written for the model that gets to repair it."""


class OutputType:
    """Wraps any type that pydantic can validate. `str` means free text."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.is_text = annotation is str
        self.name = "text" if self.is_text else getattr(annotation, "__name__", str(annotation))
        if isinstance(annotation, str | dict | list | tuple):
            raise UnusableSchema("expected a type, such as a pydantic model or a Literal")
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self._schema = self._adapter.json_schema()
        except PydanticUserError:
            raise UnusableSchema(f"pydantic cannot describe {self.name} as JSON") from None

    @cached_property
    def shape(self) -> Shape:
        """The shape of what `dump` gives."""
        return Shape.of(
            self._adapter.json_schema(mode="serialization", by_alias=False, schema_generator=_MoneyAsNumbers)
        )

    @cached_property
    def accepts(self) -> Shape:
        """The shape of what validates."""
        return Shape.of(self._schema)

    @cached_property
    def wire(self) -> Schema | None:
        """The schema to send, or `None` for text."""
        if self.is_text:
            return None
        schema = wire_schema(self._schema)
        if self._has_fields:
            return schema
        return {"type": "object", "properties": {WHOLE: schema}, "required": [WHOLE], "additionalProperties": False}

    @cached_property
    def _has_fields(self) -> bool:
        return [form.get("type") for form in self.accepts.forms] == ["object"]

    def read(self, texts: list[str]) -> Any:
        """The value in a reply, given the texts of its blocks."""
        written = [text for text in texts if text.strip()]
        if not written:
            raise InvalidOutput("the reply was empty")
        if self.is_text:
            return "".join(texts)
        try:
            data = sendable(json.loads(written[-1]))  # Server tools put their prose in earlier blocks.
        except (ValueError, RecursionError):
            raise InvalidOutput("the reply was not JSON") from None
        if not self._has_fields and isinstance(data, dict) and WHOLE in data:
            data = data[WHOLE]
        return self._validate(_respell(data, self.accepts))

    def dump(self, value: Any) -> Any:
        return sendable(self._adapter.dump_python(value, mode="json", by_alias=False))

    def restore(self, data: Any) -> Any:
        """The value for what `dump` gave, this type's or a compatible one's."""
        return self._validate(data, by_name=True, extra="ignore")

    def adopt(self, value: Any, data: Any) -> Any:
        """Hold another step's output to this type, leaving it as it is if it already has it."""
        return value if type(value) is self.annotation else self.restore(data)

    def _validate(self, data: Any, **options: Any) -> Any:
        try:
            value = self._adapter.validate_json(to_json(data), **options)
        except ValidationError as error:
            raise InvalidOutput(summarize(error)) from None
        if not is_finite(self._adapter.dump_python(value)):
            raise InvalidOutput("numbers must be finite")
        return value


class _MoneyAsNumbers(GenerateJsonSchema):
    """A Decimal is stored as text, and edges test it as a number."""

    def decimal_schema(self, schema: Any) -> Schema:
        return {"type": "number"}


def described(annotation: Any) -> OutputType | None:
    """The type behind a function's return annotation, if it says anything that can be checked."""
    try:
        return None if annotation in (Any, object, None, type(None)) else OutputType(annotation)
    except UnusableSchema:
        return None


def shape_of(output: OutputType | None) -> Shape:
    return output.shape if output else ANYTHING


def _respell(data: Any, shape: Shape) -> Any:
    """Models before 5.6 can return an enum's value in another letter case."""
    if isinstance(data, dict):
        return {name: _respell(value, shape.field(name)) for name, value in data.items()} if shape.fields else data
    if isinstance(data, list):
        return [_respell(item, shape.items) for item in data] if shape.items else data
    if isinstance(data, str) and not shape.admits(data):
        spellings = (choice for choice in shape.listed if str(choice).casefold() == data.casefold())
        return next((choice for choice in spellings if isinstance(choice, str)), data)
    return data
