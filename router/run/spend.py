"""A run's receipt in the form that is listed with it, so that costs can be summed with no journal read."""

from collections import defaultdict
from decimal import Decimal

from tierroute.schemas.journal import CallAnswered
from tierroute.schemas.labels import without_items
from tierroute.schemas.money import MONEY
from tierroute.schemas.runs import SpendLine
from tierroute.steps.state.records import ModelRequest
from tierroute.steps.state.run_state import RunState

_Key = tuple[int, str, str, bool]


def spend_of(state: RunState) -> list[SpendLine]:
    groups: defaultdict[_Key, list[ModelRequest]] = defaultdict(list)
    for attempt in state.attempts:
        if isinstance(outcome := attempt.outcome, CallAnswered):
            simulated = outcome.simulated
        elif outcome and outcome.unconfirmed:
            simulated = outcome.simulated or state.simulated or bool(state.header.launch.get("simulate"))
        else:
            continue
        step = without_items(attempt.step)
        groups[int(attempt.reserved.at // 3600) * 3600, step, attempt.model, simulated].append(attempt)
    return [_line(key, attempts) for key, attempts in groups.items()]


def _line(key: _Key, attempts: list[ModelRequest]) -> SpendLine:
    usage: dict[str, int] = {}
    usd, unconfirmed_calls, unconfirmed_usd = Decimal(0), 0, Decimal(0)
    for attempt in attempts:
        if isinstance(reply := attempt.outcome, CallAnswered):
            usd = MONEY.add(usd, reply.usd)
            for name, count in vars(reply.usage).items():
                if count:
                    usage[name] = usage.get(name, 0) + count
        else:
            unconfirmed_calls, unconfirmed_usd = unconfirmed_calls + 1, MONEY.add(unconfirmed_usd, attempt.reserved.usd)
    return SpendLine(*key, len(attempts), usage, MONEY.add(usd, unconfirmed_usd), unconfirmed_calls, unconfirmed_usd)
