"""What both SQL stores share: entries as rows, and the query that lists runs. `store` names the store in an error."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tierroute.router.store.json_text import entry_from_json, entry_to_json, info_from_json
from tierroute.schemas.errors import StoreError
from tierroute.schemas.journal import Entry
from tierroute.schemas.runs import RunInfo, RunQuery


class Relisting(NamedTuple):
    """What to list of a run in place of what is there, if its journal still has this many entries."""

    info: RunInfo
    entries: int


@dataclass(frozen=True)
class RunsTable:
    """The table of runs in one dialect of SQL. Its statements give the rows that `listed_runs` reads.

    Attributes:
        is_leased: The condition that a row's run has a lease.
        placeholder: How a named parameter is written, with `{}` for the name.
        find: The function that gives the position of one text in another, or 0.
    """

    name: str
    is_leased: str
    placeholder: str
    find: str

    def select_one(self) -> str:
        """Its parameter is `run_id`."""
        return f"{self._select} WHERE run_id = {self.placeholder.format('run_id')}"

    def select_page(self, query: RunQuery) -> str:
        """Its parameters are the query's `parameters`."""
        parameter = self.placeholder.format
        by_lease = {"running": f"subtype = 'running' AND {self.is_leased}", "interrupted": self._is_interrupted}
        conditions: list[object] = [
            query.subtype and by_lease.get(query.subtype, f"subtype = {parameter('subtype')}"),
            query.tenant and f"tenant = {parameter('tenant')}",
            query.origin and f"origin = {parameter('origin')}",
            query.after and f"(started_at, run_id) < ({parameter('started_at')}, {parameter('run_id')})",
            query.name and f"name = {parameter('name')}",
            query.version and f"version = {parameter('version')}",
            query.thread and f"thread = {parameter('thread')}",
            query.since and f"started_at >= {parameter('since')}",
            query.until and f"started_at < {parameter('until')}",
            f"kind IN ({', '.join(parameter(f'kind_{place}') for place in range(len(query.kinds))) or 'NULL'})",
            *(f"{self.find}(tags, {parameter(f'tag_{place}')}) > 0" for place in range(len(query.tags))),
        ]
        where = " AND ".join(map(str, filter(None, conditions)))
        return f"{self._select} WHERE {where} ORDER BY started_at DESC, run_id DESC LIMIT {parameter('limit')}"

    @property
    def _is_interrupted(self) -> str:
        return f"subtype = 'running' AND NOT {self.is_leased}"

    @property
    def _select(self) -> str:
        return f"SELECT info, {self._is_interrupted} FROM {self.name}"


def parameters(query: RunQuery) -> dict[str, Any]:
    started_at, run_id = query.after or (None, None)
    kinds = {f"kind_{place}": kind for place, kind in enumerate(query.kinds)}
    tags = {f"tag_{place}": _tags_text({key: value}) for place, (key, value) in enumerate(query.tags.items())}
    return vars(query) | {"started_at": started_at, "run_id": run_id} | kinds | tags


def columns(info: RunInfo) -> dict[str, Any]:
    """What a run is found by. Only `subtype` changes once it is listed."""
    names = ("tenant", "origin", "subtype", "started_at", "name", "version", "thread", "kind")
    return {name: getattr(info, name) for name in names} | {"tags": _tags_text(info.tags)}


def _tags_text(tags: Mapping[str, str]) -> str | None:
    """A line each. No tag has a line break and no key an `=`, so a tag is found by finding its line."""
    return "".join(f"\n{key}={value}\n" for key, value in tags.items()) or None


def entry_rows(entries: Sequence[Entry]) -> list[tuple[int, int, str]]:
    """Each entry's position, checksum and text."""
    lines = [(entry.position, entry_to_json(entry)) for entry in entries]
    return [(position, zlib.crc32(line.encode()), line) for position, line in lines]


def checked_entries(rows: Sequence[tuple[int, bytes]], count: int, run_id: str, *, store: object) -> list[Entry]:
    """A journal that has lost a write's intent would have that write made again."""
    if len(rows) != count:
        raise damaged(store, f"run {run_id!r} has {len(rows)} of its {count} entries")
    if any(crc32 != zlib.crc32(line) for crc32, line in rows):
        raise damaged(store, f"an entry of run {run_id!r} is not as it was written")
    try:
        entries = [entry_from_json(line) for _, line in rows]
    except ValueError as error:
        what = f"run {run_id!r} in the store {store} has an entry that this tierroute cannot read"
        raise StoreError(f"{what}; a newer release may have written it") from error
    if any(entry.position != position for position, entry in enumerate(entries)):
        raise damaged(store, f"run {run_id!r} has a gap in its entries")
    return entries


def listed_runs(rows: Sequence[tuple[str, bool]], *, store: object) -> list[RunInfo]:
    try:
        infos = [(info_from_json(info), is_abandoned) for info, is_abandoned in rows]
    except (TypeError, ValueError):
        raise damaged(store, "its list of runs cannot be read") from None
    return [info.model_copy(update={"subtype": "interrupted"}) if abandoned else info for info, abandoned in infos]


def damaged(store: object, what: str) -> StoreError:
    return StoreError(f"the store {store} is damaged: {what}")
