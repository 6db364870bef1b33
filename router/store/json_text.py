"""Entries and run listings as JSON text, for stores that keep them outside the process."""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from decimal import Decimal
from functools import cache
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from tierroute.schemas.journal import Entry, entry_codec
from tierroute.schemas.runs import RunInfo


def entry_to_json(entry: Entry) -> str:
    entry_class: type = type(entry)
    return _dumped(_encoder(entry_class), entry)


def entry_from_json(text: str | bytes) -> Entry:
    """Raises `ValueError` if it is no entry that this release knows."""
    return entry_codec().validate_python(_parsed(text))


def info_to_json(info: RunInfo) -> str:
    """Unlike the model's own JSON, it keeps the cost exact, and has `spend`."""
    lines = [[str(each) if type(each) is Decimal else each for each in line] for line in info.spend or ()]
    spend = None if info.spend is None else lines
    return _dumped(to_json, vars(info) | {"cost_usd": str(info.cost_usd), "spend": spend})


def info_from_json(text: str | bytes) -> RunInfo:
    try:
        return RunInfo.model_validate_json(text)
    except ValueError:  # That is far quicker, but gives up on some arguments of a pending call.
        return RunInfo.model_validate(_parsed(text))


@cache
def _encoder(entry_class: type) -> Callable[[Any], bytes]:
    """One class's own serializer writes the same text as that of the union of all entries, in half the time."""
    return TypeAdapter[Any](entry_class).serializer.to_json


def _dumped(dump: Callable[[Any], bytes], value: Any) -> str:
    try:
        return dump(value).decode()
    except PydanticSerializationError:  # It gives up on deep nesting and on half a surrogate pair.
        return json.dumps(value, default=_one_level)


def _one_level(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return dict(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return to_jsonable_python(value)


def _parsed(text: str | bytes) -> Any:
    """pydantic's parser refuses nesting that its serializer writes, and `int` refuses very long numbers."""
    return json.loads(text, parse_int=lambda digits: int(Decimal(digits)))
