"""The arithmetic of a ceiling: the worst that a call can cost, and how much output the budgets leave it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from tierroute.schemas.limits import Budget
from tierroute.schemas.models import REGIONAL_MULTIPLIER, Model
from tierroute.schemas.money import MONEY, exact_arithmetic
from tierroute.schemas.spec import exact
from tierroute.steps.costs.pricing import BATCH_MULTIPLIER, MILLION
from tierroute.steps.outcomes import StepFailed

COUNT_MARGIN = Decimal("1.1")
HIDDEN_TOKENS = 1024
"""Added to every input bound, for what the API puts into a prompt unseen, such as its instructions on tools."""


@exact_arithmetic
def with_margin(counted_tokens: int) -> int:
    """An input bound from `count_tokens`, which the API calls an estimate."""
    return math.ceil(counted_tokens * COUNT_MARGIN) + 64


@dataclass(frozen=True)
class OutputTokenRange:
    """The `max_tokens` that a call wants, and the least that is worth sending it with."""

    wanted: int
    least: int


@dataclass
class Spend:
    """What counts against a budget. An unconfirmed attempt counts at its full reservation."""

    usd: Decimal = Decimal(0)
    tokens: int = 0
    turns: int = 0
    seconds: float = 0
    reserved_usd: Decimal = Decimal(0)
    """With `reserved_tokens`, the worst case of the calls that are still open."""
    reserved_tokens: int = 0

    def after(self, seconds: float) -> "Spend":
        return Spend(self.usd, self.tokens, self.turns, self.seconds + seconds, self.reserved_usd, self.reserved_tokens)

    @classmethod
    @exact_arithmetic
    def total(cls, parts: Sequence["Spend"]) -> "Spend":
        return cls(sum((part.usd for part in parts), Decimal(0)), sum(part.tokens for part in parts))


class WorstCase(NamedTuple):
    """The most that a call with a prompt of at most `input_tokens` can cost."""

    input_tokens: int
    input_usd: Decimal
    usd_per_output_token: Decimal

    @classmethod
    @exact_arithmetic
    def of(
        cls,
        model: Model,
        input_tokens: int,
        *,
        regional_multiplier: Decimal = REGIONAL_MULTIPLIER,
        caches_for_an_hour: bool = False,
    ) -> "WorstCase":
        # Any input token may be written to the cache, and a workspace can turn on regional prices unannounced.
        tiers = (model.prices, model.prices_at(input_tokens))
        rates = [max(p.input, p.cache_read, p.cache_write_5m) for p in tiers]
        if caches_for_an_hour:
            rates += [p.cache_write_1h for p in tiers]
        input_price, output_price = exact(max(rates)), exact(max(p.output for p in tiers))
        scale = regional_multiplier / MILLION
        return cls(input_tokens, input_tokens * input_price * scale, output_price * scale)

    @exact_arithmetic
    def in_batch(self) -> "WorstCase":
        return WorstCase(
            self.input_tokens, self.input_usd * BATCH_MULTIPLIER, self.usd_per_output_token * BATCH_MULTIPLIER
        )

    @exact_arithmetic
    def usd(self, max_tokens: int) -> Decimal:
        return self.input_usd + max_tokens * self.usd_per_output_token

    @exact_arithmetic
    def output_within(self, usd: Decimal, wanted: int) -> int:
        """The largest `max_tokens`, up to `wanted`, that this many dollars pay for."""
        if self.usd(wanted) <= usd:
            return wanted
        return int((usd - self.input_usd) / self.usd_per_output_token) if usd > self.input_usd else 0


class Account(NamedTuple):
    """A budget and what has been spent of it.

    `kept_back` is set aside for a review that may follow, and `kept_per_token` for each token of its draft.
    """

    budget: Budget
    spent: Spend
    whole_run: bool
    agent: int = 0
    owner: str = ""
    """For an account that a subagent shares with its caller, whose it is."""
    kept_back: Spend = Spend()
    kept_per_token: Spend = Spend()

    @property
    def seconds_left(self) -> float:
        return math.inf if self.budget.seconds is None else self.budget.seconds - self.spent.seconds

    @property
    @exact_arithmetic
    def usd_left(self) -> Decimal:
        if self.budget.usd is None:
            return Decimal("Infinity")
        return exact(self.budget.usd) - self.spent.usd - self.kept_back.usd

    @property
    def tokens_left(self) -> float:
        return (
            math.inf if self.budget.tokens is None else self.budget.tokens - self.spent.tokens - self.kept_back.tokens
        )

    def out_of_time(self) -> StepFailed:
        reason = f"{self._owner} budget of {self.budget.seconds:g} seconds is used up"
        return StepFailed("error_timeout", reason, bars_models=self.whole_run, agent=self.agent)

    def require_time(self) -> None:
        if self.seconds_left <= 0:
            raise self.out_of_time()

    def require_turn(self) -> None:
        if self.budget.turns is not None and self.spent.turns >= self.budget.turns:
            reason = f"the model still wants tools, and {self._owner} budget is {self.budget.turns} tool-use turns"
            raise StepFailed("error_max_turns", reason, bars_models=self.whole_run, agent=self.agent)

    def fits_beside_open_calls(self, worst: WorstCase, max_tokens: int) -> bool:
        """For a call that `output_limits` allows: whether it would still fit if each open call took its worst case.

        A review may have to read their replies as well.
        """
        if not (tokens := self.spent.reserved_tokens):
            return True
        usd = MONEY.fma(tokens, self.kept_per_token.usd, self.spent.reserved_usd)
        return self.bears(worst, max_tokens, usd, tokens * (1 + self.kept_per_token.tokens))

    @exact_arithmetic
    def bears(self, worst: WorstCase, max_tokens: int, more_usd: Decimal = Decimal(0), more_tokens: int = 0) -> bool:
        """Whether it has enough left for a call, for the review of its reply, and for this much more."""
        usd = worst.input_usd + max_tokens * (worst.usd_per_output_token + self.kept_per_token.usd) + more_usd
        tokens = worst.input_tokens + max_tokens * (1 + self.kept_per_token.tokens) + more_tokens
        return usd <= self.usd_left and tokens <= self.tokens_left

    def output_limits(self, worst: WorstCase, output_range: OutputTokenRange) -> Iterator[int]:
        """The `max_tokens` that dollars allow, then those that tokens allow. Fails if either is too few."""
        worst = worst._replace(usd_per_output_token=worst.usd_per_output_token + self.kept_per_token.usd)
        by_usd = worst.output_within(self.usd_left, output_range.wanted)
        if by_usd < output_range.least:
            amounts = (worst.usd(output_range.least), self.budget.usd, self.spent.usd, self.kept_back.usd)
            reason = self._shortfall(*(dollars(exact(amount or 0)) for amount in amounts))
            raise StepFailed("error_max_budget_usd", reason, bars_models=self.whole_run, agent=self.agent)
        yield by_usd
        by_tokens = int(
            min(output_range.wanted, (self.tokens_left - worst.input_tokens) / (1 + self.kept_per_token.tokens))
        )
        if by_tokens < output_range.least:
            counts = (
                worst.input_tokens + output_range.least * (1 + self.kept_per_token.tokens),
                self.budget.tokens,
                self.spent.tokens,
                self.kept_back.tokens,
            )
            reason = self._shortfall(*(f"{count:,} tokens" for count in counts))
            raise StepFailed("error_max_budget_tokens", reason, bars_models=self.whole_run, agent=self.agent)
        yield by_tokens

    @property
    def _owner(self) -> str:
        return self.owner or ("the run's" if self.whole_run else "the step's")

    def _shortfall(self, needed: str, budget: str, spent: str, kept: str) -> str:
        for_review = f" and {kept} is kept for the review" if self.kept_back.tokens else ""
        balance = f"{self._owner} budget is {budget}, of which {spent} is spent{for_review}"
        return f"the next call could take {needed}; {balance}"


@exact_arithmetic
def fit(worst: WorstCase, output_range: OutputTokenRange, accounts: Sequence[Account]) -> int:
    """The largest `max_tokens` within `output_range` whose worst case every account can bear."""
    if all(
        account.bears(worst, output_range.wanted) for account in accounts
    ):  # As most calls do, and it is quicker to find.
        return output_range.wanted
    return min(limit for account in accounts for limit in account.output_limits(worst, output_range))


@exact_arithmetic
def dollars(amount: Decimal) -> str:
    """$0.50 and $0.000123: at least cents, and at most millionths."""
    whole, _, fraction = f"{amount:.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"
