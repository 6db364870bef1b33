"""Takes one tool call through its gate, calls the tool's own function, and reads what came of it."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable
from itertools import islice
from typing import Any, NamedTuple

from tierroute.router.approvals.gate import ToolGate
from tierroute.router.execution.tool_results import Declined, ToolCrashed, ToolResult
from tierroute.router.run.budgets import Budgets
from tierroute.router.run.scope import AgentScope
from tierroute.router.threads import call_user_code, within
from tierroute.schemas.errors import ToolError, describe
from tierroute.schemas.journal import ToolFinished
from tierroute.schemas.results import ToolCall
from tierroute.steps.outcomes import Halt, Pause, StepFailed
from tierroute.steps.tools.builtin import Builtin, BuiltinFailed
from tierroute.steps.tools.tool import DEPS, IDEMPOTENCY_KEY, Tool
from tierroute.steps.values.conversion import MAX_LAZY_ITEMS, to_data, to_data_with_gaps
from tierroute.steps.values.json_data import sendable

logger = logging.getLogger("tierroute")


class Invocation:
    """One call of one tool. Raises `ToolError` when it is made, if the arguments are bad."""

    def __init__(self, scope: AgentScope, turn: int, tool: Tool[..., Any], call: ToolCall) -> None:
        self.scope, self.turn, self.tool = scope, turn, tool
        self.gate = ToolGate(scope, turn, tool, call)
        self.budgets = Budgets(scope)

    @property
    def call(self) -> ToolCall:
        """As it now stands, after any rewrite."""
        return self.gate.check.call

    @property
    def result(self) -> ToolResult:
        return ToolResult(self.scope, self.tool, self.gate.check, self.gate.arguments)

    async def clear(self) -> None:
        """Returns only if the call may run, and there is time for it."""
        self._require_time()
        await self.gate.clear()
        self._require_time()

    async def invoke(self, seconds: float, key: str | None = None, *, is_second_try: bool = False) -> ToolFinished:
        """Raises `TimeoutError` if it was cut short, so that its outcome is unknown."""
        scope, tool = self.scope, self.tool
        scope.listener.tool_started(scope.state, self.call)
        arguments = self.gate.arguments | ({DEPS: scope.deps} if tool.takes_deps else {})
        arguments |= {IDEMPOTENCY_KEY: key} if key and tool.takes_key else {}
        fn, for_model = scope.function_for(tool), scope.step.model_calls_tools
        try:
            data = await within(seconds, _call(fn, arguments, writes=tool.writes, for_model=for_model))
        except TimeoutError:
            raise
        except ToolError as error:
            return await self.result.failed(error, no_effect=not is_second_try)
        except Declined as error:
            return await self.result.failed(ToolError(describe(error)), no_effect=False)
        except BuiltinFailed as error:
            return await self.result.failed(ToolError(str(error)), no_effect=False)
        except Exception as error:
            if isinstance(tool, Builtin) and isinstance(error, Pause | StepFailed | Halt):
                raise
            logger.warning("tool %s raised in run %s", tool.name, scope.state.header.run_id, exc_info=True)
            if tool.writes and _was_cut_short(error):
                raise TimeoutError from error
            return await self.result.failed(ToolCrashed(describe(error)), no_effect=False)
        return await self.result.succeeded(data)

    def _require_time(self) -> None:
        if self.scope.state.root.releasing:  # No model is left to be told, and a resume with more time can go on.
            self.budgets.first_to_expire().require_time()
        if self.budgets.seconds_left <= 0:
            raise ToolError("not run, because the time budget is used up")


async def _call(fn: Callable[..., Any], arguments: dict[str, Any], *, writes: bool, for_model: bool) -> Any:
    """Its result as JSON data. A write has been made whatever it returns, so no part of that result can fail it."""

    def convert(result: Any) -> Any:
        if inspect.isgenerator(result):  # Its body is the tool's own, so what that raises is the tool's failure.
            result = iter(list(islice(result, MAX_LAZY_ITEMS + 1)))
        if for_model and isinstance(result, bytes):  # Such as a log, which one bad byte must not make unreadable.
            return sendable(result)
        return to_data_with_gaps(result) if writes else to_data(result)

    def call_and_convert() -> Any:
        """On the tool's own thread, since reading a cursor or a generator is more of the tool's work."""
        result = fn(**arguments)
        return (
            result if inspect.isawaitable(result) or isinstance(result, AsyncIterator) else _Converted(convert(result))
        )

    is_async = inspect.iscoroutinefunction(fn)
    result = await (call_user_code(fn, **arguments) if is_async else call_user_code(call_and_convert))
    if isinstance(result, _Converted):
        return result.data
    return convert([item async for item in result] if isinstance(result, AsyncIterator) else result)


class _Converted(NamedTuple):
    """A result that is JSON data already."""

    data: Any


def _was_cut_short(error: BaseException) -> bool:
    """Whether a timeout or a cancellation lies behind it, as within a task group's or an HTTP library's exception."""
    seen: list[BaseException] = []
    errors = [error]
    while errors:
        seen.append(error := errors.pop())
        inner = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
        errors += [each for each in (error.__cause__, error.__context__, *inner) if each and each not in seen]
    # Libraries have timeouts of their own, such as subprocess.TimeoutExpired, which share nothing but the word.
    return any(
        "Timeout" in kind.__name__ or kind is asyncio.CancelledError for each in seen for kind in type(each).__mro__
    )
