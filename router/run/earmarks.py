"""What a run asks its quotas to keep for the calls that it has yet to make."""

import time
from collections.abc import Sequence
from decimal import Decimal
from weakref import WeakKeyDictionary

from tierroute.router.meter.quotas import IDLE_SECONDS
from tierroute.router.store.earmarks import Earmark
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.money import MONEY
from tierroute.steps.state.run_state import RunState

_WEIGHT_OF_LATEST = 1 / 8
_MOST_RUNS_FOR_ONE_CALL = 4
_usual_usd: WeakKeyDictionary[Workflow, float] = WeakKeyDictionary()
"""A moving average of what each workflow's runs have cost in this process, where they succeeded."""


def note_success(workflow: Workflow, run: RunState) -> None:
    usual = _usual_usd.get(workflow, usd := float(run.own_usd))
    _usual_usd[workflow] = usual + (usd - usual) * _WEIGHT_OF_LATEST


def earmark_of(workflows: Sequence[Workflow], agent: RunState, call_usd: Decimal) -> Earmark:
    """Given the workflows from the router's down to this agent's, and the worst case of the call that it is to make."""
    run, workflow = agent.root, workflows[-1]
    step = workflow.model_steps.get(agent.visit.step)
    votes_to_come = step.votes - len(agent.visit.side_calls) - 1 if step and step.votes else 0
    usd = MONEY.multiply(call_usd, max(votes_to_come, 0))
    if agent is not run or _may_call_again(workflow, agent.visit.step):
        usd = MONEY.add(usd, max(_next_call(workflows[0], call_usd), _likely_rest(workflows[0], run.own_usd)))
    firsts = [*(each.reserved.at for each in run.attempts[:1]), *(each.started.at for each in run.writes[:1])]
    return Earmark(usd, began_at=min(firsts, default=time.time()), is_new=not firsts, idle_seconds=IDLE_SECONDS)


def _usual(workflow: Workflow) -> Decimal:
    return Decimal(f"{_usual_usd.get(workflow, 0):.9f}")


def _next_call(workflow: Workflow, call_usd: Decimal) -> Decimal:
    """A worst case far above what whole runs cost is lowered to fit. To keep all of it would serialize the runs."""
    usual = _usual(workflow)
    return min(call_usd, MONEY.multiply(usual, _MOST_RUNS_FOR_ONE_CALL)) if usual else call_usd


def _likely_rest(workflow: Workflow, spent: Decimal) -> Decimal:
    """Its budget is mostly far above that. A run that has passed the usual cost, if any is known, may be halfway."""
    usual = _usual(workflow)
    return MONEY.subtract(usual, spent) if usual > spent else spent


def _may_call_again(workflow: Workflow, name: str) -> bool:
    """Repairs and retries are too rare to count."""
    step = workflow.model_steps.get(name)
    if step is None or step.toolbox or step.server_tools:
        return True
    ahead, seen = [name], {name}
    while ahead:
        routes = workflow.routes[ahead.pop()]
        if any(route.leads_to_model for route in routes):
            return True
        ahead += (onward := {route.edge.to for route in routes} - seen)
        seen |= onward
    return False
