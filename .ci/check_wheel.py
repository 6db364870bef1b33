"""Fails unless the wheel holds exactly the tracked source. setuptools silently drops a package it was not told of."""

import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

listing = ["git", "ls-files", "-z", "src", "benchmarks", "router", "schemas", "steps"]
tracked = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.split("\0")
source = {"tierroute/" + name.removeprefix("src/tierroute/") for name in tracked if Path(name).is_file()}
with ZipFile(sys.argv[1]) as wheel:
    shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}

if source != shipped:
    sys.exit(f"missing from the wheel: {sorted(source - shipped)}\nonly in the wheel: {sorted(shipped - source)}")
print(f"The wheel holds all {len(source)} source files.")
