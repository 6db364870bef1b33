"""Who gave a label. Against labels that no person has checked, a score is agreement and not accuracy."""

from collections import Counter
from collections.abc import Iterable

MODEL, WORKFLOW, SIMULATOR = "model", "workflow", "simulator"

_CAVEATS = {
    MODEL: "are model-labelled. On those, a score is agreement with that model, not accuracy",
    WORKFLOW: "are labelled by a workflow's own code. On those, a score is agreement with that code, not accuracy",
    SIMULATOR: "are labelled by the simulator. On those, a score says nothing of Claude's quality",
}


def label_caveats(labellers: Iterable[str | None], things: str = "cases") -> list[str]:
    """Given the `labelled_by` of each case. Any other name, such as a person's, needs no caveat."""
    return caveats_for(Counter(name and name.casefold() for name in labellers), things)


def caveats_for(counts: Counter[str | None], things: str = "cases") -> list[str]:
    total = counts.total()
    return [f"{counts[name]:,} of {total:,} {things} {caveat}." for name, caveat in _CAVEATS.items() if counts[name]]
