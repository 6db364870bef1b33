"""Times `tierroute compare` on a labelled file and on ten copies of it, on the simulator.

    python perf/compare_scale.py FILE.jsonl [--split test]

Each line of the file has `text` and `label`. The stand-in picks the label that shares most words with the message.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

STAND_IN = """\
import re

def words(text):
    return set(re.findall("[a-z]+", text.lower()))

def stand_in(request):
    labels, said = request.schema["properties"]["label"]["enum"], words(request.text.partition("<workflow:")[0])
    ties = labels if "haiku" in request.model else labels[::-1]
    best = max(ties, key=lambda label: len(words(label) & said))
    return {"label": best, "sure": len(words(best) & said) > 1}
"""


def write_designs(folder: Path, labels: list[str]) -> None:
    def step(name: str, **options: Any) -> dict[str, Any]:
        output = {"label": labels, "sure": "boolean"}
        return {"name": name, "kind": "classify", "model": name, "prompt": "Sort it.", "output": output, **options}

    unsure = [{"to": "sonnet", "when": {"sure": False}}]
    (folder / "stand_in.py").write_text(STAND_IN)
    for name, steps in {"single": [step("sonnet")], "routed": [step("haiku", next=unsure), step("sonnet")]}.items():
        flow = {"version": 1, "module": "stand_in.py", "stand_in": "stand_in", "steps": steps}
        (folder / f"{name}.yaml").write_text(json.dumps(flow))


def measure(folder: Path, rows: list[dict[str, str]], copies: int) -> dict[str, float]:
    with (folder / "cases.jsonl").open("w") as file:
        for row in rows * copies:
            file.write(json.dumps({"text": row["text"], "expected.label": row["label"]}) + "\n")
    reports = ["--html", "report.html", "--csv", "report.csv", "--save", "report.json"]
    command = [sys.executable, "-m", "tierroute", "compare", "single.yaml", "routed.yaml", "--cases", "cases.jsonl"]
    started = time.perf_counter()
    process = subprocess.Popen([*command, "--simulate", *reports], cwd=folder, env={}, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the comparison failed")
    return {
        "cases": len(rows) * copies,
        "seconds": time.perf_counter() - started,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
        "page_kb": (folder / "report.html").stat().st_size / 1e3,
        "page_seconds": seconds_to_open(folder / "report.html"),
    }


def seconds_to_open(page: Path) -> float:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        tab.goto(page.as_uri())
        tab.screenshot()
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--split")
    parser.add_argument("--cases", type=int, help="use only the first so many")
    given = parser.parse_args()
    with given.file.open(encoding="utf-8") as file:
        rows = [row for row in map(json.loads, file) if given.split in (None, row.get("split"))][: given.cases]
    with tempfile.TemporaryDirectory() as name:
        write_designs(Path(name), sorted({row["label"] for row in rows}))
        small, large = (measure(Path(name), rows, copies) for copies in (1, 10))
    for figure in small:
        print(f"{figure:<13}{small[figure]:>12,.1f}{large[figure]:>12,.1f}{large[figure] / small[figure]:>8.1f}x")


if __name__ == "__main__":
    main()
