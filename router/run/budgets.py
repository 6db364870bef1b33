"""The budgets that bound the open step of a run."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from operator import attrgetter

from tierroute.router.run.scope import AgentScope
from tierroute.schemas.journal import Entry, RunResumed
from tierroute.schemas.limits import Budget
from tierroute.schemas.models import REGIONAL_MULTIPLIER
from tierroute.schemas.money import exact_arithmetic
from tierroute.steps.costs.ceiling import COUNT_MARGIN, Account, Spend, WorstCase
from tierroute.steps.costs.pricing import BATCH_MULTIPLIER
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import byte_size


class Budgets:
    """The run's budget and the open step's, for an agent and for each of its callers."""

    def __init__(self, scope: AgentScope) -> None:
        self._scope = scope

    def accounts(self, worst: WorstCase | None = None) -> Sequence[Account]:
        """From the outside in, so that the widest is blamed when several are short.

        Given the call that is to be made, they keep back what the reviews after it will need.
        """
        now = time.time()
        return [account for scope in self._scope.lineage for account in self._accounts_of(scope, now, worst)]

    def first_to_expire(self) -> Account:
        return min(self.accounts(), key=lambda account: account.seconds_left)

    @property
    def seconds_left(self) -> float:
        """That of `first_to_expire`. It is asked for several times a turn, so it builds no accounts."""
        left, now = math.inf, time.time()
        for scope in self._scope.lineage:
            state, (run, step) = scope.state, _as_resumed(scope)
            passed = state.unrecorded_seconds(now)
            if run.seconds and not state.barred_by:
                left = min(left, run.seconds - state.run_spend.seconds - passed)
            if step.seconds:
                left = min(left, step.seconds - state.step_spend[state.visit.step].seconds - passed)
        return left

    def _accounts_of(self, scope: AgentScope, now: float, worst: WorstCase | None) -> list[Account]:
        state, step, agent = scope.state, scope.step, scope.state.header.agent
        (run_budget, step_budget), passed = _as_resumed(scope), state.unrecorded_seconds(now)
        run = Account(run_budget, state.run_spend.after(passed), whole_run=True, agent=agent)
        own = Account(step_budget, state.step_spend[step.name].after(passed), whole_run=False, agent=agent)
        if scope is not self._scope:
            own = own._replace(owner=f"the calling step {state.step_label}'s")
        if scope.caller:
            run = run._replace(owner="the branch's" if state.branch else "the subagent's")
        if state.barred_by:  # A hand-off must be able to run after the run's budget is spent.
            return [own]
        return [_less_reviews(run, scope, worst, is_drafting=scope is self._scope) if worst else run, own]


def budget_given_after(state: RunState, entry: Entry) -> Budget | None:
    """That of the latest resume since this entry that had one."""
    later = reversed(state.entries[entry.position :])
    return next((each.budget for each in later if isinstance(each, RunResumed) and each.budget), None)


def _as_resumed(scope: AgentScope) -> tuple[Budget, Budget]:
    """The run's budget and the open step's. One given to a resume replaces the first, and can lift the second."""
    run, step = scope.workflow.budget, scope.step.limits
    for stood_at, budget in scope.state.new_budgets:
        given = {name: value for name, value in asdict(budget).items() if value is not None}
        run = replace(run, **given)
        if stood_at == scope.step.name:
            own = {name: value for name in given if (value := getattr(step, name)) is not None}
            step = replace(step, **{name: max(value, given[name]) for name, value in own.items()})
    return run, step


@exact_arithmetic
def _less_reviews(run: Account, scope: AgentScope, worst: WorstCase, *, is_drafting: bool) -> Account:
    """A review reads what the open step has read, the evidence that it has not, and the draft that is to come."""
    state = scope.state
    reviews = scope.workflow.reviews_ahead[state.visit.step]
    if not reviews or (run.budget.usd is None and run.budget.tokens is None):
        return run
    conversation = state.conversations.get(state.visit.step)
    read_by_caller = conversation.input_bound if conversation else byte_size(state.message_text)
    read = worst.input_tokens if is_drafting else read_by_caller + state.visit.branch_bytes
    unread = state.evidence_bytes.total() - state.evidence_bytes[state.visit.step]
    needs, per_token = [], []
    for review in reviews:  # Each at its dearest model, so that a fallback can afford what the first could.
        fallbacks = scope.fallbacks(scope.workflow.steps[review.name], review.model)
        models = [scope.model(review.model), *(each.model for each in fallbacks)]
        to_read, spent = read + min(unread, review.evidence_bytes), state.step_spend[review.name]
        needs.append(max((review.need(model, to_read, spent) for model in models), key=attrgetter("usd")))
        to_read_one = Spend(max(WorstCase.of(model, 1).input_usd for model in models) * COUNT_MARGIN, tokens=1)
        per_token += [to_read_one] * (review.votes or 1)
    kept_back, kept_per_token = Spend.total(needs), Spend.total(per_token)
    # Those are at the usual regional price, and GovCloud's is higher.
    dearer = max(scope.backend.regional_multiplier(step.model) for step in reviews) / REGIONAL_MULTIPLIER
    if scope.wave:
        dearer *= BATCH_MULTIPLIER
    kept_back.usd *= dearer
    kept_per_token.usd *= dearer
    return run._replace(kept_back=kept_back, kept_per_token=kept_per_token)
