"""A workflow with other models, prompts, tools or limits, without another file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any, TypeVar

from tierroute.benchmarks.compare.trials.step_options import options_of, with_option
from tierroute.router.router import Router
from tierroute.router.workflow.graph import Workflow, branches_of
from tierroute.router.workflow.subagent import Subagent
from tierroute.schemas.errors import InputError, WorkflowError
from tierroute.schemas.limits import Budget
from tierroute.schemas.models import Model, thinking_off
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.spec import exact, suggest
from tierroute.steps.kinds.base import BaseStep, ModelUse
from tierroute.steps.tools.tool import Tool

T = TypeVar("T")

_BUDGET_OPTIONS = ("budget.usd", "budget.tokens", "budget.turns", "budget.seconds")
_OPTIONS_OF_ALL = ("model", "effort", "thinking", "max_tokens")


def variant(router: Router[T], changes: Mapping[str, Any]) -> Router[T]:
    """A copy of a router with some options changed, as in `{"resolve.model": "haiku"}`.

    A key is `STEP.model`, `STEP.effort`, `STEP.max_tokens`, `STEP.votes`, `STEP.prompt` or `STEP.budget.FIELD`.
    A loop also has `STEP.permissions.mode`, and `STEP.tools`: a list of tools, or of names of its own. Names that
    begin with `-` mean all but those. `budget.FIELD` and `permissions.mode` are the run's.
    `STEP.thinking` turns that on or off. A loop's `STEP.upgrade` takes an `Upgrade`, a model or `None`, and
    `STEP.upgrade.FIELD` changes one of its options.
    `*` is every step with a model, those of subagents too, and `*.model` gives a single-model baseline, which
    has no fallbacks and no upgrades.
    A step within a branch goes by its path, as in `extract/read.model` or `checks/guard/sort.effort`.
    Each option of a step of your own can be changed too, as in `vote.votes`.
    A dearer model raises dollar budgets by as much as it is dearer, unless they are given as well.
    """
    workflow = router.workflow
    for key in sorted(changes, key=_place_in_order):
        try:
            workflow, _ = _with(workflow, key, changes[key])
        except WorkflowError as error:
            raise InputError(f"{key}={changes[key]!s:.80}: {error}") from None
    spec = workflow.spec
    return router.with_options(
        steps=spec.steps, budget=spec.budget, fallback=spec.fallback, permissions=spec.permissions
    )


def _place_in_order(key: str) -> tuple[bool, ...]:
    """Models come first, so that a budget that is given is not scaled, and those for all steps before one's.

    An upgrade is added before its loop's model is made cheaper, so that a budget that paid for it is not scaled.
    """
    is_upgrade = key.endswith(".upgrade")
    return not (is_upgrade or key.endswith(("model", "models"))), not key.startswith("*"), not is_upgrade


def _with(workflow: Workflow, key: str, value: Any) -> tuple[Workflow, Decimal | None]:
    """The changed workflow, and how many times dearer a model has become if one is what changed."""
    if key in _BUDGET_OPTIONS:
        return Workflow(replace(workflow.spec, budget=replace(workflow.budget, **{key.partition(".")[2]: value}))), None
    if key == "permissions.mode":
        return Workflow(replace(workflow.spec, permissions=replace(workflow.permissions, mode=value))), None
    name, _, option = key.partition(".")
    option = "budget.usd" if option == "budget" else option
    _require_variable(workflow, key, name, option)
    steps, rises = [], []
    for step in workflow.spec.steps:
        if name == "*":
            step = step.with_tools(partial(_subagent_with, f"*.{option}", value))
        if name == step.name or (name == "*" and step.model_uses):
            step, rise = _step_with(workflow, step, option, value, is_for_all=name == "*")
            rises += [rise] if rise else []
        elif workflow.branches[step.name]:
            step, rise = _branches_with(workflow.steps[step.name], key, value)
            rises += [rise] if rise else []
        steps.append(step)
    budget = _scaled(workflow.budget, max(rises, default=Decimal(1))) if rises or option == "model" else workflow.budget
    fallback = None if key == "*.model" else workflow.spec.fallback
    return Workflow(replace(workflow.spec, steps=steps, budget=budget, fallback=fallback)), max(rises, default=None)


def _branches_with(step: BaseStep, key: str, value: Any) -> tuple[BaseStep, Decimal | None]:
    branches, rises = branches_of(step), []
    for name, branch in branches.items():
        if key.startswith(("*.", f"{branch.label}/")):
            changed, rise = _with(branch.workflow, key.removeprefix(f"{branch.label}/"), value)
            branches[name] = replace(branch, workflow=changed)
            rises += [rise] if rise else []
    step = step.with_branches(lambda name, _: branches[name])
    return (step.with_option("budget", _scaled(step.limits, max(rises))), max(rises)) if rises else (step, None)


def _varied_options(workflow: Workflow) -> dict[str, Sequence[str]]:
    options: dict[str, Sequence[str]] = {
        name: options_of(step) for name, step in workflow.steps.items() if step.varied_options
    }
    for branch in (branch for by_name in workflow.branches.values() for branch in by_name.values()):
        options |= {f"{branch.label}/{name}": each for name, each in _varied_options(branch.workflow).items()}
    return options


def _require_variable(workflow: Workflow, key: str, name: str, option: str) -> None:
    options = _varied_options(workflow)
    if name != "*" and name not in options:
        raise InputError(f"{key}: there is no step {name!r} with a model; {suggest(name, options)}")
    known = [*(each for each in options.get(name, _OPTIONS_OF_ALL) if each != "budget"), *_BUDGET_OPTIONS]
    if option not in known:
        raise InputError(f"{key}: {option!r} cannot be varied; {suggest(option, known)}")


def _step_with(
    workflow: Workflow, step: BaseStep, option: str, value: Any, *, is_for_all: bool
) -> tuple[BaseStep, Decimal | None]:
    """The changed step, and how many times dearer its models have become if they are what changed."""
    if option in _BUDGET_OPTIONS:
        return step.with_option("budget", replace(step.limits, **{option.partition(".")[2]: value})), None
    is_baseline = is_for_all and option == "model"
    changed = step.with_only_model(value) if is_baseline else with_option(step, option, value)
    uses = [use for use in changed.model_uses if is_baseline or use.option == option]
    if not uses:
        return changed, None
    changed = _without_refused_options(workflow, changed, uses)
    pairs = [(old.model, new.model) for old in step.model_uses for new in uses if old.option == new.option]
    if step.turn_upgrade or changed.turn_upgrade:  # Two models share the budget, which was sized for the dearer.
        dearest = max((use.model for use in step.model_uses), key=lambda model: _row(workflow, model).prices.output)
        pairs = [(dearest, new.model) for new in uses]
    rise = max((_rise(_row(workflow, old), _row(workflow, new)) for old, new in pairs), default=Decimal(1))
    return changed.with_option("budget", _scaled(step.limits, rise)), rise


def _without_refused_options(workflow: Workflow, step: BaseStep, new_uses: Sequence[ModelUse]) -> BaseStep:
    for use in new_uses:
        effort = use.effort if use.effort in _row(workflow, use.model).efforts else None
        if effort != use.effort:
            step = step.with_option("upgrade.effort" if use.option == "upgrade" else "effort", None)
        if not use.thinking and not thinking_off(workflow.table.wire_id(use.model), effort):
            step = step.with_option("thinking", True)
    return step


def _subagent_with(key: str, value: Any, tool: Tool[..., Any]) -> Tool[..., Any]:
    return replace(tool, workflow=_with(tool.workflow, key, value)[0]) if isinstance(tool, Subagent) else tool


@exact_arithmetic
def _rise(before: Model, after: Model) -> Decimal:
    """A budget that was sized for Haiku would not let Opus say a word, and Opus would count as wrong."""
    old, new = before.prices, after.prices
    ratios = [exact(now) / exact(then) for then, now in ((old.input, new.input), (old.output, new.output)) if then]
    return max([Decimal(1), *ratios])


@exact_arithmetic
def _scaled(budget: Budget, factor: Decimal) -> Budget:
    return budget if budget.usd is None else replace(budget, usd=round(exact(budget.usd) * factor, 9))


def _row(workflow: Workflow, model: Any) -> Model:
    if row := workflow.table.find(str(model)):
        return row
    raise InputError(f"there is no model {model!r}; {suggest(model, workflow.table.names)}")
