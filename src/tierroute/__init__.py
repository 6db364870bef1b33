"""Route work across Claude models under hard budgets.

Each name is imported on first use, so that a program loads only the parts that it needs. A new name goes in both lists.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tierroute.benchmarks.calibrate.api import calibrate as calibrate
    from tierroute.benchmarks.calibrate.calibration import Calibration as Calibration
    from tierroute.benchmarks.cases.case import Case as Case
    from tierroute.benchmarks.cases.reader import read_cases as read_cases
    from tierroute.benchmarks.compare.api import acompare as acompare
    from tierroute.benchmarks.compare.api import compare as compare
    from tierroute.benchmarks.compare.ci_gate import Gate as Gate
    from tierroute.benchmarks.compare.ci_gate import gate as gate
    from tierroute.benchmarks.compare.comparison import Comparison as Comparison
    from tierroute.benchmarks.compare.judge.options import Judge as Judge
    from tierroute.benchmarks.compare.results.report import Contrast as Contrast
    from tierroute.benchmarks.compare.results.report import DesignReport as DesignReport
    from tierroute.benchmarks.compare.results.report import Recommendation as Recommendation
    from tierroute.benchmarks.compare.results.trial import Trial as Trial
    from tierroute.benchmarks.compare.saved import saved as saved
    from tierroute.benchmarks.compare.trials.designs import Attempt as Attempt
    from tierroute.benchmarks.compare.trials.designs import SavedDesign as SavedDesign
    from tierroute.benchmarks.compare.trials.designs import Unscored as Unscored
    from tierroute.benchmarks.compare.trials.variants import variant as variant
    from tierroute.benchmarks.forecast.api import Forecast as Forecast
    from tierroute.benchmarks.forecast.api import forecast as forecast
    from tierroute.benchmarks.learn.api import Learning as Learning
    from tierroute.benchmarks.learn.api import learn as learn
    from tierroute.benchmarks.paths.api import ToolPaths as ToolPaths
    from tierroute.benchmarks.paths.api import tool_paths as tool_paths
    from tierroute.benchmarks.threshold.api import Threshold as Threshold
    from tierroute.benchmarks.threshold.api import find_threshold as find_threshold
    from tierroute.benchmarks.tune.api import atune as atune
    from tierroute.benchmarks.tune.api import tune as tune
    from tierroute.benchmarks.tune.tuning import Tuning as Tuning
    from tierroute.router.backend.errors import ApiFailure as ApiFailure
    from tierroute.router.backend.protocol import Backend as Backend
    from tierroute.router.backend.protocol import Response as Response
    from tierroute.router.backend.sdk import SdkBackend as SdkBackend
    from tierroute.router.bulk import Item as Item
    from tierroute.router.chats.thread import Thread as Thread
    from tierroute.router.mcp.server import McpServer as McpServer
    from tierroute.router.router import Router as Router
    from tierroute.router.store.memory.store import MemoryStore as MemoryStore
    from tierroute.router.store.postgres.store import PostgresStore as PostgresStore
    from tierroute.router.store.sqlite.store import SqliteStore as SqliteStore
    from tierroute.router.temporal.dispatcher import Dispatcher as Dispatcher
    from tierroute.router.workflow.learned_file import LearnedModel as LearnedModel
    from tierroute.router.wrap.api import spending as spending
    from tierroute.router.wrap.api import wrap as wrap
    from tierroute.router.wrap.errors import CallRefusedError as CallRefusedError
    from tierroute.router.wrap.spending import Spending as Spending
    from tierroute.router.wrap.spending import metered as metered
    from tierroute.schemas.chats import ChatMessage as ChatMessage
    from tierroute.schemas.edges import Edge as Edge
    from tierroute.schemas.edges import Ref as Ref
    from tierroute.schemas.errors import DispatchError as DispatchError
    from tierroute.schemas.errors import InputError as InputError
    from tierroute.schemas.errors import LeaseLostError as LeaseLostError
    from tierroute.schemas.errors import MissingKeyError as MissingKeyError
    from tierroute.schemas.errors import Reject as Reject
    from tierroute.schemas.errors import RunBusyError as RunBusyError
    from tierroute.schemas.errors import RunFailedError as RunFailedError
    from tierroute.schemas.errors import StaleRecordingError as StaleRecordingError
    from tierroute.schemas.errors import StoreError as StoreError
    from tierroute.schemas.errors import TierrouteError as TierrouteError
    from tierroute.schemas.errors import ToolError as ToolError
    from tierroute.schemas.errors import UnknownRunError as UnknownRunError
    from tierroute.schemas.errors import WorkflowError as WorkflowError
    from tierroute.schemas.events import CompactBoundary as CompactBoundary
    from tierroute.schemas.events import Event as Event
    from tierroute.schemas.events import ModelReplied as ModelReplied
    from tierroute.schemas.events import StepEntered as StepEntered
    from tierroute.schemas.events import StepLeft as StepLeft
    from tierroute.schemas.events import TextDelta as TextDelta
    from tierroute.schemas.events import TextWithdrawn as TextWithdrawn
    from tierroute.schemas.events import ToolDenied as ToolDenied
    from tierroute.schemas.events import ToolEnded as ToolEnded
    from tierroute.schemas.events import ToolHeld as ToolHeld
    from tierroute.schemas.events import ToolStarted as ToolStarted
    from tierroute.schemas.events import TurnUpgraded as TurnUpgraded
    from tierroute.schemas.limits import Budget as Budget
    from tierroute.schemas.limits import DataPolicy as DataPolicy
    from tierroute.schemas.limits import Permissions as Permissions
    from tierroute.schemas.limits import Quota as Quota
    from tierroute.schemas.messages import Answer as Answer
    from tierroute.schemas.messages import Message as Message
    from tierroute.schemas.models import Effort as Effort
    from tierroute.schemas.models import Model as Model
    from tierroute.schemas.models import Prices as Prices
    from tierroute.schemas.results import Answered as Answered
    from tierroute.schemas.results import Denial as Denial
    from tierroute.schemas.results import EdgeTaken as EdgeTaken
    from tierroute.schemas.results import ErrorSubtype as ErrorSubtype
    from tierroute.schemas.results import Fact as Fact
    from tierroute.schemas.results import Failure as Failure
    from tierroute.schemas.results import Judgement as Judgement
    from tierroute.schemas.results import Paused as Paused
    from tierroute.schemas.results import Pending as Pending
    from tierroute.schemas.results import Proposal as Proposal
    from tierroute.schemas.results import ReceiptLine as ReceiptLine
    from tierroute.schemas.results import Result as Result
    from tierroute.schemas.results import SkippedWrite as SkippedWrite
    from tierroute.schemas.results import StepError as StepError
    from tierroute.schemas.results import Success as Success
    from tierroute.schemas.results import ToolCall as ToolCall
    from tierroute.schemas.results import Usage as Usage
    from tierroute.schemas.results import Write as Write
    from tierroute.schemas.runs import BatchProgress as BatchProgress
    from tierroute.schemas.runs import RunInfo as RunInfo
    from tierroute.schemas.upgrade import Upgrade as Upgrade
    from tierroute.steps.hooks import Hook as Hook
    from tierroute.steps.hooks import HookEvent as HookEvent
    from tierroute.steps.hooks import HookInput as HookInput
    from tierroute.steps.hooks import HookOutput as HookOutput
    from tierroute.steps.kinds.agent_sdk import AgentSdk as AgentSdk
    from tierroute.steps.kinds.base import BaseStep as BaseStep
    from tierroute.steps.kinds.branching import Each as Each
    from tierroute.steps.kinds.branching import Parallel as Parallel
    from tierroute.steps.kinds.custom.context import AskError as AskError
    from tierroute.steps.kinds.custom.context import StepContext as StepContext
    from tierroute.steps.kinds.custom.step import Step as Step
    from tierroute.steps.kinds.learned import Learned as Learned
    from tierroute.steps.kinds.linear_model import Prediction as Prediction
    from tierroute.steps.kinds.managed_agent import ManagedAgent as ManagedAgent
    from tierroute.steps.kinds.model import Classify as Classify
    from tierroute.steps.kinds.model import Loop as Loop
    from tierroute.steps.kinds.model import Prompt as Prompt
    from tierroute.steps.kinds.no_model import Ask as Ask
    from tierroute.steps.kinds.no_model import Call as Call
    from tierroute.steps.kinds.no_model import Function as Function
    from tierroute.steps.kinds.review import Review as Review
    from tierroute.steps.tools.sandbox import Sandbox as Sandbox
    from tierroute.steps.tools.tool import Tool as Tool
    from tierroute.steps.tools.tool import tool as tool
    from tierroute.steps.user_context import Context as Context

_HOMES = {
    "AgentSdk": "steps.kinds.agent_sdk",
    "Answer": "schemas.messages",
    "Answered": "schemas.results",
    "ApiFailure": "router.backend.errors",
    "Ask": "steps.kinds.no_model",
    "AskError": "steps.kinds.custom.context",
    "Attempt": "benchmarks.compare.trials.designs",
    "Backend": "router.backend.protocol",
    "BaseStep": "steps.kinds.base",
    "Budget": "schemas.limits",
    "Calibration": "benchmarks.calibrate.calibration",
    "Call": "steps.kinds.no_model",
    "CallRefusedError": "router.wrap.errors",
    "Case": "benchmarks.cases.case",
    "Classify": "steps.kinds.model",
    "CompactBoundary": "schemas.events",
    "Comparison": "benchmarks.compare.comparison",
    "Context": "steps.user_context",
    "Contrast": "benchmarks.compare.results.report",
    "DataPolicy": "schemas.limits",
    "Denial": "schemas.results",
    "DesignReport": "benchmarks.compare.results.report",
    "DispatchError": "schemas.errors",
    "Dispatcher": "router.temporal.dispatcher",
    "Each": "steps.kinds.branching",
    "Edge": "schemas.edges",
    "EdgeTaken": "schemas.results",
    "Effort": "schemas.models",
    "ErrorSubtype": "schemas.results",
    "Event": "schemas.events",
    "Fact": "schemas.results",
    "Failure": "schemas.results",
    "Forecast": "benchmarks.forecast.api",
    "Function": "steps.kinds.no_model",
    "Gate": "benchmarks.compare.ci_gate",
    "Hook": "steps.hooks",
    "HookEvent": "steps.hooks",
    "HookInput": "steps.hooks",
    "HookOutput": "steps.hooks",
    "InputError": "schemas.errors",
    "Item": "router.bulk",
    "Judge": "benchmarks.compare.judge.options",
    "Judgement": "schemas.results",
    "Learned": "steps.kinds.learned",
    "LearnedModel": "router.workflow.learned_file",
    "Learning": "benchmarks.learn.api",
    "LeaseLostError": "schemas.errors",
    "Loop": "steps.kinds.model",
    "ManagedAgent": "steps.kinds.managed_agent",
    "McpServer": "router.mcp.server",
    "MemoryStore": "router.store.memory.store",
    "Message": "schemas.messages",
    "MissingKeyError": "schemas.errors",
    "Model": "schemas.models",
    "ModelReplied": "schemas.events",
    "Parallel": "steps.kinds.branching",
    "Paused": "schemas.results",
    "Pending": "schemas.results",
    "Permissions": "schemas.limits",
    "PostgresStore": "router.store.postgres.store",
    "Prediction": "steps.kinds.linear_model",
    "Prices": "schemas.models",
    "Prompt": "steps.kinds.model",
    "Proposal": "schemas.results",
    "Quota": "schemas.limits",
    "ReceiptLine": "schemas.results",
    "Recommendation": "benchmarks.compare.results.report",
    "Ref": "schemas.edges",
    "Reject": "schemas.errors",
    "Response": "router.backend.protocol",
    "Result": "schemas.results",
    "Review": "steps.kinds.review",
    "Router": "router.router",
    "RunBusyError": "schemas.errors",
    "RunFailedError": "schemas.errors",
    "BatchProgress": "schemas.runs",
    "RunInfo": "schemas.runs",
    "Sandbox": "steps.tools.sandbox",
    "SavedDesign": "benchmarks.compare.trials.designs",
    "SdkBackend": "router.backend.sdk",
    "SkippedWrite": "schemas.results",
    "Spending": "router.wrap.spending",
    "SqliteStore": "router.store.sqlite.store",
    "StaleRecordingError": "schemas.errors",
    "Step": "steps.kinds.custom.step",
    "StepContext": "steps.kinds.custom.context",
    "StepEntered": "schemas.events",
    "StepError": "schemas.results",
    "StepLeft": "schemas.events",
    "StoreError": "schemas.errors",
    "Success": "schemas.results",
    "Thread": "router.chats.thread",
    "ChatMessage": "schemas.chats",
    "TextDelta": "schemas.events",
    "TextWithdrawn": "schemas.events",
    "Threshold": "benchmarks.threshold.api",
    "TierrouteError": "schemas.errors",
    "Tool": "steps.tools.tool",
    "ToolCall": "schemas.results",
    "ToolDenied": "schemas.events",
    "ToolEnded": "schemas.events",
    "ToolError": "schemas.errors",
    "ToolHeld": "schemas.events",
    "ToolPaths": "benchmarks.paths.api",
    "ToolStarted": "schemas.events",
    "Trial": "benchmarks.compare.results.trial",
    "TurnUpgraded": "schemas.events",
    "Tuning": "benchmarks.tune.tuning",
    "UnknownRunError": "schemas.errors",
    "Upgrade": "schemas.upgrade",
    "Unscored": "benchmarks.compare.trials.designs",
    "Usage": "schemas.results",
    "WorkflowError": "schemas.errors",
    "Write": "schemas.results",
    "acompare": "benchmarks.compare.api",
    "atune": "benchmarks.tune.api",
    "calibrate": "benchmarks.calibrate.api",
    "compare": "benchmarks.compare.api",
    "find_threshold": "benchmarks.threshold.api",
    "forecast": "benchmarks.forecast.api",
    "gate": "benchmarks.compare.ci_gate",
    "learn": "benchmarks.learn.api",
    "metered": "router.wrap.spending",
    "read_cases": "benchmarks.cases.reader",
    "saved": "benchmarks.compare.saved",
    "spending": "router.wrap.api",
    "tool": "steps.tools.tool",
    "tool_paths": "benchmarks.paths.api",
    "tune": "benchmarks.tune.api",
    "variant": "benchmarks.compare.trials.variants",
    "wrap": "router.wrap.api",
}

if not TYPE_CHECKING:  # A type checker that saw `__getattr__` would accept a misspelt name.
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})


logging.getLogger(__name__).addHandler(logging.NullHandler())
