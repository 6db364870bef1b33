"""Starts the SDK's executable, and ends it with all that it has started. It runs as a script, in its own process.

The SDK can only add to its caller's environment, and its process outlives a caller that is killed. So this one is
started with no environment, and stands between the two: `launcher.py ORDER_FILE ARGUMENTS...`.
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_POLL_SECONDS = 0.03
_PR_SET_CHILD_SUBREAPER = 36


def main(order_file: Path, arguments: list[str]) -> int:
    """It goes on for as long as the order file and its writer are there."""
    order = json.loads(order_file.read_text(encoding="utf-8"))
    if sys.platform == "linux":  # A process that a shell leaves behind then stays among this one's descendants.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.setsid()  # Or a signal to the caller's whole group would leave nobody to clean up.
    signal.signal(signal.SIGTERM, lambda *_: order_file.unlink(missing_ok=True))
    child = subprocess.Popen([order["executable"], *arguments], env=order["environment"])
    while (code := child.poll()) is None and order_file.exists() and os.getppid() == order["parent"]:
        time.sleep(_POLL_SECONDS)
    _end_descendants(order)
    if os.getppid() != order["parent"]:
        shutil.rmtree(order_file.parent, ignore_errors=True)
    return code or 0


def _end_descendants(order: dict[str, Any]) -> None:
    sys.path.append(order["packages"])
    import psutil

    while found := psutil.Process().children(recursive=True):
        killed = []
        for process in found:
            with suppress(psutil.Error):
                process.kill()
                killed.append(process)
        if not psutil.wait_procs(killed, timeout=1)[0]:  # What is left is another user's, or stuck in the kernel.
            return


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
