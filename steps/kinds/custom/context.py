"""What a user's own step can see and do."""

from collections import Counter
from collections.abc import Hashable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeVar, overload

from tierroute.schemas.edges import Ref
from tierroute.schemas.errors import TierrouteError, ToolError, WorkflowError
from tierroute.schemas.journal import AnswerGiven, RunStarted
from tierroute.schemas.messages import Block
from tierroute.schemas.models import Effort
from tierroute.schemas.results import ErrorSubtype, ToolCall
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.conversation.tags import disarm
from tierroute.steps.conversation.tool_content import result_data
from tierroute.steps.edges.references import MISSING, resolve
from tierroute.steps.effects import Effects
from tierroute.steps.kinds.base import BaseStep
from tierroute.steps.kinds.model import Prompt
from tierroute.steps.kinds.no_model import not_passable
from tierroute.steps.loop import briefing
from tierroute.steps.loop.transcripts import SideTranscript
from tierroute.steps.loop.turns import converse
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.state.run_state import RunState
from tierroute.steps.tools.arguments import spelled
from tierroute.steps.tools.tool import Tool
from tierroute.steps.user_context import Context
from tierroute.steps.values.json_data import digest, sendable, text_block

T = TypeVar("T")


class AskError(TierrouteError):
    """A model answered `StepContext.ask`, but gave no finished, valid answer. Uncaught, it fails the step."""

    def __init__(self, message: str, *, subtype: ErrorSubtype = "error_during_execution") -> None:
        super().__init__(message)
        self.subtype = subtype


@dataclass(frozen=True, kw_only=True)
class StepContext(Context):
    """What a `Step` is given: the run as it stood when the step was entered, and the way to its models and tools.

    A pause, a refusal, a spent budget or quota, or a fault of the API ends the step, and cancels its `run`.
    """

    _calls: "StepCalls" = field(repr=False, compare=False)

    @overload
    async def ask(
        self,
        text: str | None = None,
        *,
        model: str | None = None,
        prompt: str | None = None,
        effort: Effort | None = None,
        max_tokens: int | None = None,
    ) -> str: ...

    @overload
    async def ask(
        self,
        text: str | None = None,
        *,
        output: type[T],
        model: str | None = None,
        prompt: str | None = None,
        effort: Effort | None = None,
        max_tokens: int | None = None,
    ) -> T: ...

    @overload
    async def ask(
        self,
        text: str | None = None,
        *,
        output: object,
        model: str | None = None,
        prompt: str | None = None,
        effort: Effort | None = None,
        max_tokens: int | None = None,
    ) -> Any: ...

    async def ask(
        self,
        text: str | None = None,
        *,
        output: object = None,
        model: str | None = None,
        prompt: str | None = None,
        effort: Effort | None = None,
        max_tokens: int | None = None,
    ) -> Any:
        """Ask a model, in a conversation of its own. Any number of asks can be under way at once.

        Args:
            text: All that the model is shown. Without it, the model sees what a `Prompt` in this step's place would.
            output: Any type that pydantic can validate. Without one, the answer is text.
            model: One of the step's models. It can be left out if the step has only one, or has an option `model`.
            prompt: The system prompt.
            effort: In place of the step's. So is `max_tokens`.

        Raises:
            AskError: The answer was still invalid after its repairs, or was cut off.
        """
        return await self._calls.ask(text, model, output=output, prompt=prompt, effort=effort, max_tokens=max_tokens)

    async def call(self, tool: Tool[..., Any] | str, /, **arguments: Any) -> Any:
        """Call one of the step's tools, under the run's rules, hooks and approvals. Gives its result as JSON data.

        Raises:
            ToolError: The call was denied, or failed.
        """
        return await self._calls.call(tool if isinstance(tool, str) else tool.name, arguments)

    def resolve(self, value: Ref | Any) -> Any:
        """The JSON data that a `Ref` stands for, or a value with each `Ref` in it filled in.

        One with no value fails the step. If it is optional, it gives `None`, or is left out of its list or dict.
        """
        return self._calls.resolve(value)


class StepCalls:
    """The calls of one visit. Each is named by what it asks, so a replay finds it whatever order they end in."""

    def __init__(self, step: BaseStep, defaults: Prompt, effects: Effects) -> None:
        self._step = step
        self._defaults = defaults
        self._effects = effects
        self._made: Counter[str] = Counter()
        self._requests: dict[Hashable, Prompt] = {}

    async def ask(self, text: str | None, model: str | None, **options: Any) -> Any:
        try:
            request = self._request(model, options)
            conversation = self._conversation(request, text)
        except WorkflowError as error:
            self._misused(f"ask: {error.problem}")
        transcript = SideTranscript(self._effects, self._key(conversation.prompt()), conversation)
        try:
            answer = await converse(
                transcript, request.output_type, output_range=request.room, max_repairs=request.max_repairs
            )
        except StepFailed as failure:
            if not failure.is_about_the_answer:
                self._effects.stop(failure)
            raise AskError(failure.reason, subtype=failure.subtype) from None
        return answer.value

    async def call(self, name: str, arguments: dict[str, Any]) -> Any:
        if (tool := self._step.toolbox.get(name)) is None:
            self._misused(f"call: {name!r} is in none of the step's options; {_it_has(self._step.toolbox)}")
        if problem := not_passable(arguments):
            self._misused(f"call: {name} was not called: {problem}")
        sent = spelled(arguments, tool.parse)
        result = await self._effects.call_tool(ToolCall(id=self._key([name, sent]), name=name, arguments=sent))
        if result.error:
            raise ToolError(f"{name}: {result.error}: {result_data(result)['message']}", kind=result.error)
        return deepcopy(result_data(result))

    def resolve(self, template: Any) -> Any:
        try:
            value = resolve(template, self._effects.state_on_entry())
        except StepFailed as failure:
            self._misused(failure.reason)
        return None if value is MISSING else deepcopy(value)

    def _key(self, request: Any) -> str:
        """Equal requests, such as votes, are numbered as they are made."""
        self._made[name := digest(request)] += 1
        return f"{name}_{self._made[name]}"

    def _request(self, model: str | None, options: dict[str, Any]) -> Prompt:
        """A `Prompt` checks the options and builds the schema. That is slow, so like asks share one."""
        given = {name: value for name, value in options.items() if value is not None}
        given["model"] = self._model_id(model)
        key = (repr(given), id(options["output"]))  # Two types can have one name.
        request = self._requests[key] = self._requests.get(key) or replace(self._defaults, **given)
        if request.effort and request.effort not in self._effects.model(request.model).efforts:
            raise WorkflowError(f"effort: {request.model} rejects {request.effort!r}")
        return request

    def _model_id(self, name: str | None) -> str:
        uses = self._step.model_uses
        declared = dict.fromkeys(use.model for use in uses)
        if name is None:
            usual = {use.model for use in uses if use.option == "model"} or {*declared}
            if len(usual) != 1:
                raise WorkflowError(f"name one of the step's models; {_it_has(declared)}")
            return usual.pop()
        if (model_id := self._effects.wire_id(name)) not in declared:
            where = "options `model`, `models`, `*_model` and `*_models`"
            raise WorkflowError(f"{name!r} is in none of the step's {where}; {_it_has(declared)}")
        return model_id

    def _conversation(self, request: Prompt, text: str | None) -> Conversation:
        header = self._effects.state.header
        settings = request.settings(request.output_type, (), header.instructions)
        if text is None:
            conversation = self._effects.state.new_conversation(settings, caches_history=request.cache)
            conversation.begin_visit(_briefing(self._effects.state_on_entry(), request))
        elif isinstance(text, str) and text.strip():
            conversation = Conversation(settings, [])
            conversation.begin_visit([text_block(disarm(sendable(text)))])
        else:
            raise WorkflowError(f"expected some text to show the model, and got {text!r:.60}")
        return conversation

    def _misused(self, problem: str) -> NoReturn:
        self._effects.stop(StepFailed("error_during_execution", problem))


def _briefing(state: RunState, request: Prompt) -> list[Block]:
    blocks: list[Block] = []
    for part in briefing.opening(state, request.sees):
        match state.entries[part] if isinstance(part, int) else part:
            case RunStarted(message=said) | AnswerGiven(reply=said):
                blocks += disarm(said)
            case dict() as block:
                blocks.append(block)
    return [*blocks, *state.facts.notes(since=-1)]


def _it_has(names: dict[str, Any]) -> str:
    return f"it has {', '.join(names) or 'none'}"
