"""What a run asks its quotas to keep for the calls that it has yet to make."""

import time
from decimal import Decimal

from tierroute.router.meter.quotas import IDLE_SECONDS
from tierroute.router.store.earmarks import Earmark
from tierroute.router.workflow.graph import Workflow
from tierroute.schemas.money import MONEY
from tierroute.steps.state.run_state import RunState


def earmark_of(workflow: Workflow, agent: RunState, call_usd: Decimal) -> Earmark:
    """Given the worst case of the call that this agent is about to make.

    Nobody knows what the rest of a run will cost, and its budget is mostly far above that. So it is taken to need
    one more call like this one, or as much again as it has spent if that is more, beside the votes still to be cast.
    """
    run = agent.root
    step = workflow.model_steps.get(agent.visit.step)
    votes_to_come = step.votes - len(agent.visit.side_calls) - 1 if step and step.votes else 0
    usd = MONEY.multiply(call_usd, max(votes_to_come, 0))
    if agent is not run or _may_call_again(workflow, agent.visit.step):
        usd = MONEY.add(usd, max(call_usd, run.own_usd))
    firsts = [*(each.reserved.at for each in run.attempts[:1]), *(each.started.at for each in run.writes[:1])]
    return Earmark(usd, began_at=min(firsts, default=time.time()), is_new=not firsts, idle_seconds=IDLE_SECONDS)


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
