"""Votes, from a comparison through its recording and its outcomes to a calibrated workflow. All is simulated."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from tierroute import Case, InputError, Router, calibrate, compare, variant
from tierroute.benchmarks.calibrate.outcomes.export import outcome_lines
from tierroute.testing import Reply, Simulator

FLOW = """\
version: 1
steps:
  - {name: sort, kind: classify, output: {team: [billing, shipping, legal], why: string}, votes: 3}
"""
CASES = [Case(id=str(number), text=f"Ticket {number}.", expected={"team": "billing"}) for number in range(40)]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flow.yaml").write_text(FLOW)


def desk(flow="flow.yaml"):
    """On two tickets in five, Haiku's votes split and their majority is wrong. No two replies are alike."""
    asked = Counter()

    def respond(request):
        number = int(re.search(r"Ticket (\d+)", request.text)[1])
        asked[request.model, number] += 1
        is_wrong = "haiku" in request.model and number % 5 < 2 and asked[request.model, number] % 3
        return Reply.json({"team": "legal" if is_wrong else "billing", "why": f"vote {asked[request.model, number]}"})

    sim = Simulator(respond=respond)
    return Router.from_file(flow, client=sim.async_client()), sim


def outcomes(cases=CASES, **options):
    router, sim = desk()
    designs = {model: variant(router, {"*.model": model}) for model in ("haiku", "opus")}
    return list(outcome_lines(compare(designs, cases, max_usd=100, **options))), sim


def test_equal_requests_are_recorded_and_replayed_as_a_reply_each():
    recorded, _ = outcomes(CASES[:5], record="recording.jsonl")
    replayed, sim = outcomes(CASES[:5], replay="recording.jsonl")

    values = [json.loads(line).get("value") for line in Path("recording.jsonl").read_text().splitlines()]
    assert sum(isinstance(value, dict) and "message" in value for value in values) == 5 * 2 * 3
    assert [line["tiers"]["claude-haiku-5-5"]["agreement"] for line in replayed] == [2 / 3, 2 / 3, 1, 1, 1]
    assert (replayed, sim.requests) == (recorded, [])


def test_agreement_leads_from_a_comparison_to_a_workflow_that_escalates_split_votes():
    lines, _ = outcomes()
    found = calibrate(lines, max_loss=0.1)
    assert found.policy == "claude-haiku-5-5, then claude-opus-5-5 if its agreement is under 1"
    assert "agreement" in [each.signal for each in found.gap_by_signal]
    assert calibrate(lines, max_loss=0.1, signals=["check", "score"]).kind == "single"

    found.write_workflow("flow.yaml", "new.yaml")
    router, _ = desk("new.yaml")
    assert router.workflow.steps["sort_haiku-5-5"].edges[0].when == {"agreement": {"lt": 1}}
    results = [router.run(case.text) for case in CASES[:5]]
    assert [(len(each.path), each.output.team) for each in results] == [(2, "billing")] * 2 + [(1, "billing")] * 3

    Path("plain.yaml").write_text(FLOW.replace(", votes: 3", ""))
    with pytest.raises(InputError, match="takes no votes"):
        found.write_workflow("plain.yaml", "other.yaml")


def test_an_agreement_that_is_no_share_is_refused():
    with pytest.raises(InputError, match=r"case 1: .*agreement"):
        calibrate([{"tiers": {"haiku": {"correct": True, "agreement": 3}, "opus": {"correct": True}}}])
