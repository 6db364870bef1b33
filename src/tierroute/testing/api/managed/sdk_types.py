"""Holds what the simulator takes and sends to the types of the installed SDK, which are generated from the API's."""

from functools import cache
from importlib import import_module
from typing import Any, get_args

from pydantic import ValidationError

from tierroute.schemas.errors import summarize
from tierroute.testing.wire.blocks import Json
from tierroute.testing.wire.errors import Rejected


def checked(data: Json, type_name: str) -> Json:
    """`type_name` is within `anthropic.types.beta`. Raises `Rejected`."""
    return _checked(data, _sdk_type(type_name))


def checked_event(event: Json) -> Json:
    if (model := _event_types().get(event.get("type"))) is None:
        raise Rejected(f"events: there is no type {event.get('type')!r}")
    return _checked(event, model)


def check_params(body: Json, type_name: str) -> None:
    """Only the names. The values are checked in the resource that is made of them."""
    params = _sdk_type(type_name)
    if unknown := body.keys() - params.__annotations__.keys():
        raise Rejected(f"{min(unknown)}: Extra inputs are not permitted")


def _checked(data: Json, model: Any) -> Json:
    try:
        model.model_validate(_without_schemas(data), extra="forbid")
    except ValidationError as error:
        raise Rejected(f"not a {model.__name__}: {summarize(error)}") from None
    return data


def _without_schemas(data: Any) -> Any:
    """A tool's schema may have any keyword, so only its `type` is checked."""
    if isinstance(data, list):
        return [_without_schemas(each) for each in data]
    if not isinstance(data, dict):
        return data
    if data.get("type") == "custom" and isinstance(schema := data.get("input_schema"), dict):
        return data | {"input_schema": {"type": schema.get("type")}}
    return {name: _without_schemas(value) for name, value in data.items()}


def _sdk_type(name: str) -> Any:
    package, _, attribute = f"anthropic.types.beta.{name}".rpartition(".")
    return getattr(import_module(package), attribute)


@cache
def _event_types() -> dict[Any, Any]:
    union = get_args(_sdk_type("sessions.BetaManagedAgentsSessionEvent"))[0]
    return {get_args(model.model_fields["type"].annotation)[0]: model for model in get_args(union)}
