"""Variants that change a prompt, the tools or the permission mode."""

import pytest

from tierroute import Case, InputError, Loop, Permissions, Router, compare, tool, variant
from tierroute.testing import Simulator, ToolUse

CASES = [Case("1", "Refund me.", {"output": "paid"})]
paid = []


@tool(writes=False)
def find_order() -> str:
    """Find the order."""
    return "AO-1"


@tool(writes=True)
def refund() -> str:
    """Pay money back."""
    paid.append(1)
    return "RF-1"


@tool(writes=False)
def search() -> str:
    """Search the manual."""
    return "Nothing."


def respond(request):
    if request.tool_results:
        return "denied" if "not_allowed" in str(request.messages[-1]) else "paid"
    return ToolUse("refund", {}) if "refund" in offered(request) else "cannot"


def offered(request):
    return [each["name"] for each in request.body.get("tools", [])]


def desk(**options):
    sim = Simulator(respond=respond)
    return Router(
        Loop("resolve", prompt="Help.", tools=[find_order, refund]), client=sim.async_client(), **options
    ), sim


def answer(router):
    return compare({"a": router}, CASES).trials["a"][0].output


def test_a_prompt_changes_in_the_copy_alone():
    router, sim = desk()
    answer(variant(router, {"resolve.prompt": "Be brief."}))
    answer(router)
    assert sim.requests[0].system.startswith("Be brief.")
    assert sim.requests[-1].system.startswith("Help.")


@pytest.mark.parametrize(
    ("tools", "names"),
    [
        (["find_order"], ["find_order"]),
        ("refund", ["refund"]),
        (["-refund"], ["find_order"]),
        ([], []),
        (["refund", search], ["refund", "search"]),
    ],
)
def test_the_model_is_offered_the_chosen_tools_though_a_rule_names_another(tools, names):
    router, sim = desk(permissions=Permissions(allow=["refund"]))
    assert answer(variant(router, {"resolve.tools": tools})) == ("paid" if "refund" in names else "cannot")
    assert offered(sim.requests[0]) == names


@pytest.mark.parametrize("key", ["permissions.mode", "resolve.permissions.mode"])
def test_the_mode_changes_and_no_mode_lets_a_write_out_of_the_sandbox(key):
    router, _ = desk()
    assert answer(variant(router, {key: "dontAsk"})) == "denied"
    assert (answer(variant(router, {key: "bypassPermissions"})), paid) == ("paid", [])


def test_a_new_mode_keeps_the_rules():
    router, _ = desk(permissions=Permissions(deny=["refund"]))
    assert answer(variant(router, {"permissions.mode": "bypassPermissions"})) == "cannot"


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"resolve.tools": ["refnud"]}, "no tool 'refnud'.*refund"),
        ({"resolve.tools": ["-refund", "find_order"]}, "not both"),
        ({"resolve.tools": [len]}, "len is not a tool"),
        ({"permissions.mode": "yolo"}, "dontAsk"),
        ({"resolve.prompt": 7}, "prompt"),
        ({"*.prompt": "Hi."}, "cannot be varied"),
    ],
)
def test_a_bad_change_is_named(changes, problem):
    with pytest.raises(InputError, match=problem):
        variant(desk()[0], changes)
