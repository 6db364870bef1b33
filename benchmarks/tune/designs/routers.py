"""Builds the router for a design."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tierroute.benchmarks.compare.trials.variants import variant
from tierroute.benchmarks.tune.designs.cascades import with_cascade
from tierroute.benchmarks.tune.search.space import Design, Setting, Space
from tierroute.router.router import Router
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.upgrade import Upgrade
from tierroute.steps.kinds.base import BaseStep


class Built(NamedTuple):
    """A design as a router.

    Attributes:
        origins: For each step that a cascade has copied, the name of the one that it was made from.
        changes: Those of the variant, which is made once the steps are copied.
    """

    router: Router[Any]
    origins: dict[str, str]
    changes: dict[str, Any]


def steps_by_path(workflow: Workflow, prefix: str = "") -> Iterator[tuple[str, BaseStep]]:
    """As they were written, and named as a variant names them. A branch that is a router is left out."""
    for step in workflow.spec.steps:
        yield prefix + step.name, step
        for branch in (each for each in workflow.branches[step.name].values() if each.is_step):
            yield from steps_by_path(branch.workflow, f"{prefix}{branch.label}/")


def build(original: Router[Any], space: Space, design: Design) -> Built:
    """Raises `InputError` or `WorkflowError` if the workflow cannot take it."""
    router, origins, changes = original, dict[str, str](), dict[str, Any]()
    for name, old, new in zip(space.steps, space.original, design, strict=True):
        models, copies = [new.model, *new.cascade], [name]
        if new.cascade:
            router, copies, made_from = with_cascade(router, name, models)
            origins |= {copy: origin for copy, origin in made_from.items() if copy != origin}
        for copy, model in zip(copies, models, strict=True) if new != old else ():
            options = _options(original.workflow, old, new._replace(model=model))
            changes |= {f"{copy}.{option}": value for option, value in options.items()}
    if changes and (usd := original.workflow.budget.usd) is not None:
        changes["budget.usd"] = float(usd)  # The ceiling on a run is the user's, however dear a model is.
    return Built(variant(router, changes) if changes else router, origins, changes)


def _options(workflow: Workflow, old: Setting, new: Setting) -> dict[str, Any]:
    def effort_on(model: str) -> Any:
        row = workflow.table.find(model)
        return new.effort if row and new.effort in row.efforts else None

    options: dict[str, Any] = {"model": new.model, "effort": effort_on(new.model)}
    if new.votes != old.votes:
        options["votes"] = new.votes if new.votes > 1 else None
    if new.upgrade or old.upgrade:
        options["upgrade"] = new.upgrade and Upgrade(new.upgrade, on=new.upgrade_on, effort=effort_on(new.upgrade))
    return options
