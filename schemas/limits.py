"""What a step, a run, or all runs together may use and do."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from tierroute.schemas.spec import TAKES_ONE_ARGUMENT, Dollars, Seconds, Spec

Mode = Literal["default", "dontAsk", "acceptEdits", "plan", "bypassPermissions"]


@dataclass(frozen=True, kw_only=True)
class Budget(Spec):
    """A ceiling on one step over all its visits, or on a whole run.

    `tokens` counts input, cached or not, and output. `turns` counts tool-use turns. `seconds` leaves out pauses.
    What a step's budget leaves unset is $1, 20 turns and 600 seconds.
    """

    usd: Dollars | None = None
    tokens: NonNegativeInt | None = None
    turns: NonNegativeInt | None = None
    seconds: Seconds | None = None

    def with_step_defaults(self) -> "Budget":
        return Budget(
            usd=1 if self.usd is None else self.usd,
            tokens=self.tokens,
            turns=20 if self.turns is None else self.turns,
            seconds=self.seconds or 600,
        )


@dataclass(frozen=True)
class Quota(Spec):
    """A dollar ceiling for each UTC day or month, or in total, shared by all runs on one store that name it.

    With `per_tenant`, each tenant has that much for itself, and the runs with no tenant share one such amount.
    """

    name: str
    _: KW_ONLY
    usd: Dollars
    per: Literal["day", "month", "total"] = "day"
    per_tenant: bool = False


@dataclass(frozen=True, kw_only=True)
class Permissions(Spec):
    """Which calls run. The order is fixed: hooks, `deny`, `ask`, `mode`, `allow`, then `can_use_tool` or a pause.

    A rule is a tool's name, with or without conditions on its arguments: `issue_refund(amount>400)`.
    With no rule, a tool that only reads runs, and a tool that writes needs approval.
    `can_use_tool` approves in place of a person. It gets a `HookInput`, and returns a bool or a `HookOutput`.
    A write under `hold` is only proposed, and is checked and made once the run's last decision stands.
    An approval that nobody has given after `approval_seconds` becomes a denial.
    """

    mode: Mode = "default"
    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    ask: Sequence[str] = ()
    hold: Sequence[str] = ()
    can_use_tool: Annotated[Callable[[Any], Any], TAKES_ONE_ARGUMENT] | None = None
    approval_seconds: Seconds | None = None


@dataclass(frozen=True, kw_only=True)
class DataPolicy(Spec):
    """Where a workflow's data may go: to these models only, and for inference in this region only.

    `zero_retention` refuses the features for which the API keeps data whatever your agreement says: Message Batches.
    """

    models: Annotated[Sequence[str], Field(min_length=1)] | None = None
    region: Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]*$")] | None = None
    zero_retention: bool = False
