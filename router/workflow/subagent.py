"""A workflow as the tool of another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from pydantic import Field, InstanceOf

from tierroute.router.backend.protocol import RouterBackend
from tierroute.router.workflow.graph import Branch, Workflow, branches_of
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.outputs.output_type import OutputType
from tierroute.steps.tools.tool import Tool

Task = Annotated[str, Field(description="What to do, with all that it takes: this conversation is not passed on.")]


@dataclass(frozen=True, kw_only=True)
class Subagent(Tool[[str], Any]):
    """Made by `Router.as_tool`. It counts as a read, since each of its own calls passes its callers' rules."""

    workflow: InstanceOf[Workflow]
    backend: InstanceOf[RouterBackend] | None
    """`None` if it was given no client, and so uses its caller's."""
    retries: int
    make_deps: Callable[[], Any] | None

    @cached_property
    def returns(self) -> OutputType | None:
        return self.workflow.output

    @property
    def calls_models(self) -> bool:
        return any(step.calls_models for step in self.workflow.steps.values())

    @property
    def inner_tools(self) -> Sequence[Tool[..., Any]]:
        return self.workflow.tools


def subagents_of(step: BaseStep) -> dict[str, Subagent | Branch]:
    """All that runs a workflow of its own within this step, by the name that the journal knows it by."""
    return {**{name: tool for name, tool in step.toolbox.items() if isinstance(tool, Subagent)}, **branches_of(step)}


class AgentNode(NamedTuple):
    """A workflow within a tree of subagents. `lineage` ends in it, and `prefix` starts its steps' names."""

    lineage: Sequence[Workflow]
    backend: RouterBackend
    prefix: str = ""
    has_own_client: bool = False
    """Whether it is a subagent that does not use its caller's backend."""

    @property
    def workflow(self) -> Workflow:
        return self.lineage[-1]

    def agents(self) -> Iterator["AgentNode"]:
        """Itself, and then all its subagents and branches, at any depth."""
        yield self
        for inner in (each for step in self.workflow.steps.values() for each in subagents_of(step).values()):
            label = inner.label if isinstance(inner, Branch) else inner.name
            lineage, prefix = [*self.lineage, inner.workflow], f"{self.prefix}{label}/"
            child = AgentNode(lineage, inner.backend or self.backend, prefix, has_own_client=inner.backend is not None)
            yield from child.agents()
