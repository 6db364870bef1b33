"""Finds the cheapest routing that keeps the quality, from a table of outcomes. It calls no model."""

import math
import os
from collections.abc import Collection, Sequence

from tierroute.benchmarks.calibrate.calibration import Calibration
from tierroute.benchmarks.calibrate.outcomes.lines import Outcomes, read_outcomes
from tierroute.benchmarks.calibrate.report import Target
from tierroute.schemas.errors import InputError
from tierroute.schemas.spec import suggest

SIGNALS = ("check", "score", "agreement", "answer", "output", "category", "text")
_ALL = ("check", "score", "answer", "category", "text")
"""The default as it was released. It stands for all of `SIGNALS`, where an equal list of a caller's does not."""
DEFAULT_MAX_LOSS = 0.01


def calibrate(
    outcomes: Outcomes,
    *,
    max_loss: float | None = None,
    max_cost: float | None = None,
    models: Sequence[str] | None = None,
    signals: Collection[str] = _ALL,
) -> Calibration:
    """Search single models, cascades, routing by category and a router on the text, and judge the search held out.

    Args:
        outcomes: A JSON Lines file as `compare --outcomes` writes it, or its lines as mappings.
        max_loss: The most accuracy to lose against the best single model, as a fraction: 0.01 by default.
        max_cost: In place of that, the most to spend on a case: in US dollars, or as the share of calls to the
            stronger model if the table has no costs.
        models: The models to use; by default, all.
        signals: What a policy may go by: by default these, `agreement` and `output`. Leave out `category` unless it
            is known before any model is called.
    """
    # Here, so that only those who calibrate wait for numpy.
    from tierroute.benchmarks.calibrate.evaluation.cross_validation import evaluate
    from tierroute.benchmarks.calibrate.outcomes.columns import table_of

    target = _target(max_loss, max_cost)
    if isinstance(signals, str) or isinstance(models, str):
        raise InputError("signals and models: give a list, even of one")
    for signal in signals:
        if signal not in SIGNALS:
            raise InputError(f"there is no signal {signal!r}; {suggest(signal, SIGNALS)}")
    table = table_of(*read_outcomes(outcomes, models), SIGNALS if signals is _ALL else signals)
    if table.units < 2:
        raise InputError("the data are too few: with one case, or one group, nothing can be held out")
    if max_cost is not None and max_cost > 1 and not table.has_costs:
        raise InputError("the table has no costs, so the most to spend is a share of strong calls, from 0 to 1")
    source = os.fspath(outcomes) if isinstance(outcomes, str | os.PathLike) else None
    flags = _as_flags(target, models or (), SIGNALS if signals is _ALL else signals)
    return evaluate(table, target).model_copy(update={"source": source, "search_flags": flags})


def _as_flags(target: Target, models: Sequence[str], signals: Collection[str]) -> tuple[str, ...]:
    """With these, the command finds the same policy."""
    flags = [("--max-loss", target.max_loss) if target.max_cost is None else ("--max-cost", target.max_cost)]
    named = [*(("--model", model) for model in models), *(("--without", one) for one in SIGNALS if one not in signals)]
    return tuple(str(part) for flag in (*flags, *named) for part in flag)


def _target(max_loss: float | None, max_cost: float | None) -> Target:
    if max_cost is None:
        if max_loss is not None and not 0 <= max_loss < 1:
            raise InputError(
                f"the most accuracy to lose is a fraction, such as 0.01 for one point, and not {max_loss:g}"
            )
        return Target(max_loss=DEFAULT_MAX_LOSS if max_loss is None else max_loss)
    if max_loss is not None:
        raise InputError("give a target for the accuracy lost or for the cost, and not both")
    if not 0 <= max_cost < math.inf:
        raise InputError(f"the most to spend on a case is a number from 0 up, and not {max_cost:g}")
    return Target(max_cost=max_cost)
