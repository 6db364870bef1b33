"""Which of a store's runs a router may go on with. Steps that happen to match do not make two workflows the same."""

from tierroute.schemas.errors import TierrouteError, WorkflowError
from tierroute.schemas.journal import RunStarted


def require_own(header: RunStarted, name: str | None, refusal: type[TierrouteError] = WorkflowError) -> None:
    """A run with no name is any router's, so that a router which gains a name can finish what it began without."""
    if header.source == "call":
        raise refusal(f"{header.run_id!r} is a call of a wrapped client, and no run of a router")
    if header.name not in (None, name):
        raise refusal(belongs_to_another(header.run_id, header.name, name))


def belongs_to_another(run_id: str, owner: str | None, name: str | None) -> str:
    this = "has no name" if name is None else f"is {name!r}"
    return f"run {run_id!r} belongs to the router {owner!r}, and this one {this}"
