"""How the SDK's process is started: the bundled executable, with nothing of this process's environment or settings."""

import json
import os
import shlex
import sys
from pathlib import Path

import claude_agent_sdk
import psutil

EXECUTABLE = Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude"
"""Left to itself, the SDK would fall back to any `claude` on the machine."""
DAY_SECONDS = 86_400

_TURNED_OFF = (
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS",
    "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK",
    "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS",  # They would go on after their call has its result.
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY",
    "CLAUDE_CODE_DISABLE_CLAUDE_MDS",
    "CLAUDE_CODE_DISABLE_GIT_INSTRUCTIONS",
    "DISABLE_COMPACT",  # It edits the history, which signed thinking does not survive. The step compacts instead.
    "DISABLE_PROMPT_CACHING",  # The step places the markers.
)
_TIMEOUTS = ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS", "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS")
"""A reply is held until it is whole, and may first have waited for a quota. The step's budget bounds that."""


class Launch:
    """The files of one start of the process, in a private folder that is also its home."""

    def __init__(self, folder: Path, cwd: Path, url: str, token: str) -> None:
        self.script, self._order = folder / "launch", folder / "order.json"
        order = {
            "executable": str(EXECUTABLE),
            "environment": _environment(folder, cwd, url, token),
            "parent": os.getpid(),
            "packages": str(Path(psutil.__file__).parents[1]),
        }
        self._order.write_text(json.dumps(order), encoding="utf-8")
        launcher = [sys.executable, "-I", "-S", str(Path(__file__).with_name("launcher.py")), str(self._order)]
        self.script.write_text(f'#!/bin/sh\nexec /usr/bin/env -i {shlex.join(launcher)} "$@"\n', encoding="utf-8")
        self.script.chmod(0o700)

    def end(self) -> None:
        """The launcher then kills the process and its descendants."""
        self._order.unlink(missing_ok=True)


def _environment(folder: Path, cwd: Path, url: str, token: str) -> dict[str, str]:
    own = {"HOME": "home", "CLAUDE_CONFIG_DIR": "config", "TMPDIR": "tmp", "CLAUDE_CODE_TMPDIR": "tmp"}
    for name in own.values():
        (folder / name).mkdir(exist_ok=True)
    return {
        **{variable: str(folder / name) for variable, name in own.items()},
        **dict.fromkeys(_TURNED_OFF, "1"),
        **dict.fromkeys(_TIMEOUTS, str(DAY_SECONDS * 1000)),
        "PATH": "/usr/local/bin:/usr/bin:/bin",
        "GIT_CEILING_DIRECTORIES": str(cwd.parent),  # Or git would work on a repository that `workspaces` lies in.
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": token,
        "CLAUDE_CODE_ENTRYPOINT": "sdk-py",
        "CLAUDE_CODE_MAX_RETRIES": "0",
        "CLAUDE_CODE_MAX_SUBAGENT_SPAWN_DEPTH": "1",
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_BASH_MAINTAIN_PROJECT_WORKING_DIR": "1",  # A `cd` would not outlast a pause, so it outlasts no call.
    }
