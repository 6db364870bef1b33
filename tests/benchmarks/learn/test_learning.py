"""`learn`, from Python and from the command line."""

import csv
import json
import random
import sys
from enum import Enum
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from places import FIXTURES

from tierroute import InputError, LearnedModel, learn
from tierroute.cli import main

TOPICS = {"refund": "refund money back", "delivery": "parcel late courier", "login": "password locked account"}
FILLER = "please help my the today again order thanks hello still".split(" ")  # noqa: SIM905


def messages(count, seed=0):
    """A fifth of them have no word that gives their label away."""
    chance, rows = random.Random(seed), []
    for _ in range(count):
        label = chance.choice([*TOPICS])
        clues = chance.sample(TOPICS[label].split(), 2) if chance.random() < 0.8 else []
        rows.append({"text": " ".join([*clues, *chance.choices(FILLER, k=7)]), "label": label})
    return rows


def table(name, rows, **options):
    with Path(name).open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **options).writerows([[*rows[0]], *(row.values() for row in rows)])
    return name


def command(*arguments):
    return CliRunner().invoke(main, ["learn", "--max-error", "0.05", "--out", "model.json", *arguments])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_reported_figures_are_those_of_the_saved_model():
    tests = messages(300, seed=1)
    done = command(table("train.csv", messages(800)), "--test", table("test.csv", tests), "--json")
    report, model = json.loads(done.stdout), LearnedModel.load("model.json")
    answers = [said.label == row["label"] for row in tests if (said := model.predict(row["text"])).sure]
    assert (report["coverage"], report["error"]) == (len(answers) / 300, answers.count(False) / len(answers))
    assert report["coverage"] > 0.7
    assert report["error"] < 0.05


def test_neither_the_test_nor_the_order_of_rows_changes_the_model():
    train, tests = messages(400), [row | {"label": row["label"].upper()} for row in messages(50, seed=1)]
    one_file = [*(row | {"split": "Test"} for row in tests), *(row | {"split": "train"} for row in train)]
    path = table("all.csv", one_file)
    results = [
        learn(train[::-1], max_error=0.05),
        learn(train, test=tests, max_error=0.05),
        learn(path, max_error=0.05),
        learn(path, test=path, max_error=0.05),
    ]
    assert len({each.model.digest for each in results}) == 1
    assert [(each.measured_on, each.cases) for each in results] == [("calibration", 200), *[("test", 50)] * 3]
    assert results[2].error < 0.2


@pytest.mark.parametrize("grouped", [True, False], ids=["groups", "copies"])
def test_what_can_only_be_memorized_earns_no_threshold(grouped):
    chance = random.Random(0)
    threads = [(f"{chance.getrandbits(64):x}", chance.choice("ab")) for _ in range(200)]
    rows = [
        {"text": f"{word} {n}", "label": label, "group": word} if grouped else {"text": word, "label": label}
        for word, label in threads
        for n in range(5)
    ]
    result = learn(rows, max_error=0.05)
    assert (result.guarantee.evidence, result.model.threshold, result.coverage) == (100, None, 0)


def test_too_few_messages_write_no_model_and_say_how_many_are_needed():
    earlier = (FIXTURES / "learned-format-1.json").read_bytes()
    Path("model.json").write_bytes(earlier)
    done = command(table("train.csv", messages(40)))
    assert (done.exit_code, Path("model.json").read_bytes()) == (1, earlier)
    assert "give at least 118" in done.stdout


def test_a_spreadsheet_with_other_columns_is_read_and_what_is_left_out_is_said():
    rows = [{"Body": row["text"], "Intent": row["label"]} for row in messages(400)]
    rows = [{"Body": "my money", "Intent": "Refund"}, *rows, {"Body": "not labelled yet", "Intent": ""}]
    done = command(table("a.csv", rows, delimiter=";"), "--text-column", "body", "--label-column", "intent")
    assert LearnedModel.load("model.json").labels == ("delivery", "login", "refund")
    assert "Left out, with no label: a.csv, line 403" in done.stderr
    assert "only for traffic like the calibration cases" in done.stdout


def numbered(count, seed=0):
    rows = enumerate(messages(count, seed))
    return [row | {"label": [*TOPICS].index(row["label"]), "group": number} for number, row in rows]


def test_whole_numbers_that_pandas_wrote_with_a_point_give_the_same_model():
    pd.DataFrame([*numbered(400), {"text": "not labelled yet"}]).to_csv("train.csv")
    pd.DataFrame(numbered(50, seed=1)).to_csv("test.csv")
    result = learn("train.csv", test="test.csv", max_error=0.05)
    assert (result.status, result.model.labels) == ("ok", ("0", "1", "2"))
    assert result.model.digest == learn(numbered(400), max_error=0.05).model.digest
    assert result.warnings[-1].endswith("flatters the test: 50 of 50.")


def test_labels_with_a_point_and_no_gap_keep_it_and_match_those_without():
    train = table("train.csv", [row | {"label": f"{row['label']}.0"} for row in numbered(400)])
    result = learn(train, test=numbered(50, seed=1), max_error=0.05)
    assert (result.status, result.model.labels) == ("ok", ("0.0", "1.0", "2.0"))


@pytest.mark.parametrize("label", [np.int64, np.float32, Enum("Topic", [*TOPICS], start=0)])
def test_rows_can_hold_the_values_that_a_program_has(label):
    plain = [row | {"group": str(UUID(int=row["group"]))} for row in numbered(200)]
    rows = [row | {"label": label(row["label"]), "group": UUID(row["group"])} for row in plain]
    result = learn([*rows, {"text": "not labelled yet", "label": pd.NA}], max_error=0.05)
    assert result.model.digest == learn(plain, max_error=0.05).model.digest
    assert result.warnings == ["Left out, with no label: train[200]."]


def test_a_test_that_repeats_the_training_data_is_called_out():
    assert "flatters the test: 20 of 20" in learn(messages(200), test=messages(20), max_error=0.05).warnings[0]


@pytest.mark.parametrize(
    ("rows", "options", "problem"),
    [
        ([], {}, "no labelled messages"),
        ([{"text": "a", "intent": "b"}], {}, "no column 'label'"),
        ([row | {"label": "one"} for row in messages(20)], {}, "two labels or more"),
        ([{"text": "a", "label": ["b", "c"]}], {}, "one label"),
        ([{"text": "a", "label": object()}], {}, r"train.0.: a value of the type object"),
        (pd.DataFrame(messages(20)), {}, "is a data frame; give its rows"),
        ([{"text": "a", "label": "#N/A"}], {}, "error of a formula"),
        ([{"text": "a", "label": "b", "split": "holdout"}], {}, "write train or test"),
        ([{"text": "a", "label": "b", "split": "test"}], {}, "only test rows"),
        (messages(20), {"columns": {"group": "customer"}}, "no column 'customer'"),
    ],
)
def test_bad_examples_are_named(rows, options, problem):
    with pytest.raises(InputError, match=problem):
        learn(rows, max_error=0.05, **options)


def test_the_model_never_overwrites_its_data():
    assert "would overwrite" in command(table("a.csv", messages(5)), "--out", "a.csv").stderr


def test_the_model_replaces_an_earlier_model_but_no_other_file():
    Path("flow.yaml").write_text("version: 1")
    data = table("a.csv", messages(400))
    assert "is no readable model" in command(data, "--out", "flow.yaml").stderr
    assert Path("flow.yaml").read_text() == "version: 1"
    assert [command(data).exit_code for _ in range(2)] == [0, 0]


def test_without_the_extra_the_error_names_the_pip_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert "pip install 'tierroute[learn]'" in command(table("a.csv", messages(5))).stderr


def test_on_banking77_it_answers_70_percent_within_a_limit_of_2_percent(recorded):
    result = learn(recorded("banking77.jsonl"), max_error=0.02)
    assert (result.measured_on, result.cases) == ("test", 3_080)
    assert result.coverage >= 0.70
    assert result.error <= 0.02


def test_it_says_how_often_the_guess_that_it_withholds_is_right():
    tests = messages(300, seed=1)
    done = command(table("train.csv", messages(800)), "--test", table("test.csv", tests))
    model = LearnedModel.load("model.json")
    right = [model.guess(row["text"])[0] == row["label"] for row in tests if model.answer(row["text"]) is None]
    said = f"{len(right)} messages. Its own guess was right on {sum(right) / len(right):.1%} of them"
    assert said in " ".join(done.stdout.split())


def mislabelled(rows, every, label="other"):
    return [row if number % every else row | {"label": label} for number, row in enumerate(rows)]


def test_a_test_that_breaks_the_limit_beyond_chance_fails_and_writes_no_model():
    files = [table("train.csv", messages(800)), "--test", table("test.csv", mislabelled(messages(500, 1), 8))]
    done = command(*files, "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["status"], report["model"]) == (1, "limit_broken", None)
    assert "a label that the model was not fitted on: 63 of 500" in report["reason"]
    assert "breaks the limit of 5% by more than chance" in command(*files).stdout
    assert not Path("model.json").exists()


@pytest.mark.parametrize("copies", [1, 30])
def test_an_error_that_chance_explains_is_no_failure_however_often_it_is_copied(copies):
    tests = mislabelled([row for row in messages(200, 1) if "refund" in row["text"]][:20], 10) * copies
    result = learn(messages(800), test=tests, max_error=0.05)
    assert (result.error, result.status, result.reason) == (0.1, "ok", None)


def test_the_limit_that_it_suggests_gives_a_model():
    data = table("train.csv", mislabelled(messages(600), 12, "login"))
    report = json.loads(command(data, "--max-error", "0.01", "--json").stdout)
    remedy = report["remedy"]
    assert (report["status"], report["model"]) == ("no_threshold", None)
    assert f"at a limit of {remedy['max_error'] * 100:g}%" in report["reason"]
    again = json.loads(command(data, "--max-error", str(remedy["max_error"]), "--json").stdout)
    assert (again["status"], again["coverage"]) == ("ok", remedy["coverage"])


def test_the_number_of_labels_that_it_suggests_gives_a_model():
    remedy = learn(messages(200), max_error=0.02).remedy
    assert 298 < remedy.messages < 5_000
    assert learn(messages(remedy.messages), max_error=0.02).status == "ok"


def test_it_promises_nothing_for_labels_that_the_text_does_not_explain():
    chance = random.Random(0)
    result = learn([row | {"label": chance.choice("abcde")} for row in messages(400)], max_error=0.05)
    assert (result.remedy.max_error, result.remedy.messages) == (None, None)
    assert "No looser limit" in result.reason


def test_a_file_that_follows_the_embeddings_flag_is_not_just_reported_missing():
    done = CliRunner().invoke(main, ["learn", "--embeddings", "train.csv", "--max-error", "0.02", "--out", "m.json"])
    assert done.exit_code == 2
    assert "--embeddings took 'train.csv' as its model" in done.stderr
