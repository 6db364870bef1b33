"""A chat's own record in the store: the order in which its messages came, and whether it is closed.

It is kept as a journal, so that any store can hold it. All that was said is in the runs that it names.
"""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal

from tierroute.router.store import Store
from tierroute.schemas.journal import ChatClosed, Entry, MessageQueued
from tierroute.schemas.runs import RunInfo
from tierroute.steps.values.json_data import digest


@dataclass(frozen=True)
class ChatId:
    """Routers with different names, and different tenants, have different chats under the same id."""

    thread: str
    tenant: str | None
    name: str | None

    @classmethod
    def of(cls, info: RunInfo) -> "ChatId":
        """For the chat's own record, or any of its turns."""
        assert info.thread is not None
        return cls(info.thread, info.tenant, info.name)

    @property
    def log_id(self) -> str:
        return f"thread_{digest(self.name, self.tenant, self.thread)}"

    def run_id_for(self, message_id: str) -> str:
        return f"run_{digest(self.log_id, message_id)}"


@dataclass
class ChatLog:
    """The record as it was read."""

    chat: ChatId
    entries: list[Entry] = field(default_factory=list)

    @classmethod
    def read(cls, store: Store, chat: ChatId) -> "ChatLog":
        return cls(chat, store.read(chat.log_id))

    @property
    def is_closed(self) -> bool:
        return any(isinstance(entry, ChatClosed) for entry in self.entries)

    @property
    def run_ids(self) -> list[str]:
        """One for each message, oldest first. No run has the id of one that replied to a question, or never began.

        A message that never began and was sent again stands where it came last.
        """
        newest_first = (entry.run_id for entry in reversed(self.entries) if isinstance(entry, MessageQueued))
        return list(dict.fromkeys(newest_first))[::-1]

    def add(self, entry: MessageQueued | ChatClosed) -> tuple[list[Entry], RunInfo]:
        """Gives what to append to the store."""
        entry.position, entry.at = len(self.entries), time.time()
        self.entries.append(entry)
        return [entry], self._info()

    def _info(self) -> RunInfo:
        return RunInfo(
            run_id=self.chat.log_id,
            kind="thread",
            thread=self.chat.thread,
            tenant=self.chat.tenant,
            name=self.chat.name,
            subtype="success",
            step="",
            pending=[],
            retryable=False,
            cost_usd=Decimal(0),
            simulated=False,
            origin=None,
            started_at=datetime.fromtimestamp(self.entries[0].at, UTC),
            updated_at=datetime.fromtimestamp(self.entries[-1].at, UTC),
        )
