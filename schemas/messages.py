"""What people hand to a run, and what a streamed run hands back on its way."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

from pydantic import BaseModel

from tierroute.schemas.results import Value

Block: TypeAlias = dict[str, Any]
Part: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | BaseModel
Message: TypeAlias = Part | Sequence[Part]


@dataclass(frozen=True)
class Answer:
    """A person's answer to one pending item of a paused run.

    An approval takes `approve`, and a `reason` that the model sees if it is denied. A question takes `reply`.
    A write in doubt takes `happened`: if it did, the run goes on with `result`; if not, the write is made again.
    """

    id: str
    _: KW_ONLY
    approve: bool | None = None
    reason: str | None = None
    reply: Message | None = None
    happened: bool | None = None
    result: Any = None


class StepEntered(Value):
    type: Literal["step_entered"] = "step_entered"
    run_id: str
    step: str


class TextDelta(Value):
    """More text from a step whose text can be the run's answer."""

    type: Literal["text_delta"] = "text_delta"
    step: str
    text: str


class TextWithdrawn(Value):
    """The text that was streamed so far is not the answer after all. Take it off the screen."""

    type: Literal["text_withdrawn"] = "text_withdrawn"
    step: str


Event: TypeAlias = StepEntered | TextDelta | TextWithdrawn
