"""The conversations of the SDK's agents, as the stop-reason loop takes them."""

from collections.abc import Sequence
from dataclasses import replace

from tierroute.router.runtimes.agent_sdk.agents import Agent
from tierroute.schemas.journal import CallAnswered, ToolFinished
from tierroute.schemas.results import ToolCall
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.conversation.tags import disarm
from tierroute.steps.conversation.tool_content import result_block
from tierroute.steps.costs.ceiling import OutputTokenRange
from tierroute.steps.loop.transcripts import SideTranscript, StepTranscript
from tierroute.steps.loop.turns import converse
from tierroute.steps.outputs.output_type import OutputType
from tierroute.steps.tools.sdk_builtins import AGENT
from tierroute.steps.values.json_data import text_block

_SUBAGENTS_TURN = 0
"""The turn that their calls are filed under. It is none of the main agent's."""


class MainTranscript(StepTranscript):
    """The step's own conversation. A new process is handed no turn that an earlier one has finished."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(agent.visit.host.effects)
        self._agent = agent

    async def answer_calls(self, turn: int, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        if (turn, "user") in self._state.visit.messages:
            return [self._state.visit.tool_results[turn, call.id] for call in calls]
        results, reminders = await self._agent.run_tools(turn, calls)
        facts = self._state.facts.notes(since=self.conversation.facts_seen)
        self.say(turn, *(result.position for result in results), *reminders, *facts)
        return results


class _SubagentTranscript(SideTranscript):
    """The journal has its replies and results, and notes of what the SDK added. A replay rebuilds it from those."""

    def __init__(self, agent: Agent, key: str, conversation: Conversation) -> None:
        super().__init__(agent.visit.host.effects, key, conversation)
        self._agent, self._host = agent, agent.visit.host
        self._offered = {tool["name"] for tool in conversation.settings.get("tools", ())}

    async def send(self, turn: int, output_range: OutputTokenRange) -> CallAnswered:
        self._agent.visit.require_open()
        reply = await self._host.call_model(f"{self._key}.{turn}", self.conversation, output_range)
        self.conversation.measure(reply)
        return reply

    def require_turn(self) -> None:
        """A turn is counted when it is noted."""

    async def answer_calls(self, turn: int, calls: Sequence[ToolCall]) -> list[ToolFinished]:
        host, name = self._host, f"{self._key}.{turn}"
        filed = [self._filed(call, name) for call in calls]
        if not host.noted(f"turn {name}"):
            await host.note(f"turn {name}", True, uses_tools=True)
        if (reminders := host.noted(f"reminders {name}")) is None:
            await host.note(f"reminders {name}", reminders := (await self._agent.run_tools(_SUBAGENTS_TURN, filed))[1])
        results = [host.scope.state.visit.tool_results[_SUBAGENTS_TURN, call.id] for call in filed]
        blocks = [result_block(result) | {"tool_use_id": call.id} for call, result in zip(calls, results, strict=True)]
        self.conversation.add("user", [*blocks, *reminders])
        return results

    def _filed(self, call: ToolCall, turn: str) -> ToolCall:
        """Under an id that no other agent's call has. A tool that this agent was not given is then not found."""
        name = call.name if call.name in self._offered else f"{call.name} (not for this subagent)"
        return call.model_copy(update={"id": f"{turn}.{call.id}", "name": name})


async def run_subagent(agent: Agent, key: str, task: str) -> str:
    """It has the SDK's prompt for its type, the step's model and tools, the facts, and no subagents of its own."""
    step, host, text = agent.visit.step, agent.visit.host, OutputType(str)
    if (opening := host.noted(f"subagent {key}")) is None:
        settings = replace(step, prompt=None).settings(text, host.effects.layers, None)
        settings["tools"] = [tool for tool in settings["tools"] if tool["name"] != AGENT]
        message = [text_block(disarm(task)), *host.scope.state.facts.notes()]
        await host.note(f"subagent {key}", opening := {"settings": agent.opened(settings), "message": message})
    conversation = Conversation(opening["settings"], [])
    conversation.begin_visit(opening["message"])
    transcript = _SubagentTranscript(agent, key, conversation)
    return str((await converse(transcript, text, output_range=step.room, max_repairs=step.max_repairs)).value)
