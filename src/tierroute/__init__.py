"""Route work across Claude models under hard budgets."""

import logging

from tierroute.router.router import Router
from tierroute.router.store import MemoryStore
from tierroute.schemas.edges import Edge, Ref
from tierroute.schemas.errors import (
    InputError,
    MissingKeyError,
    Reject,
    RunBusyError,
    RunFailedError,
    TierrouteError,
    ToolError,
    UnknownRunError,
    WorkflowError,
)
from tierroute.schemas.limits import Budget, Permissions, Quota
from tierroute.schemas.messages import Answer, Event, StepEntered, TextDelta, TextWithdrawn
from tierroute.schemas.models import Model, Prices
from tierroute.schemas.results import Failure, Paused, Pending, Result, Success
from tierroute.steps.model_steps import Classify, Loop, Prompt
from tierroute.steps.plain_steps import Ask, Call, Context, Function
from tierroute.steps.review import Review
from tierroute.steps.tools import Tool, tool

__all__ = [
    "Answer",
    "Ask",
    "Budget",
    "Call",
    "Classify",
    "Context",
    "Edge",
    "Event",
    "Failure",
    "Function",
    "InputError",
    "Loop",
    "MemoryStore",
    "MissingKeyError",
    "Model",
    "Paused",
    "Pending",
    "Permissions",
    "Prices",
    "Prompt",
    "Quota",
    "Ref",
    "Reject",
    "Result",
    "Review",
    "Router",
    "RunBusyError",
    "RunFailedError",
    "StepEntered",
    "Success",
    "TextDelta",
    "TextWithdrawn",
    "TierrouteError",
    "Tool",
    "ToolError",
    "UnknownRunError",
    "WorkflowError",
    "tool",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
