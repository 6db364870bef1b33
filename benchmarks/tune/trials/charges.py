"""What a design would have paid had it run alone. Designs share a prompt cache, and the first to come fills it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from tierroute.benchmarks.compare.results.trial import Trial
from tierroute.router.run.results import receipt_of
from tierroute.schemas.journal import CallAnswered
from tierroute.schemas.labels import without_items
from tierroute.schemas.models import Model, ModelTable
from tierroute.schemas.money import exact_arithmetic
from tierroute.schemas.spec import exact
from tierroute.steps.state.run_state import RunState


@dataclass
class Charge:
    """What one step of a trial paid to one model.

    Attributes:
        cold_calls: Those that found nothing in the cache, and wrote to it.
        least_read: The fewest tokens that a call did find there, which are the prompt that all cases share.
        write_usd: How much more it costs to write a token to the cache than to read it.
    """

    step: str
    model: str
    usd: Decimal
    cold_calls: int
    least_read: int | None
    write_usd: Decimal


@exact_arithmetic
def charges_of(state: RunState, table: ModelTable, origins: dict[str, str]) -> list[Charge]:
    replies: defaultdict[tuple[str, str], list[CallAnswered]] = defaultdict(list)
    for request in state.attempts:
        if isinstance(request.outcome, CallAnswered):
            replies[request.step, request.model].append(request.outcome)
    return [
        _charge(_tuned_as(line.step, origins), line.model, line.cost_usd, replies[line.step, line.model], table)
        for line in receipt_of(state)
    ]


def _tuned_as(step: str, origins: dict[str, str]) -> str:
    """A cascade's copies count as the step that they were made from, and the items of an `Each` count together."""
    return origins.get(step) or without_items(step)


def _charge(step: str, model: str, usd: Decimal, replies: Sequence[CallAnswered], table: ModelTable) -> Charge:
    usages, row = [reply.usage for reply in replies], table.find(model)
    return Charge(
        step,
        model,
        usd,
        cold_calls=sum(bool(each.cache_creation_input_tokens) for each in usages if not each.cache_read_input_tokens),
        least_read=min(filter(None, (each.cache_read_input_tokens for each in usages)), default=None),
        write_usd=_write_usd(replies[0], row) if replies and row else Decimal(0),
    )


def _write_usd(reply: CallAnswered, model: Model) -> Decimal:
    """In proportion to what the reply did cost, which has the multipliers of its batch and its region."""
    usage, prices = reply.usage, model.prices_at(reply.usage.prompt_tokens)
    tokens = (usage.input_tokens, usage.output_tokens, usage.cache_read_input_tokens, usage.cache_creation_input_tokens)
    each = (prices.input, prices.output, prices.cache_read, prices.cache_write_5m)
    listed = sum((count * exact(price) for count, price in zip(tokens, each, strict=True)), Decimal(0))
    return (
        round(reply.usd * (exact(prices.cache_write_5m) - exact(prices.cache_read)) / listed, 15) if listed else listed
    )


class SharedPrompts:
    """The size of each step's cached prompt, as far as the trials so far have shown it."""

    def __init__(self) -> None:
        self._tokens: dict[tuple[str, str], int] = {}

    def learn(self, charges: Sequence[Charge]) -> None:
        for charge in charges:
            if tokens := charge.least_read:
                key = charge.step, charge.model
                self._tokens[key] = min(self._tokens.get(key, tokens), tokens)

    @exact_arithmetic
    def cold_start_usd(self, charge: Charge) -> Decimal:
        """The search leaves it out. Over a few cases, it would make whichever design came first look dear."""
        tokens = self._tokens.get((charge.step, charge.model), 0)
        return min(charge.cold_calls * tokens * charge.write_usd, charge.usd)


@exact_arithmetic
def charge_for_cache(trials: Sequence[Trial], charges: Sequence[Sequence[Charge]]) -> None:
    """For all of one design's trials, and their charges: it pays to write each prompt that it only ever read."""
    written = {(charge.step, charge.model) for own in charges for charge in own if charge.cold_calls}
    for trial, own in zip(trials, charges, strict=True):
        for charge in own:
            if charge.least_read and (charge.step, charge.model) not in written:
                written.add((charge.step, charge.model))
                usd = round(charge.least_read * charge.write_usd, 9)
                charge.usd += usd
                trial.cost_usd = (trial.cost_usd or Decimal(0)) + usd
                trial.cost_by_model[charge.model] += usd
