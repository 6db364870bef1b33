"""What a trial keeps of all that happened in it."""

import json

import pytest

from tierroute import Case, InputError, Loop, Router, compare, saved, tool
from tierroute.benchmarks.compare.results.transcript import unpacked
from tierroute.testing import Simulator, ToolUse

POLICY = "Refunds take five days. " * 100 + "Gift cards are final."
QUERY = "what about " * 50 + "gift cards"
CASES = [Case("1", "Can I return it?", {"output": "No."})]


@tool(writes=False)
def policy(query: str) -> str:
    """Look up the policy."""
    return POLICY


def desk():
    simulator = Simulator(ToolUse("policy", {"query": QUERY}), "Yes.")
    return Router(Loop("answer", model="haiku", prompt="Help.", tools=[policy]), client=simulator.async_client())


def test_a_tool_call_is_kept_whole_and_small_through_saving(tmp_path):
    compare({"desk": desk()}, CASES).save(tmp_path / "c.json")
    [trial] = compare({"again": saved(tmp_path / "c.json")}, CASES).trials["again"]
    [event] = [event for event in unpacked(trial.transcript) if event.kind == "tool"]
    assert (event.step, event.title, json.loads(event.text)) == ("answer", "policy", {"query": QUERY})
    assert event.result == POLICY
    assert len(trial.transcript) + len(trial.timeline) < len(POLICY) / 2


@pytest.mark.parametrize("damage", [lambda text: text[:40], lambda text: "AAAA" + text, lambda text: "é"])
def test_a_damaged_transcript_is_refused_when_it_is_read(tmp_path, damage):
    comparison = compare({"desk": desk()}, CASES)
    [trial] = comparison.trials["desk"]
    trial.transcript = damage(trial.transcript)
    comparison.save(tmp_path / "c.json")
    with pytest.raises(InputError, match="is not a comparison that was saved as JSON"):
        saved(tmp_path / "c.json")
