"""Runs the manual's commands that install or measure, in a copy of the checkout with an environment of its own.

They need the package index and several minutes, so `.ci/run` calls this, and `make test` does not.
Given words, it runs the installs and only the other commands that hold one of them.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from doc_pages import CI_RUNS_ITSELF, ROOT, checkout_commands
from doc_project import FLOW

PUBLIC_DATA = ROOT.parent / "shared" / "data"

# The flag that makes each of the long measurements short. Their figures are not looked at.
SHORTER = {
    "perf/overhead.py": "--rounds 2",
    "perf/outage.py": "--runs 1",
    "perf/compare_scale.py": "--cases 50",
    "perf/learned_study.py": "--labels 300 --draws 1",
    "perf/many_machines.py": "--runs 40 --lease-seconds 8",
    "perf/audit_at_scale.py": "--runs 2000",
    "perf/runs_at_scale.py": "--runs 2000",
    "perf/side_by_side.py": "--rounds 1",
    "perf/tight_quotas.py": "--repeats 1",
    "perf/wrap_overhead.py": "--rounds 2",
    "tests/helpers/audit_study.py": "--draws 10",
    "tests/helpers/recommendation_study.py": "--draws 10",
    "tests/helpers/calibration_study.py": "--draws 1",
    "tests/helpers/statistics_study.py": "--draws 10",
    "tests/helpers/tune_mbpp.py": "--cases 40",
    "tests/helpers/tune_study.py": "--draws 2",
    "tests/helpers/upgrade_study.py": "--conversations 3",
}


def steps(words=()):
    """What the manual installs comes before the test tools, which would hide an extra that it lacks."""
    commands = [command for command in checkout_commands() if command not in {"make demo", *CI_RUNS_ITSELF}]
    installs = [command for command in commands if command.startswith("pip ")]
    others = [command for command in commands if command not in installs]
    others = [command for command in others if not words or any(word in command for word in words)]
    return ["make demo", "pip install --upgrade pip", *installs, "pip install '.[dev]'", *others]


def filled_in(command, clone):
    command = command.replace("path/to/clone", str(clone)).replace("/dev/shm/", "")
    return " ".join([command, *(flags for script, flags in SHORTER.items() if script in command)])


def environment(command, clone):
    """Only an install is told how to reach the package index, and only embeddings the hub. Nothing is given a key."""
    own = {"PATH": f"{clone / '.venv' / 'bin'}{os.pathsep}{os.environ['PATH']}", "HOME": str(clone.parent)}
    for_pip = {name: value for name, value in os.environ.items() if re.match(r"(?i)PIP_|SSL_|HOME$|\w+_proxy$", name)}
    if re.search("embeddings|learned_study", command):
        return own | {
            name: value for name, value in os.environ.items() if re.match(r"(?i)HF_HUB_|SSL_|\w+_proxy$", name)
        }
    return own | for_pip if command.startswith(("pip ", "make ")) else own


def copy_checkout(clone):
    shutil.copytree(ROOT, clone, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
    for file in [*PUBLIC_DATA.glob("*.jsonl"), PUBLIC_DATA / "tau2_airline_policy.md"]:
        (clone / file.name).symlink_to(file)
    (clone / "flow.yaml").write_text(FLOW)
    (clone / "rows.csv").write_text("".join(["text\n", *(f"Where is parcel {n}?\n" for n in range(200))]))


def run(command, clone):
    started, words = time.monotonic(), ["bash", "-o", "pipefail", "-c", filled_in(command, clone)]
    done = subprocess.run(words, cwd=clone, env=environment(command, clone), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    print(f"{time.monotonic() - started:5.0f} s  {command}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        copy_checkout(clone := Path(folder) / "tierroute")
        for command in steps(sys.argv[1:]):
            run(command, clone)
