"""Turns a scripted reply into the message that the API would send: with thinking, within limits, with usage."""

from tierroute.testing.api.rules.options import will_think
from tierroute.testing.api.signatures import sign
from tierroute.testing.api.tokens import clip_text, count_block, count_blocks
from tierroute.testing.api.validation import Accepted
from tierroute.testing.script import Reply
from tierroute.testing.wire.blocks import THINKING_TYPES, Json, new_id, text_block

_USUAL_THINKING_TOKENS = 16


def generate(reply: Reply, accepted: Accepted, input_usage: Json) -> Json:
    content, sequence = _until_stop_sequence(reply.blocks(), accepted.request.body.get("stop_sequences") or [])
    thinks = _thinks(reply, content, accepted)
    needed = _tokens_needed(reply, content, thinks=thinks)
    limit, reason_at_limit = _output_limit(accepted)
    is_cut = needed > limit
    if is_cut:
        content = _cut(content, share=limit / needed, limit=limit)
    output_tokens = min(needed, limit)
    hidden = output_tokens - count_blocks(content)
    if thinks and limit:
        content.insert(0, sign(prefix=accepted.prompt.fingerprint, earlier=accepted.prompt.thoughts, tokens=hidden))
    usage = input_usage | _output_usage(content, output_tokens, hidden if thinks else 0)
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": accepted.request.model,
        "content": content,
        "stop_reason": reason_at_limit if is_cut else "stop_sequence" if sequence else reply.stop_reason,
        "stop_details": None if is_cut or sequence else reply.stop_details,
        "stop_sequence": None if is_cut else sequence,
        "usage": usage if reply.usage is None else reply.usage,
    }


def _until_stop_sequence(content: list[Json], sequences: list[str]) -> tuple[list[Json], str | None]:
    """The content before the first sequence that its text completes, and that sequence."""
    for index, block in enumerate(content if sequences else ()):
        text = block["text"] if block.get("type") == "text" else ""
        if ends := {text.index(each) + len(each): each for each in sequences if each in text}:
            before = text[: min(ends)].removesuffix(sequence := ends[min(ends)])
            return [*content[:index], *([text_block(before)] if before else [])], sequence
    return content, None


def _thinks(reply: Reply, content: list[Json], accepted: Accepted) -> bool:
    brings_its_own = any(block.get("type") in THINKING_TYPES for block in content)
    wanted = reply.thinking and bool(content) and not brings_its_own
    return wanted and will_think(accepted.request.body, accepted.traits)


def _tokens_needed(reply: Reply, content: list[Json], *, thinks: bool) -> int:
    visible = count_blocks(content)
    if reply.output_tokens is not None:
        return max(visible, reply.output_tokens)
    return visible + (_USUAL_THINKING_TOKENS if thinks else 0)


def _output_limit(accepted: Accepted) -> tuple[int, str]:
    tokens_left = accepted.model.context_window - accepted.prompt.tokens
    if tokens_left < accepted.request.max_tokens:
        return tokens_left, "model_context_window_exceeded"
    return accepted.request.max_tokens, "max_tokens"


def _cut(content: list[Json], *, share: float, limit: int) -> list[Json]:
    """Keep `share` of the content. Thinking shrinks alike, so that a caller still has a fragment to mishandle."""
    tokens_left = max(1, int(count_blocks(content) * share))
    kept = []
    for block in content:
        if count_block(block) > tokens_left:
            kept += _fragment(block, tokens_left)
            break
        kept.append(block)
        tokens_left -= count_block(block)
    return kept if count_blocks(kept) <= limit else kept[:-1]


def _fragment(block: Json, tokens_left: int) -> list[Json]:
    if block.get("type") == "text":
        text = clip_text(block["text"], tokens_left)
        return [text_block(text)] if text else []
    if block.get("type") == "tool_use":
        call = {**block, "input": dict(block["input"])}
        while call["input"] and count_block(call) > tokens_left:
            call["input"].popitem()
        return [call]
    return []


def _output_usage(content: list[Json], output_tokens: int, thinking_tokens: int) -> Json:
    usage: Json = {"output_tokens": output_tokens, "output_tokens_details": {"thinking_tokens": thinking_tokens}}
    if calls := [block.get("name") for block in content if block.get("type") == "server_tool_use"]:
        usage["server_tool_use"] = {f"{name}_requests": calls.count(name) for name in ("web_search", "web_fetch")}
    return usage
