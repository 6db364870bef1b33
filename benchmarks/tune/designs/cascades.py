"""Turns a step and its check into a cascade, with the rewriter that `calibrate` uses on a file's steps."""

from dataclasses import asdict, replace
from typing import Any

from tierroute.benchmarks.calibrate.policies.policy import Cascade, Rung
from tierroute.benchmarks.calibrate.writing.steps import SignalFields, StepRewriter
from tierroute.benchmarks.calibrate.writing.template import Data, WorkflowTemplate
from tierroute.router.router import Router
from tierroute.schemas.edges import Edge
from tierroute.steps.kinds.base import BaseStep


def can_cascade(router: Router[Any], name: str) -> bool:
    """Not if it writes, since nothing undoes what a lower model wrote, nor if its check leads to another already."""
    workflow = router.workflow
    if name not in workflow.model_steps or any(tool.writes for tool in workflow.steps[name].toolbox.values()):
        return False
    if workflow.steps[name].as_reviewer or not (check := _template(router, name).check):
        return False
    after_rejection = (edge.to for edge in workflow.steps[check["name"]].edges if edge.errors and edge.to != name)
    return not any(other in workflow.model_steps for other in after_rejection)


def with_cascade(router: Router[Any], name: str, models: list[str]) -> tuple[Router[Any], list[str], dict[str, str]]:
    """The step and its check are copied for each model, but the copies do not have their models yet.

    It also gives the names of the step's copies, and for each step the name of the one that it was made from.
    """
    template = _template(router, name)
    policy = Cascade(tuple(Rung(model, on_failed_check=True) for model in models[:-1]), models[-1])
    rewritten = StepRewriter(template, policy, SignalFields("category", None, None)).steps("")
    by_name = {step.name: step for step in router.workflow.spec.steps}
    steps = [_rewired(by_name[data["origin"]], data) for data in rewritten]
    copies = [template.names_for(model, models)[name] for model in models]
    return router.with_options(steps=steps), copies, {data["name"]: data["origin"] for data in rewritten}


def wiring_of(step: BaseStep) -> Data:
    """How it is joined to other steps, as a file would say it."""
    edges = (edge for index, edge in enumerate(step.edges) if step.option_of_edge(index)[0] == "next")
    wiring = {
        "name": step.name,
        "next": [{key: value for key, value in asdict(edge).items() if value not in (None, ())} for edge in edges],
    }
    return wiring | {key: getattr(step, key) for key in ("sees", "send_back") if getattr(step, key, None) is not None}


def _template(router: Router[Any], name: str) -> WorkflowTemplate:
    """With its own `origin`, no step is taken for a tier of another and dropped."""
    steps = [wiring_of(step) | {"kind": step.kind, "origin": step.name} for step in router.workflow.spec.steps]
    return WorkflowTemplate(steps, router, name)


def _rewired(step: BaseStep, data: Data) -> BaseStep:
    before, after = wiring_of(step), data | {"next": data.get("next", [])}
    changes = {key: after[key] for key in ("name", "next", "sees", "send_back") if after.get(key) != before.get(key)}
    if "next" in changes:
        changes["next"] = [Edge(**edge) for edge in changes["next"]]
    return replace(step, **changes) if changes else step
