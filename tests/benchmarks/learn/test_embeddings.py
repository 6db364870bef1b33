"""`learn --embeddings`, with a tiny ONNX model in a folder, and on a stand-in for the hub."""

import hashlib
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from tiny_encoder import write_encoder

from tierroute import Edge, Function, InputError, Learned, LearnedModel, Router, TierrouteError, WorkflowError, learn
from tierroute.benchmarks.learn import kernel_fit
from tierroute.cli import main
from tierroute.steps.kinds.embeddings import pooled

LABELS = ("delivery", "login", "refund")
_letters = random.Random(0)
SYNONYMS = {label: ["".join(_letters.choices("bcdfghjk", k=8)) for _ in range(2_000)] for label in LABELS}
FILLER = "please help my the today again order thanks hello still".split(" ")  # noqa: SIM905


def messages(count, seed=0, noise=0.0):
    """A word gives the label away, but seldom one that was seen before. A fifth have no such word."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        label = chance.choice(LABELS)
        clues = [chance.choice(SYNONYMS[label])] if chance.random() < 0.8 else []
        label = chance.choice(LABELS) if chance.random() < noise else label
        rows.append({"text": " ".join([*clues, *chance.choices(FILLER, k=6)]), "label": label})
    return rows


def encoder(folder="encoder", **options):
    return write_encoder(folder, SYNONYMS.values(), **options)


def trained(count=600, **options):
    return learn(messages(count), max_error=0.05, **{"embeddings": "encoder", "test": messages(300, 1)} | options)


def router(path):
    local = Learned("local", model=path, next=[Edge("rest", when={"sure": False})])
    return Router(local, Function("rest", lambda ctx: "passed on"), output=str)


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    encoder()


@pytest.mark.parametrize("is_pooled", [False, True], ids=["a vector for each token", "one vector"])
def test_it_answers_wordings_that_it_never_saw(is_pooled):
    result = trained(embeddings=encoder("other", graph="onnx/model_quantized.onnx", pooled=is_pooled))
    assert (result.status, result.coverage > 0.75, result.error < 0.05) == ("ok", True, True)
    assert trained(embeddings=False).coverage < 0.3


def test_an_embedding_tells_apart_texts_whose_tokens_have_the_same_mean():
    one, other = (pooled(np.array([[1, 1, x], [1, 1, -x]], np.float32)) for x in (0, 2))
    assert one[:3] == pytest.approx(other[:3])
    assert one @ other < 0.95


def test_the_reported_figures_are_those_of_the_saved_model():
    tests = messages(300, seed=1)
    files = [write_rows("train.jsonl", messages(600)), "--test", write_rows("test.jsonl", tests)]
    options = ["--embeddings", "encoder", "--max-error", "0.05", "--out", "model.json", "--json"]
    report = json.loads(CliRunner().invoke(main, ["learn", *files, *options]).stdout)
    model = LearnedModel.load("model.json")
    said = [(model.predict(row["text"]), row["label"]) for row in tests]
    answers = [each.label == label for each, label in said if each.sure]
    withheld = [each.candidates[0] == label for each, label in said if not each.sure]
    assert (report["answered"], report["wrong"]) == (len(answers), answers.count(False))
    assert (report["withheld_accuracy"], report["digest"]) == (sum(withheld) / len(withheld), model.digest)


def test_neither_the_test_nor_the_order_of_rows_changes_the_model():
    assert trained().model.digest == learn(messages(600)[::-1], max_error=0.05, embeddings="encoder").model.digest


def test_messages_beyond_those_that_are_kept_still_improve_the_fit(monkeypatch):
    monkeypatch.setattr(kernel_fit, "MAX_KEPT", 40)
    clean = [row for row in messages(600, 1) if row["text"].split()[0] not in FILLER]

    def right(count):
        model = learn(messages(count, noise=0.7), max_error=0.05, embeddings="encoder").model
        assert len(model.embeddings.vectors) == 40
        return sum(model.guess(row["text"])[0] == row["label"] for row in clean) / len(clean)

    assert right(80) < 0.8 < 0.95 < right(2_000)


def test_what_can_only_be_memorized_earns_no_threshold():
    chance = random.Random(0)
    threads = [(f"{chance.getrandbits(64):x}", chance.choice("ab")) for _ in range(200)]
    rows = [{"text": f"{word} {n}", "label": label, "group": word} for word, label in threads for n in range(3)]
    assert learn(rows, max_error=0.05, embeddings="encoder").status == "no_threshold"


def test_a_run_reads_nothing_once_the_router_is_built():
    trained().model.save("model.json")
    desk = router("model.json")
    shutil.rmtree("encoder")
    texts = [f"{SYNONYMS['login'][7]} please", "支払い", "\ud800" + "支 " * 100_000]
    assert [desk.workflow.classifiers["local"].answer(text) for text in [*texts, ""]] == ["login", None, None, None]
    assert [desk.run(text).output for text in texts[:2]] == ["login", "passed on"]


def test_a_model_moves_with_its_folder_and_keeps_its_digest(tmp_path):
    model = trained().model
    assert pickle.loads(pickle.dumps(model)).digest == model.digest
    Path("app/models").mkdir(parents=True)
    model.save("app/models/model.json")
    Path("moved").mkdir()
    for name in ("app", "encoder"):
        shutil.move(name, "moved")
    LearnedModel.load(tmp_path / "moved/app/models/model.json").save("again.json")
    assert LearnedModel.load("again.json").digest == model.digest


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda: encoder(seed=1), "model.onnx in .* is not the file that it was trained with"),
        (lambda: Path("encoder/tokenizer.json").write_text("{}"), "tokenizer.json in .* is not the file"),
        (lambda: shutil.rmtree("encoder"), "needs its embedding model: cannot read"),
    ],
)
def test_another_embedding_model_is_refused_when_the_router_is_built(change, problem):
    trained(200).model.save("model.json")
    change()
    with pytest.raises(WorkflowError, match=problem):
        router("model.json")


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"gamma": 9}, "does not match its digest"),
        ({"centre": "AAA="}, "does not match its digest"),
        ({"vectors": "AAAA"}, "is damaged"),
        ({"label_offsets": [0]}, "sizes of its parts"),
        ({"vector_labels": []}, "is damaged .embeddings.vector_labels"),
    ],
)
def test_a_damaged_file_is_refused(change, problem):
    trained(200).model.save("model.json")
    data = json.loads(Path("model.json").read_text())
    Path("model.json").write_text(json.dumps(data | {"embeddings": data["embeddings"] | change}))
    with pytest.raises(InputError, match=problem):
        LearnedModel.load("model.json")


def with_weights_in_another_file():
    """In the current folder, where a graph that is loaded from bytes would look, and where no digest covers them."""
    onnx.save(onnx.load("encoder/model.onnx"), "model.onnx", save_as_external_data=True, location="weights")
    shutil.move("model.onnx", "encoder/model.onnx")


@pytest.mark.parametrize(
    ("change", "embeddings", "problem"),
    [
        (lambda: None, "nowhere", "there is no folder 'nowhere'"),
        (lambda: None, "", "there is no folder ''"),
        (lambda: None, Path("models/gone"), "there is no folder"),
        (lambda: None, "encoder/model.onnx", "is a file; give the folder"),
        (lambda: None, 3, "embeddings is True, a model's name"),
        (lambda: Path("encoder/model.onnx").unlink(), "encoder", "has no ONNX model"),
        (lambda: Path("encoder/tokenizer.json").unlink(), "encoder", "cannot read .*tokenizer.json"),
        (lambda: Path("encoder/model.onnx").write_text("version https://git-lfs"), "encoder", "cannot be used"),
        (lambda: Path("encoder/tokenizer.json").write_text("{"), "encoder", "cannot be used"),
        (lambda: encoder(input_name="pixels"), "encoder", "unknown input 'pixels'"),
        (with_weights_in_another_file, "encoder", "cannot be used"),
    ],
)
def test_what_is_no_embedding_model_is_named(change, embeddings, problem):
    change()
    with pytest.raises(InputError, match=problem):
        trained(20, embeddings=embeddings)


def test_without_the_extra_the_error_names_the_pip_command(monkeypatch):
    trained(200).model.save("model.json")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for use in (trained, lambda: LearnedModel.load("model.json")):
        with pytest.raises(TierrouteError, match=r"pip install 'tierroute\[embed\]'"):
            use()


COMMIT = "ab" * 20


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `served` as the model acme/tiny."""

    def do_HEAD(self):
        self.server.paths.append(self.path)
        file = Path("served", self.path.split("/", 5)[-1])
        is_there = self.path.startswith("/acme/tiny/resolve/") and file.is_file()
        body = file.read_bytes() if is_there else b""
        self.send_response(200 if is_there else 404)
        headers = {"ETag": hashlib.sha256(body).hexdigest()} if is_there else {"X-Error-Code": "EntryNotFound"}
        for name, value in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


ON_THE_HUB = """
import json, os, shutil, sys
from tierroute import InputError, LearnedModel, learn

def count():
    print(flush=True)
    input()

learn("train.jsonl", max_error=0.05, embeddings="acme/tiny").model.save("model.json")
count()
LearnedModel.load("model.json")
count()
shutil.rmtree(os.environ["HF_HOME"])
model = LearnedModel.load("model.json")
count()
assert model.answer(sys.argv[1]) == "login"
count()
try:
    learn("train.jsonl", max_error=0.05, embeddings="acme/gone")
except InputError as error:
    sys.exit(str(error))
"""


def test_a_model_from_the_hub_is_fetched_at_its_commit_and_only_when_it_is_loaded(hub, tmp_path):
    encoder("served", graph="onnx/model.onnx")
    write_rows("train.jsonl", messages(400))
    address = f"http://127.0.0.1:{hub.server_port}"
    clean = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HF_HOME": "cache", "HF_ENDPOINT": address}
    words, pipe, stages = [sys.executable, "-c", ON_THE_HUB, f"{SYNONYMS['login'][7]} please"], subprocess.PIPE, []
    with subprocess.Popen(words, env=clean, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as child:
        for _ in child.stdout:
            stages.append({path for path in hub.paths if "/resolve/" in path})
            hub.paths.clear()
            print(file=child.stdin, flush=True)
        assert "there is no folder 'acme/gone', and tierroute cannot get" in child.stderr.read()
    pinned = {f"/acme/tiny/resolve/{COMMIT}/{name}" for name in ("onnx/model.onnx", "tokenizer.json")}
    assert stages[1:] == [set(), pinned, set()]
