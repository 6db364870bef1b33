"""Rewrites the steps of a workflow file, as plain data, so that they route by a policy.

The routed step and its check are copied for each model. All that comes before and after them stays.
"""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from tierroute.benchmarks.calibrate.policies.policy import ByCategory, ByText, Cascade, Policy, Rung
from tierroute.benchmarks.calibrate.writing.template import Data, WorkflowTemplate, edges_of
from tierroute.router.workflow.learned_file import LearnedModel
from tierroute.schemas.errors import InputError
from tierroute.steps.outputs.majority import AGREEMENT


class SignalFields(NamedTuple):
    """Where the workflow has the table's signals."""

    category: str
    score: str | None
    answer: str | None


class StepRewriter:
    """Makes the steps of the new workflow from those of the source, for one policy."""

    def __init__(self, template: WorkflowTemplate, policy: Policy, fields: SignalFields) -> None:
        self._template, self._policy, self._fields = template, policy, fields
        self._rungs = {rung.model: rung for rung in policy.rungs} if isinstance(policy, Cascade) else {}
        if any(rung.on_failed_check for rung in self._rungs.values()) and not template.check:
            raise InputError(
                f"the policy moves up on a failed check, but no function step follows {template.name!r}. "
                "Add the check as that step's `next`, or calibrate --without check"
            )
        self._names = {model: template.names_for(model, policy.models) for model in policy.models}

    def learned_models(self, stem: str) -> dict[str, LearnedModel]:
        """Those of its learned steps, by the name of the file that each is read from."""
        found = {_file(stem, "router"): self._policy.gain.learned_model()} if isinstance(self._policy, ByText) else {}
        for model, rung in self._rungs.items():
            if rung.learned:
                gain = rung.learned.gain
                if "agreement" in gain.signals:
                    self._template.require_votes()
                field = self._template.score_field(self._fields.score) if "score" in gain.signals else None
                found[_file(stem, self._entry(model))] = gain.learned_model(field)
        return found

    def steps(self, stem: str) -> list[Data]:
        """`stem` starts the names of the files that its learned steps read."""
        template, steps = self._template, []
        if isinstance(self._policy, ByCategory) and template.is_first:
            raise InputError(
                f"routing by category needs a step before {template.name!r} whose output has the category, such as "
                "a function that returns it from the run's facts. Add one, or calibrate --without category"
            )
        for step in template.steps:
            if step["name"] == template.name:
                steps += self._picker(stem)
                steps += [copy for model in self._policy.models for copy in self._copies(model, stem)]
            elif step["name"] not in template.replaced:
                steps.append(self._leading_in(self._seeing_copies(step)))
        return _pruned(steps)

    def _entry(self, model: str) -> str:
        return self._names[model][self._template.name]

    @property
    def _picker_name(self) -> str:
        return self._template.free_name("pick")

    def _picker(self, stem: str) -> list[Data]:
        if not isinstance(policy := self._policy, ByText):
            return []
        up = {"to": self._entry(policy.high), "when": {"score": {"ge": policy.threshold}}}
        edges = [up, {"to": self._entry(policy.low)}]
        return [{"name": self._picker_name, "kind": "learned", "model": _file(stem, "router"), "next": edges}]

    def _seeing_copies(self, step: Data) -> Data:
        if not step.get("sees"):
            return step
        seen = (names.get(name, name) for name in step["sees"] for names in self._names.values())
        return step | {"sees": list(dict.fromkeys(seen))}

    def _leading_in(self, step: Data) -> Data:
        edges = edges_of(step)
        if step["name"] in self._template.reviews:  # A review has one step to send work back to.
            back = {self._template.name: self._entry(self._policy.models[-1])}
            step = step | {"send_back": back[step["send_back"]]} if step.get("send_back") in back else step
            return _with_edges(step, [edge | {"to": back.get(edge["to"], edge["to"])} for edge in edges])
        if not any(edge["to"] == self._template.name for edge in edges):
            return step
        ways = (self._ways_in(edge) if edge["to"] == self._template.name else [edge] for edge in edges)
        return step | {"next": [edge for each in ways for edge in each]}

    def _ways_in(self, edge: Data) -> Iterator[Data]:
        policy, field = self._policy, self._fields.category
        if not isinstance(policy, ByCategory):
            yield edge | {"to": self._picker_name if isinstance(policy, ByText) else self._entry(policy.models[0])}
            return
        tests = edge.get("when") or {}
        if field in tests:
            raise InputError(f"an edge into {self._template.name!r} already tests {field!r}; take that test out")
        if edge.get("sample") is not None:  # It would become several edges, each with a draw of its own.
            raise InputError(f"a sampled edge leads into {self._template.name!r}; put a step between the two")
        for model, categories in () if edge.get("on") else policy.routes.items():
            values = self._template.categories(field, categories)
            yield edge | {"to": self._entry(model), "when": {**tests, field: values}}
        yield edge | {"to": self._entry(policy.default)}

    def _copies(self, model: str, stem: str) -> Iterator[Data]:
        template, names, rung = self._template, self._names[model], self._rungs.get(model)
        answer = template.on_model(model) | {"name": self._entry(model)}
        edges = template.onward(template.answer, names)
        check = template.check
        if len(self._names) > 1:  # The outcomes are of each model alone, which saw no score and no other's draft.
            own = {self._entry(model), *([names[check["name"]]] if check else [])}
            answer["sees"] = [name for name in template.sees(names) if name in own or name not in names.values()]
        edges = [*(self._ways_up(rung) if rung else ()), *edges]
        if rung and rung.learned:
            yield from self._with_learned_check(answer, edges, rung, stem)
        else:
            yield _with_edges(answer, edges)
        if check:
            edges = template.onward(check, names)
            if rung and rung.on_failed_check:
                retries = [edge for edge in edges if edge["to"] == self._entry(model)]
                up = {"to": self._above(model), "on": "error_rejected"}
                edges = [*retries, up, *(edge for edge in edges if edge not in retries)]
            yield _with_edges(deepcopy(check) | {"name": names[check["name"]]}, edges)

    def _with_learned_check(self, answer: Data, edges: list[Data], rung: Rung, stem: str) -> Iterator[Data]:
        """The check comes straight after the answer, and takes over all of its edges but those for errors."""
        assert rung.learned
        name = self._template.free_name(f"score_{answer['name']}")
        yield _with_edges(answer, [{"to": name}, *(edge for edge in edges if edge.get("on"))])
        onward = (_from_later_step(edge, answer["name"]) for edge in edges if not edge.get("on"))
        check = {
            "name": name,
            "kind": "learned",
            "model": _file(stem, answer["name"]),
            "reject_at": rung.learned.threshold,
        }
        yield _with_edges(check, [{"to": self._above(rung.model), "on": "error_rejected"}, *onward])

    def _above(self, model: str) -> str:
        models = self._policy.models
        return self._entry(models[models.index(model) + 1])

    def _ways_up(self, rung: Rung) -> Iterator[Data]:
        above = self._above(rung.model)
        if rung.below_score is not None:
            yield {"to": above, "when": {self._template.score_field(self._fields.score): {"lt": rung.below_score}}}
        if rung.below_agreement is not None:
            self._template.require_votes()
            yield {"to": above, "when": {AGREEMENT: {"lt": rung.below_agreement}}}
        if rung.on_answers:
            yield {"to": above, "when": self._template.answer_test(self._fields.answer, rung.on_answers)}
        if rung.on_failed_check:
            yield {"to": above, "on": "error_max_structured_output_retries"}


def _file(stem: str, name: str) -> str:
    return f"{stem}.{name}.json"


def _from_later_step(edge: Data, answer: str) -> Data:
    """An output's fields are passed on with it, but the agreement of its votes is not."""
    tests = {f"{answer}.{key}" if key == AGREEMENT else key: test for key, test in (edge.get("when") or {}).items()}
    return edge | {"when": tests} if tests else edge


def _with_edges(step: Data, edges: Sequence[Mapping[str, Any]]) -> Data:
    return {key: value for key, value in step.items() if key != "next"} | ({"next": edges} if edges else {})


def _pruned(steps: list[Data]) -> list[Data]:
    """Without the steps that nothing leads to, and with none asking to see a step that cannot come before it."""
    import networkx as nx

    graph: nx.DiGraph[str] = nx.DiGraph({step["name"]: [edge["to"] for edge in edges_of(step)] for step in steps})
    graph.add_edges_from((step["name"], step["send_back"]) for step in steps if step.get("send_back"))
    kept = {steps[0]["name"], *nx.descendants(graph, steps[0]["name"])}
    paths = nx.transitive_closure(graph.subgraph(kept).copy())

    def seeing(step: Data) -> Data:
        earlier = [name for name in step.get("sees") or () if paths.has_edge(name, step["name"])]
        return step | {"sees": earlier} if step.get("sees") else step

    return [seeing(step) for step in steps if step["name"] in kept]
