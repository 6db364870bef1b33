"""The steps that run other steps or routers side by side: `Parallel` and `Each`."""

import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, Union

from pydantic import InstanceOf, PositiveInt
from typing_extensions import TypedDict

from tierroute.schemas.edges import Ref
from tierroute.schemas.errors import OptionPath
from tierroute.schemas.journal import BranchOf
from tierroute.schemas.limits import Budget, Permissions
from tierroute.schemas.results import StepError
from tierroute.steps.edges.references import MISSING, look_up
from tierroute.steps.effects import BranchCall, Effects
from tierroute.steps.kinds.base import BaseStep, BuiltBranch
from tierroute.steps.outcomes import Done, StepFailed
from tierroute.steps.outputs.output_type import OutputType, described
from tierroute.steps.values.json_data import to_json

MAX_ITEMS = 1000
"""All of a run is in memory and in one journal. Longer lists are a job for `Router.map`."""

StepOrRouter = Any
"""This layer cannot name `Router`, so the step checks what it was given."""


@dataclass(frozen=True, kw_only=True)
class BranchingStep(BaseStep):
    """The options of every step that has branches.

    Attributes:
        budget: The ceiling on all its branches together: $1 and 600 seconds by default. Each has its own as well.
        permissions: They bind every branch, and can only tighten the router's.
        collect_errors: Gives a failed branch's `StepError` in place of its output, and lets the others go on.
    """

    ending_remedy = "lead on to a step that merges its branches' outputs"

    budget: Budget | None = None
    permissions: Permissions | None = None
    collect_errors: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, given in self._given.items():
            option = self.option_of_branch(name)
            if not (isinstance(given, BaseStep | BuiltBranch) or hasattr(given, "as_tool")):
                problem = f"expected a step or a router, not {type(given).__name__}"
                raise self.fault(": ".join([*map(str, option), problem]), *option)
            if isinstance(given, BaseStep) and (onward := [e.to for e in given.edges if e.to != given.name]):
                problem = f"the branch {given.name!r} is a single step, so it cannot lead to {onward[0]!r}"
                raise self.fault(f"{problem}; make the branch a router of both", *option)

    @property
    @abstractmethod
    def _given(self) -> Mapping[str, Any]:
        """Its branches by name: as they were written, or as a workflow has built them."""

    @property
    def built_branches(self) -> Mapping[str, BuiltBranch]:
        return {name: branch for name, branch in self._given.items() if isinstance(branch, BuiltBranch)}

    @property
    def rules(self) -> Permissions | None:
        return self.permissions

    @cached_property
    def limits(self) -> Budget:
        """The usual 20 turns would be too few for many branches, each of which has those already."""
        given = self.budget or Budget()
        return replace(given.with_step_defaults(), turns=given.turns)

    @property
    def varied_options(self) -> Sequence[str]:
        return ("budget",)

    def pins(self) -> dict[str, Any]:
        return super().pins() | {"branches": list(self._given), "collect_errors": self.collect_errors}

    def _type_of(self, name: str) -> Any:
        """The annotation for what one branch gives."""
        branch = self.built_branches.get(name)
        if branch is None or not all(made := branch.output_types):
            return Any
        options = [each.annotation for each in made if each] or [type(None)]
        union: Any = Union
        return union[(*options, *[StepError] * self.collect_errors)]


@dataclass(frozen=True, kw_only=True)
class Parallel(BranchingStep):
    """Runs its branches at once, each a step or a router. Its output is a dict of their outputs, by branch.

    Each branch sees what a step in its place would: the message, the facts and the outputs so far.
    """

    kind = "parallel"

    branches: Mapping[str, StepOrRouter]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.branches:
            raise self.fault("branches: give it at least one", "branches")
        for name in self.branches:
            if not re.fullmatch(r"\w[\w-]*", name):
                raise self.fault("branches: a name is made of letters, digits, '_' and '-'", "branches", name)

    @property
    def _given(self) -> Mapping[str, Any]:
        return self.branches

    def with_branches(self, change: Callable[[str, Any], Any]) -> Self:
        return replace(self, branches={name: change(name, given) for name, given in self.branches.items()})

    @cached_property
    def output_type(self) -> OutputType | None:
        typed_dict: Any = TypedDict
        return described(typed_dict("Branches", {name: self._type_of(name) for name in self.branches}))

    async def perform(self, effects: Effects) -> Done:
        calls = [
            BranchCall(name, BranchOf(label=self.label_of_branch(name), is_step=branch.is_step))
            for name, branch in self.built_branches.items()
        ]
        return Done(await effects.run_branches(calls, len(calls), collects_errors=self.collect_errors))


@dataclass(frozen=True, kw_only=True)
class Each(BranchingStep):
    """Runs a step or a router on each item of a list. Its output is a list of their outputs, in the items' order.

    Each item is its branch's message: text as it is, and anything else as JSON. Code has it as `ctx.item`, and a `Ref`
    as `item`.

    Attributes:
        over: The list, of at most 1,000 items. If the `Ref` is optional, a missing list is an empty one.
        concurrency: The most items that are worked on at once.
    """

    kind = "each"

    over: InstanceOf[Ref]
    run: StepOrRouter
    concurrency: PositiveInt = 8

    @property
    def _given(self) -> Mapping[str, Any]:
        return {"run": self.run}

    def option_of_branch(self, name: str) -> OptionPath:
        return ("run",)

    def label_of_branch(self, name: str) -> str:
        return self.name

    def with_branches(self, change: Callable[[str, Any], Any]) -> Self:
        return replace(self, run=change("run", self.run))

    @property
    def refs_used(self) -> list[tuple[str, Ref]]:
        return [("over", self.over)]

    @property
    def items_from(self) -> Ref:
        return self.over

    @cached_property
    def output_type(self) -> OutputType | None:
        list_of: Any = list
        return described(list_of[self._type_of("run")])

    @property
    def varied_options(self) -> Sequence[str]:
        return ("budget", "concurrency")

    def pins(self) -> dict[str, Any]:
        return super().pins() | {"over": self.over.path}

    async def perform(self, effects: Effects) -> Done:
        is_step = self.built_branches["run"].is_step
        calls = [
            BranchCall("run", BranchOf(label=f"{self.name}[{index}]", is_step=is_step, over=self.over.path), item)
            for index, item in enumerate(self._items(effects))
        ]
        return Done(await effects.run_branches(calls, self.concurrency, collects_errors=self.collect_errors))

    def _items(self, effects: Effects) -> list[Any]:
        """From the state on entry, since the branches can change a fact that the list came from."""
        items, path = look_up(self.over, effects.state_on_entry()), self.over.path
        if items is MISSING or items is None:
            if self.over.optional:
                return []
            raise StepFailed("error_during_execution", f"the reference {path!r} has no value")
        if not isinstance(items, list):
            raise StepFailed("error_during_execution", f"{path!r} is not a list, but {to_json(items):.60}")
        if len(items) > MAX_ITEMS:
            reason = f"{path!r} has {len(items):,} items, and the limit is {MAX_ITEMS:,}; use Router.map for more"
            raise StepFailed("error_during_execution", reason)
        return items
