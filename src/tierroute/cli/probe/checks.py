"""What tierroute assumes of the API, as checks. Each returns what it saw, or raises `Broken` or `Skip`."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel

from tierroute.cli.probe.session import Exchange, ProbeRun, ProbeSession, Skip
from tierroute.router.backend.errors import ApiFailure
from tierroute.schemas.events import TextDelta, TextWithdrawn
from tierroute.schemas.limits import Budget
from tierroute.schemas.models import TIERS, ModelTable
from tierroute.schemas.results import Failure, Usage
from tierroute.steps.costs.ceiling import dollars, with_margin
from tierroute.steps.kinds.model import Loop, Prompt
from tierroute.steps.tools.tool import tool
from tierroute.steps.values.json_data import THINKING_TYPES

CUT_OFF_AT = 16

SAY_OK = "Reply with the one word OK."
COUNT = "Write the numbers from 1 to 40, separated by commas, and nothing else."
# It does not describe the schema, so only a server that applies the schema can fit it.
SORT = "My headphones arrived with a cracked headband."
# A sum that takes some thought, since the model decides for itself whether to think.
OPEN_LOCKER = (
    "My locker's number is the sum of the primes between 40 and 80, less the number of divisors of 360. "
    "Open it with the tool, and tell me the code inside."
)

_SMALL: dict[str, Any] = {"max_tokens": 1024, "max_repairs": 0, "budget": Budget(seconds=90, turns=3)}
_PRICED_COUNTS = {"input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"}


class Broken(Exception):
    """The server did not do what tierroute assumes."""


@dataclass(frozen=True)
class Finding:
    """What one check found."""

    name: str
    status: Literal["pass", "fail", "skipped"]
    seen: str


class Ticket(BaseModel):
    queue: Literal["q_damage", "q_other"]
    order_id: str | None


class Locker(BaseModel):
    code: str


def alias_is_served(alias: str, session: ProbeSession) -> str:
    run = session.run(Prompt("alias", model=alias, effort="low", **_SMALL), SAY_OK)
    _output_of(run)
    exchange = run.exchanges[-1]
    _require_same_model(exchange)
    return f"asked for {exchange.request['model']}, and {exchange.message['model']} answered"


def structured_output(session: ProbeSession) -> str:
    for alias in TIERS:
        step = Prompt("sort", model=alias, prompt="Sort the ticket.", output=Ticket, effort="low", **_SMALL)
        _output_of(session.run(step, SORT), on=alias)
    return f"the first reply fitted the schema on {', '.join(TIERS)}"


def tool_loop(session: ProbeSession) -> str:
    run = session.once(_open_locker)
    code = _output_of(run).code
    if not run.result.turns:
        raise Broken("the model answered without calling the tool")
    if not any(fact.values.get("code") == code for fact in run.result.facts_block):
        raise Broken(f"the answer {code!r:.60} is not what the tool returned")
    return f"the tool's result came back in the answer, after {len(run.exchanges)} calls"


def thinking_is_taken_back(session: ProbeSession) -> str:
    run = session.once(_open_locker)
    turns = [each.answered for each in run.exchanges if each.answered and each.answered.stop_reason == "tool_use"]
    thoughts = [block for turn in turns[:1] for block in turn.content if block["type"] in THINKING_TYPES]
    if not thoughts:
        raise Skip("no thinking block came with a tool call, so none could be sent back")
    if not all(block.get("signature") or block.get("data") for block in thoughts):
        raise Broken("a thinking block has no signature")
    sent_back = [block for each in run.exchanges for turn in each.request["messages"] for block in turn["content"]]
    if not all(block in sent_back for block in thoughts):
        _output_of(run)
        raise Broken("a thinking block was not sent back as it came")
    return f"signed thinking blocks sent back unchanged and accepted: {len(thoughts)}"


def max_tokens_cuts_off(session: ProbeSession) -> str:
    step = replace(Prompt("cut", model="haiku", effort="low", **_SMALL), max_tokens=CUT_OFF_AT)
    run = session.run(step, COUNT)
    if first := next((each.answered for each in run.exchanges), None):
        seen = f"max_tokens={CUT_OFF_AT} gave {first.usage.output_tokens} tokens and stop reason {first.stop_reason}"
        if first.stop_reason != "max_tokens" or first.usage.output_tokens > CUT_OFF_AT:
            raise Broken(seen)
    _output_of(run)
    return f"{seen}; with more room it finished"


def streaming(session: ProbeSession) -> str:
    run = session.run(Prompt("stream", model="haiku", effort="low", **_SMALL), COUNT, stream=True)
    output, pieces = _output_of(run), list[str]()
    for event in run.events:
        if isinstance(event, TextWithdrawn):
            pieces.clear()
        elif isinstance(event, TextDelta):
            pieces.append(event.text)
    if "".join(pieces).strip() != output.strip():
        raise Broken(f"the deltas hold {len(''.join(pieces))} characters, and differ from the answer of {len(output)}")
    return f"text deltas that add up to the answer: {len(pieces)}"


def prompt_cache(session: ProbeSession) -> str:
    # The random start keeps an earlier probe's entry from being read. The length is well over the cache's minimum.
    shelves = (f"Shelf {number} holds the spare parts for product line {number * 7}." for number in range(80))
    prompt = "\n".join([f"Stock list {secrets.token_hex(8)}.", *shelves])
    step = Prompt("cache", model="sonnet", prompt=prompt, effort="low", **_SMALL)
    first, second = (_last_usage(session.run(step, SAY_OK)) for _ in range(2))
    written, read = first.cache_creation_input_tokens, second.cache_read_input_tokens
    seen = f"the first call wrote {written:,} of {first.prompt_tokens:,} tokens, and the second read {read:,}"
    if not written or read < written:
        raise Broken(seen)
    return seen


def count_tokens(session: ProbeSession) -> str:
    ratios = []
    for exchange, usage in _measured(session):
        counted = session.count_tokens(exchange.request)
        if not counted:
            raise Broken(f"the server gave no count for a prompt that {exchange.request['model']} answered")
        if with_margin(counted) < usage.prompt_tokens:
            raise Broken(f"it counted {counted:,} tokens for a prompt of {usage.prompt_tokens:,}, beyond the margin")
        ratios.append(counted / usage.prompt_tokens)
    return f"counts were {min(ratios):.2f} to {max(ratios):.2f} times the reported prompt, over {len(ratios)} calls"


def input_bound(session: ProbeSession) -> str:
    pairs = [(usage.prompt_tokens, exchange.reserved.input_tokens) for exchange, usage in _measured(session)]
    prompt, bound = max(pairs, key=lambda pair: pair[0] / pair[1])
    seen = f"a prompt of {prompt:,} tokens had a bound of {bound:,}"
    if prompt > bound:
        raise Broken(seen)
    return f"it held on {len(pairs)} calls; at the closest, {seen}"


def usage_is_priced(session: ProbeSession) -> str:
    if not session.exchanges:
        raise Skip("no call was answered")
    for exchange in session.exchanges:
        _require_priced(exchange)
    return f"{len(session.exchanges)} responses were priced, each within its reservation"


CHECKS: dict[str, Callable[[ProbeSession], str]] = {
    **{f"alias_{alias}": partial(alias_is_served, alias) for alias in TIERS},
    "structured_output": structured_output,
    "tool_loop": tool_loop,
    "thinking": thinking_is_taken_back,
    "max_tokens": max_tokens_cuts_off,
    "streaming": streaming,
    "prompt_cache": prompt_cache,
    # These three read the calls that the others made, and cost nothing.
    "count_tokens": count_tokens,
    "input_bound": input_bound,
    "usage": usage_is_priced,
}


def findings(session: ProbeSession, checks: Mapping[str, Callable[[ProbeSession], str]]) -> Iterator[Finding]:
    for name, check in checks.items():
        try:
            yield Finding(name, "pass", check(session))
        except (Broken, ApiFailure) as error:
            yield Finding(name, "fail", str(error))
        except Skip as error:
            yield Finding(name, "skipped", str(error))


def _open_locker(session: ProbeSession) -> ProbeRun:
    code = f"K{secrets.token_hex(4).upper()}"

    @tool(writes=False, facts=["code"])
    def open_locker(number: int) -> dict[str, str]:
        """Open one locker, and read the code inside."""
        return {"code": code}

    step = Loop("locker", model="sonnet", prompt="Help the customer.", tools=[open_locker], output=Locker, **_SMALL)
    return session.run(step, OPEN_LOCKER)


def _output_of(run: ProbeRun, *, on: str = "") -> Any:
    if isinstance(run.result, Failure):
        raise Broken(f"on {on}, {run.result.reason}" if on else run.result.reason)
    return run.result.unwrap()


def _last_usage(run: ProbeRun) -> Usage:
    _output_of(run)
    return [each.answered.usage for each in run.exchanges if each.answered][-1]


def _measured(session: ProbeSession) -> list[tuple[Exchange, Usage]]:
    answered = [(each, each.answered.usage) for each in session.exchanges if each.answered]
    if measured := [(exchange, usage) for exchange, usage in answered if usage.prompt_tokens]:
        return measured
    raise Skip("no call reported the size of its prompt")


def _require_same_model(exchange: Exchange) -> None:
    table, asked, served = ModelTable(), exchange.request["model"], exchange.message.get("model")
    if not isinstance(served, str) or table.find(served) != table.find(asked):
        raise Broken(f"asked for {asked}, and {served!r:.80} answered")


def _require_priced(exchange: Exchange) -> None:
    reply, model = exchange.answered, exchange.request["model"]
    if reply is None:
        raise Broken(f"a response from {model} could not be read or priced")
    _require_same_model(exchange)
    if reply.stop_reason != "refusal" and not (reply.usage.prompt_tokens and reply.usage.output_tokens):
        raise Broken(f"{model} reported {reply.usage.prompt_tokens} tokens in and {reply.usage.output_tokens} out")
    if unpriced := [f"{name}={value}" for name, value in exchange.message["usage"].items() if _unpriced(name, value)]:
        raise Broken(f"{model} reported {', '.join(unpriced):.200}, for which tierroute has no price")
    if reply.usd > exchange.reserved.usd:
        raise Broken(f"a call cost {dollars(reply.usd)}, and {dollars(exchange.reserved.usd)} was reserved for it")


def _unpriced(name: str, value: Any) -> bool:
    if name in ("service_tier", "speed"):
        return value not in (None, "standard")
    return name.endswith("_tokens") and name not in _PRICED_COUNTS and bool(value)
