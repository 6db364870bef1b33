"""A workflow under the caller's guesses, with the same for each of its branches."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tierroute.benchmarks.forecast.assumptions import OTHER_STEPS, Assumptions, Guesses, assume, assumed_items
from tierroute.benchmarks.forecast.edges import Branches
from tierroute.benchmarks.forecast.paths import walk
from tierroute.router.workflow.graph import Workflow

T = TypeVar("T")
_BY_STEP = ("output_tokens", "tool_turns", "tool_result_tokens", "items", "upgraded_turns", "shares")


class Plan:
    """`prefix` starts the names of its steps, and `branches` has the plans of each step's branches."""

    def __init__(self, workflow: Workflow, guesses: Guesses, prefix: str = "") -> None:
        self.workflow, self.prefix = workflow, prefix
        self.branches = {
            name: [
                Plan(each.workflow, _within(guesses, each.label), f"{prefix}{each.label}/") for each in built.values()
            ]
            for name, built in workflow.branches.items()
            if built
        }
        own = _without(
            guesses, tuple(f"{each.label}/" for built in workflow.branches.values() for each in built.values())
        )
        items, edges = assumed_items(workflow, own), Branches(workflow, own.shares)
        joined = {
            name: items.get(name, 1) * sum(each.output_tokens for each in plans)
            for name, plans in self.branches.items()
        }
        self.assumed = assume(workflow, edges, own, joined)
        self.ways = walk(workflow, edges, self.assumed)

    @property
    def output_tokens(self) -> int:
        """Those of the longest output that it can end with."""
        endings = (name for name in self.workflow.steps if self.workflow.can_end(name))
        makers = (maker for name in endings for maker in self.workflow.producers_after(name))
        return max((self.assumed.size_of_output(maker) for maker in makers), default=0)

    def shown_tokens(self, name: str) -> int:
        """The outputs that stand when this step is entered, on average."""
        reached = {at: share for at, share in self.ways.reached.items() if at.step == name}
        makers = {name: step for name, step in self.workflow.steps.items() if not step.passes_output_on}
        sizes = {at: sum(self.assumed.size_of_output(makers[n]) for n, _ in at.visits if n in makers) for at in reached}
        return round(sum(sizes[at] * share for at, share in reached.items()) / (sum(reached.values()) or 1))

    def all_assumptions(self) -> Assumptions:
        """Those of its branches too, under their full names."""
        merged: dict[str, Any] = {option: {} for option in _BY_STEP}
        for plan in self._tree():
            for option, by_step in merged.items():
                by_step |= {plan.prefix + name: value for name, value in getattr(plan.assumed, option).items()}
        return self.assumed.model_copy(update=merged)

    def _tree(self) -> Iterator["Plan"]:
        yield self
        for plan in (plan for plans in self.branches.values() for plan in plans):
            yield from plan._tree()


def _within(guesses: Guesses, label: str) -> Guesses:
    def inner(by_step: Mapping[str, T]) -> dict[str, T]:
        names = (name for name in by_step if name == OTHER_STEPS or name.startswith(f"{label}/"))
        return {name.removeprefix(f"{label}/"): by_step[name] for name in names}

    changes: dict[str, Any] = {option: inner(getattr(guesses, option)) for option in _BY_STEP}
    return replace(guesses, **changes)


def _without(guesses: Guesses, prefixes: tuple[str, ...]) -> Guesses:
    def outer(by_step: Mapping[str, T]) -> dict[str, T]:
        return {name: value for name, value in by_step.items() if not name.startswith(prefixes)}

    changes: dict[str, Any] = {option: outer(getattr(guesses, option)) for option in _BY_STEP}
    return replace(guesses, **changes)
