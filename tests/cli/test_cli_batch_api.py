"""`--batch-api` on `run --each`, `compare` and `probe`, against the simulator on loopback."""

import json
import math

import pytest
from click.testing import CliRunner

from tierroute.cli import main
from tierroute.cli.probe.stand_in import stand_in
from tierroute.testing import Simulator
from tierroute.testing.api import batches, service

EACH = ["run", "flow.yaml", "--each", "rows.csv", "--out", "out.jsonl", "--store", "runs.db", "--batch-api"]
COMPARE = ["compare", "flow.yaml", "--cases", "rows.csv", "--batch-api"]
QUICK = ["--poll-seconds", "0.01"]


@pytest.fixture(autouse=True)
def project(no_credentials, monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flow.yaml").write_text("version: 1\nsteps:\n  - {name: answer, kind: prompt, model: haiku}\n")
    (tmp_path / "rows.csv").write_text("text,expected\none,yes\ntwo,yes\nthree,no\n")


def tierroute(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@pytest.mark.parametrize("command", [EACH, COMPARE])
def test_the_same_command_sends_shows_progress_cancels_and_collects(command, tmp_path):
    with (sim := Simulator(respond="yes", batch_seconds=math.inf)).serve() as url:
        command = [*command, "--base-url", url, *QUICK]
        sent = tierroute(*command, "--no-wait")
        assert (sent.exit_code, f"Waiting for 3 requests in {sim.batches[0].id}" in sent.stderr) == (3, True)
        assert not (tmp_path / "out.jsonl").exists()
        assert json.loads(tierroute(*command, "--no-wait", "--json").stdout)["requests"] == 3
        assert tierroute(*command, "--cancel").stdout.startswith("Cancelled. Without")
        assert (tierroute(*command, "--no-wait").exit_code, sim.bill) == (3, 0)
        sim.end_batches()
        done = tierroute(*command)
    assert (done.exit_code, len(sim.batches), len(sim.requests), "SIMULATED" in done.output) == (0, 2, 3, True)
    assert ("at batch prices" if "compare" in command else f"${sim.bill:.6f}") in " ".join(done.stdout.split())


def test_a_waiting_run_is_listed_and_shown_and_a_resume_leaves_it_waiting():
    with (sim := Simulator(respond="yes", batch_seconds=math.inf)).serve() as url:
        tierroute(*EACH, "--base-url", url, "--no-wait")
        listed = tierroute("runs", "--subtype", "waiting", "--store", "runs.db").stdout
        run_id = next(word for word in listed.split() if word.startswith("run_"))
        resumed = tierroute("runs", "resume", run_id, "--store", "runs.db", "--base-url", url)
        assert (resumed.exit_code, "message batch" in " ".join(resumed.stdout.split())) == (3, True)
        assert "3 rows wait for a message batch" in tierroute(*EACH[:-1], "--base-url", url).stdout
        sim.end_batches()
        tierroute(*EACH, "--base-url", url)
    assert sim.batches[0].id in tierroute("runs", "show", run_id, "--store", "runs.db").stdout
    assert len(sim.requests) == 3


def test_a_simulated_batch_that_went_with_its_process_is_sent_again(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(batches.Batches, "end_due", lambda self: None)
        assert tierroute(*EACH, "--simulate", "--no-wait").exit_code == 3
    assert tierroute(*EACH, "--simulate").exit_code == 0
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([*EACH[:-1], "--cancel"], "--cancel needs --batch-api"),
        ([*EACH, "--cancel", "--no-wait"], "not both"),
        ([*EACH, "--cancel"], "no batch"),
        ([*COMPARE, "--cancel"], "no recording"),
        (["run", "flow.yaml", "hello", "--batch-api"], "--batch-api needs --each"),
    ],
)
def test_flags_that_do_not_fit_are_refused(arguments, problem):
    ran = tierroute(*arguments, "--simulate")
    assert (ran.exit_code, problem in ran.stderr) == (2, True)


def test_zero_retention_in_a_workflow_file_is_refused(tmp_path):
    with (tmp_path / "flow.yaml").open("a") as file:
        file.write("data_policy: {zero_retention: true}\n")
    ran = tierroute(*EACH, "--simulate")
    assert (ran.exit_code, "zero retention" in ran.stderr) == (2, True)


def probed(sim):
    with sim.serve() as url:
        report = json.loads(tierroute("probe", "--batch-api", "--base-url", url, "--json").stdout)
    assert report["cost_usd"] == float(sim.bill)
    return {check["name"]: check["status"] for check in report["checks"] if check["name"].startswith("batch_")}


def test_the_probe_passes_on_a_server_that_keeps_the_contract():
    found = probed(Simulator(respond=stand_in, batch_seconds=0.5))
    assert found == dict.fromkeys(["batch_listing", "batch_results", "batch_errors", "batch_cancel"], "pass")


def test_each_check_of_the_probe_fails_on_a_server_that_breaks_its_rule(monkeypatch):
    generate, end = service.Api._generate, batches.Batches._end

    def forgetful(self, batch):
        end(self, batch)
        if batch.cancelled_at:
            self._results[batch.id] = b""

    monkeypatch.setattr(batches.Batches, "_list", lambda *_: batches.json_response({"data": [], "has_more": False}))
    monkeypatch.setattr(service.Api, "_generate", lambda self, reply, accepted, **_: generate(self, reply, accepted))
    monkeypatch.setattr(
        service,
        "final_error",
        lambda message, *_: service.error_response(500, service.error_body("api_error", message), {}),
    )
    monkeypatch.setattr(batches.Batches, "_end", forgetful)
    assert set(probed(Simulator(respond=stand_in, batch_seconds=0.5)).values()) == {"fail"}
