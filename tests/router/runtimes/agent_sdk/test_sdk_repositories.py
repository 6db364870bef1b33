"""An agent that is given a real git repository, with what else lies in a project's folder."""

import os
import subprocess

import pytest
from sdk_desk import bash, desk_in, results_in

from tierroute import SqliteStore

pytestmark = pytest.mark.agent_sdk

GIT = "git -c user.name=Ada -c user.email=ada@example.com"
COMMIT = bash(f"{GIT} commit --allow-empty -m agent")


def shell(folder, command):
    return subprocess.run(command, shell=True, cwd=folder, check=True, capture_output=True, text=True).stdout


def commits(folder):
    return shell(folder, "git log --all --format=%s").split()


@pytest.fixture
def repo(tmp_path):
    shell(tmp_path, f"git init repo && cd repo && mkdir site && touch site/a && git add . && {GIT} commit -m first")
    return tmp_path / "repo"


def test_it_commits_to_its_own_copy_which_has_no_store_and_no_pipe(tmp_path, repo):
    os.mkfifo(repo / ".git" / "daemon.ipc")
    shell(tmp_path, f"git clone repo lib && cd repo && {GIT} -c protocol.file.allow=always submodule add ../lib")
    store = SqliteStore(repo / "runs.db")
    desk, sim = desk_in(tmp_path / "work", COMMIT, bash("ls"), "Done.", step={"files": repo}, store=store)
    assert desk.run("go", run_id="r").unwrap() == "Done."
    assert results_in(sim.requests[-1])[-1].split() == ["lib", "site"]
    assert (commits(tmp_path / "work/r"), commits(repo)) == (["agent", "first"], ["first"])
    assert commits(tmp_path / "work/r/lib") == ["first"]


@pytest.mark.parametrize("files", ["linked", "repo/site"])
def test_a_commit_reaches_neither_a_worktrees_repository_nor_one_around_the_working_directory(tmp_path, repo, files):
    shell(repo, "git worktree add ../linked")
    desk, sim = desk_in(repo / "work", COMMIT, "Done.", step={"files": tmp_path / files})
    desk.run("go")
    assert ("not a git repository" in results_in(sim.requests[-1])[0], commits(repo)) == (True, ["first"])
