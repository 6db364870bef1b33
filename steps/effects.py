"""All that a step can ask of the outside world.

Each effect is keyed by its place in the visit. Asked for again, as in the replay of a resumed step, it is answered
from the journal and does not happen twice.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

from tierroute.schemas.journal import BranchOf, CallAnswered, Entry, StepFinished, ToolFinished
from tierroute.schemas.models import Model
from tierroute.schemas.results import ToolCall
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.costs.ceiling import Account, OutputTokenRange
from tierroute.steps.hooks import HookEvent
from tierroute.steps.outcomes import Output, StepFailed
from tierroute.steps.outputs.output_type import Written
from tierroute.steps.permissions.verdicts import Layers
from tierroute.steps.state.run_state import RunState
from tierroute.steps.user_context import Context


class BranchCall(NamedTuple):
    """One branch to run: its name among the step's, and its item as JSON data if it has one."""

    name: str
    branch: BranchOf
    item: Any = None


class Effects(Protocol):
    """The outside world, as a step sees it."""

    @property
    def state(self) -> RunState: ...

    @property
    def layers(self) -> Layers:
        """The permissions that bind the open step."""

    def model(self, model_id: str) -> Model:
        """Its prices and limits, as of the start of the run."""

    def wire_id(self, model: str) -> str:
        """The id to send for an alias."""

    def state_on_entry(self) -> RunState:
        """The state before this visit ran any tool, which is the same in a replay."""

    def context(self) -> Context: ...

    def record(self, entry: Entry) -> None:
        """Append to the journal, and so change `state`."""

    def accounts(self) -> Sequence[Account]:
        """The budgets that bound the open step, as of now."""

    def output_of(self, finished: StepFinished) -> Output: ...

    async def call_model(self, turn: int, output_range: OutputTokenRange) -> CallAnswered:
        """Send the open step's conversation, within its budgets. Raises `StepFailed`."""

    async def count_tokens(self, conversation: Conversation) -> int | None:
        """An upper estimate from the API, if it can give one."""

    def summary_settings(self) -> dict[str, Any]:
        """The start of a request to the model that writes the open step's summaries."""

    async def summarize(self, turn: int, request: Conversation, output_range: OutputTokenRange) -> CallAnswered:
        """One call beside the step's conversation, billed to the step. Raises `StepFailed`."""

    async def run_tools(self, turn: int, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        """One result for each call, in order. Raises `Pause` while any of them waits for a person."""

    async def run_branches(self, calls: Sequence[BranchCall], concurrency: int, *, collects_errors: bool) -> Output:
        """Their outputs as one. Raises `StepFailed`, or `Pause` once each has finished or waits."""

    async def run_in_runtime(self) -> Written:
        """Hand the visit to the open step's outside runtime, for its valid answer. Raises `StepFailed` or `Pause`."""

    async def run_function(self, fn: Callable[..., Any], argument: Any) -> Any: ...

    async def supervise(self, fn: Callable[..., Any], argument: Any) -> Any:
        """Like `run_function`, for code that uses the three effects below. None of its calls outlives this."""

    async def supervise_each(self, fn: Callable[[Any], Awaitable[Any]], arguments: Sequence[Any]) -> list[Any]:
        """Like `supervise`, for all the arguments at once. The results are in their order."""

    async def call_aside(self, key: str, request: Conversation, output_range: OutputTokenRange) -> CallAnswered:
        """One of any number of calls at once, billed to the step. A replay finds it by `key`. Raises `StepFailed`."""

    async def call_tool(self, call: ToolCall) -> ToolFinished:
        """One of any number of calls at once. A replay finds it by its id. If it must wait, the step is stopped."""

    def stop(self, failure: StepFailed) -> NoReturn:
        """Cancel the supervised code, and end the step with this failure, whatever that code does next."""

    async def check_prompt(self, text: str, pending_id: str | None) -> None:
        """Put the message, or the reply to a question, to the hooks. Raises `StepFailed` if one denies it."""

    async def notify(self, event: HookEvent, **about: Any) -> list[str]:
        """Run the hooks of an event that they cannot stop, and give their notes."""
