"""Lists what each step of a workflow can take."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from tierroute.benchmarks.tune.designs.cascades import can_cascade
from tierroute.benchmarks.tune.designs.routers import build, steps_by_path
from tierroute.benchmarks.tune.search.space import Setting, Space, changed
from tierroute.router.router import Router
from tierroute.schemas.errors import InputError, WorkflowError
from tierroute.schemas.models import TIERS, Effort, Model, ModelTable
from tierroute.schemas.spec import suggest
from tierroute.steps.kinds.base import BaseStep

EFFORTS: tuple[Effort, ...] = ("low", "medium", "high")
_VOTES, _MOST_RUNGS = 3, 3


def space_of(
    router: Router[Any], *, steps: Sequence[str] | None, models: Sequence[str] | None, efforts: Sequence[Effort] | None
) -> Space:
    """Without `models`, they are the three tiers and those that the workflow has."""
    table, tuned = router.workflow.table, _tuned_steps(router, steps)
    own = [use.model for step in tuned.values() for use in step.model_uses]
    names = {table.wire_id(name): name for name in (*own, *TIERS, *(models or ()))}
    prices = {name: _price(_row(table, name)) for name in names.values()}
    offered = sorted({names[table.wire_id(name)] for name in models or prices}, key=lambda name: (prices[name], name))
    original = tuple(_setting_of(step, lambda name: names[table.wire_id(name)]) for step in tuned.values())
    space, options = Space([*tuned], [], original, prices), []
    for index, (name, step) in enumerate(tuned.items()):
        families = dict.fromkeys(_families(router, name, step, original[index], offered, prices))
        at_efforts = (_at_efforts(each, _row(table, each.model), efforts or EFFORTS) for each in families)
        valid = [each for some in at_efforts if _can_be_built(router, space, index, some[0]) for each in some]
        options.append([*dict.fromkeys([*valid, original[index]])])
    return replace(space, options=options)


def untuned(router: Router[Any]) -> list[str]:
    """The subagents, and the branches that are routers."""
    workflow = router.workflow
    agents = [name for step in workflow.steps.values() for name, tool in step.toolbox.items() if tool.calls_models]
    branches = (each for by_name in workflow.branches.values() for each in by_name.values())
    return [*dict.fromkeys(agents), *(each.label for each in branches if each.calls_models and not each.is_step)]


def audit_reviews(router: Router[Any]) -> list[str]:
    """The reviews that an edge samples. Cases cannot show their worth, which is to catch what changes later."""
    steps = router.workflow.steps
    sampled = {edge.to for step in steps.values() for edge in step.edges if edge.sample is not None}
    return [name for name, step in steps.items() if name in sampled and step.as_reviewer]


def _tuned_steps(router: Router[Any], names: Sequence[str] | None) -> dict[str, BaseStep]:
    steps = steps_by_path(router.workflow)
    known = {path: step for path, step in steps if any(use.option == "model" for use in step.model_uses)}
    if not known:
        raise InputError("the workflow has no step with a model of its own, so there is nothing to tune")
    if unknown := [name for name in names or () if name not in known]:
        raise InputError(f"steps: there is no step {unknown[0]!r} with a model; {suggest(unknown[0], known)}")
    wanted = names or {*known} - {*audit_reviews(router)} or known
    return {path: step for path, step in known.items() if path in wanted}


def _row(table: ModelTable, name: str) -> Model:
    if row := table.find(name):
        return row
    raise InputError(f"models: there is no model {name!r}; {suggest(name, table.names)}")


def _price(row: Model) -> float:
    return float(row.prices.input) + float(row.prices.output)


def _setting_of(step: BaseStep, named: Callable[[str], str]) -> Setting:
    use = next(use for use in step.model_uses if use.option == "model")
    setting, upgrade = Setting(named(use.model), use.effort, use.votes or 1), step.turn_upgrade
    return setting._replace(upgrade=named(upgrade.model), upgrade_on=tuple(upgrade.on)) if upgrade else setting


def _families(
    router: Router[Any], name: str, step: BaseStep, own: Setting, models: Sequence[str], prices: dict[str, float]
) -> Iterator[Setting]:
    yield from map(Setting, models)
    if "votes" in step.varied_options:  # A step that cannot vote says so when it is built.
        yield from (Setting(model, votes=votes) for model in models for votes in sorted({_VOTES, own.votes}))
    ladders = (each for rungs in range(2, _MOST_RUNGS + 1) for each in combinations(models, rungs))
    rising = [each for each in ladders if len({prices[model] for model in each}) == len(each)]
    if can_cascade(router, name):
        yield from (Setting(first, cascade=tuple(above)) for first, *above in rising)
    if "upgrade" in step.varied_options and step.toolbox:
        writes = ("write",) if any(tool.writes for tool in step.toolbox.values()) else ()
        for on in ((*writes, "invalid", "stuck"), (*writes, "answer", "invalid", "stuck")):
            yield from (Setting(pair[0], upgrade=pair[1], upgrade_on=on) for pair in rising if len(pair) == 2)


def _at_efforts(family: Setting, row: Model, efforts: Sequence[Effort]) -> list[Setting]:
    return [family._replace(effort=effort) for effort in efforts if effort in row.efforts] or [family]


def _can_be_built(router: Router[Any], space: Space, step: int, setting: Setting) -> bool:
    """The data policy may bar its model, or an edge may name a step that a cascade would rename."""
    try:
        build(router, space, changed(space.original, step, setting))
    except (InputError, WorkflowError):
        return False
    return True
