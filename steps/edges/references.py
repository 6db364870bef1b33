"""Looks up dotted paths, such as `triage.action` or `facts.price`, in a run's state."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Final

from tierroute.schemas.edges import Ref
from tierroute.schemas.journal import StepFinished
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.outputs.majority import AGREEMENT
from tierroute.steps.outputs.output_type import WHOLE
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.conversion import is_gap

MISSING: Final = object()
BY_FALLBACK = "by_fallback"
ITEM = "item"


def resolve(template: Any, state: RunState) -> Any:
    """Fill in every `Ref` within a value. One that is missing fails the step, or is left out if it is optional."""
    if isinstance(template, Ref):
        if (value := look_up(template, state)) is MISSING and not template.optional:
            raise StepFailed("error_tool", f"the reference {template.path!r} has no value")
        return value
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
    """A field of a step's output. One with no fields is called `output`.

    A review adds `verdict` and `by_fallback`, and votes add `agreement`.
    """
    if done is None or not done.has_output:
        return MISSING
    own_fields = done.output if isinstance(done.output, dict) else ()
    if done.tally and list(fields) == [AGREEMENT]:
        return done.tally.agreement
    if done.judgement and means_verdict(fields, own_fields):
        return done.judgement.verdict
    if done.judgement and list(fields) == [BY_FALLBACK] and BY_FALLBACK not in own_fields:
        return done.judgement.by_fallback
    if list(fields) == [WHOLE] and not isinstance(done.output, dict):
        return done.output
    return descend(done.output, fields)


def means_verdict(fields: Sequence[str], own_fields: Collection[str]) -> bool:
    """A draft can have a field `verdict` of its own, so the review's also goes by `judgement`."""
    return list(fields) in (["verdict"], ["judgement"]) and fields[0] not in own_fields


def descend(data: Any, fields: Sequence[str]) -> Any:
    for name in fields:
        if is_gap(data):  # Its fields are unknown, which is not the same as missing.
            break
        data = data.get(name, MISSING) if isinstance(data, dict) else MISSING
    return data


def look_up(ref: Ref, state: RunState) -> Any:
    head, *fields = ref.path.split(".")
    within = state.enclosing[::-1]
    match head:
        case "message":
            return state.message_text
        case "facts":
            return descend(state.facts.values, fields)
        case "facts_block":
            return [fact.model_dump() for fact in state.facts.block]
        case "previous":
            return field_of(next((each.last_outcome for each in within if each.last_outcome), None), fields)
        case "error":
            error = next((done.error for each in within for done in reversed(each.finished) if done.error), None)
            return descend(error.model_dump(), fields) if error else MISSING
    done = next((each.outputs[head] for each in within if head in each.outputs), None)
    if done is None and head == ITEM and state.has_item:
        return descend(state.item, fields)
    return field_of(done, fields)
