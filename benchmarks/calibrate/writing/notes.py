"""What the reviewer of a written workflow should look at, which also heads its file."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tierroute.benchmarks.calibrate import words
from tierroute.benchmarks.calibrate.policies.policy import Cascade, Policy
from tierroute.benchmarks.calibrate.report import CalibrationReport
from tierroute.benchmarks.calibrate.writing.template import Data, WorkflowTemplate
from tierroute.router.readers.files import read_bytes
from tierroute.router.router import Router
from tierroute.router.workflow.graph import Workflow


def policy_notes(result: CalibrationReport, router: Router[Any], template: WorkflowTemplate) -> Iterator[str]:
    workflow, policy = router.workflow, result.chosen.policy
    if result.simulated:
        yield words.SIMULATED
    if template.check and result.chosen.rejected:
        yield (
            f"{template.check['name']!r} stays on every model. In {result.chosen.rejected:,} of {result.cases:,} cases "
            "it rejects an answer that the figures count as right, so expect that many fewer, or loosen it."
        )
    if (
        isinstance(policy, Cascade)
        and any(rung.learned for rung in policy.rungs)
        and not _ends_runs(template, workflow)
    ):
        yield (
            f"The learned check reads the answer of {template.name!r}, but a run can end with another step's. If that "
            "is what the table has, the check learned from the wrong answers: calibrate --without output."
        )
    yield from _what_is_left_out(template)
    if others := [name for name in workflow.model_steps if name not in template.replaced]:
        yield (
            f"These steps keep their models: {', '.join(others)}. So the table's figures are not this workflow's. "
            "Measure it with `tierroute compare` before you trust it."
        )
    if any(template.on_model(model).get("budget") != template.answer.get("budget") for model in policy.models):
        yield "A dearer model's step has a budget that is as much larger as the model is dearer."
    if workflow.spec.budget and workflow.spec.budget.usd is not None:
        yield "The run's budget is unchanged. See that it has room for the dearest way through."
    if isinstance(policy, Cascade) and any(tool.writes for tool in workflow.steps[template.name].toolbox.values()):
        yield f"{template.name!r} has tools that write. What a lower model wrote is not undone when a case moves up."


def _what_is_left_out(template: WorkflowTemplate) -> Iterator[str]:
    if moves := template.moves_between_tiers():
        yield f"The policy replaces these edges. If one is a rule of yours, put it back: {'; '.join(moves)}."
    for step in template.steps:
        if step["name"] in template.replaced and step.get("upgrade"):
            yield f"The upgrade of {step['name']!r} is left out, as each model in the table worked alone."


def _ends_runs(template: WorkflowTemplate, workflow: Workflow) -> bool:
    """Whether a run ends with what the routed step wrote, which is then what a comparison took for its answer."""
    makers = (maker for name in workflow.steps if workflow.can_end(name) for maker in workflow.producers_after(name))
    return all(maker.name in template.replaced and (maker.model_uses or not maker.output_type) for maker in makers)


def renaming_notes(policy: Policy, template: WorkflowTemplate, data: Data, out: Path) -> Iterator[str]:
    if len(policy.models) == 1:
        return
    if template.reviews:
        yield f"Work that a review sends back goes to {policy.models[-1]}."
    # Building the workflow finds a stale name in the file, but not one in code.
    code = read_bytes(out.parent / data["module"].replace("\\", "/")) if "module" in data else b""
    for name in sorted(template.replaced):
        if any(f"{quote}{name}{quote}".encode() in code for quote in "'\""):
            yield f"{data['module']} mentions {name!r}, which is no step's name any more. In a check, use ctx.previous."


def header_comment(
    result: CalibrationReport, source: Path, notes: list[str], *, is_whole_policy: bool, has_check: bool
) -> str:
    facts = words.facts(result)
    labels = ("Policy", "Target", "Held out", "Accuracy", "Cost") if is_whole_policy else ("Policy",)
    is_as_measured = is_whole_policy and not (has_check and result.chosen.rejected)
    said = [f"{label}: {facts[label]}." for label in labels if is_as_measured or label != "Target"]
    if not is_as_measured:
        said.append(f"The target, {words.target(result)}, is not shown to be met by this workflow.")
    elif not result.target_met:
        said.insert(0, f"{words.doubt(result)} Check it on new cases with `tierroute compare` before you rely on it.")
    paragraphs = [f"Written by `tierroute calibrate` from {source.name}, for review.", *said, *notes]
    # A name from the table must not be able to end its comment.
    plain = ("".join(char if char.isprintable() else " " for char in each) for each in paragraphs)
    return "".join(f"# {line}\n" for each in plain for line in textwrap.wrap(each, 118))
