"""The simulated Managed Agents, through the SDK alone. They follow our reading of its types and documentation."""

import asyncio
from decimal import Decimal

import anthropic
import pytest

from tierroute.testing import Fault, Reply, Simulator, ToolUse

REFUND = {"type": "custom", "name": "refund", "description": "Pay back.", "input_schema": {"type": "object"}}


def toolset(policy):
    return {"type": "agent_toolset_20260401", "default_config": {"permission_policy": {"type": policy}}}


def cents(amount):
    return {"type": "limit", "max_list_cost": {"amount": str(amount), "currency": "USD"}}


class Hosted:
    def __init__(self, *script, tools=(REFUND,), retries=0, faults=None, **session):
        self.sim = Simulator(*script, session_faults=faults)
        self.beta = self.sim.client(max_retries=retries).beta
        self.agent = self.beta.agents.create(name="desk", model="claude-sonnet-5-5", tools=tools)
        environment = self.beta.environments.create(name="cloud")
        self.id = self.beta.sessions.create(agent=self.agent.id, environment_id=environment.id, **session).id

    def send(self, *events):
        return self.beta.sessions.events.send(self.id, events=events)

    def until_idle(self, *events):
        with self.beta.sessions.events.stream(self.id) as stream:
            self.send(*events)
            seen = []
            for event in stream:
                seen.append(event)
                if event.type in ("session.status_idle", "session.status_terminated"):
                    break
            return seen

    def say(self, text="Hello"):
        return self.until_idle({"type": "user.message", "content": [{"type": "text", "text": text}]})


def result(call_id):
    return {
        "type": "user.custom_tool_result",
        "custom_tool_use_id": call_id,
        "content": [{"type": "text", "text": "ok"}],
    }


def test_a_turn_has_the_events_of_a_real_recording_in_their_order():
    hosted = Hosted(Reply(ToolUse("bash", {"command": "echo 4"}), thinking=False), Reply("4", thinking=False),
                    tools=[toolset("always_allow")])  # fmt: skip
    events = hosted.say()
    assert [event.type for event in events] == [
        *("session.status_running", "user.message"),
        *("span.model_request_start", "agent.tool_use", "span.model_request_end", "agent.tool_result"),
        *("span.model_request_start", "agent.message", "span.model_request_end"),
        *("session.usage", "session.status_idle"),
    ]
    assert [event.id for event in hosted.beta.sessions.events.list(hosted.id, limit=3)] == [each.id for each in events]
    assert hosted.sim.sessions[0].ran == [{"name": "bash", "input": {"command": "echo 4"}}]
    assert hosted.sim.rejected == []


def test_a_session_is_billed_as_its_messages_are_and_for_its_time():
    usage = {"input_tokens": 1000, "output_tokens": 2000}
    hosted, plain = Hosted(Reply("Hi", usage=usage)), Simulator(Reply("Hi", usage=usage))
    plain.client().messages.create(
        model="claude-sonnet-5-5", max_tokens=9, messages=[{"role": "user", "content": "Hi"}]
    )
    told = hosted.say()[-2].usage
    assert hosted.sim.bill - plain.bill == Decimal(str(told.active_seconds)) * Decimal("0.08") / 3600 > 0
    assert int(told.list_cost.amount) == round(hosted.sim.bill * 100)


def test_answering_some_calls_lists_the_rest_again():
    hosted = Hosted(Reply(ToolUse("refund"), ToolUse("refund")), "Done")
    first, second = hosted.say()[-1].stop_reason.event_ids
    assert hosted.until_idle(result(first))[-1].stop_reason.event_ids == [second]
    with pytest.raises(anthropic.BadRequestError, match="does not wait"):
        hosted.send(result(first))
    assert hosted.until_idle(result(second))[-1].stop_reason.type == "end_turn"


def test_the_request_that_crosses_the_budget_finishes_and_its_tools_run_and_raising_it_resumes():
    long = Reply(ToolUse("bash", {"command": "ls"}), output_tokens=9000)
    hosted = Hosted(long, "Done", tools=[toolset("always_allow")], budget=cents(1))
    assert hosted.say()[-1].stop_reason.type == "budget_reached"
    assert hosted.sim.bill > Decimal("0.09")
    assert len(hosted.sim.sessions[0].ran) == 1
    with pytest.raises(anthropic.BadRequestError, match="budget_not_raised"):
        hosted.beta.sessions.update(hosted.id, budget=cents(5))
    hosted.beta.sessions.update(hosted.id, budget=cents(50))
    assert hosted.sim.sessions[0].events[-1]["stop_reason"] == {"type": "end_turn"}


def test_a_budget_cannot_be_added_later():
    hosted = Hosted()
    with pytest.raises(anthropic.BadRequestError, match="budget_create_only"):
        hosted.beta.sessions.update(hosted.id, budget=cents(5))


def test_no_event_says_that_a_reply_was_cut_off_and_a_cut_call_is_left_out():
    events = Hosted(Reply("I will", ToolUse("refund"), stop_reason="max_tokens")).say()
    assert events[-1].stop_reason.type == "end_turn"
    assert "agent.custom_tool_use" not in [event.type for event in events]


def test_a_running_session_cannot_be_deleted_and_an_interrupted_turn_ends_as_any_other():
    hosted = Hosted(Fault.hang())
    hosted.send({"type": "user.message", "content": [{"type": "text", "text": "Hi"}]})
    assert hosted.sim.sessions[0].status == "running"
    with pytest.raises(anthropic.BadRequestError, match="running"):
        hosted.beta.sessions.delete(hosted.id)
    assert hosted.until_idle({"type": "user.interrupt"})[-1].stop_reason.type == "end_turn"
    hosted.beta.sessions.delete(hosted.id)
    with pytest.raises(anthropic.NotFoundError):
        hosted.beta.sessions.retrieve(hosted.id)


def test_the_service_retries_an_overloaded_model_and_terminates_at_a_bad_request():
    hosted = Hosted(*[Fault.status(529)] * 3, Fault.status(400))
    assert hosted.say()[-1].stop_reason.type == "retries_exhausted"
    assert hosted.say()[-1].type == "session.status_terminated"


def test_the_sdks_own_retry_of_a_lost_answer_makes_a_second_session():
    assert len(Hosted(retries=1, faults={"create": [Fault.disconnect()]}).sim.sessions) == 2


def test_the_sdks_own_tool_runner_makes_a_write_again_after_a_restart():
    never_arrives = Fault.status(403)
    hosted, writes = Hosted(ToolUse("refund"), "Done", faults={"send": [None, never_arrives]}), []
    hosted.say()

    async def run_until_written():
        written = asyncio.Event()

        @anthropic.beta_async_tool
        async def refund() -> str:
            """Pay back."""
            writes.append("refund")
            written.set()
            return await asyncio.Future()

        runner = hosted.sim.async_client().beta.sessions.events.tool_runner(hosted.id, tools=[refund])
        task = asyncio.create_task(runner.until_done())
        await asyncio.wait_for(written.wait(), 30)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(run_until_written())
    asyncio.run(run_until_written())
    assert writes == ["refund", "refund"]


@pytest.mark.parametrize(
    "event",
    [
        {"type": "user.whisper"},
        {"type": "user.message", "content": "text in place of blocks"},
        {"type": "user.message", "content": [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]},
        {"type": "user.tool_confirmation", "tool_use_id": "sevt_1", "result": "maybe"},
    ],
)
def test_an_event_that_does_not_fit_the_sdks_types_is_rejected(event):
    hosted = Hosted()
    with pytest.raises(anthropic.BadRequestError):
        hosted.send(event)
    assert (hosted.sim.sessions[0].events, len(hosted.sim.rejected)) == ([], 1)


def test_a_session_that_does_not_fit_the_sdks_types_is_rejected():
    for options in ({"budget": {"type": "limit", "usd": 1}}, {"extra_body": {"max_tokens": 5}}):
        with pytest.raises(anthropic.BadRequestError):
            Hosted(**options)


def test_a_stream_stays_open_over_a_socket():
    hosted = Hosted("Hi")
    with hosted.sim.serve() as url:
        hosted.beta = anthropic.Anthropic(base_url=url, api_key="dummy").beta
        assert hosted.say()[-1].stop_reason.type == "end_turn"
        hosted.beta._client.close()


def test_a_fault_for_an_unknown_endpoint_is_refused():
    with pytest.raises(ValueError, match="no endpoint 'sned'"):
        Simulator(session_faults={"sned": []})
