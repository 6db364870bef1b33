"""Reading and removing stored runs. None of it needs a workflow, or executes anything."""

import heapq
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import groupby, islice
from typing import Any, Unpack, get_args

from tierroute.router.lifecycle.chat_deletion import delete_chat, is_idle
from tierroute.router.lifecycle.deletion import delete_due, delete_run
from tierroute.router.lifecycle.hosted_sessions import HostedSessions, SessionKept
from tierroute.router.lifecycle.ownership import belongs_to_another
from tierroute.router.run.chat_log import ChatId
from tierroute.router.run.journal import fold, is_as_listed, recover
from tierroute.router.run.requests import RunFilters, query_of, valid_name, valid_tenant
from tierroute.router.store import Store, busy
from tierroute.router.store.access import each_run
from tierroute.router.store.json_text import entry_to_json
from tierroute.schemas.errors import InputError, RunBusyError, UnknownRunError
from tierroute.schemas.journal import Entry, RunStarted
from tierroute.schemas.runs import OPEN_SUBTYPES, RunInfo, RunKind, RunQuery, RunSubtype
from tierroute.schemas.spec import suggest
from tierroute.steps.outcomes import can_go_on
from tierroute.steps.state.run_state import RunState


class Archive:
    """A store as one tenant sees it, to whom another's run does not exist. With no tenant, it shows every run.

    With a router's `name`, nor does a run of another name exist. One with no name is found, but is never pruned.
    """

    def __init__(self, store: Store, tenant: str | None = None, name: str | None = None) -> None:
        self._store = store
        self._tenant = valid_tenant(tenant)
        self._name = None if name is None else valid_name(name, "name")

    def info(self, run_id: str) -> RunInfo:
        info = self._store.info(valid_name(run_id))
        if info is None or self._tenant not in (None, info.tenant):
            raise self._unknown(run_id)
        self._require_name(run_id, info.name)
        return info

    def journal(self, run_id: str) -> list[Entry]:
        entries = self._store.read(valid_name(run_id))
        if not (entries and isinstance(entries[0], RunStarted) and self._tenant in (None, entries[0].tenant)):
            raise self._unknown(run_id)
        self._require_name(run_id, entries[0].name)
        return entries

    def state(self, run_id: str) -> RunState:
        """An interrupted run is shown as the next worker will find it. One that is running has not `stopped`."""
        state, info = fold(self.journal(run_id)), self.info(run_id)
        if state.stopped is None and info.subtype == "interrupted" and is_as_listed(state, info):
            recover(state)
        return state

    def stopped_state(self, run_id: str) -> RunState:
        if (state := self.state(run_id)).stopped is None:
            raise busy(run_id)
        return state

    def runs(
        self,
        subtype: RunSubtype | None = None,
        limit: int | None = None,
        *,
        kinds: tuple[RunKind, ...] = RunQuery.kinds,
        **filters: Unpack[RunFilters],
    ) -> Iterator[RunInfo]:
        if subtype is not None and subtype not in get_args(RunSubtype):
            raise InputError(f"there is no subtype {subtype!r}; {suggest(subtype, get_args(RunSubtype))}")
        if limit is not None and (type(limit) is not int or limit < 1):
            raise InputError(f"limit must be a whole number, 1 or more, not {limit!r}")
        page = min(limit or RunQuery.limit, RunQuery.limit)
        query = replace(query_of(**filters), subtype=subtype, tenant=self._tenant, kinds=kinds, limit=page)
        return islice(each_run(self._store, replace(query, name=self._name)), limit)

    def routers_runs(
        self, subtype: RunSubtype | None = None, limit: int | None = None, **filters: Unpack[RunFilters]
    ) -> list[RunInfo]:
        """What a router lists: no wrapped calls, but the open runs that it may have begun before it had its name."""
        lists = [self.runs(subtype, limit, kinds=("run",), **filters)]
        if self._name is not None:
            whole = Archive(self._store, self._tenant)
            for each in get_args(RunSubtype):
                if each in OPEN_SUBTYPES and subtype in (None, each):
                    lists.append(info for info in whole.runs(each, kinds=("run",), **filters) if info.name is None)
        merged = heapq.merge(*lists, key=lambda info: (info.started_at, info.run_id), reverse=True)
        # A run whose subtype changes meanwhile can be in two of the lists.
        return list(islice((next(same) for _, same in groupby(merged, lambda info: info.run_id)), limit))

    def latest(self) -> RunInfo:
        if self._tenant is None:
            raise InputError("give a run_id, or a tenant whose latest run is to go on")
        if found := self.routers_runs(limit=1):
            return found[0]
        raise UnknownRunError(f"this store has no run of the tenant {self._tenant!r}")

    def export(self, run_id: str) -> dict[str, Any]:
        journal = [json.loads(entry_to_json(entry)) for entry in self.journal(run_id)]
        return self.info(run_id).model_dump(mode="json") | {"journal": journal}

    def delete(self, run_id: str, sessions: HostedSessions) -> None:
        if (info := self.info(run_id)).kind == "thread":
            delete_chat(self._store, ChatId.of(info), sessions)
        elif info.thread is not None:
            turn = f"run {run_id!r} is a turn of the chat {info.thread!r}, whose later turns hold its words too"
            raise InputError(f"{turn}; to delete the whole chat, delete {ChatId.of(info).log_id!r}")
        else:
            delete_run(self._store, run_id, sessions)

    def prune(self, older_than: timedelta, sessions: HostedSessions) -> int:
        """Delete the runs that ended, and the chats that fell idle, longer ago than this, and count the runs.

        Those that can go on stay. So does one whose hosted session cannot be deleted, which is raised at the end."""
        if not isinstance(older_than, timedelta) or older_than < timedelta(0):
            raise InputError(f"older_than must be a timedelta of 0 or more, not {older_than!r}")
        cutoff = datetime.fromtimestamp(max(time.time() - older_than.total_seconds(), 0), UTC)

        kept: list[SessionKept] = []
        deleted = self._prune_chats(cutoff, sessions, kept) + self._prune_runs(cutoff, sessions, kept)
        if kept:
            raise SessionKept(
                f"{kept[0]}. In all, {len(kept):,} stayed for such a reason, and {deleted:,} were deleted"
            )
        return deleted

    def _prune_chats(self, cutoff: datetime, sessions: HostedSessions, kept: list[SessionKept]) -> int:
        deleted = 0
        query = RunQuery(tenant=self._tenant, name=self._name, kinds=("thread",), after=(cutoff, ""))
        for record in (each for each in each_run(self._store, query) if each.updated_at < cutoff):
            with _going_on(kept):
                deleted += delete_chat(self._store, ChatId.of(record), sessions, lambda infos: is_idle(infos, cutoff))
        return deleted

    def _prune_runs(self, cutoff: datetime, sessions: HostedSessions, kept: list[SessionKept]) -> int:
        def is_old(info: RunInfo | None) -> bool:
            if info is None or self._name not in (None, info.name):  # A fork can have a name that its original lacks.
                return False
            # Nothing can go on with a wrapped client's call. One that is under way has a lease, which keeps it.
            has_ended = info.subtype not in OPEN_SUBTYPES or info.kind == "call"
            return info.thread is None and has_ended and info.updated_at < cutoff

        def is_due(state: RunState) -> bool:
            # Were it forgotten, trying it again would make its writes again.
            is_needed = state.writes and state.stopped and can_go_on(state.stopped.error, by="new_budget")
            return is_old(self._store.info(state.header.run_id)) and not is_needed

        deleted, seen = 0, set[str]()
        query = RunQuery(tenant=self._tenant, name=self._name, after=(cutoff, ""))
        for info in filter(is_old, each_run(self._store, query)):
            if info.run_id not in seen:
                with _going_on(kept):
                    gone, judged = delete_due(self._store, info.run_id, is_due, sessions)
                    deleted += gone
                    seen.update(judged if judged[1:] else ())
        return deleted

    def _require_name(self, run_id: str, owner: str | None) -> None:
        if self._name is not None and owner not in (None, self._name):
            raise UnknownRunError(belongs_to_another(run_id, owner, self._name))

    def _unknown(self, run_id: str) -> UnknownRunError:
        whose = f" of the tenant {self._tenant!r}" if self._tenant else ""
        return UnknownRunError(f"this store has no run {run_id!r}{whose}")


@contextmanager
def _going_on(kept: list[SessionKept]) -> Iterator[None]:
    """One run that cannot be deleted now must not keep all the others."""
    try:
        yield
    except RunBusyError:
        pass
    except SessionKept as error:
        kept.append(error)
