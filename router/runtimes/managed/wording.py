"""What a session is told: its agent, its first message, and the events that answer its tool calls."""

from tierroute.router.backend.protocol import Body
from tierroute.router.runtimes.host import Host
from tierroute.schemas.journal import ConversationOpened, MessageAdded, ToolFinished
from tierroute.schemas.messages import Block
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.conversation.tags import GO_ON, note
from tierroute.steps.conversation.tool_content import result_block
from tierroute.steps.kinds.managed_agent import ANSWER_TOOL, ManagedAgent
from tierroute.steps.loop import briefing
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.values.json_data import sendable, text_block, texts_of

_ONE_AT_A_TIME = (
    "In one reply, call either built-in tools that only read, or a single one that runs a command or changes a file."
)


def agent_for(step: ManagedAgent, host: Host) -> Body:
    """What replaces the stored agent's settings. Every built-in tool that is on must ask, and the rest are off."""
    offered = step.tool_definitions(host.effects.layers)
    builtins = [each["name"] for each in offered if each["name"] in step.builtins]
    asks = {"permission_policy": {"type": "always_ask"}}
    toolset = {
        "type": "agent_toolset_20260401",
        "default_config": {"enabled": False, **asks},
        "configs": [{"name": name, "enabled": True, **asks} for name in builtins],
    }
    custom = [
        {"type": "custom", **each, "description": each["description"] or each["name"]}
        for each in offered
        if each["name"] not in builtins
    ]
    system = [
        step.prompt,
        host.scope.state.header.instructions,
        any(step.toolbox[name].writes for name in builtins) and _ONE_AT_A_TIME,
        step.output_type.wire and f"Give your final answer by calling {ANSWER_TOOL}.",
    ]
    model = {"id": step.model, "effort": step.effort, "inference_geo": host.scope.meter.region}
    return {
        "model": {name: value for name, value in model.items() if value},
        "system": sendable("\n\n".join(part for part in system if isinstance(part, str) and part.strip())) or None,
        "tools": [*([toolset] if builtins else []), *custom],
        "mcp_servers": [],
        "skills": [],
    }


def opening(step: ManagedAgent, host: Host) -> Conversation:
    """The same briefing as a loop's, kept in the journal in the same way."""
    state = host.scope.state
    if (0, "user") not in state.visit.messages:
        host.effects.record(ConversationOpened(settings={"model": step.model}))
        parts = [*briefing.opening(state, step.sees), *state.facts.notes(since=-1)]
        host.effects.record(MessageAdded(turn=0, role="user", parts=parts))
    return state.conversations[step.name]


def first_message(conversation: Conversation) -> Body:
    """A session takes only a user's messages, so what was said before is quoted in the first."""
    *earlier, last = conversation.messages
    turns = [(each["role"], _blocks(each["content"])) for each in earlier]
    said = [{"role": role, "text": "\n".join(texts_of(blocks))} for role, blocks in turns]
    files = [block for _, blocks in turns for block in blocks if block["type"] in ("image", "document")]
    blocks = [*files, *_blocks(last["content"])]
    for block in blocks:
        _require_taken(block)
    return message(*([note("earlier_turns", said)] if said else []), *blocks)


def _require_taken(block: Block) -> None:
    """The Messages API takes more kinds of block than a session does."""
    if block["type"] not in ("text", "image", "document"):
        kind = f"{block['type']} block"
    elif block["type"] == "document" and block["source"].get("type") == "content":
        kind = "document that is made of blocks"
    else:
        return
    raise StepFailed("error_during_execution", f"a hosted session takes no {kind}; send its content as text")


def message(*blocks: Block) -> Body:
    return {"type": "user.message", "content": list(blocks or [GO_ON])}


def custom_result(call_id: str, content: list[Block], *, is_error: bool) -> Body:
    return {"type": "user.custom_tool_result", "custom_tool_use_id": call_id, "content": content, "is_error": is_error}


def shown(finished: ToolFinished) -> list[Block]:
    return _blocks(result_block(finished)["content"])


def confirmation(call_id: str, *, denied_with: str | None = None) -> Body:
    verdict = {"result": "allow"} if denied_with is None else {"result": "deny", "deny_message": denied_with}
    return {"type": "user.tool_confirmation", "tool_use_id": call_id, **verdict}


def put_off(call_id: str) -> Body:
    return confirmation(call_id, denied_with=f"Not run yet: call it again. {_ONE_AT_A_TIME}")


def _blocks(content: str | list[Block]) -> list[Block]:
    """Without what only the Messages API takes."""
    blocks = [text_block(content)] if isinstance(content, str) else content
    return [{key: value for key, value in each.items() if key not in ("cache_control", "citations")} for each in blocks]
