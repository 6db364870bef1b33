"""What all kinds of step have in common, and what each says of itself to checks, forecasts and comparisons."""

import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

from tierroute.schemas.edges import Edge, Ref
from tierroute.schemas.errors import OptionPath, WorkflowError
from tierroute.schemas.limits import Budget, Permissions
from tierroute.schemas.messages import Block
from tierroute.schemas.models import Effort, Model
from tierroute.schemas.spec import Spec
from tierroute.schemas.upgrade import Upgrade
from tierroute.steps.costs.ceiling import OutputTokenRange, Spend
from tierroute.steps.effects import Effects
from tierroute.steps.hooks import RUN_EVENTS, Hook
from tierroute.steps.kinds.linear_model import LinearModel
from tierroute.steps.outcomes import Done
from tierroute.steps.outputs.output_type import WHOLE, OutputType
from tierroute.steps.permissions.verdicts import Layers
from tierroute.steps.tools.tool import Tool
from tierroute.steps.values.shapes import Schema, essence

RESERVED_NAMES = ("facts", "facts_block", "message", "error", "previous", WHOLE)

ToolChange = Callable[[Tool[..., Any]], Tool[..., Any]]


class ModelUse(NamedTuple):
    """A model that a step sends to, with what is known of those requests before a run.

    Attributes:
        option: The step's option that names the model.
        schema: That of the first request, or `None` for text.
        calls: How many conversations a visit begins with it, or `None` if the step does not say.
        is_guess: Whether the step's code decides `prompt` and `schema`, so that these are only the likeliest.
        votes: How many of those conversations are the same question, if the step gives the majority's answer.
    """

    option: str
    model: str
    prompt: str | None
    schema: Schema | None
    effort: Effort | None
    max_tokens: int | None
    room: OutputTokenRange
    cache: bool
    calls: float | None = 1
    is_guess: bool = False
    votes: int | None = None
    thinking: bool = True


class Reviewer(Protocol):
    """A step that judges the draft before it. The steps before it keep back what its call needs."""

    @property
    def name(self) -> str: ...

    @property
    def model(self) -> str: ...

    @property
    def votes(self) -> int | None: ...

    @property
    def evidence_bytes(self) -> int: ...

    @property
    def first_ruling(self) -> OutputType: ...

    def need(self, model: Model, tokens_to_read: int, spent: Spend) -> Spend: ...


class BuiltBranch(ABC):
    """A step or a router that a workflow has made ready to run as a branch."""

    is_step: bool

    @property
    @abstractmethod
    def output_types(self) -> Sequence[OutputType | None]:
        """Those that it can end with. `None` is one that is not known."""

    @property
    @abstractmethod
    def calls_models(self) -> bool: ...


@dataclass(frozen=True)
class BaseStep(Spec, ABC):
    """Any step: one of tierroute's, or your own. To write one, subclass `Step`.

    Attributes:
        next: The name of a step, or a list of edges. With no edge that matches, the run ends here.
        hooks: They run beside the router's, while this step is open.
        facts: Fields of its output that go into the facts block, as claims. Only a tool can confirm a fact.
    """

    kind: ClassVar[str]
    asks_person: ClassVar[bool] = False
    """Whether its output is a person's reply."""
    can_reject: ClassVar[bool] = False
    """Whether `error_rejected` is one of its ordinary endings, as it is for a check."""
    continues_conversation: ClassVar[bool] = False
    model_calls_tools: ClassVar[bool] = False
    """Whether a model writes its tools' arguments and reads their results, as opposed to code."""
    is_hosted: ClassVar[bool] = False
    """Whether its requests are made at Anthropic, which keeps them, and where nothing holds them to a reservation."""
    ending_remedy: ClassVar[str] = "give it that `output`"
    """What to do if it would end a run with the wrong type."""

    name: str
    _: KW_ONLY
    next: str | Edge | Sequence[Edge | str] | None = None
    hooks: Sequence[Hook] = ()
    facts: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"\w[\w-]*", self.name):
            raise self.fault("a step's name is made of letters, digits, '_' and '-'", "name")
        if self.name in RESERVED_NAMES:
            raise self.fault("this name has a meaning of its own in edges and references; choose another", "name")
        for index, hook in enumerate(self.hooks):
            if hook.event in RUN_EVENTS:
                raise self.fault(f"hooks: {hook.event} is about the whole run; give it to the router", "hooks", index)

    def fault(self, problem: str, *option: str | int) -> WorkflowError:
        """The error to raise for a bad option. In a workflow file, it points to that option's line."""
        return WorkflowError(problem, step=str(self.name), option=option)

    @abstractmethod
    async def perform(self, effects: Effects) -> Done:
        """Make one visit, or replay and finish the open one. Raises `StepFailed` or `Pause`."""

    # What it refers to.

    @cached_property
    def edges(self) -> list[Edge]:
        given = [self.next] if isinstance(self.next, str | Edge) else self.next or []
        return [Edge(edge) if isinstance(edge, str) else edge for edge in given]

    def option_of_edge(self, index: int) -> OptionPath:
        """Where one of `edges` was written."""
        return ("next", index)

    @property
    def refs_used(self) -> list[tuple[str, Ref]]:
        """Each with the option that holds it."""
        return []

    @property
    def steps_seen(self) -> Sequence[str] | None:
        """The steps whose outputs its models are shown, if not all."""
        return None

    # Its models and tools, and the most that they can take.

    @property
    def model_uses(self) -> Sequence[ModelUse]:
        return ()

    @property
    def own_fallbacks(self) -> Sequence[str] | None:
        """Those for the first of its models, in place of the router's. An empty list leaves all its models without."""
        return None

    @property
    def turn_upgrade(self) -> Upgrade | None:
        """What gives some turns of its conversation to a stronger model."""
        return None

    @property
    def calls_models(self) -> bool:
        inner: list[Tool[..., Any] | BuiltBranch] = [*self.toolbox.values(), *self.built_branches.values()]
        return bool(self.model_uses) or any(each.calls_models for each in inner)

    @property
    def compacts_at(self) -> int | None:
        """The tokens beyond which its conversation is summarized, if it ever is."""
        return None

    @property
    def summarized_by(self) -> str | None:
        """The model that it names for that."""
        return None

    @property
    def caches_conversation(self) -> bool:
        return False

    @property
    def as_reviewer(self) -> Reviewer | None:
        return None

    @property
    def local_classifier(self) -> LinearModel | None:
        """The learned model whose label it gives."""
        return None

    @property
    def toolbox(self) -> dict[str, Tool[..., Any]]:
        """The tools that this step may run, by name."""
        return {}

    @property
    def server_tools(self) -> dict[str, Block]:
        return {}

    def tool_definitions(self, layers: Layers) -> list[Block]:
        """Those that its model is offered."""
        return []

    @property
    def rules(self) -> Permissions | None:
        """What it adds to the router's permissions."""
        return None

    @cached_property
    def limits(self) -> Budget:
        return Budget().with_step_defaults()

    # Its branches.

    @property
    def built_branches(self) -> Mapping[str, BuiltBranch]:
        """By name, once a workflow holds this step."""
        return {}

    @property
    def items_from(self) -> Ref | None:
        """The list for each of whose items it runs its branch."""
        return None

    def option_of_branch(self, name: str) -> OptionPath:
        """Where that branch was written."""
        return ("branches", name)

    def label_of_branch(self, name: str) -> str:
        """What starts the names of that branch's steps."""
        return f"{self.name}/{name}"

    def with_branches(self, change: Callable[[str, Any], Any]) -> Self:
        """With what `change` makes of each branch, given its name."""
        return self

    # What it makes.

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

    @property
    def output_size(self) -> int | Literal["output_tokens", "tool_result_tokens"]:
        """For a forecast: the tokens of its output, or the assumption that gives them."""
        return "output_tokens" if self.makes_output else 0

    # What tells it from another.

    def pins(self) -> dict[str, Any]:
        """The parts, besides its edges, that a run depends on once it has entered this step, as JSON data."""
        tools = {f"tool {name}": tool.pin() for name, tool in self.toolbox.items()}
        return {"kind": self.kind, "output": self.output_type and essence(self.output_type.schema), **tools}

    def fingerprint_parts(self) -> list[Any]:
        """All that it is made of. A comparison takes two steps with equal parts for the same."""
        options = [(field.name, getattr(self, field.name, None)) for field in dataclasses.fields(self)]
        return [*options, self.output_type and self.output_type.schema]

    # Copies of it.

    def with_models_found(self, wire_id: Callable[[str], str], load: Callable[[Path | str], LinearModel]) -> Self:
        """As a workflow holds it: with ids for aliases, and learned models for their files."""
        return self

    def with_draft_type(self, draft_type: Callable[[], Any]) -> Self:
        """As a workflow holds it, if its output takes the type of the draft before it."""
        return self

    @property
    def varied_options(self) -> Sequence[str]:
        """Those that a variant can change."""
        return ()

    def with_option(self, option: str, value: Any) -> Self:
        return dataclasses.replace(self, **{option: value})

    def with_only_model(self, model: str) -> Self:
        """For a single-model baseline: with this model wherever it names one."""
        return self

    def with_tools(self, change: ToolChange) -> Self:
        return self
