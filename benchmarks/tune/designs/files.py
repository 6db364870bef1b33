"""Writes a tuned router as a file: the original's workflow file with what differs, or else a variant in Python."""

import runpy
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from tierroute.benchmarks.calibrate.writing.files import as_yaml
from tierroute.benchmarks.calibrate.writing.relocation import relocate
from tierroute.benchmarks.calibrate.writing.template import Data
from tierroute.benchmarks.tune.designs.cascades import wiring_of
from tierroute.benchmarks.tune.designs.replacing import Heading, drafted
from tierroute.benchmarks.tune.designs.routers import Built, steps_by_path
from tierroute.benchmarks.tune.designs.variant_code import variant_code
from tierroute.router.loader.yaml_document import YamlDocument
from tierroute.router.router import Router
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.errors import InputError
from tierroute.steps.kinds.base import BaseStep

_BESIDE_MODEL = ("effort", "votes", "upgrade")


def write_tuned(source: Path, out: Path, original: Router[Any], tuned: Built, heading: Heading) -> None:
    """It is read back, to prove that it is the design that was tested."""
    data, mismatch = YamlDocument(source).data, f"{source} is not the workflow that was tuned, or it has changed since"
    if [step["name"] for step in data["steps"]] != [*original.workflow.steps]:
        raise InputError(mismatch)
    relocate(data, source.parent, out.parent)
    data["steps"] = _steps(data["steps"], original.workflow, tuned.router.workflow, tuned.origins)
    with drafted(out, heading, as_yaml(data)) as draft:
        if _outline(Router.from_file(draft).workflow) != _outline(tuned.router.workflow):
            raise InputError(mismatch)


def write_variant(out: Path, original: Router[Any], tuned: Built, heading: Heading) -> None:
    with drafted(out, heading, variant_code(original, tuned)) as draft:
        if _outline(runpy.run_path(str(draft))["tuned"](original).workflow) != _outline(tuned.router.workflow):
            raise InputError("the tuned router cannot be written as code, since an edge tests a value that is not JSON")


def raised_budgets(original: Router[Any], tuned: Built) -> Iterator[tuple[str, Any]]:
    """The steps whose dollar budget has gone up with their model's price, and that budget."""
    before = dict(steps_by_path(original.workflow))
    for path, step in steps_by_path(tuned.router.workflow):
        if step.limits.usd and float(step.limits.usd) > float(before[tuned.origins.get(path, path)].limits.usd or 0):
            yield path, step.limits.usd


def _steps(written: Sequence[Data], before: Workflow, after: Workflow, origins: dict[str, str]) -> list[Data]:
    names = (step.name for step in before.spec.steps)
    by_name = dict(zip(names, zip(written, before.spec.steps, strict=True), strict=True))
    steps = []
    for step in after.spec.steps:
        old_data, old = by_name[origins.get(step.name, step.name)]
        data = _changed(old_data, old, step)
        for name, branch in after.branches[step.name].items():
            if branch.is_step:
                *within, key = step.option_of_branch(name)
                holder = data[str(within[0])] if within else data
                [holder[str(key)]] = _steps(
                    [holder[str(key)]], before.branches[old.name][name].workflow, branch.workflow, {}
                )
        steps.append(data)
    return steps


def _changed(written: Data, old: BaseStep, new: BaseStep) -> Data:
    data, before, after = deepcopy(written), _options(old), _options(new)
    for key in (key for key in after | before if after.get(key) != before.get(key)):
        if key == "budget":
            data[key] = (data.get(key) or {}) | {"usd": after[key]}
        elif after.get(key) is None:
            data.pop(key, None)
        else:
            data[key] = after[key]
    keys = [key for key in data if key in written or key not in _BESIDE_MODEL]
    at = keys.index("model") + 1 if "model" in keys else len(keys)
    keys[at:at] = (key for key in _BESIDE_MODEL if key in data and key not in written)
    return {key: data[key] for key in keys}


def _options(step: BaseStep) -> Data:
    """All that tuning can change, as a file would say it."""
    options = wiring_of(step) | {key: getattr(step, key, None) for key in ("model", "effort", "votes", "thinking")}
    if upgrade := step.turn_upgrade:
        given = {"model": upgrade.model, "on": list(upgrade.on), "effort": upgrade.effort, "stay": upgrade.stay}
        options["upgrade"] = {key: value for key, value in given.items() if value}
    return options | {"budget": float(step.limits.usd or 0)}


def _outline(workflow: Workflow) -> list[Any]:
    steps = [step for _, step in steps_by_path(workflow)]
    uses = [[use._replace(model=workflow.table.wire_id(use.model)) for use in step.model_uses] for step in steps]
    return [
        workflow.digest,
        uses,
        [(step.steps_seen and [*step.steps_seen], float(step.limits.usd or 0)) for step in steps],
    ]
