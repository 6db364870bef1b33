"""What a step, a run, or all runs together may use and do."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from pydantic import NonNegativeInt

from tierroute.schemas.spec import Dollars, Seconds, Spec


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
    """A dollar ceiling for each UTC day or month, shared by all runs on one store that name it."""

    name: str
    _: KW_ONLY
    usd: Dollars
    per: Literal["day", "month"] = "day"


@dataclass(frozen=True, kw_only=True)
class Permissions(Spec):
    """Rules by tool name. `deny` outranks `ask`, and `ask` outranks `allow`.

    With no rule, a tool that only reads runs, and a tool that writes pauses the run for approval.
    """

    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    ask: Sequence[str] = ()
