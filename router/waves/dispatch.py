"""Takes message batches from their first request to their last result, so that none is ever created twice.

The API has no idempotency key, and a batch has no name. So the intent to create one is stored first, and a nonce begins
each of its `custom_id`s. If the answer is lost, the batch is looked for by its size and proved by its results.
"""

import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Any, Protocol, TypeVar

from tierroute.router.backend.errors import ApiFailure
from tierroute.router.backend.message_batches import (
    KEPT_SECONDS,
    MAX_BYTES,
    MAX_REQUESTS,
    BatchEndpoints,
    Outcome,
    RemoteBatch,
)
from tierroute.router.backend.protocol import Body
from tierroute.router.meter.retries.backoff import with_retries
from tierroute.router.meter.retries.throttle import Throttle
from tierroute.schemas.errors import MissingKeyError, TierrouteError
from tierroute.schemas.journal import BatchNoted

logger = logging.getLogger("tierroute")

T = TypeVar("T")

FULL_AT_REQUESTS, FULL_AT_BYTES = 10_000, 32_000_000
"""A batch is in memory until it is sent, so it is sent well before the API's limits."""
_RESULTS_AT_ONCE = 500
_POLLS_TO_BE_LISTED, _LEAST_SECONDS_TO_BE_LISTED = 5, 120
"""How soon the API lists a new batch is not documented."""
_LISTED_OUT_OF_ORDER_SECONDS = 60
_ENVELOPE_BYTES = 64
_LONGEST_RETRY_WAIT_SECONDS = 120


class Books(Protocol):
    """Where batches are noted, and their results go. Each method may be called again after a crash."""

    async def note(self, batch: BatchNoted) -> None:
        """Returns once it would outlast a crash, and raises if the books have become another process's."""

    async def deliver(self, batch: BatchNoted, results: Sequence[tuple[str, Outcome]]) -> None:
        """Close the calls with these keys."""

    async def close_rest(self, batch: BatchNoted, outcome: Outcome) -> None:
        """Close every call of this batch that is still open."""


@dataclass
class Draft:
    """A batch that is being filled."""

    note: BatchNoted
    endpoints: BatchEndpoints
    max_bytes: int
    requests: list[bytes] = field(default_factory=list)
    size: int = _ENVELOPE_BYTES

    @property
    def is_full(self) -> bool:
        return len(self.requests) >= FULL_AT_REQUESTS or self.size >= min(FULL_AT_BYTES, self.max_bytes // 2)

    def add(self, key: str, request: Body, region: str | None) -> bool:
        """Whether the API's limits leave room. One request that is too large even alone is left for it to refuse."""
        encoded = self.endpoints.encoded(f"{self.note.nonce}-{key}", request, region)
        if self.requests and (len(self.requests) >= MAX_REQUESTS or self.size + len(encoded) > self.max_bytes):
            return False
        self.requests.append(encoded)
        self.size += len(encoded) + 1
        return True


class Dispatcher:
    """The message batches of one job. Only one process at a time may have it."""

    def __init__(self, endpoints: BatchEndpoints, books: Books, *, retries: int, poll_seconds: float) -> None:
        self._endpoints, self._books, self._retries, self._poll_seconds = endpoints, books, retries, poll_seconds
        self._notes: dict[str, BatchNoted] = {}
        self._max_bytes = MAX_BYTES
        self._strangers: set[str] = set()
        self._cancelled: set[str] = set()
        self._vanished_in_a_row = 0
        self.found_cancelled: list[BatchNoted] = []
        """Those that had been cancelled when they were collected, by whomever."""

    def load(self, notes: Iterable[BatchNoted]) -> None:
        """Oldest first."""
        self._notes = {note.nonce: note for note in notes}

    @property
    def open_batches(self) -> list[BatchNoted]:
        return [note for note in self._notes.values() if note.state != "closed"]

    async def new_draft(self) -> Draft:
        """It is noted before any call joins it, so that the next process releases them if this one dies."""
        return Draft(await self._note(BatchNoted(nonce=secrets.token_hex(6))), self._endpoints, self._max_bytes)

    async def withdraw(self, draft: Draft) -> None:
        await (self._close(draft.note, None) if draft.requests else self._note(draft.note, state="closed"))

    async def send(self, draft: Draft) -> bool:
        """Whether the API may take more. If not, the calls are withdrawn, and go into a later wave."""
        if not draft.requests:
            await self.withdraw(draft)
            return True
        try:
            newest, _, _ = await self._retried(lambda: self._endpoints.page(1))
            # By the server's own clock, which this machine's may be hours from.
            after, since = (newest[0].id, newest[0].created_at) if newest else (None, 0)
            note = await self._note(draft.note, state="sending", size=len(draft.requests), after=after, since=since)
            if created := await self._retried(lambda: self._create(draft)):
                await self._found(note, created)
        except ApiFailure as refusal:
            await self._see_to_refusal(draft, refusal)
            return False
        return True

    async def collect(self, *, gives_up: bool = False) -> bool:
        """Delivers the batches that have ended, and says whether none is left open.

        With `gives_up`, one that the API no longer knows is counted at its worst case. Otherwise that is an error.
        """
        for note in self.open_batches:
            try:
                await self._collect(note, gives_up=gives_up)
            except ApiFailure as failure:
                if not failure.retryable:
                    raise _error(f"message batch {note.batch_id or 'in doubt'} cannot be read", failure) from None
                logger.warning("a message batch could not be read, and is tried again at the next poll: %s", failure)
        return not self.open_batches

    async def cancel(self) -> None:
        """Only what is known to be ours. A batch in doubt may be someone else's."""
        for batch_id in {note.batch_id for note in self.open_batches if note.batch_id} - self._cancelled:
            try:
                await self._retried(lambda: self._endpoints.cancel(batch_id))  # noqa: B023 (It is awaited here.)
            except ApiFailure as failure:
                if failure.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):  # Ended, or gone.
                    raise _error(f"message batch {batch_id} was not cancelled", failure) from None
            self._cancelled.add(batch_id)

    async def _create(self, draft: Draft) -> RemoteBatch | None:
        """`None` if it may exist. A server can fail after it has made the batch, so only a refusal is sure."""
        try:
            return await self._endpoints.create(draft.requests)
        except ApiFailure as failure:
            if not failure.maybe_billed and failure.status not in (500, 503, HTTPStatus.CONFLICT):
                raise
            logger.warning("a message batch may have been created, and will be looked for: %s", failure)
            return None

    async def _see_to_refusal(self, draft: Draft, refusal: ApiFailure) -> None:
        is_too_large = refusal.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        await self._close(draft.note, refusal if is_too_large and not draft.requests[1:] else None)
        if is_too_large:  # A gateway's limit can be lower than the API's.
            self._max_bytes = draft.size // 2 if draft.requests[1:] else self._max_bytes
        elif not (refusal.retryable and self.open_batches):  # The API's queue has room again once those have ended.
            raise _error("a message batch was not created", refusal) from None

    async def _collect(self, note: BatchNoted, *, gives_up: bool) -> None:
        if note.state == "filling":  # Its process died.
            await self._close(note, None)
            return
        if note.state == "sending" and (note := await self._look_for(note)).state != "created":
            return
        assert note.batch_id is not None
        try:
            batch = await self._endpoints.retrieve(note.batch_id)
        except ApiFailure as failure:
            if failure.status != HTTPStatus.NOT_FOUND:
                raise
            if note.simulated and failure.simulated:  # It went with the process whose simulator had it.
                await self._close(note, None)
            elif gives_up or time.time() > note.at + KEPT_SECONDS:
                await self._close(note, _lost(note))
            else:
                advice = "use a key of the workspace that has it, or cancel the batch to count it at its worst case"
                raise TierrouteError(f"the API does not know the message batch {note.batch_id}; {advice}") from None
            return
        if batch.has_ended:
            self.found_cancelled += [note] * batch.is_cancelled
            await (self._deliver(note, batch) if batch.has_results else self._close(note, _lost(note)))

    async def _deliver(self, note: BatchNoted, batch: RemoteBatch) -> None:
        chunk: list[tuple[str, Outcome]] = []
        async with aclosing(self._endpoints.results(batch)) as results:
            async for custom_id, outcome in results:
                nonce, _, key = custom_id.partition("-")
                if nonce != note.nonce:
                    raise TierrouteError(f"message batch {batch.id} has a result for {custom_id!r:.80}, not sent in it")
                chunk.append((key, outcome))
                if len(chunk) >= _RESULTS_AT_ONCE:
                    await self._books.deliver(note, chunk)
                    chunk = []
        await self._books.deliver(note, chunk)
        await (self._note(note, state="closed") if batch.size == note.size else self._close(note, _lost(note)))

    async def _look_for(self, note: BatchNoted) -> BatchNoted:
        """A batch shows its `custom_id`s only once it has ended, so any of the same size is waited for."""
        candidates, simulated = await self._candidates(note)
        for batch in (each for each in candidates if each.has_ended and each.has_results):
            if await self._is_ours(note, batch):
                return await self._found(note, batch)
            self._strangers.add(batch.id)
        if left := [each for each in candidates if each.id not in self._strangers]:
            return await self._close(note, _lost(note)) if all(each.has_ended for each in left) else note
        if note.missed_at is None:
            return await self._note(note, missed_at=time.time())
        patience = max(_POLLS_TO_BE_LISTED * self._poll_seconds, 0 if simulated else _LEAST_SECONDS_TO_BE_LISTED)
        if time.time() < note.missed_at + patience:
            return note
        closed = await self._close(note, None)
        self._vanished_in_a_row += 1
        if self._vanished_in_a_row > self._retries + 1:
            raise TierrouteError(f"{self._vanished_in_a_row} message batches in a row got no answer, and do not exist")
        return closed

    async def _candidates(self, note: BatchNoted) -> tuple[list[RemoteBatch], bool]:
        taken = {note.after, *self._strangers, *(each.batch_id for each in self._notes.values())}
        found, after_id, oldest = [], None, note.since - _LISTED_OUT_OF_ORDER_SECONDS
        while True:
            page, has_more, simulated = await self._endpoints.page(100, after_id)
            found += [each for each in page if each.created_at >= oldest and _may_be(each, note)]
            if not (has_more and page) or page[-1].created_at < oldest:
                return [each for each in found if each.id not in taken], simulated
            after_id = page[-1].id

    async def _is_ours(self, note: BatchNoted, batch: RemoteBatch) -> bool:
        async with aclosing(self._endpoints.results(batch)) as results:
            custom_id, _ = await anext(results)
        return custom_id.startswith(f"{note.nonce}-")

    async def _found(self, note: BatchNoted, batch: RemoteBatch) -> BatchNoted:
        self._vanished_in_a_row = 0
        return await self._note(note, state="created", batch_id=batch.id, simulated=batch.simulated)

    async def _close(self, note: BatchNoted, outcome: Outcome) -> BatchNoted:
        await self._books.close_rest(note, outcome)
        return await self._note(note, state="closed")

    async def _note(self, note: BatchNoted, **changes: Any) -> BatchNoted:
        await self._books.note(note := replace(note, at=time.time(), **changes))
        self._notes[note.nonce] = note
        return note

    def _retried(self, attempt: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return with_retries(attempt, Throttle(1), self._retries, lambda: _LONGEST_RETRY_WAIT_SECONDS)


def _may_be(batch: RemoteBatch, note: BatchNoted) -> bool:
    """A batch from before ours whose results are gone could never be told apart, and would be taken for lost."""
    is_archived = batch.has_ended and not batch.has_results
    return batch.size == note.size and not (is_archived and batch.created_at <= note.since)


def _lost(note: BatchNoted) -> ApiFailure:
    reason = f"its result is gone from the message batch {note.batch_id or 'that it may have been in'}"
    return ApiFailure(reason, retryable=True, maybe_billed=True, simulated=note.simulated)


def _error(what: str, failure: ApiFailure) -> TierrouteError:
    kind = MissingKeyError if failure.cause == "key_refused" else TierrouteError
    return kind(f"{what}, as {failure}. What was sent before is kept, and the same call or command goes on from here")
