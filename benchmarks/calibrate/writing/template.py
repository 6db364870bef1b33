"""Finds in a user's workflow the step to route, its check, and the fields that hold the table's signals."""

import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from tierroute.benchmarks.calibrate.outcomes.lines import SCORE_FIELDS
from tierroute.benchmarks.compare.trials.variants import variant
from tierroute.router.router import Router
from tierroute.schemas.errors import InputError
from tierroute.schemas.spec import suggest
from tierroute.steps.outputs.output_type import WHOLE
from tierroute.steps.values.json_data import as_text
from tierroute.steps.values.shapes import Shape

Data = dict[str, Any]

_BY_TIER = ("name", "model", "next", "budget", "effort", "thinking", "max_tokens", "sees", "votes", "upgrade")
_CONDITIONS = ("when", "on", "sample")


def edges_of(step: Data) -> list[Data]:
    given = step.get("next") or []
    edges = given if isinstance(given, list) else [given]
    return [{"to": edge} if isinstance(edge, str) else deepcopy(edge) for edge in edges]


class WorkflowTemplate:
    """The user's workflow that a policy is written into.

    `steps` are the file's, as data, and `router` is what they build.

    Attributes:
        replaced: The routed step and its check. If the workflow is a cascade already, also those of its other tiers.
        reviews: Those that can come after the routed step.
    """

    def __init__(self, steps: list[Data], router: Router[Any], step: str | None) -> None:
        self.steps, self._router, self._workflow = steps, router, router.workflow
        self._by_name = {each["name"]: each for each in steps}
        self.name = self._routed(step)
        self._bypass_learned_checks()
        self.answer, self.check = self._by_name[self.name], self._check_of(self.name)
        tiers = self._tiers_like(self.name)
        self.replaced = {*tiers, *(check["name"] for check in map(self._check_of, tiers) if check)}
        for tier in tiers[1:]:
            self._require_nothing_lost(tier)
        later = {name for name in self._by_name if self.name in self._workflow.steps_before(name)}
        self.reviews = [each["name"] for each in steps if each["kind"] == "review" and each["name"] in later]
        self.is_first = self.name == self._workflow.first

    def _bypass_learned_checks(self) -> None:
        """Those that move a case between tiers are an earlier policy's, so each gives its edges back to its answer."""
        tiers = self._tiers_like(self.name)
        for tier in tiers:
            edges = edges_of(answer := self._by_name[tier])
            check = next((self._by_name[edge["to"]] for edge in edges if edge.keys() == {"to"}), {})
            if "reject_at" in check and any(edge["to"] in tiers for edge in edges_of(check)):
                own = [edge for edge in edges if edge["to"] != check["name"]]
                self._by_name[tier] = answer | {"next": [*own, *(_as_own(edge, tier) for edge in edges_of(check))]}
                del self._by_name[check["name"]]
        self.steps = list(self._by_name.values())

    def _routed(self, step: str | None) -> str:
        known = list(self._workflow.model_steps)
        if step is None and known and self._tiers_like(known[0]) == known:
            return known[0]
        if step is None:
            raise InputError(f"say with --step which step to route; those with a model: {', '.join(known) or 'none'}")
        if step not in known:
            raise InputError(f"the workflow has no step {step!r} with a model; {suggest(step, known)}")
        return step

    def _tiers_like(self, name: str) -> list[str]:
        """The step, and those after it that differ from it only in their model and its limits."""

        def task(step: str) -> Data:
            return _without(self._by_name[step], _BY_TIER)

        steps, before = self._workflow.model_steps, self._workflow.steps_before
        others = (other for other in steps if name in before(other) and steps[other].model != steps[name].model)
        return [name, *(other for other in others if task(other) == task(name))]

    def _check_of(self, name: str) -> Data | None:
        unsampled = (edge for edge in edges_of(self._by_name[name]) if edge.get("sample") is None)
        always = (edge for edge in unsampled if not edge.get("on") and not edge.get("when"))
        after = next((self._by_name[edge["to"]] for edge in always), None)
        return after if after and after["kind"] == "function" else None

    def _require_nothing_lost(self, tier: str) -> None:
        """Only the routed step and its check are copied, so a safeguard that only a higher tier has would vanish."""
        remedy = "the same, or start from a workflow with one tier"
        pairs = [(self._by_name[tier], self.answer)]
        if check := self._check_of(tier):
            if not self.check or _without(check, ("name", "next")) != _without(self.check, ("name", "next")):
                raise InputError(
                    f"the new workflow would lose the check {check['name']!r}. Give {self.name!r} {remedy}"
                )
            pairs.append((check, self.check))
        for step, copied in pairs:
            for edge in edges_of(step):
                if edge["to"] not in self.replaced and edge not in edges_of(copied):
                    raise InputError(
                        f"the new workflow would lose the edge from {step['name']!r} to {edge['to']!r}. "
                        f"Give {copied['name']!r} {remedy}"
                    )

    def moves_between_tiers(self) -> list[str]:
        """In words, the edges to a higher tier, which no copy keeps."""
        higher = self._tiers_like(self.name)[1:]
        return [
            f"{name} to {edge['to']}" + "".join(f" {key} {as_text(edge[key])}" for key in _CONDITIONS if key in edge)
            for name, step in self._by_name.items()
            for edge in edges_of(step)
            if name in self.replaced and edge["to"] in higher
        ]

    def free_name(self, name: str) -> str:
        return self.free_name(f"{name}_") if name in self._by_name else name

    def names_for(self, model: str, models: Sequence[str]) -> dict[str, str]:
        """What the routed step and its check are called in the copy for a model."""
        own = [self.name, *([self.check["name"]] if self.check else [])]
        suffix = re.sub(r"[^\w-]", "-", model.removeprefix("claude-"))
        return {name: self.free_name(f"{name}_{suffix}") if len(models) > 1 else name for name in own}

    def on_model(self, model: str) -> Data:
        """The routed step as a baseline had it on this model: with that effort and budget, and no upgrade."""
        if not self._workflow.table.find(model):
            raise InputError(
                f"the policy uses {model!r}, which is no model that the workflow knows. "
                "Add it to the workflow's model_table, or name the models to use with --model"
            )
        varied = variant(self._router, {f"{self.name}.model": model}).workflow.model_steps[self.name]
        step: Data = deepcopy(_without(self.answer, ["upgrade"])) | {"model": model}
        if varied.effort is None:
            step.pop("effort", None)
        if varied.thinking:
            step.pop("thinking", None)
        if (step.get("budget") or {}).get("usd") is not None:
            step["budget"]["usd"] = float(varied.limits.usd or 0)
        return step

    def onward(self, step: Data, names: Mapping[str, str]) -> list[Data]:
        """A step's edges within its copy, less those to other tiers."""
        edges = (edge for edge in edges_of(step) if edge["to"] in names or edge["to"] not in self.replaced)
        return [edge | {"to": names.get(edge["to"], edge["to"])} for edge in edges]

    def sees(self, names: Mapping[str, str]) -> list[str]:
        seen = self._workflow.model_steps[self.name].sees
        before = self._workflow.steps_before(self.name)
        return [names.get(name, name) for name in self._by_name if name in (before if seen is None else seen)]

    def score_field(self, given: str | None) -> str:
        numbers = [name for name, shape in self._fields().items() if shape.admits(0.5) or shape.admits(2)]
        named = [name for name in SCORE_FIELDS if name in numbers][:1]
        return given or self._only("score", named or numbers)

    def require_votes(self) -> None:
        if (self._workflow.model_steps[self.name].votes or 1) == 1:
            raise InputError(
                f"the policy goes by the agreement of {self.name!r}, which takes no votes. "
                "Give it the `votes` that it had in the comparison, or calibrate --without agreement"
            )

    def answer_test(self, given: str | None, answers: Sequence[str]) -> Data:
        fields = self._fields()
        choices = [name for name, shape in fields.items() if {*answers} <= {*map(as_text, shape.listed)}]
        field = given or self._only("answer", choices)
        return {field: _typed(answers, self._workflow.shape_after(self.name, field.split(".")))}

    def categories(self, field: str, categories: Sequence[str]) -> list[Any]:
        head, *rest = field.split(".")
        is_of_a_step = rest and head in self._by_name
        sources, path = (
            ([head], rest) if is_of_a_step else (self._workflow.graph.predecessors(self.name), [head, *rest])
        )
        shape = Shape.union(self._workflow.shape_after(source, path) for source in sources)
        if not shape and head != "facts":
            raise InputError(
                f"no step that leads to {self.name!r} gives {field!r}; name the field with --category-field"
            )
        return _typed(categories, shape)

    def _fields(self) -> dict[str, Shape]:
        shape = self._workflow.model_steps[self.name].output_type.shape
        return {name: shape.field(name) for name in shape.fields} or {WHOLE: shape}

    def _only(self, signal: str, fields: list[str]) -> str:
        if len(fields) != 1:
            raise InputError(
                f"the policy goes by the {signal} of {self.name!r}, and {len(fields) or 'no'} fields of its output "
                f"could be that. Name one with --{signal}-field, or calibrate --without {signal}"
            )
        return fields[0]


def _as_own(edge: Data, step: str) -> Data:
    tests = {key.removeprefix(f"{step}."): test for key, test in (edge.get("when") or {}).items()}
    return edge | {"when": tests} if tests else edge


def _without(step: Data, keys: Sequence[str]) -> Data:
    return {key: value for key, value in step.items() if key not in keys}


def _typed(names: Sequence[str], shape: Shape) -> list[Any]:
    """The table's categories are text, but an edge tells `true` from `"true"`, and 3 from `"3"`."""
    listed = {as_text(value): value for value in shape.listed}
    takes_text = shape.admits("") or not shape
    numbers = {} if takes_text else {name: int(name) for name in names if re.fullmatch(r"-?[0-9]+", name)}
    return [listed.get(name, numbers.get(name, name)) for name in names]
