"""What a streamed run tells on its way to the result. A subagent's steps are named as in `researcher/search`."""

from typing import Any, Literal, TypeAlias

from tierroute.schemas.errors import ToolErrorKind
from tierroute.schemas.journal import Trigger
from tierroute.schemas.results import Cost, Denial, EdgeTaken, ToolCall, Usage, Value
from tierroute.schemas.upgrade import UpgradeTrigger


class StepEntered(Value):
    """A visit to a step has begun."""

    type: Literal["step_entered"] = "step_entered"
    run_id: str
    step: str


class StepLeft(EdgeTaken):
    """A visit to a step has ended, and the run takes this edge."""

    type: Literal["step_left"] = "step_left"


class TextDelta(Value):
    """More text from a step whose text can be the run's answer, or that `text_from` names."""

    type: Literal["text_delta"] = "text_delta"
    step: str
    text: str


class TextWithdrawn(Value):
    """The text that this step has just streamed does not stand after all. Take it off the screen."""

    type: Literal["text_withdrawn"] = "text_withdrawn"
    step: str


class ModelReplied(Value):
    """A model's reply has come, with what it cost. `in_place_of` is set if `model` stood in for another."""

    type: Literal["model_replied"] = "model_replied"
    step: str
    model: str
    stop_reason: str | None
    usage: Usage
    cost_usd: Cost
    in_place_of: str | None = None


class TurnUpgraded(Value):
    """The reply that `from_model` has just given is discarded, and `to_model` takes the turn."""

    type: Literal["turn_upgraded"] = "turn_upgraded"
    step: str
    why: UpgradeTrigger
    from_model: str
    to_model: str


class ToolStarted(Value):
    """A tool has begun to run."""

    type: Literal["tool_started"] = "tool_started"
    step: str
    call: ToolCall


class ToolEnded(Value):
    """A tool call has its result.

    `content` is what the model is sent. A call with bad arguments, or a repeated write, ends without starting.
    """

    type: Literal["tool_ended"] = "tool_ended"
    step: str
    call: ToolCall
    content: Any
    error: ToolErrorKind | None


class ToolDenied(Denial):
    """A tool call was not allowed to run."""

    type: Literal["tool_denied"] = "tool_denied"


class ToolHeld(Value):
    """A write was proposed. If it is released, its other events come after the last step."""

    type: Literal["tool_held"] = "tool_held"
    step: str
    call: ToolCall


class CompactBoundary(Value):
    """A conversation was compacted, as it had outgrown its budget or the window. The sizes are upper estimates."""

    type: Literal["compact_boundary"] = "compact_boundary"
    step: str
    trigger: Trigger
    tokens_before: int
    tokens_after: int


Event: TypeAlias = (
    StepEntered
    | StepLeft
    | TextDelta
    | TextWithdrawn
    | ModelReplied
    | TurnUpgraded
    | ToolStarted
    | ToolEnded
    | ToolDenied
    | ToolHeld
    | CompactBoundary
)
