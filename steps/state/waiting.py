"""Finds what a run asked people about and has not acted on."""

from collections.abc import Callable, Sequence

from tierroute.schemas.journal import Entry, RunStopped, SubagentStarted, ToolFinished, WriteStarted
from tierroute.schemas.results import Pending


def left_waiting(entries: Sequence[Entry], step_of: Callable[[Entry], str]) -> list[Pending]:
    """The questions and approvals of a stopped run, and calls that were approved but that no worker has begun."""
    begun, has_gone_on = set[tuple[str, str]](), False
    for entry in reversed(entries):
        if isinstance(entry, WriteStarted | SubagentStarted | ToolFinished):
            begun.add((step_of(entry), entry.call.id))  # The calls of two branches can have one id.
        elif isinstance(entry, RunStopped) and not entry.agent:
            if entry.pending:
                items = (item for item in entry.pending if item.kind != "in_doubt")
                return [
                    item for item in items if ((item.step, item.call.id) not in begun if item.call else not has_gone_on)
                ]
            has_gone_on = True
    return []
