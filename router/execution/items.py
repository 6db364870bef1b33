"""Finds the Python value of the item that a branch works on. The journal has it only as JSON data."""

from collections.abc import Mapping, Sequence
from typing import Any

from tierroute.router.run.scope import AgentScope
from tierroute.steps.edges.references import ITEM, MISSING
from tierroute.steps.outputs.output_type import WHOLE
from tierroute.steps.state.run_state import RunState


def item_of(branch: RunState, caller: AgentScope) -> Any:
    """As the step that made the list typed it. Where no step did, as with a fact, it is the data."""
    if branch.branch is None or branch.branch.over is None:
        return caller.item
    head, *fields = branch.branch.over.split(".")
    value = _source(head, caller, before=branch.header.position)
    for name in () if fields == [WHOLE] and isinstance(value, list | tuple) else fields:
        value = value.get(name, MISSING) if isinstance(value, Mapping) else getattr(value, name, MISSING)
    index, items = branch.place[-1], getattr(value, "root", value)
    return items[index] if isinstance(items, list | tuple) and index < len(items) else branch.item


def _source(head: str, caller: AgentScope, *, before: int) -> Any:
    """The output that stood when the branch began. A held write is released when later ones may have replaced it."""
    scopes: Sequence[AgentScope] = caller.lineage[-len(caller.state.enclosing) :]
    for scope in reversed(scopes):
        for done in reversed(scope.state.finished):
            if done.position < before and done.has_output and head in (done.step, "previous"):
                return scope.view.output_of(done).value
    return caller.item if head == ITEM else MISSING
