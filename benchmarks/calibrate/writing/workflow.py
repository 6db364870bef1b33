"""Writes a calibrated policy as a new workflow file, which is built once to prove that it is sound."""

from contextlib import ExitStack
from pathlib import Path

from tierroute.benchmarks.calibrate.report import CalibrationReport
from tierroute.benchmarks.calibrate.writing.files import as_yaml, create
from tierroute.benchmarks.calibrate.writing.notes import header_comment, policy_notes, renaming_notes
from tierroute.benchmarks.calibrate.writing.relocation import relocate
from tierroute.benchmarks.calibrate.writing.steps import SignalFields, StepRewriter
from tierroute.benchmarks.calibrate.writing.template import WorkflowTemplate
from tierroute.router.loader.yaml_document import YamlDocument
from tierroute.router.router import Router
from tierroute.schemas.errors import InputError, WorkflowError


def require_routable(source: Path, step: str | None) -> None:
    """Raises what no policy could get past, so that nobody waits for a search to learn of it."""
    router = Router.from_file(source)
    WorkflowTemplate(YamlDocument(source).data["steps"], router, step)


def write_workflow(
    result: CalibrationReport, source: Path, out: Path, step: str | None, fields: SignalFields
) -> list[str]:
    policy, router, data = result.chosen.policy, Router.from_file(source), YamlDocument(source).data
    relocate(data, source.parent, out.parent)
    template = WorkflowTemplate(data["steps"], router, step)
    rewrite = StepRewriter(template, policy, fields)
    steps, learned_models = rewrite.steps(out.stem), rewrite.learned_models(out.stem)
    notes = [*policy_notes(result, router, template), *renaming_notes(policy, template, data, out)]
    heading = header_comment(
        result,
        source,
        notes,
        is_whole_policy=router.workflow.model_steps.keys() <= {*template.replaced},
        has_check=bool(template.check),
    )
    with ExitStack() as undo:
        create(out, heading + as_yaml(data | {"steps": steps}), undo)
        for name, model in learned_models.items():
            create(out.with_name(name), "", undo)
            model.save(out.with_name(name))
        try:
            Router.from_file(out)
        except WorkflowError as error:
            raise InputError(
                f"{source} cannot take this policy, which copies {template.name!r} for each model under a new name: "
                f"step {error.step!r}: {error.problem}"
            ) from None
        undo.pop_all()
    return notes
