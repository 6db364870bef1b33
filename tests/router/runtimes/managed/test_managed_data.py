"""What a `ManagedAgent` is refused for, and that its sessions go with their runs."""

import asyncio
from datetime import timedelta

import anthropic
import pytest
from hosted import ACCEPTS, desk, hosted

from tierroute import (
    Backend,
    DataPolicy,
    Loop,
    ManagedAgent,
    MemoryStore,
    Parallel,
    Permissions,
    Prompt,
    Router,
    SqliteStore,
    TierrouteError,
    WorkflowError,
    tool,
)
from tierroute.testing import Fault, Simulator, ToolUse


def deleted(sim):
    return [session.is_deleted for session in sim.sessions]


@pytest.mark.parametrize(
    ("accepts", "told", "untold"),
    [
        ([], "can pass its budget, and Anthropic keeps", "!"),
        (["retention"], "can pass", "keeps"),
        (["soft_cap"], "keeps", "can pass"),
    ],
)
def test_it_is_refused_until_both_terms_are_accepted(accepts, told, untold):
    with pytest.raises(WorkflowError, match=told) as refusal:
        ManagedAgent("agent", accepts=accepts)
    assert untold not in str(refusal.value)


@tool(writes=False)
def bash() -> str:
    return ""


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"builtins": ["Bash"]}, "there is no 'Bash'.*bash"),
        ({"tools": [bash]}, "'bash' is taken"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "not a tool.*builtins"),
        ({"environment": "self_hosted"}, "environment"),
        ({"prompt": "x" * 100_000}, "prompt"),
        ({"builtins": ["bash"], "permissions": Permissions(deny=["bash(cmd=rm*)"])}, "cmd"),
        ({"builtins": ["bash"], "permissions": Permissions(hold=["bash"])}, "built-in"),
    ],
)
def test_a_bad_option_is_refused_when_the_router_is_built(options, problem):
    with pytest.raises(WorkflowError, match=problem):
        Router(ManagedAgent("agent", accepts=ACCEPTS, **options))


def test_zero_retention_refuses_it_at_any_depth():
    helper = Router(hosted()).as_tool("helper", "Ask for help.")
    for step in (hosted(), Loop("outer", tools=[helper]), Parallel("both", branches={"a": hosted()})):
        with pytest.raises(WorkflowError, match="zero retention"):
            Router(step, data_policy=DataPolicy(zero_retention=True))


def test_the_policys_models_bind_it():
    with pytest.raises(WorkflowError, match="allows claude-haiku"):
        Router(hosted(), data_policy=DataPolicy(models=["haiku"]))


def test_other_clouds_and_custom_backends_are_refused():
    class Own(Backend):
        async def send(self, request, **_):
            raise AssertionError

    local = {"base_url": "http://127.0.0.1:9"}
    clouds = [
        anthropic.AnthropicBedrock(aws_region="us-east-1", aws_access_key="dummy", aws_secret_key="dummy", **local),
        anthropic.AnthropicVertex(region="global", project_id="dummy", access_token="dummy", **local),
        anthropic.AnthropicFoundry(api_key="dummy", **local),
    ]
    for client, problem in [(Own(), "bypass your own backend"), *((each, "no Managed Agents") for each in clouds)]:
        with pytest.raises(WorkflowError, match=problem):
            Router(hosted(), client=client)


def test_message_batches_are_refused():
    router, sim = desk(hosted())
    with pytest.raises(WorkflowError, match="batch_api"):
        list(router.map(["Hi"], batch_api=True))
    assert sim.sessions == []


def test_an_unknown_environment_is_named_and_costs_nothing():
    router, sim = desk(hosted(environment="env_gone"))
    result = router.run("Hi")
    assert (result.subtype, "env_gone" in result.reason, result.cost_usd, sim.sessions) == ("error_api", True, 0, [])
    router.delete(result.run_id)


@pytest.mark.parametrize("sync", [False, True])
def test_delete_and_prune_take_the_sessions_with_them(sync, tmp_path):
    router, sim = desk(hosted(), "a", "b", "c", "d", sync=sync, store=SqliteStore(tmp_path / "runs.db"))
    ids = [router.run("Hi").run_id for _ in range(3)]
    router.delete(ids[0])
    asyncio.run(router.adelete(ids[2]))
    assert deleted(sim) == [True, False, True]
    router.thread("c1").send("Hi")
    assert router.prune(older_than=timedelta(0)) == 2
    assert all(deleted(sim))


def test_a_chat_and_a_subagent_with_its_own_client_lose_their_sessions():
    inner, theirs = desk(hosted(), "Helped")
    router, ours = desk(hosted([inner.as_tool("helper", "Ask.")]), ToolUse("helper", {"task": "t"}), "Done")
    (chat := router.thread("c1")).send("Hi")
    asyncio.run(chat.adelete())
    assert (deleted(ours), deleted(theirs)) == ([True], [True])


def test_a_fork_deletes_only_its_own_sessions():
    router, sim = desk([hosted(next="reply"), Prompt("reply")], *"abcde")
    original = router.run("Hi")
    router.delete(router.fork(original.run_id, at="reply").run_id)
    router.delete(router.fork(original.run_id, at="agent").run_id)
    assert deleted(sim) == [False, True]


def test_a_session_that_still_runs_is_interrupted_and_deleted():
    router, sim = desk(hosted(), Fault.hang(), faults={"stream": [Fault.status(529)]}, retries=0)
    failed = router.run("Hi")
    assert sim.sessions[0].status == "running"
    router.delete(failed.run_id)
    assert deleted(sim) == [True]


def test_a_run_stays_while_its_session_does_and_keeps_no_other_from_being_pruned():
    router, sim = desk(hosted(), "a", "b", faults={"delete": [Fault.status(403), Fault.disconnect()]})
    router.run("Hi"), router.run("Hi")
    with pytest.raises(TierrouteError, match=r"stays, as its session sesn_\w+ at Anthropic.*1 were deleted"):
        router.prune(older_than=timedelta(0))
    assert (len(router.runs()), sorted(deleted(sim))) == (1, [False, True])
    assert (router.prune(older_than=timedelta(0)), deleted(sim)) == (1, [True, True])


class AsIfLive(anthropic.Middleware):
    async def handle_async(self, request, call_next):
        response = await call_next(request)
        response.headers.pop("tierroute-simulated", None)
        return response


def test_another_workspaces_key_is_not_taken_for_proof_that_a_session_is_gone():
    store, sim = MemoryStore(), Simulator("Done")
    router = Router(hosted(), client=sim.async_client(middleware=[AsIfLive()]), store=store)
    run_id = router.run("Hi").run_id
    with pytest.raises(TierrouteError, match="another workspace"):
        Router(hosted(), client=Simulator().async_client(), store=store).delete(run_id)
    with pytest.raises(TierrouteError, match="no API key"):
        Router(hosted(), store=store).delete(run_id)

    sim.client().beta.sessions.delete(sim.sessions[0].id)
    router.delete(run_id)
    assert router.runs() == []
