"""Removing a working directory, as a user whom permissions bind."""

import subprocess
import sys

import pytest

REMOVES = """
import os, pathlib, tempfile
from tierroute.router.runtimes.agent_sdk.folders import remove_folder

if os.geteuid() == 0:
    os.setuid(65534)
with tempfile.TemporaryDirectory(dir="/tmp") as folder:
    work, outside = pathlib.Path(folder, "work"), pathlib.Path(folder, "outside")
    (work / "cache/module").mkdir(parents=True)
    outside.mkdir(0o500)
    (work / "link").symlink_to(outside)
    (work / "cache").chmod(0)
    remove_folder(work)
    print(work.exists(), oct(outside.stat().st_mode & 0o777))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs Unix permissions")
def test_read_only_folders_go_too_and_no_link_is_followed():
    done = subprocess.run([sys.executable, "-c", REMOVES], capture_output=True, text=True)
    assert done.stdout.split() == ["False", "0o500"], done.stderr
