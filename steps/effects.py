"""All that a step can ask of the outside world.

Each effect is keyed by its place in the visit. Asked for again, as in the replay of a resumed step, it is answered
from the journal and does not happen twice.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tierroute.schemas.journal import CallAnswered, Entry, StepFinished, ToolFinished
from tierroute.schemas.limits import Permissions
from tierroute.schemas.results import ToolCall
from tierroute.steps.metering import Account, Room
from tierroute.steps.outcomes import Output
from tierroute.steps.state import RunState


class Effects(Protocol):
    @property
    def state(self) -> RunState: ...

    @property
    def deps(self) -> Any: ...

    @property
    def permissions(self) -> Permissions: ...

    def record(self, entry: Entry) -> None:
        """Append to the journal, and so change `state`."""

    def accounts(self) -> Sequence[Account]:
        """The budgets that bound the open step, as of now."""

    def output_of(self, finished: StepFinished) -> Output: ...

    async def call_model(self, turn: int, room: Room) -> CallAnswered:
        """Send the open step's conversation, within its budgets. Raises `StepFailed`."""

    async def run_tools(self, turn: int, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        """One result for each call, in order. Raises `Pause` while any of them waits for a person."""

    async def run_function(self, fn: Callable[..., Any], argument: Any) -> Any: ...
