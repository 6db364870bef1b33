"""The three ways in which a visit to a step ends: with an output, with a failure, or waiting for a person."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tierroute.schemas.journal import Tally
from tierroute.schemas.results import LIMIT_SUBTYPES, ErrorCause, ErrorSubtype, Judgement, Pending, StepError


@dataclass(frozen=True)
class Output:
    """A step's output as a Python value and as JSON data. `typed_by` names the step whose type links the two.

    `source` is what the model wrote. It is kept only where `data` would not validate to the same value again, as with
    secrets, excluded fields and validators that convert. `shown` is what models see, where that is not `data`.
    """

    value: Any
    data: Any
    typed_by: str | None = None
    source: Any = None
    shown: str | None = None


@dataclass(frozen=True)
class Done:
    """The end of a visit that did not fail.

    `output` is `None` when a step passes on what came before it, and that was an error.
    """

    output: Output | None
    passed_on: bool = False
    judgement: Judgement | None = None
    tally: Tally | None = None


class StepFailed(Exception):
    """The end of a visit that failed.

    `agent` is whose budget ran out, if one did. A subagent leaves its callers' budgets for them to deal with.
    """

    def __init__(
        self,
        subtype: ErrorSubtype,
        reason: str,
        *,
        cause: ErrorCause | None = None,
        retryable: bool = False,
        bars_models: bool = False,
        agent: int | None = None,
    ) -> None:
        super().__init__(reason)
        self.subtype = subtype
        self.reason = reason
        self.cause = cause
        self.retryable = retryable
        self.agent = agent
        self.bars_models = bars_models

    @property
    def is_about_the_answer(self) -> bool:
        """Only these may be caught within a step. They follow from stored replies, so a replay meets them again."""
        is_limit = self.bars_models or self.agent is not None
        return not is_limit and self.subtype not in ("error_api", "error_quota")


def can_go_on(error: StepError | None, *, by: Literal["run", "resume", "new_budget"] = "run") -> bool:
    """Whether a run that stopped with this error goes on: when its id comes again, when resumed, or given a budget.

    Each of those takes in the ones before it, so what `new_budget` cannot continue has ended for good.
    """
    if error is None:
        return False
    # A refused key or an unknown model says nothing of the run, and may have been corrected since.
    if error.retryable or error.cause in ("key_refused", "model_not_found"):
        return True
    if error.subtype == "error_truncated":
        return by == "new_budget"
    return error.subtype in LIMIT_SUBTYPES and by != "run"


class WindowFull(StepFailed):
    """A failure because the conversation does not fit the model's context window."""

    def __init__(self, reason: str = "the model's context window is full") -> None:
        super().__init__("error_truncated", reason)


class Pause(Exception):
    """The end of a visit that waits for people to answer what is `pending`."""

    def __init__(self, pending: list[Pending]) -> None:
        super().__init__()
        self.pending = pending


def is_doubt(why: BaseException) -> bool:
    """Whether it is a pause for a write whose outcome nobody knows."""
    return isinstance(why, Pause) and any(item.kind == "in_doubt" for item in why.pending)


def joined_pause(stops: Iterable[BaseException]) -> Pause:
    """One that waits for all that the pauses among these wait for, each item once."""
    return Pause(list({item.id: item for why in stops if isinstance(why, Pause) for item in why.pending}.values()))


class Halt(Exception):
    """A failure that no edge may catch.

    Stops a run where it is, for a reason that is no business of its edges. A resume goes on from there.
    """

    def __init__(self, failure: StepFailed) -> None:
        self.failure = failure
