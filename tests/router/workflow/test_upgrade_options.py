"""An upgrade in workflow files, variants, `check`, `forecast` and `runs show`. Every reply here is simulated."""

import json
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import agent, refunding, scripted

from tierroute import Budget, InputError, Permissions, Router, SqliteStore, Upgrade, WorkflowError, variant
from tierroute.benchmarks.compare.trials.fingerprint import fingerprint
from tierroute.cli import main

SONNET = "claude-sonnet-5-5"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(upgrade, model="haiku", usd=0.5):
    step = f"  - name: agent\n    kind: loop\n    model: {model}\n    budget: {{usd: {usd}}}\n    upgrade: {upgrade}\n"
    Path("flow.yaml").write_text(f"version: 1\nsteps:\n{step}")
    return "flow.yaml"


def printed(*arguments):
    ran = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert ran.exit_code == 0, ran.output
    return ran.stdout


def upgrade_of(router):
    return router.workflow.steps["agent"].upgrade


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("sonnet", Upgrade(SONNET)),
        ("{model: sonnet, on: answer}", Upgrade(SONNET, on=["answer"])),
        (
            "{model: sonnet, on: [stuck, write], effort: low, stay: true}",
            Upgrade(SONNET, on=["write", "stuck"], effort="low", stay=True),
        ),
    ],
)
def test_a_file_says_what_python_does(text, meant):
    assert upgrade_of(Router.from_file(written(text))) == meant


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("{model: sonnet, on: [wrte]}", "did you mean 'write'"),
        ("{on: [write]}", "the key 'model' is missing"),
        ("sonet", "model 'sonet' has no price"),
    ],
)
def test_a_fault_in_a_file_has_its_line(text, problem):
    with pytest.raises(WorkflowError, match=rf"flow.yaml:7: step 'agent': .*{problem}"):
        Router.from_file(written(text))


def test_check_draws_it_and_the_steps_budget_stays_the_worst_case():
    checked = json.loads(printed("check", written("{model: sonnet, on: [answer, stuck]}"), "--json"))
    assert f"loop, claude-haiku-5-5, up to {SONNET} on answer or stuck, $0.50" in checked["mermaid"]
    assert (checked["worst_case_usd"], checked["notes"]) == (0.5, [])


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"upgrade": "sonnet", "usd": 0.005}, f"agent can never call {SONNET}"),
        ({"upgrade": "haiku"}, "agent never upgrades, as its upgrade has its own model"),
        ({"upgrade": "{model: sonnet, on: write}"}, "none of its tools can write"),
        ({"upgrade": "sonnet", "model": "opus"}, "cheaper than its own"),
    ],
)
def test_check_notes_an_upgrade_that_would_not_help(options, note):
    [found] = json.loads(printed("check", written(**options), "--json"))["notes"]
    assert note in found


def test_runs_show_tells_what_was_discarded_and_why(shop):
    loop, store = agent(shop.tools, model="haiku", upgrade=Upgrade("sonnet")), SqliteStore("runs.db")
    router, _ = scripted(
        loop, refunding("A9"), refunding(), "Done.", store=store, permissions=Permissions(allow=["refund"])
    )
    shown = printed("runs", "show", router.run("Refund A1.").run_id, "--store", "runs.db")

    assert f'on write, {SONNET} takes the turn; discarded: refund {{"order_id":"A9"}}' in shown
    assert "2 (1 discarded)" in shown


def test_a_variant_adds_changes_and_removes_it():
    plain = Router(agent(model="haiku"))
    changes = {"agent.upgrade.on": "answer+write", "agent.upgrade.stay": "true", "agent.upgrade": "opus"}
    added = variant(plain, changes)
    moved = variant(added, {"agent.upgrade": "sonnet", "agent.upgrade.effort": "low"})

    assert upgrade_of(moved) == Upgrade(SONNET, on=["write", "answer"], effort="low", stay=True)
    assert upgrade_of(variant(plain, {"agent.upgrade": Upgrade("sonnet", on="stuck")})) == Upgrade(SONNET, on="stuck")
    removals = [{"agent.upgrade": "none"}, {"agent.upgrade": None}, {"*.model": "haiku"}]
    assert [upgrade_of(variant(added, each)) for each in removals] == [None] * 3
    with pytest.raises(InputError, match="it has no upgrade; set one too"):
        variant(plain, {"agent.upgrade.on": "write"})


def test_a_variant_raises_budgets_by_as_much_as_the_dearest_model_has_become_dearer():
    def budgets(router):
        return router.workflow.steps["agent"].limits.usd, router.workflow.budget.usd

    added = variant(
        Router(agent(model="haiku", budget=Budget(usd=0.01)), budget=Budget(usd=0.02)), {"agent.upgrade": "sonnet"}
    )
    assert budgets(added) == (Decimal("0.2"), Decimal("0.4"))
    assert budgets(variant(added, {"agent.upgrade": "opus"})) == (Decimal("0.4"), Decimal("0.8"))
    assert budgets(alone := variant(added, {"*.model": "sonnet"})) == budgets(added)
    assert budgets(variant(alone, {"agent.model": "haiku", "agent.upgrade": "sonnet"})) == budgets(added)


def test_a_variant_drops_only_the_effort_that_its_new_model_lacks():
    router = Router(agent(model="haiku", effort="low", upgrade=Upgrade("opus", effort="xhigh")))
    step = variant(router, {"agent.upgrade": "claude-sonnet-4-6"}).workflow.steps["agent"]
    assert (step.effort, step.upgrade.effort) == ("low", None)


def test_each_new_option_changes_a_designs_fingerprint():
    upgrades = [
        None,
        Upgrade("opus"),
        Upgrade("opus", on="write"),
        Upgrade("opus", stay=True),
        Upgrade("opus", effort="low"),
    ]
    steps = [*(agent(upgrade=each) for each in upgrades), agent(thinking=False), agent(stop_sequences=["END"])]
    assert len({fingerprint(Router(step)) for step in steps}) == len(steps)
