"""The steps that call a model: `Classify`, `Prompt` and `Loop`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, InstanceOf, NonNegativeInt, PositiveInt

from tierroute.schemas.journal import ConversationOpened, MessageAdded, Tally
from tierroute.schemas.limits import Budget, Permissions
from tierroute.schemas.messages import Block
from tierroute.schemas.models import Effort, thinking_off
from tierroute.schemas.spec import repeats
from tierroute.schemas.upgrade import Upgrade
from tierroute.steps.conversation.encoding import CACHE_MARKER
from tierroute.steps.conversation.tags import GO_ON
from tierroute.steps.costs.ceiling import OutputTokenRange
from tierroute.steps.effects import Effects
from tierroute.steps.kinds.base import BaseStep, ModelUse, ToolChange
from tierroute.steps.kinds.linear_model import LinearModel
from tierroute.steps.loop import briefing
from tierroute.steps.loop.compaction import Compactor
from tierroute.steps.loop.transcripts import StepTranscript
from tierroute.steps.loop.turns import converse
from tierroute.steps.loop.upgrades import Upgrader
from tierroute.steps.loop.votes import vote
from tierroute.steps.outcomes import Done
from tierroute.steps.outputs.api_schema import UnusableSchema
from tierroute.steps.outputs.majority import AGREEMENT
from tierroute.steps.outputs.output_type import OutputType, Written
from tierroute.steps.permissions.verdicts import Layers, is_hidden
from tierroute.steps.state.run_state import RunState
from tierroute.steps.tools.tool import Tool
from tierroute.steps.values.json_data import sendable, text_block
from tierroute.steps.values.shapes import Schema

DEFAULT_MAX_TOKENS = 4096
DEFAULT_CONTEXT_TOKENS = 100_000
MAX_VOTES = 25
_UNSET = (("fallback", None), ("votes", None), ("thinking", True), ("stop_sequences", None), ("upgrade", None))


@dataclass(frozen=True, kw_only=True)
class ModelStep(BaseStep):
    """The options of every step that calls a model.

    Attributes:
        model: An alias (`haiku`, `sonnet`, `opus`), or an id from the model table.
        fallback: The models that stand in for `model` in an outage, in place of the router's. `[]` turns that off.
        prompt: The system prompt, literally.
        output: Any type that pydantic can validate. Without one, the output is text.
        budget: The ceiling on this step, over all its visits.
        max_tokens: Room for a reply, thinking included: 4,096 by default. It shrinks to fit, and grows after a cut-off.
        max_tokens_floor: The floor under `max_tokens`. With less room than this, no call is made.
        max_repairs: How often the model may be asked to mend an invalid output.
        effort: How hard the model thinks, where it has that setting.
        thinking: Whether the model may think. Not every model lets that be turned off.
        stop_sequences: Texts at which a reply ends, without them. They need a text output.
        sees: The steps whose outputs it is shown; by default, all. It always sees the message and the replies.
        cache: Whether to mark the prompt, and a conversation that can go on, for the prompt cache.
        votes: Ask this many times at once, and give the majority's answer, with an `agreement` that edges can test.
    """

    model: str
    prompt: str | None = None
    output: Any = None
    budget: Budget | None = None
    max_tokens: PositiveInt | None = None
    max_tokens_floor: PositiveInt = 1024
    max_repairs: NonNegativeInt = 2
    effort: Effort | None = None
    sees: Sequence[str] | None = None
    cache: bool = True
    fallback: Sequence[str] | None = None
    votes: Annotated[int, Field(ge=1, le=MAX_VOTES)] | None = None
    thinking: bool = True
    stop_sequences: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.votes, bool):  # It would be read as 1.
            raise self.fault("votes: expected an integer, such as 3", "votes")
        super().__post_init__()
        try:
            self.output_type.wire, self.schema_sent  # noqa: B018 (so that a bad schema fails where it is written)
        except UnusableSchema as error:
            raise self.fault(f"output: {error}", "output") from None
        if self.votes and (problem := self._why_it_cannot_vote()):
            raise self.fault(f"votes: {problem}", "votes")
        if self.stop_sequences and (problem := self._why_it_cannot_stop(self.stop_sequences)):
            raise self.fault(f"stop_sequences: {problem}", "stop_sequences")

    def _why_it_cannot_stop(self, sequences: Sequence[str]) -> str | None:
        if self.schema_sent is not None:
            return "they would cut its JSON short, so they need a step whose output is text"
        return None if all(map(str.strip, sequences)) else "the API takes none that is empty or only white space"

    def _why_it_cannot_vote(self) -> str | None:
        if self.model_calls_tools:
            return "a loop cannot vote, as each vote would run its tools; vote in a Classify or a Prompt after it"
        if self.schema_sent is None:
            return "free text has no majority; give the step a structured `output`"
        if AGREEMENT in self.output_type.shape.fields:
            return f"its output has a field {AGREEMENT!r}, which is what edges call the votes'; rename that field"
        return None

    @cached_property
    def output_type(self) -> OutputType:
        return OutputType(str if self.output is None else self.output)

    @property
    def schema_sent(self) -> Schema | None:
        """The schema of its first request, or `None` for text."""
        return self.output_type.wire

    @cached_property
    def limits(self) -> Budget:
        return (self.budget or Budget()).with_step_defaults()

    @property
    def room(self) -> OutputTokenRange:
        wanted = self.max_tokens or max(DEFAULT_MAX_TOKENS, self.max_tokens_floor)
        return OutputTokenRange(wanted, least=min(self.max_tokens_floor, wanted))

    @property
    def steps_seen(self) -> Sequence[str] | None:
        return self.sees

    @cached_property
    def model_uses(self) -> Sequence[ModelUse]:
        schema = self.schema_sent
        use = ModelUse("model", self.model, self.prompt, schema, self.effort, self.max_tokens, self.room, self.cache)
        return [use._replace(calls=self.votes or 1, votes=self.votes, thinking=self.thinking)]

    @property
    def own_fallbacks(self) -> Sequence[str] | None:
        return self.fallback

    def with_models_found(self, wire_id: Callable[[str], str], load: Callable[[Path | str], LinearModel]) -> Self:
        return replace(self, model=wire_id(self.model))

    @property
    def varied_options(self) -> Sequence[str]:
        return ("model", "effort", "max_tokens", "budget", "votes", "thinking")

    def with_only_model(self, model: str) -> Self:
        return replace(self, model=model, fallback=None)

    def pins(self) -> dict[str, Any]:
        return super().pins() | {"model": self.model} | ({"votes": self.votes} if self.votes else {})

    def fingerprint_parts(self) -> list[Any]:
        """Trials that were recorded before steps had these options stay good."""
        return [part for part in super().fingerprint_parts() if part not in _UNSET]

    async def perform(self, effects: Effects) -> Done:
        written, tally = await self._ask_model(effects, self.output_type)
        return Done(self.output_type.output(written, self.name), tally=tally)

    def settings(self, answer: OutputType, layers: Layers, instructions: str | None) -> dict[str, Any]:
        """All of a request but its messages and `max_tokens`, in the one shape that every current model accepts."""
        system = [text_block(sendable(self.prompt))] if (self.prompt or "").strip() else []
        tools = self.tool_definitions(layers)
        if self.cache and (prefix := system or tools):  # Every run shares this much. `instructions` comes after it.
            prefix[-1] = prefix[-1] | CACHE_MARKER
        output_config = {
            "effort": self.effort,
            "format": answer.wire and {"type": "json_schema", "schema": answer.wire},
        }
        settings = {
            "model": self.model,
            "system": [*system, text_block(instructions)] if instructions else system,
            "tools": tools,
            "output_config": {key: value for key, value in output_config.items() if value},
            "thinking": None if self.thinking else thinking_off(self.model, self.effort),
            "stop_sequences": self.stop_sequences and sendable(list(self.stop_sequences)),
        }
        return {key: value for key, value in settings.items() if value}

    async def _ask_model(
        self,
        effects: Effects,
        answer: OutputType,
        transcript: StepTranscript | None = None,
        amend: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> tuple[Written, Tally | None]:
        state = effects.state
        if (0, "user") not in state.visit.messages:
            conversation = state.conversations.get(self.name)
            if self.continues_conversation and conversation and not conversation.has_open_turn:
                parts = briefing.update(state, self.sees)
            else:
                settings = amend(self.settings(answer, effects.layers, state.header.instructions))
                # A review runs too seldom to find what it cached the last time.
                caches_history = self.cache and not self.as_reviewer
                effects.record(ConversationOpened(settings=settings, caches_history=caches_history, repeats_facts=True))
                parts = self._opening(state)
            parts += state.facts.notes(since=state.conversations[self.name].facts_known())
            effects.record(MessageAdded(turn=0, role="user", parts=parts or [GO_ON]))
        talk = partial(converse, answer=answer, output_range=self.room, max_repairs=self.max_repairs)
        if self.votes:
            return await vote(effects, self.votes, answer, talk)
        upgrader = Upgrader(effects, self.turn_upgrade, self.toolbox) if self.turn_upgrade else None
        transcript = transcript or StepTranscript(effects)
        return await talk(transcript, compactor=self._compactor(effects), upgrader=upgrader), None

    def _opening(self, state: RunState) -> list[Block | int]:
        return briefing.opening(state, self.sees)

    def _compactor(self, effects: Effects) -> Compactor | None:
        return None


@dataclass(frozen=True, kw_only=True)
class Classify(ModelStep):
    """One call with structured output, on Haiku by default."""

    kind = "classify"

    model: str = "haiku"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_type.is_text:
            raise self.fault("a classifier needs a structured `output`; for free text, use Prompt", "output")


@dataclass(frozen=True, kw_only=True)
class Prompt(ModelStep):
    """One call, for text or structured output, on Sonnet by default: a link of a fixed chain."""

    kind = "prompt"

    model: str = "sonnet"


@dataclass(frozen=True, kw_only=True)
class Loop(ModelStep):
    """The tool loop, on Sonnet by default. Entered again, it goes on with its conversation and is told what is new.

    Attributes:
        tools: Those made with `@tool`, subagents, and the definitions of server tools, which pass through as they are.
        permissions: They can only tighten the router's.
        context_tokens: The size beyond which the conversation is compacted.
        summary_model: Writes a compaction's summary: Haiku, or the step's own model if the data policy bars Haiku.
        upgrade: Gives the turns that matter most to a stronger model, as in `Upgrade("sonnet", on=["write"])`.
    """

    kind = "loop"
    continues_conversation = True
    model_calls_tools = True

    model: str = "sonnet"
    tools: Sequence[InstanceOf[Tool[..., Any]] | Mapping[str, Any]] = ()
    permissions: Permissions | None = None
    context_tokens: PositiveInt = DEFAULT_CONTEXT_TOKENS
    summary_model: str | None = None
    upgrade: InstanceOf[Upgrade] | None = None

    def __post_init__(self) -> None:
        for index, tool in enumerate(self.tools if isinstance(self.tools, list | tuple) else ()):
            if not isinstance(tool, Tool) and not (
                isinstance(tool, Mapping) and tool.get("type", "custom") != "custom"
            ):
                name = getattr(tool, "__name__", None) or repr(tool)
                how = ".as_tool(name, description)" if hasattr(tool, "as_tool") else "@tool(writes=...)"
                raise self.fault(f"tools: {name} is not a tool; make one with {how}", "tools", index)
        if isinstance(self.upgrade, str):
            raise self.fault(f"upgrade: expected an Upgrade, such as Upgrade({self.upgrade!r})", "upgrade")
        super().__post_init__()
        names = [tool.name if isinstance(tool, Tool) else tool.get("name") for tool in self.tools]
        for index, repeated in repeats(names):
            raise self.fault(f"tools: two tools are named {repeated!r}", "tools", index)

    @cached_property
    def toolbox(self) -> dict[str, Tool[..., Any]]:
        return {tool.name: tool for tool in self.tools if isinstance(tool, Tool)}

    @cached_property
    def server_tools(self) -> dict[str, Block]:
        return {str(tool.get("name") or tool["type"]): dict(tool) for tool in self.tools if not isinstance(tool, Tool)}

    @property
    def rules(self) -> Permissions | None:
        return self.permissions

    @property
    def compacts_at(self) -> int:
        return self.context_tokens

    @property
    def summarized_by(self) -> str | None:
        return self.summary_model

    @property
    def caches_conversation(self) -> bool:
        return self.cache

    @cached_property
    def turn_upgrade(self) -> Upgrade | None:
        """One that would send the same request again is left out, so that a variant can take any model."""
        upgrade = self.upgrade
        is_same = upgrade and (upgrade.model, upgrade.effort, True) == (self.model, self.effort, self.thinking)
        return None if is_same else upgrade

    @cached_property
    def model_uses(self) -> Sequence[ModelUse]:
        [own] = super().model_uses
        if (upgrade := self.turn_upgrade) is None:
            return [own]
        return [own, own._replace(option="upgrade", model=upgrade.model, effort=upgrade.effort, thinking=True)]

    def with_models_found(self, wire_id: Callable[[str], str], load: Callable[[Path | str], LinearModel]) -> Self:
        upgrade = self.upgrade and replace(self.upgrade, model=wire_id(self.upgrade.model))
        return replace(self, model=wire_id(self.model), upgrade=upgrade)

    @property
    def varied_options(self) -> Sequence[str]:
        return (*super().varied_options, "upgrade", "upgrade.on", "upgrade.effort", "upgrade.stay")

    def with_option(self, option: str, value: Any) -> Self:
        """A command line has only text: `upgrade` takes a model or `none`, and `upgrade.on` takes `write+stuck`."""
        name, _, part = option.partition(".")
        if name != "upgrade":
            return super().with_option(option, value)
        if part:
            if self.upgrade is None:
                raise self.fault(f"it has no upgrade; set one too, as in {self.name}.upgrade=sonnet", "upgrade")
            value = value.split("+") if part == "on" and isinstance(value, str) else value
            return replace(self, upgrade=replace(self.upgrade, **{part: value}))
        if isinstance(value, str):
            value = None if value.lower() == "none" else replace(self.upgrade or Upgrade(value), model=value)
        return replace(self, upgrade=value)

    def with_only_model(self, model: str) -> Self:
        return replace(super().with_only_model(model), summary_model=model, upgrade=None)

    def with_tools(self, change: ToolChange) -> Self:
        return replace(self, tools=[change(tool) if isinstance(tool, Tool) else tool for tool in self.tools])

    def tool_definitions(self, layers: Layers) -> list[Block]:
        own = [tool.definition for name, tool in self.toolbox.items() if not is_hidden(name, layers)]
        served = [tool for name, tool in self.server_tools.items() if not is_hidden(name, layers, runs_on_server=True)]
        return [*own, *served]

    def _compactor(self, effects: Effects) -> Compactor:
        window = min(effects.model(use.model).context_window for use in self.model_uses)
        return Compactor(effects, min(self.context_tokens, max(window - self.room.wanted, window // 2)))
