"""Reads the tool calls of each case from a store, a comparison or recorded conversations."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from tierroute.benchmarks.compare.comparison import Comparison
from tierroute.benchmarks.compare.results.trial import DROPPED_SUBTYPES, Trial
from tierroute.benchmarks.compare.saved import saved
from tierroute.router.lifecycle.archive import Archive
from tierroute.router.readers.tables.rows import read_rows
from tierroute.router.store import Store
from tierroute.router.store.sqlite.store import SqliteStore
from tierroute.schemas.errors import InputError, UnknownRunError
from tierroute.schemas.journal import CallAnswered, ConversationOpened, MessageAdded
from tierroute.schemas.labels import without_items
from tierroute.schemas.runs import OPEN_SUBTYPES
from tierroute.schemas.spec import suggest
from tierroute.steps.state.run_state import RunState

PathSource = str | os.PathLike[str] | Store | Comparison

_CALL_TYPES = ("tool_use", "server_tool_use", "mcp_tool_use")


class CaseCalls(NamedTuple):
    """The tools that one case called, or why it is `left_out`."""

    id: str
    tools: tuple[str, ...] = ()
    simulated: bool = False
    left_out: str | None = None


def calls_of(source: PathSource, step: str | None, tenant: str | None, design: str | None) -> Iterator[CaseCalls]:
    if isinstance(source, Comparison):
        _refuse("a comparison", step=step, tenant=tenant)
        yield from _trials(_design_of(source, design))
    elif not isinstance(source, str | os.PathLike):
        _refuse("a store", design=design)
        yield from _runs(Archive(source, tenant), step)
    elif _is_sqlite(path := Path(source).expanduser()):
        with closing(SqliteStore(path)) as store:
            yield from calls_of(store, step, tenant, design)
    elif path.suffix.lower() == ".json":
        _refuse("a comparison", step=step, tenant=tenant)
        yield from _trials(saved(path, design).trials.values())
    elif path.suffix.lower() in (".jsonl", ".ndjson"):
        _refuse("conversations", step=step, tenant=tenant, design=design)
        yield from _conversations(path)
    else:
        raise InputError(f"{path} is not a SQLite store, a saved comparison (.json) or conversations (.jsonl)")


def _refuse(kind: str, **options: str | None) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"a {given[0]} cannot be chosen in {kind}")


def _is_sqlite(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(16) == b"SQLite format 3\0"
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _design_of(comparison: Comparison, design: str | None) -> Iterable[Trial]:
    names = list(comparison.trials)
    name = names[0] if design is None and len(names) == 1 else design
    if name is None or name not in names:
        raise InputError(f"name one design of the comparison; {suggest(name or '', names)}")
    return comparison.trials[name]


def _trials(trials: Iterable[Trial]) -> Iterator[CaseCalls]:
    for trial in trials:
        left_out = "not finished" if trial.subtype in DROPPED_SUBTYPES else None
        yield CaseCalls(trial.case, tuple(trial.tools), trial.simulated, left_out)


def _runs(archive: Archive, step: str | None) -> Iterator[CaseCalls]:
    loops_seen: Counter[str] = Counter()
    for info in archive.runs(kinds=("run",)):
        if info.origin:  # It repeats the opening calls of the run that it was forked from.
            yield CaseCalls(info.run_id, left_out="a fork")
        elif info.subtype in (*OPEN_SUBTYPES, "error_api"):
            yield CaseCalls(info.run_id, left_out="not finished")
        else:
            with suppress(UnknownRunError):  # It was deleted since it was listed.
                yield _run(archive.state(info.run_id), step, loops_seen)
    if step is not None and loops_seen and step not in loops_seen:
        raise InputError(f"no finished run has a step {step!r} with tools; {suggest(step, loops_seen)}")


def _run(state: RunState, step: str | None, loops_seen: Counter[str]) -> CaseCalls:
    """In the order in which the model asked, since calls that run together end in any order."""
    tools: list[str] = []
    has_looped = False
    for entry in state.entries:
        name = without_items(state.agent(entry.agent).prefix) + entry.step
        is_chosen = not entry.agent if step is None else name == step
        if isinstance(entry, ConversationOpened) and entry.settings.get("tools"):
            loops_seen[name] += 1
            has_looped |= is_chosen
        elif is_chosen and isinstance(entry, MessageAdded) and entry.role == "assistant":
            replies = (state.entries[part] for part in entry.parts if isinstance(part, int))
            blocks = (block for reply in replies if isinstance(reply, CallAnswered) for block in reply.content)
            tools += [block["name"] for block in blocks if block["type"] in _CALL_TYPES]
    return CaseCalls(
        state.header.run_id, tuple(tools), state.simulated, None if has_looped else "never reached the loop"
    )


def _conversations(path: Path) -> Iterator[CaseCalls]:
    for row in read_rows(path, required=["messages"]):
        messages, where = row.cells["messages"], f"{path}, line {row.line}"
        if not (isinstance(messages, list) and all(isinstance(each, dict) and "role" in each for each in messages)):
            raise InputError(f"{where}: `messages` must be a list of objects, each with a `role`")
        names = [name for message in messages if message["role"] == "assistant" for name in _called(message)]
        if not all(name and isinstance(name, str) for name in names):
            raise InputError(f"{where}: a tool call has no `name`")
        left_out = None if messages else "no messages"
        yield CaseCalls(
            row.text("id") or f"line {row.line}", tuple(names), row.cells.get("simulated") is True, left_out
        )


def _called(message: dict[str, Any]) -> list[Any]:
    """Some libraries record each call twice, as a block and in `tool_calls`."""
    content = message.get("content")
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    calls = [block for block in blocks if block.get("type") in _CALL_TYPES] or message.get("tool_calls") or []
    return [_name_of(call) for call in (calls if isinstance(calls, list) else [calls])]


def _name_of(call: Any) -> Any:
    named = call.get("function", call) if isinstance(call, dict) else None
    return named.get("name") if isinstance(named, dict) else None
