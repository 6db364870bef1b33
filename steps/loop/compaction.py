"""Keeps a loop's conversation within its budget of tokens, by starting it anew in three tiers.

Resolved turns are compacted hard, into a summary. Active turns are compacted lightly: they stay as calls and results,
with the older results cut short. The opening message and the facts are never compacted.
"""

from collections.abc import Callable, Iterator

from tierroute.schemas.journal import Compacted, Trigger
from tierroute.schemas.messages import Block
from tierroute.steps.conversation.history import BYTES_PER_TOKEN, Conversation, has_open_server_call, without_facts
from tierroute.steps.conversation.trimming import MIN_BYTES, clipped_text, fair_share, size_of
from tierroute.steps.effects import Effects
from tierroute.steps.loop.summaries import SUMMARY_ROOM, SummaryRequest, result_texts, summary_tokens
from tierroute.steps.outcomes import StepFailed, WindowFull
from tierroute.steps.values.json_data import THINKING_TYPES, byte_size, text_block

Exchange = list[Block]
"""A turn of the model with all that answered it. No call in it has its result in another exchange."""


def exchanges_of(conversation: Conversation) -> list[Exchange]:
    """Those of the current visit."""
    exchanges: list[Exchange] = []
    for message in conversation.messages[conversation.work_starts_at :]:
        is_closed = exchanges and exchanges[-1][-1]["role"] == "user" and not has_open_server_call(exchanges[-1])
        if not exchanges or (is_closed and message["role"] == "assistant"):
            exchanges.append([])
        exchanges[-1].append(message)
    return exchanges


def carried_over(exchange: Exchange, result_bytes: int) -> list[Block]:
    """For a new conversation: with no thinking, which is signed for the old one, and its results within this size."""
    results = [block for message in exchange for block in message["content"] if block["type"] == "tool_result"]
    share = fair_share([size_of(result_texts(result)[0]) for result in results], result_bytes)
    return [message | {"content": list(_carried_blocks(message, share))} for message in exchange]


def _carried_blocks(message: Block, share: int) -> Iterator[Block]:
    for block in without_facts(message["content"]) if message["role"] == "user" else message["content"]:
        if block["type"] == "tool_result":
            text, *notes = result_texts(block)
            shorter = clipped_text(text, share)
            blocks = [text_block(each) for each in (shorter, *notes)]
            yield block | {"content": blocks if notes else shorter}
        elif block["type"] not in THINKING_TYPES:
            yield block


MAX_FAILURES_IN_A_ROW = 3
_EARLIER_EXCHANGES, _EARLIER_RESULT_BYTES = 3, 2000


class Compactor:
    """What keeps the open step's conversation within `budget` tokens."""

    def __init__(self, effects: Effects, budget: int) -> None:
        self._effects = effects
        self._state = effects.state
        self._budget = budget
        self._summary_tokens = summary_tokens(budget)

    @property
    def _conversation(self) -> Conversation:
        return self._state.conversations[self._state.visit.step]

    async def make_room(self, turn: int, *, window_is_full: bool) -> None:
        """Compact at most once before a turn, so that compaction cannot loop."""
        visit, conversation = self._state.visit, self._conversation
        earlier = visit.compactions.get(turn)
        # A failure with no call after it is where the run stopped, so a resume tries the summary again.
        if turn in visit.attempts or (earlier and earlier.failure is None):
            return
        if conversation.has_open_turn or not conversation.takes_text:
            if window_is_full:
                raise WindowFull
            return
        if window_is_full:
            await self._compact(turn, "window", await self._size(conversation, 0))
        elif (tokens := await self._size(conversation, self._budget)) > self._budget:
            await self._compact(turn, "budget", tokens)

    async def _compact(self, turn: int, trigger: Trigger, tokens: int) -> None:
        conversation, facts = self._conversation, self._state.facts.notes()
        if trigger == "window" and len(conversation.messages) == 1:
            raise WindowFull("the model's context window is full, and there is nothing to compact")
        active = await self._active_exchanges(facts)
        entry = Compacted(turn=turn, trigger=trigger, tokens_before=tokens, tokens_after=tokens)
        notes = await self._effects.notify("PreCompact", trigger=trigger)
        # The model has yet to read the latest results, so they are no part of what is resolved.
        unread = len(active[-1]) if active and trigger == "budget" else 0
        try:
            entry.summary = await self._summary(turn, conversation.messages[: -unread or None], notes)
        except StepFailed as failure:
            self._record_failure(entry, failure)
            return
        target = self._budget if trigger == "budget" else min(self._budget, tokens // 2)
        entry.facts = facts
        entry.kept, entry.tokens_after = await self._kept(active, entry, target)
        self._effects.record(entry)

    async def _active_exchanges(self, facts: list[Block]) -> list[Exchange]:
        """The latest exchanges, unless there is no room even for the last. Fails if there is none for a summary."""
        room = self._budget - self._summary_tokens
        active = exchanges_of(self._conversation)[-1 - _EARLIER_EXCHANGES :]
        if (
            active
            and await self._size(self._conversation.restarted(None, carried_over(active[-1], 0), facts), room) <= room
        ):
            return active
        if (floor := await self._size(self._conversation.restarted(None, [], facts), room)) > room:
            reason = (
                f"the prompt, the tools, the message and the facts take {floor:,} tokens and are never compacted, "
                f"and a summary takes {self._summary_tokens:,}; raise context_tokens, which is {self._budget:,}"
            )
            raise StepFailed("error_truncated", reason)
        return []

    async def _summary(self, turn: int, resolved: list[Block], hook_notes: list[str]) -> str | None:
        earlier = self._conversation.summary
        if len(resolved) == 1:  # Only the opening, which stays.
            return earlier
        settings = self._effects.summary_settings()
        request = SummaryRequest(settings, earlier, resolved, self._summary_tokens, hook_notes)
        most = self._transcript_tokens(settings["model"])
        max_bytes, _ = await self._largest(request.within, byte_size(resolved), most)
        return request.read(await self._effects.summarize(turn, request.within(max_bytes), SUMMARY_ROOM))

    def _transcript_tokens(self, model: str) -> int:
        """The model that summarizes may have a smaller window than the step's own."""
        row = self._state.header.models.get(model)
        if row is None:  # The summary model was changed while the run was paused.
            return self._budget
        return min(self._budget, max(row.context_window - SUMMARY_ROOM.wanted, row.context_window // 2))

    async def _kept(self, active: list[Exchange], entry: Compacted, target: int) -> tuple[list[Block], int]:
        """The latest exchange as whole as it fits, after the earlier ones if that leaves room to go on."""
        *earlier, latest = active or [[]]

        def restarted(kept: list[Block]) -> Conversation:
            return self._conversation.restarted(entry.summary, kept, entry.facts)

        whole, roomy = byte_size(latest), target * 3 // 4
        max_bytes, tokens = await self._largest(lambda size: restarted(carried_over(latest, size)), whole, target)
        kept = carried_over(latest, max_bytes)
        if earlier and tokens <= roomy:
            more = [*(message for each in earlier for message in carried_over(each, _EARLIER_RESULT_BYTES)), *kept]
            if (with_more := await self._size(restarted(more), roomy)) <= roomy:
                return more, with_more
        return kept, tokens

    async def _largest(self, build: Callable[[int], Conversation], size: int, limit: int) -> tuple[int, int]:
        """About the most bytes, up to `size`, with which `build` stays within the limit, and the tokens it takes."""
        size = min(size, 8 * limit)
        while (tokens := await self._size(build(size), limit)) > limit and size > MIN_BYTES:
            size = max(size // 2, min(size * 9 // 10, size - round((tokens - limit) * 1.5 * BYTES_PER_TOKEN)))
        return size, tokens

    async def _size(self, conversation: Conversation, limit: int) -> int:
        """Its tokens, or any upper bound that is within the limit. The API is asked only when the free bound is not."""
        is_unbounded = conversation.unmeasured_media.is_unbounded
        if conversation.input_bound <= limit and not is_unbounded:
            return conversation.input_bound
        if counted := await self._effects.count_tokens(conversation):
            return counted
        # The bytes of a PDF say nothing of its tokens. The next reply will.
        return 0 if is_unbounded else conversation.input_estimate

    def _record_failure(self, entry: Compacted, failure: StepFailed) -> None:
        """The history stays as it was, and the step goes on over its budget, unless it cannot."""
        entry.failure = failure.reason
        self._effects.record(entry)
        if failure.bars_models:
            raise failure
        recent = list(self._state.visit.compactions.values())[-MAX_FAILURES_IN_A_ROW:]
        if entry.trigger == "window" or sum(bool(each.failure) for each in recent) == MAX_FAILURES_IN_A_ROW:
            limit = "the context window" if entry.trigger == "window" else "context_tokens"
            reason = f"the conversation has outgrown {limit}, and cannot be summarized: {failure.reason}"
            raise StepFailed("error_truncated", reason, cause=failure.cause, retryable=failure.retryable)
