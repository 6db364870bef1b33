"""Times `tierroute compare` on a labelled file and on ten copies of it, on the simulator.

    python perf/compare_scale.py FILE.jsonl [--split test]
    python perf/compare_scale.py FILE.jsonl --long 30000 [--wrong 0.8] [--page KEPT.html]

Each line of the file has `text` and `label`. The stand-in picks the label that shares most words with the message.
`--long` measures the page instead, on that many cases whose messages, tool results and replies are of real length.
"""

import argparse
import json
import os
import pickle
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tierroute import Case, Loop, Router, compare, tool
from tierroute.benchmarks.compare.html.page import page_chunks
from tierroute.benchmarks.compare.trials.designs import SavedDesign
from tierroute.testing import Request, Simulator, ToolUse

LONG_CASES_RUN = 200
RSS_BYTES = 1 if sys.platform == "darwin" else 1024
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
        "peak_mb": usage.ru_maxrss * RSS_BYTES / 1e6,
        **page_figures(folder / "report.html"),
    }


def page_figures(page: Path) -> dict[str, float]:
    """The page is open once its first rows are drawn. The CPU times are those of the process that draws it."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline).new_page()
        tab.set_default_timeout(600_000)
        session, figures = tab.context.new_cdp_session(tab), {"page_mb": page.stat().st_size / 1e6}
        session.send("Performance.enable")

        def cpu_seconds() -> float:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return float(next(each["value"] for each in metrics if each["name"] == "ProcessTime"))

        started = time.perf_counter()
        tab.goto(page.as_uri() + "#cases", wait_until="commit")
        tab.wait_for_selector("#rows .case")
        figures |= {"open_seconds": time.perf_counter() - started, "open_cpu": cpu_seconds()}
        tab.wait_for_load_state()
        figures |= {"load_seconds": time.perf_counter() - started, "load_cpu": cpu_seconds()}
        started = time.perf_counter()
        tab.goto(page.as_uri() + "#cases?kind=any&q=no+text+has+this")
        tab.wait_for_selector("#status:text('No case matches')")
        searched = {"search_seconds": time.perf_counter() - started, "search_cpu": cpu_seconds() - figures["load_cpu"]}
        return figures | searched


class Answer(BaseModel):
    label: str
    reply: str


def long_design(model: str, texts: list[str], wrong_share: float) -> Router[Answer]:
    """It looks something up and writes a reply, both made of other messages so that they compress as prose does."""
    chance = random.Random(model)

    @tool(writes=False)
    def history(customer: str) -> list[dict[str, Any]]:
        """The customer's earlier tickets."""
        own = random.Random(customer)
        return [{"ticket": own.randrange(10**6), "text": " ".join(own.sample(texts, 4))} for _ in range(8)]

    def respond(request: Request) -> ToolUse | Answer:
        if not request.tool_results:
            return ToolUse("history", {"customer": request.text[:30]})
        return Answer(label="no" if chance.random() < wrong_share else "yes", reply=" ".join(chance.sample(texts, 12)))

    step = Loop("answer", model=model, prompt="Help.", tools=[history], output=Answer)
    return Router(step, client=Simulator(respond=respond, keep_requests=False).async_client())


def measure_long(page: Path, texts: list[str], count: int, wrong_share: float) -> dict[str, float]:
    """Runs a few cases and copies their trials. The copies are too far apart for compression to notice them."""
    chance = random.Random(0)
    run = [Case(str(n), " ".join(chance.sample(texts, 12)), {"label": "yes"}) for n in range(LONG_CASES_RUN)]
    designs = {model: long_design(model, texts, wrong_share) for model in ("sonnet", "haiku")}
    trials = compare(designs, run).trials

    def copies(originals: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        """Through pickle, so that they share no memory."""
        return ((str(n), pickle.loads(pickle.dumps(originals[n % len(run)]))) for n in range(count))

    cases = [replace(case, id=n) for n, case in copies(run)]
    again = {name: {(n, 0): replace(trial, case=n) for n, trial in copies(own)} for name, own in trials.items()}
    comparison = compare({name: SavedDesign(name, own) for name, own in again.items()}, cases)
    started = time.process_time()
    with page.open("w", encoding="utf-8") as file:
        file.writelines(page_chunks(comparison))
    return {
        "cases": count,
        "write_cpu": time.process_time() - started,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_BYTES / 1e6,
        **page_figures(page),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--split")
    parser.add_argument("--cases", type=int, help="use only the first so many")
    parser.add_argument("--long", type=int, metavar="CASES")
    parser.add_argument("--wrong", type=float, default=0.8, help="the share of long cases that each design gets wrong")
    parser.add_argument("--page", type=Path, help="keep the page of the long cases here")
    given = parser.parse_args()
    with given.file.open(encoding="utf-8") as file:
        rows = [row for row in map(json.loads, file) if given.split in (None, row.get("split"))][: given.cases]
    with tempfile.TemporaryDirectory() as name:
        if given.long:
            page = (given.page or Path(name) / "report.html").absolute()
            for figure, value in measure_long(page, [row["text"] for row in rows], given.long, given.wrong).items():
                print(f"{figure:<15}{value:>12,.2f}")
            return
        write_designs(Path(name), sorted({row["label"] for row in rows}))
        small, large = (measure(Path(name), rows, copies) for copies in (1, 10))
    for figure in small:
        print(f"{figure:<15}{small[figure]:>12,.1f}{large[figure]:>12,.1f}{large[figure] / small[figure]:>8.1f}x")


if __name__ == "__main__":
    main()
