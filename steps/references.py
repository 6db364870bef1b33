"""Looks up dotted paths, such as `triage.action` or `facts.price`, in a run's state."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from tierroute.schemas.edges import Ref
from tierroute.schemas.journal import StepFinished
from tierroute.steps.outputs import WHOLE
from tierroute.steps.state import RunState

MISSING: Final = object()


def resolve(template: Any, state: RunState) -> Any:
    """Fill in every `Ref` within a value. An entry whose reference is missing is left out."""
    if isinstance(template, Ref):
        return _look_up(template, state)
    if isinstance(template, Mapping):
        filled = {key: resolve(value, state) for key, value in template.items()}
        return {key: value for key, value in filled.items() if value is not MISSING}
    if isinstance(template, list | tuple):
        return [value for item in template if (value := resolve(item, state)) is not MISSING]
    return template


def references_in(template: Any) -> Iterator[Ref]:
    if isinstance(template, Ref):
        yield template
    elif isinstance(template, Mapping | list | tuple):
        for item in template.values() if isinstance(template, Mapping) else template:
            yield from references_in(item)


def field_of(done: StepFinished | None, fields: Sequence[str]) -> Any:
    """A field of a step's output. A review also has `verdict`, and an output with no fields is called `output`."""
    if done is None or not done.has_output:
        return MISSING
    if done.judgement and list(fields) == ["verdict"]:
        return done.judgement.verdict
    if list(fields) == [WHOLE] and not isinstance(done.output, dict):
        return done.output
    return descend(done.output, fields)


def descend(data: Any, fields: Sequence[str]) -> Any:
    for name in fields:
        data = data.get(name, MISSING) if isinstance(data, dict) else MISSING
    return data


def _look_up(ref: Ref, state: RunState) -> Any:
    head, *fields = ref.path.split(".")
    match head:
        case "message":
            return state.message_text
        case "facts":
            return descend(state.fact_values, fields)
        case "previous":
            return field_of(state.standing, fields)
        case "error":
            error = next((done.error for done in reversed(state.finished) if done.error), None)
            return descend(error.model_dump(), fields) if error else MISSING
    return field_of(state.outputs.get(head), fields)
