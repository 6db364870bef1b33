"""Begins a conversation with the earlier turns of its chat.

A step with tools gets its own turns back exactly as it had them, so that the cache and the signatures on its thinking
still hold. It reads every other turn as text. Either way, a later turn only adds to what it was sent before.
"""

from dataclasses import replace
from typing import Any

from tierroute.schemas.chats import ChatHistory
from tierroute.schemas.journal import HistoryCompacted
from tierroute.schemas.messages import Block
from tierroute.steps.conversation.history import Conversation
from tierroute.steps.conversation.tags import note
from tierroute.steps.values.json_data import digest, joined_text


def settings_key(settings: dict[str, Any]) -> str:
    return digest(settings)


def messages_for(history: ChatHistory, key: str | None = None) -> list[Block]:
    """For the conversation whose settings have this key, or else for any."""
    summary = [{"role": "user", "content": [note("summary", history.summary)]}] if history.summary else []
    return [*summary, *(message for turn in history.turns for message in turn.own.get(key or "", turn.messages))]


def continued(history: ChatHistory, settings: dict[str, Any], *, cache: bool) -> Conversation:
    conversation = Conversation(settings, messages_for(history, settings_key(settings)))
    conversation.summary = history.summary
    conversation.earlier_messages, conversation.caches_earlier_messages = len(conversation.messages), cache
    return conversation


def compacted(history: ChatHistory, entry: HistoryCompacted) -> ChatHistory:
    """The turns that stay lose their thinking, which was signed against those that go."""
    if not entry.turns_dropped:
        return history
    kept = [replace(turn, own={}) for turn in history.turns[entry.turns_dropped :]]
    return replace(history, summary=entry.summary, turns=kept, is_too_long=False)


def as_plain_text(messages: list[Block]) -> list[dict[str, str]]:
    """What was said, without the workflow's notes. Only those can begin with its tag."""
    said = (
        (
            message["role"],
            joined_text([b for b in message["content"] if not b.get("text", "").startswith("<workflow:")]),
        )
        for message in messages
    )
    return [{"role": role, "content": text} for role, text in said if text]
