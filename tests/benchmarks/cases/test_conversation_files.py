"""Conversations in case files."""

import csv
import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from openpyxl import Workbook

from tierroute import Case, InputError, read_cases
from tierroute.cli import main

IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def written(*rows, name="cases.jsonl"):
    cells = [[*rows[0]], *([v if isinstance(v, str) else json.dumps(v) for v in row.values()] for row in rows)]
    if name.endswith(".xlsx"):
        book = Workbook()
        for row in cells:
            book.active.append(row)
        book.save(name)
    elif name.endswith(".csv"):
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows(cells)
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.mark.parametrize("name", ["c.jsonl", "c.json", "c.csv", "c.xlsx"])
def test_both_forms_are_read_from_every_kind_of_table(name):
    logged = [user("Hi"), assistant("Hello"), user("Bye")]
    forms = [["Hi", 7, "Bye"], [user("Hi"), user("Bye")], logged, ["Bye"]]
    assert read_cases(written(*({"Messages": form, "expected": "ok"} for form in forms), name=name)) == [
        Case("1", "Bye", {"output": "ok"}, earlier=("Hi", "7")),
        Case("2", "Bye", {"output": "ok"}, earlier=("Hi",)),
        Case("3", "Bye", {"output": "ok"}, history=tuple(logged[:2])),
        Case("4", "Bye", {"output": "ok"}),
    ]


def test_what_a_log_has_beside_what_was_said_is_left_out_with_a_warning(caplog):
    log = [
        {"role": "system", "content": "Be brief."},
        user([{"type": "text", "text": "Where is A1?"}]),
        assistant([{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "id": "t", "name": "f", "input": {}}]),
        user([{"type": "tool_result", "tool_use_id": "t", "content": "sent"}]),
        assistant(None) | {"tool_calls": [{"id": "c"}]},
        {"role": "tool", "content": "sent"},
        {"Role": "Assistant", "Content": "It was sent."},
        user([IMAGE, {"type": "text", "text": "Like this?"}]),
        assistant("THE ANSWER"),
    ]
    [case] = read_cases(written({"messages": log}))
    assert case.history == (user("Where is A1?"), assistant("It was sent."))
    assert (case.text, case.message[0], case.expected) == ("Like this?", IMAGE, {})
    assert [message.split(": ")[1].split()[:2] for message in caplog.messages] == [
        ["System", "messages"],
        ["Recorded", "tool"],
        ["The", "recorded"],
    ]


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ("Hello", "must be a JSON list"),
        ("['Hi', 'Bye']", "must be a JSON list.*at character 2"),
        ([], "no message from the user"),
        ([assistant("Hi")], "no message from the user"),
        (["Hi", " "], "message 2 has no content"),
        (["Hi", user("Bye")], "some of the messages have a role"),
        ([["Hi", "Hello"]], "message 1 has .'Hi'"),
        ([{"role": "bot", "content": "Hi"}], "message 1 needs the `role` user or assistant, not 'bot'"),
        ([user([{"type": "image_url"}])], "message 1 has {'type': 'image_url'}"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_place(messages, problem):
    with pytest.raises(InputError, match=f"line 1.*{problem}"):
        read_cases(written({"messages": messages}))


@pytest.mark.parametrize("name", ["c.jsonl", "c.csv"])
def test_beside_a_text_messages_are_used_only_if_they_are_named(name):
    counted = written({"text": "Hi", "messages": 3}, name=name)
    assert read_cases(counted) == [Case("1", "Hi")]
    assert "Columns not used: messages." in CliRunner().invoke(main, ["cases", counted]).output
    with pytest.raises(InputError, match="both a text and messages"):
        read_cases(counted, columns={"messages": "messages"})

    mixed = written(
        {"text": "Hi", "messages": "", "expected": "a"},
        {"text": "", "messages": ["A", "B"], "expected": "b"},
        name=name,
    )
    with pytest.raises(InputError, match="--messages-column messages"):
        read_cases(mixed)
    assert [case.earlier for case in read_cases(mixed, columns={"messages": "messages"})] == [(), ("A",)]


@pytest.mark.parametrize("role", ["text", "messages"])
def test_a_named_column_that_is_missing_is_the_one_in_the_error(role):
    with pytest.raises(InputError, match="no column 'chat'"):
        read_cases(written({"messages": ["Hi"]}, name="c.csv"), columns={role: "chat"})


def test_the_command_shows_conversations_and_tells_them_apart():
    file = written({"text": "Yes"}, *({"messages": [first, "Yes"]} for first in ("Refund?", "Cancel?", "cancel?")))
    shown = CliRunner().invoke(main, ["cases", file]).output
    assert "4 cases; sent message by message: 3" in shown
    assert "(after 1) Yes" in shown
    data = json.loads(CliRunner().invoke(main, ["cases", file, "--json"]).output)
    assert [case.get("earlier") for case in data["cases"]] == [None, ["Refund?"], ["Cancel?"], ["cancel?"]]
    assert [same["ids"] for same in data["duplicates"]] == [["3", "4"]]


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("learn cases.jsonl --max-error 0.1 --out m.json", "only `compare` and `cases` read conversations"),
        ("forecast flow.yaml cases.jsonl --encoding cl100k_base_offline", "only `compare` and `cases` read"),
        ("compare flow.yaml --cases cases.jsonl --simulate --outcomes o.jsonl", "`calibrate` routes single messages"),
    ],
)
def test_commands_that_take_single_messages_say_so(command, problem):
    written({"messages": ["Hi", "Bye"], "label": "a", "expected": "a"})
    Path("flow.yaml").write_text("version: 1\nsteps:\n  - {name: say, kind: prompt}\n")
    result = CliRunner().invoke(main, command.split())
    assert result.exit_code != 0
    assert problem in " ".join(result.output.split())


@pytest.mark.parametrize(
    "fields",
    [{"earlier": "Hi"}, {"earlier": [user("Hi")]}, {"history": ["Hi"]}, {"earlier": ["Hi"], "history": [user("Hi")]}],
)
def test_a_case_refuses_turns_of_the_wrong_form(fields):
    with pytest.raises(InputError, match="case 1: "):
        Case("1", "Bye", **fields)


def test_the_digest_covers_every_turn_and_attachment():
    note = Path("note.txt")
    note.write_text("one")
    forms = [{}, {"earlier": ["A"]}, {"earlier": ["B"]}, {"history": [user("A")]}, {"history": [assistant("A")]}]
    digests = [Case("1", "Bye", **form).digest for form in (*forms, {"earlier": [note]})]
    note.write_text("two")
    assert len({*digests, Case("1", "Bye", earlier=[note]).digest}) == 7
    assert digests[0] == "eb9380444f75c50ff1c6aea2"  # What recordings and saved results have.
