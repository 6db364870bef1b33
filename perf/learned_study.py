"""Measures `learn` on parts of a labelled file that has `text`, `label` and `split`, and on a large file made from it.

    python perf/learned_study.py FILE.jsonl few [--labels 4000] [--draws 5]
    python perf/learned_study.py FILE.jsonl remedies [--labels 1000] [--draws 5]
    python perf/learned_study.py FILE.jsonl unknown [--labels 7000]
    python perf/learned_study.py FILE.jsonl scale [--labels 100000]

`few` trains on random samples of the training rows, with embeddings and without, and measures on the test rows.
The others never read the test rows. `remedies` follows the advice that a sample too small for a model gets. `unknown`
tests on traffic of which some labels were not trained on. `scale` times the training on altered copies.
"""

import argparse
import json
import random
import resource
import tempfile
import time
from itertools import cycle
from pathlib import Path

import numpy as np

from tierroute import Learning, learn
from tierroute.router.workflow.encoder import DEFAULT, OnnxEncoder

LIMIT = 0.02
Rows = list[dict[str, str]]


def sample(rows: Rows, count: int, seed: int) -> Rows:
    """A larger sample with the same seed holds the smaller one."""
    return random.Random(seed).sample(rows, len(rows))[:count]


def summary(result: Learning) -> str:
    if not result.answered:
        return "no model"
    return f"answers {result.coverage:.1%}, with {result.error:.2%} wrong ({result.status})"


def few(train: Rows, test: Rows, labels: int, draws: int) -> None:
    for seed in range(draws):
        for embeddings in (True, False):
            result = learn(
                sample(train, labels, seed), test=sample(test, labels, 0), max_error=LIMIT, embeddings=embeddings
            )
            print(f"draw {seed}, {'with' if embeddings else 'without'} embeddings: {summary(result)}", flush=True)


def remedies(train: Rows, _: Rows, labels: int, draws: int) -> None:
    for seed in range(draws):
        result = learn(sample(train, labels, seed), max_error=LIMIT, embeddings=True)
        print(f"draw {seed}: {result.remedy or summary(result)}", flush=True)
        if result.remedy and result.remedy.messages and result.remedy.messages <= min(len(train), 10 * labels):
            again = learn(sample(train, result.remedy.messages, seed), max_error=LIMIT, embeddings=True)
            print(f"  with that many: {summary(again)}", flush=True)


def unknown(train: Rows, _: Rows, labels: int, draws: int) -> None:
    every = sorted({row["label"] for row in train})
    rows = sample(train, labels * 3 // 2, 0)
    for part in (10, 4):
        left_out = random.Random(0).sample(every, max(1, len(every) // part))
        known = [row for row in rows[:labels] if row["label"] not in left_out]
        result = learn(known, test=rows[labels:], max_error=LIMIT, embeddings=True)
        print(f"without {len(left_out)} of {len(every)} labels: {summary(result)}", flush=True)


def scale(train: Rows, _: Rows, labels: int, draws: int) -> None:
    """Each copy loses a word and gains a number. The copies of a message are one group.

    A copy is given its original's embedding with some noise, so the time is that of everything but embedding.
    """
    chance, noise, encoder, rows = random.Random(0), np.random.default_rng(0), OnnxEncoder.find(DEFAULT), []
    originals = {}
    for number, row in zip(range(labels), cycle(sample(train, labels, 0))):
        words = row["text"].split()
        del words[chance.randrange(len(words))]
        rows.append({"text": " ".join([*words, str(number)]), "label": row["label"], "group": row["text"]})
        originals[rows[-1]["text"]] = encoder.embed(row["text"])

    def altered(_: OnnxEncoder, text: str) -> object:
        vector = originals[text] + noise.normal(0, 0.01, len(originals[text])).astype(np.float32)
        return vector / np.linalg.norm(vector)

    OnnxEncoder.embed = altered
    started = time.process_time()
    result = learn(rows, max_error=LIMIT, embeddings=True)
    print(f"{labels:,} messages, fitted on {result.fitted_on:,}: {summary(result)}, of those held back")
    print(f"processor time, without embedding: {time.process_time() - started:.0f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GB")
    if result.model:
        with tempfile.TemporaryDirectory() as folder:
            result.model.save(file := Path(folder) / "model.json")
            print(f"file: {file.stat().st_size / 1e6:.0f} MB")


STUDIES = {"few": (few, 4_000), "remedies": (remedies, 1_000), "unknown": (unknown, 7_000), "scale": (scale, 100_000)}


def embed_each_text_once() -> None:
    """The draws share most of their messages, and all use one embedding model."""
    embed, known = OnnxEncoder.embed, {}

    def remembered(encoder: OnnxEncoder, text: str) -> object:
        if text not in known:
            known[text] = embed(encoder, text)
        return known[text]

    OnnxEncoder.embed = remembered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--labels", type=int)
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.file.read_text("utf-8").split("\n") if line]
    train, test = (
        [{"text": row["text"], "label": row["label"]} for row in rows if row["split"] == split]
        for split in ("train", "test")
    )
    embed_each_text_once()
    study, labels = STUDIES[arguments.study]
    study(train, test, arguments.labels or labels, arguments.draws)


if __name__ == "__main__":
    main()
