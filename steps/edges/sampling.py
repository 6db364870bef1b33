"""Decides whether a run is in the sample of an edge."""

from tierroute.schemas.labels import without_items
from tierroute.steps.state.run_state import RunState
from tierroute.steps.values.json_data import digest

_HEX_DIGITS = 13
"""As many as a float holds exactly, so that a rate of 1 takes every run."""


def is_drawn(state: RunState, step: str, edge: int, rate: float) -> bool:
    """A hash of the run's id and the edge's place, so a redelivery or a fork comes to the same answer anywhere.

    All visits, all calls of a subagent and all items of an `Each` have one place.
    """
    header = state.root.header
    run = header.sample_key or [header.name, header.origin or header.run_id]
    point = int(digest("sample", run, without_items(state.prefix), step, edge)[:_HEX_DIGITS], 16)
    return point / (1 << 4 * _HEX_DIGITS) < rate
