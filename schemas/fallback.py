"""Which models stand in for one that is overloaded, out of reach or retired."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tierroute.schemas.errors import OptionPath, WorkflowError
from tierroute.schemas.limits import DataPolicy
from tierroute.schemas.models import ALL_EFFORTS, Effort, Model, ModelTable
from tierroute.schemas.spec import repeats, suggest


class FallbackModel(NamedTuple):
    """A model that may answer in the place of another: the id to send, and the row that prices it."""

    id: str
    model: Model


class Fallback:
    """A `fallback` mapping that has been checked. A fallback's own fallbacks do not follow it."""

    def __init__(self, mapping: object, table: ModelTable, policy: DataPolicy | None = None) -> None:
        """Raises `WorkflowError`. Regions are left to the caller, as only a backend knows which it can keep."""
        if not isinstance(mapping, Mapping | None):
            raise _fault('expected a list of models for each model, such as {"opus": ["sonnet"]}')
        self._table = table
        self.chains: dict[str, Sequence[FallbackModel]] = {}
        """By the id that is sent for the model that they stand in for."""
        for name, names in (mapping or {}).items():
            model_id = _found(name, table, (name,)).id
            if model_id in self.chains:
                raise _fault(f"{model_id} is named twice", name)
            self.chains[model_id] = fallbacks_for(model_id, names, table, policy, at=(name,))

    def of(self, model_id: str) -> Sequence[FallbackModel]:
        """What is listed for a model's plain id holds for its dated and cloud ids too, unless they have their own."""
        if not self.chains or model_id in self.chains:
            return self.chains.get(model_id, ())
        row = self._table.find(model_id)
        return [each for each in self.chains.get(row.id if row else "", ()) if each.id != model_id]


def fallbacks_for(
    model_id: str | None, names: object, table: ModelTable, policy: DataPolicy | None = None, *, at: OptionPath = ()
) -> Sequence[FallbackModel]:
    """One model's list, checked. `at` is where it is within the option `fallback`."""
    if not isinstance(names, list | tuple):
        raise _fault(f'expected a list of models, such as ["sonnet"], not {names!r:.60}', *at)
    fallbacks = [_found(name, table, (*at, index)) for index, name in enumerate(names)]
    for index, repeated in repeats([model_id, *(each.id for each in fallbacks)]):
        problem = "cannot stand in for itself" if repeated == model_id else "is listed twice"
        raise _fault(f"{repeated} {problem}", *at, index - 1)
    allowed = [row.id for name in (policy and policy.models) or () if (row := table.find(name))]
    for index, each in enumerate(fallbacks):
        if allowed and each.model.id not in allowed:
            raise _fault(f"the data policy allows {', '.join(allowed)}, and not {each.id}", *at, index)
    return fallbacks


def nearest_effort(effort: Effort, model: Model) -> Effort | None:
    """The highest level that the model has up to this one, or else its lowest. `None` if it has no such setting."""
    levels = [level for level in ALL_EFFORTS if level in model.efforts]
    within = [level for level in levels if ALL_EFFORTS.index(level) <= ALL_EFFORTS.index(effort)]
    return within[-1] if within else next(iter(levels), None)


def _found(name: object, table: ModelTable, at: OptionPath) -> FallbackModel:
    if not (isinstance(name, str) and (row := table.find(name))):
        raise _fault(f"there is no model {name!r}; {suggest(name, table.names)}", *at)
    return FallbackModel(table.wire_id(name), row)


def _fault(problem: str, *at: str | int) -> WorkflowError:
    return WorkflowError(f"fallback: {problem}", option=("fallback", *at))
