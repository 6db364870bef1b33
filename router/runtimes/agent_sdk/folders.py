"""Makes a working directory from the user's files, and removes one."""

import logging
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from tierroute.router.store import Store
from tierroute.router.store.sqlite.store import SqliteStore

logger = logging.getLogger("tierroute")


def make_folder(path: Path, files: Path | str | None, store: Store) -> None:
    """Whole or not at all. One that the user has made ready is taken as it is."""
    if path.is_dir():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".making-") as scratch:
        draft = Path(scratch, "workspace")
        _copy(Path(files).resolve(), draft, {path.parent, *_files_of(store)}) if files else draft.mkdir()
        draft.chmod(0o700)
        draft.rename(path)


def remove_folder(path: Path) -> None:
    """With its read-only folders too, such as a build tool leaves."""
    if path.is_symlink() or not path.is_dir():
        return
    _let_owner_in(path)
    for folder, names, _ in os.walk(path):
        for name in names:
            _let_owner_in(Path(folder, name))
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        logger.warning("the working directory %s could not be removed", path)


def _let_owner_in(folder: Path) -> None:
    with suppress(OSError):
        if not folder.is_symlink():
            folder.chmod(stat.S_IRWXU)


def _files_of(store: Store) -> list[Path]:
    """They hold other runs. And to close a copy's source would drop this process's locks on the database."""
    if not isinstance(store, SqliteStore):
        return []
    return [Path(f"{store.path.resolve()}{suffix}") for suffix in ("", "-wal", "-shm", "-journal")]


def _copy(source: Path, target: Path, private: set[Path]) -> None:
    def is_left_out(path: Path) -> bool:
        is_special = not (path.is_symlink() or path.is_file() or path.is_dir())  # Such as a daemon's socket.
        return path in private or is_special or (path.name == ".git" and _leads_back(path, source))

    def left_out(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if is_left_out(Path(folder, name))]

    shutil.copytree(source, target, symlinks=True, ignore=left_out)


def _leads_back(git: Path, source: Path) -> bool:
    """Whether its copy would still point to the original's repository, as that of a linked worktree does."""
    if git.is_symlink():
        target = git.readlink()
    elif git.is_file():
        target = Path(os.fsdecode(git.read_bytes().removeprefix(b"gitdir:").strip()))
    else:
        return False
    return target.is_absolute() or not Path(os.path.normpath(git.parent / target)).is_relative_to(source)
