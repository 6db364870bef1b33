"""One step's conversation with its model, and a bound on its size in tokens.

It only ever grows. Thinking blocks are signed against everything before them, so any edit would be answered with 400.
To get smaller, it is `restarted` as a new conversation.
"""

import math
from copy import copy
from typing import Any

from tierroute.schemas.fallback import nearest_effort
from tierroute.schemas.journal import CallAnswered
from tierroute.schemas.messages import Block
from tierroute.schemas.models import Effort, Model, thinking_off
from tierroute.steps.conversation.encoding import Encodings, MessagesToSend
from tierroute.steps.conversation.facts import is_whole
from tierroute.steps.conversation.media import Media, objects_in
from tierroute.steps.conversation.tags import GO_ON, is_note, note
from tierroute.steps.conversation.trimming import clipped
from tierroute.steps.costs.ceiling import HIDDEN_TOKENS
from tierroute.steps.stop_table import STOP_TABLE, Verb
from tierroute.steps.values.json_data import byte_size, text_block, texts_of, to_json

BYTES_PER_TOKEN = 2.5
"""For estimates where nothing can count. It is on the low side for prose and for JSON, and no budget rests on it."""
_LAST_WORDS_BYTES = 2000
_FACTS_DRIFT_TOKENS = 10_000
_LEAST_DRIFT_IN_BLOCKS = 10
"""So that sending a long block of facts again adds at most a tenth to a conversation."""
_MOST_TOKENIZER_RATIO = 1.5
"""Models from 4.7 on count about 30% more tokens than earlier ones for the same text, and more for some."""


class Conversation:
    """The settings and the messages that a model is sent, and what is known of their size."""

    def __init__(self, settings: dict[str, Any], history: list[Block]) -> None:
        self.settings = settings
        self.messages: list[Block] = []
        self._encodings = Encodings(self.messages)
        self.has_open_turn = False
        """Whether the last turn still waits for tool results, or to be resumed."""
        self.unmeasured_media = Media()
        self.has_server_tools = any("type" in tool for tool in settings.get("tools", ()))
        self.caches_for_an_hour = self.has_server_tools and _has_hour_marker(settings["tools"])
        """The router's own markers last five minutes, but a server tool or a nested block may bring another."""
        self.facts_seen = -1
        """The position in the journal up to which it has been told the facts."""
        self.repeats_facts = False
        self._drift_left: float = _FACTS_DRIFT_TOKENS
        """About how many tokens may still follow the last whole block of facts, before that is far back."""
        self.counted: dict[int, int | None] = {}
        """What the API said of its size, by the number of its messages then, so that it is not asked twice."""
        self.why_uncounted = ""
        """What the server said in place of a count."""
        self.summary: str | None = None
        self.earlier_messages: int | None = None
        """How many of its messages are a chat's earlier turns, unless it has been compacted since."""
        self.caches_earlier_messages = False
        self.opening: list[Block] = []
        self.work_starts_at = 0
        """The index of the first message after the one that began the current visit."""
        self._reentry: list[Block] = []
        """On a later visit, the model's last words and the message that followed them."""
        self._container: str | None = None
        self.last_measure: CallAnswered | None = None
        """The reply from which its size is known. That size holds only for the model that gave it."""
        self._measured_by: str | None = None
        self._last_sent: dict[str, int] = {}
        """By model, the index of the message that ended its latest prompt, and so its entry in the cache."""
        self._cached_up_to: int | None = None
        self._original: Conversation | None = None
        self._output_tokens = 0
        self._measured_tokens = 0
        self._unmeasured_bytes = byte_size(settings)
        for message in history:
            self.add(message["role"], message["content"])

    @property
    def input_bound(self) -> int:
        """The last prompt as the API measured it, plus a token for each byte and the most for each image added since.

        It does not hold while `unmeasured_media.is_unbounded`.
        """
        return self._measured_tokens + self._unmeasured_text_bytes + self.unmeasured_media.extra_tokens + HIDDEN_TOKENS

    @property
    def input_estimate(self) -> int:
        return self._measured_tokens + round(self._unmeasured_text_bytes / BYTES_PER_TOKEN)

    @property
    def _unmeasured_text_bytes(self) -> int:
        return self._unmeasured_bytes - self.unmeasured_media.image_bytes

    @property
    def takes_text(self) -> bool:
        """While a server tool's call is open, the API takes nothing but tool results."""
        return not (self.has_server_tools and has_open_server_call(self.messages[self.work_starts_at :]))

    def facts_known(self, bytes_to_come: int = 0) -> int:
        """`facts_seen`, unless they will be so far back that it should be told them all again."""
        return -1 if self._drift_left < bytes_to_come / BYTES_PER_TOKEN and self.repeats_facts else self.facts_seen

    def saw_facts(self, block: Block, position: int) -> None:
        self.facts_seen = position
        if is_whole(block):
            self._drift_left = max(_FACTS_DRIFT_TOKENS, _LEAST_DRIFT_IN_BLOCKS * len(block["text"]) / BYTES_PER_TOKEN)

    def begin_visit(self, content: list[Block]) -> None:
        if self.opening:
            last = self.messages[-1]
            words = "".join(texts_of(last["content"])).strip() if last["role"] == "assistant" else ""
            said = [{"role": "assistant", "content": [text_block(clipped(words, _LAST_WORDS_BYTES))]}] if words else []
            self._reentry = [*said, {"role": "user", "content": without_facts(content) or [GO_ON]}]
        self.opening = self.opening or content
        self.add("user", content)
        self.work_starts_at = len(self.messages)

    def add(self, role: str, content: list[Block]) -> None:
        self.messages.append({"role": role, "content": content})
        self._note_unread(self.messages[-1])
        self.has_open_turn = False

    def _note_unread(self, part: Block) -> None:
        self._unmeasured_bytes += len(encoded := to_json(part).encode())
        self._drift_left -= len(encoded) / BYTES_PER_TOKEN
        # Searching the bytes is much quicker than walking the blocks, and most have neither key.
        if b'"source":' in encoded:
            self.unmeasured_media = self.unmeasured_media.including([part])
        if b'"ttl":' in encoded:
            self.caches_for_an_hour |= _has_hour_marker([part])

    def measure(self, reply: CallAnswered, sent_to: str | None = None) -> None:
        """`sent_to` is the id in the request, which may be neither its own model's nor a fallback's."""
        self._container = reply.container or self._container
        if reply.usage.prompt_tokens:
            self._measured_tokens, self._unmeasured_bytes = reply.usage.prompt_tokens, 0
            self.unmeasured_media, self.last_measure = Media(), reply
            self._measured_by = model_id = sent_to or reply.fallback_model or self.settings["model"]
            self._last_sent[model_id] = len(self.messages) - 1

    def keep(self, reply: CallAnswered) -> None:
        """Add the model's turn as it came, but for empty text blocks, which the API sends and will not take back."""
        content = [block for block in reply.content if block["type"] != "text" or block["text"]]
        self.messages.append({"role": "assistant", "content": content})
        # Hidden thinking is billed again as input, so bytes would miss it.
        self._measured_tokens += reply.usage.output_tokens or byte_size(content)
        self._output_tokens += reply.usage.output_tokens
        self._drift_left -= reply.usage.output_tokens
        # A server tool's result at the end is one that the model has yet to read.
        if content and content[-1]["type"].endswith("_tool_result"):
            self._note_unread(content[-1])
        self.has_open_turn = STOP_TABLE[reply.stop_reason] is not Verb.FINISH

    def restarted(self, summary: str | None, kept: list[Block], facts: list[Block]) -> "Conversation":
        """A new conversation: the opening and the summary, what began this visit, the kept turns, and the facts."""
        first = [*without_facts(self.opening), *([note("summary", summary)] if summary else [])]
        *earlier, last = [{"role": "user", "content": first}, *self._reentry, *kept]
        fresh = Conversation(self.settings, [*earlier, last | {"content": [*last["content"], *facts]}])
        fresh.opening, fresh.summary, fresh._reentry = self.opening, summary, self._reentry
        fresh.work_starts_at, fresh._container = 1 + len(self._reentry), self._container
        fresh.repeats_facts = self.repeats_facts
        return fresh

    def switch_model(self, model_id: str, effort: Effort | None) -> None:
        """For good. `system`, `tools` and the messages stay, as thinking is signed against them."""
        self.settings = _with_model(self.settings, model_id, effort)
        self.counted = {}
        self.earlier_messages = None  # Its chat's next turn would have other messages before these.

    @property
    def is_measured_by_another(self) -> bool:
        return self._measured_by not in (None, self.settings["model"])

    def copy(self) -> "Conversation":
        """The two go on apart."""
        twin = copy(self)
        twin.messages = [*self.messages]
        twin._encodings, twin.counted, twin._last_sent = Encodings(twin.messages), {}, {**self._last_sent}
        return twin

    def upgraded(self, model_id: str, effort: Effort | None) -> "Conversation":
        """For one turn of a stronger model, which thinks as it usually does. The two share their messages."""
        sent = copy(self)
        settings = {key: value for key, value in self.settings.items() if key != "thinking"}
        sent.settings, sent.counted = _with_model(settings, model_id, effort), {}
        sent._cached_up_to = self._last_sent.get(model_id)
        return sent

    def for_model(self, model_id: str, model: Model) -> "Conversation":
        """The conversation as it stands, to be sent once to this model. The two share their messages."""
        if self._original:
            return self._original.for_model(model_id, model)
        sent = copy(self)
        sent._original = self
        sent.settings, sent.counted = _settings_for(self.settings, model_id, model), {}
        if self._measured_by not in (None, model_id):
            # Another model's count is no bound: its tokenizer may differ, and it leaves out thinking it cannot read.
            sent._measured_tokens = math.ceil(self._output_tokens * _MOST_TOKENIZER_RATIO)
            sent._unmeasured_bytes = byte_size(sent.settings) + byte_size(self.messages)
            sent.unmeasured_media = Media().including(self.messages)
        return sent

    def prompt(self) -> dict[str, Any]:
        """The request as `count_tokens` takes it."""
        prompt = {**self.settings, "messages": self.messages}
        prompt.pop("stop_sequences", None)
        return prompt

    def request(self, max_tokens: int, *, cache_tail: bool) -> dict[str, Any]:
        """`cache_tail` pays to write the conversation to the cache, so that the next turn can read it."""
        messages = MessagesToSend(self._encodings, self._turns_to_mark() if cache_tail else self._end_of_history())
        request = {**self.settings, "messages": messages, "max_tokens": max_tokens}
        if self._container:
            request["container"] = self._container
        return request

    def _end_of_history(self) -> list[int]:
        """A conversation that gets no second turn is begun again by its chat's next message."""
        return [self.earlier_messages - 1] if self.earlier_messages and self.caches_earlier_messages else []

    def _turns_to_mark(self) -> list[int]:
        """The last user turn is written. The one before is marked too, since a read looks back only 20 blocks.

        For a model that has sat out some turns, the one before is the last that it was sent.
        """
        recent = range(max(len(self.messages) - 3, 0), len(self.messages))
        marked = [index for index in recent if self.messages[index]["role"] == "user"][-2:]
        if (own := self._cached_up_to) is not None and own not in recent and self.messages[own]["role"] == "user":
            return [own, *marked[-1:]]
        return marked


def _settings_for(settings: dict[str, Any], model_id: str, model: Model) -> dict[str, Any]:
    effort = settings.get("output_config", {}).get("effort")
    return _with_model(settings, model_id, effort and nearest_effort(effort, model))


def _with_model(settings: dict[str, Any], model_id: str, effort: Effort | None) -> dict[str, Any]:
    config = settings.get("output_config", {}) | {"effort": effort}
    changed = settings | {"model": model_id, "output_config": {key: value for key, value in config.items() if value}}
    if "thinking" in settings:  # Each model has its own way to turn it off, or none.
        changed["thinking"] = thinking_off(model_id, effort)
    return {key: value for key, value in changed.items() if value}


def without_facts(content: list[Block]) -> list[Block]:
    return [block for block in content if not is_note(block, "facts")]


def has_open_server_call(messages: list[Block]) -> bool:
    blocks = [block for message in messages if message["role"] == "assistant" for block in message["content"]]
    called = {block.get("id") for block in blocks if block["type"].endswith("_tool_use")}
    return bool(called - {block.get("tool_use_id") for block in blocks})


def _has_hour_marker(blocks: list[Block]) -> bool:
    return any(each.get("ttl") == "1h" for each in objects_in(blocks))
