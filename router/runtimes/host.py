"""What an outside runtime and the run that it works for ask of each other.

A step names its runtime, and the module `runtimes.NAME.runtime` is then the `Runtime`. As any step, it is started again
after a pause or a crash, and finds what it has done so far in its notes and in the journal.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol, cast

from tierroute.router.backend.protocol import RouterBackend
from tierroute.router.meter.ledger import Ledger
from tierroute.router.run.scope import AgentScope
from tierroute.schemas.journal import CallAnswered, ToolFinished
from tierroute.schemas.results import ToolCall
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.costs.ceiling import OutputTokenRange
from tierroute.steps.effects import Effects
from tierroute.steps.kinds.runtime import RuntimeStep
from tierroute.steps.outputs.output_type import Written


class BuiltinRunner(Protocol):
    """The runtime's side of the calls to its own tools."""

    async def run(self, call: ToolCall) -> Any:
        """Let a call go ahead with these arguments, and give its result. For a write, the intent is stored by now.

        `ToolError` says that it had no effect, `BuiltinFailed` that it may have had one, and `TimeoutError` puts a
        write in doubt. `Pause`, `StepFailed` and `Halt` stop the step, and leave the call with no outcome.
        """

    def passed(self, call: ToolCall) -> None:
        """A call of any tool has its result, or waits for a person. If `run` has not had it, it must not run."""


class Host(Protocol):
    """One visit of a run, as a runtime sees it."""

    @property
    def scope(self) -> AgentScope: ...

    @property
    def effects(self) -> Effects: ...

    def noted(self, name: str) -> Any:
        """What this visit last noted under that name, or `None`."""

    async def note(self, name: str, data: Any, *, uses_tools: bool = False) -> None:
        """Store JSON data in the journal, and return once it would outlast a crash.

        With `uses_tools`, it stands for a turn, which counts against the budgets. Raises `StepFailed` if none is left.
        """

    def ledger(self, key: str) -> Ledger:
        """For a model request that the runtime makes itself. It is then in `visit.side_calls`, and on the receipt."""

    async def call_model(self, key: str, request: Conversation, output_range: OutputTokenRange) -> CallAnswered:
        """A turn of a conversation beside the step's own. A replay finds it by `key`. Raises `StepFailed`."""

    async def call_tools(self, turn: int, calls: Sequence[ToolCall], builtins: BuiltinRunner) -> list[ToolFinished]:
        """Through hooks, rules, approvals and write-once, as a loop's turn. A replay finds each by turn and id.

        Raises `Pause` while any waits for a person. In a comparison's sandbox, a built-in write is not run.
        """


class Runtime(Protocol):
    """The functions of a runtime's module."""

    async def prepare(self, step: Any, backend: RouterBackend) -> None:
        """Called each time that a run starts or resumes, before anything is stored or paid. It refuses by raising."""

    async def perform(self, step: Any, host: Host) -> Written:
        """Make the visit, or finish the open one, and give the validated answer. Raises `StepFailed` or `Pause`."""


def runtime_of(step: RuntimeStep) -> Runtime:
    """Imported only now, since it may need an extra."""
    return cast(Runtime, import_module(f"tierroute.router.runtimes.{step.runtime}.runtime"))
