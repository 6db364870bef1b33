"""Deletes a chat, which goes only as a whole: each turn holds what was said in those before it."""

from collections.abc import Callable
from contextlib import ExitStack
from datetime import datetime

from tierroute.router.lifecycle.deletion import delete_run, leased
from tierroute.router.lifecycle.hosted_sessions import HostedSessions
from tierroute.router.run.chat_log import ChatId, ChatLog
from tierroute.router.store import Store
from tierroute.schemas.journal import ChatClosed
from tierroute.schemas.runs import OPEN_SUBTYPES, RunInfo


def delete_chat(
    store: Store, chat: ChatId, sessions: HostedSessions, is_due: Callable[[list[RunInfo]], bool] = lambda _: True
) -> int:
    """Counts the turns that were deleted. Raises `RunBusyError` while a message is being answered."""
    with leased(store, chat.log_id) as lease:
        log = ChatLog.read(store, chat)
        with ExitStack() as leases:
            # The latest messages may be replies, which have no run: then the work is done under an earlier id.
            for run_id in reversed(log.run_ids):
                leases.enter_context(leased(store, run_id))
                if store.info(run_id):
                    break
            turns = [info for info in map(store.info, log.run_ids) if info]
            if not log.entries or not is_due([*filter(None, [store.info(chat.log_id)]), *turns]):
                return 0
            store.append(lease, *log.add(ChatClosed()))  # In case this is cut short, and leaves only some turns.
        for turn in turns:
            delete_run(store, turn.run_id, sessions)
            store.renew(lease)
        store.delete(lease)
    return len(turns)


def is_idle(infos: list[RunInfo], since: datetime) -> bool:
    """Whether nothing has happened since then, and nobody is waited for but the chat's own user."""
    return all(info.updated_at < since and (info.subtype not in OPEN_SUBTYPES or _asks_user(info)) for info in infos)


def _asks_user(info: RunInfo) -> bool:
    return info.subtype == "paused" and all(item.kind == "question" for item in info.pending)
