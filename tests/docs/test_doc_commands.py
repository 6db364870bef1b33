"""The manual's sentences name only what exists, and CI reaches each command that the tests leave to it."""

import re
from importlib.metadata import metadata

import click
import doc_checkout
import pytest
from doc_pages import CI_RUNS_ITSELF, PAGES, ROOT, checkout_commands, code_spans
from doc_terminal import words_of

from tierroute.cli import main

MENTIONED = sorted({" ".join(span.split()) for page in PAGES for span in code_spans(page)})


def test_ci_runs_every_command_that_needs_a_checkout():
    lines = (ROOT / ".ci" / "run").read_text(encoding="utf-8").splitlines()
    commands = {line.partition(" >")[0] for line in lines}
    assert {*CI_RUNS_ITSELF, ".venv/bin/python tests/helpers/doc_checkout.py"} <= commands
    assert set(checkout_commands()) <= {*doc_checkout.steps(), *CI_RUNS_ITSELF}


def test_a_command_that_fails_there_fails_ci(tmp_path):
    with pytest.raises(SystemExit, match="ended with 3:\nit broke"):
        doc_checkout.run("echo it broke; exit 3", tmp_path)


@pytest.mark.parametrize("line", [span for span in MENTIONED if span.startswith("tierroute ")])
def test_the_command_and_its_flags_exist(line):
    command, words = main, words_of(line)[1:]
    while isinstance(command, click.Group) and words and words[0].isalpha():
        _, command, words = command.resolve_command(click.Context(command, **command.context_settings), words)
    context = click.Context(command, **command.context_settings)  # click keeps the help option that it first makes.
    flags = {flag for parameter in command.get_params(context) for flag in parameter.opts}
    assert {word for word in words if word.startswith("--")} <= flags


def test_the_files_that_are_named_exist():
    pattern = r"(?<![\w/])(?:tests|perf|router|steps|schemas|benchmarks)/[\w/]+\.py"
    assert [file for file in re.findall(pattern, " ".join(MENTIONED)) if not (ROOT / file).exists()] == []


def test_the_extras_to_install_exist():
    """pip only warns of one that does not."""
    extras = re.findall(r"tierroute\[(\w+)\]", " ".join(checkout_commands()))
    assert set(extras) <= set(metadata("tierroute").get_all("Provides-Extra"))
