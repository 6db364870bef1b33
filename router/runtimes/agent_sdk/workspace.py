"""A run's working directory, which outlasts its pauses, and the paths within it."""

import os
import re
import tempfile
import weakref
from pathlib import Path
from typing import Any
from urllib.parse import quote

import platformdirs

from tierroute.router.runtimes.agent_sdk.folders import make_folder, remove_folder
from tierroute.router.runtimes.host import Host
from tierroute.router.store.access import is_in_memory
from tierroute.router.threads import in_thread
from tierroute.schemas.journal import Entry, RuntimeNoted
from tierroute.steps.kinds.agent_sdk import AgentSdk
from tierroute.steps.outcomes import StepFailed
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import digest

_NOTE = "working directory"
_PREFIX = "tierroute-work-"
_MAX_NAME_BYTES = 200


async def workspace_for(step: AgentSdk, host: Host) -> Path:
    """The steps of a run share the one that the first of them made. A branch or a subagent has its own."""
    state = host.scope.state
    notes = [each for each in _notes(state.entries) if each.agent == state.header.agent]
    if notes and notes[-1].data["run"] != state.header.run_id:
        problem = "this fork begins after the run had worked on its files, which cannot be put back as they were"
        raise StepFailed("error_during_execution", f"{problem}; fork at the first visit to {notes[0].step}")
    new: dict[str, Any] = {"is_users": step.workspaces is not None, "run": state.header.run_id}
    about = notes[-1].data if notes else new | {"path": str(_new_path(step, host))}
    path = Path(about["path"])
    if not notes:  # Before there is anything that deleting the run would have to remove.
        await host.note(_NOTE, about)
    try:
        if not about.get("is_made"):
            await in_thread(lambda: make_folder(path, step.files, host.scope.journal.held_lease.store))
            await host.note(_NOTE, about | {"is_made": True})
    except OSError as error:
        raise StepFailed("error_during_execution", f"cannot make {path}: {error}", retryable=True) from None
    if not await in_thread(path.is_dir):
        reason = f"the run's working directory {path} is gone, or is on another machine"
        raise StepFailed("error_during_execution", reason, retryable=True)
    return path


def remove_workspaces(state: RunState) -> None:
    """Those that the user has given no place. A journal can be edited, so it is not trusted to name any other path."""
    for each in _notes(state.entries):
        name = Path(each.data["path"]).name
        is_ours = not each.data["is_users"] and each.data["run"] == state.header.run_id
        if is_ours and re.fullmatch(rf"{_PREFIX}\w+", name):
            for place in (_default_place(), Path(tempfile.gettempdir())):
                remove_folder(place / name)


def relative(path: str, workspace: Path) -> str:
    """With links followed, so that a rule sees the file that would be touched. One that leads outside is absolute."""
    real = Path(os.path.realpath(workspace / path)) if "\0" not in path and not path.startswith("~") else Path(path)
    return str(real.relative_to(workspace) if real.is_relative_to(workspace) else real)


def _notes(entries: list[Entry]) -> list[RuntimeNoted]:
    return [each for each in entries if isinstance(each, RuntimeNoted) and each.name == _NOTE]


def _default_place() -> Path:
    return platformdirs.user_data_path("tierroute", appauthor=False) / "workspaces"


def _new_path(step: AgentSdk, host: Host) -> Path:
    state, store = host.scope.state, host.scope.journal.held_lease.store
    if step.workspaces is not None:
        return Path(step.workspaces).resolve() / _name(state)
    name = _PREFIX + state.stable_id(_NOTE)
    if not is_in_memory(store):
        return _default_place().resolve() / name
    path = Path(tempfile.gettempdir()).resolve() / name
    weakref.finalize(store, remove_folder, path)  # Nothing can resume the run after that.
    return path


def _name(state: RunState) -> str:
    """A run's id can be any text, and must lead to a folder of its own."""
    name = quote(state.header.run_id, safe="").replace(".", "%2E")
    if state.prefix:
        name += "." + quote(state.prefix.rstrip("/"), safe="[]") + ("" if state.branch else f".{state.header.agent}")
    return name if len(name) <= _MAX_NAME_BYTES else digest(name)
