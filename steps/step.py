"""What all kinds of step have in common."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, ClassVar

from tierroute.schemas.edges import Edge
from tierroute.schemas.errors import OptionPath, WorkflowError
from tierroute.schemas.limits import Budget
from tierroute.schemas.spec import Spec
from tierroute.steps.effects import Effects
from tierroute.steps.outcomes import Done
from tierroute.steps.outputs import WHOLE, OutputType
from tierroute.steps.tools import Tool

RESERVED_NAMES = ("facts", "message", "error", "previous", WHOLE)


@dataclass(frozen=True)
class Step(Spec, ABC):
    """`next` is the name of a step, or a list of edges. With no edge that matches, the run ends here."""

    kind: ClassVar[str]

    name: str
    _: KW_ONLY
    next: str | Edge | Sequence[Edge | str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"\w[\w-]*", self.name):
            raise self.fault("a step's name is made of letters, digits, '_' and '-'", "name")
        if self.name in RESERVED_NAMES:
            raise self.fault("this name has a meaning of its own in edges and references; choose another", "name")

    def fault(self, problem: str, *option: str | int) -> WorkflowError:
        return WorkflowError(problem, step=str(self.name), option=option)

    @cached_property
    def edges(self) -> list[Edge]:
        given = [self.next] if isinstance(self.next, str | Edge) else self.next or []
        return [Edge(edge) if isinstance(edge, str) else edge for edge in given]

    def option_of_edge(self, index: int) -> OptionPath:
        """Where one of `edges` was written."""
        return ("next", index)

    @cached_property
    def limits(self) -> Budget:
        return Budget().with_step_defaults()

    @property
    def toolbox(self) -> dict[str, Tool[..., Any]]:
        """The tools that this step may run, by name."""
        return {}

    @property
    def output_type(self) -> OutputType | None:
        """The type of what this step makes, where it is known."""
        return None

    @property
    def makes_output(self) -> bool:
        return True

    @property
    def passes_output_on(self) -> bool:
        """Whether this step can end with the output of the step before it."""
        return False

    def identity(self) -> list[Any]:
        """What, besides its edges, must not change while a run is paused, as JSON data. Budgets may change."""
        tools = [tool.definition for tool in self.toolbox.values()]
        return [self.kind, self.name, tools]

    @abstractmethod
    async def perform(self, effects: Effects) -> Done:
        """Make one visit, or replay and finish the open one. Raises `StepFailed` or `Pause`."""
