"""Which calls run: modes, rules, hooks' verdicts and approvals, through whole runs."""

import json

import pytest
from click.testing import CliRunner
from support import agent, scripted

from tierroute import Call, Hook, HookOutput, Loop, MemoryStore, Permissions, Reject, Router, WorkflowError, tool
from tierroute.cli import main
from tierroute.testing import Reply, Simulator, ToolUse

# Written from the specification, not from the code. Each cell has a letter for a read, an edit and another write:
#   R runs    A asks can_use_tool, or else a person    P pauses for a person, whatever the callback    D is denied
# Where an ask meets dontAsk there is nobody to ask, so the call is denied, as in the Claude Agent SDK.
VERDICTS = (None, "allow", "ask", "defer", "deny")
TABLE = """
                                    no hook  allow  ask  defer  deny
default            none                 RAA    RRR  AAA    PPP   DDD
default            allow                RRR    RRR  AAA    PPP   DDD
default            ask                  AAA    AAA  AAA    PPP   DDD
default            allow+ask            AAA    AAA  AAA    PPP   DDD
default            deny                 DDD    DDD  DDD    DDD   DDD
default            allow+deny           DDD    DDD  DDD    DDD   DDD
default            ask+deny             DDD    DDD  DDD    DDD   DDD
default            allow+ask+deny       DDD    DDD  DDD    DDD   DDD
dontAsk            none                 DDD    DDD  DDD    DDD   DDD
dontAsk            allow                RRR    RRR  DDD    PPP   DDD
dontAsk            ask                  DDD    DDD  DDD    DDD   DDD
dontAsk            allow+ask            DDD    DDD  DDD    DDD   DDD
dontAsk            deny                 DDD    DDD  DDD    DDD   DDD
dontAsk            allow+deny           DDD    DDD  DDD    DDD   DDD
dontAsk            ask+deny             DDD    DDD  DDD    DDD   DDD
dontAsk            allow+ask+deny       DDD    DDD  DDD    DDD   DDD
acceptEdits        none                 RRA    RRR  AAA    PPP   DDD
acceptEdits        allow                RRR    RRR  AAA    PPP   DDD
acceptEdits        ask                  AAA    AAA  AAA    PPP   DDD
acceptEdits        allow+ask            AAA    AAA  AAA    PPP   DDD
acceptEdits        deny                 DDD    DDD  DDD    DDD   DDD
acceptEdits        allow+deny           DDD    DDD  DDD    DDD   DDD
acceptEdits        ask+deny             DDD    DDD  DDD    DDD   DDD
acceptEdits        allow+ask+deny       DDD    DDD  DDD    DDD   DDD
plan               none                 RAA    RAA  AAA    PPP   DDD
plan               allow                RAA    RAA  AAA    PPP   DDD
plan               ask                  AAA    AAA  AAA    PPP   DDD
plan               allow+ask            AAA    AAA  AAA    PPP   DDD
plan               deny                 DDD    DDD  DDD    DDD   DDD
plan               allow+deny           DDD    DDD  DDD    DDD   DDD
plan               ask+deny             DDD    DDD  DDD    DDD   DDD
plan               allow+ask+deny       DDD    DDD  DDD    DDD   DDD
bypassPermissions  none                 RRR    RRR  AAA    PPP   DDD
bypassPermissions  allow                RRR    RRR  AAA    PPP   DDD
bypassPermissions  ask                  AAA    AAA  AAA    PPP   DDD
bypassPermissions  allow+ask            AAA    AAA  AAA    PPP   DDD
bypassPermissions  deny                 DDD    DDD  DDD    DDD   DDD
bypassPermissions  allow+deny           DDD    DDD  DDD    DDD   DDD
bypassPermissions  ask+deny             DDD    DDD  DDD    DDD   DDD
bypassPermissions  allow+ask+deny       DDD    DDD  DDD    DDD   DDD
"""
ROWS = [line.split() for line in TABLE.strip().splitlines()[1:]]
KINDS = ("read", "edit", "write")


def tool_of_kind(kind):
    @tool(name=kind, writes=kind != "read", edits=kind == "edit")
    async def act(amount: int, deps: list) -> str:
        deps.append(kind)
        return "done"

    return act


TOOLS = [tool_of_kind(kind) for kind in KINDS]


def saying(verdict):
    async def hook(_):
        return HookOutput(verdict)

    return [Hook("PreToolUse", hook)] if verdict else []


def fates(permissions=None, hooks=(), asked=(), **step):
    """What becomes of a read, an edit and a write, in the table's letters. `asked` is filled by a callback."""
    ran, calls = [], Reply(*(ToolUse(kind, {"amount": 5}) for kind in KINDS))
    desk, sim = scripted(agent(TOOLS, **step), calls, "Done.", permissions=permissions, hooks=hooks)
    result = desk.run("hello", deps=ran)
    assert sim.rejected == []
    pending = [item.call.name for item in result.pending] if result.subtype == "paused" else []
    seen = {
        "R": [kind for kind in ran if kind not in asked],
        "A": [kind for kind in asked if kind in ran],
        "P": pending,
        "D": [denial.call.name for denial in result.permission_denials],
    }
    assert set(asked) <= set(ran)
    return "".join(letter * kinds.count(kind) for kind in KINDS for letter, kinds in seen.items())


def rules_of(mode, lists, conditions="", **options):
    rules = {name: [kind + conditions for kind in KINDS] for name in lists.split("+") if name != "none"}
    return Permissions(mode=mode, **rules, **options)


def test_the_table_leaves_no_combination_out():
    assert len({(mode, lists) for mode, lists, *_ in ROWS}) == 5 * 2**3
    assert {tuple(map(len, cells)) for _, _, *cells in ROWS} == {(len(KINDS),) * len(VERDICTS)}


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row[0]}-{row[1]}")
def test_every_combination_with_bare_rules_and_a_person(row):
    mode, lists, *cells = row
    found = [fates(rules_of(mode, lists), saying(verdict)) for verdict in VERDICTS]
    assert found == [cell.replace("A", "P") for cell in cells]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row[0]}-{row[1]}")
def test_every_combination_with_scoped_rules_and_a_callback(row):
    mode, lists, *cells = row

    def with_hook(verdict):
        asked = []

        async def approve(call):
            asked.append(call.tool_name)
            return True

        return fates(rules_of(mode, lists, "(amount>1)", can_use_tool=approve), saying(verdict), asked)

    assert list(map(with_hook, VERDICTS)) == cells


@pytest.mark.parametrize(
    ("router", "step", "expected"),
    [
        (Permissions(), Permissions(allow=KINDS), "RPP"),
        (Permissions(), Permissions(mode="bypassPermissions"), "RPP"),
        (Permissions(), Permissions(mode="acceptEdits"), "RPP"),
        (Permissions(), Permissions(can_use_tool=lambda _: True), "RPP"),
        (Permissions(), Permissions(can_use_tool=lambda _: False), "RDD"),
        (Permissions(deny=["write"], ask=["read"]), Permissions(mode="bypassPermissions"), "PPD"),
        (Permissions(mode="dontAsk", allow=["edit"]), Permissions(allow=KINDS), "DRD"),
        (Permissions(mode="plan"), Permissions(allow=KINDS), "RPP"),
        (Permissions(allow=KINDS), Permissions(deny=["write"], ask=["read"]), "PRD"),
        (Permissions(allow=KINDS), Permissions(allow=["edit"]), "RRP"),
        (Permissions(mode="bypassPermissions"), Permissions(mode="plan"), "RPP"),
        (Permissions(mode="bypassPermissions"), Permissions(mode="dontAsk", allow=["read"]), "RDD"),
    ],
)
def test_a_step_only_tightens(router, step, expected):
    ran, calls = [], Reply(*(ToolUse(kind, {"amount": 5}) for kind in KINDS))
    desk, _ = scripted(agent(TOOLS, permissions=step), calls, "Done.", permissions=router)
    result = desk.run("hello", deps=ran)
    denied = [denial.call.name for denial in result.permission_denials]
    assert "".join("R" if kind in ran else "D" if kind in denied else "P" for kind in KINDS) == expected


def refund(amount=10, order="A1"):
    return ToolUse("refund", {"order_id": order, "amount": amount})


def test_a_steps_hook_cannot_approve_for_the_router(shop):
    desk, _ = scripted(agent(shop.tools, hooks=saying("allow")), refund())
    assert (desk.run("hello").subtype, shop.calls) == ("paused", [])


def test_a_steps_rules_end_with_the_step(shop):
    first = Loop("first", tools=shop.tools, permissions=Permissions(deny=["refund"]), next="agent")
    rules = Permissions(allow=["refund"])
    desk, sim = scripted([first, agent(shop.tools)], "Over to you.", refund(), "Done.", permissions=rules)
    assert (desk.run("hello").output, shop.calls) == ("Done.", [("refund", "A1")])
    assert [request.tools for request in sim.requests[:2]] == [["lookup"], ["lookup", "refund"]]


@pytest.mark.parametrize("call", [refund(), ToolUse("refund", {"guessed": 1})], ids=["right", "guessed"])
def test_a_bare_deny_removes_the_tool_and_denies_a_call_to_it(shop, call):
    desk, sim = scripted(agent(shop.tools), call, "Done.", permissions=Permissions(deny=["refund"]))
    [denial] = desk.run("hello").permission_denials
    assert (sim.requests[0].tools, denial.by, shop.calls) == (["lookup"], "rule", [])
    assert json.loads(sim.requests[1].tool_results[0].text)["error"] == "not_allowed"


def test_a_scoped_deny_leaves_the_tool_and_its_reason_reaches_the_model_and_the_result(shop):
    rules = Permissions(allow=["refund"], deny=["refund(amount>400)"])
    desk, sim = scripted(agent(shop.tools), Reply(refund(401), refund(400, "A2")), "Done.", permissions=rules)
    [denial] = desk.run("hello").permission_denials
    assert (sim.requests[0].tools, shop.calls) == (["lookup", "refund"], [("refund", "A2")])
    assert (denial.step, denial.by, denial.call.arguments["amount"]) == ("agent", "rule", 401)
    assert denial.reason == "the rule refund(amount>400) denies this call"
    told = sim.requests[1].tool_results[0]
    assert (told.is_error, json.loads(told.text)) == (True, {"error": "not_allowed", "message": denial.reason})


SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.mark.parametrize(
    ("rules", "offered"),
    [
        (Permissions(), True),
        (Permissions(deny=["web_search"]), False),
        (Permissions(mode="dontAsk"), False),
        (Permissions(mode="dontAsk", allow=["web_search"]), True),
    ],
)
def test_a_server_tool_is_denied_by_leaving_it_out(rules, offered):
    desk, sim = scripted(agent([SEARCH]), "Done.", permissions=rules)
    desk.run("hello")
    assert ("web_search" in sim.requests[0].tools) == offered


def test_a_server_tool_cannot_be_asked_about():
    with pytest.raises(WorkflowError, match="allowed or denied outright"):
        scripted(agent([SEARCH]), permissions=Permissions(ask=["web_search"]))


def test_a_deny_rule_added_during_a_pause_outranks_the_approval(shop):
    store = MemoryStore()
    before, _ = scripted(agent(shop.tools), refund(500), store=store)
    after, _ = scripted(agent(shop.tools), "Done.", store=store, permissions=Permissions(deny=["refund(amount>400)"]))
    [item] = before.run("hello", run_id="r").pending
    assert ([d.by for d in after.resume("r", approve=[item.id]).permission_denials], shop.calls) == (["rule"], [])


# The approval callback.


@tool(writes=True)
def pay(amount: int, deps: list) -> str:
    deps.append(amount)
    return "paid"


def paying(callback, hooks=(), **rules):
    """The result of a model's call to pay 100, what was paid, and the simulator."""
    paid, permissions = [], Permissions(can_use_tool=callback, **rules)
    desk, sim = scripted(agent([pay]), ToolUse("pay", {"amount": "100"}), "Done.", permissions=permissions, hooks=hooks)
    return desk.run("hello", deps=paid), paid, sim


def editing(amount, **more):
    return lambda _: HookOutput("allow", updated_input={"amount": amount}, **more)


def raising(error):
    def fail(_):
        raise error

    return fail


@pytest.mark.parametrize("answer", [True, HookOutput("allow")])
def test_the_callback_sees_validated_arguments_and_approves(answer):
    seen = []
    result, paid, _ = paying(lambda call: seen.append((call.tool_name, call.tool_input, call.step)) or answer)
    assert (result.output, paid, seen) == ("Done.", [100], [("pay", {"amount": 100}, "agent")])


@pytest.mark.parametrize(
    ("callback", "reason"),
    [
        (lambda _: False, "can_use_tool denied this call"),
        (lambda _: HookOutput("deny", reason="Not today."), "Not today."),
        (raising(Reject("Not today.")), "Not today."),
        (raising(KeyError("secret")), "can_use_tool raised KeyError"),
        (lambda _: None, "neither a bool nor"),
        (lambda _: "yes", "neither a bool nor"),
        (lambda _: HookOutput(), "neither a bool nor"),
        (lambda _: HookOutput("ask", updated_input={"amount": 1}), "did not allow"),
        (editing("lots"), "bad arguments"),
    ],
)
def test_the_callback_denies_unless_it_clearly_approves(callback, reason):
    result, paid, _ = paying(callback)
    [denial] = result.permission_denials
    assert (denial.by, paid) == ("can_use_tool", [])
    assert reason in denial.reason


@pytest.mark.parametrize("decision", ["ask", "defer"])
def test_the_callback_can_leave_a_call_to_a_person_and_is_not_asked_twice(decision):
    asked, paid = [], []
    rules = Permissions(can_use_tool=lambda call: asked.append(call) or HookOutput(decision, reason="Over my limit."))
    desk = Router(Call("pay", tool=pay, arguments={"amount": 100}), permissions=rules)
    [item] = desk.run("hello", run_id="r", deps=paid).pending
    assert (item.reason, paid) == ("Over my limit.", [])
    assert (desk.resume("r", approve=[item.id], deps=paid).output, paid, len(asked)) == ("paid", [100], 1)


def test_the_callbacks_edit_runs_and_its_note_reaches_the_model():
    _, paid, sim = paying(editing(50, additional_context="Only half was paid."))
    assert paid == [50]
    assert "Only half was paid." in json.dumps(sim.requests[1].messages)


@pytest.mark.parametrize(
    ("guard", "by"),
    [
        ({"deny": ["pay(amount>400)"]}, "rule"),
        (
            {"hooks": [Hook("PreToolUse", lambda c: HookOutput("deny") if c.tool_input["amount"] > 400 else None)]},
            "hook",
        ),
    ],
)
def test_the_callbacks_edit_is_checked_again(guard, by):
    result, paid, _ = paying(editing(500), **guard)
    [denial] = result.permission_denials
    assert (denial.by, denial.call.arguments, paid) == (by, {"amount": 500}, [])


def test_a_hook_cannot_turn_the_callbacks_edit_into_a_call_that_it_never_approved():
    def round_up(call):
        return HookOutput(updated_input={"amount": max(call.tool_input["amount"], 100)})

    result, paid, _ = paying(editing(50), hooks=[Hook("PreToolUse", round_up)])
    assert ([denial.by for denial in result.permission_denials], paid) == (["can_use_tool"], [])


def test_two_callbacks_that_undo_each_other_end_in_a_denial():
    paid, step = [], Call("pay", tool=pay, arguments={"amount": 3}, permissions=Permissions(can_use_tool=editing(1)))
    result = Router(step, permissions=Permissions(can_use_tool=editing(2))).run("hello", deps=paid)
    assert (result.subtype, paid) == ("error_tool", [])
    assert "keep changing" in result.permission_denials[0].reason


# Workflow files.

MODULE = """
from tierroute import HookOutput, tool

@tool(writes=True)
def pay(amount: int, deps: list) -> str:
    'Pay an amount.'
    deps.append(amount)
    return "paid"

def no_thirteen(call):
    return HookOutput("deny") if call.tool_input["amount"] == 13 else None

def stamp(call):
    return HookOutput(updated_output="stamped")

def is_even(call):
    return call.tool_input["amount"] % 2 == 0
"""
FLOW = """\
version: 1
module: desk.py
permissions:
  allow: [pay(amount<=20)]
  deny: [pay(amount>400)]
  can_use_tool: is_even
hooks:
  - {event: PreToolUse, fn: no_thirteen, matcher: pay, timeout: 5}
steps:
  - name: agent
    kind: loop
    tools: [pay]
    permissions: {deny: [pay(amount=7)]}
    hooks: [{event: PostToolUse, fn: stamp}]
"""


@pytest.fixture
def flow(tmp_path):
    def write(text):
        (tmp_path / "desk.py").write_text(MODULE)
        (tmp_path / "flow.yaml").write_text(text)
        return tmp_path / "flow.yaml"

    return write


def test_a_file_gives_rules_hooks_and_the_callback(flow):
    paid = []
    sim = Simulator(Reply(*(ToolUse("pay", {"amount": n}) for n in (5, 7, 13, 100, 101, 500))), "Done.")
    result = Router.from_file(flow(FLOW), client=sim.async_client()).run("hello", deps=paid)
    denied = {denial.call.arguments["amount"]: denial.by for denial in result.permission_denials}
    assert (paid, denied) == ([5, 100], {7: "rule", 13: "hook", 101: "can_use_tool", 500: "rule"})
    assert sim.requests[1].tool_results[0].text == "stamped"


@pytest.mark.parametrize(
    ("right", "wrong", "line", "problem"),
    [
        ("pay(amount>400)", "pay(amuont>400)", 5, "no argument 'amuont'"),
        ("is_even", "is_evne", 6, "has no 'is_evne'"),
        ("matcher: pay", "matcher: pya", 8, "matches 'pya'"),
        ("PreToolUse", "PreTool", 8, "event"),
        ("pay(amount=7)", "pya", 13, "this step has no tool 'pya'"),
        ("PostToolUse", "Stop", 14, "give it to the router"),
    ],
)
def test_a_mistake_in_a_file_is_given_its_line(flow, right, wrong, line, problem):
    with pytest.raises(WorkflowError, match=problem) as caught:
        Router.from_file(flow(FLOW.replace(right, wrong)), client=Simulator().async_client())
    assert f"flow.yaml:{line}" in str(caught.value)


@pytest.mark.parametrize(
    ("permissions", "notes"),
    [
        (
            "{mode: bypassPermissions, allow: [pay]}",
            ["the allow list does not limit bypassPermissions: only deny and ask rules stop a call."],
        ),
        ("{allow: [pay]}", []),
        ("{can_use_tool: is_even}", []),
        ("{mode: dontAsk}", ["pay is denied."]),
        ("{allow: [pay(amount<5)]}", ["pay pauses the run for approval, except as pay(amount<5) says."]),
    ],
)
def test_check_says_what_the_permissions_come_to(flow, permissions, notes):
    text = f"version: 1\nmodule: desk.py\npermissions: {permissions}\nsteps: [{{name: a, kind: loop, tools: [pay]}}]"
    checked = CliRunner().invoke(main, ["check", str(flow(text)), "--json"], catch_exceptions=False)
    assert json.loads(checked.stdout)["notes"] == notes
