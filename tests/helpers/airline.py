"""The tools and the replies of τ²-Bench's recorded airline conversations, for the simulator to play."""

import inspect
from collections import defaultdict, deque

from tierroute import ToolError, tool
from tierroute.testing import Reply, ToolUse

WRITES = ("book_", "cancel_", "send_", "transfer_", "update_")


def calls_in(messages):
    return [call for message in messages for call in message.get("tool_calls", ())]


def said_by(role, messages):
    return [message for message in messages if message["role"] == role]


class Backend:
    """Stands in for the airline: it notes each call, and gives the next recorded result."""

    def __init__(self, messages):
        self.calls = []
        self._results = deque(said_by("tool", messages))

    def answer(self, name, arguments):
        self.calls.append((name, arguments))
        result = self._results.popleft()
        if result["error"]:
            raise ToolError(result["content"])
        return result["content"]


def airline_tools(conversations):
    """The tools' schemas were not recorded, so each parameter takes the type of the arguments that were."""
    parameters = defaultdict(dict)
    for call in calls_in(message for conversation in conversations for message in conversation["messages"]):
        parameters[call["name"]] |= {name: type(value) for name, value in call["arguments"].items()}
    return [airline_tool(name, types) for name, types in parameters.items()]


def airline_tool(name, types):
    async def call(deps, **arguments):
        return deps.answer(name, arguments)

    call.__signature__ = inspect.Signature(
        inspect.Parameter(parameter, inspect.Parameter.KEYWORD_ONLY, annotation=annotation)
        for parameter, annotation in ({"deps": Backend} | types).items()
    )
    return tool(name=name, description=name.replace("_", " "), writes=name.startswith(WRITES))(call)


def as_reply(message):
    text = [message["content"]] if message["content"] else []
    calls = [ToolUse(call["name"], call["arguments"], id=call["id"]) for call in calls_in([message])]
    return Reply(*text, *calls, stop_reason=message["stop_reason"], output_tokens=message["usage"]["completion_tokens"])
