"""`model="auto"`, fallback and the data policy of a wrapped client."""

import json

import anthropic
import httpx2
import pytest
from pydantic import BaseModel
from wrapped import HAIKU, OPUS, SECRET, SONNET, ask, asking, done, listed, streamed, text_of, wrapped

from tierroute import Budget, CallRefusedError, DataPolicy, MemoryStore, Router, metered, spending, wrap
from tierroute.testing import Fault, Reply, Simulator, ToolUse

OVERLOADED = Fault.status(529)
LOOK = {"name": "look", "input_schema": {"type": "object"}}


def is_good(message):
    assert isinstance(message, anthropic.types.Message)
    return text_of(message) == "good"


def asked(sim):
    return [request.body["model"] for request in sim.requests]


@pytest.mark.parametrize("call", [ask, streamed])
def test_a_failed_check_moves_up_and_all_is_booked_as_one_call(call, is_async):
    client, sim = wrapped("bad", "good", is_async=is_async, check=is_good, store=(store := MemoryStore()))
    reply = call(client, model="auto")
    assert (text_of(reply), reply.model, asked(sim)) == ("good", SONNET, [HAIKU, SONNET])
    assert [info.cost_usd for info in listed(store)] == [sim.bill]
    assert text_of(call(client)) == "Hello."  # A named model is not checked.


def test_a_second_wrap_keeps_the_first_ones_routing():
    inner, sim = wrapped("bad", "good", models=["sonnet", "opus"], check=is_good, name="desk")
    outer = wrap(inner, tenant="acme")
    assert (text_of(ask(outer, model="auto")), asked(sim)) == ("good", [SONNET, OPUS])
    assert {line.step for line in spending(outer).receipt} == {"desk"}


def test_when_every_check_fails_the_error_has_the_last_reply():
    async def never(message):
        return False

    client, sim = wrapped("a", "b", is_async=True, max_retries=2, models=["haiku", "opus"], check=never)
    with pytest.raises(CallRefusedError, match="no model's answer passed") as raised:
        ask(client, model="auto")
    assert (raised.value.subtype, text_of(raised.value.reply), asked(sim)) == ("error_rejected", "b", [HAIKU, OPUS])


@pytest.mark.parametrize(("check", "error"), [(lambda message: 1 / 0, ZeroDivisionError), (text_of, TypeError)])
def test_a_broken_check_raises(check, error):
    client, sim = wrapped(check=check)
    with pytest.raises(error):
        ask(client, model="auto")
    assert spending(client).cost_usd == sim.bill


@pytest.mark.parametrize("call", [ask, streamed])
def test_with_no_check_the_first_model_picks_as_in_router_tiers(call, is_async):
    script = [{"output": "opus"}, "good"]
    client, sim = wrapped(*script, is_async=is_async)
    assert (text_of(call(client, model="auto", system="Be brief.")), asked(sim)) == ("good", [HAIKU, OPUS])
    Router.tiers("Be brief.", client=(other := Simulator(*script)).client()).run(SECRET)
    ours, routers = sim.requests[0], other.requests[0]
    assert ours.system in routers.system
    assert ours.body["output_config"] == routers.body["output_config"]
    assert spending(client).cost_usd == sim.bill


def test_a_picker_that_names_no_model_leaves_it_to_the_most_capable(caplog):
    client, sim = wrapped("Hm.", "good")
    ask(client, model="auto")
    assert (asked(sim), "picked no model" in caplog.text) == ([HAIKU, OPUS], True)


def test_a_tool_loop_stays_with_its_model():
    client, sim = wrapped({"output": "sonnet"}, ToolUse("look"))
    first = streamed(client, model="auto", tools=[LOOK])
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "rain"}
    turns = [*asking()["messages"], {"role": "assistant", "content": first.content}]
    ask(client, model="auto", tools=[LOOK], messages=[*turns, {"role": "user", "content": [result]}])
    assert asked(sim) == [HAIKU, SONNET, SONNET]


def test_a_tier_that_cannot_take_an_option_is_passed_over_and_a_refusal_never_is():
    client, sim = wrapped(Reply(stop_reason="refusal"), models=["claude-haiku-4-5", "sonnet", "opus"], check=is_good)
    assert ask(client, model="auto", thinking={"type": "adaptive"}).stop_reason == "refusal"
    assert (asked(sim), len(sim.rejected)) == (["claude-haiku-4-5", SONNET], 1)


def test_each_tier_and_stand_in_has_its_thinking_turned_off_in_its_own_way_or_thinks():
    sent = [{"type": "disabled"}, {"type": "between_tools"}, None]
    client, sim = wrapped("bad", "bad", "good", check=is_good)
    ask(client, model="auto", thinking={"type": "disabled"})
    assert ([request.body.get("thinking") for request in sim.requests], sim.rejected) == (sent, [])

    client, sim = wrapped(OVERLOADED, OVERLOADED, "good", fallback={"haiku": ["sonnet", "opus"]})
    ask(client, model=HAIKU, thinking={"type": "disabled"})
    assert ([request.body.get("thinking") for request in sim.requests], sim.rejected) == (sent, [])


def test_output_that_parse_cannot_read_moves_up(is_async):
    class City(BaseModel):
        name: str

    script = [{"town": "Oslo"}, City(name="Oslo")]
    client, _ = wrapped(*script, is_async=is_async, check=lambda message: message.parsed_output.name == "Oslo")
    assert done(client.messages.parse(**asking(model="auto"), output_format=City)).model == SONNET


def test_the_sdks_retry_does_not_pay_for_the_lower_tiers_again():
    client, sim = wrapped("bad", OVERLOADED, "good", max_retries=1, check=is_good)
    assert (text_of(ask(client, model="auto")), asked(sim)) == ("good", [HAIKU, SONNET, SONNET])


def test_a_spent_budget_does_not_move_up():
    client, sim = wrapped("bad", check=is_good, budget=Budget(usd=0.005))
    with pytest.raises(CallRefusedError, match="the client's budget"):
        ask(client, model="auto")
    assert asked(sim) == [HAIKU]
    assert client.messages.count_tokens(model="auto", messages=asking()["messages"]).input_tokens


@pytest.mark.parametrize("call", [ask, streamed])
@pytest.mark.parametrize("fault", [OVERLOADED, Fault.status(429), Fault.disconnect()])
def test_a_stand_in_answers_in_an_outage(call, fault, is_async):
    client, sim = wrapped(fault, is_async=is_async, max_retries=2, fallback={"opus": ["sonnet"]})
    assert (call(client, model=OPUS).model, asked(sim)) == (SONNET, [OPUS, SONNET])
    assert spending(client).receipt[-1].model == SONNET


def test_the_breaker_spares_later_calls():
    client, sim = wrapped(*[OVERLOADED, "a"] * 3, fallback={"opus": ["sonnet"]})
    for _ in range(5):
        ask(client, model=OPUS)
    assert asked(sim) == [OPUS, SONNET] * 3 + [SONNET] * 2


def test_when_all_are_down_the_error_is_the_sdks_and_no_model_is_asked_more_than_it_would():
    client, sim = wrapped(*[OVERLOADED] * 9, max_retries=1, fallback={"opus": ["sonnet"]})
    with pytest.raises(anthropic.OverloadedError):
        ask(client, model=OPUS)
    assert asked(sim) == [OPUS, SONNET] * 2


def test_no_stand_in_follows_a_refusal_a_bad_request_or_a_stream_that_has_begun(is_async):
    script = [Reply(stop_reason="refusal"), Fault.status(400), Fault.hang("Hello there")]
    client, sim = wrapped(*script, is_async=is_async, fallback={"opus": ["sonnet"]})
    ask(client, model=OPUS)
    for call, error in ((ask, anthropic.BadRequestError), (streamed, anthropic.APITimeoutError)):
        with pytest.raises(error):
            call(client, model=OPUS, timeout=0.05)
    assert asked(sim) == [OPUS] * 3


def test_a_stream_that_fails_before_its_first_block_falls_back():
    def overloaded_once(response):
        if json.loads(response.request.content)["model"] == OPUS:
            event = b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n'
            response.stream.close()
            response.stream = httpx2.ByteStream(event)

    with Simulator(respond=lambda request: "Hello.").serve() as url:
        http_client = httpx2.Client(event_hooks={"response": [overloaded_once]}, trust_env=False)
        with anthropic.Anthropic(api_key="dummy", base_url=url, http_client=http_client) as bare:
            assert streamed(wrap(bare, fallback={"opus": ["sonnet"]}), model=OPUS).model == SONNET


def test_no_model_is_asked_after_the_app_has_closed_a_fallbacks_stream():
    client, sim = wrapped(*[OVERLOADED, "a"] * 3, Fault.hang("Hello there"), fallback={"opus": ["sonnet"]})
    for _ in range(3):
        ask(client, model=OPUS)
    with client.messages.create(**asking(model=OPUS), stream=True) as stream:
        next(stream)
    assert asked(sim)[6:] == [SONNET]


def test_a_refusal_stores_nothing_of_what_a_stand_in_said():
    script = [*[OVERLOADED, "a"] * 3, OVERLOADED, Fault.status(400, message=f"Cannot read: {SECRET}")]
    client, sim = wrapped(*script, fallback={"opus": ["sonnet", "haiku"]}, store=(store := MemoryStore()))
    for _ in range(3):
        ask(client, model=OPUS)
    with metered(budget=Budget(usd=0.02)), pytest.raises(CallRefusedError, match="400"):
        ask(client, model=OPUS)
    assert asked(sim)[6:] == [SONNET, HAIKU]
    assert SECRET not in repr(store.read(listed(store)[-1].run_id))


def test_a_data_policy_binds_models_and_region():
    client, sim = wrapped("bad", "good", check=is_good, data_policy=DataPolicy(models=["sonnet", "opus"], region="us"))
    ask(client, model="auto")
    assert [(each.body["model"], each.body["inference_geo"]) for each in sim.requests] == [(SONNET, "us"), (OPUS, "us")]
    assert spending(client).cost_usd == sim.bill
    advisor = {"type": "advisor_20260301", "name": "advisor", "model": HAIKU}
    for changes in ({"model": HAIKU}, {"inference_geo": "global"}, {"tools": [advisor]}, {"fallbacks": "default"}):
        with pytest.raises(CallRefusedError, match="the data policy"):
            client.beta.messages.create(**asking(**changes))
    with pytest.raises(CallRefusedError, match="the data policy"):
        client.messages.count_tokens(model=HAIKU, messages=[])
    with pytest.raises(CallRefusedError, match="the data policy"):
        client.messages.batches.create(requests=[])
    assert len(sim.requests) == 2
